//! Global rigid-body docking of an antigen model in the density that the antibodies do not explain.
//!
//! An FFT correlation search on a coarse grid proposes poses, and Gauss-Newton refinement in successively finer bands
//! ranks them. The coarse voxel size grows with the model's radius, so one set of rotations suffices for any model.

use std::collections::BTreeMap;
use std::f64::consts::TAU;

use rayon::prelude::*;

use super::antigen_model::{AntigenModel, MAX_VOXEL_COUNT, check_voxel_count};
use super::density::{DensityMap, FIT_BANDS, Region, apply_radial_filters, compute_fft_shape, for_each_voxel_near};
use super::neighbors::NeighborGrid;
use super::rigid_body::{BodyFit, DEFAULT_SAMPLE_COUNTS, MARGIN_ANGSTROM, RigidBody, sort_fits};
use crate::error::Result;
use crate::geometry::{
    Bounds, GridShape, Point, Pose, Rotation, Vector, Volume, compute_offset, create_pose, iter_indices,
};
use crate::map::GRID_SPACING_ANGSTROM;
use crate::numeric::fft::{Complex32, Spectrum};
use crate::numeric::interpolate::compute_trilinear_weights;

/// The nearest of these rotations is about 11° from any orientation, on average.
const ROTATION_COUNT: usize = 1200;
/// The search voxel is the model's radius of gyration divided by this, within [`SEARCH_VOXEL_RANGE_ANGSTROM`].
const VOXELS_PER_RADIUS: f64 = 4.0;
const SEARCH_VOXEL_RANGE_ANGSTROM: [f64; 2] = [4.0, 12.0];
/// The numbers of poses that are refined in the search band, in the coarse band and in the fine band.
const REFINED_COUNTS: [usize; 3] = [1200, 400, 120];
/// Density this close to an antibody's atoms is explained by it.
const EXPLAINED_RADIUS_ANGSTROM: f64 = 3.5;
/// A confident pose has at least this correlation in the fine band.
const MIN_CORRELATION: f32 = 0.3;
/// Its correlation also exceeds the lower quartile of the refined poses by this much.
const MIN_CORRELATION_EXCESS: f32 = 0.15;
/// Two copies clash if this fraction of the atoms of one is within [`CLASH_DISTANCE_ANGSTROM`] of the other's.
const MAX_CLASH_FRACTION: f64 = 0.1;
const CLASH_DISTANCE_ANGSTROM: f64 = 2.5;
/// The edge of the blocks over which density is summed to find its box, in voxels.
const BLOCK_LENGTH: usize = 5;
const REGION_MARGIN_VOXELS: f64 = 1.5 * BLOCK_LENGTH as f64;
const MIN_PAIRS_PER_TASK: usize = 32;

/// One confidently docked copy of the antigen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DockedCopy {
    /// The transform from the model's frame to the map frame.
    pub pose: Pose,
    /// The masked correlation with the map, between 12 and 4.5 Å.
    pub correlation: f32,
}

/// The result of [`dock_antigen`].
#[derive(Clone, Debug, PartialEq)]
pub struct Docking {
    /// The confident copies, best first. If there is none, the docking is doubtful.
    pub copies: Vec<DockedCopy>,
    /// The highest correlation of any pose, confident or not.
    pub best_correlation: f32,
    /// The correlation that a confident pose must reach in this map.
    pub threshold: f32,
}

