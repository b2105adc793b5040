//! `compact`: the last step of a run, for a directory whose writers were killed or ran in parallel.

use super::console::format_count;
use crate::error::Result;
use crate::pipeline::history::record_changes;
use crate::pipeline::rescore;
use crate::score::format_metrics_table;
use crate::store::{EntryStatus, ResultStore};

pub fn run(args: super::score::Args) -> Result<()> {
    let store = ResultStore::open_existing(&args.directory)?;
    store.compact_tables()?;
    record_changes(&store)?;
    let scores = format_metrics_table(&rescore(&store)?);
    let statuses = store.read_snapshot(|tables| tables.map_entries(|entry| entry.status))?;
    let format_status = |status: EntryStatus| {
        format!("{} {}", statuses.iter().filter(|&&other| other == status).count(), status.name())
    };
    let entries = format_count(statuses.len(), "entry", "entries");
    log::info!(
        "{scores}{} holds {entries}: {}.",
        args.directory.display(),
        EntryStatus::ALL.map(format_status).join(", ")
    );
    Ok(())
}
