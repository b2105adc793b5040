//! The progress that a training reports.

use super::curves::CurvePoint;
use super::recipe::Recipe;
use super::verifier::CalibrationReport;

/// Progress of [`run_training`](super::run_training).
#[non_exhaustive]
pub enum TrainingEvent<'a> {
    /// The backend is open, and `step` steps are already complete.
    Started { step: u32, step_count: u32, backend_name: &'a str, thread_count: usize },
    /// The last row of `curves` is a new validation, and its checkpoint is about to be written.
    Validated { curves: &'a [CurvePoint], recipe: &'a Recipe },
    /// Calibration starts on at most `max_map_count` maps.
    Calibrating { max_map_count: usize },
    /// The validation maps gave too few examples, so the model keeps its thresholds.
    CalibrationSkipped,
    /// The verifier's score and thresholds were fitted, with this result on the validation maps.
    VerifierCalibrated { report: CalibrationReport },
}
