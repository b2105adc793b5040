//! `compete`: bins a directory's antibodies by epitope, from the tables alone.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::console::{format_count, print_result};
use crate::competition::{CompetitionSummary, update_competition};
use crate::error::{Result, ensure};
use crate::pipeline::history::record_changes;
use crate::runtime::ComputePool;
use crate::schema::competition::BinRow;
use crate::store::ResultStore;

/// The alignment needs exact matches of four residues, which become rare below this identity.
const MIN_SUPPORTED_IDENTITY: f32 = 0.6;
const MAX_PRINTED_ANTIGEN_COUNT: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// The output directory of `run` or `sweep`
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// The sequence identity, from 0.6 to 1, from which chains are one antigen [default: the last one used, or 0.8]
    #[arg(long, value_name = "FRACTION", value_parser = parse_identity)]
    min_identity: Option<f32>,
}

fn parse_identity(text: &str) -> Result<f32, String> {
    let identity = text.parse().ok().filter(|identity| (MIN_SUPPORTED_IDENTITY..=1.0).contains(identity));
    identity.ok_or_else(|| format!("expected a fraction from {MIN_SUPPORTED_IDENTITY} to 1"))
}

pub fn run(Args { directory, min_identity }: Args) -> Result<()> {
    let store = ResultStore::open_existing(&directory)?;
    store.compact_tables()?;
    // This matches the curator's verdicts to the present detections after a killed run.
    record_changes(&store)?;
    let min_identity = min_identity.map_or_else(|| store.read_competition_identity(), Ok)?;
    let CompetitionSummary { bins, pair_count, competing_count, unbinned_count } =
        ComputePool::new(None)?.install(|| update_competition(&store, min_identity))?;
    ensure!(
        !bins.is_empty(),
        InvalidArgument,
        "{} has no detection with an epitope on a protein of known sequence; give `run` a structure or an \
         antigen_model for its entries, and --rescreen for results of an earlier release",
        directory.display()
    );
    print_result(&format_antigen_table(&bins))?;
    if unbinned_count > 0 {
        let subject = format_count(unbinned_count, "detection", "detections");
        log::info!("Not binned, without an epitope on a protein of known sequence: {subject}");
    }
    log::info!(
        "Wrote {} ({}, {competing_count} competing) and {} ({})",
        directory.join("competition").display(),
        format_count(pair_count, "pair", "pairs"),
        directory.join("bins").display(),
        format_count(bins.len(), "antibody", "antibodies"),
    );
    Ok(())
}

/// Returns a line for each of the antigens with the most antibodies.
fn format_antigen_table(bins: &[BinRow]) -> String {
    let mut rows_by_antigen: BTreeMap<&str, Vec<&BinRow>> = BTreeMap::new();
    bins.iter().for_each(|row| rows_by_antigen.entry(&row.antigen).or_default().push(row));
    let mut antigens = Vec::from_iter(rows_by_antigen);
    antigens.sort_by_key(|(_, rows)| std::cmp::Reverse(rows.len()));
    let mut text = "antibodies  entries  bins  antigen\n".to_owned();
    for (name, rows) in antigens.iter().take(MAX_PRINTED_ANTIGEN_COUNT) {
        let entry_count = BTreeSet::from_iter(rows.iter().map(|row| &row.id)).len();
        let bin_count = BTreeSet::from_iter(rows.iter().map(|row| row.bin)).len();
        text += &format!("{:>10}  {entry_count:>7}  {bin_count:>4}  {}\n", rows.len(), name.escape_debug());
    }
    if let Some(omitted_count @ 1..) = antigens.len().checked_sub(MAX_PRINTED_ANTIGEN_COUNT) {
        text += &format!("and {}\n", format_count(omitted_count, "more antigen", "more antigens"));
    }
    text
}
