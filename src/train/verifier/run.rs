//! The verifier's training loop: rounds of example generation and optimisation, then calibration.

use std::sync::OnceLock;

use rand::prelude::*;
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::calibration::{CalibrationReport, fit_verifier_calibration};
use super::examples::{BYTES_PER_EXAMPLE, Example, generate_examples};
use super::loss::{LossTerms, Truth, compute_loss};
use super::validation::evaluate_validation_map;
use crate::detect::verifier::{Verifier, channel};
use crate::detect::{Detector, DetectorSettings};
use crate::error::{Result, ensure};
use crate::geometry::Kind;
use crate::model::{Family, Model, architecture};
use crate::nn::cpu::GradientBackend;
use crate::nn::{Device, Output, Parameters, TensorRole, Tensors};
use crate::runtime::{CancellationToken, limits};
use crate::train::backend::{TrainingState, update_parameters};
use crate::train::recipe::Recipe;
use crate::train::samples::{DataSplit, SampleExtent, SampleSource};

/// The edge length of a training sample in voxels. The verifier's cube usually lies within it.
const SAMPLE_EDGE_LENGTH: usize = 72;
const BATCH_SIZE: usize = 64;
/// Adam's highest learning rate for random initial weights, and for those of a trained verifier.
const LEARNING_RATE: f64 = 0.003;
const FINE_TUNING_LEARNING_RATE: f64 = 0.001;
/// The learning rate falls linearly to zero over this last fraction of the steps.
const DECAY_FRACTION: f64 = 0.7;
/// For each round, its fraction of the samples and of the steps. Each round mines with the network of the previous one.
const ROUNDS: [(f64, f64); 4] = [(0.3, 0.15), (0.25, 0.2), (0.25, 0.25), (0.2, 0.4)];

/// The inputs of a verifier's training.
pub struct VerifierTraining<'a> {
    /// The model whose proposal network supplies the candidates.
    pub model: &'a Model,
    /// The initial weights. `None` selects random ones.
    pub initial_parameters: Option<Parameters>,
    /// The source of the training samples.
    pub source: &'a dyn SampleSource,
    /// The number of samples from which examples are generated.
    pub sample_count: u32,
    /// The number of optimiser steps.
    pub step_count: u32,
    /// The device of the proposal network. The verifier is trained on the CPU.
    pub device: Device,
    /// The seed of the initial weights and the samples.
    pub seed: u64,
}

/// An uncalibrated verifier, as [`Model::with_verifier`] takes it.
pub struct TrainedVerifier {
    /// The weights.
    pub parameters: Parameters,
    /// The description of the training.
    pub provenance: String,
}

impl VerifierTraining<'_> {
    /// Runs all rounds on the current thread pool.
    pub fn train_network(self, cancellation: &CancellationToken) -> Result<TrainedVerifier> {
        let detector = Detector::open(self.model.clone(), self.device, DetectorSettings::default())?;
        detector.set_expected_map_count(self.sample_count as usize);
        let max_example_count = (limits::get_default_memory_bytes() / 2) as usize / BYTES_PER_EXAMPLE;
        let origin = if self.initial_parameters.is_some() { "the initial model's verifier" } else { "scratch" };
        let (mut trainer, mut examples) = (Trainer::new(self.initial_parameters, self.seed)?, Vec::new());
        let (mut verifier, mut sample_count, mut completed_fraction) = (None, 0, 0.0);
        for (round, (sample_fraction, step_fraction)) in ROUNDS.into_iter().enumerate() {
            let generate_sample_examples = |index: usize| {
                cancellation.check()?;
                let seed = xxh3_64_with_seed(&((round as u64) << 32 | index as u64).to_le_bytes(), self.seed);
                let sample =
                    self.source.draw_sample(DataSplit::Training, SampleExtent::Cube(SAMPLE_EDGE_LENGTH), seed)?;
                generate_examples(&detector, verifier.as_ref(), sample, &mut SmallRng::seed_from_u64(!seed))
            };
            let indices = 0..(f64::from(self.sample_count) * sample_fraction).ceil() as usize;
            let new_examples: Vec<_> =
                indices.into_par_iter().with_max_len(1).map(generate_sample_examples).collect::<Result<_>>()?;
            sample_count += new_examples.len();
            examples.extend(new_examples.into_iter().flatten());
            examples.drain(..examples.len().saturating_sub(max_example_count));
            let positive_count =
                examples.iter().filter(|example| matches!(example.truth, Truth::Antibody { .. })).count();
            ensure!(positive_count > 0, InvalidDataset, "{sample_count} samples gave the verifier no positive example");

            let step_count = (f64::from(self.step_count) * step_fraction).ceil() as u32;
            let run_step = |step: u32| {
                cancellation.check()?;
                trainer
                    .run_step(&examples, completed_fraction + step_fraction * f64::from(step) / f64::from(step_count))
            };
            let losses: Vec<LossTerms> = (0..step_count).map(run_step).collect::<Result<_>>()?;
            completed_fraction += step_fraction;
            let recent = &losses[losses.len() * 3 / 4..];
            let [antibody, pose, mirror, correction] =
                [0, 1, 2, 3].map(|term| recent.iter().map(|terms| terms[term]).sum::<f32>() / recent.len() as f32);
            log::info!(
                "verifier round {} of {}: {sample_count} samples, {} examples ({positive_count} positive), step {}; \
                 loss: antibody {antibody:.4}, pose {pose:.4}, mirror {mirror:.4}, correction {correction:.4}",
                round + 1,
                ROUNDS.len(),
                examples.len(),
                trainer.state.step,
            );
            verifier =
                self.model.with_verifier(&trainer.state.parameters, "")?.get_verifier().map(Verifier::open_on_cpu);
        }
        let provenance = format!(
            "verifier trained by crai-batch {} for {} steps on {sample_count} samples with seed {}, from {origin}",
            env!("CARGO_PKG_VERSION"),
            trainer.state.step,
            self.seed,
        );
        Ok(TrainedVerifier { parameters: trainer.state.parameters, provenance })
    }
}

