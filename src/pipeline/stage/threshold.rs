//! Applies another threshold to the stored candidates, without reading any map.

use std::collections::HashMap;

use super::complex::{list_poses, save_structures};
use crate::archive::Archive;
use crate::detect::{Detector, Rejection, VerdictReason, combine_estimates, decide_verdict};
use crate::error::Result;
use crate::geometry::Kind;
use crate::pipeline::ArtifactWriter;
use crate::pipeline::amendment::update_warnings;
use crate::pipeline::plan::{Shard, restore_entry};
use crate::pipeline::settings::Settings;
use crate::schema::count::{CandidateCount, create_selector};
use crate::schema::input::InputEntry;
use crate::schema::rows::{ComplexStatus, DetectionRow, EntryRecord, EntryRow};
use crate::store::{CandidateRow, ResultStore, ResultWriter, RunConfig, Snapshot};

const MAX_RECORDS_PER_COMMIT: usize = 4096;

pub struct ThresholdUpdate<'a> {
    pub detector: &'a Detector,
    /// The directory's settings, with the new threshold.
    pub settings: &'a Settings,
    /// The command's entries. Other stored entries are updated too.
    pub entries: &'a [InputEntry],
    pub shard: Shard,
}

impl ThresholdUpdate<'_> {
    /// Updates the results whose setup differs from the directory's only in the threshold, and returns their number.
    pub fn apply_to_store(
        &self,
        store: &ResultStore,
        writer: &mut ResultWriter,
        files: &ArtifactWriter,
        archive: &Archive,
    ) -> Result<usize> {
        let config = writer.get_config().clone();
        let records = store.read_snapshot(|tables| self.read_due_records(tables, &config))?;
        let entries: HashMap<&str, &InputEntry> = self.entries.iter().map(|entry| (&*entry.id, entry)).collect();
        let (record_count, mut batch) = (records.len(), Vec::new());
        for mut record in records.into_values() {
            let entry =
                entries.get(&*record.entry.id).map_or_else(|| restore_entry(&record.entry), |&entry| entry.clone());
            let previous_poses = list_poses(&record);
            self.update_record(&mut record, entry.count.is_some())?;
            // As after screening, the files are written before the rows.
            if list_poses(&record) != previous_poses {
                // The complex has the previous detections. A later stage rebuilds it if the map can be read.
                record.entry.modeling.complex_status = Some(ComplexStatus::Outdated);
                update_warnings(&mut record.entry);
                save_structures(files, archive, &entry, &record.entry, &record, None)?;
            }
            batch.push(record);
            if batch.len() == MAX_RECORDS_PER_COMMIT {
                writer.commit_records(std::mem::take(&mut batch))?;
            }
        }
        writer.commit_records(batch)?;
        Ok(record_count)
    }

    fn read_due_records(&self, tables: &Snapshot, config: &RunConfig) -> Result<HashMap<String, EntryRecord>> {
        let compute_setup_id = |threshold| {
            RunConfig::new(&config.model_name, &config.model_digest, &Settings { threshold, ..*self.settings })
                .map(|config| config.id)
        };
        let default_setup_id = compute_setup_id(None)?;
        tables.read_records(|entry| {
            let differs_only_in_threshold = || {
                entry.setup == default_setup_id || compute_setup_id(entry.threshold).is_ok_and(|id| id == entry.setup)
            };
            entry.setup != config.id && self.shard.contains_id(&entry.id) && differs_only_in_threshold()
        })
    }

    /// `has_count` is whether the entry's manifest row has a count.
    fn update_record(&self, record: &mut EntryRecord, has_count: bool) -> Result<()> {
        let EntryRecord { entry, candidates, pictures, contacts, .. } = record;
        let (threshold, is_screened) = (self.settings.threshold.unwrap_or_default(), entry.n_fv.is_some());
        // A row without a result also records the threshold, by which a later update recognises its setup.
        entry.threshold = Some(threshold);
        if !is_screened {
            return Ok(());
        }
        // A row from an earlier release does not record its count, which is then its number of detections.
        let has_count = has_count || self.settings.count.is_some() || entry.n_forced.is_some_and(|count| count > 0);
        let accepted_count = || CandidateCount::Total(candidates.iter().filter(|row| row.accepted).count());
        let count = match entry.count.as_deref() {
            None => has_count.then(accepted_count),
            Some(text) => Some(text.parse().map(CandidateCount::Total).or_else(|_| text.parse())?),
        };
        for candidate in candidates.iter_mut() {
            let DetectionRow { score, occupancy, .. } = candidate.detection;
            let rejection = self.detector.apply_threshold(self.restore_rejection(candidate), score, threshold);
            candidate.rejection = rejection.map(|rejection| rejection.get_name().into());
            candidate.near_miss = Some(rejection.is_some() && self.detector.is_near_miss(score, occupancy));
        }
        candidates.sort_by(|a, b| {
            a.rejection.is_some().cmp(&b.rejection.is_some()).then(b.detection.score.total_cmp(&a.detection.score))
        });
        let mut select = create_selector(count);
        candidates.iter_mut().for_each(|row| row.accepted = select(row.detection.kind, row.rejection.is_none()));
        candidates.sort_by_key(|candidate| !candidate.accepted);
        let mut new_ranks = HashMap::new();
        for (index, candidate) in candidates.iter_mut().enumerate() {
            candidate.detection.forced = Some(candidate.accepted && candidate.rejection.is_some());
            new_ranks.insert(std::mem::replace(&mut candidate.detection.rank, index as u32 + 1), index as u32 + 1);
        }
        pictures.iter_mut().for_each(|picture| picture.rank = *new_ranks.get(&picture.rank).unwrap_or(&picture.rank));
        contacts.iter_mut().for_each(|contact| contact.rank = *new_ranks.get(&contact.rank).unwrap_or(&contact.rank));
        contacts.retain(|contact| candidates.iter().any(|row| row.accepted && row.detection.rank == contact.rank));
        set_candidate_counts(entry, candidates);

        let passing = || candidates.iter().filter(|candidate| candidate.rejection.is_none());
        entry.estimated_voxel_size = combine_estimates(passing().filter_map(|row| row.detection.estimated_voxel_size));
        // An earlier release did not measure the map's limitations, so its rows get no verdict.
        if entry.verdict.is_some() {
            let near_miss = (entry.n_near_miss > Some(0)).then(|| VerdictReason::NearMiss.get_name().to_owned());
            let (verdict, reason) = decide_verdict(passing().next().is_some(), near_miss, entry.limitation.clone());
            (entry.verdict, entry.verdict_reason) = (Some(verdict), reason);
        }
        Ok(())
    }

    /// Returns the stored rejection. That of a row from an earlier release follows from its fit.
    fn restore_rejection(&self, candidate: &CandidateRow) -> Option<Rejection> {
        let is_poor_fit = candidate.detection.fit_1.is_some_and(|correlation| self.detector.is_poor_fit(correlation));
        let reasons = [Rejection::LowOccupancy, Rejection::LowScore, Rejection::PoorFit, Rejection::WrongHand];
        let stored = reasons.into_iter().find(|reason| candidate.rejection.as_deref() == Some(reason.get_name()));
        stored.or(is_poor_fit.then_some(Rejection::PoorFit))
    }
}

/// Sets the columns of `entry` that count its `candidates`.
pub(super) fn set_candidate_counts(entry: &mut EntryRow, candidates: &[CandidateRow]) {
    let count_rows = |is_counted: &dyn Fn(&CandidateRow) -> bool| {
        Some(candidates.iter().filter(|candidate| is_counted(candidate)).count() as u32)
    };
    [entry.n_fv, entry.n_vhh] = [Kind::Fv, Kind::Vhh]
        .map(|kind| count_rows(&|row| row.accepted && row.rejection.is_none() && row.detection.kind == kind));
    entry.n_custom = count_rows(&|row| row.accepted && row.rejection.is_none() && !row.detection.kind.is_antibody());
    entry.n_forced = count_rows(&|row| row.detection.forced == Some(true));
    entry.n_near_miss = count_rows(&|row| row.near_miss == Some(true));
}
