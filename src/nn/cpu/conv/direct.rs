//! Direct convolution of every type: weight packing, and the loops around [`RowKernel`].
//!
//! A row accumulates over *segments*, which are contiguous runs of input. A segment is one channel block at one tap or,
//! for the single-channel network input, 32 bits of voxels along x.

use std::marker::PhantomData;
use std::ops::Range;

use rayon::prelude::*;

use super::tile::{Destination, RowKernel};
use crate::geometry::iter_indices;
use crate::nn::ConvolutionType;
use crate::nn::cpu::isa::{Element, Product, Simd};
use crate::nn::cpu::normalization::ChannelSums;
use crate::nn::cpu::operands::Operands;
use crate::nn::cpu::tensor::{BLOCK, CacheLine};
use crate::nn::filter::Filter;
use crate::nn::layer::Tap;

/// Rows per task. It is even, so that each band starts in phase 0.
const ROWS_PER_TASK: usize = 4;

struct Segment {
    input: usize,
    block: usize,
    offset: [isize; 3],
}

/// The segments and weights of the outputs that have a given parity along each axis.
struct Phase {
    parity: [usize; 3],
    segments: Vec<Segment>,
    /// `[group of 2 × LANES outputs][segment][32 bits of input][output][PAIR]`.
    weights: Vec<CacheLine>,
}

/// A packed direct convolution that multiplies with `P` and stores with `S`.
pub struct Direct<S, P> {
    form: ConvolutionType,
    reads_network_input: bool,
    phases: Vec<Phase>,
    /// The quantization scale of each output channel's weights.
    scales: Vec<f32>,
    simd: PhantomData<fn() -> (S, P)>,
}

impl<S: Simd, P: Product<Vector = S::Vector>> Direct<S, P> {
    const GROUP: usize = 2 * S::LANES;

    pub fn new(filter: &Filter) -> Direct<S, P> {
        let (form, n, inputs) =
            (filter.convolution_type, filter.convolution_type.kernel_size(), filter.count_input_channels());
        let outputs = filter.output_channel_count.next_multiple_of(BLOCK);
        let length = if filter.reads_network_input { P::PACKING } else { BLOCK };
        let mut scales = vec![1.0; outputs];
        for (scale, kernel) in scales.iter_mut().zip(filter.kernel.chunks(inputs * n.pow(3))).filter(|_| P::IS_INTEGER)
        {
            let magnitudes = kernel.iter().map(|weight| weight.abs());
            *scale = P::compute_weight_scale(magnitudes.clone().fold(0.0, f32::max), magnitudes.sum(), kernel.len());
        }
        let phase = |parity: [usize; 3]| {
            let [xs, ys, zs] = parity.map(|parity| form.list_taps(parity));
            // Each segment, with the index of each of its elements in an output channel's kernel.
            let mut segments: Vec<(Segment, Vec<usize>)> = Vec::new();
            for z in &zs {
                for (input, block, channels) in filter.list_input_blocks(BLOCK) {
                    for y in &ys {
                        let kernel_index = |channel, x| ((channel * n + x) * n + y.kernel_index) * n + z.kernel_index;
                        let segment = |x| Segment { input, block, offset: [x, y.offset, z.offset] };
                        if filter.reads_network_input {
                            let kernel_indices =
                                |run: &[Tap]| run.iter().map(|x| kernel_index(0, x.kernel_index)).collect();
                            segments.extend(xs.chunks(length).map(|run| (segment(run[0].offset), kernel_indices(run))));
                        } else {
                            let kernel_indices = |x| channels.clone().map(|channel| kernel_index(channel, x)).collect();
                            segments.extend(xs.iter().map(|x| (segment(x.offset), kernel_indices(x.kernel_index))));
                        }
                    }
                }
            }
            let mut lines = CacheLine::zeros(outputs * segments.len() * length * size_of::<P::Weight>());
            let groups =
                bytemuck::cast_slice_mut::<_, P::Weight>(&mut lines).chunks_mut(Self::GROUP * segments.len() * length);
            let kernels = filter.kernel.chunks(Self::GROUP * inputs * n.pow(3));
            for ((group, kernels), scales) in groups.zip(kernels).zip(scales.chunks(Self::GROUP)) {
                for (packed, (_, kernel_indices)) in group.chunks_mut(Self::GROUP * length).zip(&segments) {
                    for (output, kernel) in kernels.chunks(inputs * n.pow(3)).enumerate() {
                        let inverse_scale = scales[output].recip();
                        for (k, &kernel_index) in kernel_indices.iter().enumerate() {
                            packed[(k / P::PACKING * Self::GROUP + output) * P::PACKING + k % P::PACKING] =
                                Element::from_f32(kernel[kernel_index] * inverse_scale);
                        }
                    }
                }
            }
            Phase { parity, segments: segments.into_iter().map(|(segment, _)| segment).collect(), weights: lines }
        };
        let phases = iter_indices([form.phase_count(); 3]).collect::<Vec<_>>().into_par_iter().map(phase).collect();
        Direct { form, reads_network_input: filter.reads_network_input, phases, scales, simd: PhantomData }
    }

