//! The training procedure of the CrAI paper.

use super::definition::TrainingFamily;
use crate::error::Result;
use crate::model::architecture::{self, ChannelWidths};
use crate::model::{Family, TwistAxis};
use crate::nn::Parameters;
use crate::nn::cpu::MAX_VOXELS_PER_PASS;
use crate::train::loss::BatchLoss;
use crate::train::recipe::{Precision, Recipe};
use crate::train::samples::Sample;

/// Measured with bf16 activations, for each block of 32 channels in the first level.
const BYTES_PER_VOXEL: usize = 1200;

pub(super) struct PublishedTraining;

impl TrainingFamily for PublishedTraining {
    fn get_default_recipe(&self) -> Recipe {
        Recipe {
            family: Family::Published,
            width: architecture::FULL_WIDTH.levels[0],
            step_count: 250_000,
            batch_size: 4,
            learning_rate: 1e-4,
            crop_size: None,
            first_crop_size: None,
            final_crop_size: None,
            has_tied_weights: false,
            transport_weight: 1.0,
            twist_axis: TwistAxis::Z,
            precision: Precision::Mixed,
            seed: 0,
        }
    }

    fn initialize_parameters(&self, recipe: &Recipe) -> Result<Parameters> {
        Parameters::initialize(
            architecture::build_published(ChannelWidths::from_first_level(recipe.width)),
            recipe.seed,
        )
    }

    fn get_learning_rate(&self, recipe: &Recipe, _: u32) -> f64 {
        recipe.learning_rate
    }

    fn build_loss(&self, recipe: &Recipe, batch: &[Sample]) -> BatchLoss {
        BatchLoss::Published {
            sample_count: batch.len(),
            transport_weight: recipe.transport_weight,
            twist_axis: recipe.twist_axis,
        }
    }

    fn estimate_step_memory(&self, recipe: &Recipe, voxel_count: usize) -> usize {
        BYTES_PER_VOXEL
            * recipe.width.div_ceil(32)
            * voxel_count.max(MAX_VOXELS_PER_PASS.min(voxel_count * recipe.batch_size))
    }

    fn has_fitted_score(&self) -> bool {
        false
    }
}
