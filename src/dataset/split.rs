//! Assigns systems to the training, validation and test splits in the ratio 70:15:15, as in the CrAI paper.

use std::collections::{BTreeMap, HashMap};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::format::Split;
use super::system::{IncludedSystem, SplitMethod};
use crate::geometry::Kind;
use crate::schema::input::Source;

/// The fraction of the systems in the validation split, and in the test split.
const HELD_OUT_FRACTION: f64 = 0.15;

/// Returns the split of each system. Related systems stay together, in any split that a manifest gives one of them.
pub(super) fn assign_splits(systems: &[IncludedSystem], method: SplitMethod, seed: u64) -> Vec<Split> {
    let mut splits = vec![Split::Train; systems.len()];
    let mut strata: BTreeMap<bool, Vec<Vec<usize>>> = BTreeMap::new();
    for group in group_related_systems(systems) {
        let has_fv = |&i: &usize| systems[i].record.antibodies.iter().any(|antibody| antibody.kind == Kind::Fv);
        match group.iter().filter_map(|&i| systems[i].system.split).max() {
            Some(group_split) => group.iter().for_each(|&i| splits[i] = systems[i].system.split.unwrap_or(group_split)),
            None => strata.entry(method == SplitMethod::Random && group.iter().any(has_fv)).or_default().push(group),
        }
    }
    let mut last_training_group = None;
    for mut groups in strata.into_values() {
        groups.sort_by_cached_key(|group| {
            let earliest_date = group.iter().filter_map(|&i| systems[i].system.date).min();
            let hash = xxh3_64_with_seed(systems[group[0]].system.entry.id.as_bytes(), seed);
            (earliest_date.filter(|_| method == SplitMethod::Date), hash)
        });
        let total_count: usize = groups.iter().map(Vec::len).sum();
        let held_out_count = (HELD_OUT_FRACTION * total_count as f64).round() as usize;
        let boundaries = [total_count - 2 * held_out_count, total_count - held_out_count];
        let mut assigned_count = 0;
        for group in groups {
            let split = Split::ALL[boundaries.partition_point(|&boundary| boundary <= assigned_count)];
            group.iter().for_each(|&i| splits[i] = split);
            assigned_count += group.len();
            if split == Split::Train {
                last_training_group = Some(group);
            }
        }
    }
    // Training needs at least one validation system.
    let training_count = splits.iter().filter(|&&split| split == Split::Train).count();
    if let Some(group) = last_training_group
        && group.len() < training_count
        && !splits.contains(&Split::Validation)
    {
        group.iter().for_each(|&i| splits[i] = Split::Validation);
    }
    splits
}

/// Returns the connected components of the systems, where a shared map or structure is an edge.
fn group_related_systems(systems: &[IncludedSystem]) -> Vec<Vec<usize>> {
    let mut roots: Vec<usize> = (0..systems.len()).collect();
    let mut first_index_by_source = HashMap::new();
    for (index, IncludedSystem { system, .. }) in systems.iter().enumerate() {
        // This form omits signatures, so two signed URLs of one file are equal.
        let structures = system.entry.structures.iter().map(Source::to_format_1_string);
        for source in structures.chain([system.entry.map.to_format_1_string()]) {
            let (old_root, new_root) = (roots[index], roots[*first_index_by_source.entry(source).or_insert(index)]);
            if old_root != new_root {
                roots.iter_mut().filter(|root| **root == old_root).for_each(|root| *root = new_root);
            }
        }
    }
    let mut groups: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    roots.into_iter().enumerate().for_each(|(index, root)| groups.entry(root).or_default().push(index));
    groups.into_values().collect()
}
