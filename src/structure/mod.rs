//! Atomic structures: the in-memory model, and the PDB and mmCIF formats.

mod assembly;
mod limits;
mod model;
mod read;
mod write;

pub(crate) use model::{AMINO_ACIDS, get_one_letter_code};
pub use model::{Atom, Chain, Element, Residue, ResidueLabel, Structure, SymmetryOperator};
pub use read::find_structure_files;
pub use write::{StructureFormat, write_structure};
