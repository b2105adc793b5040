//! Computes the cryo-EM map of a set of atoms under fixed imaging conditions.

use rand::prelude::*;
use rand_distr::StandardNormal;
use rayon::prelude::*;

use super::fourier::VolumePair;
use crate::error::{Classify, ErrorKind, Result, ensure};
use crate::geometry::{Bounds, GridShape, Point, Vector, Volume};
use crate::numeric::fft::Complex32;
use crate::numeric::interpolate::compute_trilinear_weights;
use crate::structure::Element;
use crate::truth::Reference;

/// The solvent around the structure, if no box size is given.
pub(super) const MARGIN_ANGSTROM: f64 = 16.0;
/// The peak memory is 20 bytes per voxel.
const MAX_VOXEL_COUNT: f64 = (1 << 30) as f64;
/// Each atom is a mixture of a sharp component and one with this additional B factor, in Å².
const BLURRED_B_FACTOR: f32 = 200.0;

/// The imaging conditions and the grid of a simulated map.
pub struct ImagingOptions {
    /// The resolution in Å, at which the low-pass filter halves amplitudes.
    pub resolution: f64,
    /// The standard deviation of the noise, as a fraction of the peak density.
    pub noise: f64,
    /// The voxel size in Å.
    pub voxel_size: f64,
    /// Voxels along each edge of a cubic box. `None` fits the box to the structure.
    pub box_size: Option<usize>,
    /// The number of quantisation levels from zero to the peak density. `None` disables quantisation.
    pub level_count: Option<u16>,
    /// The seed of the noise.
    pub seed: u64,
}

/// An atom as a source of electron scattering.
#[derive(Clone, Copy, Debug)]
pub struct Scatterer {
    /// The position in Å.
    pub position: Point,
    /// The scattering amplitude, which is 1 for a carbon atom at full occupancy.
    pub weight: f32,
    /// The B factor in Å².
    pub b_factor: f32,
}

/// The box of a simulated map is unusable.
#[derive(Debug, thiserror::Error)]
pub enum BoxSizeError {
    #[error("the box has {actual} voxels along each edge, and the structure needs {required}")]
    TooSmall { required: f64, actual: f64 },
    #[error("the box would have {} × {} × {} voxels, and the limit is {MAX_VOXEL_COUNT} in all", .shape[0], .shape[1], .shape[2])]
    TooLarge { shape: [f64; 3] },
}

/// Returns the atoms of the complete assemblies of `reference`.
pub fn collect_scatterers(reference: &Reference) -> Vec<Scatterer> {
    let atoms = reference.iter_atoms();
    atoms
        .map(|(atom, position)| Scatterer {
            position,
            weight: get_scattering_factor(atom.element),
            b_factor: atom.b_factor,
        })
        .collect()
}

/// Returns the map of `atoms` and the position of its first voxel. The peak density before noise is 1.
pub fn simulate_map(atoms: &[Scatterer], imaging: &ImagingOptions) -> Result<(Volume, Point)> {
    let (shape, origin) = compute_box(atoms, imaging)?;
    let baseline = get_baseline_b_factor(atoms.iter().map(|atom| atom.b_factor).collect());
    let mut density = VolumePair::zeros(shape);
    for atom in atoms {
        let position = (atom.position - origin) / imaging.voxel_size;
        add_atom(&mut density, position.into(), atom.weight, (atom.b_factor - baseline) / BLURRED_B_FACTOR);
    }

    let resolution = imaging.resolution as f32;
    let transfer = TransferFunction {
        inverse_squared_voxel_size: imaging.voxel_size.powi(-2) as f32,
        resolution,
        steepness: 12.0,
        b_factor: 2.0 * resolution * resolution,
        blurred_b_factor: BLURRED_B_FACTOR,
        solvent_fraction: 0.6,
        solvent_b_factor: 600.0,
    };
    let mut map = density.filter_and_add(|squared_frequency| transfer.compute_gains(squared_frequency));
    let peak = map.data.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
    map.data.iter_mut().for_each(|value| *value /= peak);

    if imaging.noise > 0.0 {
        let white_noise = generate_white_noise(shape, imaging.seed);
        let noise = white_noise.filter_and_add(|squared_frequency| [transfer.compute_low_pass(squared_frequency), 0.0]);
        let variance = noise.data.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / noise.data.len() as f64;
        let scale = (imaging.noise / variance.sqrt()) as f32;
        map.data.iter_mut().zip(noise.data).for_each(|(value, noise)| *value += scale * noise);
    }
    if let Some(level_count) = imaging.level_count.map(f32::from) {
        // Adding zero converts −0 to +0, which compresses better.
        map.data.iter_mut().for_each(|value| *value = (*value * level_count).round() / level_count + 0.0);
    }
    Ok((map, origin))
}

