//! The molecules of one data split, indexed by class.

use rand::prelude::*;

use super::molecule::{AntibodyAtoms, Molecule};
use crate::geometry::Kind;

/// A set of molecules. A molecule can be in several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MoleculeClass {
    Fv,
    Vhh,
    /// A member of the custom class.
    Custom,
    /// No antibody, but a V-set domain.
    LookAlike,
    /// Neither an antibody nor a V-set domain.
    Plain,
    /// An Fv with constant domains.
    Fab,
    /// Every class but `LookAlike`.
    Unambiguous,
    Any,
}

use MoleculeClass::{Any, Custom, Fab, Fv, LookAlike, Plain, Unambiguous, Vhh};

impl MoleculeClass {
    const ALL: [MoleculeClass; 8] = [Fv, Vhh, Custom, LookAlike, Plain, Fab, Unambiguous, Any];

    /// Returns whether `antibody` makes its molecule a member of this class.
    pub fn matches_antibody(self, antibody: &AntibodyAtoms) -> bool {
        match self {
            Fv => antibody.label.kind == Kind::Fv,
            Vhh => antibody.label.kind == Kind::Vhh,
            Custom => !antibody.label.kind.is_antibody(),
            Fab => antibody.is_fab(),
            LookAlike | Plain | Unambiguous | Any => false,
        }
    }

    fn contains(self, molecule: &Molecule) -> bool {
        match self {
            Fv | Vhh | Custom | Fab => molecule.antibodies.iter().any(|antibody| self.matches_antibody(antibody)),
            LookAlike => !molecule.look_alikes.is_empty(),
            Plain => molecule.antibodies.is_empty() && molecule.look_alikes.is_empty(),
            Unambiguous => molecule.look_alikes.is_empty(),
            Any => true,
        }
    }
}

pub struct MoleculeLibrary {
    molecules: Vec<Molecule>,
    /// Whether the target is a custom class. Antibodies are then unlabelled negative examples.
    pub has_custom_target: bool,
    /// The indices of the molecules of each [`MoleculeClass`].
    members: [Vec<usize>; MoleculeClass::ALL.len()],
}

impl MoleculeLibrary {
    pub fn new(molecules: Vec<Molecule>, has_custom_target: bool) -> MoleculeLibrary {
        let find_members =
            |class: MoleculeClass| (0..molecules.len()).filter(|&i| class.contains(&molecules[i])).collect();
        MoleculeLibrary { members: MoleculeClass::ALL.map(find_members), molecules, has_custom_target }
    }

    pub fn has_class(&self, class: MoleculeClass) -> bool {
        !self.members[class as usize].is_empty()
    }

    pub fn draw_molecule(&self, class: MoleculeClass, rng: &mut SmallRng) -> Option<&Molecule> {
        Some(&self.molecules[*self.members[class as usize].choose(rng)?])
    }

    pub fn draw_fab(&self, rng: &mut SmallRng) -> Option<&AntibodyAtoms> {
        self.draw_molecule(Fab, rng)?.antibodies.iter().find(|antibody| antibody.is_fab())
    }
}