    /// Computes `planes` of the target tensor. Returns per-block sums if `operands.computes_sums` is set.
    ///
    /// # Safety
    /// The instruction set must be available, and the input planes of `planes` must be initialized in their ring
    /// buffers.
    pub unsafe fn run(&self, operands: &Operands, planes: Range<usize>) -> Vec<(usize, ChannelSums)> {
        let (target, ny) = (operands.target, operands.target.layout.size[1]);
        // Blocks are the outermost loop, so that a thread keeps one block's weights in its cache.
        let tasks: Vec<_> =
            iter_indices([planes.len(), ny.div_ceil(ROWS_PER_TASK), target.layout.block_count]).collect();
        let band = |segments: &mut SegmentPointers<P::Element>, &[z, band, block]: &[usize; 3]| {
            let (z, rows, mut sums) =
                (planes.start + z, band * ROWS_PER_TASK..ny.min((band + 1) * ROWS_PER_TASK), ChannelSums::default());
            let phases = self.form.phase_count();
            // SAFETY: the caller guarantees the instruction set and the inputs, and tasks write disjoint rows.
            unsafe {
                for phase in self.phases.iter().filter(|phase| phase.parity[2] == z % phases) {
                    self.set_segment_pointers(operands, phase, [rows.start, z], segments);
                    for y in rows.clone().skip(phase.parity[1]).step_by(phases) {
                        self.compute_row(operands, phase, [block, y, z], &segments.starts);
                        segments.advance();
                    }
                }
                for y in rows {
                    target.clear_padding(z, block, y);
                    if operands.computes_sums {
                        sums.add_row::<S>(&target, z, block, y);
                    }
                }
            }
            operands.computes_sums.then_some((block, sums))
        };
        let create_segments = || SegmentPointers { starts: Vec::new(), pitches: Vec::new() };
        tasks.par_iter().map_init(create_segments, band).flatten_iter().collect()
    }

    /// Points `segments` at the inputs of the first row of `phase` at or after `y`.
    fn set_segment_pointers(
        &self,
        operands: &Operands,
        phase: &Phase,
        [y, z]: [usize; 2],
        segments: &mut SegmentPointers<P::Element>,
    ) {
        let (stride, voxel) = (self.form.stride(), if self.reads_network_input { 1 } else { BLOCK });
        let [y, z] = [y, z].map(|position| position / self.form.phase_count() * stride);
        segments.starts.clear();
        segments.pitches.clear();
        for Segment { input, block, offset } in &phase.segments {
            let source = &operands.inputs[*input];
            let (start, pitch) = match z.checked_add_signed(offset[2]).filter(|&z| z < source.layout.size[2]) {
                Some(z) => {
                    let row = source.get_row_pointer::<P::Element>(z, *block, y as isize + offset[1]).cast_const();
                    (
                        row.wrapping_offset(offset[0] * voxel as isize),
                        stride * source.layout.get_row_voxel_count() * voxel,
                    )
                }
                None => (std::ptr::null(), 0),
            };
            segments.starts.push(start);
            segments.pitches.push(pitch);
        }
    }

    unsafe fn compute_row(
        &self,
        operands: &Operands,
        phase: &Phase,
        [block, y, z]: [usize; 3],
        segments: &[*const P::Element],
    ) {
        let (phases, length) = (self.form.phase_count(), if self.reads_network_input { P::PACKING } else { BLOCK });
        for first in (0..BLOCK).step_by(Self::GROUP) {
            let (channel, position) = (block * BLOCK + first, phase.parity[0] * BLOCK + first);
            macro_rules! run {
                ($stride:expr, $length:expr) => {
                    S::run_kernel(RowKernel::<S, P, { $stride }, { $length }> {
                        segments,
                        weights: phase.weights.as_ptr().cast::<P::Weight>().add(channel * segments.len() * length),
                        scales: self.scales[channel..].as_ptr(),
                        bias: operands.bias[channel..].as_ptr(),
                        slope: operands.slope,
                        residual: operands.residual.map(|residual| {
                            let row = residual.get_row_pointer::<S::Element>(z, block, y as isize);
                            (row.add(position).cast_const(), operands.residual_gain[channel..].as_ptr())
                        }),
                        destination: if operands.is_output {
                            Destination::F32(operands.target.get_row_pointer::<f32>(z, block, y as isize).add(position))
                        } else {
                            Destination::Element(
                                operands.target.get_row_pointer::<S::Element>(z, block, y as isize).add(position),
                            )
                        },
                        pitch: phases * BLOCK,
                        voxel_count: operands.target.layout.size[0] / phases,
                    })
                };
            }
            // SAFETY: no tap extends beyond the padding, and the weights were packed for these segments.
            unsafe {
                match (self.reads_network_input, self.form.stride()) {
                    (true, 1) => run!(1, 1),
                    (true, _) => run!(2, 1),
                    (false, 1) => run!(BLOCK, BLOCK),
                    (false, _) => run!(2 * BLOCK, BLOCK),
                }
            }
        }
    }
}

/// The start of each segment of a row, and its stride in elements to the next row of the same phase.
struct SegmentPointers<E> {
    starts: Vec<*const E>,
    pitches: Vec<usize>,
}

impl<E> SegmentPointers<E> {
    fn advance(&mut self) {
        self.starts.iter_mut().zip(&self.pitches).for_each(|(start, &pitch)| *start = start.wrapping_add(pitch));
    }
}
