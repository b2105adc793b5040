//! Which of several attempts at one entry the tables retain.

use crate::schema::redaction::is_same_location;
use crate::schema::rows::{EXCLUDED_FINGERPRINT, EntryRow, EntryStatus, RetryColumns};

/// Returns the attempt that the tables retain, with the payload that it came with.
///
/// The latest attempt wins, unless it leaves an earlier result valid. In that case the result wins, and the latest
/// attempt is recorded in its `retry_` columns. Of attempts with equal revisions, the last one wins.
pub fn select_winning_attempt<Payload>(mut attempts: Vec<(Payload, EntryRow)>) -> Option<(Payload, EntryRow)> {
    let (_, latest_entry) = attempts.iter().max_by_key(|(_, entry)| entry.get_last_attempt().revision)?;
    let (latest, failure_count) = (latest_entry.get_last_attempt(), latest_entry.attempts);
    let retry = RetryColumns {
        retry_status: Some(latest.status),
        retry_error: latest.error.map(str::to_owned),
        retry_cause: latest_entry.retry.retry_cause.clone().or_else(|| latest_entry.cause.clone()),
        retry_map_version: latest.map_version.map(str::to_owned),
        retry_fingerprint: Some(latest.fingerprint.to_owned()),
        retry_setup: Some(latest.setup.to_owned()),
        retry_revision: Some(latest.revision),
    };
    attempts.sort_by_key(|(_, entry)| entry.revision);
    let (payload, mut winner) = attempts
        .into_iter()
        .reduce(|earlier, later| if survives_attempt(&earlier.1, &later.1) { earlier } else { later })?;
    if retry.retry_revision > Some(winner.revision) {
        (winner.retry, winner.attempts) = (retry, failure_count);
    }
    Some((payload, winner))
}

/// Returns whether `earlier` is a result that stays valid after the `later` attempt. This requires that `later` is for
/// the same map and gives no verdict on its content.
fn survives_attempt(earlier: &EntryRow, later: &EntryRow) -> bool {
    let has_verdict =
        has_result(later) || (later.status == EntryStatus::Skipped && later.fingerprint != EXCLUDED_FINGERPRINT);
    has_result(earlier) && is_same_location(&earlier.map, &later.map) && !has_verdict
}

/// Returns whether `entry` is the row of a screened map.
pub fn has_result(entry: &EntryRow) -> bool {
    entry.status == EntryStatus::Ok || (entry.status == EntryStatus::Obsolete && entry.error.is_none())
}

/// Turns an entry that has lost rows in a detail table into a failure without attempts, which the next run retries.
pub fn mark_incomplete(entry: &mut EntryRow) {
    if entry.status != EntryStatus::Obsolete {
        entry.status = EntryStatus::Failed;
    }
    entry.error = Some("rows of the stored result are missing, because a part of a table was deleted".to_owned());
    entry.cause = Some("missing rows".to_owned());
    (entry.n_fv, entry.n_vhh, entry.n_forced, entry.wrong_hand, entry.detail_tables) = Default::default();
    (entry.verdict, entry.verdict_reason, entry.n_near_miss, entry.n_custom) = Default::default();
    (entry.attempts, entry.retry) = Default::default();
}
