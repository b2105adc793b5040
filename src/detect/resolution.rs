//! Estimates the resolution and the anisotropy of a map from the power spectra of its particle and its solvent.

use std::f32::consts::{FRAC_PI_2, PI, TAU};
use std::sync::LazyLock;

use rayon::prelude::*;

use super::peaks::unravel_offset;
use super::prepared::PreparedMap;
use super::preprocess::extremes::{CellExtremes, Contrast};
use super::preprocess::solvent_mask::{CELL_LENGTH, apply_box_filter, compute_mean_powers};
use super::verdict::VerdictReason;
use super::window::Window;
use crate::geometry::{GridShape, Point, Volume, compute_offset, iter_indices};
use crate::map::GRID_SPACING_ANGSTROM;
use crate::numeric::fft::{Complex32, Spectrum};
use crate::numeric::statistics::{SAMPLE_COUNT, sample_indices, select_rank};

/// At a worse estimated resolution, too many antibodies are missed for a map to be negative.
pub(super) const MAX_RELIABLE_RESOLUTION_ANGSTROM: f32 = 11.0;

/// The edge length of the transformed cube in voxels. Shell `k` of its spectrum is at 96 / `k` Å.
const EDGE_LENGTH: usize = 48;
const CUBE_SIZE: GridShape = [EDGE_LENGTH; 3];
const NYQUIST_SHELL: usize = EDGE_LENGTH / 2;
/// Lower shells depend on the particle's shape.
const FIRST_SHELL: usize = 3;
/// The radii in voxels of the Hann windows over the particle, over a candidate and over the solvent.
const PARTICLE_RADIUS: usize = 24;
const CANDIDATE_RADIUS: usize = 18;
const SOLVENT_RADIUS: usize = 12;
const PARTICLE_WINDOW_COUNT: usize = 3;
/// Within the resolution, a protein's power times the cubed frequency stays above this fraction of its maximum.
const MIN_RELATIVE_POWER: f32 = 0.02;
/// Within the resolution, the particle's power exceeds the solvent's by this factor.
const MIN_POWER_TO_NOISE_RATIO: f32 = 2.0;
/// The ratio of a simulated map's nominal resolution to that at which its power ends.
const RESOLUTION_FACTOR: f32 = 1.15;
/// A window with more skewed values contains density, and is not solvent.
const MAX_SOLVENT_SKEWNESS: f32 = 0.5;
/// A map is masked if at least this fraction of its voxels equal their neighbour.
const MIN_MASKED_FRACTION: f32 = 0.05;
/// The weight of a particle's core rises from 0 to 1 between these fractions of the highest smoothed density.
const CORE_DENSITY_RANGE: [f32; 2] = [0.4, 0.9];
/// The ratio of a window's mean power to that of its core. It is fitted to simulated maps with sharp masks.
const WINDOW_TO_CORE_POWER_RATIO: f32 = 0.15;
/// The shells in which directions are compared: 16 to 8 Å.
const ANISOTROPY_SHELLS: std::ops::RangeInclusive<usize> = 6..=12;
/// Each direction then covers a cone of about 13°.
const DIRECTION_COUNT: usize = 37;
/// The weakest direction of a simulated map has over 0.3 of the median direction's power.
const MIN_DIRECTIONAL_POWER: f32 = 0.1;

type ShellPowers = [f32; NYQUIST_SHELL + 1];

