//! The options of a detector that affect its results.

use serde::{Deserialize, Serialize};

/// Whether candidates are fitted and verified.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum FitMode {
    /// Fit a template to the density at each proposal, and apply the model's acceptance rule.
    #[default]
    #[serde(rename = "on")]
    On,
    /// Use the proposal network's poses and its occupancy threshold.
    #[serde(rename = "off")]
    Off,
}

/// The non-maximum suppression method for peaks of occupancy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Suppression {
    /// Rank each peak by its height above the saddle to a higher peak.
    #[default]
    #[serde(rename = "persistence")]
    Persistence,
    /// Take the maximum, suppress the 7³ cells around it, and repeat.
    #[serde(rename = "plain")]
    Plain,
}

/// The options of a [`Detector`](super::Detector).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DetectorSettings {
    /// Whether candidates are fitted and verified.
    #[serde(rename = "fit")]
    pub fit: FitMode,
    /// The non-maximum suppression method.
    #[serde(rename = "suppression")]
    pub suppression: Suppression,
}
