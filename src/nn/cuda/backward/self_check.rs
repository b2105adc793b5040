//! Compares the forward and backward pass with the f64 reference, on small networks that use every kernel.
//!
//! The reference of each layer starts from the device's own activations. Otherwise rounding would move a few units
//! across a ReLU's kink, and the tolerance would have to hide errors of several percent.

use half::bf16;
use rand::{Rng, SeedableRng, rngs::SmallRng};

use super::convolution::{KernelChoice, MAX_KERNEL_CHOICES};
use super::device::{DeviceBuffer, TrainingDevice};
use super::parameters::DeviceParameters;
use super::pass::{Pass, TensorBuffers, VolumeView, encode_output};
use super::reference::{self, Batch, Normalization, Statistics};
use crate::error::{Context, Result, ensure};
use crate::geometry::GridShape;
use crate::nn::builder::{
    LayerListBuilder, create_linear_convolution, create_normalized_convolution, create_relu_convolution,
};
use crate::nn::{Activation, Convolution, ConvolutionType, Layer, Norm, Output, Parameters, TensorRole, Tensors};

/// The largest relative L2 error of a tensor. Each rounding to bf16 contributes about 0.002.
const TOLERANCE: f64 = 0.02;
/// A channel count that is padded to 64, so that every tile width fits.
const WIDE: usize = 35;

/// Returns a network with the layer types of the compact one.
fn create_residual_layers(norm: Norm) -> Vec<Layer> {
    let create = |form, residual| Convolution { norm, residual, ..create_relu_convolution(form, WIDE) };
    let mut builder = LayerListBuilder::default();
    let stem = builder.add_convolution("stem", &[0], create(ConvolutionType::Stem, None));
    let plain = builder.add_convolution("plain", &[stem], create(ConvolutionType::Plain, Some(stem)));
    let strided = builder.add_convolution("strided", &[plain], create(ConvolutionType::Strided, None));
    let doubling = builder.add_convolution("doubling", &[strided], create(ConvolutionType::Doubling, None));
    let transposed =
        builder.add_convolution("transposed", &[strided], create(ConvolutionType::Transposed, Some(doubling)));
    let pointwise =
        builder.add_convolution("pointwise", &[transposed], create(ConvolutionType::Pointwise, Some(doubling)));
    builder.finish_with_head(pointwise, 20)
}

/// Returns a network with the layer types of the published one.
fn create_pooling_layers() -> Vec<Layer> {
    let mut builder = LayerListBuilder::default();
    let first = builder.add_convolution("first", &[0], create_normalized_convolution(5));
    let pooled = builder.add_max_pool("pool", first);
    let deep = builder.add_convolution("deep", &[pooled], create_normalized_convolution(WIDE));
    let transposed =
        builder.add_convolution("transposed", &[deep], create_linear_convolution(ConvolutionType::Transposed, 6));
    let merged = builder.add_convolution("merge", &[first, transposed], create_normalized_convolution(7));
    builder.finish_with_head(merged, 10)
}

/// Runs every layer kernel on inputs of `size` voxels, at least 4 along each axis, with random values from `seed`.
/// Returns the largest relative error, or an error that names the first tensor beyond the tolerance.
pub fn check_gradients(device: &TrainingDevice, size: GridShape, seed: u64) -> Result<f64> {
    let (mut rng, mut max_error) = (SmallRng::seed_from_u64(seed), 0f64);
    let norms: [_; MAX_KERNEL_CHOICES] =
        [(Norm::Batch, false), (Norm::Batch, false), (Norm::None, false), (Norm::Batch, true)];
    let residual_cases = norms.into_iter().enumerate().map(|(index, (norm, has_frozen_statistics))| {
        (
            create_residual_layers(norm),
            has_frozen_statistics,
            size.map(|length| 2 * length),
            2,
            KernelChoice::Index(index),
        )
    });
    let pooling_case = (create_pooling_layers(), false, size.map(|length| length + 2), 1, KernelChoice::Fastest);
    for (layers, has_frozen_statistics, size, sample_count, choice) in residual_cases.chain([pooling_case]) {
        let mut parameters = Parameters::initialize(layers, rng.random())?;
        parameters.frozen_statistics = has_frozen_statistics;
        for key in parameters.values.keys().into_iter().filter(|key| key.1 != TensorRole::Weight) {
            parameters.values[key].iter_mut().for_each(|value| *value += rng.random_range(-0.2..0.2));
        }
        let result = run_on_device(device, &parameters, size, sample_count, choice, &mut rng)?;
        let error = compare_with_reference(&parameters, result);
        max_error =
            max_error.max(error.with_context(|| format!("the self-check failed with kernel choice {choice:?}"))?);
    }
    Ok(max_error)
}

