//! 2D Winograd convolution F(4×4, 3×3) over x and y, with a quarter of the multiplications. It is direct along z, so a
//! slab can have any thickness.
//!
//! A *patch* is 6×6 voxels of a plane, which give 4×4 outputs. A task transforms its patches to
//! `[position][block][plane][patch][32 channels]`. For each of the 36 positions this is a row of patches, whose
//! segments are the blocks of three planes. The inverse transform handles one output block at a time.

use std::mem::MaybeUninit;
use std::ops::Range;

use rayon::prelude::*;

use super::weights::{TransformedElement, WinogradWeights};
use super::{POSITIONS, apply_input_transform, apply_output_transform, six, split_evenly};
use crate::geometry::iter_indices;
use crate::nn::cpu::isa::{Lanes, Simd, run_vectorized};
use crate::nn::cpu::normalization::ChannelSums;
use crate::nn::cpu::operands::Operands;
use crate::nn::cpu::tensor::{BLOCK, CacheLine, TensorView};
use crate::nn::filter::Filter;

/// Approximate number of patches per task, over all its planes. It amortizes reading the weights.
const TASK_PATCHES: usize = 48;
const TASK_PLANES: usize = 6;

pub struct Planar<S>(WinogradWeights<S, 3>);

struct PatchRange {
    patches: Range<usize>,
    planes: Range<usize>,
}

impl<S: Simd> Planar<S> {
    pub fn new(filter: &Filter) -> Planar<S> {
        Planar(WinogradWeights::new(filter))
    }

    /// Computes `planes` of the target tensor. Returns per-block sums if `operands.computes_sums` is set.
    ///
    /// # Safety
    /// The instruction set must be available, and the input planes of `planes` must be initialized in their ring
    /// buffers.
    pub unsafe fn run(&self, operands: &Operands, planes: Range<usize>) -> Vec<(usize, ChannelSums)> {
        let [nx, ny, _] = operands.target.layout.size;
        let tasks = split_evenly(planes, TASK_PLANES).flat_map(|planes| {
            let patches = split_evenly(0..nx.div_ceil(4) * ny.div_ceil(4), TASK_PATCHES / planes.len());
            patches.map(move |patches| PatchRange { patches, planes: planes.clone() })
        });
        // SAFETY: the caller guarantees the instruction set and the inputs, and tasks write disjoint voxels.
        let run = |scratch: &mut Vec<CacheLine>, task: PatchRange| unsafe { self.run_task(operands, &task, scratch) };
        tasks.collect::<Vec<_>>().into_par_iter().map_init(Vec::new, run).flatten_iter().collect()
    }

    unsafe fn run_task(
        &self,
        operands: &Operands,
        task: &PatchRange,
        scratch: &mut Vec<CacheLine>,
    ) -> Vec<(usize, ChannelSums)> {
        let (weights, patches, planes) = (&self.0, task.patches.len(), task.planes.len());
        // Pitches are in values. An odd number of voxels spreads the 36 positions over the cache sets.
        let plane_pitch = patches * BLOCK;
        let block_pitch = (planes + 2) * plane_pitch;
        let (input_pitch, product_pitch) =
            ((weights.blocks.len() * block_pitch) | BLOCK, (planes * plane_pitch) | BLOCK);
        let bytes = POSITIONS * (product_pitch * size_of::<f32>() + input_pitch * size_of::<TransformedElement<S>>());
        scratch.reserve(bytes.div_ceil(size_of::<CacheLine>()));
        let products = scratch.as_mut_ptr().cast::<f32>();
        let inputs = products.wrapping_add(POSITIONS * product_pitch).cast::<TransformedElement<S>>();
        let count_x = operands.target.layout.size[0].div_ceil(4);
        let corners: Vec<_> = task.patches.clone().map(|patch| [patch % count_x * 4, patch / count_x * 4]).collect();
        let starts =
            iter_indices([weights.blocks.len(), 3, 1]).map(|[block, z, _]| block * block_pitch + z * plane_pitch);
        let starts: Vec<usize> = starts.collect();
        let (mut segments, mut all_sums) = (Vec::new(), Vec::new());
        // SAFETY: the inputs are initialized. The pitches keep every position within `scratch`, which is written before
        // it is read.
        unsafe {
            for [plane, block_index, _] in iter_indices([planes + 2, weights.blocks.len(), 1]) {
                let (input, block) = weights.blocks[block_index];
                let (source, z) = (&operands.inputs[input], (task.planes.start + plane).wrapping_sub(1));
                let destination = inputs.add(block_index * block_pitch + plane * plane_pitch);
                if z < source.layout.size[2] {
                    for (patch, &[x, y]) in corners.iter().enumerate() {
                        transform_input::<S>(source, block, [x, y, z], destination.add(patch * BLOCK), input_pitch);
                    }
                } else {
                    (0..POSITIONS)
                        .for_each(|position| destination.add(position * input_pitch).write_bytes(0, plane_pitch));
                }
            }
            for block in 0..weights.output_block_count {
                for position in 0..POSITIONS {
                    segments.clear();
                    segments.extend(starts.iter().map(|start| inputs.add(position * input_pitch + start).cast_const()));
                    weights.multiply(
                        [block, position, 0],
                        &segments,
                        planes * patches,
                        products.add(position * product_pitch),
                    );
                }
                let mut sums = [[0.0; BLOCK]; 2];
                for (plane, z) in task.planes.clone().enumerate() {
                    for (patch, &[x, y]) in corners.iter().enumerate() {
                        let product_pointer = products.add(plane * plane_pitch + patch * BLOCK);
                        transform_output::<S>(product_pointer, product_pitch, operands, block, [x, y, z], &mut sums);
                    }
                }
                all_sums.extend(operands.computes_sums.then(|| (block, sums.into())));
            }
        }
        all_sums
    }
}

