//! The conclusion about a map, and the reasons for an uncertain one.

pub use crate::schema::rows::Verdict;

/// Why an antibody cannot be ruled out in a map without a detection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum VerdictReason {
    /// A candidate is a near miss.
    NearMiss,
    /// No density stands out from the noise.
    LowSignal,
    /// The estimated resolution is too low for reliable detection.
    LowResolution,
    /// A cone or wedge of the spectrum is missing.
    MissingViews,
    /// A candidate lies in density whose local resolution is too low.
    BlurredCandidate,
    /// A face of the box cuts through a candidate.
    TruncatedCandidate,
    /// The mirrored map has a near miss.
    UnknownHand,
    /// The header has a voxel size of exactly 1 Å, and another one could not be ruled out.
    UnknownVoxelSize,
}

impl VerdictReason {
    /// Returns the spelling in tables.
    pub fn get_name(self) -> &'static str {
        match self {
            VerdictReason::NearMiss => "near miss",
            VerdictReason::LowSignal => "low signal",
            VerdictReason::LowResolution => "low resolution",
            VerdictReason::MissingViews => "missing views",
            VerdictReason::BlurredCandidate => "blurred candidate",
            VerdictReason::TruncatedCandidate => "truncated candidate",
            VerdictReason::UnknownHand => "unknown hand",
            VerdictReason::UnknownVoxelSize => "unknown voxel size",
        }
    }
}

/// Returns the verdict, and its reason if it is uncertain. `Reason` is a [`VerdictReason`] or its name.
pub fn decide_verdict<Reason>(
    has_antibody: bool,
    near_miss: Option<Reason>,
    limitation: Option<Reason>,
) -> (Verdict, Option<Reason>) {
    match near_miss.or(limitation) {
        _ if has_antibody => (Verdict::Positive, None),
        Some(reason) => (Verdict::Uncertain, Some(reason)),
        None => (Verdict::Negative, None),
    }
}
