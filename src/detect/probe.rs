//! Searches a small cube around one peak under another hand or voxel size, at a fraction of the cost of a full search.

use super::candidate::Candidate;
use super::detector::Detector;
use super::family::Proposals;
use super::prepared::PreparedMap;
use super::settings::FitMode;
use super::window::{NetworkView, Window};
use crate::error::Result;
use crate::geometry::{Point, Pose};
use crate::map::{Grid, rescale_volume};

/// The edge length in voxels of a probe's cube, which contains the cubes of the fit and of the verifier.
const CUBE_EDGE_LENGTH: usize = 56;
/// The edge length in voxels of the central window that the proposal network reads.
const WINDOW_EDGE_LENGTH: usize = 24;
/// A map has at least this many probed peaks, if they exceed [`MIN_PEAK_OCCUPANCY`].
const MIN_PEAK_COUNT: usize = 4;
/// A large map has one probed peak for this many searched voxels, which adds a tenth to the network's time.
const SEARCHED_VOXELS_PER_PEAK: usize = 10 * WINDOW_EDGE_LENGTH.pow(3);
/// It is under `peak_floor`, because a mirrored high-resolution antibody has a low occupancy.
const MIN_PEAK_OCCUPANCY: f32 = 0.02;
/// A probe's best peak is fitted only if it has a higher occupancy than this.
const MIN_FITTED_OCCUPANCY: f32 = 0.25;

/// The correction under which a peak is searched again.
#[derive(Clone, Copy, Debug)]
pub(super) struct ProbeCorrection {
    pub is_mirrored: bool,
    /// The factor by which the voxel size is multiplied.
    pub magnification: f64,
}

/// A corrected cube of a map, with its best candidate.
pub(super) struct Probe {
    pub cube: PreparedMap,
    /// It is fitted and scored, and in the frame of `cube`.
    pub candidate: Candidate,
}

impl Detector {
    pub(super) fn supports_probes(&self) -> bool {
        self.settings.fit == FitMode::On && self.family.supports_windows()
    }

    /// Returns the highest peaks of `proposals` as unfitted candidates in the grid's frame.
    pub(super) fn select_probed_peaks(&self, proposals: &Proposals) -> Vec<Candidate> {
        let searched_voxel_count: usize = proposals.outputs.iter().map(|(window, _)| window.count_voxels()).sum();
        let peak_count = MIN_PEAK_COUNT.max(searched_voxel_count / SEARCHED_VOXELS_PER_PEAK);
        let peaks = self.decode_proposals(proposals, peak_count).into_iter().take(peak_count);
        peaks.filter(|peak| peak.occupancy > MIN_PEAK_OCCUPANCY).collect()
    }

    /// Searches the cube around `centre`, which is in the grid's frame. Returns `None` if it has no strong peak.
    pub(super) fn probe_peak(
        &self,
        prepared: &PreparedMap,
        centre: Point,
        correction: ProbeCorrection,
    ) -> Result<Option<Probe>> {
        let cube = extract_probe_cube(prepared, centre, correction);
        let best = self.decode_proposals(&self.infer_proposals(&cube)?, 0).into_iter().next();
        let Some(mut candidate) = best.filter(|best| best.occupancy > MIN_FITTED_OCCUPANCY) else { return Ok(None) };
        self.acceptance_rule.evaluate_candidate(&cube, &mut candidate)?;
        Ok(Some(Probe { cube, candidate }))
    }
}

fn extract_probe_cube(prepared: &PreparedMap, centre: Point, correction: ProbeCorrection) -> PreparedMap {
    let edge_length = (CUBE_EDGE_LENGTH as f64 / correction.magnification).round() as usize;
    let source = Window::centered_on(&prepared.grid, centre, edge_length);
    let mut volume = source.extract_volume(&prepared.grid.volume, prepared.scale);
    if correction.magnification != 1.0 {
        volume = rescale_volume(&volume, correction.magnification);
    }
    if correction.is_mirrored {
        volume.mirror_x();
    }
    let start = volume.size.map(|length| (length - WINDOW_EDGE_LENGTH) as isize / 2);
    let full_window = Window { start, size: [WINDOW_EDGE_LENGTH; 3] };
    PreparedMap {
        grid: Grid { origin: Point::origin(), volume },
        scale: 1.0,
        trilinear_grid: None,
        view: NetworkView { full_window, windows: vec![full_window], scale: 1.0, clamp: prepared.view.clamp },
        grid_to_map: Pose::identity(),
        header: None,
        uninverted: None,
        templates: prepared.templates.clone(),
        ..*prepared
    }
}
