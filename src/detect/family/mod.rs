//! The families of proposal network, and their registry.

pub mod compact;
mod interface;
mod published;

pub use interface::{DecodeOptions, DetectorFamily, Proposals};

use super::candidate::Candidate;
use super::settings::Suppression;
use super::window::Window;
use crate::error::Result;
use crate::geometry::{GridShape, Point, Pose, Volume};
use crate::model::{Calibration, Family};
use crate::nn::{Input, Output};

/// Returns the implementation of the family that a model file names.
pub fn get_family(family: Family) -> &'static dyn DetectorFamily {
    match family {
        Family::Compact => &compact::CompactFamily,
        Family::Published => &published::PublishedFamily,
    }
}

/// Returns the network's input for all of `volume`, whose solvent must be at zero. No solvent is skipped.
pub fn create_full_input(family: Family, volume: &mut Volume) -> Result<Input<'_>> {
    let view = get_family(family).create_full_view(volume, None, None)?;
    Ok(view.get_input(volume, &view.full_window))
}

/// Decodes the network's `output` for one input into unfitted candidates, in Å from that input's first voxel.
pub fn decode_network_output(
    family: Family,
    calibration: &Calibration,
    input_size: GridShape,
    output: Output,
) -> Vec<Candidate> {
    let full_window = Window { start: [0; 3], size: input_size };
    let proposals = Proposals {
        family: get_family(family),
        full_window,
        outputs: vec![(full_window, output)],
        grid_origin: Point::origin(),
        grid_to_map: Pose::identity(),
        device_name: String::new(),
    };
    proposals.decode_candidates(&DecodeOptions { suppression: Suppression::default(), calibration, min_count: 0 })
}
