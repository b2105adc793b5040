//! One reference to a map in the inputs, before references are merged into entries.

use std::path::{Path, PathBuf};

use csv::StringRecord;

use super::cells;
use super::header::{Header, MAP_COLUMNS, SINGLE_NAME_COLUMNS, STRUCTURE_COLUMNS, VOXEL_SIZE_COLUMNS};
use super::paths::resolve_manifest_path;
use crate::error::{Classify, Error, ErrorKind, Result, ensure};
use crate::schema::input::InputEntry;
use crate::schema::redaction::{is_url, redact_text};

/// A manifest row, a file in a directory, or an argument that names one map.
pub struct InputRow {
    /// The entry, with the user's id or else the map's default id.
    pub entry: InputEntry,
    pub id_source: IdSource,
    /// The file and line, or the argument, for messages.
    pub origin: String,
}

/// How an [`InputRow`] got its id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IdSource {
    /// From a manifest's `id` column.
    IdColumn,
    /// From the map cell of a manifest.
    MapColumn,
    /// From an argument, or from a file in a directory argument.
    Argument,
}

impl InputRow {
    /// Parses `record`, whose relative paths start at `base_directory`.
    pub fn from_record(
        header: &Header,
        record: &StringRecord,
        base_directory: &Path,
        origin: &str,
    ) -> Result<InputRow> {
        let id_source = if header.get_cell(record, "id").is_empty() { IdSource::MapColumn } else { IdSource::IdColumn };
        // Messages quote the invalid cell, which may be a URL in the wrong column.
        let redact_error = |error: Error| Error::new(error.kind(), redact_text(&error.to_string()));
        let entry = parse_entry(header, record, base_directory).map_err(redact_error)?;
        Ok(InputRow { entry, id_source, origin: origin.to_owned() })
    }
}

fn parse_entry(header: &Header, record: &StringRecord, base_directory: &Path) -> Result<InputEntry> {
    let column_count = header.names.len();
    ensure!(
        record.iter().skip(column_count).all(str::is_empty),
        InvalidManifest,
        "the row has more cells than the header's {column_count}; put quotes around a value that contains `{}`",
        header.separator.escape_default()
    );
    let (map_index, map) = header
        .find_value(record, &MAP_COLUMNS)
        .or_kind(ErrorKind::InvalidManifest, || "the row names no map; add one or remove the row")?;
    let (map, default_id) = cells::parse_map(base_directory, map)?;
    let id = header.get_cell(record, "id");

    // Of a column with several names, the values that have no precedence are retained as extra columns.
    let find_index = |keys: &[&str]| header.find_value(record, keys).map(|(index, _)| index);
    let parsed_indices = [Some(map_index), find_index(&STRUCTURE_COLUMNS), find_index(&VOXEL_SIZE_COLUMNS)];
    let extra = header.names.iter().zip(record).enumerate().filter(|&(index, (name, value))| {
        let key = header.keys[index].as_str();
        let is_parsed = parsed_indices.contains(&Some(index)) || SINGLE_NAME_COLUMNS.contains(&key);
        !(is_parsed || key == VOXEL_SIZE_COLUMNS[0] || name.is_empty() || value.is_empty())
    });
    let parse_structures = |text: &str| cells::parse_structures(base_directory, text);
    let chain_pair = cells::parse_chain_pair(header.get_cell(record, "hchain"), header.get_cell(record, "lchain"));
    Ok(InputEntry {
        id: if id.is_empty() { default_id } else { redact_text(id) },
        map,
        structures: parse_column(header, record, &STRUCTURE_COLUMNS, parse_structures)?.unwrap_or_default(),
        // SAbDab writes an unknown resolution as 0.
        resolution: parse_column(header, record, &["resolution"], cells::parse_length)?.filter(|&length| length > 0.0),
        voxel_size: parse_column(header, record, &VOXEL_SIZE_COLUMNS, cells::parse_voxel_size)?,
        count: parse_column(header, record, &["count"], cells::parse_count)?,
        min_level: parse_column(header, record, &["min_level"], cells::parse_density)?,
        antibody_models: parse_column(header, record, &["antibody_model"], |text| {
            parse_model_paths(base_directory, text)
        })?
        .unwrap_or_default(),
        antigen_model: parse_column(header, record, &["antigen_model"], |text| parse_model_path(base_directory, text))?,
        chain_pairs: chain_pair.into_iter().collect(),
        extra: extra.map(|(_, (name, value))| (redact_text(name), redact_text(value))).collect(),
    })
}

/// Parses a cell with the path of one model file.
fn parse_model_path(base_directory: &Path, text: &str) -> Result<PathBuf> {
    ensure!(!is_url(text), InvalidManifest, "a model must be a local file, not a URL");
    Ok(resolve_manifest_path(base_directory, text))
}

/// Parses a cell with the paths of model files, separated by `;` or `|`.
fn parse_model_paths(base_directory: &Path, text: &str) -> Result<Vec<PathBuf>> {
    let paths = text.split([';', '|']).map(str::trim).filter(|path| !path.is_empty());
    paths.map(|path| parse_model_path(base_directory, path)).collect()
}

/// Applies `parse` to the first of the columns `keys` that has a value in `record`.
fn parse_column<T>(
    header: &Header,
    record: &StringRecord,
    keys: &[&str],
    parse: impl Fn(&str) -> Result<T>,
) -> Result<Option<T>> {
    let Some((index, text)) = header.find_value(record, keys) else { return Ok(None) };
    parse(text).map(Some).map_err(|error| error.context(format_args!("column `{}`", &header.names[index])))
}
