//! The resampled grid that detection works on.

use crate::geometry::{Point, Volume};

/// The voxel size of a [`Grid`], in Å.
pub const GRID_SPACING_ANGSTROM: f64 = 2.0;

/// Density on cubic voxels of 2 Å.
#[derive(Clone, Debug, PartialEq)]
pub struct Grid {
    /// The position of voxel 0 in Å, before the header's grid-to-map transform.
    pub origin: Point,
    /// The density values.
    pub volume: Volume,
}
