//! The parameters of a run.

use std::path::PathBuf;

use super::plan::{Shard, SweepOptions};
use super::settings::SettingsOverrides;
use crate::error::Result;
use crate::model::Model;
use crate::structure::StructureFormat;
use crate::{archive, manifest, nn};

/// The entries that a run considers.
pub enum RunInputs {
    /// The entries of manifests, map files, directories, URLs and EMDB ids.
    Entries(manifest::Inputs),
    /// The entries in EMDB's listing.
    Sweep(SweepOptions),
}

impl RunInputs {
    /// Reads `arguments`, each a manifest, a map file, a directory of maps, a URL or an EMDB id.
    pub fn from_arguments(arguments: &[String]) -> Result<RunInputs> {
        manifest::read_inputs(arguments).map(RunInputs::Entries)
    }
}

/// Whether an EMDB entry without a structure of its own uses the PDB models that were fitted to its map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FittedModels {
    /// The fitted models are the entry's structures.
    Fetch,
    /// The entry has no structure.
    Ignore,
}

/// The parameters of [`run_pipeline`](super::run_pipeline). Create it with [`RunRequest::new`], then set fields.
#[non_exhaustive]
pub struct RunRequest {
    /// The entries to consider.
    pub inputs: RunInputs,
    /// The results directory, which is created if it does not exist.
    pub output_directory: PathBuf,
    /// The model. `None` selects the directory's model, or the bundled one for a new directory.
    pub model: Option<Model>,
    /// Changes to the directory's detection settings.
    pub settings: SettingsOverrides,
    /// Whether up-to-date entries are screened again. Without it, a change of model or settings is an error.
    pub rescreen: bool,
    /// The subset of the entries that this process handles.
    pub shard: Shard,
    /// The device that runs the network.
    pub device: nn::Device,
    /// The size of a private compute pool. `None` selects rayon's global pool.
    pub thread_count: Option<usize>,
    /// The budget for maps in flight. `None` selects three quarters of the process's memory limit.
    pub memory_bytes: Option<u64>,
    /// The format of the placed models. `None` writes no placed models and no ChimeraX scripts.
    pub structure_format: Option<StructureFormat>,
    /// Whether each map's occupancy grid is saved.
    pub save_occupancy: bool,
    /// The archive URLs, the cache and the retry policy.
    pub archive: archive::ArchiveConfig,
    /// Whether the fitted models of EMDB entries are fetched.
    pub fitted_models: FittedModels,
}

impl RunRequest {
    /// Creates a request with default values for all other parameters.
    pub fn new(inputs: RunInputs, output_directory: impl Into<PathBuf>) -> RunRequest {
        RunRequest {
            inputs,
            output_directory: output_directory.into(),
            model: None,
            settings: SettingsOverrides::default(),
            rescreen: false,
            shard: Shard::ALL,
            device: nn::Device::Auto,
            thread_count: None,
            memory_bytes: None,
            structure_format: Some(StructureFormat::Cif),
            save_occupancy: false,
            archive: archive::ArchiveConfig::default(),
            fitted_models: FittedModels::Fetch,
        }
    }
}
