//! Generates the competing poses of a candidate, and selects one with the verifier.

use std::f64::consts::PI;

use super::cube::extract_cube;
use super::prediction::Prediction;
use crate::detect::candidate::{Candidate, Rejection};
use crate::detect::fit::{FitRegion, FittedPose};
use crate::detect::prepared::PreparedMap;
use crate::error::{Result, ensure};
use crate::geometry::{Kind, Pose, compute_pose_error, rotate_about_z};
use crate::model::{VerifierCalibration, VerifierEvidence, VerifierModel};
use crate::nn::{Backend, Device, Input, cpu, open_backend};

/// Two poses are duplicates if they differ by less than this distance in Å and this angle in degrees.
const DUPLICATE_TOLERANCE: (f64, f64) = (2.0, 6.0);
/// Both kinds are fitted if the magnitude of the proposal network's VHH logit is under this.
const AMBIGUOUS_KIND_LOGIT: f32 = 1.5;
/// The best fit is selected without competitors if its quality and its two logits exceed these.
const CONCLUSIVE_FIT_QUALITY: f32 = 1.0;
const CONCLUSIVE_LOGIT: f32 = 2.0;
/// A pose is corrected only if its antibody logit exceeds this.
const MIN_REFINED_LOGIT: f32 = -4.0;
const MAX_REFINEMENT_COUNT: usize = 3;

/// A kind and pose that the verifier has evaluated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hypothesis {
    pub fit: FittedPose,
    pub prediction: Prediction,
}

impl Hypothesis {
    /// Returns the inputs of the calibrated functions, for a proposal with `occupancy`.
    pub fn get_evidence(&self, occupancy: f32) -> VerifierEvidence {
        let Prediction { antibody_logit, pose_logit, .. } = self.prediction;
        VerifierEvidence {
            kind: self.fit.kind,
            antibody_logit,
            pose_logit,
            occupancy,
            correlations: self.fit.correlations,
        }
    }
}

/// The fits around one proposal.
pub struct PoseSearch<'a> {
    prepared: &'a PreparedMap,
    region: FitRegion<'a>,
    occupancy: f32,
    /// The distinct fitted poses, best first, then the proposal's own pose.
    pub initial_poses: Vec<FittedPose>,
}

impl<'a> PoseSearch<'a> {
    /// Fits the templates at an unfitted `proposal`, which is in the grid's frame.
    pub fn new(prepared: &'a PreparedMap, proposal: &Candidate) -> PoseSearch<'a> {
        let region = prepared.create_fit_region(proposal.get_centre());
        let is_plausible = |kind: &Kind| *kind == proposal.kind || proposal.vhh_logit.abs() < AMBIGUOUS_KIND_LOGIT;
        let kinds = prepared.get_templates().iter_kinds().filter(is_plausible);
        let mut fits: Vec<_> = kinds.flat_map(|kind| region.fit_all_twists(kind, &proposal.pose)).collect();
        fits.sort_by(|a, b| b.get_quality().total_cmp(&a.get_quality()));
        // At low resolution the fit can drift away from a correct proposal.
        fits.push(region.correlate_pose(proposal.kind, &proposal.pose));
        let mut initial_poses: Vec<FittedPose> = Vec::new();
        for fit in fits {
            if !initial_poses.iter().any(|other| is_duplicate(other, fit.kind, &fit.pose)) {
                initial_poses.push(fit);
            }
        }
        PoseSearch { prepared, region, occupancy: proposal.occupancy, initial_poses }
    }
}

fn is_duplicate(fit: &FittedPose, kind: Kind, pose: &Pose) -> bool {
    let (distance, angle) = compute_pose_error(&fit.pose, pose);
    fit.kind == kind && distance < DUPLICATE_TOLERANCE.0 && angle < DUPLICATE_TOLERANCE.1
}

/// A verifier network that is ready to run, with its calibration.
pub struct Verifier {
    backend: Box<dyn Backend>,
    pub calibration: VerifierCalibration,
}

impl Verifier {
    /// Opens `model` on `device`.
    pub fn open(model: &VerifierModel, device: Device) -> Result<Verifier> {
        let backend = open_backend(model.network.clone(), cpu::CpuTarget::list_floating_point()[0], device)?;
        Ok(Verifier { backend, calibration: model.calibration })
    }

