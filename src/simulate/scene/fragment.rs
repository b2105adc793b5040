//! A scene as a list of rigid fragments, which borrow their atoms from the library.

use std::borrow::Cow;

use super::molecule::{Atom, BEAD_STRIDE};
use crate::geometry::{Point, Pose, Vector};
use crate::simulate::label::{AntibodyConditions, Label};

/// The occupancy and the blur of a fragment.
#[derive(Clone, Copy)]
pub struct Disorder {
    pub occupancy: f32,
    /// The B factor of every atom, in Å².
    pub b_factor: f32,
    /// The B factor increases by the positive part of `gradient · (position − origin)`, in the atoms' own frame.
    pub origin: Point,
    pub gradient: Vector,
}

impl Disorder {
    pub fn uniform(occupancy: f32, b_factor: f32) -> Disorder {
        Disorder { occupancy, b_factor, origin: Point::origin(), gradient: Vector::zeros() }
    }
}

/// A set of atoms at one pose.
#[derive(Clone)]
pub struct Fragment<'a> {
    pub atoms: Cow<'a, [Atom]>,
    /// Maps the atoms to the scene.
    pub pose: Pose,
    pub disorder: Disorder,
    /// The channel of the contents to which the atoms contribute.
    pub contents_channel: Option<usize>,
    /// The fraction of a molecule that the fragment represents: 1, less for one of several conformers, or 0 for an
    /// artefact.
    pub population: f32,
    /// A factor on the density, which is the population for a molecule and any value for an artefact.
    pub amplitude: f32,
}

impl<'a> Fragment<'a> {
    pub fn new(atoms: impl Into<Cow<'a, [Atom]>>, pose: Pose, disorder: Disorder) -> Fragment<'a> {
        Fragment { atoms: atoms.into(), pose, disorder, contents_channel: None, population: 1.0, amplitude: 1.0 }
    }

    /// Returns the positions in the scene of one atom in each [`BEAD_STRIDE`].
    pub fn iter_beads(&self) -> impl Iterator<Item = Point> {
        let (rotation, translation) = (self.pose.rotation.to_rotation_matrix(), self.pose.translation.vector);
        self.atoms.iter().step_by(BEAD_STRIDE).map(move |atom| rotation * atom.get_position() + translation)
    }

    /// Returns a copy with only the runs of [`BEAD_STRIDE`] atoms whose bead satisfies `predicate`.
    pub fn filter_by_bead(&self, predicate: impl Fn(Point) -> bool) -> Fragment<'a> {
        let mut atoms = Vec::new();
        for (run, _) in self.atoms.chunks(BEAD_STRIDE).zip(self.iter_beads()).filter(|&(_, bead)| predicate(bead)) {
            atoms.extend_from_slice(run);
        }
        Fragment { atoms: atoms.into(), ..*self }
    }
}

/// A scene, or a part of one that moves as a rigid body.
#[derive(Clone, Default)]
pub struct Assembly<'a> {
    pub fragments: Vec<Fragment<'a>>,
    pub antibodies: Vec<(Label, AntibodyConditions)>,
}

impl<'a> Assembly<'a> {
    pub fn apply_transform(mut self, transform: &Pose) -> Assembly<'a> {
        self.fragments.iter_mut().for_each(|fragment| fragment.pose = transform * fragment.pose);
        self.antibodies.iter_mut().for_each(|(label, _)| *label = label.apply_transform(transform));
        self
    }

    pub fn append(&mut self, other: Assembly<'a>) {
        self.fragments.extend(other.fragments);
        self.antibodies.extend(other.antibodies);
    }

    /// Returns the beads of all molecules.
    pub fn iter_beads(&self) -> impl Iterator<Item = Point> {
        self.fragments.iter().filter(|fragment| fragment.population > 0.0).flat_map(Fragment::iter_beads)
    }
}
