//! Builds the rows of the `matches` table for one entry.

use super::matching::{MatchRule, match_poses};
use crate::geometry::{Kind, Pose, Vector, compute_pose_error};
use crate::schema::rows::{MatchOutcome, MatchRow, Protocol, TrueAntibody};
use crate::truth::compute_rmsd;

/// An unmatched prediction is `unmodelled`, not `false`, if modelled atoms occupy a smaller fraction of it.
const MAX_UNMODELLED_OVERLAP: f32 = 1.0 / 3.0;
/// For rows without an overlap, the distance from every modelled atom beyond which a prediction is `unmodelled`.
const UNMODELLED_DISTANCE_ANGSTROM: f32 = 10.0;

/// The fields of a candidate that scoring uses.
#[derive(Clone, Debug)]
pub struct Prediction {
    /// The rank within the entry, from 1.
    pub rank: u32,
    /// The predicted template.
    pub kind: Kind,
    /// The transform from the template frame to the map frame.
    pub pose: Pose,
    /// Whether the candidate passed the acceptance threshold.
    pub accepted: bool,
    /// The distance from the centre to the nearest modelled atom, in Å.
    pub model_distance: Option<f32>,
    /// The fraction of the template that modelled atoms occupy. Rows of format 1 have none.
    pub model_overlap: Option<f32>,
}

impl Prediction {
    /// Returns whether the prediction lies in a region that the structures leave empty.
    pub(super) fn is_outside_model(&self) -> bool {
        match self.model_overlap {
            Some(overlap) => overlap < MAX_UNMODELLED_OVERLAP,
            None => self.model_distance.is_some_and(|distance| distance > UNMODELLED_DISTANCE_ANGSTROM),
        }
    }
}

/// Returns one row for each prediction, then one for each missed antibody. The `id` fields are empty.
pub(super) fn build_match_rows(
    protocol: Protocol,
    predictions: &[&Prediction],
    truth: &[&TrueAntibody],
) -> Vec<MatchRow> {
    let rule = if protocol == Protocol::Paper { MatchRule::OptimalUncapped } else { MatchRule::Optimal };
    let predicted_poses: Vec<Pose> = predictions.iter().map(|prediction| prediction.pose).collect();
    let true_poses: Vec<Pose> = truth.iter().map(|antibody| antibody.pose).collect();
    let matches = match_poses(&predicted_poses, &true_poses, rule);
    let prediction_rows = predictions.iter().zip(&matches).map(|(prediction, matched)| {
        let outcome = match matched {
            Some(_) => MatchOutcome::Hit,
            None if prediction.is_outside_model() && protocol == Protocol::All => MatchOutcome::Unmodelled,
            None => MatchOutcome::False,
        };
        build_row(outcome, Some(prediction), matched.map(|index| truth[index]))
    });
    let missed = (0..truth.len()).filter(|&index| !matches.contains(&Some(index)));
    prediction_rows.chain(missed.map(|index| build_row(MatchOutcome::Missed, None, Some(truth[index])))).collect()
}

fn build_row(outcome: MatchOutcome, prediction: Option<&Prediction>, truth: Option<&TrueAntibody>) -> MatchRow {
    let pair = prediction.zip(truth);
    let poses = pair.map(|(prediction, truth)| (&prediction.pose, &truth.pose));
    let (distance, angle) = poses.map(|(a, b)| compute_pose_error(a, b)).unzip();
    MatchRow {
        id: String::new(),
        outcome,
        rank: prediction.map(|prediction| prediction.rank),
        kind: prediction.map(|prediction| prediction.kind),
        truth: truth.map(|truth| truth.number),
        true_kind: truth.map(|truth| truth.kind),
        distance,
        rmsd: pair.and_then(|(prediction, truth)| compute_rmsd(truth, prediction.kind, &prediction.pose)),
        angle,
        p_error: poses.map(|(a, b)| (a * Vector::z()).angle(&(b * Vector::z())).to_degrees()),
        theta_error: poses.map(|(a, b)| ((get_theta(a) - get_theta(b) + 180.0).rem_euclid(360.0) - 180.0).abs()),
    }
}

/// Returns θ in degrees, where rotation = (the shortest rotation from +z to p) · (θ about z).
fn get_theta(pose: &Pose) -> f64 {
    2.0 * pose.rotation.k.atan2(pose.rotation.w).to_degrees()
}
