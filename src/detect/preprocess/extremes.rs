//! The most extreme value of each 8 Å cell, from which a map's contrast and its bright artefacts follow.

use rayon::prelude::*;

use super::solvent_mask::{CELL_LENGTH, apply_box_filter};
use crate::detect::peaks::unravel_offset;
use crate::detect::window::Window;
use crate::geometry::{GridShape, Vector, Volume, compute_offset, iter_indices, iter_neighborhood};
use crate::numeric::simd::dispatch_simd;

/// The number of cells whose signs give the contrast. They have about the volume of one domain with its surface.
const VOTING_CELL_COUNT: usize = 48;
/// In a small box, at most one cell in this many votes.
const CELLS_PER_VOTING_CELL: usize = 16;
/// The fraction of the votes that a sign needs. In noise each sign has 0.5, with a standard deviation of 0.07.
const MIN_VOTE_FRACTION: f32 = 0.8;
/// An artefact's maxima exceed all others by this factor. Those of a particle have a continuous range of heights.
const MIN_ARTEFACT_RATIO: f32 = 2.0;
/// Artefacts of different heights give several gaps.
const MAX_GAP_COUNT: usize = 8;
/// An artefact's flanks are removed down to this fraction of the highest remaining maximum.
const FLANK_FRACTION: f32 = 1.0 / 3.0;

/// Density of the opposite sign within this many cells of a region is that region's halo, from ringing or from stain.
const HALO_RADIUS_CELLS: usize = 3;
/// An artefact's smooth background is the map after this many 3³ box filters: a Gaussian with σ = 3.7 Å.
const BACKGROUND_FILTER_COUNT: usize = 5;
/// No density is recovered where the background or the remainder exceeds the highest remaining maximum by this factor.
const MAX_RECOVERED_RATIO: f32 = 2.0;

/// The sign of a map's strongest density.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contrast {
    Positive,
    Negative,
    /// Both signs are common, as in noise.
    Indeterminate,
}

/// A region that is much brighter, or darker, than all other density.
pub struct Artefact {
    cell_shape: GridShape,
    is_removed: Vec<bool>,
    /// The height of the highest remaining maximum.
    level: f32,
    /// The contrast of the rest of the map. It is never indeterminate.
    pub remaining_contrast: Contrast,
    /// Whether the region's core is too small to be a particle.
    pub is_small: bool,
}

impl Artefact {
    /// Subtracts the smooth background from the region's flanks in `volume`, and sets its core to zero. A particle that
    /// touches the artefact keeps its detail.
    pub fn remove_from(&self, volume: &mut Volume) {
        let is_removed = |cell| self.is_removed[compute_offset(self.cell_shape, cell)];
        let get_filter_support = |cell: [usize; 3]| Window {
            start: cell.map(|index| (index * CELL_LENGTH) as isize - BACKGROUND_FILTER_COUNT as isize),
            size: [CELL_LENGTH + 2 * BACKGROUND_FILTER_COUNT; 3],
        };
        let supports = iter_indices(self.cell_shape).filter(|&cell| is_removed(cell)).map(get_filter_support);
        let Some(bounds) = supports.reduce(|a, b| a.union(&b)) else { return };
        let Window { start, size } = bounds.intersect(&Window { start: [0; 3], size: volume.size });
        let backgrounds = (0..BACKGROUND_FILTER_COUNT)
            .fold(Window { start, size }.extract_volume(volume, 1.0).data, |data, _| {
                apply_box_filter(Volume { size, data })
            });
        let sign = if self.remaining_contrast == Contrast::Negative { -1.0 } else { 1.0 };
        for (index, background) in iter_indices(size).zip(backgrounds) {
            let index = [0, 1, 2].map(|axis| index[axis] + start[axis] as usize);
            if is_removed(index.map(|index| index / CELL_LENGTH)) {
                let value = &mut volume.data[compute_offset(volume.size, index)];
                let detail = *value - background;
                let is_flank = background.abs().max(detail.abs()) < MAX_RECOVERED_RATIO * self.level;
                *value = if is_flank && sign * detail > 0.0 { detail } else { 0.0 };
            }
        }
    }
}

/// For each cell, the deviation from the solvent level that has the largest magnitude.
pub struct CellExtremes(Volume);

