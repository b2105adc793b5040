//! The strength of an antibody's density relative to its antigen's, without a model of the antigen.

use super::density::DensityMap;
use super::neighbors::NeighborGrid;
use crate::geometry::{Point, Pose, Vector, iter_indices};
use crate::map::GRID_SPACING_ANGSTROM;

/// The spheres that are sampled, as a centre in the template frame and a radius, in Å. The antigen's sphere is larger,
/// because the antigen fills only part of it.
const ANTIBODY_SPHERE: (Point, f64) = (Point::new(0.0, 0.0, 0.0), 15.0);
const ANTIGEN_SPHERE: (Point, f64) = (Point::new(0.0, 0.0, 30.0), 20.0);
/// Density this close to an antibody's atoms is not the antigen's.
pub(super) const ANTIBODY_CLEARANCE_ANGSTROM: f64 = 6.0;
/// A region's level is the mean of this many of its strongest samples.
const STRONGEST_SAMPLE_COUNT: usize = 40;
/// Above this ratio, the density at the paratope is noise.
const MAX_RATIO: f32 = 4.0;

/// Returns the density level of the variable domains at `pose`, divided by the level beyond their CDRs.
pub(super) fn compute_relative_density(map: &DensityMap, pose: &Pose, antibody_atoms: &NeighborGrid) -> Option<f32> {
    let antibody_level = compute_level(map, pose, ANTIBODY_SPHERE, |_| true)?;
    let antigen_level =
        compute_level(map, pose, ANTIGEN_SPHERE, |point| antibody_atoms.find_nearest_distance(point).is_none())?;
    (antigen_level > 0.0 && antibody_level < MAX_RATIO * antigen_level).then(|| antibody_level / antigen_level)
}

/// Samples the sphere every 4 Å. Each sample sums 27 voxels, which suppresses noise and atomic detail.
fn compute_level(
    map: &DensityMap,
    pose: &Pose,
    (centre, radius): (Point, f64),
    is_included: impl Fn(&Point) -> bool,
) -> Option<f32> {
    let spacing = 2.0 * GRID_SPACING_ANGSTROM;
    let half_count = (radius / spacing) as usize;
    let offsets = iter_indices([2 * half_count + 1; 3])
        .map(|index| Vector::from(index.map(|i| (i as f64 - half_count as f64) * spacing)));
    let points = offsets.filter(|offset| offset.norm() <= radius).map(|offset| pose * (centre + offset));
    let sum_voxels = |point: Point| -> f32 {
        let first = map.to_voxels(&point).map(|value| value.round() as isize - 1);
        iter_indices([3; 3]).map(|index| map.get_value([0, 1, 2].map(|a| first[a] + index[a] as isize))).sum()
    };
    let mut samples: Vec<f32> = points.filter(is_included).map(sum_voxels).collect();
    samples.sort_by(|a, b| b.total_cmp(a));
    Some(samples.get(..STRONGEST_SAMPLE_COUNT)?.iter().sum())
}
