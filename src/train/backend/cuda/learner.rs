//! One step on the device: forward pass, loss, backward pass and update.

use cudarc::driver::CudaEvent;
use half::bf16;
use rayon::prelude::*;

use super::batch::DeviceBatch;
use crate::error::{Result, ensure};
use crate::model::Family;
use crate::model::architecture::COMPACT_OUTPUT_CHANNELS;
use crate::nn::cuda::backward::{
    DeviceBuffer, DeviceOptimizer, DeviceParameters, Grid, HostBuffer, MuonConstants, Pass, TrainingDevice,
    UpdateSettings, decode_output, encode_output,
};
use crate::nn::{Norm, TensorRole};
use crate::train::backend::optimizer::{self, StepSettings};
use crate::train::backend::state::TrainingState;
use crate::train::loss::{BatchLoss, LossTerms};
use crate::train::recipe::Recipe;
use crate::train::samples::Sample;
use crate::train::symmetry::WeightTies;

/// Maps with separate statistics go through the network in groups of at most this many voxels, or one at a time.
const MAX_GROUP_VOXELS: usize = 1 << 22;
/// The device's f64 totals are those of `CompactLossKernel::Total`, then the squared gradient norm.
const TOTAL_COUNT: usize = 9;
const TOTAL_BYTES: usize = TOTAL_COUNT * size_of::<f64>();

/// `LossArguments` in `kernels/backward/loss.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct LossArguments {
    output: u64,
    gradient: u64,
    samples: u64,
    labels: u64,
    totals: u64,
    grid: Grid,
    inverse_sample_count: f32,
}

/// A pass, with what a loss on the host needs to exchange the output for its gradient.
struct PassSlot {
    pass: Pass,
    output: HostBuffer,
    output_event: CudaEvent,
}

/// The parameters, the optimizer and the activations of a training on one GPU.
pub struct DeviceLearner {
    recipe: Recipe,
    pub optimizer: DeviceOptimizer,
    slots: Vec<PassSlot>,
    /// Whether each sample needs its own pass, because it has its own size or statistics.
    has_pass_per_sample: bool,
    /// Whether the loss is the kernel's. Any other is computed on the host.
    pub has_device_loss: bool,
    output_channel_count: usize,
    totals: DeviceBuffer,
    host_totals: HostBuffer,
    step_event: CudaEvent,
    /// The current step's terms, if the host computed them.
    host_terms: LossTerms,
}

impl DeviceLearner {
    pub fn new(device: &TrainingDevice, recipe: &Recipe, state: &TrainingState) -> Result<DeviceLearner> {
        let (parameters, layers) = (&state.parameters, state.parameters.layers());
        let has_norm = |norm| layers.iter().any(|layer| layer.convolution().is_some_and(|layer| layer.norm == norm));
        let has_pass_per_sample = has_norm(Norm::PerMap) || recipe.crop_size.is_none();
        ensure!(
            !has_pass_per_sample || !has_norm(Norm::Batch) || parameters.frozen_statistics,
            InvalidArgument,
            "a GPU updates batch statistics only on cubes, in a network without per-map normalization"
        );
        let ties = recipe.has_tied_weights.then(|| WeightTies::new(parameters));
        let is_muon = |key| optimizer::is_updated_by_muon(recipe, parameters, key);
        let output_channel_count = parameters.values[(layers.len() - 1, TensorRole::Bias)].len();
        Ok(DeviceLearner {
            recipe: recipe.clone(),
            optimizer: DeviceOptimizer::new(
                device,
                DeviceParameters::upload(device, parameters, is_muon)?,
                [&state.first_moments, &state.second_moments],
                ties.as_ref().map_or(&[], WeightTies::get_representatives),
                &MuonConstants {
                    coefficients: optimizer::NEWTON_SCHULZ_COEFFICIENTS,
                    iteration_count: optimizer::NEWTON_SCHULZ_ITERATIONS,
                    get_aspect_factor: optimizer::get_muon_aspect_factor,
                },
            )?,
            slots: Vec::new(),
            has_pass_per_sample,
            has_device_loss: recipe.family == Family::Compact
                && output_channel_count == COMPACT_OUTPUT_CHANNELS
                && !has_pass_per_sample,
            output_channel_count,
            totals: DeviceBuffer::new(&device.stream),
            host_totals: HostBuffer::new(&device.stream),
            step_event: device.create_event()?,
            host_terms: LossTerms::default(),
        })
    }

