//! The files that an entry has beside the tables: placed models, ChimeraX scripts and the occupancy grid.
//!
//! They are written before the entry is committed, so a stored result always has them. They are named `STEM.EXTENSION`.
//! If that would replace a foreign file, or differ only in case from another entry's file, they are named
//! `STEM~1.EXTENSION`, and so on.

mod chimerax;
mod superseded;

use std::collections::HashSet;
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Once};

use chimerax::{Scene, ScriptSource, Scripts, format_epitope_arguments, render_scripts};

use crate::archive::{Archive, Location};
use crate::detect::Proposals;
use crate::error::{Context, ErrorKind, Result, ensure};
use crate::fs::{
    Ownership, check_replaceable, get_ownership, has_record, is_name_used, remove_output, remove_stale_temporary_files,
    reserve_name, write_output,
};
use crate::schema::file_names::{COMPLEXES_DIRECTORY, OCCUPANCY_DIRECTORY, STRUCTURES_DIRECTORY, encode_file_stem};
use crate::schema::input::{InputEntry, Source};
use crate::schema::rows::{DetailTable, DetectionRow, EntryRecord, EntryRow, MapGeometry};
use crate::store::ResultStore;
use crate::structure::{Structure, StructureFormat, write_structure};
use crate::template::TemplateSet;

/// The files of one kind that an entry may have.
struct FileGroup {
    directory_name: &'static str,
    /// The name with the first extension reserves the stem for all of them.
    extensions: &'static [&'static str],
}

const PLACED_MODELS: FileGroup =
    FileGroup { directory_name: STRUCTURES_DIRECTORY, extensions: &["cxc", "py", "cif", "pdb"] };
const COMPLEX_MODEL: FileGroup = FileGroup { directory_name: COMPLEXES_DIRECTORY, extensions: &["cif", "pdb"] };
const OCCUPANCY_GRID: FileGroup = FileGroup { directory_name: OCCUPANCY_DIRECTORY, extensions: &["mrc"] };

