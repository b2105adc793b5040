//! Trains the proposal networks and the verifier. [`run_training`] is the entry point.

pub mod ablation;
pub mod backend;
pub mod calibration;
pub mod checkpoint;
mod completion;
pub mod curves;
pub mod evaluation;
mod event;
pub mod family;
pub mod loss;
mod options;
pub mod recipe;
mod run;
pub mod samples;
pub mod symmetry;
pub mod validation;
pub mod verifier;

pub use completion::run_verifier_training;
pub use event::TrainingEvent;
pub use options::{RecipeOverrides, TrainingOptions, VerifierOptions};
pub use run::{BatchMemoryError, ModelComparison, TrainingOutcome, run_training};
