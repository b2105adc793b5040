//! Recognition of antibodies by their fold, where the sequence is absent or is split over several chains.
//!
//! Each run of consecutive Cα atoms is superposed on a few fragments of the template. A close match gives a pose, which
//! is refined by iterative closest points and accepted if it explains most of each variable domain.

use std::collections::HashMap;
use std::ops::Range;

use crate::geometry::superpose::{PointPair, superpose_pairs};
use crate::geometry::{Kind, Point, Pose};
use crate::structure::{Chain, Residue, Structure};
use crate::template::{BackboneResidue, ChainType, Template};

/// A chain with fewer residues cannot hold a variable domain, so it may be a part of one.
const MAX_FRAGMENT_CHAIN_LENGTH: usize = 100;
/// The residue types that stand for an unknown sequence: UNK, alanine and glycine.
const PLACEHOLDER_LETTERS: &[u8] = b"XAG";
const MIN_PLACEHOLDER_FRACTION: f64 = 0.8;
/// Other proteins with this fold, such as T-cell receptors, share about a third of the consensus sequence.
const MIN_SEQUENCE_IDENTITY: f64 = 0.5;
/// The heavy profile's columns of the C″ strand and the following loop. In a T-cell receptor that strand lies elsewhere.
const DIAGNOSTIC_COLUMNS: Range<usize> = 56..66;
/// Without a sequence, an Fv and a VHH must match this many of those. Antibodies match about 9, and T-cell receptors
/// about 2. An Fv needs fewer, because its second domain already excludes most receptors.
const MIN_DIAGNOSTIC_MATCH_COUNTS: [usize; 2] = [4, 7];

const SEED_LENGTH: usize = 16;
/// The number of template residues between the starts of two seed fragments.
const SEED_STRIDE: usize = 12;
const MAX_SEED_RMSD_ANGSTROM: f64 = 1.2;
/// The correspondence radius of each iteration. Twice the first is the cell size of the spatial index.
const SEARCH_RADII_ANGSTROM: [f64; 5] = [4.0, 3.0, 3.0, 2.5, 2.0];
/// A pose is abandoned as soon as it explains a smaller fraction of the template.
const MIN_INTERMEDIATE_COVERAGE: f64 = 0.35;
/// The fraction of each domain's Cα atoms that must be explained. The CDRs, about a quarter, vary.
const MIN_DOMAIN_COVERAGE: f64 = 0.65;

/// An antibody that was recognised by its fold.
pub(super) struct ShapeMatch {
    pub kind: Kind,
    /// The transform from the template frame to the structure's frame.
    pub pose: Pose,
    /// The RMSD of the matched Cα atoms, in Å.
    pub rmsd: f64,
    /// Each matched template residue, with its deposited residue.
    pub residues: Vec<(&'static BackboneResidue, ModelResidue)>,
}

#[derive(Clone, Copy)]
pub(super) struct ModelResidue {
    pub chain_index: usize,
    pub ca: Point,
    letter: u8,
}

impl ShapeMatch {
    /// Returns the index of the chain that has most of the domain of `chain_type`.
    pub fn find_chain(&self, chain_type: ChainType) -> Option<usize> {
        let domain = self.residues.iter().filter(|(template, _)| template.chain_type == chain_type);
        let mut chain_indices: Vec<usize> = domain.map(|(_, residue)| residue.chain_index).collect();
        chain_indices.sort_unstable();
        chain_indices.chunk_by(PartialEq::eq).max_by_key(|run| run.len()).map(|run| run[0])
    }

