//! The list of all released EMDB entries.
//!
//! The holdings file has ids, update dates and checksums, and its truncation is detectable. The search API has the
//! other metadata. Either source suffices if the other fails.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use chrono::NaiveDate;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::json::visit_members;
use super::location::Location;
use super::metadata::{EmdbMetadata, parse_date, parse_number, parse_pdb_ids};
use super::reader::Archive;
use crate::error::{Classify, ErrorKind, Result, bail, ensure};
use crate::schema::ids::EmdbId;

const EMPTY_LISTING_MESSAGE: &str = "the listing names no entry";
const RELEASED_QUERY: &str = "current_status:\"REL\" AND database:EMDB";
const SEARCH_FIELDS: [&str; 9] = [
    "emdb_id",
    "title",
    "current_status",
    "structure_determination_method",
    "resolution",
    "fitted_pdbs",
    "deposition_date",
    "map_release_date",
    "update_date",
];

/// The released entries of EMDB.
pub struct Listing {
    /// The entries, with empty metadata where the listing has none.
    pub entries: BTreeMap<EmdbId, EmdbMetadata>,
    /// The error of a source that failed while the other succeeded.
    pub warnings: Vec<String>,
    /// For a local mirror that has a holdings file, the ids in that file. A mirror may retain withdrawn entries.
    pub released_ids: Option<HashSet<EmdbId>>,
}

/// A value of the holdings file.
#[derive(Deserialize)]
struct HoldingValue<'a> {
    #[serde(rename = "entry_last_update")]
    updated: Option<&'a str>,
    #[serde(rename = "map", borrow)]
    map_files: Option<Vec<HoldingFile<'a>>>,
}

#[derive(Deserialize)]
struct HoldingFile<'a> {
    #[serde(rename = "md5_checksum")]
    md5: Option<&'a str>,
}

/// What the holdings file says about one entry.
struct Holding {
    id: EmdbId,
    updated: Option<NaiveDate>,
    map_md5: Option<String>,
}

impl Holding {
    fn from_member(key: &str, value: HoldingValue) -> Option<Holding> {
        let is_md5 = |text: &&str| text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let md5 = value.map_files.into_iter().flatten().next().and_then(|file| file.md5).filter(is_md5);
        let (updated, map_md5) = (value.updated.and_then(parse_date), md5.map(str::to_ascii_lowercase));
        Some(Holding { id: key.parse().ok()?, updated, map_md5 })
    }
}

impl Archive {
    /// Lists all released entries. An empty listing is an error.
    pub fn list_entries(&self) -> Result<Listing> {
        if let Location::File(root) = &self.config().emdb_root {
            let (entries, holdings) = (list_mirror(root)?, self.fetch_holdings());
            let error = holdings.as_ref().err().filter(|error| error.kind() != ErrorKind::NotFound);
            let warnings = error.map(|error| format!("listing EMDB without {error}")).into_iter().collect();
            let released_ids = holdings.ok().map(|holdings| holdings.iter().map(|holding| holding.id).collect());
            return Ok(Listing { entries, warnings, released_ids });
        }
        let (holdings, search) = std::thread::scope(|scope| {
            let holdings = scope.spawn(|| self.fetch_holdings());
            let search = self.fetch_search_metadata();
            (holdings.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), search)
        });
        let (holdings, mut entries, error) = match (holdings, search) {
            (Err(error), _) | (_, Err(error)) if error.kind() == ErrorKind::Cancelled => return Err(error),
            (Ok(holdings), Ok(entries)) => (holdings, entries, None),
            (Ok(holdings), Err(error)) => (holdings, BTreeMap::new(), Some(error)),
            (Err(error), Ok(entries)) => (Vec::new(), entries, Some(error)),
            (Err(holdings), Err(search)) => bail!(HostUnavailable, "cannot list EMDB\n  {holdings}\n  {search}"),
        };
        for Holding { id, updated, map_md5 } in holdings {
            let metadata = entries.entry(id).or_default();
            (metadata.updated, metadata.map_md5) = (metadata.updated.max(updated), map_md5);
        }
        let warnings = error.map(|error| format!("listing EMDB without {error}")).into_iter().collect();
        Ok(Listing { entries, warnings, released_ids: None })
    }

    /// Fetches the metadata of all released entries, including their fitted models, from the search API.
    pub fn fetch_search_metadata(&self) -> Result<BTreeMap<EmdbId, EmdbMetadata>> {
        self.search_released_entries().and_then(require_entries)
    }

    fn fetch_holdings(&self) -> Result<Vec<Holding>> {
        let location = self.config().emdb_root.join("status/latest/emdb_released_holdings.json");
        self.parse_uncached(&location, |bytes| {
            let mut holdings = Vec::new();
            let result = visit_members(bytes, |key, value| holdings.extend(Holding::from_member(key, value)));
            result.or_kind(ErrorKind::Fetch, || "invalid holdings file")?;
            ensure!(!holdings.is_empty(), Fetch, EMPTY_LISTING_MESSAGE);
            Ok(holdings)
        })
    }

    fn search_released_entries(&self) -> Result<BTreeMap<EmdbId, EmdbMetadata>> {
        let query = utf8_percent_encode(RELEASED_QUERY, NON_ALPHANUMERIC);
        let mut location = self.config().emdb_api_root.join(&format!("search/{query}"));
        if let Location::Url(url) = &mut location {
            // Like EMDB's own client, this does not paginate, because the row order is not stable between requests.
            url.set_query(Some(&format!("rows=1000000&wt=csv&download=false&fl={}", SEARCH_FIELDS.join(","))));
        }
        self.parse_uncached(&location, parse_search_reply)
    }
}

