//! The row types of the tables that outlast results: `runs`, `changes` and `curation`.

use std::collections::HashSet;

use chrono::{DateTime, Utc};

use super::codec::{row, text_enum};
use crate::geometry::{Kind, Pose};

text_enum! {
    /// The command of a run.
    RunCommand {
        /// The entries came from manifests, files or ids.
        Run = "run",
        /// The entries came from EMDB's listing.
        Sweep = "sweep",
    }
}

text_enum! {
    /// What changed about an entry.
    ChangeType {
        /// The entry was stored for the first time.
        NewEntry = "new entry",
        /// A detection has no counterpart in the previous result.
        Gained = "antibody gained",
        /// A detection of the previous result has no counterpart.
        Lost = "antibody lost",
        /// A detection's pose differs from that of its counterpart.
        Moved = "antibody moved",
        /// The archive has withdrawn the entry.
        Obsolete = "obsolete",
        /// The entry's status changed to any value except `obsolete`.
        StatusChanged = "status changed",
        /// The entry's structures, or the antibodies in them, changed.
        ModelRevised = "model revised",
    }
}

text_enum! {
    /// Which input of an entry changed together with its result.
    ChangeTrigger {
        /// The entry had no result before.
        FirstResult = "first result",
        /// The map was replaced.
        Map = "map",
        /// The network or the settings were changed.
        Setup = "setup",
    }
}

text_enum! {
    /// A curator's judgement of a detection.
    CuratorVerdict {
        /// The detection is an antibody.
        Confirmed = "confirmed",
        /// The detection is not an antibody.
        Rejected = "rejected",
    }
}

row! {
    /// A row of `runs`: one process of `run` or `sweep`. The counts are null until it has finished.
    pub struct RunRow {
        /// The key of the run.
        run_id: String => "run_id",
        /// The command.
        command: RunCommand => "command",
        /// The shard, as `I/N`.
        shard: String => "shard",
        /// The version of this program.
        release: String => "release",
        /// The name of the model.
        model: String => "model",
        /// The id of the run configuration.
        setup: String => "setup",
        /// The time at which the run started.
        started_at: DateTime<Utc> => "started_at",
        /// The time at which the run ended; null while it is running, or if it was killed.
        finished_at: Option<DateTime<Utc>> => "finished_at",
        /// The exit status of the command; null unless it exited by itself.
        exit_status: Option<u32> => "exit_status",
        /// Why the run stopped early.
        error: Option<String> => "error",
        /// The numbers of entries by outcome.
        counts: RunCounts => "",
    }
}

row! {
    /// The numbers of entries that a run handled.
    #[derive(Copy, Default)]
    pub struct RunCounts {
        /// Entries that were screened.
        ok: Option<u32> => "n_ok",
        /// Entries that were skipped.
        skipped: Option<u32> => "n_skipped",
        /// Entries that failed.
        failed: Option<u32> => "n_failed",
        /// Entries whose result was up to date.
        unchanged: Option<u32> => "n_unchanged",
        /// Entries that were due, but were deferred or not reached.
        backlog: Option<u32> => "n_backlog",
    }
}

row! {
    /// A row of `changes`.
    pub struct ChangeRow {
        /// The run that made the change; null if another command made it.
        run_id: Option<String> => "run_id",
        /// The time at which the change was recorded.
        changed_at: DateTime<Utc> => "changed_at",
        /// The id of the entry.
        id: String => "id",
        /// What changed.
        change: ChangeType => "change",
        /// Which input changed too, if any.
        trigger: Option<ChangeTrigger> => "trigger",
        /// The class of the antibody, for a change of a detection.
        kind: Option<Kind> => "kind",
        /// The previous value, as text.
        before: Option<String> => "before",
        /// The new value, as text.
        after: Option<String> => "after",
        /// The `revision` of the entry's previous row.
        revision_before: Option<i64> => "revision_before",
        /// The `revision` of the entry's new row.
        revision_after: i64 => "revision_after",
        /// The `rank` of the detection in the previous result.
        rank_before: Option<u32> => "rank_before",
        /// The `rank` of the detection in the new result.
        rank_after: Option<u32> => "rank_after",
    }
}

row! {
    /// A row of `curation`.
    pub struct CurationRow {
        /// The id of the entry.
        id: String => "id",
        /// The `rank` of the present detection that matches `kind` and `pose`; null if none does.
        rank: Option<u32> => "rank",
        /// The class of the detection that was judged.
        kind: Kind => "kind",
        /// The pose of the detection that was judged.
        pose: Pose => "",
        /// The judgement; null for a note alone.
        verdict: Option<CuratorVerdict> => "verdict",
        /// The curator's note.
        note: Option<String> => "note",
        /// The time of the import.
        curated_at: DateTime<Utc> => "curated_at",
    }
}

impl RunRow {
    /// Returns the `N` of the shard `I/N`.
    pub fn get_shard_count(&self) -> usize {
        self.shard.split_once('/').and_then(|(_, count)| count.parse().ok()).unwrap_or(1)
    }
}

/// Returns the runs of the latest job in `runs`, newest first: the latest run, and the runs directly before it that
/// are other shards of the same command. `runs` must be in order of their start.
pub fn select_latest_job<'a>(runs: impl DoubleEndedIterator<Item = &'a RunRow>) -> Vec<&'a RunRow> {
    let mut runs = runs.rev().peekable();
    let job_key = runs.peek().map(|run| (run.command, run.get_shard_count()));
    let mut shards = HashSet::new();
    runs.take_while(|run| Some((run.command, run.get_shard_count())) == job_key && shards.insert(&run.shard)).collect()
}
