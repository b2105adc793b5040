//! Planning: matches the inputs with the stored rows, and decides which entries enter the stages.

mod change_detection;
mod mirror;
mod rebuild;
mod revision;
mod shard;
mod stored;
mod stored_ids;
mod sweep;

pub(super) use crate::schema::rows::EXCLUDED_FINGERPRINT;
pub(super) use change_detection::{InputChange, compute_fingerprint, detect_change, is_same_version_scheme};
pub(super) use rebuild::{RebuildPlanner, restore_entry};
pub(super) use revision::load_revised_records;
pub use shard::Shard;
pub(super) use stored::{
    ComplexRebuild, EntryIndex, ListedEntry, PlannedEntry, RebuildReason, StoredEntry, read_index,
};
pub use stored_ids::IdCollision;
pub(super) use stored_ids::{check_id_collision, match_stored_ids};
pub use sweep::{DueReason, SweepAction, SweepCounts, SweepOptions};
pub(super) use sweep::{find_exclusion, plan_sweep, select_update_date};
