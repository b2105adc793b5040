//! Samples from simulated scenes.

use std::path::PathBuf;

use rand::prelude::*;

use super::augmentation::Augmentation;
use super::sample::{Sample, SampleSource};
use crate::detect::CELL_LENGTH_VOXELS;
use crate::detect::preprocess::normalize as levels;
use crate::error::Result;
use crate::map::UnsupportedMap;
use crate::model::Family;
use crate::simulate::{DataSplit, LabeledMap, SampleExtent, SceneGenerator};
use crate::template::TemplateSet;

/// The fraction of cubes that extend past the boundary of their map, as at the faces of a cropped map.
const BOUNDARY_FRACTION: f64 = 0.12;

/// An unlimited source, which simulates a new scene for each seed.
pub struct SimulatedSource {
    generator: SceneGenerator,
    family: Family,
}

impl SimulatedSource {
    pub fn new(generator: SceneGenerator, family: Family) -> SimulatedSource {
        SimulatedSource { generator, family }
    }

    /// Reads the structure `files` from which scenes with the classes of `templates` are composed.
    pub fn read(files: &[PathBuf], family: Family, templates: &TemplateSet) -> Result<SimulatedSource> {
        Ok(SimulatedSource::new(SceneGenerator::read(files, templates)?, family))
    }
}

impl SampleSource for SimulatedSource {
    fn draw_sample(&self, split: DataSplit, extent: SampleExtent, seed: u64) -> Result<Sample> {
        let mut rng = SmallRng::seed_from_u64(seed);
        loop {
            let mut map = self.generator.generate(split, extent, &mut rng);
            // The median of a full map is its solvent level. In a cube, zero may be the better estimate.
            if Augmentation::for_family(self.family).subtracts_solvent
                && (extent == SampleExtent::Whole || rng.random())
            {
                levels::remove_solvent(&mut map.volume.data, None);
            }
            let mut corner = [0; 3];
            if rng.random_bool(BOUNDARY_FRACTION) {
                corner.fill_with(|| CELL_LENGTH_VOXELS as isize * rng.random_range(-3..=3) as isize);
            }
            match Sample::from_map(map, self.family, extent, corner, &mut rng) {
                // A mask can remove all the density of a sparse scene.
                Err(error) if error.is::<UnsupportedMap>() => continue,
                result => return result,
            }
        }
    }

    fn get_map(&self, split: DataSplit, index: u64) -> Result<Option<LabeledMap>> {
        Ok(Some(self.generator.generate(split, SampleExtent::Whole, &mut SmallRng::seed_from_u64(index))))
    }
}
