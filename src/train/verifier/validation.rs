//! Records the verifier's outputs on validation maps, from which its calibration is fitted.

use super::examples::{Labels, prepare_volume};
use crate::detect::Detector;
use crate::detect::verifier::{Hypothesis, PoseSearch, Verifier};
use crate::error::Result;
use crate::geometry::compute_pose_error;
use crate::model::VerifierEvidence;
use crate::train::samples::{DataSplit, SampleSource};

/// One validation map in this many is mirrored.
const MIRROR_INTERVAL: usize = 12;

/// The verifier's outputs on one validation map.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MapRecord {
    /// Whether the map was mirrored.
    pub is_mirrored: bool,
    /// The number of antibodies that are not truncated.
    pub antibody_count: usize,
    /// For each candidate, the poses that were evaluated.
    pub candidates: Vec<Vec<PoseRecord>>,
}

/// The outputs at one pose, with its error.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PoseRecord {
    pub evidence: VerifierEvidence,
    pub mirror_logit: f32,
    /// In Å.
    pub centre: [f32; 3],
    /// `None` if the map has no antibody.
    pub nearest_antibody: Option<PoseError>,
}

/// The difference between a pose and an antibody.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PoseError {
    pub distance_angstrom: f32,
    pub angle_degrees: f32,
    /// Whether the antibody is cut by a face of the map, so that it counts neither as found nor as missed.
    pub is_truncated: bool,
}

/// Runs both networks on the validation map of `source` with `index`. Returns `None` if there is no such map.
pub fn evaluate_validation_map(
    detector: &Detector,
    verifier: &Verifier,
    source: &dyn SampleSource,
    index: usize,
) -> Result<Option<MapRecord>> {
    let Some(mut map) = source.get_map(DataSplit::Validation, index as u64)? else { return Ok(None) };
    let is_mirrored = index % MIRROR_INTERVAL == MIRROR_INTERVAL - 1;
    let labels = Labels::new(&mut map.volume, map.antibodies, is_mirrored);
    let antibody_count = labels.antibodies.iter().filter(|label| !labels.is_truncated(label)).count();
    let mut record = MapRecord { is_mirrored, antibody_count, candidates: Vec::new() };
    let Some(prepared) = prepare_volume(detector, map.volume)? else { return Ok(Some(record)) };
    for candidate in &detector.decode_proposals(&detector.infer_proposals(&prepared)?, 0) {
        let create_record = |hypothesis: &Hypothesis| PoseRecord {
            evidence: hypothesis.get_evidence(candidate.occupancy),
            mirror_logit: hypothesis.prediction.mirror_logit,
            centre: hypothesis.fit.pose.translation.vector.cast().into(),
            nearest_antibody: labels.find_nearest(&hypothesis.fit.pose).map(|label| {
                let (distance, angle) = compute_pose_error(&label.pose, &hypothesis.fit.pose);
                PoseError {
                    distance_angstrom: distance as f32,
                    angle_degrees: angle as f32,
                    is_truncated: labels.is_truncated(label),
                }
            }),
        };
        let hypotheses = verifier.evaluate_hypotheses(&PoseSearch::new(&prepared, candidate))?;
        record.candidates.push(hypotheses.iter().map(create_record).collect());
    }
    Ok(Some(record))
}
