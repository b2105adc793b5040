//! The interface between the detector and a family of proposal networks.

use std::io::{self, Write};

use crate::detect::candidate::Candidate;
use crate::detect::settings::Suppression;
use crate::detect::window::{NetworkView, Window};
use crate::error::Result;
use crate::geometry::{GridShape, Point, Pose, Volume};
use crate::map::{GridSelection, Placement, write_mrc};
use crate::model::Calibration;
use crate::nn::Output;
use crate::numeric::statistics::sigmoid;

/// The preprocessing, decoding and scoring that belong to one architecture of proposal network.
pub trait DetectorFamily: Send + Sync {
    /// Returns the resamplings that a map needs. The network reads the trilinear grid if there is one.
    fn get_required_grids(&self) -> GridSelection;

    /// Returns whether the network's output on a window equals that part of its output on the full map.
    fn supports_windows(&self) -> bool;

    /// Returns an upper bound on the shape of the network's input, for a Lanczos grid of shape `grid_size`.
    fn get_max_input_size(&self, grid_size: GridShape) -> GridShape;

    /// Returns the view of all of `volume`, which this may normalise in place.
    ///
    /// Density under `min_level` is solvent. `intensity_scale` is that of the Lanczos grid, if already computed.
    fn create_full_view(
        &self,
        volume: &mut Volume,
        min_level: Option<f32>,
        intensity_scale: Option<f32>,
    ) -> Result<NetworkView>;

    /// Returns the peaks over the calibration's floor, best first, then weaker ones up to `options.min_count`.
    fn decode_candidates(&self, proposals: &Proposals, options: &DecodeOptions) -> Vec<Candidate>;

    /// Returns the score of a fitted candidate for a model without a verifier, or `None` if the decoder's score and
    /// threshold remain in force.
    fn compute_linear_score(&self, calibration: &Calibration, occupancy: f32, correlations: [f32; 4]) -> Option<f32>;

    /// Returns the occupancy of the full map, the centre of its first cell, and a cell's edge lengths in Å.
    fn assemble_occupancy(&self, proposals: &Proposals) -> (Volume, Point, [f64; 3]);
}

/// The parameters of [`DetectorFamily::decode_candidates`].
pub struct DecodeOptions<'a> {
    pub suppression: Suppression,
    pub calibration: &'a Calibration,
    /// The number of candidates to return even if their peaks are under the floor.
    pub min_count: usize,
}

/// The proposal network's output on each window of a map.
pub struct Proposals {
    pub(in crate::detect) family: &'static dyn DetectorFamily,
    pub(in crate::detect) full_window: Window,
    pub(in crate::detect) outputs: Vec<(Window, Output)>,
    pub(in crate::detect) grid_origin: Point,
    pub(in crate::detect) grid_to_map: Pose,
    pub(in crate::detect) device_name: String,
}

impl Proposals {
    /// Returns the device on which the network ran.
    pub fn get_device_name(&self) -> &str {
        &self.device_name
    }

    /// Returns unfitted candidates in the grid's frame.
    pub(in crate::detect) fn decode_candidates(&self, options: &DecodeOptions) -> Vec<Candidate> {
        self.family.decode_candidates(self, options)
    }

    /// Writes the occupancy, from 0 to 1, as an MRC file that overlays the map. The file's suffix must be `.mrc`.
    pub fn write_occupancy(&self, writer: impl Write) -> io::Result<()> {
        let (volume, first_cell, voxel_size) = self.family.assemble_occupancy(self);
        let (origin, rotation) = (self.grid_to_map * first_cell, self.grid_to_map.rotation);
        write_mrc(writer, &volume, &Placement { origin, voxel_size, rotation })
    }
}

/// Returns the occupancy, whose logit is channel 0 in every family.
pub fn extract_occupancy(output: &Output) -> Volume {
    Volume { size: output.size, data: output.data.chunks(output.channel_count).map(|cell| sigmoid(cell[0])).collect() }
}
