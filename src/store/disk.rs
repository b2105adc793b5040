//! The file system operations of the commit protocol. Tests can inject a failure before each one.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread::ScopedJoinHandle;

use crate::error::{Context, Result};
use crate::fs::{ignore_not_found, sync_file};

/// The largest number of concurrent flushes, and of files that are kept open for them.
const MAX_CONCURRENT_SYNC_COUNT: usize = 16;

/// New files that are flushed to the storage device together.
#[derive(Default)]
pub struct FileBatch {
    /// They stay open, because a network file system may report a write error only to the same descriptor.
    unsynced_files: Vec<(PathBuf, File)>,
}

impl FileBatch {
    /// Creates a file. Its content is durable after the next [`FileBatch::sync_files`].
    pub fn write_file(&mut self, path: PathBuf, bytes: &[u8]) -> Result<()> {
        if self.unsynced_files.len() == MAX_CONCURRENT_SYNC_COUNT {
            self.sync_files()?;
        }
        let write = |()| -> io::Result<File> {
            let mut file = File::create_new(&path)?;
            run_failpoint()?;
            file.write_all(bytes)?;
            Ok(file)
        };
        let file = run_failpoint().and_then(write).with_context(|| format!("cannot write {}", path.display()))?;
        self.unsynced_files.push((path, file));
        Ok(())
    }

    pub fn sync_files(&mut self) -> Result<()> {
        let sync = |(path, file): &(PathBuf, File)| {
            sync_file(file).with_context(|| format!("cannot write {}", path.display()))
        };
        sync_concurrently(&std::mem::take(&mut self.unsynced_files), sync).into_iter().collect()
    }
}

/// Calls `sync` for each item on a thread of its own, because a file system merges concurrent flushes into one commit.
fn sync_concurrently<T: Sync, R: Send>(items: &[T], sync: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let sync = &sync;
    std::thread::scope(|scope| {
        let spawn_thread = |item| std::thread::Builder::new().spawn_scoped(scope, move || sync(item));
        let threads: Vec<_> = items.iter().map(spawn_thread).collect();
        // At the limit on threads, the caller flushes the item.
        let get_result = |(thread, item): (io::Result<ScopedJoinHandle<R>>, _)| {
            thread.map_or_else(|_| sync(item), |thread| thread.join().expect("a flush does not panic"))
        };
        threads.into_iter().zip(items).map(get_result).collect()
    })
}

pub fn create_directory(path: &Path) -> Result<()> {
    run_failpoint().and_then(|()| fs::create_dir_all(path)).with_context(|| format!("cannot create {}", path.display()))
}

/// Renames `source` to `target`. Returns false if `source` is missing, because another process renamed it first.
pub fn rename_path(source: &Path, target: &Path) -> Result<bool> {
    let result = ignore_not_found(run_failpoint().and_then(|()| fs::rename(source, target)));
    Ok(result.with_context(|| format!("cannot rename {} to {}", source.display(), target.display()))?.is_some())
}

/// Removes a file if it exists.
pub fn remove_file(path: &Path) -> Result<()> {
    let result = ignore_not_found(run_failpoint().and_then(|()| fs::remove_file(path)));
    result.map(drop).with_context(|| format!("cannot remove {}", path.display()))
}

/// Removes a staging directory. A failure is ignored, because the next command retries.
pub fn discard_directory(path: &Path) {
    let _ = run_failpoint().and_then(|()| fs::remove_dir_all(path));
}

/// Flushes a directory's entries to the storage device, on file systems that support it.
pub fn sync_directory(path: &Path) {
    let _ = File::open(path).and_then(|directory| directory.sync_all());
}

/// Applies [`sync_directory`] to `paths` concurrently.
pub fn sync_directories(paths: &[&Path]) {
    for paths in paths.chunks(MAX_CONCURRENT_SYNC_COUNT) {
        sync_concurrently(paths, |path| sync_directory(path));
    }
}

/// Returns the sorted file names in a directory, which are none if it is missing.
pub fn list_directory(path: &Path) -> Result<Vec<String>> {
    let read_names =
        |()| fs::read_dir(path)?.map(|item| Ok(item?.file_name().to_string_lossy().into_owned())).collect();
    let names = ignore_not_found(run_failpoint().and_then(read_names));
    let mut names: Vec<String> = names.with_context(|| format!("cannot list {}", path.display()))?.unwrap_or_default();
    // macOS keeps extended attributes in such files, on file systems that have none.
    names.retain(|name| !name.starts_with("._"));
    names.sort();
    Ok(names)
}

/// Returns the content of a file, or `None` if it is missing.
pub fn read_file(path: &Path) -> Result<Option<Vec<u8>>> {
    let result = ignore_not_found(run_failpoint().and_then(|()| fs::read(path)));
    result.with_context(|| format!("cannot read {}", path.display()))
}

pub fn has_file(path: &Path) -> Result<bool> {
    path.try_exists().with_context(|| format!("cannot read {}", path.display()))
}

#[cfg(not(test))]
fn run_failpoint() -> io::Result<()> {
    Ok(())
}

#[cfg(test)]
use failpoint::run_failpoint;

#[cfg(test)]
pub mod failpoint {
    use std::cell::RefCell;
    use std::io;

    type Hook = Box<dyn FnMut() -> io::Result<()>>;

    thread_local! {
        static HOOK: RefCell<Option<Hook>> = const { RefCell::new(None) };
    }

    /// Runs `work`, and calls `hook` before each file system operation. The operation fails if `hook` does.
    pub fn run_with_hook<T>(hook: impl FnMut() -> io::Result<()> + 'static, work: impl FnOnce() -> T) -> T {
        HOOK.set(Some(Box::new(hook)));
        let result = work();
        HOOK.set(None);
        result
    }

    /// Runs `work` with the current hook disabled.
    pub fn run_without_hook<T>(work: impl FnOnce() -> T) -> T {
        let hook = HOOK.take();
        let result = work();
        HOOK.set(hook);
        result
    }

    pub fn run_failpoint() -> io::Result<()> {
        // The hook is disabled while it runs, so that it can simulate another process.
        let Some(mut hook) = HOOK.take() else { return Ok(()) };
        let result = hook();
        HOOK.set(Some(hook));
        result
    }
}
