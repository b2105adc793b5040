//! Typed causes of map errors.

use crate::error::{Error, ErrorKind, SkipReason};

/// A coarser map shows no detail finer than 10 Å.
pub(super) const MAX_VOXEL_SIZE_ANGSTROM: f64 = 5.0;
/// A smaller voxel size indicates a header in other units, or an unset field.
pub(super) const MIN_VOXEL_SIZE_ANGSTROM: f64 = 0.1;

/// Why a valid map file cannot be screened. Its entry is skipped; any other error fails the entry.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum UnsupportedMap {
    /// The file holds one 2D image, or a stack of them such as particles or class averages.
    #[error("a 2D image or a stack of 2D images, not a 3D map")]
    Image,
    /// The file contains several volumes.
    #[error("a stack of several volumes; save each volume as a separate map")]
    VolumeStack,
    /// The header has this mode, which does not store densities.
    #[error("mode {0} holds complex, colour or 4-bit values, not density")]
    NotDensity(i32),
    /// The largest voxel edge, in Å, exceeds the limit.
    #[error(
        "a voxel size of {0:.2} Å is too coarse to show an antibody (the limit is {MAX_VOXEL_SIZE_ANGSTROM} Å); \
         set voxel_size if the header is wrong"
    )]
    CoarseVoxels(f64),
    /// The cell has these angles, in degrees.
    #[error("a skewed cell (angles {:.1}°, {:.1}°, {:.1}°); resample the map on an orthogonal grid", .0[0], .0[1], .0[2])]
    SkewedCell([f64; 3]),
    /// All voxels have one value.
    #[error("an empty map: its density is constant")]
    ConstantDensity,
    /// No density exceeds this solvent level.
    #[error("an empty map: no density is above the solvent level of {0}")]
    NoDensityAbove(f32),
}

impl From<UnsupportedMap> for Error {
    fn from(cause: UnsupportedMap) -> Error {
        let reason = match cause {
            UnsupportedMap::Image | UnsupportedMap::VolumeStack | UnsupportedMap::NotDensity(_) => {
                SkipReason::NotDensityMap
            }
            UnsupportedMap::CoarseVoxels(_) => SkipReason::CoarseVoxels,
            UnsupportedMap::SkewedCell(_) => SkipReason::SkewedCell,
            UnsupportedMap::ConstantDensity | UnsupportedMap::NoDensityAbove(_) => SkipReason::EmptyMap,
        };
        Error::new(ErrorKind::Skipped(reason), cause)
    }
}

/// The voxel size is unset, not finite, or below the minimum.
#[derive(Debug, thiserror::Error)]
#[error(
    "the voxel size is {}, expected at least {MIN_VOXEL_SIZE_ANGSTROM} Å; set voxel_size to the true value in Å",
    if *actual == 0.0 { "zero".to_owned() } else { format!("{actual:.4} Å") }
)]
pub struct VoxelSizeTooSmall {
    /// The voxel size, in Å.
    pub actual: f64,
}

/// The file is shorter than its header declares by exactly the size of the extended header.
#[derive(Debug, thiserror::Error)]
#[error("the declared extended header of {declared_bytes} bytes is absent; pass the map as a file, not a pipe")]
pub struct MissingExtendedHeader {
    pub(super) declared_bytes: u64,
}