/// The extension and the content of each file to write.
type FileContents = Vec<(&'static str, Vec<u8>)>;

/// Writes and removes the per-entry files of one output directory.
#[derive(Clone, Debug)]
pub struct ArtifactWriter {
    root: PathBuf,
    /// The format of placed models, or `None` if none are written.
    format: Option<StructureFormat>,
    saves_occupancy: bool,
    templates: TemplateSet,
    temporary_file_cleanup: Arc<Once>,
}

/// The content of an entry's placed models and scripts, or `None` if it has none.
pub(crate) struct PlacedModels(Option<(StructureFormat, Vec<u8>, Scene)>);

impl ArtifactWriter {
    /// Creates a writer for the output directory `root`. Placed models are written only if `format` is given.
    pub fn new(root: &Path, format: Option<StructureFormat>) -> ArtifactWriter {
        ArtifactWriter {
            root: root.to_owned(),
            format,
            saves_occupancy: false,
            templates: TemplateSet::bundled().clone(),
            temporary_file_cleanup: Arc::new(Once::new()),
        }
    }

    /// Replaces the bundled templates by those of the model.
    pub fn with_templates(self, templates: TemplateSet) -> ArtifactWriter {
        ArtifactWriter { templates, ..self }
    }

    /// Enables the writing of occupancy grids.
    pub fn with_occupancy(self) -> ArtifactWriter {
        ArtifactWriter { saves_occupancy: true, ..self }
    }

    /// Returns the path of an entry's ChimeraX script, if placed models are written.
    pub(crate) fn find_script_path(&self, id: &str) -> Option<PathBuf> {
        self.format.and_then(|_| self.find_owned_file(&PLACED_MODELS, id))
    }

    /// Returns whether placed models are requested, and the entry's were deleted or never written in that format.
    pub(crate) fn lacks_models(&self, id: &str) -> bool {
        self.format.is_some_and(|format| !self.has_files(&PLACED_MODELS, id, &[format.extension(), "cxc"]))
    }

    /// Returns whether structures are requested, and the entry has no complex file in that format.
    pub(crate) fn lacks_complex(&self, id: &str) -> bool {
        self.format.is_some_and(|format| !self.has_files(&COMPLEX_MODEL, id, &[format.extension()]))
    }

    /// Returns whether occupancy grids are requested, and the entry's was deleted or never written.
    pub(crate) fn lacks_occupancy(&self, id: &str) -> bool {
        self.saves_occupancy && !self.has_files(&OCCUPANCY_GRID, id, OCCUPANCY_GRID.extensions)
    }

    /// Places the templates at the detections of `record`. `row` has the geometry and the corrections of the entry's map.
    pub(crate) fn render_placed_models(
        &self,
        archive: &Archive,
        entry: &InputEntry,
        row: &EntryRow,
        record: &EntryRecord,
    ) -> Result<PlacedModels> {
        let poses: Vec<_> = DetectionRow::get_rows(record).iter().map(|row| (row.kind, row.pose)).collect();
        let Some(format) = self.format.filter(|_| !poses.is_empty()) else { return Ok(PlacedModels(None)) };
        self.check_root_exists()?;
        // On Windows, a canonical path has a prefix that no other path shares, and `..` is resolved lexically.
        let root = if cfg!(windows) { std::path::absolute(&self.root) } else { self.root.canonicalize() };
        let root = root.with_context(|| format!("cannot resolve {}", self.root.display()))?;
        let get_paths = |path: &Path| -> Result<(PathBuf, PathBuf)> {
            let absolute_path = std::path::absolute(path)?;
            Ok((compute_relative_path(&root.join(STRUCTURES_DIRECTORY), &absolute_path), absolute_path))
        };
        let describe_file = |path: &Path| {
            get_paths(path).map(|(relative_path, absolute_path)| ScriptSource::File { relative_path, absolute_path })
        };
        let map = match &entry.map {
            Source::File(path) => describe_file(path)?,
            Source::Url(_) => ScriptSource::Url(entry.map.to_string()),
            Source::Archive(id) => match archive.locate_map(id) {
                Location::File(path) => {
                    let (relative_path, absolute_path) = get_paths(&path)?;
                    ScriptSource::Mirror { relative_path, absolute_path, digits: id.format_digits() }
                }
                Location::Url(_) => ScriptSource::Archive(id.format_digits()),
            },
        };
        let structures = entry.structures.iter().map(|structure| match structure {
            Source::File(path) => describe_file(path),
            Source::Url(_) => Ok(ScriptSource::Url(structure.to_string())),
            Source::Archive(id) => Ok(ScriptSource::Archive(id.to_string())),
        });
        let geometry = &row.geometry;
        let origin = [geometry.origin_x, geometry.origin_y, geometry.origin_z].map(Option::unwrap_or_default);
        let voxel_size = entry.voxel_size.or(geometry.voxel_x.filter(|_| row.wrong_voxel_size == Some(true)));
        let grid_override = voxel_size.map(|voxel_size| (voxel_size, origin));
        // A row without a verdict is from a release that reported a wrong hand without correcting it.
        let operations = [
            (row.wrong_hand == Some(true) && row.verdict.is_some()).then_some(("flip", "axis z")),
            (row.inverted_contrast == Some(true)).then_some(("scale", "factor -1 valueType float32")),
        ];
        let operations = operations.into_iter().flatten().collect();
        let scene = Scene {
            map,
            grid_override,
            operations,
            structures: structures.collect::<Result<_>>()?,
            complex_file_name: self.find_complex_file_name(&entry.id),
            epitope_arguments: format_epitope_arguments(row, record),
        };
        let models = write_structure(&self.templates.place_templates(&poses), format, compute_cell_edges(geometry));
        Ok(PlacedModels(Some((format, models, scene))))
    }

    /// Writes an entry's placed models and scripts, and removes those of an earlier result.
    pub(crate) fn save_placed_models(&self, id: &str, placed: PlacedModels) -> Result<()> {
        let PlacedModels(Some((format, models, scene))) = placed else {
            return self.remove_files(&PLACED_MODELS, id, &[]);
        };
        self.replace_files(&PLACED_MODELS, id, |stem| {
            let Scripts { commands, python } = render_scripts(&scene, stem, format.extension());
            let mut files = vec![(format.extension(), models.clone())];
            files.extend(python.map(|python| ("py", python.into_bytes())));
            // The command script comes last, so that its presence implies the other files.
            files.push(("cxc", commands.into_bytes()));
            Ok(files)
        })
    }

    /// Writes an entry's whole antibodies and docked antigen, or removes those of an earlier result.
    pub(crate) fn save_complex(&self, id: &str, complex: Option<&Structure>, geometry: &MapGeometry) -> Result<()> {
        let Some((complex, format)) = complex.zip(self.format) else {
            return self.remove_files(&COMPLEX_MODEL, id, &[]);
        };
        let bytes = write_structure(complex, format, compute_cell_edges(geometry));
        self.replace_files(&COMPLEX_MODEL, id, |_| Ok(vec![(format.extension(), bytes.clone())]))
    }

    /// Writes an entry's occupancy grid if grids are requested, or if an earlier result has one.
    pub(crate) fn save_occupancy(&self, id: &str, proposals: &Proposals) -> Result<()> {
        if !self.saves_occupancy && self.find_owned_file(&OCCUPANCY_GRID, id).is_none() {
            return Ok(());
        }
        self.replace_files(&OCCUPANCY_GRID, id, |_| {
            let mut bytes = Vec::new();
            proposals.write_occupancy(&mut bytes)?;
            Ok(vec![("mrc", bytes)])
        })
    }

    /// Removes all owned files of an entry that no longer has a result.
    pub(crate) fn remove_entry_files(&self, id: &str) -> Result<()> {
        self.remove_files(&PLACED_MODELS, id, &[])?;
        self.remove_files(&COMPLEX_MODEL, id, &[])?;
        self.remove_files(&OCCUPANCY_GRID, id, &[])
    }

    /// Writes the placed models and scripts of `entries` from their stored detections.
    pub(crate) fn restore_placed_models(
        &self,
        store: &ResultStore,
        archive: &Archive,
        entries: &[InputEntry],
    ) -> Result<()> {
        let ids: HashSet<&str> = entries.iter().map(|entry| entry.id.as_str()).collect();
        if ids.is_empty() || self.format.is_none() {
            return Ok(());
        }
        let mut records = store.read_snapshot(|snapshot| snapshot.read_records(|row| ids.contains(&*row.id)))?;
        entries.iter().try_for_each(|entry| {
            let record = records.entry(entry.id.clone()).or_default();
            self.save_placed_models(&entry.id, self.render_placed_models(archive, entry, &record.entry, record)?)
        })
    }

    /// Writes the files that `render` returns under the first available stem, and removes the entry's other owned files.
    fn replace_files(&self, group: &FileGroup, id: &str, render: impl Fn(&str) -> Result<FileContents>) -> Result<()> {
        let write_files = || -> Result<Vec<PathBuf>> {
            let mut foreign_path = None;
            for stem in iter_stems(id) {
                self.check_root_exists()?;
                if !reserve_name(&self.get_path(group, &stem, group.extensions[0]))? {
                    continue;
                }
                let add_path = |(extension, bytes)| (self.get_path(group, &stem, extension), bytes);
                let files: Vec<(PathBuf, Vec<u8>)> = render(&stem)?.into_iter().map(add_path).collect();
                if let Some(path) = find_foreign_file(&files)? {
                    foreign_path.get_or_insert(path);
                    continue;
                }
                for (path, bytes) in &files {
                    write_output(path, |out| Ok(out.write_all(bytes)?))?;
                }
                if let Some(foreign_path) = foreign_path {
                    log::warn!(
                        "wrote {}, because crai-batch did not write {} or it was modified since",
                        files[0].0.display(),
                        foreign_path.display()
                    );
                }
                return Ok(files.into_iter().map(|(path, _)| path).collect());
            }
            unreachable!("the sequence of stems is infinite")
        };
        self.temporary_file_cleanup.call_once(|| {
            for group in [PLACED_MODELS, COMPLEX_MODEL, OCCUPANCY_GRID] {
                remove_stale_temporary_files(&self.root.join(group.directory_name));
            }
        });
        let written_paths = write_files().map_err(|error| self.check_root_exists().err().unwrap_or(error))?;
        self.remove_files(group, id, &written_paths)
    }

    /// Removes the entry's owned files in `group`, except for `retained_paths`.
    fn remove_files(&self, group: &FileGroup, id: &str, retained_paths: &[PathBuf]) -> Result<()> {
        self.iter_used_stems(group, id).try_for_each(|stem| {
            let paths = group.extensions.iter().map(|extension| self.get_path(group, &stem, extension));
            paths.filter(|path| !retained_paths.contains(path)).try_for_each(|path| remove_output(&path))
        })
    }

    /// Returns whether this program wrote files with all `extensions` under one stem, even if they were modified since.
    fn has_files(&self, group: &FileGroup, id: &str, extensions: &[&str]) -> bool {
        self.iter_used_stems(group, id).any(|stem| {
            let mut paths = extensions.iter().map(|extension| self.get_path(group, &stem, extension));
            paths.all(|path| is_recorded_file(&path))
        })
    }

    /// Returns the name of the latest complex file that this program wrote for the entry, even if it was modified since.
    fn find_complex_file_name(&self, id: &str) -> Option<String> {
        let stems = self.iter_used_stems(&COMPLEX_MODEL, id);
        let names =
            stems.flat_map(|stem| COMPLEX_MODEL.extensions.iter().map(move |extension| format!("{stem}.{extension}")));
        names.filter(|name| is_recorded_file(&self.root.join(COMPLEXES_DIRECTORY).join(name))).last()
    }

    /// Returns the entry's owned file with the first extension of `group`.
    fn find_owned_file(&self, group: &FileGroup, id: &str) -> Option<PathBuf> {
        let mut paths = self.iter_used_stems(group, id).map(|stem| self.get_path(group, &stem, group.extensions[0]));
        paths.find(|path| get_ownership(path).is_ok_and(|ownership| ownership == Ownership::Owned))
    }

    /// Returns the stems under which the entry may have files. Stems are reserved in order, so they have no gaps.
    fn iter_used_stems(&self, group: &FileGroup, id: &str) -> impl Iterator<Item = String> {
        iter_stems(id).take_while(|stem| is_name_used(&self.get_path(group, stem, group.extensions[0])))
    }

    fn get_path(&self, group: &FileGroup, stem: &str, extension: &str) -> PathBuf {
        self.root.join(group.directory_name).join(format!("{stem}.{extension}"))
    }

    /// Fails if the output directory is gone, because a write would create it again without its tables.
    fn check_root_exists(&self) -> Result<()> {
        ensure!(self.root.is_dir(), Io, "{} was deleted during the run", self.root.display());
        Ok(())
    }
}

fn is_recorded_file(path: &Path) -> bool {
    path.exists() && has_record(path).unwrap_or(false)
}

/// Returns the edge lengths of the map's box in Å.
fn compute_cell_edges(geometry: &MapGeometry) -> Option<[f64; 3]> {
    let MapGeometry { box_x, box_y, box_z, voxel_x, voxel_y, voxel_z, .. } = *geometry;
    Some([f64::from(box_x?) * voxel_x?, f64::from(box_y?) * voxel_y?, f64::from(box_z?) * voxel_z?])
}

/// Returns `STEM`, `STEM~1`, `STEM~2` and so on.
fn iter_stems(id: &str) -> impl Iterator<Item = String> + use<> {
    let stem = encode_file_stem(id);
    (0u64..).map(move |number| if number == 0 { stem.clone() } else { format!("{stem}~{number}") })
}

/// Returns the first path at which writing `files` would destroy the content of a foreign file.
fn find_foreign_file(files: &[(PathBuf, Vec<u8>)]) -> Result<Option<PathBuf>> {
    for (path, bytes) in files {
        let has_same_content = || {
            path.symlink_metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() == bytes.len() as u64)
                && fs::read(path).is_ok_and(|content| content == *bytes)
        };
        match check_replaceable(path) {
            Err(error) if error.kind() != ErrorKind::ForeignFile => return Err(error),
            Err(_) if !has_same_content() => return Ok(Some(path.clone())),
            _ => {}
        }
    }
    Ok(None)
}

/// Returns the path from `directory` to `target`, which are both absolute. It starts with `.` or `..`.
fn compute_relative_path(directory: &Path, target: &Path) -> PathBuf {
    let common_count = directory.components().zip(target.components()).take_while(|(a, b)| a == b).count();
    let parents = directory.components().skip(common_count).map(|_| Component::ParentDir);
    let start = (directory.components().count() == common_count).then_some(Component::CurDir);
    start.into_iter().chain(parents).chain(target.components().skip(common_count)).collect()
}
