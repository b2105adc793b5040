//! The resolve stage: loads an entry's metadata and structures, and detects whether its inputs have changed.

use super::attempt::Attempt;
use super::refresh::refresh_truth;
use crate::archive::{EmdbMetadata, Location, Requirement};
use crate::error::{Error, ErrorKind, ErrorScope, Result, bail};
use crate::pipeline::amendment::{Amendment, METADATA_WARNING_PREFIX};
use crate::pipeline::context::PipelineContext;
use crate::pipeline::plan::{self, EXCLUDED_FINGERPRINT, InputChange, RebuildReason};
use crate::pipeline::request::FittedModels;
use crate::pipeline::settings::Count;
use crate::runtime::measure_seconds;
use crate::schema::ids::EmdbId;
use crate::schema::input::{Source, StructureSource};
use crate::schema::redaction::is_same_location;
use crate::schema::rows::StructureStatus;
use crate::store;
use crate::structure::Structure;
use crate::truth::Reference;

/// An entry whose map has to be read.
pub struct ResolvedEntry {
    pub map: Location,
    pub reference: Option<Reference>,
}

pub enum Resolution {
    Due(Box<ResolvedEntry>),
    UpToDate(InputChange),
    /// The stored rows, updated for a revised structure.
    Refreshed(Box<store::EntryRecord>),
}

pub fn resolve_entry(context: &PipelineContext, attempt: &mut Attempt) -> Result<Resolution> {
    if attempt.rebuild.as_ref().is_some_and(|rebuild| rebuild.reason == RebuildReason::Unlisted) {
        attempt.has_inferior_metadata = true;
        return Ok(Resolution::UpToDate(InputChange::Unchanged));
    }
    if let Source::Archive(id) = attempt.entry.map {
        let metadata = load_metadata(context, attempt, id);
        context.cancellation.check()?;
        if let Some(exclusion) = attempt.listed.as_ref().and_then(|listed| plan::find_exclusion(&metadata, listed)) {
            attempt.row.fingerprint = EXCLUDED_FINGERPRINT.into();
            let inputs = attempt.stored.as_ref().and_then(|stored| stored.get_up_to_date_inputs());
            let is_stored = inputs.is_some_and(|inputs| inputs.fingerprint == EXCLUDED_FINGERPRINT);
            return if is_stored { Ok(Resolution::UpToDate(InputChange::Unchanged)) } else { Err(exclusion) };
        }
        if attempt.entry.structures.is_empty() && context.fitted_models == FittedModels::Fetch {
            attempt.entry.structures = metadata.fitted_pdbs.into_iter().map(Source::Archive).collect();
        }
    }
    let map = context.locate_map(&attempt.entry.map)?;
    let map_version = resolve_map_version(context, attempt, &map)?;
    let detect_change = |attempt: &mut Attempt, structure_versions| {
        attempt.row.fingerprint = plan::compute_fingerprint(&attempt.entry, structure_versions);
        plan::detect_change(&attempt.entry, map_version.as_deref(), structure_versions, attempt.stored.as_deref())
    };
    let structure_versions: Vec<_> =
        attempt.entry.structures.iter().map(|source| read_structure_version(context, source)).collect();
    let mut change = detect_change(attempt, Some(&structure_versions));
    let mut reference = None;
    let revised_record = attempt.listed.as_mut().and_then(|listed| listed.stored_record.take());
    if let Some(record) = revised_record.filter(|_| change != InputChange::Modified) {
        let reference = load_reference(context, attempt)?;
        return Ok(
            match reference.as_ref().and_then(|reference| refresh_record(context, attempt, *record, reference)) {
                Some(record) => Resolution::Refreshed(Box::new(record)),
                None => Resolution::Due(Box::new(ResolvedEntry { map, reference })),
            },
        );
    } else if change == InputChange::Modified {
        reference = load_reference(context, attempt)?;
        if attempt.row.structure_error.is_some() {
            // A result that was screened without its structures is valid for as long as they are unavailable.
            change = detect_change(attempt, None);
        }
    }
    context.cancellation.check()?;
    Ok(match change {
        InputChange::Modified => Resolution::Due(Box::new(ResolvedEntry { map, reference })),
        InputChange::Unchanged | InputChange::Renamed => Resolution::UpToDate(change),
    })
}

