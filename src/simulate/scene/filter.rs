//! The random Fourier filter of a scene: resolution, sharpening, anisotropy and the noise spectrum.

use std::f32::consts::TAU;

use nalgebra::Vector3;
use rand::prelude::*;

use super::parameters::SceneParameters;
use super::random::{draw_direction, draw_log_uniform};
use crate::map::GRID_SPACING_ANGSTROM;
use crate::simulate::fourier::RowGains;
use crate::simulate::render::TransferFunction;

/// Resampling to 2 Å voxels removes nearly everything beyond this resolution.
const FINEST_RESOLUTION_ANGSTROM: f32 = 3.6;
/// This sharpening, in Å², compensates for part of the blur of trilinear splatting.
const SPLATTING_B_FACTOR: f32 = 30.0;
/// The number of radial table entries up to the band limit, uniform in squared frequency.
const TABLE_LENGTH: usize = 512;
/// The band limit is where the low-pass filter has fallen to the exponential of minus this.
const BAND_LIMIT_EXPONENT: f32 = 5.5;

/// The gains of sharp atoms, blurred atoms and noise at each frequency.
pub struct SceneFilter {
    /// All gains are zero beyond this frequency, in cycles per voxel.
    pub max_frequency: f32,
    /// The additional B factor of the blurred component, in Å².
    pub blurred_b_factor: f32,
    /// Whether the map imitates a sharper one after low-pass filtering, which leaves little noise.
    pub is_low_passed: bool,
    /// The isotropic gains, followed by zeros.
    radial_gains: Box<[[f32; 3]; TABLE_LENGTH + 1]>,
    /// The direction of poor resolution.
    axis: Vector3<f32>,
    /// The factors on the squared frequency along `axis` in the exponents of the signal's and the noise's attenuation.
    smear: [f32; 2],
    /// The fraction of the amplitude that is lost within the missing cone about `axis`.
    cone_depth: f32,
    /// The squared cosine of the cone's half-angle.
    cone_squared_cosine: f32,
}