impl CellExtremes {
    pub fn new(volume: &Volume, solvent_level: f32) -> CellExtremes {
        let [nx, ny, _] = volume.size;
        let size = volume.size.map(|length| length.div_ceil(CELL_LENGTH));
        let mut cells = Volume::zeros(size);
        let select_extreme = |a: f32, b: f32| if b.abs() > a.abs() { b } else { a };
        let layers = cells.data.par_chunks_mut(size[0] * size[1]).zip(volume.data.par_chunks(CELL_LENGTH * nx * ny));
        layers.for_each(|(layer, planes)| {
            let mut columns = vec![0.0; nx];
            for (y, cell_row) in layer.chunks_mut(size[0]).enumerate() {
                columns.fill(0.0);
                dispatch_simd(
                    #[inline(always)]
                    || {
                        for plane in planes.chunks(nx * ny) {
                            for row in plane[y * CELL_LENGTH * nx..].chunks(nx).take(CELL_LENGTH) {
                                for (extreme, value) in columns.iter_mut().zip(row) {
                                    *extreme = select_extreme(*extreme, value - solvent_level);
                                }
                            }
                        }
                    },
                );
                for (cell, columns) in cell_row.iter_mut().zip(columns.chunks(CELL_LENGTH)) {
                    *cell = columns.iter().copied().fold(0.0, select_extreme);
                }
            }
        });
        CellExtremes(cells)
    }

    /// Returns the contrast of the whole map.
    pub fn classify_contrast(&self) -> Contrast {
        self.classify_cells(&self.select_voting_cells(|_| true))
    }

    /// Returns the indices of the cells that give the contrast.
    pub fn list_most_extreme_cells(&self) -> Vec<[usize; 3]> {
        self.select_voting_cells(|_| true).into_iter().map(|offset| unravel_offset(self.0.size, offset)).collect()
    }

    /// Returns the offsets of the most extreme cells among those whose offset is `is_eligible`.
    fn select_voting_cells(&self, is_eligible: impl Fn(usize) -> bool) -> Vec<usize> {
        let extremes = &self.0.data;
        let vote_count = (extremes.len() / CELLS_PER_VOTING_CELL).clamp(1, VOTING_CELL_COUNT);
        let mut offsets: Vec<usize> = (0..extremes.len()).filter(|&offset| is_eligible(offset)).collect();
        if offsets.len() < vote_count {
            return Vec::new();
        }
        offsets.select_nth_unstable_by(vote_count - 1, |&a, &b| extremes[b].abs().total_cmp(&extremes[a].abs()));
        offsets.truncate(vote_count);
        offsets
    }

    fn classify_cells(&self, offsets: &[usize]) -> Contrast {
        let has_majority = |sign: f32| {
            let count = offsets.iter().filter(|&&offset| sign * self.0.data[offset] > 0.0).count();
            count > 0 && count as f32 >= MIN_VOTE_FRACTION * offsets.len() as f32
        };
        match (has_majority(1.0), has_majority(-1.0)) {
            (true, _) => Contrast::Positive,
            (_, true) => Contrast::Negative,
            _ => Contrast::Indeterminate,
        }
    }

    /// Returns the region above the highest gap in the heights of the local maxima under which density remains.
    pub fn find_artefact(&self) -> Option<Artefact> {
        let size = &self.0.size;
        let get_height = |cell: [usize; 3]| self.0.get_value(cell).abs();
        let is_maximum = |&cell: &[usize; 3]| {
            let height = get_height(cell);
            height > 0.0 && iter_neighborhood(*size, cell, 1).all(|neighbor| get_height(neighbor) <= height)
        };
        let mut heights: Vec<f32> = iter_indices(*size).filter(is_maximum).map(get_height).collect();
        heights.sort_unstable_by(|a, b| b.total_cmp(a));
        let gaps = heights.windows(2).filter(|pair| pair[0] > MIN_ARTEFACT_RATIO * pair[1]);
        gaps.take(MAX_GAP_COUNT).find_map(|pair| self.outline_artefact(heights[0], pair[1]))
    }

