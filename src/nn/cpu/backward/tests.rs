//! Checks every gradient against finite differences of an f64 forward pass that shares no code with the kernels.

use std::collections::HashMap;
use std::sync::Mutex;

use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::geometry::{GridShape, Volume, compute_offset, iter_indices};
use crate::model::architecture::add_batch_normalization;
use crate::nn::builder::{
    LayerListBuilder, create_linear_convolution, create_normalized_convolution, create_relu_convolution,
};
use crate::nn::cpu::CpuTarget;
use crate::nn::network::EPSILON;
use crate::nn::reference::{self, compute_relative_error, get_source_index};
use crate::nn::{
    Activation, Convolution, ConvolutionType, Input, Layer, Network, Norm, Output, Parameters, TensorRole, Tensors,
};

type Values = HashMap<(usize, TensorRole), Vec<f64>>;
/// A grid size, and the voxels of each channel.
type Grid = (GridShape, Vec<Vec<f64>>);

fn convolve(sources: &[&Grid], form: ConvolutionType, kernel: &[f64], bias: &[f64], size: GridShape) -> Vec<Vec<f64>> {
    let (n, channels) = (form.kernel_size(), sources.iter().map(|source| source.1.len()).sum::<usize>());
    let mut result: Vec<Vec<f64>> = bias.iter().map(|&bias| vec![bias; size.iter().product()]).collect();
    let mut first = 0;
    for (extent, inputs) in sources {
        for (tap, [z, y, x]) in iter_indices([n; 3]).enumerate() {
            let pair = |(output_index, cell): (usize, [usize; 3])| {
                let along = |a: usize| get_source_index(form, cell[a], [x, y, z][a]).filter(|&i| i < extent[a]);
                Some((output_index, compute_offset(*extent, [along(0)?, along(1)?, along(2)?])))
            };
            let pairs: Vec<_> = iter_indices(size).enumerate().filter_map(pair).collect();
            for [i, o, _] in iter_indices([inputs.len(), bias.len(), 1]) {
                let weight = kernel[(o * channels + first + i) * n.pow(3) + tap];
                pairs.iter().for_each(|&(output_index, input_index)| {
                    result[o][output_index] += weight * inputs[i][input_index]
                });
            }
        }
        first += inputs.len();
    }
    result
}

fn normalize(grids: &mut [Grid], gain: &[f64], shift: &[f64]) {
    for c in 0..gain.len() {
        let all: Vec<f64> = grids.iter().flat_map(|grid| &grid.1[c]).copied().collect();
        let mean = all.iter().sum::<f64>() / all.len() as f64;
        let deviation = (all.iter().map(|v| (v - mean).powi(2)).sum::<f64>() / all.len() as f64 + EPSILON).sqrt();
        grids
            .iter_mut()
            .flat_map(|grid| &mut grid.1[c])
            .for_each(|v| *v = (*v - mean) / deviation * gain[c] + shift[c]);
    }
}

fn max_pool((fine, channels): &Grid) -> Grid {
    let size = fine.map(|n| n / 2);
    let get_maximum = |values: &[f64], [x, y, z]: [usize; 3]| {
        iter_indices([2; 3])
            .map(|[i, j, k]| values[compute_offset(*fine, [2 * x + i, 2 * y + j, 2 * z + k])])
            .fold(f64::MIN, f64::max)
    };
    (size, channels.iter().map(|values| iter_indices(size).map(|cell| get_maximum(values, cell)).collect()).collect())
}

/// Returns the coefficient of one output value in the test loss, which is a weighted sum of the outputs.
fn get_loss_coefficient(sample: usize, voxel: usize, channel: usize) -> f64 {
    ((1 + sample * 7 + voxel * 13 + channel * 29) as f64).sin()
}

