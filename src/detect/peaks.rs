//! Peak finding and non-maximum suppression on an occupancy grid.

use super::settings::Suppression;
use crate::geometry::{GridShape, Volume, compute_offset, iter_neighborhood};

/// Working memory per cell: the occupancy, the sort keys, the component labels and the peaks.
pub const BYTES_PER_CELL: u64 = 32;
/// Plain suppression excludes this many cells on each side of a peak.
const PLAIN_SUPPRESSION_RADIUS: usize = 3;

/// A local maximum of the occupancy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Peak {
    pub cell: [usize; 3],
    pub height: f32,
    /// The ranking key: the persistence, or under plain suppression the height.
    pub strength: f32,
}

/// Returns the peaks in descending order of strength. The values of `occupancy` must be between 0 and 1.
pub fn find_peaks(occupancy: &Volume, suppression: Suppression) -> Vec<Peak> {
    // Non-negative floats sort like their bit patterns. Ties go to the lower offset.
    let create_key = |(offset, value): (usize, &f32)| u64::from(!value.to_bits()) << 32 | offset as u64;
    let mut keys: Vec<u64> = occupancy.data.iter().enumerate().map(create_key).collect();
    keys.sort_unstable();
    let descending_offsets = keys.into_iter().map(|key| key as u32 as usize);
    match suppression {
        Suppression::Persistence => find_persistent_peaks(occupancy, descending_offsets),
        Suppression::Plain => find_peaks_greedily(occupancy, descending_offsets),
    }
}

/// Returns the index of the cell at `offset` in an array of the given shape.
pub fn unravel_offset([nx, ny, _]: GridShape, offset: usize) -> [usize; 3] {
    [offset % nx, offset / nx % ny, offset / (nx * ny)]
}

/// Computes the 0-dimensional persistence of the superlevel sets, by union-find with 6-connectivity. Where two
/// components merge, the one with the lower peak ends.
fn find_persistent_peaks(occupancy: &Volume, descending_offsets: impl Iterator<Item = usize>) -> Vec<Peak> {
    const UNVISITED: u32 = u32::MAX;
    let size = occupancy.size;
    let mut labels = vec![UNVISITED; occupancy.data.len()];
    // Peaks are labelled in descending order of height, so a component's root is its lowest label.
    let (mut peaks, mut parents): (Vec<Peak>, Vec<u32>) = (Vec::new(), Vec::new());
    for offset in descending_offsets {
        let (cell, level) = (unravel_offset(size, offset), occupancy.data[offset]);
        let mut label = UNVISITED;
        for (axis, stride) in [1, size[0], size[0] * size[1]].into_iter().enumerate() {
            let neighbors =
                [(cell[axis] > 0).then(|| offset - stride), (cell[axis] + 1 < size[axis]).then(|| offset + stride)];
            let neighbor_labels = neighbors.into_iter().flatten().map(|neighbor| labels[neighbor]);
            for neighbor_label in neighbor_labels.filter(|&label| label != UNVISITED) {
                let root = find_root(&mut parents, neighbor_label);
                if label != UNVISITED && label != root {
                    let lower_peak = label.max(root) as usize;
                    peaks[lower_peak].strength = peaks[lower_peak].height - level;
                    parents[lower_peak] = label.min(root);
                }
                label = label.min(root);
            }
        }
        if label == UNVISITED {
            label = peaks.len() as u32;
            parents.push(label);
            peaks.push(Peak { cell, height: level, strength: 1.0 });
        }
        labels[offset] = label;
    }
    peaks.retain(|peak| peak.strength > 0.0);
    peaks.sort_by(|a, b| b.strength.total_cmp(&a.strength));
    peaks
}

fn find_root(parents: &mut [u32], mut label: u32) -> u32 {
    while parents[label as usize] != label {
        parents[label as usize] = parents[parents[label as usize] as usize];
        label = parents[label as usize];
    }
    label
}

fn find_peaks_greedily(occupancy: &Volume, descending_offsets: impl Iterator<Item = usize>) -> Vec<Peak> {
    let size = occupancy.size;
    let mut is_suppressed = vec![false; occupancy.data.len()];
    let mut peaks = Vec::new();
    for peak_offset in descending_offsets {
        if !is_suppressed[peak_offset] {
            let (cell, height) = (unravel_offset(size, peak_offset), occupancy.data[peak_offset]);
            for neighbor in iter_neighborhood(size, cell, PLAIN_SUPPRESSION_RADIUS) {
                is_suppressed[compute_offset(size, neighbor)] = true;
            }
            peaks.push(Peak { cell, height, strength: height });
        }
    }
    peaks
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::geometry::iter_indices;

    /// Returns the highest level at which a 6-connected path leads from `start` to a higher cell, by relaxation.
    fn compute_saddle_height(occupancy: &Volume, start: [usize; 3]) -> Option<f32> {
        let size = occupancy.size;
        let mut levels = Volume::from_fn(size, |cell| if cell == start { occupancy.get_value(start) } else { -1.0 });
        loop {
            let next_levels = Volume::from_fn(size, |cell| {
                let is_adjacent = |other: &[usize; 3]| (0..3).map(|a| other[a].abs_diff(cell[a])).sum::<usize>() < 2;
                let neighbors = iter_neighborhood(size, cell, 1).filter(is_adjacent);
                neighbors.map(|neighbor| levels.get_value(neighbor)).fold(-1.0, f32::max).min(occupancy.get_value(cell))
            });
            if next_levels == levels {
                let higher_cells =
                    iter_indices(size).filter(|&cell| occupancy.get_value(cell) > occupancy.get_value(start));
                return higher_cells.map(|cell| levels.get_value(cell)).reduce(f32::max);
            }
            levels = next_levels;
        }
    }

    #[test]
    fn persistence_is_height_above_saddle_to_higher_peak() {
        for seed in 0..12 {
            let mut rng = SmallRng::seed_from_u64(seed);
            let size = [0; 3].map(|_| rng.random_range(1..6));
            let occupancy = Volume::from_fn(size, |_| rng.random());
            let compute_persistence = |cell| {
                (cell, compute_saddle_height(&occupancy, cell).map_or(1.0, |saddle| occupancy.get_value(cell) - saddle))
            };
            let mut expected: Vec<_> =
                iter_indices(size).map(compute_persistence).filter(|peak| peak.1 > 0.0).collect();
            expected.sort_by(|a, b| b.1.total_cmp(&a.1));
            let peaks = find_peaks(&occupancy, Suppression::Persistence);
            assert_eq!(peaks.iter().map(|peak| (peak.cell, peak.strength)).collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn plateau_is_one_peak() {
        let occupancy = Volume::from_fn([5, 4, 3], |[x, y, _]| if x == 4 || y == 3 { 0.9 } else { 0.1 });
        assert_eq!(find_peaks(&occupancy, Suppression::Persistence).len(), 1);
    }

    #[test]
    fn plain_suppression_excludes_three_cells_on_each_side() {
        let occupancy = Volume { size: [9, 1, 1], data: vec![0.9, 0.1, 0.1, 0.8, 0.3, 0.1, 0.1, 0.2, 0.25] };
        let peaks = find_peaks(&occupancy, Suppression::Plain);
        let actual: Vec<_> = peaks.iter().map(|peak| (peak.cell[0], peak.strength)).collect();
        assert_eq!(actual, [(0, 0.9), (4, 0.3), (8, 0.25)]);
    }
}
