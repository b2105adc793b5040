//! The handle on a results directory: reads, compaction, amendments and scores.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};

use serde::Deserialize;

use super::batch::{Batch, RevisionClock, get_derived_part_path};
use super::compaction::{EntryEditor, stage_compaction};
use super::disk;
use super::journal::{JOURNAL_DIRECTORY, Journal, Transaction, is_disk_full, is_unwritable};
use super::migration::stage_migration;
use super::snapshot::Snapshot;
use crate::error::{Classify, Error, ErrorKind, Result, ensure, format_error};
use crate::schema::codec::RecordBatch;
use crate::schema::part::{self, check_format};
use crate::schema::rows::{EntryRow, MatchRow, MetricRow, Table};
use crate::schema::settings::{CONFIG_FILE, RunConfig};

/// The journal file with the digest of the `entries` parts from which `matches` and `metrics` were computed.
const SCORED_FILE: &str = "scored";
/// The journal file with the first revision and the job key of the latest rescreen.
const RESCREEN_FILE: &str = "rescreen";

/// A handle on a results directory. Clones are cheap.
#[derive(Clone)]
pub struct ResultStore {
    root: PathBuf,
    pub(super) journal: Arc<Journal>,
    pub(super) clock: Arc<RevisionClock>,
    missing_parts_warning: Arc<Once>,
}

impl ResultStore {
    /// Opens the directory `root`, which need not exist. Nothing is created until a writer is.
    pub fn open(root: &Path) -> Result<ResultStore> {
        ensure!(!root.is_file(), InvalidArgument, "{} is a file, expected a results directory", root.display());
        // The format is checked before the journal is recovered, because a later format may have another journal.
        load_config(root)?;
        Ok(ResultStore {
            root: root.to_owned(),
            journal: Arc::new(Journal::new(root)),
            clock: Arc::default(),
            missing_parts_warning: Arc::new(Once::new()),
        })
    }

    /// Opens the directory `root`, and fails unless a run has written to it.
    pub fn open_existing(root: &Path) -> Result<ResultStore> {
        let store = ResultStore::open(root)?;
        ensure!(
            store.read_config()?.is_some(),
            InvalidArgument,
            "{} holds no results; expected the output directory of a run or a sweep",
            root.display()
        );
        Ok(store)
    }

    /// Returns the path of the directory.
    pub fn get_root(&self) -> &Path {
        &self.root
    }

    /// Reads the directory's model name, model digest and settings. Returns `None` for a new directory.
    pub fn read_config(&self) -> Result<Option<RunConfig>> {
        self.journal.run_read(|| load_config(&self.root))
    }

    /// Returns the path of the directory's copy of the model of `config`.
    pub fn get_model_path(&self, config: &RunConfig) -> PathBuf {
        self.root.join(config.get_model_file_name())
    }

    /// Calls `read` on a snapshot of the tables, and again if another process rewrote them meanwhile.
    pub fn read_snapshot<T>(&self, mut read: impl FnMut(&Snapshot) -> Result<T>) -> Result<T> {
        self.journal.run_read(|| read(&self.create_snapshot()?))
    }

    /// Reads the table named `table_name` as Arrow record batches. There is at least one batch, which may be empty.
    pub fn read_record_batches(&self, table_name: &str) -> Result<Vec<RecordBatch>> {
        self.read_snapshot(|snapshot| snapshot.read_record_batches(table_name))
    }

    /// Migrates the directory if necessary, drops superseded rows and merges small parts. Every command that commits
    /// ends with this.
    pub fn compact_tables(&self) -> Result<()> {
        self.compact_with_editor(None)
    }

    /// Compacts the tables, and lets `edit` change any column of any entry except its id. `edit` returns whether it
    /// changed the row. The entry's rows in the detail tables are retained.
    pub fn amend_entries(&self, edit: impl Fn(&mut EntryRow) -> bool) -> Result<()> {
        self.compact_with_editor(Some(&edit))
    }

