//! The state that all stages of a run share.

use std::sync::Arc;

use super::ArtifactWriter;
use super::outage::OutageMonitor;
use super::request::FittedModels;
use super::settings::Settings;
use crate::archive::{Archive, Location};
use crate::detect::Detector;
use crate::error::Result;
use crate::runtime::{CancellationToken, ComputePool, MemoryBudget};
use crate::schema::input::MapSource;

pub struct PipelineContext {
    pub archive: Archive,
    pub detector: Detector,
    /// The value of the `model` column.
    pub model_name: String,
    pub settings: Settings,
    pub fitted_models: FittedModels,
    pub files: ArtifactWriter,
    pub pool: ComputePool,
    pub memory_budget: Arc<MemoryBudget>,
    pub outages: OutageMonitor,
    /// Cancelled by the caller's token, and by an error that ends the run.
    pub cancellation: CancellationToken,
}

impl PipelineContext {
    pub fn locate_map(&self, map: &MapSource) -> Result<Location> {
        map.locate(|id| Ok(self.archive.locate_map(id)))
    }
}
