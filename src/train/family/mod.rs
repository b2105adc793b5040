//! The parts of training that differ between network families, and the registry that selects them.

mod compact;
mod definition;
mod published;

use super::loss::BatchLoss;
use super::recipe::Recipe;
use super::samples::Sample;
use super::symmetry::WeightTies;
use crate::error::Result;
use crate::model::Family;
use crate::nn::Parameters;
pub use definition::TrainingFamily;

/// Returns the training procedure of `family`.
pub fn get_training_family(family: Family) -> &'static dyn TrainingFamily {
    match family {
        Family::Compact => &compact::CompactTraining,
        Family::Published => &published::PublishedTraining,
    }
}

impl Recipe {
    /// Returns the default recipe for training `family` from scratch.
    pub fn for_family(family: Family) -> Recipe {
        get_training_family(family).get_default_recipe()
    }

    /// Returns randomly initialised parameters, tied if the recipe requires it.
    pub fn initialize_parameters(&self) -> Result<Parameters> {
        let mut parameters = get_training_family(self.family).initialize_parameters(self)?;
        if self.has_tied_weights {
            WeightTies::new(&parameters).copy_representatives(&mut parameters.values);
        }
        Ok(parameters)
    }

    /// Returns the learning rate of Adam at `step`, counted from 1.
    pub fn get_learning_rate(&self, step: u32) -> f64 {
        get_training_family(self.family).get_learning_rate(self, step)
    }

    /// Returns the loss function of `batch`.
    pub fn build_loss(&self, batch: &[Sample]) -> BatchLoss {
        get_training_family(self.family).build_loss(self, batch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::train::samples::SampleExtent;

    #[test]
    fn compact_schedule_warms_up_then_decays_and_enlarges_crops() {
        let recipe = Recipe { step_count: 1000, learning_rate: 1.0, ..Recipe::for_family(Family::Compact) };
        assert_eq!(
            [25, 50, 401, 701, 1000].map(|step| recipe.get_learning_rate(step)),
            [0.5, 1.0, 1.0, 0.5, 1.0 / 600.0]
        );
        assert_eq!([600, 601, 900, 901].map(|step| recipe.get_extent(step)), [32, 48, 48, 64].map(SampleExtent::Cube));
    }
}