/// The offset, the shell and the direction of each Fourier coefficient in one half of the Nyquist sphere.
static COEFFICIENTS: LazyLock<Vec<(usize, usize, usize)>> = LazyLock::new(|| {
    let directions: [[f32; 3]; DIRECTION_COUNT] = std::array::from_fn(|index| {
        let z = 1.0 - (index as f32 + 0.5) / DIRECTION_COUNT as f32;
        let (sine, cosine) = (index as f32 * PI * (3.0 - 5f32.sqrt())).sin_cos();
        [cosine * (1.0 - z * z).sqrt(), sine * (1.0 - z * z).sqrt(), z]
    });
    let classify = |(offset, index): (usize, [usize; 3])| {
        let wave_vector = index.map(|k| k as f32 - if k > NYQUIST_SHELL { EDGE_LENGTH as f32 } else { 0.0 });
        let dot = |other: [f32; 3]| (0..3).map(|axis| wave_vector[axis] * other[axis]).sum::<f32>().abs();
        let shell = dot(wave_vector).sqrt().round() as usize;
        let find_direction = || (0..DIRECTION_COUNT).max_by(|&a, &b| dot(directions[a]).total_cmp(&dot(directions[b])));
        let direction = if ANISOTROPY_SHELLS.contains(&shell) { find_direction()? } else { 0 };
        (shell <= NYQUIST_SHELL).then_some((offset, shell, direction))
    };
    iter_indices([EDGE_LENGTH, EDGE_LENGTH, NYQUIST_SHELL + 1]).enumerate().filter_map(classify).collect()
});

/// What a map's spectrum shows about the chance of detecting an antibody in it.
pub(super) struct MapQuality {
    /// In Å. `None` if no density stands out from the noise.
    pub resolution: Option<f32>,
    pub limitation: Option<VerdictReason>,
    /// Zero if the map has no noisy solvent.
    noise_powers: ShellPowers,
}

impl MapQuality {
    pub fn measure(prepared: &PreparedMap) -> MapQuality {
        if CellExtremes::new(&prepared.grid.volume, 0.0).classify_contrast() != Contrast::Positive {
            let (limitation, noise_powers) = (Some(VerdictReason::LowSignal), ShellPowers::default());
            return MapQuality { resolution: None, limitation, noise_powers };
        }
        let cell_powers = compute_mean_powers(&prepared.grid.volume, prepared.scale);
        let get_centre = |cell: [usize; 3]| cell.map(|index| (index * CELL_LENGTH + CELL_LENGTH / 2) as isize);
        let cells: Vec<(f32, [isize; 3])> =
            cell_powers.data.iter().copied().zip(iter_indices(cell_powers.size).map(get_centre)).collect();
        let (mut noise_powers, windows) =
            rayon::join(|| measure_noise(prepared, &cells), || measure_particle_windows(prepared, &cells));

        let mut powers = vec![0.0; COEFFICIENTS.len()];
        let (mut total_weight, mut core_powers) = (0.0, None);
        for window in windows {
            total_weight += window.squared_weight;
            powers.iter_mut().zip(window.powers).for_each(|(sum, power)| *sum += power);
            core_powers = core_powers.or(window.core_powers);
        }
        powers.iter_mut().for_each(|power| *power /= total_weight);
        // The median of a sum of spectra is nearer to its mean than that of one spectrum. The difference is under 30%.
        let shell_powers = compute_shell_medians(&powers);
        // In a box that the particle fills, the weakest windows also contain density.
        if (FIRST_SHELL..=NYQUIST_SHELL).all(|k| shell_powers[k] < MIN_POWER_TO_NOISE_RATIO * noise_powers[k]) {
            noise_powers = ShellPowers::default();
        }
        // Resampling a coarser file leaves some power beyond its Nyquist frequency.
        let nyquist_resolution = 2.0 * prepared.get_placement().voxel_size[0] as f32;
        let resolution = find_resolution(&shell_powers, core_powers.as_ref(), &noise_powers).max(nyquist_resolution);
        let limitation = if resolution > MAX_RELIABLE_RESOLUTION_ANGSTROM {
            Some(VerdictReason::LowResolution)
        } else {
            has_missing_direction(&powers, &shell_powers).then_some(VerdictReason::MissingViews)
        };
        MapQuality { resolution: Some(resolution), limitation, noise_powers }
    }

    /// Returns the resolution in Å around `centre`, which is in the grid's frame.
    pub fn estimate_local_resolution(&self, prepared: &PreparedMap, centre: Point) -> f32 {
        let index = ((centre - prepared.grid.origin) / GRID_SPACING_ANGSTROM).map(|index| index.round() as isize);
        let region = WeightedRegion::extract(prepared, index.into(), CANDIDATE_RADIUS);
        find_resolution(&region.compute_shell_powers(), None, &self.noise_powers)
    }
}

