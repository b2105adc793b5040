//! Decoding a manifest's bytes into lines, and lines into cells.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use csv::StringRecord;
use flate2::read::MultiGzDecoder;

use crate::error::{Classify, ErrorKind, LimitExceeded, Result, bail, ensure};
use crate::schema::csv::unescape_cell;

/// The limit on the uncompressed size. An export of all of EMDB with 39 columns has about 100 MB.
const MAX_MANIFEST_BYTES: usize = 256 << 20;
const MAX_LINE_COUNT: usize = 5_000_000;
/// The limit on the size of a line, and of a record that spans several lines.
const MAX_RECORD_BYTES: usize = 1 << 20;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const UNCLOSED_QUOTE: &str = "a quote is never closed; close it, or replace a ditto mark by its value";

/// Reads the bytes of the manifest at `path`, which may be a pipe.
pub fn read_file(path: &Path) -> Result<Vec<u8>> {
    read_limited(File::open(path)?)
}

/// Decompresses `bytes` if they are gzipped, and decodes them as UTF-8, or as UTF-16 with a byte-order mark.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>> {
    if bytes.starts_with(GZIP_MAGIC) {
        let bytes = read_limited(MultiGzDecoder::new(bytes)).or_kind(ErrorKind::InvalidManifest, || "gzip")?;
        return Ok(decode_unicode(&bytes)?.into_owned().into());
    }
    check_limit("the manifest's size in bytes", bytes.len(), MAX_MANIFEST_BYTES)?;
    decode_unicode(bytes)
}

/// Splits `text` at any line ending. A byte-order mark at the start of a line, which `cat` leaves, is removed.
pub fn split_lines(text: &str) -> Result<Vec<&str>> {
    let lines = text.lines().flat_map(|line| line.split('\r')).map(|line| line.trim_start_matches('\u{feff}'));
    let lines: Vec<&str> = lines.take(MAX_LINE_COUNT + 1).collect();
    check_limit("the number of lines", lines.len(), MAX_LINE_COUNT)?;
    for (index, line) in lines.iter().enumerate() {
        let result = check_limit("the line's length in bytes", line.len(), MAX_RECORD_BYTES);
        result.map_err(|error| error.context(format_args!("line {}", index + 1)))?;
    }
    Ok(lines)
}

/// Splits the record that starts at `lines[0]` into trimmed cells, and returns them with the record's line count.
///
/// Unlike the `csv` crate, this accepts a quote after a space, and rejects an unclosed quote instead of merging the
/// following rows into one cell.
pub fn split_record(lines: &[&str], separator: char) -> Result<(StringRecord, usize)> {
    let (mut cells, mut cell) = (StringRecord::new(), String::new());
    let mut finish_cell = |cell: &mut String| {
        cells.push_field(unescape_cell(cell).unwrap_or(cell.trim()));
        cell.clear();
    };
    let (mut is_quoted, mut is_cell_blank, mut record_bytes) = (false, true, 0);
    for (line_index, line) in lines.iter().enumerate() {
        record_bytes += line.len();
        ensure!(record_bytes <= MAX_RECORD_BYTES, InvalidManifest, UNCLOSED_QUOTE);
        let mut characters = line.chars().peekable();
        while let Some(character) = characters.next() {
            match character {
                '"' if is_quoted && characters.next_if_eq(&'"').is_some() => cell.push('"'),
                '"' if is_quoted => {
                    is_quoted = false;
                    let next_character = characters.clone().find(|&next| next == separator || !next.is_whitespace());
                    let is_cell_end = next_character.is_none_or(|next| next == separator);
                    ensure!(line_index == 0 || is_cell_end, InvalidManifest, UNCLOSED_QUOTE);
                }
                '"' if is_cell_blank => is_quoted = true,
                _ if character == separator && !is_quoted => {
                    finish_cell(&mut cell);
                    is_cell_blank = true;
                }
                _ => {
                    cell.push(character);
                    is_cell_blank &= character.is_whitespace();
                }
            }
        }
        if !is_quoted {
            finish_cell(&mut cell);
            return Ok((cells, line_index + 1));
        }
        cell.push('\n');
    }
    bail!(InvalidManifest, UNCLOSED_QUOTE)
}

/// Splits one line into cells in order to classify it. An open quote is closed at the end of the line.
pub fn split_line(line: &str, separator: char) -> StringRecord {
    let record = split_record(&[line], separator).or_else(|_| split_record(&[&format!("{line}\"")], separator));
    record.unwrap_or_default().0
}

pub fn check_limit(subject: &'static str, actual: usize, limit: usize) -> Result<()> {
    ensure!(actual <= limit, InvalidManifest, LimitExceeded { subject, limit: limit as u64, actual: actual as u64 });
    Ok(())
}

fn read_limited(reader: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_MANIFEST_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    check_limit("the manifest's size in bytes", bytes.len(), MAX_MANIFEST_BYTES)?;
    Ok(bytes)
}

fn decode_unicode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!is_malformed, InvalidManifest, "the file is not UTF-8 text; save it as \"CSV UTF-8\"");
    Ok(text)
}
