//! Finds the regions of a map that can contain an antibody, so that the proposal network can skip the solvent.
//!
//! Protein has more power than solvent in a 24 Å cube, which fits inside a VHH. Power is measured for the voxels, and
//! also for their 8 Å means, in which a blurred domain exceeds sharpened noise. Uncertain regions are searched.

use rayon::prelude::*;

use crate::detect::window::Window;
use crate::geometry::{GridShape, Volume, compute_offset, iter_indices, iter_neighborhood};
use crate::numeric::simd::dispatch_simd;
use crate::numeric::statistics::select_rank;

/// The total stride of the proposal network in voxels. Windows start and end at multiples of it.
pub const WINDOW_ALIGNMENT: usize = 8;
/// The edge length in voxels of the cells in which power is averaged.
pub const CELL_LENGTH: usize = 4;
/// The largest possible solvent power, in the network's units. Protein has about 0.1.
const MAX_SOLVENT_POWER: f32 = 0.01;
/// The range of the factor by which a searched cube's power must exceed the solvent's.
const POWER_RATIO_RANGE: [f32; 2] = [1.5, 2.5];
/// The additional power that a searched cube must have. The network detects no weaker antibody.
const MIN_EXCESS_POWER: f32 = 0.0005;
/// The factor is the ratio of the solvent's median to its lower quartile, raised to this exponent: about 3.7 σ.
const QUARTILE_RATIO_EXPONENT: f32 = 6.5;
/// A searched cell with under this fraction of its cube's power is solvent beside protein. Others get a margin.
const MAX_MARGIN_POWER_FRACTION: f32 = 0.25;

/// Returns disjoint, aligned windows that start inside `volume`. `scale` converts `volume` to the network's units.
pub fn find_windows(volume: &Volume, scale: f32) -> Vec<Window> {
    let [fine, coarse] = compute_cell_powers(volume, scale);
    let cube_powers = [fine.clone(), coarse].map(apply_box_filter);
    let [is_fine_above, is_coarse_above] = cube_powers.each_ref().map(|powers| threshold_above_solvent(powers));
    let is_searched = is_fine_above.into_iter().zip(is_coarse_above).map(|(fine, coarse)| fine || coarse).collect();
    let get_cell_window = |cell: [usize; 3]| {
        let offset = compute_offset(fine.size, cell);
        let margin = usize::from(fine.data[offset] > MAX_MARGIN_POWER_FRACTION * cube_powers[0][offset]);
        let start = cell.map(|index| (index as isize - margin as isize) * CELL_LENGTH as isize);
        Window { start, size: [(1 + 2 * margin) * CELL_LENGTH; 3] }
    };
    let grid_window = Window { start: [0; 3], size: volume.size };
    let create_window = |bounds: Window| bounds.intersect(&grid_window).align_outward(WINDOW_ALIGNMENT);
    let components = find_component_bounds(fine.size, is_searched, get_cell_window);
    let mut windows: Vec<Window> = Vec::new();
    for mut window in components.into_iter().map(create_window) {
        while let Some(index) = windows.iter().position(|other| other.overlaps(&window)) {
            window = window.union(&windows.swap_remove(index));
        }
        windows.push(window);
    }
    if windows.is_empty() { vec![create_window(grid_window)] } else { windows }
}

/// Returns the mean power of the voxels in the 24 Å cube around each cell.
pub fn compute_mean_powers(volume: &Volume, scale: f32) -> Volume {
    let [fine, _] = compute_cell_powers(volume, scale);
    Volume { size: fine.size, data: apply_box_filter(fine) }
}

