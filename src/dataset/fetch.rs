//! Fetches one system, crops and resamples its map, and labels it.

use std::fmt::Display;

use xxhash_rust::xxh3::xxh3_64;

use super::directory::DatasetDirectory;
use super::format::{StoredAntibody, SystemRecord};
use super::system::{DatasetOptions, ExclusionReason, IncludedSystem, SplitMethod, System};
use crate::archive::{Archive, Location, Requirement};
use crate::error::{Error, Result};
use crate::geometry::{Bounds, Kind, Pose};
use crate::map::{self, GridSelection, ResampledMap, UnsupportedMap};
use crate::schema::input::{ChainPair, InputEntry, Source, StructureSource};
use crate::schema::rows::StructureStatus;
use crate::simulate::Label;
use crate::structure::Structure;
use crate::template::place_templates;
use crate::truth::Reference;

pub(super) type SystemOutcome = Result<IncludedSystem, ExclusionReason>;

/// Processes `system`, unless `directory` has its record. Fails only if `directory` cannot be written.
pub(super) fn fetch_system(
    mut system: System,
    archive: &Archive,
    directory: &DatasetDirectory,
    options: &DatasetOptions,
) -> Result<SystemOutcome> {
    if let Err(reason) = resolve_system(&mut system, archive, options) {
        return Ok(Err(reason));
    }
    let file_stem = get_file_stem(&system, archive);
    // Release 0.2.0 stored a system with unrecognised listed chains as antibody-free.
    let is_valid = |record: &SystemRecord| {
        record.unusable_reason.is_some() || !record.antibodies.is_empty() || system.entry.chain_pairs.is_empty()
    };
    let record = match directory.read_record(&file_stem).filter(is_valid) {
        Some(record) => record,
        None => {
            let mut record = SystemRecord { file_stem, unusable_reason: None, antibodies: Vec::new() };
            let loaded = match &system.poses {
                Some(poses) => load_grids_with_poses(&system.entry, poses, archive),
                None => load_grids_with_structures(&system.entry, archive),
            };
            match loaded {
                Ok((grids, antibodies)) => {
                    directory.write_grids(&record.file_stem, &grids)?;
                    record.antibodies = antibodies;
                }
                Err(ExclusionReason::Unusable(message)) => record.unusable_reason = Some(message),
                Err(failure) => return Ok(Err(failure)),
            }
            directory.write_record(&record)?;
            record
        }
    };
    Ok(match record.unusable_reason {
        Some(message) => Err(ExclusionReason::unusable(message)),
        None => Ok(IncludedSystem { system, record }),
    })
}

/// Fills the missing structures and date of `system` from EMDB, and checks that it qualifies.
fn resolve_system(system: &mut System, archive: &Archive, options: &DatasetOptions) -> Result<(), ExclusionReason> {
    let System { entry, date, split, poses } = system;
    let needs_structures = poses.is_none() && entry.structures.is_empty() && options.fetches_fitted_models;
    let needs_date = date.is_none() && split.is_none() && options.split_method == SplitMethod::Date;
    if let Source::Archive(id) = entry.map
        && (needs_structures || needs_date)
    {
        let metadata = archive.fetch_metadata(&id)?;
        if needs_structures {
            entry.structures = metadata.fitted_pdbs.into_iter().map(Source::Archive).collect();
        }
        (entry.resolution, *date) = (entry.resolution.or(metadata.resolution), date.or(metadata.released));
    }
    if poses.is_none() && entry.structures.is_empty() {
        return Err(ExclusionReason::unusable("no structure or poses to label the map"));
    }
    if needs_date && date.is_none() {
        return Err(ExclusionReason::unusable("no date for the split"));
    }
    entry.resolution.map_or(Ok(()), |resolution| options.check_resolution(resolution))
}

/// Returns a safe file name prefix, with a digest of all inputs that determine the grids and the labels.
fn get_file_stem(System { entry, poses, .. }: &System, archive: &Archive) -> String {
    fn identify<Id: Display>(source: &Source<Id>, archive: &Archive) -> (String, Option<String>) {
        let Source::File(path) = source else { return (source.to_format_1_string(), None) };
        (source.to_string(), archive.fetch_version(&Location::File(path.clone()), Requirement::Optional).ok().flatten())
    }
    let structures: Vec<_> = entry.structures.iter().map(|source| identify(source, archive)).collect();
    let listed: Vec<_> = entry.chain_pairs.iter().map(|antibody| (&antibody.heavy, &antibody.light)).collect();
    let inputs = (&entry.id, identify(&entry.map, archive), structures, listed, entry.voxel_size);
    let sanitize =
        |character: char| if character.is_ascii_alphanumeric() || character == '-' { character } else { '_' };
    let prefix: String = entry.id.chars().take(60).map(sanitize).collect();
    let mut json = serde_json::to_vec(&inputs).expect("strings and numbers serialise");
    if let Some(poses) = poses {
        let labels: Vec<_> =
            poses.iter().map(|&(kind, pose)| StoredAntibody::from_label(Label { kind, pose })).collect();
        json.extend(serde_json::to_vec(&labels).expect("strings and numbers serialise"));
    }
    format!("{prefix}-{:016x}", xxh3_64(&json))
}

