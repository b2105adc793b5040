//! The volume that an antibody's variable domains occupy, and its intersection with another's.

use nalgebra::Vector3;

use crate::geometry::{Point, Pose};

/// The envelope extends this far from the backbone and Cβ atoms, which gives about the volume of all atoms.
const ATOM_RADIUS_ANGSTROM: f32 = 3.5;
/// The spacing of the points at which an intersection is sampled, in voxels of 1 Å.
const SAMPLE_SPACING: i32 = 3;

/// A molecular envelope in the template frame.
pub struct Envelope {
    /// The distance from the origin within which it lies, in Å.
    radius: i32,
    /// Whether each voxel of 1 Å is inside, in a cube from `-radius` to `radius`.
    voxels: Vec<bool>,
    samples: Vec<Vector3<f32>>,
}

impl Envelope {
    pub fn new(atoms: impl Iterator<Item = Point>) -> Envelope {
        let atoms: Vec<Vector3<f32>> = atoms.map(|atom| atom.coords.cast()).collect();
        let reach = ATOM_RADIUS_ANGSTROM.ceil() as i32;
        let radius = atoms.iter().map(|atom| atom.norm().ceil() as i32).max().unwrap_or(0) + reach;
        let voxels = vec![false; (2 * radius + 1).pow(3) as usize];
        let mut envelope = Envelope { radius, voxels, samples: Vec::new() };
        let width = 2 * reach + 1;
        for (atom, index) in atoms.iter().flat_map(|atom| (0..width.pow(3)).map(move |index| (atom, index))) {
            let offset = Vector3::new(index % width, index / width % width, index / width / width).add_scalar(-reach);
            let voxel = atom.map(|x| x.round() as i32) + offset;
            let position = voxel.cast::<f32>();
            if (position - atom).norm() <= ATOM_RADIUS_ANGSTROM
                && let Some(index) = envelope.find_voxel(&position)
                && !std::mem::replace(&mut envelope.voxels[index], true)
                && voxel.iter().all(|x| x % SAMPLE_SPACING == 0)
            {
                envelope.samples.push(position);
            }
        }
        envelope
    }

    fn find_voxel(&self, position: &Vector3<f32>) -> Option<usize> {
        let (width, offset) = (2 * self.radius as u32 + 1, self.radius as f32 + 1.5);
        // The cast truncates, and saturates at 0, which wraps to an index outside the cube.
        let [x, y, z] = [position.x, position.y, position.z].map(|x| ((x + offset) as u32).wrapping_sub(1));
        (x < width && y < width && z < width).then(|| ((z * width + y) * width + x) as usize)
    }

    /// Returns the volume shared with `other` as a fraction of the smaller envelope's. `transform` takes this envelope's
    /// frame to that of `other`.
    pub fn compute_overlap(&self, other: &Envelope, transform: &Pose) -> f32 {
        if self.samples.len() > other.samples.len() {
            return other.compute_overlap(self, &transform.inverse());
        }
        let transform = transform.cast::<f32>();
        let (rotation, translation) = (transform.rotation.to_rotation_matrix(), transform.translation.vector);
        if translation.norm() > (self.radius + other.radius) as f32 {
            return 0.0;
        }
        let is_shared = |sample: &&Vector3<f32>| {
            other.find_voxel(&(rotation * *sample + translation)).is_some_and(|index| other.voxels[index])
        };
        self.samples.iter().filter(is_shared).count() as f32 / self.samples.len() as f32
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::geometry::{create_pose, iter_indices};

    #[test]
    fn overlap_of_spheres_matches_the_analytic_volume() {
        let create_sphere = |radius: f64| {
            let points = iter_indices([41; 3]).map(|index| Point::from(index.map(|x| x as f64 - 20.0)));
            Envelope::new(points.filter(move |point| point.coords.norm() <= radius))
        };
        let (large, small, radius) = (create_sphere(13.0), create_sphere(6.0), 16.3);
        for distance in [0.0, 5.0, 14.0, 25.0, 40.0] {
            let transform = create_pose([0.6 * distance, -0.8 * distance, 0.0], [0.1, 0.7, -0.5, 0.5]);
            let ratio = f64::min(distance / radius, 2.0);
            let expected = 1.0 - 0.75 * ratio + ratio.powi(3) / 16.0;
            let actual = f64::from(large.compute_overlap(&large, &transform));
            // A surface layer of a quarter of a voxel is 5% of the sphere.
            assert!((actual - expected).abs() < 0.05, "{actual} instead of {expected} at {distance} Å");
        }
        assert_eq!(large.compute_overlap(&small, &Pose::translation(0.0, 0.0, -4.0)), 1.0);
    }
}
