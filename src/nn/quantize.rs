//! Quantization to 8-bit activations. Each channel has its own scale, which is derived from its measured maximum.

use super::{Activation, Layer, Network, Norm};
use crate::error::{Result, ensure};

/// Number of quantization levels in a channel's range.
const QUANTIZATION_LEVELS: f32 = 255.0;
/// Quantization levels per unit of the network input. Prepared maps reach 3, and 16-bit sums hold up to 17,340.
pub const INPUT_QUANTIZATION_FACTOR: f32 = 4096.0;
/// Minimum channel range, as a fraction of the layer's maximum. It prevents clipping in channels that were inactive
/// during calibration.
const MIN_RANGE_FRACTION: f32 = 1.0 / 16.0;

impl Network {
    /// Returns whether all layers are convolutions and all hidden layers use ReLU, so that no activation is negative.
    pub fn is_quantizable(&self) -> bool {
        let has_activation = |activation| {
            move |layer: &Layer| {
                layer.convolution().is_some_and(|c| c.activation == activation && c.norm != Norm::PerMap)
            }
        };
        let (head, hidden) = self.layers().split_last().expect("a network has a head");
        has_activation(Activation::None)(head) && hidden.iter().all(has_activation(Activation::Relu))
    }

    /// Attaches `ranges`, which holds the expected maximum of each channel of each hidden layer.
    pub fn with_activation_ranges(mut self, ranges: Vec<Vec<f32>>) -> Result<Network> {
        ensure!(self.is_quantizable(), InvalidModel, "activation ranges require a network of convolutions with ReLU");
        for (index, range) in ranges.into_iter().enumerate() {
            let is_valid = range.len() == self.channels(index + 1) && range.iter().all(|v| (0.0..1e9).contains(v));
            ensure!(
                is_valid,
                InvalidModel,
                "the activation ranges of layer `{}` are invalid",
                self.layers()[index].name
            );
            self.weights_mut(index).activation_ranges = range;
        }
        Ok(self)
    }

    pub fn has_activation_ranges(&self) -> bool {
        !self.weights(0).activation_ranges.is_empty()
    }

    /// Returns an equivalent network for an input multiplied by [`INPUT_QUANTIZATION_FACTOR`], whose hidden activations
    /// are between 0 and 255.
    pub(super) fn rescale_for_int8(&self) -> Network {
        let last = self.output_index();
        let mut scales = vec![vec![INPUT_QUANTIZATION_FACTOR.recip()]];
        scales.extend((0..last - 1).map(|layer| {
            let range = &self.weights(layer).activation_ranges;
            let min_range = range.iter().fold(1e-6, |min_range: f32, value| min_range.max(MIN_RANGE_FRACTION * value));
            range.iter().map(|value| value.max(min_range) / QUANTIZATION_LEVELS).collect()
        }));
        scales.push(vec![1.0; self.channels(last)]);

        let mut network = self.clone();
        for (index, layer) in self.layers().iter().enumerate() {
            let inputs: Vec<f32> = layer.inputs.iter().flat_map(|&tensor| &scales[tensor]).copied().collect();
            let (weights, outputs) = (network.weights_mut(index), &scales[index + 1]);
            if let Some(residual) = layer.residual() {
                weights.residual_gain = scales[residual].iter().zip(outputs).map(|(from, to)| from / to).collect();
            }
            let taps = weights.kernel.len() / (inputs.len() * outputs.len());
            for ((kernels, bias), output) in
                weights.kernel.chunks_mut(inputs.len() * taps).zip(&mut weights.bias).zip(outputs)
            {
                *bias /= output;
                for (kernel, factor) in kernels.chunks_mut(taps).zip(inputs.iter().map(|input| input / output)) {
                    kernel.iter_mut().for_each(|weight| *weight *= factor);
                }
            }
        }
        network
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::architecture;
    use crate::nn::{Input, cpu, reference, self_check as check};

    #[test]
    fn rescaling_for_int8_preserves_output() {
        let (network, volume) =
            (Network::random(architecture::build_compact(), 1).unwrap(), check::generate_noise([8; 3]));
        let (input, ranges) =
            (Input::from_volume(&volume), cpu::measure_activation_ranges(&network.clone().into(), &[&volume]).unwrap());
        let rescaled = network.clone().with_activation_ranges(ranges).unwrap().rescale_for_int8();
        let actual = reference::infer(&rescaled, &Input { scale: INPUT_QUANTIZATION_FACTOR, ..input }).unwrap();
        assert!(
            reference::compute_relative_error(&actual.data, &reference::infer(&network, &input).unwrap().data) < 1e-5
        );
    }
}
