//! Parsers for the values in a manifest's cells.

use std::path::Path;

use super::paths::{format_relative_path, has_map_suffix, resolve_manifest_path};
use crate::error::{Classify, ErrorKind, Result, bail, ensure};
use crate::schema::count::{CandidateCount, MAX_ANTIBODY_COUNT};
use crate::schema::ids::{EmdbId, PdbId};
use crate::schema::input::{ChainPair, MapSource, Source, StructureSource};
use crate::schema::redaction::{is_url, redact_url};

const THOUSANDS_SEPARATORS: [char; 6] = ['.', ',', ' ', '\'', '\u{a0}', '\u{202f}'];

/// Returns whether `text` is a missing value as R, pandas, SQL or a spreadsheet writes it.
pub fn is_missing(text: &str) -> bool {
    ["", "-", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"].iter().any(|marker| text.eq_ignore_ascii_case(marker))
}

/// Returns whether `text` is the result of a spreadsheet formula that failed.
pub fn is_spreadsheet_error(text: &str) -> bool {
    ["#N/A", "#REF!", "#NAME?", "#VALUE!", "#DIV/0!", "#NULL!", "#NUM!", "#SPILL!", "#ERROR!"].contains(&text)
}

/// Returns whether `text` is a URL, a file name with a map suffix, or an EMDB id.
pub fn looks_like_map(text: &str) -> bool {
    is_url(text) || has_map_suffix(text) || normalize_integer(text).parse::<EmdbId>().is_ok()
}

/// Parses a map cell, and returns the map with its default id.
pub fn parse_map(base_directory: &Path, text: &str) -> Result<(MapSource, String)> {
    ensure!(!is_spreadsheet_error(text), InvalidManifest, "the map is the spreadsheet error `{text}`");
    if is_url(text) {
        return Ok((Source::Url(text.to_owned()), redact_url(text)));
    }
    Ok(match normalize_integer(text).parse::<EmdbId>() {
        Ok(id) if !base_directory.join(text).is_file() => (Source::Archive(id), id.to_string()),
        _ => {
            let path = resolve_manifest_path(base_directory, text);
            // A path outside `base_directory` stays relative, so that its id survives moving the whole project.
            let is_outside = text.starts_with("..");
            let id = if is_outside { text.replace('\\', "/") } else { format_relative_path(base_directory, &path) };
            (Source::File(path), id)
        }
    })
}

/// Parses a structure cell: a path, a URL, or a list of PDB ids.
pub fn parse_structures(base_directory: &Path, text: &str) -> Result<Vec<StructureSource>> {
    if is_missing(text) {
        return Ok(Vec::new());
    }
    if is_url(text) {
        return Ok(vec![Source::Url(text.to_owned())]);
    }
    let tokens = text.split([',', ';', '|', ' ']).filter(|token| !token.is_empty());
    match tokens.map(str::parse).collect::<Result<Vec<PdbId>>>() {
        Ok(mut ids) if !base_directory.join(text).is_file() => {
            ids.sort();
            ids.dedup();
            Ok(ids.into_iter().map(Source::Archive).collect())
        }
        _ if text.contains("E+") && text.replace(',', ".").parse::<f64>().is_ok() => {
            bail!(InvalidManifest, "`{text}` is a PDB id that a spreadsheet converted to a number; enter it as text")
        }
        _ => Ok(vec![Source::File(resolve_manifest_path(base_directory, text))]),
    }
}

/// Parses a density. Unlike a length, it may be in the thousands, so `1,500` is ambiguous.
pub fn parse_density(text: &str) -> Result<f32> {
    if let Some((head, tail)) = text.split_once(',') {
        let is_ambiguous = is_digit_grouping(head.trim_start_matches(['-', '−']), tail);
        ensure!(!is_ambiguous, InvalidManifest, "`{text}` could be {head}.{tail} or {head}{tail}; write one of those");
    }
    let density = parse_number(text)? as f32;
    ensure!(density.is_finite(), InvalidManifest, "`{text}` is too large for a density");
    Ok(density)
}

/// Parses a length in Å, with or without the unit.
pub fn parse_length(text: &str) -> Result<f64> {
    let lowercase = text.to_lowercase();
    let number = ["å", "a\u{30a}", "a", "angstrom", "angstroms"].iter().find_map(|unit| lowercase.strip_suffix(unit));
    let length = parse_number(number.unwrap_or(text).trim()).ok().filter(|&length| length >= 0.0);
    length.or_kind(ErrorKind::InvalidManifest, || format!("`{text}` is not a length in Å"))
}

/// Parses a voxel size in Å, or in Å per pixel.
pub fn parse_voxel_size(text: &str) -> Result<f64> {
    let length = ["/px", "/pix", "/pixel", "/voxel"].iter().find_map(|unit| text.strip_suffix(unit));
    let voxel_size = parse_length(length.unwrap_or(text))?;
    ensure!(voxel_size > 0.0, InvalidManifest, "0 is not a voxel size; leave the cell empty to use the map's header");
    Ok(voxel_size)
}

/// Parses the number of antibodies to accept. A column named `count` often holds something else, such as particles.
pub fn parse_count(text: &str) -> Result<CandidateCount> {
    let is_grouped = text.split_once(THOUSANDS_SEPARATORS).is_some_and(|(head, tail)| is_digit_grouping(head, tail));
    let is_plausible =
        |count: &f64| !is_grouped && count.fract() == 0.0 && (1.0..=MAX_ANTIBODY_COUNT.into()).contains(count);
    let count = match parse_number(text) {
        Ok(count) => is_plausible(&count).then_some(CandidateCount::Total(count as usize)),
        Err(_) => text.parse().ok(),
    };
    count.or_kind(ErrorKind::InvalidManifest, || {
        format!(
            "`{text}` is not a whole number of antibodies from 1 to {MAX_ANTIBODY_COUNT}, or a count for each kind \
             such as `fv=2;vhh=1`; leave the cell empty to accept candidates by score, or rename the column if it \
             counts something else"
        )
    })
}

/// Parses the `Hchain` and `Lchain` cells. Only SAbDab's `NA` means none, since `N` and `-` are valid chain names.
pub fn parse_chain_pair(heavy: &str, light: &str) -> Option<ChainPair> {
    let parse_chain = |text: &str| (!["", "NA"].contains(&text)).then(|| text.to_owned());
    Some(ChainPair { heavy: parse_chain(heavy)?, light: parse_chain(light) })
}

/// Parses a finite number with a decimal point or a decimal comma.
pub fn parse_number(text: &str) -> Result<f64> {
    let number = text.replace(',', ".").replace('−', "-").parse().ok().filter(|number: &f64| number.is_finite());
    number.or_kind(ErrorKind::InvalidManifest, || format!("`{text}` is not a number"))
}

/// Removes a spreadsheet's digit grouping (`29,731`), and the fraction that pandas adds to integers (`29731.0`).
fn normalize_integer(text: &str) -> String {
    match text.split_once(THOUSANDS_SEPARATORS) {
        Some((integer, "0" | "00")) => integer.to_owned(),
        Some((head, tail)) if is_digit_grouping(head, tail) => format!("{head}{tail}"),
        _ => text.to_owned(),
    }
}

/// Returns whether `head` and `tail` can be the digits before and after a thousands separator.
fn is_digit_grouping(head: &str, tail: &str) -> bool {
    let is_digits = head.bytes().chain(tail.bytes()).all(|byte| byte.is_ascii_digit());
    is_digits && (1..=3).contains(&head.len()) && !head.starts_with('0') && tail.len() == 3
}
