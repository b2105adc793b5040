//! Run-time dispatch of auto-vectorised loops.

/// Runs `work` compiled for the widest instruction set that the processor supports.
///
/// Only inlined code benefits: mark the closure, and every function that it calls, `#[inline(always)]`.
/// No operation is fused or reordered, so the result is identical on every processor.
#[inline]
pub fn dispatch_simd<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512dq,bmi2,lzcnt")]
        fn run_avx512<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx2,bmi2,lzcnt")]
        fn run_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        let has_avx2 =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi2") && is_x86_feature_detected!("lzcnt");
        if has_avx2
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
        {
            // SAFETY: the processor supports every feature that `run_avx512` enables, as detected above.
            return unsafe { run_avx512(work) };
        }
        if has_avx2 {
            // SAFETY: `has_avx2` implies every feature that `run_avx2` enables.
            return unsafe { run_avx2(work) };
        }
    }
    work()
}

/// The number of `f32` lanes in the widest vector. Sums with this many accumulators vectorise without reordering.
pub const LANES: usize = 16;

/// Computes `output[i] = Σ weights[k] · get_row(k)[i]`. Each row must be at least as long as `output`.
#[inline(always)]
pub fn sum_weighted_rows<'a>(output: &mut [f32], weights: &[f32], get_row: impl Fn(usize) -> &'a [f32]) {
    match output.len() {
        0..LANES => sum_row_blocks::<1>(output, weights, get_row),
        LANES..64 => sum_row_blocks::<LANES>(output, weights, get_row),
        _ => sum_row_blocks::<64>(output, weights, get_row),
    }
}

#[inline(always)]
fn sum_row_blocks<'a, const N: usize>(output: &mut [f32], weights: &[f32], get_row: impl Fn(usize) -> &'a [f32]) {
    for block in 0..output.len().div_ceil(N) {
        // The last block overlaps the previous one, which avoids a scalar remainder loop.
        let start = (block * N).min(output.len() - N);
        let mut sums = [0.0; N];
        for (k, &weight) in weights.iter().enumerate() {
            let values = &get_row(k)[start..start + N];
            for i in 0..N {
                sums[i] += weight * values[i];
            }
        }
        output[start..start + N].copy_from_slice(&sums);
    }
}
