//! Tap tables, kernel selection and launches for `kernels/backward/{convolution,weight_gradient}.cuh`.

use super::device::{DeviceBuffer, TrainingDevice};
use super::grid::{Grid, PANEL_CHANNELS};
use crate::error::Result;
use crate::geometry::iter_indices;
use crate::nn::ConvolutionType;

/// Each list is ordered by decreasing efficiency on a problem that fills the GPU. The last kernel fits every layer.
const DENSE_KERNELS: [&[&str]; 2] = [
    &["dense_256x64", "dense_128x64", "dense_256x32", "dense_64x32"],
    &["dense_adjoint_256x64", "dense_adjoint_128x64", "dense_adjoint_256x32", "dense_adjoint_64x32"],
];
const GATHER_KERNELS: [&[&str]; 2] = [
    &["gather_128x64", "gather_128x32", "gather_64x32"],
    &["gather_adjoint_128x64", "gather_adjoint_128x32", "gather_adjoint_64x32"],
];
const DENSE_WEIGHT_GRADIENT_KERNELS: &[&str] = &["dense_weight_gradient_64x64", "dense_weight_gradient_32x32"];
const GATHER_WEIGHT_GRADIENT_KERNELS: &[&str] =
    &["gather_weight_gradient_64x64", "gather_weight_gradient_64x32", "gather_weight_gradient_32x32"];
/// The length of the longest list of kernels.
pub const MAX_KERNEL_CHOICES: usize = 4;
/// A warp of a weight gradient sums at least this many cells, so that writing its partial result stays a minor cost.
const MIN_CELLS_PER_PARTIAL: usize = 384;

