//! The command line.

mod ablate;
mod arguments;
mod compact;
mod compare;
mod compete;
pub mod console;
mod curate;
mod dataset;
mod devices;
mod hints;
mod progress;
mod report;
mod rollback;
mod run;
mod score;
pub mod signals;
mod simulate;
mod slurm;
mod status;
mod summary;
mod sweep;
mod templates;
mod train;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::error::Result;

const USAGE_ERROR_STATUS: u8 = 2;
const EXIT_STATUSES: &str =
    "Exit status: 0 all done, 1 could not run or stopped early, 2 usage error, 3 finished but some entries failed.";

#[derive(Parser)]
#[command(version, about, after_help = EXIT_STATUSES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Also print retries and stage times
    #[arg(short, long, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Screen manifests, map files, directories of maps or EMDB ids
    Run(run::Args),
    /// List EMDB, and screen what is new or changed
    Sweep(sweep::Args),
    /// Submit a run or a sweep as a Slurm job array
    Slurm(slurm::Args),
    /// Merge a directory's table parts, drop outdated rows, and score
    Compact(score::Args),
    /// Benchmark a directory's detections against deposited structures
    Score(score::Args),
    /// Find which of a directory's antibodies compete for an antigen, and bin them by epitope
    Compete(compete::Args),
    /// Write a directory's results as one HTML page
    Report(report::Args),
    /// Show a directory's last sweep, backlog and failures, with an exit status for monitors
    Status(status::Args),
    /// List the detections that differ between two directories, or between two models in one
    Compare(compare::Args),
    /// Return a directory to its previous model or settings, and their results
    Rollback(rollback::Args),
    /// Import a curator's verdicts on detections
    Curate(curate::Args),
    /// List the backends, check each against the reference, and time it
    Devices(devices::Args),
    /// Build a training set of experimental maps, from a SAbDab summary or a manifest
    Dataset(dataset::Args),
    /// Make maps from structures, with their truth and a manifest
    Simulate(simulate::Args),
    /// Train a network on simulated maps, a dataset or both
    Train(train::Args),
    /// Train the CrAI paper's network with each of its ablations, and compare them
    Ablate(ablate::Args),
    /// Compute the antibody templates, or that of a custom class, from structures
    Templates(templates::Args),
}

impl Command {
    fn run(self, program: &Path) -> Result<ExitCode> {
        match self {
            Command::Run(args) => run::run(args),
            Command::Sweep(args) => sweep::run(args),
            Command::Slurm(args) => slurm::run(args, program).map(|()| ExitCode::SUCCESS),
            Command::Compact(args) => compact::run(args).map(|()| ExitCode::SUCCESS),
            Command::Score(args) => score::run(args).map(|()| ExitCode::SUCCESS),
            Command::Compete(args) => compete::run(args).map(|()| ExitCode::SUCCESS),
            Command::Report(args) => report::run(args).map(|()| ExitCode::SUCCESS),
            Command::Status(args) => status::run(args),
            Command::Compare(args) => compare::run(args).map(|()| ExitCode::SUCCESS),
            Command::Rollback(args) => rollback::run(args).map(|()| ExitCode::SUCCESS),
            Command::Curate(args) => curate::run(args).map(|()| ExitCode::SUCCESS),
            Command::Devices(args) => devices::run(args).map(|()| ExitCode::SUCCESS),
            Command::Dataset(args) => dataset::run(args),
            Command::Simulate(args) => simulate::run(args).map(|()| ExitCode::SUCCESS),
            Command::Train(args) => train::run(args).map(|()| ExitCode::SUCCESS),
            Command::Ablate(args) => ablate::run(args).map(|()| ExitCode::SUCCESS),
            Command::Templates(args) => templates::run(args).map(|()| ExitCode::SUCCESS),
        }
    }
}

/// Runs the command that `arguments` name. The first is the path of the program, which Slurm scripts call.
pub fn run_command(arguments: &[OsString]) -> ExitCode {
    let cli = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        // A usage error quotes the argument, which may be a URL with credentials.
        Err(error) if error.use_stderr() => {
            console::log_line(error.render().to_string().trim_end());
            return ExitCode::from(USAGE_ERROR_STATUS);
        }
        Err(help) => help.exit(),
    };
    console::install_logger(if cli.verbose { log::LevelFilter::Debug } else { log::LevelFilter::Info });
    signals::ignore_file_size_signal().and_then(|()| cli.command.run(Path::new(&arguments[0]))).unwrap_or_else(
        |error| {
            let hint = hints::get_error_hint(&error).map_or(String::new(), |hint| format!("; {hint}"));
            log::error!("{error}{hint}");
            ExitCode::FAILURE
        },
    )
}
