//! `sweep`: lists EMDB, and screens the new and changed entries.

use std::process::ExitCode;

use chrono::NaiveDate;

use super::arguments::ScreeningArgs;
use super::console::print_result;
use super::progress::TerminalObserver;
use super::run::screen_inputs;
use crate::error::{Classify, ErrorKind, Result};
use crate::pipeline::{DueReason, RunInputs, SweepAction, SweepOptions, preview_sweep};

#[derive(clap::Args)]
pub struct Args {
    /// Only entries released or updated on this day or later
    #[arg(long = "since", value_name = "YYYY-MM-DD")]
    since: Option<NaiveDate>,
    /// At most N entries, the newest first
    #[arg(long = "limit", value_name = "N")]
    limit: Option<usize>,
    /// Print what would be done, and change nothing
    #[arg(long = "dry-run")]
    dry_run: bool,
    /// Stop retrying an entry after N consecutive failures, until EMDB updates it; outages do not count
    #[arg(long = "max-attempts", value_name = "N", default_value_t = SweepOptions::default().max_attempts)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    max_attempts: u32,
    /// Skip entries whose reported resolution is worse than this
    #[arg(long = "max-resolution", value_name = "ANGSTROM", value_parser = parse_resolution)]
    #[arg(default_value_t = SweepOptions::default().max_resolution_angstrom)]
    max_resolution_angstrom: f64,
    /// Ignore the MD5 checksums in EMDB's holdings file, and compare the server's versions instead
    #[arg(long = "no-checksums")]
    no_checksums: bool,
    #[command(flatten)]
    pub(super) screening: ScreeningArgs,
}

impl Args {
    pub(super) fn get_inputs(&self) -> RunInputs {
        RunInputs::Sweep(SweepOptions {
            since: self.since,
            limit: self.limit,
            max_attempts: self.max_attempts,
            max_resolution_angstrom: self.max_resolution_angstrom,
            use_checksums: !self.no_checksums,
        })
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    args.screening.configure_process()?;
    if !args.dry_run {
        return screen_inputs(&args.screening, args.get_inputs());
    }
    let request = args.screening.create_request(args.get_inputs())?;
    let actions = preview_sweep(request, &TerminalObserver::new(&args.screening.output_directory))?;
    print_result(
        &actions.into_iter().map(|(id, action)| format!("{id}\t{}\n", format_action(action))).collect::<String>(),
    )?;
    Ok(ExitCode::SUCCESS)
}

fn parse_resolution(text: &str) -> Result<f64> {
    let resolution = text.parse().ok().filter(|&resolution: &f64| resolution > 0.0);
    resolution.or_kind(ErrorKind::InvalidArgument, || "expected a positive number of Å")
}

/// Scripts depend on these spellings.
fn format_action(action: SweepAction) -> String {
    match action {
        SweepAction::Screen(DueReason::New) => "new".into(),
        SweepAction::Screen(DueReason::Updated) => "updated".into(),
        SweepAction::Screen(DueReason::Rescreen) => "rescreen".into(),
        SweepAction::Screen(DueReason::Retry) => "retry".into(),
        SweepAction::Screen(DueReason::Check) => "check".into(),
        SweepAction::Skip(reason) => format!("skip\t{}", reason.get_cause()),
        SweepAction::MarkObsolete => "obsolete".into(),
    }
}
