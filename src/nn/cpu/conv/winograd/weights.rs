//! Winograd-transformed weights, packed for [`RowKernel`].

use std::marker::PhantomData;

use rayon::prelude::*;

use super::POSITIONS;
use crate::geometry::iter_indices;
use crate::nn::cpu::conv::tile::{Destination, RowKernel};
use crate::nn::cpu::isa::{Element, Product, Simd, run_vectorized};
use crate::nn::cpu::tensor::{BLOCK, CacheLine};
use crate::nn::filter::Filter;

pub type TransformedElement<S> = <<S as Simd>::Transformed as Product>::Element;

/// `DEPTH` is 3 for untransformed taps along z, or 6 for transformed positions.
pub struct WinogradWeights<S, const DEPTH: usize> {
    /// The input index and block index of each input block.
    pub blocks: Vec<(usize, usize)>,
    pub output_block_count: usize,
    /// `[block of outputs][position][group of 2 × LANES outputs][z][block][32 bits of input][output][PAIR]`.
    packed: Vec<CacheLine>,
    /// The quantization scales of integer weights, indexed by `[output block][position][output]`.
    scales: Vec<f32>,
    simd: PhantomData<fn() -> S>,
}

impl<S: Simd, const DEPTH: usize> WinogradWeights<S, DEPTH> {
    const GROUP: usize = 2 * S::LANES;

    /// Transforms and packs `filter`. Panics unless the instruction set is available.
    pub fn new(filter: &Filter) -> Self {
        assert!(S::is_available());
        let (blocks, output_block_count) =
            (filter.list_input_blocks(BLOCK), filter.output_channel_count.div_ceil(BLOCK));
        let (terms, mut scales) = (DEPTH * blocks.len() * BLOCK, vec![1.0; output_block_count * POSITIONS * BLOCK]);
        let length = POSITIONS * terms * BLOCK;
        let lines = length * size_of::<TransformedElement<S>>() / size_of::<CacheLine>();
        let mut packed = Vec::<CacheLine>::with_capacity(output_block_count * lines);
        let kernels = filter.kernel.par_chunks(BLOCK * 27 * filter.count_input_channels());
        let buffers = packed.spare_capacity_mut().par_chunks_mut(lines).zip(scales.par_chunks_mut(POSITIONS * BLOCK));
        // SAFETY: each chunk of spare capacity holds `length` weights, and all of them are written before `set_len`.
        unsafe {
            kernels.zip(buffers).for_each(|(kernels, (buffer, scales))| {
                if !S::Transformed::IS_INTEGER {
                    return Self::transform(filter, kernels, buffer.as_mut_ptr().cast());
                }
                let mut unquantized = vec![0.0; length];
                Self::transform(filter, kernels, unquantized.as_mut_ptr());
                for (index, (matrix, scales)) in
                    unquantized.chunks(terms * Self::GROUP).zip(scales.chunks_mut(Self::GROUP)).enumerate()
                {
                    let destination = buffer.as_mut_ptr().cast::<<S::Transformed as Product>::Weight>();
                    Self::quantize(matrix, scales, destination.add(index * matrix.len()));
                }
            });
            packed.set_len(output_block_count * lines);
        }
        let blocks = blocks.iter().map(|&(input, block, _)| (input, block)).collect();
        WinogradWeights { blocks, output_block_count, packed, scales, simd: PhantomData }
    }

    /// Transforms one output block, and writes it in the layout of `PACKING = 1`.
    unsafe fn transform(filter: &Filter, kernels: &[f32], destination: *mut f32) {
        let (blocks, kernel_length) = (filter.list_input_blocks(BLOCK), 27 * filter.count_input_channels());
        let terms = DEPTH * blocks.len() * BLOCK;
        // SAFETY: the instruction set is available, and `destination` holds `POSITIONS × terms × BLOCK` values.
        unsafe {
            run_vectorized::<S, _>(
                #[inline(always)]
                || {
                    for [k, block, _] in iter_indices([BLOCK, blocks.len(), 1]) {
                        // Indexed by the flattened (x, y) tap, then by z.
                        let mut taps = [[[0.0; BLOCK]; 6]; 9];
                        if let Some(channel) = blocks[block].2.clone().nth(k) {
                            for (output, kernel) in kernels.chunks(kernel_length).take(BLOCK).enumerate() {
                                let kernel = &kernel[channel * 27..][..27];
                                (0..27).for_each(|tap| taps[tap / 3][tap % 3][output] = kernel[tap]);
                            }
                        }
                        for column in taps.iter_mut().filter(|_| DEPTH == 6) {
                            *column = apply_weight_transform([column[0], column[1], column[2]]);
                        }
                        for z in 0..DEPTH {
                            let term = (z * blocks.len() + block) * BLOCK + k;
                            let mut rows = [[[0.0; BLOCK]; 6]; 3];
                            for y in 0..3 {
                                rows[y] = apply_weight_transform([taps[y][z], taps[3 + y][z], taps[6 + y][z]]);
                            }
                            for x in 0..6 {
                                let values = apply_weight_transform([rows[0][x], rows[1][x], rows[2][x]]);
                                for y in 0..6 {
                                    for first in (0..BLOCK).step_by(Self::GROUP) {
                                        let offset = ((y * 6 + x) * BLOCK + first) * terms + term * Self::GROUP;
                                        destination
                                            .add(offset)
                                            .copy_from_nonoverlapping(values[y][first..].as_ptr(), Self::GROUP);
                                    }
                                }
                            }
                        }
                    }
                },
            );
        }
    }

