//! A network's weights on a GPU, in the layout of `Launch::weights` in `kernels/forward/launch.cuh`.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use half::f16;
use half::vec::HalfFloatVecExt;

use super::gpu::Gpu;
use super::launch::{CHANNEL_ALIGNMENT, KernelOperation, Launch, Normalization};
use crate::error::Result;
use crate::geometry::iter_indices;
use crate::nn::filter::Filter;
use crate::nn::quantize::INPUT_QUANTIZATION_FACTOR;
use crate::nn::{ConvolutionType, Network};

/// The format of activations and weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// u8 activations with the CPU's scales and rounding, s8 weights, and i32 sums.
    Int8,
    /// f16 activations and weights, and f32 sums.
    Float16,
}

impl Precision {
    /// Returns the precisions in which `network` can run, fastest first.
    pub fn list_supported(network: &Network) -> &'static [Precision] {
        if network.has_activation_ranges() { &[Precision::Int8, Precision::Float16] } else { &[Precision::Float16] }
    }

    /// Returns `self` if `network` supports it, and otherwise f16.
    pub fn limit_to_network(self, network: &Network) -> Precision {
        if Precision::list_supported(network).contains(&self) { self } else { Precision::Float16 }
    }

    /// Returns the relative error that rounding explains in a whole network.
    pub fn get_tolerance(self) -> f64 {
        if self == Precision::Int8 { 8e-2 } else { 1e-2 }
    }

    pub(super) fn get_element_bytes(self) -> usize {
        if self == Precision::Int8 { 1 } else { 2 }
    }
}

pub struct DeviceLayer {
    pub operation: KernelOperation,
    /// The kernel argument, without its jobs and the normalisations of its sources.
    pub launch: Launch,
    /// The instance normalisation of the layer's output, if it has one.
    pub normalization: Normalization,
    _memory: Option<CudaSlice<u8>>,
}

/// A network whose weights are on a GPU.
pub struct DeviceNetwork {
    pub gpu: Arc<Gpu>,
    pub network: Arc<Network>,
    pub precision: Precision,
    pub layers: Vec<DeviceLayer>,
}

impl DeviceNetwork {
    /// Packs and uploads the weights of `network`, which must support `precision`.
    pub fn upload(gpu: &Arc<Gpu>, network: &Arc<Network>, precision: Precision) -> Result<Arc<DeviceNetwork>> {
        let network = if precision == Precision::Int8 { Arc::new(network.rescale_for_int8()) } else { network.clone() };
        let stream = gpu.context.new_stream()?;
        let layers = (0..network.layers().len()).map(|index| upload_layer(&network, index, precision, &stream));
        let layers = layers.collect::<Result<_>>()?;
        Ok(Arc::new(DeviceNetwork { gpu: gpu.clone(), network, precision, layers }))
    }
}

fn upload_layer(
    network: &Network,
    index: usize,
    precision: Precision,
    stream: &Arc<CudaStream>,
) -> Result<DeviceLayer> {
    let Some(filter) = network.get_filter(index) else {
        let (launch, normalization) = (Launch { phase_count: 1, ..Launch::default() }, Normalization::default());
        return Ok(DeviceLayer { operation: KernelOperation::Pool, launch, normalization, _memory: None });
    };
    let (weights, (mut bytes, scales)) = (network.weights(index), pack_filter(&filter, precision));
    let channel_count = filter.output_channel_count.next_multiple_of(CHANNEL_ALIGNMENT);
    let vectors = [&scales, &weights.bias, &weights.residual_gain, &weights.gain, &weights.shift];
    let offsets = vectors.map(|vector| {
        let offset = bytes.len();
        bytes.extend_from_slice(bytemuck::cast_slice(vector));
        bytes.resize(offset + channel_count * size_of::<f32>(), 0);
        offset as u64
    });
    let memory = stream.clone_htod(&bytes)?;
    // `bytes` must outlive the transfer.
    stream.synchronize()?;
    let address = memory.device_ptr(stream).0;
    let [scale, bias, residual_gain, gain, shift] = offsets.map(|offset| address + offset);
    Ok(DeviceLayer {
        operation: match filter.convolution_type {
            ConvolutionType::Stem => KernelOperation::Stem,
            ConvolutionType::Plain if filter.reads_network_input => KernelOperation::First,
            ConvolutionType::Plain => KernelOperation::Plain,
            ConvolutionType::Strided => KernelOperation::Strided,
            ConvolutionType::Transposed => KernelOperation::Transposed,
            ConvolutionType::Pointwise | ConvolutionType::Doubling => KernelOperation::Pointwise,
        },
        launch: Launch {
            weights: address,
            scale,
            bias,
            residual_gain,
            slope: weights.slope,
            phase_count: filter.convolution_type.phase_count() as i32,
            is_output: (index + 1 == network.output_index()).into(),
            ..Launch::default()
        },
        normalization: Normalization { gain, shift, slope: weights.slope },
        _memory: Some(memory),
    })
}

