//! The user's own model of an antigen, prepared for docking.

use super::density::DensityMap;
use super::flexible_residues::{find_flexible_residues, remove_residues, trim_flexible_residues};
use super::neighbors::NeighborGrid;
use crate::antibody::{Antibody, find_antibodies};
use crate::error::{LimitExceeded, Mismatch, Result, ensure};
use crate::geometry::{Bounds, Point, Pose, Vector};
use crate::map::GRID_SPACING_ANGSTROM;
use crate::structure::{Chain, Structure};

/// A smaller model has too few features to be oriented.
const MIN_ATOM_COUNT: usize = 300;
/// The limit on the boxes around the model and around the density, which is a cube of 512 Å.
pub(super) const MAX_VOXEL_COUNT: u64 = 256 * 256 * 256;

/// The chains of an antigen, and the compact part of them that is docked.
pub struct AntigenModel {
    /// Each chain, with whether each of its amino acids is flexible.
    chains: Vec<(Chain, Vec<bool>)>,
    pub(super) core_atoms: Vec<Point>,
}

impl AntigenModel {
    /// Takes the chains of `structure`, without those of antibodies if it is a complex. Fails beyond the size limits.
    pub fn new(structure: &Structure) -> Result<AntigenModel> {
        let antibodies = find_antibodies(structure);
        let is_antibody = |index| antibodies.iter().flat_map(Antibody::domains).any(|domain| domain.chain == index);
        let others = structure.chains.iter().enumerate().filter(|&(index, _)| !is_antibody(index));
        let mut chains: Vec<Chain> = others.map(|(_, chain)| chain.clone()).collect();
        if chains.is_empty() {
            chains.clone_from(&structure.chains);
        }
        let flags = find_flexible_residues(&chains);
        let mut chains: Vec<(Chain, Vec<bool>)> = chains.into_iter().zip(flags).collect();
        if list_core_atoms(&chains).len() < MIN_ATOM_COUNT {
            chains.iter_mut().for_each(|(_, is_flexible)| is_flexible.fill(false));
        }
        let core_atoms = list_core_atoms(&chains);
        ensure!(
            core_atoms.len() >= MIN_ATOM_COUNT,
            InvalidStructure,
            Mismatch::new("the antigen's atom count", format!("at least {MIN_ATOM_COUNT}"), core_atoms.len())
        );
        let model = AntigenModel { chains, core_atoms };
        check_voxel_count("the voxel count of the antigen's box", model.compute_core_extent())?;
        Ok(model)
    }

    /// Returns the edge lengths of the box around the core, in voxels.
    pub(super) fn compute_core_extent(&self) -> Vector {
        let bounds = Bounds::from_points(self.core_atoms.iter().copied()).expect("the core has atoms");
        (bounds.max - bounds.min) / GRID_SPACING_ANGSTROM
    }

    /// Returns the chains at `pose`, without the flexible residues that are outside the density or in `antibody_atoms`.
    pub(super) fn place_chains(&self, map: &DensityMap, pose: &Pose, antibody_atoms: &NeighborGrid) -> Vec<Chain> {
        let level = map.compute_mean_density(self.core_atoms.iter().map(|atom| pose * atom));
        let place_chain = |(chain, is_flexible): &(Chain, Vec<bool>)| {
            let placed = chain.transform_residues(|_| Some(*pose));
            trim_flexible_residues(&placed, is_flexible, map, level, Some(antibody_atoms))
        };
        self.chains.iter().map(place_chain).filter(|chain| !chain.atoms.is_empty()).collect()
    }
}

pub(super) fn check_voxel_count(subject: &'static str, extent: Vector) -> Result<()> {
    let actual = extent.add_scalar(1.0).product() as u64;
    ensure!(actual <= MAX_VOXEL_COUNT, InvalidStructure, LimitExceeded { subject, limit: MAX_VOXEL_COUNT, actual });
    Ok(())
}

fn list_core_atoms(chains: &[(Chain, Vec<bool>)]) -> Vec<Point> {
    let list_atoms = |(chain, is_flexible): &(Chain, Vec<bool>)| remove_residues(chain, is_flexible).atoms;
    chains.iter().flat_map(list_atoms).map(|atom| atom.position()).collect()
}