fn has_mask(volume: &Volume) -> bool {
    let is_constant = |&offset: &usize| volume.data.get(offset + 1) == Some(&volume.data[offset]);
    sample_indices(volume.data.len()).filter(is_constant).count() as f32 > MIN_MASKED_FRACTION * SAMPLE_COUNT as f32
}

struct WindowSpectrum {
    /// The unnormalised power of each of [`COEFFICIENTS`].
    powers: Vec<f32>,
    squared_weight: f32,
    /// Set for the strongest window of a masked map.
    core_powers: Option<ShellPowers>,
}

/// Returns the spectra of separate windows around the strongest `cells`.
fn measure_particle_windows(prepared: &PreparedMap, cells: &[(f32, [isize; 3])]) -> Vec<WindowSpectrum> {
    let (mut cells, mut centres) = (cells.to_vec(), Vec::new());
    for _ in 0..PARTICLE_WINDOW_COUNT {
        let Some(&(max_power, centre)) = cells.iter().max_by(|a, b| a.0.total_cmp(&b.0)) else { break };
        let is_apart = |other: [isize; 3]| (0..3).any(|axis| other[axis].abs_diff(centre[axis]) > PARTICLE_RADIUS / 2);
        cells.retain(|&(power, other)| power > max_power / 2.0 && is_apart(other));
        centres.push(centre);
    }
    let measure_window = |(index, centre): (usize, [isize; 3])| {
        let region = WeightedRegion::extract(prepared, centre, PARTICLE_RADIUS);
        let has_core = index == 0 && has_mask(&prepared.grid.volume);
        WindowSpectrum {
            powers: region.compute_powers(),
            squared_weight: region.sum_squared_weights(),
            core_powers: has_core.then(|| region.compute_core_powers()),
        }
    };
    centres.into_par_iter().enumerate().map(measure_window).collect()
}

/// Returns the solvent's spectrum, from windows around the lower quartile of the unmasked `cells`' powers.
fn measure_noise(prepared: &PreparedMap, cells: &[(f32, [isize; 3])]) -> ShellPowers {
    let mut unmasked: Vec<_> = cells.iter().copied().filter(|&(power, _)| power > 1e-8).collect();
    if unmasked.len() < 64 {
        return ShellPowers::default();
    }
    let quartile = unmasked.len() / 4;
    let (weaker, ..) = unmasked.select_nth_unstable_by(quartile, |a, b| a.0.total_cmp(&b.0));
    weaker.select_nth_unstable_by(8, |a, b| b.0.total_cmp(&a.0));
    // Independent noise adds in power, so the windows share one cube, with one in each octant.
    let mut region = WeightedRegion::new();
    for (&(_, centre), octant) in weaker.iter().zip(iter_indices([2; 3])) {
        region.add_window(prepared, centre, SOLVENT_RADIUS, octant.map(|index| (2 * index + 1) * SOLVENT_RADIUS));
    }
    let (mut total_weight, mut square_sum, mut cube_sum) = (0.0, 0.0, 0.0);
    for (value, weight) in region.values.iter().zip(&region.weights) {
        total_weight += weight;
        square_sum += weight * value * value;
        cube_sum += weight * value * value * value;
    }
    let is_solvent = (cube_sum / total_weight).abs() < MAX_SOLVENT_SKEWNESS * (square_sum / total_weight).powf(1.5);
    if is_solvent { region.compute_shell_powers() } else { ShellPowers::default() }
}

/// A cube of [`EDGE_LENGTH`]³ values of a map, with the weights of its windows. Weights outside the map are zero.
struct WeightedRegion {
    values: Vec<f32>,
    weights: Vec<f32>,
}

