//! Every layer and its gradient in f64, without tiling or padding. The training kernels are checked against these.

use crate::geometry::{GridShape, compute_offset, iter_indices};
use crate::nn::ConvolutionType;
use crate::nn::network::EPSILON;
use crate::nn::reference::get_source_index;

/// A batch of equal-sized samples, in the order sample, z, y, x, channel.
#[derive(Clone)]
pub struct Batch {
    pub size: GridShape,
    pub channel_count: usize,
    pub values: Vec<f64>,
}

impl Batch {
    pub fn create_zeros(&self) -> Batch {
        Batch { values: vec![0.0; self.values.len()], ..*self }
    }

    /// Returns each row's sample and voxel.
    fn list_voxels(&self) -> impl Iterator<Item = (usize, [usize; 3])> + use<> {
        let (size, sample_count) =
            (self.size, self.values.len() / self.channel_count / self.size.iter().product::<usize>());
        (0..sample_count).flat_map(move |sample| iter_indices(size).map(move |voxel| (sample, voxel)))
    }

    /// Returns the index of a voxel's first channel, if the voxel exists.
    fn find_voxel(&self, sample: usize, voxel: [usize; 3]) -> Option<usize> {
        let row = sample * self.size.iter().product::<usize>() + compute_offset(self.size, voxel);
        (0..3).all(|axis| voxel[axis] < self.size[axis]).then_some(row * self.channel_count)
    }

    fn get_channel_means(&self, get_term: impl Fn(usize, f64) -> f64) -> Vec<f64> {
        let (mut means, row_count) = (vec![0.0; self.channel_count], self.values.len() / self.channel_count);
        for (index, &value) in self.values.iter().enumerate() {
            means[index % self.channel_count] += get_term(index, value) / row_count as f64;
        }
        means
    }
}

/// A convolution's result for one input, and its gradients.
pub struct ConvolutionResult {
    pub output: Batch,
    pub input_gradient: Batch,
}

/// Convolves `input`, which supplies the kernel's input channels from `first_channel` on, and backpropagates
/// `output_gradient`. `weights` and `weight_gradient` are indexed by output channel, input channel, x, y and z.
pub fn convolve(
    form: ConvolutionType,
    (input, first_channel): (&Batch, usize),
    weights: &[f32],
    output_gradient: &Batch,
    weight_gradient: &mut [f64],
) -> ConvolutionResult {
    let mut result = ConvolutionResult { output: output_gradient.create_zeros(), input_gradient: input.create_zeros() };
    let (side, output_count) = (form.kernel_size(), output_gradient.channel_count);
    for (row, (sample, voxel)) in output_gradient.list_voxels().enumerate() {
        for (position, [z, y, x]) in iter_indices([side; 3]).enumerate() {
            let source = [0, 1, 2].map(|axis| get_source_index(form, voxel[axis], [x, y, z][axis]));
            let [Some(x), Some(y), Some(z)] = source else { continue };
            let Some(source) = input.find_voxel(sample, [x, y, z]) else { continue };
            for output in 0..output_count {
                let (target, first_weight) =
                    (row * output_count + output, output * weights.len() / output_count + position);
                for channel in 0..input.channel_count {
                    let index = first_weight + (first_channel + channel) * side.pow(3);
                    let (weight, value) = (f64::from(weights[index]), input.values[source + channel]);
                    result.output.values[target] += weight * value;
                    result.input_gradient.values[source + channel] += weight * output_gradient.values[target];
                    weight_gradient[index] += value * output_gradient.values[target];
                }
            }
        }
    }
    result
}

/// Returns the 2×2×2 maxima of `input`. Adds `output_gradient` to `input_gradient` at each block's first maximum.
pub fn max_pool(input: &Batch, output_gradient: &Batch, input_gradient: &mut Batch) -> Batch {
    let mut output = output_gradient.create_zeros();
    for (row, (sample, [x, y, z])) in output_gradient.list_voxels().enumerate() {
        for channel in 0..input.channel_count {
            let corners = iter_indices([2; 3])
                .filter_map(|[i, j, k]| input.find_voxel(sample, [2 * x + i, 2 * y + j, 2 * z + k]));
            let select_larger =
                |first: usize, second: usize| if input.values[second] > input.values[first] { second } else { first };
            let source = corners.map(|index| index + channel).reduce(select_larger).expect("a block has 8 voxels");
            output.values[row * input.channel_count + channel] = input.values[source];
            input_gradient.values[source] += output_gradient.values[row * input.channel_count + channel];
        }
    }
    output
}

