//! Option groups that several commands share, and their value parsers.

use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use clap::ValueEnum;

use crate::archive::{self, Archive, Location, RequestPolicy};
use crate::detect::{FitMode, Suppression};
use crate::error::{Classify, ErrorKind, Result, ensure};
use crate::model::Model;
use crate::nn::Device;
use crate::pipeline::{Count, FittedModels, RunInputs, RunRequest, SettingsOverrides, Shard};
use crate::runtime::limits;
use crate::structure::StructureFormat;

/// The exit status of a command that finished although some entries failed.
pub const PARTIAL_FAILURE_STATUS: u8 = 3;

#[derive(clap::Args)]
pub struct ScreeningArgs {
    /// The results directory
    #[arg(short = 'o', long = "output", value_name = "DIR", default_value = "results")]
    pub output_directory: PathBuf,
    /// The format of the placed models, which come with a ChimeraX script
    #[arg(long = "structures", value_name = "FORMAT", default_value = "cif", ignore_case = true)]
    structure_format: StructureOutput,
    /// Also save the network's occupancy grid of each map, as MRC
    #[arg(long = "save-occupancy")]
    save_occupancy: bool,
    /// Print a line of JSON on standard output for each finished entry, with its verdict and detections
    #[arg(long = "json")]
    pub json: bool,
    /// Print only failures and warnings
    #[arg(short = 'q', long = "quiet")]
    pub quiet: bool,
    #[command(flatten, next_help_heading = "Detection (the results directory stores these)")]
    detection: DetectionArgs,
    #[command(flatten, next_help_heading = "Resources")]
    pub resources: ResourceArgs,
    #[command(flatten, next_help_heading = "Fetching")]
    pub fetching: FetchArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum StructureOutput {
    Cif,
    Pdb,
    None,
}

#[derive(clap::Args)]
struct DetectionArgs {
    /// A safetensors model, a CrAI checkpoint (.pth) or "bundled" [default: the directory's, or else the bundled one]
    #[arg(long = "model", value_name = "FILE")]
    model: Option<PathBuf>,
    /// Accept the N best candidates regardless of their scores, or N of a kind, as in fv=2,vhh=1; "truth" takes N from
    /// the entry's structure
    #[arg(long = "count", value_name = "N|KIND=N|truth")]
    count: Option<Count>,
    /// Accept scores over X instead of the model's threshold; stored results are updated without running the network
    #[arg(long = "threshold", value_name = "X", value_parser = parse_threshold)]
    threshold: Option<f32>,
    /// Use the network's poses and threshold, without fitting
    #[arg(long = "no-fit")]
    no_fit: bool,
    /// Density below X counts as solvent
    #[arg(long = "min-level", value_name = "X", allow_negative_numbers = true, value_parser = parse_finite)]
    min_level: Option<f32>,
    /// Crop 25 Å around the entry's structure first, as the paper's benchmark does
    #[arg(long = "crop-to-structure")]
    crop_to_structure: bool,
    /// The method of non-maximum suppression [default: persistence]
    #[arg(long = "suppression", value_name = "METHOD")]
    suppression: Option<SuppressionArg>,
    /// Screen these entries again, and allow a change of model or settings; omitted options keep their stored values
    #[arg(long = "rescreen")]
    rescreen: bool,
    /// With --rescreen, omitted settings return to their defaults; the model stays
    #[arg(long = "reset-settings", requires = "rescreen")]
    reset_settings: bool,
}

#[derive(clap::Args)]
pub struct ResourceArgs {
    /// auto, cpu, cuda or cuda:N
    #[arg(long = "device", default_value = "auto")]
    device: Device,
    /// Cores to compute on [default: all that the cgroup or the Slurm job allows]
    #[arg(long = "threads", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    thread_count: Option<u16>,
    /// The budget for maps in flight, such as 8G [default: 3/4 of what the machine, cgroup or Slurm job allows]
    #[arg(long = "memory", value_name = "SIZE", value_parser = parse_memory_size)]
    memory_bytes: Option<u64>,
    /// Process only shard I of N; all shards may write to one directory
    #[arg(long = "shard", value_name = "I/N")]
    pub shard: Option<Shard>,
}

#[derive(clap::Args)]
pub struct FetchArgs {
    /// Store downloads here, and reuse them while they are current
    #[arg(long = "cache", value_name = "DIR")]
    cache_directory: Option<PathBuf>,
    /// EMDB's archive, or the directory of a local mirror [default: the last sweep's, or EBI's]
    #[arg(long = "emdb-url", value_name = "ROOT")]
    emdb_url: Option<Location>,
    /// EMDB's API [default: the last sweep's, or EBI's]
    #[arg(long = "emdb-api-url", value_name = "ROOT")]
    emdb_api_url: Option<Location>,
    /// A URL or path of PDB entries, with {id} or {extended_id} and, for a divided tree, {h} [default: the last
    /// sweep's, or RCSB's]
    #[arg(long = "pdb-url", value_name = "TEMPLATE", value_parser = parse_pdb_template)]
    pdb_url: Option<String>,
    /// Do not fetch the fitted models of EMDB entries, which give the truth tables
    #[arg(long = "no-fitted-models")]
    no_fitted_models: bool,
    /// Connections to each host
    #[arg(long = "connections", value_name = "N", default_value = "4")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=256))]
    connection_count: u16,
    /// Retries of a request after a transient error
    #[arg(long = "retries", value_name = "N", default_value = "6")]
    retry_count: u32,
    /// The longest time without data from a server; there is no limit on the total time
    #[arg(long = "stall-timeout", value_name = "SECONDS", default_value = "60", value_parser = parse_seconds)]
    read_timeout: Duration,
}

impl ScreeningArgs {
    /// Applies `--threads` and `--quiet` to the process. It must precede any use of rayon.
    pub fn configure_process(&self) -> Result<()> {
        if self.quiet && log::max_level() == log::LevelFilter::Info {
            log::set_max_level(log::LevelFilter::Warn);
        }
        let thread_count = self.resources.thread_count.map_or_else(limits::get_default_thread_count, usize::from);
        let result = rayon::ThreadPoolBuilder::new().num_threads(thread_count).build_global();
        result
            .or_kind(ErrorKind::InvalidArgument, || format!("failed to start {thread_count} threads; lower --threads"))
    }