impl WeightedRegion {
    fn new() -> WeightedRegion {
        WeightedRegion { values: vec![0.0; EDGE_LENGTH.pow(3)], weights: vec![0.0; EDGE_LENGTH.pow(3)] }
    }

    /// Returns the region with one window, around the grid index `centre`.
    fn extract(prepared: &PreparedMap, centre: [isize; 3], radius: usize) -> WeightedRegion {
        let mut region = WeightedRegion::new();
        region.add_window(prepared, centre, radius, [NYQUIST_SHELL; 3]);
        region
    }

    /// Copies the window around the grid index `centre` to the cube's index `target`.
    fn add_window(&mut self, prepared: &PreparedMap, centre: [isize; 3], radius: usize, target: [usize; 3]) {
        let volume: &Volume = &prepared.grid.volume;
        let full = Window { start: centre.map(|index| index - radius as isize), size: [2 * radius; 3] };
        let grid_window = Window { start: [0; 3], size: volume.size };
        if !full.overlaps(&grid_window) {
            return;
        }
        let window = full.intersect(&grid_window);
        let compute_weight = |square: usize| (FRAC_PI_2 * (square as f32).sqrt() / radius as f32).cos().powi(2);
        let mut radial_weights: Vec<f32> = (0..radius * radius).map(compute_weight).collect();
        radial_weights.resize(3 * radius * radius + 1, 0.0);

        let [row_length, row_count, plane_count] = window.size;
        let get_displacement = |index: [usize; 3]| [0, 1, 2].map(|a| window.start[a] + index[a] as isize - centre[a]);
        let source = window.extract_volume(volume, prepared.scale);
        for (index, row) in iter_indices([1, row_count, plane_count]).zip(source.data.chunks(row_length)) {
            let displacement @ [first_x, y, z] = get_displacement(index);
            let first = compute_offset(CUBE_SIZE, [0, 1, 2].map(|a| target[a].wrapping_add_signed(displacement[a])));
            self.values[first..][..row_length].copy_from_slice(row);
            for (weight, x) in self.weights[first..][..row_length].iter_mut().zip(first_x..) {
                *weight = radial_weights[(x * x + y * y + z * z) as usize];
            }
        }
    }

    fn sum_squared_weights(&self) -> f32 {
        self.weights.iter().map(|weight| weight * weight).sum::<f32>().max(f32::MIN_POSITIVE)
    }

    /// Returns the unnormalised power of each of [`COEFFICIENTS`].
    fn compute_powers(&self) -> Vec<f32> {
        let weighted = self.values.iter().zip(&self.weights).map(|(value, weight)| Complex32::from(value * weight));
        let spectrum = Spectrum::compute(weighted.collect(), CUBE_SIZE, 0.5);
        COEFFICIENTS.iter().map(|&(offset, ..)| spectrum.coefficients[offset].norm_sqr()).collect()
    }

    fn compute_shell_powers(&self) -> ShellPowers {
        let squared_weight = self.sum_squared_weights();
        compute_shell_medians(&self.compute_powers()).map(|power| power / squared_weight)
    }

    /// Returns the spectrum that the densest voxels indicate for the window. They are far from the edge of a mask,
    /// which has power at all frequencies.
    ///
    /// The values are high-pass filtered before they are weighted, so that the weights' own edges add little.
    fn compute_core_powers(&self) -> ShellPowers {
        let smoothed = apply_box_filter(Volume { size: CUBE_SIZE, data: self.values.clone() });
        let central = smoothed.iter().zip(&self.weights).filter(|(_, weight)| **weight > 0.25);
        let peak = central.fold(f32::MIN_POSITIVE, |peak, (&value, _)| peak.max(value));
        let [low, high] = CORE_DENSITY_RANGE.map(|fraction| fraction * peak);
        let weigh = |(value, weight): (&f32, &f32)| weight * ((value - low) / (high - low)).clamp(0.0, 1.0);
        let core = WeightedRegion {
            values: self.values.iter().zip(&smoothed).map(|(value, mean)| value - mean).collect(),
            weights: smoothed.iter().zip(&self.weights).map(weigh).collect(),
        };
        let box_gains: [f32; EDGE_LENGTH] =
            std::array::from_fn(|k| (1.0 + 2.0 * (TAU * k as f32 / EDGE_LENGTH as f32).cos()) / 3.0);
        let (mut powers, factor) = (core.compute_powers(), WINDOW_TO_CORE_POWER_RATIO / core.sum_squared_weights());
        for (power, &(offset, ..)) in powers.iter_mut().zip(&*COEFFICIENTS) {
            let gain = 1.0 - unravel_offset(CUBE_SIZE, offset).iter().map(|&k| box_gains[k]).product::<f32>();
            *power *= factor / (gain * gain).max(1e-6);
        }
        compute_shell_medians(&powers)
    }
}

