//! `run`: screens the maps that the inputs name.

mod json_lines;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use json_lines::JsonObserver;

use super::arguments::{PARTIAL_FAILURE_STATUS, ScreeningArgs};
use super::console::format_count;
use super::progress::TerminalObserver;
use super::signals::SignalHandlers;
use crate::error::{Classify, ErrorKind, Result, bail};
use crate::manifest::{self, ExclusionReason, ScanFilter};
use crate::pipeline::{RunInputs, RunObserver, run_pipeline};

#[derive(clap::Args)]
pub struct Args {
    /// Manifests, map files, directories of maps, URLs or EMDB ids
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<String>,
    /// For a single map: its reference structure, as a path, a URL or PDB ids
    #[arg(long = "structure", value_name = "STRUCTURE")]
    structure: Option<String>,
    /// For a single map: its voxel size in Å, which overrides the header
    #[arg(long = "voxel-size", value_name = "SIZE", value_parser = parse_voxel_size)]
    voxel_size: Option<f64>,
    /// In directories, screen the maps that match this pattern instead of the automatic selection; may be repeated
    #[arg(long = "include", value_name = "PATTERN")]
    include_patterns: Vec<String>,
    /// In directories, leave out the maps that match this pattern; may be repeated
    #[arg(long = "exclude", value_name = "PATTERN")]
    exclude_patterns: Vec<String>,
    /// A model of an antibody to place at the detections, for entries that name none; may be repeated
    #[arg(long = "antibody-model", value_name = "FILE", value_parser = parse_model_path)]
    antibody_models: Vec<PathBuf>,
    /// A model of the antigen to dock, for entries that name none
    #[arg(long = "antigen-model", value_name = "FILE", value_parser = parse_model_path)]
    antigen_model: Option<PathBuf>,
    #[command(flatten)]
    pub(super) screening: ScreeningArgs,
}

impl Args {
    /// Reads the inputs, and applies `--structure` and `--voxel-size`.
    pub(super) fn read_inputs(&self) -> Result<RunInputs> {
        let filter = ScanFilter::new(&self.include_patterns, &self.exclude_patterns)?;
        let mut inputs =
            manifest::read_filtered_inputs(&self.inputs, &filter, self.screening.fetching.create_archive()?.config())?;
        report_exclusions(&inputs.excluded_paths);
        if self.structure.is_some() || self.voxel_size.is_some() {
            let entry_count = inputs.entries.len();
            let [entry] = inputs.entries.as_mut_slice() else {
                bail!(
                    InvalidArgument,
                    "--structure and --voxel-size apply to a single map, and the inputs name {entry_count}; use a \
                     manifest with `structure` and `voxel_size` columns"
                );
            };
            entry.voxel_size = self.voxel_size.or(entry.voxel_size);
            if let Some(structure) = &self.structure {
                entry.structures = manifest::parse_structures(structure)?;
            }
        }
        for entry in &mut inputs.entries {
            if entry.antibody_models.is_empty() {
                entry.antibody_models.clone_from(&self.antibody_models);
            }
            entry.antigen_model = entry.antigen_model.take().or_else(|| self.antigen_model.clone());
        }
        Ok(RunInputs::Entries(inputs))
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    args.screening.configure_process()?;
    screen_inputs(&args.screening, args.read_inputs()?)
}

/// Runs the pipeline with progress output and signal handling, prints the summary, and returns the exit status.
pub(super) fn screen_inputs(screening: &ScreeningArgs, inputs: RunInputs) -> Result<ExitCode> {
    let request = screening.create_request(inputs)?;
    let (signals, observer) = (SignalHandlers::install_handlers()?, TerminalObserver::new(&screening.output_directory));
    let json_observer = screening.json.then(|| JsonObserver::new(&observer));
    let outer_observer = json_observer.as_ref().map_or(&observer as &dyn RunObserver, |json_observer| json_observer);
    let result = run_pipeline(request, outer_observer, signals.get_token());
    let json_result = json_observer.map(|json_observer| json_observer.finish(&screening.output_directory));
    let printer = observer.finish();
    if let Ok(summary) = &result {
        printer.print_summary(summary);
    }
    if signals.is_received() && result.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Cancelled) {
        super::console::log_line("Interrupted. Finished entries are stored, and the same command resumes.");
        signals.reraise_signal()?;
    }
    let summary = result?;
    json_result.transpose()?;
    Ok(if summary.failed_count > 0 { ExitCode::from(PARTIAL_FAILURE_STATUS) } else { ExitCode::SUCCESS })
}

/// Logs one line for each reason, and with `--verbose` one for each file.
fn report_exclusions(exclusions: &[(String, ExclusionReason)]) {
    let mut ids_by_reason: BTreeMap<ExclusionReason, Vec<&str>> = BTreeMap::new();
    exclusions.iter().for_each(|(id, reason)| ids_by_reason.entry(*reason).or_default().push(id));
    for (reason, ids) in ids_by_reason {
        let (singular, plural) = match reason {
            ExclusionReason::NotFullMap => ("half map, mask or image stack", "half maps, masks and image stacks"),
            ExclusionReason::Superseded => {
                ("earlier iteration or unsharpened map", "earlier iterations and unsharpened maps")
            }
            ExclusionReason::AuxiliaryJobFile => ("auxiliary file of a job", "auxiliary files of jobs"),
            ExclusionReason::Duplicate => ("link to another map", "links to other maps"),
            ExclusionReason::Pattern => ("map by --include or --exclude", "maps by --include or --exclude"),
        };
        let count = format_count(ids.len(), singular, plural);
        log::info!("Left out {count}, such as {}; to screen one, name its file.", ids[0]);
        ids.iter().for_each(|id| log::debug!("left out {id}"));
    }
}

fn parse_model_path(text: &str) -> std::io::Result<PathBuf> {
    std::fs::metadata(text)?;
    std::path::absolute(text)
}

fn parse_voxel_size(text: &str) -> Result<f64> {
    let size = text.parse().ok().filter(|size: &f64| size.is_finite() && *size > 0.0);
    size.or_kind(ErrorKind::InvalidArgument, || "expected a positive number of Å")
}
