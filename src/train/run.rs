//! The training loop: steps, validation, checkpoints, calibration, and the final comparison of a fine-tuning.

use std::path::PathBuf;

use bytesize::ByteSize;

use super::backend::{TrainingState, open_backend};
use super::checkpoint::{BEST_MODEL_FILE, CheckpointSettings, MODEL_FILE, TrainingDirectory};
use super::completion::ModelCompletion;
use super::curves::{CurvePoint, find_best_step};
use super::evaluation::{DetectionCounts, evaluate_model};
use super::event::TrainingEvent;
use super::family::get_training_family;
use super::options::TrainingOptions;
use super::recipe::Recipe;
use super::samples::{SampleSource, SimulatedSource, TrainingData};
use super::validation::ValidationSet;
use crate::detect::DetectorSettings;
use crate::error::{ErrorKind, Result, ensure};
use crate::model::{Calibration, Model};
use crate::runtime::{CancellationToken, ComputePool, limits};
use crate::simulate::SceneGenerator;

/// The result of [`run_training`].
#[derive(Debug)]
pub enum TrainingOutcome {
    /// The checkpoint already had `step` steps, which is at least the requested number.
    AlreadyComplete { model_path: PathBuf, step: u32 },
    /// The training was cancelled, and its checkpoint is at `step`.
    Cancelled { step: u32 },
    /// The last step is complete.
    Completed {
        /// The model to use. `None` means that no fine-tuned model validates better than the initial one.
        recommended_model: Option<PathBuf>,
        /// The results of a fine-tuning on each source, with the dataset first. Empty for a training from scratch.
        comparisons: Vec<ModelComparison>,
    },
}

/// The detections of the models of a fine-tuning on the same full validation maps.
#[derive(Debug)]
pub struct ModelComparison {
    /// Whether the maps are simulated, or are those of the dataset.
    pub is_simulated: bool,
    /// The result of the initial model.
    pub initial: DetectionCounts,
    /// The result of the model at the best validation.
    pub best: DetectionCounts,
    /// The result of the model at the last step.
    pub last: DetectionCounts,
}

/// A step and the validation samples do not fit in memory.
#[derive(Debug, thiserror::Error)]
#[error("the batch and crop sizes need about {required} of memory, and the limit is {limit}")]
pub struct BatchMemoryError {
    pub required: ByteSize,
    pub limit: ByteSize,
}

/// Trains a model, or resumes the training in `options.output_directory`.
///
/// After `cancellation`, it completes the current step and writes a checkpoint.
pub fn run_training(
    options: &TrainingOptions,
    observer: &(dyn Fn(TrainingEvent) + Sync),
    cancellation: &CancellationToken,
) -> Result<TrainingOutcome> {
    let pool = ComputePool::new(Some(options.thread_count.unwrap_or_else(limits::get_default_thread_count)))?;
    pool.install(|| TrainingRun::prepare(options, observer)?.execute(cancellation))
}

struct TrainingRun<'a> {
    options: &'a TrainingOptions,
    observer: &'a (dyn Fn(TrainingEvent) + Sync),
    recipe: Recipe,
    settings: CheckpointSettings,
    data: TrainingData,
    validation: ValidationSet,
    directory: TrainingDirectory,
    verifier_step_count: u32,
}

