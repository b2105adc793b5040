//! Builds a structure from templates at given poses.

use super::class::{BackboneResidue, ChainType};
use super::set::TemplateSet;
use crate::geometry::{Kind, Pose};
use crate::structure::{AMINO_ACIDS, Atom, Chain, Residue, ResidueLabel, Structure, StructureFormat, write_structure};

/// Templates have no B-factors, so every atom gets this value, in Å².
const B_FACTOR: f32 = 50.0;

impl TemplateSet {
    /// Returns the template backbones at `placements`. The chains are named `H1` and `L1` for an Fv of rank 1, `N2` for
    /// a VHH of rank 2, and `A3` and `B3` for a custom class of rank 3.
    ///
    /// A result of another model can have classes that this set lacks. Its antibodies get the bundled templates, and
    /// its other placements are omitted.
    pub fn place_templates(&self, placements: &[(Kind, Pose)]) -> Structure {
        let chains = placements.iter().zip(1..).flat_map(|((kind, pose), rank)| {
            let template = self.find_template(*kind).or_else(|| TemplateSet::bundled().find_template(*kind));
            let backbone = template.map_or(&[][..], |template| &template.backbone);
            let domains = backbone.chunk_by(|a, b| a.chain_type == b.chain_type);
            domains.map(move |domain| place_domain(domain, *kind, pose, rank))
        });
        Structure { chains: chains.collect(), operators: Vec::new() }
    }
}

/// Returns [`TemplateSet::place_templates`] for the bundled antibody templates.
pub fn place_templates(placements: &[(Kind, Pose)]) -> Structure {
    TemplateSet::bundled().place_templates(placements)
}

/// Returns [`place_templates`] of `placements` as a file, with a placeholder unit cell.
pub fn write_placed_templates(placements: &[(Kind, Pose)], format: StructureFormat) -> Vec<u8> {
    write_structure(&place_templates(placements), format, None)
}

fn place_domain(domain: &[BackboneResidue], kind: Kind, pose: &Pose, rank: usize) -> Chain {
    let (prefix, description) = match (kind, domain[0].chain_type) {
        (Kind::Fv, ChainType::Heavy) => ('H', "consensus VH"),
        (Kind::Fv, ChainType::Light) => ('L', "consensus VL"),
        (Kind::Vhh, _) => ('N', "consensus VHH"),
        (Kind::Custom(_), ChainType::Heavy) => ('A', "consensus first chain"),
        (Kind::Custom(_), ChainType::Light) => ('B', "consensus second chain"),
    };
    let mut chain = Chain { name: format!("{prefix}{rank}"), description: Some(description), ..Chain::default() };
    for (residue, number) in domain.iter().zip(1..) {
        let first_atom = chain.atoms.len();
        let atom_count = if residue.letter == b'G' { 4 } else { 5 };
        for (name, position) in
            BackboneResidue::ATOMS.map(str::as_bytes).into_iter().zip(residue.atoms).take(atom_count)
        {
            // Rounding to the files' three decimals first keeps the conversion to f32 from changing the last digit.
            let xyz = (pose * position).map(|value| ((value * 1000.0).round() / 1000.0) as f32);
            chain.atoms.push(Atom::new(name, &name[..1], xyz.into(), B_FACTOR));
        }
        let name = AMINO_ACIDS.iter().find(|(letter, _)| *letter == residue.letter).map_or("UNK", |(_, name)| name);
        chain.labels.push(ResidueLabel::new(name.as_bytes(), number, None, first_atom));
        let (ca, atoms) = (chain.atoms[first_atom + 1].position(), first_atom..chain.atoms.len());
        chain.residues.push(Residue { letter: residue.letter, ca, atoms });
    }
    chain
}
