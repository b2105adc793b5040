//! The forward and backward computation of `activation(norm(raw) + residual)`.
//!
//! The `unsafe` functions have the requirements of [`super::voxelwise`].

use super::voxelwise::{Voxel, map_voxels};
use crate::nn::cpu::isa::Simd;
use crate::nn::cpu::normalization::ChannelSums;
use crate::nn::cpu::tensor::{BLOCK, TensorView};
use crate::nn::network::EPSILON;

/// The normalization of the samples that share statistics: a batch, or one map.
pub struct Normalization {
    /// Total number of voxels in those samples.
    voxel_count: f64,
    /// The mean and the biased variance of each channel.
    pub moments: Vec<[f64; 2]>,
    factor: Vec<Voxel>,
    shift: Vec<Voxel>,
}

/// Three sums over voxels for each channel: the pre-activation gradient, its product with the raw value, and the
/// gradient of the PReLU slope.
pub type GradientSums = Vec<[f64; 3]>;

impl Normalization {
    pub fn identity(channels: usize) -> Normalization {
        let filled = |value| vec![[value; BLOCK]; channels.div_ceil(BLOCK)];
        Normalization { voxel_count: 0.0, moments: Vec::new(), factor: filled(1.0), shift: filled(0.0) }
    }

    pub fn new<'a>(
        parts: impl Iterator<Item = &'a (usize, ChannelSums)>,
        voxel_count: usize,
        gain: &[f32],
        shift: &[f32],
    ) -> Self {
        let mut sums = vec![ChannelSums::default(); gain.len().div_ceil(BLOCK)];
        parts.for_each(|(block, part)| sums[*block].add(part));
        let moments = (0..gain.len()).map(|c| {
            let [mean, square] = [0, 1].map(|power| sums[c / BLOCK].0[power][c % BLOCK] / voxel_count as f64);
            [mean, (square - mean * mean).max(0.0)]
        });
        Normalization::from_moments(moments, voxel_count as f64, gain, shift)
    }

    /// Creates a normalization with fixed statistics. They equal those of infinitely many voxels, on which one voxel
    /// has no effect.
    pub fn from_fixed_statistics(mean: &[f32], variance: &[f32], gain: &[f32], shift: &[f32]) -> Self {
        let moments = mean.iter().zip(variance).map(|(&mean, &variance)| [mean.into(), variance.into()]);
        Normalization::from_moments(moments, f64::INFINITY, gain, shift)
    }

    fn from_moments(moments: impl Iterator<Item = [f64; 2]>, voxel_count: f64, gain: &[f32], shift: &[f32]) -> Self {
        let mut norm = Normalization { voxel_count, ..Normalization::identity(gain.len()) };
        for (c, [mean, variance]) in moments.enumerate() {
            let factor = f64::from(gain[c]) / (variance + EPSILON).sqrt();
            norm.moments.push([mean, variance]);
            norm.factor.as_flattened_mut()[c] = factor as f32;
            norm.shift.as_flattened_mut()[c] = shift[c] - (mean * factor) as f32;
        }
        norm
    }

    pub unsafe fn activate<S: Simd>(
        &self,
        raw: &TensorView,
        residual: Option<&TensorView>,
        slope: f32,
        target: &TensorView,
    ) {
        // SAFETY: the instruction set is available, the sources are initialized, and `target` is exclusive.
        unsafe {
            map_voxels::<S, 2, 2, 0>(
                target,
                [Some(raw), residual],
                [&self.factor, &self.shift],
                #[inline(always)]
                |[raw, residual], [factor, shift], _| {
                    S::activate(S::add(S::mul_add(raw, factor, shift), residual), slope)
                },
            );
        }
    }

    /// Computes the pre-activation gradient. `sources` holds two terms of the output gradient, the raw values, and the
    /// residual.
    pub unsafe fn backward_activation<S: Simd>(
        &self,
        sources: [Option<&TensorView>; 4],
        slope: f32,
        target: &TensorView,
    ) -> GradientSums {
        // SAFETY: the instruction set is available, the sources are initialized, and `target` is exclusive.
        unsafe {
            map_voxels::<S, 4, 2, 3>(
                target,
                sources,
                [&self.factor, &self.shift],
                #[inline(always)]
                |[first_term, second_term, raw, residual], [factor, shift], sums| {
                    let (output_gradient, value) =
                        (S::add(first_term, second_term), S::add(S::mul_add(raw, factor, shift), residual));
                    let input_gradient =
                        S::select(value, output_gradient, S::mul_add(output_gradient, S::splat(slope), S::splat(0.0)));
                    *sums = [
                        S::add(sums[0], input_gradient),
                        S::mul_add(input_gradient, raw, sums[1]),
                        S::select(value, sums[2], S::mul_add(output_gradient, value, sums[2])),
                    ];
                    input_gradient
                },
            )
        }
    }

    pub fn compute_gain_gradient(&self, sums: &GradientSums, channel: usize) -> f64 {
        let ([mean, variance], [gradient_sum, weighted_sum, _]) = (self.moments[channel], sums[channel]);
        (weighted_sum - mean * gradient_sum) / (variance + EPSILON).sqrt()
    }

    /// Computes the gradient of the raw values from the pre-activation gradient, including their effect on the
    /// statistics. `sums` covers all samples that share the statistics.
    pub unsafe fn backward_normalization<S: Simd>(
        &self,
        sums: &GradientSums,
        gradient: &TensorView,
        raw: &TensorView,
        target: &TensorView,
    ) {
        let mut terms = [(); 2].map(|()| vec![[0.0; BLOCK]; self.factor.len()]);
        for (c, [mean, variance]) in self.moments.iter().enumerate() {
            let factor = f64::from(self.factor.as_flattened()[c]) / self.voxel_count;
            let linear = -factor * self.compute_gain_gradient(sums, c) / (variance + EPSILON).sqrt();
            terms[0].as_flattened_mut()[c] = linear as f32;
            terms[1].as_flattened_mut()[c] = (-factor * sums[c][0] - linear * mean) as f32;
        }
        // SAFETY: the instruction set is available, the sources are initialized, and `target` is exclusive.
        unsafe {
            map_voxels::<S, 2, 3, 0>(
                target,
                [Some(gradient), Some(raw)],
                [&self.factor, &terms[0], &terms[1]],
                #[inline(always)]
                |[gradient, raw], [factor, linear, constant], _| {
                    S::mul_add(gradient, factor, S::mul_add(raw, linear, constant))
                },
            );
        }
    }
}