    /// Atomically replaces `matches` and `metrics` by the result of `score`, and returns the metrics. `score` is called
    /// again after a conflict.
    pub fn replace_scores(
        &self,
        mut score: impl FnMut(&Snapshot) -> Result<(Vec<MatchRow>, Vec<MetricRow>)>,
    ) -> Result<Vec<MetricRow>> {
        self.require_config()?;
        self.migrate_directory()?;
        self.run_rewrite(|transaction| {
            // The digest is computed first, so that a concurrent commit makes the scores stale.
            let digest = self.compute_entries_digest()?;
            let (matches, metrics) = score(&self.create_snapshot()?)?;
            let settings = self.require_config()?.to_json();
            self.stage_derived_table(&matches, &settings, transaction)?;
            self.stage_derived_table(&metrics, &settings, transaction)?;
            transaction.put_file(Path::new(JOURNAL_DIRECTORY).join(SCORED_FILE), &digest)?;
            Ok(metrics)
        })
    }

    /// Returns whether `entries` has changed since the scores were last replaced. It reads no table.
    pub fn has_stale_scores(&self) -> Result<bool> {
        let path = self.root.join(JOURNAL_DIRECTORY).join(SCORED_FILE);
        self.journal.run_read(|| Ok(disk::read_file(&path)? != Some(self.compute_entries_digest()?)))
    }

    /// Starts or resumes a rescreen, and returns its first revision. Entries whose last attempt has a lower revision
    /// must be screened again.
    ///
    /// `job_key` identifies the job and `is_selected` selects its entries, both before sharding. The latest rescreen is
    /// resumed if it has the same key and has reached some but not all of the entries, so that a killed or requeued job
    /// does not start over.
    pub fn start_rescreen(&self, job_key: &str, is_selected: impl Fn(&EntryRow) -> bool) -> Result<i64> {
        let path = Path::new(JOURNAL_DIRECTORY).join(RESCREEN_FILE);
        self.run_rewrite(|transaction| {
            let revisions = self.read_attempt_revisions(&is_selected)?;
            if let Some(first_revision) = self.find_resumable_revision(job_key, &revisions)? {
                return Ok(first_revision);
            }
            revisions.into_iter().for_each(|revision| self.clock.observe_revision(revision));
            let first_revision = self.clock.generate_revision();
            transaction.put_file(&path, serde_json::json!([first_revision, job_key]).to_string().as_bytes())?;
            Ok(first_revision)
        })
    }

    /// Returns the first revision of the rescreen that [`ResultStore::start_rescreen`] would resume, and writes nothing.
    pub fn find_unfinished_rescreen(
        &self,
        job_key: &str,
        is_selected: impl Fn(&EntryRow) -> bool,
    ) -> Result<Option<i64>> {
        self.journal.run_read(|| self.find_resumable_revision(job_key, &self.read_attempt_revisions(&is_selected)?))
    }

    fn read_attempt_revisions(&self, is_selected: impl Fn(&EntryRow) -> bool) -> Result<Vec<i64>> {
        let get_revision = |entry: EntryRow| is_selected(&entry).then(|| entry.get_last_attempt().revision);
        Ok(self.create_snapshot()?.map_entries(get_revision)?.into_iter().flatten().collect())
    }

    fn find_resumable_revision(&self, job_key: &str, revisions: &[i64]) -> Result<Option<i64>> {
        let marker = disk::read_file(&self.root.join(JOURNAL_DIRECTORY).join(RESCREEN_FILE))?;
        let marker = marker.and_then(|bytes| serde_json::from_slice::<(i64, String)>(&bytes).ok());
        let is_partial = |first: &i64| revisions.iter().any(|r| r >= first) && revisions.iter().any(|r| r < first);
        Ok(marker.filter(|(_, key)| key == job_key).map(|(first_revision, _)| first_revision).filter(is_partial))
    }

    /// Rewrites the parts of an existing directory if they have an earlier format or other columns.
    pub(super) fn migrate_directory(&self) -> Result<()> {
        let incomplete_count = self.run_rewrite(|transaction| match load_config(&self.root)? {
            Some(config) => stage_migration(&self.root, config, transaction),
            None => Ok(0),
        })?;
        if incomplete_count > 0 {
            log::warn!(
                "rows are missing from the tables in {}; the affected entries ({incomplete_count}) count as failed \
                 until they are screened again",
                self.root.display()
            );
        }
        Ok(())
    }

    /// Loads the configuration of a directory that must exist, because a command is using it.
    pub(super) fn require_config(&self) -> Result<RunConfig> {
        load_config(&self.root)
            .map_err(|error| self.add_disk_error_context(error))?
            .ok_or_else(|| self.create_deleted_error())
    }

