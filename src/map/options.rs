//! Options for reading a map.

use crate::geometry::Bounds;

/// Selects the resampled grids that a stream produces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GridSelection {
    /// Only the low-pass filtered Lanczos grid.
    #[default]
    Lanczos,
    /// Also a trilinear grid, for a network that was trained without a low-pass filter.
    LanczosAndTrilinear,
}

/// States whether the file contains the extended header that it declares.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ExtendedHeader {
    /// The voxels start after NSYMBT bytes of extended header.
    #[default]
    AsDeclared,
    /// The voxels start directly after the main header.
    Absent,
}

/// Options for reading a map.
#[derive(Clone, Copy, Debug, Default)]
pub struct MapOptions {
    /// Overrides the header's voxel size, in Å.
    pub voxel_size: Option<f64>,
    /// Restricts the grids to the voxels inside these bounds, in the map frame.
    pub crop: Option<Bounds>,
    /// The grids to produce.
    pub grids: GridSelection,
    /// Whether the declared extended header is present.
    pub extended_header: ExtendedHeader,
}
