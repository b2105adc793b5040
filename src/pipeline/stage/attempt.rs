//! One attempt at one entry, and its conversion to an outcome for the sink.

use chrono::Utc;

use crate::error::{Error, ErrorKind, ErrorScope, Result};
use crate::pipeline::amendment::{Amendment, EntryMetadata, format_warnings, update_warnings};
use crate::pipeline::context::PipelineContext;
use crate::pipeline::plan::{
    ComplexRebuild, EXCLUDED_FINGERPRINT, InputChange, ListedEntry, PlannedEntry, StoredEntry,
};
use crate::schema::input::Source;
use crate::schema::redaction::is_same_location;
use crate::store::{self, EntryRecord, EntryStatus};

/// An entry in the stages, with the row that is being filled in.
pub struct Attempt {
    pub entry: crate::schema::input::InputEntry,
    pub stored: Option<Box<StoredEntry>>,
    /// `None` outside sweeps.
    pub listed: Option<Box<ListedEntry>>,
    /// The stored rows, if their complex is to be rebuilt.
    pub rebuild: Option<Box<ComplexRebuild>>,
    pub row: store::EntryRow,
    /// Whether the metadata in `row` is less complete than the stored metadata, and so must not replace it.
    pub has_inferior_metadata: bool,
    /// Changes to the stored row that apply only if its result turns out to be up to date.
    pub amendments: Vec<Amendment>,
}

/// How an attempt ends without an error.
pub enum Completion {
    /// The map was screened. The record has all rows except that of `entries`.
    Screened(Box<EntryRecord>),
    /// The stored result is valid. The change is [`InputChange::Unchanged`] or [`InputChange::Renamed`].
    UpToDate(InputChange),
    /// The stored detections are valid, and the record has them with a new complex.
    Rebuilt(InputChange, Box<EntryRecord>),
}

/// What the sink receives for an entry. Amendments apply to the stored row.
pub enum Outcome {
    Attempted {
        record: Box<EntryRecord>,
        amendments: Vec<Amendment>,
    },
    /// The stored detections with a new complex.
    Rebuilt(Box<EntryRecord>),
    /// `entry` is present if its placed models have to be written again from the tables.
    Unchanged {
        id: String,
        amendments: Vec<Amendment>,
        entry: Option<Box<crate::schema::input::InputEntry>>,
    },
    /// An error whose scope is the run.
    Fatal(Error),
}

impl Attempt {
    pub fn new(context: &PipelineContext, planned: PlannedEntry) -> Attempt {
        let PlannedEntry { mut entry, stored, listed, rebuild } = planned;
        let row = store::EntryRow {
            id: entry.id.clone(),
            map: entry.map.to_string(),
            emdb_id: if let Source::Archive(id) = entry.map { Some(id.to_string()) } else { None },
            resolution: entry.resolution,
            extra: std::mem::take(&mut entry.extra),
            model: context.model_name.clone(),
            device: context.detector.get_device_name(),
            threshold: context.settings.threshold,
            release: Some(env!("CARGO_PKG_VERSION").into()),
            template_digest: Some(context.detector.get_templates().get_digest().into()),
            ..store::EntryRow::default()
        };
        Attempt { entry, stored, listed, rebuild, row, has_inferior_metadata: false, amendments: Vec::new() }
    }

    /// Returns the value of the `structure` column.
    pub fn format_structure_names(&self) -> Option<String> {
        self.entry.structures.iter().map(ToString::to_string).reduce(|names, name| format!("{names},{name}"))
    }

    /// Confines an `error` in reading the entry's inputs to the entry, unless it is due to an outage.
    pub fn classify_fetch_error(&self, context: &PipelineContext, error: Error) -> Error {
        let error = error.confine_to_entry(ErrorKind::Fetch);
        match context.locate_map(&self.entry.map) {
            Ok(map) => context.outages.attribute_fetch_error(&context.archive, &map, error),
            Err(_) => error,
        }
    }