/// Returns, for each cell, the mean of its squared voxels and the square of their mean.
fn compute_cell_powers(volume: &Volume, scale: f32) -> [Volume; 2] {
    let [nx, ny, _] = volume.size;
    let size = volume.size.map(|length| length.div_ceil(CELL_LENGTH));
    let (mut fine, mut coarse) = (Volume::zeros(size), Volume::zeros(size));
    let layers = fine.data.par_chunks_mut(size[0] * size[1]).zip(coarse.data.par_chunks_mut(size[0] * size[1]));
    layers.zip(volume.data.par_chunks(CELL_LENGTH * nx * ny)).for_each(|((fine, coarse), planes)| {
        let (mut sums, mut squares) = (vec![0.0; nx], vec![0.0; nx]);
        for (y, (fine, coarse)) in fine.chunks_mut(size[0]).zip(coarse.chunks_mut(size[0])).enumerate() {
            sums.fill(0.0);
            squares.fill(0.0);
            dispatch_simd(
                #[inline(always)]
                || {
                    for plane in planes.chunks(nx * ny) {
                        for row in plane[y * CELL_LENGTH * nx..].chunks(nx).take(CELL_LENGTH) {
                            for ((sum, square), value) in sums.iter_mut().zip(&mut squares).zip(row) {
                                *sum += value * scale;
                                *square += (value * scale).powi(2);
                            }
                        }
                    }
                },
            );
            let compute_mean = |columns: &[f32]| columns.iter().sum::<f32>() / CELL_LENGTH.pow(3) as f32;
            fine.iter_mut()
                .zip(squares.chunks(CELL_LENGTH))
                .for_each(|(power, squares)| *power = compute_mean(squares));
            coarse
                .iter_mut()
                .zip(sums.chunks(CELL_LENGTH))
                .for_each(|(power, sums)| *power = compute_mean(sums).powi(2));
        }
    });
    [fine, coarse]
}

/// Returns the mean over the 3³ values around each, with zero padding as in the network.
pub fn apply_box_filter(Volume { size, mut data }: Volume) -> Vec<f32> {
    let mut stride = 1;
    for length in size {
        let mut sums = data.clone();
        for (sums, line) in sums.chunks_mut(stride * length).zip(data.chunks(stride * length)) {
            sums.iter_mut().zip(&line[stride..]).for_each(|(sum, next)| *sum += next);
            sums[stride..].iter_mut().zip(line).for_each(|(sum, previous)| *sum += previous);
        }
        (data, stride) = (sums, stride * length);
    }
    data.iter_mut().for_each(|sum| *sum /= 27.0);
    data
}

/// Returns which cells exceed the solvent's power. That is estimated conservatively, as the lower quartile of the
/// unmasked cells.
fn threshold_above_solvent(powers: &[f32]) -> Vec<bool> {
    let mut unmasked: Vec<f32> = powers.iter().copied().filter(|&power| power > MIN_EXCESS_POWER / 100.0).collect();
    let unmasked_count = unmasked.len();
    // If the solvent is noise-free or mostly masked, all remaining cells may be protein.
    let solvent_limit = if 3 * unmasked_count < powers.len() {
        0.0
    } else {
        let [quartile, median] = [4, 2].map(|divisor| select_rank(&mut unmasked, unmasked_count / divisor));
        let ratio = (median / quartile).powf(QUARTILE_RATIO_EXPONENT).clamp(POWER_RATIO_RANGE[0], POWER_RATIO_RANGE[1]);
        quartile.min(MAX_SOLVENT_POWER) * ratio
    };
    powers.iter().map(|&power| power > solvent_limit + MIN_EXCESS_POWER).collect()
}

/// Returns the union of the cells' windows for each 26-connected component of `mask`.
fn find_component_bounds(
    size: GridShape,
    mut mask: Vec<bool>,
    get_cell_window: impl Fn([usize; 3]) -> Window,
) -> Vec<Window> {
    let mut components = Vec::new();
    for seed in iter_indices(size) {
        if !std::mem::take(&mut mask[compute_offset(size, seed)]) {
            continue;
        }
        let (mut bounds, mut stack) = (get_cell_window(seed), vec![seed]);
        while let Some(cell) = stack.pop() {
            bounds = bounds.union(&get_cell_window(cell));
            iter_neighborhood(size, cell, 1).for_each(|neighbor| {
                if std::mem::take(&mut mask[compute_offset(size, neighbor)]) {
                    stack.push(neighbor);
                }
            });
        }
        components.push(bounds);
    }
    components
}
