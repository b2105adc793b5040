//! Training samples and their sources: simulated scenes, a dataset of experimental maps, or a mixture of both.

mod augmentation;
mod dataset;
mod mixed;
mod sample;
mod simulated;

use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;

use crate::error::{Result, bail, ensure};
use crate::model::Family;
pub use crate::simulate::{DataSplit, Label, LabeledMap, SampleExtent};
use crate::structure::find_structure_files;
use crate::template::TemplateSet;
pub use dataset::DatasetSource;
use mixed::MixedSource;
pub use sample::{Sample, SampleSource};
pub use simulated::SimulatedSource;

/// Selects the training data. A checkpoint stores the serialised fields and compares them on resume.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct DataOptions {
    /// Structure files, or directories of them, from which scenes are simulated.
    #[serde(rename = "structures")]
    pub structures: Vec<PathBuf>,
    /// A dataset directory.
    #[serde(rename = "dataset")]
    pub dataset: Option<PathBuf>,
    /// The fraction of samples that are simulated when both sources are given.
    #[serde(rename = "simulated_share")]
    pub simulated_fraction: f64,
}

/// The opened sources of [`DataOptions`].
pub struct TrainingData {
    /// Draws from every source that was given.
    pub combined: Arc<dyn SampleSource>,
    pub simulated: Option<Arc<SimulatedSource>>,
    pub dataset: Option<Arc<DatasetSource>>,
}

impl DataOptions {
    /// Reads the structures and the dataset index, for a network of `family` that detects the classes of `templates`.
    pub fn open(&self, family: Family, templates: &TemplateSet) -> Result<TrainingData> {
        ensure!(
            self.dataset.is_none() || templates.get_custom_kind().is_none(),
            InvalidArgument,
            "a dataset labels only antibodies, so a custom class is trained on `structures` alone"
        );
        let dataset =
            self.dataset.as_deref().map(|path| DatasetSource::open(path, family).map(Arc::new)).transpose()?;
        let read_structures =
            || SimulatedSource::read(&find_structure_files(&self.structures)?, family, templates).map(Arc::new);
        let simulated = (!self.structures.is_empty()).then(read_structures).transpose()?;
        let combined: Arc<dyn SampleSource> = match (simulated.clone(), dataset.clone()) {
            (Some(simulated), Some(dataset)) => {
                Arc::new(MixedSource { simulated, dataset, simulated_fraction: self.simulated_fraction })
            }
            (Some(simulated), None) => simulated,
            (None, Some(dataset)) => dataset,
            (None, None) => bail!(InvalidArgument, "no training data: `structures` and `dataset` are both empty"),
        };
        Ok(TrainingData { combined, simulated, dataset })
    }
}
