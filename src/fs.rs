//! File system operations that several modules share: atomic writes, file ownership and the directory lock.
//!
//! # Ownership
//!
//! No command deletes or overwrites a file unless this program wrote that file and its content is unchanged.
//! [`write_output`] and [`remove_output`] enforce this. Before an output is renamed to its path, its digest is appended
//! to a record in the [`RECORD_DIRECTORY`] beside it, so a killed process leaves no output without a record. A lost
//! record only makes its file foreign.

use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::NamedTempFile;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::error::{Context, Result, bail, ensure};

/// The hidden subdirectory that holds the digests of a directory's outputs.
pub const RECORD_DIRECTORY: &str = ".crai-batch";
const LOCK_FILE: &str = ".lock";
const TEMPORARY_PREFIX: &str = ".crai-batch-";
const TEMPORARY_SUFFIX: &str = ".partial";
/// A temporary file that has not been modified for this long belongs to a killed process.
const STALE_FILE_AGE: Duration = Duration::from_secs(3600);

/// Whether this program may replace or remove what is at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ownership {
    /// Nothing exists at the path.
    Absent,
    /// This program wrote the file under this name, and the content is unchanged.
    Owned,
    /// Any other file, a directory or a symbolic link.
    Foreign,
}

/// Creates or replaces `path` with what `write` produces, so that readers see the old or the new content in full.
///
/// It creates missing parent directories, and does not check ownership: use [`write_output`] for any path at which a
/// user may have a file.
pub fn write_atomically<T>(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<T> {
    let write_and_rename = || -> Result<T> {
        let (file, value) = write_temporary_file(path.parent().unwrap_or(Path::new("")), write)?;
        file.persist(path).map_err(io::Error::from)?;
        Ok(value)
    };
    write_and_rename().with_context(|| format!("cannot write {}", path.display()))
}

/// Writes `path` like [`write_atomically`], and records it as owned.
///
/// Fails with `ErrorKind::ForeignFile` if that would destroy the content of a foreign file. An empty file, and one that
/// already has the new content, have none to destroy.
pub fn write_output<T>(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<T> {
    let describe_failure = || format!("cannot write {}", path.display());
    // The temporary file is in the record directory, so that a kill leaves nothing among the outputs.
    let (file, value) =
        write_temporary_file(&path.with_file_name(RECORD_DIRECTORY), write).with_context(describe_failure)?;
    let digest = compute_digest(file.path()).with_context(describe_failure)?;
    if let Err(error) = check_replaceable(path)
        && !(path.is_file() && !path.is_symlink() && compute_digest(path).is_ok_and(|existing| existing == digest))
    {
        return Err(error);
    }
    append_record(path, digest).with_context(describe_failure)?;
    file.persist(path).map_err(io::Error::from).with_context(describe_failure)?;
    Ok(value)
}

/// Removes `path` if it is owned, and leaves a foreign file in place.
pub fn remove_output(path: &Path) -> Result<()> {
    if get_ownership(path)? == Ownership::Owned {
        ignore_not_found(fs::remove_file(path)).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    Ok(())
}

/// Fails with `ErrorKind::ForeignFile` if `path` is foreign and is not an empty file.
pub fn check_replaceable(path: &Path) -> Result<()> {
    let is_empty = || path.symlink_metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() == 0);
    ensure!(
        get_ownership(path)? != Ownership::Foreign || is_empty(),
        ForeignFile,
        "cannot replace {}: crai-batch did not write it, or it was modified since",
        path.display()
    );
    Ok(())
}

/// Records the present content of `path` as owned. The caller must have verified that a release without ownership
/// records wrote it.
pub fn adopt_output(path: &Path) -> Result<()> {
    let adopted = compute_digest(path).and_then(|digest| append_record(path, digest));
    adopted.with_context(|| format!("cannot record the digest of {}", path.display()))
}

/// Returns whether this program wrote the present content of `path`.
pub fn get_ownership(path: &Path) -> Result<Ownership> {
    let inspect = || -> io::Result<Ownership> {
        // The content is read only if there is a record, because a foreign file may be a large map.
        let is_recorded = || -> io::Result<bool> {
            let name_digest = compute_name_digest(path);
            if !read_record(path)?.iter().any(|line| line.name_digest == name_digest) {
                return Ok(false);
            }
            let content_digest = compute_digest(path)?;
            // The record is read again, because another process may have replaced the file meanwhile.
            Ok(read_record(path)?.contains(&RecordLine { name_digest, content_digest }))
        };
        Ok(if path.symlink_metadata()?.is_file() && is_recorded()? { Ownership::Owned } else { Ownership::Foreign })
    };
    let ownership = ignore_not_found(inspect()).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(ownership.unwrap_or(Ownership::Absent))
}

/// Returns whether this program has ever written or adopted `path`. A file without a record may be from a release that
/// kept none.
pub fn has_record(path: &Path) -> Result<bool> {
    let lines = read_record(path).with_context(|| format!("cannot read the record of {}", path.display()))?;
    Ok(lines.iter().any(|line| line.name_digest == compute_name_digest(path)))
}

/// Returns whether the name of `path` was ever written or reserved, in any letter case.
pub fn is_name_used(path: &Path) -> bool {
    get_record_path(path).exists()
}

/// Reserves the name of `path` against names that differ from it only in case, which a case-insensitive file system
/// would merge. Returns false if another spelling was reserved or written first.
pub fn reserve_name(path: &Path) -> Result<bool> {
    let reserve = || -> io::Result<bool> {
        if read_record(path)?.is_empty() {
            append_record(path, 0)?;
        }
        Ok(read_record(path)?.first().is_none_or(|line| line.name_digest == compute_name_digest(path)))
    };
    reserve().with_context(|| format!("cannot write {}", path.display()))
}

/// Returns whether `file_name` is a lock file, a temporary file or the record directory of this module.
pub fn is_internal_name(file_name: &OsStr) -> bool {
    file_name == RECORD_DIRECTORY || file_name == LOCK_FILE || is_temporary_name(file_name)
}

/// Removes the temporary files that killed processes left in `directory` and in its record directory. Failures are ignored.
pub fn remove_stale_temporary_files(directory: &Path) {
    let listings = [fs::read_dir(directory), fs::read_dir(directory.join(RECORD_DIRECTORY))];
    for item in listings.into_iter().flatten().flatten().flatten() {
        let get_age = || item.metadata().ok()?.modified().ok()?.elapsed().ok();
        if is_temporary_name(&item.file_name()) && get_age().is_some_and(|age| age > STALE_FILE_AGE) {
            let _ = fs::remove_file(item.path());
        }
    }
}

/// An exclusive advisory lock on a directory, released on drop or when the process ends.
#[derive(Debug)]
pub struct DirectoryLock {
    _file: File,
}

impl DirectoryLock {
    /// Creates `directory` if it is missing, locks it and removes its stale temporary files. Fails if another process
    /// holds the lock, and succeeds on file systems that have no locks.
    pub fn acquire(directory: &Path) -> Result<DirectoryLock> {
        // NFS grants an exclusive lock only on a file that is open for writing, and Windows not on an append-only one.
        let open = |()| File::options().create(true).read(true).append(true).open(directory.join(LOCK_FILE));
        let file = fs::create_dir_all(directory).and_then(open);
        let file = file.with_context(|| format!("cannot write to {}", directory.display()))?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            bail!(Io, "another process is using {}; wait for it to end", directory.display());
        }
        remove_stale_temporary_files(directory);
        Ok(DirectoryLock { _file: file })
    }
}

/// Creates a uniquely named file in `directory`, which is deleted on drop. It has the permissions of an ordinary file,
/// because results and caches are often shared between users.
pub fn create_temporary_file(directory: &Path) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    builder.prefix(TEMPORARY_PREFIX).suffix(TEMPORARY_SUFFIX).tempfile_in(directory)
}

