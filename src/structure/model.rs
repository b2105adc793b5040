//! The in-memory model of an atomic structure.

use std::ops::Range;
use std::sync::Arc;

use crate::geometry::{Bounds, Point, Pose};

/// The heavy atoms of a file's first model, without waters, in their first conformation.
#[derive(Clone, Debug)]
pub struct Structure {
    /// The chains, in file order. A structure that was read has at least one, and each has at least one atom.
    pub chains: Vec<Chain>,
    /// The symmetry copies that the file adds to the deposited coordinates.
    pub operators: Vec<SymmetryOperator>,
}

/// A rigid copy of some chains, in addition to their deposited coordinates.
#[derive(Clone, Debug)]
pub struct SymmetryOperator {
    /// The assembly operator's id, `AxB` for a product, `ncsN` for an NCS operator, or `modelN` for a model.
    pub name: String,
    /// The transform from the deposited coordinates to the copy.
    pub transform: Pose,
    /// Ascending indices into [`Structure::chains`].
    pub chains: Arc<[usize]>,
}

/// The atoms that share a chain name.
#[derive(Clone, Debug, Default)]
pub struct Chain {
    /// The author's chain name, verbatim.
    pub name: String,
    /// The atoms, in file order.
    pub atoms: Vec<Atom>,
    /// The amino acids that have a Cα atom, in file order.
    pub residues: Vec<Residue>,
    /// The identifiers of all residues, including nucleotides and ligands, in file order.
    pub labels: Vec<ResidueLabel>,
    /// The entity description for mmCIF output. The readers leave it unset.
    pub description: Option<&'static str>,
}

/// An amino acid that has a Cα atom.
#[derive(Clone, Debug)]
pub struct Residue {
    /// The one-letter code, or `X` for a non-standard residue.
    pub letter: u8,
    /// The position of the Cα atom, in Å.
    pub ca: Point,
    /// Indices into [`Chain::atoms`].
    pub atoms: Range<usize>,
}

/// The author's identifier of a residue of any type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResidueLabel {
    name: [u8; 5],
    /// The sequence number. If the file has no decimal number, this is the previous residue's plus 1.
    pub number: i32,
    /// The insertion code.
    pub insertion_code: Option<u8>,
    /// The index of the residue's first atom in [`Chain::atoms`]. Its atoms end where the next residue's start.
    pub first_atom: usize,
}

/// A non-hydrogen atom.
#[derive(Clone, Copy, Debug)]
pub struct Atom {
    xyz: [f32; 3],
    name: [u8; 4],
    symbol: [u8; 2],
    /// The element class.
    pub element: Element,
    /// The isotropic B-factor, in Å².
    pub b_factor: f32,
}

/// The element classes that simulation distinguishes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// Carbon.
    Carbon,
    /// Nitrogen.
    Nitrogen,
    /// Oxygen.
    Oxygen,
    /// Any other element.
    Other,
}

/// Truncates `text`, or pads it with spaces, to `N` bytes.
fn pad_text<const N: usize>(text: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| text.get(index).copied().unwrap_or(b' '))
}

impl ResidueLabel {
    pub(crate) fn new(name: &[u8], number: i32, insertion_code: Option<u8>, first_atom: usize) -> ResidueLabel {
        ResidueLabel { name: pad_text(name), number, insertion_code, first_atom }
    }

    /// Returns the component name, such as `GLY`.
    pub fn name(&self) -> &[u8] {
        self.name.trim_ascii_end()
    }
}

impl Atom {
    pub(crate) fn new(name: &[u8], symbol: &[u8], xyz: [f32; 3], b_factor: f32) -> Atom {
        let element = match symbol {
            b"C" => Element::Carbon,
            b"N" => Element::Nitrogen,
            b"O" => Element::Oxygen,
            _ => Element::Other,
        };
        Atom { xyz, name: pad_text(name), symbol: pad_text(symbol), element, b_factor }
    }

    /// Returns the position, in Å.
    pub fn position(&self) -> Point {
        Point::from(self.xyz.map(f64::from))
    }

    /// Returns the atom name, such as `CA`.
    pub fn name(&self) -> &[u8] {
        self.name.trim_ascii_end()
    }

    /// Returns the element symbol.
    pub fn symbol(&self) -> &[u8] {
        self.symbol.trim_ascii_end()
    }
}

