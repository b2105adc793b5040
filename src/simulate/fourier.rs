//! Fourier filtering of two volumes in one complex transform.

use rand::prelude::*;
use rayon::prelude::*;

use crate::geometry::{GridShape, Volume};
use crate::numeric::fft::{Complex32, Spectrum};

/// Two real volumes of one shape, stored as the real and imaginary parts of one complex volume.
pub(super) struct VolumePair {
    pub shape: GridShape,
    pub values: Vec<Complex32>,
}

/// The gains of the frequencies along one row of a spectrum.
pub(super) struct RowGains {
    /// Applied to the first volume.
    pub first: Vec<f32>,
    /// Applied to the second volume.
    pub second: Vec<f32>,
    pub noise: Vec<f32>,
}

impl VolumePair {
    pub fn zeros(shape: GridShape) -> VolumePair {
        VolumePair { shape, values: vec![Complex32::ZERO; shape.iter().product()] }
    }

    /// Filters each volume and returns their sum. `compute_gains` takes a squared frequency in cycles per voxel.
    pub fn filter_and_add(self, compute_gains: impl Fn(f32) -> [f32; 2] + Sync) -> Volume {
        let scale = 1.0 / self.values.len() as f32;
        let mut spectrum = Spectrum::compute(self.values, self.shape, 0.5);
        let [xs, ys, zs] = [0, 1, 2].map(|axis| spectrum.list_frequencies(axis));
        spectrum.coefficients.par_chunks_mut(xs.len()).enumerate().for_each(|(row_index, row)| {
            let row_square = ys[row_index % ys.len()].powi(2) + zs[row_index / ys.len()].powi(2);
            for (coefficient, x) in row.iter_mut().zip(&xs) {
                // The inverse transform of (A + iB)·(g − ih) has the real part gA + hB, because g and h are even.
                let [g, h] = compute_gains(row_square + x.powi(2));
                *coefficient *= Complex32::new(g, -h) * scale;
            }
        });
        Volume { size: self.shape, data: spectrum.invert().iter().map(|value| value.re).collect() }
    }

    /// Returns the sum of the filtered volumes as the first volume, and filtered Gaussian noise as the second. The
    /// noise is drawn in Fourier space, so it needs no transform of its own.
    ///
    /// `compute_gains(xs, y, z, gains)` sets the gains of one row of frequencies. They must be even in the frequency,
    /// and zero beyond `max_frequency`.
    pub fn filter_with_noise(
        self,
        max_frequency: f32,
        compute_gains: impl Fn(&[f32], f32, f32, &mut RowGains),
        rng: &mut SmallRng,
    ) -> VolumePair {
        let scale = 0.5 / self.values.len() as f32;
        let mut spectrum = Spectrum::compute(self.values, self.shape, max_frequency);
        let [xs, ys, zs] = [0, 1, 2].map(|axis| spectrum.list_frequencies(axis));
        let ([nx, ny, nz], coefficients) = (spectrum.shape, &mut spectrum.coefficients);
        let negate = |index: usize, count: usize| if index == 0 { 0 } else { count - index };
        let mut gains = RowGains { first: vec![0.0; nx], second: vec![0.0; nx], noise: vec![0.0; nx] };
        for row in 0..ny * nz {
            let (y, z) = (row % ny, row / ny);
            let opposite_row = negate(y, ny) + ny * negate(z, nz);
            if row > opposite_row {
                continue;
            }
            if ys[y].powi(2) + zs[z].powi(2) > max_frequency.powi(2) {
                [row, opposite_row].into_iter().for_each(|row| coefficients[row * nx..][..nx].fill(Complex32::ZERO));
                continue;
            }
            compute_gains(&xs, ys[y], zs[z], &mut gains);
            for x in 0..if row == opposite_row { nx / 2 + 1 } else { nx } {
                let (index, opposite_index) = (row * nx + x, opposite_row * nx + negate(x, nx));
                let (own, opposite) = (coefficients[index], coefficients[opposite_index].conj());
                // The spectra of the two volumes are (own + opposite) / 2 and (own − opposite) / 2i.
                let (first, second) = ((own + opposite) * gains.first[x], (own - opposite) * gains.second[x]);
                let sum = Complex32::new(first.re + second.im, first.im - second.re) * scale;
                // Uniform amplitudes suffice, because each voxel is a sum of thousands of them.
                let (bits, noise_scale) = (rng.next_u64(), gains.noise[x] / i32::MAX as f32);
                let noise = Complex32::new((bits as i32) as f32, (bits >> 32) as i32 as f32) * noise_scale;
                if index == opposite_index {
                    coefficients[index] = sum;
                } else {
                    coefficients[index] = sum + Complex32::new(-noise.im, noise.re);
                    coefficients[opposite_index] = sum.conj() + Complex32::new(noise.im, noise.re);
                }
            }
        }
        VolumePair { shape: self.shape, values: spectrum.invert() }
    }
}

#[cfg(test)]
mod tests {
    use std::f32::consts::TAU;

    use super::*;

    #[test]
    fn each_wave_is_scaled_by_its_gain() {
        let shape = [12, 10, 7];
        let create_wave = |wave_vector: [f32; 3]| {
            Volume::from_fn(shape, |index| {
                (1.0 + (0..3).map(|a| TAU * wave_vector[a] * index[a] as f32 / shape[a] as f32).sum::<f32>()).cos()
            })
        };
        let (first, second) = (create_wave([3.0, 0.0, 0.0]), create_wave([0.0, 2.0, -1.0]));
        let create_pair = || VolumePair {
            shape,
            values: first.data.iter().zip(&second.data).map(|(&a, &b)| Complex32::new(a, b)).collect(),
        };
        let sum = create_pair().filter_and_add(|square| [square, 1.0 - square]);
        let compute_gains = |xs: &[f32], y: f32, z: f32, gains: &mut RowGains| {
            for (i, x) in xs.iter().enumerate() {
                let square = x * x + y * y + z * z;
                (gains.first[i], gains.second[i], gains.noise[i]) = (square, 1.0 - square, 0.01);
            }
        };
        let noisy = create_pair().filter_with_noise(1.0, compute_gains, &mut SmallRng::seed_from_u64(0));
        for i in 0..sum.data.len() {
            let expected = first.data[i] / 16.0 + second.data[i] * (1.0 - 1.0 / 25.0 - 1.0 / 49.0);
            assert!((sum.data[i] - expected).abs() < 1e-5 && (noisy.values[i].re - expected).abs() < 1e-5);
        }
        let variance = noisy.values.iter().map(|value| value.im * value.im).sum::<f32>() / sum.data.len() as f32;
        assert!((variance / (840.0 * 1e-4 * 2.0 / 3.0) - 1.0).abs() < 0.15, "{variance}");
    }
}
