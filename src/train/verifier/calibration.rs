//! Fits the pose selection, the score and the thresholds of a verifier to its outputs on validation maps.

use super::validation::{MapRecord, PoseRecord};
use crate::detect::MIN_SEPARATION_ANGSTROM;
use crate::model::{SCORE_FEATURE_COUNT, VerifierCalibration};
use crate::numeric::regression::{Observation, fit_logistic_regression};
use crate::numeric::statistics::{logit, select_rank, sigmoid};
use crate::score::MATCH_DISTANCE_ANGSTROM;

/// The expected number of false detections per validation map at the score threshold.
pub const DEFAULT_FALSE_DETECTION_RATE: f64 = 0.0025;
/// The expected number of false candidates per validation map over the near-miss threshold.
const NEAR_MISS_RATE: f64 = 0.03;
const MIN_SCORE_THRESHOLD: f32 = 0.5;
const MIN_NEAR_MISS_THRESHOLD: f32 = 0.1;
/// The minimum number of true candidates, and of false ones.
const MIN_EXAMPLE_COUNT: usize = 40;
/// The number of highest false candidates to which an exponential tail is fitted.
const TAIL_LENGTH: usize = 30;
/// The fraction of true detections of the right hand that may be rejected as mirrored.
const MIRROR_REJECTION_RATE: f64 = 0.003;
const MIRROR_LOGIT_RANGE: [f32; 2] = [-1.0, 4.0];
/// The merit weights that are compared. The first wins a tie.
const MERIT_ANTIBODY_WEIGHTS: [f32; 3] = [1.0, 0.3, 0.0];
const MERIT_FIT_WEIGHTS: [f32; 5] = [6.0, 10.0, 3.0, 16.0, 1.5];
/// A pose within this angle is accurate. Larger errors all cost the same in the choice of the merit weights.
const ACCURATE_ANGLE_DEGREES: f32 = 20.0;
/// The Gaussian prior of the score weights, which determines those that the examples leave open.
const PRIOR_MEANS: [f64; SCORE_FEATURE_COUNT] = [0.0, 1.0, 0.0, 0.5, 0.0, 0.0, 0.0, 0.0, 0.0];
const PRIOR_SIGMAS: [f64; SCORE_FEATURE_COUNT] = [5.0, 1.0, 0.5, 1.0, 2.0, 2.0, 2.0, 2.0, 1.0];

/// The results of a calibration on the maps to which it was fitted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CalibrationReport {
    /// The number of maps of the right hand. The next five counts are over these.
    pub map_count: usize,
    /// The number of antibodies.
    pub antibody_count: usize,
    /// The number of antibodies with a candidate.
    pub proposed_count: usize,
    /// The number of antibodies with an accepted candidate.
    pub found_count: usize,
    /// The number of those whose rotation is within 20°.
    pub accurate_count: usize,
    /// The number of accepted candidates at no antibody.
    pub false_count: usize,
    /// The number of antibodies in mirrored maps.
    pub mirrored_antibody_count: usize,
    /// The number of those with an accepted candidate.
    pub mirrored_accepted_count: usize,
}