/// Flushes the content of `file` to the storage device.
pub fn sync_file(file: &File) -> io::Result<()> {
    let result = file.sync_data();
    // `sync_data` uses `F_FULLFSYNC` on macOS, which network file systems may reject.
    #[cfg(target_os = "macos")]
    if result.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ENOTSUP)) {
        return Ok(rustix::fs::fsync(file)?);
    }
    result
}

/// Writes a uniquely named file in `directory`, which is deleted on drop.
fn write_temporary_file<T>(
    directory: &Path,
    write: impl FnOnce(&mut dyn Write) -> Result<T>,
) -> Result<(NamedTempFile, T)> {
    fs::create_dir_all(directory)?;
    let file = create_temporary_file(directory)?;
    let mut writer = BufWriter::new(file.as_file());
    let value = write(&mut writer)?;
    sync_file(writer.into_inner().map_err(io::IntoInnerError::into_error)?)?;
    Ok((file, value))
}

fn is_temporary_name(file_name: &OsStr) -> bool {
    file_name.to_str().is_some_and(|name| name.starts_with(TEMPORARY_PREFIX) && name.ends_with(TEMPORARY_SUFFIX))
}

/// One version of an output. Names that differ only in case share a record, so each line identifies its name.
#[derive(PartialEq)]
struct RecordLine {
    name_digest: u128,
    content_digest: u128,
}

fn get_record_path(path: &Path) -> PathBuf {
    let folded_name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    path.with_file_name(RECORD_DIRECTORY).join(format!("{:032x}", xxh3_128(folded_name.as_bytes())))
}

