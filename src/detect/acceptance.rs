//! Fits a candidate, scores it, and decides whether it is an antibody.

use super::candidate::{Candidate, Rejection};
use super::family::{DetectorFamily, get_family};
use super::prepared::PreparedMap;
use super::settings::FitMode;
use super::verifier::Verifier;
use crate::error::Result;
use crate::model::{Calibration, Model};

/// Without a verifier, a rejected candidate is a near miss if its score exceeds this fraction of the threshold.
const NEAR_MISS_FRACTION: f32 = 0.5;

/// A model's rule for fitted candidates: its verifier if it has one, and otherwise a score with a minimum correlation.
pub struct AcceptanceRule {
    family: &'static dyn DetectorFamily,
    calibration: Calibration,
    pub verifier: Option<Verifier>,
}

impl AcceptanceRule {
    pub fn new(model: &Model) -> AcceptanceRule {
        let verifier = model.get_verifier().map(Verifier::open_on_cpu);
        AcceptanceRule { family: get_family(model.family()), calibration: *model.calibration(), verifier }
    }

    /// Replaces the pose, score and decision of an unfitted `candidate`, which is in the grid's frame.
    pub fn evaluate_candidate(&self, prepared: &PreparedMap, candidate: &mut Candidate) -> Result<()> {
        match &self.verifier {
            Some(verifier) => verifier.verify_candidate(prepared, candidate)?,
            None => self.apply_linear_rule(prepared, candidate),
        }
        candidate.accepted = candidate.rejection.is_none();
        Ok(())
    }

    fn apply_linear_rule(&self, prepared: &PreparedMap, candidate: &mut Candidate) {
        let region = prepared.create_fit_region(candidate.get_centre());
        let best = region.fit_all_twists(candidate.kind, &candidate.pose)[0];
        (candidate.pose, candidate.fit) = (best.pose, Some(best.correlations));
        if let Some(score) = self.family.compute_linear_score(&self.calibration, candidate.occupancy, best.correlations)
        {
            candidate.score = score;
            candidate.rejection = (score <= self.calibration.score_threshold).then_some(Rejection::LowScore);
        }
        if best.correlations[1] < self.calibration.fit_floor {
            candidate.rejection = Some(Rejection::PoorFit);
        }
    }

    pub fn get_score_threshold(&self, fit: FitMode) -> f32 {
        let has_linear_score = self.family.compute_linear_score(&self.calibration, 0.0, [0.0; 4]).is_some();
        match (fit, &self.verifier) {
            (FitMode::On, Some(verifier)) => verifier.calibration.score_threshold,
            (FitMode::On, None) if has_linear_score => self.calibration.score_threshold,
            _ => self.calibration.network_threshold,
        }
    }

    pub fn get_near_miss_threshold(&self, fit: FitMode) -> f32 {
        match (fit, &self.verifier) {
            (FitMode::On, Some(verifier)) => verifier.calibration.near_miss_threshold,
            _ => NEAR_MISS_FRACTION * self.get_score_threshold(fit),
        }
    }
}