/// Returns the calibration that gives `false_detection_rate` false detections per map of `maps`, or `None` if they
/// have too few true or false candidates.
pub fn fit_verifier_calibration(
    maps: &[MapRecord],
    false_detection_rate: f64,
) -> Option<(VerifierCalibration, CalibrationReport)> {
    let (mirrored_maps, maps): (Vec<_>, Vec<_>) = maps.iter().partition(|map| map.is_mirrored);
    let mut calibration = fit_merit_weights(&maps);
    let (positives, negatives) = classify_candidates(&maps, &calibration);
    if positives.len().min(negatives.len()) < MIN_EXAMPLE_COUNT {
        return None;
    }
    let observe = |pose: &&PoseRecord| Observation {
        features: pose.evidence.get_score_features().map(f64::from),
        is_positive: is_hit(pose),
        weight: 1.0,
    };
    let observations: Vec<_> = positives.iter().chain(&negatives).map(observe).collect();
    calibration.score_weights =
        fit_logistic_regression(&observations, PRIOR_MEANS, PRIOR_SIGMAS).map(|weight| weight as f32);

    let mut false_logits: Vec<f32> =
        negatives.iter().map(|pose| calibration.compute_score_logit(&pose.evidence)).collect();
    false_logits.sort_by(|a, b| b.total_cmp(a));
    let find_threshold =
        |rate: f64| sigmoid(estimate_tail_quantile(&false_logits, rate * maps.len() as f64).min(logit(1.0)));
    calibration.score_threshold = find_threshold(false_detection_rate).max(MIN_SCORE_THRESHOLD);
    calibration.near_miss_threshold =
        find_threshold(NEAR_MISS_RATE).clamp(MIN_NEAR_MISS_THRESHOLD, calibration.score_threshold);

    let mut mirror_logits: Vec<f32> = positives.iter().map(|pose| pose.mirror_logit).collect();
    let rank = (positives.len() as f64 * (1.0 - MIRROR_REJECTION_RATE)) as usize;
    calibration.max_mirror_logit =
        select_rank(&mut mirror_logits, rank).clamp(MIRROR_LOGIT_RANGE[0], MIRROR_LOGIT_RANGE[1]);

    let is_accepted = |pose: &&&PoseRecord| {
        calibration.compute_score(&pose.evidence) > calibration.score_threshold
            && pose.mirror_logit <= calibration.max_mirror_logit
    };
    let count_antibodies = |maps: &[&MapRecord]| maps.iter().map(|map| map.antibody_count).sum();
    let report = CalibrationReport {
        map_count: maps.len(),
        antibody_count: count_antibodies(&maps),
        proposed_count: positives.len(),
        found_count: positives.iter().filter(is_accepted).count(),
        accurate_count: positives
            .iter()
            .filter(is_accepted)
            .filter(|pose| get_angle_cost(pose) < ACCURATE_ANGLE_DEGREES)
            .count(),
        false_count: negatives.iter().filter(is_accepted).count(),
        mirrored_antibody_count: count_antibodies(&mirrored_maps),
        mirrored_accepted_count: classify_candidates(&mirrored_maps, &calibration).0.iter().filter(is_accepted).count(),
    };
    Some((calibration, report))
}

fn is_hit(pose: &PoseRecord) -> bool {
    pose.nearest_antibody.is_some_and(|error| f64::from(error.distance_angstrom) < MATCH_DISTANCE_ANGSTROM)
}

/// Returns the rotation error in degrees, or twice [`ACCURATE_ANGLE_DEGREES`] if the pose is not accurate.
fn get_angle_cost(pose: &PoseRecord) -> f32 {
    let angle = pose.nearest_antibody.filter(|_| is_hit(pose)).map(|error| error.angle_degrees);
    angle.filter(|&angle| angle < ACCURATE_ANGLE_DEGREES).unwrap_or(2.0 * ACCURATE_ANGLE_DEGREES)
}

fn select_poses<'a>(map: &'a MapRecord, calibration: &VerifierCalibration) -> Vec<&'a PoseRecord> {
    let compute_merit = |pose: &PoseRecord| calibration.compute_merit(&pose.evidence);
    map.candidates
        .iter()
        .filter_map(|poses| poses.iter().max_by(|a, b| compute_merit(a).total_cmp(&compute_merit(b))))
        .collect()
}

/// Returns the default calibration with the merit weights that select the most accurate poses.
fn fit_merit_weights(maps: &[&MapRecord]) -> VerifierCalibration {
    let evaluate_weights = |(merit_antibody_weight, merit_fit_weight)| {
        let calibration =
            VerifierCalibration { merit_antibody_weight, merit_fit_weight, ..VerifierCalibration::default() };
        let cost: f64 = maps
            .iter()
            .flat_map(|map| select_poses(map, &calibration))
            .map(|pose| f64::from(get_angle_cost(pose)))
            .sum();
        (calibration, cost)
    };
    let pairs = MERIT_ANTIBODY_WEIGHTS.into_iter().flat_map(|first| MERIT_FIT_WEIGHTS.map(|second| (first, second)));
    pairs.map(evaluate_weights).min_by(|a, b| a.1.total_cmp(&b.1)).expect("there are weights").0
}

