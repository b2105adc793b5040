//! SAbDab summary files, in the old and the new format. They have a row for each antibody in the PDB, and no maps.

use std::path::Path;

use chrono::{Datelike, NaiveDate};

use super::cells;
use super::header::{MAP_COLUMNS, normalize_column_name};
use super::table::Table;
use super::text::{decode_text, read_file};
use crate::error::{Classify, Context, ErrorKind, Result};
use crate::schema::ids::PdbId;
use crate::schema::input::ChainPair;

const COLUMNS: [&str; 7] = ["pdb", "hchain", "lchain", "antigen_chain", "method", "resolution", "date"];

/// One antibody of a summary file.
#[derive(Clone, Debug, PartialEq)]
pub struct SummaryRow {
    /// The structure that contains the antibody.
    pub pdb: PdbId,
    /// The antibody's chains, or `None` for a light chain without a heavy chain.
    pub antibody: Option<ChainPair>,
    /// Whether the antibody is bound to an antigen.
    pub has_antigen: bool,
    /// Whether the structure was determined by electron microscopy.
    pub is_cryo_em: bool,
    /// The resolution in Å.
    pub resolution: Option<f64>,
    /// The deposition date.
    pub date: Option<NaiveDate>,
}

/// Reads the summary at `path`. Returns `None` if the table lacks one of SAbDab's columns or has a map column.
pub fn read_summary(path: &Path) -> Result<Option<Vec<SummaryRow>>> {
    let name = path.display().to_string();
    let bytes = read_file(path).context(&name)?;
    let text = decode_text(&bytes).context(&name)?;
    let table = Table::new(&name, path.parent().unwrap_or(path), &text)?;
    let Some((header_index, header)) = table.find_header(&COLUMNS) else { return Ok(None) };
    let keys = COLUMNS.map(normalize_column_name);
    if keys.iter().any(|key| header.find_column(key).is_none()) || header.has_any_column(&MAP_COLUMNS) {
        return Ok(None);
    }
    let rows = table.parse_records((header_index, header), |header, record, _| {
        parse_row(keys.each_ref().map(|key| header.get_cell(record, key)))
    });
    rows.map(Some)
}

/// Parses a date with the month first (the old summary and the paper's splits), or with the year first.
pub fn parse_date(text: &str) -> Option<NaiveDate> {
    ["%m/%d/%y", "%m/%d/%Y", "%Y/%m/%d", "%Y-%m-%d"]
        .into_iter()
        .filter_map(|format| NaiveDate::parse_from_str(text, format).ok())
        // `%Y` would accept the 22 of "22/02/23" as a year.
        .find(|date| date.year() > 1900)
}

fn parse_row([pdb, heavy, light, antigen, method, resolution, deposition_date]: [&str; 7]) -> Result<SummaryRow> {
    // The old format's resolutions include words, zeros and lists such as "3.1, 3.1".
    let resolution = cells::parse_length(resolution.split(", ").next().unwrap_or_default());
    Ok(SummaryRow {
        pdb: pdb.parse::<PdbId>().or_kind(ErrorKind::InvalidManifest, || "column `pdb`")?,
        antibody: cells::parse_chain_pair(heavy, light),
        has_antigen: !cells::is_missing(antigen),
        is_cryo_em: method.to_ascii_lowercase().replace('_', " ").contains("electron microscopy"),
        resolution: resolution.ok().filter(|&length| length > 0.0),
        date: parse_date(deposition_date),
    })
}