    /// Enqueues the computation of the batch's gradient.
    ///
    /// # Safety
    /// The addresses of `batch` must stay valid until the device has executed the work.
    pub unsafe fn compute_gradient(&mut self, device: &TrainingDevice, batch: &DeviceBatch) -> Result<()> {
        self.totals.reset(TOTAL_BYTES)?;
        self.optimizer.parameters.clear_gradients()?;
        self.host_terms = LossTerms::default();
        let sample_count = batch.samples.len();
        let samples_per_pass = if self.has_pass_per_sample { 1 } else { sample_count };
        let max_voxel_count = batch.samples.iter().map(|sample| sample.get_size().iter().product()).fold(1, usize::max);
        let group_size = (MAX_GROUP_VOXELS / max_voxel_count).clamp(samples_per_pass, sample_count);
        let mut host_loss = None;
        for first_sample in (0..sample_count).step_by(group_size) {
            let sample_range = first_sample..sample_count.min(first_sample + group_size);
            let pass_count = sample_range.len() / samples_per_pass;
            while self.slots.len() < pass_count {
                let (pass, output) = (Pass::new(device, &self.optimizer.parameters)?, HostBuffer::new(&device.stream));
                self.slots.push(PassSlot { pass, output, output_event: device.create_event()? });
            }
            for (slot, index) in self.slots.iter_mut().zip(sample_range.clone().step_by(samples_per_pass)) {
                let (views, size) = (batch.get_view_address(index), batch.samples[index].get_size());
                // SAFETY: the caller's contract. The samples of one pass are cubes of the same size.
                unsafe { slot.pass.run_forward(device, &self.optimizer.parameters, views, size, samples_per_pass) }?;
                if !self.has_device_loss {
                    let output = slot.output.get_bytes(slot.pass.get_output_shape().1)?;
                    // SAFETY: `backpropagate_host_loss` waits for the event before it reads the buffer.
                    unsafe { slot.pass.get_output_buffers().0.start_download(output) }?;
                    slot.output_event.record(&device.stream)?;
                }
            }
            if self.has_device_loss {
                // SAFETY: the caller's contract, and the forward pass is enqueued.
                return unsafe { self.backpropagate_device_loss(device, batch) };
            }
            let (objective, samples) = host_loss.get_or_insert_with(|| {
                let samples: Vec<_> = batch.samples.par_iter().map(|sample| sample.create_host_sample()).collect();
                (self.recipe.build_loss(&samples), samples)
            });
            // SAFETY: each chunk's forward pass and download are enqueued.
            unsafe { self.backpropagate_host_loss(device, objective, samples[sample_range].chunks(samples_per_pass)) }?;
        }
        Ok(())
    }

    /// Enqueues the loss kernels and the backward pass, after the forward pass of `batch` in the first slot.
    unsafe fn backpropagate_device_loss(&mut self, device: &TrainingDevice, batch: &DeviceBatch) -> Result<()> {
        let pass = &mut self.slots[0].pass;
        let (grid, (output, gradient)) = (pass.get_output_shape().0, pass.get_output_buffers());
        let arguments = LossArguments {
            output: output.address,
            gradient: gradient.address,
            samples: batch.get_truth_address(),
            labels: batch.get_label_address(),
            totals: self.totals.address,
            grid,
            inverse_sample_count: 1.0 / batch.samples.len() as f32,
        };
        // SAFETY: the contract of `compute_gradient`. A sample's contents have the shape of the compact network's output.
        unsafe {
            device.launch("count_compact_targets", grid.get_row_count(), arguments)?;
            device.launch("compact_loss", grid.get_row_count(), arguments)?;
            pass.run_backward(device, &mut self.optimizer.parameters)
        }
    }