    pub fn create_request(&self, inputs: RunInputs) -> Result<RunRequest> {
        let ScreeningArgs { detection, resources, fetching, .. } = self;
        Ok(RunRequest {
            inputs,
            output_directory: self.output_directory.clone(),
            model: detection.model.as_deref().map(load_model).transpose()?,
            settings: SettingsOverrides {
                reset: detection.reset_settings,
                count: detection.count,
                fit: detection.no_fit.then_some(FitMode::Off),
                suppression: detection.suppression.map(Suppression::from),
                min_level: detection.min_level,
                crop_to_structure: detection.crop_to_structure.then_some(true),
                threshold: detection.threshold,
            },
            rescreen: detection.rescreen,
            shard: resources.shard.unwrap_or(Shard::ALL),
            device: resources.device,
            thread_count: None,
            memory_bytes: resources.memory_bytes,
            structure_format: match self.structure_format {
                StructureOutput::Cif => Some(StructureFormat::Cif),
                StructureOutput::Pdb => Some(StructureFormat::Pdb),
                StructureOutput::None => None,
            },
            save_occupancy: self.save_occupancy,
            archive: fetching.apply_to(archive::ArchiveConfig::for_directory(&self.output_directory)?),
            fitted_models: fetching.get_fitted_models(),
        })
    }
}

impl FetchArgs {
    pub fn get_fitted_models(&self) -> FittedModels {
        if self.no_fitted_models { FittedModels::Ignore } else { FittedModels::Fetch }
    }

    pub fn create_archive(&self) -> Result<Archive> {
        Archive::new(self.apply_to(archive::ArchiveConfig::default()))
    }

    pub fn apply_to(&self, default: archive::ArchiveConfig) -> archive::ArchiveConfig {
        archive::ArchiveConfig {
            emdb_root: self.emdb_url.clone().unwrap_or(default.emdb_root),
            emdb_api_root: self.emdb_api_url.clone().unwrap_or(default.emdb_api_root),
            pdb_template: self.pdb_url.clone().unwrap_or(default.pdb_template),
            cache_directory: self.cache_directory.clone(),
            policy: RequestPolicy {
                max_connections_per_host: self.connection_count.into(),
                max_retries: self.retry_count,
                read_timeout: self.read_timeout,
            },
        }
    }
}

/// Loads the model file at `path`, or the bundled model if `path` is `bundled`.
pub fn load_model(path: &Path) -> Result<Model> {
    if path == Path::new("bundled") { Ok(Model::bundled()) } else { Model::load(path) }
}

fn parse_finite(text: &str) -> Result<f32> {
    let number = text.parse().ok().filter(|number: &f32| number.is_finite());
    number.or_kind(ErrorKind::InvalidArgument, || "expected a finite number")
}

fn parse_threshold(text: &str) -> Result<f32> {
    let number = text.parse().ok().filter(|number| (0.0..=1.0).contains(number));
    number.or_kind(ErrorKind::InvalidArgument, || "expected a score from 0 to 1")
}

fn parse_seconds(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).or_kind(ErrorKind::InvalidArgument, || "expected 0.01 to 86400 seconds")
}

fn parse_memory_size(text: &str) -> Result<u64> {
    let size = text.parse::<ByteSize>().ok();
    let bytes = size.or_kind(ErrorKind::InvalidArgument, || "expected a size such as 500M, 8G or 8GiB")?.as_u64();
    ensure!(bytes >= 1_000_000, InvalidArgument, "that is only {bytes} bytes; add a unit, as in 500M or 8G");
    Ok(bytes)
}

fn parse_pdb_template(text: &str) -> Result<String> {
    archive::check_pdb_template(text).map(|()| text.to_owned())
}

/// The values of `--suppression`.
#[derive(Clone, Copy, clap::ValueEnum)]
enum SuppressionArg {
    /// Rank each peak by its height above the saddle to a higher peak
    Persistence,
    /// Take the maximum, suppress the 7³ cells around it, and repeat
    Plain,
}

impl From<SuppressionArg> for Suppression {
    fn from(argument: SuppressionArg) -> Suppression {
        match argument {
            SuppressionArg::Persistence => Suppression::Persistence,
            SuppressionArg::Plain => Suppression::Plain,
        }
    }
}
