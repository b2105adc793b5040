//! Creation of a results directory, and commits to it.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::batch::{Batch, get_derived_part_path, get_empty_part_path};
use super::compaction::{is_small_batch, stage_compaction};
use super::journal::Transaction;
use super::precedence::select_winning_attempt;
use super::result_store::{ResultStore, load_config};
use super::snapshot::Snapshot;
use crate::error::{Result, ensure};
use crate::schema::part;
use crate::schema::rows::{
    DetailTable, EntryRecord, EntryRow, Keyed, RetryColumns, Table, for_each_derived, for_each_detail,
};
use crate::schema::settings::{CONFIG_FILE, RunConfig};

/// A long run merges small batches after this many commits, so that queries and restarts stay fast.
const COMMITS_PER_MERGE: usize = 64;

/// What to do if a directory has another model or other settings than the requested ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConflictPolicy {
    /// Fail with `ErrorKind::ConfigConflict`.
    Refuse,
    /// Store the requested configuration.
    Replace,
}

/// Commits results that were produced with one configuration.
pub struct ResultWriter {
    store: ResultStore,
    config: RunConfig,
    config_json: String,
    run_id: Option<String>,
    commit_count: usize,
    /// The journal's head when this writer last considered a merge.
    last_head: Option<String>,
}

impl ResultStore {
    /// Migrates the directory if necessary, creates missing tables and the copy of the model, stores `requested_config`
    /// and returns a writer. `S` is the settings type of `requested_config`.
    pub fn create_writer<S: Serialize + DeserializeOwned>(
        &self,
        requested_config: &RunConfig,
        model_bytes: &[u8],
        if_different: ConflictPolicy,
    ) -> Result<ResultWriter> {
        // A foreign file that scoring would replace is refused before anything is written or screened.
        for_each_derived!(T => part::read_column_names(&self.get_root().join(get_derived_part_path::<T>()))?);
        self.migrate_directory()?;
        let config = self.run_rewrite(|transaction| {
            let stored_config = load_config(self.get_root())?;
            let differences = match &stored_config {
                Some(stored_config) => stored_config.list_differences::<S>(requested_config)?,
                None => Vec::new(),
            };
            ensure!(
                differences.is_empty() || if_different == ConflictPolicy::Replace,
                ConfigConflict,
                "{} holds results made with {}",
                self.get_root().display(),
                differences.join(" and with ")
            );
            let stored_config = stored_config.filter(|_| differences.is_empty());
            let config = stored_config.as_ref().unwrap_or(requested_config);
            let settings = config.to_json();
            for_each_detail!(T => self.ensure_empty_part::<Keyed<T>>(&settings, transaction)?);
            self.ensure_empty_part::<EntryRow>(&settings, transaction)?;
            for_each_derived!(T => self.ensure_empty_part::<T>(&settings, transaction)?);
            if !self.get_model_path(config).exists() {
                transaction.put_file(config.get_model_file_name(), model_bytes)?;
            }
            if stored_config.is_none() {
                transaction.put_file(CONFIG_FILE, &config.to_pretty_json())?;
            }
            Ok(config.clone())
        })?;
        // The listing advances the clock past every stored revision.
        self.list_batches()?;
        let last_head = self.journal.read_head()?;
        Ok(ResultWriter {
            store: self.clone(),
            config_json: config.to_json(),
            config,
            run_id: None,
            commit_count: 0,
            last_head,
        })
    }

    fn ensure_empty_part<T: Table>(&self, settings: &str, transaction: &mut Transaction) -> Result<()> {
        let path = get_empty_part_path::<T>();
        if self.get_root().join(&path).exists() {
            return Ok(());
        }
        transaction.put_file(path, &part::encode_part::<T>(&[], settings)?)
    }
}

impl ResultWriter {
    /// Returns the directory's configuration.
    pub fn get_config(&self) -> &RunConfig {
        &self.config
    }

    /// Sets the `run_id` column of the entries that are committed from now on.
    pub fn set_run_id(&mut self, run_id: &str) {
        self.run_id = Some(run_id.to_owned());
    }

    /// Stores all `records` or none. A failed attempt at the same map leaves an earlier result in place, and is recorded
    /// in its `retry_` columns.
    pub fn commit_records(&mut self, records: Vec<EntryRecord>) -> Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        let store = &self.store;
        ensure!(
            store.require_config()?.id == self.config.id,
            Io,
            "another command has changed the model or settings of {} during this run; run again to continue with those",
            store.get_root().display()
        );

        let mut attempts: BTreeMap<String, Vec<(EntryRecord, EntryRow)>> = BTreeMap::new();
        for mut record in records {
            let mut table_names = Vec::new();
            for_each_detail!(T => table_names.extend((!T::get_rows(&record).is_empty()).then_some(T::NAME)));
            let entry = EntryRow {
                setup: self.config.id.clone(),
                revision: store.clock.generate_revision(),
                retry: RetryColumns::default(),
                run_id: self.run_id.clone(),
                detail_tables: (!table_names.is_empty()).then(|| table_names.join(",")),
                ..std::mem::take(&mut record.entry)
            };
            attempts.entry(entry.id.clone()).or_default().push((record, entry));
        }
        let (records, entries): (Vec<_>, Vec<_>) = attempts.into_values().filter_map(select_winning_attempt).unzip();

        store.clear_competition_if(|_| Ok(true))?;
        let result = store.journal.run_append(|transaction| {
            let batch = Batch::new(store.clock.generate_revision(), entries.len());
            for_each_detail!(T => {
                batch.stage_details(transaction, &collect_keyed_rows::<T>(&entries, &records), &self.config_json)?
            });
            batch.stage_entries(transaction, &entries, &self.config_json)
        });
        result.map_err(|error| store.add_disk_error_context(error))?;
        self.commit_count += 1;
        if self.commit_count.is_multiple_of(COMMITS_PER_MERGE) { self.merge_small_batches() } else { Ok(()) }
    }

    /// Merges small batches, unless another process has committed a rewrite since the last call. Rewrites then stay
    /// rare for any number of writers, so readers, which restart after each one, make progress.
    fn merge_small_batches(&mut self) -> Result<()> {
        let store = &self.store;
        store.run_rewrite(|transaction| {
            if store.journal.read_head()? != self.last_head {
                return Ok(());
            }
            let small_batches = store.list_batches()?.into_iter().filter(is_small_batch).collect();
            stage_compaction(&Snapshot::new(store.get_root(), small_batches)?, &store.clock, None, transaction)
        })?;
        self.last_head = store.journal.read_head()?;
        Ok(())
    }
}

/// Returns the rows of `records` in table `T`, each with the id of the entry at the same index of `entries`.
fn collect_keyed_rows<T: DetailTable>(entries: &[EntryRow], records: &[EntryRecord]) -> Vec<Keyed<T>> {
    let mut rows = Vec::new();
    for (entry, record) in entries.iter().zip(records) {
        rows.extend(T::get_rows(record).into_owned().into_iter().map(|row| Keyed { id: entry.id.clone(), row }));
    }
    rows
}
