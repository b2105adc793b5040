//! The antigen residues that a placed antibody touches.

use super::contact_field::ContactField;
use super::neighbors::NeighborGrid;
use super::placement::PlacedAntibody;
use crate::geometry::{Bounds, Pose};
use crate::structure::{Chain, ResidueLabel};
use crate::template::Template;

/// The contact distance between heavy atoms.
const CONTACT_DISTANCE_ANGSTROM: f64 = 4.5;
/// A residue touches a consensus antibody if more of its atoms than this are expected within the contact distance. On
/// training entries, this value maximises F1, and predicts as many contacts as there are.
const MIN_EXPECTED_ATOM_COUNT: f32 = 0.35;
/// A long CDR can touch a residue up to this distance from the consensus backbone.
const MAX_CONSENSUS_DISTANCE_ANGSTROM: f64 = 13.0;
/// A chain with this many Cα atoms within [`OVERLAP_DISTANCE_ANGSTROM`] of an antibody's atoms is a model of that antibody.
const MIN_OVERLAPPING_RESIDUE_COUNT: usize = 40;
const OVERLAP_DISTANCE_ANGSTROM: f64 = 2.0;

/// One copy of an antigen chain.
#[derive(Clone, Debug)]
pub struct AntigenChain<'a> {
    /// The chain, in its own frame.
    pub chain: &'a Chain,
    /// The bounding box of `chain`.
    pub bounds: Bounds,
    /// The transform from that frame to the map frame.
    pub pose: Pose,
    /// The name of the symmetry operator or the number of the docked copy; `None` for deposited coordinates.
    pub copy: Option<String>,
}

/// An antigen residue within the contact distance of an antibody, or predicted to be so for the consensus.
#[derive(Clone, Debug, PartialEq)]
pub struct Contact {
    /// The rank of the detection, from 1.
    pub rank: usize,
    /// The name of the antigen chain.
    pub chain: String,
    /// The chain's [`AntigenChain::copy`].
    pub copy: Option<String>,
    /// The residue's identifier.
    pub residue: ResidueLabel,
    /// The shortest distance between heavy atoms, in Å.
    pub distance: f32,
}

/// Returns the contacts of the antibody with `rank`, in the order of `antigen`. `template` is that of its kind, and is at
/// `template_pose`.
pub(super) fn find_contacts(
    antibody: &PlacedAntibody,
    (template, template_pose): (&Template, &Pose),
    rank: usize,
    antigen: &[AntigenChain],
) -> Vec<Contact> {
    let positions = antibody.list_atom_positions();
    let antibody_atoms = NeighborGrid::new(&positions, CONTACT_DISTANCE_ANGSTROM);
    let is_nearby_antigen = |AntigenChain { chain, bounds, pose, .. }: &&AntigenChain| {
        let half_diagonal = (bounds.max - bounds.min) / 2.0;
        let radius = half_diagonal.norm() + MAX_CONSENSUS_DISTANCE_ANGSTROM;
        let ca_distances =
            chain.residues.iter().filter_map(|residue| antibody_atoms.find_nearest_distance(&(pose * residue.ca)));
        antibody_atoms.may_intersect(&(pose * (bounds.min + half_diagonal)), radius)
            && ca_distances.filter(|&distance| distance < OVERLAP_DISTANCE_ANGSTROM).count()
                < MIN_OVERLAPPING_RESIDUE_COUNT
    };
    let nearby: Vec<&AntigenChain> = antigen.iter().filter(is_nearby_antigen).collect();
    let antigen_atoms = nearby.iter().flat_map(|copy| copy.chain.atoms.iter().map(|atom| copy.pose * atom.position()));
    let field = antibody.model.is_none().then(|| ContactField::new(template, template_pose, antigen_atoms));

    let mut contacts = Vec::new();
    for AntigenChain { chain, pose, copy, .. } in nearby {
        for (&residue, atoms) in chain.iter_labeled_residues() {
            let atoms = atoms.iter().map(|atom| pose * atom.position());
            let is_predicted = |field: &ContactField| {
                field.estimate_atom_count(atoms.clone(), CONTACT_DISTANCE_ANGSTROM) > MIN_EXPECTED_ATOM_COUNT
            };
            let mut distance =
                atoms.clone().filter_map(|atom| antibody_atoms.find_nearest_distance(&atom)).reduce(f64::min);
            if distance.is_none() && field.as_ref().is_some_and(is_predicted) {
                let distances = atoms.flat_map(|atom| positions.iter().map(move |other| (other - atom).norm()));
                distance = distances.reduce(f64::min).filter(|&distance| distance <= MAX_CONSENSUS_DISTANCE_ANGSTROM);
            }
            contacts.extend(distance.map(|distance| Contact {
                rank,
                chain: chain.name.clone(),
                copy: copy.clone(),
                residue,
                distance: distance as f32,
            }));
        }
    }
    contacts
}