/// Loads the full map. The templates at `poses` must overlay it, which detects poses in another frame.
fn load_grids_with_poses(
    entry: &InputEntry,
    poses: &[(Kind, Pose)],
    archive: &Archive,
) -> Result<(ResampledMap, Vec<StoredAntibody>), ExclusionReason> {
    let grids = load_grids(entry, archive, None)?;
    if !poses.is_empty() {
        let reference = Reference::new(vec![(String::new(), place_templates(poses))], &[])?;
        let truth = reference.align_to_map(&grids.lanczos, &grids.header.get_grid_to_map_transform());
        if truth.status != StructureStatus::Ok {
            return Err(ExclusionReason::unusable("the templates at the given poses do not overlay the map"));
        }
    }
    Ok((grids, poses.iter().map(|&(kind, pose)| StoredAntibody::from_label(Label { kind, pose })).collect()))
}

fn load_grids_with_structures(
    entry: &InputEntry,
    archive: &Archive,
) -> Result<(ResampledMap, Vec<StoredAntibody>), ExclusionReason> {
    let load_structure = |source: &StructureSource| {
        let location = source.locate(|id| archive.locate_structure(id))?;
        Ok((source.to_string(), archive.parse_file(&location, Requirement::Required, Structure::from_bytes)?))
    };
    let structures = entry.structures.iter().map(load_structure).collect::<Result<_>>()?;
    let reference = build_reference(structures, &entry.chain_pairs)?;
    let grids = load_grids(entry, archive, Some(reference.get_crop_bounds()))?;
    let truth = reference.align_to_map(&grids.lanczos, &grids.header.get_grid_to_map_transform());
    if truth.status != StructureStatus::Ok {
        return Err(ExclusionReason::unusable("the structure does not overlay the map"));
    }
    if truth.antibodies.is_empty() && !entry.chain_pairs.is_empty() {
        return Err(ExclusionReason::unusable("none of the listed antibodies lies in the map"));
    }
    Ok((grids, truth.antibodies.iter().map(StoredAntibody::from).collect()))
}

/// Recognises the antibodies of `structures`. A system with an unrecognised `listed` antibody is unusable, because
/// training would treat that density as background.
fn build_reference(structures: Vec<(String, Structure)>, listed: &[ChainPair]) -> Result<Reference, ExclusionReason> {
    let error = match Reference::new(structures.clone(), listed) {
        Ok(reference) => return Ok(reference),
        Err(error) => error,
    };
    // SAbDab2 renames some chains. Their antibodies are then recognised by sequence alone.
    let chains = || structures.iter().flat_map(|(_, structure)| &structure.chains);
    let mut listed_names = listed.iter().flat_map(|antibody| std::iter::once(&antibody.heavy).chain(&antibody.light));
    let has_renamed_chain = listed_names.any(|name| !chains().any(|chain| chain.name.eq_ignore_ascii_case(name)));
    let reference = Reference::new(structures, &[])?;
    let deposited_count = reference.collect_antibodies().iter().filter(|antibody| antibody.operator.is_none()).count();
    if has_renamed_chain && deposited_count >= listed.len() {
        return Ok(reference);
    }
    Err(ExclusionReason::unusable(format_args!("a listed antibody is not recognised: {error}")))
}

fn load_grids(entry: &InputEntry, archive: &Archive, crop: Option<Bounds>) -> Result<ResampledMap, ExclusionReason> {
    let options = map::MapOptions {
        voxel_size: entry.voxel_size,
        crop,
        grids: GridSelection::LanczosAndTrilinear,
        ..Default::default()
    };
    let location = entry.map.locate(|id| Ok(archive.locate_map(id)))?;
    let classify =
        |error: Error| if error.is::<UnsupportedMap>() { ExclusionReason::unusable(error) } else { error.into() };
    archive.read_map(&location, options, |body, _, stream| stream.read(body)).map_err(classify)
}
