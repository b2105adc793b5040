//! The in-memory index of stored rows.

use std::collections::HashMap;

use chrono::{DateTime, NaiveDate, Utc};

use crate::archive::EmdbMetadata;
use crate::error::{Result, SkipReason};
use crate::pipeline::amendment::EntryMetadata;
use crate::pipeline::summary::RowSummary;
use crate::schema::rows::{ComplexStatus, EXCLUDED_FINGERPRINT, EntryRecord};
use crate::store::{self, EntryStatus, ResultStore};

/// The stored rows, by id.
pub type EntryIndex = HashMap<String, StoredEntry>;

/// An entry that enters the stages.
pub struct PlannedEntry {
    pub entry: crate::schema::input::InputEntry,
    pub stored: Option<Box<StoredEntry>>,
    /// `None` outside sweeps.
    pub listed: Option<Box<ListedEntry>>,
    pub rebuild: Option<Box<ComplexRebuild>>,
}

/// The stored rows of an entry whose complex is rebuilt, unless the entry turns out to need screening.
pub struct ComplexRebuild {
    pub record: EntryRecord,
    pub reason: RebuildReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RebuildReason {
    /// The entry's model files differ from those of its result.
    ChangedModels,
    /// The complex is outdated, or its file is missing.
    Incomplete,
    /// The same, for an entry that is not among the command's due entries, and was restored from its row.
    Unlisted,
}

/// What a sweep knows about an entry before it enters the stages.
pub struct ListedEntry {
    /// The entry's metadata in the listing.
    pub metadata: EmdbMetadata,
    /// The sweep's resolution cut-off.
    pub max_resolution_angstrom: f64,
    /// Whether a fitted model was revised after the entry was screened.
    pub has_revised_model: bool,
    /// The stored rows of an entry that has a revised model.
    pub stored_record: Option<Box<store::EntryRecord>>,
}

impl PlannedEntry {
    /// Returns whether the entry has no valid result. One that has a result is usually found to be unchanged.
    pub fn is_likely_screened(&self) -> bool {
        self.stored.as_ref().and_then(|stored| stored.get_up_to_date_inputs()).is_none()
    }
}

/// The part of a stored row that determines whether its entry is due.
#[derive(Clone, Debug)]
pub struct StoredEntry {
    pub summary: RowSummary,
    pub map: String,
    /// The names of the structures, joined by commas.
    pub structure: Option<String>,
    /// Whether the row was screened with its structures, so that it has rows in `truth`.
    pub has_truth: bool,
    /// Whether the row was screened by a release that wrote format 1.
    pub is_format_1: bool,
    pub fitted_pdbs: Vec<String>,
    pub updated: Option<NaiveDate>,
    /// The checksum of the map that the row describes.
    pub map_md5: Option<String>,
    pub header_version: Option<String>,
    /// The resolution in Å, if a sweep skipped the entry because of it.
    pub excluded_resolution: Option<f64>,
    pub finished_at: DateTime<Utc>,
    /// Whether the metadata or a structure was unavailable.
    pub is_incomplete: bool,
    /// The value of [`EntryMetadata::compute_digest`].
    pub metadata_digest: u64,
    pub model_files_digest: Option<String>,
    pub complex_status: Option<ComplexStatus>,
    /// `None` if the attempt is outdated, because the setup has changed or a rescreen was requested.
    pub last_attempt: Option<LastAttempt>,
}

#[derive(Clone, Debug)]
pub struct LastAttempt {
    pub status: EntryStatus,
    /// The number of consecutive failures that are attributed to the entry.
    pub failure_count: u32,
    pub inputs: InputVersions,
    /// The inputs of the result that outlived this failed attempt, unless that result is outdated.
    result_inputs: Option<Box<InputVersions>>,
}

#[derive(Clone, Debug)]
pub struct InputVersions {
    pub map_version: Option<String>,
    pub fingerprint: String,
}

/// Reads the index. Attempts with another setup than `setup_id`, or a revision below `min_revision`, are outdated.
pub fn read_index(store: &ResultStore, setup_id: &str, min_revision: i64) -> Result<EntryIndex> {
    let summarize_row = |mut row: store::EntryRow| {
        let stored = StoredEntry::take_from(&mut row, setup_id, min_revision);
        (row.id, stored)
    };
    Ok(store.read_snapshot(|tables| tables.map_entries(summarize_row))?.into_iter().collect())
}

impl StoredEntry {
    fn take_from(row: &mut store::EntryRow, setup_id: &str, min_revision: i64) -> StoredEntry {
        let is_current = |setup: &str, revision: i64| setup == setup_id && revision >= min_revision;
        let last = row.get_last_attempt();
        let has_earlier_result = row.status == EntryStatus::Ok && last.status != EntryStatus::Ok;
        // Format 1 retained a result after its map had been replaced by one that is skipped.
        let is_stale =
            has_earlier_result && last.status == EntryStatus::Skipped && last.fingerprint != EXCLUDED_FINGERPRINT;
        let last_attempt = (is_current(last.setup, last.revision) && !is_stale).then(|| LastAttempt {
            status: last.status,
            failure_count: row.attempts,
            inputs: InputVersions {
                map_version: last.map_version.map(str::to_owned),
                fingerprint: last.fingerprint.into(),
            },
            result_inputs: (has_earlier_result && is_current(&row.setup, row.revision)).then(|| {
                Box::new(InputVersions { map_version: row.map_version.clone(), fingerprint: row.fingerprint.clone() })
            }),
        });
        let is_low_resolution = row.cause.as_deref() == Some(SkipReason::LowResolution.get_cause());
        let metadata = EntryMetadata::take_from(row);
        StoredEntry {
            summary: RowSummary::new(row, setup_id),
            map: std::mem::take(&mut row.map),
            structure: row.structure.take(),
            has_truth: row.status == EntryStatus::Ok && row.structure_status.is_some() && row.structure_error.is_none(),
            is_format_1: row.release.is_none(),
            finished_at: row.finished_at,
            is_incomplete: metadata.metadata_warning.is_some() || row.structure_error.is_some(),
            metadata_digest: metadata.compute_digest(),
            model_files_digest: row.modeling.model_files_digest.take(),
            complex_status: row.modeling.complex_status,
            updated: metadata.archive.updated,
            map_md5: row.map_md5.take(),
            header_version: metadata.archive.header_version,
            excluded_resolution: row.resolution.filter(|_| is_low_resolution),
            fitted_pdbs: metadata.archive.fitted_pdbs,
            last_attempt,
        }
    }

    /// Returns whether the last attempt failed.
    pub fn has_failed(&self) -> bool {
        self.last_attempt.as_ref().is_some_and(|last| last.status == EntryStatus::Failed)
    }

    /// Returns the map version and fingerprint of the last valid result. A later failure does not invalidate them.
    pub fn get_up_to_date_inputs(&self) -> Option<&InputVersions> {
        let last = self.last_attempt.as_ref()?;
        match last.status {
            EntryStatus::Ok | EntryStatus::Skipped => Some(&last.inputs),
            EntryStatus::Failed => last.result_inputs.as_deref(),
            EntryStatus::Obsolete => None,
        }
    }
}
