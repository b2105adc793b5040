//! Recognises a candidate that a face of the box cuts through, which the acceptance rule cannot judge.

use super::detector::Detector;
use super::probe::ProbeCorrection;
use super::screening::Search;
use crate::error::Result;
use crate::geometry::Point;
use crate::map::{GRID_SPACING_ANGSTROM, Grid};

/// A face cuts through a candidate whose centre is nearer to it than this.
const MIN_FACE_DISTANCE_ANGSTROM: f64 = 12.0;

impl Detector {
    /// Returns whether a peak near a face of the box is strong when the proposal network's window is centred on it.
    pub(super) fn has_truncated_candidate(&self, search: &Search) -> Result<bool> {
        let correction = ProbeCorrection { is_mirrored: false, magnification: 1.0 };
        for peak in self.select_probed_peaks(&search.proposals) {
            if compute_face_distance(&search.prepared.grid, peak.get_centre()) < MIN_FACE_DISTANCE_ANGSTROM
                && self.probe_peak(&search.prepared, peak.get_centre(), correction)?.is_some()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Returns the distance in Å from `point` to the nearest face of `grid`. It is negative outside.
fn compute_face_distance(grid: &Grid, point: Point) -> f64 {
    let compute_axis_distance = |axis: usize| {
        let position = point[axis] - grid.origin[axis];
        position.min((grid.volume.size[axis] - 1) as f64 * GRID_SPACING_ANGSTROM - position)
    };
    (0..3).map(compute_axis_distance).fold(f64::INFINITY, f64::min)
}
