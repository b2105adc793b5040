//! Finding the maps in a directory.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use glob::Pattern;
use walkdir::{DirEntry, WalkDir};

use super::paths::{MAP_SUFFIXES, format_relative_path, has_map_suffix, resolve_from_current_directory};
use super::project::{Job, mark_final_maps};
use super::row::{IdSource, InputRow};
use crate::error::{Classify, Error, ErrorKind, Result, bail, ensure};
use crate::schema::input::{InputEntry, Source};

/// Why a file with a map suffix in a directory is not screened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum ExclusionReason {
    /// Its name is that of a half map, a mask or an image stack.
    NotFullMap,
    /// A later iteration or a sharpened version is in the same job directory.
    Superseded,
    /// It is in a job directory, and is not a reconstruction.
    AuxiliaryJobFile,
    /// It is a link to another map of the scan.
    Duplicate,
    /// The patterns of the [`ScanFilter`] exclude it.
    Pattern,
}

/// Shell patterns that select among the maps in a directory.
///
/// A pattern matches a file if it matches the file's id or any of the id's components. `*` also matches `/`.
#[derive(Clone, Debug, Default)]
pub struct ScanFilter {
    include_patterns: Vec<Pattern>,
    exclude_patterns: Vec<Pattern>,
}

impl ScanFilter {
    /// Creates a filter that selects the files which match one of `include_patterns`, instead of the automatic
    /// selection if there are any, and then removes those which match one of `exclude_patterns`.
    pub fn new(include_patterns: &[String], exclude_patterns: &[String]) -> Result<ScanFilter> {
        let parse_pattern = |text: &String| {
            Pattern::new(text.trim_end_matches('/')).or_kind(ErrorKind::InvalidArgument, || format!("pattern `{text}`"))
        };
        let parse_all = |patterns: &[String]| patterns.iter().map(parse_pattern).collect::<Result<_>>();
        Ok(ScanFilter {
            include_patterns: parse_all(include_patterns)?,
            exclude_patterns: parse_all(exclude_patterns)?,
        })
    }

    /// Returns the reason to exclude the file `id`, given the `automatic_reason`.
    fn apply(&self, id: &str, automatic_reason: Option<ExclusionReason>) -> Option<ExclusionReason> {
        let directories = id.match_indices('/').map(|(index, _)| &id[..index]);
        let names: Vec<&str> = directories.chain(id.split('/')).chain([id]).collect();
        let is_match = |patterns: &[Pattern]| patterns.iter().any(|pattern| names.iter().any(|n| pattern.matches(n)));
        if is_match(&self.exclude_patterns) {
            Some(ExclusionReason::Pattern)
        } else if self.include_patterns.is_empty() {
            automatic_reason
        } else {
            (!is_match(&self.include_patterns)).then_some(ExclusionReason::Pattern)
        }
    }
}

/// A file with a map suffix.
struct ScannedFile {
    path: PathBuf,
    /// The path without symbolic links to directories, which reveals the job behind a RELION alias.
    physical_path: PathBuf,
    id: String,
    exclusion: Option<ExclusionReason>,
}

/// Returns the maps at any depth of `directory`, sorted by path. The ids of the others are appended to `exclusions`.
pub fn scan_directory(
    directory: &Path,
    filter: &ScanFilter,
    exclusions: &mut Vec<(String, ExclusionReason)>,
) -> Result<Vec<InputRow>> {
    let root = resolve_from_current_directory(directory)?;
    let directory = directory.display();
    let mut files: Vec<ScannedFile> =
        list_map_files(&root)?.into_iter().map(|path| classify_file(&root, path)).collect();
    let suffixes = MAP_SUFFIXES.join(", ");
    ensure!(!files.is_empty(), InvalidArgument, "{directory} contains no maps ({suffixes}, optionally .gz or .bz2)");
    exclude_superseded_maps(&mut files);
    files.iter_mut().for_each(|file| file.exclusion = filter.apply(&file.id, file.exclusion));
    exclude_duplicates(&root, &mut files);

    let (first_id, mut rows) = (files[0].id.clone(), Vec::new());
    for ScannedFile { path, id, exclusion, .. } in files {
        match exclusion {
            Some(reason) => exclusions.push((id, reason)),
            None => {
                let (entry, origin) = (InputEntry::new(id, Source::File(path)), format!("the directory {directory}"));
                rows.push(InputRow { entry, id_source: IdSource::Argument, origin });
            }
        }
    }
    if rows.is_empty() {
        bail!(
            InvalidArgument,
            "{directory} contains only half maps, masks and other excluded files, such as {first_id}; to screen one, \
             name its file"
        );
    }
    Ok(rows)
}

