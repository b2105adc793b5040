//! A curator's verdicts on detections: their import, and their matching to the present detections.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use chrono::Utc;

use super::difference::{group_detections, match_detections};
use crate::error::{Classify, Context, ErrorKind, Result};
use crate::geometry::Pose;
use crate::manifest::verdicts::{DetectionSelector, VerdictRow, read_verdicts};
use crate::schema::history::CurationRow;
use crate::schema::ids::EmdbId;
use crate::schema::redaction::redact_text;
use crate::schema::rows::{DetectionRow, Keyed};
use crate::store::ResultStore;

/// Stores all verdicts in the table at `path`, or none, and returns their number. A row replaces the earlier verdict on
/// its detection, and a row without a verdict and a note removes it.
pub fn import_curation(store: &ResultStore, path: &Path) -> Result<usize> {
    let imported_rows = read_verdicts(path)?;
    store.replace_curation(|snapshot| {
        let all_detections = snapshot.read_details()?;
        let mut rows = match_curation(snapshot.read_curation()?, &all_detections);
        let detections = group_detections(all_detections);
        let mut new_rows = BTreeMap::new();
        for imported in &imported_rows {
            let row = resolve_row(imported, &detections).with_context(|| format!("line {}", imported.line_number))?;
            new_rows.insert((row.id.clone(), row.rank), row);
        }
        rows.retain(|row| !new_rows.contains_key(&(row.id.clone(), row.rank)));
        rows.extend(new_rows.into_values().filter(|row| row.verdict.is_some() || row.note.is_some()));
        Ok(rows)
    })?;
    Ok(imported_rows.len())
}

/// Sets the `rank` of each of `rows` to that of the detection that it matches.
pub(super) fn match_curation(mut rows: Vec<CurationRow>, detections: &[Keyed<DetectionRow>]) -> Vec<CurationRow> {
    let ids: HashSet<&str> = rows.iter().map(|row| row.id.as_str()).collect();
    let detections = group_detections(detections.iter().filter(|detection| ids.contains(&*detection.id)).cloned());
    rows.sort_by(|a, b| a.id.cmp(&b.id));
    for entry_rows in rows.chunk_by_mut(|a, b| a.id == b.id) {
        let detections = detections.get(&entry_rows[0].id).map_or(&[][..], Vec::as_slice);
        let placements: Vec<_> = entry_rows.iter().map(|row| (row.kind, row.pose)).collect();
        for (row, index) in entry_rows.iter_mut().zip(match_detections(&placements, detections)) {
            row.rank = index.map(|index| detections[index].rank);
        }
    }
    rows
}

fn resolve_row(imported: &VerdictRow, detections: &BTreeMap<String, Vec<DetectionRow>>) -> Result<CurationRow> {
    const KIND: ErrorKind = ErrorKind::InvalidArgument;
    let find_emdb_entry = || detections.get_key_value(&imported.id.parse::<EmdbId>().ok()?.to_string());
    let entry = detections.get_key_value(&imported.id).or_else(find_emdb_entry);
    let (id, detections) = entry.or_kind(KIND, || format!("no entry with a detection has the id {}", imported.id))?;
    let detection = match imported.selector {
        DetectionSelector::Position(kind, centre) => {
            let index = match_detections(&[(kind, Pose::from(centre))], detections)[0];
            let [x, y, z] = <[f64; 3]>::from(centre);
            &detections[index.or_kind(KIND, || format!("{id} has no {} detection at {x}, {y}, {z}", kind.name()))?]
        }
        DetectionSelector::Rank(rank) => (detections.iter().find(|detection| detection.rank == rank))
            .or_kind(KIND, || format!("{id} has no detection of rank {rank}"))?,
    };
    Ok(CurationRow {
        id: id.clone(),
        rank: Some(detection.rank),
        kind: detection.kind,
        pose: detection.pose,
        verdict: imported.verdict,
        note: imported.note.as_deref().map(redact_text),
        curated_at: Utc::now(),
    })
}
