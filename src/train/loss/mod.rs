//! The loss of each network family, with its gradient with respect to the network's raw output.

mod compact;
mod gradient;
mod published;
mod terms;
#[cfg(test)]
mod tests;
pub mod transport;

use super::samples::Sample;
use crate::model::TwistAxis;
use crate::nn::Output;
pub use compact::CompactChannels;
use gradient::OutputGradient;
pub use terms::LossTerms;

/// The loss function of one batch, which is the sum of the losses of its samples.
#[derive(Clone, Copy, Debug)]
pub enum BatchLoss {
    Compact(compact::Normalizers),
    Published { sample_count: usize, transport_weight: f64, twist_axis: TwistAxis },
}

impl BatchLoss {
    /// Returns the loss function of the compact network for `batch`.
    pub fn for_compact_network(batch: &[Sample]) -> BatchLoss {
        BatchLoss::Compact(compact::Normalizers::from_batch(batch))
    }

    /// Returns the loss terms of one sample of the batch, and their gradient with respect to `output`.
    pub fn compute_sample_loss(&self, sample: &Sample, output: &Output) -> (LossTerms, Output) {
        let mut gradient = OutputGradient::new(output);
        let terms = match *self {
            BatchLoss::Compact(normalizers) => compact::compute_sample_loss(&normalizers, sample, &mut gradient),
            BatchLoss::Published { sample_count, transport_weight, twist_axis } => published::compute_sample_loss(
                1.0 / sample_count as f64,
                transport_weight,
                twist_axis,
                sample,
                &mut gradient,
            ),
        };
        (terms, gradient.into_output())
    }
}
