//! Groups the atom records of either format into chains and residues.

use std::collections::HashMap;

use super::lines::parse_number;
use crate::error::{Result, ensure};
use crate::structure::limits::{ATOM_COUNT, CHAIN_COUNT, IDENTIFIER_BYTES};
use crate::structure::model::{Atom, Chain, Residue, ResidueLabel, get_one_letter_code};

/// A coordinate of this magnitude is corrupt.
const MAX_COORDINATE_ANGSTROM: f32 = 1e6;

/// One atom record. Text fields are trimmed, and empty if absent.
pub(super) struct AtomRecord<'a> {
    pub chain_name: &'a [u8],
    /// The name by which assembly records refer to the chain.
    pub assembly_chain_name: &'a [u8],
    pub residue_name: &'a [u8],
    pub residue_number: &'a [u8],
    pub insertion_code: &'a [u8],
    pub atom_name: &'a [u8],
    pub alt_location: &'a [u8],
    pub element: &'a [u8],
    pub xyz: [f32; 3],
    pub b_factor: f32,
}

#[derive(Default)]
pub(super) struct ChainBuilder {
    pub chains: Vec<Chain>,
    /// For each chain, the `assembly_chain_name` of its first atom, which belongs to its polymer.
    pub assembly_chain_names: Vec<String>,
    chain_indices: HashMap<Vec<u8>, usize>,
    atom_count: usize,
    current_chain: usize,
    /// The raw name of `current_chain`, which need not be valid UTF-8.
    current_chain_name: Vec<u8>,
    current_residue: ResidueState,
}

#[derive(Default)]
struct ResidueState {
    number: Vec<u8>,
    insertion_code: Vec<u8>,
    /// The first alternate location id in the residue. Atoms with another are dropped.
    alt_location: Option<u8>,
    first_atom: usize,
    has_ca: bool,
}

impl ChainBuilder {
    pub fn is_empty(&self) -> bool {
        self.chains.is_empty()
    }

    pub fn find_chain(&self, name: &str) -> Option<usize> {
        self.chain_indices.get(name.as_bytes()).copied()
    }

    /// Appends a complete chain, whose name must be new.
    pub fn push_chain(&mut self, chain: Chain) -> Result<()> {
        self.atom_count += chain.atoms.len();
        self.chain_indices.insert(chain.name.clone().into_bytes(), self.chains.len());
        self.assembly_chain_names.push(chain.name.clone());
        self.chains.push(chain);
        CHAIN_COUNT.check(self.chains.len())?;
        ATOM_COUNT.check(self.atom_count)
    }

    /// Removes the chains from index `chain_count` on. Nothing may be pushed afterwards.
    pub fn truncate(&mut self, chain_count: usize) {
        self.chains.truncate(chain_count);
        self.assembly_chain_names.truncate(chain_count);
    }

    /// Appends an atom, unless it is a hydrogen, a water or an alternate conformation.
    pub fn push_atom(&mut self, record: &AtomRecord) -> Result<()> {
        let Some(symbol) = get_heavy_element_symbol(record) else { return Ok(()) };
        ensure!(
            record.xyz.iter().all(|value| value.abs() < MAX_COORDINATE_ANGSTROM),
            InvalidStructure,
            "invalid atom position {:?}: expected coordinates within ±{MAX_COORDINATE_ANGSTROM} Å",
            record.xyz
        );
        self.select_residue(record)?;
        let (chain, residue) = (&mut self.chains[self.current_chain], &mut self.current_residue);
        if record.alt_location.first().is_some_and(|&id| *residue.alt_location.get_or_insert(id) != id) {
            return Ok(());
        }
        self.atom_count += 1;
        ATOM_COUNT.check(self.atom_count)?;
        let atom = Atom::new(record.atom_name, symbol, record.xyz, record.b_factor);
        chain.atoms.push(atom);
        if !residue.has_ca && record.atom_name == b"CA" && record.residue_name != b"CA" {
            residue.has_ca = true;
            let (letter, atoms) = (get_one_letter_code(record.residue_name), residue.first_atom..residue.first_atom);
            chain.residues.push(Residue { letter, ca: atom.position(), atoms });
        }
        if let Some(last) = chain.residues.last_mut().filter(|_| residue.has_ca) {
            last.atoms.end = chain.atoms.len();
        }
        Ok(())
    }

    /// Makes the chain and residue of `record` current, and creates them if necessary.
    fn select_residue(&mut self, record: &AtomRecord) -> Result<()> {
        let residue = &mut self.current_residue;
        if self.chains.is_empty() || self.current_chain_name != record.chain_name {
            let [name, assembly_name] = [record.chain_name, record.assembly_chain_name].map(String::from_utf8_lossy);
            IDENTIFIER_BYTES.check(name.len().max(assembly_name.len()))?;
            record.chain_name.clone_into(&mut self.current_chain_name);
            self.current_chain = *self.chain_indices.entry(record.chain_name.to_vec()).or_insert_with(|| {
                self.chains.push(Chain { name: name.into_owned(), ..Chain::default() });
                self.assembly_chain_names.push(assembly_name.into_owned());
                self.chains.len() - 1
            });
            CHAIN_COUNT.check(self.chains.len())?;
        } else if residue.number == record.residue_number && residue.insertion_code == record.insertion_code {
            // Programs that drop insertion codes give residues 100A, 100B, ... one number.
            let starts_new_residue = residue.has_ca && record.atom_name == b"N" && record.alt_location.is_empty();
            if !starts_new_residue {
                return Ok(());
            }
        }
        let chain = &mut self.chains[self.current_chain];
        record.residue_number.clone_into(&mut residue.number);
        record.insertion_code.clone_into(&mut residue.insertion_code);
        (residue.alt_location, residue.has_ca, residue.first_atom) = (None, false, chain.atoms.len());
        let next_number = chain.labels.last().map_or(1, |label| label.number.saturating_add(1));
        let number = parse_number(record.residue_number).unwrap_or(next_number);
        let insertion_code = record.insertion_code.first().copied();
        chain.labels.push(ResidueLabel::new(record.residue_name, number, insertion_code, residue.first_atom));
        Ok(())
    }
}

/// Returns `None` for hydrogens and waters.
fn get_heavy_element_symbol<'a>(record: &AtomRecord<'a>) -> Option<&'a [u8]> {
    if matches!(record.residue_name, b"HOH" | b"DOD" | b"WAT" | b"SOL" | b"TIP") {
        return None;
    }
    // Old PDB files have no element column, or a line number in it.
    let has_element = !record.element.is_empty() && record.element.iter().all(u8::is_ascii_alphabetic);
    let symbol = match record.atom_name.iter().find(|byte| byte.is_ascii_alphabetic()) {
        Some(letter) if !has_element => std::slice::from_ref(letter),
        _ => record.element,
    };
    (!matches!(symbol, b"H" | b"D")).then_some(symbol)
}
