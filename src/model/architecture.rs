//! The layer lists of the two proposal networks and of the verifier.

use crate::geometry::Kind;
use crate::nn::builder::{
    LayerListBuilder, create_linear_convolution, create_normalized_convolution, create_relu_convolution,
};
use crate::nn::{Convolution, ConvolutionType, Layer, Norm, Operation};

/// The channel count of the compact network's output.
pub const COMPACT_OUTPUT_CHANNELS: usize = 20;
/// The channel count of the published network's output.
pub const PUBLISHED_OUTPUT_CHANNELS: usize = 10;
/// The channel count of the verifier's output for one kind: three logits, a translation and a rotation.
pub const VERIFIER_OUTPUTS_PER_KIND: usize = 9;
/// The channel count of the verifier's output.
pub const VERIFIER_OUTPUT_CHANNELS: usize = Kind::ALL.len() * VERIFIER_OUTPUTS_PER_KIND;
/// The edge length of the verifier's input in voxels. Its output is a single cell.
pub const VERIFIER_EDGE_LENGTH: usize = 32;

/// Returns the compact network. Its input's edge lengths are multiples of 8, and it outputs one cell per 4³ voxels.
pub fn build_compact() -> Vec<Layer> {
    build_compact_with(ConvolutionType::Transposed)
}

/// Returns the compact network with `up` as the type of its upsampling layer. Tied weights need a transposed
/// convolution; the model of release 0.1 has a doubling one.
pub fn build_compact_with(up: ConvolutionType) -> Vec<Layer> {
    fn add_block(builder: &mut LayerListBuilder, name: &str, x: usize, channels: usize) -> usize {
        let inner = builder.add_convolution(
            &format!("{name}1"),
            &[x],
            create_relu_convolution(ConvolutionType::Plain, channels),
        );
        builder.add_convolution(
            &format!("{name}2"),
            &[inner],
            Convolution { residual: Some(x), ..create_relu_convolution(ConvolutionType::Plain, channels) },
        )
    }
    let mut builder = LayerListBuilder::default();
    let x = builder.add_convolution("stem", &[0], create_relu_convolution(ConvolutionType::Stem, 32));
    let x = builder.add_convolution("fine", &[x], create_relu_convolution(ConvolutionType::Plain, 32));
    let x = builder.add_convolution("down1", &[x], create_relu_convolution(ConvolutionType::Strided, 64));
    let x = add_block(&mut builder, "mid", x, 64);
    let y = builder.add_convolution("down2", &[x], create_relu_convolution(ConvolutionType::Strided, 128));
    let y = add_block(&mut builder, "deep", y, 128);
    let x = builder.add_convolution("up", &[y], Convolution { residual: Some(x), ..create_relu_convolution(up, 64) });
    let x = add_block(&mut builder, "out", x, 64);
    let x = builder.add_convolution("neck", &[x], create_relu_convolution(ConvolutionType::Pointwise, 128));
    builder.finish_with_head(x, COMPACT_OUTPUT_CHANNELS)
}

/// Returns the verifier, with batch normalisation. The last two strided layers reduce 4³ cells to one.
pub fn build_verifier() -> Vec<Layer> {
    let mut builder = LayerListBuilder::default();
    let x = builder.add_convolution("stem", &[0], create_relu_convolution(ConvolutionType::Stem, 32));
    let x = builder.add_convolution("down1", &[x], create_relu_convolution(ConvolutionType::Strided, 32));
    let x = builder.add_convolution(
        "mid",
        &[x],
        Convolution { residual: Some(x), ..create_relu_convolution(ConvolutionType::Plain, 32) },
    );
    let x = builder.add_convolution("down2", &[x], create_relu_convolution(ConvolutionType::Strided, 64));
    let x = builder.add_convolution(
        "deep",
        &[x],
        Convolution { residual: Some(x), ..create_relu_convolution(ConvolutionType::Plain, 64) },
    );
    let x = builder.add_convolution("down3", &[x], create_relu_convolution(ConvolutionType::Strided, 64));
    let x = builder.add_convolution("down4", &[x], create_relu_convolution(ConvolutionType::Strided, 128));
    add_batch_normalization(builder.finish_with_head(x, VERIFIER_OUTPUT_CHANNELS))
}

/// Adds a batch normalisation to every convolution except the head.
pub fn add_batch_normalization(mut layers: Vec<Layer>) -> Vec<Layer> {
    for layer in layers.iter_mut().rev().skip(1) {
        if let Operation::Convolution(convolution) = &mut layer.operation {
            convolution.norm = Norm::Batch;
        }
    }
    layers
}

/// The channel counts of the published network's blocks.
#[derive(Clone, Copy, Debug)]
pub struct ChannelWidths {
    pub levels: [usize; 4],
    pub up: usize,
    pub merge: usize,
    pub last: usize,
}

/// The channel counts in the paper.
pub const FULL_WIDTH: ChannelWidths = ChannelWidths::from_first_level(32);

impl ChannelWidths {
    /// Returns the paper's proportions with `n` channels in the first level.
    pub const fn from_first_level(n: usize) -> ChannelWidths {
        ChannelWidths { levels: [n, 2 * n, 4 * n, 8 * n], up: 8 * n, merge: 4 * n, last: 4 * n }
    }
}

/// Returns the U-Net of the CrAI paper.
pub fn build_published(widths: ChannelWidths) -> Vec<Layer> {
    fn add_block(builder: &mut LayerListBuilder, name: &str, inputs: &[usize], depth: usize, channels: usize) -> usize {
        let first = builder.add_convolution(&format!("{name}.0"), inputs, create_normalized_convolution(channels));
        (1..depth).fold(first, |x, i| {
            builder.add_convolution(&format!("{name}.{i}"), &[x], create_normalized_convolution(channels))
        })
    }
    let mut builder = LayerListBuilder::default();
    let mut levels = vec![add_block(&mut builder, "level0", &[0], 3, widths.levels[0])];
    for level in 1..4 {
        let pooled = builder.add_max_pool(&format!("pool{level}"), levels[level - 1]);
        levels.push(add_block(&mut builder, &format!("level{level}"), &[pooled], 3, widths.levels[level]));
    }
    let up =
        builder.add_convolution("up", &[levels[3]], create_linear_convolution(ConvolutionType::Transposed, widths.up));
    let x = add_block(&mut builder, "merge", &[levels[2], up], 3, widths.merge);
    let x = add_block(&mut builder, "last", &[x], 2, widths.last);
    builder.finish_with_head(x, PUBLISHED_OUTPUT_CHANNELS)
}