    /// Converts the result of the stages to an outcome. Returns `None` if cancellation interrupted the attempt.
    pub fn finish(mut self, context: &PipelineContext, result: Result<Completion>) -> Option<Outcome> {
        self.row.finished_at = Utc::now();
        Some(match result {
            Ok(Completion::Screened(record)) => self.finish_screened(context, record),
            Ok(Completion::UpToDate(change)) => self.finish_up_to_date(context, change),
            Ok(Completion::Rebuilt(change, record)) => self.finish_rebuilt(change, record),
            Err(_) if context.cancellation.is_cancelled() => return None,
            Err(error) => self.finish_with_error(context, error).unwrap_or_else(Outcome::Fatal),
        })
    }

    fn finish_screened(mut self, context: &PipelineContext, mut record: Box<EntryRecord>) -> Outcome {
        if let Ok(map) = context.locate_map(&self.entry.map) {
            context.outages.record_success(&map);
        }
        let metadata_warning = self.row.warning.take();
        let warning = format_warnings(&self.row, metadata_warning);
        record.entry = store::EntryRow { status: EntryStatus::Ok, warning, ..self.row };
        Outcome::Attempted { record, amendments: Vec::new() }
    }

    fn finish_rebuilt(mut self, change: InputChange, mut record: Box<EntryRecord>) -> Outcome {
        self.take_amendments(change).iter().for_each(|amendment| amendment.apply_to(&mut record.entry));
        update_warnings(&mut record.entry);
        Outcome::Rebuilt(record)
    }

    fn finish_up_to_date(mut self, context: &PipelineContext, change: InputChange) -> Outcome {
        let (amendments, id) = (self.take_amendments(change), self.row.id);
        let needs_models = self.stored.is_some_and(|stored| !stored.summary.detections.is_empty())
            && (change == InputChange::Renamed || context.files.lacks_models(&id));
        Outcome::Unchanged { id, amendments, entry: needs_models.then(|| self.entry.into()) }
    }

    /// Returns the changes to the stored row of an entry that is up to date.
    fn take_amendments(&mut self, change: InputChange) -> Vec<Amendment> {
        let stored = self.stored.as_ref().expect("an up-to-date entry has a stored row");
        let mut amendments = std::mem::take(&mut self.amendments);
        let metadata = EntryMetadata::take_from(&mut self.row);
        if !self.has_inferior_metadata && metadata.compute_digest() != stored.metadata_digest {
            amendments.push(Amendment::SetMetadata(metadata.into()));
        }
        if stored.has_failed() {
            amendments.push(Amendment::ClearFailure);
        }
        if change == InputChange::Renamed {
            let (map, fingerprint) = (self.row.map.clone(), self.row.fingerprint.clone());
            amendments.push(Amendment::SetInputNames { map, structure: self.format_structure_names(), fingerprint });
        }
        amendments
    }

    fn finish_with_error(self, context: &PipelineContext, error: Error) -> Result<Outcome> {
        let Some(cause) = error.kind().get_cause() else { return Err(error) };
        let last_attempt = self.stored.as_ref().and_then(|stored| stored.last_attempt.as_ref());
        let failure_count = last_attempt.map_or(0, |last| last.failure_count);
        let (status, attempts) = match error.kind() {
            ErrorKind::Skipped(_) => (EntryStatus::Skipped, 0),
            kind if kind.get_scope() == ErrorScope::Environment => {
                context.outages.record_failure(&context.locate_map(&self.entry.map)?, &error);
                (EntryStatus::Failed, failure_count)
            }
            _ => (EntryStatus::Failed, failure_count + 1),
        };
        let (error, cause) = (Some(error.to_string()), Some(cause.to_owned()));
        let row = store::EntryRow { status, error, cause, attempts, ..self.row };

        let mut amendments = Vec::new();
        if let Some(stored) = self.stored {
            // This mirrors the store's precedence rule. A surviving result retains the manifest columns of its own input.
            let says_nothing_about_map = status == EntryStatus::Failed || row.fingerprint == EXCLUDED_FINGERPRINT;
            if !(says_nothing_about_map && is_same_location(&stored.map, &row.map)) {
                context.files.remove_entry_files(&row.id)?;
            } else if row.emdb_id.is_some() && !self.has_inferior_metadata && row.metadata.updated != stored.updated {
                amendments.push(Amendment::SetArchiveMetadata(row.metadata.clone().into()));
            }
        }
        Ok(Outcome::Attempted { record: EntryRecord { entry: row, ..EntryRecord::default() }.into(), amendments })
    }
}
