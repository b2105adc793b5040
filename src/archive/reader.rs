//! Reading a file from disk, from the cache or over HTTP.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use reqwest::Url;

use super::cache::{Cache, CacheRead};
use super::checksum::ChecksumVerifier;
use super::http::{self, HttpClient, NotFound, RequestPolicy, Requirement};
use super::location::Location;
use crate::error::{Context, Error, ErrorKind, LimitExceeded, Result, ensure};
use crate::map::ParallelFile;
use crate::runtime::CancellationToken;

/// The size limit of a file that is read into memory. The largest PDB entries have a few hundred MB uncompressed.
const MAX_DOCUMENT_BYTES: u64 = 2 << 30;

/// The interval between requests that EMDB's own API client uses.
const API_REQUEST_INTERVAL: Duration = Duration::from_millis(400);

/// The locations of the archives, and how to download from them.
#[derive(Clone, Debug)]
pub struct ArchiveConfig {
    /// The root of the EMDB archive or a mirror: the directory that contains `structures/`.
    pub emdb_root: Location,
    /// The root of EMDB's REST API.
    pub emdb_api_root: Location,
    /// The URL or path template of PDB entries, with the placeholders `{id}`, `{extended_id}` and `{h}`.
    pub pdb_template: String,
    /// The directory in which downloads are cached, if any.
    pub cache_directory: Option<PathBuf>,
    /// The connection limit, retry count and timeout.
    pub policy: RequestPolicy,
}

impl Default for ArchiveConfig {
    fn default() -> ArchiveConfig {
        let parse_url = |url: &str| url.parse().expect("the default URLs are valid");
        ArchiveConfig {
            emdb_root: parse_url("https://ftp.ebi.ac.uk/pub/databases/emdb"),
            emdb_api_root: parse_url("https://www.ebi.ac.uk/emdb/api"),
            pdb_template: "https://files.rcsb.org/download/{id}.cif.gz".into(),
            cache_directory: None,
            policy: RequestPolicy::default(),
        }
    }
}

/// A reader of local and remote files. Its methods block, so call them from threads outside the compute pool.
///
/// An error has kind `NotFound` for a missing file, `HostUnavailable` if the host does not serve its files, `Cache` if
/// the cache cannot be written, and `Fetch` for any other failure to read. An error of a `consume` or `parse` callback
/// keeps its kind.
pub struct Archive {
    config: ArchiveConfig,
    cache: Option<Cache>,
    cancellation: CancellationToken,
    /// Created on first use, so that a run on local files does not load certificates.
    client: OnceLock<Result<HttpClient>>,
    next_api_request_time: Mutex<Instant>,
    pub(super) checksums: ChecksumVerifier,
}

impl Archive {
    /// Creates a reader, and the cache directory if `config` has one.
    pub fn new(config: ArchiveConfig) -> Result<Archive> {
        let cache = config.cache_directory.as_deref().map(Cache::open).transpose()?;
        let next_api_request_time = Mutex::new(Instant::now());
        Ok(Archive {
            config,
            cache,
            cancellation: CancellationToken::new(),
            client: OnceLock::new(),
            next_api_request_time,
            checksums: ChecksumVerifier::default(),
        })
    }

    /// Makes every network wait fail with `ErrorKind::Cancelled` once `cancellation` is cancelled.
    pub fn with_cancellation(self, cancellation: CancellationToken) -> Archive {
        Archive { cancellation, client: OnceLock::new(), ..self }
    }

    /// Returns the configuration.
    pub fn config(&self) -> &ArchiveConfig {
        &self.config
    }

    /// Returns whether `location` is a local file or has a cached copy.
    pub fn is_local_or_cached(&self, location: &Location) -> bool {
        match location {
            Location::File(_) => true,
            Location::Url(url) => self.cache.as_ref().is_some_and(|cache| cache.find_version(url).is_some()),
        }
    }

    /// Returns a string that changes when the file does, or `None` for a pipe and for a server that sends no validator.
    ///
    /// If the host is unavailable, the version of a cached copy is returned.
    pub fn fetch_version(&self, location: &Location, need: Requirement) -> Result<Option<String>> {
        let version = match location {
            Location::File(path) => fs::metadata(path).map(|m| format_file_version(&m)).map_err(classify_file_error),
            Location::Url(url) => match self.cache.as_ref().and_then(|cache| cache.find_version(url)) {
                None => self.request_version(url, need),
                cached_version => {
                    self.request_version(url, Requirement::Optional).or_else(|error| match error.kind() {
                        ErrorKind::HostUnavailable => Ok(cached_version),
                        _ => Err(error),
                    })
                }
            },
        };
        version.context(location)
    }

