//! The arguments of a convolution kernel.

use super::normalization::Affine;
use super::tensor::{BLOCK, RingBuffers, TensorView};
use crate::nn::Network;

/// The tensors and parameters of one layer.
pub struct Operands<'a> {
    pub inputs: Vec<TensorView<'a>>,
    /// For each input and block, the normalization that this layer must apply while reading. Empty if there is none.
    pub deferred_normalizations: Vec<Vec<Affine>>,
    pub residual: Option<TensorView<'a>>,
    pub target: TensorView<'a>,
    pub is_output: bool,
    /// Padded to a multiple of `BLOCK` channels.
    pub bias: Vec<f32>,
    /// Padded like `bias`. Only integer targets read it.
    pub residual_gain: Vec<f32>,
    pub slope: f32,
    /// Whether a normalization follows. It needs the channel sums, and also applies the activation.
    pub computes_sums: bool,
}

impl<'a> Operands<'a> {
    pub fn for_layer(
        network: &Network,
        index: usize,
        buffers: &'a RingBuffers,
        deferred_normalizations: &[Vec<Affine>],
    ) -> Operands<'a> {
        let (layer, weights) = (&network.layers()[index], network.weights(index));
        let computes_sums = layer.is_normalized_per_map();
        let [bias, residual_gain] = [&weights.bias, &weights.residual_gain].map(|values| {
            let mut padded = values.clone();
            padded.resize(weights.bias.len().next_multiple_of(BLOCK), 0.0);
            padded
        });
        Operands {
            inputs: layer.inputs.iter().map(|&tensor| buffers.get_view(tensor)).collect(),
            deferred_normalizations: layer
                .inputs
                .iter()
                .map(|&tensor| deferred_normalizations[tensor].clone())
                .collect(),
            residual: layer.residual().map(|tensor| buffers.get_view(tensor)),
            target: buffers.get_view(index + 1),
            is_output: index + 1 == network.output_index(),
            bias,
            residual_gain,
            slope: if computes_sums { 1.0 } else { weights.slope },
            computes_sums,
        }
    }

    /// Returns the transform to apply to the stored values of `block` of `input`.
    pub fn get_input_transform(&self, input: usize, block: usize) -> &Affine {
        self.deferred_normalizations
            .get(input)
            .and_then(|block_count| block_count.get(block))
            .unwrap_or(&Affine::IDENTITY)
    }
}
