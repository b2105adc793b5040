//! Computation of the `changes` table, by comparing the tables with the baseline.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use chrono::Utc;
use xxhash_rust::xxh3::xxh3_64;

use super::curation::match_curation;
use super::difference::{group_detections, is_found, list_differences};
use crate::error::Result;
use crate::schema::history::{ChangeRow, ChangeTrigger, ChangeType, RunCommand, RunRow};
use crate::schema::rows::{DetectionRow, EntryRow, EntryStatus, Keyed, StructureStatus, TrueAntibody};
use crate::store::{Baseline, BaselineEntry, HistoryUpdate, MapIdentity, ResultStore, Snapshot};

/// The number of entries that a warning names.
const MAX_LISTED_ID_COUNT: usize = 10;

/// Records the changes that no run has recorded yet, because it was killed or because another command made them.
pub fn record_changes(store: &ResultStore) -> Result<()> {
    record_changes_and_run(store, None)
}

/// Stores `finished_run` together with all unrecorded changes. Warns of antibodies that a new map has lost.
pub(super) fn record_changes_and_run(store: &ResultStore, finished_run: Option<&RunRow>) -> Result<()> {
    let run_id = finished_run.map(|run| run.run_id.as_str());
    let changes =
        store.update_history(finished_run, |snapshot, baseline| compare_with_baseline(snapshot, baseline, run_id))?;
    if finished_run.is_some_and(|run| run.command == RunCommand::Sweep) && !changes.is_empty() {
        let mut counts: BTreeMap<ChangeType, usize> = BTreeMap::new();
        changes.iter().for_each(|row| *counts.entry(row.change).or_default() += 1);
        let items: Vec<_> = counts.iter().map(|(change, count)| format!("{} ({count})", change.name())).collect();
        log::info!("Changes: {}.", items.join(", "));
    }
    let is_lost_with_map = |row: &&ChangeRow| row.change == ChangeType::Lost && row.trigger == Some(ChangeTrigger::Map);
    let ids: BTreeSet<&str> = changes.iter().filter(is_lost_with_map).map(|row| row.id.as_str()).collect();
    if !ids.is_empty() {
        let listed_ids = ids.iter().copied().take(MAX_LISTED_ID_COUNT).collect::<Vec<_>>().join(", ");
        let suffix = if ids.len() > MAX_LISTED_ID_COUNT { " and others" } else { "" };
        log::warn!(
            "an antibody was lost with the replaced map of {listed_ids}{suffix}; the changes table has the details"
        );
    }
    Ok(())
}

/// Without a `baseline`, the tables become the baseline and nothing has changed.
fn compare_with_baseline(
    snapshot: &Snapshot,
    baseline: Option<Baseline>,
    run_id: Option<&str>,
) -> Result<HistoryUpdate> {
    let all_detections = snapshot.read_details::<DetectionRow>()?;
    let curation = match_curation(snapshot.read_curation()?, &all_detections);
    let mut new_detections = group_detections(all_detections.into_iter().filter(is_found));
    let mut truth: HashMap<String, Vec<TrueAntibody>> = HashMap::new();
    snapshot.read_details()?.into_iter().for_each(|Keyed { id, row }| truth.entry(id).or_default().push(row));

    let has_baseline = baseline.is_some();
    let Baseline { entries, detections } = baseline.unwrap_or_default();
    let mut old_entries: HashMap<String, BaselineEntry> =
        entries.into_iter().map(|entry| (entry.id.clone(), entry)).collect();
    let mut old_detections = group_detections(detections);
    let (mut baseline, mut changes, changed_at) = (Baseline::default(), Vec::new(), Utc::now());
    snapshot.map_entries(|row| {
        let (old, before) = (old_entries.remove(&row.id), old_detections.remove(&row.id).unwrap_or_default());
        let new = summarize_entry(&row, truth.get(&row.id).map_or(&[], Vec::as_slice), old.as_ref());
        // A failure says nothing about antibodies, so the next result is compared with the previous one.
        let after = match row.status {
            EntryStatus::Failed => before.clone(),
            _ => new_detections.remove(&row.id).unwrap_or_default(),
        };
        let is_amended = old.as_ref().is_some_and(|old| old.revision == Some(row.revision));
        let create_change = |change, before, after| ChangeRow {
            run_id: if is_amended { run_id.map(str::to_owned) } else { row.run_id.clone() },
            changed_at,
            id: row.id.clone(),
            change,
            trigger: find_trigger(old.as_ref(), &new),
            kind: None,
            before,
            after,
            revision_before: old.as_ref().and_then(|old| old.revision),
            revision_after: row.revision,
            rank_before: None,
            rank_after: None,
        };
        if has_baseline {
            let entry_changes = list_entry_changes(old.as_ref(), &new).into_iter();
            changes.extend(entry_changes.map(|(change, before, after)| create_change(change, before, after)));
            changes.extend(list_differences(&before, &after).into_iter().map(|difference| {
                let [text_before, text_after] = difference.format_sides();
                let [rank_before, rank_after] = [difference.before, difference.after].map(|row| Some(row?.rank));
                let kind = Some(difference.kind);
                ChangeRow { kind, rank_before, rank_after, ..create_change(difference.change, text_before, text_after) }
            }));
        }
        baseline.detections.extend(after.into_iter().map(|detection| Keyed { id: row.id.clone(), row: detection }));
        baseline.entries.push(new);
    })?;
    Ok(HistoryUpdate { baseline, changes, curation })
}

