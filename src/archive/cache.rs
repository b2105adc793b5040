//! The download cache.
//!
//! Each URL has a copy of its body, a `.version` file with the server's validator, and a `.checksum` file.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::Url;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::error::{Classify, ErrorKind, Result};

const PARTIAL_DIRECTORY: &str = "partial";
/// The time without a write after which a partial file is assumed to belong to a killed process.
const MAX_PARTIAL_FILE_AGE: Duration = Duration::from_secs(24 * 3600);
/// The number of trailing bytes of a URL's file name that appear in the name of its copy.
const MAX_FILE_NAME_BYTES: usize = 100;

pub(super) struct Cache {
    directory: PathBuf,
}

/// The outcome of reading a cached copy.
pub(super) enum CacheRead<T> {
    /// The copy is intact, and this is the consumer's result.
    Valid(Result<T>),
    /// The copy was corrupt or unreadable, and was removed.
    Evicted,
}

struct CachePaths {
    copy: PathBuf,
    version: PathBuf,
    checksum: PathBuf,
}

impl Cache {
    /// Creates `directory` if it is missing, and removes stale partial files.
    pub fn open(directory: &Path) -> Result<Cache> {
        let partial_directory = directory.join(PARTIAL_DIRECTORY);
        let files = fs::create_dir_all(&partial_directory).and_then(|()| fs::read_dir(&partial_directory));
        let files = files.or_kind(ErrorKind::Cache, || format!("cannot use {} as the cache", directory.display()))?;
        for file in files.flatten() {
            let modified = file.metadata().and_then(|metadata| metadata.modified());
            if modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > MAX_PARTIAL_FILE_AGE)) {
                // Another process may remove it first.
                fs::remove_file(file.path()).ok();
            }
        }
        Ok(Cache { directory: directory.to_owned() })
    }

    /// Returns the version of the cached copy of `url`, if there is one.
    pub fn find_version(&self, url: &Url) -> Option<String> {
        let paths = self.get_paths(url);
        fs::read_to_string(paths.version).ok().filter(|version| !version.is_empty() && paths.copy.is_file())
    }

    /// Passes the cached copy of `url` to `consume`, then verifies its checksum.
    pub fn read_copy<T>(&self, url: &Url, consume: impl FnOnce(&mut dyn Read) -> Result<T>) -> CacheRead<T> {
        let paths = self.get_paths(url);
        let expected_checksum = fs::read_to_string(&paths.checksum).ok();
        if let Ok(mut file) = File::open(&paths.copy) {
            let mut reader = TeeReader::new(&mut file, None);
            let result = consume(&mut reader);
            let is_valid = match (&result, expected_checksum) {
                (Err(error), _) if error.kind() == ErrorKind::Cancelled => true,
                (_, Some(expected)) => reader.finish().is_ok_and(|actual| actual == expected),
                // Release 0.2.0 stored no checksums, and cached only what it had read successfully.
                (_, None) => result.is_ok(),
            };
            if is_valid {
                return CacheRead::Valid(result);
            }
        }
        for path in [paths.version, paths.checksum, paths.copy] {
            // If this fails, so does writing the new copy, with a message.
            fs::remove_file(path).ok();
        }
        CacheRead::Evicted
    }

    /// Passes `body` to `consume`, and stores a copy under `url` and `version` if that succeeds.
    pub fn read_and_cache<T>(
        &self,
        url: &Url,
        body: &mut dyn Read,
        version: &str,
        consume: impl FnOnce(&mut dyn Read) -> Result<T>,
    ) -> Result<T> {
        let error_context = || format!("cannot write to the cache {}", self.directory.display());
        let copy = crate::fs::create_temporary_file(&self.directory.join(PARTIAL_DIRECTORY))
            .or_kind(ErrorKind::Cache, error_context)?;
        let mut reader = TeeReader::new(body, Some(copy.as_file()));
        let result = consume(&mut reader).and_then(|value| Ok((value, reader.finish()?)));
        reader.write_error.map_or(Ok(()), Err).or_kind(ErrorKind::Cache, error_context)?;
        let (value, checksum) = result?;

        let paths = self.get_paths(url);
        // The version is written last, so a kill can leave a current copy that looks outdated but not the reverse.
        let commit = || {
            crate::fs::sync_file(copy.as_file())?;
            copy.persist(paths.copy)?;
            fs::write(paths.checksum, checksum)?;
            fs::write(paths.version, version)
        };
        commit().or_kind(ErrorKind::Cache, error_context)?;
        Ok(value)
    }

    fn get_paths(&self, url: &Url) -> CachePaths {
        // A parsed URL is ASCII, so any byte offset is a character boundary. Windows forbids the other delimiters in a
        // file name.
        let file_name = url.path().rsplit(['/', ':', '*', '|']).next().unwrap_or_default();
        let file_name = &file_name[file_name.len().saturating_sub(MAX_FILE_NAME_BYTES)..];
        let url_digest = xxh3_64(url.as_str().as_bytes());
        let get_path = |suffix| self.directory.join(format!("{url_digest:016x}-{file_name}{suffix}"));
        CachePaths { copy: get_path(""), version: get_path(".version"), checksum: get_path(".checksum") }
    }
}

/// A reader that computes the checksum of what it reads, and optionally writes it to a file.
struct TeeReader<'a> {
    body: &'a mut dyn Read,
    copy: Option<&'a File>,
    hasher: Xxh3Default,
    /// Recorded here because the consumer cannot tell it from an error of `body`.
    write_error: Option<io::Error>,
}

impl<'a> TeeReader<'a> {
    fn new(body: &'a mut dyn Read, copy: Option<&'a File>) -> TeeReader<'a> {
        TeeReader { body, copy, hasher: Xxh3Default::new(), write_error: None }
    }

    /// Reads the rest of the body, and returns the checksum of all of it.
    fn finish(&mut self) -> io::Result<String> {
        io::copy(self, &mut io::sink())?;
        Ok(format!("{:016x}", self.hasher.digest()))
    }
}

impl Read for TeeReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let byte_count = self.body.read(buffer)?;
        self.hasher.update(&buffer[..byte_count]);
        if let Some(Err(error)) = self.copy.map(|mut copy| copy.write_all(&buffer[..byte_count])) {
            return Err(self.write_error.insert(error).kind().into());
        }
        Ok(byte_count)
    }
}
