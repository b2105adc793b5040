//! Comparison of EMDB's listing with the stored rows, to find new, changed and obsolete entries.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};

use chrono::{Days, NaiveDate, Utc};

use super::mirror::{MirrorChange, inspect_mirror};
use super::revision::find_revised_entries;
use super::shard::Shard;
use super::stored::{EntryIndex, ListedEntry, PlannedEntry, StoredEntry};
use crate::archive::{Archive, EmdbMetadata, Listing, Location};
use crate::error::{Error, ErrorKind, SkipReason};
use crate::pipeline::request::FittedModels;
use crate::schema::ids::EmdbId;
use crate::schema::input::{InputEntry, Source};
use crate::schema::rows::EXCLUDED_FINGERPRINT;
use crate::store::EntryStatus;

/// The longest time by which a mirror or the search index is assumed to lag behind a release.
const MAX_MIRROR_LAG: Days = Days::new(14);
/// The period during which missing metadata or a missing fitted model is requested again.
const INCOMPLETE_RETRY_PERIOD: Days = Days::new(30);
/// A listing is considered truncated if the stored entries that it lacks exceed both of these limits.
const MAX_MISSING_COUNT: usize = 50;
const MAX_MISSING_FRACTION: f64 = 0.02;
/// The largest number of maps that are requested to distinguish a missing map from an outage.
const MAX_PROBE_COUNT: usize = 8;

type ListedEntries = BTreeMap<EmdbId, EmdbMetadata>;

/// The parameters of a sweep.
#[derive(Clone, Copy, Debug)]
pub struct SweepOptions {
    /// The earliest release or update date of the entries to screen.
    pub since: Option<NaiveDate>,
    /// The largest number of entries to screen.
    pub limit: Option<usize>,
    /// The number of consecutive failures after which an entry is not retried until EMDB updates it.
    pub max_attempts: u32,
    /// Entries with a worse reported resolution are skipped without a download.
    pub max_resolution_angstrom: f64,
    /// Whether the checksums in the holdings file identify and verify maps.
    pub use_checksums: bool,
}

impl Default for SweepOptions {
    fn default() -> SweepOptions {
        SweepOptions { since: None, limit: None, max_attempts: 5, max_resolution_angstrom: 20.0, use_checksums: true }
    }
}

/// Why an entry is due, in order of priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DueReason {
    /// The entry is not stored.
    New,
    /// The update date, the map, the header or a fitted model has changed. The map is downloaded only if it has changed.
    Updated,
    /// The result is from an earlier setup, or a rescreen was requested.
    Rescreen,
    /// The last attempt failed.
    Retry,
    /// The entry may have changed, or its metadata or fitted model was unavailable.
    Check,
}

/// What a sweep would do with an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SweepAction {
    /// The entry enters the stages.
    Screen(DueReason),
    /// The entry is skipped without a download.
    Skip(SkipReason),
    /// The entry is marked as obsolete.
    MarkObsolete,
}

/// The number of entries in each category of a sweep's plan.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct SweepCounts {
    /// Released entries in the listing, over all shards.
    pub listed_count: usize,
    /// Entries that enter the stages.
    pub due_count: usize,
    /// Entries whose stored result is up to date.
    pub up_to_date_count: usize,
    /// Entries that have reached [`SweepOptions::max_attempts`].
    pub retry_exhausted_count: usize,
    /// Due entries that [`SweepOptions::since`] or [`SweepOptions::limit`] excludes.
    pub deferred_count: usize,
}

pub struct SweepPlan {
    pub due_entries: Vec<(DueReason, PlannedEntry)>,
    /// Sorted.
    pub obsolete_ids: Vec<String>,
    /// The ids and checksums of up-to-date entries that were stored without a checksum.
    pub new_checksums: Vec<(String, String)>,
    /// Listed maps that a working archive is expected to serve.
    pub probe_maps: Vec<Location>,
    pub counts: SweepCounts,
}

impl SweepPlan {
    pub fn list_actions(&self) -> Vec<(String, SweepAction)> {
        let due = self.due_entries.iter().map(|(reason, planned)| {
            let exclusion = planned.listed.as_ref().and_then(|listed| find_exclusion(&listed.metadata, listed));
            let action = match exclusion.map(|error| error.kind()) {
                Some(ErrorKind::Skipped(skip_reason)) => SweepAction::Skip(skip_reason),
                _ => SweepAction::Screen(*reason),
            };
            (planned.entry.id.clone(), action)
        });
        due.chain(self.obsolete_ids.iter().map(|id| (id.clone(), SweepAction::MarkObsolete))).collect()
    }
}

