//! The files of a dataset that training reads: the index, and the grids and the record of each system.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Classify, Context, ErrorKind, Result, ensure};
use crate::geometry::{Kind, create_pose};
use crate::score::TrueAntibody;
use crate::simulate::Label;

const FORMAT_VERSION: u32 = 1;
pub(super) const INDEX_FILE: &str = "dataset.json";
pub(super) const MAPS_DIRECTORY: &str = "maps";

/// The subset of a dataset to which a system belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Split {
    Train,
    Validation,
    Test,
}

impl Split {
    pub const ALL: [Split; 3] = [Split::Train, Split::Validation, Split::Test];

    pub fn get_name(self) -> &'static str {
        ["train", "validation", "test"][self as usize]
    }

    pub(super) fn from_name(name: &str) -> Option<Split> {
        match name.to_lowercase().as_str() {
            "train" | "training" => Some(Split::Train),
            "val" | "valid" | "validation" => Some(Split::Validation),
            "test" => Some(Split::Test),
            _ => None,
        }
    }
}

/// The contents of `dataset.json`.
#[derive(Serialize, Deserialize)]
pub struct DatasetIndex {
    #[serde(rename = "format")]
    format_version: u32,
    #[serde(rename = "systems")]
    pub systems: Vec<IndexedSystem>,
}

impl DatasetIndex {
    pub(super) fn new(systems: Vec<IndexedSystem>) -> DatasetIndex {
        DatasetIndex { format_version: FORMAT_VERSION, systems }
    }

    /// Reads the index of the dataset in `directory`.
    pub fn read(directory: &Path) -> Result<DatasetIndex> {
        const KIND: ErrorKind = ErrorKind::InvalidDataset;
        let describe_invalid = || format!("{INDEX_FILE} is not a dataset index");
        let read_index = || {
            let bytes =
                std::fs::read(directory.join(INDEX_FILE)).or_kind(KIND, || format!("cannot read {INDEX_FILE}"))?;
            let index: serde_json::Value = serde_json::from_slice(&bytes).or_kind(KIND, describe_invalid)?;
            let version = index["format"].as_u64().or_kind(KIND, describe_invalid)?;
            ensure!(
                version <= FORMAT_VERSION.into(),
                InvalidDataset,
                "it has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade crai-batch"
            );
            serde_json::from_value(index).or_kind(KIND, describe_invalid)
        };
        read_index().with_context(|| format!("cannot use {} as a dataset", directory.display()))
    }
}

/// One system of a dataset.
#[derive(Serialize, Deserialize)]
pub struct IndexedSystem {
    #[serde(rename = "id")]
    pub id: String,
    #[serde(rename = "split")]
    pub split: Split,
    /// The common prefix of the names of the system's files.
    #[serde(rename = "name")]
    pub file_stem: String,
    #[serde(rename = "antibodies")]
    pub antibodies: Vec<StoredAntibody>,
}

/// The result of processing a system. It is written after the grids, and marks the system as complete.
#[derive(Serialize, Deserialize)]
pub(super) struct SystemRecord {
    #[serde(rename = "name")]
    pub file_stem: String,
    /// Why the system has no grids.
    #[serde(rename = "unusable")]
    pub unusable_reason: Option<String>,
    #[serde(rename = "antibodies")]
    pub antibodies: Vec<StoredAntibody>,
}

/// A true antibody, in the frame of its map.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredAntibody {
    #[serde(rename = "kind")]
    pub(super) kind: Kind,
    #[serde(rename = "heavy")]
    pub(super) heavy_chain: String,
    #[serde(rename = "light")]
    pub(super) light_chain: Option<String>,
    /// Whether an input table names the antibody by its chains.
    #[serde(rename = "listed")]
    pub(super) is_listed: bool,
    #[serde(rename = "centre")]
    centre: [f64; 3],
    /// In the order w, x, y, z.
    #[serde(rename = "quaternion")]
    quaternion: [f64; 4],
}

impl StoredAntibody {
    /// Creates an unlisted antibody without chain names.
    pub(super) fn from_label(Label { kind, pose }: Label) -> StoredAntibody {
        // Six decimals survive a JSON round trip exactly, so a resumed build gives the same bytes.
        let round = |value: f64| (value * 1e6).round() / 1e6;
        let (centre, q) = (pose.translation.vector.map(round).into(), pose.rotation);
        let quaternion = [q.w, q.i, q.j, q.k].map(round);
        StoredAntibody { kind, heavy_chain: String::new(), light_chain: None, is_listed: false, centre, quaternion }
    }

    pub fn to_label(&self) -> Label {
        Label { kind: self.kind, pose: create_pose(self.centre, self.quaternion) }
    }
}

impl From<&TrueAntibody> for StoredAntibody {
    fn from(truth: &TrueAntibody) -> StoredAntibody {
        StoredAntibody {
            heavy_chain: truth.heavy.clone(),
            light_chain: truth.light.clone(),
            is_listed: truth.listed,
            ..StoredAntibody::from_label(Label { kind: truth.kind, pose: truth.pose })
        }
    }
}

/// The kernel with which a map was resampled to 2 Å. A dataset has a grid for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GridKernel {
    Lanczos,
    Trilinear,
}

/// Returns the path of a system's grid in the dataset `directory`.
pub fn get_grid_path(directory: &Path, file_stem: &str, kernel: GridKernel) -> PathBuf {
    let kernel_name = match kernel {
        GridKernel::Lanczos => "lanczos",
        GridKernel::Trilinear => "trilinear",
    };
    directory.join(MAPS_DIRECTORY).join(format!("{file_stem}.{kernel_name}.mrc"))
}
