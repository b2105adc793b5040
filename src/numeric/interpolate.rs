//! Trilinear interpolation.

use super::simd::{LANES, dispatch_simd};
use crate::geometry::{GridShape, Point, Pose, Volume, compute_offset};

#[inline(always)]
fn lerp(low: f32, high: f32, fraction: f32) -> f32 {
    low + (high - low) * fraction
}

/// Interpolates `volume` at `position`, in voxels. Voxels outside the volume are zero.
#[inline(always)]
pub fn sample_trilinear(volume: &Volume, position: [f32; 3]) -> f32 {
    let [nx, ny, nz] = volume.size;
    let floor = position.map(f32::floor);
    let [x, y, z] = floor.map(|coordinate| coordinate as i32 as isize);
    let is_interior = |index: isize, length: usize| (index as usize) < length - 1;
    let corners: [f32; 8] = if is_interior(x, nx) & is_interior(y, ny) & is_interior(z, nz) {
        let (values, plane) =
            (&volume.data[compute_offset(volume.size, [x as usize, y as usize, z as usize])..], nx * ny);
        [0, 1, nx, nx + 1, plane, plane + 1, plane + nx, plane + nx + 1].map(|corner| values[corner])
    } else {
        [0, 1, 2, 3, 4, 5, 6, 7].map(|corner| {
            let index = [x + (corner & 1), y + (corner >> 1 & 1), z + (corner >> 2)].map(|index| index as usize);
            if index[0] < nx && index[1] < ny && index[2] < nz { volume.get_value(index) } else { 0.0 }
        })
    };
    let along_x = |first: usize| lerp(corners[first], corners[first + 1], position[0] - floor[0]);
    let along_y = |first: usize| lerp(along_x(first), along_x(first + 2), position[1] - floor[1]);
    lerp(along_y(0), along_y(4), position[2] - floor[2])
}

/// Points at which a volume is interpolated repeatedly, under different poses.
pub struct SamplePoints {
    /// The x, y and z coordinates in voxels, in blocks of [`LANES`] points. The last block is padded.
    blocks: Vec<[[f32; LANES]; 3]>,
    voxel_size: f64,
}

impl SamplePoints {
    /// `points` and `voxel_size` are in Å.
    pub fn new(points: &[Point], voxel_size: f64) -> Self {
        let get_coordinate = |block: &[Point], axis: usize, i: usize| {
            block.get(i).map_or(0.0, |point| (point[axis] / voxel_size) as f32)
        };
        let transpose = |block| [0, 1, 2].map(|axis| std::array::from_fn(|i| get_coordinate(block, axis, i)));
        SamplePoints { blocks: points.chunks(LANES).map(transpose).collect(), voxel_size }
    }

    /// Returns the points with their coordinates multiplied by `factor`.
    pub fn magnify(&self, factor: f32) -> Self {
        let mut blocks = self.blocks.clone();
        blocks.as_flattened_mut().as_flattened_mut().iter_mut().for_each(|coordinate| *coordinate *= factor);
        SamplePoints { blocks, ..*self }
    }

    /// Writes the values of `volume` at the points to `samples`. `pose` maps the points to Å from the first voxel.
    /// Positions outside the volume are clamped to its faces.
    pub fn sample_volume(&self, volume: &Volume, pose: &Pose, samples: &mut Vec<[f32; LANES]>) {
        self.sample_values(&volume.data, || volume.size, pose, samples);
    }

    /// Like [`SamplePoints::sample_volume`] for a cube of `EDGE_LENGTH`³ voxels, whose strides are then constants.
    pub fn sample_cube<const EDGE_LENGTH: usize>(&self, cube: &[f32], pose: &Pose, samples: &mut Vec<[f32; LANES]>) {
        self.sample_values(
            cube,
            #[inline(always)]
            || [EDGE_LENGTH; 3],
            pose,
            samples,
        );
    }

    fn sample_values(
        &self,
        values: &[f32],
        get_shape: impl Fn() -> GridShape,
        pose: &Pose,
        samples: &mut Vec<[f32; LANES]>,
    ) {
        /// Adding this to an integer leaves it in the low mantissa bits. A cast would not vectorise.
        const MANTISSA_BIAS: f32 = (1 << 23) as f32;
        let rotation = pose.rotation.to_rotation_matrix().into_inner().cast::<f32>();
        let translation = (pose.translation.vector / self.voxel_size).cast::<f32>();
        samples.resize(self.blocks.len(), [0.0; LANES]);
        dispatch_simd(
            #[inline(always)]
            || {
                let shape = get_shape();
                let strides = [1, shape[0], shape[0] * shape[1]];
                let row_offsets = [0, strides[1], strides[2], strides[2] + strides[1]];
                for ([xs, ys, zs], output) in self.blocks.iter().zip(samples) {
                    let (mut fractions, mut offsets) = ([[0.0; LANES]; 3], [0u32; LANES]);
                    for (axis, stride) in strides.into_iter().enumerate() {
                        let row = [rotation[(axis, 0)], rotation[(axis, 1)], rotation[(axis, 2)], translation[axis]];
                        let max_position = shape[axis] as f32 - 1.001;
                        for i in 0..LANES {
                            let position = row[0] * xs[i] + row[1] * ys[i] + row[2] * zs[i] + row[3];
                            let position = position.clamp(0.0, max_position);
                            fractions[axis][i] = position - position.floor();
                            let index =
                                (position.floor() + MANTISSA_BIAS).to_bits().wrapping_sub(MANTISSA_BIAS.to_bits());
                            offsets[i] = offsets[i].wrapping_add(index.wrapping_mul(stride as u32));
                        }
                    }
                    let mut pairs = [[[0.0; 2]; LANES]; 4];
                    for i in 0..LANES {
                        let neighbors = &values[offsets[i] as usize..][..row_offsets[3] + 2];
                        for (pairs, row_offset) in pairs.iter_mut().zip(row_offsets) {
                            pairs[i].copy_from_slice(&neighbors[row_offset..row_offset + 2]);
                        }
                    }
                    for i in 0..LANES {
                        let along_x = |row: usize| lerp(pairs[row][i][0], pairs[row][i][1], fractions[0][i]);
                        let along_y = |row: usize| lerp(along_x(row), along_x(row + 1), fractions[1][i]);
                        output[i] = lerp(along_y(0), along_y(2), fractions[2][i]);
                    }
                }
            },
        );
    }
}

