//! Fingerprints, and the comparison of an entry's inputs with those of its stored result.

use std::path::Path;

use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::stored::StoredEntry;
use crate::schema::input::{InputEntry, Source};
use crate::schema::redaction::redact_url;

/// The version of each of an entry's structures, or `None` if the structures could not be read.
pub type StructureVersions<'a> = Option<&'a [Option<String>]>;

/// How an entry's inputs differ from those of its stored result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputChange {
    Unchanged,
    /// The same files have new names.
    Renamed,
    Modified,
}

/// The names of an entry's map and structures, as a fingerprint includes them.
struct InputNames {
    map: String,
    structures: Vec<String>,
}

impl InputNames {
    fn from_entry(entry: &InputEntry) -> InputNames {
        InputNames { map: entry.map.to_string(), structures: entry.structures.iter().map(Source::to_string).collect() }
    }

    /// Returns the names that format 1 hashed, if `stored` is such a row for this map.
    fn for_format_1(entry: &InputEntry, stored: &StoredEntry) -> Option<InputNames> {
        let map = entry.map.to_format_1_string();
        let structures = entry.structures.iter().map(Source::to_format_1_string).collect();
        (stored.is_format_1 && redact_url(&map) == stored.map).then_some(InputNames { map, structures })
    }

    /// Returns the names in `stored`, if each input either has that name or has moved from there.
    fn before_move(entry: &InputEntry, stored: &StoredEntry) -> Option<InputNames> {
        let structure_names = stored.structure.iter().flat_map(|names| names.splitn(entry.structures.len(), ','));
        let structures: Vec<String> = structure_names.map(str::to_owned).collect();
        let is_match = is_same_or_moved(&entry.map, &stored.map)
            && structures.len() == entry.structures.len()
            && entry.structures.iter().zip(&structures).all(|(source, name)| is_same_or_moved(source, name));
        is_match.then(|| InputNames { map: stored.map.clone(), structures })
    }

    /// Any change to this function makes every stored entry appear modified.
    fn compute_fingerprint(&self, entry: &InputEntry, versions: StructureVersions) -> String {
        let structures: Option<Vec<_>> = versions.map(|versions| self.structures.iter().zip(versions).collect());
        let chains: Vec<_> = entry.chain_pairs.iter().map(|antibody| (&antibody.heavy, &antibody.light)).collect();
        let count =
            entry.count.map(|count| count.get_total().map_or_else(|| Value::from(count.to_string()), Value::from));
        let inputs = (&self.map, structures, entry.voxel_size, count, entry.min_level, chains);
        format!("{:016x}", xxh3_64(&serde_json::to_vec(&inputs).expect("strings and numbers serialise to JSON")))
    }
}

/// Returns a digest of everything that detections depend on, except the map's content and the directory's setup.
pub fn compute_fingerprint(entry: &InputEntry, versions: StructureVersions) -> String {
    InputNames::from_entry(entry).compute_fingerprint(entry, versions)
}

/// Compares `entry`, whose map has `map_version` and whose structures have `versions`, with the result in `stored`.
pub fn detect_change(
    entry: &InputEntry,
    map_version: Option<&str>,
    versions: StructureVersions,
    stored: Option<&StoredEntry>,
) -> InputChange {
    let Some((stored, inputs)) = stored.and_then(|stored| Some((stored, stored.get_up_to_date_inputs()?))) else {
        return InputChange::Modified;
    };
    let is_match = |names: InputNames| names.compute_fingerprint(entry, versions) == inputs.fingerprint;
    if map_version.is_none() || map_version != inputs.map_version.as_deref() {
        InputChange::Modified
    } else if is_match(InputNames::from_entry(entry)) {
        InputChange::Unchanged
    } else if InputNames::before_move(entry, stored).is_some_and(is_match)
        || InputNames::for_format_1(entry, stored).is_some_and(is_match)
    {
        InputChange::Renamed
    } else {
        InputChange::Modified
    }
}

/// Returns whether two map versions can be compared: both are from a file system, or both are from HTTP headers.
pub fn is_same_version_scheme(first: &str, second: &str) -> bool {
    let is_file_version = |version: &str| {
        version.contains(' ') && version.bytes().all(|byte| byte.is_ascii_digit() || b" .-".contains(&byte))
    };
    is_file_version(first) == is_file_version(second)
}

/// Returns whether `path` exists and is a different file from `other_path`.
pub fn is_other_existing_file(path: &Path, other_path: &Path) -> bool {
    path != other_path && path.canonicalize().is_ok_and(|path| other_path.canonicalize().ok() != Some(path))
}

/// A moved file has the same file name, and no other file remains at `stored_name`. The caller compares its version.
fn is_same_or_moved<Id: std::fmt::Display>(source: &Source<Id>, stored_name: &str) -> bool {
    let stored_path = Path::new(stored_name);
    match source {
        Source::File(path) => path.file_name() == stored_path.file_name() && !is_other_existing_file(stored_path, path),
        Source::Url(_) | Source::Archive(_) => source.to_string() == stored_name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fingerprint_is_stable_across_releases() {
        let mut entry = InputEntry::new("a".into(), Source::Archive("EMD-57".parse().unwrap()));
        entry.structures.push(Source::Archive("1abc".parse().unwrap()));
        entry.count = "2".parse().ok();
        let expected_json = br#"["EMD-0057",[["1abc",null]],null,2,null,[]]"#;
        assert_eq!(compute_fingerprint(&entry, Some(&[None])), format!("{:016x}", xxh3_64(expected_json)));
    }
}
