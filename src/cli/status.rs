//! `status`: prints the state of a results directory, with an exit status for monitors.

use std::path::PathBuf;
use std::process::ExitCode;

use chrono::TimeDelta;

use super::console::{format_count, print_result};
use crate::error::{Classify, ErrorKind, Result};
use crate::pipeline::SweepOptions;
use crate::pipeline::history::{DirectoryStatus, StatusLimits, read_status};
use crate::store::{EntryStatus, ResultStore};

const UNHEALTHY_STATUS: u8 = 3;
const MAX_LISTED_ID_COUNT: usize = 10;

#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 0 healthy, 1 the directory cannot be read, 3 a sweep is overdue or entries are stuck."
)]
pub struct Args {
    /// The output directory of `run` or `sweep`
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Print one JSON object
    #[arg(long = "json")]
    json: bool,
    /// A sweep is overdue if none has finished for this long [default: 50, if a sweep is recorded]
    #[arg(long = "max-age", value_name = "HOURS")]
    max_age_hours: Option<u32>,
    /// An entry is stuck after N consecutive failures
    #[arg(long = "max-attempts", value_name = "N", default_value_t = SweepOptions::default().max_attempts)]
    max_attempts: u32,
    /// Tolerate N stuck entries
    #[arg(long = "max-stuck", value_name = "N", default_value_t = 0)]
    max_stuck_count: usize,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let limits = StatusLimits {
        max_sweep_age: args.max_age_hours.map(|hours| TimeDelta::hours(hours.into())),
        max_attempts: args.max_attempts,
        max_stuck_count: args.max_stuck_count,
    };
    let status = read_status(&ResultStore::open_existing(&args.directory)?, &limits)?;
    let text = match args.json {
        true => serde_json::to_string(&status).or_kind(ErrorKind::Internal, || "cannot serialize the status")?,
        false => format_status(&status),
    };
    print_result(&format!("{text}\n"))?;
    Ok(if status.is_healthy { ExitCode::SUCCESS } else { ExitCode::from(UNHEALTHY_STATUS) })
}

fn format_status(status: &DirectoryStatus) -> String {
    let join_items = |items: Vec<String>| if items.is_empty() { "none".to_owned() } else { items.join(", ") };
    let format_entries = |count| format_count(count, "entry", "entries");
    let last_sweep = status
        .last_successful_sweep
        .map_or("none".to_owned(), |time| format!("{time:.19} UTC", time = time.naive_utc().to_string()));
    let mut stuck_ids: Vec<String> = status.stuck_ids.iter().take(MAX_LISTED_ID_COUNT).cloned().collect();
    let unlisted_count = status.stuck_ids.len() - stuck_ids.len();
    stuck_ids.extend((unlisted_count > 0).then(|| format!("and {unlisted_count} more")));
    let stuck_advice =
        if stuck_ids.is_empty() { "" } else { " (entries.error or retry_error has the reason; `run ID` retries one)" };
    let status_counts =
        EntryStatus::ALL.iter().map(|kind| format!("{} {}", status.status_counts[kind.name()], kind.name()));
    let mut fields = vec![
        ("Last successful sweep", last_sweep + if status.is_overdue { " (overdue)" } else { "" }),
        ("Entries", join_items(status_counts.collect())),
        ("Backlog", format_entries(status.backlog_count as usize)),
        (
            "Failures",
            join_items(status.failure_counts.iter().map(|(cause, count)| format!("{cause} ({count})")).collect()),
        ),
        ("Stuck", join_items(stuck_ids) + stuck_advice),
        ("Model", status.model_name.clone()),
        ("Older model or settings", format_entries(status.outdated_count)),
    ];
    fields.extend(status.last_error.clone().map(|error| ("Last run stopped", error)));
    fields.iter().map(|(label, value)| format!("{:<25}{value}", format!("{label}:"))).collect::<Vec<_>>().join("\n")
}
