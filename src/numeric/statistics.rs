//! Order statistics of large arrays, and the logistic function.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rayon::prelude::*;

use super::simd::dispatch_simd;

/// Values per parallel task. It is constant, so that sums do not depend on the thread count.
pub const CHUNK_LENGTH: usize = 1 << 16;
/// The number of indices that [`sample_indices`] returns.
pub const SAMPLE_COUNT: usize = 1 << 14;

/// Returns the log-odds of `probability`, which is clamped so that the result is finite at 0 and 1.
pub fn logit(probability: f32) -> f32 {
    let probability = probability.clamp(1e-6, 1.0 - 1e-6);
    (probability / (1.0 - probability)).ln()
}

/// Returns the probability with log-odds `logit`.
pub fn sigmoid<T: nalgebra::RealField>(logit: T) -> T {
    (T::one() + (-logit).exp()).recip()
}

/// Returns `ln(1 + eˣ)` without overflow. It is the cross-entropy of the logit `x` for a negative example.
pub fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// Returns the exact median of finite `values`, without copying a large array. For an even count, it is the upper of
/// the two middle values. `values` must not be empty.
pub fn compute_median(values: &[f32]) -> f32 {
    let rank = values.len() / 2;
    if values.len() <= 4 * SAMPLE_COUNT {
        return select_rank(&mut values.to_vec(), rank);
    }
    // A sample brackets the median, and one pass gathers the few values inside the bracket.
    let mut sample: Vec<f32> = sample_values(values).collect();
    let margin = 2 * SAMPLE_COUNT.isqrt();
    let [low, high] = [SAMPLE_COUNT / 2 - margin, SAMPLE_COUNT / 2 + margin].map(|rank| select_rank(&mut sample, rank));
    let brackets = [[low, high], [f32::NEG_INFINITY, low], [high, f32::INFINITY]];
    brackets
        .into_iter()
        .find_map(|bracket| select_rank_in_bracket(values, rank, bracket))
        .expect("the brackets cover all values")
}

/// Returns indices below `length` from a fixed seed. Evenly spaced indices could alias with a lattice.
pub fn sample_indices(length: usize) -> impl Iterator<Item = usize> {
    let mut rng = SmallRng::seed_from_u64(0);
    (0..SAMPLE_COUNT).map(move |_| rng.random_range(0..length))
}

/// Returns the values at [`sample_indices`].
pub fn sample_values(values: &[f32]) -> impl Iterator<Item = f32> {
    sample_indices(values.len()).map(|index| values[index])
}

/// Returns the value with the zero-based `rank` in ascending order. Reorders `values`.
pub fn select_rank(values: &mut [f32], rank: usize) -> f32 {
    *values.select_nth_unstable_by(rank, f32::total_cmp).1
}

/// Returns the value with `rank` if it lies in `[low, high]`. Values equal to a bound are counted and not copied,
/// because most values of a masked map are.
fn select_rank_in_bracket(values: &[f32], rank: usize, [low, high]: [f32; 2]) -> Option<f32> {
    let scan_chunk = |scratch: &mut Vec<f32>, chunk: &[f32]| {
        dispatch_simd(
            #[inline(always)]
            || {
                let mut counts = [0u32; 3];
                for &value in chunk {
                    counts[0] += u32::from(value < low);
                    counts[1] += u32::from(value <= low);
                    counts[2] += u32::from(value <= high);
                }
                let mut inside_count = 0;
                for &value in chunk {
                    scratch[inside_count] = value;
                    inside_count += usize::from((low < value) & (value < high));
                }
                (counts, scratch[..inside_count].to_vec())
            },
        )
    };
    let scans: Vec<_> = values.par_chunks(CHUNK_LENGTH).map_init(|| vec![0.0; CHUNK_LENGTH], scan_chunk).collect();
    let [below_low, up_to_low, up_to_high] =
        [0, 1, 2].map(|i| scans.iter().map(|(counts, _)| counts[i] as usize).sum::<usize>());
    let mut inside: Vec<f32> = scans.into_iter().flat_map(|(_, inside)| inside).collect();
    (below_low..up_to_high).contains(&rank).then(|| match rank.checked_sub(up_to_low) {
        None => low,
        Some(rank) if rank < inside.len() => select_rank(&mut inside, rank),
        Some(_) => high,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn median_is_exact_with_ties_and_masked_values() {
        for seed in 0..12 {
            let mut rng = SmallRng::seed_from_u64(seed as u64);
            let (masked_fraction, level_count) = ([0.0, 0.02, 0.5, 0.95][seed % 4], [1e6, 3.0, 100.0][seed % 3]);
            let mut values = vec![0.0; rng.random_range(2_000..200_000)];
            values.fill_with(|| match rng.random_bool(masked_fraction) {
                true => 0.0,
                false => (rng.random_range(-1.0..1.2f32) * level_count).round() / level_count,
            });
            let median = compute_median(&values);
            values.sort_unstable_by(f32::total_cmp);
            assert_eq!(median, values[values.len() / 2]);
        }
    }

    #[test]
    fn rank_outside_bracket_returns_none() {
        let values = [1.0, 2.0, 2.0, 3.0, 4.0, 5.0];
        let selected = [0, 1, 2, 3, 4, 5].map(|rank| select_rank_in_bracket(&values, rank, [2.0, 4.0]));
        assert_eq!(selected, [None, Some(2.0), Some(2.0), Some(3.0), Some(4.0), None]);
    }
}
