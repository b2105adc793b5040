//! A structure, divided into the atom sets from which scenes are composed.

use std::ops::Range;

use nalgebra::Point3;

use crate::antibody::{Antibody, ClassRecognizer, Domain, find_antibodies_in_domains, find_domains};
use crate::geometry::{Kind, Point, Vector};
use crate::simulate::label::Label;
use crate::simulate::render::get_baseline_b_factor;
use crate::structure::{self, Element, Structure};
use crate::template::ChainType;

/// One atom in this many represents the others in coarse computations, which is about one for each residue.
pub const BEAD_STRIDE: usize = 8;
/// The residue count of a constant domain after a variable domain. Fewer residues are a tag or a linker.
const CONSTANT_DOMAIN_LENGTH: Range<usize> = 50..115;
/// The alignment score of a look-alike. Unrelated folds reach about this by chance, and T-cell receptors reach 130.
const MIN_LOOK_ALIKE_SCORE: f64 = 85.0;

/// An atom in 16 bytes, because a library holds millions.
#[derive(Clone, Copy)]
pub struct Atom {
    pub position: Point3<f32>,
    /// The excess over the structure's baseline B factor, in Å².
    pub b_factor: u16,
    pub element: Element,
    pub is_side_chain: bool,
}

impl Atom {
    pub fn get_position(&self) -> Point {
        self.position.cast()
    }
}

/// The atoms of one antibody, or of one member of a custom class.
pub struct AntibodyAtoms {
    pub label: Label,
    pub variable: Vec<Atom>,
    /// The domains that follow the variable ones on two separate chains, as in a Fab. Otherwise empty.
    pub constant: Vec<Atom>,
}

impl AntibodyAtoms {
    pub fn is_fab(&self) -> bool {
        self.label.kind == Kind::Fv && !self.constant.is_empty()
    }
}

pub struct Molecule {
    pub antibodies: Vec<AntibodyAtoms>,
    /// The atoms that belong to no antibody.
    pub other_atoms: Vec<Atom>,
    /// The centroid of `other_atoms`, or the first antibody's centre if there are none.
    pub centre: Point,
    /// For a structure without antibodies, copies of its V-set domains, such as those of a T-cell receptor.
    pub look_alikes: Vec<Vec<Atom>>,
}

impl Molecule {
    /// With a `recognizer`, the members of its class precede the antibodies in [`Molecule::antibodies`].
    pub fn from_structure(structure: &Structure, recognizer: Option<&ClassRecognizer>) -> Molecule {
        let baseline = get_baseline_b_factor(structure.atoms().map(|atom| atom.b_factor).collect());
        let convert_atom = |atom: &structure::Atom| Atom {
            position: atom.position().cast(),
            b_factor: (atom.b_factor - baseline) as u16,
            element: atom.element,
            is_side_chain: !matches!(atom.name(), b"N" | b"CA" | b"C" | b"O" | b"CB"),
        };
        let convert_chain =
            |chain: &structure::Chain| chain.atoms.iter().map(|atom| Some(convert_atom(atom))).collect();
        let mut unassigned: Vec<Vec<Option<Atom>>> = structure.chains.iter().map(convert_chain).collect();
        let mut take_atoms = |chain: usize, residues: Range<usize>| -> Vec<Atom> {
            let atoms = structure.chains[chain].residues[residues].iter().flat_map(|residue| residue.atoms.clone());
            atoms.filter_map(|index| unassigned[chain][index].take()).collect()
        };

        let all_domains = find_domains(structure, &ChainType::ALL);
        let mut recognized = recognizer.map_or(Vec::new(), |recognizer| recognizer.find_members(structure));
        recognized.extend(find_antibodies_in_domains(structure, &all_domains));
        let find_constant_residues = |domain: &Domain| {
            let start = domain.residues.end;
            let is_later = |other: &&Domain| other.chain == domain.chain && other.residues.start >= start;
            let later_starts = recognized.iter().flat_map(Antibody::domains).filter(is_later).map(|d| d.residues.start);
            let length = later_starts.min().unwrap_or(structure.chains[domain.chain].residues.len()) - start;
            start
                ..start + if length < CONSTANT_DOMAIN_LENGTH.start { 0 } else { length.min(CONSTANT_DOMAIN_LENGTH.end) }
        };
        let mut antibodies = Vec::new();
        for antibody in &recognized {
            let has_two_chains = antibody.light.as_ref().is_some_and(|light| light.chain != antibody.heavy.chain);
            let variable =
                antibody.domains().flat_map(|domain| take_atoms(domain.chain, domain.residues.clone())).collect();
            let constant_ranges: Vec<_> = antibody.domains().map(|d| (d.chain, find_constant_residues(d))).collect();
            let is_fab = has_two_chains && constant_ranges.iter().all(|(_, residues)| !residues.is_empty());
            let constant_ranges = constant_ranges.into_iter().filter(|_| is_fab);
            antibodies.push(AntibodyAtoms {
                label: Label { kind: antibody.kind, pose: antibody.pose },
                variable,
                constant: constant_ranges.flat_map(|(chain, residues)| take_atoms(chain, residues)).collect(),
            });
        }
        let look_alikes =
            all_domains.iter().filter(|domain| antibodies.is_empty() && domain.score >= MIN_LOOK_ALIKE_SCORE);
        let look_alikes =
            look_alikes.map(|domain| domain.get_atoms(structure).iter().map(convert_atom).collect()).collect();
        let other_atoms: Vec<Atom> = unassigned.into_iter().flatten().flatten().collect();
        let centre =
            if other_atoms.is_empty() { antibodies[0].label.get_centre() } else { compute_centroid(&other_atoms) };
        Molecule { antibodies, other_atoms, centre, look_alikes }
    }
}

pub fn compute_centroid(atoms: &[Atom]) -> Point {
    let beads = atoms.iter().step_by(BEAD_STRIDE);
    (beads.clone().map(|atom| atom.get_position().coords).sum::<Vector>() / beads.len() as f64).into()
}
