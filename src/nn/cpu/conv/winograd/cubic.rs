//! 3D Winograd convolution F(4×4×4, 3×3×3), with an eighth of the multiplications. It computes a complete f32 tensor
//! that a per-map normalization follows.
//!
//! A *patch* is 6×6×6 input voxels, which give 4×4×4 outputs. A task transforms its patches to
//! `[position][block][patch][32 channels]`, and applies any deferred normalization while reading. The products of each
//! of the 216 positions overwrite the inputs of the previous position, which are still in the cache.

use std::mem::MaybeUninit;
use std::ops::Range;

use rayon::prelude::*;

use super::weights::WinogradWeights;
use super::{POSITIONS, apply_input_transform, apply_output_transform, six, split_evenly};
use crate::nn::cpu::isa::{Simd, prefetch, run_vectorized};
use crate::nn::cpu::normalization::{Affine, ChannelSums};
use crate::nn::cpu::operands::Operands;
use crate::nn::cpu::tensor::{BLOCK, CacheLine, TensorView};
use crate::nn::filter::Filter;

/// Number of f32 values in a cache line.
const VALUES_PER_LINE: usize = size_of::<CacheLine>() / size_of::<f32>();

pub struct Cubic<S>(WinogradWeights<S, 6>);

impl<S: Simd> Cubic<S> {
    pub fn new(filter: &Filter) -> Cubic<S> {
        assert_eq!(S::PACKING, 1);
        Cubic(WinogradWeights::new(filter))
    }

    /// Computes the complete target tensor without bias or activation, and returns its per-block sums.
    ///
    /// # Safety
    /// The instruction set must be available, and all planes of the inputs must be initialized.
    pub unsafe fn run(&self, operands: &Operands) -> Vec<(usize, ChannelSums)> {
        let patches = operands.target.layout.size.iter().map(|n| n.div_ceil(4)).product();
        // Small tasks stay in the cache. However, each task reads all weights, and those of a wide layer do not fit in
        // it.
        let max_task_patches = if self.0.blocks.len() * self.0.output_block_count > 16 { 36 } else { 12 };
        // SAFETY: the caller guarantees the instruction set and the inputs, and tasks write disjoint voxels.
        let run = |scratch: &mut Vec<CacheLine>, patches| unsafe { self.run_task(operands, patches, scratch) };
        split_evenly(0..patches, max_task_patches)
            .collect::<Vec<_>>()
            .into_par_iter()
            .map_init(Vec::new, run)
            .flatten_iter()
            .collect()
    }

    unsafe fn run_task(
        &self,
        operands: &Operands,
        patches: Range<usize>,
        scratch: &mut Vec<CacheLine>,
    ) -> Vec<(usize, ChannelSums)> {
        let (weights, [count_x, count_y, _]) = (&self.0, operands.target.layout.size.map(|n| n.div_ceil(4)));
        let corner =
            |patch: usize| [patch % count_x, patch / count_x % count_y, patch / (count_x * count_y)].map(|n| 4 * n);
        let corners: Vec<[usize; 3]> = patches.map(corner).collect();
        // Pitches are in values. An odd number of cache lines spreads the positions over the cache sets.
        let block_pitch = corners.len() * BLOCK;
        let pitch = weights.blocks.len().max(weights.output_block_count) * block_pitch + VALUES_PER_LINE;
        scratch.reserve((6 * POSITIONS + 1) * pitch / VALUES_PER_LINE);
        let products = scratch.as_mut_ptr().cast::<f32>();
        let (inputs, mut segments) = (products.wrapping_add(pitch), Vec::new());
        // SAFETY: the inputs are initialized. The pitches keep every position within `scratch`, which is written before
        // it is read.
        unsafe {
            for (block_index, &(input, block)) in weights.blocks.iter().enumerate() {
                let (source, destination) = (&operands.inputs[input], inputs.add(block_index * block_pitch));
                transform_inputs::<S>(
                    source,
                    block,
                    operands.get_input_transform(input, block),
                    &corners,
                    destination,
                    pitch,
                );
            }
            for position in 0..6 * POSITIONS {
                let starts = (0..weights.blocks.len()).map(|block| position * pitch + block * block_pitch);
                segments.clear();
                segments.extend(starts.map(|start| inputs.add(start).cast_const().cast()));
                for block in 0..weights.output_block_count {
                    let destination = products.add(position * pitch + block * block_pitch);
                    weights.multiply([block, position / 6, position % 6], &segments, corners.len(), destination);
                }
            }
            let finish = |block| {
                transform_outputs::<S>(products.add(block * block_pitch), pitch, &corners, &operands.target, block)
            };
            (0..weights.output_block_count).map(|block| (block, finish(block))).collect()
        }
    }
}

/// Returns the index of a position among the 216.
#[inline(always)]
fn get_position_index([x, y, z]: [usize; 3]) -> usize {
    (y * 6 + x) * 6 + z
}