    fn is_antibody(&self) -> bool {
        let is_domain_covered = |chain_type| {
            let backbone = Template::for_kind(self.kind).backbone.iter();
            let total_count = backbone.filter(|residue| residue.chain_type == chain_type).count();
            let matched_count = self.residues.iter().filter(|(template, _)| template.chain_type == chain_type).count();
            matched_count as f64 >= MIN_DOMAIN_COVERAGE * total_count as f64
        };
        let identical_count = self.residues.iter().filter(|(template, model)| template.letter == model.letter).count();
        let has_antibody_sequence = identical_count as f64 >= MIN_SEQUENCE_IDENTITY * self.residues.len() as f64;
        let diagnostic_residues = self.residues.iter().filter(|(template, _)| {
            template.chain_type == ChainType::Heavy
                && template.column.is_some_and(|column| DIAGNOSTIC_COLUMNS.contains(&column))
        });
        let is_unsequenced_antibody = lacks_sequence(self.residues.iter().map(|(_, residue)| residue.letter))
            && diagnostic_residues.count() >= MIN_DIAGNOSTIC_MATCH_COUNTS[self.kind.get_output_index()];
        ChainType::ALL.into_iter().all(is_domain_covered) && (has_antibody_sequence || is_unsequenced_antibody)
    }
}

/// Returns the antibodies among those chains of `structure` that have no sequence or are too short for a whole domain.
pub(super) fn find_antibodies_by_shape(structure: &Structure) -> Vec<ShapeMatch> {
    let is_searched = |chain: &Chain| {
        let has_unknown_domain = |window: &[Residue]| lacks_sequence(window.iter().map(|residue| residue.letter));
        chain.residues.len() < MAX_FRAGMENT_CHAIN_LENGTH
            || chain.residues.chunks_exact(MAX_FRAGMENT_CHAIN_LENGTH / 2).any(has_unknown_domain)
    };
    let chains = structure.chains.iter().enumerate().filter(|(_, chain)| is_searched(chain));
    let residues = chains.flat_map(|(chain_index, chain)| {
        chain.residues.iter().map(move |residue| ModelResidue { chain_index, ca: residue.ca, letter: residue.letter })
    });
    let mut index = ResidueIndex::new(residues.collect());
    let mut antibodies = Vec::new();
    // Each domain of an Fv also matches the VHH template, so Fvs take their residues first.
    for kind in [Kind::Fv, Kind::Vhh] {
        let mut matches = index.find_matches(kind);
        // The two domains of an Fv are similar, so the pose that swaps them matches too, but with fewer residues.
        matches.sort_by_key(|(_, residue_indices)| std::cmp::Reverse(residue_indices.len()));
        for (antibody, residue_indices) in matches {
            if residue_indices.iter().all(|&residue_index| !index.is_assigned[residue_index]) {
                residue_indices.into_iter().for_each(|residue_index| index.is_assigned[residue_index] = true);
                antibodies.push(antibody);
            }
        }
    }
    antibodies
}

fn lacks_sequence(letters: impl ExactSizeIterator<Item = u8>) -> bool {
    let min_count = MIN_PLACEHOLDER_FRACTION * letters.len() as f64;
    letters.filter(|letter| PLACEHOLDER_LETTERS.contains(letter)).count() as f64 >= min_count
}

/// The searched residues in file order, with a spatial hash of their Cα atoms.
struct ResidueIndex {
    residues: Vec<ModelResidue>,
    cells: HashMap<[i64; 3], Vec<usize>>,
    is_assigned: Vec<bool>,
}

impl ResidueIndex {
    fn new(residues: Vec<ModelResidue>) -> ResidueIndex {
        let mut cells: HashMap<_, Vec<usize>> = HashMap::new();
        for (index, residue) in residues.iter().enumerate() {
            cells.entry(get_cell(residue.ca)).or_default().push(index);
        }
        ResidueIndex { is_assigned: vec![false; residues.len()], residues, cells }
    }

