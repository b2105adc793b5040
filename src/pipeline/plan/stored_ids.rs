//! Reconciliation of default ids, which derive from a map's name, with the ids that are already stored.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::change_detection::is_other_existing_file;
use super::stored::{EntryIndex, StoredEntry};
use crate::error::{Result, ensure};
use crate::manifest::Inputs;
use crate::schema::input::{InputEntry, Source};
use crate::schema::redaction::redact_url;
use crate::store::EntryStatus;

/// Two existing files have the same default id, and one of them has a stored result.
#[derive(Debug, thiserror::Error)]
#[error("{} would replace the result of {}, because both have the id {id}", .path.display(), .stored_path.display())]
pub struct IdCollision {
    /// The id of both files.
    pub id: String,
    /// The file that was to be screened.
    pub path: PathBuf,
    /// The file whose result is stored.
    pub stored_path: PathBuf,
}

/// Gives each map with a default id the id under which it is stored, so that it is stored and counted once.
///
/// The arguments `maps/`, `maps/a.mrc` and `.` give one file three ids, and format 1 gave some URLs other ids.
pub fn match_stored_ids(inputs: &mut Inputs, index: &EntryIndex) {
    let mut ids_by_path: HashMap<&Path, Vec<&String>> = HashMap::new();
    for (id, stored) in index {
        let path = Path::new(&stored.map);
        if inputs.argument_paths.contains(path) && path.ends_with(id) {
            ids_by_path.entry(path).or_default().push(id);
        }
    }
    let mut used_ids: HashSet<String> = inputs.entries.iter().map(|entry| entry.id.clone()).collect();
    for entry in &mut inputs.entries {
        let stored_id = match &entry.map {
            Source::File(path) if path.ends_with(&entry.id) => {
                let ids = ids_by_path.get(path.as_path()).filter(|ids| !ids.contains(&&entry.id));
                ids.and_then(|ids| ids.iter().min()).map(ToString::to_string)
            }
            Source::Url(_) if !index.contains_key(&entry.id) => find_format_1_id(entry, index),
            _ => None,
        };
        if let Some(id) = stored_id.filter(|id| used_ids.insert(id.clone())) {
            entry.id = id;
        }
    }
}

/// Returns the stored id that format 1 derived from the entry's URL. Several URLs may have shared that id; the first
/// one to match it writes its own name to the `map` column, after which the others no longer match, unless
/// that name is the shared id itself.
fn find_format_1_id(entry: &InputEntry, index: &EntryIndex) -> Option<String> {
    let (name, format_1_name) = (entry.map.to_string(), redact_url(&entry.map.to_format_1_string()));
    let id = format!("{format_1_name}{}", entry.id.strip_prefix(&name)?);
    let stored = index.get(&id)?;
    (stored.map == name || stored.is_format_1 && stored.map == format_1_name).then_some(id)
}

/// Fails if `entry` would replace the result of another existing file whose id derives from its file name.
///
/// A moved file, or an explicit id that now refers to another map, is an ordinary change.
pub fn check_id_collision(entry: &InputEntry, stored: &StoredEntry) -> Result<()> {
    let (Source::File(path), stored_path) = (&entry.map, Path::new(&stored.map)) else { return Ok(()) };
    let get_file_name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    // A default id may start with `..`, and may end with the names of the entry's structures.
    let is_default_id = get_file_name(Path::new(&entry.id)).starts_with(&get_file_name(stored_path));
    ensure!(
        !(stored.summary.status == EntryStatus::Ok && is_default_id && is_other_existing_file(stored_path, path)),
        InvalidArgument,
        IdCollision { id: entry.id.clone(), path: path.clone(), stored_path: stored_path.to_owned() }
    );
    Ok(())
}