/// Transforms the patches whose first outputs are `corners`, and writes their positions with a stride of `pitch`.
unsafe fn transform_inputs<S: Simd>(
    source: &TensorView,
    block: usize,
    affine: &Affine,
    corners: &[[usize; 3]],
    destination: *mut f32,
    pitch: usize,
) {
    let [nx, ny, nz] = source.layout.size;
    // SAFETY: only voxels within `source` are read, and the caller reserved 216 positions at `destination`.
    unsafe {
        run_vectorized::<S, _>(
            #[inline(always)]
            || {
                // Slices perpendicular to x, transformed along y and z. A patch shares two with the previous patch.
                let mut slices = MaybeUninit::<[[S::Vector; POSITIONS]; 8]>::uninit();
                let slices = slices.as_mut_ptr().cast::<S::Vector>();
                let (zero, mut rows) = (S::splat(0.0), [std::ptr::null::<f32>(); POSITIONS]);
                for first in (0..BLOCK).step_by(S::LANES) {
                    for (patch, &[x, y, z]) in corners.iter().enumerate() {
                        let starts_row = patch == 0 || x == 0;
                        for (index, row) in rows.iter_mut().enumerate().filter(|_| starts_row) {
                            let [y, z] = [(y + index % 6).wrapping_sub(1), (z + index / 6).wrapping_sub(1)];
                            *row = if y < ny && z < nz {
                                source.get_row_pointer::<f32>(z, block, y as isize).add(first)
                            } else {
                                std::ptr::null()
                            };
                        }
                        for x in x + if starts_row { 0 } else { 2 }..x + 6 {
                            let (slice, source_x) = (slices.add(x % 8 * POSITIONS), x.wrapping_sub(1));
                            if source_x >= nx {
                                slice.write_bytes(0, POSITIONS);
                                continue;
                            }
                            for k in 0..6 {
                                let column = apply_input_transform::<S>(six!(j => match rows[k * 6 + j] {
                                    row if row.is_null() => zero,
                                    row => {
                                        prefetch(row.wrapping_add((source_x + 3) * BLOCK));
                                        affine.apply::<S>(S::Wide::load_transformed(row.add(source_x * BLOCK)), first)
                                    }
                                }));
                                six!(j => slice.add(j * 6 + k).write(column[j]));
                            }
                            for j in 0..6 {
                                let column = apply_input_transform::<S>(six!(k => slice.add(j * 6 + k).read()));
                                six!(k => slice.add(j * 6 + k).write(column[k]));
                            }
                        }
                        let (slices, destination) =
                            (six!(i => slices.add((x + i) % 8 * POSITIONS)), destination.add(patch * BLOCK + first));
                        for j in 0..6 {
                            for k in 0..6 {
                                let row = apply_input_transform::<S>(six!(i => slices[i].add(j * 6 + k).read()));
                                six!(i => destination.add(get_position_index([i, j, k]) * pitch).cast::<S::Vector>().write(row[i]));
                            }
                        }
                    }
                }
            },
        );
    }
}

/// Applies the inverse transform to products with a stride of `pitch`, writes the outputs, and returns their sums.
unsafe fn transform_outputs<S: Simd>(
    products: *const f32,
    pitch: usize,
    corners: &[[usize; 3]],
    target: &TensorView,
    block: usize,
) -> ChannelSums {
    let (size, row, mut sums) = (target.layout.size, target.layout.get_row_voxel_count() * BLOCK, [[0.0; BLOCK]; 2]);
    // SAFETY: the products are initialized. Only voxels within `target` are written, and only a row's first patch
    // writes its padding.
    unsafe {
        for (patch, &corner @ [x, y, z]) in corners.iter().enumerate() {
            let [width, height, depth] = [0, 1, 2].map(|axis| 4.min(size[axis] - corner[axis]));
            let planes =
                [0, 1, 2, 3].map(|k| target.get_row_pointer::<f32>(z + k, block, y as isize).wrapping_add(x * BLOCK));
            run_vectorized::<S, _>(
                #[inline(always)]
                || {
                    let mut partial = MaybeUninit::<[[S::Vector; POSITIONS]; 4]>::uninit();
                    let partial = partial.as_mut_ptr().cast::<S::Vector>();
                    for first in (0..BLOCK).step_by(S::LANES) {
                        let products = products.add(patch * BLOCK + first);
                        for position in 0..POSITIONS {
                            let column = apply_output_transform::<S>(
                                six!(k => S::Wide::load_transformed(products.add((position * 6 + k) * pitch))),
                            );
                            for k in 0..4 {
                                partial.add(k * POSITIONS + position).write(column[k]);
                            }
                        }
                        let (mut values, mut squares) = (S::splat(0.0), S::splat(0.0));
                        for k in 0..depth {
                            let plane = partial.add(k * POSITIONS);
                            for i in 0..6 {
                                let column = apply_output_transform::<S>(six!(j => plane.add(j * 6 + i).read()));
                                for j in 0..4 {
                                    plane.add(j * 6 + i).write(column[j]);
                                }
                            }
                            for j in 0..height {
                                let (outputs, destination) = (
                                    apply_output_transform::<S>(six!(i => plane.add(j * 6 + i).read())),
                                    planes[k].add(j * row + first),
                                );
                                for i in 0..4 {
                                    if i < width {
                                        (values, squares) =
                                            (S::add(values, outputs[i]), S::mul_add(outputs[i], outputs[i], squares));
                                        prefetch(destination.wrapping_add((i + 4) * BLOCK));
                                        destination.add(i * BLOCK).cast::<S::Vector>().write(outputs[i]);
                                    }
                                }
                            }
                        }
                        for (sums, part) in sums.iter_mut().zip([values, squares]) {
                            let sum = sums[first..].as_mut_ptr().cast::<S::Vector>();
                            sum.write_unaligned(S::add(sum.read_unaligned(), part));
                        }
                    }
                },
            );
            for index in (0..depth * height).filter(|_| x == 0) {
                target.clear_padding(z + index / height, block, y + index % height);
            }
        }
    }
    sums.into()
}
