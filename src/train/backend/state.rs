//! The interface between the training loop and a backend.

use std::time::Instant;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::error::Result;
use crate::nn::{Parameters, Tensors};
use crate::train::curves::{CurvePoint, DetectionMetrics, LossTerms};
use crate::train::recipe::Recipe;
use crate::train::samples::DataSplit;

/// Everything that a checkpoint stores. The samples of a step depend only on the seed and the step number.
#[derive(Clone, Debug)]
pub struct TrainingState {
    /// The network's trainable tensors and normalization statistics.
    pub parameters: Parameters,
    /// Adam's running mean of the gradient, or Muon's momentum.
    pub first_moments: Tensors,
    /// Adam's running mean of the squared gradient.
    pub second_moments: Tensors,
    /// The number of completed steps.
    pub step: u32,
}

impl TrainingState {
    /// Returns the state before the first step.
    pub fn new(parameters: Parameters) -> TrainingState {
        let zeros = parameters.values.zeros_like();
        TrainingState { parameters, first_moments: zeros.clone(), second_moments: zeros, step: 0 }
    }
}

/// Runs training steps on one device, where the parameters and the optimizer state stay between steps.
pub trait TrainingBackend: Send {
    /// Returns the name of the device and its arithmetic.
    fn get_name(&self) -> String;

    /// Draws the next batch, updates the parameters, and returns the step's row of the curves.
    /// After an error the backend's state is unspecified.
    fn run_step(&mut self) -> Result<CurvePoint>;

    /// Copies the current state to the host.
    fn export_state(&self) -> Result<TrainingState>;
}

/// Returns the seed of the sample at `index` in the batch of `step`.
pub(super) fn get_sample_seed(recipe: &Recipe, step: u32, index: usize) -> u64 {
    xxh3_64_with_seed(&(u64::from(step) << 32 | index as u64).to_le_bytes(), recipe.seed)
}

/// Returns the curves' row for a training step that began at `start_time`.
pub(super) fn create_step_row(
    recipe: &Recipe,
    step: u32,
    start_time: Instant,
    terms: LossTerms,
    norm: f64,
) -> CurvePoint {
    CurvePoint {
        step,
        split: DataSplit::Training,
        seconds: start_time.elapsed().as_secs_f64(),
        learning_rate: Some(recipe.get_learning_rate(step)),
        gradient_norm: Some(norm),
        loss: terms.compute_total(),
        terms,
        detection: DetectionMetrics::default(),
    }
}