/// Finds every copy of `model` in `map`, ignoring the density at `explained_atoms`.
pub fn dock_antigen(map: &DensityMap, model: &AntigenModel, explained_atoms: &[Point]) -> Result<Docking> {
    let atoms = &model.core_atoms;
    let [coarse_body, fine_body] = RigidBody::from_atoms(atoms, FIT_BANDS, DEFAULT_SAMPLE_COUNTS);
    let voxel_size =
        (fine_body.radius / VOXELS_PER_RADIUS).clamp(SEARCH_VOXEL_RANGE_ANGSTROM[0], SEARCH_VOXEL_RANGE_ANGSTROM[1]);
    let search_bands = [[6.0, 2.5], [9.0, 3.0]].map(|band| band.map(|limit| limit * voxel_size as f32));
    let [_, search_body] = RigidBody::from_atoms(atoms, search_bands, [300; 2]);

    let region = extract_unexplained_density(map, explained_atoms)?;
    let [search_region, capture_region] = region.filter_bands(search_bands);
    let mut fits = search_poses(&search_region, atoms, &search_body, voxel_size);
    drop(search_region);
    let [coarse, fine] = region.filter_bands(FIT_BANDS);
    let stages = [(&search_body, &capture_region, 6), (&coarse_body, &coarse, 8), (&fine_body, &fine, 8)];
    for ((body, region, iteration_count), count) in stages.into_iter().zip(REFINED_COUNTS) {
        fits.truncate(count);
        fits = fits.par_iter().map(|fit| body.refine_pose(region, &fit.pose, iteration_count)).collect();
        fits = remove_duplicates(fits, body);
    }
    let lower_quartile = fits.get(fits.len() * 3 / 4).map_or(0.0, |fit| fit.correlation);
    let threshold = MIN_CORRELATION.max(lower_quartile + MIN_CORRELATION_EXCESS);
    let best_correlation = fits.first().map_or(0.0, |fit| fit.correlation);
    fits.retain(|fit| fit.correlation >= threshold);
    Ok(Docking { copies: select_copies(&fits, atoms), best_correlation, threshold })
}

/// Returns an upper bound on the memory in bytes that docking `model` in a grid of `grid_size` needs.
pub(super) fn estimate_docking_bytes(model: &AntigenModel, grid_size: GridShape, thread_count: usize) -> u64 {
    /// The filtered copies of a box and the buffers of their transforms, or the results of the coarse search.
    const BYTES_PER_VOXEL: u64 = 28;
    /// A thread's scores and transforms on the coarse grid, which has at most an eighth of the voxels.
    const BYTES_PER_VOXEL_AND_THREAD: u64 = 4;
    let count_voxels = |extent: Vector| compute_fft_shape(extent).iter().map(|&length| length as u64).product::<u64>();
    let grid_extent = Vector::from(grid_size.map(|length| length as f64)).add_scalar(2.0 * REGION_MARGIN_VOXELS);
    // Rounding to a fast transform length adds less than a quarter along each axis.
    let region_voxel_count = count_voxels(grid_extent).min(2 * MAX_VOXEL_COUNT);
    let model_extent = model.compute_core_extent().add_scalar(2.0 * MARGIN_ANGSTROM / GRID_SPACING_ANGSTROM);
    let thread_count = thread_count.min(ROTATION_COUNT / 2 / MIN_PAIRS_PER_TASK) as u64;
    (region_voxel_count * (BYTES_PER_VOXEL + thread_count * BYTES_PER_VOXEL_AND_THREAD))
        .max(count_voxels(model_extent) * BYTES_PER_VOXEL)
}

/// Returns the box around the strong density, with zeros at `explained_atoms`.
fn extract_unexplained_density(map: &DensityMap, explained_atoms: &[Point]) -> Result<Region> {
    /// A block is strong if its sum exceeds this fraction of the strongest block's.
    const MIN_BLOCK_FRACTION: f32 = 0.25;
    let volume = &map.grid.volume;
    let mut blocks = Volume::zeros(volume.size.map(|length| length.div_ceil(BLOCK_LENGTH)));
    for (index, value) in iter_indices(volume.size).zip(&volume.data) {
        blocks.data[compute_offset(blocks.size, index.map(|i| i / BLOCK_LENGTH))] += value;
    }
    let threshold = MIN_BLOCK_FRACTION * blocks.data.iter().copied().fold(0.0, f32::max);
    let strong = iter_indices(blocks.size).zip(&blocks.data).filter(|&(_, &sum)| sum >= threshold);
    let centres = strong.map(|(index, _)| Point::from(index.map(|i| (i * BLOCK_LENGTH + BLOCK_LENGTH / 2) as f64)));
    let bounds = Bounds::from_points(centres).unwrap_or(Bounds { min: Point::origin(), max: Point::origin() });
    let bounds = bounds.expand_by(REGION_MARGIN_VOXELS);
    check_voxel_count("the voxel count of the density's box", bounds.max - bounds.min)?;
    let mut region = map.extract_region(bounds);
    for atom in explained_atoms {
        let (centre, radius) = (region.to_voxels(atom), EXPLAINED_RADIUS_ANGSTROM / GRID_SPACING_ANGSTROM);
        for_each_voxel_near(region.volume.size, centre, radius, |offset| region.volume.data[offset] = 0.0);
    }
    Ok(region)
}

