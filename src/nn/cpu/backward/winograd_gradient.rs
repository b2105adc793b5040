//! Weight gradients of the 3×3×3 convolution with a quarter of the multiplications, by differentiating the Winograd
//! product.
//!
//! The patches of the input and of the output gradient are transformed to
//! `[block][position][plane][patch][channel][PACKING]`. [`OuterProductKernel`] accumulates their products for each
//! position and z tap, and the inverse transform runs once at the end. In bf16 the transforms amplify rounding errors
//! to a few percent of the sampling noise of a batch.
#![allow(clippy::needless_range_loop, reason = "indexed loops become vectors at every optimisation level")]

use rayon::prelude::*;

use super::buffer_pool::{BufferPool, PooledBuffer};
use super::outer_product::{CELLS_PER_CHUNK, OuterProductKernel, add_to_kernel};
use super::voxelwise::Voxel;
use crate::geometry::{GridShape, iter_indices};
use crate::nn::cpu::conv::winograd::{POSITIONS, add_scaled, split_evenly, transform_input};
use crate::nn::cpu::isa::{Simd, run_vectorized};
use crate::nn::cpu::tensor::{BLOCK, TensorView};
use crate::nn::filter::Filter;

/// Minimum voxels per batch. Below it, handling four times as many sums costs more than the saved multiplications.
pub const MIN_VOXEL_COUNT: usize = 5000;
/// Approximate size of a group of samples that is transformed at once. It matches the last-level cache.
const GROUP_BYTES: usize = 6 << 20;
/// Number of voxel-sized sums for one position and one pair of blocks, indexed by `[z tap][input channel]`.
const SUMS_PER_TASK: usize = 3 * BLOCK;

/// A transformed voxel, with `PACKING` elements per channel.
type PackedVoxel = [u32; BLOCK];
type Patch = [Voxel; POSITIONS];

#[derive(Clone, Copy)]
enum Operand {
    Input,
    Gradient,
}

struct Transformed<'a> {
    /// The stride between positions, in voxels. It is odd, which spreads them over the cache sets.
    pitch: usize,
    memory: PooledBuffer<'a>,
}

/// Returns the number of patches along x and y, and of interleaved planes along z.
fn count_patches<S: Simd>([nx, ny, nz]: GridShape) -> GridShape {
    [nx.div_ceil(4), ny.div_ceil(4), nz.div_ceil(S::PACKING)]
}

impl<'a> Transformed<'a> {
    unsafe fn new<S: Simd>(
        pool: &'a BufferPool,
        source: &TensorView,
        operand: Operand,
        [count_x, count_y, count_z]: GridShape,
    ) -> Transformed<'a> {
        let halo = usize::from(matches!(operand, Operand::Input));
        let (planes, blocks) = (count_z + 2 * halo, source.layout.block_count);
        let pitch = (planes * count_x * count_y) | 1;
        let mut memory = pool.acquire_buffer(blocks * POSITIONS * pitch * size_of::<PackedVoxel>());
        let base = memory.as_mut_ptr().expose_provenance();
        (0..blocks * planes).into_par_iter().for_each(|task| {
            let (block, plane, mut pair) = (task / planes, task % planes, [[[0.0; BLOCK]; POSITIONS]; 2]);
            for (patch, [x, y, _]) in iter_indices([count_x, count_y, 1]).enumerate() {
                // SAFETY: the instruction set is available, the source is initialized, and tasks write disjoint planes
                // of each position.
                unsafe {
                    for (member, values) in pair[..S::PACKING].iter_mut().enumerate() {
                        let corner = [4 * x, 4 * y, (plane + member * count_z).wrapping_sub(halo)];
                        match operand {
                            _ if corner[2] >= source.layout.size[2] => {}
                            Operand::Input => {
                                transform_input::<S>(source, block, corner, values.as_mut_ptr().cast(), BLOCK)
                            }
                            Operand::Gradient => transform_gradient::<S>(source, block, corner, values),
                        }
                    }
                    let first = block * POSITIONS * pitch + plane * count_x * count_y + patch;
                    pack::<S>(&pair, std::ptr::with_exposed_provenance_mut::<PackedVoxel>(base).add(first), pitch);
                }
            }
        });
        Transformed { pitch, memory }
    }

    fn get_pointer<S: Simd>(&self, block: usize, position: usize, voxel: usize) -> *const S::Element {
        self.memory
            .as_ptr()
            .cast::<PackedVoxel>()
            .wrapping_add((block * POSITIONS + position) * self.pitch + voxel)
            .cast()
    }
}