/// Transforms the patch whose first output is `[x, y, z]`, and writes its 36 positions with a stride of `pitch`.
pub unsafe fn transform_input<S: Simd>(
    source: &TensorView,
    block: usize,
    [x, y, z]: [usize; 3],
    destination: *mut TransformedElement<S>,
    pitch: usize,
) {
    // Indices beyond the tensor are clamped to the first padding voxel, which is zero.
    let [nx, ny, _] = source.layout.size;
    let (corner, row) = (
        source.get_row_pointer::<S::Element>(z, block, -1).wrapping_sub(BLOCK),
        source.layout.get_row_voxel_count() * BLOCK,
    );
    let (mut columns, mut rows) = ([0; 6], [0; 6]);
    for i in 0..6 {
        (columns[i], rows[i]) = ((x + i).min(nx + 1) * BLOCK, (y + i).min(ny + 1) * row);
    }
    // SAFETY: the clamped indices are within the initialized plane, and the caller reserved 36 positions at
    // `destination`.
    unsafe {
        run_vectorized::<S, _>(
            #[inline(always)]
            || {
                for first in (0..BLOCK).step_by(S::Transformed::LANES) {
                    let mut intermediate = MaybeUninit::<[S::Vector; POSITIONS]>::uninit();
                    let intermediate = intermediate.as_mut_ptr().cast::<S::Vector>();
                    for j in 0..6 {
                        let row = apply_input_transform::<S::Transformed>(
                            six!(i => S::load_transformed(corner.add(rows[j] + columns[i] + first))),
                        );
                        six!(i => intermediate.add(i * 6 + j).write(row[i]));
                    }
                    for i in 0..6 {
                        let column =
                            apply_input_transform::<S::Transformed>(six!(j => intermediate.add(i * 6 + j).read()));
                        six!(j => destination.add((j * 6 + i) * pitch + first).cast::<S::Vector>().write_unaligned(column[j]));
                    }
                }
            },
        );
    }
}

/// Applies the inverse transform to a patch's 36 products, which have a stride of `pitch`. Writes the outputs and adds
/// them and their squares to `sums`.
unsafe fn transform_output<S: Simd>(
    product_pointer: *const f32,
    pitch: usize,
    operands: &Operands,
    block: usize,
    [x, y, z]: [usize; 3],
    sums: &mut [[f32; BLOCK]; 2],
) {
    let (target, [nx, ny, _]) = (&operands.target, operands.target.layout.size);
    let (width, height, row) = (4.min(nx - x), 4.min(ny - y), target.layout.get_row_voxel_count() * BLOCK);
    let corner =
        |planes: &TensorView| planes.get_row_pointer::<S::Element>(z, block, y as isize).wrapping_add(x * BLOCK);
    let (destination, residual, slope) = (corner(target), operands.residual.as_ref().map(corner), operands.slope);
    // SAFETY: the products are initialized. Only voxels within the target are written, and only a row's first patch
    // writes its padding.
    unsafe {
        run_vectorized::<S, _>(
            #[inline(always)]
            || {
                for first in (0..BLOCK).step_by(2 * S::LANES) {
                    let mut intermediate = MaybeUninit::<[[S::Vector; 2]; 24]>::uninit();
                    let intermediate = intermediate.as_mut_ptr().cast::<[S::Vector; 2]>();
                    for i in 0..6 {
                        let [low, high] = apply_output_transform_to_pairs::<S>(
                            six!(j => S::Wide::load(product_pointer.add((j * 6 + i) * pitch + first))),
                        );
                        for j in 0..4 {
                            intermediate.add(j * 6 + i).write([low[j], high[j]]);
                        }
                    }
                    let bias = S::Wide::load(operands.bias[block * BLOCK + first..].as_ptr());
                    let gains = operands.residual_gain[block * BLOCK + first..].as_ptr();
                    let (mut values, mut squares) =
                        (S::Wide::load(sums[0][first..].as_ptr()), S::Wide::load(sums[1][first..].as_ptr()));
                    for j in 0..height {
                        let [low, high] =
                            apply_output_transform_to_pairs::<S>(six!(i => intermediate.add(j * 6 + i).read()));
                        for i in 0..4 {
                            if i >= width {
                                break;
                            }
                            let (mut pair, offset) =
                                ([S::add(low[i], bias[0]), S::add(high[i], bias[1])], j * row + i * BLOCK + first);
                            if let Some(residual) = residual {
                                pair = S::add_residual(pair, residual.add(offset), gains);
                            }
                            for v in (0..2).filter(|_| !S::IS_INTEGER) {
                                (values[v], squares[v]) =
                                    (S::add(values[v], pair[v]), S::mul_add(pair[v], pair[v], squares[v]));
                            }
                            S::store(
                                destination.add(offset),
                                [S::activate(pair[0], slope), S::activate(pair[1], slope)],
                            );
                        }
                    }
                    S::Wide::store(sums[0][first..].as_mut_ptr(), values);
                    S::Wide::store(sums[1][first..].as_mut_ptr(), squares);
                }
            },
        );
        if x == 0 {
            (y..y + height).for_each(|y| target.clear_padding(z, block, y));
        }
    }
}

/// Applies the inverse transform to both vectors of six pairs.
#[inline(always)]
unsafe fn apply_output_transform_to_pairs<S: Simd>(pairs: [[S::Vector; 2]; 6]) -> [[S::Vector; 4]; 2] {
    // SAFETY: the caller guarantees that the instruction set is available.
    unsafe {
        [apply_output_transform::<S>(six!(i => pairs[i][0])), apply_output_transform::<S>(six!(i => pairs[i][1]))]
    }
}