fn read_record(path: &Path) -> io::Result<Vec<RecordLine>> {
    let parse_line = |line: &str| {
        let (name, content) = line.split_once(' ')?;
        let parse_digest = |text| u128::from_str_radix(text, 16).ok();
        Some(RecordLine { name_digest: parse_digest(name)?, content_digest: parse_digest(content)? })
    };
    let bytes = ignore_not_found(fs::read(get_record_path(path)))?.unwrap_or_default();
    Ok(String::from_utf8_lossy(&bytes).lines().filter_map(parse_line).collect())
}

fn append_record(path: &Path, content_digest: u128) -> io::Result<()> {
    let name_digest = compute_name_digest(path);
    if read_record(path)?.contains(&RecordLine { name_digest, content_digest }) {
        return Ok(());
    }
    fs::create_dir_all(path.with_file_name(RECORD_DIRECTORY))?;
    // The leading line break separates this line from one that a full disk truncated.
    let line = format!("\n{name_digest:032x} {content_digest:032x}");
    File::options().create(true).append(true).open(get_record_path(path))?.write_all(line.as_bytes())
}

fn compute_name_digest(path: &Path) -> u128 {
    xxh3_128(path.file_name().unwrap_or_default().as_encoded_bytes())
}

fn compute_digest(path: &Path) -> io::Result<u128> {
    struct DigestWriter(Xxh3);

    impl Write for DigestWriter {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.update(bytes);
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let mut writer = DigestWriter(Xxh3::new());
    io::copy(&mut io::BufReader::with_capacity(1 << 16, File::open(path)?), &mut writer)?;
    Ok(writer.0.digest128())
}

/// Converts a missing file to `None`. NFS reports a file that another machine removed as a stale handle.
pub(crate) fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    use io::ErrorKind::{NotFound, StaleNetworkFileHandle};
    match result {
        Err(error) if matches!(error.kind(), NotFound | StaleNetworkFileHandle) => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    fn write_text(path: &Path, text: &str) -> Result<()> {
        write_output(path, |out| Ok(out.write_all(text.as_bytes())?))
    }

    #[test]
    fn owned_output_is_replaced_and_removed() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("new/a.txt");
        write_text(&path, "first").unwrap();
        write_text(&path, "second").unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "second");
        remove_output(&path).unwrap();
        assert_eq!(get_ownership(&path).unwrap(), Ownership::Absent);
    }

    #[test]
    fn foreign_edited_copied_and_linked_files_are_preserved() {
        let directory = tempfile::tempdir().unwrap();
        let [owned, foreign, edited, copied, linked] =
            ["a", "b", "c", "A", "e"].map(|name| directory.path().join(name));
        write_text(&owned, "user").unwrap();
        write_text(&edited, "ours").unwrap();
        fs::write(&foreign, "user").unwrap();
        fs::write(&edited, "user").unwrap();
        fs::copy(&owned, &copied).unwrap();
        std::os::unix::fs::symlink(&owned, &linked).unwrap();
        for path in [foreign, edited, copied, linked] {
            assert_eq!(write_text(&path, "new").unwrap_err().kind(), ErrorKind::ForeignFile);
            remove_output(&path).unwrap();
            assert_eq!(fs::read_to_string(&path).unwrap(), "user");
        }
    }

    #[test]
    fn empty_and_identical_files_are_replaced() {
        let directory = tempfile::tempdir().unwrap();
        for (name, content) in [("empty", ""), ("identical", "new")] {
            let path = directory.path().join(name);
            fs::write(&path, content).unwrap();
            write_text(&path, "new").unwrap();
            assert_eq!(get_ownership(&path).unwrap(), Ownership::Owned);
        }
    }

    #[test]
    fn overlapping_writes_use_distinct_temporary_files() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("a");
        let write_around_other_writer = |out: &mut dyn Write| {
            out.write_all(b"outer ")?;
            out.flush()?;
            write_text(&path, "inner")?;
            Ok(out.write_all(b"writer")?)
        };
        write_output(&path, write_around_other_writer).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "outer writer");
    }

    #[test]
    fn failed_write_keeps_previous_content_and_leaves_no_temporary_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("a");
        fs::write(&path, "previous").unwrap();
        assert!(write_atomically::<()>(&path, |_| bail!(Io, "failure")).is_err());
        assert_eq!(fs::read_to_string(&path).unwrap(), "previous");
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }

    #[test]
    fn first_spelling_reserves_name() {
        let directory = tempfile::tempdir().unwrap();
        let reserved = ["Fab", "fab", "Fab"].map(|name| reserve_name(&directory.path().join(name)).unwrap());
        assert_eq!(reserved, [true, false, true]);
    }

    #[test]
    fn directory_lock_is_exclusive() {
        let directory = tempfile::tempdir().unwrap();
        let _lock = DirectoryLock::acquire(directory.path()).unwrap();
        assert!(DirectoryLock::acquire(directory.path()).is_err());
    }
}
