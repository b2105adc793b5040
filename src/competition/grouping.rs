//! Groups chain sequences into antigens, and gives the residues of each antigen a common index: its columns.

use std::collections::HashMap;

use rayon::prelude::*;

use super::alignment::{IndexedSequence, ResiduePair, iter_seeds};

/// The length of the words by which the antigens that a sequence may belong to are found.
const WORD_LENGTH: usize = 5;
const MAX_CANDIDATE_COUNT: usize = 4;
/// A shorter match between unrelated proteins could occur by chance in an archive.
const MIN_IDENTICAL_COUNT: usize = 8;
/// The fraction of a sequence that must be aligned. A shared tag or fusion partner alone does not reach it.
const MIN_COVERAGE: f32 = 0.5;
/// An unaligned terminus of this length gets its own columns even if the reference has another there.
const MIN_DOMAIN_LENGTH: usize = 20;

/// The sequences of one antigen.
pub struct SequenceGroup {
    /// The index of its longest sequence.
    pub representative: usize,
    /// The most common residue of each column.
    pub consensus: Vec<u8>,
}

/// The alignment of a sequence to its group.
pub struct Membership {
    /// The index of the group.
    pub group: usize,
    /// The fraction of the aligned residues that are identical to the group's reference.
    pub identity: f32,
    /// The column of each residue.
    pub columns: Vec<Option<u32>>,
    /// The residue index in each column.
    pub residue_indices: Vec<Option<u32>>,
}

/// Returns the groups of the distinct `sequences`, and the membership of each sequence that can be identified.
pub fn group_sequences(sequences: &[&[u8]], min_identity: f32) -> (Vec<SequenceGroup>, Vec<Option<Membership>>) {
    let mut order: Vec<usize> = (0..sequences.len()).collect();
    order.sort_by_key(|&index| std::cmp::Reverse(sequences[index].len()));
    let mut references: Vec<(usize, IndexedSequence)> = Vec::new();
    let mut groups_by_word: HashMap<[u8; WORD_LENGTH], Vec<usize>> = HashMap::new();
    let mut group_indices = vec![0; sequences.len()];
    for index in order {
        let sequence = sequences[index];
        let found = list_candidates(sequence, &groups_by_word).into_iter().find_map(|group| {
            let pairs = references[group].1.align_query(sequence);
            let identity = compute_identity(sequence, &references[group].1.letters, &pairs)?;
            (identity >= min_identity && pairs.len() as f32 >= MIN_COVERAGE * sequence.len() as f32)
                .then_some((group, pairs))
        });
        let group = found.as_ref().map_or(references.len(), |(group, _)| *group);
        group_indices[index] = group;
        let letters = match found {
            Some((_, pairs)) => insert_columns(&references[group].1.letters, sequence, &pairs),
            None => {
                references.push((index, IndexedSequence::new(Vec::new())));
                sequence.to_vec()
            }
        };
        if letters.len() > references[group].1.letters.len() {
            for (_, word) in iter_seeds(&letters) {
                let groups = groups_by_word.entry(word).or_default();
                if !groups.contains(&group) {
                    groups.push(group);
                }
            }
            references[group].1 = IndexedSequence::new(letters);
        }
    }

    // Columns have moved while the references grew, so every sequence is aligned again.
    let align_member = |(sequence, &group): (&&[u8], &usize)| {
        let reference = &references[group].1;
        let pairs = reference.align_query(sequence);
        let identity = compute_identity(sequence, &reference.letters, &pairs)?;
        let (mut columns, mut residue_indices) = (vec![None; sequence.len()], vec![None; reference.letters.len()]);
        for (index, column) in pairs {
            (columns[index], residue_indices[column]) = (Some(column as u32), Some(index as u32));
        }
        Some(Membership { group, identity, columns, residue_indices })
    };
    let memberships: Vec<_> = sequences.par_iter().zip(&group_indices).map(align_member).collect();
    let mut members = vec![Vec::new(); references.len()];
    for (sequence, membership) in sequences.iter().zip(&memberships) {
        membership.iter().for_each(|membership| members[membership.group].push((*sequence, membership)));
    }
    let groups = references.iter().zip(members).map(|((representative, reference), members)| SequenceGroup {
        representative: *representative,
        consensus: compute_consensus(&reference.letters, &members),
    });
    (groups.collect(), memberships)
}

