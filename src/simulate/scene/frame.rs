//! The voxel grid on which a scene is rendered.

use nalgebra::{Matrix3, Point3, Vector3};
use rand::prelude::*;

use super::parameters::SceneParameters;
use super::random::draw_direction;
use crate::geometry::{Bounds, GridShape, Point, Pose, Vector};
use crate::map::GRID_SPACING_ANGSTROM;
use crate::simulate::label::CONTENTS_CELL_SIZE;

/// The largest edge of a full scene, in voxels.
const MAX_EDGE_LENGTH: usize = 144;

/// An affine map from a scene to a box of voxels.
#[derive(Clone, Copy)]
pub struct Frame {
    /// Converts Å to voxels. It includes the scale error of the map, and the flattening by stain.
    scale: Matrix3<f64>,
    /// The position of the scene's origin, in voxels.
    origin: Vector,
    pub shape: GridShape,
    /// The voxels beyond each face that are also rendered, because the Fourier transform is periodic.
    pub padding: usize,
}

impl Frame {
    /// Draws a cube that holds the scene's origin at least a sixth of `edge_length` from each face.
    pub fn draw_cube(edge_length: usize, parameters: &SceneParameters, rng: &mut SmallRng) -> Frame {
        let margin = edge_length as f64 / 6.0;
        Frame {
            scale: draw_scale(parameters, rng),
            origin: Vector::from_fn(|_, _| rng.random_range(margin..edge_length as f64 - margin)),
            shape: [edge_length; 3],
            padding: (find_fast_fft_length(edge_length + 6) - edge_length) / 2,
        }
    }

    /// Draws a box that is centred on `bounds` and covers them, up to the size limit.
    pub fn draw_around(bounds: Bounds, parameters: &SceneParameters, rng: &mut SmallRng) -> Frame {
        let scale = draw_scale(parameters, rng);
        let lengths = scale.abs() * (bounds.max - bounds.min);
        let shape = [0, 1, 2]
            .map(|axis| (lengths[axis] as usize + 1).next_multiple_of(2 * CONTENTS_CELL_SIZE).min(MAX_EDGE_LENGTH));
        let origin = Vector::from(shape.map(|length| length as f64 / 2.0))
            - scale * nalgebra::center(&bounds.min, &bounds.max).coords;
        Frame { scale, origin, shape, padding: 0 }
    }

    /// Returns the frame whose box includes the padding.
    pub fn include_padding(&self) -> Frame {
        let shape = self.shape.map(|length| length + 2 * self.padding);
        Frame { origin: self.origin.add_scalar(self.padding as f64), shape, padding: 0, ..*self }
    }

    /// Returns bounds in the scene that contain the box.
    pub fn get_scene_bounds(&self) -> Bounds {
        let inverse = self.scale.try_inverse().expect("the scale is positive definite");
        let half_shape = Vector::from(self.shape.map(|length| length as f64 / 2.0));
        let (centre, half_extent) = (Point::from(inverse * (half_shape - self.origin)), inverse.abs() * half_shape);
        Bounds { min: centre - half_extent, max: centre + half_extent }
    }

    pub fn to_voxels(self, point: Point) -> Vector {
        self.scale * point.coords + self.origin
    }

    /// Returns the function that converts a position in the frame of `pose` to voxels.
    pub fn compose(&self, pose: &Pose) -> impl Fn(&Point3<f32>) -> Vector3<f32> + use<> {
        let matrix: Matrix3<f32> = (self.scale * pose.rotation.to_rotation_matrix().matrix()).cast();
        let translation: Vector3<f32> = self.to_voxels(pose.translation.vector.into()).cast();
        move |position| matrix * position.coords + translation
    }
}

fn draw_scale(parameters: &SceneParameters, rng: &mut SmallRng) -> Matrix3<f64> {
    let max_error = if parameters.draw_extreme(0.3, rng) { 0.08 } else { 0.03 };
    let voxel_size = GRID_SPACING_ANGSTROM * (1.0 + rng.random_range(-max_error..max_error));
    // A stained particle dries and collapses along one direction.
    let compression = if parameters.is_negative_stain { rng.random_range(-0.15..0.25_f64).max(0.0) } else { 0.0 };
    let direction = draw_direction(rng);
    (Matrix3::identity() - direction * direction.transpose() * compression) / voxel_size
}

/// Returns the smallest even length of at least `min_length` whose only prime factors are 2 and 3.
fn find_fast_fft_length(min_length: usize) -> usize {
    let is_fast = |length: &usize| 3_usize.pow(20).is_multiple_of(length >> length.trailing_zeros());
    (min_length.next_multiple_of(2)..).step_by(2).find(is_fast).expect("every power of two qualifies")
}