/// Returns `model` with its verifier calibrated for `false_detection_rate` on at most `max_map_count` validation maps of
/// `source`. Returns `None` if it has no verifier, or if the maps give too few candidates.
pub fn calibrate_verifier(
    model: &Model,
    source: &dyn SampleSource,
    max_map_count: usize,
    false_detection_rate: f64,
) -> Result<Option<(Model, CalibrationReport)>> {
    let Some(verifier) = model.get_verifier().map(Verifier::open_on_cpu) else { return Ok(None) };
    let detector = Detector::open(model.clone(), Device::Cpu, DetectorSettings::default())?;
    let evaluate_map = |index| evaluate_validation_map(&detector, &verifier, source, index).transpose();
    let records: Vec<_> = (0..max_map_count).into_par_iter().filter_map(evaluate_map).collect::<Result<_>>()?;
    let Some((calibration, report)) = fit_verifier_calibration(&records, false_detection_rate) else { return Ok(None) };
    log::debug!("{calibration:?}");
    let note = format!(
        "verifier calibrated on {} validation maps for {false_detection_rate} false detections per map",
        records.len()
    );
    Ok(Some((model.with_verifier_calibration(calibration, &note)?, report)))
}

fn initialize_parameters(seed: u64) -> Result<Parameters> {
    let mut parameters = Parameters::initialize(architecture::build_verifier(), seed)?;
    let head = parameters.layers().len() - 1;
    for kind in Kind::ALL {
        parameters.values[(head, TensorRole::Bias)][channel::get_block(kind)][channel::MIRROR] = -3.0;
    }
    Ok(parameters)
}

/// The verifier's parameters and optimiser state.
struct Trainer {
    /// The compact network's optimiser settings. Its own decay of the learning rate is not reached.
    recipe: Recipe,
    peak_learning_rate: f64,
    state: TrainingState,
    gradient_backend: Box<dyn GradientBackend>,
    gradient: Tensors,
    rng: SmallRng,
    /// The remaining example indices of the current epoch, and the number of examples at its start.
    epoch: (Vec<usize>, usize),
}

impl Trainer {
    fn new(initial_parameters: Option<Parameters>, seed: u64) -> Result<Trainer> {
        let peak_learning_rate = if initial_parameters.is_some() { FINE_TUNING_LEARNING_RATE } else { LEARNING_RATE };
        let parameters = initial_parameters.map_or_else(|| initialize_parameters(seed), Ok)?;
        let recipe =
            Recipe { step_count: u32::MAX / 2, has_tied_weights: false, ..Recipe::for_family(Family::Compact) };
        let (gradient_backend, gradient) =
            (recipe.select_cpu_target().create_gradient_backend(), parameters.values.zeros_like());
        let (state, rng) = (TrainingState::new(parameters), SmallRng::seed_from_u64(seed));
        Ok(Trainer { recipe, peak_learning_rate, state, gradient_backend, gradient, rng, epoch: (Vec::new(), 0) })
    }

    /// Returns the next index of a random permutation, which is redrawn when it ends or `example_count` changes.
    fn draw_index(&mut self, example_count: usize) -> usize {
        if self.epoch.0.is_empty() || self.epoch.1 != example_count {
            self.epoch = ((0..example_count).collect(), example_count);
            self.epoch.0.shuffle(&mut self.rng);
        }
        self.epoch.0.pop().expect("there is an example")
    }

    /// Runs one step at `progress` from 0 to 1 of the training, and returns its mean loss.
    fn run_step(&mut self, examples: &[Example], progress: f64) -> Result<LossTerms> {
        let draws: Vec<(&Example, u64)> =
            (0..BATCH_SIZE).map(|_| (&examples[self.draw_index(examples.len())], self.rng.random())).collect();
        let batch: Vec<_> =
            draws.par_iter().map(|(example, seed)| example.augment(&mut SmallRng::seed_from_u64(*seed))).collect();
        let losses = vec![OnceLock::new(); BATCH_SIZE];
        let compute_output_gradient = |index: usize, output: &Output| {
            let mut gradient = Output::zeros(output.size, output.channel_count);
            let terms = compute_loss(&output.data, draws[index].0.kind, batch[index].1, &mut gradient.data);
            losses[index].get_or_init(|| terms);
            gradient.data.iter_mut().for_each(|value| *value /= BATCH_SIZE as f32);
            gradient
        };
        let inputs: Vec<_> = batch.iter().map(|(cube, _)| cube).collect();
        self.gradient_backend.compute_gradient(
            &self.state.parameters,
            &inputs,
            &compute_output_gradient,
            &mut self.gradient,
        )?;
        self.recipe.learning_rate = self.peak_learning_rate * ((1.0 - progress) / DECAY_FRACTION).min(1.0);
        update_parameters(&self.recipe, &mut self.state, &self.gradient)?;
        Ok([0, 1, 2, 3].map(|term| {
            losses.iter().filter_map(OnceLock::get).map(|terms| terms[term]).sum::<f32>() / BATCH_SIZE as f32
        }))
    }
}
