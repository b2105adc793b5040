//! Changes to a stored row that leave its result intact, and the `warning` column.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::schema::rows::{AntigenStatus, ComplexStatus, StructureStatus};
use crate::store::{self, EntryStatus};

/// The start of the warning for an entry whose EMDB metadata was unavailable. It comes last in the `warning` column.
pub const METADATA_WARNING_PREFIX: &str = "no metadata: ";

#[derive(Clone, Debug)]
pub enum Amendment {
    /// Replaces the descriptive columns of an entry whose inputs are unchanged.
    SetMetadata(Box<EntryMetadata>),
    /// Replaces only the columns from EMDB, on a result that outlives a later attempt.
    SetArchiveMetadata(Box<store::ArchiveMetadata>),
    /// Replaces the names of inputs that have moved.
    SetInputNames {
        map: String,
        structure: Option<String>,
        fingerprint: String,
    },
    /// Records a version of the unchanged map from another source.
    SetMapVersion(String),
    /// Records the checksum of the unchanged map.
    SetMapMd5(String),
    /// Removes the record of a failed attempt from a result that has turned out to be up to date.
    ClearFailure,
    MarkObsolete,
}

impl Amendment {
    pub fn apply_to(&self, row: &mut store::EntryRow) {
        match self.clone() {
            Amendment::SetMetadata(metadata) => {
                let EntryMetadata { archive, resolution, extra, metadata_warning } = *metadata;
                (row.metadata, row.resolution, row.extra) = (archive, resolution, extra);
                row.warning = format_warnings(row, metadata_warning);
            }
            Amendment::SetArchiveMetadata(metadata) => row.metadata = *metadata,
            Amendment::SetInputNames { map, structure, fingerprint } => {
                (row.map, row.fingerprint) = (map, fingerprint);
                row.structure = structure.or(row.structure.take());
            }
            Amendment::SetMapVersion(version) => row.map_version = Some(version),
            Amendment::SetMapMd5(md5) => row.map_md5 = Some(md5),
            Amendment::ClearFailure => (row.retry, row.attempts) = (store::RetryColumns::default(), 0),
            Amendment::MarkObsolete => {
                (row.status, row.retry, row.attempts) = (EntryStatus::Obsolete, store::RetryColumns::default(), 0)
            }
        }
    }
}

/// The columns that describe an entry and can change without screening it again.
#[derive(Clone, Debug, PartialEq)]
pub struct EntryMetadata {
    pub archive: store::ArchiveMetadata,
    resolution: Option<f64>,
    extra: BTreeMap<String, String>,
    pub metadata_warning: Option<String>,
}

impl EntryMetadata {
    /// Moves the columns out of `row`.
    pub fn take_from(row: &mut store::EntryRow) -> EntryMetadata {
        EntryMetadata {
            archive: std::mem::take(&mut row.metadata),
            resolution: row.resolution,
            extra: std::mem::take(&mut row.extra),
            metadata_warning: take_metadata_warning(row),
        }
    }

    /// Returns a hash that is comparable within one process only.
    pub fn compute_digest(&self) -> u64 {
        let store::ArchiveMetadata {
            title,
            method,
            contour_level,
            fitted_pdbs,
            deposited,
            released,
            updated,
            header_version,
        } = &self.archive;
        let numbers = [*contour_level, self.resolution].map(|number| number.map(f64::to_bits));
        let mut hasher = DefaultHasher::new();
        header_version.hash(&mut hasher);
        (title, method, numbers, fitted_pdbs, [deposited, released, updated], &self.extra, &self.metadata_warning)
            .hash(&mut hasher);
        hasher.finish()
    }
}

fn take_metadata_warning(row: &mut store::EntryRow) -> Option<String> {
    let mut warning = row.warning.take()?;
    Some(warning.split_off(warning.find(METADATA_WARNING_PREFIX)?))
}

/// Formats the `warning` column again after a change to the result in `row`.
pub fn update_warnings(row: &mut store::EntryRow) {
    let metadata_warning = take_metadata_warning(row);
    row.warning = format_warnings(row, metadata_warning);
}

/// Returns the `warning` column: the warnings that follow from the result in `row`, then `metadata_warning`.
pub fn format_warnings(row: &store::EntryRow, metadata_warning: Option<String>) -> Option<String> {
    let is_misplaced = row.structure_status == Some(StructureStatus::Misplaced);
    let structure_error = row.structure_error.as_ref().filter(|_| row.error.is_none());
    let warnings = [
        structure_error.map(|error| format!("screened without its structure: {error}")),
        is_misplaced.then(|| "its structure does not overlay its map".into()),
        format_corrections(row),
        row.modeling.model_error.clone(),
        (row.modeling.antigen_status == Some(AntigenStatus::Doubtful))
            .then(|| "the antigen model has no confident pose".into()),
        (row.modeling.complex_status == Some(ComplexStatus::Outdated))
            .then(|| "its detections have changed; run it with its map to rebuild the complex and the contacts".into()),
        metadata_warning,
    ];
    warnings.into_iter().flatten().reduce(|text, warning| format!("{text}; {warning}"))
}

fn format_corrections(row: &store::EntryRow) -> Option<String> {
    let [is_mirrored, is_inverted, is_rescaled, is_cleaned] =
        [row.wrong_hand, row.inverted_contrast, row.wrong_voxel_size, row.artefact_removed]
            .map(|flag| flag == Some(true));
    // A row without a verdict is from a release that reported a wrong hand without correcting it.
    if row.verdict.is_none() {
        return is_mirrored.then(|| "the mirrored map contains an antibody; check the map's hand".into());
    }
    let corrections = [
        is_mirrored.then(|| "wrong hand (flipped along z)".to_owned()),
        is_inverted.then(|| "inverted contrast".to_owned()),
        row.geometry.voxel_x.filter(|_| is_rescaled).map(|size| format!("voxel size ({size} Å instead of 1 Å)")),
        is_cleaned.then(|| "an artefact or fill value".to_owned()),
    ];
    let corrections = corrections.into_iter().flatten().reduce(|text, correction| format!("{text}, {correction}"))?;
    Some(format!("the map was corrected for: {corrections}"))
}
