//! The forward and backward pass of a group of samples.
//!
//! Samples synchronize only to reduce the sums of a normalization. Between two reductions, a task runs the second half
//! of one layer and the first half of the next for one sample, while its tensors are in the cache.

use rayon::prelude::*;

use super::layer_steps::{PassContext, SampleState};
use super::norm::{GradientSums, Normalization};
use super::{LossGradient, weight_gradient};
use crate::error::{Result, ensure};
use crate::geometry::Volume;
use crate::nn::cpu::isa::Simd;
use crate::nn::{Norm, TensorRole, Tensors};

pub struct Pass<'a, S: Simd> {
    context: PassContext<'a, S>,
    samples: Vec<SampleState<'a>>,
    /// For each layer, one normalization for all samples or one per sample.
    norms: Vec<Vec<Normalization>>,
}

/// Returns the element for sample `sample_index` from a slice with one shared element or one per sample.
fn get_for_sample<T>(shared: &[T], sample_index: usize) -> &T {
    &shared[sample_index % shared.len()]
}

impl<'a, S: Simd> Pass<'a, S> {
    pub fn forward(context: PassContext<'a, S>, inputs: &[&Volume]) -> Result<Self> {
        let layers = context.parameters.layers();
        let is_read = |tensor| layers.iter().any(|l| l.inputs.contains(&tensor) || l.residual() == Some(tensor));
        ensure!((1..layers.len()).all(is_read), InvalidModel, "cannot train a network with an unused layer");
        let samples = inputs.par_iter().map(|input| context.load_sample(input)).collect::<Result<_>>()?;
        let mut pass = Pass { context, samples, norms: Vec::new() };
        // The last layer is linear, so it needs no activation step.
        (0..layers.len()).for_each(|index| pass.forward_layer(index));
        Ok(pass)
    }

    fn forward_layer(&mut self, index: usize) {
        let (context, layers) = (&self.context, self.context.parameters.layers());
        let forward_sample = |(sample_index, sample): (usize, &mut SampleState<'a>)| {
            if let Some(convolution) = layers[..index].last().and_then(|layer| layer.convolution()) {
                context.activate(index - 1, convolution, get_for_sample(&self.norms[index - 1], sample_index), sample);
            }
            context.convolve(index, sample)
        };
        let sums: Vec<_> = self.samples.par_iter_mut().enumerate().map(forward_sample).collect();
        let shared = |(sums, samples): (&[Vec<_>], &[SampleState])| {
            let voxel_count = samples.iter().map(|sample| sample.get_voxel_count(index + 1)).sum();
            let [gain, shift] =
                [TensorRole::Gain, TensorRole::Shift].map(|role| &context.parameters.values[(index, role)]);
            Normalization::new(sums.iter().flatten(), voxel_count, gain, shift)
        };
        self.norms.push(match layers[index].convolution().map_or(Norm::None, |convolution| convolution.norm) {
            Norm::None => vec![Normalization::identity(context.parameters.outline().channels(index + 1))],
            Norm::Batch if context.parameters.frozen_statistics => {
                let [mean, variance, gain, shift] =
                    [TensorRole::Mean, TensorRole::Variance, TensorRole::Gain, TensorRole::Shift]
                        .map(|role| &context.parameters.values[(index, role)]);
                vec![Normalization::from_fixed_statistics(mean, variance, gain, shift)]
            }
            Norm::Batch => vec![shared((&sums, &self.samples))],
            Norm::PerMap => sums.chunks(1).zip(self.samples.chunks(1)).map(shared).collect(),
        });
    }

