//! PDB and mmCIF output.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt::{self, Write};

use super::model::{Atom, Chain, ResidueLabel, Structure};

/// The cell edge, in Å, that the PDB uses for entries without a crystal lattice.
const PLACEHOLDER_CELL_EDGE: f64 = 1.0;
const NUCLEOTIDES: [&[u8]; 8] = [b"A", b"C", b"G", b"U", b"DA", b"DC", b"DG", b"DT"];
const ATOM_SITE_COLUMNS: &str = "group_PDB id type_symbol label_atom_id label_alt_id label_comp_id label_asym_id \
    label_entity_id label_seq_id pdbx_PDB_ins_code Cartn_x Cartn_y Cartn_z occupancy B_iso_or_equiv auth_seq_id \
    auth_asym_id pdbx_PDB_model_num";

/// A structure file format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StructureFormat {
    /// PDBx/mmCIF.
    Cif,
    /// The legacy PDB format.
    Pdb,
}

impl StructureFormat {
    /// Returns the file extension, without a dot.
    pub fn extension(self) -> &'static str {
        match self {
            StructureFormat::Cif => "cif",
            StructureFormat::Pdb => "pdb",
        }
    }
}

/// Returns the deposited atoms of `structure` as a file. Its operators are neither applied nor written.
///
/// `cell_edges` are the lengths, in Å, of an orthogonal P1 cell, normally the map's box. `None` writes the PDB's 1 Å
/// placeholder cell.
pub fn write_structure(structure: &Structure, format: StructureFormat, cell_edges: Option<[f64; 3]>) -> Vec<u8> {
    let cell_edges = cell_edges.unwrap_or([PLACEHOLDER_CELL_EDGE; 3]);
    let mut text = String::new();
    match format {
        StructureFormat::Cif => write_mmcif(&mut text, &structure.chains, cell_edges),
        StructureFormat::Pdb => write_pdb(&mut text, &structure.chains, cell_edges),
    }
    .expect("writing to a string cannot fail");
    text.into_bytes()
}

/// A residue, with its position in the chain's peptide sequence if it is an amino acid.
struct OutputResidue<'a> {
    label: &'a ResidueLabel,
    atoms: &'a [Atom],
    /// Counted from 1.
    sequence_number: Option<usize>,
}

impl OutputResidue<'_> {
    fn get_record_name(&self) -> &'static str {
        if self.sequence_number.is_some() || NUCLEOTIDES.contains(&self.label.name()) { "ATOM" } else { "HETATM" }
    }
}

fn iter_residues(chain: &Chain) -> impl Iterator<Item = OutputResidue<'_>> {
    chain.iter_labeled_residues().map(|(label, atoms)| {
        let index = chain.residues.binary_search_by_key(&label.first_atom, |residue| residue.atoms.start);
        OutputResidue { label, atoms, sequence_number: index.ok().map(|index| index + 1) }
    })
}

/// Returns `text` as one CIF value, quoted if necessary.
fn quote_cif_value(text: &[u8]) -> Cow<'_, str> {
    let text = String::from_utf8_lossy(text);
    if text.is_empty() {
        "?".into()
    } else if text.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        text
    } else if !text.contains('"') {
        format!("\"{text}\"").into()
    } else {
        format!("\n;{text}\n;").into()
    }
}

fn write_loop_header(output: &mut String, category: &str, columns: &str) -> fmt::Result {
    writeln!(output, "#\nloop_")?;
    columns.split(' ').try_for_each(|column| writeln!(output, "_{category}.{column}"))
}

fn write_mmcif(output: &mut String, chains: &[Chain], cell_edges: [f64; 3]) -> fmt::Result {
    writeln!(output, "data_antibodies\n#\n_entry.id antibodies\n#\n_cell.entry_id antibodies")?;
    for (axis, edge) in ["a", "b", "c"].into_iter().zip(cell_edges) {
        writeln!(output, "_cell.length_{axis} {edge:.3}")?;
    }
    ["alpha", "beta", "gamma"].into_iter().try_for_each(|angle| writeln!(output, "_cell.angle_{angle} 90"))?;
    writeln!(output, "#\n_symmetry.entry_id antibodies\n_symmetry.space_group_name_H-M 'P 1'")?;
    let entity_ids = write_entities(output, chains)?;
    if !chains.is_empty() {
        write_loop_header(output, "atom_site", ATOM_SITE_COLUMNS)?;
    }
    let mut serial = 0;
    for (chain, entity_id) in chains.iter().zip(entity_ids) {
        let chain_name = quote_cif_value(chain.name.as_bytes());
        for residue in iter_residues(chain) {
            let (record_name, residue_name) = (residue.get_record_name(), quote_cif_value(residue.label.name()));
            let insertion_code = quote_cif_value(residue.label.insertion_code.as_slice());
            let polymer_ids = entity_id.zip(residue.sequence_number).map_or("? .".into(), |(a, b)| format!("{a} {b}"));
            for atom in residue.atoms {
                serial += 1;
                let [symbol, name] = [atom.symbol(), atom.name()].map(quote_cif_value);
                let [x, y, z]: [f64; 3] = atom.position().into();
                write!(output, "{record_name} {serial} {symbol} {name} . {residue_name} {chain_name} {polymer_ids} ")?;
                write!(output, "{insertion_code} {x:.3} {y:.3} {z:.3} 1 {} ", atom.b_factor)?;
                writeln!(output, "{} {chain_name} 1", residue.label.number)?;
            }
        }
    }
    writeln!(output, "#")
}

