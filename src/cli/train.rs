//! `crai-batch train`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::value_parser;
use indicatif::HumanDuration;

use super::arguments::load_model;
use super::console::{format_count, log_line};
use super::signals::SignalHandlers;
use super::simulate::parse_in_range;
use crate::error::Result;
use crate::model::{Family, TwistAxis};
use crate::nn::Device;
use crate::template::TemplateSet;
use crate::train::backend::BackendOptions;
use crate::train::checkpoint::{BEST_MODEL_FILE, MODEL_FILE};
use crate::train::curves::{CurvePoint, DetectionMetrics, compute_mean, group_by_validation};
use crate::train::evaluation::DetectionCounts;
use crate::train::recipe::{Precision, Recipe};
use crate::train::samples::DataOptions;
use crate::train::verifier::{CalibrationReport, DEFAULT_FALSE_DETECTION_RATE};
use crate::train::{
    ModelComparison, RecipeOverrides, TrainingEvent, TrainingOptions, TrainingOutcome, VerifierOptions, run_training,
    run_verifier_training,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    data: DataArgs,
    /// The directory for model.safetensors, the curves and the checkpoint; the same command resumes there
    #[arg(short = 'o', long = "output", value_name = "DIR", default_value = "trained")]
    output_directory: PathBuf,
    /// The network, with its loss and optimiser [default: compact, or that of --from]
    #[arg(long = "network", value_name = "NETWORK", conflicts_with = "initial_model")]
    family: Option<FamilyArg>,
    /// Fine-tune a model file, a CrAI checkpoint, or `bundled`
    #[arg(long = "from", value_name = "MODEL")]
    initial_model: Option<PathBuf>,
    /// Detect the classes of this output of `templates` [default: antibodies, or the classes of --from]
    #[arg(long = "templates", value_name = "FILE")]
    templates: Option<PathBuf>,
    /// With --from, re-estimate the batch normalisation statistics; for a long training on varied data
    #[arg(long = "update-statistics", requires = "initial_model")]
    updates_statistics: bool,
    /// The model's name in results [default: the directory's name]
    #[arg(long = "name", value_name = "NAME")]
    model_name: Option<String>,
    /// The most validation maps for fitting the thresholds after the last step; 0 keeps the thresholds
    #[arg(long = "calibration-maps", value_name = "N", default_value = "2000")]
    calibration_map_count: u16,
    /// The weight of the Sinkhorn term in the published network's loss; 0 omits the term [default: 1]
    #[arg(long = "transport", value_name = "WEIGHT", value_parser = parse_in_range(0.0..=1000.0))]
    transport_weight: Option<f64>,
    /// The template axis about which a new published network decomposes rotations [default: z]
    #[arg(long = "twist-axis", value_name = "AXIS")]
    twist_axis: Option<TwistAxisArg>,
    #[command(flatten)]
    schedule: ScheduleArgs,
    #[command(flatten)]
    verifier: VerifierArgs,
}

#[derive(clap::Args)]
struct VerifierArgs {
    /// The verifier's steps; 0 trains none [default: a quarter of --steps; 0 under 1000 steps, or when fine-tuning]
    #[arg(long = "verifier-steps", value_name = "N", value_parser = value_parser!(u32).range(0..=10_000_000))]
    verifier_step_count: Option<u32>,
    /// The samples from which the verifier's examples are generated [default: 20 for every 3 of its steps]
    #[arg(long = "verifier-samples", value_name = "N", value_parser = value_parser!(u32).range(1..=100_000_000))]
    verifier_sample_count: Option<u32>,
    /// Keep the proposal network of --from, and only train and calibrate the verifier [default: 6000 verifier steps]
    #[arg(long = "verifier-only", requires = "initial_model", conflicts_with_all = ["step_count", "templates"])]
    is_verifier_only: bool,
    /// The expected number of false detections per validation map, which sets the verifier's score threshold
    #[arg(long = "false-rate", value_name = "RATE", default_value_t = DEFAULT_FALSE_DETECTION_RATE, value_parser = parse_in_range(1e-6..=1.0))]
    false_detection_rate: f64,
}

