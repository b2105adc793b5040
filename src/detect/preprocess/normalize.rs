//! Estimates the solvent level and the intensity scale of a map without copying it.

use rayon::prelude::*;

use crate::numeric::simd::{LANES, dispatch_simd};
use crate::numeric::statistics::{CHUNK_LENGTH, SAMPLE_COUNT, compute_median, sample_indices, sample_values};

/// The value to which typical strong density is scaled.
const SCALED_PEAK: f32 = 0.8;
/// The range to which networks clamp the scaled density.
pub const SCALED_RANGE: [f32; 2] = [-1.0, 3.0];
/// The scale estimate clamps values to the one with this rank from the top.
const OUTLIER_COUNT: usize = 32;
/// A value over this many standard deviations of the noise counts as density.
const NOISE_THRESHOLD_SIGMAS: f64 = 4.5;
/// The box size to which noise is down-weighted: 200 Å along each edge at 2 Å.
const REFERENCE_BOX_VOXEL_COUNT: f64 = 1e6;
/// For a large particle, the reference box has this many voxels per voxel of density.
const REFERENCE_BOX_TO_DENSITY_RATIO: f64 = 30.0;
/// A run of this many non-zero voxels is inside a mask: thresholded protein has shorter runs, and masks are wider.
const UNMASKED_RUN_LENGTH: usize = 16;
/// The solvent differs from a mask's zero level if it is offset by this many standard deviations.
const MIN_SOLVENT_OFFSET_SIGMAS: f32 = 2.0;
/// The ratio of the standard deviation to the median absolute deviation, for Gaussian noise.
const SIGMA_PER_MAD: f32 = 1.4826;

/// Subtracts the solvent level from `values`, and returns it.
///
/// The level is the median (within the mask, if there is one), or `min_level` if that is higher: with a lower level
/// the entire box would count as density. Values under `min_level` become zero.
pub fn remove_solvent(values: &mut [f32], min_level: Option<f32>) -> f32 {
    let floor = min_level.unwrap_or(f32::NEG_INFINITY);
    let masked_solvent = estimate_masked_solvent(values);
    let level = masked_solvent.map_or_else(|| compute_median(values), |(level, _)| level).max(floor);
    // A soft mask edge falls from the solvent level to zero, and would remain as a negative shell.
    let floor = masked_solvent.map_or(floor, |(level, sigma)| floor.max(level - NOISE_THRESHOLD_SIGMAS as f32 * sigma));
    subtract_level(values, level, |value| (value > floor) & (value != 0.0 || masked_solvent.is_none()));
    level
}

/// Returns the level and standard deviation of the solvent in a map that is masked or padded with zeros, if that level
/// differs significantly from zero. The global median would then be zero, or would leave the mask as density.
fn estimate_masked_solvent(values: &[f32]) -> Option<(f32, f32)> {
    const MIDDLE: usize = UNMASKED_RUN_LENGTH / 2;
    let runs = sample_indices(values.len()).filter_map(|start| values.get(start..start + UNMASKED_RUN_LENGTH));
    let (masked, unmasked): (Vec<&[f32]>, Vec<_>) = runs.partition(|run| run[MIDDLE] == 0.0);
    let mut interior: Vec<f32> = unmasked.iter().filter(|run| !run.contains(&0.0)).map(|run| run[MIDDLE]).collect();
    // A thresholded map also has zeros, but they occur throughout the particle.
    if 20 * masked.len() < SAMPLE_COUNT || 2 * interior.len() <= unmasked.len() || interior.len() < 100 {
        return None;
    }
    let level = compute_median(&interior);
    interior.iter_mut().for_each(|value| *value = (*value - level).abs());
    let sigma = SIGMA_PER_MAD * compute_median(&interior);
    // The interior of a blurred, tightly masked particle is also flat, but no value exceeds it significantly.
    let has_density = || values.par_iter().any(|&value| value > level + NOISE_THRESHOLD_SIGMAS as f32 * sigma);
    (level.abs() > MIN_SOLVENT_OFFSET_SIGMAS * sigma && has_density()).then_some((level, sigma))
}

/// Subtracts `level` from the values for which `is_retained` is true, and sets the others to zero.
pub fn subtract_level(values: &mut [f32], level: f32, is_retained: impl Fn(f32) -> bool + Sync) {
    let update_value = |value: &mut f32| *value = if is_retained(*value) { *value - level } else { 0.0 };
    values.par_chunks_mut(CHUNK_LENGTH).for_each(|chunk| chunk.iter_mut().for_each(update_value));
}

/// Returns the factor that scales typical strong density to the networks' units, or `None` if no value is positive.
pub fn compute_intensity_scale(values: &[f32]) -> Option<f32> {
    Some(SCALED_PEAK / estimate_typical_peak(values)?)
}