/// Writes one entity for each distinct peptide sequence, and returns each chain's entity id. Readers need the entities
/// to assign the polymer type and to connect the residues.
fn write_entities(output: &mut String, chains: &[Chain]) -> Result<Vec<Option<usize>>, fmt::Error> {
    let mut ids_by_sequence: HashMap<Vec<&[u8]>, usize> = HashMap::new();
    let mut entities: Vec<(Vec<&[u8]>, Vec<&Chain>)> = Vec::new();
    let mut entity_ids = Vec::new();
    for chain in chains {
        let amino_acids = iter_residues(chain).filter(|residue| residue.sequence_number.is_some());
        let sequence: Vec<&[u8]> = amino_acids.map(|residue| residue.label.name()).collect();
        entity_ids.push((!sequence.is_empty()).then(|| {
            let id = *ids_by_sequence.entry(sequence).or_insert_with_key(|sequence| {
                entities.push((sequence.clone(), Vec::new()));
                entities.len()
            });
            entities[id - 1].1.push(chain);
            id
        }));
    }
    if entities.is_empty() {
        return Ok(entity_ids);
    }
    write_loop_header(output, "entity", "id type pdbx_description")?;
    for ((_, chains), id) in entities.iter().zip(1..) {
        writeln!(output, "{id} polymer {}", quote_cif_value(chains[0].description.unwrap_or_default().as_bytes()))?;
    }
    write_loop_header(output, "entity_poly", "entity_id type pdbx_seq_one_letter_code_can pdbx_strand_id")?;
    for ((_, chains), id) in entities.iter().zip(1..) {
        let letters: String = chains[0].residues.iter().map(|residue| char::from(residue.letter)).collect();
        let names = chains.iter().map(|chain| chain.name.as_str()).collect::<Vec<_>>().join(",");
        writeln!(output, "{id} 'polypeptide(L)' {letters} {}", quote_cif_value(names.as_bytes()))?;
    }
    write_loop_header(output, "entity_poly_seq", "entity_id num mon_id")?;
    for ((sequence, _), id) in entities.iter().zip(1..) {
        for (name, number) in sequence.iter().zip(1..) {
            writeln!(output, "{id} {number} {}", quote_cif_value(name))?;
        }
    }
    write_loop_header(output, "struct_asym", "id entity_id")?;
    for ((_, chains), id) in entities.iter().zip(1..) {
        chains.iter().try_for_each(|chain| writeln!(output, "{} {id}", quote_cif_value(chain.name.as_bytes())))?;
    }
    Ok(entity_ids)
}

/// Unless every chain name is one character, the chains are renamed in order: 62 ids of one character, then ids of two,
/// which repeat after 3,906 chains. The segment id then holds the original name, if that has at most four characters.
fn write_pdb(output: &mut String, chains: &[Chain], [a, b, c]: [f64; 3]) -> fmt::Result {
    writeln!(output, "{:80}", format!("CRYST1{a:9.3}{b:9.3}{c:9.3}  90.00  90.00  90.00 P 1           1"))?;
    let iter_symbols = || ('A'..='Z').chain('a'..='z').chain('0'..='9');
    let first_symbols = std::iter::once(' ').chain(iter_symbols());
    let generated_ids = first_symbols.flat_map(|first| iter_symbols().map(move |second| format!("{first}{second}")));
    let keeps_names = chains.iter().all(|chain| chain.name.len() == 1);
    let mut serial = 0;
    for (chain, generated_id) in chains.iter().zip(generated_ids.cycle()) {
        let chain_id = if keeps_names { &chain.name } else { &generated_id };
        let segment_id = if keeps_names || chain.name.len() > 4 { "" } else { &chain.name };
        let mut residue_columns = String::new();
        for residue in iter_residues(chain) {
            let ResidueLabel { number, insertion_code, .. } = *residue.label;
            residue_columns = format!(
                "{:>3.3}{chain_id:>2}{:4}{}",
                String::from_utf8_lossy(residue.label.name()),
                if number < 0 { number % 1000 } else { number % 10_000 },
                insertion_code.map_or(' ', char::from)
            );
            for atom in residue.atoms {
                serial = serial % 99_999 + 1;
                let [symbol, name] = [atom.symbol(), atom.name()].map(String::from_utf8_lossy);
                // A one-letter element symbol is aligned to column 14.
                let name = if symbol.len() < 2 && name.len() < 4 { format!(" {name}").into() } else { name };
                write!(output, "{:6}{serial:5} {name:4} {residue_columns}   ", residue.get_record_name())?;
                for value in atom.position().iter() {
                    // Large values lose decimals, because the field is eight columns wide.
                    write!(output, "{:.8}", format!("{value:8.3}"))?;
                }
                writeln!(output, "  1.00{:.6}      {segment_id:4}{symbol:>2}", format!("{:6.2}", atom.b_factor))?;
            }
        }
        serial = serial % 99_999 + 1;
        writeln!(output, "{:80}", format!("TER   {serial:5}      {residue_columns}"))?;
    }
    writeln!(output, "{:80}", "END")
}
