//! Compares every two antibodies that share an antigen.
//!
//! An antibody is *transferred* to another entry by superposing its binding site on each copy of that site there. Each
//! direction tests one observed conformation of the antigen, and a pair overlaps only as far as it does in both.

use std::collections::{BTreeSet, HashMap};

use rayon::prelude::*;

use super::envelope::Envelope;
use super::epitopes::{Antibody, Binder, Chain, Entry, Site};
use crate::error::{LimitExceeded, Result, ensure};
use crate::geometry::superpose::{PointPair, superpose_inliers, superpose_pairs};
use crate::geometry::{Kind, Pose, Vector};
use crate::schema::competition::PairMeasures;
use crate::template::TemplateSet;

/// The number of pairs that are compared, which takes about 4 GB of memory. It allows 7,000 antibodies on one antigen.
const MAX_PAIR_COUNT: u64 = 25_000_000;
/// Two antibodies compete from this overlap. It was calibrated against all-atom clashes in training entries.
const MIN_COMPETING_OVERLAP: f32 = 0.01;
/// They also compete if they share this fraction of an epitope, as on a peptide that each binds in another conformation.
const MIN_COMPETING_SHARED_EPITOPE: f32 = 0.5;
const MIN_SUPERPOSED_COUNT: usize = 8;
/// A superposition with a larger RMSD is repeated without its outliers.
const OUTLIER_RMSD_ANGSTROM: f64 = 1.5;
/// A site with a larger RMSD has another conformation, to which the antibody's pose does not apply.
const MAX_SITE_RMSD_ANGSTROM: f64 = 3.0;

/// The comparison of two antibodies.
pub struct Pair {
    /// Their ascending indices into the list of binders.
    pub binders: [u32; 2],
    /// The index of the antigen.
    pub antigen: u32,
    /// The result.
    pub measures: PairMeasures,
}

/// An antibody's pose on one chain of another entry.
struct Transfer {
    pose: Pose,
    rmsd: f32,
    antigen: usize,
    chain: usize,
}

/// The relation of a transferred antibody to one of that entry's own.
#[derive(Clone, Copy)]
struct Relation {
    overlap: f32,
    angle: f32,
    rmsd: f32,
    antigen: usize,
}

