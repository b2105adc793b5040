//! Results that a later attempt replaced.
//!
//! `superseded/` has `entries` and the detail tables, in batches like those of the results directory. An entry can have
//! several results there, so the detail tables also have the `revision` column of `entries`.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use super::batch::{Batch, MAX_BATCH_ENTRY_COUNT, RevisionClock, get_empty_part_path};
use super::journal::Transaction;
use super::snapshot::Snapshot;
use crate::error::Result;
use crate::schema::codec::row;
use crate::schema::part;
use crate::schema::rows::{DetailTable, EntryRow, Keyed, Table, for_each_detail};

pub const SUPERSEDED_DIRECTORY: &str = "superseded";

row! {
    /// A row of a detail table in `superseded/`.
    pub struct RevisionKeyed<T> {
        id: String => "id",
        revision: i64 => "revision",
        row: T => "",
    }
}

impl<T: DetailTable> Table for RevisionKeyed<T> {
    const NAME: &'static str = T::NAME;
}

/// Stages copies of the results that compaction drops from `snapshot`.
pub fn stage_superseded_results(
    snapshot: &Snapshot,
    clock: &RevisionClock,
    transaction: &mut Transaction,
) -> Result<()> {
    // A group becomes one batch, so it has equal settings and no id twice. Its values are the source batch's index.
    type Group<'a> = BTreeMap<&'a str, (usize, &'a EntryRow)>;
    let mut groups_by_settings: BTreeMap<&str, Vec<Group>> = BTreeMap::new();
    for (index, entry) in &snapshot.superseded_results {
        let groups = groups_by_settings.entry(&snapshot.batches[*index].settings).or_default();
        let has_capacity =
            |group: &BTreeMap<&str, _>| group.len() < MAX_BATCH_ENTRY_COUNT && !group.contains_key(&*entry.id);
        match groups.iter_mut().find(|group| has_capacity(group)) {
            Some(group) => drop(group.insert(&entry.id, (*index, entry))),
            None => groups.push([(&*entry.id, (*index, entry))].into()),
        }
    }
    for (settings, groups) in groups_by_settings {
        for group in groups {
            let batch = Batch::new(clock.generate_revision(), group.len());
            let mut revisions_by_index: BTreeMap<usize, HashMap<&str, i64>> = BTreeMap::new();
            for (id, (index, entry)) in &group {
                revisions_by_index.entry(*index).or_default().insert(id, entry.revision);
            }
            for_each_detail!(T => {
                let mut rows = Vec::new();
                for (&index, revisions) in &revisions_by_index {
                    let add_revision = |Keyed { id, row }| Some(RevisionKeyed { revision: *revisions.get(&*id)?, id, row });
                    rows.extend(snapshot.read_stored_details::<T>(index)?.into_iter().filter_map(add_revision));
                }
                stage_part(&batch, &rows, settings, transaction)?
            });
            let entries: Vec<EntryRow> = group.into_values().map(|(_, entry)| entry.clone()).collect();
            stage_part(&batch, &entries, settings, transaction)?;
        }
    }
    Ok(())
}

/// Stages the empty part of each table, and every other part with the current columns.
pub fn stage_superseded_migration(root: &Path, settings: &str, transaction: &mut Transaction) -> Result<()> {
    fn stage_table<T: Table>(root: &Path, settings: &str, transaction: &mut Transaction) -> Result<()> {
        let (directory, empty_path) = (root.join(SUPERSEDED_DIRECTORY), get_empty_part_path::<T>());
        // Reading the column names fails for a foreign file.
        part::read_column_names(&directory.join(&empty_path))?;
        transaction
            .put_file(Path::new(SUPERSEDED_DIRECTORY).join(empty_path), &part::encode_part::<T>(&[], settings)?)?;
        Batch::list_all(&directory)?.iter().rev().try_for_each(|batch| {
            let part = part::read_part::<T>(&directory.join(batch.get_part_path::<T>()))?;
            stage_part(batch, &part.rows, &part.settings, transaction)
        })
    }
    for_each_detail!(T => stage_table::<RevisionKeyed<T>>(root, settings, transaction)?);
    stage_table::<EntryRow>(root, settings, transaction)
}

/// Returns whether the directory of the superseded results has been created.
pub fn has_superseded_tables(root: &Path) -> bool {
    root.join(SUPERSEDED_DIRECTORY).join(get_empty_part_path::<EntryRow>()).exists()
}

fn stage_part<T: Table>(batch: &Batch, rows: &[T], settings: &str, transaction: &mut Transaction) -> Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let path = Path::new(SUPERSEDED_DIRECTORY).join(batch.get_part_path::<T>());
    transaction.put_file(path, &part::encode_part(rows, settings)?)
}
