//! Rejections under another threshold, and near misses. They need no map, so they also apply to stored candidates.

use super::candidate::Rejection;
use super::detector::Detector;
use super::settings::FitMode;

/// The linear score rejects weak and blurred antibodies that the proposal network finds. A rejected candidate is
/// therefore also a near miss if that network gives it a higher occupancy than this.
const NEAR_MISS_OCCUPANCY: f32 = 0.5;

impl Detector {
    /// Returns the rejection of a candidate with `score` under `threshold`, given its `rejection` under any other.
    pub fn apply_threshold(&self, rejection: Option<Rejection>, score: f32, threshold: f32) -> Option<Rejection> {
        match rejection {
            Some(Rejection::PoorFit | Rejection::WrongHand) => rejection,
            _ if score > threshold => None,
            Some(_) => rejection,
            None if self.settings.fit == FitMode::Off => Some(Rejection::LowOccupancy),
            None => Some(Rejection::LowScore),
        }
    }

    /// Returns whether a candidate with `score` and `occupancy` is a near miss if it is rejected.
    pub fn is_near_miss(&self, score: f32, occupancy: f32) -> bool {
        self.has_near_miss_score(score) || (self.acceptance_rule.verifier.is_none() && occupancy > NEAR_MISS_OCCUPANCY)
    }

    pub(super) fn has_near_miss_score(&self, score: f32) -> bool {
        score > self.acceptance_rule.get_near_miss_threshold(self.settings.fit)
    }

    /// Returns whether a model without a verifier rejects a fit with `correlation` in the second band.
    pub fn is_poor_fit(&self, correlation: f32) -> bool {
        self.acceptance_rule.verifier.is_none() && correlation < self.model.calibration().fit_floor
    }
}
