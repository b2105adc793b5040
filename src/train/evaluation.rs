//! Runs the complete detector on labelled maps, and counts its matches and errors.

use std::iter::Sum;

use rayon::prelude::*;

use super::samples::{DataSplit, Label, SampleSource};
use crate::detect::{Candidate, Detector, DetectorSettings};
use crate::error::Result;
use crate::geometry::{GridShape, Point, Pose, Volume, compute_pose_error};
use crate::map::{GRID_SPACING_ANGSTROM, Grid, UnsupportedMap};
use crate::model::Model;
use crate::nn::Device;
use crate::score::{MatchRule, match_poses};

/// The outcomes of the accepted detections on some maps.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DetectionCounts {
    pub map_count: usize,
    pub antibody_count: usize,
    pub match_count: usize,
    pub false_positive_count: usize,
    /// The sums over the matches of the position error in Å and of the rotation error in degrees.
    error_sums: (f64, f64),
}

impl DetectionCounts {
    /// Returns `None` if there is neither an antibody nor a detection.
    pub fn get_f1(&self) -> Option<f64> {
        divide(2.0 * self.match_count as f64, self.antibody_count + self.match_count + self.false_positive_count)
    }

    pub fn get_precision(&self) -> Option<f64> {
        divide(self.match_count as f64, self.match_count + self.false_positive_count)
    }

    pub fn get_recall(&self) -> Option<f64> {
        divide(self.match_count as f64, self.antibody_count)
    }

    /// Returns the mean position error of the matches, in Å.
    pub fn get_mean_distance(&self) -> Option<f64> {
        divide(self.error_sums.0, self.match_count)
    }

    /// Returns the mean rotation error of the matches, in degrees.
    pub fn get_mean_angle(&self) -> Option<f64> {
        divide(self.error_sums.1, self.match_count)
    }

    /// Counts one more detection.
    pub(super) fn add_outcome(&mut self, outcome: &Outcome) {
        match outcome.pose_error {
            Some((distance, angle)) => {
                self.match_count += 1;
                self.error_sums = (self.error_sums.0 + distance, self.error_sums.1 + angle);
            }
            None => self.false_positive_count += 1,
        }
    }

    /// Returns the counts for `antibody_count` antibodies and no detection.
    pub(super) fn without_detections(map_count: usize, antibody_count: usize) -> DetectionCounts {
        DetectionCounts { map_count, antibody_count, ..DetectionCounts::default() }
    }
}

impl Sum for DetectionCounts {
    fn sum<I: Iterator<Item = DetectionCounts>>(counts: I) -> DetectionCounts {
        counts.fold(DetectionCounts::default(), |a, b| DetectionCounts {
            map_count: a.map_count + b.map_count,
            antibody_count: a.antibody_count + b.antibody_count,
            match_count: a.match_count + b.match_count,
            false_positive_count: a.false_positive_count + b.false_positive_count,
            error_sums: (a.error_sums.0 + b.error_sums.0, a.error_sums.1 + b.error_sums.1),
        })
    }
}

fn divide(numerator: f64, count: usize) -> Option<f64> {
    (count > 0).then(|| numerator / count as f64)
}

/// The result of matching one candidate.
#[derive(Clone, Copy)]
pub(super) struct Outcome {
    pub score: f32,
    /// The position error in Å and the rotation error in degrees, or `None` for a false positive.
    pub pose_error: Option<(f64, f64)>,
}

/// Returns whether the centre of `label` is at least `margin` Å inside a volume of `shape`.
pub(super) fn is_inside(shape: GridShape, label: &Label, margin: f64) -> bool {
    (0..3).all(|axis| (margin..GRID_SPACING_ANGSTROM * shape[axis] as f64 - margin).contains(&label.get_centre()[axis]))
}

/// Returns the label that each of the `candidates` matches under `rule`.
pub(super) fn match_labels<'a>(
    candidates: &[Candidate],
    labels: &'a [Label],
    rule: MatchRule,
) -> Vec<Option<&'a Label>> {
    let predicted: Vec<Pose> = candidates.iter().map(|candidate| candidate.pose).collect();
    let truth: Vec<Pose> = labels.iter().map(|label| label.pose).collect();
    match_poses(&predicted, &truth, rule).into_iter().map(|index| Some(&labels[index?])).collect()
}

/// Matches `candidates` in order. A match with an antibody outside the volume of `shape` has no outcome.
pub(super) fn compute_outcomes(shape: GridShape, labels: &[Label], candidates: &[Candidate]) -> Vec<Outcome> {
    let pairs = candidates.iter().zip(match_labels(candidates, labels, MatchRule::Greedy));
    let counted = pairs.filter(|(_, label)| label.is_none_or(|label| is_inside(shape, label, 0.0)));
    let to_outcome = |(candidate, label): (&Candidate, Option<&Label>)| Outcome {
        score: candidate.score,
        pose_error: label.map(|label| compute_pose_error(&candidate.pose, &label.pose)),
    };
    counted.map(to_outcome).collect()
}

/// Opens a CPU detector for `model`.
pub(super) fn open_detector(model: &Model, settings: DetectorSettings) -> Result<Detector> {
    Ok(Detector::new(model.clone(), crate::model::open_backend(model, Device::Cpu)?, settings))
}

/// Returns all candidates in `volume`, which has 2 Å voxels. An empty volume has none. With a `count`,
/// that many are accepted.
pub(super) fn find_candidates(detector: &Detector, volume: Volume, count: Option<usize>) -> Result<Vec<Candidate>> {
    match detector.prepare_grid(Grid { origin: Point::origin(), volume }) {
        Ok(prepared) => detector.localize_candidates(&prepared, &detector.infer_proposals(&prepared)?, count),
        Err(error) if error.is::<UnsupportedMap>() => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

/// Counts the outcomes of the detections that `detector` accepts in `volume`. With `uses_true_count`, it accepts
/// as many as there are antibodies.
pub(super) fn evaluate_volume(
    detector: &Detector,
    volume: Volume,
    labels: &[Label],
    uses_true_count: bool,
) -> Result<DetectionCounts> {
    let shape = volume.size;
    let antibody_count = labels.iter().filter(|label| is_inside(shape, label, 0.0)).count();
    let mut candidates = find_candidates(detector, volume, uses_true_count.then_some(antibody_count))?;
    candidates.retain(|candidate| candidate.accepted);
    let mut counts = DetectionCounts::without_detections(1, antibody_count);
    compute_outcomes(shape, labels, &candidates).iter().for_each(|outcome| counts.add_outcome(outcome));
    Ok(counts)
}

/// Runs `model` with `settings` on at most `max_map_count` full validation maps of `source`.
pub fn evaluate_model(
    model: &Model,
    settings: DetectorSettings,
    source: &dyn SampleSource,
    max_map_count: usize,
) -> Result<DetectionCounts> {
    let detector = open_detector(model, settings)?;
    let evaluate_map = |index: usize| match source.get_map(DataSplit::Validation, index as u64)? {
        Some(map) => evaluate_volume(&detector, map.volume, &map.antibodies, false),
        None => Ok(DetectionCounts::default()),
    };
    let counts: Vec<_> = (0..max_map_count).into_par_iter().map(evaluate_map).collect::<Result<_>>()?;
    Ok(counts.into_iter().sum())
}
