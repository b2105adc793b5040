//! Identifiers of EMDB and PDB entries.

use std::fmt;
use std::str::FromStr;

use crate::error::{Classify, Error, ErrorKind, Result, ensure};

/// The prefix that turns a four-character PDB id into an extended one.
const EXTENDED_ID_PREFIX: &str = "pdb_0000";

/// An EMDB accession code. It is displayed with at least four digits: `EMD-0057`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EmdbId(u32);

impl EmdbId {
    /// Returns the number as it appears in file names: `0057`.
    pub fn format_digits(self) -> String {
        format!("{:04}", self.0)
    }
}

impl fmt::Display for EmdbId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "EMD-{:04}", self.0)
    }
}

/// Parses `EMD-1234`, `emd_1234`, `EMDB:1234` or a bare number, with or without leading zeros.
impl FromStr for EmdbId {
    type Err = Error;

    fn from_str(text: &str) -> Result<EmdbId> {
        let lowercase = text.trim().to_ascii_lowercase();
        let separators = ['-', '_', ':', ' ', '‐', '‑', '–', '−'];
        let digits = ["emdb", "emd"].into_iter().fold(&*lowercase, |rest, prefix| {
            rest.strip_prefix(prefix).map_or(rest, |rest| rest.trim_start_matches(separators))
        });
        let number = digits.parse().ok().filter(|&number| number > 0 && digits.bytes().all(|b| b.is_ascii_digit()));
        number
            .map(EmdbId)
            .or_kind(ErrorKind::InvalidArgument, || format!("`{text}` is not an EMDB id such as EMD-1234"))
    }
}

/// A PDB id. It is displayed in lower case, and in its short form if it has one: `1abc`, or `pdb_1000axyz`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PdbId(String);

impl PdbId {
    /// Returns the displayed form.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the 12-character form, which every id has: `pdb_00001abc`.
    pub fn to_extended(&self) -> String {
        if self.0.starts_with("pdb_") { self.0.clone() } else { format!("{EXTENDED_ID_PREFIX}{}", self.0) }
    }
}

impl fmt::Display for PdbId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// Parses `1ABC` or an extended id such as `pdb_00001abc`.
impl FromStr for PdbId {
    type Err = Error;

    fn from_str(text: &str) -> Result<PdbId> {
        let is_code =
            |code: &str, length| code.len() == length && code.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let lowercase = text.trim().to_ascii_lowercase();
        let short_id = lowercase.strip_prefix(EXTENDED_ID_PREFIX).unwrap_or(&lowercase);
        if is_code(short_id, 4) && short_id.starts_with(|first| ('1'..='9').contains(&first)) {
            return Ok(PdbId(short_id.to_owned()));
        }
        let is_extended = lowercase.strip_prefix("pdb_").is_some_and(|code| is_code(code, 8));
        ensure!(is_extended, InvalidArgument, "`{text}` is not a PDB id such as 7mjs or pdb_00007mjs");
        Ok(PdbId(lowercase))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn emdb_id_is_padded_to_four_digits() {
        for (text, expected) in [("57", "EMD-0057"), ("emd_0057", "EMD-0057"), ("EMD-08216", "EMD-8216")] {
            assert_eq!(text.parse::<EmdbId>().unwrap().to_string(), expected);
        }
        for text in ["EMD-123456", "EMDB:EMD-123456", " emd 123456 ", "EMD–123456"] {
            assert_eq!(text.parse::<EmdbId>().unwrap().format_digits(), "123456");
        }
    }

    #[test]
    fn emdb_id_rejects_file_names_and_invalid_numbers() {
        for text in ["", "EMD-", "emd_1234.map", "+12", "-12", "0", "EMD-12/34", "99999999999"] {
            assert!(text.parse::<EmdbId>().is_err(), "{text}");
        }
    }

    #[test]
    fn pdb_id_is_normalized_to_short_form() {
        for (text, expected) in [("1ABC", "1abc"), ("PDB_00001abc", "1abc"), ("pdb_1000AXYZ", "pdb_1000axyz")] {
            assert_eq!(text.parse::<PdbId>().unwrap().as_str(), expected);
        }
        for text in ["", "abcd", "1abc.cif", "1ab", "pdb_1abc", "1a/c", "1abé"] {
            assert!(text.parse::<PdbId>().is_err(), "{text}");
        }
    }
}
