//! The forward and backward steps of one layer for one sample.
//!
//! Three invariants hold for every `unsafe` call: the backend checked the instruction set, `Network` checked that the
//! tensor shapes of each layer match, and every tensor in a sample is fully initialized.

use std::sync::Arc;

use super::buffer_pool::{BufferPool, Tensor};
use super::norm::{GradientSums, Normalization};
use super::voxelwise;
use crate::error::Result;
use crate::geometry::{GridShape, Volume};
use crate::nn::cpu::normalization::ChannelSums;
use crate::nn::cpu::operands::Operands;
use crate::nn::cpu::tensor::{BLOCK, Layout, TensorView};
use crate::nn::cpu::{conv::Algorithm, elementwise, isa::Simd};
use crate::nn::{Activation, Convolution, ConvolutionType, Input, Norm, Output, Parameters, TensorRole};

/// The weights of a layer, packed for the kernels.
pub struct PackedLayer<S: Simd> {
    forward: Algorithm<S>,
    /// The adjoint convolution of each input, except the network input.
    adjoints: Vec<Algorithm<S>>,
}

impl<S: Simd> PackedLayer<S> {
    pub fn new(parameters: &Parameters, layer: usize) -> PackedLayer<S> {
        let Some(filter) = parameters.get_filter(layer) else {
            return PackedLayer { forward: Algorithm::Pool, adjoints: Vec::new() };
        };
        let inputs = if filter.reads_network_input { 0 } else { filter.input_channel_counts.len() };
        let adjoints = || (0..inputs).map(|input| filter.with_adjoint(input, Algorithm::new)).collect();
        let (forward, adjoints) = rayon::join(|| Algorithm::new(&filter), adjoints);
        PackedLayer { forward, adjoints }
    }
}

/// The state of one sample that the backward pass needs, indexed by tensor.
pub struct SampleState<'a> {
    sizes: Vec<GridShape>,
    values: Vec<Tensor<'a>>,
    /// The values before normalization, residual and activation, if the layer has any of them.
    raw: Vec<Option<Tensor<'a>>>,
    /// The gradient terms, one per consumer of the tensor. A term may be one voxel larger than the tensor.
    terms: Vec<Vec<Arc<Tensor<'a>>>>,
}

impl SampleState<'_> {
    pub fn get_voxel_count(&self, tensor: usize) -> usize {
        self.sizes[tensor].iter().product()
    }

    /// Frees the output of the last remaining layer.
    pub fn free_last_output(&mut self) {
        self.values.pop();
        self.raw.pop();
    }

    pub fn get_views(&self, tensors: &[usize]) -> Vec<TensorView<'_>> {
        tensors.iter().map(|&tensor| self.values[tensor].get_view()).collect()
    }
}

pub struct PassContext<'a, S: Simd> {
    pub pool: &'a BufferPool,
    pub parameters: &'a Parameters,
    pub packed: &'a [PackedLayer<S>],
}

