//! A random mixture of simulated scenes and experimental maps.

use std::sync::Arc;

use rand::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::dataset::DatasetSource;
use super::sample::{Sample, SampleSource};
use super::simulated::SimulatedSource;
use crate::error::Result;
use crate::simulate::{DataSplit, LabeledMap, SampleExtent};

pub(super) struct MixedSource {
    pub simulated: Arc<SimulatedSource>,
    pub dataset: Arc<DatasetSource>,
    pub simulated_fraction: f64,
}

impl SampleSource for MixedSource {
    fn draw_sample(&self, split: DataSplit, extent: SampleExtent, seed: u64) -> Result<Sample> {
        // The hash decorrelates this draw from the first draw of the selected source.
        if SmallRng::seed_from_u64(xxh3_64(&seed.to_le_bytes())).random_bool(self.simulated_fraction) {
            self.simulated.draw_sample(split, extent, seed)
        } else {
            self.dataset.draw_sample(split, extent, seed)
        }
    }

    /// Returns each map of the dataset once, and simulated maps after them.
    fn get_map(&self, split: DataSplit, index: u64) -> Result<Option<LabeledMap>> {
        match index.checked_sub(self.dataset.get_map_count(split) as u64) {
            None => self.dataset.get_map(split, index),
            Some(_) if self.simulated_fraction == 0.0 => Ok(None),
            Some(simulated_index) => self.simulated.get_map(split, simulated_index),
        }
    }
}
