//! The archive locations that a sweep records in its results directory, as defaults for later commands.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::location::Location;
use super::reader::ArchiveConfig;
use crate::error::{Classify, Context, ErrorKind, Result};
use crate::fs::write_output;
use crate::schema::redaction::{is_url, redact_url};

const SOURCE_FILE: &str = "sweep-source.json";

/// Each location is absent if it is the default, or if it contains credentials.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct StoredSource {
    #[serde(rename = "emdb_url")]
    emdb_root: Option<String>,
    #[serde(rename = "emdb_api_url")]
    emdb_api_root: Option<String>,
    #[serde(rename = "pdb_url")]
    pdb_template: Option<String>,
}

impl ArchiveConfig {
    /// Returns the default configuration, with the locations that the last sweep into `results_directory` used.
    pub fn for_directory(results_directory: &Path) -> Result<ArchiveConfig> {
        let (stored, default) = (read_source(results_directory)?, ArchiveConfig::default());
        let parse_location = |text: Option<String>, default| text.map_or(Ok(default), |text| text.parse());
        Ok(ArchiveConfig {
            emdb_root: parse_location(stored.emdb_root, default.emdb_root)?,
            emdb_api_root: parse_location(stored.emdb_api_root, default.emdb_api_root)?,
            pdb_template: stored.pdb_template.unwrap_or(default.pdb_template),
            ..default
        })
    }

    /// Records the locations in `results_directory`, for [`ArchiveConfig::for_directory`].
    pub(crate) fn save_source(&self, results_directory: &Path) -> Result<()> {
        let default = ArchiveConfig::default();
        let select_location = |location: &Location, default: &Location| match location {
            _ if location == default => None,
            Location::File(path) => format_storable(path.to_str()?),
            Location::Url(url) => format_storable(url.as_str()),
        };
        let source = StoredSource {
            emdb_root: select_location(&self.emdb_root, &default.emdb_root),
            emdb_api_root: select_location(&self.emdb_api_root, &default.emdb_api_root),
            pdb_template: format_storable(&self.pdb_template).filter(|template| *template != default.pdb_template),
        };
        if source == read_source(results_directory)? {
            return Ok(());
        }
        let json = serde_json::to_string_pretty(&source).expect("strings serialize to JSON");
        write_output(&results_directory.join(SOURCE_FILE), |file| Ok(writeln!(file, "{json}")?))
    }
}

/// Returns a path in absolute form, and a URL only if redaction leaves it unchanged.
fn format_storable(location: &str) -> Option<String> {
    if is_url(location) {
        return (redact_url(location) == location).then(|| location.to_owned());
    }
    std::path::absolute(location).ok()?.into_os_string().into_string().ok()
}

fn read_source(results_directory: &Path) -> Result<StoredSource> {
    let path = results_directory.join(SOURCE_FILE);
    if !path.exists() {
        return Ok(StoredSource::default());
    }
    let bytes = std::fs::read(&path).context(path.display())?;
    serde_json::from_slice(&bytes)
        .or_kind(ErrorKind::InvalidStore, || format!("{} is corrupt; delete it", path.display()))
}
