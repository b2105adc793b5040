//! Writes a dataset directory. Every file is replaced atomically.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::format::{
    DatasetIndex, GridKernel, INDEX_FILE, IndexedSystem, MAPS_DIRECTORY, Split, StoredAntibody, SystemRecord,
    get_grid_path,
};
use super::system::{ExclusionReason, IncludedSystem};
use crate::error::{Context, Result, ensure};
use crate::fs::{self, DirectoryLock};
use crate::map::{Placement, ResampledMap, write_mrc};
use crate::schema::csv::write_csv;

const MANIFEST_COLUMNS: [&str; 8] = ["id", "map", "structure", "resolution", "voxel_size", "date", "Hchain", "Lchain"];
const EXCLUSIONS_FILE: &str = "absent.csv";
const EXCLUSION_COLUMNS: [&str; 3] = ["id", "status", "reason"];

/// A dataset directory that this process has locked.
pub(super) struct DatasetDirectory {
    path: PathBuf,
    _lock: DirectoryLock,
}

impl DatasetDirectory {
    /// Opens a dataset, or creates one if `path` is missing or empty. Fails if a table in it was modified.
    pub fn open(path: &Path) -> Result<DatasetDirectory> {
        let has_index = path.join(INDEX_FILE).exists();
        if !has_index && path.exists() {
            let items = std::fs::read_dir(path).with_context(|| format!("cannot read {}", path.display()))?;
            let is_empty = items.flatten().all(|item| fs::is_internal_name(&item.file_name()));
            ensure!(is_empty, ForeignFile, "{} has other files and is not a dataset", path.display());
        }
        let directory = DatasetDirectory { path: path.to_owned(), _lock: DirectoryLock::acquire(path)? };
        if has_index {
            directory.adopt_unrecorded_tables(&DatasetIndex::read(path)?)?;
        } else {
            directory.write_index(Vec::new())?;
        }
        let manifest_paths = Split::ALL.map(|split| directory.get_manifest_path(split));
        let mut paths = manifest_paths.into_iter().chain([path.join(EXCLUSIONS_FILE), path.join(INDEX_FILE)]);
        paths.try_for_each(|path| fs::check_replaceable(&path))?;
        Ok(directory)
    }

    /// Records the tables of release 0.2.0, which kept no ownership records, if they agree with `index`.
    fn adopt_unrecorded_tables(&self, index: &DatasetIndex) -> Result<()> {
        if fs::has_record(&self.path.join(INDEX_FILE))? {
            return Ok(());
        }
        for split in Split::ALL {
            let ids = index.systems.iter().filter(|system| system.split == split).map(|system| system.id.clone());
            if read_ids(&self.get_manifest_path(split), &MANIFEST_COLUMNS) == Some(ids.collect()) {
                fs::adopt_output(&self.get_manifest_path(split))?;
            }
        }
        if read_ids(&self.path.join(EXCLUSIONS_FILE), &EXCLUSION_COLUMNS).is_some() {
            fs::adopt_output(&self.path.join(EXCLUSIONS_FILE))?;
        }
        fs::adopt_output(&self.path.join(INDEX_FILE))
    }

    /// Returns the record of a system, or `None` if one of its files is missing.
    pub fn read_record(&self, file_stem: &str) -> Option<SystemRecord> {
        let record: SystemRecord =
            serde_json::from_slice(&std::fs::read(self.get_record_path(file_stem)).ok()?).ok()?;
        let has_grid = |kernel| get_grid_path(&self.path, file_stem, kernel).is_file();
        let has_grids = has_grid(GridKernel::Lanczos) && has_grid(GridKernel::Trilinear);
        (record.unusable_reason.is_some() || has_grids).then_some(record)
    }

    pub fn write_record(&self, record: &SystemRecord) -> Result<()> {
        write_system_file(&self.get_record_path(&record.file_stem), |output| Ok(serde_json::to_writer(output, record)?))
    }