/// Returns the error of kind [`ErrorKind::Skipped`] if the sweep does not download `listed`, given its `metadata`.
pub fn find_exclusion(metadata: &EmdbMetadata, listed: &ListedEntry) -> Option<Error> {
    if metadata.method.as_deref().is_some_and(|method| method.eq_ignore_ascii_case("tomography")) {
        return Some(Error::new(ErrorKind::Skipped(SkipReason::Tomogram), "a tomogram, not an averaged map"));
    }
    let limit = listed.max_resolution_angstrom;
    let resolution = metadata.resolution.filter(|&resolution| resolution > limit)?;
    let message = format!("its resolution of {resolution} Å is worse than {limit} Å");
    Some(Error::new(ErrorKind::Skipped(SkipReason::LowResolution), message))
}

/// Returns the update date to store. While a mirror's header lags behind the listing, its map may lag too, so the
/// header's date is stored and the entry stays due.
pub fn select_update_date(header: &EmdbMetadata, listed: Option<&EmdbMetadata>) -> Option<NaiveDate> {
    match (header.updated, listed.and_then(|listed| listed.updated)) {
        (Some(header), Some(listed)) if header < listed && listed + MAX_MIRROR_LAG > get_today() => Some(header),
        (header, listed) => listed.or(header),
    }
}

fn get_today() -> NaiveDate {
    Utc::now().date_naive()
}

/// With `rescreen`, entries that have a result come first, so that a limited sample can be compared with its results.
pub fn plan_sweep(
    archive: &Archive,
    mut listing: Listing,
    index: &EntryIndex,
    options: &SweepOptions,
    shard: Shard,
    fitted_models: FittedModels,
    rescreen: bool,
) -> SweepPlan {
    let mirror_changes = match archive.config().emdb_root {
        Location::File(_) => inspect_mirror(archive, &mut listing, index, shard),
        Location::Url(_) => {
            if listing.entries.values().all(|listed| listed.updated.is_none()) {
                log::warn!("the listing has no update dates, so changes to stored entries are not detected");
            }
            HashMap::new()
        }
    };
    let mut listing = listing.entries;
    let obsolete_ids = find_obsolete_ids(archive, &listing, index, shard);
    listing.retain(|_, listed| !listed.is_obsolete());
    let mut counts = SweepCounts { listed_count: listing.len(), ..SweepCounts::default() };
    let probe_maps = select_probe_maps(archive, &listing);
    let revised_ids =
        if fitted_models == FittedModels::Fetch { find_revised_entries(archive, index) } else { HashSet::new() };

    let (mut due_entries, mut new_checksums) = (Vec::new(), Vec::new());
    for (id, mut metadata) in listing {
        let name = id.to_string();
        if !shard.contains_id(&name) {
            continue;
        }
        metadata.map_md5 = metadata.map_md5.filter(|_| options.use_checksums);
        let stored = index.get(&name);
        let change = stored.and_then(|stored| find_change(&metadata, stored, mirror_changes.get(&id), options));
        let has_revised_model = revised_ids.contains(&*name);
        // A failed refresh is an ordinary retry, which the attempt limit ends.
        let is_revision_due = has_revised_model && stored.is_some_and(has_read_map);
        let change = if is_revision_due { Some(DueReason::Updated) } else { change };
        let Some(reason) = find_due_reason(stored, change, options, &mut counts) else {
            let lacks_checksum = stored.is_some_and(|stored| stored.map_md5.is_none() && has_read_map(stored));
            new_checksums.extend(metadata.map_md5.filter(|_| lacks_checksum).map(|md5| (name, md5)));
            continue;
        };
        let mut stored = stored.cloned().map(Box::new);
        if let Some(last) = stored.as_mut().and_then(|stored| stored.last_attempt.as_mut())
            && last.failure_count >= options.max_attempts
        {
            last.failure_count = 0;
        }
        let entry = InputEntry::new(name, Source::Archive(id));
        let listed = ListedEntry {
            metadata,
            max_resolution_angstrom: options.max_resolution_angstrom,
            has_revised_model,
            stored_record: None,
        };
        due_entries.push((reason, PlannedEntry { entry, stored, listed: Some(Box::new(listed)), rebuild: None }));
    }

    let unrestricted_count = due_entries.len();
    if let Some(since) = options.since {
        retain_since(&mut due_entries, since);
    }
    // Newest first, because a first sweep takes days and recent entries are of most interest.
    due_entries.reverse();
    let get_release_date = |planned: &PlannedEntry| planned.listed.as_ref().and_then(|listed| listed.metadata.released);
    due_entries.sort_by_cached_key(|(reason, planned)| {
        let has_result = planned.stored.as_ref().is_some_and(|stored| stored.summary.status == EntryStatus::Ok);
        let is_comparable = *reason == DueReason::Rescreen && has_result;
        (!(rescreen && is_comparable), *reason, !is_comparable, Reverse(get_release_date(planned)))
    });
    due_entries.truncate(options.limit.unwrap_or(usize::MAX));
    (counts.due_count, counts.deferred_count) = (due_entries.len(), unrestricted_count - due_entries.len());
    SweepPlan { due_entries, obsolete_ids, new_checksums, probe_maps, counts }
}

