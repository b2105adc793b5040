//! Storage of `competition` and `bins`, which are emptied when the results that they describe change.
//!
//! A marker in the journal directory holds the digest of those results. Every commit and compaction consults it, so
//! that even a reader that knows nothing of it, such as a SQL engine, finds no outdated rows.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::batch::get_derived_part_path;
use super::disk;
use super::journal::{JOURNAL_DIRECTORY, Transaction};
use super::migration::rows::read_upgraded_part;
use super::result_store::ResultStore;
use super::snapshot::Snapshot;
use crate::error::{Result, ensure};
use crate::schema::codec::row;
use crate::schema::competition::{BinRow, CompetitionRow, DEFAULT_MIN_IDENTITY};
use crate::schema::history::CuratorVerdict;
use crate::schema::rows::{EntryRow, EntryStatus};

const MARKER_FILE: &str = "competition";

row! {
    /// The columns of `entries` that identify a result.
    struct ResultKey {
        id: String => "id",
        status: EntryStatus => "status",
        revision: i64 => "revision",
    }
}

#[derive(Deserialize, Serialize)]
struct Marker {
    /// The digest of the results that the tables describe; `None` once the tables have been emptied.
    digest: Option<u64>,
    min_identity: f32,
}

impl Snapshot<'_> {
    /// Returns a digest of the results and of the curator's rejections. Merging batches does not change it.
    pub fn compute_results_digest(&self) -> Result<u64> {
        let mut digest = 0u64;
        let mut add_text = |text: String| digest = digest.wrapping_add(xxh3_64(text.as_bytes()));
        for stored in &self.batches {
            let path = self.root.join(stored.batch.get_part_path::<EntryRow>());
            for ResultKey { id, status, revision } in read_upgraded_part(&path)?.rows {
                add_text(format!("{} {revision} {} {id}", status.name(), stored.incomplete_ids.contains(&id)));
            }
        }
        let rejections = self.read_curation()?.into_iter().filter(|row| row.verdict == Some(CuratorVerdict::Rejected));
        rejections.for_each(|row| add_text(format!("{:?} {}", row.rank, row.id)));
        Ok(digest)
    }
}

impl ResultStore {
    /// Atomically replaces `competition` and `bins` by rows that were computed with `min_identity` from the results with
    /// `digest`. Fails if the results have changed since.
    pub fn replace_competition(
        &self,
        pairs: &[CompetitionRow],
        bins: &[BinRow],
        digest: u64,
        min_identity: f32,
    ) -> Result<()> {
        self.migrate_directory()?;
        self.run_rewrite(|transaction| {
            self.check_results_digest(&self.create_snapshot()?, digest)?;
            self.stage_competition(pairs, bins, &Marker { digest: Some(digest), min_identity }, transaction)
        })?;
        // An append does not conflict with a rewrite, so one may have been committed meanwhile.
        self.clear_stale_competition()?;
        self.read_snapshot(|snapshot| self.check_results_digest(snapshot, digest))
    }

    /// Returns the `min_identity` of the latest [`ResultStore::replace_competition`], or the default.
    pub fn read_competition_identity(&self) -> Result<f32> {
        Ok(self.read_marker()?.map_or(DEFAULT_MIN_IDENTITY, |marker| marker.min_identity))
    }

    /// Empties `competition` and `bins` unless they describe the present results.
    pub(super) fn clear_stale_competition(&self) -> Result<()> {
        self.clear_competition_if(|digest| Ok(self.create_snapshot()?.compute_results_digest()? != digest))
    }

    /// Empties `competition` and `bins` if they have been computed and `is_stale` is true of their digest.
    pub(super) fn clear_competition_if(&self, is_stale: impl Fn(u64) -> Result<bool>) -> Result<()> {
        let marker = self.read_marker().map_err(|error| self.add_disk_error_context(error))?;
        if marker.is_none_or(|marker| marker.digest.is_none()) {
            return Ok(());
        }
        self.run_rewrite(|transaction| match self.read_marker()? {
            Some(Marker { digest: Some(digest), min_identity }) if is_stale(digest)? => {
                self.stage_competition(&[], &[], &Marker { digest: None, min_identity }, transaction)
            }
            _ => Ok(()),
        })
    }

    fn stage_competition(
        &self,
        pairs: &[CompetitionRow],
        bins: &[BinRow],
        marker: &Marker,
        transaction: &mut Transaction,
    ) -> Result<()> {
        let settings = self.require_config()?.to_json();
        self.stage_derived_table(pairs, &settings, transaction)?;
        self.stage_derived_table(bins, &settings, transaction)?;
        transaction.put_file(get_marker_path(), serde_json::json!(marker).to_string().as_bytes())
    }

    fn check_results_digest(&self, snapshot: &Snapshot, expected: u64) -> Result<()> {
        ensure!(
            snapshot.compute_results_digest()? == expected,
            Io,
            "the entries of {} changed while they were being compared; rerun the command when no run writes to it",
            self.get_root().display()
        );
        Ok(())
    }

    /// Tables without a readable marker, as in a copy of the directory without its journal, match no results.
    fn read_marker(&self) -> Result<Option<Marker>> {
        let bytes = disk::read_file(&self.get_root().join(get_marker_path()))?;
        if let Some(marker) = bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
            return Ok(Some(marker));
        }
        let has_rows = disk::has_file(&self.get_root().join(get_derived_part_path::<BinRow>()))?;
        Ok(has_rows.then_some(Marker { digest: Some(0), min_identity: DEFAULT_MIN_IDENTITY }))
    }
}

fn get_marker_path() -> PathBuf {
    Path::new(JOURNAL_DIRECTORY).join(MARKER_FILE)
}
