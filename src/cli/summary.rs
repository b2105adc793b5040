//! The text that `run` and `sweep` print about single entries, and their closing summary.

use std::path::Path;
use std::time::Instant;

use indicatif::{HumanCount, HumanDuration};

use super::console::{format_count, log_line};
use super::hints::get_entry_hint;
use crate::detect::VerdictReason;
use crate::pipeline::{DetectionCounts, DirectoryTotals, RunSummary};
use crate::store::{self, EntryStatus};

/// The largest number of skipped entries, of positive entries, of uncertain entries and of warnings that are printed.
const MAX_LISTED_COUNT: usize = 10;
const MAX_LISTED_FAILURE_COUNT: usize = 50;

pub struct SummaryPrinter<'a> {
    output_directory: &'a Path,
    start: Instant,
    warning_count: usize,
    skipped_lines: Vec<String>,
    positive_lines: Vec<String>,
    uncertain_lines: Vec<String>,
}

impl<'a> SummaryPrinter<'a> {
    pub fn new(output_directory: &'a Path) -> SummaryPrinter<'a> {
        let (skipped_lines, positive_lines, uncertain_lines) = Default::default();
        let start = Instant::now();
        SummaryPrinter { output_directory, start, warning_count: 0, skipped_lines, positive_lines, uncertain_lines }
    }

    /// Prints the failure or warning in `row`, and records its line for the summary. `summary` includes `row`.
    pub fn add_row(&mut self, row: &store::EntryRow, script_path: Option<&Path>, summary: &RunSummary) {
        let (id, error) = (&row.id, row.error.as_deref().unwrap_or_default());
        let hint = row.cause.as_deref().and_then(get_entry_hint).map_or(String::new(), |hint| format!("; {hint}"));
        match row.status {
            EntryStatus::Failed if summary.failed_count <= MAX_LISTED_FAILURE_COUNT => {
                log_line(format_args!("failed: {id}: {error}{hint}"))
            }
            EntryStatus::Skipped if self.skipped_lines.len() < MAX_LISTED_COUNT => {
                self.skipped_lines.push(format!("  {id}: {error}{hint}"))
            }
            _ => {}
        }
        let detections = DetectionCounts::from_row(row);
        if detections.has_antibody() && self.positive_lines.len() < MAX_LISTED_COUNT {
            let script = script_path.map_or(String::new(), |path| format!(" (ChimeraX: {})", path.display()));
            self.positive_lines.push(format!("  {id}: {}{script}", format_antibodies(detections)));
        }
        if let Some(reason) = row.verdict_reason.as_ref().filter(|_| self.uncertain_lines.len() < MAX_LISTED_COUNT) {
            let resolution = row.estimated_resolution.filter(|_| reason == VerdictReason::LowResolution.get_name());
            let detail = resolution.map_or(String::new(), |resolution| format!(" (about {resolution:.0} Å)"));
            self.uncertain_lines.push(format!("  {id}: {reason}{detail}"));
        }
        if let Some(warning) = row.warning.as_ref().filter(|_| row.status == EntryStatus::Ok) {
            self.warning_count += 1;
            if self.warning_count <= MAX_LISTED_COUNT {
                log::warn!("{id}: {warning}");
            }
        }
    }

    pub fn print_summary(self, summary: &RunSummary) {
        let mut lines = self.format_outcomes(summary);
        lines.extend(self.format_detections(summary));
        lines.extend(self.format_uncertain_entries(summary));
        lines.extend(crate::score::format_metrics_table(&summary.metrics).lines().map(str::to_owned));
        lines.extend(self.format_directory(&summary.directory));
        log::info!("{}", lines.join("\n"));
        if summary.detections.forced > 0 {
            log::warn!(
                "a count (--count, which the directory stores, or the manifest's) forced {} that failed the threshold; \
                 forced rows are marked, and are not counted as found",
                format_count(summary.detections.forced, "detection", "detections")
            );
        }
        if summary.directory.outdated_count > 0 {
            log::warn!(
                "an earlier model or earlier settings gave the results of {} in {}; the setup column identifies them, \
                 and running those entries again replaces them",
                format_entry_count(summary.directory.outdated_count),
                self.output_directory.display()
            );
        }
    }

    fn format_outcomes(&self, summary: &RunSummary) -> Vec<String> {
        let RunSummary { ok_count, failed_count, unchanged_count, obsolete_count, .. } = *summary;
        let (skipped_count, elapsed) = (summary.get_skipped_count(), self.start.elapsed());
        let mut lines = Vec::new();
        if summary.get_attempted_count() > 0 {
            let time = match elapsed.as_secs_f64() {
                seconds @ ..100.0 => format!("{seconds:.1} s"),
                _ => HumanDuration(elapsed).to_string(),
            };
            let entries = format_entry_count(summary.get_attempted_count());
            lines.push(format!(
                "Screened {entries} in {time}: {ok_count} ok, {skipped_count} skipped, {failed_count} failed."
            ));
        }
        if summary.rebuilt_count > 0 {
            let entries = format_entry_count(summary.rebuilt_count);
            lines.push(format!("Kept the stored detections of {entries}, and rebuilt only the complexes."));
        }
        if summary.rethresholded_count > 0 {
            let entries = format_entry_count(summary.rethresholded_count);
            lines.push(format!("Applied the threshold to the stored candidates of {entries}."));
        }
        if unchanged_count > 0 {
            lines.push(format!("Already up to date: {}.", format_entry_count(unchanged_count)));
        }
        if obsolete_count > 0 {
            lines.push(format!("Newly obsolete: {}.", format_entry_count(obsolete_count)));
        }
        if skipped_count > 0 {
            let causes: Vec<_> =
                summary.skipped_counts.iter().map(|(cause, count)| format!("{cause} ({count})")).collect();
            lines.push(format!("Skipped: {}.", causes.join(", ")));
        }
        if skipped_count <= MAX_LISTED_COUNT {
            lines.extend_from_slice(&self.skipped_lines);
        }
        if self.warning_count > MAX_LISTED_COUNT || failed_count > MAX_LISTED_FAILURE_COUNT {
            lines.push("There were more failures or warnings than are shown; the entries table has them all.".into());
        }
        lines
    }

    fn format_detections(&self, summary: &RunSummary) -> Vec<String> {
        let mut lines = self.positive_lines.clone();
        lines.sort();
        let positive_count = summary.positive_entry_count;
        if positive_count > 0 {
            let (antibodies, entries) = (format_antibodies(summary.detections), format_entry_count(positive_count));
            lines.insert(0, format!("Found {antibodies} in {entries}:"));
        } else if summary.ok_count > 0 {
            let maps = format_count(summary.ok_count, "map that was", "maps that were");
            lines.push(format!("Found no antibody in the {maps} screened."));
        }
        if positive_count > MAX_LISTED_COUNT {
            lines.push(format!("  and {} more", HumanCount((positive_count - MAX_LISTED_COUNT) as u64)));
        }
        lines
    }

    fn format_uncertain_entries(&self, summary: &RunSummary) -> Vec<String> {
        let uncertain_count: usize = summary.uncertain_counts.values().sum();
        if uncertain_count == 0 {
            return Vec::new();
        }
        let heading = format!("Uncertain: an antibody cannot be ruled out in {}:", format_entry_count(uncertain_count));
        if uncertain_count > MAX_LISTED_COUNT {
            let reasons: Vec<_> =
                summary.uncertain_counts.iter().map(|(reason, count)| format!("{reason} ({count})")).collect();
            return vec![format!("{heading} {}.", reasons.join(", "))];
        }
        let mut lines = self.uncertain_lines.clone();
        lines.sort();
        lines.insert(0, heading);
        lines
    }

    fn format_directory(&self, totals: &DirectoryTotals) -> Vec<String> {
        let directory = self.output_directory;
        let format_status = |status: EntryStatus| {
            Some(format!("{} {}", HumanCount(*totals.status_counts.get(&status)? as u64), status.name()))
        };
        let mut parts: Vec<_> = EntryStatus::ALL.into_iter().filter_map(format_status).collect();
        // "No antibody" is omitted, because it would also seem to apply to the maps that were not screened.
        if totals.detections.has_antibody() {
            parts.push(format!("with {} in all", format_antibodies(totals.detections)));
        }
        if totals.detections.forced > 0 {
            parts.push(format!(
                "and {}",
                format_count(totals.detections.forced, "forced detection", "forced detections")
            ));
        }
        let entries = format_entry_count(totals.status_counts.values().sum());
        let parts = if parts.is_empty() { String::new() } else { format!(": {}", parts.join(", ")) };
        let uncertain = match totals.uncertain_count {
            0 => String::new(),
            count => format!(" The verdict is uncertain for {}.", format_entry_count(count)),
        };
        let mut lines = vec![
            format!("{} holds {entries}{parts}.{uncertain}", directory.display()),
            format!("  Poses: {}", directory.join("detections/*.parquet").display()),
            format!("  Each entry's status and reason: {}", directory.join("entries/*.parquet").display()),
        ];
        if let Ok(argument) = shlex::try_quote(&directory.to_string_lossy()) {
            lines.push(format!("  For a page with pictures: crai-batch report {argument}"));
        }
        lines
    }
}

/// Formats the detections that passed the threshold.
pub fn format_antibodies(counts: DetectionCounts) -> String {
    let labeled = [(counts.fv, "Fv"), (counts.vhh, "VHH"), (counts.custom, "of the model's class")].into_iter();
    let parts =
        labeled.filter(|(count, _)| *count > 0).map(|(count, label)| format!("{} {label}", HumanCount(count as u64)));
    parts.reduce(|text, part| format!("{text} and {part}")).unwrap_or_else(|| "no antibody".into())
}

fn format_entry_count(count: usize) -> String {
    format_count(count, "entry", "entries")
}
