//! The overlay statistic, which tests whether atoms lie in a map's density.
//!
//! A correctly placed model loses density when shifted in any direction. A misplaced one gains as often as it loses in
//! at least one direction. Only comparisons are counted, so the map's scale, offset and contour level have no effect.

use crate::geometry::{Point, Pose};
use crate::map::{GRID_SPACING_ANGSTROM, Grid};

/// The displacement applied to the atoms.
const SHIFT_VOXELS: isize = 4;
/// With fewer atoms inside the box, the overlay is 0.
const MIN_ATOM_COUNT: usize = 50;
/// The threshold for a structure to overlay a map. Chance gives slightly less than 0.5.
pub(super) const MIN_OVERLAY: f32 = 0.54;

pub(super) struct DensitySampler<'a> {
    pub grid: &'a Grid,
    /// The transform from positions on `grid` to the map frame.
    pub grid_to_map: &'a Pose,
}

impl DensitySampler<'_> {
    fn find_nearest_voxel(&self, point: &Point) -> [isize; 3] {
        (self.grid_to_map.inverse_transform_point(point) - self.grid.origin)
            .map(|v| (v / GRID_SPACING_ANGSTROM).round() as isize)
            .into()
    }

    fn get_value(&self, index: [isize; 3]) -> Option<f32> {
        let is_inside = index.iter().zip(self.grid.volume.size).all(|(&i, n)| (0..n as isize).contains(&i));
        is_inside.then(|| self.grid.volume.get_value(index.map(|i| i as usize)))
    }

    pub fn contains(&self, point: &Point) -> bool {
        self.get_value(self.find_nearest_voxel(point)).is_some()
    }

    /// Returns the fraction of `atoms` that lose density when shifted, minimised over the six axis directions.
    pub fn compute_overlay(&self, atoms: impl Iterator<Item = Point>) -> f32 {
        let samples: Vec<_> =
            atoms.map(|atom| self.find_nearest_voxel(&atom)).filter_map(|i| Some((i, self.get_value(i)?))).collect();
        let compute_loss_fraction = |axis: usize, shift: isize| {
            let score_atom = |&(mut index, value): &([isize; 3], f32)| {
                index[axis] += shift;
                match self.get_value(index) {
                    Some(shifted_value) if shifted_value < value => 1.0,
                    Some(shifted_value) if shifted_value > value => 0.0,
                    _ => 0.5,
                }
            };
            samples.iter().map(score_atom).sum::<f32>() / samples.len() as f32
        };
        if samples.len() < MIN_ATOM_COUNT {
            return 0.0;
        }
        (0..3)
            .flat_map(|axis| [compute_loss_fraction(axis, SHIFT_VOXELS), compute_loss_fraction(axis, -SHIFT_VOXELS)])
            .fold(1.0, f32::min)
    }
}