/// Returns the selected poses that survive non-maximum suppression: those at an antibody, then the others.
fn classify_candidates<'a>(
    maps: &[&'a MapRecord],
    calibration: &VerifierCalibration,
) -> (Vec<&'a PoseRecord>, Vec<&'a PoseRecord>) {
    let suppress_duplicates = |map: &&'a MapRecord| {
        let (mut poses, mut retained) = (select_poses(map, calibration), Vec::<&PoseRecord>::new());
        poses.sort_by(|a, b| b.evidence.antibody_logit.total_cmp(&a.evidence.antibody_logit));
        for pose in poses {
            let get_distance = |other: &PoseRecord| nalgebra::distance(&pose.centre.into(), &other.centre.into());
            if retained.iter().all(|other| f64::from(get_distance(other)) >= MIN_SEPARATION_ANGSTROM) {
                retained.push(pose);
            }
        }
        retained
    };
    let is_at_truncated_antibody = |pose: &PoseRecord| {
        pose.nearest_antibody.is_some_and(|error| {
            error.is_truncated && f64::from(error.distance_angstrom) < 2.0 * MATCH_DISTANCE_ANGSTROM
        })
    };
    maps.iter()
        .flat_map(suppress_duplicates)
        .filter(|pose| !is_at_truncated_antibody(pose))
        .partition(|pose| is_hit(pose))
}

/// Returns the value that `expected_count` of `descending_values` are expected to exceed.
///
/// A count of only a few is estimated from an exponential fit to the tail, which varies less than an order statistic.
fn estimate_tail_quantile(descending_values: &[f32], expected_count: f64) -> f32 {
    if expected_count >= TAIL_LENGTH as f64 {
        return descending_values[(expected_count as usize).min(descending_values.len() - 1)];
    }
    let base = descending_values[TAIL_LENGTH];
    let mean_excess =
        descending_values[..TAIL_LENGTH].iter().map(|value| value - base).sum::<f32>() / TAIL_LENGTH as f32;
    base + mean_excess * (TAIL_LENGTH as f64 / expected_count).ln() as f32
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use rand_distr::StandardNormal;

    use super::super::validation::PoseError;
    use super::*;
    use crate::geometry::Kind;
    use crate::model::VerifierEvidence;

    /// Draws maps with one candidate each, whose antibody logit is overconfident and biased. A true candidate also has
    /// a flipped pose, which only its correlation identifies.
    fn draw_maps(seed: u64, map_count: usize) -> Vec<MapRecord> {
        let mut rng = SmallRng::seed_from_u64(seed);
        let draw_map = |_| {
            let is_antibody = rng.random_bool(0.4);
            let antibody_logit = 3.0 * rng.sample::<f32, _>(StandardNormal) + if is_antibody { 9.0 } else { -1.0 };
            let create_pose = |(angle_degrees, pose_logit, correlation): (f32, f32, f32)| PoseRecord {
                evidence: VerifierEvidence {
                    kind: Kind::Fv,
                    antibody_logit,
                    pose_logit,
                    occupancy: 0.5,
                    correlations: [correlation; 4],
                },
                mirror_logit: -3.0,
                centre: [0.0; 3],
                nearest_antibody: is_antibody.then_some(PoseError {
                    distance_angstrom: 1.0,
                    angle_degrees,
                    is_truncated: false,
                }),
            };
            let candidates = vec![[(2.0, 0.0, 0.5), (178.0, 1.5, 0.4)].map(create_pose).to_vec()];
            MapRecord { antibody_count: is_antibody.into(), candidates, ..MapRecord::default() }
        };
        (0..map_count).map(draw_map).collect()
    }

    #[test]
    fn calibration_generalizes_to_independent_maps() {
        let (calibration, report) =
            fit_verifier_calibration(&draw_maps(1, 4000), DEFAULT_FALSE_DETECTION_RATE).unwrap();
        assert!(
            report.found_count > report.antibody_count / 2 && report.accurate_count == report.found_count,
            "{report:?}"
        );
        let maps = draw_maps(2, 40_000);
        let (positives, negatives) = classify_candidates(&maps.iter().collect::<Vec<_>>(), &calibration);
        let count_scores = |poses: &[&PoseRecord], range: std::ops::Range<f32>| {
            poses.iter().filter(|pose| range.contains(&calibration.compute_score(&pose.evidence))).count() as f64
        };
        let false_rate = count_scores(&negatives, calibration.score_threshold..2.0) / maps.len() as f64;
        assert!((0.0012..0.005).contains(&false_rate), "{false_rate}");
        let [true_count, false_count] = [&positives, &negatives].map(|poses| count_scores(poses, 0.85..0.95));
        assert!((true_count / (true_count + false_count) - 0.9).abs() < 0.04, "{true_count} and {false_count}");
    }

    #[test]
    fn too_few_candidates_give_no_calibration() {
        assert_eq!(fit_verifier_calibration(&draw_maps(1, 60), DEFAULT_FALSE_DETECTION_RATE), None);
    }
}
