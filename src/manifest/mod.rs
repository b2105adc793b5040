//! Conversion of manifests, map files, directories, URLs and EMDB ids to the entries to screen.

mod cells;
mod header;
mod inputs;
mod merge;
mod paths;
pub mod poses;
mod project;
mod remote;
mod row;
pub mod sabdab;
mod scan;
mod table;
#[cfg(test)]
mod tests;
mod text;
pub(crate) mod verdicts;

pub use inputs::{Inputs, parse_manifest, parse_rows, parse_structures, read_filtered_inputs, read_inputs};
pub use scan::{ExclusionReason, ScanFilter};
