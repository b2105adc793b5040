//! `curate`: imports a curator's verdicts on detections.

use std::path::PathBuf;

use super::console::format_count;
use crate::error::{Context, Result};
use crate::pipeline::history::import_curation;
use crate::store::ResultStore;

#[derive(clap::Args)]
pub struct Args {
    /// The output directory of `run` or `sweep`
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// A CSV file of verdicts, such as the report exports
    #[arg(value_name = "FILE")]
    path: PathBuf,
}

pub fn run(args: Args) -> Result<()> {
    let store = ResultStore::open_existing(&args.directory)?;
    let count = import_curation(&store, &args.path)
        .with_context(|| format!("nothing was imported from {}", args.path.display()))?;
    log::info!(
        "Imported {} into {}",
        format_count(count, "verdict", "verdicts"),
        args.directory.join("curation").display()
    );
    Ok(())
}
