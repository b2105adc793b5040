//! `score`: benchmarks a directory's detections against its structures, from the tables alone.

use std::path::PathBuf;

use super::console::print_result;
use crate::error::{Result, bail};
use crate::pipeline::{ScoringExclusion, count_scoring_exclusions, rescore};
use crate::score::format_metrics_table;
use crate::store::ResultStore;

#[derive(clap::Args)]
pub struct Args {
    /// The output directory of `run` or `sweep`
    #[arg(value_name = "DIR")]
    pub(super) directory: PathBuf,
}

pub fn run(args: Args) -> Result<()> {
    let directory = &args.directory;
    let store = ResultStore::open_existing(directory)?;
    store.compact_tables()?;
    let metrics = rescore(&store)?;
    let counts = count_scoring_exclusions(&store)?;
    let entry_count: usize = counts.values().sum();
    for (exclusion, count) in counts.iter().filter_map(|(exclusion, count)| Some(((*exclusion)?, count))) {
        log::info!("Not scored, {}: {count} of {entry_count} entries", describe_exclusion(exclusion));
    }
    if metrics.is_empty() {
        let advice = match counts.keys().flatten().max() {
            None | Some(ScoringExclusion::NoResult) => "no entry is ok; `entries.error` has the reasons",
            Some(ScoringExclusion::NoStructure) => "give `run` a manifest with a structure column, or --structure",
            Some(_) => "no structure is usable; `entries.warning` has the reasons",
        };
        bail!(InvalidArgument, "{} has nothing to score: {advice}", directory.display());
    }
    print_result(&format_metrics_table(&metrics))?;
    log::info!("Wrote {} and {}", directory.join("matches").display(), directory.join("metrics").display());
    Ok(())
}

fn describe_exclusion(exclusion: ScoringExclusion) -> &'static str {
    match exclusion {
        ScoringExclusion::NoResult => "failed, skipped or obsolete",
        ScoringExclusion::NoStructure => "no structure",
        ScoringExclusion::MisplacedStructure => "structure outside the map's density",
        ScoringExclusion::UnreadableStructure => "unreadable structure",
    }
}
