//! Row precedence, configuration checks and error handling of the store.

mod crash_recovery;
mod migration;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use tempfile::TempDir;

use super::batch::Batch;
use super::journal::{JOURNAL_DIRECTORY, MAX_ATTEMPT_COUNT};
use super::*;
use crate::error::{ErrorKind, Result};
use crate::geometry::{Kind, Pose};
use crate::schema::codec::Columns;
use crate::schema::part;
use crate::schema::rows::{EXCLUDED_FINGERPRINT, Table};
use crate::schema::settings::CONFIG_FILE;

type Settings = BTreeMap<String, f32>;

/// Uses a memory file system if there is one, because these tests flush thousands of files.
fn create_temporary_directory() -> TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

fn open_writer(root: &Path, digest: &str, if_different: ConflictPolicy) -> Result<(ResultStore, ResultWriter)> {
    let store = ResultStore::open(root)?;
    let setup = RunConfig::new("model", digest, &Settings::new())?;
    let writer = store.create_writer::<Settings>(&setup, digest.as_bytes(), if_different)?;
    Ok((store, writer))
}

fn open_default_writer(root: &Path) -> Result<(ResultStore, ResultWriter)> {
    open_writer(root, "first", ConflictPolicy::Refuse)
}

/// Returns a result with `version` detections, whose scores equal `version`.
fn create_result(id: &str, version: u32) -> EntryRecord {
    let detection = |rank| DetectionRow {
        rank,
        kind: Kind::Fv,
        pose: Pose::identity(),
        score: version as f32,
        occupancy: 0.5,
        fit_0: None,
        fit_1: None,
        fit_2: None,
        fit_3: None,
        model_distance: None,
        model_overlap: None,
        forced: None,
        antibody: Default::default(),
        estimated_voxel_size: None,
    };
    EntryRecord {
        entry: EntryRow { id: id.into(), status: EntryStatus::Ok, n_fv: Some(version), ..EntryRow::default() },
        candidates: (1..=version)
            .map(|rank| CandidateRow { detection: detection(rank), accepted: true, rejection: None, near_miss: None })
            .collect(),
        ..EntryRecord::default()
    }
}

fn create_failure(id: &str, attempts: u32) -> EntryRecord {
    let entry = EntryRow {
        id: id.into(),
        status: EntryStatus::Failed,
        error: Some("cut".into()),
        attempts,
        ..EntryRow::default()
    };
    EntryRecord { entry, ..EntryRecord::default() }
}

/// Returns the result of `SELECT * FROM 'table/*.parquet'`. Panics if a file is truncated.
fn select_all<T: Columns>(root: &Path, table: &str) -> Vec<T> {
    let names = fs::read_dir(root.join(table)).into_iter().flatten();
    names.flat_map(|item| part::read_part(&item.unwrap().path()).unwrap().rows).collect()
}

/// Asserts that each entry has exactly the detections of its version, and formats it as `id status version attempts`.
fn summarize_rows(entries: Vec<EntryRow>, detections: Vec<Keyed<DetectionRow>>) -> Vec<String> {
    let rows_of = |entry: &EntryRow| create_result(&entry.id, entry.n_fv.unwrap_or(0)).candidates.into_iter();
    let mut expected: Vec<_> = entries.iter().flat_map(|e| rows_of(e).map(|c| (e.id.clone(), c.detection))).collect();
    let mut found: Vec<_> = detections.into_iter().map(|keyed| (keyed.id, keyed.row)).collect();
    for rows in [&mut expected, &mut found] {
        rows.sort_by_key(|(id, row)| (id.clone(), row.rank));
    }
    assert_eq!(found, expected);
    assert_eq!(entries.iter().map(|entry| &entry.id).collect::<BTreeSet<_>>().len(), entries.len(), "an id repeats");
    let line = |e: &EntryRow| format!("{} {} {} {}", e.id, e.status.name(), e.n_fv.unwrap_or(0), e.attempts);
    entries.iter().map(line).collect::<BTreeSet<_>>().into_iter().collect()
}

fn summarize_parts(root: &Path) -> Vec<String> {
    let detections: Vec<Keyed<DetectionRow>> = select_all(root, "detections");
    assert_eq!(select_all::<Keyed<CandidateRow>>(root, "candidates").len(), detections.len());
    summarize_rows(select_all(root, "entries"), detections)
}

fn summarize_snapshot(root: &Path) -> Vec<String> {
    let (entries, detections) =
        ResultStore::open(root).unwrap().read_snapshot(|t| Ok((t.read_entries()?, t.read_details()?))).unwrap();
    summarize_rows(entries, detections)
}