/// Where a normalization takes its mean and variance from.
pub enum Statistics<'a> {
    None,
    Measured,
    Stored { means: &'a [f32], variances: &'a [f32] },
}

/// `activation(normalization(raw + bias) + residual)`. Without a normalization, `gains` and `shifts` are empty.
pub struct Normalization<'a> {
    pub statistics: Statistics<'a>,
    pub biases: &'a [f32],
    pub gains: &'a [f32],
    pub shifts: &'a [f32],
    pub slope: f64,
}

pub struct NormalizationResult {
    pub output: Batch,
    pub raw_gradient: Batch,
    pub residual_gradient: Batch,
    /// The gradient of the shifts, or of the biases if there is no normalization.
    pub shift_gradient: Vec<f64>,
    pub gain_gradient: Vec<f64>,
    pub slope_gradient: f64,
    pub means: Vec<f64>,
    pub variances: Vec<f64>,
}

impl Normalization<'_> {
    /// Applies the layer to `raw` and backpropagates `output_gradient`.
    pub fn apply(&self, raw: &Batch, residual: Option<&Batch>, output_gradient: &Batch) -> NormalizationResult {
        let (channel_count, row_count) = (raw.channel_count, (raw.values.len() / raw.channel_count) as f64);
        let get = |values: &[f32], index: usize, default| {
            values.get(index % channel_count).map_or(default, |&value| f64::from(value))
        };
        let map = |batch: &Batch, function: &dyn Fn(usize, f64) -> f64| Batch {
            values: batch.values.iter().enumerate().map(|(index, &value)| function(index, value)).collect(),
            ..*batch
        };
        let biased = map(raw, &|index, value| value + get(self.biases, index, 0.0));
        let [means, variances] = match self.statistics {
            Statistics::None => [0.0, 1.0 - EPSILON].map(|value| vec![value; channel_count]),
            Statistics::Stored { means, variances } => {
                [means, variances].map(|values| values.iter().map(|&value| value.into()).collect())
            }
            Statistics::Measured => {
                let means = biased.get_channel_means(|_, value| value);
                let variances = biased.get_channel_means(|index, value| (value - means[index % channel_count]).powi(2));
                [means, variances]
            }
        };
        let get_deviation = |index: usize| (variances[index % channel_count] + EPSILON).sqrt();
        let normalized = map(&biased, &|index, value| (value - means[index % channel_count]) / get_deviation(index));
        let preactivation = map(&normalized, &|index, value| {
            value * get(self.gains, index, 1.0)
                + get(self.shifts, index, 0.0)
                + residual.map_or(0.0, |batch| batch.values[index])
        });
        let get_slope = |index: usize| if preactivation.values[index] > 0.0 { 1.0 } else { self.slope };
        let inner_gradient = map(output_gradient, &|index, gradient| gradient * get_slope(index));
        let mean_gradient = inner_gradient.get_channel_means(|_, gradient| gradient);
        let mean_product = inner_gradient.get_channel_means(|index, gradient| gradient * normalized.values[index]);
        let raw_gradient = map(&inner_gradient, &|index, gradient| {
            let through_statistics = match self.statistics {
                Statistics::Measured => {
                    mean_gradient[index % channel_count]
                        + normalized.values[index] * mean_product[index % channel_count]
                }
                _ => 0.0,
            };
            (gradient - through_statistics) * get(self.gains, index, 1.0) / get_deviation(index)
        });
        NormalizationResult {
            output: map(&preactivation, &|index, value| value * get_slope(index)),
            raw_gradient,
            residual_gradient: inner_gradient,
            shift_gradient: mean_gradient.iter().map(|mean| mean * row_count).collect(),
            gain_gradient: mean_product.iter().map(|mean| mean * row_count).collect(),
            slope_gradient: preactivation
                .values
                .iter()
                .zip(&output_gradient.values)
                .map(|(value, gradient)| value.min(0.0) * gradient)
                .sum(),
            means,
            variances,
        }
    }
}
