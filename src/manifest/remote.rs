//! Manifests that are named by a URL.

use super::row::InputRow;
use crate::archive::{Archive, ArchiveConfig, Location, Requirement};
use crate::error::{Result, ensure};
use crate::schema::input::Source;
use crate::schema::redaction::is_url;

/// The base directory of a remote manifest's paths. Nothing exists below it, so no local file can shadow an archive id.
pub const REMOTE_BASE_DIRECTORY: &str = "/dev/null";

/// Returns whether `input` is a URL whose path ends in `.csv` or `.tsv`, with or without `.gz`.
pub fn is_manifest_url(input: &str) -> bool {
    let Some(Ok(location)) = is_url(input).then(|| input.parse::<Location>()) else { return false };
    let file_name = location.file_name().to_lowercase();
    [".csv", ".tsv"].iter().any(|suffix| file_name.trim_end_matches(".gz").ends_with(suffix))
}

/// Downloads the manifest at `url`.
pub fn download_manifest(url: &str, config: &ArchiveConfig) -> Result<Vec<u8>> {
    Archive::new(config.clone())?.parse_file(&url.parse()?, Requirement::Required, |bytes| Ok(bytes.to_vec()))
}

/// Fails if one of `rows` names a local file, which the author of a remote manifest must not be able to read.
pub fn check_no_local_files(rows: &[InputRow]) -> Result<()> {
    for InputRow { entry, origin, .. } in rows {
        let has_models = !entry.antibody_models.is_empty() || entry.antigen_model.is_some();
        ensure!(
            !has_models && !is_local(&entry.map) && !entry.structures.iter().any(is_local),
            InvalidManifest,
            "{origin} names a local file; a manifest at a URL may name only archive ids and HTTP URLs"
        );
    }
    Ok(())
}

fn is_local<Id>(source: &Source<Id>) -> bool {
    match source {
        Source::File(_) => true,
        Source::Url(url) => matches!(url.parse::<Location>(), Ok(Location::File(_))),
        Source::Archive(_) => false,
    }
}
