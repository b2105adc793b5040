//! A batch: the rows of some entries, stored as one part of the same name in each table in which they have rows.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI64, Ordering};

use super::disk;
use super::journal::{Transaction, generate_random_id};
use crate::error::Result;
use crate::schema::history::RunRow;
use crate::schema::part;
use crate::schema::rows::{DetailTable, EntryRow, Keyed, Table, for_each_detail};

/// The size of a merged batch, which bounds the memory of a merge and the cost of replacing one entry.
pub const MAX_BATCH_ENTRY_COUNT: usize = 4096;
/// The start of the name of a part of `runs` that has the row of one unfinished run.
pub const PENDING_RUN_PREFIX: &str = "pending-";

/// Returns the relative path of the part that holds the row of a run until a run finishes.
pub fn get_pending_run_path(run_id: &str) -> PathBuf {
    Path::new(RunRow::NAME).join(format!("{PENDING_RUN_PREFIX}{run_id}.parquet"))
}

/// Returns the relative path of the part without rows that every table has, so that a query always finds a file.
pub fn get_empty_part_path<T: Table>() -> PathBuf {
    Path::new(T::NAME).join("empty.parquet")
}

/// Returns the relative path of the only part with rows of a table that is rewritten as a whole.
pub fn get_derived_part_path<T: Table>() -> PathBuf {
    Path::new(T::NAME).join("all.parquet")
}

/// A source of revisions: microseconds since 1970, but above every observed revision, so that a slow system clock
/// cannot make a new result look old.
#[derive(Default)]
pub struct RevisionClock(AtomicI64);

impl RevisionClock {
    pub fn generate_revision(&self) -> i64 {
        self.observe_revision(chrono::Utc::now().timestamp_micros());
        self.0.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub fn observe_revision(&self, revision: i64) {
        self.0.fetch_max(revision, Ordering::Relaxed);
    }
}

/// The identity of a batch. Its parts are named `REVISION-RANDOM-COUNT.parquet`, so a listing gives its age and size.
#[derive(Clone)]
pub struct Batch {
    file_name: String,
    pub revision: i64,
    pub entry_count: usize,
}

impl Batch {
    pub fn new(revision: i64, entry_count: usize) -> Batch {
        Batch { file_name: format!("{revision}-{}-{entry_count}.parquet", generate_random_id()), revision, entry_count }
    }

    /// Returns the batches that have an `entries` part in the results directory `root`, oldest first.
    pub fn list_all(root: &Path) -> Result<Vec<Batch>> {
        let parse_name = |file_name: String| {
            let mut fields = file_name.strip_suffix(".parquet")?.split('-');
            let (revision, entry_count) = (fields.next()?.parse().ok()?, fields.nth(1)?.parse().ok()?);
            Some(Batch { file_name, revision, entry_count })
        };
        Ok(disk::list_directory(&root.join(EntryRow::NAME))?.into_iter().filter_map(parse_name).collect())
    }

    /// Returns the path of the batch's part in table `T`, relative to the results directory.
    pub fn get_part_path<T: Table>(&self) -> PathBuf {
        Path::new(T::NAME).join(&self.file_name)
    }

    pub fn stage_details<T: DetailTable>(
        &self,
        transaction: &mut Transaction,
        rows: &[Keyed<T>],
        settings: &str,
    ) -> Result<()> {
        if rows.is_empty() {
            Ok(())
        } else {
            transaction.put_file(self.get_part_path::<T>(), &part::encode_part(rows, settings)?)
        }
    }

    /// Stages the `entries` part. Call it after [`Batch::stage_details`], so that a visible entry has all of its rows.
    pub fn stage_entries(&self, transaction: &mut Transaction, entries: &[EntryRow], settings: &str) -> Result<()> {
        transaction.put_file(self.get_part_path::<EntryRow>(), &part::encode_part(entries, settings)?)
    }

    /// Stages the removal of all parts, starting with `entries`, so that a visible entry has all of its rows.
    pub fn stage_removal(&self, transaction: &mut Transaction) {
        transaction.remove_file(self.get_part_path::<EntryRow>());
        for_each_detail!(T => transaction.remove_file(self.get_part_path::<T>()));
    }
}
