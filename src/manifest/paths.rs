//! File names and paths in inputs.

use std::path::{Component, MAIN_SEPARATOR, Path, PathBuf};

use crate::error::{Context, Result};

pub const MAP_SUFFIXES: [&str; 4] = [".mrc", ".map", ".ccp4", ".rec"];

/// Returns whether `name` ends in one of [`MAP_SUFFIXES`], in any letter case and optionally compressed.
pub fn has_map_suffix(name: &str) -> bool {
    let name = name.to_lowercase();
    let name = name.strip_suffix(".gz").or(name.strip_suffix(".bz2")).unwrap_or(&name);
    MAP_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// Returns the absolute, normalized form of `path`, which may be relative to the current directory.
pub fn resolve_from_current_directory(path: &Path) -> Result<PathBuf> {
    let current_directory = std::env::current_dir().context("cannot determine the current directory")?;
    Ok(resolve_path(&current_directory, &path.to_string_lossy()))
}

/// Resolves `text` against `base_directory`, expanding `~/` and removing `.` and `..` components.
pub fn resolve_path(base_directory: &Path, text: &str) -> PathBuf {
    let home_relative = text.strip_prefix("~/").zip(std::env::home_dir());
    let path = home_relative.map_or_else(|| base_directory.join(text), |(rest, home)| home.join(rest));
    let mut resolved = PathBuf::new();
    for component in path.components() {
        // After a symbolic link, `..` is the parent of the link's target, so it cannot be removed lexically.
        if component == Component::ParentDir && resolved.file_name().is_some() && !resolved.is_symlink() {
            resolved.pop();
        } else {
            resolved.push(component);
        }
    }
    resolved
}

/// Like [`resolve_path`], but treats backslashes as separators unless a file with that exact name exists.
pub fn resolve_manifest_path(base_directory: &Path, text: &str) -> PathBuf {
    let literal_path = resolve_path(base_directory, text);
    let is_windows_path = text.contains('\\') && !literal_path.exists();
    if is_windows_path { resolve_path(base_directory, &text.replace('\\', "/")) } else { literal_path }
}

/// Returns the default id of `file`: its path relative to `base_directory`, or its absolute path if it is elsewhere.
/// The separator is `/` on every platform.
pub fn format_relative_path(base_directory: &Path, file: &Path) -> String {
    file.strip_prefix(base_directory).unwrap_or(file).to_string_lossy().replace(MAIN_SEPARATOR, "/")
}
