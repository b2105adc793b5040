//! Retention of the files of results that another model or other settings replace, for a rollback.
//!
//! `DIRECTORY/NAME` is retained as `superseded/DIRECTORY/REVISION-NAME`. Both are hard links to one file, so retention
//! uses no space until the result is replaced. A restored file is owned because its name's record has its digest.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::{ArtifactWriter, COMPLEX_MODEL, OCCUPANCY_GRID, PLACED_MODELS};
use crate::error::{Context, Result};
use crate::fs::{has_record, write_atomically};
use crate::store::{EntryStatus, ResultStore, SUPERSEDED_DIRECTORY};

impl ArtifactWriter {
    /// Retains the files of every result in `store`. Call it before the directory's configuration changes.
    pub(crate) fn retain_result_files(&self, store: &ResultStore) -> Result<()> {
        // This migrates the directory, which redacts the files of format 1.
        store.compact_tables()?;
        let results = store.read_snapshot(|snapshot| {
            snapshot.map_entries(|row| (row.status == EntryStatus::Ok).then_some((row.id, row.revision)))
        })?;
        for (id, revision) in results.into_iter().flatten() {
            for [path, retained_path] in self.list_path_pairs(&id, revision) {
                if has_record(&path)? {
                    link_file(&path, &retained_path)?;
                }
            }
        }
        Ok(())
    }

    /// Restores the retained files of the entry's result with `revision`. It replaces no existing file.
    pub(crate) fn restore_result_files(&self, id: &str, revision: i64) -> Result<()> {
        self.list_path_pairs(id, revision).iter().try_for_each(|[path, retained_path]| link_file(retained_path, path))
    }

    /// Returns each path at which the entry may have a file, with the path of its retained copy.
    fn list_path_pairs(&self, id: &str, revision: i64) -> Vec<[PathBuf; 2]> {
        let mut pairs = Vec::new();
        for group in [PLACED_MODELS, COMPLEX_MODEL, OCCUPANCY_GRID] {
            for stem in self.iter_used_stems(&group, id) {
                pairs.extend(group.extensions.iter().map(|extension| {
                    let directory = self.root.join(SUPERSEDED_DIRECTORY).join(group.directory_name);
                    [self.get_path(&group, &stem, extension), directory.join(format!("{revision}-{stem}.{extension}"))]
                }));
            }
        }
        pairs
    }
}

/// Gives `target` the content of `source`, unless `source` is missing or `target` exists.
fn link_file(source: &Path, target: &Path) -> Result<()> {
    if !source.is_file() {
        return Ok(());
    }
    let directory = target.parent().expect("an entry's file is in a directory");
    fs::create_dir_all(directory).with_context(|| format!("cannot create {}", directory.display()))?;
    match fs::hard_link(source, target) {
        // Some file systems have no hard links.
        Err(_) if target.symlink_metadata().is_err() => {
            write_atomically(target, |output| Ok(io::copy(&mut fs::File::open(source)?, output)?)).map(drop)
        }
        _ => Ok(()),
    }
}
