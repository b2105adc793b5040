//! The options of a training, and the recipe that follows from them.

use std::path::PathBuf;

use serde_json::Value;

use super::backend::BackendOptions;
use super::checkpoint::CheckpointSettings;
use super::family::get_training_family;
use super::recipe::{Precision, Recipe};
use super::samples::DataOptions;
use super::symmetry::WeightTies;
use super::verifier::DEFAULT_FALSE_DETECTION_RATE;
use crate::error::{Classify, ErrorKind, Result, ensure};
use crate::model::{Family, Model, TwistAxis};
use crate::nn::{Device, Parameters};
use crate::template::TemplateSet;

/// By default, the verifier has one step for this many of the proposal network.
const STEPS_PER_VERIFIER_STEP: u32 = 4;
/// A verifier with fewer steps would be worse than the linear score, so none is trained by default.
const MIN_DEFAULT_VERIFIER_STEP_COUNT: u32 = 250;

/// The options of [`run_training`](super::run_training).
#[derive(Clone)]
pub struct TrainingOptions {
    /// The training and validation data.
    pub data: DataOptions,
    /// The directory of the model, the curves and the checkpoint. A training resumes from a checkpoint in it.
    pub output_directory: PathBuf,
    /// The name that is stored in the model. `None` selects the name of `output_directory`.
    pub model_name: Option<String>,
    /// The family of a new network. It is ignored if there is an `initial_model`.
    pub family: Family,
    /// The model to fine-tune. `None` trains from scratch.
    pub initial_model: Option<Model>,
    /// The classes to detect. `None` selects those of `initial_model`, or else the bundled antibody classes.
    pub templates: Option<TemplateSet>,
    /// Whether fine-tuning re-estimates the statistics of batch normalisations. Otherwise they are frozen.
    pub updates_statistics: bool,
    /// The hyperparameters that differ from the family's defaults.
    pub overrides: RecipeOverrides,
    /// The training and calibration of the verifier, which follow the last step.
    pub verifier: VerifierOptions,
    /// The device that runs the steps. Validation and calibration run on the CPU.
    pub backend: BackendOptions,
    /// The number of steps between validations. `None` selects 250 on the CPU and 2,500 on a GPU.
    pub validation_interval: Option<u32>,
    /// The number of validation samples, and the maximum number of maps in the final comparison of a fine-tuning.
    pub validation_sample_count: u32,
    /// The maximum number of validation maps for calibration. 0 disables calibration.
    pub calibration_map_count: usize,
    /// The number of threads. `None` selects all cores that the process may use.
    pub thread_count: Option<usize>,
}

/// The options of a compact model's verifier.
#[derive(Clone, Copy, Debug)]
pub struct VerifierOptions {
    /// The number of steps; with 0, none is trained. `None` selects a quarter of the proposal network's steps, or 0 if
    /// that is under 250 or the training fine-tunes a model for its own classes.
    pub step_count: Option<u32>,
    /// The number of samples from which examples are generated. `None` selects 20 for every 3 steps.
    pub sample_count: Option<u32>,
    /// The expected number of false detections per validation map, which sets the score threshold.
    pub false_detection_rate: f64,
}

impl Default for VerifierOptions {
    fn default() -> VerifierOptions {
        VerifierOptions { step_count: None, sample_count: None, false_detection_rate: DEFAULT_FALSE_DETECTION_RATE }
    }
}

/// Hyperparameters that replace those of the default [`Recipe`], whose fields they mirror.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "`Recipe` documents each field")]
pub struct RecipeOverrides {
    pub step_count: Option<u32>,
    pub batch_size: Option<usize>,
    pub learning_rate: Option<f64>,
    pub crop_size: Option<usize>,
    pub first_crop_size: Option<usize>,
    pub final_crop_size: Option<usize>,
    pub width: Option<usize>,
    pub transport_weight: Option<f64>,
    pub twist_axis: Option<TwistAxis>,
    pub precision: Precision,
    pub seed: u64,
}

impl TrainingOptions {
    /// Returns the default options for training a compact network from scratch on the CPU.
    pub fn new(data: DataOptions, output_directory: PathBuf) -> TrainingOptions {
        TrainingOptions {
            data,
            output_directory,
            model_name: None,
            family: Family::Compact,
            initial_model: None,
            templates: None,
            verifier: VerifierOptions::default(),
            updates_statistics: false,
            overrides: RecipeOverrides::default(),
            backend: BackendOptions { device: Device::Cpu, sample_reuse: None },
            validation_interval: None,
            validation_sample_count: 128,
            calibration_map_count: 2000,
            thread_count: None,
        }
    }

    pub(super) fn get_templates(&self) -> &TemplateSet {
        let initial_templates = self.initial_model.as_ref().map(Model::get_templates);
        self.templates.as_ref().or(initial_templates).unwrap_or_else(|| TemplateSet::bundled())
    }