fn copy_directory(from: &Path, to: &Path) {
    for item in walkdir::WalkDir::new(from) {
        let item = item.unwrap();
        let target = to.join(item.path().strip_prefix(from).unwrap());
        if item.file_type().is_dir() { fs::create_dir_all(target) } else { fs::copy(item.path(), target).map(drop) }
            .unwrap();
    }
}

fn create_initial_results() -> TempDir {
    let directory = create_temporary_directory();
    let (_, mut writer) = open_default_writer(directory.path()).unwrap();
    writer.commit_records(vec![create_result("a", 1), create_result("b", 1), create_failure("c", 1)]).unwrap();
    writer.commit_records(vec![create_result("d", 1), create_result("e", 2)]).unwrap();
    directory
}

/// Replaces a result and a failure, fails over a result, adds an entry and marks one obsolete.
fn run_command(root: &Path) -> Result<()> {
    let (store, mut writer) = open_default_writer(root)?;
    writer.commit_records(vec![
        create_result("a", 3),
        create_result("c", 2),
        create_failure("d", 1),
        create_result("f", 1),
    ])?;
    store.amend_entries(|entry| {
        entry.id == "e" && std::mem::replace(&mut entry.status, EntryStatus::Obsolete) != EntryStatus::Obsolete
    })
}

const BEFORE: [&str; 5] = ["a ok 1 0", "b ok 1 0", "c failed 0 1", "d ok 1 0", "e ok 2 0"];
const COMMITTED: [&str; 6] = ["a ok 3 0", "b ok 1 0", "c ok 2 0", "d ok 1 1", "e ok 2 0", "f ok 1 0"];
const AFTER: [&str; 6] = ["a ok 3 0", "b ok 1 0", "c ok 2 0", "d ok 1 1", "e obsolete 2 0", "f ok 1 0"];

#[test]
fn result_survives_failures_for_any_compaction_order() {
    let mut excluded = create_failure("a", 0);
    (excluded.entry.status, excluded.entry.fingerprint) = (EntryStatus::Skipped, EXCLUDED_FINGERPRINT.into());
    let attempts =
        [create_failure("a", 1), create_result("a", 2), excluded, create_failure("a", 1), create_failure("a", 2)];
    for compaction_mask in 0..1 << attempts.len() {
        let directory = create_temporary_directory();
        let (store, mut writer) = open_default_writer(directory.path()).unwrap();
        for (index, record) in attempts.iter().enumerate() {
            writer.commit_records(vec![record.clone()]).unwrap();
            if compaction_mask >> index & 1 == 1 {
                store.compact_tables().unwrap();
            }
        }
        assert_eq!(summarize_snapshot(directory.path()), ["a ok 2 2"]);
        let entry = &store.read_snapshot(|snapshot| snapshot.read_entries()).unwrap()[0];
        assert_eq!(
            (&entry.error, entry.get_last_attempt().status, entry.get_last_attempt().error),
            (&None, EntryStatus::Failed, Some("cut"))
        );
    }
}

#[test]
fn new_result_clears_retry_columns() {
    let directory = create_temporary_directory();
    let (store, mut writer) = open_default_writer(directory.path()).unwrap();
    writer.commit_records(vec![create_result("a", 1), create_failure("a", 1)]).unwrap();
    writer.commit_records(vec![create_result("a", 2)]).unwrap();
    store.compact_tables().unwrap();
    assert_eq!(summarize_parts(directory.path()), ["a ok 2 0"]);
    assert_eq!(select_all::<EntryRow>(directory.path(), "entries")[0].retry, RetryColumns::default());
}

#[test]
fn result_with_future_revision_is_replaced() {
    let directory = create_temporary_directory();
    let (store, mut writer) = open_default_writer(directory.path()).unwrap();
    store.clock.observe_revision(i64::MAX / 2);
    writer.commit_records(vec![create_result("a", 1)]).unwrap();
    open_default_writer(directory.path()).unwrap().1.commit_records(vec![create_result("a", 2)]).unwrap();
    assert_eq!(summarize_snapshot(directory.path()), ["a ok 2 0"]);
}

#[test]
fn compaction_deduplicates_directory_copied_over_older_copy() {
    let (directory, backup) = (create_initial_results(), create_temporary_directory());
    copy_directory(directory.path(), backup.path());
    run_command(directory.path()).unwrap();
    copy_directory(directory.path(), backup.path());
    ResultStore::open(backup.path()).unwrap().compact_tables().unwrap();
    assert_eq!(summarize_parts(backup.path()), AFTER);
}

