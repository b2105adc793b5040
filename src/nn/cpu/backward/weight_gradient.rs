//! Direct weight gradients: for each tap, the sum over voxels of the outer product of two tensors' channels.
//!
//! One tensor is read at its *cells*, and the other in a *window* around `stride × cell`. The reduction is over voxels
//! instead of channels, so both tensors are first copied with the two halves of their planes interleaved, which forms
//! the pairs that bf16 instructions need. A tile keeps 8 × `2 × LANES` accumulators in registers over a chunk of cells.

use std::ops::Range;

use bytemuck::Zeroable;
use rayon::prelude::*;

use super::buffer_pool::{BufferPool, PooledBuffer};
use super::outer_product::{CELLS_PER_CHUNK, OuterProductKernel, add_to_kernel};
use super::winograd_gradient;
use crate::geometry::{GridShape, compute_offset, iter_indices};
use crate::nn::ConvolutionType;
use crate::nn::cpu::conv::winograd::split_evenly;
use crate::nn::cpu::isa::{Simd, run_vectorized};
use crate::nn::cpu::tensor::{BLOCK, TensorView};
use crate::nn::filter::Filter;

/// Voxels along x that are read together from the single-channel network input.
const INPUT_RUN_LENGTH: usize = 4;
/// Minimum number of tasks per layer. It is constant, so that sums do not depend on the thread count.
const MIN_TASK_COUNT: usize = 16;

/// A zero-padded tensor with the layout `[block][z][y][x][channel][PACKING]`.
struct InterleavedTensor<'a> {
    size: GridShape,
    /// Elements per voxel.
    pitch: usize,
    memory: PooledBuffer<'a>,
}

impl<'a> InterleavedTensor<'a> {
    /// Copies a tensor with `WIDTH` channels per block to offset `pad`. Plane `z` is interleaved with plane `z + half`.
    unsafe fn new<S: Simd, const WIDTH: usize>(
        pool: &'a BufferPool,
        source: &TensorView,
        size: GridShape,
        pad: usize,
        half: usize,
    ) -> Self {
        let (pitch, [nx, ny, nz]) = (WIDTH * S::PACKING, source.layout.size);
        let (plane, planes) = (size[0] * size[1] * pitch, size[2] * source.layout.block_count);
        let mut memory = pool.acquire_buffer(plane * planes * size_of::<S::Element>());
        let zeros = vec![[S::Element::zeroed(); WIDTH]; nx];
        let elements = &mut bytemuck::cast_slice_mut::<_, S::Element>(&mut memory)[..plane * planes];
        elements.par_chunks_mut(plane).enumerate().for_each(|(index, plane)| {
            for (y, destination) in plane.chunks_mut(size[0] * pitch).enumerate() {
                let [low, high] = [0, half].map(|shift| {
                    let (y, z) = (y.wrapping_sub(pad), (index % size[2] + shift).wrapping_sub(pad));
                    // SAFETY: the caller guarantees that the tensor is initialized, and the row is within it.
                    if y < ny && z < nz { unsafe { source.read_row(z, index / size[2], y) } } else { &zeros[..] }
                });
                let inside = pad * pitch..size[0].min(pad + nx) * pitch;
                destination[..inside.start].fill(S::Element::zeroed());
                destination[inside.end..].fill(S::Element::zeroed());
                // SAFETY: the caller guarantees that the instruction set is available.
                unsafe {
                    run_vectorized::<S, _>(
                        #[inline(always)]
                        || interleave::<S>(low.as_flattened(), high.as_flattened(), &mut destination[inside]),
                    )
                };
            }
        });
        InterleavedTensor { size, pitch, memory }
    }

    fn get_pointer<S: Simd>(&self, block: usize, [x, y, z]: [usize; 3]) -> *const S::Element {
        let voxel = compute_offset(self.size, [x, y, z + block * self.size[2]]);
        self.memory.as_ptr().cast::<S::Element>().wrapping_add(voxel * self.pitch)
    }
}