/// The median ignores the streaks that the faces of a cropped box cause.
fn compute_shell_medians(powers: &[f32]) -> ShellPowers {
    let mut shells: [Vec<f32>; NYQUIST_SHELL + 1] = Default::default();
    COEFFICIENTS.iter().zip(powers).for_each(|(&(_, shell, _), &power)| shells[shell].push(power));
    shells.map(|mut powers| {
        let middle = powers.len() / 2;
        select_rank(&mut powers, middle)
    })
}

/// Returns the resolution at which `powers` or `core_powers` first fall off, or `powers` last exceed the noise before
/// that. At lower frequencies the solvent's windows can contain the particle's halo.
fn find_resolution(powers: &ShellPowers, core_powers: Option<&ShellPowers>, noise_powers: &ShellPowers) -> f32 {
    // A margin is the logarithm of a power's ratio to its limit.
    let compute_margin = |power: f32, limit: f32| (power / limit.max(f32::MIN_POSITIVE)).clamp(1e-30, 1e30).ln();
    let (mut max_weighted_power, mut falloff_margins) = (0.0f32, ShellPowers::default());
    for shell in FIRST_SHELL..=NYQUIST_SHELL {
        let weight = shell.pow(3) as f32;
        max_weighted_power = max_weighted_power.max(powers[shell] * weight);
        let power = core_powers.map_or(powers[shell], |core_powers| powers[shell].min(core_powers[shell]));
        falloff_margins[shell] = compute_margin(power * weight, MIN_RELATIVE_POWER * max_weighted_power);
    }
    let get_noise_margin = |shell: usize| compute_margin(powers[shell], MIN_POWER_TO_NOISE_RATIO * noise_powers[shell]);
    let get_margin = |shell: usize| falloff_margins[shell].min(get_noise_margin(shell));
    let shells = (FIRST_SHELL..=NYQUIST_SHELL).take_while(|&shell| falloff_margins[shell] >= 0.0);
    let box_length = EDGE_LENGTH as f32 * GRID_SPACING_ANGSTROM as f32;
    match shells.filter(|&shell| get_noise_margin(shell) >= 0.0).last() {
        Some(NYQUIST_SHELL) => box_length / NYQUIST_SHELL as f32,
        Some(shell) => {
            let fraction = get_margin(shell) / (get_margin(shell) - get_margin(shell + 1));
            RESOLUTION_FACTOR * box_length / (shell as f32 + fraction)
        }
        None => RESOLUTION_FACTOR * box_length / (FIRST_SHELL - 1) as f32,
    }
}

fn has_missing_direction(powers: &[f32], shell_powers: &ShellPowers) -> bool {
    let mut sums = [(0.0, 0.0); DIRECTION_COUNT];
    for (&(_, shell, direction), power) in COEFFICIENTS.iter().zip(powers) {
        if ANISOTROPY_SHELLS.contains(&shell) {
            sums[direction] = (sums[direction].0 + power / shell_powers[shell], sums[direction].1 + 1.0);
        }
    }
    let mut means: [f32; DIRECTION_COUNT] = sums.map(|(sum, count)| sum / count);
    select_rank(&mut means, 0) < MIN_DIRECTIONAL_POWER * select_rank(&mut means, DIRECTION_COUNT / 2)
}