/// Returns whether the last attempt read the entry's map and reached a result.
fn has_read_map(stored: &StoredEntry) -> bool {
    let inputs = stored.get_up_to_date_inputs();
    !stored.has_failed() && inputs.is_some_and(|inputs| inputs.fingerprint != EXCLUDED_FINGERPRINT)
}

/// Compares a `stored` entry with its `listed` metadata and with the sweep's resolution cut-off.
fn find_change(
    listed: &EmdbMetadata,
    stored: &StoredEntry,
    mirror_change: Option<&MirrorChange>,
    options: &SweepOptions,
) -> Option<DueReason> {
    let checksums = listed.map_md5.as_ref().zip(stored.map_md5.as_ref());
    let has_new_map = has_read_map(stored) && checksums.is_some_and(|(listed, stored)| listed != stored);
    if listed.updated > stored.updated || has_new_map || mirror_change == Some(&MirrorChange::Modified) {
        Some(DueReason::Updated)
    } else if stored.excluded_resolution.is_some_and(|resolution| resolution <= options.max_resolution_angstrom) {
        Some(DueReason::Rescreen)
    } else {
        mirror_change.map(|_| DueReason::Check)
    }
}

/// Returns why an entry is due. An entry that is not due is added to `counts`.
fn find_due_reason(
    stored: Option<&StoredEntry>,
    change: Option<DueReason>,
    options: &SweepOptions,
    counts: &mut SweepCounts,
) -> Option<DueReason> {
    let Some(stored) = stored else { return Some(DueReason::New) };
    let Some(last) = &stored.last_attempt else { return Some(DueReason::Rescreen) };
    match last.status {
        EntryStatus::Obsolete => Some(DueReason::New),
        _ if change == Some(DueReason::Updated) => change,
        EntryStatus::Failed if last.failure_count < options.max_attempts => Some(DueReason::Retry),
        EntryStatus::Failed => {
            counts.retry_exhausted_count += 1;
            None
        }
        EntryStatus::Ok
            if stored.is_incomplete && stored.finished_at.date_naive() + INCOMPLETE_RETRY_PERIOD > get_today() =>
        {
            Some(DueReason::Check)
        }
        EntryStatus::Ok | EntryStatus::Skipped => {
            counts.up_to_date_count += usize::from(change.is_none());
            change
        }
    }
}

/// Returns maps at even intervals of the listing.
fn select_probe_maps(archive: &Archive, listing: &ListedEntries) -> Vec<Location> {
    listing.keys().step_by(listing.len().div_ceil(MAX_PROBE_COUNT).max(1)).map(|id| archive.locate_map(id)).collect()
}

/// Returns the stored entries that are listed as obsolete, and the unlisted ones that EMDB confirms to be obsolete.
fn find_obsolete_ids(archive: &Archive, listing: &ListedEntries, index: &EntryIndex, shard: Shard) -> Vec<String> {
    let current =
        index.iter().filter(|(name, stored)| stored.map == **name && stored.summary.status != EntryStatus::Obsolete);
    let mut current: Vec<(EmdbId, _)> = current.filter_map(|(name, _)| Some((name.parse().ok()?, name))).collect();
    // Lookups in the listing's order hit the processor's cache.
    current.sort_unstable_by_key(|(id, _)| *id);
    let (mut missing, mut obsolete_ids) = (Vec::new(), Vec::new());
    for (id, name) in &current {
        match listing.get(id) {
            None => missing.push((id, name)),
            Some(listed) if listed.is_obsolete() && shard.contains_id(name) => obsolete_ids.push(name.to_string()),
            Some(_) => {}
        }
    }
    obsolete_ids.sort();
    if missing.len() > MAX_MISSING_COUNT.max((current.len() as f64 * MAX_MISSING_FRACTION) as usize) {
        log::warn!(
            "the listing lacks {} stored entries and is probably truncated; none is made obsolete",
            missing.len()
        );
        return obsolete_ids;
    }
    for (id, name) in missing.into_iter().filter(|(_, name)| shard.contains_id(name)) {
        match archive.is_obsolete(id) {
            Ok(true) => obsolete_ids.push(name.to_string()),
            Ok(false) => log::warn!("{id} is not in the listing, but EMDB has not withdrawn it"),
            Err(error) => log::warn!("{id} is not in the listing; its status is unknown: {error}"),
        }
    }
    obsolete_ids.sort();
    obsolete_ids
}

/// Retains the entries that were released or updated on `since` or later.
fn retain_since(due_entries: &mut Vec<(DueReason, PlannedEntry)>, since: NaiveDate) {
    let mut undated_count = 0;
    due_entries.retain(|(_, planned)| {
        let listed_date =
            planned.listed.as_ref().and_then(|listed| listed.metadata.updated.max(listed.metadata.released));
        let date = listed_date.or(planned.stored.as_ref().and_then(|stored| stored.updated));
        undated_count += usize::from(date.is_none());
        date >= Some(since)
    });
    if undated_count > 0 {
        log::warn!("entries without a date from EMDB are excluded by the start date {since}: {undated_count}");
    }
}
