//! Points, rotations, rigid transforms and bounding boxes.

/// A position in Å.
pub type Point = nalgebra::Point3<f64>;
/// A displacement in Å, or a direction.
pub type Vector = nalgebra::Vector3<f64>;
/// A rotation, stored as a unit quaternion.
pub type Rotation = nalgebra::UnitQuaternion<f64>;
/// A rigid transform. An antibody's pose maps template coordinates `T` to the map's frame: `X = R(q)·T + (x, y, z)`.
pub type Pose = nalgebra::Isometry3<f64>;

/// Creates a pose from a `centre` in Å and a quaternion ordered w, x, y, z, which is normalised.
pub fn create_pose(centre: [f64; 3], [w, x, y, z]: [f64; 4]) -> Pose {
    let rotation = Rotation::from_quaternion(nalgebra::Quaternion::new(w, x, y, z));
    Pose::from_parts(centre.into(), rotation)
}

/// Returns the distance between the centres of two poses in Å, and the angle between their rotations in degrees.
pub fn compute_pose_error(a: &Pose, b: &Pose) -> (f64, f64) {
    let distance = (a.translation.vector - b.translation.vector).norm();
    (distance, a.rotation.angle_to(&b.rotation).to_degrees())
}

/// Returns the rotation by `radians` about the z axis.
pub fn rotate_about_z(radians: f64) -> Rotation {
    Rotation::from_axis_angle(&Vector::z_axis(), radians)
}

/// Returns the smallest rotation that maps +z to `direction`.
pub fn rotate_z_to(direction: Vector) -> Rotation {
    Rotation::rotation_between(&Vector::z(), &direction)
        .unwrap_or_else(|| Rotation::from_axis_angle(&Vector::x_axis(), std::f64::consts::PI))
}

/// An axis-aligned bounding box.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bounds {
    /// The corner with the smallest coordinates.
    pub min: Point,
    /// The corner with the largest coordinates.
    pub max: Point,
}

impl Bounds {
    /// Returns the bounding box of `points`, or `None` if there are none.
    pub fn from_points(points: impl IntoIterator<Item = Point>) -> Option<Bounds> {
        let boxes = points.into_iter().map(|point| Bounds { min: point, max: point });
        boxes.reduce(|a, b| Bounds { min: a.min.inf(&b.min), max: a.max.sup(&b.max) })
    }

    /// Moves each face outward by `margin` Å.
    pub fn expand_by(self, margin: f64) -> Bounds {
        let margin = Vector::repeat(margin);
        Bounds { min: self.min - margin, max: self.max + margin }
    }
}