    /// Returns the initial model if it detects the same classes. Otherwise it supplies only the initial weights.
    pub(super) fn get_fine_tuned_model(&self) -> Option<&Model> {
        self.initial_model.as_ref().filter(|model| model.get_templates() == self.get_templates())
    }

    /// Returns the number of the verifier's steps. `is_new` is whether the model needs a verifier by default.
    pub(super) fn get_verifier_step_count(&self, recipe: &Recipe, is_new: bool) -> Result<u32> {
        let is_supported = recipe.family == Family::Compact;
        let proportional_count = recipe.step_count / STEPS_PER_VERIFIER_STEP;
        let has_default = is_supported && is_new && proportional_count >= MIN_DEFAULT_VERIFIER_STEP_COUNT;
        let step_count = self.verifier.step_count.unwrap_or(if has_default { proportional_count } else { 0 });
        ensure!(is_supported || step_count == 0, InvalidArgument, "only a compact network can have a verifier");
        Ok(step_count)
    }

    pub(super) fn build_recipe(&self) -> Result<Recipe> {
        let overrides = &self.overrides;
        let defaults = match &self.initial_model {
            Some(model) => get_training_family(model.family()).get_fine_tuning_recipe(),
            None => Recipe::for_family(self.family),
        };
        ensure!(
            defaults.family == Family::Published
                || (overrides.width, overrides.transport_weight, overrides.twist_axis) == (None, None, None),
            InvalidArgument,
            "the width, the transport weight and the twist axis apply only to the published network"
        );
        ensure!(
            self.initial_model.is_none() || (overrides.width, overrides.twist_axis) == (None, None),
            InvalidArgument,
            "the width and the twist axis of an initial model cannot be changed"
        );
        let crop_size = overrides.crop_size.or(defaults.crop_size);
        let first_crop_size =
            overrides.first_crop_size.or(defaults.first_crop_size.filter(|_| overrides.crop_size.is_none()));
        let initial_parameters = self
            .initial_model
            .as_ref()
            .filter(|_| defaults.has_tied_weights)
            .map(Model::read_parameters)
            .transpose()?;
        let initial_twist_axis = self.initial_model.as_ref().map(|model| model.calibration().twist_axis);
        Ok(Recipe {
            width: overrides.width.unwrap_or(defaults.width),
            step_count: overrides.step_count.unwrap_or(defaults.step_count),
            batch_size: overrides.batch_size.unwrap_or(defaults.batch_size),
            learning_rate: overrides.learning_rate.unwrap_or(defaults.learning_rate),
            crop_size,
            first_crop_size: first_crop_size.filter(|_| first_crop_size != crop_size),
            final_crop_size: overrides.final_crop_size.or(overrides.crop_size).or(defaults.final_crop_size),
            has_tied_weights: defaults.has_tied_weights
                && initial_parameters.as_ref().is_none_or(WeightTies::are_weights_tied),
            transport_weight: overrides.transport_weight.unwrap_or(defaults.transport_weight),
            twist_axis: overrides.twist_axis.or(initial_twist_axis).unwrap_or(defaults.twist_axis),
            precision: overrides.precision,
            seed: overrides.seed,
            ..defaults
        })
    }

    pub(super) fn build_initial_parameters(&self, recipe: &Recipe) -> Result<Parameters> {
        let Some(model) = &self.initial_model else { return recipe.initialize_parameters() };
        let mut parameters = model.read_parameters()?;
        parameters.frozen_statistics = !self.updates_statistics;
        Ok(parameters)
    }

    /// Returns the settings that must be equal for a checkpoint to resume. The step count may change.
    pub(super) fn build_checkpoint_settings(&self, recipe: &Recipe) -> Result<CheckpointSettings> {
        let mut settings = CheckpointSettings::new();
        for value in [serde_json::to_value(recipe), serde_json::to_value(&self.data)] {
            if let Value::Object(fields) = value.or_kind(ErrorKind::InvalidArgument, || "invalid data path")? {
                settings.extend(fields);
            }
        }
        settings.insert("from".into(), self.initial_model.as_ref().map(Model::digest).into());
        settings.insert("templates".into(), self.get_templates().get_digest().into());
        if self.initial_model.is_some() {
            settings.insert("update_statistics".into(), self.updates_statistics.into());
        }
        if recipe.family == Family::Compact {
            settings.remove("twist_axis");
        }
        settings.remove("steps");
        if self.initial_model.is_some() || recipe.family == Family::Compact {
            settings.remove("width");
        }
        Ok(settings)
    }

    pub(super) fn get_model_name(&self) -> Result<String> {
        let directory = std::path::absolute(&self.output_directory)?;
        let directory_name = directory.file_name().unwrap_or("trained".as_ref()).to_string_lossy();
        Ok(self.model_name.clone().unwrap_or_else(|| directory_name.into()))
    }

    pub(super) fn is_cpu_only(&self) -> bool {
        self.backend.device == Device::Cpu
    }

    pub(super) fn get_validation_interval(&self) -> u32 {
        self.validation_interval.unwrap_or(if self.is_cpu_only() { 250 } else { 2500 })
    }
}
