//! `crai-batch dataset`.

use std::path::PathBuf;
use std::process::ExitCode;

use super::arguments::{FetchArgs, PARTIAL_FAILURE_STATUS};
use super::console::log_line;
use super::simulate::parse_in_range;
use crate::dataset::{BuildProgress, DatasetOptions, DatasetSummary, ExclusionReason, SplitMethod, build_dataset};
use crate::error::Result;
use crate::pipeline::FittedModels;

#[derive(clap::Args)]
pub struct Args {
    /// SAbDab summaries (the old TSV or SAbDab2's CSV) or manifests
    #[arg(required = true, value_name = "TABLE")]
    tables: Vec<PathBuf>,
    /// The dataset directory; systems that it already holds are not fetched again
    #[arg(short = 'o', long = "output", value_name = "DIR", default_value = "dataset")]
    output_directory: PathBuf,
    /// A table of antibody poses, which labels the manifest entries that it names
    #[arg(long = "poses", value_name = "TABLE")]
    pose_table: Option<PathBuf>,
    /// Exclude maps of a worse resolution
    #[arg(long = "max-resolution", value_name = "Å", default_value = "10", value_parser = parse_in_range(1.0..=50.0))]
    max_resolution: f64,
    /// How systems are assigned to the training, validation and test splits
    #[arg(long = "split", value_name = "METHOD", default_value = "random")]
    split_method: SplitMethodArg,
    /// The same seed gives the same random split
    #[arg(long = "seed", default_value = "0")]
    seed: u64,
    #[command(flatten, next_help_heading = "Fetching")]
    fetching: FetchArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum SplitMethodArg {
    /// At random, stratified by Fab and nanobody systems
    Random,
    /// The oldest systems for training, and the newest for the test
    Date,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let options = DatasetOptions {
        tables: args.tables,
        output_directory: args.output_directory,
        pose_table: args.pose_table,
        max_resolution: args.max_resolution,
        split_method: match args.split_method {
            SplitMethodArg::Random => SplitMethod::Random,
            SplitMethodArg::Date => SplitMethod::Date,
        },
        seed: args.seed,
        fetches_fitted_models: args.fetching.get_fitted_models() == FittedModels::Fetch,
    };
    let DatasetSummary { split_counts: [train, validation, test], excluded } =
        build_dataset(&options, &args.fetching.create_archive()?, &print_progress)?;
    let failed_count = excluded.iter().filter(|(_, reason)| matches!(reason, ExclusionReason::Failed(_))).count();
    log_line(format_args!("Systems: {train} for training, {validation} for validation, {test} for the test."));
    if !excluded.is_empty() {
        let (unusable_count, table) = (excluded.len() - failed_count, options.output_directory.join("absent.csv"));
        log_line(format_args!(
            "{unusable_count} left out and {failed_count} failed; {} has the reasons.",
            table.display()
        ));
    }
    if failed_count == 0 {
        return Ok(ExitCode::SUCCESS);
    }
    log_line("The same command retries the failed systems.");
    Ok(ExitCode::from(PARTIAL_FAILURE_STATUS))
}

fn print_progress(BuildProgress { completed_count, total_count, id, outcome }: BuildProgress) {
    let description = match outcome {
        Ok(antibody_count) => format!("antibodies: {antibody_count}"),
        Err(reason) => format!("{}: {}", reason.get_status(), reason.get_message()),
    };
    log_line(format_args!("[{completed_count}/{total_count}] {id}: {description}"));
}
