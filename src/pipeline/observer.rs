//! Progress events of a run.

use std::path::Path;

use super::plan::SweepCounts;
use super::settings::Settings;
use super::summary::RunSummary;
use crate::store;

/// A progress event. Warnings about the run as a whole go to the `log` crate instead.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum RunEvent<'a> {
    /// The run uses stored settings that the request did not specify.
    SettingsInherited(&'a Settings),
    /// A sweep has compared the listing with the stored rows.
    SweepPlanned(&'a SweepCounts),
    /// The stages have started.
    Started {
        /// The number of entries that enter the stages. Some may turn out to be unchanged.
        entry_count: usize,
    },
    /// An entry was screened, was skipped or has failed. Its row is committed within two seconds.
    EntryFinished {
        /// The entry's row.
        row: &'a store::EntryRow,
        /// The entry's rows of `candidates`.
        candidates: &'a [store::CandidateRow],
        /// The entry's ChimeraX script, if one was written.
        script_path: Option<&'a Path>,
        /// The counts so far, including this entry.
        summary: &'a RunSummary,
    },
    /// An entry's stored result is up to date.
    EntryUnchanged {
        /// The entry's id.
        id: &'a str,
    },
    /// Sent after each entry and about 20 times a second, so that an observer can redraw or cancel.
    Tick,
}

/// Receives the events of a run, always on the thread that called [`run_pipeline`](super::run_pipeline).
pub trait RunObserver {
    /// Handles one event. Commits wait until it returns.
    fn handle_event(&self, event: RunEvent<'_>);
}

/// Ignores all events.
impl RunObserver for () {
    fn handle_event(&self, _: RunEvent<'_>) {}
}
