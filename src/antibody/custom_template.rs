//! Computation of a custom class's template from one reference and the members that align to it.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;

use nalgebra::Matrix3;
use rayon::prelude::*;

use super::backbone::compute_consensus_backbone;
use super::consensus::{compute_mean_density, extract_backbone};
use super::domain::{Domain, MIN_DOMAIN_LENGTH};
use super::member::{ClassRecognizer, compute_total_score};
use super::recognize::Antibody;
use crate::error::{Classify, Error, ErrorKind, Mismatch, Result, ensure};
use crate::geometry::superpose::find_nearest_rotation;
use crate::geometry::{Kind, Point, Pose, Vector};
use crate::structure::Structure;
use crate::template::{AlignedSequences, BackboneResidue, ChainType, Template, TemplateSet};

/// The first iteration aligns to the reference alone, and each later one to the members that the previous one found.
const ITERATION_COUNT: usize = 3;
/// The largest coordinate of a reference's Cα atom in the template frame, so that side chains fit in the density.
const MAX_COORDINATE_ANGSTROM: f64 = 32.0;

/// A chain of a structure, or a range of its residues.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChainSelection {
    chain_name: String,
    /// The author's residue numbers.
    numbers: RangeInclusive<i32>,
}

impl FromStr for ChainSelection {
    type Err = Error;

    /// Parses `CHAIN` or `CHAIN:FIRST-LAST`.
    fn from_str(text: &str) -> Result<ChainSelection> {
        let Some((chain_name, range)) = text.split_once(':') else {
            return Ok(ChainSelection { chain_name: text.into(), numbers: i32::MIN..=i32::MAX });
        };
        // Either number can be negative, so each hyphen is tried as the separator.
        let parse_at = |(index, _)| Some(range[..index].parse().ok()?..=range[index + 1..].parse().ok()?);
        let numbers = range.match_indices('-').find_map(parse_at);
        let numbers = numbers.or_kind(ErrorKind::InvalidArgument, || "expected CHAIN or CHAIN:FIRST-LAST")?;
        Ok(ChainSelection { chain_name: chain_name.into(), numbers })
    }
}

impl ChainSelection {
    /// Returns the selected amino acids as a domain in which each has its own profile column.
    fn find_domain(&self, structure: &Structure, chain_type: ChainType) -> Result<Domain> {
        let name = &self.chain_name;
        let chain_index = structure.chains.iter().position(|chain| chain.name == *name);
        let chain_index =
            chain_index.or_kind(ErrorKind::InvalidArgument, || format!("the reference has no chain {name}"))?;
        let chain = &structure.chains[chain_index];
        let numbers = chain.iter_labeled_residues().flat_map(|(label, atoms)| atoms.iter().map(|_| label.number));
        let atom_numbers: Vec<i32> = numbers.collect();
        let is_selected = |&index: &usize| self.numbers.contains(&atom_numbers[chain.residues[index].atoms.start]);
        let indices: Vec<usize> = (0..chain.residues.len()).filter(is_selected).collect();
        let allowed = format!("{MIN_DOMAIN_LENGTH} to {}", Template::MAX_COLUMN_COUNT);
        ensure!(
            (MIN_DOMAIN_LENGTH..=Template::MAX_COLUMN_COUNT).contains(&indices.len()),
            InvalidArgument,
            Mismatch::new(format!("the number of selected amino acids in chain {name}"), allowed, indices.len())
        );
        let residues = indices[0]..indices[indices.len() - 1] + 1;
        Ok(Domain {
            chain_type,
            chain: chain_index,
            residues,
            score: 0.0,
            columns: indices.into_iter().map(Some).collect(),
        })
    }
}