#[test]
fn config_change_requires_replace_and_stops_old_writers() {
    let directory = create_temporary_directory();
    let (_, mut old) = open_default_writer(directory.path()).unwrap();
    old.commit_records(vec![create_result("a", 1), create_result("b", 1)]).unwrap();
    let message = open_writer(directory.path(), "second", ConflictPolicy::Refuse).err().unwrap().to_string();
    assert!(message.contains("model model (first), not model (second)"), "{message}");

    let (store, mut new) = open_writer(directory.path(), "second", ConflictPolicy::Replace).unwrap();
    assert!(
        old.commit_records(vec![create_result("c", 1)])
            .unwrap_err()
            .to_string()
            .contains("another command has changed")
    );
    new.commit_records(vec![create_result("a", 2)]).unwrap();
    store.compact_tables().unwrap();
    assert_eq!(store.read_config().unwrap().as_ref(), Some(new.get_config()));
    for batch in Batch::list_all(directory.path()).unwrap() {
        let part = part::read_part::<EntryRow>(&directory.path().join(batch.get_part_path::<EntryRow>())).unwrap();
        let expected_config = if part.rows[0].id == "a" { new.get_config() } else { old.get_config() };
        assert_eq!((part.rows.len(), &part.rows[0].setup), (1, &expected_config.id));
        assert_eq!(&serde_json::from_str::<RunConfig>(&part.settings).unwrap(), expected_config);
    }
}

#[test]
fn missing_setting_has_default_value() {
    #[derive(Default, serde::Serialize, serde::Deserialize)]
    #[serde(default)]
    struct ExtendedSettings {
        min_level: Option<f32>,
    }
    let directory = create_temporary_directory();
    let (store, first) = open_default_writer(directory.path()).unwrap();
    let request_writer = |min_level| {
        let setup = RunConfig::new("renamed", "first", &ExtendedSettings { min_level }).unwrap();
        store.create_writer::<ExtendedSettings>(&setup, &[], ConflictPolicy::Refuse)
    };
    assert_eq!(request_writer(None).unwrap().get_config(), first.get_config());
    assert!(request_writer(Some(0.1)).err().unwrap().to_string().contains("min-level unset, not 0.1"));
}

#[test]
fn rescreen_resumes_only_unfinished_job_with_same_key() {
    let directory = create_temporary_directory();
    let (store, mut writer) = open_default_writer(directory.path()).unwrap();
    let list_due_ids = || {
        let from = store.start_rescreen("job", |_| true).unwrap();
        let entries = store.read_snapshot(|snapshot| snapshot.read_entries()).unwrap().into_iter();
        entries.filter(|entry| entry.get_last_attempt().revision < from).map(|entry| entry.id).collect::<BTreeSet<_>>()
    };
    writer.commit_records(vec![create_result("a", 1), create_result("b", 1)]).unwrap();
    assert_eq!(list_due_ids().len(), 2);
    writer.commit_records(vec![create_failure("a", 1)]).unwrap();
    assert_eq!(list_due_ids(), BTreeSet::from(["b".to_owned()]));
    writer.commit_records(vec![create_result("b", 2)]).unwrap();
    assert_eq!(list_due_ids().len(), 2);
    writer.commit_records(vec![create_result("a", 2)]).unwrap();
    let revisions = store.read_snapshot(|snapshot| snapshot.map_entries(|entry| entry.revision)).unwrap();
    let first_revision = store.start_rescreen("other job", |_| true).unwrap();
    assert!(revisions.into_iter().all(|revision| revision < first_revision));
}

#[test]
fn scores_are_stale_only_after_commit_or_amendment() {
    let directory = create_initial_results();
    let (store, mut writer) = open_default_writer(directory.path()).unwrap();
    let check_stale_and_rescore = || {
        let stale = store.has_stale_scores().unwrap();
        store.replace_scores(|_| Ok(Default::default())).unwrap();
        stale
    };
    assert!(check_stale_and_rescore());
    store.amend_entries(|_| false).unwrap();
    assert!(!check_stale_and_rescore());
    writer.commit_records(vec![create_result("z", 1)]).unwrap();
    assert!(check_stale_and_rescore());
    // File times are as coarse as the kernel's tick.
    std::thread::sleep(std::time::Duration::from_millis(20));
    store.amend_entries(|entry| entry.id == "z").unwrap();
    assert!(check_stale_and_rescore());
}

