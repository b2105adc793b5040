//! The input and output conventions of the compact network.

use nalgebra::{Matrix3, SVector};

use super::interface::{DecodeOptions, DetectorFamily, Proposals, extract_occupancy};
use crate::detect::candidate::{Candidate, suppress_nearby_candidates};
use crate::detect::peaks::{Peak, find_peaks};
use crate::detect::preprocess::normalize::{SCALED_RANGE, compute_intensity_scale};
use crate::detect::preprocess::solvent_mask::WINDOW_ALIGNMENT;
use crate::detect::window::{NetworkView, Window};
use crate::error::Result;
use crate::geometry::{
    GridShape, Point, Pose, Rotation, Vector, Volume, compute_offset, iter_indices, iter_neighborhood, rotate_about_z,
    rotate_z_to,
};
use crate::map::{GRID_SPACING_ANGSTROM, GridSelection, UnsupportedMap};
use crate::model::Calibration;
use crate::nn::Output;
use crate::numeric::statistics::{logit, sigmoid};

/// The edge length of an output cell, in voxels.
pub const CELL_LENGTH_VOXELS: usize = 4;
/// The edge length of an output cell, in Å.
pub const CELL_LENGTH_ANGSTROM: f64 = CELL_LENGTH_VOXELS as f64 * GRID_SPACING_ANGSTROM;
/// The offset from a cell's first voxel to its centre along each axis, in Å.
pub const CELL_CENTRE_OFFSET_ANGSTROM: f64 = (CELL_LENGTH_ANGSTROM - GRID_SPACING_ANGSTROM) / 2.0;

/// The first of three channels with the offset from the cell's centre to the antibody's, in cells.
const OFFSET_CHANNEL: usize = 1;
const Z_AXIS_CHANNEL: usize = 4;
const X_AXIS_CHANNEL: usize = 7;
/// The first of six channels with the upper triangle of `x·xᵀ − I/3`, which does not depend on the sign of x.
const X_TENSOR_CHANNEL: usize = 10;
const VHH_CHANNEL: usize = 16;
/// Later channels are auxiliary training targets.
const DECODED_CHANNEL_COUNT: usize = 17;

pub struct CompactFamily;

impl DetectorFamily for CompactFamily {
    fn get_required_grids(&self) -> GridSelection {
        GridSelection::Lanczos
    }

    fn supports_windows(&self) -> bool {
        true
    }

    fn get_max_input_size(&self, grid_size: GridShape) -> GridShape {
        grid_size.map(|length| length.next_multiple_of(WINDOW_ALIGNMENT) + 2 * WINDOW_ALIGNMENT)
    }

    fn create_full_view(
        &self,
        volume: &mut Volume,
        _: Option<f32>,
        intensity_scale: Option<f32>,
    ) -> Result<NetworkView> {
        let scale = intensity_scale
            .or_else(|| compute_intensity_scale(&volume.data))
            .ok_or(UnsupportedMap::NoDensityAbove(0.0))?;
        let full_window =
            Window { start: [-(WINDOW_ALIGNMENT as isize); 3], size: self.get_max_input_size(volume.size) };
        Ok(NetworkView { full_window, windows: vec![full_window], scale, clamp: SCALED_RANGE })
    }

    fn decode_candidates(&self, proposals: &Proposals, options: &DecodeOptions) -> Vec<Candidate> {
        let is_over_floor = |peak: &Peak| peak.height.min(peak.strength) > options.calibration.peak_floor;
        let mut peaks = Vec::new();
        for (window, output) in &proposals.outputs {
            let origin = window.get_origin(proposals.grid_origin);
            let window_peaks = find_peaks(&extract_occupancy(output), options.suppression);
            peaks.extend(window_peaks.into_iter().map(|peak| (peak, origin, output)));
        }
        peaks.sort_by(|(a, ..), (b, ..)| is_over_floor(b).cmp(&is_over_floor(a)).then(b.height.total_cmp(&a.height)));
        let strong_peaks = &peaks[..peaks.partition_point(|(peak, ..)| is_over_floor(peak))];

        let decode_peak = |&(peak, origin, output): &(Peak, Point, &Output)| {
            let (pose, vhh_logit) = decode_pose(output, peak.cell, origin);
            let is_over_threshold = is_over_floor(&peak) && peak.height > options.calibration.network_threshold;
            Candidate::from_peak(pose, vhh_logit, peak.height, peak.height, is_over_threshold)
        };
        let candidate_count =
            suppress_nearby_candidates(strong_peaks.iter().map(decode_peak)).count().max(options.min_count);
        suppress_nearby_candidates(peaks.iter().map(decode_peak)).take(candidate_count).collect()
    }

