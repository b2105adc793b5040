//! Trains and calibrates a verifier for a given proposal network.

mod calibration;
mod examples;
mod loss;
mod run;
mod validation;

pub use calibration::{CalibrationReport, DEFAULT_FALSE_DETECTION_RATE};
pub use run::{TrainedVerifier, VerifierTraining, calibrate_verifier};
