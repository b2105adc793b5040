//! Training on one NVIDIA GPU. Only new samples and the loss terms cross the bus in a step.

mod batch;
mod learner;
mod ring;
mod rotation;
mod self_check;

use std::sync::Arc;
use std::time::Instant;

use self::batch::DeviceBatch;
use self::learner::DeviceLearner;
use self::ring::SampleRing;
use self::rotation::CubeRotation;
use super::optimizer::check_gradient_norm;
use super::state::{TrainingBackend, TrainingState, create_step_row};
use crate::error::{Context, Mismatch, Result, ensure};
use crate::nn::cuda::backward::{TrainingDevice, check_gradients};
use crate::train::curves::CurvePoint;
use crate::train::recipe::Recipe;
use crate::train::samples::SampleSource;

/// Simulating a sample takes one core many times longer than a GPU needs to train on it.
const DEFAULT_SAMPLE_REUSE: u32 = 4;

/// Opens the GPU with this `ordinal`, and checks every training kernel against its reference.
pub(super) fn open_checked_device(ordinal: usize) -> Result<TrainingDevice> {
    let open_device = || -> Result<_> {
        let device = TrainingDevice::open(ordinal)?;
        let errors = [check_gradients(&device, [7, 5, 4], 0)?, self_check::check_loss_and_optimizer(&device)?];
        log::debug!(
            "the layer kernels have a relative error of {:.1e}, and the loss and optimizer of {:.1e}",
            errors[0],
            errors[1]
        );
        Ok(device)
    };
    open_device().with_context(|| format!("cannot train on cuda:{ordinal}"))
}

pub(super) struct CudaBackend {
    recipe: Recipe,
    reuse_count: u32,
    completed_step: u32,
    learner: DeviceLearner,
    ring: SampleRing,
    /// The next step's batch, which is uploaded while the device runs the current step.
    next_batch: Option<Result<DeviceBatch>>,
    device: TrainingDevice,
}

impl CudaBackend {
    pub fn new(
        device: TrainingDevice,
        sample_reuse: Option<u32>,
        recipe: &Recipe,
        state: &TrainingState,
        source: Arc<dyn SampleSource>,
    ) -> Result<CudaBackend> {
        let reuse_count = sample_reuse.unwrap_or(DEFAULT_SAMPLE_REUSE);
        let valid_counts = 1..=CubeRotation::COUNT as u32;
        ensure!(
            valid_counts.contains(&reuse_count),
            InvalidArgument,
            Mismatch::new("sample_reuse", format!("{valid_counts:?}"), reuse_count)
        );
        Ok(CudaBackend {
            recipe: recipe.clone(),
            reuse_count,
            completed_step: state.step,
            ring: SampleRing::new(&device, recipe, source, reuse_count as usize, state.step + 1)?,
            learner: DeviceLearner::new(&device, recipe, state)?,
            next_batch: None,
            device,
        })
    }
}

impl TrainingBackend for CudaBackend {
    fn get_name(&self) -> String {
        format!("cuda:{} (bf16, sample reuse {})", self.device.stream.context().ordinal(), self.reuse_count)
    }

    fn run_step(&mut self) -> Result<CurvePoint> {
        let (start_time, step) = (Instant::now(), self.completed_step + 1);
        // SAFETY: each step waits for the device after its successor's upload is enqueued, so at most two uploads are
        // in flight. The next upload overwrites the batch only after this step's kernels, on the same stream.
        unsafe {
            let batch = self.next_batch.take().unwrap_or_else(|| self.ring.upload_next_batch())?;
            self.learner.compute_gradient(&self.device, &batch)?;
            self.learner.update_parameters(&self.device, step)?;
            self.next_batch = Some(self.ring.upload_next_batch());
        }
        let (terms, gradient_norm) = self.learner.wait_for_step()?;
        check_gradient_norm(&self.recipe, step, gradient_norm)?;
        self.completed_step = step;
        Ok(create_step_row(&self.recipe, step, start_time, terms, gradient_norm))
    }

    fn export_state(&self) -> Result<TrainingState> {
        self.learner.download_state(self.completed_step)
    }
}
