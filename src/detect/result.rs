//! The result of detection in one map.

use super::candidate::Candidate;
use super::family::Proposals;
use super::prepared::PreparedMap;
use super::verdict::{Verdict, VerdictReason};
use crate::geometry::{Kind, Pose};
use crate::map::Placement;

/// The result of detection in one map. Poses are in the corrected map: the file's voxels at `placement`, reversed
/// along z if `wrong_hand` is true.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DetectionResult {
    /// The accepted candidates, then the rejected ones, each in descending order of score.
    pub candidates: Vec<Candidate>,
    /// The conclusion. Candidates that only a count has accepted do not make it positive.
    pub verdict: Verdict,
    /// Why the verdict is uncertain.
    pub verdict_reason: Option<VerdictReason>,
    /// The property of the map that can hide an antibody, regardless of the verdict.
    pub limitation: Option<VerdictReason>,
    /// The score that candidates had to exceed.
    pub threshold: f32,
    /// Whether the map was reversed along z. `None` if its mirror image was not examined.
    pub wrong_hand: Option<bool>,
    /// Whether the density was negated.
    pub inverted_contrast: bool,
    /// Whether the header's voxel size of 1 Å was replaced by that of `placement`.
    pub wrong_voxel_size: bool,
    /// Whether a bright artefact or a region with a fill value was removed.
    pub artefact_removed: bool,
    /// The number of bright artefacts that were removed.
    pub artefact_count: u32,
    /// The origin and voxel size of the corrected map.
    pub placement: Placement,
    /// The resolution in Å that the map's spectrum indicates. It is at least 4, and `None` for a map without signal.
    pub estimated_resolution: Option<f32>,
    /// The median of the estimates of the candidates that pass the acceptance rule, in Å.
    pub estimated_voxel_size: Option<f32>,
}

impl DetectionResult {
    /// Iterates over the accepted candidates.
    pub fn iter_detections(&self) -> impl Iterator<Item = &Candidate> {
        self.candidates.iter().filter(|candidate| candidate.accepted)
    }

    /// Returns the kind and pose of each accepted candidate, as [`place_templates`](crate::template::place_templates)
    /// takes them.
    pub fn list_poses(&self) -> Vec<(Kind, Pose)> {
        self.iter_detections().map(|candidate| (candidate.kind, candidate.pose)).collect()
    }
}

/// A result with the corrected map that it refers to.
pub struct ScreenedMap {
    /// The candidates, the verdict and the corrections.
    pub result: DetectionResult,
    /// The corrected map.
    pub prepared: PreparedMap,
    /// The proposal network's output on the corrected map.
    pub proposals: Proposals,
}
