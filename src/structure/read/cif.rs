//! A streaming parser for CIF 1.1 syntax, which buffers one row at a time.
//!
//! Values remain text, so that chains named `1` and `01` are distinct.

use std::ops::ControlFlow;

use super::lines::LineReader;
use crate::error::{Result, bail, ensure};
use crate::structure::limits::{CIF_COLUMN_COUNT, CIF_ROW_BYTES, IDENTIFIER_BYTES};

/// One row of a loop, or consecutive name-value pairs of one category.
#[derive(Default)]
pub(super) struct CifRow {
    /// The category name, in lower case and without the leading underscore.
    pub category: String,
    /// The index of the row in its loop.
    pub index: usize,
    names: Vec<String>,
    text: Vec<u8>,
    value_ends: Vec<usize>,
}

impl CifRow {
    /// Returns the index of the column `name`, which must be in lower case.
    pub fn find_column(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|candidate| candidate == name)
    }

    /// Returns the value in `column`. It is empty for an absent column, for `?` and for `.`.
    pub fn get_value(&self, column: Option<usize>) -> &[u8] {
        let start = |column: usize| column.checked_sub(1).map_or(0, |previous| self.value_ends[previous]);
        column.map_or(&[], |column| &self.text[start(column)..self.value_ends[column]])
    }

    pub fn get_text(&self, name: &str) -> String {
        String::from_utf8_lossy(self.get_value(self.find_column(name))).into_owned()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Pairs,
    LoopNames,
    LoopValues,
}

struct Parser<F> {
    row: CifRow,
    state: State,
    visit: F,
    is_stopped: bool,
}

/// Calls `visit` on each row, until it returns `Break`.
pub(super) fn for_each_row(
    lines: &mut LineReader,
    visit: impl FnMut(&CifRow) -> Result<ControlFlow<()>>,
) -> Result<()> {
    let mut parser = Parser { row: CifRow::default(), state: State::Pairs, visit, is_stopped: false };
    let mut text_field: Option<Vec<u8>> = None;
    while let Some(line) = lines.read_line()? {
        match (line.strip_prefix(b";"), &mut text_field) {
            (Some(start), None) => text_field = Some(start.to_vec()),
            (None, Some(text)) => {
                CIF_ROW_BYTES.check(text.len() + line.len())?;
                text.extend_from_slice(line);
            }
            (Some(rest), Some(text)) => {
                parser.push_value(text)?;
                text_field = None;
                parser.parse_line(rest)?;
            }
            (None, None) => parser.parse_line(line)?,
        }
        if parser.is_stopped {
            return Ok(());
        }
    }
    ensure!(text_field.is_none(), InvalidStructure, "a text field is unterminated; the file may be truncated");
    parser.end_category()
}

impl<F: FnMut(&CifRow) -> Result<ControlFlow<()>>> Parser<F> {
    fn parse_line(&mut self, mut rest: &[u8]) -> Result<()> {
        loop {
            rest = rest.trim_ascii_start();
            match *rest {
                [] | [b'#', ..] => return Ok(()),
                [quote @ (b'\'' | b'"'), ..] => {
                    // A quote closes a value only before whitespace, so 'the 5'-end' is one value.
                    let is_closing_quote =
                        |&i: &usize| rest[i] == quote && rest.get(i + 1).is_none_or(u8::is_ascii_whitespace);
                    let end = (1..rest.len()).find(is_closing_quote).unwrap_or(rest.len());
                    self.push_value(&rest[1..end])?;
                    rest = rest.get(end + 1..).unwrap_or(&[]);
                }
                _ => {
                    let word;
                    (word, rest) = rest.split_at(rest.iter().position(u8::is_ascii_whitespace).unwrap_or(rest.len()));
                    self.parse_word(word)?;
                }
            }
        }
    }

    fn parse_word(&mut self, word: &[u8]) -> Result<()> {
        match word {
            b"?" | b"." => self.push_value(&[]),
            [b'_', name @ ..] => self.push_name(&String::from_utf8_lossy(name).to_lowercase()),
            [_, _, _, _, b'_', ..] => match &word[..4].to_ascii_lowercase()[..] {
                b"loop" => self.end_category().map(|()| self.state = State::LoopNames),
                b"data" | b"save" | b"stop" => self.end_category(),
                _ => self.push_value(word),
            },
            _ => self.push_value(word),
        }
    }

    fn push_name(&mut self, name: &str) -> Result<()> {
        let (category, name) = name.split_once('.').unwrap_or((name, ""));
        if self.state == State::LoopValues || (self.state == State::Pairs && category != self.row.category) {
            self.end_category()?;
        }
        IDENTIFIER_BYTES.check(name.len())?;
        CIF_COLUMN_COUNT.check(self.row.names.len() + 1)?;
        category.clone_into(&mut self.row.category);
        self.row.names.push(name.to_owned());
        Ok(())
    }

    fn push_value(&mut self, value: &[u8]) -> Result<()> {
        // Surplus values come from programs that write a title without quotes.
        if self.row.value_ends.len() == self.row.names.len() {
            return Ok(());
        }
        CIF_ROW_BYTES.check(self.row.text.len() + value.len())?;
        self.row.text.extend_from_slice(value);
        self.row.value_ends.push(self.row.text.len());
        if self.state != State::Pairs {
            self.state = State::LoopValues;
            if self.row.value_ends.len() == self.row.names.len() {
                self.emit_row()?;
            }
        }
        Ok(())
    }

    fn emit_row(&mut self) -> Result<()> {
        self.is_stopped = self.is_stopped || (self.visit)(&self.row)?.is_break();
        self.row.text.clear();
        self.row.value_ends.clear();
        self.row.index += 1;
        Ok(())
    }

    fn end_category(&mut self) -> Result<()> {
        let value_count = self.row.value_ends.len();
        if value_count > 0 && value_count == self.row.names.len() {
            self.emit_row()?;
        } else if value_count > 0 && self.row.category == "atom_site" && !self.is_stopped {
            bail!(
                InvalidStructure,
                "the last atom has {value_count} values, expected {}; the file may be truncated",
                self.row.names.len()
            );
        }
        (self.row, self.state) = (CifRow::default(), State::Pairs);
        Ok(())
    }
}
