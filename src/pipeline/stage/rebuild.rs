//! Builds the complex of a stored result again. It reads the map, but keeps the detections and runs no network.

use super::attempt::{Attempt, Completion};
use super::complex::{EntryModels, save_structures};
use super::load::{LoadedMap, load_map};
use super::resolve::{ResolvedEntry, load_reference};
use crate::detect::StoredCorrections;
use crate::error::{Classify, ErrorKind, Result, ensure};
use crate::pipeline::context::PipelineContext;
use crate::pipeline::plan::{ComplexRebuild, InputChange, RebuildReason};
use crate::schema::rows::{EntryRecord, EntryRow, StructureStatus};
use crate::structure::Structure;

/// Completes an `attempt` whose detections are up to date, by rebuilding its complex if that is planned.
///
/// If the map cannot be read, the attempt fails only if the user has changed its models.
pub fn rebuild_complex(context: &PipelineContext, attempt: &mut Attempt, change: InputChange) -> Result<Completion> {
    let Some(ComplexRebuild { mut record, reason }) = attempt.rebuild.take().map(|rebuild| *rebuild) else {
        return Ok(Completion::UpToDate(change));
    };
    let mut row = std::mem::take(&mut record.entry);
    let complex = match update_rows(context, attempt, reason, &mut row, &mut record) {
        Ok(complex) => complex,
        Err(error) if reason == RebuildReason::ChangedModels || context.cancellation.is_cancelled() => {
            return Err(attempt.classify_fetch_error(context, error));
        }
        Err(error) => {
            log::warn!("{}: the complex and the contacts were not rebuilt: {error}", row.id);
            return Ok(Completion::UpToDate(change));
        }
    };
    save_structures(&context.files, &context.archive, &attempt.entry, &row, &record, complex.as_ref())?;
    Ok(Completion::Rebuilt(change, Box::new(EntryRecord { entry: row, ..record })))
}

fn update_rows(
    context: &PipelineContext,
    attempt: &mut Attempt,
    reason: RebuildReason,
    row: &mut EntryRow,
    record: &mut EntryRecord,
) -> Result<Option<Structure>> {
    if !record.candidates.iter().any(|candidate| candidate.accepted) {
        row.modeling = context.pool.install(|| EntryModels::read(&attempt.entry)).into_columns();
        record.antigens.clear();
        return Ok(None);
    }
    let has_structures = matches!(row.structure_status, Some(StructureStatus::Ok | StructureStatus::Misplaced));
    let reference = if has_structures { load_reference(context, attempt)? } else { None };
    attempt.row.map_md5 = attempt.row.map_md5.take().or_else(|| row.map_md5.clone());
    let resolved = ResolvedEntry { map: context.locate_map(&attempt.entry.map)?, reference };
    let LoadedMap { prepared, truth, models, reservation: _reservation } = load_map(context, attempt, resolved)?;
    // The resolve stage has compared the versions of the other entries, and loading has verified any checksum.
    ensure!(
        reason != RebuildReason::Unlisted || row.map_md5.is_some() || attempt.row.map_version == row.map_version,
        InvalidMap,
        "the map has changed since it was screened"
    );
    context.pool.install(|| {
        let prepared = prepared.restore_corrections(&get_corrections(row));
        let prepared = prepared.or_kind(ErrorKind::InvalidMap, || "the stored corrections do not apply to the map")?;
        let truth = truth.map(|truth| truth.align_to_corrected_map(&prepared, row));
        Ok(models.add_complex(&prepared, truth.as_ref(), row, record))
    })
}

fn get_corrections(row: &EntryRow) -> StoredCorrections {
    StoredCorrections {
        // A row without a verdict is from a release that reported a wrong hand without correcting it.
        is_mirrored: row.wrong_hand == Some(true) && row.verdict.is_some(),
        is_inverted: row.inverted_contrast == Some(true),
        artefact_count: row.artefact_count.unwrap_or(0),
        voxel_size: row.geometry.voxel_x.filter(|_| row.wrong_voxel_size == Some(true)),
    }
}