    /// Returns the region above `level` with its flanks, if the remainder has a contrast and is not its halo.
    /// `peak` is its largest height.
    fn outline_artefact(&self, peak: f32, level: f32) -> Option<Artefact> {
        let Volume { size, data } = &self.0;
        let get_height = |cell: [usize; 3]| self.0.get_value(cell).abs();
        let mut is_removed: Vec<bool> = data.iter().map(|value| value.abs() > level).collect();
        let mut stack: Vec<_> = iter_indices(*size).filter(|&cell| get_height(cell) > level).collect();
        while let Some(cell) = stack.pop() {
            // Only downhill steps are taken, so that an adjacent particle remains.
            let flank_range = FLANK_FRACTION * level..get_height(cell);
            stack.extend(iter_neighborhood(*size, cell, 1).filter(|&neighbor| {
                flank_range.contains(&get_height(neighbor))
                    && !std::mem::replace(&mut is_removed[compute_offset(*size, neighbor)], true)
            }));
        }
        let voting_cells = self.select_voting_cells(|offset| !is_removed[offset]);
        let remaining_contrast = self.classify_cells(&voting_cells);
        if remaining_contrast == Contrast::Indeterminate || self.is_halo(&voting_cells, &is_removed) {
            return None;
        }
        let core_cell_count = data.iter().filter(|value| value.abs() > peak / 2.0).count();
        // A particle's core is larger, and a weak remainder of a particle is not 10 times weaker.
        let is_small = core_cell_count < VOTING_CELL_COUNT / 2 && peak > 10.0 * level;
        Some(Artefact { cell_shape: *size, is_removed, level, remaining_contrast, is_small })
    }

    /// Returns whether the cells at `offsets` surround the removed region closely, with the opposite sign.
    fn is_halo(&self, offsets: &[usize], is_removed: &[bool]) -> bool {
        let Volume { size, data } = &self.0;
        let is_adjacent = |&&offset: &&usize| {
            iter_neighborhood(*size, unravel_offset(*size, offset), HALO_RADIUS_CELLS)
                .map(|neighbor| compute_offset(*size, neighbor))
                .any(|neighbor| is_removed[neighbor] && (data[neighbor] > 0.0) != (data[offset] > 0.0))
        };
        let get_position = |&offset: &usize| Vector::from(unravel_offset(*size, offset).map(|index| index as f64));
        let compute_centroid =
            |offsets: &[usize]| offsets.iter().map(get_position).sum::<Vector>() / offsets.len() as f64;
        let removed_offsets: Vec<usize> = (0..data.len()).filter(|&offset| is_removed[offset]).collect();
        let centroid = compute_centroid(offsets);
        let square_sum: f64 = offsets.iter().map(|offset| (get_position(offset) - centroid).norm_squared()).sum();
        // A particle beside the region lies further from its centroid than the particle's own radius of gyration.
        let is_concentric =
            (centroid - compute_centroid(&removed_offsets)).norm_squared() < square_sum / offsets.len() as f64;
        is_concentric && 2 * offsets.iter().filter(is_adjacent).count() > offsets.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compute_distance(index: [usize; 3], centre: [f32; 3]) -> f32 {
        (0..3).map(|axis| (index[axis] as f32 - centre[axis]).powi(2)).sum::<f32>().sqrt()
    }

    /// Returns the contrast that remains beside a bright blob at `centre`, if that blob counts as an artefact.
    fn classify_remainder(centre: [f32; 3], is_negative: impl Fn([usize; 3]) -> bool) -> Option<Contrast> {
        let volume = Volume::from_fn([64; 3], |index| {
            let texture = 1.0 + 0.2 * (index[0] + 2 * index[1] + 3 * index[2]) as f32 % 0.7;
            8.0 * (-(compute_distance(index, centre) / 5.0).powi(2)).exp() - f32::from(is_negative(index)) * texture
        });
        CellExtremes::new(&volume, 0.0).find_artefact().map(|artefact| artefact.remaining_contrast)
    }

    #[test]
    fn halo_is_not_an_inverted_particle() {
        let is_in_shell = |index| (12.0..15.0).contains(&compute_distance(index, [32.0; 3]));
        assert_eq!(classify_remainder([32.0; 3], is_in_shell), None);
        let is_in_particle = |index| compute_distance(index, [42.0, 32.0, 32.0]) < 11.0;
        assert_eq!(classify_remainder([20.0, 32.0, 32.0], is_in_particle), Some(Contrast::Negative));
    }
}
