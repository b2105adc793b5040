//! Detection of antibodies in a resampled map.
//!
//! A [`Detector`] normalises the map, runs the proposal network, decodes its peaks into candidates, fits a template
//! to each, and applies the model's acceptance rule: the verifier network if it has one, and otherwise a linear score.
//! It repeats this on each plausible correction of the map, and gives a verdict.

mod acceptance;
mod candidate;
mod correction;
mod detector;
mod family;
mod fit;
mod handedness;
mod kind_counts;
mod peaks;
mod prepared;
pub mod preprocess;
mod probe;
mod resolution;
mod restoration;
mod result;
mod screening;
mod settings;
mod threshold;
mod thumbnail;
mod truncation;
mod verdict;
pub mod verifier;
mod voxel_size;
mod window;

pub use candidate::{Candidate, MIN_SEPARATION_ANGSTROM, Rejection};
pub use detector::{DetectOptions, Detector};
pub use family::compact::{CELL_CENTRE_OFFSET_ANGSTROM, CELL_LENGTH_ANGSTROM, CELL_LENGTH_VOXELS};
pub use family::{Proposals, create_full_input, decode_network_output};
pub use prepared::PreparedMap;
pub use restoration::StoredCorrections;
pub use result::{DetectionResult, ScreenedMap};
pub use screening::combine_estimates;
pub use settings::{DetectorSettings, FitMode, Suppression};
pub use thumbnail::Thumbnail;
pub use verdict::{Verdict, VerdictReason, decide_verdict};
