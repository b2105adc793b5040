//! The counts that a run returns.

use std::collections::{BTreeMap, HashMap};
use std::ops::AddAssign;

use crate::schema::rows::{MetricRow, Verdict};
use crate::store::{self, EntryStatus};

/// Numbers of detections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DetectionCounts {
    /// Fvs that passed the threshold.
    pub fv: usize,
    /// VHHs that passed the threshold.
    pub vhh: usize,
    /// Members of a model's custom class that passed the threshold.
    pub custom: usize,
    /// Candidates that were accepted only because of a count. They are not antibodies found.
    pub forced: usize,
}

impl DetectionCounts {
    /// Returns the counts of one row of `entries`.
    pub fn from_row(row: &store::EntryRow) -> DetectionCounts {
        let [fv, vhh, custom, forced] =
            [row.n_fv, row.n_vhh, row.n_custom, row.n_forced].map(|count| count.unwrap_or(0) as usize);
        DetectionCounts { fv, vhh, custom, forced }
    }

    /// Returns whether any detection passed the threshold.
    pub fn has_antibody(&self) -> bool {
        self.fv + self.vhh + self.custom > 0
    }

    /// Returns whether there is no detection, forced or not.
    pub fn is_empty(&self) -> bool {
        *self == DetectionCounts::default()
    }
}

impl AddAssign for DetectionCounts {
    fn add_assign(&mut self, other: DetectionCounts) {
        self.fv += other.fv;
        self.vhh += other.vhh;
        self.custom += other.custom;
        self.forced += other.forced;
    }
}

/// The result of [`run_pipeline`](super::run_pipeline).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RunSummary {
    /// The number of entries that this run screened successfully.
    pub ok_count: usize,
    /// The number of entries that failed in this run.
    pub failed_count: usize,
    /// The number of entries that this run skipped, by cause.
    pub skipped_counts: BTreeMap<String, usize>,
    /// The number of entries whose stored result is up to date.
    pub unchanged_count: usize,
    /// The number of entries that this run marked as obsolete.
    pub obsolete_count: usize,
    /// The detections of this run.
    pub detections: DetectionCounts,
    /// The number of entries in which this run found an antibody.
    pub positive_entry_count: usize,
    /// The number of entries that this run found to be uncertain, by reason.
    pub uncertain_counts: BTreeMap<String, usize>,
    /// The number of stored entries to which this run applied another threshold, without reading their maps.
    pub rethresholded_count: usize,
    /// The number of entries in `ok_count` that kept their stored detections, and only had their complexes rebuilt.
    pub rebuilt_count: usize,
    /// The benchmark metrics of the directory. Empty unless this run recomputed them.
    pub metrics: Vec<MetricRow>,
    /// The contents of the directory after the run.
    pub directory: DirectoryTotals,
    /// Whether the run was cancelled. The same request resumes it.
    pub is_cancelled: bool,
}

impl RunSummary {
    /// Returns the number of entries that this run skipped.
    pub fn get_skipped_count(&self) -> usize {
        self.skipped_counts.values().sum()
    }

    /// Returns the number of entries that this run screened, skipped or failed.
    pub fn get_attempted_count(&self) -> usize {
        self.ok_count + self.failed_count + self.get_skipped_count()
    }

    pub(super) fn add_row(&mut self, row: &store::EntryRow) {
        match row.status {
            EntryStatus::Ok | EntryStatus::Obsolete => self.ok_count += 1,
            EntryStatus::Skipped => *self.skipped_counts.entry(row.cause.clone().unwrap_or_default()).or_default() += 1,
            EntryStatus::Failed => self.failed_count += 1,
        }
        if let Some(reason) = &row.verdict_reason {
            *self.uncertain_counts.entry(reason.clone()).or_default() += 1;
        }
        let detections = DetectionCounts::from_row(row);
        self.detections += detections;
        self.positive_entry_count += usize::from(detections.has_antibody());
    }
}

/// Totals over all rows of a results directory.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DirectoryTotals {
    /// The number of entries with each status that occurs.
    pub status_counts: HashMap<EntryStatus, usize>,
    /// The detections of all entries that are not obsolete.
    pub detections: DetectionCounts,
    /// The number of entries whose verdict is uncertain.
    pub uncertain_count: usize,
    /// The number of results from an earlier model or earlier settings.
    pub outdated_count: usize,
}

impl FromIterator<RowSummary> for DirectoryTotals {
    fn from_iter<I: IntoIterator<Item = RowSummary>>(rows: I) -> DirectoryTotals {
        let mut totals = DirectoryTotals::default();
        for row in rows {
            *totals.status_counts.entry(row.status).or_default() += 1;
            if row.status == EntryStatus::Ok {
                totals.detections += row.detections;
                totals.uncertain_count += usize::from(row.is_uncertain);
                totals.outdated_count += usize::from(!row.has_current_setup);
            }
        }
        totals
    }
}

/// The part of a stored row that [`DirectoryTotals`] needs.
#[derive(Clone, Copy, Debug)]
pub(super) struct RowSummary {
    /// The status of the row, which may hold a result from before the latest attempt.
    pub status: EntryStatus,
    pub detections: DetectionCounts,
    pub is_uncertain: bool,
    /// Whether the row was produced with the directory's current model and settings.
    pub has_current_setup: bool,
}

impl RowSummary {
    pub fn new(row: &store::EntryRow, setup_id: &str) -> RowSummary {
        let detections = DetectionCounts::from_row(row);
        RowSummary {
            status: row.status,
            detections,
            is_uncertain: row.verdict == Some(Verdict::Uncertain),
            has_current_setup: row.setup == setup_id,
        }
    }
}