    /// Computes the quantization scale of each output of a `[term][output]` matrix, and writes the quantized weights.
    unsafe fn quantize(matrix: &[f32], scales: &mut [f32], destination: *mut <S::Transformed as Product>::Weight) {
        let (group, pair) = (Self::GROUP, S::Transformed::PACKING);
        // SAFETY: the instruction set is available, and `destination` holds `matrix.len()` weights.
        unsafe {
            run_vectorized::<S, _>(
                #[inline(always)]
                || {
                    let (mut maxima, mut sums, mut inverse_scales) = ([0f32; BLOCK], [0f32; BLOCK], [0f32; BLOCK]);
                    for row in matrix.chunks_exact(group) {
                        for output in 0..group {
                            maxima[output] = maxima[output].max(row[output].abs());
                            sums[output] += row[output].abs();
                        }
                    }
                    for output in 0..group {
                        scales[output] =
                            S::Transformed::compute_weight_scale(maxima[output], sums[output], matrix.len() / group);
                        inverse_scales[output] = scales[output].recip();
                    }
                    for (index, rows) in matrix.chunks_exact(group * pair).enumerate() {
                        for output in 0..group {
                            for k in 0..pair {
                                let weight = Element::from_f32(rows[k * group + output] * inverse_scales[output]);
                                destination.add((index * group + output) * pair + k).write(weight);
                            }
                        }
                    }
                },
            );
        }
    }

    /// Multiplies a row of patches at one (x, y) position by the weights from `z` on, for one output block.
    ///
    /// # Safety
    /// Each segment, and `destination`, must hold one block per patch. `segments` must list the input blocks of each
    /// `z` in order.
    pub unsafe fn multiply(
        &self,
        [block, position, z]: [usize; 3],
        segments: &[*const TransformedElement<S>],
        patches: usize,
        destination: *mut f32,
    ) {
        let terms = self.blocks.len() * BLOCK;
        for first in (0..BLOCK).step_by(Self::GROUP) {
            let output = (block * POSITIONS + position) * BLOCK + first;
            // SAFETY: `new` checked the instruction set, and the caller guarantees the sizes of the buffers.
            unsafe {
                S::run_kernel(RowKernel::<S, S::Transformed, BLOCK, BLOCK> {
                    segments,
                    weights: (self.packed.as_ptr().cast::<<S::Transformed as Product>::Weight>())
                        .add((output * DEPTH + z * Self::GROUP) * terms),
                    scales: self.scales[output..].as_ptr(),
                    bias: [0.0; BLOCK].as_ptr(),
                    slope: 1.0,
                    residual: None,
                    destination: Destination::F32(destination.add(first)),
                    pitch: BLOCK,
                    voxel_count: patches,
                });
            }
        }
    }
}

/// Computes `G·g`, which transforms three taps to six positions.
#[inline(always)]
fn apply_weight_transform([a, b, c]: [[f32; BLOCK]; 3]) -> [[f32; BLOCK]; 6] {
    let mut transformed = [[0.0; BLOCK]; 6];
    for i in 0..BLOCK {
        let (near, far) = ((a[i] + c[i]) * (-1.0 / 6.0), a[i] * (1.0 / 24.0) + c[i] * (1.0 / 6.0));
        let (sixth, twelfth) = (b[i] * (1.0 / 6.0), b[i] * (1.0 / 12.0));
        let values = [a[i] * 0.25, near - sixth, near + sixth, far + twelfth, far - twelfth, c[i]];
        (0..6).for_each(|position| transformed[position][i] = values[position]);
    }
    transformed
}
