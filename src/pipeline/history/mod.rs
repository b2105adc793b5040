//! What a results directory remembers: its runs, its changes, earlier results and a curator's verdicts.

mod changes;
mod comparison;
mod curation;
mod difference;
mod recorder;
mod rollback;
mod status;

pub use changes::record_changes;
pub use comparison::{compare_directories, compare_with_superseded};
pub use curation::import_curation;
pub(super) use recorder::RunRecorder;
pub use rollback::roll_back_results;
pub use status::{DirectoryStatus, StatusLimits, read_status};
