//! Model files: a proposal network with its family and calibration, and optionally a verifier network.

pub mod architecture;
mod backend;
mod calibration;
mod file;
mod import;

pub use backend::open_backend;
pub use calibration::{Calibration, Family, SCORE_FEATURE_COUNT, TwistAxis, VerifierCalibration, VerifierEvidence};
pub use file::{Model, VerifierModel, load_templates_or_bundled};
