//! The Hungarian algorithm, by shortest augmenting paths.

/// Returns `min(row_count, column_count)` pairs of a row and a column with the minimum total `cost`, ordered by row.
/// All costs must be finite.
pub fn solve_assignment(
    row_count: usize,
    column_count: usize,
    cost: impl Fn(usize, usize) -> f64,
) -> Vec<(usize, usize)> {
    let mut pairs = if row_count <= column_count {
        assign_all_rows(row_count, column_count, cost)
    } else {
        assign_all_rows(column_count, row_count, |column, row| cost(row, column))
            .into_iter()
            .map(|(c, r)| (r, c))
            .collect()
    };
    pairs.sort_unstable();
    pairs
}

fn assign_all_rows(row_count: usize, column_count: usize, cost: impl Fn(usize, usize) -> f64) -> Vec<(usize, usize)> {
    // Invariant: cost − row potential − column potential is non-negative, and zero for assigned pairs.
    let (mut row_potential, mut column_potential) = (vec![0.0; row_count], vec![0.0; column_count]);
    let mut assigned_rows: Vec<Option<usize>> = vec![None; column_count];
    for new_row in 0..row_count {
        let mut distance = vec![f64::INFINITY; column_count];
        let mut previous: Vec<Option<usize>> = vec![None; column_count];
        let mut unvisited: Vec<usize> = (0..column_count).collect();
        let mut visited = Vec::new();
        let (mut row, mut via_column, mut path_length) = (new_row, None, 0.0);
        let free = loop {
            for &column in &unvisited {
                let via_row = path_length + cost(row, column) - row_potential[row] - column_potential[column];
                if via_row < distance[column] {
                    (distance[column], previous[column]) = (via_row, via_column);
                }
            }
            // Ties prefer an unassigned column, which ends the search.
            let compare_columns = |&a: &usize, &b: &usize| {
                distance[unvisited[a]]
                    .total_cmp(&distance[unvisited[b]])
                    .then(assigned_rows[unvisited[a]].is_some().cmp(&assigned_rows[unvisited[b]].is_some()))
            };
            let column = unvisited.swap_remove(
                (0..unvisited.len()).min_by(compare_columns).expect("there are more columns than assigned rows"),
            );
            path_length = distance[column];
            let Some(assigned_row) = assigned_rows[column] else { break column };
            visited.push((assigned_row, column));
            (row, via_column) = (assigned_row, Some(column));
        };
        row_potential[new_row] += path_length;
        for (row, column) in visited {
            row_potential[row] += path_length - distance[column];
            column_potential[column] -= path_length - distance[column];
        }
        let mut column = free;
        while let Some(previous_column) = previous[column] {
            assigned_rows[column] = assigned_rows[previous_column];
            column = previous_column;
        }
        assigned_rows[column] = Some(new_row);
    }
    assigned_rows.into_iter().enumerate().filter_map(|(column, row)| Some((row?, column))).collect()
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    fn find_min_cost_by_brute_force(costs: &[Vec<f64>], free: u32, skippable_count: usize) -> f64 {
        let Some((row, rest)) = costs.split_first() else { return 0.0 };
        let assigned_costs = (0..row.len())
            .filter(|c| free >> c & 1 == 1)
            .map(|c| row[c] + find_min_cost_by_brute_force(rest, free ^ 1 << c, skippable_count));
        assigned_costs
            .chain(skippable_count.checked_sub(1).map(|remaining| find_min_cost_by_brute_force(rest, free, remaining)))
            .fold(f64::INFINITY, f64::min)
    }

    #[test]
    fn assignment_cost_matches_brute_force() {
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..500 {
            let (row_count, column_count) = (rng.random_range(0..6), rng.random_range(0..6));
            let costs: Vec<Vec<f64>> =
                (0..row_count).map(|_| (0..column_count).map(|_| rng.random_range(0..8).into()).collect()).collect();
            let pairs = solve_assignment(row_count, column_count, |r, c| costs[r][c]);
            assert_eq!(pairs.len(), row_count.min(column_count));
            let total: f64 = pairs.iter().map(|&(r, c)| costs[r][c]).sum();
            assert_eq!(
                total,
                find_min_cost_by_brute_force(&costs, u32::MAX, row_count.saturating_sub(column_count)),
                "{costs:?}"
            );
        }
    }
}