#[inline(always)]
fn interleave<S: Simd>(low: &[S::Element], high: &[S::Element], destination: &mut [S::Element]) {
    if S::PACKING == 1 {
        return destination.copy_from_slice(&low[..destination.len()]);
    }
    let (low, high): (&[u16], &[u16]) = (bytemuck::cast_slice(low), bytemuck::cast_slice(high));
    for ((destination, &low), &high) in bytemuck::cast_slice_mut::<_, u32>(destination).iter_mut().zip(low).zip(high) {
        *destination = u32::from(low) | u32::from(high) << 16;
    }
}

/// The interleaved tensors of one sample.
struct InterleavedSample<'a> {
    cells: InterleavedTensor<'a>,
    windows: Vec<InterleavedTensor<'a>>,
}

impl<'a> InterleavedSample<'a> {
    unsafe fn new<S: Simd>(
        pool: &'a BufferPool,
        filter: &Filter,
        cells: &TensorView,
        windows: &[TensorView],
    ) -> InterleavedSample<'a> {
        let ([nx, ny, nz], n, stride) =
            (cells.layout.size, filter.convolution_type.kernel_size(), filter.convolution_type.stride());
        let size = [nx, ny, nz.div_ceil(S::PACKING)];
        let ([x, y, z], pad, half) = (size.map(|cells| (cells - 1) * stride + n), usize::from(n > 1), size[2] * stride);
        // SAFETY: the caller guarantees the instruction set and initialized tensors.
        unsafe {
            let window = |planes| match filter.reads_network_input {
                true => InterleavedTensor::new::<S, 1>(pool, planes, [x + INPUT_RUN_LENGTH - n, y, z], pad, half),
                false => InterleavedTensor::new::<S, BLOCK>(pool, planes, [x, y, z], pad, half),
            };
            InterleavedSample {
                cells: InterleavedTensor::new::<S, BLOCK>(pool, cells, size, 0, size[2]),
                windows: windows.iter().map(window).collect(),
            }
        }
    }
}

/// Adds the weight gradient of `filter` to `gradient`. `samples` holds each sample's inputs and output gradient. For a
/// doubling layer, the output gradient must be summed over each 2×2×2 voxels.
///
/// # Safety
/// The instruction set must be available. The tensors must be initialized and have the filter's channel counts.
pub unsafe fn add_gradient<S: Simd>(
    pool: &BufferPool,
    filter: &Filter,
    samples: &[(Vec<TensorView>, TensorView)],
    gradient: &mut [f32],
) {
    let voxel_count: usize = samples.iter().map(|(_, output)| output.layout.size.iter().product::<usize>()).sum();
    if filter.convolution_type == ConvolutionType::Plain
        && !filter.reads_network_input
        && voxel_count >= winograd_gradient::MIN_VOXEL_COUNT
    {
        // SAFETY: the callee has the same requirements as this function.
        return unsafe { winograd_gradient::add_gradient::<S>(pool, filter, samples, gradient) };
    }
    if filter.convolution_type != ConvolutionType::Transposed {
        // SAFETY: the callee has the same requirements as this function.
        return unsafe { correlate::<S>(pool, filter, samples, gradient) };
    }
    // A transposed convolution is a strided convolution with input and output swapped.
    let (inputs, mut swapped) = (filter.count_input_channels(), vec![0.0; gradient.len()]);
    let strided = Filter {
        convolution_type: ConvolutionType::Strided,
        output_channel_count: inputs,
        input_channel_counts: vec![filter.output_channel_count],
        ..*filter
    };
    let samples: Vec<_> = samples.iter().map(|(inputs, output)| (vec![*output], inputs[0])).collect();
    // SAFETY: swapping the tensors matches the swapped channel counts of `strided`.
    unsafe { correlate::<S>(pool, &strided, &samples, &mut swapped) };
    for (pair, taps) in gradient.as_chunks_mut::<27>().0.iter_mut().enumerate() {
        let source = &swapped[(pair % inputs * filter.output_channel_count + pair / inputs) * 27..];
        taps.iter_mut().zip(source).for_each(|(destination, value)| *destination += value);
    }
}