    /// Opens `model` with the processor's fastest floating-point kernels.
    pub fn open_on_cpu(model: &VerifierModel) -> Verifier {
        Verifier::open(model, Device::Cpu).expect("the CPU is always available")
    }

    /// Replaces the kind, pose, score and rejection of an unfitted `candidate` by those of its best hypothesis.
    pub fn verify_candidate(&self, prepared: &PreparedMap, candidate: &mut Candidate) -> Result<()> {
        let search = PoseSearch::new(prepared, candidate);
        let best = self.select_hypothesis(&self.evaluate_hypotheses(&search)?, candidate.occupancy);
        (candidate.kind, candidate.pose, candidate.fit) = (best.fit.kind, best.fit.pose, Some(best.fit.correlations));
        candidate.score = self.calibration.compute_score(&best.get_evidence(candidate.occupancy));
        candidate.mirror_logit = Some(best.prediction.mirror_logit);
        candidate.rejection = if best.prediction.mirror_logit > self.calibration.max_mirror_logit {
            Some(Rejection::WrongHand)
        } else {
            (candidate.score <= self.calibration.score_threshold).then_some(Rejection::LowScore)
        };
        Ok(())
    }

    /// Evaluates the initial poses of `search`, then repeatedly corrects the best pose. The result is not empty.
    pub fn evaluate_hypotheses(&self, search: &PoseSearch) -> Result<Vec<Hypothesis>> {
        let first = self.evaluate_pose(search, search.initial_poses[0])?;
        let mut hypotheses = vec![first];
        let min_logit = first.prediction.antibody_logit.min(first.prediction.pose_logit);
        if first.fit.get_quality() > CONCLUSIVE_FIT_QUALITY && min_logit > CONCLUSIVE_LOGIT {
            return Ok(hypotheses);
        }
        for &fit in &search.initial_poses[1..] {
            hypotheses.push(self.evaluate_pose(search, fit)?);
        }
        for _ in 0..MAX_REFINEMENT_COUNT {
            let Hypothesis { fit: FittedPose { kind, pose, .. }, prediction } =
                self.select_hypothesis(&hypotheses, search.occupancy);
            if prediction.antibody_logit < MIN_REFINED_LOGIT {
                break;
            }
            let (corrected, previous_count) = (pose * prediction.correction, hypotheses.len());
            let is_new = |hypotheses: &[Hypothesis], pose: &Pose| {
                !hypotheses.iter().any(|other| is_duplicate(&other.fit, kind, pose))
            };
            for start in [corrected, corrected * rotate_about_z(PI)] {
                if !is_new(&hypotheses, &start) {
                    continue;
                }
                // The refitted pose is first, so that it takes precedence over a duplicate that is not fitted.
                for fit in [search.region.fit_pose(kind, &start), search.region.correlate_pose(kind, &start)] {
                    if is_new(&hypotheses, &fit.pose) {
                        hypotheses.push(self.evaluate_pose(search, fit)?);
                    }
                }
            }
            if hypotheses.len() == previous_count {
                break;
            }
        }
        Ok(hypotheses)
    }

    fn select_hypothesis(&self, hypotheses: &[Hypothesis], occupancy: f32) -> Hypothesis {
        let compute_merit =
            |hypothesis: &Hypothesis| self.calibration.compute_merit(&hypothesis.get_evidence(occupancy));
        *hypotheses.iter().max_by(|a, b| compute_merit(a).total_cmp(&compute_merit(b))).expect("there is a hypothesis")
    }

    fn evaluate_pose(&self, search: &PoseSearch, fit: FittedPose) -> Result<Hypothesis> {
        let output = self.backend.infer(&Input::from_volume(&extract_cube(search.prepared, &fit.pose)))?;
        ensure!(
            output.data.iter().all(|value| value.is_finite()),
            Detection,
            "the verifier's output overflowed; check the model"
        );
        Ok(Hypothesis { fit, prediction: Prediction::from_channels(&output.data, fit.kind) })
    }
}