unsafe fn pack<S: Simd>([low, high]: &[Patch; 2], destination: *mut PackedVoxel, pitch: usize) {
    // SAFETY: the instruction set is available, and `destination` is valid for 36 positions with a stride of `pitch`.
    unsafe {
        run_vectorized::<S, _>(
            #[inline(always)]
            || {
                for position in 0..POSITIONS {
                    let mut words = [0; BLOCK];
                    for c in 0..BLOCK {
                        let (low, high) = (low[position][c].to_bits(), high[position][c].to_bits());
                        let rounded = low.wrapping_add(0x8000) >> 16 | high.wrapping_add(0x8000) & 0xffff_0000;
                        words[c] = if S::PACKING == 1 { low } else { rounded };
                    }
                    destination.add(position * pitch).write(words);
                }
            },
        );
    }
}

/// Computes `A·d`, which transforms four voxels to six positions.
#[inline(always)]
unsafe fn apply_gradient_transform<S: Simd>(d: [S::Vector; 4]) -> [S::Vector; 6] {
    // SAFETY: the caller guarantees that the instruction set is available.
    unsafe {
        let (even, odd) = (S::add(d[0], d[2]), S::add(d[1], d[3]));
        let (even4, odd4) = (add_scaled::<S>(d[0], 4.0, d[2]), add_scaled::<S>(d[1], 4.0, d[3]));
        [
            d[0],
            S::add(even, odd),
            add_scaled::<S>(even, -1.0, odd),
            add_scaled::<S>(even4, 2.0, odd4),
            add_scaled::<S>(even4, -2.0, odd4),
            d[3],
        ]
    }
}

unsafe fn transform_gradient<S: Simd>(
    source: &TensorView,
    block: usize,
    [x, y, z]: [usize; 3],
    destination: &mut Patch,
) {
    // Indices beyond the tensor are clamped to its padding, which is zero.
    let ([nx, ny, _], row) = (source.layout.size, source.layout.get_row_voxel_count() * BLOCK);
    let corner = source.get_row_pointer::<S::Element>(z, block, 0);
    // SAFETY: the instruction set is available, and the clamped indices are within the initialized plane.
    unsafe {
        run_vectorized::<S, _>(
            #[inline(always)]
            || {
                for first in (0..BLOCK).step_by(2 * S::LANES) {
                    let mut rows = [[[S::splat(0.0); 6]; 2]; 4];
                    for j in 0..4 {
                        let mut d = [[S::splat(0.0); 2]; 4];
                        for i in 0..4 {
                            d[i] = S::load(corner.add((y + j).min(ny) * row + (x + i).min(nx) * BLOCK + first));
                        }
                        for v in 0..2 {
                            rows[j][v] = apply_gradient_transform::<S>([d[0][v], d[1][v], d[2][v], d[3][v]]);
                        }
                    }
                    for i in 0..6 {
                        let low =
                            apply_gradient_transform::<S>([rows[0][0][i], rows[1][0][i], rows[2][0][i], rows[3][0][i]]);
                        let high =
                            apply_gradient_transform::<S>([rows[0][1][i], rows[1][1][i], rows[2][1][i], rows[3][1][i]]);
                        for j in 0..6 {
                            S::Wide::store(destination[j * 6 + i].as_mut_ptr().add(first), [low[j], high[j]]);
                        }
                    }
                }
            },
        );
    }
}

/// Computes `Gᵀ·u`, which transforms six positions to three taps.
#[inline(always)]
fn apply_weight_transform_transposed(u: [&Voxel; 6]) -> [Voxel; 3] {
    let mut taps = [[0.0; BLOCK]; 3];
    for c in 0..BLOCK {
        let (near, far) = ((u[1][c] + u[2][c]) * (1.0 / 6.0), (u[3][c] + u[4][c]) * (1.0 / 6.0));
        taps[0][c] = (u[0][c] + far) * 0.25 - near;
        taps[1][c] = (u[2][c] - u[1][c]) * (1.0 / 6.0) + (u[3][c] - u[4][c]) * (1.0 / 12.0);
        taps[2][c] = far - near + u[5][c];
    }
    taps
}

