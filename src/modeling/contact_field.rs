//! Predicts the contacts of a consensus antibody, which has neither side chains nor the true CDRs.
//!
//! A template's density is the mean number of atoms per voxel over many antibodies. Voxels that the antigen occupies
//! cannot hold the antibody's atoms. The sum over the other voxels near a residue estimates how many atoms touch it.

use super::density::for_each_voxel_near;
use crate::geometry::{Point, Pose, Volume};
use crate::template::Template;

/// No atom of the antibody is closer than this to one of the antigen.
const EXCLUSION_RADIUS_ANGSTROM: f64 = 3.0;

/// The expected number of a placed template's atoms in each voxel, given the antigen.
pub(super) struct ContactField {
    atom_counts: Volume,
    /// The transform from the map frame to Å relative to the first voxel.
    from_map: Pose,
}

impl ContactField {
    /// Creates the field of `template` at `pose`. `antigen_atoms` are in the map frame.
    pub fn new(template: &Template, pose: &Pose, antigen_atoms: impl Iterator<Item = Point>) -> ContactField {
        let from_map = (pose * Pose::from(template.origin)).inverse();
        let mut atom_counts = template.density.clone();
        for atom in antigen_atoms {
            let (centre, radius) =
                (from_map * atom / Template::VOXEL_SIZE, EXCLUSION_RADIUS_ANGSTROM / Template::VOXEL_SIZE);
            for_each_voxel_near(atom_counts.size, centre, radius, |offset| atom_counts.data[offset] = 0.0);
        }
        ContactField { atom_counts, from_map }
    }

    /// Returns the expected number of atoms within `distance` Å of any of `atoms`.
    pub fn estimate_atom_count(&self, atoms: impl Iterator<Item = Point>, distance: f64) -> f32 {
        let mut offsets = Vec::new();
        for atom in atoms {
            let (centre, radius) = (self.from_map * atom / Template::VOXEL_SIZE, distance / Template::VOXEL_SIZE);
            for_each_voxel_near(self.atom_counts.size, centre, radius, |offset| offsets.push(offset));
        }
        offsets.sort_unstable();
        offsets.dedup();
        offsets.into_iter().map(|offset| self.atom_counts.data[offset]).sum()
    }
}