/// The options that select training data.
#[derive(Clone, clap::Args)]
pub struct DataArgs {
    /// Simulate maps from these PDB or mmCIF files, or directories of them
    #[arg(long = "structures", value_name = "STRUCTURE", num_args = 1.., required_unless_present = "dataset")]
    structures: Vec<PathBuf>,
    /// Train on a directory that `dataset` built
    #[arg(long = "dataset", value_name = "DIR")]
    dataset: Option<PathBuf>,
    /// With both, the fraction of samples that are simulated
    #[arg(long = "simulated-share", value_name = "FRACTION", default_value = "0.5", value_parser = parse_in_range(0.0..=1.0))]
    simulated_fraction: f64,
}

impl DataArgs {
    pub fn to_options(&self) -> DataOptions {
        let DataArgs { structures, dataset, simulated_fraction } = self.clone();
        DataOptions { structures, dataset, simulated_fraction }
    }
}

/// The options that set the size and the device of a training.
#[derive(clap::Args)]
pub struct ScheduleArgs {
    /// The number of steps [default: 24000, or 250000 for the published network]
    #[arg(long = "steps", value_name = "N", value_parser = value_parser!(u32).range(1..=100_000_000))]
    step_count: Option<u32>,
    /// Samples in each step [default: 16, or 4 for the published network]
    #[arg(long = "batch", value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    batch_size: Option<u16>,
    /// Adam's peak learning rate; Muon's is four times it [default: 0.003, 0.0003 with --from, or 0.0001 for the published network]
    #[arg(long = "rate", value_name = "RATE", value_parser = parse_in_range(0.0..=1.0))]
    learning_rate: Option<f64>,
    /// The edge of a training crop, in 2 Å voxels [default: 48, or full maps for the published network]
    #[arg(long = "side", value_name = "N", value_parser = parse_crop_size)]
    crop_size: Option<usize>,
    /// The crop edge in the first 60% of the steps [default: --side, or else 32 for a new compact network]
    #[arg(long = "first-side", value_name = "N", value_parser = parse_crop_size)]
    first_crop_size: Option<usize>,
    /// The crop edge in the last tenth of the steps and in validation [default: --side, or else 64 for the compact network]
    #[arg(long = "final-side", value_name = "N", value_parser = parse_crop_size)]
    final_crop_size: Option<usize>,
    /// Channels in the first level of a new published network; the other levels keep their proportions [default: 32]
    #[arg(long = "width", value_name = "N", value_parser = value_parser!(u8).range(1..=128))]
    width: Option<u8>,
    /// The floating-point format of activations
    #[arg(long = "precision", default_value = "mixed")]
    precision: PrecisionArg,
    /// On the CPU, the same seed gives the same model on any number of threads
    #[arg(long = "seed", default_value = "0")]
    seed: u64,
    /// Steps between validations and checkpoints [default: 250, or 2500 on a GPU]
    #[arg(long = "validate-every", value_name = "N", value_parser = value_parser!(u32).range(1..))]
    validation_interval: Option<u32>,
    /// The number of validation samples
    #[arg(long = "validation-samples", value_name = "N", default_value = "128", value_parser = value_parser!(u32).range(1..=10_000))]
    validation_sample_count: u32,
    /// The device that runs the steps: cpu, cuda, cuda:N or auto
    #[arg(long = "device", default_value = "cpu")]
    device: Device,
    /// How many times a GPU trains on each sample, under different rotations
    #[arg(long = "sample-reuse", value_name = "N", value_parser = value_parser!(u32).range(1..=24))]
    sample_reuse: Option<u32>,
    /// The number of CPU threads [default: all that the cgroup or the Slurm job allows]
    #[arg(long = "threads", value_name = "N", value_parser = value_parser!(u16).range(1..=4096))]
    thread_count: Option<u16>,
}

