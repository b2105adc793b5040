//! The mmCIF categories for atoms, NCS operators and the first assembly.

use std::ops::ControlFlow;

use super::builder::{AtomRecord, ChainBuilder};
use super::cif::{CifRow, for_each_row};
use super::lines::{LineReader, parse_coordinate, parse_number};
use crate::error::{Classify, ErrorKind, Result};
use crate::structure::assembly::{AffineMatrix, Symmetry};

pub(super) fn parse_mmcif(lines: &mut LineReader) -> Result<(ChainBuilder, Symmetry)> {
    let (mut builder, mut symmetry) = (ChainBuilder::default(), Symmetry::default());
    let (mut columns, mut first_model, mut first_assembly) = (None, None, None);
    for_each_row(lines, |row| {
        match row.category.as_str() {
            // A second atom table belongs to another data block.
            "atom_site" if row.index == 0 && columns.is_some() => return Ok(ControlFlow::Break(())),
            "atom_site" => {
                let columns = match &columns {
                    Some(columns) => columns,
                    None => columns.insert(AtomColumns::from_row(row)?),
                };
                let model = row.get_value(columns.model);
                if first_model.get_or_insert_with(|| model.to_vec()) == model
                    && let Some(record) = columns.parse_atom_record(row)?
                {
                    builder.push_atom(&record)?;
                }
            }
            "pdbx_struct_assembly_gen" => {
                let id = row.get_text("assembly_id");
                if *first_assembly.get_or_insert_with(|| id.clone()) == id {
                    symmetry.add_generator(&row.get_text("oper_expression"))?;
                    symmetry.add_chain_names(row.get_text("asym_id_list").split(',').map(str::trim))?;
                }
            }
            "pdbx_struct_oper_list" => {
                if let Some(matrix) = parse_matrix(row) {
                    symmetry.define_matrix(row.get_text("id"), matrix)?;
                }
            }
            "struct_ncs_oper" if row.get_text("code") != "given" => {
                if let Some(matrix) = parse_matrix(row) {
                    symmetry.add_ncs_matrix(&row.get_text("id"), &matrix)?;
                }
            }
            _ => {}
        }
        Ok(ControlFlow::Continue(()))
    })?;
    Ok((builder, symmetry))
}

fn parse_matrix(row: &CifRow) -> Option<AffineMatrix> {
    let names = (1..=3).flat_map(|i| (1..=3).map(move |j| format!("matrix[{i}][{j}]")).chain([format!("vector[{i}]")]));
    let values: Option<Vec<f64>> = names.map(|name| row.get_text(&name).parse().ok()).collect();
    Some(AffineMatrix::from_row_slice(&values?))
}

/// Column indices of `_atom_site`. A pair is the `auth_` column and the `label_` column that is its fallback.
struct AtomColumns {
    chain_name: [Option<usize>; 2],
    residue_name: [Option<usize>; 2],
    residue_number: [Option<usize>; 2],
    atom_name: [Option<usize>; 2],
    insertion_code: Option<usize>,
    alt_location: Option<usize>,
    element: Option<usize>,
    b_factor: Option<usize>,
    model: Option<usize>,
    xyz: [usize; 3],
}

impl AtomColumns {
    fn from_row(row: &CifRow) -> Result<AtomColumns> {
        let find_pair = |name: &str| ["auth", "label"].map(|source| row.find_column(&format!("{source}_{name}_id")));
        let find_axis = |axis: char| {
            let column = row.find_column(&format!("cartn_{axis}"));
            column.or_kind(ErrorKind::InvalidStructure, || format!("_atom_site has no column Cartn_{axis}"))
        };
        Ok(AtomColumns {
            chain_name: find_pair("asym"),
            residue_name: find_pair("comp"),
            residue_number: find_pair("seq"),
            atom_name: find_pair("atom"),
            insertion_code: row.find_column("pdbx_pdb_ins_code"),
            alt_location: row.find_column("label_alt_id"),
            element: row.find_column("type_symbol"),
            b_factor: row.find_column("b_iso_or_equiv"),
            model: row.find_column("pdbx_pdb_model_num"),
            xyz: [find_axis('x')?, find_axis('y')?, find_axis('z')?],
        })
    }

    /// Returns `None` for an atom whose position is unknown.
    fn parse_atom_record<'a>(&self, row: &'a CifRow) -> Result<Option<AtomRecord<'a>>> {
        let get_with_fallback = |[preferred, fallback]: [Option<usize>; 2]| match row.get_value(preferred) {
            [] => row.get_value(fallback),
            value => value,
        };
        let [x, y, z] = self.xyz.map(|column| row.get_value(Some(column)));
        if x.is_empty() || y.is_empty() || z.is_empty() {
            return Ok(None);
        }
        Ok(Some(AtomRecord {
            chain_name: get_with_fallback(self.chain_name),
            assembly_chain_name: get_with_fallback([self.chain_name[1], self.chain_name[0]]),
            residue_name: get_with_fallback(self.residue_name),
            residue_number: get_with_fallback(self.residue_number),
            insertion_code: row.get_value(self.insertion_code),
            atom_name: get_with_fallback(self.atom_name),
            alt_location: row.get_value(self.alt_location),
            element: row.get_value(self.element),
            xyz: [parse_coordinate(x)?, parse_coordinate(y)?, parse_coordinate(z)?],
            b_factor: parse_number(row.get_value(self.b_factor)).unwrap_or(0.0),
        }))
    }
}
