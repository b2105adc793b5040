//! The layout of RELION and cryoSPARC projects: job directories, and the final maps among a job's outputs.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

/// The RELION job types that reconstruct or sharpen a map.
const RELION_MAP_JOB_TYPES: [&str; 8] =
    ["Refine3D", "Class3D", "InitialModel", "PostProcess", "LocalRes", "MultiBody", "Reconstruct", "External"];
/// The last words of the names of volumes that are not densities, or that duplicate another output of their job.
const AUXILIARY_SUFFIXES: [&str; 7] =
    ["locres", "precision", "postprocess_masked", "3dfsc", "1moment", "2moment", "noise_model"];

/// A job directory of a project.
pub struct Job<'a> {
    directory: &'a Path,
    /// The name of the parent directory in RELION, such as `Refine3D`. `None` in cryoSPARC.
    relion_type: Option<&'a str>,
}

impl<'a> Job<'a> {
    /// Returns the innermost job that contains `file`.
    pub fn containing(file: &'a Path) -> Option<Job<'a>> {
        file.ancestors().skip(1).find_map(|directory| {
            let has_numbered_name = |prefix| parse_number(get_name(directory), prefix).is_some();
            let project_directory = directory.parent()?.parent().unwrap_or(directory);
            let is_relion_job = || {
                ["job.star", "job_pipeline.star", "run.job"].iter().any(|name| directory.join(name).exists())
                    || project_directory.join("default_pipeline.star").exists()
            };
            if has_numbered_name("job") && is_relion_job() {
                Some(Job { directory, relion_type: directory.parent().map(get_name) })
            } else {
                (has_numbered_name("J") && directory.join("job.json").exists())
                    .then_some(Job { directory, relion_type: None })
            }
        })
    }

    /// Returns the directory of the project.
    pub fn get_project_directory(&self) -> &'a Path {
        let depth = if self.relion_type.is_some() { 2 } else { 1 };
        self.directory.ancestors().nth(depth).unwrap_or(self.directory)
    }

    /// Returns whether scanning `root` asks for files that a scan of the project would leave out: `root` is a
    /// subdirectory of this job, or this job is in the trash or of a type that makes no maps and `root` is the job.
    pub fn is_explicitly_requested(&self, root: &Path) -> bool {
        root.starts_with(self.directory) && (root != self.directory || !self.produces_maps())
    }

    fn produces_maps(&self) -> bool {
        get_name(self.get_project_directory()) != "Trash"
            && self.relion_type.is_none_or(|job_type| RELION_MAP_JOB_TYPES.contains(&job_type))
    }

    /// Returns whether `file` is a reconstruction, as opposed to a micrograph, an import or a local-resolution volume.
    pub fn is_reconstruction(&self, file: &Path) -> bool {
        let stem = get_stem(file).trim_end_matches(|character: char| character.is_ascii_digit());
        file.parent() == Some(self.directory)
            && self.produces_maps()
            && !AUXILIARY_SUFFIXES.iter().any(|suffix| stem.ends_with(suffix))
    }
}

/// Returns, for each of the reconstructions `files`, whether no other one in its job supersedes it.
///
/// The last iteration of each class is final, and a sharpened map supersedes the unsharpened one.
pub fn mark_final_maps(files: &[&Path]) -> Vec<bool> {
    let versions: Vec<_> = files.iter().map(|file| parse_version(file)).collect();
    let mut latest_ranks = HashMap::new();
    for (series, rank) in &versions {
        latest_ranks.entry(series).and_modify(|latest: &mut Rank| *latest = *rank.max(latest)).or_insert(*rank);
    }
    versions.iter().map(|(series, rank)| latest_ranks[series] == *rank).collect()
}

/// The iteration number, which is the largest value for a final map, and whether the map is sharpened.
type Rank = (u32, bool);

/// Splits the name of `file` into the series that it belongs to and its rank within that series.
fn parse_version(file: &Path) -> (PathBuf, Rank) {
    let words: Vec<&str> = get_stem(file).split('_').collect();
    let (mut iteration, mut is_sharpened, mut series_words) = (u32::MAX, false, Vec::new());
    for (index, &word) in words.iter().enumerate() {
        let next_word = words.get(index + 1).copied().unwrap_or_default();
        let previous_word = index.checked_sub(1).map_or("", |previous| words[previous]);
        // RELION: run_ct12_it025_class001. cryoSPARC: J5_class_00_00042_volume, J7_005_volume_map_sharp.
        let cryosparc_iteration = word.parse().ok().filter(|_| next_word == "volume" && previous_word != "class");
        match parse_number(word, "it").or(cryosparc_iteration) {
            Some(number) => iteration = number,
            None if word == "sharp" => is_sharpened = true,
            None if word == "final" || parse_number(word, "ct").is_some() => {}
            None => series_words.push(word),
        }
    }
    (file.with_file_name(series_words.join("_")), (iteration, is_sharpened))
}

fn parse_number(word: &str, prefix: &str) -> Option<u32> {
    word.strip_prefix(prefix)?.parse().ok()
}

fn get_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

fn get_stem(file: &Path) -> &str {
    let name = get_name(file);
    let name = name.strip_suffix(".gz").or(name.strip_suffix(".bz2")).unwrap_or(name);
    name.rsplit_once('.').map_or(name, |(stem, _)| stem)
}