impl<'a, S: Simd> PassContext<'a, S> {
    /// Allocates a tensor with the channel count of network tensor `tensor`.
    fn allocate_tensor(&self, tensor: usize, size: GridShape) -> Tensor<'a> {
        self.pool.allocate_tensor(Layout::new(
            size,
            self.parameters.outline().channels(tensor),
            BLOCK * size_of::<S::Element>(),
        ))
    }

    fn get_slope(&self, layer: usize, convolution: &Convolution) -> f32 {
        match convolution.activation {
            Activation::None => 1.0,
            Activation::Relu => 0.0,
            Activation::Prelu => self.parameters.values[(layer, TensorRole::Slope)][0],
        }
    }

    pub fn load_sample(&self, input: &Volume) -> Result<SampleState<'a>> {
        let network = self.parameters.outline();
        let (sizes, input_tensor) = (
            network.infer_sizes(input.size)?,
            self.pool.allocate_tensor(Layout::for_tensor::<S>(network, 0, input.size)),
        );
        // SAFETY: the target is newly allocated with the size of the input.
        unsafe { elementwise::load_input::<S>(&Input::from_volume(input), &input_tensor.get_view(), 0..input.size[2]) };
        Ok(SampleState { terms: vec![Vec::new(); sizes.len()], sizes, values: vec![input_tensor], raw: vec![None] })
    }

    /// Computes the convolution and bias of a layer, and returns the sums for its normalization.
    pub fn convolve(&self, index: usize, sample: &mut SampleState<'a>) -> Vec<(usize, ChannelSums)> {
        let (network, size) = (self.parameters.outline(), sample.sizes[index + 1]);
        let layer = &network.layers()[index];
        let target = self.pool.allocate_tensor(Layout::for_tensor::<S>(network, index + 1, size));
        let mut operands = create_linear_operands(sample.get_views(&layer.inputs), target.get_view());
        operands.is_output = index + 1 == network.output_index();
        operands.computes_sums = layer.convolution().is_some_and(|c| c.norm != Norm::None);
        if !layer.is_normalized_per_map() {
            let bias = &self.parameters.values[(index, TensorRole::Bias)];
            operands.bias[..bias.len()].copy_from_slice(bias);
        }
        // SAFETY: the inputs are initialized, and the target is newly allocated with the layer's output size.
        let sums = unsafe { self.packed[index].forward.run(&operands, 0..size[2]) };
        sample.values.push(target);
        sample.raw.push(None);
        sums
    }

    /// Applies the normalization, residual and activation of a layer.
    pub fn activate(
        &self,
        index: usize,
        convolution: &Convolution,
        norm: &Normalization,
        sample: &mut SampleState<'a>,
    ) {
        if (convolution.norm, convolution.residual, convolution.activation) == (Norm::None, None, Activation::None) {
            return;
        }
        let tensor = index + 1;
        let raw = std::mem::replace(&mut sample.values[tensor], self.allocate_tensor(tensor, sample.sizes[tensor]));
        let (residual, target) = (convolution.residual.map(|r| sample.values[r].get_view()), &sample.values[tensor]);
        // SAFETY: the raw values and the residual are initialized, and the target is newly allocated with the same
        // size.
        unsafe {
            norm.activate::<S>(
                &raw.get_view(),
                residual.as_ref(),
                self.get_slope(index, convolution),
                &target.get_view(),
            )
        };
        sample.raw[tensor] = Some(raw);
    }

    /// Starts the backward pass with the gradient of the loss at the network output.
    pub fn start_backward_pass(&self, sample: &mut SampleState<'a>, loss: impl FnOnce(&Output) -> Output) {
        let output_index = self.parameters.outline().output_index();
        let (size, channels) = (sample.sizes[output_index], self.parameters.outline().channels(output_index));
        let (mut output, term) = (Output::zeros(size, channels), self.allocate_tensor(output_index, size));
        // SAFETY: the last tensor is initialized, and `output` has its size and channel count.
        unsafe { elementwise::store_output(&sample.values[output_index].get_view(), 0..size[2], &mut output) };
        let output_gradient = loss(&output);
        assert_eq!((output_gradient.size, output_gradient.channel_count), (size, channels));
        // SAFETY: the term is newly allocated, and the assertion checked that the gradient has its shape.
        unsafe { voxelwise::load_gradient::<S>(&output_gradient, &term.get_view()) };
        sample.terms[output_index].push(Arc::new(term));
    }

    /// Returns `term` for an in-place update, or a new tensor if `term` is shared or larger than `size`.
    fn reuse_or_allocate(&self, term: &Arc<Tensor<'a>>, tensor: usize, size: GridShape) -> Arc<Tensor<'a>> {
        let is_exclusive = Arc::strong_count(term) == 1 && term.get_view().layout.size == size;
        if is_exclusive { term.clone() } else { Arc::new(self.allocate_tensor(tensor, size)) }
    }

    /// Replaces the gradient terms of the layer's output with the pre-activation gradient.
    pub fn backward_activation(
        &self,
        index: usize,
        convolution: &Convolution,
        norm: &Normalization,
        sample: &mut SampleState<'a>,
    ) -> GradientSums {
        let (tensor, slope) = (index + 1, self.get_slope(index, convolution));
        let terms = self.take_gradient_terms(sample, tensor, 2);
        let target = self.reuse_or_allocate(&terms[terms.len() - 1], tensor, sample.sizes[tensor]);
        let residual = convolution.residual.map(|residual| &sample.values[residual]);
        let sources = [Some(&*terms[0]), terms.get(1).map(|term| &**term), sample.raw[tensor].as_ref(), residual];
        let views = sources.map(|source| source.map(Tensor::get_view));
        // SAFETY: the sources are initialized and no smaller than the target, which no other tensor shares.
        let sums =
            unsafe { norm.backward_activation::<S>(views.each_ref().map(Option::as_ref), slope, &target.get_view()) };
        for tensor in convolution.residual.into_iter().chain([tensor]) {
            sample.terms[tensor].push(target.clone());
        }
        sums
    }

    /// Propagates the pre-activation gradient through the normalization.
    pub fn backward_normalization(
        &self,
        index: usize,
        norm: &Normalization,
        sums: &GradientSums,
        sample: &mut SampleState<'a>,
    ) {
        let tensor = index + 1;
        let (term, raw) =
            (&mut sample.terms[tensor][0], sample.raw[tensor].take().expect("a normalized layer has raw values"));
        let target = self.reuse_or_allocate(term, tensor, sample.sizes[tensor]);
        // SAFETY: the term and the raw values are initialized and no smaller than the target, which no other tensor
        // shares.
        unsafe { norm.backward_normalization::<S>(sums, &term.get_view(), &raw.get_view(), &target.get_view()) };
        *term = target;
    }

    /// Takes the gradient terms of `tensor`, and adds them until at most `max_count` remain.
    fn take_gradient_terms(
        &self,
        sample: &mut SampleState<'a>,
        tensor: usize,
        max_count: usize,
    ) -> Vec<Arc<Tensor<'a>>> {
        let mut terms = std::mem::take(&mut sample.terms[tensor]);
        while terms.len() > max_count {
            let (sum, pair) = (self.allocate_tensor(tensor, sample.sizes[tensor]), terms.split_off(terms.len() - 2));
            // SAFETY: both terms are initialized and no smaller than the newly allocated sum.
            unsafe { voxelwise::add_tensors::<S>(&sum.get_view(), &pair[0].get_view(), &pair[1].get_view()) };
            terms.push(Arc::new(sum));
        }
        terms
    }

    pub fn backward_max_pool(&self, index: usize, sample: &mut SampleState<'a>) {
        let input = self.parameters.layers()[index].inputs[0];
        let (terms, target) =
            (self.take_gradient_terms(sample, index + 1, 1), self.allocate_tensor(input, sample.sizes[input]));
        let planes = sample.get_views(&[input, index + 1]);
        // SAFETY: the pool's input, output and gradient are initialized, and the target is newly allocated with the
        // input's size.
        unsafe { voxelwise::backward_max_pool::<S>(&planes[0], &planes[1], &terms[0].get_view(), &target.get_view()) };
        sample.terms[input].push(Arc::new(target));
    }

    /// Propagates the gradient of a layer's raw values to its inputs. Returns that gradient in the form that the weight
    /// gradient needs.
    pub fn backward_convolution(
        &self,
        index: usize,
        form: ConvolutionType,
        sample: &mut SampleState<'a>,
    ) -> Arc<Tensor<'a>> {
        let inputs = &self.parameters.layers()[index].inputs;
        let (size, mut gradient) = (sample.sizes[inputs[0]], sample.terms[index + 1].remove(0));
        if form == ConvolutionType::Doubling {
            let pooled = self.allocate_tensor(index + 1, size);
            // SAFETY: the gradient is initialized and twice the size of the newly allocated target.
            unsafe { voxelwise::sum_pool::<S>(&gradient.get_view(), &pooled.get_view()) };
            gradient = Arc::new(pooled);
        }
        for (&input, adjoint) in inputs.iter().zip(&self.packed[index].adjoints) {
            let term = self.allocate_tensor(input, size.map(|n| n.next_multiple_of(form.stride())));
            // SAFETY: the gradient is initialized, and the newly allocated term has the adjoint's output size.
            unsafe {
                adjoint.run(
                    &create_linear_operands(vec![gradient.get_view()], term.get_view()),
                    0..term.get_view().layout.size[2],
                )
            };
            sample.terms[input].push(Arc::new(term));
        }
        gradient
    }
}

fn create_linear_operands<'a>(inputs: Vec<TensorView<'a>>, target: TensorView<'a>) -> Operands<'a> {
    let bias = vec![0.0; target.layout.block_count * BLOCK];
    Operands {
        inputs,
        deferred_normalizations: Vec::new(),
        residual: None,
        target,
        is_output: false,
        residual_gain: bias.clone(),
        bias,
        slope: 1.0,
        computes_sums: false,
    }
}
