//! Storage of `runs`, `changes` and `curation`.
//!
//! Changes are found by comparing the tables with a baseline in the journal directory. One transaction adds the changes
//! and replaces the baseline, so each change is recorded exactly once, whichever process was killed.

use std::path::{Path, PathBuf};

use super::batch::get_pending_run_path;
use super::disk;
use super::journal::{JOURNAL_DIRECTORY, Transaction};
use super::result_store::ResultStore;
use super::snapshot::{Snapshot, read_runs};
use crate::error::Result;
use crate::schema::codec::{Columns, row};
use crate::schema::history::{ChangeRow, CurationRow, RunRow};
use crate::schema::part;
use crate::schema::rows::{DetectionRow, EntryRow, EntryStatus, Keyed};

const BASELINE_ENTRIES_FILE: &str = "baseline-entries.parquet";
const BASELINE_DETECTIONS_FILE: &str = "baseline-detections.parquet";
/// The journal file with the digest of the `entries` parts that the baseline describes.
const BASELINE_DIGEST_FILE: &str = "baseline-digest";

row! {
    /// The columns that show whether two results are of the same map.
    pub struct MapIdentity {
        /// The `map` and the `map_version`.
        name_and_version: String => "map_identity",
        /// The `map_md5`.
        md5: Option<String> => "map_md5",
    }
}

impl MapIdentity {
    /// Returns the identity of the map of `row`.
    pub fn from_row(row: &EntryRow) -> MapIdentity {
        let name_and_version = format!("{} {}", row.map, row.map_version.as_deref().unwrap_or_default());
        MapIdentity { name_and_version, md5: row.map_md5.clone() }
    }

    /// Compares the checksums if both are known, because a server may give an unchanged file a new version.
    pub fn is_same_map(&self, other: &MapIdentity) -> bool {
        match (&self.md5, &other.md5) {
            (Some(md5), Some(other_md5)) => md5 == other_md5,
            _ => self.name_and_version == other.name_and_version,
        }
    }
}

row! {
    /// The state of an entry when changes were last recorded.
    pub struct BaselineEntry {
        /// The id of the entry.
        id: String => "id",
        /// The status of its row.
        status: EntryStatus => "status",
        /// The revision of its last row that is not a failure; null if it has had none.
        revision: Option<i64> => "revision",
        /// The `setup` of that row.
        setup: String => "setup",
        /// The map of that row.
        map_identity: MapIdentity => "",
        /// A description of its structures and their antibodies, if they are known.
        structure_summary: Option<String> => "structure_summary",
        /// A digest of the poses of those antibodies.
        truth_digest: Option<String> => "truth_digest",
    }
}

/// The state of all entries when changes were last recorded.
#[derive(Default)]
pub struct Baseline {
    /// One row per entry.
    pub entries: Vec<BaselineEntry>,
    /// The detections that were not forced.
    pub detections: Vec<Keyed<DetectionRow>>,
}

/// The result of comparing the tables with a baseline.
pub struct HistoryUpdate {
    /// The baseline that describes the tables.
    pub baseline: Baseline,
    /// The rows to add to `changes`.
    pub changes: Vec<ChangeRow>,
    /// All rows of `curation`, matched to the present detections.
    pub curation: Vec<CurationRow>,
}

impl ResultStore {
    /// Adds `run` to `runs`. It conflicts with no other process.
    pub fn add_run(&self, run: &RunRow) -> Result<()> {
        let bytes = part::encode_part(std::slice::from_ref(run), &self.require_config()?.to_json())?;
        let result =
            self.journal.run_append(|transaction| transaction.put_file(get_pending_run_path(&run.run_id), &bytes));
        result.map_err(|error| self.add_disk_error_context(error))
    }

    /// Returns whether there is a baseline to compare the tables with.
    pub fn has_baseline(&self) -> bool {
        self.get_root().join(get_journal_path(BASELINE_DIGEST_FILE)).exists()
    }

    /// Stores `finished_run`, if any, and the changes since the baseline in one transaction. Returns the changes.
    ///
    /// `compare` is called only if `entries` has changed, and again after a conflict. Its baseline is `None` at first.
    pub fn update_history(
        &self,
        finished_run: Option<&RunRow>,
        mut compare: impl FnMut(&Snapshot, Option<Baseline>) -> Result<HistoryUpdate>,
    ) -> Result<Vec<ChangeRow>> {
        self.require_config()?;
        self.migrate_directory()?;
        self.run_rewrite(|transaction| {
            let settings = self.require_config()?.to_json();
            if let Some(finished_run) = finished_run {
                let (mut runs, pending_paths) = read_runs(self.get_root())?;
                runs.retain(|run| run.run_id != finished_run.run_id);
                runs.push(finished_run.clone());
                runs.sort_by_key(|run| run.started_at);
                self.stage_derived_table(&runs, &settings, transaction)?;
                pending_paths.into_iter().for_each(|path| transaction.remove_file(path));
            }
            // The digest is computed first, so that a concurrent commit leaves the baseline outdated.
            let digest = self.compute_entries_digest()?;
            let baseline_digest = disk::read_file(&self.get_root().join(get_journal_path(BASELINE_DIGEST_FILE)))?;
            if baseline_digest.as_ref() == Some(&digest) {
                return Ok(Vec::new());
            }
            let baseline = Baseline {
                entries: self.read_journal_rows(BASELINE_ENTRIES_FILE)?,
                detections: self.read_journal_rows(BASELINE_DETECTIONS_FILE)?,
            };
            let snapshot = self.create_snapshot()?;
            let HistoryUpdate { baseline, changes, curation } = compare(&snapshot, baseline_digest.map(|_| baseline))?;
            if !changes.is_empty() {
                let mut all_changes = snapshot.read_changes()?;
                all_changes.extend_from_slice(&changes);
                self.stage_derived_table(&all_changes, &settings, transaction)?;
            }
            self.stage_derived_table(&curation, &settings, transaction)?;
            stage_journal_rows(BASELINE_ENTRIES_FILE, &baseline.entries, transaction)?;
            stage_journal_rows(BASELINE_DETECTIONS_FILE, &baseline.detections, transaction)?;
            transaction.put_file(get_journal_path(BASELINE_DIGEST_FILE), &digest)?;
            Ok(changes)
        })
    }

    /// Replaces `curation` by the result of `edit`, which is called again after a conflict.
    pub fn replace_curation(&self, mut edit: impl FnMut(&Snapshot) -> Result<Vec<CurationRow>>) -> Result<()> {
        self.require_config()?;
        self.migrate_directory()?;
        self.run_rewrite(|transaction| {
            self.stage_derived_table(&edit(&self.create_snapshot()?)?, &self.require_config()?.to_json(), transaction)
        })?;
        self.clear_stale_competition()
    }

    fn read_journal_rows<T: Columns>(&self, file_name: &str) -> Result<Vec<T>> {
        Ok(part::read_part(&self.get_root().join(get_journal_path(file_name)))?.rows)
    }
}

fn stage_journal_rows<T: Columns>(file_name: &str, rows: &[T], transaction: &mut Transaction) -> Result<()> {
    transaction.put_file(get_journal_path(file_name), &part::encode_part(rows, "")?)
}

fn get_journal_path(file_name: &str) -> PathBuf {
    Path::new(JOURNAL_DIRECTORY).join(file_name)
}
