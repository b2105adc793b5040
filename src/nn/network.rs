//! A validated layer list with its weights, shape inference and operation counts.

use rand::{Rng, SeedableRng, rngs::SmallRng};

use super::filter::Filter;
use super::{Activation, Convolution, ConvolutionType, Layer, Norm};
use crate::error::{Context, Mismatch, Result, ensure};
use crate::geometry::GridShape;

/// Added to a variance before taking its square root.
pub const EPSILON: f64 = 1e-5;
const MAX_CHANNEL_COUNT: usize = 4096;

/// The parameters of one layer. They are empty for a pooling layer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Weights {
    /// Indexed by output channel, input channel, x, y and z, with z fastest.
    pub kernel: Vec<f32>,
    pub bias: Vec<f32>,
    /// The per-channel scale and offset of a per-map normalization.
    pub gain: Vec<f32>,
    pub shift: Vec<f32>,
    /// The slope of the activation below zero: 1 for none, 0 for ReLU.
    pub slope: f32,
    /// The expected maximum of each channel, for quantization. Empty if it was not measured.
    pub activation_ranges: Vec<f32>,
    /// The per-channel factor of the residual. Empty unless the network was rescaled for int8.
    pub residual_gain: Vec<f32>,
}

/// A validated network. The backends' `unsafe` code relies on the checks of [`Network::new`] and
/// [`Network::infer_sizes`].
#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    layers: Vec<Layer>,
    weights: Vec<Weights>,
    channels: Vec<usize>,
}

impl Network {
    /// Validates `layers` and loads their weights. `tensor(layer_name, role_name, shape)` returns one parameter tensor.
    pub fn new(
        layers: Vec<Layer>,
        mut tensor: impl FnMut(&str, &str, &[usize]) -> Result<Vec<f32>>,
    ) -> Result<Network> {
        let last = layers.last().and_then(Layer::convolution);
        ensure!(
            last.is_some_and(|c| c.convolution_type == ConvolutionType::Pointwise
                && c.norm != Norm::PerMap
                && c.residual.is_none()),
            InvalidModel,
            "the last layer must be a 1×1×1 convolution without residual or per-map normalization"
        );
        let mut network = Network { layers: Vec::new(), weights: Vec::new(), channels: vec![1] };
        for layer in layers {
            let name = layer.name.clone();
            let read_tensor = |read_tensor: &str, shape: &[usize]| {
                let values = tensor(&name, read_tensor, shape)?;
                let expected_length = shape.iter().product::<usize>();
                ensure!(
                    values.len() == expected_length,
                    InvalidModel,
                    Mismatch::new(format_args!("the length of `{read_tensor}`"), expected_length, values.len())
                );
                ensure!(
                    values.iter().fold(true, |all, v| all & v.is_finite()),
                    InvalidModel,
                    "`{read_tensor}` contains NaN or infinity"
                );
                Ok(values)
            };
            network.push(layer, read_tensor).with_context(|| format!("layer `{name}`"))?;
        }
        Ok(network)
    }

    /// Creates a network with random weights that keep activations near unit variance, for self-checks and benchmarks.
    pub fn random(layers: Vec<Layer>, seed: u64) -> Result<Network> {
        let mut rng = SmallRng::seed_from_u64(seed);
        Network::new(layers, |_, read_tensor, shape| {
            let bound = (6.0 / shape[1..].iter().product::<usize>() as f32).sqrt();
            let range = match read_tensor {
                "weight" => -bound..bound,
                "gain" | "variance" => 0.5..1.5,
                "slope" => 0.1..0.4,
                _ => -0.3..0.3,
            };
            Ok((0..shape.iter().product()).map(|_: usize| rng.random_range(range.clone())).collect())
        })
    }