    /// Adds the gradients of this pass to `gradient`.
    pub fn backward(self, loss: &LossGradient, gradient: &mut Tensors) {
        let Pass { context, mut samples, norms } = self;
        let layers = context.parameters.layers();
        // The first half of the backward step of the layer that produces `tensor`. All its consumers have already run.
        let backward_activation = |tensor: usize, sample_index: usize, sample: &mut SampleState<'a>| {
            let convolution = layers[..tensor].last()?.convolution()?;
            Some(context.backward_activation(
                tensor - 1,
                convolution,
                get_for_sample(&norms[tensor - 1], sample_index),
                sample,
            ))
        };
        let start_backward = |(sample_index, sample): (usize, &mut SampleState<'a>)| {
            context.start_backward_pass(sample, |output| loss(sample_index, output));
            backward_activation(layers.len(), sample_index, sample)
        };
        let mut parts: Vec<_> = samples.par_iter_mut().enumerate().map(start_backward).collect();
        for (index, layer) in layers.iter().enumerate().rev() {
            let (norms, sums) = (&norms[index], reduce_gradient_sums(&parts, norms[index].len()));
            let backward_layer = |(sample_index, sample): (usize, &mut SampleState<'a>)| {
                let term = layer.convolution().map(|convolution| {
                    if convolution.norm != Norm::None {
                        context.backward_normalization(
                            index,
                            get_for_sample(norms, sample_index),
                            get_for_sample(&sums, sample_index),
                            sample,
                        );
                    }
                    context.backward_convolution(index, convolution.convolution_type, sample)
                });
                if term.is_none() {
                    context.backward_max_pool(index, sample);
                }
                sample.free_last_output();
                (term, backward_activation(index, sample_index, sample))
            };
            let terms: Vec<_>;
            (terms, parts) = samples.par_iter_mut().enumerate().map(backward_layer).unzip();
            let (Some(convolution), Some(filter)) = (layer.convolution(), context.parameters.get_filter(index)) else {
                continue;
            };
            for (norm, sums) in norms.iter().zip(&sums) {
                add_channel_gradients(gradient, index, convolution.norm, norm, sums);
            }
            let pairs = samples.iter().zip(terms.iter().flatten());
            let pairs: Vec<_> =
                pairs.map(|(sample, term)| (sample.get_views(&layer.inputs), term.get_view())).collect();
            // SAFETY: the backend checked the instruction set, and these are the layer's own tensors, fully
            // initialized.
            unsafe {
                weight_gradient::add_gradient::<S>(
                    context.pool,
                    &filter,
                    &pairs,
                    &mut gradient[(index, TensorRole::Weight)],
                )
            };
        }
    }
}

/// Reduces the sums of the samples that share each of `count` normalizations.
fn reduce_gradient_sums(parts: &[Option<GradientSums>], count: usize) -> Vec<GradientSums> {
    let mut sums = vec![GradientSums::new(); count];
    for (sample_index, part) in parts.iter().flatten().enumerate() {
        let totals = &mut sums[sample_index % count];
        totals.resize(part.len(), [0.0; 3]);
        totals.as_flattened_mut().iter_mut().zip(part.as_flattened()).for_each(|(total, sum)| *total += sum);
    }
    sums
}

/// Adds the gradients of all parameters of a layer except its kernel. A normalization cancels the bias, so the bias
/// gradient then stays zero.
fn add_channel_gradients(gradient: &mut Tensors, layer: usize, kind: Norm, norm: &Normalization, sums: &GradientSums) {
    let mut add = |role, value: &dyn Fn(usize) -> f64| {
        gradient[(layer, role)]
            .iter_mut()
            .enumerate()
            .for_each(|(channel, destination)| *destination += value(channel) as f32);
    };
    add(if kind == Norm::None { TensorRole::Bias } else { TensorRole::Shift }, &|channel| sums[channel][0]);
    add(TensorRole::Gain, &|channel| norm.compute_gain_gradient(sums, channel));
    add(TensorRole::Slope, &|_| sums.iter().map(|sums| sums[2]).sum());
    add(TensorRole::Mean, &|channel| norm.moments[channel][0]);
    add(TensorRole::Variance, &|channel| norm.moments[channel][1]);
}
