//! Sequence-based detection of antibody variable domains.

use std::collections::HashMap;
use std::ops::Range;

use super::profile::{Alignment, Profile};
use crate::geometry::Point;
use crate::structure::{Atom, Structure};
use crate::template::ChainType;

/// A shorter segment cannot contain a domain's framework.
pub(super) const MIN_DOMAIN_LENGTH: usize = 50;
/// The minimum score for a domain that a partner domain or the manifest confirms. Unrelated folds score less.
const MIN_DOMAIN_SCORE: f64 = 60.0;

/// A segment of a chain whose sequence aligns to a variable domain profile.
#[derive(Clone, Debug)]
pub struct Domain {
    /// The chain type of the best-matching profile.
    pub chain_type: ChainType,
    /// An index into the structure's chains.
    pub chain: usize,
    /// Indices into the chain's residues.
    pub residues: Range<usize>,
    /// The alignment score, in BLOSUM62 units.
    pub score: f64,
    /// For each profile column, the index of the aligned residue.
    pub(super) columns: Vec<Option<usize>>,
}

impl Domain {
    /// Returns the domain's atoms in `structure`, which must be the one that it was found in.
    pub fn get_atoms<'a>(&self, structure: &'a Structure) -> &'a [Atom] {
        let chain = &structure.chains[self.chain];
        &chain.atoms[chain.residues[self.residues.start].atoms.start..chain.residues[self.residues.end - 1].atoms.end]
    }

    /// Returns whether the two domains share more than half of the residues of the shorter one.
    pub(super) fn overlaps(&self, other: &Domain) -> bool {
        let (a, b) = (&self.residues, &other.residues);
        self.chain == other.chain && 2 * (a.start.max(b.start)..a.end.min(b.end)).len() > a.len().min(b.len())
    }

    pub(super) fn get_ca(&self, structure: &Structure, column: usize) -> Option<Point> {
        Some(structure.chains[self.chain].residues[self.columns[column]?].ca)
    }
}

/// Returns every domain that aligns to one of `roles`, in file order. T-cell receptor domains are included.
pub fn find_domains(structure: &Structure, roles: &[ChainType]) -> Vec<Domain> {
    find_profile_domains(structure, &roles.iter().map(|&role| (role, Profile::for_role(role))).collect::<Vec<_>>())
}

/// Returns every domain that aligns to one of `profiles`, in file order.
pub(super) fn find_profile_domains(structure: &Structure, profiles: &[(ChainType, &Profile)]) -> Vec<Domain> {
    // Large structures consist mostly of copies of a few sequences, so alignments are cached.
    let mut domains_by_sequence: HashMap<Vec<u8>, Vec<Domain>> = HashMap::new();
    let mut all_domains = Vec::new();
    for (index, chain) in structure.chains.iter().enumerate() {
        let sequence = chain.residues.iter().map(|residue| residue.letter).collect();
        let found = domains_by_sequence
            .entry(sequence)
            .or_insert_with_key(|sequence| find_sequence_domains(sequence, profiles));
        all_domains.extend(found.iter().map(|domain| Domain { chain: index, ..domain.clone() }));
    }
    all_domains
}

/// Finds the best domain in `sequence`, then searches the segments on both sides of it, as an scFv requires.
fn find_sequence_domains(sequence: &[u8], profiles: &[(ChainType, &Profile)]) -> Vec<Domain> {
    /// An upper bound, in residues. Searching windows of twice this length keeps the time linear when a program has
    /// joined hundreds of chains into one.
    const MAX_DOMAIN_LENGTH: usize = 400;
    let mut found = Vec::new();
    let mut segments = Vec::from([Range { start: 0, end: sequence.len() }]);
    while let Some(segment) = segments.pop() {
        let window = segment.start..segment.end.min(segment.start + 2 * MAX_DOMAIN_LENGTH);
        if window.len() < MIN_DOMAIN_LENGTH {
            continue;
        }
        let is_complete =
            |domain: &Domain| window.end == segment.end || domain.residues.end + MAX_DOMAIN_LENGTH / 2 < window.end;
        match find_best_domain(sequence, window.clone(), profiles) {
            Some(domain) if is_complete(&domain) => {
                segments.extend([segment.start..domain.residues.start, domain.residues.end..segment.end]);
                found.push(domain);
            }
            // The window may have truncated this domain, so search again from just before it.
            Some(domain) => {
                let split_index = domain.residues.start.saturating_sub(MIN_DOMAIN_LENGTH).max(window.start + 1);
                segments.extend([segment.start..split_index, split_index..segment.end]);
            }
            None if window.end < segment.end => segments.push(window.start + MAX_DOMAIN_LENGTH..segment.end),
            None => {}
        }
    }
    found.sort_by_key(|domain| domain.residues.start);
    found
}

fn find_best_domain(sequence: &[u8], window: Range<usize>, profiles: &[(ChainType, &Profile)]) -> Option<Domain> {
    let aligned = profiles.iter().map(|entry| (entry, entry.1.align(&sequence[window.clone()])));
    let (&(role, profile), Alignment { score, pairs }) = aligned.max_by(|a, b| a.1.score.total_cmp(&b.1.score))?;
    let residues = window.start + pairs.first()?.1..window.start + pairs.last()?.1 + 1;
    let mut columns = vec![None; profile.columns.len()];
    for (column, residue) in pairs {
        columns[column] = Some(window.start + residue);
    }
    (score >= MIN_DOMAIN_SCORE).then_some(Domain { chain_type: role, chain: 0, residues, score, columns })
}