fn require_entries(entries: BTreeMap<EmdbId, EmdbMetadata>) -> Result<BTreeMap<EmdbId, EmdbMetadata>> {
    ensure!(!entries.is_empty(), Fetch, EMPTY_LISTING_MESSAGE);
    Ok(entries)
}

fn list_mirror(root: &Path) -> Result<BTreeMap<EmdbId, EmdbMetadata>> {
    let directory = root.join("structures");
    let list_entries = || {
        let mut entries = BTreeMap::new();
        for item in std::fs::read_dir(&directory)? {
            let name = item?.file_name();
            let id = name.to_str().filter(|name| name.starts_with("EMD-")).and_then(|name| name.parse().ok());
            entries.extend(id.map(|id| (id, EmdbMetadata::default())));
        }
        require_entries(entries)
    };
    list_entries().or_kind(ErrorKind::HostUnavailable, || {
        format!("cannot list {} (the root of a mirror must contain structures/)", directory.display())
    })
}

/// Parses a CSV reply of the search API. Only the `emdb_id` column is required.
pub fn parse_search_reply(bytes: &[u8]) -> Result<BTreeMap<EmdbId, EmdbMetadata>> {
    let mut reader = csv::Reader::from_reader(bytes);
    let header = reader.byte_headers().or_kind(ErrorKind::Fetch, || "invalid search reply")?;
    let column_indices = SEARCH_FIELDS.map(|field| header.iter().position(|name| name == field.as_bytes()));
    ensure!(column_indices[0].is_some(), Fetch, "invalid search reply: it has no emdb_id column");
    let mut entries = Vec::new();
    let mut row = csv::ByteRecord::new();
    while reader.read_byte_record(&mut row).or_kind(ErrorKind::Fetch, || "the search reply is truncated")? {
        let get_cell = |index: Option<usize>| Some(String::from_utf8_lossy(row[index?].trim_ascii()));
        let [id, title, status, method, resolution, fitted_pdbs, deposited, released, updated] =
            column_indices.map(|index| get_cell(index).filter(|cell| !cell.is_empty()));
        let Some(id) = id.and_then(|id| id.parse().ok()) else { continue };
        let metadata = EmdbMetadata {
            title: title.map(Into::into),
            status: status.map(Into::into),
            method: method.map(Into::into),
            resolution: resolution.and_then(|text| parse_number(&text)),
            fitted_pdbs: parse_pdb_ids(fitted_pdbs.iter().flat_map(|cell| cell.split(','))),
            deposited: deposited.and_then(|text| parse_date(&text)),
            released: released.and_then(|text| parse_date(&text)),
            updated: updated.and_then(|text| parse_date(&text)),
            ..EmdbMetadata::default()
        };
        entries.push((id, metadata));
    }
    Ok(entries.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn search_reply_truncated_within_row_is_rejected() {
        let reply = "emdb_id,resolution\nEMD-0057,3.1\nEMD-12345,\n";
        assert_eq!(parse_search_reply(reply.as_bytes()).unwrap().len(), 2);
        assert!(parse_search_reply(&reply.as_bytes()[..reply.len() - 3]).is_err());
    }
}