fn compute_loss(layers: &[Layer], values: &Values, batch: &[Volume]) -> f64 {
    let to_f64_grid = |input: &Volume| (input.size, vec![input.data.iter().map(|&v| v.into()).collect()]);
    let mut tensors: Vec<Vec<Grid>> = vec![batch.iter().map(to_f64_grid).collect()];
    for (index, layer) in layers.iter().enumerate() {
        let Some(convolution) = layer.convolution() else {
            tensors.push(tensors[layer.inputs[0]].iter().map(max_pool).collect());
            continue;
        };
        let get_values = |role| &values[&(index, role)][..];
        let raw = |sample: usize| {
            let sources: Vec<&Grid> = layer.inputs.iter().map(|&tensor| &tensors[tensor][sample]).collect();
            let size = sources[0].0.map(|n| layer.get_output_length(n));
            (
                size,
                convolve(
                    &sources,
                    convolution.convolution_type,
                    get_values(TensorRole::Weight),
                    get_values(TensorRole::Bias),
                    size,
                ),
            )
        };
        let mut grids: Vec<Grid> = (0..batch.len()).map(raw).collect();
        if convolution.norm != Norm::None {
            let group_size = if convolution.norm == Norm::Batch { batch.len() } else { 1 };
            grids
                .chunks_mut(group_size)
                .for_each(|grids| normalize(grids, get_values(TensorRole::Gain), get_values(TensorRole::Shift)));
        }
        let slope = match convolution.activation {
            Activation::None => 1.0,
            Activation::Relu => 0.0,
            Activation::Prelu => get_values(TensorRole::Slope)[0],
        };
        for (sample, (size, channels)) in grids.iter_mut().enumerate() {
            for [voxel, c, _] in iter_indices([size.iter().product(), channels.len(), 1]) {
                let value = channels[c][voxel] + convolution.residual.map_or(0.0, |r| tensors[r][sample].1[c][voxel]);
                channels[c][voxel] = if value < 0.0 { value * slope } else { value };
            }
        }
        tensors.push(grids);
    }
    let weighted = |(sample, (size, channels)): (usize, &Grid)| {
        let positions = iter_indices([size.iter().product(), channels.len(), 1]);
        positions.map(|[voxel, c, _]| channels[c][voxel] * get_loss_coefficient(sample, voxel, c)).sum::<f64>()
    };
    tensors[layers.len()].iter().enumerate().map(weighted).sum()
}

fn create_case(layers: Vec<Layer>, sizes: &[GridShape]) -> (Parameters, Vec<Volume>) {
    let mut rng = SmallRng::seed_from_u64(3);
    let mut parameters = Parameters::initialize(layers, 1).unwrap();
    for key in parameters.values.keys().into_iter().filter(|key| key.1 != TensorRole::Weight) {
        parameters.values[key].iter_mut().for_each(|value| *value += rng.random_range(-0.2..0.2));
    }
    (parameters, sizes.iter().map(|&size| Volume::from_fn(size, |_| rng.random_range(-1.0..1.0))).collect())
}

/// Returns the gradient and each sample's output.
fn compute_gradient(target: CpuTarget, parameters: &Parameters, batch: &[Volume]) -> (Tensors, HashMap<usize, Output>) {
    let (mut gradient, outputs) = (parameters.values.clone(), Mutex::new(HashMap::new()));
    let loss_gradient = |sample, output: &Output| {
        outputs.lock().unwrap().insert(sample, output.clone());
        let data = (0..output.data.len())
            .map(|i| get_loss_coefficient(sample, i / output.channel_count, i % output.channel_count) as f32);
        Output { data: data.collect(), ..*output }
    };
    // The second pass reuses pooled buffers, whose contents are not zero.
    let (backend, batch) = (target.create_gradient_backend(), batch.iter().collect::<Vec<_>>());
    (0..2).for_each(|_| backend.compute_gradient(parameters, &batch, &loss_gradient, &mut gradient).unwrap());
    (gradient, outputs.into_inner().unwrap())
}

