//! Samples from the experimental maps of a dataset.

use std::path::{Path, PathBuf};

use nalgebra::{Matrix3, Rotation3};
use rand::prelude::*;

use super::augmentation::Augmentation;
use super::sample::{Sample, SampleSource};
use crate::dataset::{DatasetIndex, IndexedSystem, Split, get_grid_path};
use crate::detect::preprocess::normalize as levels;
use crate::error::{Context, Result, ensure};
use crate::geometry::{Point, Pose, Vector, Volume};
use crate::map;
use crate::map::GRID_SPACING_ANGSTROM;
use crate::model::Family;
use crate::simulate::{DataSplit, LabeledMap, SampleExtent};

/// The first two permutations give the 8 rotations of the CrAI paper, and all six give the 24 rotations of a cube.
const AXIS_PERMUTATIONS: [[usize; 3]; 6] = [[0, 1, 2], [1, 0, 2], [0, 2, 1], [2, 1, 0], [1, 2, 0], [2, 0, 1]];
/// The fraction of cubes that are cropped around an antibody.
const ANTIBODY_CROP_FRACTION: f64 = 0.7;

/// Reads the training and validation systems of a dataset directory. It never reads the test split.
pub struct DatasetSource {
    directory: PathBuf,
    family: Family,
    /// Indexed by `DataSplit`.
    splits: [Vec<IndexedSystem>; 2],
}

impl DatasetSource {
    /// Reads the index in `directory`, and checks that every grid exists, so that a long training cannot fail on one.
    pub fn open(directory: &Path, family: Family) -> Result<DatasetSource> {
        let systems = DatasetIndex::read(directory)?.systems.into_iter().filter(|system| system.split != Split::Test);
        let splits = <(Vec<_>, Vec<_>)>::into(systems.partition(|system| system.split == Split::Train));
        let source = DatasetSource { directory: directory.to_owned(), family, splits };
        for (split, systems) in Split::ALL.iter().zip(&source.splits) {
            let (directory, split) = (directory.display(), split.get_name());
            ensure!(
                !systems.is_empty(),
                InvalidDataset,
                "{directory} has no {split} system; finish building the dataset, or add systems to it"
            );
            for path in systems.iter().map(|system| source.get_path(system)) {
                ensure!(path.is_file(), InvalidDataset, "{} is missing; build the dataset again", path.display());
            }
        }
        Ok(source)
    }

    pub fn get_map_count(&self, split: DataSplit) -> usize {
        self.splits[split as usize].len()
    }

    fn get_path(&self, system: &IndexedSystem) -> PathBuf {
        get_grid_path(&self.directory, &system.file_stem, Augmentation::for_family(self.family).kernel)
    }

    fn read_map(&self, system: &IndexedSystem) -> Result<LabeledMap> {
        let map = map::read_map(&self.get_path(system), map::MapOptions::default())?;
        let map_to_grid = (map.header.get_grid_to_map_transform() * Pose::from(map.lanczos.origin.coords)).inverse();
        let labels = system.antibodies.iter().map(|antibody| antibody.to_label().apply_transform(&map_to_grid));
        Ok(LabeledMap { antibodies: labels.collect(), volume: map.lanczos.volume, contents: None, conditions: None })
    }
}

impl SampleSource for DatasetSource {
    fn draw_sample(&self, split: DataSplit, extent: SampleExtent, seed: u64) -> Result<Sample> {
        let mut rng = SmallRng::seed_from_u64(seed);
        let system = self.splits[split as usize].choose(&mut rng).expect("`open` rejects an empty split");
        let permutation_count = if extent == SampleExtent::Whole { 2 } else { AXIS_PERMUTATIONS.len() };
        let permutation = AXIS_PERMUTATIONS[rng.random_range(0..permutation_count)];
        let mut map = rotate_map(&self.read_map(system)?, permutation, rng.random());
        if Augmentation::for_family(self.family).subtracts_solvent {
            levels::remove_solvent(&mut map.volume.data, None);
        }
        let mut corner = [0; 3];
        if let SampleExtent::Cube(edge_length) = extent {
            let random_point =
                Point::from(map.volume.size.map(|n| n as f64 * GRID_SPACING_ANGSTROM * rng.random_range(0.15..0.85)));
            let antibody = map.antibodies.choose(&mut rng).filter(|_| rng.random_bool(ANTIBODY_CROP_FRACTION));
            let focus = antibody.map_or(random_point, |antibody| antibody.get_centre());
            corner = [0, 1, 2].map(|axis| {
                (focus[axis] / GRID_SPACING_ANGSTROM - edge_length as f64 * rng.random_range(0.17..0.83)) as isize
            });
        }
        Sample::from_map(map, self.family, extent, corner, &mut rng)
            .with_context(|| format!("the map of {}", system.id))
    }

    fn get_map(&self, split: DataSplit, index: u64) -> Result<Option<LabeledMap>> {
        self.splits[split as usize].get(index as usize).map(|system| self.read_map(system)).transpose()
    }
}

/// Rotates `map` so that new axis `i` is old axis `permutation[i]`.
///
/// `reversed` gives the directions of the first two axes. The direction of the third preserves the handedness.
fn rotate_map(map: &LabeledMap, permutation: [usize; 3], reversed: [bool; 2]) -> LabeledMap {
    let get_sign = |axis: usize| if reversed.get(axis) == Some(&true) { -1.0 } else { 1.0 };
    let mut matrix =
        Matrix3::from_fn(|axis, old_axis| if permutation[axis] == old_axis { get_sign(axis) } else { 0.0 });
    matrix[(2, permutation[2])] = matrix.determinant();
    let size = permutation.map(|old_axis| map.volume.size[old_axis]);
    let reversed = [0, 1, 2].map(|axis| matrix[(axis, permutation[axis])] < 0.0);
    let volume = Volume::from_fn(size, |index| {
        let mut old_index = [0; 3];
        for axis in 0..3 {
            old_index[permutation[axis]] = if reversed[axis] { size[axis] - 1 - index[axis] } else { index[axis] };
        }
        map.volume.get_value(old_index)
    });
    let shift =
        Vector::from_fn(|axis, _| if reversed[axis] { (size[axis] - 1) as f64 * GRID_SPACING_ANGSTROM } else { 0.0 });
    let transform = Pose::from_parts(shift.into(), Rotation3::from_matrix_unchecked(matrix).into());
    let antibodies = map.antibodies.iter().map(|label| label.apply_transform(&transform)).collect();
    LabeledMap { volume, antibodies, contents: None, conditions: None }
}