impl<'a> TrainingRun<'a> {
    fn prepare(options: &'a TrainingOptions, observer: &'a (dyn Fn(TrainingEvent) + Sync)) -> Result<TrainingRun<'a>> {
        let recipe = options.build_recipe()?;
        check_memory(options, &recipe)?;
        let settings = options.build_checkpoint_settings(&recipe)?;
        let verifier_step_count = options.get_verifier_step_count(&recipe, options.get_fine_tuned_model().is_none())?;
        let data = options.data.open(recipe.family, options.get_templates())?;
        let validation = ValidationSet::draw(&*data.combined, &recipe, options.validation_sample_count)?;
        let directory = TrainingDirectory::open(&options.output_directory, settings.clone())?;
        Ok(TrainingRun { options, observer, recipe, settings, data, validation, directory, verifier_step_count })
    }

    fn execute(&self, cancellation: &CancellationToken) -> Result<TrainingOutcome> {
        let (recipe, interval) = (&self.recipe, self.options.get_validation_interval());
        let mut state = TrainingState::new(self.options.build_initial_parameters(recipe)?);
        let mut curves = self.directory.resume(&mut state)?;
        let (mut step, mut saved_step) = (state.step, state.step);
        if step >= recipe.step_count {
            return Ok(TrainingOutcome::AlreadyComplete { model_path: self.directory.get_path(MODEL_FILE), step });
        }
        self.directory.check_replaceable()?;
        let mut backend = open_backend(self.options.backend, recipe, state, self.data.combined.clone())?;
        let (backend_name, thread_count) = (&backend.get_name(), rayon::current_num_threads());
        (self.observer)(TrainingEvent::Started { step, step_count: recipe.step_count, backend_name, thread_count });

        let mut is_validation_due = curves.is_empty();
        loop {
            if is_validation_due || cancellation.is_cancelled() {
                let state = backend.export_state()?;
                let model = self.build_model(&state, &backend.get_name())?;
                if is_validation_due {
                    curves.push(self.validation.validate(&model, recipe, step)?);
                    (self.observer)(TrainingEvent::Validated { curves: &curves, recipe });
                    if self.options.get_fine_tuned_model().is_some() && find_best_step(&curves) == Some(step) {
                        self.directory.write_file(BEST_MODEL_FILE, model.as_bytes())?;
                    }
                }
                if step == recipe.step_count {
                    return self.finish(&state, model, &curves, cancellation).or_else(|error| match error.kind() {
                        ErrorKind::Cancelled => Ok(TrainingOutcome::Cancelled { step: saved_step }),
                        _ => Err(error),
                    });
                }
                self.directory.save(&state, &model, &curves)?;
                saved_step = step;
                if cancellation.is_cancelled() {
                    return Ok(TrainingOutcome::Cancelled { step });
                }
            }
            curves.push(backend.run_step()?);
            step += 1;
            is_validation_due = step.is_multiple_of(interval) || step == recipe.step_count;
        }
    }

    /// Returns the model with the parameters of `state`, and with activation ranges for 8-bit inference.
    fn build_model(&self, state: &TrainingState, backend_name: &str) -> Result<Model> {
        let initial_model = self.options.initial_model.as_ref();
        let origin = format!(
            "trained by crai-batch {} on {backend_name} for {} of {} steps with {}, from {}",
            env!("CARGO_PKG_VERSION"),
            state.step,
            self.recipe.step_count,
            serde_json::Value::from(self.settings.clone()),
            initial_model.map_or("scratch".into(), |model| format!("`{}` ({})", model.name(), model.provenance())),
        );
        let (name, family, inputs) = (self.options.get_model_name()?, self.recipe.family, self.validation.get_inputs());
        let Some(initial_model) = self.options.get_fine_tuned_model() else {
            return Model::from_parameters(
                name,
                origin,
                family,
                Calibration { twist_axis: self.recipe.twist_axis, ..Calibration::for_family(family) },
                &state.parameters,
            )?
            .with_templates(self.options.get_templates())?
            .with_activation_ranges(&inputs);
        };
        let model = initial_model.with_parameters(name, origin, &state.parameters)?;
        if model.digest() == initial_model.digest() { Ok(model) } else { model.with_activation_ranges(&inputs) }
    }

    /// Trains the verifier, calibrates and saves the last model, and compares the models of a fine-tuning.
    fn finish(
        &self,
        state: &TrainingState,
        model: Model,
        curves: &[CurvePoint],
        cancellation: &CancellationToken,
    ) -> Result<TrainingOutcome> {
        let completion =
            ModelCompletion { options: self.options, observer: self.observer, source: &*self.data.combined };
        let verifier = completion.train_verifier(&model, self.verifier_step_count, cancellation)?;
        let complete_model = |model: Model| {
            let is_unchanged =
                self.options.initial_model.as_ref().is_some_and(|initial| initial.digest() == model.digest());
            if is_unchanged && verifier.is_none() { Ok(model) } else { completion.calibrate(model, verifier.as_ref()) }
        };
        let last_model = complete_model(model)?;
        self.directory.save(state, &last_model, curves)?;
        let Some(initial_model) = self.options.get_fine_tuned_model() else {
            let recommended_model = Some(self.directory.get_path(MODEL_FILE));
            return Ok(TrainingOutcome::Completed { recommended_model, comparisons: Vec::new() });
        };
        let best_path = self.directory.get_path(BEST_MODEL_FILE);
        // A training that release 0.2.0 started has no best model.
        let is_last_best = find_best_step(curves) == Some(state.step) || !best_path.exists();
        let best_model = if is_last_best { last_model.clone() } else { complete_model(Model::load(&best_path)?)? };
        self.directory.write_file(BEST_MODEL_FILE, best_model.as_bytes())?;

        let comparisons = self.compare_models([initial_model, &best_model, &last_model])?;
        let is_improved = best_model.digest() != initial_model.digest()
            && comparisons[0].best.get_f1() >= comparisons[0].initial.get_f1();
        Ok(TrainingOutcome::Completed { recommended_model: is_improved.then_some(best_path), comparisons })
    }

    /// Evaluates the initial, the best and the last model on the dataset, if there is one, and on simulated maps.
    fn compare_models(&self, models: [&Model; 3]) -> Result<Vec<ModelComparison>> {
        let compare = |source: &dyn SampleSource, is_simulated: bool| {
            let map_count = self.options.validation_sample_count as usize;
            let evaluate = |model| evaluate_model(model, DetectorSettings::default(), source, map_count);
            let [initial_digest, best_digest, last_digest] = models.map(Model::digest);
            let initial = evaluate(models[0])?;
            let best = if best_digest == initial_digest { initial } else { evaluate(models[1])? };
            let last = if last_digest == best_digest { best } else { evaluate(models[2])? };
            Ok(ModelComparison { is_simulated, initial, best, last })
        };
        let on_dataset = self.data.dataset.as_ref().map(|dataset| compare(&**dataset, false));
        let on_simulated = match &self.data.simulated {
            Some(simulated) => compare(&**simulated, true),
            None => compare(&SimulatedSource::new(SceneGenerator::from_templates()?, self.recipe.family), true),
        };
        on_dataset.into_iter().chain([on_simulated]).collect()
    }
}

/// Fails if a step and the validation samples cannot fit in memory. The size of full maps is not known in advance.
fn check_memory(options: &TrainingOptions, recipe: &Recipe) -> Result<()> {
    let Some(voxel_count) = recipe.get_max_voxel_count() else { return Ok(()) };
    let step_bytes = match options.is_cpu_only() {
        true => get_training_family(recipe.family).estimate_step_memory(recipe, voxel_count),
        false => 0,
    };
    let sample_bytes = (options.validation_sample_count as usize + recipe.batch_size) * voxel_count * size_of::<f32>();
    let required =
        ByteSize((step_bytes * if recipe.select_cpu_target().is_f32() { 2 } else { 1 } + sample_bytes) as u64);
    let limit = ByteSize(limits::get_default_memory_bytes());
    ensure!(required <= limit, OutOfMemory, BatchMemoryError { required, limit });
    Ok(())
}