impl SceneFilter {
    /// Draws a filter. `max_b_factor` is the largest B factor of a fragment, and `is_overfitted` selects streaky noise
    /// that peaks near the resolution limit.
    pub fn draw(
        parameters: &SceneParameters,
        max_b_factor: f32,
        is_overfitted: bool,
        rng: &mut SmallRng,
    ) -> SceneFilter {
        let squared_resolution = parameters.resolution.powi(2);
        let is_low_passed = parameters.resolution > 6.0 && !is_overfitted && parameters.draw_extreme(0.2, rng);
        let is_unsharpened = is_low_passed || parameters.is_negative_stain;
        let mut transfer = TransferFunction {
            inverse_squared_voxel_size: GRID_SPACING_ANGSTROM.powi(-2) as f32,
            resolution: parameters.resolution.max(FINEST_RESOLUTION_ANGSTROM),
            steepness: draw_log_uniform(rng, if is_low_passed { 5.0 } else { 9.0 }, 40.0),
            b_factor: rng.random_range(if is_unsharpened { -1.0..6.0 } else { -4.0..9.0 }) * squared_resolution
                - SPLATTING_B_FACTOR,
            blurred_b_factor: draw_log_uniform(rng, 60.0, 500.0).max(max_b_factor),
            solvent_fraction: rng.random_range(0.3..0.92),
            solvent_b_factor: draw_log_uniform(rng, 400.0, 1400.0),
        };
        // At low resolution, only a loss of the lowest frequencies leaves the dark halo of stain or of the CTF.
        if parameters.is_negative_stain || parameters.resolution > 10.0 && parameters.draw_extreme(0.4, rng) {
            transfer.solvent_fraction = rng.random_range(0.0..0.85);
            transfer.solvent_b_factor = draw_log_uniform(rng, 2000.0, 20_000.0);
        }
        // The depth, the period in cycles per voxel and the phase of ripples from FSC weighting and sharpening.
        let ripples = [(); 2].map(|()| [0.0..0.15, 0.08..0.4, 0.0..TAU].map(|range| rng.random_range(range)));
        // Noise with its own B factor rises relative to the signal toward the resolution limit.
        let noise_b_factor = match is_overfitted {
            true => Some(rng.random_range(-14.0..-4.0) * squared_resolution),
            false => rng.random_bool(0.5).then(|| rng.random_range(-6.0..2.0) * squared_resolution),
        };
        if is_overfitted {
            transfer.steepness = transfer.steepness.max(20.0);
        }
        let relative_limit = (1.0 + BAND_LIMIT_EXPONENT / transfer.steepness).min(1.7);
        let max_frequency = relative_limit * GRID_SPACING_ANGSTROM as f32 / transfer.resolution;
        let compute_gains = |index: usize| {
            let square = max_frequency.powi(2) * index as f32 / TABLE_LENGTH as f32;
            let compute_ripple =
                |[depth, period, phase]: [f32; 3]| depth * (TAU * square.sqrt() / period + phase).sin();
            let ripple = 1.0 + ripples.map(compute_ripple).iter().sum::<f32>();
            let [sharp, blurred] = transfer.compute_gains(square).map(|gain| gain * ripple);
            let noise = noise_b_factor
                .map_or(sharp, |b| transfer.compute_low_pass(square) * transfer.compute_attenuation(b, square));
            // Tiny gains would produce subnormal numbers, which are slow.
            [sharp, blurred, noise].map(|gain| if gain < 1e-6 || index == TABLE_LENGTH { 0.0 } else { gain })
        };
        let to_smear =
            |relative_b_factor: f32| relative_b_factor * squared_resolution * transfer.inverse_squared_voxel_size / 4.0;
        let signal_smear = if rng.random_bool(0.3) { to_smear(rng.random_range(1.0..12.0)) } else { 0.0 };
        let noise_smear = if is_overfitted { to_smear(draw_log_uniform(rng, 3.0, 300.0)) } else { signal_smear };
        let has_cone = parameters.draw_extreme(if parameters.is_negative_stain { 0.35 } else { 0.12 }, rng);
        SceneFilter {
            max_frequency,
            blurred_b_factor: transfer.blurred_b_factor,
            is_low_passed,
            radial_gains: Box::new(std::array::from_fn(compute_gains)),
            axis: draw_direction(rng).cast(),
            smear: [signal_smear, noise_smear],
            cone_depth: if has_cone { rng.random_range(0.6..1.3_f32).min(1.0) } else { 0.0 },
            cone_squared_cosine: rng.random_range(15.0..42.0_f32).to_radians().cos().powi(2),
        }
    }

    /// Sets `gains` for the frequencies `xs` of the row at `y` and `z`.
    pub fn compute_row_gains(&self, xs: &[f32], y: f32, z: f32, gains: &mut RowGains) {
        /// The inverse width of the cone's soft edge, in squared cosine.
        const CONE_EDGE_SLOPE: f32 = 7.0;
        /// The cone spares frequencies below the root of this, which every view measures.
        const CONE_APEX_SQUARE: f32 = 1e-4;
        let (row_square, row_projection) = (y * y + z * z, y * self.axis.y + z * self.axis.z);
        let (first, second, noise) =
            (&mut gains.first[..xs.len()], &mut gains.second[..xs.len()], &mut gains.noise[..xs.len()]);
        let table_scale = TABLE_LENGTH as f32 / self.max_frequency.powi(2);
        for (i, x) in xs.iter().enumerate() {
            let index = ((x * x + row_square) * table_scale + 0.5) as u32 as usize;
            [first[i], second[i], noise[i]] = self.radial_gains[index.min(TABLE_LENGTH)];
        }
        if self.smear == [0.0; 2] && self.cone_depth == 0.0 {
            return;
        }
        for (i, x) in xs.iter().enumerate() {
            let axial_square = (x * self.axis.x + row_projection).powi(2);
            let squared_cosine = axial_square / (x * x + row_square + CONE_APEX_SQUARE);
            let in_cone = (0.5 + CONE_EDGE_SLOPE * (squared_cosine - self.cone_squared_cosine)).clamp(0.0, 1.0);
            // The denominator is the start of the exponential series.
            let attenuate =
                |exponent: f32| (1.0 - self.cone_depth * in_cone) / (1.0 + exponent * (1.0 + 0.5 * exponent));
            let signal_gain = attenuate(self.smear[0] * axial_square);
            first[i] *= signal_gain;
            second[i] *= signal_gain;
            noise[i] *= attenuate(self.smear[1] * axial_square);
        }
    }
}
