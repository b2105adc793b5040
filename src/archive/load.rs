//! Streaming a map into its decoder.

use std::io::Read;

use super::http::Requirement;
use super::location::Location;
use super::reader::Archive;
use crate::error::Result;
use crate::map::{self, MapFormat, MapStream};

impl Archive {
    /// Like [`Archive::read_file`], but also passes `consume` a new decoder for each attempt.
    pub fn read_map<T>(
        &self,
        location: &Location,
        options: map::MapOptions,
        consume: impl FnMut(&mut dyn Read, Option<&str>, MapStream) -> Result<T>,
    ) -> Result<T> {
        self.read_verified_map(location, None, options, consume)
    }

    /// Like [`Archive::read_map`], but fails with `ErrorKind::Fetch` unless the map has `expected_md5`.
    pub fn read_verified_map<T>(
        &self,
        location: &Location,
        expected_md5: Option<&str>,
        options: map::MapOptions,
        mut consume: impl FnMut(&mut dyn Read, Option<&str>, MapStream) -> Result<T>,
    ) -> Result<T> {
        let format = MapFormat::from_file_name(&location.file_name());
        let mut read = |options| {
            self.checksums.read_with_retry(|hashes_content| {
                self.read_file(location, Requirement::Required, |body, version| {
                    self.checksums.verify_body(body, expected_md5, hashes_content, |body| {
                        consume(body, version, MapStream::new(format, options))
                    })
                })
            })
        };
        // A pipe can be read only once.
        let is_pipe = matches!(location, Location::File(path) if !path.is_file());
        let result = if is_pipe { read(options) } else { map::read_with_extended_header_retry(options, read) };
        result.map_err(|error| self.add_obsolete_context(location, error))
    }
}
