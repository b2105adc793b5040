//! The options of a dataset build, and the states of a system: a map with the source of its labels.

use std::fmt::Display;
use std::path::PathBuf;

use chrono::NaiveDate;

use super::format::{Split, SystemRecord};
use crate::error::Error;
use crate::geometry::{Kind, Pose};
use crate::schema::input::InputEntry;
use crate::schema::redaction::redact_text;

/// The options of [`build_dataset`](super::build_dataset).
pub struct DatasetOptions {
    /// SAbDab summaries or manifests.
    pub tables: Vec<PathBuf>,
    /// A table of antibody poses, which replace the structures of the entries that it names.
    pub pose_table: Option<PathBuf>,
    pub output_directory: PathBuf,
    /// Maps with a worse resolution, in Å, are excluded.
    pub max_resolution: f64,
    pub split_method: SplitMethod,
    /// The seed of the random split.
    pub seed: u64,
    /// Whether an EMDB entry without a structure is labelled by its fitted models.
    pub fetches_fitted_models: bool,
}

impl DatasetOptions {
    pub(super) fn check_resolution(&self, resolution: f64) -> Result<(), ExclusionReason> {
        match self.max_resolution {
            limit if resolution <= limit => Ok(()),
            limit => {
                Err(ExclusionReason::unusable(format_args!("a resolution of {resolution} Å is worse than {limit} Å")))
            }
        }
    }
}

/// How systems are assigned to splits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SplitMethod {
    /// At random, stratified by whether a system has an Fv.
    Random,
    /// The oldest systems for training, and the newest for the test.
    Date,
}

#[derive(Clone, Debug)]
pub(super) struct System {
    pub entry: InputEntry,
    pub date: Option<NaiveDate>,
    /// The split that a manifest assigns.
    pub split: Option<Split>,
    /// The antibodies from the pose table, if it names the entry.
    pub poses: Option<Vec<(Kind, Pose)>>,
}

/// A system whose files are in the dataset directory.
pub(super) struct IncludedSystem {
    pub system: System,
    pub record: SystemRecord,
}

/// Why a system is not in the dataset. The messages contain no secrets of URLs.
#[derive(Clone, Debug, PartialEq)]
pub enum ExclusionReason {
    /// The system does not qualify.
    Unusable(String),
    /// The system could not be fetched or processed. The next build retries it.
    Failed(String),
}

impl ExclusionReason {
    pub(super) fn unusable(message: impl Display) -> ExclusionReason {
        ExclusionReason::Unusable(redact_text(&message.to_string()).to_string())
    }

    /// Returns the value of the `status` column of `absent.csv`.
    pub fn get_status(&self) -> &'static str {
        match self {
            ExclusionReason::Unusable(_) => "left out",
            ExclusionReason::Failed(_) => "failed",
        }
    }

    pub fn get_message(&self) -> &str {
        let (ExclusionReason::Unusable(message) | ExclusionReason::Failed(message)) = self;
        message
    }
}

impl From<Error> for ExclusionReason {
    fn from(error: Error) -> ExclusionReason {
        ExclusionReason::Failed(redact_text(&error.to_string()).to_string())
    }
}