/// The isotropic gain of each spatial frequency. The methods take the squared frequency, in cycles per voxel.
pub(super) struct TransferFunction {
    /// In Å⁻².
    pub inverse_squared_voxel_size: f32,
    /// The resolution in Å, at which the low-pass filter halves amplitudes.
    pub resolution: f32,
    /// The slope of the logistic low-pass filter.
    pub steepness: f32,
    /// The B factor of all atoms, in Å². A negative value sharpens.
    pub b_factor: f32,
    /// The additional B factor of the blurred component, in Å².
    pub blurred_b_factor: f32,
    /// The fraction of the contrast that the solvent cancels at zero frequency.
    pub solvent_fraction: f32,
    /// The B factor of the solvent term, in Å².
    pub solvent_b_factor: f32,
}

impl TransferFunction {
    /// Returns the gains of the sharp and of the blurred component.
    pub fn compute_gains(&self, squared_frequency: f32) -> [f32; 2] {
        let attenuate = |b_factor| self.compute_attenuation(b_factor, squared_frequency);
        let contrast = 1.0 - self.solvent_fraction * attenuate(self.solvent_b_factor);
        let gain = self.compute_low_pass(squared_frequency) * attenuate(self.b_factor) * contrast;
        [gain, gain * attenuate(self.blurred_b_factor)]
    }

    pub fn compute_low_pass(&self, squared_frequency: f32) -> f32 {
        let excess = (squared_frequency * self.inverse_squared_voxel_size).sqrt() * self.resolution - 1.0;
        1.0 / (1.0 + (self.steepness * excess).min(60.0).exp())
    }

    /// Returns the Debye-Waller factor of `b_factor`.
    pub fn compute_attenuation(&self, b_factor: f32, squared_frequency: f32) -> f32 {
        (-b_factor * squared_frequency * self.inverse_squared_voxel_size / 4.0).exp()
    }
}

/// Splats an atom at `position`, in voxels, with `blurred_fraction` of its `weight` in the blurred component.
#[inline]
fn add_atom(density: &mut VolumePair, position: [f64; 3], weight: f32, blurred_fraction: f32) {
    let Some(corners) = compute_trilinear_weights(density.shape, position) else { return };
    let blurred_fraction = if blurred_fraction > 0.0 { blurred_fraction.min(1.0) } else { 0.0 };
    let components = Complex32::new(weight * (1.0 - blurred_fraction), weight * blurred_fraction);
    corners.into_iter().for_each(|(index, corner_weight)| density.values[index] += components * corner_weight);
}

/// Returns the 10th percentile of `b_factors`. The resolution accounts for the blur up to that value.
pub(super) fn get_baseline_b_factor(mut b_factors: Vec<f32>) -> f32 {
    let rank = b_factors.len() / 10;
    *b_factors.select_nth_unstable_by(rank, f32::total_cmp).1
}

/// Returns the shape of the map and the position of its first voxel.
fn compute_box(atoms: &[Scatterer], imaging: &ImagingOptions) -> Result<(GridShape, Point)> {
    let voxel_size = imaging.voxel_size;
    let bounds = Bounds::from_points(atoms.iter().map(|atom| atom.position));
    let Bounds { min, max } = bounds.or_kind(ErrorKind::InvalidStructure, || "the structure has no atoms")?;
    let extent = max - min;
    let shape = match imaging.box_size {
        Some(edge_length) => Vector::repeat(edge_length as f64),
        // A multiple of four has small prime factors, which makes the FFT faster.
        None => extent.map(|length| ((length + 2.0 * MARGIN_ANGSTROM) / voxel_size / 4.0).ceil() * 4.0),
    };
    let required = (extent.max() / voxel_size).ceil() + 3.0;
    ensure!(
        imaging.box_size.is_none() || shape.x >= required,
        InvalidArgument,
        BoxSizeError::TooSmall { required, actual: shape.x }
    );
    ensure!(shape.product() <= MAX_VOXEL_COUNT, InvalidArgument, BoxSizeError::TooLarge { shape: shape.into() });
    // The origin is a multiple of the voxel size, as in most deposited maps.
    let origin = min + (extent - shape.add_scalar(-1.0) * voxel_size) / 2.0;
    Ok((shape.map(|n| n as usize).into(), origin.map(|value| (value / voxel_size).round() * voxel_size)))
}

/// Returns the electron scattering factor at zero angle, relative to carbon. Other elements count as sulphur.
pub(super) fn get_scattering_factor(element: Element) -> f32 {
    match element {
        Element::Carbon => 1.0,
        Element::Nitrogen => 0.88,
        Element::Oxygen => 0.79,
        Element::Other => 2.06,
    }
}

fn generate_white_noise(shape: GridShape, seed: u64) -> VolumePair {
    let mut noise = VolumePair::zeros(shape);
    // Each section has its own generator, so that the result does not depend on the number of threads.
    noise.values.par_chunks_mut(shape[0] * shape[1]).enumerate().for_each(|(z, section)| {
        let mut rng = StdRng::seed_from_u64(seed.wrapping_add(z as u64));
        section.fill_with(|| Complex32::new(rng.sample(StandardNormal), 0.0));
    });
    noise
}
