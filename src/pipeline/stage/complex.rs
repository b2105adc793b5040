//! Builds an entry's complex from its detections and its model files, and converts the complex to rows and files.

use crate::archive::Archive;
use crate::detect::PreparedMap;
use crate::error::{Error, Result};
use crate::geometry::{Kind, Pose};
use crate::modeling::{self, AntigenChain, Complex, Contact, DensityMap, ModelSet, PlacedAntibody};
use crate::pipeline::ArtifactWriter;
use crate::schema::input::InputEntry;
use crate::schema::rows::{
    AntibodyColumns, AntigenStatus, ComplexStatus, ContactRow, DetailTable, DetectionRow, EntryRecord, EntryRow,
    ModelingColumns, StructureStatus,
};
use crate::structure::Structure;
use crate::truth::Truth;

/// An entry's model files, with the columns that identify them.
pub struct EntryModels {
    pub set: ModelSet,
    columns: ModelingColumns,
}

impl EntryModels {
    pub fn read(entry: &InputEntry) -> EntryModels {
        let (antibody_paths, antigen_path) = (&entry.antibody_models, entry.antigen_model.as_deref());
        let antibody_names: Vec<String> = antibody_paths.iter().map(|path| path.display().to_string()).collect();
        // The digest comes first, so that a file that changes in between is read again by the next run.
        let columns = ModelingColumns {
            model_files_digest: ModelSet::compute_digest(antibody_paths, antigen_path),
            antibody_models: (!antibody_names.is_empty()).then_some(antibody_names),
            antigen_model: antigen_path.map(|path| path.display().to_string()),
            modeling_digest: Some(modeling::get_asset_digest().into()),
            ..ModelingColumns::default()
        };
        EntryModels { set: ModelSet::read(antibody_paths, antigen_path), columns }
    }

    /// Returns the columns of an entry that has no detection.
    pub fn into_columns(self) -> ModelingColumns {
        ModelingColumns { model_error: format_errors(&self.set.errors), ..self.columns }
    }

    /// Builds the complex around the detections of `record`, and replaces the rows that describe it. An unusable model
    /// is reported in `model_error`. Returns the complex, unless it has nothing but the consensus variable domains.
    pub fn add_complex(
        self,
        prepared: &PreparedMap,
        truth: Option<&Truth>,
        row: &mut EntryRow,
        record: &mut EntryRecord,
    ) -> Option<Structure> {
        let overlaying_truth = truth.filter(|truth| truth.status == StructureStatus::Ok);
        let mut chains = Vec::new();
        for (chain, bounds, operator) in overlaying_truth.into_iter().flat_map(Truth::iter_antigen_chains) {
            let (pose, copy) = operator.map(|operator| (operator.transform, operator.name.clone())).unzip();
            chains.push(AntigenChain { chain, bounds, pose: pose.unwrap_or_default(), copy });
        }
        let (poses, (grid, grid_to_map)) = (list_poses(record), prepared.get_density());
        let (complex, errors) =
            self.set.build_complex(&DensityMap { grid, grid_to_map }, &poses, &chains, prepared.get_templates());

        let is_extended = |antibody: &PlacedAntibody| antibody.elbow_angle.is_some() || antibody.model.is_some();
        let has_file = complex.antibodies.iter().any(is_extended) || !complex.antigen_chains.is_empty();
        let complex_status = if has_file { ComplexStatus::Built } else { ComplexStatus::Consensus };
        let antigen_status = match &complex.docking {
            Some(docking) if docking.copies.is_empty() => Some(AntigenStatus::Doubtful),
            Some(_) => Some(AntigenStatus::Docked),
            None => (!chains.is_empty() && !poses.is_empty()).then_some(AntigenStatus::Structure),
        };
        row.modeling = ModelingColumns {
            complex_status: (!poses.is_empty()).then_some(complex_status),
            antigen_status,
            antigen_copy_count: complex.docking.as_ref().map(|docking| docking.copies.len() as u32),
            antigen_correlation: complex.docking.as_ref().map(|docking| docking.best_correlation),
            model_error: format_errors(&errors),
            ..self.columns
        };
        let structure = has_file.then(|| complex.to_structure());
        replace_rows(complex, record);
        structure
    }
}

fn format_errors(errors: &[Error]) -> Option<String> {
    errors.iter().map(Error::to_string).reduce(|text, error| format!("{text}; {error}"))
}

/// Replaces the contacts and antigens of `record`, and the antibody columns of its accepted candidates.
fn replace_rows(complex: Complex, record: &mut EntryRecord) {
    let accepted = record.candidates.iter_mut().filter(|candidate| candidate.accepted);
    let mut ranks = Vec::new();
    for (candidate, antibody) in accepted.zip(complex.antibodies) {
        ranks.push(candidate.detection.rank);
        candidate.detection.antibody = AntibodyColumns {
            has_constant_domains: Some(antibody.elbow_angle.is_some()),
            elbow_angle: antibody.elbow_angle,
            relative_density: antibody.relative_density,
            correlation: antibody.model.as_ref().map(|model| model.correlation),
            margin: antibody.model.as_ref().and_then(|model| model.margin),
            model: antibody.model.map(|model| model.name),
        };
    }
    let to_row = |Contact { rank, chain, copy, residue, distance }| ContactRow {
        rank: ranks[rank - 1],
        chain,
        copy,
        residue_number: residue.number.into(),
        insertion_code: residue.insertion_code.map(|code| char::from(code).into()),
        residue_name: String::from_utf8_lossy(residue.name()).into_owned(),
        distance,
    };
    record.contacts = complex.contacts.into_iter().map(to_row).collect();
    record.antigens = complex.antigen_traces;
}

/// Returns the kind and pose of each detection of `record`.
pub fn list_poses(record: &EntryRecord) -> Vec<(Kind, Pose)> {
    DetectionRow::get_rows(record).iter().map(|detection| (detection.kind, detection.pose)).collect()
}

/// Writes the entry's `complex`, placed models and scripts, and removes those of an earlier result.
pub fn save_structures(
    files: &ArtifactWriter,
    archive: &Archive,
    entry: &InputEntry,
    row: &EntryRow,
    record: &EntryRecord,
    complex: Option<&Structure>,
) -> Result<()> {
    // The complex comes first, because the script opens it if it exists.
    files.save_complex(&entry.id, complex, &row.geometry)?;
    files.save_placed_models(&entry.id, files.render_placed_models(archive, entry, row, record)?)
}
