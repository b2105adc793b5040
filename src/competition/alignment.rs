//! Alignment of nearly identical protein sequences, by chaining their exact matches.
//!
//! Modelled sequences lack whole loops and domains, so a gap costs the same at any length. The time is nearly linear in
//! the length, which matters because an archive has thousands of different models of one antigen.

use std::collections::HashMap;
use std::ops::Range;

const SEED_LENGTH: usize = 4;
/// A seed that is more frequent in the reference does not locate a residue.
const MAX_SEED_OCCURRENCE_COUNT: usize = 32;
/// The number of earlier segments that a segment may follow, which bounds the time for repetitive sequences.
const MAX_PREDECESSOR_COUNT: usize = 512;
/// In identical residues. It exceeds the length of a chance match, so that none is chained by itself.
const GAP_PENALTY: i32 = 6;
/// Residues beyond the outermost matches are paired if one sequence has at most this many. More are another domain.
const MAX_UNANCHORED_LENGTH: usize = 12;

/// The index of a query residue, and that of the reference residue that it is aligned to.
pub type ResiduePair = (usize, usize);

/// A reference sequence with the positions of its seeds.
pub struct IndexedSequence {
    pub letters: Vec<u8>,
    seed_positions: HashMap<[u8; SEED_LENGTH], Vec<usize>>,
}

/// An exact match.
#[derive(Clone, Copy)]
struct Segment {
    query_start: usize,
    reference_start: usize,
    length: usize,
}

impl Segment {
    fn get_end(&self) -> ResiduePair {
        (self.query_start + self.length, self.reference_start + self.length)
    }

    /// Returns the part of this segment that follows `previous` in both sequences.
    fn trim_after(&self, previous: &Segment) -> Option<Segment> {
        let (query_end, reference_end) = previous.get_end();
        let offset = query_end.saturating_sub(self.query_start).max(reference_end.saturating_sub(self.reference_start));
        let (query_start, reference_start) = (self.query_start + offset, self.reference_start + offset);
        (offset < self.length).then(|| Segment { query_start, reference_start, length: self.length - offset })
    }
}

/// Iterates over the words of `N` letters with their positions. It omits those of unknown residues and of poly-Ala traces.
pub fn iter_seeds<const N: usize>(sequence: &[u8]) -> impl Iterator<Item = (usize, [u8; N])> {
    let is_informative = |word: &[u8; N]| !word.contains(&b'X') && !word.iter().all(|letter| b"AG".contains(letter));
    sequence.array_windows().copied().enumerate().filter(move |(_, word)| is_informative(word))
}

impl IndexedSequence {
    pub fn new(letters: Vec<u8>) -> IndexedSequence {
        let mut seed_positions: HashMap<_, Vec<usize>> = HashMap::new();
        iter_seeds(&letters).for_each(|(position, seed)| seed_positions.entry(seed).or_default().push(position));
        seed_positions.retain(|_, positions| positions.len() <= MAX_SEED_OCCURRENCE_COUNT);
        IndexedSequence { letters, seed_positions }
    }

    /// Returns the aligned residues, ascending in both sequences.
    pub fn align_query(&self, query: &[u8]) -> Vec<ResiduePair> {
        let segments = chain_segments(&self.find_segments(query));
        let Some(first) = segments.first() else { return Vec::new() };
        let get_flank_length = |query_length: usize, reference_length: usize| {
            Some(query_length.min(reference_length)).filter(|&length| length <= MAX_UNANCHORED_LENGTH).unwrap_or(0)
        };
        let flank_length = get_flank_length(first.query_start, first.reference_start);
        let mut end = (first.query_start - flank_length, first.reference_start - flank_length);
        let mut pairs = Vec::with_capacity(query.len());
        for segment in &segments {
            self.pair_gap(query, end.0..segment.query_start, end.1..segment.reference_start, &mut pairs);
            pairs.extend((segment.query_start..).zip(segment.reference_start..).take(segment.length));
            end = segment.get_end();
        }
        let flank_length = get_flank_length(query.len() - end.0, self.letters.len() - end.1);
        pairs.extend((end.0..).zip(end.1..).take(flank_length));
        pairs
    }

    /// Returns the maximal exact matches, ordered by their start in `query`.
    fn find_segments(&self, query: &[u8]) -> Vec<Segment> {
        let mut segments = Vec::new();
        // The end in `query` of the latest segment on each diagonal.
        let mut query_ends = vec![0; query.len() + self.letters.len()];
        for (query_start, seed) in iter_seeds(query) {
            for &reference_start in self.seed_positions.get(&seed).into_iter().flatten() {
                let query_end = &mut query_ends[query.len() + reference_start - query_start];
                if query_start >= *query_end {
                    let letters = query[query_start..].iter().zip(&self.letters[reference_start..]);
                    let length = letters.take_while(|(a, b)| a == b).count();
                    segments.push(Segment { query_start, reference_start, length });
                    *query_end = query_start + length;
                }
            }
        }
        segments
    }

