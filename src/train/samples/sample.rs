//! One network input with its ground truth, and the trait that produces it.

use rand::rngs::SmallRng;

use super::augmentation::Augmentation;
use crate::detect::{self, CELL_LENGTH_VOXELS};
use crate::error::Result;
use crate::geometry::{Pose, Vector, Volume};
use crate::map::GRID_SPACING_ANGSTROM;
use crate::model::Family;
use crate::nn::Input;
use crate::simulate::{CONTENTS_CELL_SIZE, DataSplit, Label, LabeledMap, SampleExtent};

/// An antibody whose centre is farther than this from an input has no density in it.
const LABEL_MARGIN_ANGSTROM: f64 = 24.0;

const _: () =
    assert!(CELL_LENGTH_VOXELS == CONTENTS_CELL_SIZE, "the contents are targets for the network's output cells");

/// One network input with its ground truth.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    /// The normalised and clamped density, with 2 Å voxels.
    pub input: Volume,
    /// Poses are in Å from the first voxel. A centre may lie outside the input.
    pub antibodies: Vec<Label>,
    /// The fraction of each cell of 4³ voxels that Fv, VHH and Fab constant domains fill.
    pub contents: Option<[Volume; 3]>,
}

impl Sample {
    /// Normalises `map` as the detector does for `family`, and crops it to `extent`. The solvent must be at zero.
    ///
    /// A cube starts at the voxel `corner`, which must be the first of a cell if `map` has contents.
    pub(super) fn from_map(
        mut map: LabeledMap,
        family: Family,
        extent: SampleExtent,
        corner: [isize; 3],
        rng: &mut SmallRng,
    ) -> Result<Sample> {
        let mut input = detect::create_full_input(family, &mut map.volume)?;
        if let SampleExtent::Cube(edge_length) = extent {
            (input.start, input.size) = (corner, [edge_length; 3]);
        }
        let augmentation = Augmentation::for_family(family);
        augmentation.apply(&mut input, extent, rng);

        let shift = Pose::from(-Vector::from(input.start.map(|index| index as f64 * GRID_SPACING_ANGSTROM)));
        let is_visible = |label: &Label| {
            let get_range = |axis: usize| {
                -LABEL_MARGIN_ANGSTROM..input.size[axis] as f64 * GRID_SPACING_ANGSTROM + LABEL_MARGIN_ANGSTROM
            };
            (0..3).all(|axis| get_range(axis).contains(&label.get_centre()[axis]))
        };
        let (start, size) = (
            input.start.map(|index| index / CELL_LENGTH_VOXELS as isize),
            input.size.map(|length| length / CELL_LENGTH_VOXELS),
        );
        let crop_cells = |grid: Volume| Input { start, size, ..Input::from_volume(&grid) }.to_volume();
        Ok(Sample {
            input: input.to_volume(),
            antibodies: map.antibodies.iter().map(|label| label.apply_transform(&shift)).filter(is_visible).collect(),
            contents: map.contents.filter(|_| augmentation.keeps_contents).map(|grids| grids.map(crop_cells)),
        })
    }
}

/// Produces samples and maps. Each result depends only on the arguments of the call.
pub trait SampleSource: Send + Sync {
    /// Draws an augmented sample.
    fn draw_sample(&self, split: DataSplit, extent: SampleExtent, seed: u64) -> Result<Sample>;

    /// Returns the full map with this `index`, without augmentation, or `None` if the source has no such map.
    fn get_map(&self, split: DataSplit, index: u64) -> Result<Option<LabeledMap>>;
}