    fn push(&mut self, layer: Layer, read_tensor: impl FnMut(&str, &[usize]) -> Result<Vec<f32>>) -> Result<()> {
        let is_defined = |tensor: &usize| *tensor < self.channels.len();
        ensure!(
            matches!(layer.inputs.len(), 1 | 2),
            InvalidModel,
            Mismatch::new("the input count", "1 or 2", layer.inputs.len())
        );
        ensure!(
            layer.inputs.iter().chain(&layer.residual()).all(is_defined),
            InvalidModel,
            "an input or residual is the output of a later layer"
        );
        let form = layer.convolution().map(|c| c.convolution_type);
        if layer.inputs.contains(&0) {
            let allowed = layer.inputs == [0] && matches!(form, Some(ConvolutionType::Plain | ConvolutionType::Stem));
            ensure!(allowed, InvalidModel, "the network input must be the only input of a plain or stem convolution");
        } else {
            ensure!(
                form != Some(ConvolutionType::Stem),
                InvalidModel,
                "a stem convolution must read the network input"
            );
        }
        ensure!(
            layer.inputs.len() == 1 || form == Some(ConvolutionType::Plain),
            InvalidModel,
            "only a plain convolution can concatenate two inputs"
        );
        let inputs = self.count_input_channels(&layer);
        let (channels, weights) = match layer.convolution() {
            None => (inputs, Weights::default()),
            Some(convolution) => {
                ensure!(
                    (1..=MAX_CHANNEL_COUNT).contains(&convolution.channel_count),
                    InvalidModel,
                    Mismatch::new(
                        "the channel count",
                        format_args!("1 to {MAX_CHANNEL_COUNT}"),
                        convolution.channel_count
                    )
                );
                if let Some(residual) = convolution.residual {
                    ensure!(residual > 0, InvalidModel, "the network input cannot be a residual");
                    let (expected, actual) = (convolution.channel_count, self.channels[residual]);
                    ensure!(
                        actual == expected,
                        InvalidModel,
                        Mismatch::new(
                            format_args!("the channel count of residual tensor {residual}"),
                            expected,
                            actual
                        )
                    );
                    ensure!(
                        convolution.norm != Norm::PerMap,
                        InvalidModel,
                        "a residual cannot follow a per-map normalization"
                    );
                }
                (convolution.channel_count, load_weights(convolution, inputs, read_tensor)?)
            }
        };
        self.layers.push(layer);
        self.weights.push(weights);
        self.channels.push(channels);
        Ok(())
    }

    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    pub fn weights(&self, layer: usize) -> &Weights {
        &self.weights[layer]
    }

    /// Returns mutable weights. The caller must not change the length of the kernel or bias.
    pub(super) fn weights_mut(&mut self, layer: usize) -> &mut Weights {
        &mut self.weights[layer]
    }

    /// Returns the index of the output tensor.
    pub fn output_index(&self) -> usize {
        self.layers.len()
    }

    pub fn channels(&self, tensor: usize) -> usize {
        self.channels[tensor]
    }

    pub fn count_input_channels(&self, layer: &Layer) -> usize {
        layer.inputs.iter().map(|&tensor| self.channels[tensor]).sum()
    }

    /// Returns whether the network must process the full input at once, instead of slabs or windows.
    pub fn needs_full_input(&self) -> bool {
        self.layers.iter().any(Layer::is_normalized_per_map)
    }

    /// Returns the size of every tensor for an input of size `input`.
    pub fn infer_sizes(&self, input: GridShape) -> Result<Vec<GridShape>> {
        let mut sizes = vec![input];
        for layer in &self.layers {
            let first = sizes[layer.inputs[0]];
            let size = first.map(|n| layer.get_output_length(n));
            let can_concatenate =
                |&tensor: &usize| (0..3).all(|axis| first[axis].wrapping_sub(sizes[tensor][axis]) <= 1);
            let [x, y, z] = input;
            ensure!(!size.contains(&0), Detection, "a grid of {x}×{y}×{z} voxels is too small for this network");
            ensure!(
                layer.inputs.iter().all(can_concatenate) && layer.residual().is_none_or(|tensor| sizes[tensor] == size),
                Detection,
                "the input sizes of layer `{}` do not match on a grid of {x}×{y}×{z} voxels",
                layer.name
            );
            sizes.push(size);
        }
        Ok(sizes)
    }

    /// Returns the floating-point operations of each layer as a direct convolution. A multiply-add counts as two.
    pub fn count_flops(&self, input: GridShape) -> Result<Vec<f64>> {
        let sizes = self.infer_sizes(input)?;
        let flops = self.layers.iter().zip(&self.weights).zip(&sizes[1..]).map(|((layer, weights), size)| {
            let phases = layer.convolution().map_or(1, |c| c.convolution_type.phase_count());
            2.0 * (weights.kernel.len() * size.iter().product::<usize>() / phases.pow(3)) as f64
        });
        Ok(flops.collect())
    }

    /// Returns the kernel and shape of layer `index`, or `None` for a pooling layer.
    pub(super) fn get_filter(&self, index: usize) -> Option<Filter<'_>> {
        let layer = &self.layers[index];
        layer.convolution().map(|convolution| Filter {
            convolution_type: convolution.convolution_type,
            kernel: &self.weights[index].kernel,
            output_channel_count: convolution.channel_count,
            input_channel_counts: layer.inputs.iter().map(|&tensor| self.channels[tensor]).collect(),
            reads_network_input: layer.inputs == [0],
        })
    }
}

