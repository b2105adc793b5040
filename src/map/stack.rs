//! Distinguishes image stacks from volumes by their values, where the header cannot.
//!
//! cryoSPARC writes the same header fields for both. In a volume, adjacent sections differ much less than distant
//! ones. In a stack the section order is arbitrary, so both differences are about equal.

use crate::numeric::simd::sum_weighted_rows;

const SAMPLED_BAND_COUNT: usize = 16;
const BLOCKS_PER_BAND: usize = 8;
const BLOCK_COUNT: usize = SAMPLED_BAND_COUNT * BLOCKS_PER_BAND;
const MAX_BAND_ROW_COUNT: usize = 4;
/// The index difference between sections that count as distant.
const DISTANT_LAG: usize = 8;
/// The smallest ratio of adjacent to distant mean squared difference at which sections count as independent.
const MIN_INDEPENDENCE_RATIO: f64 = 0.75;
/// A cubic box is almost always a volume, and a noisy volume has independent sections too. It counts as a stack only
/// if adjacent sections differ more than adjacent bands of rows, by this many standard errors.
const MIN_CUBIC_SIGNIFICANCE: f64 = 7.0;
/// In a cubic stack, adjacent sections also have at most this fraction of the covariance of adjacent bands.
const MAX_CUBIC_COVARIANCE_RATIO: f64 = 0.3;

/// Sums over small blocks of one section. Summing suppresses pixel noise.
pub(super) struct SectionSample {
    block_sums: [f64; BLOCK_COUNT],
    /// The mean squared difference between each block's sum and that of the same block in the next band of rows.
    band_difference: f64,
}

impl SectionSample {
    /// Samples a square `section` of finite values, with `edge_length` of at least 2.
    pub fn new(section: &[f32], edge_length: usize) -> SectionSample {
        let row_count = (edge_length / SAMPLED_BAND_COUNT).clamp(1, MAX_BAND_ROW_COUNT);
        let mut column_sums = vec![0.0; edge_length];
        let [block_sums, next_block_sums] = [0, row_count].map(|row_offset| {
            let mut block_sums = [0.0; BLOCK_COUNT];
            for (band, sums) in block_sums.chunks_mut(BLOCKS_PER_BAND).enumerate() {
                let first_row = (2 * band + 1) * (edge_length + 1 - 2 * row_count) / (2 * SAMPLED_BAND_COUNT);
                let rows = &section[(first_row + row_offset) * edge_length..];
                sum_weighted_rows(&mut column_sums, &[1.0; MAX_BAND_ROW_COUNT][..row_count], |row| {
                    &rows[row * edge_length..]
                });
                for (block, sum) in sums.iter_mut().enumerate() {
                    let [start, end] = [block, block + 1].map(|block| block * edge_length / BLOCKS_PER_BAND);
                    *sum = column_sums[start..end].iter().sum::<f32>().into();
                }
            }
            block_sums
        });
        SectionSample { block_sums, band_difference: compute_mean_squared_difference(&block_sums, &next_block_sums) }
    }
}

/// Returns whether `samples`, one for each section of a file, come from separate images of `edge_length` pixels.
pub(super) fn is_image_stack(samples: &[SectionSample], edge_length: usize) -> bool {
    if samples.len() < 2 {
        return false;
    }
    let compute_section_difference = |lag: usize| {
        let pairs = samples.iter().zip(&samples[lag..]);
        let sum: f64 = pairs.map(|(a, b)| compute_mean_squared_difference(&a.block_sums, &b.block_sums)).sum();
        sum / (samples.len() - lag) as f64
    };
    let adjacent_difference = compute_section_difference(1);
    let distant_difference = compute_section_difference(DISTANT_LAG.min(samples.len() / 2));
    let band_difference = samples.iter().map(|sample| sample.band_difference).sum::<f64>() / samples.len() as f64;
    let independent_block_count = BLOCKS_PER_BAND.min(edge_length) * SAMPLED_BAND_COUNT.min(edge_length / 2);
    let relative_error = (3.0 / (independent_block_count * samples.len()) as f64).sqrt();
    let is_anisotropic = adjacent_difference > (1.0 + MIN_CUBIC_SIGNIFICANCE * relative_error) * band_difference
        && distant_difference - adjacent_difference
            < MAX_CUBIC_COVARIANCE_RATIO * (distant_difference - band_difference);
    adjacent_difference > MIN_INDEPENDENCE_RATIO * distant_difference
        && (samples.len() != edge_length || is_anisotropic)
}

fn compute_mean_squared_difference(a: &[f64; BLOCK_COUNT], b: &[f64; BLOCK_COUNT]) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f64>() / BLOCK_COUNT as f64
}