/// Returns `Σp⁴ / Σp³`, where `p` is `values` clamped to between zero and the [`OUTLIER_COUNT`]th largest.
///
/// In a large, noisy box the solvent would outweigh a small particle, so values within the noise are down-weighted to
/// their share in the reference box.
fn estimate_typical_peak(values: &[f32]) -> Option<f32> {
    let largest = values.par_chunks(4 * CHUNK_LENGTH).map(find_largest_positive).reduce(Vec::new, |mut a, b| {
        b.into_iter().for_each(|value| insert_largest(&mut a, value));
        a
    });
    let cap = *largest.last()?;
    // Noise is symmetric about zero, whereas density and masked voxels are not negative.
    let negative: Vec<f64> =
        sample_values(values).filter(|&value| value < 0.0).map(|value| (value / cap).into()).collect();
    let sigma = (negative.iter().map(|value| value * value).sum::<f64>() / negative.len().max(1) as f64).sqrt();
    let noise_voxel_count = 2.0 * values.len() as f64 * negative.len() as f64 / SAMPLE_COUNT as f64;

    let noise_threshold = (NOISE_THRESHOLD_SIGMAS * sigma) as f32;
    let chunk_moments: Vec<_> =
        values.par_chunks(CHUNK_LENGTH).map(|chunk| sum_moments(chunk, cap, noise_threshold)).collect();
    let [cubes, fourths, dense_voxel_count, dense_cubes, dense_fourths] =
        std::array::from_fn(|i| chunk_moments.iter().map(|moments| moments[i]).sum::<f64>());
    let reference_voxel_count = REFERENCE_BOX_VOXEL_COUNT.max(REFERENCE_BOX_TO_DENSITY_RATIO * dense_voxel_count);
    let noise_weight = (reference_voxel_count / noise_voxel_count).min(1.0);
    let reweight = |total: f64, dense: f64| dense + noise_weight * (total - dense);
    Some(cap * (reweight(fourths, dense_fourths) / reweight(cubes, dense_cubes)) as f32)
}

/// With `p = value / cap`, returns `Σp³` and `Σp⁴`, then the count, `Σp³` and `Σp⁴` of the `p` over `noise_threshold`.
fn sum_moments(values: &[f32], cap: f32, noise_threshold: f32) -> [f64; 5] {
    dispatch_simd(
        #[inline(always)]
        move || {
            let mut sums = [[0.0f32; LANES]; 5];
            let (full_blocks, remainder) = values.as_chunks::<LANES>();
            let last_block = [std::array::from_fn(|i| remainder.get(i).copied().unwrap_or(0.0))];
            for blocks in [full_blocks, &last_block] {
                for block in blocks {
                    for i in 0..LANES {
                        // Powers of smaller values are negligible, and would be slow subnormal numbers.
                        let p = block[i] / cap;
                        let p = if p > 1e-6 { p.min(1.0) } else { 0.0 };
                        let (cube, is_dense) = (p * p * p, if p > noise_threshold { 1.0 } else { 0.0 });
                        sums[0][i] += cube;
                        sums[1][i] += cube * p;
                        sums[2][i] += is_dense;
                        sums[3][i] += is_dense * cube;
                        sums[4][i] += is_dense * cube * p;
                    }
                }
            }
            sums.map(|lanes| lanes.into_iter().map(f64::from).sum())
        },
    )
}

/// Returns the [`OUTLIER_COUNT`] largest positive values in descending order.
fn find_largest_positive(values: &[f32]) -> Vec<f32> {
    dispatch_simd(
        #[inline(always)]
        || {
            let mut largest = Vec::new();
            for block in values.chunks(256) {
                let threshold = largest.get(OUTLIER_COUNT - 1).copied().unwrap_or(f32::MIN_POSITIVE);
                if block.iter().fold(false, |any, &value| any | (value > threshold)) {
                    block
                        .iter()
                        .filter(|&&value| value > threshold)
                        .for_each(|&value| insert_largest(&mut largest, value));
                }
            }
            largest
        },
    )
}

fn insert_largest(largest: &mut Vec<f32>, value: f32) {
    largest.insert(largest.partition_point(|&other| other >= value), value);
    largest.truncate(OUTLIER_COUNT);
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// Returns uniform noise, partly masked to zero and quantised so that values tie.
    fn generate_values(seed: u64) -> Vec<f32> {
        let mut rng = SmallRng::seed_from_u64(seed);
        let masked_fraction = [0.0, 0.02, 0.5, 0.95][seed as usize % 4];
        let level_count = [1e6, 3.0, 100.0][seed as usize % 3];
        let draw_value =
            |rng: &mut SmallRng| if rng.random_bool(masked_fraction) { 0.0 } else { rng.random_range(-1.0..1.2f32) };
        (0..rng.random_range(2_000..200_000))
            .map(|_| (draw_value(&mut rng) * level_count).round() / level_count)
            .collect()
    }

    #[test]
    fn typical_peak_matches_formula_at_any_scale() {
        for (seed, scale) in (0..6).zip([1.0, 1e-25, 1e20].into_iter().cycle()) {
            let mut values: Vec<f32> = generate_values(seed).iter().map(|value| value * scale).collect();
            values[7] = 1e4 * scale;
            let cap = crate::numeric::statistics::select_rank(&mut values.clone(), values.len() - OUTLIER_COUNT);
            let sum_powers =
                |power| values.iter().map(|value| f64::from(value.clamp(0.0, cap)).powi(power)).sum::<f64>();
            let ratio = f64::from(estimate_typical_peak(&values).unwrap()) / (sum_powers(4) / sum_powers(3));
            assert!((ratio - 1.0).abs() < 1e-4, "seed {seed}: {ratio}");
        }
        assert_eq!(estimate_typical_peak(&[0.0, -1.0]), None);
    }

    #[test]
    fn typical_peak_is_independent_of_solvent_volume() {
        let mut rng = SmallRng::seed_from_u64(0);
        let get_particle = |index: usize| if index < 3000 { index as f32 / 3000.0 } else { 0.0 };
        let add_noise = |index| get_particle(index) + 0.05 * rng.sample::<f32, _>(rand_distr::StandardNormal);
        let values: Vec<f32> = (0..8_000_000).map(add_noise).collect();
        let ratio = estimate_typical_peak(&values).unwrap() / estimate_typical_peak(&values[..1_000_000]).unwrap();
        assert!((ratio - 1.0).abs() < 0.02, "{ratio}");
    }
}