/// Compares the directional derivative along a random direction in each tensor, which exposes an error in any element.
fn check_gradients(layers: Vec<Layer>, sizes: &[GridShape], bf16_tolerance: f64) {
    const PERTURBATION: f64 = 1e-8;
    let (parameters, batch) = create_case(layers, sizes);
    let gradients: Vec<_> = CpuTarget::list_floating_point()
        .into_iter()
        .map(|target| (target, compute_gradient(target, &parameters, &batch).0))
        .collect();
    let keys = parameters.values.keys();
    let values: Values =
        keys.iter().map(|&key| (key, parameters.values[key].iter().map(|&v| v.into()).collect())).collect();
    let mut rng = SmallRng::seed_from_u64(4);
    for &key in keys.iter().filter(|key| !key.1.is_statistic()) {
        let direction: Vec<f64> = values[&key].iter().map(|_| rng.random_range(-1.0..1.0)).collect();
        let [above, below] = [PERTURBATION, -PERTURBATION].map(|delta| {
            let mut perturbed = values.clone();
            perturbed.insert(key, values[&key].iter().zip(&direction).map(|(value, d)| value + delta * d).collect());
            compute_loss(parameters.layers(), &perturbed, &batch)
        });
        let expected = (above - below) / (2.0 * PERTURBATION);
        for (target, gradient) in gradients.iter().filter(|(target, _)| target.is_f32()) {
            let actual: f64 = gradient[key].iter().zip(&direction).map(|(&g, d)| f64::from(g) * d).sum();
            let scale = gradient[key].iter().map(|&g| f64::from(g).powi(2)).sum::<f64>().sqrt();
            let name = &parameters.layers()[key.0].name;
            assert!(
                (actual - expected).abs() < 2e-4 * scale + 1e-4,
                "{target:?} {name} {:?}: {actual}, not {expected}",
                key.1
            );
        }
    }
    let exact = &gradients[gradients.len() - 1].1;
    for &key in keys.iter().filter(|key| key.1 == TensorRole::Weight) {
        let error = compute_relative_error(&gradients[0].1[key], &exact[key]);
        assert!(error < bf16_tolerance, "{:?} {key:?}: {error}", gradients[0].0);
    }
}

/// Builds a network with every feature of the compact network, several channel blocks, and a tensor with three
/// consumers.
fn build_compact_like_layers() -> Vec<Layer> {
    let mut builder = LayerListBuilder::default();
    let x = builder.add_convolution("stem", &[0], create_relu_convolution(ConvolutionType::Stem, 5));
    let x = builder.add_convolution(
        "fine",
        &[x],
        Convolution { residual: Some(x), ..create_relu_convolution(ConvolutionType::Plain, 5) },
    );
    let y = builder.add_convolution("down", &[x], create_relu_convolution(ConvolutionType::Strided, 66));
    let y = builder.add_convolution(
        "deep",
        &[y],
        Convolution { residual: Some(y), ..create_relu_convolution(ConvolutionType::Plain, 66) },
    );
    let up = builder.add_convolution(
        "up",
        &[y],
        Convolution { residual: Some(x), ..create_relu_convolution(ConvolutionType::Doubling, 5) },
    );
    let x = builder.add_convolution(
        "neck",
        &[up],
        Convolution { residual: Some(x), ..create_relu_convolution(ConvolutionType::Pointwise, 5) },
    );
    builder.finish_with_head(x, 3)
}

/// In bf16, rounding changes the sign of about 0.3% of the ReLU inputs.
const BF16_RELU_TOLERANCE: f64 = 0.2;
const COMPACT_SIZES: [GridShape; 3] = [[12, 8, 12], [12, 8, 12], [8, 12, 4]];

#[test]
fn gradients_match_finite_differences_with_batch_normalisation() {
    check_gradients(add_batch_normalization(build_compact_like_layers()), &COMPACT_SIZES, BF16_RELU_TOLERANCE);
}

#[test]
fn gradients_match_finite_differences_with_folded_weights() {
    check_gradients(build_compact_like_layers(), &COMPACT_SIZES, BF16_RELU_TOLERANCE);
}

#[test]
fn gradients_match_finite_differences_with_per_map_normalisation_on_odd_sizes() {
    let mut builder = LayerListBuilder::default();
    let x = builder.add_convolution("first", &[0], create_normalized_convolution(3));
    let pooled = builder.add_max_pool("pool", x);
    let y = builder.add_convolution("deep", &[pooled], create_normalized_convolution(34));
    let up = builder.add_convolution("up", &[y], create_linear_convolution(ConvolutionType::Transposed, 6));
    let x = builder.add_convolution("merge", &[x, up], create_normalized_convolution(4));
    let x = builder.add_convolution(
        "down",
        &[x],
        Convolution { convolution_type: ConvolutionType::Strided, ..create_normalized_convolution(9) },
    );
    check_gradients(builder.finish_with_head(x, 2), &[[9, 7, 11], [6, 8, 5]], BF16_RELU_TOLERANCE);
}