    fn compute_linear_score(&self, calibration: &Calibration, occupancy: f32, correlations: [f32; 4]) -> Option<f32> {
        let fit_term: f32 =
            correlations.iter().zip(calibration.band_weights).map(|(value, weight)| value * weight).sum();
        Some(sigmoid(calibration.intercept + calibration.occupancy_weight * logit(occupancy) + fit_term))
    }

    /// The occupancy is zero where the solvent was skipped.
    fn assemble_occupancy(&self, proposals: &Proposals) -> (Volume, Point, [f64; 3]) {
        let full_window = proposals.full_window;
        let mut occupancy = Volume::zeros(full_window.size.map(|length| length / CELL_LENGTH_VOXELS));
        for (window, output) in &proposals.outputs {
            let start = [0, 1, 2].map(|axis| window.start[axis].abs_diff(full_window.start[axis]) / CELL_LENGTH_VOXELS);
            for (cell, value) in iter_indices(output.size).zip(extract_occupancy(output).data) {
                occupancy.data[compute_offset(occupancy.size, [0, 1, 2].map(|axis| start[axis] + cell[axis]))] = value;
            }
        }
        (
            occupancy,
            full_window.get_origin(proposals.grid_origin) + Vector::repeat(CELL_CENTRE_OFFSET_ANGSTROM),
            [CELL_LENGTH_ANGSTROM; 3],
        )
    }
}

/// Returns the pose and the VHH logit, averaged over the 3³ cells around `peak_cell` with weights of occupancy squared.
fn decode_pose(output: &Output, peak_cell: [usize; 3], window_origin: Point) -> (Pose, f32) {
    let (mut sums, mut total_weight) = (SVector::<f64, DECODED_CHANNEL_COUNT>::zeros(), 0.0);
    for cell in iter_neighborhood(output.size, peak_cell, 1) {
        let channels = output.get_cell(cell);
        let weight = f64::from(sigmoid(channels[0])).powi(2).max(1e-100);
        let mut values = SVector::<f64, DECODED_CHANNEL_COUNT>::from_fn(|channel, _| channels[channel].into());
        (0..3).for_each(|axis| values[OFFSET_CHANNEL + axis] += cell[axis] as f64);
        sums += values * weight;
        total_weight += weight;
    }
    let mean = sums / total_weight;
    let get_vector = |channel: usize| Vector::new(mean[channel], mean[channel + 1], mean[channel + 2]);
    let centre =
        window_origin + get_vector(OFFSET_CHANNEL) * CELL_LENGTH_ANGSTROM + Vector::repeat(CELL_CENTRE_OFFSET_ANGSTROM);
    let [xx, xy, xz, yy, yz, zz] = std::array::from_fn(|i| mean[X_TENSOR_CHANNEL + i]);
    let x_tensor = Matrix3::new(xx, xy, xz, xy, yy, yz, xz, yz, zz);
    let rotation = decode_rotation(get_vector(Z_AXIS_CHANNEL), get_vector(X_AXIS_CHANNEL), x_tensor);
    (Pose::from_parts(centre.into(), rotation), mean[VHH_CHANNEL] as f32)
}

/// The x axis is the leading eigenvector of `x_tensor + x·xᵀ` in the plane normal to `z`, with the sign of `x`.
fn decode_rotation(z: Vector, x: Vector, x_tensor: Matrix3<f64>) -> Rotation {
    let tilt = rotate_z_to(z);
    let (u, v, tensor) = (tilt * Vector::x(), tilt * Vector::y(), x_tensor + x * x.transpose());
    let angle = 0.5 * (2.0 * u.dot(&(tensor * v))).atan2(u.dot(&(tensor * u)) - v.dot(&(tensor * v)));
    let has_same_sign = (u * angle.cos() + v * angle.sin()).dot(&x) >= 0.0;
    tilt * rotate_about_z(if has_same_sign { angle } else { angle + std::f64::consts::PI })
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn rotation_is_decoded_from_short_x_axis() {
        let mut rng = SmallRng::seed_from_u64(1);
        let rotation_vectors = (0..200).map(|_| Vector::from_fn(|_, _| rng.random_range(-3.0..3.0)));
        for rotation_vector in rotation_vectors.chain([Vector::zeros(), Vector::y() * std::f64::consts::PI]) {
            let expected = Rotation::from_scaled_axis(rotation_vector);
            let x = expected * Vector::x();
            let x_tensor = x * x.transpose() - Matrix3::identity() / 3.0;
            let decoded = decode_rotation(expected * Vector::z() * 0.7, x * 0.01, x_tensor);
            assert!(decoded.angle_to(&expected) < 1e-6, "{rotation_vector}");
        }
    }
}
