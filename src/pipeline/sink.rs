//! The sink: batches finished records into commits, and reports them to the observer.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::ArtifactWriter;
use super::amendment::Amendment;
use super::observer::{RunEvent, RunObserver};
use super::stage::Outcome;
use super::summary::{DetectionCounts, RunSummary};
use crate::error::Result;
use crate::runtime::CancellationToken;
use crate::store::{self, EntryRecord, ResultWriter};

/// Bounds the finished work that a kill can lose.
const MAX_COMMIT_INTERVAL: Duration = Duration::from_secs(2);
/// The initial commit interval. It grows to `MAX_COMMIT_INTERVAL`, so that short-lived processes also commit results.
const MIN_COMMIT_INTERVAL: Duration = Duration::from_millis(100);
const MAX_RECORDS_PER_COMMIT: usize = 1024;

pub struct Sink<'a> {
    pub writer: &'a mut ResultWriter,
    pub files: &'a ArtifactWriter,
    pub observer: &'a dyn RunObserver,
    pub cancellation: &'a CancellationToken,
    pub summary: &'a mut RunSummary,
}

/// Work that is cheapest when it is done once, after the last commit.
#[derive(Default)]
pub struct DeferredWork {
    /// By entry id.
    pub amendments: HashMap<String, Vec<Amendment>>,
    /// Up-to-date entries whose placed models have to be written from the tables.
    pub entries_without_models: Vec<crate::schema::input::InputEntry>,
}

impl Sink<'_> {
    /// Commits `outcomes` until all stages have ended or an outcome is fatal.
    pub fn drain(mut self, outcomes: Receiver<Outcome>) -> Result<DeferredWork> {
        let start = Instant::now();
        let (mut records, mut oldest_arrival): (Vec<EntryRecord>, _) = (Vec::new(), None);
        let mut deferred = DeferredWork::default();
        let mut defer_amendments = |id: &str, amendments: Vec<_>| {
            deferred.amendments.extend((!amendments.is_empty()).then(|| (id.to_owned(), amendments)))
        };
        let result = loop {
            match outcomes.recv_timeout(CancellationToken::POLL_INTERVAL) {
                Ok(Outcome::Attempted { record, amendments }) => {
                    defer_amendments(&record.entry.id, amendments);
                    self.report_record(&record);
                    oldest_arrival.get_or_insert_with(Instant::now);
                    records.push(*record);
                }
                Ok(Outcome::Rebuilt(record)) => {
                    self.summary.rebuilt_count += 1;
                    self.report_record(&record);
                    oldest_arrival.get_or_insert_with(Instant::now);
                    records.push(*record);
                }
                Ok(Outcome::Unchanged { id, amendments, entry }) => {
                    defer_amendments(&id, amendments);
                    deferred.entries_without_models.extend(entry.map(|entry| *entry));
                    self.summary.unchanged_count += 1;
                    self.observer.handle_event(RunEvent::EntryUnchanged { id: &id });
                }
                Ok(Outcome::Fatal(error)) => break Err(error),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break Ok(()),
            }
            self.observer.handle_event(RunEvent::Tick);
            let interval = (start.elapsed() / 4).clamp(MIN_COMMIT_INTERVAL, MAX_COMMIT_INTERVAL);
            let is_overdue = oldest_arrival.is_some_and(|arrival| arrival.elapsed() >= interval);
            // After cancellation, the stages may take seconds to end, and a kill often follows.
            if is_overdue || records.len() >= MAX_RECORDS_PER_COMMIT || self.cancellation.is_cancelled() {
                self.writer.commit_records(std::mem::take(&mut records))?;
                oldest_arrival = None;
            }
        };
        result.and(self.writer.commit_records(records)).map(|()| deferred)
    }

    fn report_record(&mut self, record: &EntryRecord) {
        let EntryRecord { entry: row, candidates, .. } = record;
        let store::StageDurations { fetch_seconds, prepare_seconds, infer_seconds, fit_seconds } = row.seconds;
        log::debug!(
            "{}: {}; fetch {fetch_seconds:.3} s, prepare {prepare_seconds:.3} s, infer {infer_seconds:.3} s on {}, \
             fit {fit_seconds:.3} s",
            row.id,
            row.status.name(),
            row.device
        );
        self.summary.add_row(row);
        let script_path =
            if DetectionCounts::from_row(row).is_empty() { None } else { self.files.find_script_path(&row.id) };
        let script_path = script_path.as_deref();
        self.observer.handle_event(RunEvent::EntryFinished { row, candidates, script_path, summary: self.summary });
    }
}
