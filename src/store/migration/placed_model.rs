//! The exact bytes of format 1's placed models, by which unmodified files are recognized. This code must not change.

use std::fmt::{self, Write};

use crate::geometry::{Kind, Point, Pose};
use crate::structure::AMINO_ACIDS;
use crate::template::{BackboneResidue, ChainType, Template};

/// Returns the mmCIF file that format 1 has for `poses`.
pub fn render_mmcif(poses: &[(Kind, Pose)]) -> Result<String, fmt::Error> {
    const COLUMNS: &str = "group_PDB id type_symbol label_atom_id label_alt_id label_comp_id label_asym_id \
        label_entity_id label_seq_id pdbx_PDB_ins_code Cartn_x Cartn_y Cartn_z occupancy B_iso_or_equiv \
        auth_seq_id auth_asym_id pdbx_PDB_model_num";
    let mut text = String::from(
        "data_antibodies\n#\nloop_\n_entity.id\n_entity.type\n_entity.pdbx_description\n\
         1 polymer 'consensus VH'\n2 polymer 'consensus VL'\n3 polymer 'consensus VHH'\n#\n\
         loop_\n_entity_poly_seq.entity_id\n_entity_poly_seq.num\n_entity_poly_seq.mon_id\n",
    );
    for (residues, entity) in [Kind::Fv, Kind::Vhh].into_iter().flat_map(iter_domains).zip(1..) {
        for (residue, number) in residues.iter().zip(1..) {
            writeln!(text, "{entity} {number} {}", get_residue_name(residue))?;
        }
    }
    text += "#\nloop_\n";
    COLUMNS.split(' ').try_for_each(|column| writeln!(text, "_atom_site.{column}"))?;
    let mut serial = 0;
    for Chain { rank, entity, letter, atoms } in iter_chains(poses) {
        for Atom { name, residue_name, residue_number, position } in atoms {
            serial += 1;
            let (element, [x, y, z]) = (&name[..1], <[f64; 3]>::from(position));
            write!(
                text,
                "ATOM {serial} {element} {name} . {residue_name} {letter}{rank} {entity} {residue_number} ? "
            )?;
            writeln!(text, "{x:.3} {y:.3} {z:.3} 1 50 {residue_number} {letter}{rank} 1")?;
        }
    }
    Ok(text + "#\n")
}

/// Returns the PDB file that format 1 has for `poses`.
pub fn render_pdb(poses: &[(Kind, Pose)]) -> Result<String, fmt::Error> {
    let iter_symbols = || ('A'..='Z').chain('a'..='z').chain('0'..='9');
    let first_symbols = std::iter::once(' ').chain(iter_symbols());
    let chain_ids = first_symbols.flat_map(|first| iter_symbols().map(move |second| format!("{first}{second}")));
    let (mut text, mut serial) = (String::new(), 0);
    for (chain, chain_id) in iter_chains(poses).zip(chain_ids.cycle()) {
        let segment = format!("{}{}", chain.letter, chain.rank % 1000);
        for Atom { name, residue_name, residue_number, position } in chain.atoms {
            serial = serial % 99_999 + 1;
            write!(text, "ATOM  {serial:5}  {name:<3} {residue_name}{chain_id}{residue_number:4}    ")?;
            text.extend(position.iter().map(|value| format!("{value:8.3}")[..8].to_owned()));
            writeln!(text, "  1.00 50.00      {segment:<4}{:>2}", &name[..1])?;
        }
        text += "TER\n";
    }
    Ok(text + "END\n")
}

struct Chain {
    rank: usize,
    entity: usize,
    letter: char,
    atoms: Vec<Atom>,
}

struct Atom {
    name: &'static str,
    residue_name: &'static str,
    residue_number: usize,
    position: Point,
}

fn iter_chains(poses: &[(Kind, Pose)]) -> impl Iterator<Item = Chain> {
    poses.iter().zip(1..).flat_map(|(&(kind, pose), rank)| {
        iter_domains(kind).map(move |residues| {
            let (entity, letter) = match residues[0].chain_type {
                _ if kind == Kind::Vhh => (3, 'N'),
                ChainType::Heavy => (1, 'H'),
                ChainType::Light => (2, 'L'),
            };
            let mut atoms = Vec::new();
            for (residue, residue_number) in residues.iter().zip(1..) {
                let (residue_name, atom_count) =
                    (get_residue_name(residue), if residue.letter == b'G' { 4 } else { 5 });
                for (name, position) in BackboneResidue::ATOMS.into_iter().zip(residue.atoms).take(atom_count) {
                    atoms.push(Atom { name, residue_name, residue_number, position: pose * position });
                }
            }
            Chain { rank, entity, letter, atoms }
        })
    })
}

fn iter_domains(kind: Kind) -> impl Iterator<Item = &'static [BackboneResidue]> {
    Template::for_kind(kind).backbone.chunk_by(|a, b| a.chain_type == b.chain_type)
}

fn get_residue_name(residue: &BackboneResidue) -> &'static str {
    AMINO_ACIDS.iter().find(|(letter, _)| *letter == residue.letter).map_or("UNK", |(_, name)| name)
}
