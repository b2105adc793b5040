//! The PDB format: atoms, models, `MTRIX` records and the first assembly of `REMARK 350`.

use super::builder::{AtomRecord, ChainBuilder};
use super::lines::{LineReader, parse_coordinate, parse_number};
use super::model_copies::ModelCollector;
use crate::error::{Result, ensure};
use crate::structure::assembly::{AffineMatrix, Symmetry};

pub(super) fn parse_pdb(lines: &mut LineReader) -> Result<(ChainBuilder, Symmetry)> {
    let (mut model, mut models) = (ChainBuilder::default(), ModelCollector::default());
    let mut parser = SymmetryParser::default();
    let mut has_atoms = false;
    while let Some(line) = lines.read_line()? {
        if line.starts_with(b"ATOM ") || line.starts_with(b"HETATM") || is_atom_with_long_serial(line) {
            model.push_atom(&parse_atom_record(line)?)?;
            has_atoms = true;
        } else if let Some(remark) = line.strip_prefix(b"REMARK 350") {
            parser.parse_assembly_remark(String::from_utf8_lossy(remark).trim())?;
        } else if line.starts_with(b"MTRIX") {
            parser.parse_ncs_record(line)?;
        } else if line.starts_with(b"ENDMDL") || line.starts_with(b"MODEL") {
            if !models.add_model(std::mem::take(&mut model), &mut parser.symmetry)? {
                break;
            }
        } else if has_atoms && (line == b"END" || line.starts_with(b"END ")) {
            break;
        }
    }
    models.add_model(model, &mut parser.symmetry)?;
    Ok((models.finish(), parser.symmetry))
}

/// Above 999,999 atoms, some programs extend the serial number into the record name.
fn is_atom_with_long_serial(line: &[u8]) -> bool {
    line.starts_with(b"ATOM") && line.get(4).is_some_and(u8::is_ascii_digit)
}

/// Returns the trimmed columns `first..=last` of `line`, counted from 1 as in the format specification.
fn get_columns(line: &[u8], first: usize, last: usize) -> &[u8] {
    line.get(first - 1..last.min(line.len())).unwrap_or(&[]).trim_ascii()
}

fn parse_atom_record(line: &[u8]) -> Result<AtomRecord<'_>> {
    let length = line.len();
    ensure!(
        length >= 54,
        InvalidStructure,
        "an atom record has {length} columns, expected 54; the file may be truncated"
    );
    let get_field = |first, last| get_columns(line, first, last);
    // Refinement programs write two-character chain ids. Simulation packages leave them blank and set the segment id.
    let chain_name = if get_field(21, 22).is_empty() { get_field(73, 76) } else { get_field(21, 22) };
    let [x, y, z] = [31, 39, 47].map(|first| get_field(first, first + 7));
    Ok(AtomRecord {
        chain_name,
        assembly_chain_name: chain_name,
        residue_name: get_field(18, 20),
        residue_number: get_field(23, 26),
        insertion_code: get_field(27, 27),
        atom_name: get_field(13, 16),
        alt_location: get_field(17, 17),
        element: get_field(77, 78),
        xyz: [parse_coordinate(x)?, parse_coordinate(y)?, parse_coordinate(z)?],
        b_factor: parse_number(get_field(61, 66)).unwrap_or(0.0),
    })
}

/// Parses symmetry records. Programs rewrite them freely, so malformed ones are ignored.
#[derive(Default)]
struct SymmetryParser {
    symmetry: Symmetry,
    assembly_count: usize,
    /// The values of the current matrix, which spans three records of four values.
    matrix_values: Vec<f64>,
}

impl SymmetryParser {
    /// Adds the matrix row numbered `row_digit`, and returns the matrix when it is complete.
    fn push_matrix_row(&mut self, row_digit: &[u8], values: impl Iterator<Item = f64>) -> Option<AffineMatrix> {
        if row_digit == b"1" || self.matrix_values.len() > 12 {
            self.matrix_values.clear();
        }
        self.matrix_values.extend(values);
        (row_digit == b"3" && self.matrix_values.len() == 12).then(|| AffineMatrix::from_row_slice(&self.matrix_values))
    }

    fn parse_ncs_record(&mut self, line: &[u8]) -> Result<()> {
        let fields = [(11, 20), (21, 30), (31, 40), (46, 55)].into_iter();
        let values = fields.filter_map(|(first, last)| parse_number(get_columns(line, first, last)));
        let is_given = get_columns(line, 60, 60) == b"1";
        match self.push_matrix_row(get_columns(line, 6, 6), values) {
            Some(matrix) if !is_given => {
                self.symmetry.add_ncs_matrix(&String::from_utf8_lossy(get_columns(line, 7, 10)), &matrix)
            }
            _ => Ok(()),
        }
    }

    fn parse_assembly_remark(&mut self, remark: &str) -> Result<()> {
        self.assembly_count += usize::from(remark.starts_with("BIOMOLECULE:"));
        if self.assembly_count > 1 {
            return Ok(());
        }
        if remark.starts_with("APPLY THE FOLLOWING TO CHAINS:") {
            self.symmetry.add_generator("")?;
        }
        let mut words = remark.split_whitespace();
        if let Some((_, chains)) = remark.split_once("CHAINS:") {
            self.symmetry.add_chain_names(chains.split([',', ' ']).filter(|name| !name.is_empty()))?;
        } else if let Some(row_digit) = words.next().and_then(|word| word.strip_prefix("BIOMT"))
            && let Some(id) = words.next()
            && let Some(matrix) = self.push_matrix_row(row_digit.as_bytes(), words.filter_map(|word| word.parse().ok()))
        {
            self.symmetry.add_biomt_matrix(id, matrix)?;
        }
        Ok(())
    }
}
