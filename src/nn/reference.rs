//! The reference implementation of every operation, on complete tensors with f64 sums. All optimized kernels are tested
//! against it.

use rayon::prelude::*;

use super::network::EPSILON;
use super::{Convolution, ConvolutionType, Input, Network, Norm, Operation, Output, Weights};
use crate::error::Result;
use crate::geometry::{GridShape, iter_indices};

pub fn infer(network: &Network, input: &Input) -> Result<Output> {
    let sizes = network.infer_sizes(input.size)?;
    let mut first = Output::zeros(input.size, 1);
    for (index, row) in first.data.chunks_mut(input.size[0]).enumerate() {
        input.read_row(index % input.size[1], index / input.size[1], row);
    }
    let mut tensors = vec![first];
    for (index, layer) in network.layers().iter().enumerate() {
        let source = concatenate(&layer.inputs.iter().map(|&tensor| &tensors[tensor]).collect::<Vec<_>>());
        let (size, weights) = (sizes[index + 1], network.weights(index));
        tensors.push(match &layer.operation {
            Operation::MaxPool => max_pool(&source, size),
            Operation::Convolution(convolution) => {
                let mut result = convolve(&source, convolution, weights, size);
                if convolution.norm == Norm::PerMap {
                    normalize(&mut result, weights);
                }
                if let Some(residual) = convolution.residual {
                    let gain =
                        |index: usize| weights.residual_gain.get(index % convolution.channel_count).unwrap_or(&1.0);
                    let pairs = result.data.iter_mut().zip(&tensors[residual].data).enumerate();
                    pairs.for_each(|(index, (value, add))| *value += gain(index) * add);
                }
                result.data.iter_mut().filter(|value| **value < 0.0).for_each(|value| *value *= weights.slope);
                result
            }
        });
    }
    Ok(tensors.swap_remove(network.output_index()))
}

/// Returns ‖actual − reference‖₂ / ‖reference‖₂. A NaN in either input gives NaN, which fails every tolerance.
pub fn compute_relative_error(actual: &[f32], reference: &[f32]) -> f64 {
    assert_eq!(actual.len(), reference.len());
    let difference: f64 = actual.iter().zip(reference).map(|(&a, &b)| f64::from(a - b).powi(2)).sum();
    (difference / reference.iter().map(|&b| f64::from(b).powi(2)).sum::<f64>()).sqrt()
}

fn concatenate(parts: &[&Output]) -> Output {
    let mut joined =
        Output { size: parts[0].size, channel_count: parts.iter().map(|p| p.channel_count).sum(), data: Vec::new() };
    for index in iter_indices(joined.size) {
        for part in parts {
            if (0..3).all(|axis| index[axis] < part.size[axis]) {
                joined.data.extend(part.get_cell(index));
            } else {
                joined.data.extend(vec![0.0; part.channel_count]);
            }
        }
    }
    joined
}

/// Returns the input index that kernel position `k` contributes to output index `o`, along one axis.
pub(super) fn get_source_index(form: ConvolutionType, o: usize, k: usize) -> Option<usize> {
    match form {
        ConvolutionType::Plain => (o + k).checked_sub(1),
        ConvolutionType::Strided | ConvolutionType::Stem => (2 * o + k).checked_sub(1),
        ConvolutionType::Pointwise => Some(o),
        ConvolutionType::Doubling => Some(o / 2),
        ConvolutionType::Transposed => (o + 1).checked_sub(k).filter(|twice| twice % 2 == 0).map(|twice| twice / 2),
    }
}

fn convolve(source: &Output, convolution: &Convolution, weights: &Weights, size: GridShape) -> Output {
    let (form, n) = (convolution.convolution_type, convolution.convolution_type.kernel_size());
    // One matrix for each kernel position, with a row for each input channel.
    let matrices: Vec<Vec<f64>> = iter_indices([n; 3])
        .map(|[x, y, z]| {
            let pairs = (0..source.channel_count).flat_map(|i| (0..convolution.channel_count).map(move |o| (o, i)));
            pairs
                .map(|(o, i)| weights.kernel[(((o * source.channel_count + i) * n + x) * n + y) * n + z].into())
                .collect()
        })
        .collect();
    let voxel = |index: [usize; 3]| {
        let mut sums: Vec<f64> = weights.bias.iter().map(|&bias| bias.into()).collect();
        for (k, matrix) in iter_indices([n; 3]).zip(&matrices) {
            let along = |axis: usize| get_source_index(form, index[axis], k[axis]).filter(|&i| i < source.size[axis]);
            let [Some(x), Some(y), Some(z)] = [0, 1, 2].map(along) else { continue };
            for (&value, row) in source.get_cell([x, y, z]).iter().zip(matrix.chunks(convolution.channel_count)) {
                sums.iter_mut().zip(row).for_each(|(sum, weight)| *sum += f64::from(value) * weight);
            }
        }
        sums.into_iter().map(|sum| sum as f32)
    };
    let data = iter_indices(size).collect::<Vec<_>>().into_par_iter().flat_map_iter(voxel).collect();
    Output { size, channel_count: convolution.channel_count, data }
}

fn normalize(tensor: &mut Output, weights: &Weights) {
    let channels = tensor.channel_count;
    for channel in 0..channels {
        let values: Vec<f64> = tensor.data[channel..].iter().step_by(channels).map(|&v| v.into()).collect();
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        let variance = values.iter().map(|v| (v - mean).powi(2)).sum::<f64>() / values.len() as f64;
        for (destination, value) in tensor.data[channel..].iter_mut().step_by(channels).zip(values) {
            *destination =
                ((value - mean) / (variance + EPSILON).sqrt()) as f32 * weights.gain[channel] + weights.shift[channel];
        }
    }
}

fn max_pool(source: &Output, size: GridShape) -> Output {
    let get_maximum = |[x, y, z]: [usize; 3], channel: usize| {
        let corners = iter_indices([2; 3]).map(|[i, j, k]| source.get_cell([2 * x + i, 2 * y + j, 2 * z + k])[channel]);
        corners.fold(f32::MIN, f32::max)
    };
    let data =
        iter_indices(size).flat_map(|index| (0..source.channel_count).map(move |channel| get_maximum(index, channel)));
    Output { size, channel_count: source.channel_count, data: data.collect() }
}