    /// Returns whether the start of the file can be read now. It makes one request, and ignores the cache.
    pub(crate) fn is_served(&self, location: &Location) -> bool {
        match location {
            Location::File(path) => path.is_file(),
            Location::Url(url) => self
                .get_client()
                .and_then(|client| client.with_connection(url, Requirement::Optional, http::probe_file))
                .is_ok(),
        }
    }

    /// Passes the file's content and version to `consume`, which is called again if the content must be read again.
    pub fn read_file<T>(
        &self,
        location: &Location,
        need: Requirement,
        mut consume: impl FnMut(&mut dyn Read, Option<&str>) -> Result<T>,
    ) -> Result<T> {
        let (Location::Url(url), Some(cache)) = (location, &self.cache) else {
            return self.read_uncached(location, need, consume);
        };
        if let Some(version) = cache.find_version(url)
            && self.fetch_version(location, need)?.as_ref() == Some(&version)
        {
            match cache.read_copy(url, |body| consume(body, Some(&version))) {
                CacheRead::Valid(result) => return result.context(location),
                CacheRead::Evicted => log::debug!("{location}: the cached copy is corrupt; downloading it again"),
            }
        }
        self.read_uncached(location, need, |body, version| match version {
            Some(version) => cache.read_and_cache(url, body, version, |body| consume(body, Some(version))),
            // Without a validator, a copy could never be shown to be current.
            None => consume(body, None),
        })
    }

    /// Reads the whole file into memory and applies `parse` to it.
    pub fn parse_file<T>(
        &self,
        location: &Location,
        need: Requirement,
        parse: impl Fn(&[u8]) -> Result<T>,
    ) -> Result<T> {
        self.read_file(location, need, |body, _| parse(&read_document(body)?))
    }

    /// Like [`Archive::parse_file`], but neither reads nor writes the cache.
    pub(super) fn parse_uncached<T>(&self, location: &Location, parse: impl Fn(&[u8]) -> Result<T>) -> Result<T> {
        self.read_uncached(location, Requirement::Required, |body, _| parse(&read_document(body)?))
    }

    /// Blocks until this process may send its next request for one entry to EMDB's API.
    pub(super) fn wait_for_api_rate_limit(&self) -> Result<()> {
        let now = Instant::now();
        let mut next_time = self.next_api_request_time.lock().unwrap();
        let request_time = now.max(*next_time);
        *next_time = request_time + API_REQUEST_INTERVAL;
        drop(next_time);
        self.cancellation.sleep(request_time - now)
    }

    fn read_uncached<T>(
        &self,
        location: &Location,
        need: Requirement,
        consume: impl FnMut(&mut dyn Read, Option<&str>) -> Result<T>,
    ) -> Result<T> {
        let result = match location {
            Location::File(path) => read_file(path, consume),
            Location::Url(url) => {
                self.get_client()?.with_connection(url, need, |connection| http::download(connection, consume))
            }
        };
        result.context(location)
    }

    fn request_version(&self, url: &Url, need: Requirement) -> Result<Option<String>> {
        self.get_client()?.with_connection(url, need, |connection| connection.request_version())
    }

    fn get_client(&self) -> Result<&HttpClient> {
        let client = self.client.get_or_init(|| HttpClient::new(self.config.policy, self.cancellation.clone()));
        client.as_ref().map_err(|error| Error::new(error.kind(), error.to_string()))
    }
}

fn read_file<T>(path: &Path, consume: impl FnOnce(&mut dyn Read, Option<&str>) -> Result<T>) -> Result<T> {
    let file = File::open(path).map_err(classify_file_error)?;
    let version = format_file_version(&file.metadata().map_err(classify_file_error)?);
    // An unreadable input fails one entry, whereas `Io` would end the run.
    consume(&mut ParallelFile(file), version.as_deref())
        .map_err(|error| if error.kind() == ErrorKind::Io { error.with_kind(ErrorKind::Fetch) } else { error })
}

/// Returns the size and modification time of a regular file.
fn format_file_version(metadata: &fs::Metadata) -> Option<String> {
    let modified = chrono::DateTime::<chrono::Utc>::from(metadata.modified().ok().filter(|_| metadata.is_file())?);
    Some(format!("{} {}.{:09}", metadata.len(), modified.timestamp(), modified.timestamp_subsec_nanos()))
}

fn classify_file_error(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::NotFound => Error::new(ErrorKind::NotFound, NotFound("no such file".into())),
        _ => Error::new(ErrorKind::Fetch, error),
    }
}

fn read_document(body: &mut dyn Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let actual = body.take(MAX_DOCUMENT_BYTES + 1).read_to_end(&mut bytes)? as u64;
    let limit = MAX_DOCUMENT_BYTES;
    ensure!(actual <= limit, Fetch, LimitExceeded { subject: "the file size in bytes", limit, actual });
    Ok(bytes)
}
