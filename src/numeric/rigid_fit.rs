//! Gauss-Newton steps that maximise the correlation of a rigid density with samples of a map.
//!
//! The steps are inverse compositional: they use the rigid density's gradients instead of the map's, so each costs one
//! interpolation of the map and seven dot products.

use nalgebra::{Matrix6, Vector6};

use super::simd::{LANES, dispatch_simd};
use crate::geometry::{Point, Pose, Vector, Volume};

/// The comparison of a [`LinearizedDensity`] with samples of a map. It is zero if the samples are constant.
#[derive(Clone, Copy, Debug, Default)]
pub struct Projection {
    pub correlation: f64,
    /// The norm of the samples after the subtraction of their mean.
    pub norm: f64,
    /// The dot products of the normalised samples with the derivatives.
    gradient: Vector6<f64>,
}

/// The values of a rigid density at some points, and their derivatives by its pose.
pub struct LinearizedDensity {
    /// The values with zero mean and unit norm, then their three derivatives by rotation and three by translation,
    /// with zero mean and orthogonal to the values. The padding is zero.
    rows: [Vec<[f32; LANES]>; 7],
    /// The inverse of the derivatives' Gram matrix.
    inverse_hessian: Matrix6<f64>,
    point_count: usize,
}

impl LinearizedDensity {
    /// Linearises `volume` at the voxels with `offsets`, which must be at least three voxels from its faces. `points` are
    /// their positions in Å from the centre of rotation.
    pub fn new(volume: &Volume, voxel_size: f64, offsets: &[usize], points: &[Point]) -> LinearizedDensity {
        let strides = [1, volume.size[0], volume.size[0] * volume.size[1]];
        // Second-order differences halve the gradient in the fine bands, so that steps overshoot. These are sixth-order.
        let differentiate = |offset: usize, stride: usize| {
            let difference = |n: usize| f64::from(volume.data[offset + n * stride] - volume.data[offset - n * stride]);
            (45.0 * difference(1) - 9.0 * difference(2) + difference(3)) / (60.0 * voxel_size)
        };
        let linearize = |(&offset, point): (&usize, &Point)| {
            let gradient = Vector::from(strides.map(|stride| differentiate(offset, stride)));
            let torque = point.coords.cross(&gradient);
            (
                f64::from(volume.data[offset]),
                Vector6::new(torque.x, torque.y, torque.z, gradient.x, gradient.y, gradient.z),
            )
        };
        let (mut values, mut jacobians): (Vec<f64>, Vec<Vector6<f64>>) =
            offsets.iter().zip(points).map(linearize).unzip();

        let point_count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / point_count;
        let mean_jacobian = jacobians.iter().sum::<Vector6<f64>>() / point_count;
        let norm = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>().sqrt();
        values.iter_mut().for_each(|value| *value = (*value - mean) / norm);
        let projection: Vector6<f64> = jacobians.iter().zip(&values).map(|(jacobian, &value)| jacobian * value).sum();
        for (jacobian, &value) in jacobians.iter_mut().zip(&values) {
            *jacobian = (*jacobian - mean_jacobian - projection * value) / norm;
        }

        let hessian: Matrix6<f64> = jacobians.iter().map(|jacobian| jacobian * jacobian.transpose()).sum();
        let rows = std::array::from_fn(|row| {
            let mut blocks = vec![[0.0; LANES]; values.len().div_ceil(LANES)];
            for (point, element) in blocks.as_flattened_mut()[..values.len()].iter_mut().enumerate() {
                *element = if row == 0 { values[point] } else { jacobians[point][row - 1] } as f32;
            }
            blocks
        });
        LinearizedDensity {
            rows,
            inverse_hessian: hessian.try_inverse().unwrap_or_default(),
            point_count: points.len(),
        }
    }

    /// Compares the density with `samples`, one for each of its points. It overwrites their padding.
    pub fn project_samples(&self, samples: &mut [[f32; LANES]]) -> Projection {
        dispatch_simd(
            #[inline(always)]
            || {
                samples.as_flattened_mut()[self.point_count..].fill(0.0);
                let sum = dot(samples, std::iter::repeat(&[1.0; LANES]));
                let sum_of_squares = dot(samples, samples.iter());
                let squared_norm = sum_of_squares - sum * sum / self.point_count as f64;
                let (mut products, mut norm) = ([0.0; 7], 0.0);
                if squared_norm > 1e-5 * sum_of_squares {
                    norm = squared_norm.sqrt();
                    for (product, row) in products.iter_mut().zip(&self.rows) {
                        *product = dot(samples, row.iter()) / norm;
                    }
                }
                let [correlation, gradient @ ..] = products;
                Projection { correlation, norm, gradient: gradient.into() }
            },
        )
    }

    /// Moves `pose`, at which `projection` was sampled, by one step. Returns the largest displacement in Å of a point
    /// that is `radius` Å from the centre.
    pub fn apply_step(&self, pose: &mut Pose, projection: &Projection, radius: f64) -> f64 {
        let step = self.inverse_hessian * projection.gradient / -projection.correlation.max(0.5);
        let (rotation, translation) = (step.xyz(), step.fixed_rows::<3>(3).into_owned());
        *pose *= Pose::new(translation, rotation);
        translation.norm() + radius * rotation.norm()
    }
}

#[inline(always)]
fn dot<'a>(a: &[[f32; LANES]], b: impl Iterator<Item = &'a [f32; LANES]>) -> f64 {
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for i in 0..LANES {
            sums[i] += a[i] * b[i];
        }
    }
    sums.into_iter().map(f64::from).sum()
}