unsafe fn correlate<S: Simd>(
    pool: &BufferPool,
    filter: &Filter,
    samples: &[(Vec<TensorView>, TensorView)],
    gradient: &mut [f32],
) {
    // SAFETY: the caller guarantees the instruction set and initialized tensors.
    let copy = |(windows, cells): &(Vec<TensorView>, TensorView)| unsafe {
        InterleavedSample::new::<S>(pool, filter, cells, windows)
    };
    let copies: Vec<InterleavedSample> = samples.par_iter().map(copy).collect();
    let chunks: Vec<(&InterleavedSample, Range<usize>)> = (copies.iter())
        .flat_map(|copy| {
            split_evenly(0..copy.cells.size.iter().product(), CELLS_PER_CHUNK).map(move |cells| (copy, cells))
        })
        .collect();

    // For the network input, the taps along x replace the channels.
    let (n, stride, blocks) =
        (filter.convolution_type.kernel_size(), filter.convolution_type.stride(), filter.list_input_blocks(BLOCK));
    let (taps, width) = if filter.reads_network_input { ([1, n, n], INPUT_RUN_LENGTH) } else { ([n; 3], BLOCK) };
    let (length, output_blocks) = (taps.iter().product::<usize>() * width, filter.output_channel_count.div_ceil(BLOCK));
    let parts = MIN_TASK_COUNT.div_ceil(blocks.len() * output_blocks);
    let parts: Vec<_> = split_evenly(0..chunks.len(), chunks.len().div_ceil(parts)).collect();

    let part_sums = |output: usize, (input, block, channels): &(usize, usize, Range<usize>), part: &Range<usize>| {
        let mut memory = pool.acquire_buffer(length * size_of::<[f32; BLOCK]>());
        let sums = &mut bytemuck::cast_slice_mut::<_, f32>(&mut memory)[..length * BLOCK];
        sums.fill(0.0);
        let mut offsets = Vec::with_capacity(CELLS_PER_CHUNK);
        for (copy, cells) in &chunks[part.clone()] {
            let (window, [nx, ny, _]) = (&copy.windows[*input], copy.cells.size);
            let corner = |cell: usize| [cell % nx, cell / nx % ny, cell / (nx * ny)].map(|i| i * stride);
            offsets.clear();
            offsets.extend(cells.clone().map(|cell| compute_offset(window.size, corner(cell)) * window.pitch));
            for (tap, sums) in iter_indices(taps).zip(sums.chunks_mut(width * BLOCK)) {
                let outer = OuterProductKernel::<S> {
                    cells: copy.cells.get_pointer::<S>(output, [cells.start, 0, 0]),
                    window: window.get_pointer::<S>(*block, tap),
                    offsets: &offsets,
                    channels: if filter.reads_network_input { n } else { channels.len() },
                    sums: sums.as_mut_ptr().cast(),
                };
                // SAFETY: the interleaved copies hold every tap of every cell, in complete channel blocks.
                unsafe { S::run_kernel(outer) };
            }
        }
        memory
    };
    // The index in the sums of each tap of a channel pair, with z fastest.
    let get_sum_index = |[z, y, x]: [usize; 3]| {
        if filter.reads_network_input { (y + n * z) * width + x } else { compute_offset(taps, [x, y, z]) * width }
    };
    let (sum_indices, row): (Vec<usize>, _) =
        (iter_indices([n; 3]).map(get_sum_index).collect(), filter.count_input_channels() * n.pow(3));
    gradient.par_chunks_mut(BLOCK * row).enumerate().for_each(|(output, rows)| {
        let block_sums = |block| {
            let mut parts: Vec<PooledBuffer> = parts.par_iter().map(|part| part_sums(output, block, part)).collect();
            let mut total = parts.swap_remove(0);
            for part in parts {
                let sums = &mut bytemuck::cast_slice_mut::<_, f32>(&mut total)[..length * BLOCK];
                sums.iter_mut().zip(bytemuck::cast_slice::<_, f32>(&part)).for_each(|(sum, value)| *sum += value);
            }
            total
        };
        let mut taps = Vec::new();
        for ((_, _, channels), sums) in blocks.iter().zip(blocks.par_iter().map(block_sums).collect::<Vec<_>>()) {
            let sums = bytemuck::cast_slice::<_, f32>(&sums).as_chunks::<BLOCK>().0;
            for (k, channel) in channels.clone().enumerate() {
                taps.clear();
                taps.extend(sum_indices.iter().map(|get_sum_index| sums[get_sum_index + k]));
                add_to_kernel(rows, filter.count_input_channels(), channel, &taps);
            }
        }
    });
}
