//! Tails, tags and linkers, whose coordinates in a prediction are arbitrary. They are kept only where there is density.

use super::density::DensityMap;
use super::neighbors::NeighborGrid;
use crate::geometry::{Point, Pose};
use crate::structure::{Atom, Chain, Residue};

/// Residues are packed against each other if their Cα atoms are within this distance.
const PACKING_DISTANCE_ANGSTROM: f64 = 10.0;
/// Residues that are this close in sequence are within that distance even in an isolated helix.
const MAX_LOCAL_SEPARATION: usize = 6;
/// The number of packed neighbours is averaged over this many residues on each side.
const SMOOTHING_RADIUS: usize = 2;
/// A residue with a lower mean number of packed neighbours is isolated.
const MIN_NEIGHBOR_COUNT: f64 = 1.5;
/// A shorter run of packed residues is a tail or a loop that merely passes the surface.
const MIN_RIGID_LENGTH: usize = 12;
/// B-factors are pLDDT values if their mean over packed residues exceeds that over isolated ones by this much. True
/// B-factors are higher in isolated residues.
const MIN_PLDDT_CONTRAST: f32 = 15.0;
/// AlphaFold's authors classify a lower pLDDT as low confidence.
const MIN_PLDDT: f32 = 70.0;
/// A flexible residue needs this fraction of the mean density at the rigid atoms.
const MIN_DENSITY_FRACTION: f32 = 0.35;
/// A flexible residue whose Cα is this close to an atom of another molecule clashes with it.
const CLASH_DISTANCE_ANGSTROM: f64 = 3.0;

/// Returns for each amino acid of each chain whether it is in a segment that is unpacked or predicted with low confidence.
pub(super) fn find_flexible_residues(chains: &[Chain]) -> Vec<Vec<bool>> {
    let mut flags = find_isolated_residues(chains);
    let get_b_factor = |chain: &Chain, residue: &Residue| chain.atoms[residue.atoms.start].b_factor;
    let b_factors: Vec<f32> =
        chains.iter().flat_map(|chain| chain.residues.iter().map(|residue| get_b_factor(chain, residue))).collect();
    let [packed_mean, isolated_mean] = [false, true].map(|is_isolated| {
        let selected = b_factors.iter().zip(flags.iter().flatten()).filter(|(_, flag)| **flag == is_isolated);
        selected.clone().map(|(value, _)| value).sum::<f32>() / selected.count() as f32
    });
    if packed_mean > MIN_PLDDT.max(isolated_mean + MIN_PLDDT_CONTRAST) && isolated_mean < MIN_PLDDT {
        flags.iter_mut().flatten().zip(b_factors).for_each(|(flag, plddt)| *flag |= plddt < MIN_PLDDT);
    }
    let runs = flags.iter_mut().flat_map(|flags| flags.chunk_by_mut(|a, b| a == b));
    runs.filter(|run| run.len() < MIN_RIGID_LENGTH).for_each(|run| run.fill(true));
    flags
}

fn find_isolated_residues(chains: &[Chain]) -> Vec<Vec<bool>> {
    let positions: Vec<Point> = chains.iter().flat_map(|chain| &chain.residues).map(|residue| residue.ca).collect();
    let (neighbors, mut end) = (NeighborGrid::new(&positions, PACKING_DISTANCE_ANGSTROM), 0);
    let find_in_chain = |chain: &Chain| {
        let range = end..end + chain.residues.len();
        end = range.end;
        let count_neighbors = |index: usize| {
            let is_packed = |other: usize| other.abs_diff(index) > MAX_LOCAL_SEPARATION || !range.contains(&other);
            neighbors.iter_neighbors(&positions[index]).filter(|&(other, _)| is_packed(other)).count()
        };
        let counts: Vec<usize> = range.clone().map(count_neighbors).collect();
        let is_isolated = |index: usize| {
            let window =
                &counts[index.saturating_sub(SMOOTHING_RADIUS)..counts.len().min(index + SMOOTHING_RADIUS + 1)];
            (window.iter().sum::<usize>() as f64) < MIN_NEIGHBOR_COUNT * window.len() as f64
        };
        (0..counts.len()).map(is_isolated).collect()
    };
    chains.iter().map(find_in_chain).collect()
}

/// Returns the placed `chain` without each flexible residue that no path of supported residues joins to a rigid one.
///
/// `rigid_level` is the mean density at the rigid atoms, and `other_atoms` are those of other molecules.
pub(super) fn trim_flexible_residues(
    chain: &Chain,
    is_flexible: &[bool],
    map: &DensityMap,
    rigid_level: f32,
    other_atoms: Option<&NeighborGrid>,
) -> Chain {
    let is_supported = |residue: &Residue| {
        let distance = other_atoms.and_then(|atoms| atoms.find_nearest_distance(&residue.ca));
        // N, CA, C and O come first. The rotamer of an exposed side chain says nothing about the backbone.
        let backbone = chain.atoms[residue.atoms.clone()].iter().take(4).map(Atom::position);
        distance.is_none_or(|distance| distance > CLASH_DISTANCE_ANGSTROM)
            && map.compute_mean_density(backbone) >= MIN_DENSITY_FRACTION * rigid_level
    };
    let (mut is_removed, indices) = (is_flexible.to_vec(), 0..is_flexible.len());
    for order in [indices.clone().collect::<Vec<_>>(), indices.rev().collect()] {
        // A bound peptide has no rigid residue, so its paths start at its ends.
        let mut is_joined = !is_flexible.contains(&false);
        for index in order {
            is_joined = !is_flexible[index] || (is_joined && is_supported(&chain.residues[index]));
            is_removed[index] &= !is_joined;
        }
    }
    remove_residues(chain, &is_removed)
}

/// Returns `chain` without the amino acids for which `is_removed` is true.
pub(super) fn remove_residues(chain: &Chain, is_removed: &[bool]) -> Chain {
    chain.transform_residues(|first_atom| {
        let index = chain.residues.binary_search_by_key(&first_atom, |residue| residue.atoms.start);
        (!index.is_ok_and(|index| is_removed[index])).then(Pose::identity)
    })
}
