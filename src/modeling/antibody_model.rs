//! The user's own model of an antibody, prepared for placement.

use std::collections::HashSet;

use super::density::FIT_BANDS;
use super::rigid_body::{DEFAULT_SAMPLE_COUNTS, RigidBody};
use crate::antibody::{Antibody, ConstantDomains, Domain, find_antibodies};
use crate::error::{Result, ensure};
use crate::geometry::{Kind, Point, Pose};
use crate::structure::{Atom, Chain, Structure};

/// Residues after a constant domain are retained up to this number, which includes the interchain disulfide but not an Fc.
const MAX_TAIL_LENGTH: usize = 8;
/// The same for the residues before and after a variable domain with no constant domain, such as a tag.
const MAX_FLANK_LENGTH: usize = 40;

/// An alignment may omit this many residues at each end of a domain, which are as rigid as the rest.
const DOMAIN_MARGIN: usize = 3;

/// The part of a chain that belongs to one antibody.
pub(super) struct ModelChain {
    pub chain: Chain,
    /// The index of the first atom of the constant part.
    pub constant_start: usize,
    /// For each amino acid, whether it is outside the domains and the elbow, as a tag or a linker is.
    pub is_flexible: Vec<bool>,
}

/// One antibody of a structure file.
pub struct AntibodyModel {
    /// The name of the file, followed by the heavy chain's name if the file has several different antibodies.
    pub name: String,
    /// The template class.
    pub kind: Kind,
    /// The heavy chain and any separate light chain.
    pub(super) chains: Vec<ModelChain>,
    /// The transform from the template frame to the frame of `chains`.
    pub(super) template_pose: Pose,
    pub(super) variable_bodies: [RigidBody; 2],
    /// The constant domains, and their body in the fine band.
    pub(super) constant: Option<(ConstantDomains, RigidBody)>,
}

impl AntibodyModel {
    /// Returns the antibodies of `structure` that differ in sequence. Fails if it has none.
    pub fn extract_all(name: &str, structure: &Structure) -> Result<Vec<AntibodyModel>> {
        let antibodies = find_antibodies(structure);
        ensure!(!antibodies.is_empty(), InvalidStructure, "{name} holds no antibody");
        let mut sequences = HashSet::new();
        let is_new = |antibody: &&Antibody| {
            let residues =
                antibody.domains().flat_map(|domain| &structure.chains[domain.chain].residues[domain.residues.clone()]);
            sequences.insert(residues.map(|residue| residue.letter).collect::<Vec<u8>>())
        };
        let distinct: Vec<&Antibody> = antibodies.iter().filter(is_new).collect();
        let create_model = |antibody: &&Antibody| {
            let chain_name = &structure.chains[antibody.heavy.chain].name;
            let name = if distinct.len() > 1 { format!("{name}:{chain_name}") } else { name.to_owned() };
            AntibodyModel::new(name, structure, antibody, &antibodies)
        };
        Ok(distinct.iter().map(create_model).collect())
    }

    fn new(name: String, structure: &Structure, antibody: &Antibody, all_antibodies: &[Antibody]) -> AntibodyModel {
        let constant = ConstantDomains::find_in_fab(structure, antibody);
        let (mut retained_ranges, mut rigid_ranges) = (Vec::new(), Vec::new());
        for (index, domain) in antibody.domains().enumerate() {
            let chain = &structure.chains[domain.chain];
            let is_foreign = |other: &&Domain| {
                other.chain == domain.chain
                    && !antibody.domains().any(|own| own.chain == other.chain && own.residues == other.residues)
            };
            let shares_chain = all_antibodies.iter().flat_map(Antibody::domains).any(|other| is_foreign(&other));
            let flank_length = if shares_chain { 0 } else { MAX_FLANK_LENGTH };
            let variable = domain.residues.start.saturating_sub(flank_length)..domain.residues.end;
            let [variable_end, end] = match &constant {
                Some(constant) => [domain.residues.end, constant.residues[index].end + MAX_TAIL_LENGTH],
                None => [domain.residues.end + flank_length; 2],
            }
            .map(|residue_index| residue_index.min(chain.residues.len()));
            let atoms = chain.get_atom_range(variable.start..end);
            let rigid_end = constant.as_ref().map_or(domain.residues.end, |constant| constant.residues[index].end);
            rigid_ranges
                .push((domain.chain, domain.residues.start.saturating_sub(DOMAIN_MARGIN)..rigid_end + DOMAIN_MARGIN));
            retained_ranges.push((domain.chain, atoms, chain.get_atom_range(variable.start..variable_end).end));
        }
        let mut chain_indices: Vec<usize> = antibody.domains().map(|domain| domain.chain).collect();
        chain_indices.dedup();
        let extract_chain = |chain_index: usize| {
            let ranges: Vec<_> = retained_ranges.iter().filter(|range| range.0 == chain_index).collect();
            let is_retained = |atom| ranges.iter().any(|range| range.1.contains(&atom));
            let chain = structure.chains[chain_index].transform_residues(|atom| is_retained(atom).then(Pose::identity));
            // Both domains of an scFv are on one chain, which is entirely variable.
            let constant_start = if let [(_, atoms, variable_end)] = ranges[..] {
                variable_end - atoms.start
            } else {
                chain.atoms.len()
            };
            let is_rigid = |index| rigid_ranges.iter().any(|range| range.0 == chain_index && range.1.contains(&index));
            let residues = structure.chains[chain_index].residues.iter().enumerate();
            let retained = residues.filter(|(_, residue)| is_retained(residue.atoms.start));
            ModelChain { chain, constant_start, is_flexible: retained.map(|(index, _)| !is_rigid(index)).collect() }
        };
        let chains: Vec<ModelChain> = chain_indices.into_iter().map(extract_chain).collect();

        let variable_atoms: Vec<Point> =
            antibody.domains().flat_map(|domain| domain.get_atoms(structure)).map(Atom::position).collect();
        let constant_atoms: Vec<Point> =
            chains.iter().flat_map(|part| &part.chain.atoms[part.constant_start..]).map(Atom::position).collect();
        let constant = constant.filter(|_| !constant_atoms.is_empty()).map(|domains| {
            let [_, fine_body] = RigidBody::from_atoms(&constant_atoms, FIT_BANDS, DEFAULT_SAMPLE_COUNTS);
            (domains, fine_body)
        });
        // Models differ mainly in their CDRs, so the fine band uses every voxel of the mask.
        let variable_bodies = RigidBody::from_atoms(&variable_atoms, FIT_BANDS, [DEFAULT_SAMPLE_COUNTS[0], usize::MAX]);
        AntibodyModel { name, kind: antibody.kind, chains, template_pose: antibody.pose, variable_bodies, constant }
    }
}