impl Weights {
    /// Returns the scale and offset of the per-map normalization of `channel`, given its mean and mean square. Padding
    /// channels stay zero.
    pub(super) fn get_affine_coefficients(&self, channel: usize, mean: f64, mean_square: f64) -> (f32, f32) {
        let Some(&gain) = self.gain.get(channel) else { return (0.0, 0.0) };
        let factor = f64::from(gain) / ((mean_square - mean * mean).max(0.0) + EPSILON).sqrt();
        (factor as f32, self.shift[channel] - (mean * factor) as f32)
    }
}

fn load_weights(
    convolution: &Convolution,
    inputs: usize,
    mut read_tensor: impl FnMut(&str, &[usize]) -> Result<Vec<f32>>,
) -> Result<Weights> {
    let (n, k) = (convolution.channel_count, convolution.convolution_type.kernel_size());
    let mut weights = Weights { kernel: read_tensor("weight", &[n, inputs, k, k, k])?, ..Weights::default() };
    weights.bias = read_tensor("bias", &[n])?;
    match convolution.norm {
        Norm::None => {}
        Norm::PerMap => {
            (weights.gain, weights.shift) = (read_tensor("gain", &[n])?, read_tensor("shift", &[n])?);
            // Subtracting the mean cancels the bias, so keeping it would only reduce the precision of 16-bit sums.
            weights.bias.fill(0.0);
        }
        Norm::Batch => {
            let (gain, shift) = (read_tensor("gain", &[n])?, read_tensor("shift", &[n])?);
            let (mean, variance) = (read_tensor("mean", &[n])?, read_tensor("variance", &[n])?);
            ensure!(variance.iter().all(|&v| v >= 0.0), InvalidModel, "`variance` contains a negative value");
            for (c, kernel) in weights.kernel.chunks_mut(inputs * k.pow(3)).enumerate() {
                let factor = gain[c] / (variance[c] + EPSILON as f32).sqrt();
                kernel.iter_mut().for_each(|weight| *weight *= factor);
                weights.bias[c] = (weights.bias[c] - mean[c]) * factor + shift[c];
            }
        }
    }
    weights.slope = match convolution.activation {
        Activation::None => 1.0,
        Activation::Relu => 0.0,
        Activation::Prelu => read_tensor("slope", &[1])?[0],
    };
    Ok(weights)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::architecture;
    use crate::nn::builder::{LayerListBuilder, create_relu_convolution};

    #[test]
    fn flop_counts_match_documented_values() {
        let per_voxel = |layers| {
            let flops = Network::random(layers, 0).unwrap().count_flops([32; 3]).unwrap();
            flops.iter().sum::<f64>() / 32f64.powi(3)
        };
        assert!((per_voxel(architecture::build_compact()) - 28.5e3).abs() < 100.0);
        assert!((per_voxel(architecture::build_published(architecture::FULL_WIDTH)) - 337e3).abs() < 1e3);
    }

    #[test]
    fn batch_normalization_is_folded_into_weights() {
        let mut net = LayerListBuilder::default();
        let x = net.add_convolution(
            "first",
            &[0],
            Convolution { norm: Norm::Batch, ..create_relu_convolution(ConvolutionType::Plain, 1) },
        );
        let value = |read_tensor: &str| match read_tensor {
            "gain" => 6.0,
            "variance" => 4.0 - EPSILON as f32,
            "mean" => 5.0,
            _ => 1.0,
        };
        let network = Network::new(net.finish_with_head(x, 1), |_, read_tensor, shape| {
            Ok(vec![value(read_tensor); shape.iter().product()])
        });
        let folded = network.unwrap().weights(0).clone();
        assert_eq!((folded.kernel, folded.bias), (vec![3.0; 27], vec![-11.0]));
    }

    #[test]
    fn invalid_layers_and_sizes_are_rejected() {
        let mut layers = architecture::build_compact();
        let network = Network::random(layers.clone(), 0).unwrap();
        assert!(network.infer_sizes([16, 16, 20]).unwrap_err().to_string().contains("do not match"));
        assert!(network.infer_sizes([16, 1, 16]).unwrap_err().to_string().contains("too small"));
        layers[1].inputs = vec![5];
        assert!(
            Network::random(layers, 0)
                .unwrap_err()
                .to_string()
                .contains("`fine`: an input or residual is the output of a later layer")
        );
    }
}
