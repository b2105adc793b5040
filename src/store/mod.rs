//! The results directory: Parquet tables that any number of processes append to, and that stay consistent after a kill.
//!
//! A run opens the [`ResultStore`], creates a [`ResultWriter`] for its model and settings, reads the stored rows, commits
//! [`EntryRecord`]s as they are produced, and compacts the tables at the end. A commit only adds a batch of parts. Where
//! batches overlap, `precedence` selects the rows that count, and compaction drops the others. `journal` makes each of
//! these steps atomic.

mod batch;
mod compaction;
mod competition;
mod disk;
mod history;
mod journal;
mod migration;
mod precedence;
mod records;
mod result_store;
mod rollback;
mod snapshot;
mod superseded;
#[cfg(test)]
mod tests;
mod writer;

pub use history::{Baseline, BaselineEntry, HistoryUpdate, MapIdentity};
pub use journal::is_unwritable;
pub use migration::report::adopt_format_1_report;
pub use result_store::ResultStore;
pub use snapshot::Snapshot;
pub(crate) use superseded::SUPERSEDED_DIRECTORY;
pub use writer::{ConflictPolicy, ResultWriter};

pub use crate::schema::codec::RecordBatch;
pub use crate::schema::part::FORMAT;
pub use crate::schema::rows::{
    ArchiveMetadata, CandidateRow, DetailTable, DetectionRow, EntryRecord, EntryRow, EntryStatus, Keyed,
    LastAttemptView, MapGeometry, PictureRow, RetryColumns, StageDurations, TABLE_NAMES,
};
pub use crate::schema::settings::RunConfig;
