//! Backpropagation on the CPU. The forward pass and the data gradients use the inference kernels. [`weight_gradient`]
//! and [`winograd_gradient`] compute the weight gradients. No sum depends on the thread count.

mod buffer_pool;
mod layer_steps;
mod norm;
mod outer_product;
mod pass;
#[cfg(test)]
mod tests;
mod voxelwise;
mod weight_gradient;
mod winograd_gradient;

use std::marker::PhantomData;

use rayon::prelude::*;

use self::buffer_pool::BufferPool;
use self::layer_steps::{PackedLayer, PassContext};
use self::pass::Pass;
use crate::error::Result;
use crate::geometry::Volume;
use crate::nn::cpu::isa::Simd;
use crate::nn::{Norm, Output, Parameters, Tensors};

/// Maximum voxels per pass, which bounds memory use. Batch normalization overrides it, because it needs the whole
/// batch.
pub const MAX_VOXELS_PER_PASS: usize = 1 << 21;

/// Maps a sample's index in the batch and its network output to the gradient of the loss at that output.
pub type LossGradient<'a> = dyn Fn(usize, &Output) -> Output + Sync + 'a;

/// Computes the gradients of a network's parameters.
pub trait GradientBackend: Send + Sync {
    /// Sets `gradient` to the gradient of the summed sample losses. The mean and variance tensors of each batch
    /// normalization receive the statistics of this batch.
    fn compute_gradient(
        &self,
        parameters: &Parameters,
        batch: &[&Volume],
        loss: &LossGradient,
        gradient: &mut Tensors,
    ) -> Result<()>;
}

pub(super) struct CpuGradientBackend<S> {
    pool: BufferPool,
    simd: PhantomData<fn() -> S>,
}

impl<S: Simd> CpuGradientBackend<S> {
    /// Panics unless the instruction set is available.
    pub fn new() -> CpuGradientBackend<S> {
        assert!(S::is_available());
        CpuGradientBackend { pool: BufferPool::default(), simd: PhantomData }
    }
}

impl<S: Simd> GradientBackend for CpuGradientBackend<S> {
    fn compute_gradient(
        &self,
        parameters: &Parameters,
        batch: &[&Volume],
        loss: &LossGradient,
        gradient: &mut Tensors,
    ) -> Result<()> {
        let layers = parameters.layers();
        let has_batch_norm = layers.iter().any(|layer| layer.convolution().is_some_and(|c| c.norm == Norm::Batch));
        let max_voxel_count = batch.iter().map(|input| input.data.len()).max().unwrap_or(0);
        let samples_per_pass =
            if has_batch_norm { batch.len() } else { MAX_VOXELS_PER_PASS / max_voxel_count.max(1) }.max(1);
        // Entering the pool once avoids a thread handoff at every step.
        rayon::scope(|_| {
            gradient.iter_mut().for_each(|values| values.fill(0.0));
            let packed: Vec<_> =
                (0..layers.len()).into_par_iter().map(|i| PackedLayer::<S>::new(parameters, i)).collect();
            for (group, inputs) in batch.chunks(samples_per_pass).enumerate() {
                let pass = Pass::forward(PassContext { pool: &self.pool, parameters, packed: &packed }, inputs)?;
                pass.backward(&|sample, output| loss(group * samples_per_pass + sample, output), gradient);
                self.pool.end_pass();
            }
            Ok(())
        })
    }
}
