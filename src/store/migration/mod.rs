//! Migration of a results directory to the current format and columns.
//!
//! One transaction replaces every part under its own name, so a kill leaves no duplicate rows and the next command
//! completes it. A new optional column or a new table needs no code here: a part is read, which gives nulls for missing
//! columns, and written again. The submodules hold what is specific to format 1.

mod artifacts;
mod placed_model;
pub mod report;
pub mod rows;

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::batch::{Batch, get_derived_part_path, get_empty_part_path};
use super::journal::Transaction;
use super::precedence::{mark_incomplete, select_winning_attempt};
use super::superseded::{has_superseded_tables, stage_superseded_migration};
use crate::error::Result;
use crate::schema::codec::list_column_names;
use crate::schema::part::{self, FORMAT};
use crate::schema::redaction::redact_url;
use crate::schema::rows::{
    CandidateRow, DetailTable, DetectionRow, EntryRow, Keyed, Table, for_each_derived, for_each_detail,
};
use crate::schema::settings::{CONFIG_FILE, RunConfig};
use rows::{read_upgraded_part, upgrade_entries, upgrade_part};

/// Stages the migration of the directory `root`, whose stored configuration is `config`, unless it is current. Returns
/// the number of entries that were found to have lost rows.
pub fn stage_migration(root: &Path, mut config: RunConfig, transaction: &mut Transaction) -> Result<usize> {
    if config.format == FORMAT && has_current_columns(root)? {
        return Ok(0);
    }
    if config.format == 1 {
        report::redact_format_1_report(root)?;
    }
    config.format = FORMAT;
    // This file comes first, so that an earlier release stops writing.
    transaction.put_file(CONFIG_FILE, &config.to_pretty_json())?;

    // SQL engines take a table's columns from its first file in name order, and accept more columns in later files.
    // Replacing the parts in reverse name order therefore keeps queries working if the process is killed in between.
    let settings = config.to_json();
    stage_empty_part::<EntryRow>(root, &settings, transaction)?;
    for_each_detail!(T => stage_empty_part::<Keyed<T>>(root, &settings, transaction)?);
    for_each_derived!(T => {
        stage_empty_part::<T>(root, &settings, transaction)?;
        let path = get_derived_part_path::<T>();
        if part::read_column_names(&root.join(&path))?.is_some() {
            let part = read_upgraded_part::<T>(&root.join(&path))?;
            transaction.put_file(path, &part::encode_part(&part.rows, &part.settings)?)?;
        }
    });
    if has_superseded_tables(root) {
        stage_superseded_migration(root, &settings, transaction)?;
    }
    Batch::list_all(root)?.iter().rev().map(|batch| stage_batch(root, batch, transaction)).sum()
}

/// Returns whether every table has an empty part with the current columns.
fn has_current_columns(root: &Path) -> Result<bool> {
    fn is_current<T: Table>(root: &Path) -> Result<bool> {
        let names = part::read_column_names(&root.join(get_empty_part_path::<T>()))?;
        Ok(names.is_some_and(|names| names == list_column_names::<T>()))
    }
    let mut is_all_current = is_current::<EntryRow>(root)?;
    for_each_detail!(T => is_all_current &= is_current::<Keyed<T>>(root)?);
    for_each_derived!(T => is_all_current &= is_current::<T>(root)?);
    Ok(is_all_current)
}

fn stage_empty_part<T: Table>(root: &Path, settings: &str, transaction: &mut Transaction) -> Result<()> {
    let path = get_empty_part_path::<T>();
    // Reading the column names fails for a foreign file.
    part::read_column_names(&root.join(&path))?;
    transaction.put_file(path, &part::encode_part::<T>(&[], settings)?)
}

/// Stages the new parts of `batch`, and returns the number of its entries that have lost rows.
fn stage_batch(root: &Path, batch: &Batch, transaction: &mut Transaction) -> Result<usize> {
    let mut entries = part::read_part::<EntryRow>(&root.join(batch.get_part_path::<EntryRow>()))?;
    let (mut dropped_ids, mut incomplete_count) = (HashSet::new(), 0);
    if entries.format == 1 {
        let detections = part::read_part::<Keyed<DetectionRow>>(&root.join(batch.get_part_path::<DetectionRow>()))?;
        artifacts::adopt_artifacts(root, &entries.rows, &detections.rows)?;
        dropped_ids = find_colliding_ids(&entries.rows);
        entries.rows.retain(|entry| !dropped_ids.contains(&entry.id));
        let incomplete_ids = record_detail_tables(root, batch, &mut entries.rows)?;
        incomplete_count = incomplete_ids.len();
        dropped_ids.extend(incomplete_ids);
    }
    for_each_detail!(T => stage_details::<T>(root, batch, &dropped_ids, transaction)?);
    let entries = upgrade_entries(entries)?;
    batch.stage_entries(transaction, &entries.rows, &entries.settings)?;
    Ok(incomplete_count)
}

fn stage_details<T: DetailTable>(
    root: &Path,
    batch: &Batch,
    dropped_ids: &HashSet<String>,
    transaction: &mut Transaction,
) -> Result<()> {
    let path = batch.get_part_path::<T>();
    let mut part = part::read_part::<Keyed<T>>(&root.join(&path))?;
    if part.rows.is_empty() {
        return Ok(());
    }
    part.rows.retain(|row| !dropped_ids.contains(&row.id));
    let part = upgrade_part(part)?;
    transaction.put_file(path, &part::encode_part(&part.rows, &part.settings)?)
}

/// Returns the ids that lose to another entry with the same id after redaction. Such ids differ only in credentials or
/// a fragment, so they name the same map.
fn find_colliding_ids(entries: &[EntryRow]) -> HashSet<String> {
    let mut groups: HashMap<String, Vec<&EntryRow>> = HashMap::new();
    entries.iter().for_each(|entry| groups.entry(redact_url(&entry.id)).or_default().push(entry));
    let mut colliding_ids = HashSet::new();
    for group in groups.into_values().filter(|group| group.len() > 1) {
        let winner = select_winning_attempt(group.iter().map(|&entry| ((), entry.clone())).collect());
        let winning_id = winner.map(|((), entry)| entry.id);
        colliding_ids.extend(group.iter().map(|entry| entry.id.clone()).filter(|id| Some(id) != winning_id.as_ref()));
    }
    colliding_ids
}

/// Fills in `detail_tables`, which format 1 lacks. Marks the entries that count detections but have no rows in
/// `detections` or `candidates`, and returns their ids.
fn record_detail_tables(root: &Path, batch: &Batch, entries: &mut [EntryRow]) -> Result<Vec<String>> {
    let mut table_names_by_id: HashMap<String, Vec<&str>> = HashMap::new();
    for_each_detail!(T => for row in part::read_part::<Keyed<T>>(&root.join(batch.get_part_path::<T>()))?.rows {
        table_names_by_id.entry(row.id).or_default().push(T::NAME);
    });
    let mut incomplete_ids = Vec::new();
    for entry in entries {
        let mut table_names = table_names_by_id.remove(&entry.id).unwrap_or_default();
        table_names.dedup();
        entry.detail_tables = (!table_names.is_empty()).then(|| table_names.join(","));
        let has_detections = entry.n_fv > Some(0) || entry.n_vhh > Some(0);
        if has_detections && ![DetectionRow::NAME, CandidateRow::NAME].iter().all(|name| table_names.contains(name)) {
            mark_incomplete(entry);
            incomplete_ids.push(entry.id.clone());
        }
    }
    Ok(incomplete_ids)
}
