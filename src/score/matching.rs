//! Matching of predicted antibodies to true ones, for scoring, validation and calibration.

use super::assignment::solve_assignment;
use crate::geometry::Pose;

/// A prediction can match a true antibody only if their centres are closer than this, in Å.
pub const MATCH_DISTANCE_ANGSTROM: f64 = 10.0;

/// How [`match_poses`] resolves competition between predictions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatchRule {
    /// One-to-one, minimising the sum of distances capped at the match distance.
    Optimal,
    /// One-to-one, minimising the sum of uncapped distances, as in the CrAI paper. A distant false positive can
    /// displace a match.
    OptimalUncapped,
    /// One-to-one, with earlier predictions matched first. The matches of a prefix of the predictions do not depend
    /// on the rest, so one call serves every score threshold.
    Greedy,
    /// Many-to-one: each prediction matches the first true antibody in range.
    Independent,
}

/// Returns, for each pose in `predicted`, the index of the pose in `truth` that it matches.
pub fn match_poses(predicted: &[Pose], truth: &[Pose], rule: MatchRule) -> Vec<Option<usize>> {
    let compute_distance = |prediction: usize, target: usize| {
        (predicted[prediction].translation.vector - truth[target].translation.vector).norm()
    };
    let is_in_range = |prediction: usize, target: usize| compute_distance(prediction, target) < MATCH_DISTANCE_ANGSTROM;
    let mut matches = vec![None; predicted.len()];
    match rule {
        MatchRule::Optimal | MatchRule::OptimalUncapped => {
            let max_cost = if rule == MatchRule::Optimal { MATCH_DISTANCE_ANGSTROM } else { f64::from(f32::MAX) };
            let compute_cost = |prediction, target| compute_distance(prediction, target).min(max_cost);
            for (prediction, target) in solve_assignment(predicted.len(), truth.len(), compute_cost) {
                matches[prediction] = is_in_range(prediction, target).then_some(target);
            }
        }
        MatchRule::Greedy | MatchRule::Independent => {
            let mut available: Vec<usize> = (0..truth.len()).collect();
            for (prediction, matched) in matches.iter_mut().enumerate() {
                let position = available.iter().position(|&target| is_in_range(prediction, target));
                *matched = position.map(|position| match rule {
                    MatchRule::Greedy => available.swap_remove(position),
                    _ => available[position],
                });
            }
        }
    }
    matches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rule_resolves_competing_predictions() {
        let create_poses = |xs: &[f64]| xs.iter().map(|&x| Pose::translation(x, 0.0, 0.0)).collect::<Vec<_>>();
        for (rule, predicted, expected) in [
            (MatchRule::Optimal, [5.0, 1.0], [None, Some(0)]),
            (MatchRule::Greedy, [5.0, 1.0], [Some(0), None]),
            (MatchRule::Independent, [5.0, 1.0], [Some(0), Some(0)]),
            (MatchRule::Independent, [10.0, 69.9], [None, Some(1)]),
            (MatchRule::Optimal, [58.0, 200.0], [Some(1), None]),
            (MatchRule::OptimalUncapped, [58.0, 200.0], [None, None]),
        ] {
            assert_eq!(match_poses(&create_poses(&predicted), &create_poses(&[0.0, 60.0]), rule), expected, "{rule:?}");
        }
    }
}
