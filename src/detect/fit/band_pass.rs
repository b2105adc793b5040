//! Splits a cube of density into the fit's four resolution bands.

use std::sync::LazyLock;

use crate::geometry::{GridShape, Volume};
use crate::map::GRID_SPACING_ANGSTROM;
use crate::numeric::fft::{Complex32, Spectrum};

/// The edge length of the fit's cube, in voxels.
pub const EDGE_LENGTH: usize = 48;
pub const CUBE_SIZE: GridShape = [EDGE_LENGTH; 3];
/// The coarse and the fine resolution limit of each band.
const BAND_LIMITS_ANGSTROM: [[f32; 2]; 4] = [[30.0, 10.0], [16.0, 7.0], [10.0, 5.0], [7.0, 4.2]];

/// Gains by squared wave number. Each band is real, so two bands share an inverse transform as its real and imaginary
/// parts.
static PAIRED_GAINS: LazyLock<[Vec<Complex32>; 2]> = LazyLock::new(|| {
    let tabulate_pair = |first_band: usize| {
        let compute_pair = |squared_wave_number: usize| {
            let frequency = (squared_wave_number as f32).sqrt() / (EDGE_LENGTH as f32 * GRID_SPACING_ANGSTROM as f32);
            let [real, imaginary] = [0, 1].map(|i| compute_gain(BAND_LIMITS_ANGSTROM[first_band + i], frequency));
            Complex32::new(real, imaginary) / EDGE_LENGTH.pow(3) as f32
        };
        (0..=3 * (EDGE_LENGTH / 2).pow(2)).map(compute_pair).collect()
    };
    [0, 2].map(tabulate_pair)
});

/// Returns a band's gain at `frequency`, in 1/Å.
fn compute_gain([coarse_limit, fine_limit]: [f32; 2], frequency: f32) -> f32 {
    (1.0 - (-(frequency * coarse_limit).powi(2)).exp()) / (1.0 + (12.0 * (frequency * fine_limit - 1.0)).exp())
}

/// Returns the four band-pass filtered copies of `cube`, coarsest first.
pub fn split_bands(cube: &Volume) -> [Volume; 4] {
    assert_eq!(cube.size, CUBE_SIZE);
    let spectrum = Spectrum::compute(cube.data.iter().map(Complex32::from).collect(), CUBE_SIZE, 0.5);
    let squares: [usize; EDGE_LENGTH] = std::array::from_fn(|k| k.min(EDGE_LENGTH - k).pow(2));
    let filter_pair = |mut filtered: Spectrum, gains: &[Complex32]| {
        for (row_index, row) in filtered.coefficients.chunks_exact_mut(EDGE_LENGTH).enumerate() {
            let gains = &gains[squares[row_index % EDGE_LENGTH] + squares[row_index / EDGE_LENGTH]..];
            row.iter_mut().zip(squares).for_each(|(coefficient, square)| *coefficient *= gains[square]);
        }
        let values = filtered.invert();
        [values.iter().map(|value| value.re).collect(), values.iter().map(|value| value.im).collect()]
    };
    let [a, b] = filter_pair(spectrum.clone(), &PAIRED_GAINS[0]);
    let [c, d] = filter_pair(spectrum, &PAIRED_GAINS[1]);
    [a, b, c, d].map(|data| Volume { size: CUBE_SIZE, data })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_band_scales_plane_wave_by_its_gain() {
        for wave_vector in [[3, 0, 0], [1, 7, 2], [9, 4, 13], [0, 20, 5]] {
            let cube = Volume::from_fn(CUBE_SIZE, |index| {
                let phase = (0..3).map(|axis| wave_vector[axis] * index[axis]).sum::<usize>() % EDGE_LENGTH;
                (std::f32::consts::TAU * phase as f32 / 48.0 + 1.0).cos()
            });
            let frequency = (wave_vector.iter().map(|k| k * k).sum::<usize>() as f32).sqrt() / 96.0;
            for (band, limits) in split_bands(&cube).iter().zip(BAND_LIMITS_ANGSTROM) {
                let gain = compute_gain(limits, frequency);
                let is_scaled = |(output, input): (&f32, &f32)| (output - gain * input).abs() < 1e-4;
                assert!(band.data.iter().zip(&cube.data).all(is_scaled), "{wave_vector:?}");
            }
        }
    }
}