/// Updates the stored `record` for `reference`, and makes its row that of `attempt`. Returns `None` if that needs the map.
fn refresh_record(
    context: &PipelineContext,
    attempt: &mut Attempt,
    record: store::EntryRecord,
    reference: &Reference,
) -> Option<store::EntryRecord> {
    if context.settings.crop_to_structure || context.settings.count == Some(Count::Truth) {
        return None;
    }
    let mut record = context.pool.install(|| refresh_truth(record, reference))?;
    let mut row = std::mem::take(&mut record.entry);
    attempt.amendments.iter().for_each(|amendment| amendment.apply_to(&mut row));
    let store::EntryRow { metadata, resolution, warning, .. } = std::mem::take(&mut attempt.row);
    attempt.row = store::EntryRow { metadata, resolution, warning, attempts: 0, ..row };
    Some(record)
}

/// Sets the row's expected checksum. Returns the stored version if the map is unchanged, and otherwise another value.
fn resolve_map_version(context: &PipelineContext, attempt: &mut Attempt, map: &Location) -> Result<Option<String>> {
    let listed = attempt.listed.as_ref().map(|listed| &listed.metadata);
    attempt.row.map_md5 = listed.and_then(|listed| listed.map_md5.clone());
    let Some(stored) = attempt.stored.as_deref() else { return Ok(None) };
    let Some(stored_version) = stored.get_up_to_date_inputs().map(|inputs| inputs.map_version.clone()) else {
        return Ok(None);
    };
    if let Some((listed_md5, stored_md5)) = attempt.row.map_md5.as_ref().zip(stored.map_md5.as_ref()) {
        return Ok(stored_version.filter(|_| listed_md5 == stored_md5));
    }
    let version = context.archive.fetch_version(map, Requirement::Required)?;
    let updated = attempt.row.metadata.updated;
    // While the server lags behind the listing, the listed checksum is not that of the served map.
    if listed.is_some_and(|listed| listed.updated <= updated) {
        attempt.amendments.extend(attempt.row.map_md5.clone().map(Amendment::SetMapMd5));
    }
    // A server's version cannot be compared with a mirror's, so after a change of source the update date decides.
    let is_not_updated = updated.is_some() && updated <= stored.updated && !stored.has_failed();
    match version.as_ref().zip(stored_version.as_ref()) {
        Some((new, old)) if is_not_updated && !plan::is_same_version_scheme(new, old) => {
            attempt.amendments.push(Amendment::SetMapVersion(new.clone()));
            Ok(stored_version)
        }
        _ => Ok(version),
    }
}

/// Returns the metadata from the entry's header, or else from the listing and the stored row.
fn load_metadata(context: &PipelineContext, attempt: &mut Attempt, id: EmdbId) -> EmdbMetadata {
    let (listed, stored, row) = (attempt.listed.as_deref(), attempt.stored.as_deref(), &mut attempt.row);
    let excluded = listed.filter(|listed| plan::find_exclusion(&listed.metadata, listed).is_some());
    let listed = listed.map(|listed| &listed.metadata);
    let header = match excluded {
        Some(excluded) => Ok(excluded.metadata.clone()),
        None => measure_seconds(&mut row.seconds.fetch_seconds, || context.archive.fetch_metadata(&id)),
    };
    let metadata = match header {
        Ok(header) => EmdbMetadata { updated: plan::select_update_date(&header, listed), ..header },
        Err(error) => {
            row.warning = Some(format!("{METADATA_WARNING_PREFIX}{error}"));
            attempt.has_inferior_metadata = listed.is_none() || stored.is_some_and(|stored| !stored.is_incomplete);
            let mut metadata = listed.cloned().unwrap_or_default();
            if let Some(stored) = stored.filter(|_| metadata.fitted_pdbs.is_empty()) {
                metadata.fitted_pdbs = stored.fitted_pdbs.iter().filter_map(|id| id.parse().ok()).collect();
            }
            metadata
        }
    };
    row.resolution = row.resolution.or(metadata.resolution);
    row.metadata = store::ArchiveMetadata {
        title: metadata.title.clone(),
        method: metadata.method.clone(),
        contour_level: metadata.contour_level,
        fitted_pdbs: metadata.fitted_pdbs.iter().map(ToString::to_string).collect(),
        deposited: metadata.deposited,
        released: metadata.released,
        updated: metadata.updated,
        header_version: metadata.header_version.clone(),
    };
    metadata
}