    /// Pairs the residues between two segments, with one gap at the position that gives the most identities. A divergent
    /// region is thereby counted against the identity.
    fn pair_gap(&self, query: &[u8], from: Range<usize>, to: Range<usize>, pairs: &mut Vec<ResiduePair>) {
        let length = from.len().min(to.len());
        let leading = from.clone().zip(to.clone());
        let trailing = (from.end - length..from.end).zip(to.end - length..to.end);
        let is_identical = |(a, b): ResiduePair| i32::from(query[a] == self.letters[b]);
        let gains = leading.clone().zip(trailing.clone()).scan(0, |gain, (before_gap, after_gap)| {
            *gain += is_identical(before_gap) - is_identical(after_gap);
            Some(*gain)
        });
        let split = std::iter::once(0).chain(gains).zip(0..).max().map_or(0, |(_, split)| split);
        pairs.extend(leading.take(split).chain(trailing.skip(split)));
    }
}

/// Returns the collinear subset of `segments` with the highest score, trimmed so that they do not overlap.
fn chain_segments(segments: &[Segment]) -> Vec<Segment> {
    // For each segment: the best score of a chain that ends with it, its trimmed part, and its predecessor's index.
    let mut chains: Vec<(i32, Segment, Option<usize>)> = Vec::with_capacity(segments.len());
    for segment in segments {
        let extensions = chains.iter().enumerate().rev().take(MAX_PREDECESSOR_COUNT).filter_map(|(index, chain)| {
            let (score, previous, _) = chain;
            let trimmed = segment.trim_after(previous)?;
            let is_gapless =
                segment.query_start + previous.reference_start == segment.reference_start + previous.query_start;
            Some((score + trimmed.length as i32 - if is_gapless { 0 } else { GAP_PENALTY }, trimmed, Some(index)))
        });
        let start = (segment.length as i32, *segment, None);
        chains.push(extensions.fold(start, |best, chain| if chain.0 > best.0 { chain } else { best }));
    }
    let last_index = (0..chains.len()).rev().max_by_key(|&index| chains[index].0);
    let indices = std::iter::successors(last_index, |&index| chains[index].2);
    let mut best_chain: Vec<Segment> = indices.map(|index| chains[index].1).collect();
    best_chain.reverse();
    best_chain
}

#[cfg(test)]
pub(super) mod tests {
    use rand::prelude::*;

    use super::*;

    pub fn generate_sequence(rng: &mut StdRng, length: usize) -> Vec<u8> {
        (0..length).map(|_| *b"ACDEFGHIKLMNPQRSTVWY".choose(rng).unwrap()).collect()
    }

    #[test]
    fn alignment_recovers_residues_of_mutated_fragments_with_gaps() {
        let mut rng = StdRng::seed_from_u64(1);
        let (mut correct_count, mut total_count) = (0, 0);
        for _ in 0..100 {
            let reference = IndexedSequence::new(generate_sequence(&mut rng, 1200));
            let start = rng.random_range(0..400);
            let gaps = [start + 60..start + rng.random_range(61..100), start + 200..start + rng.random_range(201..500)];
            let expected: Vec<usize> =
                (start..start + 600).filter(|i| !gaps.iter().any(|gap| gap.contains(i))).collect();
            let mutate = |&index: &usize| if rng.random_bool(0.1) { b'W' } else { reference.letters[index] };
            let pairs = reference.align_query(&expected.iter().map(mutate).collect::<Vec<u8>>());
            assert!(pairs.is_sorted_by(|a, b| a.0 < b.0 && a.1 < b.1));
            correct_count += pairs.iter().filter(|&&(index, column)| expected[index] == column).count();
            total_count += expected.len();
        }
        assert!(correct_count as f64 > 0.985 * total_count as f64, "{correct_count} of {total_count}");
    }

    #[test]
    fn alignment_of_repetitive_sequences_is_ascending_and_in_range() {
        let mut rng = StdRng::seed_from_u64(2);
        for _ in 0..500 {
            let [query, letters] = [(); 2].map(|()| {
                (0..rng.random_range(0..80)).map(|_| *b"NNPPAX".choose(&mut rng).unwrap()).collect::<Vec<u8>>()
            });
            let pairs = IndexedSequence::new(letters.clone()).align_query(&query);
            assert!(pairs.is_sorted_by(|a, b| a.0 < b.0 && a.1 < b.1));
            assert!(pairs.iter().all(|&(a, b)| a < query.len() && b < letters.len()));
        }
    }
}