fn list_map_files(root: &Path) -> Result<Vec<PathBuf>> {
    let is_hidden = |item: &DirEntry| item.file_name().to_string_lossy().starts_with('.');
    let is_searched = |item: &DirEntry| item.depth() == 0 || !(is_hidden(item) || is_occupancy_directory(item));
    let mut paths = Vec::new();
    for item in WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_searched) {
        let (path, is_special_file) = match item {
            Ok(item) if item.file_type().is_dir() => continue,
            Ok(item) => (item.path().to_owned(), !item.file_type().is_file()),
            Err(error) if error.loop_ancestor().is_some() => continue,
            Err(error) => match error.path().filter(|path| !path.is_dir()) {
                // A dangling link with a map suffix becomes a failed entry.
                Some(path) => (path.to_owned(), false),
                None => {
                    return Err(Error::new(
                        ErrorKind::Io,
                        format!("cannot list the maps in {}: {error}", root.display()),
                    ));
                }
            },
        };
        if !has_map_suffix(&path.file_name().unwrap_or_default().to_string_lossy()) {
            continue;
        } else if is_special_file {
            // Opening a FIFO blocks until it has a writer.
            log::warn!("ignoring {}, which is not a regular file; to read a pipe, name it as an input", path.display());
        } else {
            paths.push(path);
        }
    }
    Ok(paths)
}

fn classify_file(root: &Path, path: PathBuf) -> ScannedFile {
    let file_name = path.file_name().unwrap_or_default();
    let physical_directory = path.parent().and_then(|directory| directory.canonicalize().ok());
    let physical_path = physical_directory.map_or_else(|| path.clone(), |directory| directory.join(file_name));
    let job = Job::containing(&physical_path);
    // Every job of a type has the same file names, so a scan inside a project names files from the project.
    let physical_root = root.canonicalize().unwrap_or_default();
    let id = match job.as_ref().map(Job::get_project_directory) {
        Some(project) if physical_root.starts_with(project) => format_relative_path(project, &physical_path),
        _ => format_relative_path(root, &path),
    };
    let name = file_name.to_string_lossy();
    let exclusion = if is_half_map_or_mask(&name) || is_image_stack(&name) {
        Some(ExclusionReason::NotFullMap)
    } else {
        // Scanning a subdirectory of a job, or a job of another type, is an explicit request for its files.
        let is_requested = |job: &Job| job.is_explicitly_requested(&physical_root);
        job.filter(|job| !job.is_reconstruction(&physical_path) && !is_requested(job))
            .map(|_| ExclusionReason::AuxiliaryJobFile)
    };
    ScannedFile { path, physical_path, id, exclusion }
}

fn exclude_superseded_maps(files: &mut [ScannedFile]) {
    let is_job_output =
        |file: &&mut ScannedFile| file.exclusion.is_none() && Job::containing(&file.physical_path).is_some();
    let outputs: Vec<&mut ScannedFile> = files.iter_mut().filter(is_job_output).collect();
    let is_final = mark_final_maps(&outputs.iter().map(|file| file.physical_path.as_path()).collect::<Vec<_>>());
    for (file, _) in outputs.into_iter().zip(is_final).filter(|(_, is_final)| !is_final) {
        file.exclusion = Some(ExclusionReason::Superseded);
    }
}

