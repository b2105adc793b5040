//! The state of a results directory, for people and for monitors.

use std::collections::{BTreeMap, HashMap};

use chrono::{DateTime, TimeDelta, Utc};
use serde::Serialize;

use crate::error::{Classify, ErrorKind, Result};
use crate::schema::history::{RunCommand, RunRow, select_latest_job};
use crate::schema::rows::EntryStatus;
use crate::store::ResultStore;

/// The default for [`StatusLimits::max_sweep_age`], which tolerates one missed night.
const DEFAULT_MAX_SWEEP_AGE: TimeDelta = TimeDelta::hours(50);

/// When a directory needs attention.
pub struct StatusLimits {
    /// The age beyond which the last successful sweep is overdue. `None` selects 50 hours if any sweep is recorded.
    pub max_sweep_age: Option<TimeDelta>,
    /// The number of consecutive failures from which an entry is stuck.
    pub max_attempts: u32,
    /// The number of stuck entries that is tolerated.
    pub max_stuck_count: usize,
}

/// The state of a results directory. The field names are those of `status --json`.
#[derive(Debug, Serialize)]
pub struct DirectoryStatus {
    /// Whether no sweep is overdue, and no more entries are stuck than are tolerated.
    #[serde(rename = "healthy")]
    pub is_healthy: bool,
    /// Whether the last successful sweep, and the last result of an unfinished one, are too old.
    #[serde(rename = "overdue")]
    pub is_overdue: bool,
    /// The end of the last sweep that finished, with or without failed entries. With shards, that of the oldest shard.
    #[serde(rename = "last_successful_sweep")]
    pub last_successful_sweep: Option<DateTime<Utc>>,
    /// Why the latest run stopped early.
    #[serde(rename = "last_error")]
    pub last_error: Option<String>,
    /// The number of entries that the latest job has left due so far.
    #[serde(rename = "backlog")]
    pub backlog_count: u32,
    /// The name of the present model.
    #[serde(rename = "model")]
    pub model_name: String,
    /// The number of entries with each status.
    #[serde(rename = "entries")]
    pub status_counts: BTreeMap<&'static str, usize>,
    /// The number of entries whose last attempt failed, by cause.
    #[serde(rename = "failures")]
    pub failure_counts: BTreeMap<String, usize>,
    /// The sorted ids of the stuck entries.
    #[serde(rename = "stuck")]
    pub stuck_ids: Vec<String>,
    /// The number of results from an earlier model or earlier settings.
    #[serde(rename = "outdated")]
    pub outdated_count: usize,
}

/// The rows that an unfinished run has stored.
#[derive(Clone, Copy, Default)]
struct RunProgress {
    entry_count: u32,
    last_result_time: Option<DateTime<Utc>>,
}

/// Reads the state of `store`, and changes no table.
pub fn read_status(store: &ResultStore, limits: &StatusLimits) -> Result<DirectoryStatus> {
    let config = store.read_config()?.or_kind(ErrorKind::InvalidArgument, || "the directory has no results")?;
    store.read_snapshot(|snapshot| {
        let runs = snapshot.read_runs()?;
        let sweeps: Vec<&RunRow> = runs.iter().filter(|run| run.command == RunCommand::Sweep).collect();
        let mut status = DirectoryStatus {
            is_healthy: false,
            is_overdue: false,
            last_successful_sweep: find_last_success(&sweeps, |run| run.finished_at),
            last_error: select_latest_job(runs.iter()).into_iter().find_map(|run| run.error.clone()),
            backlog_count: 0,
            model_name: config.model_name.clone(),
            status_counts: EntryStatus::ALL.map(|status| (status.name(), 0)).into(),
            failure_counts: BTreeMap::new(),
            stuck_ids: Vec::new(),
            outdated_count: 0,
        };
        let unfinished_runs = runs.iter().filter(|run| run.finished_at.is_none());
        let mut progress_by_run: HashMap<&str, RunProgress> =
            unfinished_runs.map(|run| (&*run.run_id, RunProgress::default())).collect();
        snapshot.map_entries(|row| {
            if let Some(progress) = row.run_id.as_deref().and_then(|run_id| progress_by_run.get_mut(run_id)) {
                progress.entry_count += 1;
                progress.last_result_time = progress.last_result_time.max(Some(row.finished_at));
            }
            *status.status_counts.entry(row.status.name()).or_default() += 1;
            status.outdated_count += usize::from(row.status == EntryStatus::Ok && row.setup != config.id);
            if row.get_last_attempt().status == EntryStatus::Failed {
                let cause = row.retry.retry_cause.or(row.cause).unwrap_or_else(|| "unknown".to_owned());
                *status.failure_counts.entry(cause).or_default() += 1;
                status.stuck_ids.extend((row.attempts >= limits.max_attempts).then_some(row.id));
            }
        })?;
        let get_progress = |run: &RunRow| progress_by_run.get(&*run.run_id).copied().unwrap_or_default();

        let counted_runs = runs.iter().filter(|run| run.counts.backlog.is_some());
        let latest_job =
            select_latest_job(counted_runs.filter(|run| sweeps.is_empty() || run.command == RunCommand::Sweep));
        let count_backlog =
            |run: &RunRow| run.counts.backlog.unwrap_or(0).saturating_sub(get_progress(run).entry_count);
        status.backlog_count = latest_job.into_iter().map(count_backlog).sum();

        // A first sweep or an upgrade takes days, and is not overdue while it stores results.
        let reference_time = find_last_success(&sweeps, |run| run.finished_at.or(get_progress(run).last_result_time));
        let reference_time = reference_time.or(sweeps.first().map(|run| run.started_at));
        let max_age = limits.max_sweep_age.or((!sweeps.is_empty()).then_some(DEFAULT_MAX_SWEEP_AGE));
        status.is_overdue =
            max_age.is_some_and(|max_age| reference_time.is_none_or(|time| Utc::now() - time > max_age));
        status.stuck_ids.sort();
        status.is_healthy = !status.is_overdue && status.stuck_ids.len() <= limits.max_stuck_count;
        Ok(status)
    })
}

/// Returns the latest time since which every shard of some partition has had a sweep without an error.
/// `get_time` returns the time at which a sweep counts, if it does.
fn find_last_success(sweeps: &[&RunRow], get_time: impl Fn(&RunRow) -> Option<DateTime<Utc>>) -> Option<DateTime<Utc>> {
    let mut times_by_shard_count: BTreeMap<usize, BTreeMap<&str, DateTime<Utc>>> = BTreeMap::new();
    for run in sweeps.iter().filter(|run| run.error.is_none()) {
        let times = times_by_shard_count.entry(run.get_shard_count()).or_default();
        times.extend(get_time(run).map(|time| (run.shard.as_str(), time)));
    }
    let complete_partitions =
        times_by_shard_count.into_iter().filter(|(shard_count, times)| times.len() == *shard_count);
    complete_partitions.filter_map(|(_, times)| times.into_values().min()).max()
}
