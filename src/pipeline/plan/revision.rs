//! Detection of fitted models that were revised under the same PDB id after their entry was screened.

use std::collections::{HashMap, HashSet};

use super::stored::{EntryIndex, PlannedEntry, StoredEntry};
use crate::archive::Archive;
use crate::error::Result;
use crate::schema::ids::PdbId;
use crate::store::ResultStore;

/// Returns the ids of the stored entries that have a revised structure.
pub fn find_revised_entries<'a>(archive: &Archive, index: &'a EntryIndex) -> HashSet<&'a str> {
    let Some(since) = index.values().filter(|stored| stored.has_truth).map(|stored| stored.finished_at).min() else {
        return HashSet::new();
    };
    let mut pdb_ids: Vec<PdbId> = index.values().flat_map(iter_pdb_ids).collect();
    pdb_ids.sort_unstable();
    pdb_ids.dedup();
    let revision_times = archive.fetch_revision_times(&pdb_ids, since).unwrap_or_else(|error| {
        log::warn!("revisions of fitted models are not detected in this sweep: {error}");
        HashMap::new()
    });
    let is_revised =
        |stored: &StoredEntry| iter_pdb_ids(stored).any(|id| revision_times.get(&id) > Some(&stored.finished_at));
    index.iter().filter(|(_, stored)| is_revised(stored)).map(|(id, _)| id.as_str()).collect()
}

fn iter_pdb_ids(stored: &StoredEntry) -> impl Iterator<Item = PdbId> {
    let names = stored.structure.iter().filter(|_| stored.has_truth).flat_map(|names| names.split(','));
    names.filter_map(|name| name.parse().ok())
}

/// Gives each of `entries` that has a revised model its stored rows, so that they can be updated without the map.
pub fn load_revised_records(store: &ResultStore, entries: &mut [PlannedEntry]) -> Result<()> {
    let is_revised = |planned: &PlannedEntry| planned.listed.as_ref().is_some_and(|listed| listed.has_revised_model);
    let ids: HashSet<&str> =
        entries.iter().filter(|planned| is_revised(planned)).map(|planned| &*planned.entry.id).collect();
    if ids.is_empty() {
        return Ok(());
    }
    let mut records = store.read_snapshot(|tables| tables.read_records(|row| ids.contains(&*row.id)))?;
    for planned in entries {
        if let Some(listed) = &mut planned.listed {
            listed.stored_record = records.remove(&planned.entry.id).map(Box::new);
        }
    }
    Ok(())
}
