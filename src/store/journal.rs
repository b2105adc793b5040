//! Atomic transactions on a directory that many processes on many machines share.
//!
//! The protocol uses only atomic renames. It has no locks, because a network file system may keep a lock local and a
//! suspended job would never release one, so no process waits for another.
//!
//! A transaction is staged in a directory under `.journal/`, with a plan of the files to put and to remove. One rename
//! commits it. From then on any process may apply the plan, and every process does so before it reads. Each step is
//! idempotent, because a staged file can be renamed only once and a removed name is never reused.
//!
//! - An *append* only adds files. It commits by renaming its directory from `NAME.open` to `NAME.ready`.
//! - A *rewrite* depends on what it has read. It is staged in `N-NAME.rewrite`, and commits by renaming the only file in
//!   `.journal/head/` from the name that it had at the start to `N-NAME`. That compare-and-swap fails if another rewrite
//!   committed first, and the rewrite is then retried. Readers validate the head in the same way.

use std::collections::BTreeSet;
use std::io;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::disk;
use crate::error::{Classify, Error, ErrorKind, Result, ensure, format_error};

pub const JOURNAL_DIRECTORY: &str = ".journal";
const HEAD_DIRECTORY: &str = "head";
const PLAN_FILE: &str = "plan.json";
/// An uncommitted append of this age is discarded. If its process is still alive, it stages the append again.
const STALE_APPEND_AGE: Duration = Duration::from_secs(3600);
/// The limit on attempts at one read or rewrite. Each conflict means that another process committed a rewrite.
pub const MAX_ATTEMPT_COUNT: usize = 1000;

pub struct Journal {
    root: PathBuf,
    directory: PathBuf,
}

/// The steps of a transaction, in order. Paths are relative to the results directory.
#[derive(Default, Serialize, Deserialize)]
struct Plan {
    /// The staged file named `i` is renamed to `targets[i]`.
    #[serde(rename = "put")]
    targets: Vec<PathBuf>,
    #[serde(rename = "remove")]
    removals: Vec<PathBuf>,
}

/// A transaction that is being staged.
pub struct Transaction {
    staging_directory: PathBuf,
    plan: Plan,
    files: disk::FileBatch,
}

impl Transaction {
    /// Adds or replaces the file at the relative `path`.
    pub fn put_file(&mut self, path: impl Into<PathBuf>, bytes: &[u8]) -> Result<()> {
        if self.plan.targets.is_empty() {
            disk::create_directory(&self.staging_directory)?;
        }
        self.files.write_file(self.staging_directory.join(self.plan.targets.len().to_string()), bytes)?;
        self.plan.targets.push(path.into());
        Ok(())
    }

    /// Removes the file at the relative `path`, which must never be reused.
    pub fn remove_file(&mut self, path: impl Into<PathBuf>) {
        self.plan.removals.push(path.into());
    }
}

/// Stages a transaction in `directory`. Returns the value of `stage`, and whether there is anything to commit.
fn stage_transaction<T>(directory: &Path, stage: impl FnOnce(&mut Transaction) -> Result<T>) -> Result<(T, bool)> {
    let mut transaction = Transaction {
        staging_directory: directory.to_owned(),
        plan: Plan::default(),
        files: disk::FileBatch::default(),
    };
    let value = stage(&mut transaction)?;
    let plan = &transaction.plan;
    if plan.targets.is_empty() && plan.removals.is_empty() {
        return Ok((value, false));
    }
    if plan.targets.is_empty() {
        disk::create_directory(directory)?;
    }
    let json = serde_json::to_vec(plan).or_kind(ErrorKind::Internal, || "cannot serialize a transaction plan")?;
    transaction.files.write_file(directory.join(PLAN_FILE), &json)?;
    transaction.files.sync_files()?;
    disk::sync_directory(directory);
    Ok((value, true))
}

