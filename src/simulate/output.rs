//! Writes a directory of simulated maps, with their ground truth and a manifest.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::render::{ImagingOptions, collect_scatterers, simulate_map};
use crate::error::{Context, Result, bail};
use crate::fs;
use crate::geometry::GridShape;
use crate::map::{Placement, write_mrc};
use crate::schema::csv::write_csv;
use crate::schema::rows::TrueAntibody;
use crate::structure::{Structure, find_structure_files};
use crate::truth::Reference;

/// The name of the manifest in the output directory.
pub const MANIFEST_FILE: &str = "manifest.csv";
const MANIFEST_COLUMNS: [&str; 6] = ["id", "map", "structure", "resolution", "noise", "seed"];
const TRUTH_FILE: &str = "truth.tsv";
const TRUTH_COLUMNS: [&str; 11] = ["id", "kind", "heavy", "light", "x", "y", "z", "qw", "qx", "qy", "qz"];

/// The options of [`write_simulated_maps`].
pub struct SimulationOptions {
    /// Structure files, or directories of them.
    pub structures: Vec<PathBuf>,
    pub output_directory: PathBuf,
    /// One map is simulated for each structure and each of these resolutions, in Å.
    pub resolutions: Vec<f64>,
    /// The standard deviation of the noise, as a fraction of the peak density.
    pub noise: f64,
    /// The voxel size in Å. `None` selects a third of the resolution, and at most 2 Å.
    pub voxel_size: Option<f64>,
    /// Voxels along each edge of a cubic box. `None` fits the box to the structure.
    pub box_size: Option<usize>,
    /// The number of quantisation levels from zero to the peak density.
    pub level_count: Option<u16>,
    pub seed: u64,
}

/// A map that was written.
pub struct WrittenMap<'a> {
    pub file_name: &'a str,
    pub shape: GridShape,
    pub antibody_count: usize,
}

struct PlannedMap {
    id: String,
    file_name: String,
    structure_path: PathBuf,
    resolution: f64,
}

/// Simulates and writes each map, calls `observer` after each, and then writes the tables.
pub fn write_simulated_maps(options: &SimulationOptions, observer: &dyn Fn(WrittenMap)) -> Result<()> {
    let (directory, maps) = (&options.output_directory, plan_maps(options)?);
    adopt_unrecorded_outputs(directory)?;
    let file_names = maps.iter().map(|map| map.file_name.as_str()).chain([MANIFEST_FILE, TRUTH_FILE]);
    for file_name in file_names {
        fs::check_replaceable(&directory.join(file_name))?;
    }

    let (mut manifest_rows, mut truth_rows) = (Vec::new(), Vec::new());
    for PlannedMap { id, file_name, structure_path, resolution } in maps {
        let reference = Reference::new(vec![(id.clone(), Structure::read(&structure_path)?)], &[])?;
        let imaging = ImagingOptions {
            resolution,
            noise: options.noise,
            voxel_size: options.voxel_size.unwrap_or((resolution / 3.0).min(2.0)),
            box_size: options.box_size,
            level_count: options.level_count,
            // The seed depends on the id, so that a map does not depend on the other maps of the command.
            seed: xxh3_64_with_seed(id.as_bytes(), options.seed),
        };
        let (volume, origin) = simulate_map(&collect_scatterers(&reference), &imaging)
            .with_context(|| format!("cannot simulate {}", structure_path.display()))?;
        fs::write_output(&directory.join(&file_name), |output| {
            // Unquantised floats barely compress at any compression level.
            let mut encoder =
                GzEncoder::new(output, Compression::new(if imaging.level_count.is_some() { 9 } else { 2 }));
            write_mrc(&mut encoder, &volume, &Placement::from_cubic_voxels(origin, imaging.voxel_size))?;
            Ok(encoder.finish().map(drop)?)
        })?;
        let antibodies = reference.collect_antibodies();
        truth_rows.extend(antibodies.iter().map(|antibody| format_truth_row(&id, antibody)));
        observer(WrittenMap { file_name: &file_name, shape: volume.size, antibody_count: antibodies.len() });
        let structure = std::path::absolute(structure_path)?.to_string_lossy().into_owned();
        let (noise, seed) = (options.noise.to_string(), options.seed.to_string());
        manifest_rows.push([id, file_name, structure, resolution.to_string(), noise, seed]);
    }
    fs::write_output(&directory.join(TRUTH_FILE), |output| Ok(write_csv(output, b'\t', &TRUTH_COLUMNS, truth_rows)?))?;
    fs::write_output(&directory.join(MANIFEST_FILE), |output| {
        Ok(write_csv(output, b',', &MANIFEST_COLUMNS, manifest_rows)?)
    })
}

/// Assigns an id and a file name to each map. No two file names differ only in case.
fn plan_maps(options: &SimulationOptions) -> Result<Vec<PlannedMap>> {
    let (mut maps, mut paths_by_id) = (Vec::new(), HashMap::new());
    let mut folded_ids = HashSet::new();
    for path in find_structure_files(&options.structures)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let stem =
            Path::new(name.strip_suffix(".gz").unwrap_or(&name)).file_stem().unwrap_or_default().to_string_lossy();
        for &resolution in &options.resolutions {
            let id = if options.resolutions.len() > 1 { format!("{stem}_{resolution}A") } else { stem.to_string() };
            if let Some(other) = paths_by_id.insert(id.clone(), path.clone()) {
                let (other, path) = (other.display(), path.display());
                bail!(InvalidArgument, "{other} and {path} would both have the id {id}; rename or omit one");
            }
            let file_name = match folded_ids.insert(id.to_lowercase()) {
                true => format!("{id}.mrc.gz"),
                false => format!("{id}-{:08x}.mrc.gz", xxh3_64(id.as_bytes()) as u32),
            };
            maps.push(PlannedMap { id, file_name, structure_path: path.clone(), resolution });
        }
    }
    Ok(maps)
}

/// Records the tables and the listed maps of a simulation by release 0.2.0, which kept no ownership records.
fn adopt_unrecorded_outputs(directory: &Path) -> Result<()> {
    let manifest_path = directory.join(MANIFEST_FILE);
    let Ok(mut manifest) = csv::Reader::from_path(&manifest_path) else { return Ok(()) };
    if fs::has_record(&manifest_path)? || !manifest.headers().is_ok_and(|header| *header == MANIFEST_COLUMNS[..]) {
        return Ok(());
    }
    let Ok(rows) = manifest.records().collect::<Result<Vec<_>, _>>() else { return Ok(()) };
    if rows.iter().any(|row| row[1] != format!("{}.mrc.gz", &row[0]) || row[1].contains('/')) {
        return Ok(());
    }
    let paths = rows.iter().map(|row| &row[1]).chain([TRUTH_FILE, MANIFEST_FILE]).map(|name| directory.join(name));
    paths.filter(|path| path.is_file()).try_for_each(|path| fs::adopt_output(&path))
}

fn format_truth_row(id: &str, antibody: &TrueAntibody) -> Vec<String> {
    let (centre, q) = (antibody.pose.translation, antibody.pose.rotation);
    let names = [id, antibody.kind.name(), &antibody.heavy, antibody.light.as_deref().unwrap_or("")].map(String::from);
    let centre = [centre.x, centre.y, centre.z].map(|value| format!("{value:.2}"));
    names.into_iter().chain(centre).chain([q.w, q.i, q.j, q.k].map(|value| format!("{value:.4}"))).collect()
}
