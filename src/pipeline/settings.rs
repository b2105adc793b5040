//! The settings that change results. A results directory stores them.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::detect::{self, FitMode, Suppression};
use crate::error::{Error, Result};
use crate::schema::count::CandidateCount;

/// The detection settings in `settings.json`. The default of a new field must match the behaviour of earlier releases.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// The number of candidates to accept regardless of their scores.
    #[serde(rename = "count")]
    pub count: Option<Count>,
    /// Whether a template is fitted at each proposal.
    #[serde(rename = "fit")]
    pub fit: FitMode,
    /// The method of non-maximum suppression.
    #[serde(rename = "suppression")]
    pub suppression: Suppression,
    /// The density below which a voxel counts as solvent.
    #[serde(rename = "min_level")]
    pub min_level: Option<f32>,
    /// Whether the map is cropped around the entry's structure.
    #[serde(rename = "crop_to_structure")]
    pub crop_to_structure: bool,
    /// The score that a candidate must exceed, instead of the model's threshold. It is omitted if it is `None`, so
    /// that the id of earlier settings does not change.
    #[serde(rename = "threshold", skip_serializing_if = "Option::is_none")]
    pub threshold: Option<f32>,
}

impl Settings {
    pub(super) fn get_detector_settings(&self) -> detect::DetectorSettings {
        detect::DetectorSettings { fit: self.fit, suppression: self.suppression }
    }
}

/// Changes to a directory's [`Settings`]. A field that is `None` retains the stored value.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SettingsOverrides {
    /// Whether the other fields apply to the default settings instead of the stored ones.
    pub reset: bool,
    /// Overrides [`Settings::count`].
    pub count: Option<Count>,
    /// Overrides [`Settings::fit`].
    pub fit: Option<FitMode>,
    /// Overrides [`Settings::suppression`].
    pub suppression: Option<Suppression>,
    /// Overrides [`Settings::min_level`].
    pub min_level: Option<f32>,
    /// Overrides [`Settings::crop_to_structure`].
    pub crop_to_structure: Option<bool>,
    /// Overrides [`Settings::threshold`]. A change needs no rescreen, because it applies to the stored candidates.
    pub threshold: Option<f32>,
}

impl SettingsOverrides {
    pub(super) fn apply_to(&self, stored: Settings) -> Settings {
        let base = if self.reset { Settings::default() } else { stored };
        Settings {
            count: self.count.or(base.count),
            fit: self.fit.unwrap_or(base.fit),
            suppression: self.suppression.unwrap_or(base.suppression),
            min_level: self.min_level.or(base.min_level),
            crop_to_structure: self.crop_to_structure.unwrap_or(base.crop_to_structure),
            threshold: self.threshold.or(base.threshold),
        }
    }
}

/// The number of candidates to accept regardless of their scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Count {
    /// The same count for every entry.
    Fixed(CandidateCount),
    /// The number of antibodies in the entry's structure.
    Truth,
}

impl FromStr for Count {
    type Err = Error;

    fn from_str(text: &str) -> Result<Count> {
        if text.eq_ignore_ascii_case("truth") {
            return Ok(Count::Truth);
        }
        text.parse().map(Count::Fixed)
    }
}

impl TryFrom<String> for Count {
    type Error = Error;

    fn try_from(text: String) -> Result<Count> {
        text.parse()
    }
}

impl From<Count> for String {
    fn from(count: Count) -> String {
        match count {
            Count::Fixed(count) => count.to_string(),
            Count::Truth => "truth".into(),
        }
    }
}