/// The binders of one entry, with the index of the first.
type BinderGroup<'a> = (usize, &'a [Binder<'a>]);

/// Returns the pairs of `binders` that bind one antigen, or overlap on adjacent subunits. Fails if there are too many.
pub fn compare_binders(binders: &[Binder]) -> Result<Vec<Pair>> {
    check_pair_count(binders)?;
    let mut envelopes = HashMap::new();
    for Binder { antibody, .. } in binders {
        envelopes.entry(antibody.kind).or_insert_with(|| {
            Envelope::new(
                TemplateSet::bundled().get_template(antibody.kind).backbone.iter().flat_map(|residue| residue.atoms),
            )
        });
    }
    let (mut groups, mut groups_by_antigen) = (Vec::<BinderGroup>::new(), HashMap::<usize, Vec<usize>>::new());
    for members in binders.chunk_by(|a, b| std::ptr::eq(a.entry, b.entry)) {
        iter_antigens(members[0].entry)
            .for_each(|antigen| groups_by_antigen.entry(antigen).or_default().push(groups.len()));
        groups.push((groups.last().map_or(0, |(start, members)| start + members.len()), members));
    }
    let compare_with_later_groups = |(index, group): (usize, &BinderGroup)| {
        let related = iter_antigens(group.1[0].entry).flat_map(|antigen| &groups_by_antigen[&antigen]);
        let mut others: Vec<usize> = related.copied().filter(|&other| other >= index).collect();
        others.sort_unstable();
        others.dedup();
        let mut pairs: Vec<Pair> =
            others.into_iter().flat_map(|other| compare_groups(*group, groups[other], &envelopes)).collect();
        pairs.sort_unstable_by_key(|pair| pair.binders);
        pairs
    };
    // The work decreases with the index, so each group is a task of its own.
    Ok(groups.par_iter().enumerate().with_max_len(1).flat_map_iter(compare_with_later_groups).collect())
}

fn check_pair_count(binders: &[Binder]) -> Result<()> {
    let mut counts: HashMap<usize, u64> = HashMap::new();
    binders.iter().for_each(|binder| *counts.entry(binder.antibody.sites[0].antigen).or_default() += 1);
    let actual = counts.values().map(|count| count * (count - 1) / 2).sum();
    let subject = "the number of pairs of antibodies on one antigen";
    ensure!(actual <= MAX_PAIR_COUNT, InvalidArgument, LimitExceeded { subject, limit: MAX_PAIR_COUNT, actual });
    Ok(())
}

/// Iterates over the distinct antigens of the chains of `entry`.
fn iter_antigens(entry: &Entry) -> impl Iterator<Item = usize> {
    let antigens = entry.chains.iter().filter_map(|chain| Some(chain.membership.as_ref()?.group));
    antigens.collect::<BTreeSet<usize>>().into_iter()
}

fn compare_groups(first: BinderGroup, second: BinderGroup, envelopes: &HashMap<Kind, Envelope>) -> Vec<Pair> {
    let [first_transfers, second_transfers] = [(first.1, second.1), (second.1, first.1)].map(|(sources, targets)| {
        sources.iter().map(|source| transfer_antibody(source.antibody, targets[0].entry)).collect::<Vec<_>>()
    });
    let mut pairs = Vec::new();
    for ((index_a, Binder { antibody: a, .. }), transfers_a) in (first.0..).zip(first.1).zip(&first_transfers) {
        let later = (second.0..).zip(second.1).zip(&second_transfers).filter(|((index_b, _), _)| *index_b > index_a);
        for ((index_b, Binder { antibody: b, .. }), transfers_b) in later {
            let relations =
                [relate_transfers(a, transfers_a, b, envelopes), relate_transfers(b, transfers_b, a, envelopes)];
            let relation = relations
                .into_iter()
                .flatten()
                .min_by(|a, b| a.overlap.total_cmp(&b.overlap).then(a.rmsd.total_cmp(&b.rmsd)));
            let mut antigens = a.sites.iter().map(|site| site.antigen);
            let common_antigen = antigens.find(|&antigen| b.sites.iter().any(|site| site.antigen == antigen));
            let blocking = relation.filter(|relation| relation.overlap >= MIN_COMPETING_OVERLAP);
            let Some(antigen) = common_antigen.or(blocking.map(|relation| relation.antigen)) else { continue };
            let shared_epitope = compute_shared_fraction(&a.epitope, &b.epitope);
            let competes = blocking.is_some() || shared_epitope >= MIN_COMPETING_SHARED_EPITOPE;
            let measures = PairMeasures {
                competes: (competes || relation.is_some()).then_some(competes),
                steric_overlap: relation.map(|relation| round_to_steps(relation.overlap, 1000.0)),
                shared_epitope: round_to_steps(shared_epitope, 1000.0),
                approach_angle: relation.map(|relation| round_to_steps(relation.angle, 10.0)),
                site_rmsd: relation.map(|relation| round_to_steps(relation.rmsd, 100.0)),
            };
            pairs.push(Pair { binders: [index_a as u32, index_b as u32], antigen: antigen as u32, measures });
        }
    }
    pairs
}

/// Rounds away digits that have no meaning and would not compress.
fn round_to_steps(value: f32, steps_per_unit: f32) -> f32 {
    (value * steps_per_unit).round() / steps_per_unit
}

/// Returns the poses of `antibody` on every copy of its sites in `target`.
fn transfer_antibody(antibody: &Antibody, target: &Entry) -> Vec<Transfer> {
    let (mut transfers, mut pairs) = (Vec::new(), Vec::new());
    for site in &antibody.sites {
        for (index, chain) in target.chains.iter().enumerate() {
            let fit = superpose_site(site, chain, &mut pairs);
            transfers.extend(fit.map(|(pose, rmsd)| Transfer {
                pose,
                rmsd: rmsd as f32,
                antigen: site.antigen,
                chain: index,
            }));
        }
    }
    transfers
}

/// Returns the transform and RMSD, unless `chain` lacks half of `site` or has another conformation. `pairs` is a buffer.
fn superpose_site(site: &Site, chain: &Chain, pairs: &mut Vec<PointPair>) -> Option<(Pose, f64)> {
    let membership = chain.membership.as_ref().filter(|membership| membership.group == site.antigen)?;
    pairs.clear();
    pairs.extend(site.residues.iter().filter_map(|&(column, position)| {
        Some((position, chain.row.get_ca_position(membership.residue_indices[column as usize]? as usize)))
    }));
    if pairs.len() < MIN_SUPERPOSED_COUNT.max(site.residues.len() / 2) {
        return None;
    }
    let pose = superpose_pairs(pairs);
    let (rotation, translation) = (pose.rotation.to_rotation_matrix(), pose.translation.vector);
    let errors = pairs.iter().map(|(source, target)| (rotation * source + translation - target).norm_squared());
    let rmsd = (errors.sum::<f64>() / pairs.len() as f64).sqrt();
    let fit = if rmsd > OUTLIER_RMSD_ANGSTROM { superpose_inliers(pairs) } else { (pose, rmsd) };
    (fit.1 <= MAX_SITE_RMSD_ANGSTROM).then_some(fit)
}

/// Returns the relation to `target` of the one of `transfers` that overlaps it most. If none does, that is the one on the
/// same protomer, or else the nearest.
fn relate_transfers(
    source: &Antibody,
    transfers: &[Transfer],
    target: &Antibody,
    envelopes: &HashMap<Kind, Envelope>,
) -> Option<Relation> {
    let (source_envelope, target_envelope) = (&envelopes[&source.kind], &envelopes[&target.kind]);
    let scored = transfers.iter().map(|transfer| {
        let relative_pose = target.pose.inv_mul(&transfer.pose);
        let overlap = source_envelope.compute_overlap(target_envelope, &relative_pose);
        let is_same_protomer = transfer.chain == target.sites[0].chain && transfer.antigen == source.sites[0].antigen;
        ((overlap, is_same_protomer, -relative_pose.translation.vector.norm()), relative_pose, transfer)
    });
    let ((overlap, ..), relative_pose, transfer) = scored.reduce(|a, b| if b.0 > a.0 { b } else { a })?;
    let angle = (relative_pose.rotation * Vector::z()).z.clamp(-1.0, 1.0).acos().to_degrees() as f32;
    Some(Relation { overlap, angle, rmsd: transfer.rmsd, antigen: transfer.antigen })
}

/// Returns the size of the intersection of two ascending lists, as a fraction of the shorter one's.
fn compute_shared_fraction<T: Ord>(a: &[T], b: &[T]) -> f32 {
    let shared_count = a.iter().filter(|residue| b.binary_search(residue).is_ok()).count();
    shared_count as f32 / a.len().min(b.len()).max(1) as f32
}
