//! Construction of layer lists.

use super::{Activation, Convolution, ConvolutionType, Layer, Norm, Operation};

/// Builds a layer list. Each method returns the index of the tensor that its layer produces.
#[derive(Default)]
pub struct LayerListBuilder {
    layers: Vec<Layer>,
}

impl LayerListBuilder {
    /// Appends a convolution that reads the tensors `inputs`.
    pub fn add_convolution(&mut self, name: &str, inputs: &[usize], convolution: Convolution) -> usize {
        self.push(name, inputs, Operation::Convolution(convolution))
    }

    /// Appends a 2×2×2 max-pooling layer.
    pub fn add_max_pool(&mut self, name: &str, input: usize) -> usize {
        self.push(name, &[input], Operation::MaxPool)
    }

    /// Appends a linear 1×1×1 layer named `head`, and returns the list.
    pub fn finish_with_head(mut self, input: usize, channel_count: usize) -> Vec<Layer> {
        self.add_convolution("head", &[input], create_linear_convolution(ConvolutionType::Pointwise, channel_count));
        self.layers
    }

    fn push(&mut self, name: &str, inputs: &[usize], operation: Operation) -> usize {
        self.layers.push(Layer { name: name.into(), inputs: inputs.into(), operation });
        self.layers.len()
    }
}

/// Returns a convolution without normalisation or activation.
pub fn create_linear_convolution(form: ConvolutionType, channels: usize) -> Convolution {
    Convolution {
        convolution_type: form,
        channel_count: channels,
        norm: Norm::None,
        residual: None,
        activation: Activation::None,
    }
}

/// Returns a convolution followed by a ReLU.
pub fn create_relu_convolution(form: ConvolutionType, channels: usize) -> Convolution {
    Convolution { activation: Activation::Relu, ..create_linear_convolution(form, channels) }
}

/// Returns a 3×3×3 convolution followed by instance normalisation and a PReLU.
pub fn create_normalized_convolution(channels: usize) -> Convolution {
    Convolution {
        norm: Norm::PerMap,
        activation: Activation::Prelu,
        ..create_linear_convolution(ConvolutionType::Plain, channels)
    }
}
