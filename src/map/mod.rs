//! Density maps: reading MRC and CCP4 files into grids with 2 Å spacing, and writing MRC files.
//!
//! A [`MapStream`] resamples a file's bytes as they arrive, so the full-resolution map is never in memory.

mod axes;
mod body;
mod decompress;
mod error;
mod format;
mod grid;
mod header;
mod options;
mod parallel_file;
mod reader;
mod resample;
mod rescale;
mod section;
mod stack;
mod stream;
mod taps;
mod write;

pub use decompress::Decompressor;
pub use error::{MissingExtendedHeader, UnsupportedMap, VoxelSizeTooSmall};
pub use format::MapFormat;
pub use grid::{GRID_SPACING_ANGSTROM, Grid};
pub use header::MapHeader;
pub use options::{ExtendedHeader, GridSelection, MapOptions};
pub(crate) use parallel_file::ParallelFile;
pub(crate) use reader::MapReader;
pub use reader::read_map;
pub(crate) use rescale::rescale_volume;
pub use stream::{MapStream, ResampledMap, read_with_extended_header_retry};
pub(crate) use write::write_mrc_without_statistics;
pub use write::{Placement, write_mrc};
