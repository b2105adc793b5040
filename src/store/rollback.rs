//! Access to the results of an earlier configuration, and their restoration.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::batch::{Batch, MAX_BATCH_ENTRY_COUNT};
use super::history::MapIdentity;
use super::migration::rows::read_upgraded_part;
use super::result_store::ResultStore;
use super::snapshot::Snapshot;
use super::superseded::SUPERSEDED_DIRECTORY;
use crate::error::{Classify, ErrorKind, Mismatch, Result, ensure};
use crate::schema::codec::row;
use crate::schema::rows::{EntryRow, EntryStatus, RetryColumns, for_each_detail};
use crate::schema::settings::{CONFIG_FILE, RunConfig};

row! {
    struct RevisionColumn { revision: i64 => "revision" }
}

impl ResultStore {
    /// Calls `read` with an earlier configuration and a snapshot of its latest superseded result for each entry.
    ///
    /// `setup_id` selects the configuration. `None` selects the one with the newest result, other than the
    /// present configuration.
    pub fn read_superseded<T>(
        &self,
        setup_id: Option<&str>,
        mut read: impl FnMut(&RunConfig, &Snapshot) -> Result<T>,
    ) -> Result<T> {
        let directory = self.get_root().join(SUPERSEDED_DIRECTORY);
        self.journal.run_read(|| {
            let (config, batches) = self.find_superseded_batches(setup_id)?;
            read(&config, &Snapshot::new(&directory, batches)?)
        })
    }

    /// Makes an earlier configuration, selected as in [`ResultStore::read_superseded`], the present one, and restores its
    /// results for the entries whose inputs have not changed since. Returns the configuration, and by id
    /// the revisions that the restored results had.
    ///
    /// `before_commit` is called with the ids of those entries, and again after a conflict.
    pub fn restore_superseded(
        &self,
        setup_id: Option<&str>,
        mut before_commit: impl FnMut(&HashSet<&str>) -> Result<()>,
    ) -> Result<(RunConfig, HashMap<String, i64>)> {
        self.compact_tables()?;
        let directory = self.get_root().join(SUPERSEDED_DIRECTORY);
        let restored = self.run_rewrite(|transaction| {
            let (config, batches) = self.find_superseded_batches(setup_id)?;
            let model_path = self.get_model_path(&config);
            ensure!(
                model_path.exists(),
                InvalidStore,
                "the model of the earlier results, {}, is missing",
                model_path.display()
            );
            let snapshot = Snapshot::new(&directory, batches)?;
            let mut present_rows: HashMap<String, EntryRow> =
                self.create_snapshot()?.map_entries(|row| (row.id.clone(), row))?.into_iter().collect();
            let mut revisions = HashMap::new();
            let restore_row = |earlier: EntryRow| {
                let is_restorable = |present: &EntryRow| {
                    present.setup != config.id
                        && [present.status, earlier.status].iter().all(|&status| status != EntryStatus::Obsolete)
                        && MapIdentity::from_row(present).is_same_map(&MapIdentity::from_row(&earlier))
                        && present.fingerprint == earlier.fingerprint
                };
                let present = present_rows.remove(&earlier.id).filter(is_restorable)?;
                revisions.insert(present.id, earlier.revision);
                Some(EntryRow {
                    metadata: present.metadata,
                    extra: present.extra,
                    resolution: present.resolution,
                    map_version: present.map_version,
                    revision: self.clock.generate_revision(),
                    retry: RetryColumns::default(),
                    attempts: 0,
                    run_id: None,
                    ..earlier
                })
            };
            let entries: Vec<EntryRow> = snapshot.map_entries(restore_row)?.into_iter().flatten().collect();
            before_commit(&entries.iter().map(|entry| &*entry.id).collect())?;

            // The configuration comes first, so that running writers stop.
            transaction.put_file(CONFIG_FILE, &config.to_pretty_json())?;
            let settings = config.to_json();
            for chunk in entries.chunks(MAX_BATCH_ENTRY_COUNT) {
                let batch = Batch::new(self.clock.generate_revision(), chunk.len());
                let ids: HashSet<&str> = chunk.iter().map(|entry| &*entry.id).collect();
                for_each_detail!(T => {
                    let mut rows = snapshot.read_details::<T>()?;
                    rows.retain(|row| ids.contains(&*row.id));
                    batch.stage_details(transaction, &rows, &settings)?
                });
                batch.stage_entries(transaction, chunk, &settings)?;
            }
            Ok((config, revisions))
        })?;
        self.compact_tables()?;
        Ok(restored)
    }

    fn find_superseded_batches(&self, setup_id: Option<&str>) -> Result<(RunConfig, Vec<Batch>)> {
        let directory = self.get_root().join(SUPERSEDED_DIRECTORY);
        // The values are the configuration, its batches and its newest revision.
        let mut setups: BTreeMap<String, (RunConfig, Vec<Batch>, i64)> = BTreeMap::new();
        // A configuration has no superseded result if its successor has screened only new entries, or none.
        let superseded_batches = Batch::list_all(&directory)?.into_iter().map(|batch| (batch, true));
        for (batch, is_superseded) in
            superseded_batches.chain(self.list_batches()?.into_iter().map(|batch| (batch, false)))
        {
            let path = if is_superseded { &directory } else { self.get_root() }.join(batch.get_part_path::<EntryRow>());
            let part = read_upgraded_part::<RevisionColumn>(&path)?;
            let config: RunConfig = serde_json::from_str(&part.settings)
                .or_kind(ErrorKind::InvalidStore, || format!("{} has invalid settings", path.display()))?;
            let (_, batches, revision) = setups.entry(config.id.clone()).or_insert((config, Vec::new(), i64::MIN));
            batches.extend(is_superseded.then_some(batch));
            *revision = part.rows.iter().fold(*revision, |newest, row| newest.max(row.revision));
        }
        let (config, batches, _) = match setup_id {
            Some(setup_id) => {
                let known_ids = format!("one of [{}]", setups.keys().cloned().collect::<Vec<_>>().join(", "));
                let mismatch = Mismatch::new("the setup", known_ids, setup_id);
                setups.remove(setup_id).or_kind(ErrorKind::InvalidArgument, || mismatch)?
            }
            None => {
                setups.remove(&self.require_config()?.id);
                setups
                    .into_values()
                    .max_by_key(|(.., revision)| *revision)
                    .or_kind(ErrorKind::InvalidArgument, || {
                        format!("{} has no results of an earlier model or earlier settings", self.get_root().display())
                    })?
            }
        };
        Ok((config, batches))
    }
}