/// What a forward and a backward pass read and wrote.
struct PassResult {
    /// Indexed like the network's tensors.
    activations: Vec<Batch>,
    /// For each layer, the output of its convolution. It is empty for a pooling layer.
    raw_outputs: Vec<Batch>,
    output_gradient: Batch,
    gradients: Tensors,
}

fn run_on_device(
    device: &TrainingDevice,
    parameters: &Parameters,
    size: GridShape,
    sample_count: usize,
    choice: KernelChoice,
    rng: &mut SmallRng,
) -> Result<PassResult> {
    let (network, voxel_count) = (parameters.outline(), size.iter().product::<usize>());
    let mut draw_values = |count| (0..count).map(|_| bf16::from_f32(rng.random_range(-1.0..1.5))).collect::<Vec<_>>();
    let widen = |values: &[bf16]| values.iter().map(|value| value.to_f64()).collect();
    let input = draw_values(voxel_count * sample_count);
    let input_buffer = DeviceBuffer::from_slice(&device.stream, &input)?;
    let create_view = |sample: usize| VolumeView {
        origin: input_buffer.address + (sample * voxel_count * size_of::<bf16>()) as u64,
        strides: [1, size[0], size[0] * size[1]].map(|stride| stride as i32),
        padding: 0,
    };
    let views = DeviceBuffer::from_slice(&device.stream, &(0..sample_count).map(create_view).collect::<Vec<_>>())?;
    let mut device_parameters = DeviceParameters::upload(device, parameters, |_| false)?;
    let mut pass = Pass::new(device, &device_parameters)?;
    pass.kernel_choice = choice;
    // SAFETY: the views cover `input_buffer`, which outlives the downloads below.
    unsafe { pass.run_forward(device, &device_parameters, views.address, size, sample_count) }?;

    let ((grid, byte_count), channel_count) = (pass.get_output_shape(), network.channels(network.output_index()));
    let output_gradient = draw_values(grid.get_row_count() * channel_count);
    let (mut rows, data) =
        (vec![bf16::ZERO; byte_count / size_of::<bf16>()], output_gradient.iter().map(|value| value.to_f32()));
    encode_output(&Output { size: grid.get_size(), channel_count, data: data.collect() }, &mut rows);
    pass.get_output_buffers().1.upload(&rows)?;
    // SAFETY: the forward pass used the same parameters.
    unsafe { pass.run_backward(device, &mut device_parameters) }?;

    let download = |(layer, buffers): (usize, &TensorBuffers)| {
        let (length, channel_count) =
            (buffers.grid.get_row_count() * buffers.channel_count, network.channels(layer + 1));
        let mut batch = Batch { size: buffers.grid.get_size(), channel_count, values: Vec::new() };
        if length > 0 {
            let rows = buffers.values.download::<bf16>(length)?;
            batch.values = rows
                .chunks(buffers.channel_count)
                .flat_map(|row| &row[..channel_count])
                .map(|value| value.to_f64())
                .collect();
        }
        Ok(batch)
    };
    let input = Ok(Batch { size, channel_count: 1, values: widen(&input) });
    Ok(PassResult {
        activations: [input]
            .into_iter()
            .chain(pass.tensors[1..].iter().enumerate().map(download))
            .collect::<Result<_>>()?,
        raw_outputs: pass.raw_outputs.iter().enumerate().map(download).collect::<Result<_>>()?,
        output_gradient: Batch { size: grid.get_size(), channel_count, values: widen(&output_gradient) },
        gradients: device_parameters.download_gradients()?,
    })
}

fn add_batch(total: &mut Batch, addend: &Batch) {
    total.values.iter_mut().zip(&addend.values).for_each(|(total, addend)| *total += addend);
}

fn compute_norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

