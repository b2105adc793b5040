//! The stages. Each is one function from the previous stage's output to its own.
//!
//! Every stage also receives the entry's [`Attempt`], and fills in the columns that it determines, so that the row of a
//! failed entry holds everything that was known before the failure.

mod attempt;
mod complex;
mod finalize;
mod infer;
mod load;
mod rebuild;
mod refresh;
mod resolve;
mod threshold;

pub use attempt::{Attempt, Completion, Outcome};
pub use finalize::finalize_entry;
pub use infer::infer_map;
pub use load::{LoadedMap, load_map};
pub use rebuild::rebuild_complex;
pub use resolve::{Resolution, resolve_entry};
pub use threshold::ThresholdUpdate;
