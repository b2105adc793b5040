//! The training procedure of the compact network.

use super::definition::TrainingFamily;
use crate::error::Result;
use crate::model::{Family, TwistAxis, architecture};
use crate::nn::{Parameters, TensorRole};
use crate::train::loss::{BatchLoss, CompactChannels};
use crate::train::recipe::{Precision, Recipe};
use crate::train::samples::Sample;

const WARM_UP_STEP_COUNT: f64 = 50.0;
/// The fraction of the steps over which the learning rate decays to zero.
const DECAY_FRACTION: f64 = 0.6;
/// A tenth of the rate for new weights, which would erase what a trained model has learned.
const FINE_TUNING_LEARNING_RATE: f64 = 3e-4;
/// Measured with bf16 activations.
const BYTES_PER_VOXEL: usize = 200;

pub(super) struct CompactTraining;

impl TrainingFamily for CompactTraining {
    fn get_default_recipe(&self) -> Recipe {
        Recipe {
            family: Family::Compact,
            width: 32,
            step_count: 24_000,
            batch_size: 16,
            learning_rate: 3e-3,
            crop_size: Some(48),
            first_crop_size: Some(32),
            final_crop_size: Some(64),
            has_tied_weights: true,
            transport_weight: 0.0,
            twist_axis: TwistAxis::Z,
            precision: Precision::Mixed,
            seed: 0,
        }
    }

    fn get_fine_tuning_recipe(&self) -> Recipe {
        Recipe { learning_rate: FINE_TUNING_LEARNING_RATE, first_crop_size: None, ..self.get_default_recipe() }
    }

    fn initialize_parameters(&self, recipe: &Recipe) -> Result<Parameters> {
        let mut parameters =
            Parameters::initialize(architecture::add_batch_normalization(architecture::build_compact()), recipe.seed)?;
        // Nearly every cell is empty. Negative biases save the steps that learning this prior would take.
        let head_index = parameters.layers().len() - 1;
        let bias = &mut parameters.values[(head_index, TensorRole::Bias)];
        bias[CompactChannels::OCCUPANCY] = -4.0;
        bias[CompactChannels::CONTENTS..].fill(-3.0);
        Ok(parameters)
    }

    fn get_learning_rate(&self, recipe: &Recipe, step: u32) -> f64 {
        let decay = f64::from(recipe.step_count + 1 - step) / (DECAY_FRACTION * f64::from(recipe.step_count));
        recipe.learning_rate * decay.min(f64::from(step) / WARM_UP_STEP_COUNT).min(1.0)
    }

    fn build_loss(&self, _: &Recipe, batch: &[Sample]) -> BatchLoss {
        BatchLoss::for_compact_network(batch)
    }

    fn estimate_step_memory(&self, recipe: &Recipe, voxel_count: usize) -> usize {
        BYTES_PER_VOXEL * voxel_count * recipe.batch_size
    }

    fn has_fitted_score(&self) -> bool {
        true
    }
}