    /// Each pass has a thread for its loss, so that the device runs the other passes meanwhile.
    unsafe fn backpropagate_host_loss<'a>(
        &mut self,
        device: &TrainingDevice,
        objective: &BatchLoss,
        pass_samples: impl Iterator<Item = &'a [Sample]>,
    ) -> Result<()> {
        let channel_count = self.output_channel_count;
        let compute_loss = |slot: &mut PassSlot, samples: &[Sample]| -> Result<LossTerms> {
            slot.output_event.synchronize()?;
            let (grid, byte_count) = slot.pass.get_output_shape();
            let values: &mut [bf16] = bytemuck::cast_slice_mut(slot.output.get_bytes(byte_count)?);
            let replace_by_gradient = |(rows, sample): (&mut [bf16], &Sample)| {
                let (terms, gradient) =
                    objective.compute_sample_loss(sample, &decode_output(rows, grid.get_size(), channel_count));
                encode_output(&gradient, rows);
                terms
            };
            Ok(values.chunks_mut(values.len() / samples.len()).zip(samples).map(replace_by_gradient).sum())
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = (self.slots.iter_mut().zip(pass_samples))
                .map(|(slot, samples)| scope.spawn(move || compute_loss(slot, samples).map(|terms| (slot, terms))))
                .collect();
            for thread in threads {
                let (slot, terms): (&mut PassSlot, _) =
                    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                self.host_terms = [self.host_terms, terms].into_iter().sum();
                let gradient = slot.output.get_bytes(slot.pass.get_output_shape().1)?;
                // SAFETY: the next write to the buffer is a later copy on the same stream. The forward pass is complete.
                unsafe {
                    slot.pass.get_output_buffers().1.start_upload(gradient)?;
                    slot.pass.run_backward(device, &mut self.optimizer.parameters)?;
                }
            }
            Ok(())
        })
    }

    /// Enqueues the update of `step`, which counts from 1, and the download of its totals.
    /// It must follow [`DeviceLearner::compute_gradient`].
    pub fn update_parameters(&mut self, device: &TrainingDevice, step: u32) -> Result<()> {
        let settings = StepSettings::new(&self.recipe, step);
        let update_settings = UpdateSettings {
            max_gradient_norm: settings.max_gradient_norm as f32,
            momentum: optimizer::MOMENTUM,
            second_decay: settings.second_decay,
            epsilon: optimizer::ADAM_EPSILON,
            adam_rate: settings.learning_rate / settings.bias_corrections[0],
            second_correction: settings.bias_corrections[1].sqrt().recip(),
            statistics_weight: settings.statistics_weight,
        };
        let muon_settings = [optimizer::MUON_RATE_RATIO * settings.learning_rate, optimizer::MUON_WEIGHT_DECAY];
        let squared_norm = self.totals.reserve(TOTAL_BYTES)? + (TOTAL_BYTES - size_of::<f64>()) as u64;
        // SAFETY: `squared_norm` is the last total, and `wait_for_step` reads the host's copy only after the event.
        unsafe {
            self.optimizer.update_parameters(device, update_settings, muon_settings, squared_norm)?;
            self.totals.start_download(self.host_totals.get_bytes(TOTAL_BYTES)?)?;
        }
        Ok(self.step_event.record(&device.stream)?)
    }

    /// Waits for [`DeviceLearner::update_parameters`], and returns the loss and the gradient's norm.
    pub fn wait_for_step(&mut self) -> Result<(LossTerms, f64)> {
        self.step_event.synchronize()?;
        let totals: [f64; TOTAL_COUNT] = bytemuck::pod_read_unaligned(self.host_totals.get_bytes(TOTAL_BYTES)?);
        let [occupancy, offset, direction, twist, kind, contents, _, _, squared_norm] = totals;
        let device_terms = LossTerms { occupancy, offset, direction, twist, kind, contents, ..LossTerms::default() };
        Ok((if self.has_device_loss { device_terms } else { self.host_terms }, squared_norm.sqrt()))
    }

    /// Waits for the device and returns the state, which has completed `step` steps.
    pub fn download_state(&self, step: u32) -> Result<TrainingState> {
        let [first_moments, second_moments] = self.optimizer.download_moments()?;
        Ok(TrainingState { parameters: self.optimizer.parameters.download()?, first_moments, second_moments, step })
    }
}