/// Returns the version of a local file. Remote structures have none, because that would cost a request per entry.
fn read_structure_version(context: &PipelineContext, source: &StructureSource) -> Option<String> {
    let Source::File(path) = source else { return None };
    context.archive.fetch_version(&Location::File(path.clone()), Requirement::Optional).ok().flatten()
}

/// Loads the entry's structures. If they are unavailable but optional, records the error in the row and returns `None`.
pub(super) fn load_reference(context: &PipelineContext, attempt: &mut Attempt) -> Result<Option<Reference>> {
    let requirement = find_structure_requirement(context, attempt);
    if attempt.entry.structures.is_empty() {
        let Some(requirement) = requirement else { return Ok(None) };
        bail!(MissingStructure, "{requirement}, and the entry has none");
    }
    attempt.row.structure = attempt.format_structure_names();
    let (entry, row) = (&attempt.entry, &mut attempt.row);
    let pdb_ids = entry.structures.iter().filter(|source| matches!(source, Source::Archive(_)));
    row.pdb_id = pdb_ids.map(ToString::to_string).reduce(|ids, id| format!("{ids},{id}"));

    let need = if requirement.is_some() { Requirement::Required } else { Requirement::Optional };
    let read_structure = |source: &StructureSource| {
        let location = source.locate(|id| context.archive.locate_structure(id))?;
        let parse = |bytes: &[u8]| context.pool.install(|| Structure::from_bytes(bytes));
        Ok((source.to_string(), context.archive.parse_file(&location, need, parse)?))
    };
    let structures: Result<_> =
        measure_seconds(&mut row.seconds.fetch_seconds, || entry.structures.iter().map(read_structure).collect());
    let reference = structures.and_then(|structures| {
        let create_reference =
            || Reference::with_templates(structures, &entry.chain_pairs, context.detector.get_templates());
        context.pool.install_timed(&mut row.seconds.prepare_seconds, create_reference)
    });
    reference.map(Some).or_else(|error: Error| {
        (row.structure_status, row.structure_error) = (Some(StructureStatus::Failed), Some(error.to_string()));
        let Some(requirement) = requirement else { return Ok(None) };
        let is_environment = error.kind().get_scope() == ErrorScope::Environment;
        Err(if is_environment { error } else { error.with_kind(ErrorKind::MissingStructure) }.context(requirement))
    })
}

/// Returns why the entry fails without its structures, if it does.
fn find_structure_requirement(context: &PipelineContext, attempt: &Attempt) -> Option<&'static str> {
    let has_structures = !attempt.entry.structures.is_empty();
    if context.settings.crop_to_structure {
        Some("the setting crop_to_structure needs a structure")
    } else if context.settings.count == Some(Count::Truth) && attempt.entry.count.is_none() {
        Some("the setting count = truth needs a structure")
    } else if has_structures
        && attempt
            .stored
            .as_ref()
            .is_some_and(|stored| stored.has_truth && is_same_location(&stored.map, &attempt.row.map))
    {
        Some("replacing a result that has truth rows needs its structure")
    } else {
        None
    }
}
