//! `report`: writes the HTML page of a results directory or of a training.

use std::io::Write;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;

use super::console::format_count;
use crate::error::{Context, Result};
use crate::fs::{check_replaceable, write_output};
use crate::pipeline::history::record_changes;
use crate::pipeline::rescore;
use crate::report::{ReportSummary, write_results_page};
use crate::schema::file_names::REPORT_FILE;
use crate::store::{self, ResultStore};
use crate::train::checkpoint::TrainingDirectory;

#[derive(clap::Args)]
pub struct Args {
    /// The output directory of a run, a sweep or a training
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Where to write the page [default: DIR/report.html]
    #[arg(short = 'o', long = "output", value_name = "FILE")]
    output_path: Option<PathBuf>,
    /// The maximum size of the embedded pictures; each entry's best detections come first
    #[arg(long = "pictures", value_name = "SIZE", default_value = "100MB")]
    max_picture_size: ByteSize,
}

pub fn run(args: Args) -> Result<()> {
    let path = match args.output_path {
        Some(path) if !path.is_dir() => path,
        directory => directory.as_ref().unwrap_or(&args.directory).join(REPORT_FILE),
    };
    if ResultStore::open(&args.directory)?.read_config()?.is_none()
        && let Some(page) = TrainingDirectory::render_page(&args.directory)?
    {
        write_page(&path, |out| Ok(out.write_all(&page)?))?;
        log::info!("Wrote {} (the curves of a training)", path.display());
        return Ok(());
    }

    let store = ResultStore::open_existing(&args.directory)?;
    match compact_and_rescore(&store) {
        // A read-only directory, or one on a full disk, is reported as it is.
        Err(error) if store::is_unwritable(&error) => {
            if store.has_stale_scores()? && !store.read_snapshot(|snapshot| snapshot.read_metrics())?.is_empty() {
                log::warn!("the benchmark may omit the latest entries, because the directory cannot be written");
            }
        }
        result => result?,
    }

    let ReportSummary { entry_count, omitted_picture_count } =
        write_page(&path, |mut out| write_results_page(&store, args.max_picture_size.as_u64(), &mut out))?;
    log::info!("Wrote {} ({})", path.display(), format_count(entry_count, "entry", "entries"));
    if omitted_picture_count > 0 {
        log::info!("{omitted_picture_count} pictures did not fit; raise --pictures to include them");
    }
    Ok(())
}

/// Completes the work that a killed run left undone.
fn compact_and_rescore(store: &ResultStore) -> Result<()> {
    store.compact_tables()?;
    record_changes(store)?;
    if store.has_stale_scores()? {
        rescore(store)?;
    }
    Ok(())
}

fn write_page<T>(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<T> {
    if path.exists() && !path.is_file() {
        // A pipe or a device is written to, and must not be replaced by a file.
        let describe_error = || format!("cannot write {}", path.display());
        return write(&mut std::fs::File::create(path).with_context(describe_error)?).with_context(describe_error);
    }
    store::adopt_format_1_report(path)?;
    check_replaceable(path)?;
    write_output(path, write)
}