impl Chain {
    /// Returns the range of atoms that the non-empty range `residues` of amino acids spans.
    pub fn get_atom_range(&self, residues: Range<usize>) -> Range<usize> {
        self.residues[residues.start].atoms.start..self.residues[residues.end - 1].atoms.end
    }

    /// Returns a copy in which each residue is moved by the transform that `get_transform` returns for the index of
    /// its first atom, or omitted if that is `None`.
    pub fn transform_residues(&self, get_transform: impl Fn(usize) -> Option<Pose>) -> Chain {
        let mut chain = Chain { name: self.name.clone(), description: self.description, ..Chain::default() };
        for (label, atoms) in self.iter_labeled_residues() {
            let Some(transform) = get_transform(label.first_atom) else { continue };
            let first_atom = chain.atoms.len();
            let move_atom = |atom: &Atom| Atom { xyz: (transform * atom.position()).cast::<f32>().into(), ..*atom };
            chain.atoms.extend(atoms.iter().map(move_atom));
            chain.labels.push(ResidueLabel { first_atom, ..*label });
            if let Ok(index) = self.residues.binary_search_by_key(&label.first_atom, |residue| residue.atoms.start) {
                let Residue { letter, ca, .. } = self.residues[index];
                chain.residues.push(Residue { letter, ca: transform * ca, atoms: first_atom..chain.atoms.len() });
            }
        }
        chain
    }

    /// Appends the residues of `other`, numbered consecutively after the last residue of `self`.
    pub fn append_renumbered(&mut self, other: &Chain) {
        let (offset, last_number) = (self.atoms.len(), self.labels.last().map_or(0, |label| label.number));
        self.atoms.extend(&other.atoms);
        self.labels.extend(other.labels.iter().zip(last_number + 1..).map(|(label, number)| ResidueLabel {
            number,
            insertion_code: None,
            first_atom: label.first_atom + offset,
            ..*label
        }));
        let shift_residue =
            |residue: &Residue| Residue { atoms: residue.atoms.start + offset..residue.atoms.end + offset, ..*residue };
        self.residues.extend(other.residues.iter().map(shift_residue));
    }

    /// Iterates over all residues with their atoms.
    pub fn iter_labeled_residues(&self) -> impl Iterator<Item = (&ResidueLabel, &[Atom])> {
        let ends = self.labels.iter().skip(1).map(|label| label.first_atom).chain([self.atoms.len()]);
        self.labels.iter().zip(ends).map(|(label, end)| (label, &self.atoms[label.first_atom..end]))
    }
}

impl Structure {
    /// Iterates over the deposited atoms.
    pub fn atoms(&self) -> impl Iterator<Item = &Atom> {
        self.chains.iter().flat_map(|chain| &chain.atoms)
    }

    /// Returns the bounding box of the deposited atoms.
    pub fn compute_bounds(&self) -> Bounds {
        Bounds::from_points(self.atoms().map(Atom::position)).expect("a structure has atoms")
    }
}

/// The one-letter and three-letter codes of the standard amino acids.
pub(crate) const AMINO_ACIDS: [(u8, &str); 20] = [
    (b'A', "ALA"),
    (b'R', "ARG"),
    (b'N', "ASN"),
    (b'D', "ASP"),
    (b'C', "CYS"),
    (b'Q', "GLN"),
    (b'E', "GLU"),
    (b'G', "GLY"),
    (b'H', "HIS"),
    (b'I', "ILE"),
    (b'L', "LEU"),
    (b'K', "LYS"),
    (b'M', "MET"),
    (b'F', "PHE"),
    (b'P', "PRO"),
    (b'S', "SER"),
    (b'T', "THR"),
    (b'W', "TRP"),
    (b'Y', "TYR"),
    (b'V', "VAL"),
];

/// Returns the one-letter code of a residue, or `X` unless it is a standard amino acid or a variant of one.
pub(crate) fn get_one_letter_code(residue_name: &[u8]) -> u8 {
    match residue_name {
        // Common modifications, and the protonation states of simulation packages.
        b"MSE" => b'M',
        b"PCA" => b'Q',
        b"TYS" => b'Y',
        b"CYX" => b'C',
        b"HID" | b"HIE" | b"HIP" | b"HSD" | b"HSE" | b"HSP" => b'H',
        _ => AMINO_ACIDS.iter().find(|(_, name)| name.as_bytes() == residue_name).map_or(b'X', |&(letter, _)| letter),
    }
}
