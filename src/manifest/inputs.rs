//! The entry points: from arguments, manifest bytes or in-memory rows to entries.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use csv::StringRecord;

use super::cells;
use super::header::{Header, MAP_COLUMNS};
use super::merge::merge_rows;
use super::paths::{format_relative_path, has_map_suffix, resolve_from_current_directory, resolve_path};
use super::remote::{REMOTE_BASE_DIRECTORY, check_no_local_files, download_manifest, is_manifest_url};
use super::row::{IdSource, InputRow};
use super::scan::{ExclusionReason, ScanFilter, scan_directory};
use super::table::Table;
use super::text::{decode_text, read_file};
use crate::archive::ArchiveConfig;
use crate::error::{Classify, Context, ErrorKind, Result, bail, ensure};
use crate::schema::ids::EmdbId;
use crate::schema::input::{InputEntry, Source, StructureSource};
use crate::schema::redaction::{is_url, redact_url};

/// The number of leading bytes by which a file without a known suffix is classified as binary or text.
const PROBE_BYTES: u64 = 1024;
const MISSING_MAP_COLUMN: &str = "no header that names a `map` column (or `emdb`, `emdb_id` or `mrc`); add one";

/// The result of [`read_inputs`].
#[derive(Debug, Default)]
pub struct Inputs {
    /// The entries in input order, with unique ids.
    pub entries: Vec<InputEntry>,
    /// The files with a map suffix that were found in directories and left out, by the id that they would have.
    pub excluded_paths: Vec<(String, ExclusionReason)>,
    /// The map files that are named by an argument or found in a directory, as opposed to listed in a manifest.
    pub argument_paths: HashSet<PathBuf>,
}

/// Reads `inputs`, each of which is a manifest, a map file, a directory, a URL or an EMDB id.
pub fn read_inputs(inputs: &[String]) -> Result<Inputs> {
    read_filtered_inputs(inputs, &ScanFilter::default(), &ArchiveConfig::default())
}

/// Like [`read_inputs`], with `filter` applied to the maps in directories. `archive` configures manifest downloads.
pub fn read_filtered_inputs(inputs: &[String], filter: &ScanFilter, archive: &ArchiveConfig) -> Result<Inputs> {
    let (mut rows, mut excluded_paths) = (Vec::new(), Vec::new());
    for input in inputs {
        rows.append(&mut match is_manifest_url(input) {
            true => read_remote_manifest(input, archive)?,
            false => read_input(input, filter, &mut excluded_paths)?,
        });
    }
    let argument_paths = rows.iter().filter_map(|row| match &row.entry.map {
        Source::File(path) if row.id_source == IdSource::Argument => Some(path.clone()),
        _ => None,
    });
    Ok(Inputs { argument_paths: argument_paths.collect(), entries: merge_rows(rows)?, excluded_paths })
}

/// Parses the content of a manifest, whose relative paths start at `base_directory`.
pub fn parse_manifest(bytes: &[u8], base_directory: &Path) -> Result<Vec<InputEntry>> {
    merge_rows(parse_manifest_rows("manifest", bytes, &resolve_from_current_directory(base_directory)?)?)
}

/// Builds entries from an in-memory table with the column names `columns`. Names and cells have the same meaning as in
/// a manifest, and relative paths start at `base_directory`. Errors count `rows` from 1.
pub fn parse_rows<Row: IntoIterator<Item = impl AsRef<str>>>(
    columns: &[impl AsRef<str>],
    rows: impl IntoIterator<Item = Row>,
    base_directory: &Path,
) -> Result<Vec<InputEntry>> {
    let header = Header::new(columns.iter().map(|name| name.as_ref().trim()).collect(), ',');
    ensure!(header.has_any_column(&MAP_COLUMNS), InvalidManifest, "the table has {MISSING_MAP_COLUMN}");
    header.validate()?;
    let base_directory = resolve_from_current_directory(base_directory)?;
    let parse_row = |(cells, row_number): (Row, usize)| {
        let mut record: StringRecord = cells.into_iter().collect();
        record.trim();
        let origin = format!("row {row_number}");
        InputRow::from_record(&header, &record, &base_directory, &origin).context(&origin)
    };
    merge_rows(rows.into_iter().zip(1..).map(parse_row).collect::<Result<_>>()?)
}

/// Parses `text` like a manifest's `structure` cell, with paths relative to the current directory.
pub fn parse_structures(text: &str) -> Result<Vec<StructureSource>> {
    cells::parse_structures(&resolve_from_current_directory(Path::new(""))?, text)
}