/// Returns rotation `index` of a super-Fibonacci spiral (Alexa, 2022), which covers all orientations evenly.
fn get_rotation(index: usize) -> Rotation {
    const PSI: f64 = 1.533_751_168_755_204_3;
    let position = index as f64 + 0.5;
    let fraction = position / ROTATION_COUNT as f64;
    let ((sin_a, cos_a), (sin_b, cos_b)) = ((TAU * position / 2f64.sqrt()).sin_cos(), (TAU * position / PSI).sin_cos());
    let (inner, outer) = (fraction.sqrt(), (1.0 - fraction).sqrt());
    create_pose([0.0; 3], [inner * sin_a, inner * cos_a, outer * sin_b, outer * cos_b]).rotation
}

/// Correlates `region` with every rotation of `atoms` on a grid of `voxel_size` Å, and returns the best poses.
fn search_poses(region: &Region, atoms: &[Point], body: &RigidBody, voxel_size: f64) -> Vec<BodyFit> {
    let scale = voxel_size / GRID_SPACING_ANGSTROM;
    let shape = compute_fft_shape(Vector::from(region.volume.size.map(|length| (length - 1) as f64)) / scale);
    let density = Volume::from_fn(shape, |index| region.sample(Point::from(index.map(|i| i as f64 * scale))));
    let map_spectrum = Spectrum::compute(density.data.iter().map(Complex32::from).collect(), shape, 0.5).coefficients;
    let points = coarsen_atoms(atoms, body.centre, voxel_size);

    // For each voxel, the highest correlation and the index of its rotation.
    let create_scores = || vec![(f32::MIN, 0); density.data.len()];
    let correlate_pair = |mut best: Vec<(f32, u32)>, first_index: usize| {
        // Two rotations share each transform. Negating the points turns the convolution into a correlation.
        let mut values = vec![Complex32::ZERO; best.len()];
        for (index, unit) in [(first_index, Complex32::ONE), (first_index + 1, Complex32::I)] {
            let rotation = get_rotation(index).to_rotation_matrix();
            for &(point, weight) in &points {
                splat_periodic(&mut values, shape, -(rotation * point), unit * weight);
            }
        }
        let mut spectrum = Spectrum::compute(values, shape, 0.5);
        spectrum.coefficients.iter_mut().zip(&map_spectrum).for_each(|(coefficient, factor)| *coefficient *= factor);
        for (best, value) in best.iter_mut().zip(spectrum.invert()) {
            if value.re.max(value.im) > best.0 {
                *best = (value.re.max(value.im), first_index as u32 + u32::from(value.re < value.im));
            }
        }
        best
    };
    let merge_scores = |a: Vec<(f32, u32)>, b| {
        a.into_iter().zip(b).map(|(a, b): (_, (f32, u32))| if b.0 > a.0 { b } else { a }).collect()
    };
    let pairs = (0..ROTATION_COUNT).into_par_iter().step_by(2).with_min_len(MIN_PAIRS_PER_TASK);
    let best = pairs.fold(create_scores, correlate_pair).reduce(create_scores, merge_scores);

    // Dividing by the local amplitude lets a weak copy compete with strong density elsewhere.
    let squares = Volume { size: shape, data: density.data.iter().map(|value| value * value).collect() };
    let sigma = (0.6 * body.radius / voxel_size) as f32;
    let [power, _] = apply_radial_filters(&squares, |frequency| {
        [(-2.0 * (std::f32::consts::PI * sigma * frequency).powi(2)).exp(), 0.0]
    });
    let floor = 0.1 * power.data.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
    let to_fit = |(index, (&(score, rotation), power)): ([usize; 3], (&(f32, u32), &f32))| {
        let position = Vector::from(index.map(|i| i as f64 * voxel_size));
        let pose = region.to_map
            * Pose::from_parts(position.into(), get_rotation(rotation as usize))
            * Pose::from(-body.centre);
        BodyFit { pose, correlation: score / (power + floor).sqrt() }
    };
    let fits: Vec<BodyFit> = iter_indices(shape).zip(best.iter().zip(&power.data)).map(to_fit).collect();
    select_starting_poses(&fits, shape)
}

