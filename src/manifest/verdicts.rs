//! Tables of a curator's verdicts on detections.

use std::path::Path;

use csv::StringRecord;

use super::cells::parse_number;
use super::header::Header;
use super::text::{decode_text, read_file, split_lines, split_record};
use crate::error::{Classify, Context, ErrorKind, Mismatch, Result, ensure};
use crate::geometry::{Kind, Point};
use crate::schema::history::CuratorVerdict;

const KIND: ErrorKind = ErrorKind::InvalidManifest;

/// How a row identifies a detection within its entry.
pub enum DetectionSelector {
    /// The class and the centre, which remain valid after the entry is screened again.
    Position(Kind, Point),
    /// The present rank.
    Rank(u32),
}

/// A row of a table of verdicts.
pub struct VerdictRow {
    /// The number of the line on which the row starts.
    pub line_number: usize,
    /// The id of the entry.
    pub id: String,
    /// The detection.
    pub selector: DetectionSelector,
    /// `None` for an empty cell.
    pub verdict: Option<CuratorVerdict>,
    /// `None` for an empty cell.
    pub note: Option<String>,
}

/// Reads the table at `path`, in any encoding and with any separator that a manifest may have.
pub fn read_verdicts(path: &Path) -> Result<Vec<VerdictRow>> {
    let bytes = read_file(path)?;
    let text = decode_text(&bytes)?;
    let lines = split_lines(&text)?;
    let first_line = lines.first().copied().unwrap_or_default();
    let header = Header::detect(first_line, &["verdict"]).filter(|header| header.has_any_column(&["id"]));
    let header =
        header.or_kind(KIND, || Mismatch::new("line 1", "a header with the columns id and verdict", first_line))?;
    let (mut rows, mut line_index) = (Vec::new(), 1);
    while line_index < lines.len() {
        let line_number = line_index + 1;
        let describe_line = || format!("line {line_number}");
        let (record, line_count) = split_record(&lines[line_index..], header.separator).with_context(describe_line)?;
        line_index += line_count;
        if !record.iter().all(str::is_empty) {
            rows.push(parse_row(&header, &record, line_number).with_context(describe_line)?);
        }
    }
    Ok(rows)
}

fn parse_row(header: &Header, record: &StringRecord, line_number: usize) -> Result<VerdictRow> {
    let get_cell = |key| header.find_column(key).and_then(|index| record.get(index)).filter(|cell| !cell.is_empty());
    let has_surplus_cell = record.iter().skip(header.names.len()).any(|cell| !cell.is_empty());
    ensure!(!has_surplus_cell, InvalidManifest, "the row has more cells than the header; quote the note");
    let selector = match ["kind", "x", "y", "z", "rank"].map(get_cell) {
        [Some(kind), Some(x), Some(y), Some(z), _] => DetectionSelector::Position(
            Kind::from_name(&kind.to_lowercase()).or_kind(KIND, || Mismatch::new("the kind", "fv or vhh", kind))?,
            Point::new(parse_number(x)?, parse_number(y)?, parse_number(z)?),
        ),
        [.., rank] => {
            let rank = rank.or_kind(KIND, || "a detection is identified by `kind`, `x`, `y` and `z`, or by `rank`")?;
            DetectionSelector::Rank(rank.parse().ok().or_kind(KIND, || Mismatch::new("the rank", "an integer", rank))?)
        }
    };
    let parse_verdict = |text: &str| {
        CuratorVerdict::from_name(&text.to_lowercase())
            .or_kind(KIND, || Mismatch::new("the verdict", "confirmed, rejected or empty", text))
    };
    Ok(VerdictRow {
        line_number,
        id: get_cell("id").or_kind(KIND, || "the id is empty")?.to_owned(),
        selector,
        verdict: get_cell("verdict").map(parse_verdict).transpose()?,
        note: get_cell("note").map(str::to_owned),
    })
}
