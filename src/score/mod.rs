//! Scoring of detections against ground truth.
//!
//! Scoring reads only stored rows, so a results directory is scored without its maps or structures.

mod assignment;
mod matching;
mod metrics;
mod outcomes;
mod summary;

pub use assignment::solve_assignment;
pub use matching::{MATCH_DISTANCE_ANGSTROM, MatchRule, match_poses};
pub use metrics::{ScoringCase, score_cases};
pub use outcomes::Prediction;
pub use summary::format_metrics_table;

pub use crate::schema::rows::TrueAntibody;
