//! The 24 rotations of a cube, as index strides on a volume and as rigid transforms on its labels.

use nalgebra::{Matrix3, Rotation3};

use crate::geometry::{GridShape, Pose, Vector, Volume};
use crate::map::GRID_SPACING_ANGSTROM;

/// Permutations of the axes, each with whether it is odd. The first two keep the z axis.
const AXIS_ORDERS: [([usize; 3], bool); 6] = [
    ([0, 1, 2], false),
    ([1, 0, 2], true),
    ([0, 2, 1], true),
    ([2, 1, 0], true),
    ([1, 2, 0], false),
    ([2, 0, 1], false),
];

/// Axis `a` of the rotated volume is axis `source_axes[a]` of the original, possibly reversed.
#[derive(Clone, Copy, Debug)]
pub struct CubeRotation {
    source_axes: [usize; 3],
    is_reversed: [bool; 3],
}

impl CubeRotation {
    pub const COUNT: usize = 24;
    /// The rotations with an index below this map the z axis to itself, as the paper's augmentation does.
    pub const UPRIGHT_COUNT: usize = 8;

    /// Index 0 is the identity.
    pub fn from_index(index: usize) -> CubeRotation {
        let (source_axes, is_odd) = AXIS_ORDERS[index / 4];
        let [x, y] = [index & 1 != 0, index & 2 != 0];
        CubeRotation { source_axes, is_reversed: [x, y, x ^ y ^ is_odd] }
    }

    pub fn rotate_size(self, size: GridShape) -> GridShape {
        self.source_axes.map(|axis| size[axis])
    }

    /// For an original of `size` voxels, returns the index of the rotated volume's first voxel, and its strides.
    pub fn get_origin_and_strides(self, size: GridShape) -> (usize, [i32; 3]) {
        let pitches = self.source_axes.map(|axis| size[..axis].iter().product::<usize>());
        let reversed_axes = (0..3).filter(|&axis| self.is_reversed[axis]);
        let origin = reversed_axes.map(|axis| (size[self.source_axes[axis]] - 1) * pitches[axis]).sum();
        (origin, [0, 1, 2].map(|axis| pitches[axis] as i32 * if self.is_reversed[axis] { -1 } else { 1 }))
    }

    pub fn rotate_volume(self, volume: &Volume) -> Volume {
        let (origin, strides) = self.get_origin_and_strides(volume.size);
        Volume::from_fn(self.rotate_size(volume.size), |voxel| {
            let offset = (0..3).map(|axis| voxel[axis] as isize * strides[axis] as isize).sum();
            volume.data[origin.wrapping_add_signed(offset)]
        })
    }

    /// Returns the transform from the frame of an original of `size` voxels to that of the rotated volume, in Å.
    pub fn get_transform(self, size: GridShape) -> Pose {
        let get_sign = |axis: usize| if self.is_reversed[axis] { -1.0 } else { 1.0 };
        let matrix = Matrix3::from_fn(|axis, source| f64::from(self.source_axes[axis] == source) * get_sign(axis));
        let lengths = self.rotate_size(size).map(|length| (length - 1) as f64 * GRID_SPACING_ANGSTROM);
        let translation = Vector::from_fn(|axis, _| f64::from(self.is_reversed[axis]) * lengths[axis]);
        Pose::from_parts(translation.into(), Rotation3::from_matrix_unchecked(matrix).into())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::geometry::{Point, compute_offset, iter_indices};

    #[test]
    fn rotations_are_distinct_and_move_labels_with_voxels() {
        let size = [3, 4, 5];
        let volume = Volume::from_fn(size, |voxel| compute_offset(size, voxel) as f32);
        let mut distinct_volumes = HashSet::new();
        for rotation in (0..CubeRotation::COUNT).map(CubeRotation::from_index) {
            let (rotated, transform) = (rotation.rotate_volume(&volume), rotation.get_transform(size));
            for (voxel, &value) in iter_indices(size).zip(&volume.data) {
                let position = transform * Point::from(voxel.map(|index| index as f64 * GRID_SPACING_ANGSTROM));
                let rotated_voxel = [0, 1, 2].map(|axis| (position[axis] / GRID_SPACING_ANGSTROM).round() as usize);
                assert_eq!(rotated.data[compute_offset(rotated.size, rotated_voxel)], value, "{rotation:?}");
            }
            distinct_volumes.insert(rotated.data.iter().map(|&value| value as u32).collect::<Vec<_>>());
        }
        assert_eq!(distinct_volumes.len(), CubeRotation::COUNT);
    }
}
