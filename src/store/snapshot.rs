//! Consistent reads of a directory's tables, with each entry once.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::batch::{Batch, PENDING_RUN_PREFIX, get_derived_part_path};
use super::disk;
use super::migration::rows::{read_upgraded_entries, read_upgraded_part};
use super::precedence::{has_result, mark_incomplete, select_winning_attempt};
use crate::error::{Mismatch, Result, bail};
use crate::schema::codec::{RecordBatch, encode_rows, row};
use crate::schema::history::{ChangeRow, CurationRow, RunRow};
use crate::schema::rows::{
    DetailTable, EntryRow, Keyed, MatchRow, MetricRow, TABLE_NAMES, Table, for_each_derived, for_each_detail,
};

row! {
    /// The columns of `entries` that are needed to create a snapshot.
    struct IndexRow {
        id: String => "id",
        detail_tables: Option<String> => "detail_tables",
    }
}

/// The tables at one moment, as they will be after migration and compaction.
pub struct Snapshot<'a> {
    pub(super) root: &'a Path,
    pub(super) batches: Vec<SnapshotBatch>,
    /// The results that lose to a later attempt, each with the index of its batch.
    pub(super) superseded_results: Vec<(usize, EntryRow)>,
    /// For each id that is in several batches, the index of the winning batch and the winning row.
    duplicate_entries: HashMap<String, (usize, EntryRow)>,
}

pub(super) struct SnapshotBatch {
    pub batch: Batch,
    pub settings: String,
    pub format: u32,
    /// The number of entries that are also in another batch.
    pub duplicate_count: usize,
    /// The number of entries for which another batch wins.
    pub superseded_count: usize,
    /// The required detail parts that were deleted.
    pub missing_parts: BTreeSet<PathBuf>,
    /// The entries that had rows in `missing_parts`.
    pub incomplete_ids: HashSet<String>,
}