#[test]
fn open_rejects_later_format() {
    let directory = create_initial_results();
    fs::write(directory.path().join(CONFIG_FILE), r#"{"format": 3, "layout": "unknown"}"#).unwrap();
    let error = ResultStore::open(directory.path()).err().unwrap().to_string();
    assert!(error.contains("later crai-batch (format 3;") && error.contains("upgrade"), "{error}");
}

#[test]
fn corrupt_part_is_reported_without_data_loss() {
    let directory = create_initial_results();
    let path = directory.path().join(Batch::list_all(directory.path()).unwrap()[0].get_part_path::<CandidateRow>());
    fs::write(&path, b"PAR1 cut").unwrap();
    let error = run_command(directory.path()).unwrap_err().to_string();
    assert!(error.contains(&format!("{} is corrupt", path.display())), "{error}");
    assert_eq!(summarize_snapshot(directory.path()), COMMITTED);
}

#[test]
fn plan_with_path_outside_root_is_rejected() {
    let outer = create_temporary_directory();
    let (root, outside_file) = (outer.path().join("results"), outer.path().join("outside_file"));
    let (store, _) = open_default_writer(&root).unwrap();
    fs::write(&outside_file, "kept").unwrap();
    fs::create_dir(root.join(".journal/x.ready")).unwrap();
    fs::write(root.join(".journal/x.ready/plan.json"), r#"{"put": [], "remove": ["../outside_file"]}"#).unwrap();
    assert!(store.compact_tables().unwrap_err().to_string().contains("is corrupt"));
    assert!(outside_file.exists());
}

#[test]
fn skipped_attempt_or_attempt_at_other_map_replaces_result() {
    let directory = create_temporary_directory();
    let (store, mut writer) = open_default_writer(directory.path()).unwrap();
    writer.commit_records(vec![create_result("a", 1), create_result("b", 1)]).unwrap();
    let (mut skipped, mut other_map) = (create_failure("a", 0), create_failure("b", 1));
    (skipped.entry.status, other_map.entry.map) = (EntryStatus::Skipped, "other.mrc".into());
    writer.commit_records(vec![skipped, other_map]).unwrap();
    store.compact_tables().unwrap();
    assert_eq!(summarize_parts(directory.path()), ["a skipped 0 0", "b failed 0 1"]);
}

#[test]
fn entries_with_deleted_part_become_failures_without_attempts() {
    for table_name in [DetectionRow::NAME, CandidateRow::NAME] {
        let directory = create_initial_results();
        let batch_path = Batch::list_all(directory.path()).unwrap()[0].get_part_path::<EntryRow>();
        fs::remove_file(directory.path().join(table_name).join(batch_path.file_name().unwrap())).unwrap();
        let expected = ["a failed 0 0", "b failed 0 0", "c failed 0 1", "d ok 1 0", "e ok 2 0"];
        assert_eq!(summarize_snapshot(directory.path()), expected);
        ResultStore::open(directory.path()).unwrap().compact_tables().unwrap();
        assert_eq!(summarize_parts(directory.path()), expected);
    }
}

#[test]
fn reads_and_rewrites_stop_after_attempt_limit() {
    let directory = create_temporary_directory();
    let (store, _) = open_default_writer(directory.path()).unwrap();
    let mut attempt_count = 0;
    let mut commit_conflicting_rewrite = || {
        attempt_count += 1;
        store.journal.run_rewrite(|transaction| transaction.put_file("marker", &[]))
    };
    let read_error = store.journal.run_read(&mut commit_conflicting_rewrite).unwrap_err();
    let rewrite_error = store.journal.run_rewrite(|_| commit_conflicting_rewrite()).unwrap_err();
    assert!([read_error, rewrite_error].iter().all(|error| error.to_string().contains("changed during each of")));
    assert_eq!(attempt_count, 2 * MAX_ATTEMPT_COUNT);
}

#[test]
fn deleted_directory_is_reported_and_not_recreated() {
    let directory = create_temporary_directory();
    let root = directory.path().join("results");
    let (store, mut writer) = open_default_writer(&root).unwrap();
    fs::remove_dir_all(&root).unwrap();
    for result in [writer.commit_records(vec![create_result("a", 1)]), store.compact_tables()] {
        assert!(result.unwrap_err().to_string().ends_with("results was deleted during the run"));
    }
    assert!(!root.exists());
}

#[test]
fn every_table_is_readable_as_record_batches() {
    let directory = create_initial_results();
    let store = ResultStore::open(directory.path()).unwrap();
    let count_rows = |name: &&str| store.read_record_batches(name).unwrap().iter().map(RecordBatch::num_rows).sum();
    let row_counts: Vec<usize> = TABLE_NAMES.iter().map(count_rows).collect();
    assert_eq!((&row_counts[..3], row_counts.iter().sum::<usize>()), (&[5, 5, 5][..], 15));
    assert_eq!(store.read_record_batches("unknown").unwrap_err().kind(), ErrorKind::InvalidArgument);
}