impl ScheduleArgs {
    pub fn to_options(&self, data: &DataArgs, output_directory: &Path) -> TrainingOptions {
        TrainingOptions {
            overrides: RecipeOverrides {
                step_count: self.step_count,
                batch_size: self.batch_size.map(usize::from),
                learning_rate: self.learning_rate,
                crop_size: self.crop_size,
                first_crop_size: self.first_crop_size,
                final_crop_size: self.final_crop_size,
                width: self.width.map(usize::from),
                precision: match self.precision {
                    PrecisionArg::Mixed => Precision::Mixed,
                    PrecisionArg::F32 => Precision::F32,
                },
                seed: self.seed,
                ..RecipeOverrides::default()
            },
            backend: BackendOptions { device: self.device, sample_reuse: self.sample_reuse },
            validation_interval: self.validation_interval,
            validation_sample_count: self.validation_sample_count,
            thread_count: self.thread_count.map(usize::from),
            ..TrainingOptions::new(data.to_options(), output_directory.to_owned())
        }
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum FamilyArg {
    /// The small default network
    Compact,
    /// The CrAI paper's U-Net
    Published,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum TwistAxisArg {
    Z,
    Y,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum PrecisionArg {
    /// Activations in bf16 where the device supports it; weights and sums in f32
    Mixed,
    /// All values in f32
    F32,
}

fn parse_crop_size(text: &str) -> Result<usize, &'static str> {
    let is_valid = |size: &usize| (16..=256).contains(size) && size.is_multiple_of(8);
    text.parse().ok().filter(is_valid).ok_or("expected a multiple of 8 from 16 to 256")
}

pub fn run(args: Args) -> Result<()> {
    let mut options = TrainingOptions {
        model_name: args.model_name,
        family: match args.family {
            None | Some(FamilyArg::Compact) => Family::Compact,
            Some(FamilyArg::Published) => Family::Published,
        },
        initial_model: args.initial_model.as_deref().map(load_model).transpose()?,
        templates: args.templates.as_deref().map(TemplateSet::load).transpose()?,
        verifier: VerifierOptions {
            step_count: args.verifier.verifier_step_count,
            sample_count: args.verifier.verifier_sample_count,
            false_detection_rate: args.verifier.false_detection_rate,
        },
        updates_statistics: args.updates_statistics,
        calibration_map_count: args.calibration_map_count.into(),
        ..args.schedule.to_options(&args.data, &args.output_directory)
    };
    options.overrides.transport_weight = args.transport_weight;
    options.overrides.twist_axis = args.twist_axis.map(|axis| match axis {
        TwistAxisArg::Z => TwistAxis::Z,
        TwistAxisArg::Y => TwistAxis::Y,
    });

    let signals = SignalHandlers::install_handlers()?;
    if args.verifier.is_verifier_only {
        let model_path = run_verifier_training(&options, &print_event, signals.get_token());
        signals.reraise_signal()?;
        print_model_path(&model_path?);
        return Ok(());
    }
    match run_training(&options, &print_event, signals.get_token())? {
        TrainingOutcome::AlreadyComplete { model_path, step } => {
            log_line(format_args!("{} already has {step} steps; raise --steps to continue", model_path.display()));
        }
        TrainingOutcome::Cancelled { step } => {
            log_line(format_args!("stopped after step {step}; the same command resumes"))
        }
        TrainingOutcome::Completed { recommended_model, comparisons } => {
            comparisons.iter().for_each(print_comparison);
            match recommended_model {
                Some(path) => print_model_path(&path),
                None => {
                    log_line("no fine-tuned model validates better than the initial one; keep using the initial model")
                }
            }
        }
    }
    signals.reraise_signal()
}

fn print_model_path(path: &Path) {
    log_line(format_args!("the model is {}; give it to `run --model`", path.display()));
}

pub fn print_event(event: TrainingEvent) {
    match event {
        TrainingEvent::Started { step, step_count, backend_name, thread_count } => {
            let threads = format_count(thread_count, "thread", "threads");
            log_line(format_args!("training from step {step} of {step_count} on {backend_name}, {threads}"));
        }
        TrainingEvent::Validated { curves, recipe } => log_line(format_progress(curves, recipe)),
        TrainingEvent::Calibrating { max_map_count } => {
            let maps = format_count(max_map_count, "validation map", "validation maps");
            log_line(format_args!("fitting the thresholds to at most {maps}"));
        }
        TrainingEvent::CalibrationSkipped => {
            log_line("too few true or false candidates, so a threshold is unchanged; raise --calibration-maps")
        }
        TrainingEvent::VerifierCalibrated { report } => log_line(format_calibration_report(&report)),
    }
}

fn format_calibration_report(report: &CalibrationReport) -> String {
    format!(
        "in {} validation maps with {} targets: {} proposed, {} found, {} within 20°, {} false; \
         {} of {} mirrored targets accepted",
        report.map_count,
        report.antibody_count,
        report.proposed_count,
        report.found_count,
        report.accurate_count,
        report.false_count,
        report.mirrored_accepted_count,
        report.mirrored_antibody_count,
    )
}

/// Formats the last validation, with the means of the steps since the previous one.
fn format_progress(curves: &[CurvePoint], recipe: &Recipe) -> String {
    let (validation, steps) = group_by_validation(curves).last().expect("the event follows a validation");
    let mut summary = format!("validation loss {:.4}", validation.loss);
    if let DetectionMetrics { accepted_f1: Some(f1), .. } = validation.detection {
        summary += &format!(", F1 {f1:.3}");
    }
    if let DetectionMetrics { distance: Some(distance), angle: Some(angle), .. } = validation.detection {
        summary += &format!(", {distance:.1} Å, {angle:.0}°");
    }
    let step = validation.step;
    let Some((loss, seconds)) = compute_mean(steps, |row| row.loss).zip(compute_mean(steps, |row| row.seconds)) else {
        return format!("step {step}: {summary}");
    };
    let remaining = HumanDuration(Duration::from_secs_f64(seconds * recipe.estimate_remaining_work(step)));
    let throughput = recipe.batch_size as f64 / seconds;
    format!("step {step}: training loss {loss:.4}; {summary}; {throughput:.1} samples/s, {remaining} to go")
}

fn print_comparison(comparison: &ModelComparison) {
    let maps = format_count(comparison.initial.map_count, "validation map", "validation maps");
    let title = format!("{maps}, {}", if comparison.is_simulated { "simulated" } else { "from the dataset" });
    let rows =
        [("initial model", comparison.initial), (BEST_MODEL_FILE, comparison.best), (MODEL_FILE, comparison.last)];
    log_line(format_count_table(&title, rows));
    if comparison.best.get_f1() < comparison.initial.get_f1() {
        log::warn!("{BEST_MODEL_FILE} is less accurate than the initial model on these maps");
    }
}

/// Formats a table with one line for each named row of detection counts.
pub fn format_count_table<'a>(title: &str, rows: impl IntoIterator<Item = (&'a str, DetectionCounts)>) -> String {
    let format_cell = |value: Option<f64>, digits: usize| value.map_or("-".into(), |value| format!("{value:.digits$}"));
    let mut table = format!("{title:<42}{:>7}{:>7}{:>7}{:>7}{:>7}{:>7}", "found", "missed", "false", "F1", "Å", "°");
    for (name, counts) in rows {
        table += &format!(
            "\n  {name:<40}{:>7}{:>7}{:>7}{:>7}{:>7}{:>7}",
            counts.match_count,
            counts.antibody_count - counts.match_count,
            counts.false_positive_count,
            format_cell(counts.get_f1(), 3),
            format_cell(counts.get_mean_distance(), 1),
            format_cell(counts.get_mean_angle(), 0),
        );
    }
    table
}