/// Like [`super::weight_gradient::add_gradient`], for a 3×3×3 convolution that does not read the network input.
pub unsafe fn add_gradient<S: Simd>(
    pool: &BufferPool,
    filter: &Filter,
    samples: &[(Vec<TensorView>, TensorView)],
    gradient: &mut [f32],
) {
    let (blocks, outputs) = (filter.list_input_blocks(BLOCK), filter.output_channel_count.div_ceil(BLOCK));
    // The order is `[position][output block][input block]`, so that adjacent tasks read the same patches.
    let length = POSITIONS * outputs * blocks.len() * SUMS_PER_TASK;
    let mut memory = pool.acquire_buffer(length * size_of::<Voxel>());
    let sums = &mut bytemuck::cast_slice_mut::<_, f32>(&mut memory).as_chunks_mut::<BLOCK>().0[..length];
    let offsets: Vec<usize> = (0..CELLS_PER_CHUNK).map(|voxel| voxel * BLOCK * S::PACKING).collect();

    let patches: usize = count_patches::<S>(samples[0].1.layout.size).iter().product();
    let sample_bytes = patches * POSITIONS * (outputs + blocks.len()) * size_of::<PackedVoxel>();
    for group in split_evenly(0..samples.len(), GROUP_BYTES.max(2 * size_of_val(sums)).div_ceil(sample_bytes)) {
        // SAFETY: the caller guarantees the instruction set and initialized tensors.
        let transform = |(inputs, output): &(Vec<TensorView>, TensorView)| unsafe {
            let counts = count_patches::<S>(output.layout.size);
            let inputs: Vec<_> =
                inputs.iter().map(|input| Transformed::new::<S>(pool, input, Operand::Input, counts)).collect();
            (counts, inputs, Transformed::new::<S>(pool, output, Operand::Gradient, counts))
        };
        let transformed: Vec<_> = samples[group.clone()].par_iter().map(transform).collect();
        sums.par_chunks_mut(SUMS_PER_TASK).enumerate().for_each(|(task, sums)| {
            let (input, block, channels) = &blocks[task % blocks.len()];
            let (position, output) = (task / blocks.len() / outputs, task / blocks.len() % outputs);
            if group.start == 0 {
                sums.fill([0.0; BLOCK]);
            }
            for ([count_x, count_y, count_z], inputs, cells) in &transformed {
                for chunk in split_evenly(0..count_x * count_y * count_z, CELLS_PER_CHUNK) {
                    for (z, sums) in sums.chunks_mut(BLOCK).enumerate() {
                        let outer = OuterProductKernel::<S> {
                            cells: cells.get_pointer::<S>(output, position, chunk.start),
                            window: inputs[*input].get_pointer::<S>(
                                *block,
                                position,
                                chunk.start + z * count_x * count_y,
                            ),
                            offsets: &offsets[..chunk.len()],
                            channels: channels.len(),
                            sums: sums.as_mut_ptr(),
                        };
                        // SAFETY: the input has one more plane than the gradient on each side, so every z tap is in
                        // bounds.
                        unsafe { S::run_kernel(outer) };
                    }
                }
            }
        });
    }

    let position_pitch = outputs * blocks.len() * SUMS_PER_TASK;
    gradient.par_chunks_mut(BLOCK * filter.count_input_channels() * 27).enumerate().for_each(|(output, rows)| {
        for (block_index, (_, _, channels)) in blocks.iter().enumerate() {
            for (k, channel) in channels.clone().enumerate() {
                let mut taps = [[0.0; BLOCK]; 27];
                for z in 0..3 {
                    let sums = &sums[(output * blocks.len() + block_index) * SUMS_PER_TASK + z * BLOCK + k..];
                    let along_x: [_; 6] = std::array::from_fn(|j| {
                        apply_weight_transform_transposed(std::array::from_fn(|i| &sums[(j * 6 + i) * position_pitch]))
                    });
                    for x in 0..3 {
                        for (y, values) in apply_weight_transform_transposed(std::array::from_fn(|j| &along_x[j][x]))
                            .into_iter()
                            .enumerate()
                        {
                            taps[(x * 3 + y) * 3 + z] = values;
                        }
                    }
                }
                add_to_kernel(rows, filter.count_input_channels(), channel, &taps);
            }
        }
    });
}