/// Returns the packed weights, and for each output channel the factor that converts its sum to its value.
fn pack_filter(filter: &Filter, precision: Precision) -> (Vec<u8>, Vec<f32>) {
    if precision == Precision::Float16 {
        return (
            arrange_weights(filter, &Vec::<f16>::from_f32_slice(filter.kernel)),
            vec![1.0; filter.output_channel_count],
        );
    }
    let (mut weights, mut scales) = (filter.kernel.to_vec(), Vec::new());
    for channel in weights.chunks_mut(filter.kernel.len() / filter.output_channel_count) {
        let magnitudes = channel.iter().map(|weight| weight.abs());
        // The second bound keeps the i32 sum from overflowing for any input.
        let scale = (magnitudes.clone().fold(0.0, f32::max) / 127.0)
            .max(magnitudes.sum::<f32>() / (i32::MAX as f32 / 255.0 - channel.len() as f32))
            .max(1e-30);
        channel.iter_mut().for_each(|weight| *weight *= scale.recip());
        // The first layer multiplies the unscaled input in f16.
        scales.push(if filter.reads_network_input { scale * INPUT_QUANTIZATION_FACTOR } else { scale });
    }
    if filter.reads_network_input {
        return (arrange_weights(filter, &Vec::<f16>::from_f32_slice(&weights)), scales);
    }
    let mut rounded: Vec<i8> = weights.iter().map(|weight| weight.round_ties_even() as i8).collect();
    // The CPU rounds the weights of the other convolution types in the same way, and keeps 16 bits for this one.
    if filter.convolution_type == ConvolutionType::Plain {
        rounded.chunks_mut(27).zip(weights.chunks(27)).for_each(|(rounded, exact)| preserve_sum(rounded, exact));
    }
    (arrange_weights(filter, &rounded), scales)
}

/// Moves the fewest elements of `rounded` by one so that their sum is the rounded sum of `exact`.
///
/// Neighbouring activations are correlated, so the error of a kernel's sum dominates the error of its output.
fn preserve_sum(rounded: &mut [i8], exact: &[f32]) {
    let deficit = rounded.iter().zip(exact).map(|(&rounded, exact)| exact - f32::from(rounded)).sum::<f32>().round();
    for _ in 0..deficit.abs() as usize {
        let get_error = |index: usize| (exact[index] - f32::from(rounded[index])) * deficit;
        let index = (0..exact.len()).max_by(|&a, &b| get_error(a).total_cmp(&get_error(b))).expect("a kernel has taps");
        rounded[index] = rounded[index].saturating_add(deficit.signum() as i8);
    }
}

/// Reorders `weights`, which are indexed like `filter.kernel`, and pads them with zeros.
fn arrange_weights<T: Pod>(filter: &Filter, weights: &[T]) -> Vec<u8> {
    let (n, half_length) = (filter.convolution_type.kernel_size(), 16 / size_of::<T>());
    let (blocks, padded_output_count) =
        (filter.list_input_blocks(CHANNEL_ALIGNMENT), filter.output_channel_count.next_multiple_of(CHANNEL_ALIGNMENT));
    // The first layer has only z taps. Its terms are 4 × 4 taps along y and x in place of input channels.
    let (tap_count, term_count) =
        if filter.reads_network_input { (n, 16) } else { (n.pow(3), blocks.len() * CHANNEL_ALIGNMENT) };
    let tap_length = 16 * half_length;
    let chunk_length = padded_output_count / 8 * tap_count * tap_length;
    let get_term_offset = |term: usize| {
        let half = term / half_length;
        half / 2 * chunk_length + half % 2 * 8 * half_length + term % half_length
    };
    let terms = blocks.iter().enumerate().flat_map(|(index, block)| (index * CHANNEL_ALIGNMENT..).take(block.2.len()));
    let offsets: Vec<usize> = terms
        .flat_map(|term| iter_indices([n; 3]).map(move |[z, y, x]| (term, x, y, z)))
        .map(|(term, x, y, z)| match filter.reads_network_input {
            true => get_term_offset(4 * y + x) + z * tap_length,
            false => get_term_offset(term) + ((z * n + y) * n + x) * tap_length,
        })
        .collect();
    let mut packed = vec![T::zeroed(); term_count * tap_count * padded_output_count];
    for (output, weights) in weights.chunks(offsets.len()).enumerate() {
        let (block, column) = (output / 32 * 4 + output % 8 / 2, output % 32 / 8 * 2 + output % 2);
        let start = block * tap_count * tap_length + column * half_length;
        offsets.iter().zip(weights).for_each(|(offset, &weight)| packed[start + offset] = weight);
    }
    bytemuck::cast_slice(&packed).to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn preserve_sum_moves_elements_with_largest_error() {
        let mut rounded = [0, 1, -3, 127, 0];
        preserve_sum(&mut rounded, &[0.3, 1.45, -2.6, 127.0, 0.44]);
        assert_eq!(rounded, [0, 2, -3, 127, 1]);
    }
}
