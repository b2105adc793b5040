//! Layer descriptions, as model files store them. Serialized names are part of the file format and of the model digest.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// One layer of a network. Tensor 0 is the network input, and tensor `i + 1` is the output of layer `i`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    pub name: String,
    /// Indices of the input tensors, which are concatenated along channels. A tensor that is one voxel smaller than the
    /// first is padded with zeros.
    pub inputs: Vec<usize>,
    pub operation: Operation,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Convolution(Convolution),
    /// 2×2×2 max pooling. The last voxel of an odd length is dropped.
    MaxPool,
}

/// A layer that computes `activation(norm(convolution + bias) + residual)`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Convolution {
    #[serde(rename = "form")]
    pub convolution_type: ConvolutionType,
    #[serde(rename = "channels")]
    pub channel_count: usize,
    pub norm: Norm,
    pub residual: Option<usize>,
    pub activation: Activation,
}

/// The geometry of a convolution, which is the same along each axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConvolutionType {
    /// 3×3×3, padding 1.
    Plain,
    /// 3×3×3, stride 2, padding 1.
    Strided,
    /// 4×4×4, stride 2, padding 1. It can only read the network input.
    Stem,
    /// 1×1×1.
    Pointwise,
    /// 1×1×1, followed by nearest-neighbor upsampling by 2.
    Doubling,
    /// Transposed 3×3×3, stride 2, padding 1, output padding 1.
    Transposed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Norm {
    None,
    /// Batch normalization with stored statistics, which loading folds into the weights.
    Batch,
    /// Instance normalization with the mean and biased variance of each channel over the current map.
    PerMap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    None,
    Relu,
    /// PReLU with one learned slope.
    Prelu,
}

/// One term of a convolution along one axis.
#[derive(Clone, Copy, Debug)]
pub struct Tap {
    /// The input index relative to `stride × cell`.
    pub offset: isize,
    /// The index into the kernel along this axis.
    pub kernel_index: usize,
}

/// The optimized kernels treat every type as a sum over [`Tap`]s: the output at `phase_count × cell + phase`
/// accumulates the inputs at `stride × cell + offset`.
impl ConvolutionType {
    pub fn kernel_size(self) -> usize {
        match self {
            ConvolutionType::Pointwise | ConvolutionType::Doubling => 1,
            ConvolutionType::Plain | ConvolutionType::Strided | ConvolutionType::Transposed => 3,
            ConvolutionType::Stem => 4,
        }
    }

    pub fn stride(self) -> usize {
        if matches!(self, ConvolutionType::Strided | ConvolutionType::Stem) { 2 } else { 1 }
    }

    pub fn phase_count(self) -> usize {
        if matches!(self, ConvolutionType::Doubling | ConvolutionType::Transposed) { 2 } else { 1 }
    }

    /// Returns the taps of `phase`, with consecutive increasing offsets.
    pub fn list_taps(self, phase: usize) -> Vec<Tap> {
        let tap = |offset, weight| Tap { offset, kernel_index: weight };
        match (self, phase) {
            (ConvolutionType::Pointwise | ConvolutionType::Doubling, _) => vec![tap(0, 0)],
            (ConvolutionType::Transposed, 0) => vec![tap(0, 1)],
            (ConvolutionType::Transposed, _) => vec![tap(0, 2), tap(1, 0)],
            _ => (0..self.kernel_size()).map(|k| tap(k as isize - 1, k)).collect(),
        }
    }
}

impl Layer {
    pub fn convolution(&self) -> Option<&Convolution> {
        match &self.operation {
            Operation::Convolution(convolution) => Some(convolution),
            Operation::MaxPool => None,
        }
    }

    pub fn residual(&self) -> Option<usize> {
        self.convolution()?.residual
    }

    pub fn is_normalized_per_map(&self) -> bool {
        self.convolution().is_some_and(|c| c.norm == Norm::PerMap)
    }

    /// Returns the output length along an axis on which the input has `n` voxels.
    pub fn get_output_length(&self, n: usize) -> usize {
        match self.convolution().map(|c| c.convolution_type) {
            None | Some(ConvolutionType::Stem) => n / 2,
            Some(form) => n.div_ceil(form.stride()) * form.phase_count(),
        }
    }

    /// Returns the input planes, including padding, that the output `planes` depend on.
    pub fn get_input_plane_range(&self, planes: Range<isize>) -> Range<isize> {
        let Some(&Convolution { convolution_type: form, .. }) = self.convolution() else {
            return 2 * planes.start..2 * planes.end;
        };
        let (stride, phases) = (form.stride() as isize, form.phase_count() as isize);
        let taps = form.list_taps(form.phase_count() - 1);
        let first = planes.start.div_euclid(phases) * stride + taps[0].offset;
        let last = (planes.end - 1).div_euclid(phases) * stride + taps[taps.len() - 1].offset;
        first..last + 1
    }
}