/// How to select among the kernels that fit a layer.
#[derive(Clone, Copy, Debug)]
pub enum KernelChoice {
    /// The most efficient kernel that has enough blocks to occupy the GPU.
    Fastest,
    /// The kernel at this index, modulo their number. The self-check iterates over all.
    Index(usize),
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Tap {
    offset: [i8; 3],
    position: u8,
    row_offset: i32,
    edge_mask: u16,
    phase: u16,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Geometry {
    cells: Grid,
    source: Grid,
    target: Grid,
    stride: u32,
    phase_stride: u32,
    position_count: u32,
    tap_count: u32,
    first_taps: [u32; 9],
    taps: [Tap; 27],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct ConvolutionArguments {
    source: u64,
    weights: u64,
    target: u64,
    sums: u64,
    source_channels: u32,
    target_channels: u32,
    is_accumulating: u32,
    geometry: Geometry,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct WeightGradientArguments {
    source: u64,
    target_gradient: u64,
    partials: u64,
    source_channels: u32,
    target_channels: u32,
    repeat_count: u32,
    geometry: Geometry,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct SumPartialsArguments {
    partials: u64,
    total: u64,
    length: u32,
    partial_count: u32,
    lane_count: u32,
}

/// A bf16 tensor on the device.
#[derive(Clone, Copy, Debug)]
pub struct DeviceTensor {
    pub address: u64,
    pub grid: Grid,
    /// The padded channel count.
    pub channel_count: usize,
}

/// Returns the offset and the kernel index of each tap along one axis.
fn get_axis_taps(form: ConvolutionType, is_adjoint: bool, phase: usize) -> Vec<(isize, usize)> {
    let list_taps = |form: ConvolutionType| form.list_taps(phase).into_iter().map(|tap| (tap.offset, tap.kernel_index));
    match (form, is_adjoint) {
        (ConvolutionType::Plain, true) => list_taps(form).map(|(offset, index)| (-offset, index)).collect(),
        (ConvolutionType::Strided, true) => list_taps(ConvolutionType::Transposed).collect(),
        (ConvolutionType::Transposed, true) => list_taps(ConvolutionType::Strided).collect(),
        (ConvolutionType::Doubling, true) => vec![(0, 0), (1, 0)],
        _ => list_taps(form).collect(),
    }
}

impl Geometry {
    /// For an adjoint, `source` is the grid of the layer's output and `target` that of its input.
    fn new(form: ConvolutionType, is_adjoint: bool, source: Grid, target: Grid) -> Geometry {
        let (stride, phase_stride) =
            if is_adjoint { (form.phase_count(), form.stride()) } else { (form.stride(), form.phase_count()) };
        let (side, [nx, ny, _]) = (form.kernel_size(), source.get_size().map(|length| length as isize));
        let mut geometry = Geometry {
            cells: if phase_stride == 2 { source } else { target },
            source,
            target,
            stride: stride as u32,
            phase_stride: phase_stride as u32,
            position_count: side.pow(3) as u32,
            ..Geometry::default()
        };
        let phase_taps: Vec<_> = (0..phase_stride).map(|phase| get_axis_taps(form, is_adjoint, phase)).collect();
        for (phase, parities) in iter_indices([phase_stride; 3]).enumerate() {
            let mut axis_taps = parities.map(|parity| &phase_taps[parity][..]);
            if form == ConvolutionType::Plain {
                // The dense kernels handle the three taps along x at once.
                axis_taps[0] = &[(0, 0)];
            }
            for tap in iter_indices(axis_taps.map(<[_]>::len)) {
                let [(x, i), (y, j), (z, k)] = [0, 1, 2].map(|axis| axis_taps[axis][tap[axis]]);
                geometry.taps[geometry.tap_count as usize] = Tap {
                    offset: [x, y, z].map(|offset| offset as i8),
                    position: ((k * side + j) * side + i) as u8,
                    row_offset: ((z * ny + y) * nx + x) as i32,
                    edge_mask: 1 << (x + 1) | 1 << (y + 4) | 1 << (z + 7),
                    phase: phase as u16,
                };
                geometry.tap_count += 1;
            }
            geometry.first_taps[phase + 1] = geometry.tap_count;
        }
        geometry
    }
}

/// What a convolution's launch computes.
#[derive(Clone, Copy)]
pub enum Direction {
    /// The layer's raw output. `sums` is the address that receives its statistics, or 0.
    Forward { sums: u64 },
    /// The gradient of the layer's input, which replaces the target or is added to it.
    Adjoint { is_accumulating: bool },
}

/// One layer's convolution on a device.
pub struct DeviceConvolution<'a> {
    pub device: &'a TrainingDevice,
    pub form: ConvolutionType,
    pub choice: KernelChoice,
}

impl DeviceConvolution<'_> {
    /// Enqueues the convolution of `source` with the bf16 `weights` on the main stream.
    ///
    /// # Safety
    /// The addresses must be valid for the tensors' shapes, which must be those of the layer.
    pub unsafe fn convolve(
        &self,
        direction: Direction,
        source: DeviceTensor,
        weights: u64,
        target: DeviceTensor,
    ) -> Result<()> {
        let (is_adjoint, sums, is_accumulating) = match direction {
            Direction::Forward { sums } => (false, sums, false),
            Direction::Adjoint { is_accumulating } => (true, 0, is_accumulating),
        };
        let geometry = Geometry::new(self.form, is_adjoint, source.grid, target.grid);
        let names =
            if self.form == ConvolutionType::Plain { DENSE_KERNELS } else { GATHER_KERNELS }[usize::from(is_adjoint)];
        let plan_launch = |&name: &&'static str| {
            let info = self.device.get_kernel_info(name);
            let [rows, channels] = info.tile.map(usize::from);
            let phase_count = geometry.phase_stride.pow(3) as usize;
            let blocks = [geometry.cells.get_row_count().div_ceil(rows), target.channel_count / channels, phase_count];
            // A kernel with few resident blocks needs two on each multiprocessor to hide its latencies.
            let required_blocks =
                self.device.multiprocessor_count * if info.min_resident_blocks == 2 { 18 } else { 8 } / 10;
            let fills_device = blocks.iter().product::<usize>() >= required_blocks;
            target.channel_count.is_multiple_of(channels).then_some((name, blocks, fills_device))
        };
        let launches: Vec<_> = names.iter().filter_map(plan_launch).collect();
        let (name, blocks, _) = launches[match self.choice {
            KernelChoice::Fastest => launches.iter().position(|launch| launch.2).unwrap_or(launches.len() - 1),
            KernelChoice::Index(index) => index % launches.len(),
        }];
        let arguments = ConvolutionArguments {
            source: source.address,
            weights,
            target: target.address,
            sums,
            source_channels: source.channel_count as u32,
            target_channels: target.channel_count as u32,
            is_accumulating: is_accumulating.into(),
            geometry,
        };
        // SAFETY: the caller's contract.
        unsafe { self.device.launch_on(&self.device.stream, name, blocks, arguments) }
    }

    /// Enqueues, on the side stream, the addition of the weights' gradient to the f32 array at `total`.
    ///
    /// # Safety
    /// As for [`DeviceConvolution::convolve`]. `partials` must belong to the side stream.
    pub unsafe fn add_weight_gradient(
        &self,
        source: DeviceTensor,
        target_gradient: DeviceTensor,
        partials: &mut DeviceBuffer,
        total: u64,
    ) -> Result<()> {
        let (device, geometry) = (self.device, Geometry::new(self.form, false, source.grid, target_gradient.grid));
        let channel_counts = [target_gradient.channel_count, source.channel_count];
        let names = if self.form == ConvolutionType::Plain {
            DENSE_WEIGHT_GRADIENT_KERNELS
        } else {
            GATHER_WEIGHT_GRADIENT_KERNELS
        };
        let kernels = names.iter().map(|&name| (name, device.get_kernel_info(name).tile.map(usize::from)));
        let kernels: Vec<_> =
            kernels.filter(|(_, tile)| (0..2).all(|i| channel_counts[i].is_multiple_of(tile[i]))).collect();
        let (name, tile) = kernels[match self.choice {
            KernelChoice::Fastest => 0,
            KernelChoice::Index(index) => index % kernels.len(),
        }];
        let blocks_per_split =
            geometry.tap_count as usize * (channel_counts[0] / tile[0]) * (channel_counts[1] / tile[1]);
        let depth_warp_count = 4 * PANEL_CHANNELS.pow(2) / (tile[0] * tile[1]);
        let split_count = match self.choice {
            KernelChoice::Fastest => (2 * device.multiprocessor_count / blocks_per_split)
                .min(geometry.cells.get_row_count() / (MIN_CELLS_PER_PARTIAL * depth_warp_count))
                .max(1),
            KernelChoice::Index(index) => 1 + index % 3,
        };
        let repeat_count = if self.form == ConvolutionType::Doubling { 8 } else { 1 };
        let partial_count = split_count * repeat_count * depth_warp_count;
        let length = geometry.position_count as usize * channel_counts[0] * channel_counts[1];
        let arguments = WeightGradientArguments {
            source: source.address,
            target_gradient: target_gradient.address,
            partials: partials.reserve(partial_count * length * size_of::<f32>())?,
            source_channels: source.channel_count as u32,
            target_channels: target_gradient.channel_count as u32,
            repeat_count: repeat_count as u32,
            geometry,
        };
        // Each thread sums about four float4 partials.
        let lane_count = partial_count.div_ceil(4).next_power_of_two().min(32);
        let sum_arguments = SumPartialsArguments {
            partials: arguments.partials,
            total,
            length: (length / 4) as u32,
            partial_count: partial_count as u32,
            lane_count: lane_count as u32,
        };
        let sum_blocks = length / 4 * lane_count / usize::from(device.get_kernel_info("sum_partials").thread_count);
        // SAFETY: the caller's contract, and `partials` holds `partial_count` arrays.
        unsafe {
            device.launch_on(&device.side_stream, name, [blocks_per_split, split_count, 1], arguments)?;
            device.launch_on(&device.side_stream, "sum_partials", [sum_blocks, 1, 1], sum_arguments)
        }
    }
}