    pub(super) fn run_rewrite<T>(&self, stage: impl FnMut(&mut Transaction) -> Result<T>) -> Result<T> {
        self.journal.run_rewrite(stage).map_err(|error| self.add_disk_error_context(error))
    }

    pub(super) fn add_disk_error_context(&self, error: Error) -> Error {
        let root = self.root.display();
        let is_not_found = |cause: &std::io::Error| cause.kind() == std::io::ErrorKind::NotFound;
        if is_disk_full(&error) {
            let advice = "committed results are unaffected, so free some space and rerun the command";
            error.context(format!("the disk that holds {root} is full; {advice}"))
        } else if is_unwritable(&error) {
            error.context(format!("cannot write to {root}; change its permissions or use another directory"))
        } else if error.downcast_ref().is_some_and(is_not_found) && !self.root.exists() {
            self.create_deleted_error()
        } else {
            error
        }
    }

    pub(super) fn list_batches(&self) -> Result<Vec<Batch>> {
        let batches = Batch::list_all(&self.root)?;
        batches.iter().for_each(|batch| self.clock.observe_revision(batch.revision));
        Ok(batches)
    }

    fn create_deleted_error(&self) -> Error {
        format_error!(Io, "{} was deleted during the run", self.root.display())
    }

    fn compact_with_editor(&self, editor: Option<EntryEditor>) -> Result<()> {
        // This check comes first, because a rewrite would create the journal of a deleted directory again.
        self.require_config()?;
        self.migrate_directory()?;
        self.run_rewrite(|transaction| stage_compaction(&self.create_snapshot()?, &self.clock, editor, transaction))?;
        self.clear_stale_competition()
    }

    pub(super) fn create_snapshot(&self) -> Result<Snapshot<'_>> {
        let snapshot = Snapshot::new(&self.root, self.list_batches()?)?;
        let mut missing_parts = snapshot.batches.iter().flat_map(|stored| &stored.missing_parts);
        if let Some(first_path) = missing_parts.next() {
            let others = match missing_parts.count() {
                0 => String::new(),
                other_count => format!(" (as are {other_count} other parts)"),
            };
            let entry_count: usize = snapshot.batches.iter().map(|stored| stored.incomplete_ids.len()).sum();
            self.missing_parts_warning.call_once(|| {
                log::warn!(
                    "{} is missing{others}; the affected entries ({entry_count}) count as failed until they are \
                     screened again",
                    first_path.display()
                );
            });
        }
        Ok(snapshot)
    }

    /// Returns a digest of the names and modification times of the parts of `entries`.
    pub(super) fn compute_entries_digest(&self) -> Result<Vec<u8>> {
        let mut hasher = xxhash_rust::xxh3::Xxh3::new();
        for batch in self.list_batches()? {
            let path = batch.get_part_path::<EntryRow>();
            let modified = self.root.join(&path).metadata().and_then(|metadata| metadata.modified());
            hasher.update(format!("{path:?} {:?}", modified.ok()).as_bytes());
        }
        Ok(format!("{:032x}", hasher.digest128()).into())
    }

    pub(super) fn stage_derived_table<T: Table>(
        &self,
        rows: &[T],
        settings: &str,
        transaction: &mut Transaction,
    ) -> Result<()> {
        let path = get_derived_part_path::<T>();
        // Reading the column names fails for a foreign file.
        if part::read_column_names(&self.root.join(&path))?.is_none() && rows.is_empty() {
            return Ok(());
        }
        transaction.put_file(path, &part::encode_part(rows, settings)?)
    }
}

/// Reads the configuration of the directory `root`. Returns `None` if it has none.
pub(super) fn load_config(root: &Path) -> Result<Option<RunConfig>> {
    #[derive(Deserialize)]
    struct FormatField {
        #[serde(rename = "format")]
        format: u32,
    }
    let path = root.join(CONFIG_FILE);
    let Some(bytes) = disk::read_file(&path)? else { return Ok(None) };
    let describe_error =
        || format!("{} is corrupt or belongs to another program; restore it or use another directory", path.display());
    let field: FormatField = serde_json::from_slice(&bytes).or_kind(ErrorKind::InvalidStore, describe_error)?;
    check_format(field.format, &path)?;
    serde_json::from_slice(&bytes).or_kind(ErrorKind::InvalidStore, describe_error).map(Some)
}