fn compare_with_reference(parameters: &Parameters, result: PassResult) -> Result<f64> {
    let PassResult { activations, raw_outputs, output_gradient, gradients } = result;
    let mut tensor_gradients: Vec<_> = activations.iter().map(Batch::create_zeros).collect();
    tensor_gradients[activations.len() - 1] = output_gradient;
    let mut max_error = 0f64;
    for (index, layer) in parameters.layers().iter().enumerate().rev() {
        let output_gradient = tensor_gradients.pop().expect("each layer has an output");
        // `min_norm` is the size of the terms of a sum that may cancel.
        let mut compare = |subject: &str, actual: &[f64], expected: &[f64], min_norm: f64| {
            let difference = compute_norm(actual.iter().zip(expected).map(|(actual, expected)| actual - expected));
            let error =
                if actual.is_empty() { 0.0 } else { difference / compute_norm(expected.iter().copied()).max(min_norm) };
            let name = &layer.name;
            ensure!(
                error <= TOLERANCE,
                Device,
                "the {subject} of layer `{name}` has a relative error of {error:.1e}, above {TOLERANCE}"
            );
            max_error = max_error.max(error);
            Ok(())
        };
        let Some(convolution) = layer.convolution() else {
            let input = layer.inputs[0];
            let output = reference::max_pool(&activations[input], &output_gradient, &mut tensor_gradients[input]);
            compare("output", &activations[index + 1].values, &output.values, 0.0)?;
            continue;
        };
        let get_values = |role| &parameters.values[(index, role)];
        let normalization = Normalization {
            statistics: match convolution.norm {
                Norm::None => Statistics::None,
                Norm::Batch if parameters.frozen_statistics => Statistics::Stored {
                    means: get_values(TensorRole::Mean),
                    variances: get_values(TensorRole::Variance),
                },
                Norm::Batch | Norm::PerMap => Statistics::Measured,
            },
            biases: get_values(TensorRole::Bias),
            gains: get_values(TensorRole::Gain),
            shifts: get_values(TensorRole::Shift),
            slope: get_values(TensorRole::Slope)
                .first()
                .map_or(f64::from(convolution.activation == Activation::None), |&slope| slope.into()),
        };
        let residual = convolution.residual.map(|tensor| &activations[tensor]);
        let normalized = normalization.apply(&raw_outputs[index], residual, &output_gradient);
        if let Some(tensor) = convolution.residual {
            add_batch(&mut tensor_gradients[tensor], &normalized.residual_gradient);
        }
        let (weights, mut first_channel) = (get_values(TensorRole::Weight), 0);
        let (mut raw_output, mut weight_gradient) = (output_gradient.create_zeros(), vec![0.0; weights.len()]);
        for &tensor in &layer.inputs {
            let input = (&activations[tensor], first_channel);
            let result = reference::convolve(
                convolution.convolution_type,
                input,
                weights,
                &normalized.raw_gradient,
                &mut weight_gradient,
            );
            add_batch(&mut raw_output, &result.output);
            add_batch(&mut tensor_gradients[tensor], &result.input_gradient);
            first_channel += activations[tensor].channel_count;
        }
        compare("convolution", &raw_outputs[index].values, &raw_output.values, 0.0)?;
        compare("output", &activations[index + 1].values, &normalized.output.values, 0.0)?;
        let term_norm = compute_norm(output_gradient.values.iter().copied());
        for (role, expected, min_norm) in [
            (TensorRole::Weight, &weight_gradient, 0.0),
            (
                if convolution.norm == Norm::None { TensorRole::Bias } else { TensorRole::Shift },
                &normalized.shift_gradient,
                term_norm,
            ),
            (TensorRole::Gain, &normalized.gain_gradient, term_norm),
            (TensorRole::Slope, &vec![normalized.slope_gradient], term_norm),
            (TensorRole::Mean, &normalized.means, 0.0),
            (TensorRole::Variance, &normalized.variances, 0.0),
        ] {
            let actual: Vec<f64> = gradients[(index, role)].iter().map(|&value| value.into()).collect();
            let subject = format!("{}{}", role.name(), if role.is_statistic() { "" } else { " gradient" });
            compare(&subject, &actual, expected, min_norm)?;
        }
    }
    Ok(max_error)
}
