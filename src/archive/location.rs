//! The address of a file: a path or an HTTP URL.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use reqwest::Url;

use crate::error::{Classify, Error, ErrorKind, Result, bail, ensure};
use crate::schema::input::Source;
use crate::schema::redaction::{is_redacted, is_url, redact_url};

/// The address of a file or directory. `Display` and `Debug` redact a URL.
#[derive(Clone, PartialEq, Eq)]
pub enum Location {
    /// A local path.
    File(PathBuf),
    /// An `http` or `https` URL.
    Url(Url),
}

impl Location {
    /// Returns the location of `relative_path` under this directory.
    pub fn join(&self, relative_path: &str) -> Location {
        match self {
            Location::File(path) => Location::File(path.join(relative_path)),
            Location::Url(url) => {
                let mut joined = url.clone();
                joined.set_path(&format!("{}/{relative_path}", url.path().trim_end_matches('/')));
                Location::Url(joined)
            }
        }
    }

    /// Returns the last component of the path.
    pub fn file_name(&self) -> String {
        let path = match self {
            Location::File(path) => path,
            Location::Url(url) => Path::new(url.path()),
        };
        path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }
}

impl<Id> Source<Id> {
    /// Returns the location of the source. `locate_in_archive` resolves an archive id.
    pub fn locate(&self, locate_in_archive: impl FnOnce(&Id) -> Result<Location>) -> Result<Location> {
        match self {
            Source::File(path) => Ok(Location::File(path.clone())),
            Source::Url(url) => url.parse(),
            Source::Archive(id) => locate_in_archive(id),
        }
    }
}

impl FromStr for Location {
    type Err = Error;

    fn from_str(text: &str) -> Result<Location> {
        if !is_url(text) {
            return Ok(Location::File(text.into()));
        }
        let redacted = redact_url(text);
        ensure!(!is_redacted(text), Fetch, "{redacted} is a redacted URL; use the original one, with its query");
        let url = Url::parse(text).or_kind(ErrorKind::Fetch, || format!("{redacted} is not a valid URL"))?;
        match url.scheme() {
            "http" | "https" => Ok(Location::Url(url)),
            "file" => {
                let path = url.to_file_path().ok();
                path.map(Location::File).or_kind(ErrorKind::Fetch, || format!("{redacted} is not a local path"))
            }
            scheme => bail!(Fetch, "cannot fetch {redacted}: the scheme {scheme} is not supported; use https"),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Location::File(path) => path.display().fmt(formatter),
            Location::Url(url) => redact_url(url.as_str()).fmt(formatter),
        }
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Location").field(&self.to_string()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn join_ignores_trailing_slash_of_root() {
        for root in ["http://127.0.0.1/emdb", "http://127.0.0.1/emdb/"] {
            assert_eq!(root.parse::<Location>().unwrap().join("a/b.gz").to_string(), "http://127.0.0.1/emdb/a/b.gz");
        }
        assert_eq!("file:///data/my%20emdb".parse::<Location>().unwrap(), Location::File("/data/my emdb".into()));
    }

    #[test]
    fn secrets_are_absent_from_display_and_errors() {
        let location: Location = "https://me:secret@127.0.0.1:8443/a.map#token=secret".parse().unwrap();
        assert_eq!(location.to_string(), "https://127.0.0.1:8443/a.map");
        assert_eq!(location.file_name(), "a.map");
        for url in ["ftp://me:secret@127.0.0.1/a", "http://me:secret/1@127.0.0.1/a", "file://me:secret@host/a"] {
            let error = url.parse::<Location>().unwrap_err();
            assert!(error.kind() == ErrorKind::Fetch && !error.to_string().contains("secret"), "{error}");
        }
    }

    #[test]
    fn redacted_url_is_rejected() {
        let error = redact_url("http://127.0.0.1/a.map?version=2").parse::<Location>().unwrap_err();
        assert!(error.to_string().contains("is a redacted URL"), "{error}");
    }
}