/// Distributes `weight` trilinearly over the eight voxels around `position`, which is in voxels.
pub fn splat_trilinear(volume: &mut Volume, position: [f64; 3], weight: f32) {
    for (index, fraction) in compute_trilinear_weights(volume.size, position).into_iter().flatten() {
        volume.data[index] += weight * fraction;
    }
}

/// Returns the array offsets and trilinear weights of the eight voxels around `position`, or `None` if it is on or past
/// the outermost voxels.
#[inline(always)]
pub fn compute_trilinear_weights(size: GridShape, position: [f64; 3]) -> Option<[(usize, f32); 8]> {
    if !(0..3).all(|axis| position[axis] >= 0.0 && position[axis] < (size[axis] as i32 - 1).into()) {
        return None;
    }
    let low = position.map(|position| position as i32);
    let [x, y, z] = [0, 1, 2]
        .map(|axis| position[axis] - f64::from(low[axis]))
        .map(|offset_in_voxel| [1.0 - offset_in_voxel, offset_in_voxel]);
    let first = compute_offset(size, low.map(|index| index as usize));
    let get_corner = |[i, j, k]: [usize; 3]| (first + compute_offset(size, [i, j, k]), (x[i] * y[j] * z[k]) as f32);
    Some(std::array::from_fn(|bits| get_corner([bits & 1, bits >> 1 & 1, bits >> 2])))
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::geometry::Vector;

    fn evaluate_trilinear([x, y, z]: [f64; 3]) -> f64 {
        x - 2.0 * y + 0.5 * z + 0.001 * x * y * z
    }

    #[test]
    fn cube_sampling_is_exact_for_trilinear_functions_and_clamps_to_faces() {
        let cube = Volume::from_fn([48; 3], |index| evaluate_trilinear(index.map(|i| i as f64)) as f32);
        let mut rng = SmallRng::seed_from_u64(2);
        let mut draw_vector = |bound: f64| Vector::from_fn(|_, _| rng.random_range(-bound..bound));
        let points: Vec<Point> = (0..1000).map(|_| draw_vector(50.0).into()).collect();
        let pose = Pose::new(draw_vector(5.0) + Vector::repeat(48.0), draw_vector(2.0));
        let mut samples = Vec::new();
        SamplePoints::new(&points, 2.0).sample_cube::<48>(&cube.data, &pose, &mut samples);
        let (longer, mut volume_samples) =
            (Volume { size: [48, 48, 49], data: [&cube.data[..], &cube.data[47 * 48 * 48..]].concat() }, Vec::new());
        SamplePoints::new(&points, 2.0).sample_volume(&longer, &pose, &mut volume_samples);
        assert!(samples.as_flattened().iter().zip(volume_samples.as_flattened()).all(|(a, b)| (a - b).abs() < 0.01));
        for (point, &sample) in points.iter().zip(samples.as_flattened()) {
            let expected = evaluate_trilinear([0, 1, 2].map(|axis| ((pose * point)[axis] / 2.0).clamp(0.0, 47.0)));
            assert!((f64::from(sample) - expected).abs() < 0.02, "{point}");
        }
    }

    #[test]
    fn volume_sampling_equals_tent_weighted_sum_with_zero_padding() {
        let mut rng = SmallRng::seed_from_u64(3);
        let volume = Volume::from_fn([5, 4, 3], |_| rng.random());
        for _ in 0..2000 {
            let position = volume.size.map(|length| rng.random_range(-2.0..length as f32 + 1.0));
            let compute_weight = |index: [usize; 3]| -> f32 {
                (0..3).map(|axis| (1.0 - (position[axis] - index[axis] as f32).abs()).max(0.0)).product()
            };
            let expected: f32 =
                crate::geometry::iter_indices(volume.size).map(|i| compute_weight(i) * volume.get_value(i)).sum();
            assert!((sample_trilinear(&volume, position) - expected).abs() < 1e-5, "{position:?}");
        }
    }
}
