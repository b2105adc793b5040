//! `compare`: lists the detections that differ between two directories, or between two models in one.

use std::path::PathBuf;

use super::console::{format_count, print_result};
use crate::error::{Result, ensure};
use crate::fs::write_output;
use crate::pipeline::history::{compare_directories, compare_with_superseded};
use crate::report::{Comparison, ComparisonRow, write_comparison_page};
use crate::schema::csv::write_csv;
use crate::schema::history::ChangeType;
use crate::score::format_metrics_table;
use crate::store::ResultStore;

#[derive(clap::Args)]
pub struct Args {
    /// A results directory. Alone, its previous model or settings are compared with its present ones
    #[arg(value_name = "A")]
    first_directory: PathBuf,
    /// The results directory to compare with A
    #[arg(value_name = "B")]
    second_directory: Option<PathBuf>,
    /// With one directory: the earlier `setup` to compare with, instead of the previous one
    #[arg(long = "setup", value_name = "ID", conflicts_with = "second_directory")]
    setup_id: Option<String>,
    /// Also write the comparison as an HTML page
    #[arg(short = 'o', long = "output", value_name = "FILE")]
    output_path: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let first_store = ResultStore::open_existing(&args.first_directory)?;
    let comparison = match &args.second_directory {
        Some(directory) => compare_directories([&first_store, &ResultStore::open_existing(directory)?])?,
        None => compare_with_superseded(&first_store, args.setup_id.as_deref())?,
    };
    ensure!(comparison.entry_count > 0, InvalidArgument, "no entry has a result on both sides");
    let format_cells = |ComparisonRow { id, change, kind, before, after }: &ComparisonRow| {
        [
            id.clone(),
            change.name().into(),
            kind.name().into(),
            before.clone().unwrap_or_default(),
            after.clone().unwrap_or_default(),
        ]
    };
    let mut table = Vec::new();
    write_csv(
        &mut table,
        b'\t',
        &["id", "change", "kind", "before", "after"],
        comparison.rows.iter().map(format_cells),
    )?;
    print_result(&String::from_utf8_lossy(&table))?;
    log::info!("{}", format_summary(&comparison));
    if let Some(path) = &args.output_path {
        write_output(path, |mut out| write_comparison_page(&comparison, &mut out))?;
        log::info!("Wrote {}", path.display());
    }
    Ok(())
}

fn format_summary(comparison: &Comparison) -> String {
    let mut text = String::new();
    for (name, side) in ["Before", "After"].into_iter().zip(&comparison.sides) {
        let detections = format_count(side.detection_count, "detection", "detections");
        let uncompared = format_count(side.uncompared_count, "other entry", "other entries");
        let suffix = if side.uncompared_count > 0 { format!("; {uncompared} not compared") } else { String::new() };
        text += &format!("{name}: {}; {detections}{suffix}\n", side.label);
        text += &format_metrics_table(&side.metrics);
    }
    let [gained, lost, moved] = [ChangeType::Gained, ChangeType::Lost, ChangeType::Moved]
        .map(|change| comparison.rows.iter().filter(|row| row.change == change).count());
    let entries = format_count(comparison.entry_count, "entry", "entries");
    format!("{text}Compared {entries}: {gained} gained, {lost} lost, {moved} moved.")
}