/// Selects from `fits`, one for each voxel of `shape`. Local maxima reach every copy, and the voxels around the highest
/// peaks supply alternative rotations.
fn select_starting_poses(fits: &[BodyFit], shape: [usize; 3]) -> Vec<BodyFit> {
    let is_local_maximum = |offset: usize| {
        let neighbors = [1, shape[0], shape[0] * shape[1]]
            .into_iter()
            .flat_map(|stride| [offset + stride, offset.wrapping_sub(stride)]);
        neighbors.filter_map(|neighbor| fits.get(neighbor)).all(|other| other.correlation <= fits[offset].correlation)
    };
    let mut offsets: Vec<usize> = (0..fits.len()).collect();
    offsets.sort_by(|&a, &b| fits[b].correlation.total_cmp(&fits[a].correlation));
    let (highest, others) = offsets.split_at(offsets.len().min(REFINED_COUNTS[0] / 2));
    let maxima = others.iter().filter(|&&offset| is_local_maximum(offset));
    highest.iter().chain(maxima).take(REFINED_COUNTS[0]).map(|&offset| fits[offset]).collect()
}

/// Merges `atoms` into weighted points about one search voxel apart, in voxels from `centre`.
fn coarsen_atoms(atoms: &[Point], centre: Point, voxel_size: f64) -> Vec<(Vector, f32)> {
    let mut cells = BTreeMap::<[i32; 3], (Vector, f32)>::new();
    for offset in atoms.iter().map(|atom| (atom - centre) / voxel_size) {
        let (sum, count) = cells.entry(offset.map(|value| value.floor() as i32).into()).or_default();
        (*sum, *count) = (*sum + offset, *count + 1.0);
    }
    cells.into_values().map(|(sum, count)| (sum / f64::from(count), count)).collect()
}

/// Distributes `weight` trilinearly around `position`, in voxels, wrapping around the faces of the box.
fn splat_periodic(values: &mut [Complex32], shape: [usize; 3], position: Vector, weight: Complex32) {
    let floor = position.map(f64::floor);
    let [xs, ys, zs] = [0, 1, 2].map(|axis| {
        let low = (floor[axis] as isize).rem_euclid(shape[axis] as isize) as usize;
        [low, if low + 1 == shape[axis] { 0 } else { low + 1 }]
    });
    for (corner, fraction) in compute_trilinear_weights([2; 3], (position - floor).into()).into_iter().flatten() {
        values[xs[corner & 1] + shape[0] * (ys[corner >> 1 & 1] + shape[1] * zs[corner >> 2])] += weight * fraction;
    }
}

/// Sorts `fits`, and drops each that has converged on a better one.
fn remove_duplicates(mut fits: Vec<BodyFit>, body: &RigidBody) -> Vec<BodyFit> {
    sort_fits(&mut fits);
    let mut distinct: Vec<BodyFit> = Vec::new();
    for fit in fits {
        if distinct.iter().all(|other| body.estimate_rmsd(&fit.pose, &other.pose) > 0.2 * body.radius) {
            distinct.push(fit);
        }
    }
    distinct
}

/// Accepts `fits` in order, except those that clash with an accepted one.
fn select_copies(fits: &[BodyFit], atoms: &[Point]) -> Vec<DockedCopy> {
    let neighbors = NeighborGrid::new(atoms, CLASH_DISTANCE_ANGSTROM);
    let probes: Vec<&Point> = atoms.iter().step_by(atoms.len().div_ceil(300)).collect();
    let mut copies: Vec<DockedCopy> = Vec::new();
    for &BodyFit { pose, correlation } in fits {
        let clashes_with = |copy: &DockedCopy| {
            let relative_pose = copy.pose.inv_mul(&pose);
            let clash_count = probes
                .iter()
                .filter(|&&probe| neighbors.find_nearest_distance(&(relative_pose * probe)).is_some())
                .count();
            clash_count as f64 > MAX_CLASH_FRACTION * probes.len() as f64
        };
        if !copies.iter().any(clashes_with) {
            copies.push(DockedCopy { pose, correlation });
        }
    }
    copies
}
