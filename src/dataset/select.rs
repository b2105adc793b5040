//! Selects the systems to fetch from SAbDab summaries and manifests.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use super::format::Split;
use super::system::{DatasetOptions, ExclusionReason, System};
use crate::archive::Archive;
use crate::error::{Classify, Context, ErrorKind, Result, bail, ensure};
use crate::manifest::{self, poses, sabdab};
use crate::schema::ids::{EmdbId, PdbId};
use crate::schema::input::{InputEntry, Source};

/// An EMDB entry and its resolution in Å.
type FittedMap = (EmdbId, Option<f64>);
type Exclusions = Vec<(String, ExclusionReason)>;

/// Returns the systems of the input tables, and the cryo-EM entries of the summaries that do not qualify.
pub(super) fn select_systems(options: &DatasetOptions, archive: &Archive) -> Result<(Vec<System>, Exclusions)> {
    let (mut summary_rows, mut manifests) = (Vec::new(), Vec::new());
    for path in &options.tables {
        // A pipe can be read only once, so it is always treated as a manifest.
        match path.is_file().then(|| sabdab::read_summary(path)).transpose()?.flatten() {
            Some(rows) => summary_rows.extend(rows),
            None => manifests.push(path.to_string_lossy().into_owned()),
        }
    }
    let inputs = manifest::read_filtered_inputs(&manifests, &manifest::ScanFilter::default(), archive.config())
        .context("an input is neither a SAbDab summary nor a manifest")?;
    let mut systems: Vec<System> = inputs.entries.into_iter().map(convert_manifest_entry).collect::<Result<_>>()?;
    if let Some(path) = &options.pose_table {
        assign_poses(&mut systems, path)?;
    }

    let mut rows_by_pdb: BTreeMap<PdbId, Vec<sabdab::SummaryRow>> = BTreeMap::new();
    for row in summary_rows.into_iter().filter(|row| row.is_cryo_em) {
        rows_by_pdb.entry(row.pdb.clone()).or_default().push(row);
    }
    let maps_by_pdb = if rows_by_pdb.is_empty() { HashMap::new() } else { fetch_maps_by_pdb(archive)? };
    let manifest_structures: HashSet<_> = systems.iter().flat_map(|system| system.entry.structures.clone()).collect();
    rows_by_pdb.retain(|pdb, _| !manifest_structures.contains(&Source::Archive(pdb.clone())));
    let mut excluded = Vec::new();
    for (pdb, rows) in rows_by_pdb {
        match convert_summary_rows(&rows, maps_by_pdb.get(&pdb).map_or(&[], Vec::as_slice), options) {
            Ok(system) => systems.push(system),
            Err(reason) => excluded.push((pdb.to_string(), reason)),
        }
    }
    ensure!(
        !systems.is_empty(),
        InvalidDataset,
        "no entry qualifies: none is a cryo-EM entry with an antigen, a map and a sufficient resolution"
    );
    Ok((systems, excluded))
}

/// Gives each system that the pose table at `path` names its poses, in place of its structures.
fn assign_poses(systems: &mut [System], path: &Path) -> Result<()> {
    let mut poses_by_id = poses::read_poses(path)?;
    for System { entry, poses, .. } in systems {
        *poses = poses_by_id.remove(&entry.id);
        if poses.is_some() {
            (entry.structures, entry.chain_pairs) = (Vec::new(), Vec::new());
        }
    }
    match poses_by_id.keys().next() {
        Some(id) => bail!(InvalidManifest, "{} has the id `{id}`, which no manifest has", path.display()),
        None => Ok(()),
    }
}

fn convert_manifest_entry(entry: InputEntry) -> Result<System> {
    let get_cell =
        |name: &str| Some(entry.extra.iter().find(|(column, _)| column.eq_ignore_ascii_case(name))?.1.as_str());
    let split = get_cell("split").map(|text| {
        let describe_error = || format!("{}: the split is `{text}`, expected train, validation or test", entry.id);
        Split::from_name(text).or_kind(ErrorKind::InvalidManifest, describe_error)
    });
    // The differing cells of an entry's rows are joined with `;`.
    let date = get_cell("date").and_then(|text| text.split(';').find_map(sabdab::parse_date));
    Ok(System { date, split: split.transpose()?, poses: None, entry })
}

/// Returns the maps to which each PDB entry is fitted. SAbDab has no map ids, but one EMDB search has all pairs.
fn fetch_maps_by_pdb(archive: &Archive) -> Result<HashMap<PdbId, Vec<FittedMap>>> {
    let mut maps: HashMap<PdbId, Vec<FittedMap>> = HashMap::new();
    for (id, metadata) in archive.fetch_search_metadata().context("cannot list the fitted models of EMDB entries")? {
        metadata.fitted_pdbs.into_iter().for_each(|pdb| maps.entry(pdb).or_default().push((id, metadata.resolution)));
    }
    Ok(maps)
}

/// Converts the summary `rows` of one PDB entry, which is fitted to `maps`.
fn convert_summary_rows(
    rows: &[sabdab::SummaryRow],
    maps: &[FittedMap],
    options: &DatasetOptions,
) -> Result<System, ExclusionReason> {
    let mut listed = Vec::new();
    for antibody in rows.iter().filter(|row| row.has_antigen).filter_map(|row| row.antibody.clone()) {
        if !listed.contains(&antibody) {
            listed.push(antibody);
        }
    }
    if listed.is_empty() {
        return Err(ExclusionReason::unusable("no antibody with an antigen"));
    }
    // Of several maps, the one in which the model was built has the model's resolution.
    let model_resolution = rows.iter().find_map(|row| row.resolution);
    let compute_difference = |(_, resolution): &FittedMap| {
        resolution.map_or(f64::INFINITY, |resolution| (resolution - model_resolution.unwrap_or(0.0)).abs())
    };
    let nearest_map = maps.iter().min_by(|a, b| compute_difference(a).total_cmp(&compute_difference(b)));
    let &(map, map_resolution) = nearest_map.ok_or_else(|| ExclusionReason::unusable("no map in EMDB"))?;
    let resolution = model_resolution.or(map_resolution).ok_or_else(|| ExclusionReason::unusable("no resolution"))?;
    options.check_resolution(resolution)?;
    let entry = InputEntry {
        structures: vec![Source::Archive(rows[0].pdb.clone())],
        resolution: Some(resolution),
        chain_pairs: listed,
        ..InputEntry::new(format!("{map}_{}", rows[0].pdb), Source::Archive(map))
    };
    Ok(System { entry, date: rows.iter().find_map(|row| row.date), split: None, poses: None })
}
