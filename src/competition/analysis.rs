//! The pairs and bins of a set of epitopes, and their tables.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::binning::cluster_items;
use super::epitopes::{Binder, EpitopeSet};
use super::pairs::{Pair, compare_binders};
use crate::error::Result;
use crate::schema::competition::{BinRow, CompetitionRow, PairMeasures};
use crate::store::ResultStore;

/// Which antibodies of an [`EpitopeSet`] compete.
pub struct Competition<'a> {
    /// The antibodies that have a binding site, by entry and rank.
    pub binders: Vec<Binder<'a>>,
    /// The compared pairs, in ascending order.
    pub pairs: Vec<Pair>,
    /// The indices into `binders` of each bin, with similar antibodies adjacent. Bin 1 is the largest on the antigen
    /// with the most antibodies.
    pub bins: Vec<Vec<usize>>,
}

/// The result of [`update_competition`].
pub struct CompetitionSummary {
    /// The rows of `bins`.
    pub bins: Vec<BinRow>,
    /// The number of rows of `competition`.
    pub pair_count: usize,
    /// The number of those that compete.
    pub competing_count: usize,
    /// The number of detections that have no bin, because they bind no protein of known sequence.
    pub unbinned_count: usize,
}

impl<'a> Competition<'a> {
    /// Compares the antibodies of `set`. Fails if there are too many pairs.
    pub fn new(set: &'a EpitopeSet) -> Result<Competition<'a>> {
        let binders: Vec<Binder> = set.iter_antibodies().filter(|binder| !binder.antibody.sites.is_empty()).collect();
        let pairs = compare_binders(&binders)?;
        let edges = pairs.iter().filter(|pair| pair.measures.competes == Some(true)).map(
            |Pair { binders, measures, .. }| {
                (*binders, measures.steric_overlap.unwrap_or(0.0) + measures.shared_epitope)
            },
        );
        let mut bins = cluster_items(binders.len(), edges.collect());
        let get_antigen = |index: usize| binders[index].antibody.sites[0].antigen;
        let mut counts: HashMap<usize, usize> = HashMap::new();
        (0..binders.len()).for_each(|index| *counts.entry(get_antigen(index)).or_default() += 1);
        bins.sort_by_cached_key(|bin| {
            let antigen_key = bin.iter().map(|&index| (Reverse(counts[&get_antigen(index)]), get_antigen(index))).min();
            (antigen_key, Reverse(bin.len()))
        });
        Ok(Competition { binders, pairs, bins })
    }

    /// Returns the comparison of the binders with indices `a` and `b`, if they were compared.
    pub fn find_measures(&self, a: usize, b: usize) -> Option<&PairMeasures> {
        let key = [a.min(b) as u32, a.max(b) as u32];
        Some(&self.pairs[self.pairs.binary_search_by_key(&key, |pair| pair.binders).ok()?].measures)
    }

    /// Returns the number of each binder's bin, from 1.
    pub fn list_bin_numbers(&self) -> Vec<u32> {
        let mut numbers = vec![0; self.binders.len()];
        for (bin, number) in self.bins.iter().zip(1..) {
            bin.iter().for_each(|&index| numbers[index] = number);
        }
        numbers
    }
}

/// Computes `competition` and `bins` from the other tables of `store`. Chains of at least `min_identity` are one antigen.
pub fn update_competition(store: &ResultStore, min_identity: f32) -> Result<CompetitionSummary> {
    let (digest, set) = store.read_snapshot(|snapshot| {
        Ok((snapshot.compute_results_digest()?, EpitopeSet::read(snapshot, min_identity)?))
    })?;
    let competition = Competition::new(&set)?;
    let create_bin_row = |(Binder { entry, antibody }, bin): (&Binder, u32)| {
        let (site, id) = (&antibody.sites[0], entry.id.to_string());
        let chain = &entry.chains[site.chain];
        let identity = chain.membership.as_ref().expect("the chain of a site has an antigen").identity;
        let antigen = set.antigens[site.antigen].name.to_string();
        BinRow { id, rank: antibody.rank, bin, antigen, chain: chain.row.chain.clone(), identity }
    };
    let bins: Vec<BinRow> =
        competition.binders.iter().zip(competition.list_bin_numbers()).map(create_bin_row).collect();
    let create_pair_row = |Pair { binders, antigen, measures }| {
        let [a, b] = binders.map(|index| competition.binders[index as usize]);
        let (id_a, rank_a, id_b, rank_b) = (a.entry.id.clone(), a.antibody.rank, b.entry.id.clone(), b.antibody.rank);
        CompetitionRow { antigen: set.antigens[antigen as usize].name.clone(), id_a, rank_a, id_b, rank_b, measures }
    };
    let pairs: Vec<CompetitionRow> = competition.pairs.into_iter().map(create_pair_row).collect();
    store.replace_competition(&pairs, &bins, digest, min_identity)?;
    Ok(CompetitionSummary {
        pair_count: pairs.len(),
        competing_count: pairs.iter().filter(|row| row.measures.competes == Some(true)).count(),
        unbinned_count: set.eligible_count - bins.len(),
        bins,
    })
}
