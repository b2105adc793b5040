//! Epitope bins, by complete-linkage clustering of the pairs that compete.

use std::collections::HashMap;

/// Partitions the items `0..item_count` so that every two items of a cluster are one of `edges`. Edges are merged by
/// descending similarity, so similar items are also adjacent within a cluster. No two items may have several edges.
pub fn cluster_items(item_count: usize, mut edges: Vec<([u32; 2], f32)>) -> Vec<Vec<usize>> {
    edges.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    let mut clusters: Vec<Vec<usize>> = (0..item_count).map(|item| vec![item]).collect();
    let mut cluster_indices: Vec<usize> = (0..item_count).collect();
    // For each cluster, the number of edges so far to each other cluster.
    let mut edge_counts: Vec<HashMap<usize, usize>> = vec![HashMap::new(); item_count];
    for (items, _) in edges {
        let [a, b] = items.map(|item| cluster_indices[item as usize]);
        let (retained, absorbed) = (a.min(b), a.max(b));
        for (from, to) in [(a, b), (b, a)] {
            *edge_counts[from].entry(to).or_default() += 1;
        }
        if edge_counts[a][&b] < clusters[a].len() * clusters[b].len() {
            continue;
        }
        for (other, count) in std::mem::take(&mut edge_counts[absorbed]) {
            edge_counts[other].remove(&absorbed);
            if other != retained {
                *edge_counts[other].entry(retained).or_default() += count;
                *edge_counts[retained].entry(other).or_default() += count;
            }
        }
        for item in std::mem::take(&mut clusters[absorbed]) {
            cluster_indices[item] = retained;
            clusters[retained].push(item);
        }
    }
    clusters.retain(|cluster| !cluster.is_empty());
    clusters
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use rand::prelude::*;

    use super::*;

    #[test]
    fn intermediate_item_joins_the_more_similar_cluster_without_chaining() {
        assert_eq!(cluster_items(4, vec![([0, 1], 0.2), ([1, 2], 0.6)]), [vec![0], vec![1, 2], vec![3]]);
    }

    #[test]
    fn clusters_are_cliques_that_cannot_be_merged() {
        let mut rng = StdRng::seed_from_u64(4);
        for probability in [0.1, 0.5, 0.9, 1.0] {
            let pairs = (0..40).flat_map(|a| (a + 1..40).map(move |b| [a, b]));
            let pairs: Vec<[u32; 2]> = pairs.filter(|_| rng.random_bool(probability)).collect();
            let edges: Vec<([u32; 2], f32)> = pairs.into_iter().map(|pair| (pair, rng.random())).collect();
            let linked: HashSet<[usize; 2]> = edges.iter().map(|(pair, _)| pair.map(|item| item as usize)).collect();
            let is_clique =
                |items: &[usize]| items.iter().all(|&a| items.iter().all(|&b| a >= b || linked.contains(&[a, b])));
            let clusters = cluster_items(40, edges);
            let mut items = clusters.concat();
            items.sort_unstable();
            assert_eq!(items, Vec::from_iter(0..40));
            for (index, cluster) in clusters.iter().enumerate() {
                assert!(is_clique(cluster));
                assert!(!clusters[..index].iter().any(|other| is_clique(&[&cluster[..], other].concat())));
            }
        }
    }
}