impl Journal {
    pub fn new(root: &Path) -> Journal {
        Journal { root: root.to_owned(), directory: root.join(JOURNAL_DIRECTORY) }
    }

    /// Commits a transaction that only adds files with new names. The cost is independent of the directory's size.
    pub fn run_append(&self, mut stage: impl FnMut(&mut Transaction) -> Result<()>) -> Result<()> {
        let mut try_commit = || -> Result<PathBuf> {
            let open_path = self.directory.join(format!("{}.open", generate_random_id()));
            let ready_path = open_path.with_extension("ready");
            stage_transaction(&open_path, &mut stage).inspect_err(|_| disk::discard_directory(&open_path))?;
            let is_committed = disk::rename_path(&open_path, &ready_path)?;
            ensure!(is_committed, Io, "{} was removed while it was being written", open_path.display());
            Ok(ready_path)
        };
        // Another process discards the first attempt if this one was suspended for `STALE_APPEND_AGE`.
        let ready_path = try_commit().or_else(|_| try_commit())?;
        disk::sync_directory(&self.directory);
        self.apply_transaction(&ready_path)
    }

    /// Commits a transaction that is isolated from other rewrites. `stage` is called again after a conflict.
    pub fn run_rewrite<T>(&self, mut stage: impl FnMut(&mut Transaction) -> Result<T>) -> Result<T> {
        for attempt in 1..=MAX_ATTEMPT_COUNT {
            let Some(head) = self.recover_transactions()? else {
                self.create_head()?;
                continue;
            };
            let new_head = format!("{}-{}", parse_generation(&head).unwrap_or(0) + 1, generate_random_id());
            let staging_directory = self.directory.join(format!("{new_head}.rewrite"));
            match stage_transaction(&staging_directory, &mut stage) {
                Ok((value, true)) => {
                    let head_directory = self.directory.join(HEAD_DIRECTORY);
                    // NFS can report a successful rename as failed, so only recovery discards the staged files.
                    if disk::rename_path(&head_directory.join(head), &head_directory.join(new_head))? {
                        disk::sync_directory(&head_directory);
                        return self.apply_transaction(&staging_directory).map(|()| value);
                    }
                }
                result => {
                    disk::discard_directory(&staging_directory);
                    if self.read_head()? == Some(head) {
                        return result.map(|(value, _)| value);
                    }
                }
            }
            log::debug!("rewrite attempt {attempt} in {} conflicted with another process", self.root.display());
        }
        Err(self.create_conflict_error())
    }

    /// Calls `read` in isolation from rewrites. `read` is called again after a conflict.
    pub fn run_read<T>(&self, mut read: impl FnMut() -> Result<T>) -> Result<T> {
        for attempt in 1..=MAX_ATTEMPT_COUNT {
            // The order of a plan's steps keeps a partly applied plan consistent for readers without write access.
            let head = match self.recover_transactions() {
                Err(error) if is_unwritable(&error) => self.read_head()?,
                result => result?,
            };
            let result = read();
            if self.read_head()? == head {
                return result;
            }
            log::debug!("read attempt {attempt} in {} conflicted with another process", self.root.display());
        }
        Err(self.create_conflict_error())
    }

    /// Returns the name of the latest committed rewrite.
    pub fn read_head(&self) -> Result<Option<String>> {
        // A directory that was copied over an older copy of itself has two heads.
        let names = disk::list_directory(&self.directory.join(HEAD_DIRECTORY))?.into_iter();
        Ok(names.filter(|name| parse_generation(name).is_some()).max_by_key(|name| parse_generation(name)))
    }

    fn create_conflict_error(&self) -> Error {
        format_error!(
            Io,
            "{} changed during each of {MAX_ATTEMPT_COUNT} attempts to use it; committed results are unaffected. \
             Check that the file system has atomic renames, and rerun the command when fewer processes write to it",
            self.root.display()
        )
    }

