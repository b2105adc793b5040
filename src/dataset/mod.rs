//! Builds a training set of experimental maps, cropped around their structures and labelled, as in the CrAI paper.

mod build;
mod directory;
mod fetch;
mod format;
mod select;
mod split;
mod system;

pub use build::{BuildProgress, DatasetSummary, build_dataset};
pub use format::{DatasetIndex, GridKernel, IndexedSystem, Split, get_grid_path};
pub use system::{DatasetOptions, ExclusionReason, SplitMethod};
