//! CSV output that a spreadsheet shows as text and that the manifest reader restores exactly.
//!
//! A cell that would be evaluated as a formula, trimmed, or read as a comment is prefixed with an apostrophe.

use std::borrow::Cow;
use std::io::{self, Write};

const ESCAPE_PREFIX: char = '\'';

/// Writes a header of `columns` and then `rows`, with `delimiter` between cells.
pub fn write_csv<Row: IntoIterator<Item = impl AsRef<str>>>(
    output: impl Write,
    delimiter: u8,
    columns: &[&str],
    rows: impl IntoIterator<Item = Row>,
) -> io::Result<()> {
    let mut writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(output);
    writer.write_record(columns)?;
    for row in rows {
        for cell in row {
            writer.write_field(escape_cell(cell.as_ref()).as_bytes())?;
        }
        writer.write_record(None::<&[u8]>)?;
    }
    writer.flush()
}

/// Returns the original text of `cell` if [`write_csv`] escaped it.
pub fn unescape_cell(cell: &str) -> Option<&str> {
    cell.strip_prefix(ESCAPE_PREFIX).filter(|text| needs_escape(text))
}

fn escape_cell(text: &str) -> Cow<'_, str> {
    if needs_escape(text) { format!("{ESCAPE_PREFIX}{text}").into() } else { text.into() }
}

fn needs_escape(text: &str) -> bool {
    let text = text.trim_start_matches(ESCAPE_PREFIX);
    let is_formula = text.starts_with(['=', '+', '-', '@']) && !text.parse().is_ok_and(f64::is_finite);
    is_formula || text.trim() != text || text.contains(['\n', '\r']) || text.starts_with('#')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formulas_are_escaped_and_numbers_are_not() {
        let mut output = Vec::new();
        write_csv(&mut output, b',', &["a", "b"], [["=1+1", "-0.5"], ["@x", "-x, y"], ["'=", "'a"]]).unwrap();
        assert_eq!(String::from_utf8(output).unwrap(), "a,b\n'=1+1,-0.5\n'@x,\"'-x, y\"\n''=,'a\n");
        assert_eq!(["'=1+1", "''=", "'a"].map(unescape_cell), [Some("=1+1"), Some("'="), None]);
    }
}
