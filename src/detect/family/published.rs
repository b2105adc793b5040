//! The input and output conventions of the published CrAI network.

use super::interface::{DecodeOptions, DetectorFamily, Proposals, extract_occupancy};
use crate::detect::candidate::Candidate;
use crate::detect::peaks::{Peak, find_peaks};
use crate::detect::preprocess::normalize::subtract_level;
use crate::detect::settings::Suppression;
use crate::detect::window::{NetworkView, Window};
use crate::error::Result;
use crate::geometry::{GridShape, Point, Pose, Vector, Volume, rotate_about_z, rotate_z_to};
use crate::map::{GRID_SPACING_ANGSTROM, GridSelection, UnsupportedMap};
use crate::model::Calibration;

/// The input is cropped to the density over this fraction of the maximum.
const CROP_LEVEL: f32 = 0.1;
const CROP_MARGIN_VOXELS: usize = 12;
/// Three pooling layers reduce a shorter edge to zero cells.
const MIN_EDGE_LENGTH: usize = 8;
/// The highest peak always has a persistence of 1. If it is the only accepted peak, it must also exceed this height.
const MIN_SINGLE_PEAK_HEIGHT: f32 = 0.5;

const OFFSET_CHANNEL: usize = 1;
const Z_AXIS_CHANNEL: usize = 4;
/// The cosine, then the sine, of the rotation about z.
const TWIST_CHANNEL: usize = 7;
const VHH_CHANNEL: usize = 9;

pub struct PublishedFamily;

impl DetectorFamily for PublishedFamily {
    fn get_required_grids(&self) -> GridSelection {
        GridSelection::LanczosAndTrilinear
    }

    /// Instance normalisation depends on the full input.
    fn supports_windows(&self) -> bool {
        false
    }

    /// The trilinear grid is up to two voxels longer than the Lanczos grid.
    fn get_max_input_size(&self, grid_size: GridShape) -> GridShape {
        grid_size.map(|length| (length + 2).max(MIN_EDGE_LENGTH))
    }

    fn create_full_view(&self, volume: &mut Volume, min_level: Option<f32>, _: Option<f32>) -> Result<NetworkView> {
        let level = min_level.unwrap_or(0.0);
        subtract_level(&mut volume.data, level, |value| value > level);
        let maximum = volume.data.iter().copied().fold(0.0, f32::max);
        if !maximum.is_normal() {
            return Err(UnsupportedMap::NoDensityAbove(level).into());
        }

        let (mut first, mut last) = (volume.size, [0; 3]);
        let is_dense = |value: &f32| *value > CROP_LEVEL * maximum;
        for (row_index, row) in volume.data.chunks(volume.size[0]).enumerate() {
            for x in [row.iter().position(is_dense), row.iter().rposition(is_dense)].into_iter().flatten() {
                for (axis, index) in [x, row_index % volume.size[1], row_index / volume.size[1]].into_iter().enumerate()
                {
                    (first[axis], last[axis]) = (first[axis].min(index), last[axis].max(index));
                }
            }
        }
        // The published program's crop excludes the last voxel, and its weights were trained on such crops.
        let start = first.map(|index| index.saturating_sub(CROP_MARGIN_VOXELS));
        let end = [0, 1, 2].map(|axis| (last[axis] + CROP_MARGIN_VOXELS).min(volume.size[axis]) - 1);
        let size = [0, 1, 2].map(|axis| (end[axis] - start[axis]).max(MIN_EDGE_LENGTH));
        let full_window = Window { start: start.map(|index| index as isize), size };
        Ok(NetworkView { full_window, windows: vec![full_window], scale: 1.0 / maximum, clamp: [0.0, 1.0] })
    }

    fn decode_candidates(&self, proposals: &Proposals, options: &DecodeOptions) -> Vec<Candidate> {
        let (window, output) = &proposals.outputs[0];
        let (origin, cell_size) = (window.get_origin(proposals.grid_origin), compute_cell_size(window, output.size));
        let peaks = find_peaks(&extract_occupancy(output), options.suppression);
        let count_peaks_over = |level: f32| peaks.partition_point(|peak| peak.strength > level);
        let accepted_count = match count_peaks_over(options.calibration.network_threshold) {
            1 if options.suppression == Suppression::Persistence && peaks[0].height <= MIN_SINGLE_PEAK_HEIGHT => 0,
            count => count,
        };
        let decode_peak = |(rank, peak): (usize, &Peak)| {
            let channels = output.get_cell(peak.cell);
            let get_vector = |channel: usize| Vector::from_fn(|axis, _| f64::from(channels[channel + axis]));
            let cell_corner = Vector::from_fn(|axis, _| peak.cell[axis] as f64 * cell_size[axis]);
            let centre = origin + (cell_corner + get_vector(OFFSET_CHANNEL));
            let twist = f64::from(channels[TWIST_CHANNEL + 1]).atan2(channels[TWIST_CHANNEL].into());
            let rotation = rotate_z_to(get_vector(Z_AXIS_CHANNEL)) * rotate_about_z(twist);
            let pose = Pose::from_parts(centre.into(), rotation / options.calibration.twist_axis.get_rotation_from_z());
            Candidate::from_peak(pose, channels[VHH_CHANNEL], peak.strength, peak.height, rank < accepted_count)
        };
        let candidate_count =
            count_peaks_over(options.calibration.peak_floor).max(accepted_count).max(options.min_count);
        peaks.iter().enumerate().take(candidate_count).map(decode_peak).collect()
    }

    /// A published checkpoint has no regression weights.
    fn compute_linear_score(&self, _: &Calibration, _: f32, _: [f32; 4]) -> Option<f32> {
        None
    }

    fn assemble_occupancy(&self, proposals: &Proposals) -> (Volume, Point, [f64; 3]) {
        let (window, output) = &proposals.outputs[0];
        let cell_size = compute_cell_size(window, output.size);
        (extract_occupancy(output), window.get_origin(proposals.grid_origin) + Vector::from(cell_size) / 2.0, cell_size)
    }
}

/// Returns the edge lengths of an output cell in Å.
fn compute_cell_size(window: &Window, output_size: GridShape) -> [f64; 3] {
    [0, 1, 2].map(|axis| GRID_SPACING_ANGSTROM * window.size[axis] as f64 / output_size[axis] as f64)
}
