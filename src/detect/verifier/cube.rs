//! The verifier's input: the density resampled in the frame of a pose.

use std::sync::LazyLock;

use crate::detect::prepared::PreparedMap;
use crate::geometry::{GridShape, Point, Pose, Vector, Volume, iter_indices};
use crate::map::GRID_SPACING_ANGSTROM;
use crate::model::architecture::VERIFIER_EDGE_LENGTH as EDGE_LENGTH;
use crate::numeric::interpolate::sample_trilinear;
use crate::numeric::simd::dispatch_simd;

/// The shape of the verifier's input.
pub const CUBE_SIZE: GridShape = [EDGE_LENGTH; 3];
/// The sample spacing along the template's axes. It is coarser along z, the direction of the strands and of a Fab's
/// long axis.
const SPACING_ANGSTROM: [f64; 3] = [2.2, 2.2, 2.8];
/// The cube's centre on the template's z axis. The cube covers a Fab's constant domains and the epitope.
const CENTRE_Z_ANGSTROM: f64 = -14.0;
/// The normalisation window has weight 1 within the first radius of the template's origin, and 0 beyond the second.
const WINDOW_RADII_ANGSTROM: [f64; 2] = [16.0, 28.0];
/// The lower bound on the standard deviation, in the proposal network's units. It limits the gain in masked regions.
const MIN_STANDARD_DEVIATION: f32 = 0.004;
/// The range of the standardised values. It limits the influence of much stronger neighbours.
const STANDARDIZED_RANGE: [f32; 2] = [-4.0, 6.0];

/// The weights of the normalisation window, which sum to 1.
static WINDOW_WEIGHTS: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let [inner, outer] = WINDOW_RADII_ANGSTROM;
    let compute_weight =
        |index| ((outer - get_template_position(index).coords.norm()) / (outer - inner)).clamp(0.0, 1.0);
    let total: f64 = iter_indices(CUBE_SIZE).map(compute_weight).sum();
    iter_indices(CUBE_SIZE).map(|index| (compute_weight(index) / total) as f32).collect()
});

fn get_template_position(index: [usize; 3]) -> Point {
    let middle = (EDGE_LENGTH - 1) as f64 / 2.0;
    Point::new(0.0, 0.0, CENTRE_Z_ANGSTROM)
        + Vector::from_fn(|axis, _| (index[axis] as f64 - middle) * SPACING_ANGSTROM[axis])
}

/// Samples the map in the frame of `pose`, which is relative to the grid, and standardises the values by their mean
/// and standard deviation around the template's origin.
pub fn extract_cube(prepared: &PreparedMap, pose: &Pose) -> Volume {
    let (grid, mut cube) = (&prepared.grid, Volume::zeros(CUBE_SIZE));
    let x_step: [f32; 3] = (pose.rotation * Vector::x() * (SPACING_ANGSTROM[0] / GRID_SPACING_ANGSTROM)).cast().into();
    dispatch_simd(
        #[inline(always)]
        || {
            for (row_index, row) in cube.data.chunks_exact_mut(EDGE_LENGTH).enumerate() {
                let first = pose * get_template_position([0, row_index % EDGE_LENGTH, row_index / EDGE_LENGTH]);
                let first: [f32; 3] = ((first - grid.origin) / GRID_SPACING_ANGSTROM).cast().into();
                for (x, value) in row.iter_mut().enumerate() {
                    let position = [0, 1, 2].map(|axis| first[axis] + x as f32 * x_step[axis]);
                    *value = prepared.scale * sample_trilinear(&grid.volume, position);
                }
            }
        },
    );
    let (mut mean, mut mean_square) = (0.0, 0.0);
    for (value, weight) in cube.data.iter().zip(&*WINDOW_WEIGHTS) {
        mean += weight * value;
        mean_square += weight * value * value;
    }
    let gain = (mean_square - mean * mean).max(MIN_STANDARD_DEVIATION.powi(2)).sqrt().recip();
    let [low, high] = STANDARDIZED_RANGE;
    cube.data.iter_mut().for_each(|value| *value = ((*value - mean) * gain).max(low).min(high));
    cube
}