    fn create_head(&self) -> Result<()> {
        let staging_directory = self.directory.join(format!("{}.open", generate_random_id()));
        disk::create_directory(&staging_directory)?;
        let mut files = disk::FileBatch::default();
        files.write_file(staging_directory.join(format!("0-{}", generate_random_id())), &[])?;
        files.sync_files()?;
        // A directory cannot be renamed over a non-empty one, so only the first process succeeds.
        let result = disk::rename_path(&staging_directory, &self.directory.join(HEAD_DIRECTORY));
        disk::discard_directory(&staging_directory);
        if self.read_head()?.is_some() { Ok(()) } else { result.map(drop) }
    }

    /// Applies committed transactions, discards those that can no longer commit, and returns the head.
    fn recover_transactions(&self) -> Result<Option<String>> {
        let head = self.read_head()?;
        if let Some(head) = &head {
            self.apply_transaction(&self.directory.join(format!("{head}.rewrite")))?;
        }
        let head_generation = head.as_deref().and_then(parse_generation);
        for name in disk::list_directory(&self.directory)? {
            let path = self.directory.join(&name);
            match name.rsplit('.').next() {
                Some("ready") => self.apply_transaction(&path)?,
                Some("rewrite") if parse_generation(&name) <= head_generation => disk::discard_directory(&path),
                // The rename comes first, so that the writer cannot commit a partly removed directory.
                Some("open") if is_stale_append(&path) => {
                    let dropped_path = path.with_extension("dropped");
                    disk::rename_path(&path, &dropped_path)?;
                    disk::discard_directory(&dropped_path);
                }
                Some("dropped") => disk::discard_directory(&path),
                _ => {}
            }
        }
        Ok(head)
    }

    fn apply_transaction(&self, staging_directory: &Path) -> Result<()> {
        let plan_path = staging_directory.join(PLAN_FILE);
        // The staging directory is discarded only after the last step, so a missing plan has no steps left.
        if let Some(bytes) = disk::read_file(&plan_path)? {
            let stays_inside_root = |plan: &Plan| {
                let mut components = plan.targets.iter().chain(&plan.removals).flat_map(|path| path.components());
                components.all(|component| matches!(component, Component::Normal(_)))
            };
            let plan = serde_json::from_slice(&bytes).ok().filter(stays_inside_root);
            let plan = plan.or_kind(ErrorKind::InvalidStore, || {
                format!("{} is corrupt; delete its directory", plan_path.display())
            })?;
            let targets: Vec<PathBuf> = plan.targets.iter().map(|path| self.root.join(path)).collect();
            let directories: BTreeSet<&Path> = targets.iter().filter_map(|path| path.parent()).collect();
            directories.iter().try_for_each(|directory| disk::create_directory(directory))?;
            for (index, target) in targets.iter().enumerate() {
                disk::rename_path(&staging_directory.join(index.to_string()), target)?;
            }
            disk::sync_directories(&Vec::from_iter(directories));
            plan.removals.iter().try_for_each(|path| disk::remove_file(&self.root.join(path)))?;
        }
        disk::discard_directory(staging_directory);
        Ok(())
    }
}

/// Returns 64 random bits in hexadecimal, for a name that no other process chooses.
pub fn generate_random_id() -> String {
    format!("{:016x}", rand::random::<u64>())
}

fn parse_generation(name: &str) -> Option<u64> {
    name.split_once('-')?.0.parse().ok()
}

fn is_stale_append(path: &Path) -> bool {
    let modified = path.metadata().and_then(|metadata| metadata.modified());
    modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > STALE_APPEND_AGE))
}

/// Returns whether `error` means that this process cannot write to a directory that it may be able to read.
pub fn is_unwritable(error: &Error) -> bool {
    let kind = error.downcast_ref().map(io::Error::kind);
    is_disk_full(error) || matches!(kind, Some(io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem))
}

pub fn is_disk_full(error: &Error) -> bool {
    matches!(error.downcast_ref().map(io::Error::kind), Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
}
