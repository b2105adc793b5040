//! The interface of a network family's training procedure.

use crate::error::Result;
use crate::nn::Parameters;
use crate::train::loss::BatchLoss;
use crate::train::recipe::Recipe;
use crate::train::samples::Sample;

/// The hyperparameters, initialisation, schedule and loss of one network family.
pub trait TrainingFamily: Send + Sync {
    /// Returns the recipe for training from scratch.
    fn get_default_recipe(&self) -> Recipe;

    /// Returns the recipe for training that starts from a trained model.
    fn get_fine_tuning_recipe(&self) -> Recipe {
        self.get_default_recipe()
    }

    /// Returns untied random parameters, seeded by `recipe`.
    fn initialize_parameters(&self, recipe: &Recipe) -> Result<Parameters>;

    /// Returns the learning rate of Adam at `step`, counted from 1.
    fn get_learning_rate(&self, recipe: &Recipe, step: u32) -> f64;

    /// Returns the loss function of `batch`.
    fn build_loss(&self, recipe: &Recipe, batch: &[Sample]) -> BatchLoss;

    /// Estimates the bytes that one CPU step needs with bf16 activations, for crops of `voxel_count` voxels.
    fn estimate_step_memory(&self, recipe: &Recipe, voxel_count: usize) -> usize;

    /// Returns whether the score is a regression on the template fit. Otherwise it is the network's own output.
    fn has_fitted_score(&self) -> bool;
}