    pub fn write_grids(&self, file_stem: &str, grids: &ResampledMap) -> Result<()> {
        let (grid_to_map, trilinear) =
            (grids.header.get_grid_to_map_transform(), grids.trilinear.as_ref().expect("both grids were requested"));
        for (kernel, grid) in [(GridKernel::Lanczos, &grids.lanczos), (GridKernel::Trilinear, trilinear)] {
            let placement =
                Placement { origin: grid_to_map * grid.origin, rotation: grid_to_map.rotation, ..grid.get_placement() };
            let path = get_grid_path(&self.path, file_stem, kernel);
            write_system_file(&path, |output| write_mrc(output, &grid.volume, &placement))?;
        }
        Ok(())
    }

    /// Writes the manifests, the table of excluded systems and the index. `splits` is parallel to `included`.
    pub fn write_tables(
        &self,
        included: &[IncludedSystem],
        splits: &[Split],
        excluded: &[(String, ExclusionReason)],
    ) -> Result<()> {
        for split in Split::ALL {
            let members = included.iter().zip(splits).filter(|(_, assigned)| **assigned == split);
            let rows = members.flat_map(|(system, _)| format_manifest_rows(system));
            fs::write_output(&self.get_manifest_path(split), |output| {
                Ok(write_csv(output, b',', &MANIFEST_COLUMNS, rows)?)
            })?;
        }
        let rows = excluded.iter().map(|(id, reason)| [id, reason.get_status(), reason.get_message()]);
        fs::write_output(&self.path.join(EXCLUSIONS_FILE), |output| {
            Ok(write_csv(output, b',', &EXCLUSION_COLUMNS, rows)?)
        })?;
        let to_indexed = |(IncludedSystem { system, record }, &split): (&IncludedSystem, &Split)| IndexedSystem {
            id: system.entry.id.clone(),
            split,
            file_stem: record.file_stem.clone(),
            antibodies: record.antibodies.clone(),
        };
        self.write_index(included.iter().zip(splits).map(to_indexed).collect())
    }

    fn write_index(&self, systems: Vec<IndexedSystem>) -> Result<()> {
        fs::write_output(&self.path.join(INDEX_FILE), |output| {
            Ok(serde_json::to_writer_pretty(output, &DatasetIndex::new(systems)).map_err(io::Error::from)?)
        })
    }

    fn get_manifest_path(&self, split: Split) -> PathBuf {
        self.path.join(format!("{}.csv", split.get_name()))
    }

    fn get_record_path(&self, file_stem: &str) -> PathBuf {
        self.path.join(MAPS_DIRECTORY).join(format!("{file_stem}.json"))
    }
}

/// Returns the first column of the CSV file `path`, or `None` unless its header is `columns`.
fn read_ids(path: &Path, columns: &[&str]) -> Option<BTreeSet<String>> {
    let mut reader = csv::Reader::from_path(path).ok()?;
    reader.headers().ok().filter(|header| **header == *columns)?;
    reader.records().map(|row| Some(row.ok()?[0].to_owned())).collect()
}

/// Writes a file whose name holds a digest of its inputs. An existing one without a record is from release 0.2.0.
fn write_system_file(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    if path.is_file() && !fs::has_record(path)? {
        fs::adopt_output(path)?;
    }
    fs::write_output(path, |output| Ok(write(output)?))
}

/// Returns a row for each listed antibody, or one row without chains if none is listed.
fn format_manifest_rows(IncludedSystem { system, record }: &IncludedSystem) -> Vec<[String; 8]> {
    fn format_cell(value: Option<impl ToString>) -> String {
        value.map(|value| value.to_string()).unwrap_or_default()
    }
    let entry = &system.entry;
    let structures: Vec<_> = entry.structures.iter().map(ToString::to_string).collect();
    let format_row = |antibody: Option<&StoredAntibody>| {
        [
            entry.id.clone(),
            entry.map.to_string(),
            structures.join(","),
            format_cell(entry.resolution),
            format_cell(entry.voxel_size),
            format_cell(system.date),
            format_cell(antibody.map(|antibody| &antibody.heavy_chain)),
            format_cell(antibody.and_then(|antibody| antibody.light_chain.as_ref())),
        ]
    };
    let rows: Vec<_> =
        record.antibodies.iter().filter(|antibody| antibody.is_listed).map(Some).map(format_row).collect();
    if rows.is_empty() { vec![format_row(None)] } else { rows }
}
