//! Computation of the `matches` and `metrics` tables from the other tables.

use std::collections::{BTreeMap, HashMap};

use crate::error::Result;
use crate::schema::rows::{MetricRow, StructureStatus};
use crate::score::{Prediction, ScoringCase, TrueAntibody, score_cases};
use crate::store::{CandidateRow, DetectionRow, EntryRow, EntryStatus, Keyed, ResultStore, Snapshot};

/// Why an entry is not scored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ScoringExclusion {
    /// The entry is failed, skipped or obsolete.
    NoResult,
    /// The entry has no structure.
    NoStructure,
    /// The structure does not overlay the map.
    MisplacedStructure,
    /// The structure could not be read.
    UnreadableStructure,
}

/// Rewrites `matches` and `metrics`, and returns the metrics.
pub fn rescore(store: &ResultStore) -> Result<Vec<MetricRow>> {
    store.replace_scores(|tables| Ok(score_cases(&read_cases(tables)?)))
}

/// Returns the number of entries for each exclusion that occurs. The key `None` counts the scored entries.
pub fn count_scoring_exclusions(store: &ResultStore) -> Result<BTreeMap<Option<ScoringExclusion>, usize>> {
    let mut counts = BTreeMap::new();
    for exclusion in store.read_snapshot(|tables| tables.map_entries(|entry| find_exclusion(&entry)))? {
        *counts.entry(exclusion).or_default() += 1;
    }
    Ok(counts)
}

fn find_exclusion(entry: &EntryRow) -> Option<ScoringExclusion> {
    match (entry.status, entry.structure_status) {
        (EntryStatus::Ok, Some(StructureStatus::Ok)) => None,
        (EntryStatus::Ok, Some(StructureStatus::Misplaced)) => Some(ScoringExclusion::MisplacedStructure),
        (EntryStatus::Ok, Some(StructureStatus::Failed)) => Some(ScoringExclusion::UnreadableStructure),
        (EntryStatus::Ok, None) => Some(ScoringExclusion::NoStructure),
        _ => Some(ScoringExclusion::NoResult),
    }
}

pub(super) fn read_cases(tables: &Snapshot) -> Result<Vec<ScoringCase>> {
    let cases = tables.map_entries(|entry| {
        let status = entry.structure_status.filter(|_| entry.status == EntryStatus::Ok)?;
        let (id, pdb_id, resolution) = (entry.id, entry.pdb_id, entry.resolution);
        Some(ScoringCase { id, pdb_id, resolution, status, truth: Vec::new(), candidates: Vec::new() })
    })?;
    let mut cases: Vec<ScoringCase> = cases.into_iter().flatten().collect();
    if cases.is_empty() {
        return Ok(cases);
    }
    cases.sort_by(|a, b| a.id.cmp(&b.id));
    let indices: HashMap<String, usize> =
        cases.iter().enumerate().map(|(index, case)| (case.id.clone(), index)).collect();
    for Keyed { id, row } in tables.read_details::<TrueAntibody>()? {
        if let Some(&index) = indices.get(&id) {
            cases[index].truth.push(row);
        }
    }
    for Keyed { id, row: CandidateRow { detection, accepted, .. } } in tables.read_details()? {
        if let Some(&index) = indices.get(&id) {
            let accepted = accepted && detection.forced != Some(true);
            let DetectionRow { rank, kind, pose, model_distance, model_overlap, .. } = detection;
            cases[index].candidates.push(Prediction { rank, kind, pose, accepted, model_distance, model_overlap });
        }
    }
    for case in &mut cases {
        case.truth.sort_by_key(|antibody| antibody.number);
        case.candidates.sort_by_key(|candidate| candidate.rank);
    }
    Ok(cases)
}