#[test]
fn gradients_match_finite_differences_on_batches_large_enough_for_winograd() {
    let mut builder = LayerListBuilder::default();
    let x = builder.add_convolution("first", &[0], create_linear_convolution(ConvolutionType::Plain, 2));
    let wide = builder.add_convolution("wide", &[x], create_linear_convolution(ConvolutionType::Plain, 33));
    let pooled = builder.add_max_pool("pool", x);
    let short = builder.add_convolution("up", &[pooled], create_linear_convolution(ConvolutionType::Doubling, 1));
    let x = builder.add_convolution("merge", &[wide, short], create_linear_convolution(ConvolutionType::Plain, 1));
    let sizes = [[33, 19, 7], [7, 10, 10]];
    assert!(
        sizes.iter().map(|size| size.iter().product::<usize>()).sum::<usize>()
            >= super::winograd_gradient::MIN_VOXEL_COUNT
    );
    check_gradients(builder.finish_with_head(x, 6), &sizes, 0.05);
}

#[test]
fn folded_batch_statistics_reproduce_training_outputs() {
    let (mut parameters, batch) = create_case(add_batch_normalization(build_compact_like_layers()), &COMPACT_SIZES);
    let (measured, outputs) = compute_gradient(*CpuTarget::list_floating_point().last().unwrap(), &parameters, &batch);
    for key in measured.keys().into_iter().filter(|key| key.1.is_statistic()) {
        parameters.values[key].copy_from_slice(&measured[key]);
    }
    let tensors: HashMap<_, _> = parameters.to_tensor_views(&parameters.values, "").into_iter().collect();
    let read = |layer: &str, part: &str, _: &[usize]| {
        Ok(bytemuck::pod_collect_to_vec(tensors[&format!("{layer}.{part}")].data()))
    };
    let folded = Network::new(parameters.layers().to_vec(), read).unwrap();
    for (sample, input) in batch.iter().enumerate() {
        let expected = reference::infer(&folded, &Input::from_volume(input)).unwrap();
        assert!(compute_relative_error(&outputs[&sample].data, &expected.data) < 1e-4);
    }
}

#[test]
fn frozen_statistics_give_inference_outputs_and_the_gradient_of_the_folded_network() {
    let (mut parameters, batch) = create_case(add_batch_normalization(build_compact_like_layers()), &COMPACT_SIZES);
    parameters.frozen_statistics = true;
    let network = parameters.layers().to_vec();
    let get_index = |name: &str| network.iter().position(|layer| layer.name == name).unwrap();
    let get_factor = |layer: usize, channel: usize| match parameters.values[(layer, TensorRole::Gain)].get(channel) {
        Some(gain) => gain / (parameters.values[(layer, TensorRole::Variance)][channel] + EPSILON as f32).sqrt(),
        None => 1.0,
    };
    let fold = |name: &str, role, shape: &[usize]| {
        let (layer, values) = (get_index(name), &parameters.values);
        let get_or_zero = |role, channel: usize| values[(layer, role)].get(channel).copied().unwrap_or(0.0);
        let fold_value = |(index, value): (usize, &f32)| match role {
            TensorRole::Weight => value * get_factor(layer, index / shape[1..].iter().product::<usize>()),
            _ => {
                (value - get_or_zero(TensorRole::Mean, index)) * get_factor(layer, index)
                    + get_or_zero(TensorRole::Shift, index)
            }
        };
        Ok(values[(layer, role)].iter().enumerate().map(fold_value).collect())
    };
    let folded = Parameters::new(build_compact_like_layers(), fold).unwrap();
    let [(actual, outputs), (expected, expected_outputs)] = [&parameters, &folded]
        .map(|parameters| compute_gradient(*CpuTarget::list_floating_point().last().unwrap(), parameters, &batch));
    assert!(compute_relative_error(&outputs[&0].data, &expected_outputs[&0].data) < 1e-4);
    for key in actual.keys() {
        if key.1 == TensorRole::Weight {
            let fan_in = actual[key].len() / parameters.shape(key)[0];
            let scaled: Vec<f32> =
                expected[key].iter().enumerate().map(|(i, g)| g * get_factor(key.0, i / fan_in)).collect();
            assert!(compute_relative_error(&actual[key], &scaled) < 1e-3, "{key:?}");
        }
        assert!(!key.1.is_statistic() || actual[key] == parameters.values[key], "{key:?}");
    }
}

#[test]
fn gradients_do_not_depend_on_the_number_of_threads() {
    let (parameters, batch) = create_case(add_batch_normalization(build_compact_like_layers()), &[[24, 16, 20]; 3]);
    let [one, three] = [1, 3].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| compute_gradient(CpuTarget::list_floating_point()[0], &parameters, &batch).0)
    });
    assert!(one == three);
}