    /// Returns every accepted pose of the template of `kind`, with the indices of the residues that it explains.
    fn find_matches(&self, kind: Kind) -> Vec<(ShapeMatch, Vec<usize>)> {
        let backbone = &Template::for_kind(kind).backbone;
        if (self.residues.len() as f64) < MIN_DOMAIN_COVERAGE * backbone.len() as f64 {
            return Vec::new();
        }
        let mut matches = Vec::new();
        for fragment in backbone.windows(SEED_LENGTH).step_by(SEED_STRIDE) {
            for window in self.residues.windows(SEED_LENGTH) {
                let pairs: [PointPair; SEED_LENGTH] = std::array::from_fn(|i| (fragment[i].ca(), window[i].ca));
                matches.extend(fit_seed(&pairs).and_then(|pose| self.refine_pose(kind, pose)));
            }
        }
        matches
    }

    fn refine_pose(&self, kind: Kind, mut pose: Pose) -> Option<(ShapeMatch, Vec<usize>)> {
        let backbone = &Template::for_kind(kind).backbone;
        let (mut correspondences, mut pairs) = (Vec::new(), Vec::new());
        for radius in SEARCH_RADII_ANGSTROM {
            let find_partner =
                |residue: &'static BackboneResidue| Some((residue, self.find_nearest(pose * residue.ca(), radius)?));
            correspondences = backbone.iter().filter_map(find_partner).collect();
            if (correspondences.len() as f64) < MIN_INTERMEDIATE_COVERAGE * backbone.len() as f64 {
                return None;
            }
            pairs = correspondences.iter().map(|&(residue, index)| (residue.ca(), self.residues[index].ca)).collect();
            pose = superpose_pairs(&pairs);
        }
        let residues = correspondences.iter().map(|&(residue, index)| (residue, self.residues[index])).collect();
        let antibody = ShapeMatch { kind, pose, rmsd: compute_pair_rmsd(&pairs, &pose), residues };
        antibody.is_antibody().then(|| (antibody, correspondences.into_iter().map(|(_, index)| index).collect()))
    }

    /// Returns the index of the nearest unassigned residue within `radius` Å of `point`.
    fn find_nearest(&self, point: Point, radius: f64) -> Option<usize> {
        let [low, high] = [-radius, radius].map(|offset| get_cell(point.map(|coordinate| coordinate + offset)));
        let cells = (low[0]..=high[0])
            .flat_map(|x| (low[1]..=high[1]).flat_map(move |y| (low[2]..=high[2]).map(move |z| [x, y, z])));
        let indices = cells.filter_map(|cell| self.cells.get(&cell)).flatten().filter(|&&i| !self.is_assigned[i]);
        let distances = indices.map(|&index| (index, (self.residues[index].ca - point).norm()));
        distances.filter(|&(_, distance)| distance <= radius).min_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index)
    }
}

fn get_cell(point: Point) -> [i64; 3] {
    [0, 1, 2].map(|axis| (point[axis] / (2.0 * SEARCH_RADII_ANGSTROM[0])).floor() as i64)
}

/// Returns the pose that superposes `pairs`, if they have the same conformation.
fn fit_seed(pairs: &[PointPair; SEED_LENGTH]) -> Option<Pose> {
    // Comparing a few internal distances rejects most windows without a superposition.
    let has_similar_distance = |&(first, second): &(usize, usize)| {
        let difference = (pairs[first].0 - pairs[second].0).norm() - (pairs[first].1 - pairs[second].1).norm();
        difference.abs() < 2.0 * MAX_SEED_RMSD_ANGSTROM
    };
    let (middle, last) = (SEED_LENGTH / 2, SEED_LENGTH - 1);
    let index_pairs = [(0, last), (0, middle), (middle, last), (middle / 2, middle + middle / 2)];
    let pose = index_pairs.iter().all(has_similar_distance).then(|| superpose_pairs(pairs))?;
    (compute_pair_rmsd(pairs, &pose) <= MAX_SEED_RMSD_ANGSTROM).then_some(pose)
}

fn compute_pair_rmsd(pairs: &[PointPair], pose: &Pose) -> f64 {
    let squared_error: f64 = pairs.iter().map(|(source, target)| (pose * source - target).norm_squared()).sum();
    (squared_error / pairs.len() as f64).sqrt()
}