/// Of the paths that lead to one job output, retains the one without links, or else the first.
fn exclude_duplicates(root: &Path, files: &mut [ScannedFile]) {
    let physical_root = root.canonicalize().unwrap_or_default();
    let mut outputs: Vec<(PathBuf, &mut ScannedFile)> = files
        .iter_mut()
        .filter(|file| file.exclusion.is_none())
        .filter_map(|file| Some((file.path.canonicalize().ok().filter(|path| Job::containing(path).is_some())?, file)))
        .collect();
    outputs.sort_by_key(|(target, file)| target.strip_prefix(&physical_root) != file.path.strip_prefix(root));
    let mut seen_targets = HashSet::new();
    for (target, file) in outputs {
        file.exclusion = (!seen_targets.insert(target)).then_some(ExclusionReason::Duplicate);
    }
}

/// Returns whether `item` is the directory of occupancy grids in a results directory.
fn is_occupancy_directory(item: &DirEntry) -> bool {
    item.file_name() == "occupancy" && item.path().with_file_name("entries").is_dir()
}

fn split_words(name: &str) -> Vec<String> {
    let words = name.split(|character: char| !character.is_alphanumeric()).filter(|word| !word.is_empty());
    words.map(str::to_lowercase).collect()
}

/// Recognises the file names that EMDB, RELION, cryoSPARC, cisTEM and EMAN give to half maps and masks.
fn is_half_map_or_mask(name: &str) -> bool {
    let words = split_words(name);
    words.iter().enumerate().any(|(index, word)| {
        let stem = word.trim_end_matches(|character: char| character.is_ascii_digit());
        let is_negated = index > 0 && ["no", "without"].contains(&&*words[index - 1]);
        let next_word = words.get(index + 1).map_or("", String::as_str);
        match stem {
            "mask" | "msk" | "automask" => !is_negated,
            "halfmap" | "halfmaps" | "halfa" | "halfb" | "halfmapa" | "halfmapb" => true,
            // Without an index, "half" may describe the specimen.
            "half" => stem != word || ["1", "2", "a", "b", "map", "map1", "map2"].contains(&next_word),
            "even" | "odd" => has_map_suffix(&format!(".{next_word}")) || next_word == "unmasked",
            _ => false,
        }
    })
}

/// Recognises the file names that cryoSPARC, cisTEM and others give to stacks of particles or 2D class averages.
///
/// A word such as "particles" also occurs in the names of maps, so the map reader identifies those stacks by content.
fn is_image_stack(name: &str) -> bool {
    let phrase = format!("_{}_", split_words(name).join("_"));
    let terms =
        ["class_averages", "2d_classes", "particle_stack", "restacked", "templates_selected", "templates_excluded"];
    terms.iter().any(|term| phrase.contains(&format!("_{term}_")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_maps_and_masks_are_recognised_by_name() {
        let excluded_names = "emd_1234_half_map_1.map.gz emd_1234_msk_1.map run_half1_class001_unfil.mrc mask.mrc \
            cryosparc_P1_J2_005_volume_map_half_A.mrc J2_005_volume_mask_fsc_auto.mrc postprocess_automask.mrc \
            halfmap2.mrc Half_1.MRC threed_05_even.mrc";
        for name in excluded_names.split_whitespace() {
            assert!(is_half_map_or_mask(name), "{name}");
        }
        let included_names = "emd_1234.map.gz postprocess_masked.mrc unmasked.mrc half_open_channel.mrc \
            refine_no_mask.mrc damask.mrc odd_shaped_particle.mrc J2_005_volume_map_sharp.mrc";
        for name in included_names.split_whitespace() {
            assert!(!is_half_map_or_mask(name), "{name}");
        }
    }
}
