//! Compaction: dropping superseded rows, merging small batches, and amending entries.

use std::collections::BTreeMap;

use super::batch::{Batch, MAX_BATCH_ENTRY_COUNT, RevisionClock};
use super::journal::Transaction;
use super::snapshot::{Snapshot, SnapshotBatch};
use super::superseded::{has_superseded_tables, stage_superseded_migration, stage_superseded_results};
use crate::error::Result;
use crate::schema::part::FORMAT;
use crate::schema::rows::{EntryRow, for_each_detail};

/// Small batches are merged only when there are more than this many.
const MAX_SMALL_BATCH_COUNT: usize = 4;

/// A function that may change an entry's row, and returns whether it did.
pub type EntryEditor<'a> = &'a dyn Fn(&mut EntryRow) -> bool;

pub fn is_small_batch(batch: &Batch) -> bool {
    batch.entry_count < MAX_BATCH_ENTRY_COUNT / 2
}

/// Stages the changes that leave each entry of `snapshot` in one batch, and few batches small.
pub fn stage_compaction(
    snapshot: &Snapshot,
    clock: &RevisionClock,
    editor: Option<EntryEditor>,
    transaction: &mut Transaction,
) -> Result<()> {
    let read_edited_entries = |index| -> Result<(Vec<EntryRow>, bool)> {
        let mut entries = snapshot.read_batch_entries(index)?;
        let is_changed = editor.is_some_and(|edit| entries.iter_mut().fold(false, |any, entry| edit(entry) | any));
        Ok((entries, is_changed))
    };
    if let Some((index, _)) = snapshot.superseded_results.first() {
        // The directory may have been deleted to save space.
        if !has_superseded_tables(snapshot.root) {
            stage_superseded_migration(snapshot.root, &snapshot.batches[*index].settings, transaction)?;
        }
        stage_superseded_results(snapshot, clock, transaction)?;
    }
    let mut is_merged = vec![false; snapshot.batches.len()];
    for group in group_batches(&snapshot.batches) {
        let mut entries = Vec::new();
        for &index in &group {
            entries.append(&mut read_edited_entries(index)?.0);
            snapshot.batches[index].batch.stage_removal(transaction);
            is_merged[index] = true;
        }
        if !entries.is_empty() {
            let batch = Batch::new(clock.generate_revision(), entries.len());
            let settings = &snapshot.batches[group[0]].settings;
            for_each_detail!(T => {
                let rows = snapshot.read_batch_details::<T>(group.iter().copied())?;
                batch.stage_details(transaction, &rows, settings)?
            });
            batch.stage_entries(transaction, &entries, settings)?;
        }
    }
    // A batch that loses no rows keeps its detail parts.
    for (index, stored) in snapshot.batches.iter().enumerate() {
        if !is_merged[index] && (stored.duplicate_count > 0 || editor.is_some()) {
            let (entries, is_changed) = read_edited_entries(index)?;
            if is_changed || stored.duplicate_count > 0 {
                stored.batch.stage_entries(transaction, &entries, &stored.settings)?;
            }
        }
    }
    Ok(())
}

/// Returns the indices of each set of batches that is rewritten as one. A set has only batches with equal settings.
fn group_batches(batches: &[SnapshotBatch]) -> Vec<Vec<usize>> {
    let mut indices_by_settings: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
    for (index, stored) in batches.iter().enumerate() {
        indices_by_settings.entry(&stored.settings).or_default().push(index);
    }
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for indices in indices_by_settings.into_values() {
        let small_count = indices.iter().filter(|&&index| is_small_batch(&batches[index].batch)).count();
        let mut capacity = None;
        for index in indices {
            let stored = &batches[index];
            // A batch of an earlier format can arrive after the migration, from a process that was still running.
            let is_outdated =
                stored.superseded_count > 0 || !stored.incomplete_ids.is_empty() || stored.format < FORMAT;
            if is_outdated || (small_count > MAX_SMALL_BATCH_COUNT && is_small_batch(&stored.batch)) {
                let entry_count = stored.batch.entry_count.saturating_sub(stored.superseded_count);
                capacity = capacity.and_then(|capacity: usize| capacity.checked_sub(entry_count)).or_else(|| {
                    groups.push(Vec::new());
                    Some(MAX_BATCH_ENTRY_COUNT.saturating_sub(entry_count))
                });
                groups.last_mut().expect("a group was started").push(index);
            }
        }
    }
    groups
}
