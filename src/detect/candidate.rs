//! A possible antibody, and the decision on it.

use crate::geometry::{Kind, Point, Pose};

/// The smallest possible distance between the centres of two antibodies.
pub const MIN_SEPARATION_ANGSTROM: f64 = 16.0;

/// A possible antibody at a peak of the proposal network's occupancy.
#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    /// The template class.
    pub kind: Kind,
    /// The transform from the template's frame to the map's.
    pub pose: Pose,
    /// The value from 0 to 1 by which candidates are ranked.
    pub score: f32,
    /// The proposal network's occupancy at the peak.
    pub occupancy: f32,
    /// The proposal network's log-odds of a VHH against an Fv.
    pub vhh_logit: f32,
    /// The template's correlation with the map in four resolution bands, coarsest first. `None` without the fit.
    pub fit: Option<[f32; 4]>,
    /// The verifier's log-odds that the density is the mirror image of an antibody. `None` without a verifier.
    pub mirror_logit: Option<f32>,
    /// Whether it is reported as a detection: by the acceptance rule, or by a requested count if there is one.
    pub accepted: bool,
    /// Why the acceptance rule rejects it, regardless of any count. `None` if it passes the rule.
    pub rejection: Option<Rejection>,
    /// Whether it is rejected although it is too convincing to rule out an antibody. It is set with the verdict.
    pub is_near_miss: bool,
    /// The true voxel size along x in Å, from the fit. It is set with the verdict, if it passes or is a near miss.
    pub estimated_voxel_size: Option<f32>,
}

/// Why the acceptance rule rejects a candidate. The reasons that do not depend on the score take precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    /// The proposal network's peak is under its threshold, where that peak is the score.
    LowOccupancy,
    /// The score is under the threshold.
    LowScore,
    /// The template's correlation with the map is under the minimum of a model without a verifier.
    PoorFit,
    /// The verifier classifies the density as the mirror image of an antibody.
    WrongHand,
}

impl Rejection {
    /// Returns the spelling in tables.
    pub fn get_name(self) -> &'static str {
        match self {
            Rejection::LowOccupancy => "low occupancy",
            Rejection::LowScore => "low score",
            Rejection::PoorFit => "poor fit",
            Rejection::WrongHand => "wrong hand",
        }
    }
}

impl Candidate {
    /// Creates an unfitted candidate, which is rejected for its occupancy unless `is_over_threshold`.
    pub(crate) fn from_peak(pose: Pose, vhh_logit: f32, score: f32, occupancy: f32, is_over_threshold: bool) -> Self {
        Candidate {
            kind: if vhh_logit > 0.0 { Kind::Vhh } else { Kind::Fv },
            pose,
            score,
            occupancy,
            vhh_logit,
            fit: None,
            mirror_logit: None,
            accepted: is_over_threshold,
            is_near_miss: false,
            estimated_voxel_size: None,
            rejection: (!is_over_threshold).then_some(Rejection::LowOccupancy),
        }
    }

    /// Returns whether it is accepted only because a count was requested.
    pub fn is_forced(&self) -> bool {
        self.accepted && self.rejection.is_some()
    }

    /// Returns the position of the template's origin.
    pub fn get_centre(&self) -> Point {
        self.pose.translation.vector.into()
    }
}

/// Non-maximum suppression by centre distance: drops each candidate that is too near to an earlier, retained one.
pub fn suppress_nearby_candidates(candidates: impl IntoIterator<Item = Candidate>) -> impl Iterator<Item = Candidate> {
    let mut retained_centres: Vec<Point> = Vec::new();
    candidates.into_iter().filter(move |candidate| {
        let centre = candidate.get_centre();
        let is_separate =
            retained_centres.iter().all(|other| (other - centre).norm_squared() >= MIN_SEPARATION_ANGSTROM.powi(2));
        retained_centres.extend(is_separate.then_some(centre));
        is_separate
    })
}
