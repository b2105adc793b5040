//! Classification of a table's lines as titles, headers, comments and data records.

use std::cmp::Reverse;
use std::path::Path;

use csv::StringRecord;

use super::cells::{is_spreadsheet_error, looks_like_map};
use super::header::{Header, MAP_COLUMNS, normalize_column_name};
use super::text::{split_line, split_lines, split_record};
use crate::error::{Context, Result, ensure};

/// The number of leading lines that are searched for the header.
const MAX_HEADER_LINE_NUMBER: usize = 100;

/// The lines of a delimited text file.
pub struct Table<'a> {
    /// The name of the file in messages.
    name: &'a str,
    /// The directory against which relative paths are resolved.
    base_directory: &'a Path,
    lines: Vec<&'a str>,
}

impl<'a> Table<'a> {
    pub fn new(name: &'a str, base_directory: &'a Path, text: &'a str) -> Result<Table<'a>> {
        Ok(Table { name, base_directory, lines: split_lines(text).context(name)? })
    }

    /// Returns the line index and content of the first header that has one of `required_columns`.
    ///
    /// A title such as "Map, Fab screen" also parses as a header, so the lines above the first data row are ranked.
    pub fn find_header(&self, required_columns: &[&str]) -> Option<(usize, Header)> {
        let get_rank = |(index, header): &(usize, Header)| {
            let is_commented = self.lines[*index].trim_start_matches([' ', '"']).starts_with('#');
            (header.resembles_data_row(), is_commented, Reverse((header.count_known_columns(), header.names.len())))
        };
        let mut best: Option<(usize, Header)> = None;
        for (index, line) in self.lines.iter().enumerate().take(MAX_HEADER_LINE_NUMBER) {
            if best.as_ref().is_some_and(|(_, header)| self.is_row_with_map(line, header)) {
                break;
            }
            let candidate = Header::detect(line, required_columns).map(|header| (index, header));
            best = best.into_iter().chain(candidate).min_by_key(get_rank);
        }
        best
    }

    /// Applies `parse_record` to each data record below `header`, which is at `header_index`. Its arguments are the
    /// header in effect, the cells, and the file name and line number.
    pub fn parse_records<T>(
        &self,
        (header_index, mut header): (usize, Header),
        mut parse_record: impl FnMut(&Header, &StringRecord, &str) -> Result<T>,
    ) -> Result<Vec<T>> {
        header.validate().context(self.format_origin(header_index))?;
        (0..header_index).try_for_each(|index| self.check_title(index, &header))?;
        let mut rows = Vec::new();
        let mut next_index = header_index + 1;
        while let Some(index) = self.find_next_record(next_index, &header) {
            let origin = self.format_origin(index);
            let (record, line_count) = split_record(&self.lines[index..], header.separator).context(&origin)?;
            next_index = index + line_count;
            check_multiline_record(&self.lines[index..next_index], &header).context(&origin)?;
            // Concatenated manifests have several headers.
            if record.iter().all(str::is_empty) || record == header.names {
                continue;
            } else if !self.has_map(&record, &header)
                && let Some(next_header) = self.detect_next_header(index)
            {
                next_header.validate().context(&origin)?;
                header = next_header;
            } else {
                rows.push(parse_record(&header, &record, &origin).context(&origin)?);
            }
        }
        Ok(rows)
    }

    fn format_origin(&self, line_index: usize) -> String {
        format!("{} line {}", self.name, line_index + 1)
    }

    /// Returns the index of the first line from `start_index` on that is neither blank nor a comment.
    fn find_next_record(&self, start_index: usize, header: &Header) -> Option<usize> {
        let is_blank = |line: &str| line.chars().all(|c| c.is_whitespace() || c == header.separator);
        (start_index..self.lines.len()).find(|&i| !is_blank(self.lines[i]) && !self.is_comment(self.lines[i], header))
    }

    /// Parses the line at `index` as a new header, if the next row then has a map.
    fn detect_next_header(&self, index: usize) -> Option<Header> {
        let header = Header::detect(self.lines[index], &MAP_COLUMNS).filter(|header| !header.resembles_data_row())?;
        self.is_row_with_map(self.lines[self.find_next_record(index + 1, &header)?], &header).then_some(header)
    }

    /// Rejects the line at `index`, which is above the header, if it is a data row.
    fn check_title(&self, index: usize, header: &Header) -> Result<()> {
        let record = split_line(self.lines[index], header.separator);
        let map = header.find_value(&record, &MAP_COLUMNS).map(|(_, text)| text).or(record.get(0)).unwrap_or_default();
        // A title may contain a year, or end in a file name.
        let is_map = looks_like_map(map) && map.contains(char::is_alphabetic) && !map.contains(' ');
        ensure!(
            !is_map || self.lines[index].trim_start_matches([' ', '"']).starts_with('#'),
            InvalidManifest,
            "{}: the line names a map but is above the header; move it below, or start it with `# `",
            self.format_origin(index)
        );
        Ok(())
    }

    fn is_row_with_map(&self, line: &str, header: &Header) -> bool {
        !self.is_comment(line, header) && self.has_map(&split_line(line, header.separator), header)
    }

    /// Returns whether the map cell of `record` is recognisable as a map, or is the path of an existing file.
    fn has_map(&self, record: &StringRecord, header: &Header) -> bool {
        let map = header.find_value(record, &MAP_COLUMNS);
        map.is_some_and(|(_, text)| looks_like_map(text) || self.base_directory.join(text).is_file())
    }

    /// Distinguishes a comment from a row whose first cell starts with `#`, such as the id `#A1`.
    fn is_comment(&self, line: &str, header: &Header) -> bool {
        // A spreadsheet quotes a comment that contains the separator.
        let Some(text) = line.trim_start_matches([' ', '"']).strip_prefix('#') else { return false };
        let record = split_line(line, header.separator);
        let first_cell = record.get(0).unwrap_or_default();
        if text.starts_with(|first: char| first.is_ascii_digit()) || is_spreadsheet_error(first_cell) {
            return false;
        }
        if text.starts_with([' ', '#']) && !line.trim_start().starts_with('"') {
            return true;
        }
        match header.find_value(&record, &MAP_COLUMNS) {
            // `#a.mrc` is a commented-out row, unless a file has that name.
            Some((0, map)) => !self.base_directory.join(map).is_file(),
            Some(_) if self.has_map(&record, header) => false,
            Some((_, map)) if map.contains(' ') || MAP_COLUMNS.contains(&&*normalize_column_name(map)) => true,
            None if !header.has_any_column(&MAP_COLUMNS) => true,
            _ => first_cell.contains(char::is_whitespace) || record.iter().skip(1).all(str::is_empty),
        }
    }
}

/// Rejects a record whose quoted cell encloses other rows, as two ditto marks (`"`) in consecutive rows do.
fn check_multiline_record(lines: &[&str], header: &Header) -> Result<()> {
    // Our CSV writer starts each multi-line cell with an apostrophe.
    if lines.len() == 1 || lines[0].contains("\"'") {
        return Ok(());
    }
    let first_fields: Vec<&str> = lines[0].split(header.separator).map(str::trim).collect();
    let resembles_row = |fields: &[&str]| {
        // The rest of a valid record has fewer fields than the header, and any number in it would parse as an EMDB id.
        let is_complete = fields.len() >= header.names.len();
        let is_map = |text: &str| looks_like_map(text) && (is_complete || text.contains(char::is_alphabetic));
        let mut maps = MAP_COLUMNS.iter().filter_map(|key| fields.get(header.find_column(key)?));
        fields.len() > 1 && maps.any(|map| is_map(map.trim_matches('"')))
    };
    let starts_with_row = resembles_row(&first_fields);
    let encloses_rows = lines[1..].iter().any(|line| {
        let fields: Vec<&str> = line.split(header.separator).map(str::trim).collect();
        let has_ditto_marks = fields.iter().zip(&first_fields).any(|pair| pair == (&"\"", &"\""));
        has_ditto_marks || starts_with_row && resembles_row(&fields)
    });
    ensure!(
        !encloses_rows,
        InvalidManifest,
        "a quote here encloses the rows below it; close it, or replace each ditto mark by its value"
    );
    Ok(())
}
