//! The description of one map to screen.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use super::count::CandidateCount;
use super::ids::{EmdbId, PdbId};
use super::redaction::redact_url;

/// The origin of a map or a structure. `Display` and `Debug` redact a URL.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Source<Id> {
    /// An absolute path. The file may not exist.
    File(PathBuf),
    /// A URL as the user wrote it, which may contain credentials.
    Url(String),
    /// An entry of EMDB or the PDB.
    Archive(Id),
}

/// The origin of a map.
pub type MapSource = Source<EmdbId>;
/// The origin of a structure.
pub type StructureSource = Source<PdbId>;

impl<Id: fmt::Display> fmt::Display for Source<Id> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Source::File(path) => path.display().fmt(formatter),
            Source::Url(url) => redact_url(url).fmt(formatter),
            Source::Archive(id) => id.fmt(formatter),
        }
    }
}

impl<Id: fmt::Display> Source<Id> {
    /// Returns the text from which results of format 1 derived their ids and fingerprints.
    ///
    /// It may contain secrets, so it is only for matching stored rows. Never store or print it.
    pub fn to_format_1_string(&self) -> String {
        const REMOVED_KEYS: &str =
            "sig token secret password credential auth apikey accesskey accesskeyid rlkey expires xamz xgoog";
        let Source::Url(url) = self else { return self.to_string() };
        let is_retained = |parameter: &&str| {
            let key = parameter.split('=').next().unwrap_or_default().to_lowercase().replace(['-', '_'], "");
            !key.is_empty() && !REMOVED_KEYS.split(' ').any(|word| key.starts_with(word) || key.ends_with(word))
        };
        let (locator, query) = url.split_once('?').unwrap_or((url, ""));
        let (scheme, address) = locator.split_once("://").unwrap_or_default();
        let host_start = address.split('/').next().unwrap_or_default().rfind('@').map_or(0, |index| index + 1);
        let query = query.split('&').filter(is_retained).collect::<Vec<_>>().join("&");
        format!("{scheme}://{}{}{query}", &address[host_start..], if query.is_empty() { "" } else { "?" })
    }
}

impl<Id: fmt::Debug> fmt::Debug for Source<Id> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Source::File(path) => formatter.debug_tuple("File").field(path).finish(),
            Source::Url(url) => formatter.debug_tuple("Url").field(&redact_url(url)).finish(),
            Source::Archive(id) => formatter.debug_tuple("Archive").field(id).finish(),
        }
    }
}

/// The chain names of one antibody, from a manifest's `Hchain` and `Lchain` columns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChainPair {
    /// The name of the heavy chain.
    pub heavy: String,
    /// The name of the light chain, or `None` for a nanobody.
    pub light: Option<String>,
}

/// One map to screen, with its reference structures and per-entry settings.
#[derive(Clone, Debug, PartialEq)]
pub struct InputEntry {
    /// The key of the entry in every table. It is arbitrary text, and is not safe as a file name.
    pub id: String,
    /// The origin of the map.
    pub map: MapSource,
    /// The reference structures. The ground truth is the union of their antibodies.
    pub structures: Vec<StructureSource>,
    /// The nominal resolution in Å.
    pub resolution: Option<f64>,
    /// The voxel size in Å, which overrides the map's header.
    pub voxel_size: Option<f64>,
    /// The number of top candidates to accept regardless of their scores.
    pub count: Option<CandidateCount>,
    /// The density below which a voxel counts as solvent.
    pub min_level: Option<f32>,
    /// The antibodies that the entry's rows specify by chain name.
    pub chain_pairs: Vec<ChainPair>,
    /// Structure files of the antibodies that the map may contain, in any frame.
    pub antibody_models: Vec<PathBuf>,
    /// A structure file of the antigen, in any frame.
    pub antigen_model: Option<PathBuf>,
    /// The manifest's other columns, by name.
    pub extra: BTreeMap<String, String>,
}

impl InputEntry {
    /// Creates an entry with no structures and no per-entry settings.
    pub fn new(id: String, map: MapSource) -> InputEntry {
        InputEntry {
            id,
            map,
            structures: Vec::new(),
            resolution: None,
            voxel_size: None,
            count: None,
            min_level: None,
            chain_pairs: Vec::new(),
            antibody_models: Vec::new(),
            antigen_model: None,
            extra: BTreeMap::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_string_matches_stored_results() {
        let source = MapSource::Url("https://me:secret@example.org/a@b.map?X-Amz-Date=1&v=2&access_token=x".into());
        assert_eq!(source.to_format_1_string(), "https://example.org/a@b.map?v=2");
    }
}
