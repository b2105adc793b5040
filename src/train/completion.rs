//! The stages that follow the proposal network's last step: the verifier's training, and calibration.

use std::path::PathBuf;

use super::calibration::calibrate_model;
use super::checkpoint::MODEL_FILE;
use super::event::TrainingEvent;
use super::options::TrainingOptions;
use super::samples::SampleSource;
use super::verifier::{TrainedVerifier, VerifierTraining, calibrate_verifier};
use crate::error::{Classify, ErrorKind, Result, ensure};
use crate::fs::{self, DirectoryLock};
use crate::model::{Family, Model};
use crate::runtime::{CancellationToken, ComputePool, limits};

/// The default ratio of the verifier's samples to its steps.
const SAMPLES_PER_VERIFIER_STEP: f64 = 20.0 / 3.0;

/// Trains and calibrates a verifier for `options.initial_model`, whose proposal network is unchanged, and returns the
/// path of the new model file. With 0 verifier steps, the model is only calibrated.
pub fn run_verifier_training(
    options: &TrainingOptions,
    observer: &(dyn Fn(TrainingEvent) + Sync),
    cancellation: &CancellationToken,
) -> Result<PathBuf> {
    let model = options.get_fine_tuned_model().filter(|model| model.family() == Family::Compact);
    let model =
        model.or_kind(ErrorKind::InvalidArgument, || "training only the verifier needs a compact initial model")?;
    let step_count = options.get_verifier_step_count(&options.build_recipe()?, true)?;
    let (_lock, path) = (DirectoryLock::acquire(&options.output_directory)?, options.output_directory.join(MODEL_FILE));
    fs::check_replaceable(&path)?;
    ensure!(
        !path.exists() || Model::load(&path)?.network() == model.network(),
        ForeignFile,
        "{} has another proposal network, and would be replaced",
        path.display()
    );
    let pool = ComputePool::new(Some(options.thread_count.unwrap_or_else(limits::get_default_thread_count)))?;
    let model = pool.install(|| {
        let data = options.data.open(Family::Compact, model.get_templates())?;
        let completion = ModelCompletion { options, observer, source: &*data.combined };
        let verifier = completion.train_verifier(model, step_count, cancellation)?;
        completion.calibrate(model.with_name(options.get_model_name()?)?, verifier.as_ref())
    })?;
    fs::write_output(&path, |output| Ok(output.write_all(model.as_bytes())?))?;
    Ok(path)
}

/// Completes a model whose proposal network is final.
pub(super) struct ModelCompletion<'a> {
    pub options: &'a TrainingOptions,
    pub observer: &'a (dyn Fn(TrainingEvent) + Sync),
    pub source: &'a dyn SampleSource,
}

impl ModelCompletion<'_> {
    /// Trains a verifier for `model`, unless `step_count` is 0. It starts from the initial model's, if there is one.
    pub fn train_verifier(
        &self,
        model: &Model,
        step_count: u32,
        cancellation: &CancellationToken,
    ) -> Result<Option<TrainedVerifier>> {
        if step_count == 0 {
            return Ok(None);
        }
        let options = self.options;
        let default_sample_count = (f64::from(step_count) * SAMPLES_PER_VERIFIER_STEP).round() as u32;
        let training = VerifierTraining {
            model,
            initial_parameters: options.initial_model.as_ref().map_or(Ok(None), Model::read_verifier_parameters)?,
            source: self.source,
            sample_count: options.verifier.sample_count.unwrap_or(default_sample_count),
            step_count,
            device: options.backend.device,
            seed: options.overrides.seed,
        };
        training.train_network(cancellation).map(Some)
    }

    /// Sets the `verifier` of `model` if one is given, and fits the scores and thresholds to validation maps.
    pub fn calibrate(&self, mut model: Model, verifier: Option<&TrainedVerifier>) -> Result<Model> {
        if let Some(TrainedVerifier { parameters, provenance }) = verifier {
            model = model.with_verifier(parameters, provenance)?;
        }
        let (max_map_count, rate) = (self.options.calibration_map_count, self.options.verifier.false_detection_rate);
        if max_map_count == 0 {
            return Ok(model);
        }
        (self.observer)(TrainingEvent::Calibrating { max_map_count });
        let mut is_skipped = model.get_verifier().is_some();
        if let Some((calibrated, report)) = calibrate_verifier(&model, self.source, max_map_count, rate)? {
            (self.observer)(TrainingEvent::VerifierCalibrated { report });
            (model, is_skipped) = (calibrated, false);
        }
        match calibrate_model(&model, self.source, max_map_count)? {
            Some((calibration, map_count)) => {
                model = model.with_calibration(calibration, &format!("calibrated on {map_count} validation maps"))?;
            }
            None => is_skipped = true,
        }
        if is_skipped {
            (self.observer)(TrainingEvent::CalibrationSkipped);
        }
        Ok(model)
    }
}
