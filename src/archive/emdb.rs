//! The files and the status of one EMDB entry.

use super::http::Requirement;
use super::location::Location;
use super::metadata::EmdbMetadata;
use super::reader::Archive;
use crate::error::{Error, ErrorKind, Result};
use crate::schema::ids::EmdbId;

impl Archive {
    /// Returns the location of the primary map of `id`.
    pub fn locate_map(&self, id: &EmdbId) -> Location {
        self.config().emdb_root.join(&format!("structures/{id}/map/emd_{}.map.gz", id.format_digits()))
    }

    /// Fetches the metadata of `id` from its header XML, or else from the API.
    ///
    /// The header is preferred because it is stored beside the map: mirrors have it, and it is as recent as their map.
    pub fn fetch_metadata(&self, id: &EmdbId) -> Result<EmdbMetadata> {
        self.fetch_header(id).or_else(|_| self.fetch_api_metadata(id))
    }

    /// Fetches the metadata of `id` from its header XML.
    pub fn fetch_header(&self, id: &EmdbId) -> Result<EmdbMetadata> {
        let (location, header_version) = self.locate_header(id);
        let parse = |bytes: &[u8]| EmdbMetadata::from_xml(&String::from_utf8_lossy(bytes));
        Ok(EmdbMetadata { header_version, ..self.parse_file(&location, Requirement::Optional, parse)? })
    }

    /// Returns the location of the header of `id`, and its version if it is in a local mirror.
    ///
    /// EMDB publishes each header under two names, and a mirror may have only one of them.
    pub fn locate_header(&self, id: &EmdbId) -> (Location, Option<String>) {
        let root = &self.config().emdb_root;
        let locate = |suffix| root.join(&format!("structures/{id}/header/emd-{}{suffix}.xml", id.format_digits()));
        let find_file = |suffix| {
            let location = Some(locate(suffix)).filter(|location| matches!(location, Location::File(_)))?;
            self.fetch_version(&location, Requirement::Optional).ok().map(|version| (location, version))
        };
        ["", "-v30"].into_iter().find_map(find_file).unwrap_or_else(|| (locate(""), None))
    }

    /// Returns whether EMDB confirms the removal of `id`: its status says so, or both its record and its map are gone.
    pub fn is_obsolete(&self, id: &EmdbId) -> Result<bool> {
        let is_not_found = |error: &Error| error.kind() == ErrorKind::NotFound;
        match self.fetch_status_metadata(id) {
            Ok(metadata) => Ok(metadata.is_obsolete()),
            Err(error) if is_not_found(&error) => {
                Ok(self.fetch_version(&self.locate_map(id), Requirement::Optional).as_ref().is_err_and(is_not_found))
            }
            Err(error) => Err(error),
        }
    }

    /// Adds the reason to `error` if it reports that `location`, the map of an obsolete entry, was not found.
    pub(super) fn add_obsolete_context(&self, location: &Location, error: Error) -> Error {
        let id = location.file_name().strip_suffix(".map.gz").and_then(|stem| stem.parse().ok());
        match id.filter(|id| error.kind() == ErrorKind::NotFound && self.locate_map(id) == *location) {
            Some(id) if self.fetch_status_metadata(&id).is_ok_and(|metadata| metadata.is_obsolete()) => {
                error.context(format_args!("{id} is obsolete: EMDB has withdrawn or superseded it"))
            }
            _ => error,
        }
    }

    /// Prefers the API, because a mirror may retain the header of a removed entry. Returns the API's error.
    fn fetch_status_metadata(&self, id: &EmdbId) -> Result<EmdbMetadata> {
        self.fetch_api_metadata(id).or_else(|error| self.fetch_header(id).or(Err(error)))
    }

    fn fetch_api_metadata(&self, id: &EmdbId) -> Result<EmdbMetadata> {
        let location = self.config().emdb_api_root.join(&format!("entry/{id}"));
        if let Location::Url(_) = location {
            self.wait_for_api_rate_limit()?;
        }
        self.parse_file(&location, Requirement::Optional, |bytes| {
            EmdbMetadata::from_json(&String::from_utf8_lossy(bytes))
        })
    }
}
