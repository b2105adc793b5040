//! The thresholds and regression weights that a model file stores with its networks.
//!
//! `Model::digest` hashes the JSON of these types, so their serialised names and field order must not change.

use serde::{Deserialize, Serialize};

use crate::geometry::{Kind, Rotation, Vector};
use crate::numeric::statistics::{logit, sigmoid, softplus};

/// The architecture of a proposal network, which determines its preprocessing, decoding and precision on the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Family {
    /// The small default network.
    #[serde(rename = "compact")]
    Compact,
    /// The CrAI paper's U-Net.
    #[serde(rename = "published")]
    Published,
}

/// The template axis whose direction the published network predicts, together with the rotation about it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum TwistAxis {
    /// The axis that points to the CDRs, as in the CrAI paper.
    #[default]
    #[serde(rename = "z")]
    Z,
    /// An axis across it, as in the paper's ablation.
    #[serde(rename = "y")]
    Y,
}

impl TwistAxis {
    /// Returns the rotation that maps the z axis to this axis. The network predicts a pose's rotation times this one.
    pub fn get_rotation_from_z(self) -> Rotation {
        match self {
            TwistAxis::Z => Rotation::identity(),
            TwistAxis::Y => Rotation::from_axis_angle(&Vector::x_axis(), -std::f64::consts::FRAC_PI_2),
        }
    }

    pub(crate) fn is_default(&self) -> bool {
        *self == TwistAxis::default()
    }
}

/// The thresholds of a proposal network, and the linear acceptance rule that applies without a verifier.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Calibration {
    /// A peak of occupancy over this is a candidate.
    #[serde(rename = "peak_floor")]
    pub peak_floor: f32,
    /// Without the fit, a peak over this is accepted.
    #[serde(rename = "network_threshold")]
    pub network_threshold: f32,
    /// The score's logit is `intercept + occupancy_weight·logit(occupancy) + band_weights·correlations`.
    #[serde(rename = "intercept")]
    pub intercept: f32,
    /// The weight of the occupancy's logit in the score.
    #[serde(rename = "occupancy_weight")]
    pub occupancy_weight: f32,
    /// The weights of the four correlations in the score.
    #[serde(rename = "band_weights")]
    pub band_weights: [f32; 4],
    /// A fitted candidate must have a higher score.
    #[serde(rename = "score_threshold")]
    pub score_threshold: f32,
    /// The minimum correlation of a fitted candidate in the second band.
    #[serde(rename = "fit_floor")]
    pub fit_floor: f32,
    /// How the published network encodes rotations. The default is not serialised, so it does not change digests.
    #[serde(rename = "twist_axis", default, skip_serializing_if = "TwistAxis::is_default")]
    pub twist_axis: TwistAxis,
}

impl Calibration {
    /// Returns the default for a network of `family` that has not been calibrated.
    pub fn for_family(family: Family) -> Calibration {
        let compact = Calibration {
            peak_floor: 0.08,
            network_threshold: 0.8,
            intercept: -8.6,
            occupancy_weight: 2.7,
            band_weights: [4.2, 4.8, 9.3, -3.8],
            score_threshold: 0.5,
            fit_floor: 0.4,
            twist_axis: TwistAxis::Z,
        };
        match family {
            Family::Compact => compact,
            Family::Published => Calibration { network_threshold: 0.2, ..compact },
        }
    }
}

/// The length of [`VerifierEvidence::get_score_features`].
pub const SCORE_FEATURE_COUNT: usize = 9;

/// The outputs of both networks and of the fit, for one pose of a candidate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VerifierEvidence {
    /// The template that the pose refers to.
    pub kind: Kind,
    /// The verifier's log-odds of an antibody at about this pose.
    pub antibody_logit: f32,
    /// The verifier's log-odds that the pose is accurate.
    pub pose_logit: f32,
    /// The proposal network's occupancy.
    pub occupancy: f32,
    /// The template's correlation with the map in each band.
    pub correlations: [f32; 4],
}

impl VerifierEvidence {
    /// Returns the inputs of the logistic regression that gives the score, starting with the constant 1.
    pub fn get_score_features(&self) -> [f32; SCORE_FEATURE_COUNT] {
        let ([c0, c1, c2, c3], is_vhh) = (self.correlations, f32::from(self.kind == Kind::Vhh));
        [1.0, self.antibody_logit, -softplus(-self.pose_logit), logit(self.occupancy), c0, c1, c2, c3, is_vhh]
    }
}

/// The parameters that convert a verifier's outputs to a selected pose, a score and a decision.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct VerifierCalibration {
    /// The weight of the antibody's log-probability in the merit of a pose.
    #[serde(rename = "merit_antibody_weight")]
    pub merit_antibody_weight: f32,
    /// The weight of the two middle correlations in the merit of a pose.
    #[serde(rename = "merit_fit_weight")]
    pub merit_fit_weight: f32,
    /// The weights of [`VerifierEvidence::get_score_features`] in the score's logit.
    #[serde(rename = "score_weights")]
    pub score_weights: [f32; SCORE_FEATURE_COUNT],
    /// A candidate must have a higher score.
    #[serde(rename = "score_threshold")]
    pub score_threshold: f32,
    /// A rejected candidate with a higher score is a near miss.
    #[serde(rename = "near_miss_threshold")]
    pub near_miss_threshold: f32,
    /// A candidate with a higher mirror logit is rejected for its hand.
    #[serde(rename = "max_mirror_logit")]
    pub max_mirror_logit: f32,
}

/// The values before calibration: the score is the verifier's own probability.
impl Default for VerifierCalibration {
    fn default() -> VerifierCalibration {
        VerifierCalibration {
            merit_antibody_weight: 1.0,
            merit_fit_weight: 6.0,
            score_weights: std::array::from_fn(|feature| f32::from(feature == 1)),
            score_threshold: 0.9,
            near_miss_threshold: 0.3,
            max_mirror_logit: 0.0,
        }
    }
}

impl VerifierCalibration {
    /// Returns the value by which the competing poses of one candidate are ranked.
    pub fn compute_merit(&self, evidence: &VerifierEvidence) -> f32 {
        let fit_quality = evidence.correlations[1] + evidence.correlations[2];
        evidence.pose_logit - self.merit_antibody_weight * softplus(-evidence.antibody_logit)
            + self.merit_fit_weight * fit_quality
    }

    /// Returns the log-odds that the candidate is an antibody.
    pub fn compute_score_logit(&self, evidence: &VerifierEvidence) -> f32 {
        evidence.get_score_features().iter().zip(self.score_weights).map(|(feature, weight)| feature * weight).sum()
    }

    /// Returns the probability that the candidate is an antibody.
    pub fn compute_score(&self, evidence: &VerifierEvidence) -> f32 {
        sigmoid(self.compute_score_logit(evidence))
    }
}
