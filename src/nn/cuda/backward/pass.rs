//! The forward and backward pass of equal-sized samples that share their normalization statistics.
//!
//! Every launch here is safe for the same reason: `Network::sizes` has checked that the layers' tensors fit each other,
//! and `Pass::reserve_buffers` has sized every buffer for its tensor.

use bytemuck::{Pod, Zeroable};
use cudarc::driver::CudaEvent;
use half::bf16;
use half::slice::HalfFloatSliceExt;

use super::convolution::{DeviceConvolution, DeviceTensor, Direction, KernelChoice};
use super::device::{DeviceBuffer, TrainingDevice};
use super::grid::{Divisor, Grid, PANEL_CHANNELS, VECTOR_CHANNELS, pad_channels};
use super::parameters::DeviceParameters;
use crate::error::{LimitExceeded, Result, ensure};
use crate::geometry::GridShape;
use crate::nn::network::EPSILON;
use crate::nn::{Activation, Convolution, ConvolutionType, Layer, Norm, Output, TensorRole};

/// `REPLICA_COUNT` in `kernels/backward/common.cuh`.
const REPLICA_COUNT: usize = 8;
const NO_PARAMETER: u32 = u32::MAX;
/// The rows that a block of a normalization kernel processes in one iteration.
const NORMALIZATION_ROWS: usize = 128;
/// The kernels index a tensor's vectors with 31 bits.
const MAX_TENSOR_BYTES: usize = 16 << 31;

/// A bf16 volume on the device under a cube rotation. The voxel `v` is at `origin + 2 × v · strides`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct VolumeView {
    pub origin: u64,
    pub strides: [i32; 3],
    pub padding: i32,
}

