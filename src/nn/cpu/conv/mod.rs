//! Selects the loop nest that computes a layer. The choice does not depend on the map size, so results do not either.

mod direct;
mod tile;
pub mod winograd;

use std::ops::Range;

use self::direct::Direct;
use self::winograd::{Cubic, Planar};
use crate::nn::cpu::elementwise;
use crate::nn::cpu::isa::Simd;
use crate::nn::cpu::normalization::ChannelSums;
use crate::nn::cpu::operands::Operands;
use crate::nn::filter::Filter;
use crate::nn::{ConvolutionType, Network};

/// Largest output channel count for 3D Winograd. Wider layers have few voxels, so reading 8 times as many weights costs
/// more than the saved multiplications.
const MAX_CUBIC_OUTPUT_CHANNELS: usize = 128;

pub enum Algorithm<S: Simd> {
    Pool,
    NetworkInput(Direct<S, S::Input>),
    Direct(Direct<S, S>),
    Planar(Planar<S>),
    Cubic(Cubic<S>),
}

impl<S: Simd> Algorithm<S> {
    /// Selects an algorithm that supports any plane range, bias and activation.
    pub fn new(filter: &Filter) -> Algorithm<S> {
        // Winograd's f32 weights are 8 times the size of bf16 weights, so they are faster only while they fit in the
        // cache.
        let is_winograd_faster =
            S::PACKING != 2 || filter.count_input_channels() * filter.output_channel_count <= 64 * 64;
        match filter.convolution_type {
            _ if filter.reads_network_input => Algorithm::NetworkInput(Direct::new(filter)),
            ConvolutionType::Plain if is_winograd_faster => Algorithm::Planar(Planar::new(filter)),
            _ => Algorithm::Direct(Direct::new(filter)),
        }
    }

    pub fn for_inference(network: &Network, layer: usize) -> Algorithm<S> {
        let Some(filter) = network.get_filter(layer) else { return Algorithm::Pool };
        let is_cubic = S::PACKING == 1
            && network.layers()[layer].is_normalized_per_map()
            && filter.convolution_type == ConvolutionType::Plain
            && !filter.reads_network_input
            && filter.output_channel_count <= MAX_CUBIC_OUTPUT_CHANNELS;
        if is_cubic { Algorithm::Cubic(Cubic::new(&filter)) } else { Algorithm::new(&filter) }
    }

    /// Returns whether the algorithm can apply the deferred normalization of its inputs, which saves a pass over them.
    pub fn can_normalize_inputs(&self) -> bool {
        matches!(self, Algorithm::Pool | Algorithm::Cubic(_))
    }

    /// Computes `planes` of the target tensor. Returns per-block sums if `operands.computes_sums` is set.
    ///
    /// # Safety
    /// The instruction set must be available, and the input planes of `planes` must be initialized in their ring
    /// buffers.
    pub unsafe fn run(&self, operands: &Operands, planes: Range<usize>) -> Vec<(usize, ChannelSums)> {
        // SAFETY: the caller guarantees the instruction set and the inputs. `Cubic` requires complete tensors, which
        // holds because a network with per-map normalization has one slab.
        unsafe {
            match self {
                Algorithm::NetworkInput(direct) => direct.run(operands, planes),
                Algorithm::Direct(direct) => direct.run(operands, planes),
                Algorithm::Planar(planar) => planar.run(operands, planes),
                Algorithm::Cubic(cubic) => cubic.run(operands),
                Algorithm::Pool => {
                    elementwise::max_pool::<S>(operands, planes);
                    Vec::new()
                }
            }
        }
    }
}