/// Returns the template of the custom class `kind`, and the number of members averaged in it. The class is defined by
/// one or two `selections` of `reference`. Each of the structure `files` contributes at most its best member.
pub fn compute_custom_template(
    kind: Kind,
    reference: &Structure,
    selections: &[ChainSelection],
    files: &[PathBuf],
) -> Result<(TemplateSet, usize)> {
    let reference_member = select_reference_member(kind, reference, selections)?;
    let reference_backbone = extract_backbone(reference, &reference_member);
    let extent = reference_backbone.iter().map(|residue| residue.ca().coords.amax()).fold(0.0, f64::max);
    ensure!(
        extent <= MAX_COORDINATE_ANGSTROM,
        InvalidArgument,
        "the reference extends {extent:.0} Å from its centre along an axis, and the limit is {MAX_COORDINATE_ANGSTROM} Å; select fewer residues"
    );
    let mut backbone = reference_backbone.clone();
    let mut alignments = align_members(&[(reference, reference_member.clone())]);
    let column_counts: Vec<usize> = alignments.iter().map(|sequences| sequences[0].len()).collect();
    let mut recognizer = ClassRecognizer::new(kind, &backbone, &alignments);
    ensure!(
        !recognizer.find_members(reference).is_empty(),
        InvalidArgument,
        "the reference is not usable: it is an antibody, or it lacks a sequence or backbone atoms"
    );

    let read_if_related = |path: &PathBuf| {
        let structure = Structure::read(path)?;
        Ok((!recognizer.find_posed_domains(&structure).is_empty()).then_some(structure))
    };
    let structures: Vec<Structure> =
        files.par_iter().map(read_if_related).filter_map(Result::transpose).collect::<Result<_>>()?;
    let mut members = Vec::new();
    for iteration in 1..=ITERATION_COUNT {
        let find_best_member = |structure| Some((structure, recognizer.find_members(structure).into_iter().next()?));
        members = structures.par_iter().filter_map(find_best_member).collect();
        ensure!(!members.is_empty(), InvalidDataset, "no structure contains a member of class `{}`", kind.name());
        let min_score = members.iter().map(|(_, member)| compute_total_score(member)).fold(f64::INFINITY, f64::min);
        log::info!(
            "iteration {iteration}: {} structures have a member, with scores from {min_score:.0}",
            members.len()
        );

        // The reference is complete, so every column has a residue and there is a complete example.
        let examples = [&members[..], &[(reference, reference_member.clone())]].concat();
        let backbones: Vec<Vec<BackboneResidue>> =
            examples.iter().map(|(structure, member)| extract_backbone(structure, member)).collect();
        backbone = compute_consensus_backbone(&backbones, &column_counts)
            .or_kind(ErrorKind::InvalidDataset, || "every member has a chain break; select an unbroken reference")?;
        alignments = align_members(&examples);
        recognizer = ClassRecognizer::new(kind, &backbone, &alignments);
    }
    let template = Template {
        density: compute_mean_density(&members),
        origin: Template::get_standard_origin(),
        backbone,
        alignments,
    };
    Ok((TemplateSet::new(vec![(kind, template)])?, members.len()))
}

fn select_reference_member(kind: Kind, reference: &Structure, selections: &[ChainSelection]) -> Result<Antibody> {
    ensure!(!kind.is_antibody(), InvalidArgument, "the class name `{}` is reserved for antibodies", kind.name());
    let chain_count = selections.len();
    ensure!(
        matches!(chain_count, 1 | 2),
        InvalidArgument,
        Mismatch::new("the number of chains", "1 or 2", chain_count)
    );
    let heavy = selections[0].find_domain(reference, ChainType::Heavy)?;
    let light = selections.get(1).map(|selection| selection.find_domain(reference, ChainType::Light)).transpose()?;
    ensure!(light.as_ref().is_none_or(|light| !light.overlaps(&heavy)), InvalidArgument, "the two selections overlap");
    let list_ca_atoms = |domain: &Domain| -> Vec<Point> {
        (0..domain.columns.len()).filter_map(|column| domain.get_ca(reference, column)).collect()
    };
    let pose = compute_frame(&std::iter::once(&heavy).chain(&light).map(list_ca_atoms).collect::<Vec<_>>());
    Ok(Antibody { kind, heavy, light, pose, core_rmsd: 0.0 })
}

/// Returns the template frame of one or two `chains` of Cα positions. It is centred on them, +z points away from their
/// C termini, and +x points to the last chain's centre, or for one chain to its N terminus.
///
/// For an Fv this is close to the bundled template's frame, so the bundled weights transfer to related folds.
fn compute_frame(chains: &[Vec<Point>]) -> Pose {
    let compute_mean = |points: &[Point]| points.iter().map(|point| point.coords).sum::<Vector>() / points.len() as f64;
    let centre = compute_mean(&chains.concat());
    let termini: Vec<Point> = chains.iter().map(|chain| chain[chain.len() - 1]).collect();
    let x_target = chains.get(1).map_or(chains[0][0].coords, |second| compute_mean(second));
    let (x, z) = (x_target - centre, centre - compute_mean(&termini));
    let [x, y, z] = [x, z.cross(&x), z].map(|axis| axis.try_normalize(0.0).unwrap_or_default());
    Pose::from_parts(centre.into(), find_nearest_rotation(&Matrix3::from_columns(&[x, y, z])))
}

/// Returns the distinct aligned sequences of each chain of `members`, which must not be empty.
fn align_members(members: &[(&Structure, Antibody)]) -> Vec<AlignedSequences> {
    let mut alignments = vec![AlignedSequences::new(); members[0].1.domains().count()];
    for (structure, member) in members {
        for (sequences, domain) in alignments.iter_mut().zip(member.domains()) {
            let residues = &structure.chains[domain.chain].residues;
            sequences
                .push(domain.columns.iter().map(|index| index.map_or(b'-', |index| residues[index].letter)).collect());
        }
    }
    for sequences in &mut alignments {
        sequences.sort();
        sequences.dedup();
    }
    alignments
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selection_parses_negative_numbers_and_refuses_incomplete_ranges() {
        for (text, numbers) in [("D", i32::MIN..=i32::MAX), ("D:1-115", 1..=115), ("D:-9--2", -9..=-2)] {
            assert_eq!(text.parse::<ChainSelection>().unwrap(), ChainSelection { chain_name: "D".into(), numbers });
        }
        assert!(["D:", "D:5", "D:1-", "D:a-b"].iter().all(|text| text.parse::<ChainSelection>().is_err()));
    }
}
