//! The verifier: a network that classifies the density in a candidate's own frame, and selects and corrects its pose.

mod cube;
mod prediction;
mod search;

pub use cube::{CUBE_SIZE, extract_cube};
pub use prediction::{Prediction, ROTATION_UNIT_RADIANS, TRANSLATION_UNIT_ANGSTROM, channel};
pub use search::{Hypothesis, PoseSearch, Verifier};

pub use super::fit::FittedPose;