/// Returns the groups that share the most words with `sequence`, best first.
fn list_candidates(sequence: &[u8], groups_by_word: &HashMap<[u8; WORD_LENGTH], Vec<usize>>) -> Vec<usize> {
    let mut hits: Vec<usize> =
        iter_seeds(sequence).filter_map(|(_, word)| groups_by_word.get(&word)).flatten().copied().collect();
    hits.sort_unstable();
    let mut runs: Vec<&[usize]> = hits.chunk_by(|a, b| a == b).collect();
    runs.sort_by_key(|run| std::cmp::Reverse(run.len()));
    runs.iter().take(MAX_CANDIDATE_COUNT).map(|run| run[0]).collect()
}

/// Returns the identity over the `pairs` of known residues, or `None` if too few are identical.
fn compute_identity(sequence: &[u8], reference: &[u8], pairs: &[ResiduePair]) -> Option<f32> {
    let known = pairs.iter().map(|&(a, b)| [sequence[a], reference[b]]).filter(|letters| !letters.contains(&b'X'));
    let identical_count = known.clone().filter(|[a, b]| a == b).count();
    (identical_count >= MIN_IDENTICAL_COUNT).then(|| identical_count as f32 / known.count() as f32)
}

/// Returns `reference` with the loops, termini and domains that only `sequence` has.
fn insert_columns(reference: &[u8], sequence: &[u8], pairs: &[ResiduePair]) -> Vec<u8> {
    let (mut letters, mut start) = (Vec::with_capacity(reference.len()), (0, 0));
    for &(index, column) in pairs.iter().chain([&(sequence.len(), reference.len())]) {
        letters.extend(&reference[start.1..column]);
        if column == start.1 || index - start.0 >= MIN_DOMAIN_LENGTH {
            letters.extend(&sequence[start.0..index]);
        }
        letters.extend(reference.get(column));
        start = (index + 1, column + 1);
    }
    letters
}

fn compute_consensus(reference: &[u8], members: &[(&[u8], &Membership)]) -> Vec<u8> {
    let select_letter = |(column, &reference_letter): (usize, &u8)| {
        let indices = members.iter().filter_map(|(sequence, member)| Some((sequence, member.residue_indices[column]?)));
        let mut letters: Vec<u8> = indices.map(|(sequence, index)| sequence[index as usize]).collect();
        letters.sort_unstable();
        let longest_run = letters.chunk_by(|a, b| a == b).max_by_key(|run| (run.len(), run[0] == reference_letter));
        longest_run.map_or(reference_letter, |run| run[0])
    };
    reference.iter().enumerate().map(select_letter).collect()
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::super::alignment::tests::generate_sequence;
    use super::*;

    #[test]
    fn constructs_and_mutants_share_columns_and_other_proteins_do_not() {
        let mut rng = StdRng::seed_from_u64(3);
        let [protein, other, fusion_partner] = [600, 400, 100].map(|length| generate_sequence(&mut rng, length));
        let mutate_every = |step: usize, letters: &[u8]| -> Vec<u8> {
            letters.iter().enumerate().map(|(index, &letter)| if index % step == 0 { b'W' } else { letter }).collect()
        };
        let sequences = [
            // The longest model lacks the loop at 300.
            [&protein[..290], &protein[320..]].concat(),
            [&protein[200..450], &fusion_partner].concat(),
            [b"HHHHHH", &mutate_every(12, &protein[250..400])[..]].concat(),
            protein[295..310].to_vec(),
            [&other[..], &fusion_partner].concat(),
            // A homologue with a conserved core and a divergent loop of another length.
            [&protein[..100], &generate_sequence(&mut rng, 88)[..], &protein[190..290]].concat(),
            vec![b'A'; 200],
            vec![b'X'; 200],
        ];
        let (_, memberships) = group_sequences(&sequences.each_ref().map(Vec::as_slice), 0.8);
        let is_same_group = |member: &Membership| member.group == memberships[0].as_ref().unwrap().group;
        let actual: Vec<Option<bool>> = memberships.iter().map(|member| member.as_ref().map(is_same_group)).collect();
        assert_eq!(actual, [Some(true), Some(true), Some(true), Some(true), Some(false), Some(false), None, None]);
        let get_column =
            |sequence: usize, index: usize| memberships[sequence].as_ref().unwrap().columns[index].unwrap();
        assert_eq!([get_column(1, 100), get_column(2, 56), get_column(3, 5)], [300; 3]);
        assert_eq!([get_column(0, 320), get_column(1, 150), get_column(2, 106)], [350; 3]);
    }
}
