//! Batch screening: plans which entries are due, runs them through the stages, and commits the results.
//!
//! ```text
//! PlannedEntry ─resolve─► ResolvedEntry ─load─► LoadedMap ─infer─► InferredMap ─finalize─► Record ─► sink
//! ```
//!
//! `plan` compares the inputs with the stored rows, `stage` holds one function for each arrow, `workers` holds the
//! threads and channels, and `sink` commits.

mod amendment;
mod artifacts;
mod context;
pub mod history;
mod observer;
mod outage;
mod plan;
mod request;
mod rescore;
mod run;
mod settings;
mod sink;
mod stage;
mod summary;
#[cfg(test)]
mod tests;
mod workers;

use artifacts::ArtifactWriter;
pub use observer::{RunEvent, RunObserver};
pub use plan::{DueReason, IdCollision, Shard, SweepAction, SweepCounts, SweepOptions};
pub use request::{FittedModels, RunInputs, RunRequest};
pub use rescore::{ScoringExclusion, count_scoring_exclusions, rescore};
pub use run::{initialize_output_directory, preview_sweep, run_pipeline};
pub use settings::{Count, Settings, SettingsOverrides};
pub use summary::{DetectionCounts, DirectoryTotals, RunSummary};
