//! Recording of a run in the `runs` table.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;

use chrono::{DateTime, Utc};

use super::changes::{record_changes, record_changes_and_run};
use crate::error::{ErrorKind, Result};
use crate::pipeline::observer::{RunEvent, RunObserver};
use crate::pipeline::request::{RunInputs, RunRequest};
use crate::pipeline::summary::RunSummary;
use crate::schema::history::{RunCommand, RunCounts, RunRow};
use crate::schema::redaction::redact_text;
use crate::store::{ResultStore, ResultWriter, RunConfig};

/// The exit statuses of `run` and `sweep` other than 0.
const ERROR_STATUS: u32 = 1;
const PARTIAL_FAILURE_STATUS: u32 = 3;

/// An observer that counts a run's entries, and forwards each event to another observer.
pub struct RunRecorder<'a> {
    observer: &'a dyn RunObserver,
    output_directory: PathBuf,
    command: RunCommand,
    shard: String,
    started_at: DateTime<Utc>,
    /// The store and the row, once the run has a writer.
    started_run: RefCell<Option<(ResultStore, RunRow)>>,
    counts: Cell<RunCounts>,
}

impl<'a> RunRecorder<'a> {
    pub fn new(request: &RunRequest, observer: &'a dyn RunObserver) -> RunRecorder<'a> {
        RunRecorder {
            observer,
            output_directory: request.output_directory.clone(),
            command: if matches!(request.inputs, RunInputs::Sweep(_)) { RunCommand::Sweep } else { RunCommand::Run },
            shard: request.shard.to_string(),
            started_at: Utc::now(),
            started_run: RefCell::default(),
            counts: Cell::default(),
        }
    }

    /// Creates the row of the run, and makes `writer` mark its entries with the run's id.
    pub fn record_start(&self, store: &ResultStore, writer: &mut ResultWriter) -> Result<()> {
        if !store.has_baseline() {
            record_changes(store)?;
        }
        let run = self.create_row(writer.get_config());
        writer.set_run_id(&run.run_id);
        self.started_run.replace(Some((store.clone(), run)));
        Ok(())
    }

    /// Stores the row with the number of due entries, from which `status` derives the backlog of an unfinished run.
    pub fn record_plan(&self) -> Result<()> {
        let (store, run) = self.started_run.borrow().clone().expect("the run has started");
        store.add_run(&RunRow {
            counts: RunCounts { backlog: self.counts.get().backlog, ..RunCounts::default() },
            ..run
        })
    }

    /// Stores the outcome of the run and its changes, and returns `result` unless that fails.
    pub fn record_result(self, result: Result<RunSummary>) -> Result<RunSummary> {
        let find_existing_directory = || {
            let is_refused = result.as_ref().is_err_and(|error| error.kind() != ErrorKind::HostUnavailable);
            let store = ResultStore::open(&self.output_directory).ok().filter(|_| !is_refused)?;
            let run = self.create_row(&store.read_config().ok()??);
            Some((store, run))
        };
        // A sweep that cannot list the archive has no writer, but is a run of an existing directory.
        let Some((store, run)) = self.started_run.take().or_else(find_existing_directory) else { return result };
        let (exit_status, error) = match &result {
            Ok(summary) if summary.is_cancelled => (None, Some("interrupted".to_owned())),
            Ok(summary) => (Some(if summary.failed_count > 0 { PARTIAL_FAILURE_STATUS } else { 0 }), None),
            Err(error) if error.kind() == ErrorKind::Cancelled => (None, Some("interrupted".to_owned())),
            Err(error) => (Some(ERROR_STATUS), Some(redact_text(&error.to_string()))),
        };
        let run = RunRow { finished_at: Some(Utc::now()), exit_status, error, counts: self.counts.get(), ..run };
        let recorded = record_changes_and_run(&store, Some(&run));
        result.and_then(|summary| recorded.map(|()| summary))
    }

    fn create_row(&self, config: &RunConfig) -> RunRow {
        RunRow {
            run_id: format!("{}-{:08x}", self.started_at.timestamp(), rand::random::<u32>()),
            command: self.command,
            shard: self.shard.clone(),
            release: env!("CARGO_PKG_VERSION").into(),
            model: config.model_name.clone(),
            setup: config.id.clone(),
            started_at: self.started_at,
            finished_at: None,
            exit_status: None,
            error: None,
            counts: RunCounts::default(),
        }
    }
}

impl RunObserver for RunRecorder<'_> {
    fn handle_event(&self, event: RunEvent<'_>) {
        let mut counts = self.counts.get();
        let add = |count: &mut Option<u32>, increment: i64| {
            *count = Some((i64::from(count.unwrap_or(0)) + increment).max(0) as u32);
        };
        match event {
            RunEvent::SweepPlanned(planned) => {
                add(&mut counts.backlog, planned.deferred_count as i64);
                add(&mut counts.unchanged, planned.up_to_date_count as i64);
            }
            RunEvent::Started { entry_count } => {
                add(&mut counts.backlog, entry_count as i64);
                [&mut counts.ok, &mut counts.skipped, &mut counts.failed, &mut counts.unchanged]
                    .into_iter()
                    .for_each(|count| add(count, 0));
            }
            RunEvent::EntryFinished { summary, .. } => {
                add(&mut counts.backlog, -1);
                [counts.ok, counts.skipped, counts.failed] =
                    [summary.ok_count, summary.get_skipped_count(), summary.failed_count]
                        .map(|count| Some(count as u32));
            }
            RunEvent::EntryUnchanged { .. } => {
                add(&mut counts.backlog, -1);
                add(&mut counts.unchanged, 1);
            }
            _ => {}
        }
        self.counts.set(counts);
        self.observer.handle_event(event);
    }
}