/// Returns the baseline of `row`. What the row does not determine is retained from `old`.
fn summarize_entry(row: &EntryRow, truth: &[TrueAntibody], old: Option<&BaselineEntry>) -> BaselineEntry {
    if let Some(old) = old.filter(|_| row.status == EntryStatus::Failed) {
        return BaselineEntry { status: row.status, ..old.clone() };
    }
    let (structure_summary, truth_digest) = match row.structure_status {
        Some(StructureStatus::Ok | StructureStatus::Misplaced) => {
            // The PDB ids are preferred, and a path is reduced to its file name, so that a move is no revision.
            let sources = row.pdb_id.as_deref().or(row.structure.as_deref()).unwrap_or_default().split(',');
            let names: Vec<_> = sources.filter_map(|source| source.rsplit(std::path::is_separator).next()).collect();
            let round_centre = |antibody: &TrueAntibody| antibody.pose.translation.vector.map(|x| x.round() as i64);
            let centres: Vec<_> =
                truth.iter().map(|antibody| (antibody.kind.name(), <[i64; 3]>::from(round_centre(antibody)))).collect();
            let noun = if truth.len() == 1 { "antibody" } else { "antibodies" };
            let digest = xxh3_64(serde_json::json!(centres).to_string().as_bytes());
            (Some(format!("{}: {} {noun}", names.join(","), truth.len())), Some(format!("{digest:016x}")))
        }
        _ => old.map(|old| (old.structure_summary.clone(), old.truth_digest.clone())).unwrap_or_default(),
    };
    BaselineEntry {
        id: row.id.clone(),
        status: row.status,
        revision: (row.status != EntryStatus::Failed).then_some(row.revision),
        setup: row.setup.clone(),
        map_identity: MapIdentity::from_row(row),
        structure_summary,
        truth_digest,
    }
}

fn find_trigger(old: Option<&BaselineEntry>, new: &BaselineEntry) -> Option<ChangeTrigger> {
    match old.filter(|old| old.revision.is_some()) {
        None => new.revision.map(|_| ChangeTrigger::FirstResult),
        Some(old) if !old.map_identity.is_same_map(&new.map_identity) => Some(ChangeTrigger::Map),
        Some(old) => (old.setup != new.setup).then_some(ChangeTrigger::Setup),
    }
}

/// Returns the changes that concern no single detection, each with its value before and after.
fn list_entry_changes(
    old: Option<&BaselineEntry>,
    new: &BaselineEntry,
) -> Vec<(ChangeType, Option<String>, Option<String>)> {
    let format_status = |entry: &BaselineEntry| Some(entry.status.name().to_owned());
    let Some(old) = old else { return vec![(ChangeType::NewEntry, None, format_status(new))] };
    let mut changes = Vec::new();
    if old.status != new.status {
        let change = if new.status == EntryStatus::Obsolete { ChangeType::Obsolete } else { ChangeType::StatusChanged };
        changes.push((change, format_status(old), format_status(new)));
    }
    if old.revision.is_some()
        && (&old.structure_summary, &old.truth_digest) != (&new.structure_summary, &new.truth_digest)
    {
        changes.push((ChangeType::ModelRevised, old.structure_summary.clone(), new.structure_summary.clone()));
    }
    changes
}
