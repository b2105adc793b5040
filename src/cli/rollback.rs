//! `rollback`: returns a directory to its previous model or settings.

use std::path::PathBuf;

use super::console::format_count;
use crate::error::Result;
use crate::pipeline::history::roll_back_results;
use crate::store::ResultStore;

#[derive(clap::Args)]
pub struct Args {
    /// The output directory of `run` or `sweep`
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// The earlier `setup` to return to, instead of the previous one
    #[arg(long = "setup", value_name = "ID")]
    setup_id: Option<String>,
}

pub fn run(args: Args) -> Result<()> {
    let store = ResultStore::open_existing(&args.directory)?;
    let (config, entry_count) = roll_back_results(&store, args.setup_id.as_deref())?;
    log::info!(
        "{} uses model {} (setup {}) again; restored {}.",
        args.directory.display(),
        config.model_name,
        config.id,
        format_count(entry_count, "result", "results")
    );
    Ok(())
}
