//! Selects the stored results whose complex has to be built again.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::shard::Shard;
use super::stored::{ComplexRebuild, EntryIndex, PlannedEntry, RebuildReason, StoredEntry};
use crate::archive::Location;
use crate::error::Result;
use crate::modeling::ModelSet;
use crate::pipeline::context::PipelineContext;
use crate::schema::input::{InputEntry, MapSource, Source};
use crate::schema::rows::{ComplexStatus, EntryRow, EntryStatus};
use crate::store::ResultStore;

pub struct RebuildPlanner<'a> {
    pub context: &'a PipelineContext,
    pub index: &'a EntryIndex,
    pub shard: Shard,
    /// Whether the command concerns the whole directory, as a sweep or a threshold does. It then completes every stored
    /// complex whose map is local or cached, and downloads no map for that.
    pub is_directory_wide: bool,
}

impl RebuildPlanner<'_> {
    /// Plans the rebuilds of `entries`, and appends the unlisted entries that need one. Returns the number of those.
    pub fn add_rebuilds(&self, store: &ResultStore, entries: &mut Vec<PlannedEntry>) -> Result<usize> {
        let reasons = self.find_reasons(entries);
        if reasons.is_empty() {
            return Ok(0);
        }
        let mut records = store.read_snapshot(|tables| tables.read_records(|row| reasons.contains_key(&row.id)))?;
        for planned in entries.iter_mut() {
            let Some(record) = records.remove(&planned.entry.id) else { continue };
            planned.rebuild = Some(Box::new(ComplexRebuild { record, reason: reasons[&planned.entry.id] }));
        }
        let listed_count = entries.len();
        for (id, record) in records {
            let entry = restore_entry(&record.entry);
            // Models that have changed or moved apply only when a command names the entry.
            if compute_digest(&entry) == record.entry.modeling.model_files_digest {
                let (stored, reason) = (Some(Box::new(self.index[&id].clone())), RebuildReason::Unlisted);
                let rebuild = Some(Box::new(ComplexRebuild { record, reason }));
                entries.push(PlannedEntry { entry, stored, listed: None, rebuild });
            }
        }
        Ok(entries.len() - listed_count)
    }

    fn find_reasons(&self, entries: &[PlannedEntry]) -> HashMap<String, RebuildReason> {
        let (mut reasons, mut digests) = (HashMap::new(), HashMap::new());
        // A sweep names no models, so it must not replace those of an earlier run.
        for PlannedEntry { entry, stored, .. } in entries.iter().filter(|planned| planned.listed.is_none()) {
            let Some(stored) = stored.as_deref().filter(|stored| has_result(stored)) else { continue };
            let key = (&entry.antibody_models, &entry.antigen_model);
            if *digests.entry(key).or_insert_with(|| compute_digest(entry)) != stored.model_files_digest {
                reasons.insert(entry.id.clone(), RebuildReason::ChangedModels);
            } else if self.is_completable(&entry.id, stored, &entry.map) {
                reasons.insert(entry.id.clone(), RebuildReason::Incomplete);
            }
        }
        if self.is_directory_wide {
            let listed_ids: HashSet<&String> = entries.iter().map(|planned| &planned.entry.id).collect();
            let is_unlisted = |&(id, stored): &(&String, &StoredEntry)| {
                stored.complex_status.is_some()
                    && has_result(stored)
                    && !stored.has_failed()
                    && !listed_ids.contains(id)
                    && self.shard.contains_id(id)
                    && self.is_completable(id, stored, &parse_source(&stored.map))
            };
            reasons.extend(self.index.iter().filter(is_unlisted).map(|(id, _)| (id.clone(), RebuildReason::Unlisted)));
        }
        reasons
    }

    /// Returns whether the complex is outdated or lacks its file, and this command may read `map` for it.
    fn is_completable(&self, id: &str, stored: &StoredEntry, map: &MapSource) -> bool {
        let is_incomplete = match stored.complex_status {
            Some(ComplexStatus::Outdated) => true,
            Some(ComplexStatus::Built) => self.context.files.lacks_complex(id),
            Some(ComplexStatus::Consensus) | None => false,
        };
        let is_readable = |location: Location| match &location {
            Location::File(path) => path.is_file(),
            Location::Url(_) => !self.is_directory_wide || self.context.archive.is_local_or_cached(&location),
        };
        is_incomplete && (stored.summary.detections.is_empty() || self.context.locate_map(map).is_ok_and(is_readable))
    }
}

fn has_result(stored: &StoredEntry) -> bool {
    stored.summary.status == EntryStatus::Ok && stored.get_up_to_date_inputs().is_some()
}

fn compute_digest(entry: &InputEntry) -> Option<String> {
    ModelSet::compute_digest(&entry.antibody_models, entry.antigen_model.as_deref())
}

fn parse_source<Id: std::str::FromStr>(name: &str) -> Source<Id> {
    match name.parse() {
        _ if Path::new(name).is_absolute() => Source::File(name.into()),
        Ok(id) => Source::Archive(id),
        Err(_) => Source::Url(name.to_owned()),
    }
}

/// Returns the inputs that the ChimeraX script and the complex of a stored entry need.
pub fn restore_entry(row: &EntryRow) -> InputEntry {
    let is_cubic = row.geometry.voxel_x == row.geometry.voxel_y && row.geometry.voxel_x == row.geometry.voxel_z;
    InputEntry {
        structures: row.structure.iter().flat_map(|names| names.split(',')).map(parse_source).collect(),
        // The row does not show whether the voxel size was overridden. Setting the header's own value has no effect.
        voxel_size: row.geometry.voxel_x.filter(|_| is_cubic && row.wrong_voxel_size != Some(true)),
        min_level: row.min_level,
        antibody_models: row.modeling.antibody_models.iter().flatten().map(PathBuf::from).collect(),
        antigen_model: row.modeling.antigen_model.as_ref().map(PathBuf::from),
        ..InputEntry::new(row.id.clone(), parse_source(&row.map))
    }
}