fn read_input(
    input: &str,
    filter: &ScanFilter,
    excluded_paths: &mut Vec<(String, ExclusionReason)>,
) -> Result<Vec<InputRow>> {
    let path = Path::new(input);
    if path.is_dir() {
        return scan_directory(path, filter, excluded_paths);
    } else if path.exists() && !is_map_file(path)? {
        // A manifest from a pipe has no directory, so its paths start at the current one.
        let directory = path.parent().filter(|_| path.is_file()).unwrap_or(Path::new(""));
        let bytes = read_file(path).context(input)?;
        return parse_manifest_rows(input, &bytes, &resolve_from_current_directory(directory)?);
    }
    // A missing map file fails only its entry, as it does in a manifest.
    let entry = if path.exists() || has_map_suffix(input) && !is_url(input) {
        let current_directory = resolve_from_current_directory(Path::new(""))?;
        let file = resolve_path(&current_directory, input);
        InputEntry::new(format_relative_path(&current_directory, &file), Source::File(file))
    } else if is_url(input) {
        InputEntry::new(redact_url(input), Source::Url(input.to_owned()))
    } else if let Ok(id) = input.parse::<EmdbId>() {
        InputEntry::new(id.to_string(), Source::Archive(id))
    } else {
        bail!(InvalidArgument, "{input} does not exist, and is not a URL or an EMDB id such as EMD-1234")
    };
    Ok(vec![InputRow { entry, id_source: IdSource::Argument, origin: format!("the argument {}", redact_url(input)) }])
}

fn read_remote_manifest(url: &str, archive: &ArchiveConfig) -> Result<Vec<InputRow>> {
    let rows =
        parse_manifest_rows(&redact_url(url), &download_manifest(url, archive)?, Path::new(REMOTE_BASE_DIRECTORY))?;
    check_no_local_files(&rows).map(|()| rows)
}

fn parse_manifest_rows(name: &str, bytes: &[u8], base_directory: &Path) -> Result<Vec<InputRow>> {
    let text = decode_text(bytes).context(name)?;
    let table = Table::new(name, base_directory, &text)?;
    let header = table.find_header(&MAP_COLUMNS);
    let header = header.or_kind(ErrorKind::InvalidManifest, || format!("{name} has {MISSING_MAP_COLUMN}"))?;
    let rows = table.parse_records(header, |header, record, origin| {
        InputRow::from_record(header, record, base_directory, origin)
    })?;
    ensure!(!rows.is_empty(), InvalidManifest, "{name} has a header but names no maps");
    if let Some(row) = rows.iter().find(|row| row.id_source == IdSource::IdColumn && row.entry.id.starts_with('#')) {
        let (origin, id) = (&row.origin, &row.entry.id);
        log::info!("{origin} is screened as `{id}`. To comment out a row, start it with `#` and a space.");
    }
    Ok(rows)
}

/// Distinguishes a map from a manifest by its suffix, or else by whether it starts with binary data.
fn is_map_file(path: &Path) -> Result<bool> {
    let lowercase_name = path.to_string_lossy().to_lowercase();
    let mut suffixes = lowercase_name.trim_end_matches(".gz").rsplit('.');
    let is_table_suffix = |suffix| matches!(suffix, Some("csv" | "tsv" | "txt"));
    let name = path.display();
    match suffixes.next() {
        _ if has_map_suffix(&lowercase_name) => Ok(true),
        Some("xlsx" | "xls" | "ods") => bail!(InvalidManifest, "{name} is a spreadsheet; save it as CSV"),
        Some("pdb" | "cif" | "mmcif" | "ent") => {
            bail!(InvalidArgument, "{name} is a structure; name it in a manifest's `structure` column, beside its map")
        }
        Some(suffix @ ("bz2" | "xz" | "zip" | "zst")) if is_table_suffix(suffixes.next()) => {
            bail!(InvalidManifest, "{name} is a manifest in a .{suffix} file; decompress it, or use gzip")
        }
        // A pipe cannot be probed, because it can be read only once.
        suffix if is_table_suffix(suffix) || !path.is_file() => Ok(false),
        _ => {
            let mut prefix = Vec::new();
            File::open(path).and_then(|file| file.take(PROBE_BYTES).read_to_end(&mut prefix)).context(name)?;
            Ok(prefix.contains(&0) && encoding_rs::Encoding::for_bom(&prefix).is_none())
        }
    }
}