impl<'a> Snapshot<'a> {
    pub(super) fn new(root: &'a Path, batches: Vec<Batch>) -> Result<Snapshot<'a>> {
        let mut snapshot =
            Snapshot { root, batches: Vec::new(), superseded_results: Vec::new(), duplicate_entries: HashMap::new() };
        let mut first_batch_indices = HashMap::new();
        let (mut duplicate_ids, mut overlapping_indices) = (HashSet::new(), BTreeSet::new());
        for (index, batch) in batches.into_iter().enumerate() {
            let part = read_upgraded_part::<IndexRow>(&root.join(batch.get_part_path::<EntryRow>()))?;
            let (missing_parts, incomplete_ids) = find_missing_parts(root, &batch, &part.rows)?;
            first_batch_indices.reserve(part.rows.len());
            for IndexRow { id, .. } in part.rows {
                if let Some(&first_index) = first_batch_indices.get(&id) {
                    overlapping_indices.extend([first_index, index]);
                    duplicate_ids.insert(id);
                } else {
                    first_batch_indices.insert(id, index);
                }
            }
            snapshot.batches.push(SnapshotBatch {
                batch,
                settings: part.settings,
                format: part.format,
                duplicate_count: 0,
                superseded_count: 0,
                missing_parts,
                incomplete_ids,
            });
        }

        let mut attempts: HashMap<String, Vec<(usize, EntryRow)>> = HashMap::new();
        for index in overlapping_indices {
            for entry in snapshot.read_attempts(index)?.into_iter().filter(|entry| duplicate_ids.contains(&entry.id)) {
                snapshot.batches[index].duplicate_count += 1;
                snapshot.batches[index].superseded_count += 1;
                attempts.entry(entry.id.clone()).or_default().push((index, entry));
            }
        }
        for entry_attempts in attempts.into_values() {
            let mut results: Vec<_> = entry_attempts.iter().filter(|(_, entry)| has_result(entry)).cloned().collect();
            let Some((index, entry)) = select_winning_attempt(entry_attempts) else { continue };
            // Rows with equal revisions are copies of one result.
            results.retain(|(_, result)| result.revision != entry.revision);
            results.sort_by_key(|(_, result)| result.revision);
            results.dedup_by_key(|(_, result)| result.revision);
            snapshot.superseded_results.append(&mut results);
            snapshot.batches[index].superseded_count -= 1;
            snapshot.duplicate_entries.insert(entry.id.clone(), (index, entry));
        }
        Ok(snapshot)
    }

    /// Reads every row of `entries`, in no defined order.
    pub fn read_entries(&self) -> Result<Vec<EntryRow>> {
        self.map_entries(|entry| entry)
    }

    /// Applies `transform` to every row of `entries`, with only one batch of rows in memory at a time.
    pub fn map_entries<T>(&self, mut transform: impl FnMut(EntryRow) -> T) -> Result<Vec<T>> {
        let mut values = Vec::with_capacity(self.batches.iter().map(|stored| stored.batch.entry_count).sum());
        for index in 0..self.batches.len() {
            values.extend(self.read_batch_entries(index)?.into_iter().map(&mut transform));
        }
        Ok(values)
    }

    /// Reads a detail table. The rows of an entry are adjacent, in the order in which they were committed.
    pub fn read_details<T: DetailTable>(&self) -> Result<Vec<Keyed<T>>> {
        self.read_batch_details(0..self.batches.len())
    }

    /// Reads the `matches` table.
    pub fn read_matches(&self) -> Result<Vec<MatchRow>> {
        self.read_derived_table()
    }

    /// Reads the `metrics` table.
    pub fn read_metrics(&self) -> Result<Vec<MetricRow>> {
        self.read_derived_table()
    }

    /// Reads the `runs` table, in order of the runs' start.
    pub fn read_runs(&self) -> Result<Vec<RunRow>> {
        Ok(read_runs(self.root)?.0)
    }

    /// Reads the `changes` table, oldest first.
    pub fn read_changes(&self) -> Result<Vec<ChangeRow>> {
        self.read_derived_table()
    }

    /// Reads the `curation` table.
    pub fn read_curation(&self) -> Result<Vec<CurationRow>> {
        self.read_derived_table()
    }

    /// Reads the table named `table_name` as Arrow record batches. There is at least one batch, which may be empty.
    pub fn read_record_batches(&self, table_name: &str) -> Result<Vec<RecordBatch>> {
        if table_name == EntryRow::NAME {
            return self.encode_batches(|index| self.read_batch_entries(index));
        }
        if table_name == RunRow::NAME {
            return Ok(vec![encode_rows(&self.read_runs()?)?]);
        }
        for_each_detail!(T => if table_name == T::NAME {
            return self.encode_batches(|index| self.read_batch_details::<T>([index]));
        });
        for_each_derived!(T => if table_name == T::NAME {
            return Ok(vec![encode_rows(&self.read_derived_table::<T>()?)?]);
        });
        bail!(InvalidArgument, Mismatch::new("table name", format!("one of {}", TABLE_NAMES.join(", ")), table_name))
    }

    fn encode_batches<T: Table>(&self, read_rows: impl Fn(usize) -> Result<Vec<T>>) -> Result<Vec<RecordBatch>> {
        if self.batches.is_empty() {
            return Ok(vec![encode_rows::<T>(&[])?]);
        }
        (0..self.batches.len()).map(|index| encode_rows(&read_rows(index)?)).collect()
    }

    fn read_derived_table<T: Table>(&self) -> Result<Vec<T>> {
        Ok(read_upgraded_part(&self.root.join(get_derived_part_path::<T>()))?.rows)
    }

    /// Reads the `entries` part of the batch at `index`, including superseded rows.
    fn read_attempts(&self, index: usize) -> Result<Vec<EntryRow>> {
        let stored = &self.batches[index];
        let mut entries = read_upgraded_entries(&self.root.join(stored.batch.get_part_path::<EntryRow>()))?;
        entries.iter_mut().filter(|entry| stored.incomplete_ids.contains(&entry.id)).for_each(mark_incomplete);
        Ok(entries)
    }

    pub(super) fn read_batch_entries(&self, index: usize) -> Result<Vec<EntryRow>> {
        let mut entries = self.read_attempts(index)?;
        entries.retain_mut(|entry| match self.duplicate_entries.get(&entry.id) {
            Some((winning_index, winner)) => {
                entry.clone_from(winner);
                *winning_index == index
            }
            None => true,
        });
        Ok(entries)
    }

    pub(super) fn read_batch_details<T: DetailTable>(
        &self,
        indices: impl IntoIterator<Item = usize>,
    ) -> Result<Vec<Keyed<T>>> {
        let mut rows = Vec::new();
        for index in indices {
            let stored = &self.batches[index];
            let is_retained = |row: &Keyed<T>| {
                !stored.incomplete_ids.contains(&row.id)
                    && self.duplicate_entries.get(&row.id).is_none_or(|(winning_index, _)| *winning_index == index)
            };
            rows.extend(self.read_stored_details(index)?.into_iter().filter(is_retained));
        }
        Ok(rows)
    }

    /// Reads the part in table `T` of the batch at `index`, including superseded rows.
    pub(super) fn read_stored_details<T: DetailTable>(&self, index: usize) -> Result<Vec<Keyed<T>>> {
        Ok(read_upgraded_part(&self.root.join(self.batches[index].batch.get_part_path::<T>()))?.rows)
    }
}

/// Returns the rows of `runs` in order of their start, and the relative paths of the table's pending parts.
pub(super) fn read_runs(root: &Path) -> Result<(Vec<RunRow>, Vec<PathBuf>)> {
    let names = disk::list_directory(&root.join(RunRow::NAME))?.into_iter();
    let pending_names = names.filter(|name| name.starts_with(PENDING_RUN_PREFIX));
    let pending_paths: Vec<PathBuf> = pending_names.map(|name| Path::new(RunRow::NAME).join(name)).collect();
    let mut runs: Vec<RunRow> = Vec::new();
    for path in std::iter::once(&get_derived_part_path::<RunRow>()).chain(&pending_paths) {
        runs.append(&mut read_upgraded_part(&root.join(path))?.rows);
    }
    // The sort is stable, so the merged row of a run is retained if its pending part has not been removed yet.
    runs.sort_by(|a, b| (a.started_at, &a.run_id).cmp(&(b.started_at, &b.run_id)));
    runs.dedup_by(|a, b| a.run_id == b.run_id);
    Ok((runs, pending_paths))
}

/// Returns the required detail parts of `batch` that are missing, and the ids of the `rows` that refer to them.
fn find_missing_parts(root: &Path, batch: &Batch, rows: &[IndexRow]) -> Result<(BTreeSet<PathBuf>, HashSet<String>)> {
    let (mut missing_parts, mut incomplete_ids) = (BTreeSet::new(), HashSet::new());
    for_each_detail!(T => {
        let path = root.join(batch.get_part_path::<T>());
        let has_rows = |row: &&IndexRow| row.detail_tables.iter().flat_map(|names| names.split(',')).any(|name| name == T::NAME);
        let mut dependent_rows = rows.iter().filter(has_rows).peekable();
        // A concurrent compaction removes the `entries` part first, so checking it last rules out that cause.
        if T::IS_REQUIRED
            && dependent_rows.peek().is_some()
            && !disk::has_file(&path)?
            && disk::has_file(&root.join(batch.get_part_path::<EntryRow>()))?
        {
            incomplete_ids.extend(dependent_rows.map(|row| row.id.clone()));
            missing_parts.insert(path);
        }
    });
    Ok((missing_parts, incomplete_ids))
}