/// The arguments of `gather_samples`.
#[derive(Clone, Copy)]
#[repr(C)]
struct GatherArguments {
    samples: u64,
    target: u64,
    grid: Grid,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct PatchArguments {
    source: u64,
    target: u64,
    source_grid: Grid,
    target_grid: Grid,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct PoolArguments {
    input: u64,
    output: u64,
    input_gradient: u64,
    input_grid: Grid,
    output_grid: Grid,
    blocks: Grid,
    pitch: Divisor,
    is_accumulating: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct CopyChannelsArguments {
    source: u64,
    target: u64,
    source_grid: Grid,
    target_grid: Grid,
    width: Divisor,
    source_pitch: u32,
    target_pitch: u32,
    is_accumulating: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct NormalizationArguments {
    raw: u64,
    residual: u64,
    output: u64,
    residual_gradient: u64,
    sums: u64,
    gradient_sums: u64,
    parameters: u64,
    gradients: u64,
    /// The offsets of the bias, gain, shift, slope, mean and variance.
    offsets: [u32; 6],
    constant_slope: f32,
    epsilon: f32,
    row_count: u32,
    channel_count: u32,
    is_accumulating: u32,
}

/// A tensor's values and their gradient.
pub(super) struct TensorBuffers {
    pub values: DeviceBuffer,
    pub gradient: DeviceBuffer,
    pub grid: Grid,
    /// The padded channel count.
    pub channel_count: usize,
}

impl TensorBuffers {
    fn new(device: &TrainingDevice) -> TensorBuffers {
        let [values, gradient] = [(); 2].map(|()| DeviceBuffer::new(&device.stream));
        TensorBuffers { values, gradient, grid: Grid::default(), channel_count: 0 }
    }

    fn reserve(&mut self, grid: Grid, channel_count: usize, has_gradient: bool) -> Result<()> {
        (self.grid, self.channel_count) = (grid, channel_count);
        self.values.reserve(self.get_byte_count())?;
        self.gradient.reserve(if has_gradient { self.get_byte_count() } else { 0 }).map(drop)
    }

    fn get_byte_count(&self) -> usize {
        self.grid.get_row_count() * self.channel_count * size_of::<bf16>()
    }

    fn get_values(&self) -> DeviceTensor {
        DeviceTensor { address: self.values.address, grid: self.grid, channel_count: self.channel_count }
    }

    fn get_gradient(&self) -> DeviceTensor {
        DeviceTensor { address: self.gradient.address, ..self.get_values() }
    }
}

/// The buffers of one pass. They grow to the largest input and are reused in every step.
pub(crate) struct Pass {
    /// Indexed like the network's tensors. The input has one channel and no padding.
    pub(super) tensors: Vec<TensorBuffers>,
    /// For each layer, the convolution's output before the normalization.
    pub(super) raw_outputs: Vec<TensorBuffers>,
    /// For each layer that needs it, the concatenated inputs or the patches of the network's input.
    expanded_inputs: Vec<TensorBuffers>,
    /// The f64 sums of every normalization, and each layer's byte offset in them.
    sums: DeviceBuffer,
    sum_offsets: Vec<usize>,
    event: CudaEvent,
    pub(super) kernel_choice: KernelChoice,
}

/// Returns the size of one set of per-channel sums, followed by the slope's.
fn get_sum_byte_count(channel_count: usize) -> usize {
    REPLICA_COUNT * (2 * channel_count + 1) * size_of::<f64>()
}

impl Pass {
    pub fn new(device: &TrainingDevice, parameters: &DeviceParameters) -> Result<Pass> {
        let layer_count = parameters.host.layers().len();
        let create_buffers = |count| (0..count).map(|_| TensorBuffers::new(device)).collect();
        Ok(Pass {
            tensors: create_buffers(layer_count + 1),
            raw_outputs: create_buffers(layer_count),
            expanded_inputs: create_buffers(layer_count),
            sums: DeviceBuffer::new(&device.stream),
            sum_offsets: vec![0; layer_count],
            event: device.create_event()?,
            kernel_choice: KernelChoice::Fastest,
        })
    }

    fn reserve_buffers(&mut self, parameters: &DeviceParameters, size: GridShape, sample_count: usize) -> Result<()> {
        let network = parameters.host.outline();
        let sizes = network.infer_sizes(size)?;
        let reserve = |buffers: &mut TensorBuffers, tensor: usize, channel_count: usize, has_gradient| {
            let row_count = sizes[tensor].iter().product::<usize>() * sample_count;
            let (actual, limit) =
                (row_count * channel_count.max(VECTOR_CHANNELS) * size_of::<bf16>(), MAX_TENSOR_BYTES);
            let error =
                LimitExceeded { subject: "the size of a tensor in bytes", limit: limit as u64, actual: actual as u64 };
            ensure!(actual < limit, OutOfMemory, error);
            buffers.reserve(Grid::new(sizes[tensor], sample_count), channel_count, has_gradient)
        };
        reserve(&mut self.tensors[0], 0, 1, false)?;
        let mut sum_byte_count = 0;
        for (index, layer) in network.layers().iter().enumerate() {
            let channel_count = pad_channels(network.channels(index + 1));
            reserve(&mut self.tensors[index + 1], index + 1, channel_count, true)?;
            let Some(convolution) = layer.convolution() else { continue };
            reserve(&mut self.raw_outputs[index], index + 1, channel_count, false)?;
            let expanded_input = &mut self.expanded_inputs[index];
            match layer.inputs[..] {
                [0] => reserve(
                    expanded_input,
                    index + 1,
                    pad_channels(convolution.convolution_type.kernel_size().pow(3)),
                    false,
                )?,
                [first, second] => reserve(
                    expanded_input,
                    first,
                    self.tensors[first].channel_count + self.tensors[second].channel_count,
                    true,
                )?,
                _ => {}
            }
            self.sum_offsets[index] = sum_byte_count;
            sum_byte_count += 2 * get_sum_byte_count(channel_count);
        }
        self.sums.reset(sum_byte_count).map(drop)
    }

    /// Enqueues the forward pass of `sample_count` samples of `size` voxels.
    ///
    /// # Safety
    /// `views` must be the device address of `sample_count` [`VolumeView`]s that are valid for `size`, and `parameters`
    /// must be those of [`Pass::new`].
    pub unsafe fn run_forward(
        &mut self,
        device: &TrainingDevice,
        parameters: &DeviceParameters,
        views: u64,
        size: GridShape,
        sample_count: usize,
    ) -> Result<()> {
        self.reserve_buffers(parameters, size, sample_count)?;
        let input = self.tensors[0].get_values();
        let arguments = GatherArguments { samples: views, target: input.address, grid: input.grid };
        // SAFETY: the caller's contract.
        unsafe { device.launch("gather_samples", input.grid.get_row_count(), arguments) }?;
        for (index, layer) in parameters.host.layers().iter().enumerate() {
            let Some(convolution) = layer.convolution() else {
                self.launch_pool(device, index, layer, None)?;
                continue;
            };
            self.expand_input(device, index, layer, convolution.convolution_type)?;
            let normalization = self.get_normalization_arguments(parameters, index, convolution);
            let (operation, source) = self.get_convolution(device, index, layer, convolution);
            let (direction, weights) =
                (Direction::Forward { sums: normalization.sums }, get_weight_address(parameters, index));
            // SAFETY: see the module.
            unsafe {
                operation.convolve(direction, source.get_values(), weights, self.raw_outputs[index].get_values())
            }?;
            launch_normalization(device, "normalize", normalization)?;
        }
        Ok(())
    }

    /// Returns the grid of the last forward pass's output, and the number of bytes that hold it.
    pub fn get_output_shape(&self) -> (Grid, usize) {
        let output = &self.tensors[self.tensors.len() - 1];
        (output.grid, output.get_byte_count())
    }

    /// Returns the buffers of the output and of its gradient, which the loss must fill before the backward pass.
    pub fn get_output_buffers(&mut self) -> (&DeviceBuffer, &mut DeviceBuffer) {
        let output = self.tensors.last_mut().expect("a network has layers");
        (&output.values, &mut output.gradient)
    }

    /// Enqueues the backward pass, which adds to the gradients of `parameters`.
    ///
    /// # Safety
    /// [`Pass::run_forward`] must have succeeded with the same `parameters`.
    pub unsafe fn run_backward(&self, device: &TrainingDevice, parameters: &mut DeviceParameters) -> Result<()> {
        // The first contribution to a tensor's gradient overwrites it, and later ones are added.
        let mut has_gradient = vec![false; self.tensors.len()];
        let mut start_contribution = |tensor: usize| std::mem::replace(&mut has_gradient[tensor], true);
        for (index, layer) in parameters.host.layers().iter().enumerate().rev() {
            let Some(convolution) = layer.convolution() else {
                self.launch_pool(device, index, layer, Some(start_contribution(layer.inputs[0])))?;
                continue;
            };
            let gradient = self.tensors[index + 1].get_gradient();
            let normalization = NormalizationArguments {
                output: gradient.address,
                is_accumulating: convolution.residual.is_some_and(&mut start_contribution).into(),
                ..self.get_normalization_arguments(parameters, index, convolution)
            };
            launch_normalization(device, "sum_normalization_gradient", normalization)?;
            launch_normalization(device, "backward_normalization", normalization)?;
            self.event.record(&device.stream)?;

            let (operation, source) = self.get_convolution(device, index, layer, convolution);
            if layer.inputs != [0] {
                let is_accumulating = layer.inputs.len() == 1 && start_contribution(layer.inputs[0]);
                let (direction, weights) =
                    (Direction::Adjoint { is_accumulating }, get_weight_address(parameters, index));
                // SAFETY: see the module.
                unsafe { operation.convolve(direction, gradient, weights, source.get_gradient()) }?;
            }
            for (tensor, range) in self.list_joined_ranges(layer, source.get_gradient()) {
                let target = self.tensors[tensor].get_gradient();
                copy_channels(device, range, target, target.channel_count, start_contribution(tensor))?;
            }
            device.side_stream.wait(&self.event)?;
            let offset = parameters.segments[&(index, TensorRole::Weight)].offset * size_of::<f32>();
            let total = parameters.gradients.address + offset as u64;
            // SAFETY: see the module. No later launch of this pass writes either tensor.
            unsafe { operation.add_weight_gradient(source.get_values(), gradient, &mut parameters.partials, total) }?;
        }
        self.event.record(&device.side_stream)?;
        Ok(device.stream.wait(&self.event)?)
    }

    /// Returns a layer's convolution and the tensor that it reads.
    fn get_convolution<'a>(
        &'a self,
        device: &'a TrainingDevice,
        index: usize,
        layer: &Layer,
        convolution: &Convolution,
    ) -> (DeviceConvolution<'a>, &'a TensorBuffers) {
        let (form, source) = match layer.inputs[..] {
            [0] => (ConvolutionType::Pointwise, &self.expanded_inputs[index]),
            [input] => (convolution.convolution_type, &self.tensors[input]),
            _ => (convolution.convolution_type, &self.expanded_inputs[index]),
        };
        (DeviceConvolution { device, form, choice: self.kernel_choice }, source)
    }

    /// For a layer with two inputs, returns each with a view of `joined` that starts at its first channel.
    fn list_joined_ranges(&self, layer: &Layer, joined: DeviceTensor) -> Vec<(usize, DeviceTensor)> {
        let [first, second] = layer.inputs[..] else { return Vec::new() };
        let address = joined.address + (self.tensors[first].channel_count * size_of::<bf16>()) as u64;
        vec![(first, joined), (second, DeviceTensor { address, ..joined })]
    }

    fn expand_input(&self, device: &TrainingDevice, index: usize, layer: &Layer, form: ConvolutionType) -> Result<()> {
        let target = self.expanded_inputs[index].get_values();
        if layer.inputs == [0] {
            let source = self.tensors[0].get_values();
            let arguments = PatchArguments {
                source: source.address,
                target: target.address,
                source_grid: source.grid,
                target_grid: target.grid,
            };
            let name = if form == ConvolutionType::Stem { "extract_stem_patches" } else { "extract_plain_patches" };
            // SAFETY: see the module.
            unsafe {
                device.launch(name, target.grid.get_row_count() * target.channel_count / VECTOR_CHANNELS, arguments)
            }?;
        }
        for (tensor, range) in self.list_joined_ranges(layer, target) {
            let source = self.tensors[tensor].get_values();
            copy_channels(device, source, range, source.channel_count, false)?;
        }
        Ok(())
    }

    /// `is_accumulating` is `None` in the forward pass.
    fn launch_pool(
        &self,
        device: &TrainingDevice,
        index: usize,
        layer: &Layer,
        is_accumulating: Option<bool>,
    ) -> Result<()> {
        let (input, output) = (&self.tensors[layer.inputs[0]], &self.tensors[index + 1]);
        let (name, output_buffer) = match is_accumulating {
            None => ("max_pool", &output.values),
            Some(_) => ("backward_max_pool", &output.gradient),
        };
        let (blocks, pitch) = (input.grid.get_block_grid(), input.channel_count / VECTOR_CHANNELS);
        let arguments = PoolArguments {
            input: input.values.address,
            output: output_buffer.address,
            input_gradient: input.gradient.address,
            input_grid: input.grid,
            output_grid: output.grid,
            blocks,
            pitch: Divisor::new(pitch),
            is_accumulating: (is_accumulating == Some(true)).into(),
        };
        // SAFETY: see the module.
        unsafe { device.launch(name, blocks.get_row_count() * pitch, arguments) }
    }

    /// Returns the arguments of the forward kernel.
    fn get_normalization_arguments(
        &self,
        parameters: &DeviceParameters,
        index: usize,
        convolution: &Convolution,
    ) -> NormalizationArguments {
        let (output, residual) = (&self.tensors[index + 1], convolution.residual.map(|tensor| &self.tensors[tensor]));
        let get_offset =
            |role| parameters.segments.get(&(index, role)).map_or(NO_PARAMETER, |segment| segment.offset as u32);
        let shift_role = if convolution.norm == Norm::None { TensorRole::Bias } else { TensorRole::Shift };
        let measures_statistics = match convolution.norm {
            Norm::None => false,
            Norm::Batch => !parameters.host.frozen_statistics,
            Norm::PerMap => true,
        };
        let sums = self.sums.address + self.sum_offsets[index] as u64;
        NormalizationArguments {
            raw: self.raw_outputs[index].values.address,
            residual: residual.map_or(0, |residual| residual.values.address),
            output: output.values.address,
            residual_gradient: residual.map_or(0, |residual| residual.gradient.address),
            sums: if measures_statistics { sums } else { 0 },
            gradient_sums: sums + get_sum_byte_count(output.channel_count) as u64,
            parameters: parameters.values.address,
            gradients: parameters.gradients.address,
            offsets: [
                TensorRole::Bias,
                TensorRole::Gain,
                shift_role,
                TensorRole::Slope,
                TensorRole::Mean,
                TensorRole::Variance,
            ]
            .map(get_offset),
            constant_slope: f32::from(convolution.activation == Activation::None),
            epsilon: EPSILON as f32,
            row_count: output.grid.get_row_count() as u32,
            channel_count: output.channel_count as u32,
            is_accumulating: 0,
        }
    }
}

fn get_weight_address(parameters: &DeviceParameters, layer: usize) -> u64 {
    parameters.rounded_values.address
        + (parameters.segments[&(layer, TensorRole::Weight)].offset * size_of::<bf16>()) as u64
}

fn launch_normalization(device: &TrainingDevice, name: &str, arguments: NormalizationArguments) -> Result<()> {
    let panel_count = arguments.channel_count as usize / PANEL_CHANNELS;
    let resident_blocks = device.multiprocessor_count * usize::from(device.get_kernel_info(name).min_resident_blocks);
    let row_blocks =
        (arguments.row_count as usize).div_ceil(NORMALIZATION_ROWS).min(resident_blocks.div_ceil(panel_count));
    // SAFETY: see the module.
    unsafe { device.launch_on(&device.stream, name, [row_blocks, panel_count, 1], arguments) }
}

fn copy_channels(
    device: &TrainingDevice,
    source: DeviceTensor,
    target: DeviceTensor,
    channel_count: usize,
    is_accumulating: bool,
) -> Result<()> {
    let width = channel_count / VECTOR_CHANNELS;
    let arguments = CopyChannelsArguments {
        source: source.address,
        target: target.address,
        source_grid: source.grid,
        target_grid: target.grid,
        width: Divisor::new(width),
        source_pitch: (source.channel_count / VECTOR_CHANNELS) as u32,
        target_pitch: (target.channel_count / VECTOR_CHANNELS) as u32,
        is_accumulating: is_accumulating.into(),
    };
    // SAFETY: see the module.
    unsafe { device.launch("copy_channels", target.grid.get_row_count() * width, arguments) }
}

/// Converts one sample's rows of a device tensor to f32 without padding.
pub(crate) fn decode_output(rows: &[bf16], size: GridShape, channel_count: usize) -> Output {
    let mut output = Output::zeros(size, channel_count);
    for (cell, row) in output.data.chunks_mut(channel_count).zip(rows.chunks(pad_channels(channel_count))) {
        row[..channel_count].convert_to_f32_slice(cell);
    }
    output
}

/// The inverse of [`decode_output`].
pub(crate) fn encode_output(output: &Output, rows: &mut [bf16]) {
    rows.fill(bf16::ZERO);
    for (cell, row) in output.data.chunks(output.channel_count).zip(rows.chunks_mut(pad_channels(output.channel_count)))
    {
        row[..output.channel_count].convert_from_f32_slice(cell);
    }
}
