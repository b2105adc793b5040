//! Attenuates the high frequencies of an over-sharpened map, whose ripples hide the shape of its domains.

use super::extremes::CellExtremes;
use super::solvent_mask::CELL_LENGTH;
use crate::geometry::{Volume, iter_indices};
use crate::numeric::statistics::{SAMPLE_COUNT, sample_values, select_rank};

/// A map is over-sharpened if voxels at a lag of 1, 2 or 3 have a lower correlation than this. Ripples are
/// anticorrelated at about half their wavelength. Simulated maps at 3 Å have at least 0.25 at a lag of 1, and −0.08 beyond.
const MIN_CORRELATIONS: [f32; 3] = [0.08, -0.13, -0.13];
/// An over-sharpened map is smoothed until it has these correlations.
const TARGET_CORRELATIONS: [f32; 3] = [0.3, 0.1, 0.1];
/// The weight of each of the two neighbours along an axis. One pass corresponds to a B factor of about 60 Å².
const NEIGHBOR_WEIGHT: f32 = 0.1;
const MAX_PASS_COUNT: usize = 12;

/// Smooths `volume` if it is over-sharpened, and returns the extremes of the result about its median.
pub fn reduce_sharpening(volume: &mut Volume) -> CellExtremes {
    let mut pass_count = 0;
    loop {
        let solvent_level = select_rank(&mut sample_values(&volume.data).collect::<Vec<_>>(), SAMPLE_COUNT / 2);
        let extremes = CellExtremes::new(volume, solvent_level);
        let limits = if pass_count == 0 { MIN_CORRELATIONS } else { TARGET_CORRELATIONS };
        let cells = extremes.list_most_extreme_cells();
        let is_under_limit = |(limit, lag)| {
            measure_correlation(volume, solvent_level, &cells, lag).is_some_and(|correlation| correlation < limit)
        };
        if pass_count == MAX_PASS_COUNT || !limits.into_iter().zip(1..).any(is_under_limit) {
            return extremes;
        }
        smooth_volume(volume);
        pass_count += 1;
    }
}

/// Returns the median, over `cells`, of the correlation about `solvent_level` between voxels that are `lag` apart.
fn measure_correlation(volume: &Volume, solvent_level: f32, cells: &[[usize; 3]], lag: usize) -> Option<f32> {
    let get_deviation = |index| f64::from(volume.get_value(index) - solvent_level);
    let correlate_cell = |cell: &[usize; 3]| {
        let (mut product_sum, mut square_sum) = (0.0, 0.0);
        for offset in iter_indices([CELL_LENGTH; 3]) {
            let index = [0, 1, 2].map(|axis| cell[axis] * CELL_LENGTH + offset[axis]);
            for axis in 0..3 {
                let mut neighbor = index;
                neighbor[axis] += lag;
                if (0..3).all(|axis| neighbor[axis] < volume.size[axis]) {
                    let [a, b] = [index, neighbor].map(get_deviation);
                    (product_sum, square_sum) = (product_sum + a * b, square_sum + (a * a + b * b) / 2.0);
                }
            }
        }
        (square_sum > 0.0).then(|| (product_sum / square_sum) as f32)
    };
    let mut correlations: Vec<f32> = cells.iter().filter_map(correlate_cell).collect();
    let middle = correlations.len() / 2;
    (!correlations.is_empty()).then(|| select_rank(&mut correlations, middle))
}

/// Mixes each voxel with its two neighbours along each axis in turn. Constant regions are unchanged.
fn smooth_volume(volume: &mut Volume) {
    let mut stride = 1;
    for length in volume.size {
        let mut differences = vec![0.0; stride * (length - 1)];
        for line in volume.data.chunks_mut(stride * length) {
            for ((difference, value), next) in differences.iter_mut().zip(&*line).zip(&line[stride..]) {
                *difference = NEIGHBOR_WEIGHT * (next - value);
            }
            line.iter_mut().zip(&differences).for_each(|(value, difference)| *value += difference);
            line[stride..].iter_mut().zip(&differences).for_each(|(value, difference)| *value -= difference);
        }
        stride *= length;
    }
}
