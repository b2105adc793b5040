//! Changes, superseded results, comparison, rollback and curation, on synthetic results.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use crai_batch::geometry::Kind::{Fv, Vhh};
use crai_batch::pipeline::history::record_changes;
use crai_batch::schema::history::{RunCommand, RunCounts, RunRow};
use crai_batch::store::*;
use serde_json::{Value, json};

use crate::common::{crai_batch, oracle};
use crate::report::{evaluate_in_browser, evaluate_page};
use crate::sample::{add_truth, create_screened_record, create_unscreened_record, open_store};

/// Runs a command in `directory`, asserts its exit status, and returns its standard output and standard error.
fn run_command(directory: &Path, arguments: &[&str], expected_status: i32) -> [String; 2] {
    let output = crai_batch().current_dir(directory).args(arguments).output().unwrap();
    let texts = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(expected_status), "{texts:?}");
    texts
}

fn list_changes(store: &ResultStore) -> Vec<String> {
    let changes = store.read_snapshot(|snapshot| snapshot.read_changes()).unwrap().into_iter();
    let format_trigger =
        |row: &crai_batch::schema::history::ChangeRow| row.trigger.map_or("-", |trigger| trigger.name());
    let mut lines: Vec<_> =
        changes.map(|row| format!("{}: {} ({})", row.id, row.change.name(), format_trigger(&row))).collect();
    lines.sort();
    lines
}

fn shift_detection(mut record: EntryRecord, index: usize, distance: f64) -> EntryRecord {
    record.candidates[index].detection.pose.translation.y += distance;
    record
}

/// Writes `results` with four entries, and then screens three of them with a second model.
fn write_upgraded_results(directory: &Path) -> ResultStore {
    let (store, mut writer) = open_store(&directory.join("results"));
    record_changes(&store).unwrap();
    let create_record = |id, candidates: &[_]| add_truth(create_screened_record(id, 3.0, candidates), "1abc", &[Fv]);
    let records = ["a", "b", "c", "d"].map(|id| create_record(id, &[(Fv, if id == "b" { 0.4 } else { 0.9 })]));
    writer.commit_records(records.into()).unwrap();
    record_changes(&store).unwrap();

    let config = RunConfig::new("second", "4567", &BTreeMap::from([("min_level".to_owned(), 0.25)])).unwrap();
    let mut writer = store.create_writer::<BTreeMap<String, f64>>(&config, &[], ConflictPolicy::Replace).unwrap();
    let moved = shift_detection(create_record("c", &[(Fv, 0.9)]), 0, 4.0);
    writer.commit_records(vec![create_record("a", &[(Fv, 0.3)]), create_record("b", &[(Fv, 0.8)]), moved]).unwrap();
    store.compact_tables().unwrap();
    record_changes(&store).unwrap();
    store
}

#[test]
fn each_change_is_recorded_once_with_its_trigger() {
    let directory = tempfile::tempdir().unwrap();
    let (store, mut writer) = open_store(directory.path());
    let create_record = |id| create_screened_record(id, 3.0, &[(Vhh, 0.9)]);
    let ids = ["replaced", "moved", "jittered", "withdrawn", "revised", "absent"];
    writer.commit_records(ids.map(create_record).into()).unwrap();
    record_changes(&store).unwrap();
    assert_eq!(list_changes(&store), [""; 0], "the first baseline is no change");

    let mut replaced = create_screened_record("replaced", 3.0, &[]);
    replaced.entry.map_version = Some("2".into());
    let mut forced = create_record("forced");
    forced.candidates[0].detection.forced = Some(true);
    let records = vec![
        replaced,
        forced,
        shift_detection(create_record("moved"), 0, 3.0),
        shift_detection(create_record("jittered"), 0, 1.0),
        add_truth(create_record("revised"), "1abc", &[Vhh]),
        create_unscreened_record("absent", EntryStatus::Failed, "not found"),
        create_record("new"),
    ];
    writer.commit_records(records).unwrap();
    let mark_obsolete = |entry: &mut EntryRow| {
        entry.id == "withdrawn" && std::mem::replace(&mut entry.status, EntryStatus::Obsolete) == EntryStatus::Ok
    };
    store.amend_entries(mark_obsolete).unwrap();
    let [_, stderr] = run_command(directory.path(), &["compact", "."], 0);
    assert!(stderr.contains("warning: an antibody was lost with the replaced map of replaced;"), "{stderr}");
    writer.commit_records(vec![create_record("absent")]).unwrap();
    for _ in 0..2 {
        record_changes(&store).unwrap();
    }
    let expected = [
        "absent: status changed (-)",
        "absent: status changed (-)",
        "forced: new entry (first result)",
        "moved: antibody moved (-)",
        "new: antibody gained (first result)",
        "new: new entry (first result)",
        "replaced: antibody lost (map)",
        "revised: model revised (-)",
        "withdrawn: obsolete (-)",
    ];
    assert_eq!(list_changes(&store), expected);
}

#[test]
fn compare_lists_differences_of_two_models_and_of_two_directories() {
    let directory = tempfile::tempdir().unwrap();
    write_upgraded_results(directory.path());
    let expected_table = "id\tchange\tkind\tbefore\tafter\n\
        a\tantibody lost\tfv\tscore 0.90 at 10.0, 20.0, 30.0\t\n\
        b\tantibody gained\tfv\t\tscore 0.80 at 10.0, 20.0, 30.0\n\
        c\tantibody moved\tfv\tscore 0.90 at 10.0, 20.0, 30.0\tscore 0.90 at 10.0, 24.0, 30.0 (by 4.0 Å and 0°)\n";
    let [table, summary] = run_command(directory.path(), &["compare", "results"], 0);
    assert_eq!(table, expected_table);
    assert!(
        summary.starts_with("Before: model sample") && summary.contains("3 entries: 1 gained, 1 lost, 1 moved"),
        "{summary}"
    );

    assert!(
        std::process::Command::new("cp")
            .current_dir(&directory)
            .args(["-R", "results", "old"])
            .status()
            .unwrap()
            .success()
    );
    run_command(directory.path(), &["rollback", "old"], 0);
    let [table, summary] = run_command(directory.path(), &["compare", "old", "results"], 0);
    assert!(table == expected_table && summary.contains("Compared 4 entries"), "{table}{summary}");
    assert!(
        run_command(directory.path(), &["compare", "results", "--setup", "x"], 1)[1]
            .contains("is x, expected one of [")
    );
}

#[test]
fn rollback_restores_rows_and_can_be_undone() {
    let directory = tempfile::tempdir().unwrap();
    let store = write_upgraded_results(directory.path());
    let read_state = || {
        let detections = store.read_snapshot(|snapshot| snapshot.read_details::<DetectionRow>()).unwrap();
        let mut positions: Vec<_> =
            detections.iter().map(|row| format!("{} {}", row.id, row.row.pose.translation.y)).collect();
        positions.sort();
        (store.read_config().unwrap().unwrap().model_name, positions.join(", "))
    };
    assert!(run_command(directory.path(), &["rollback", "results"], 0)[1].contains("restored 3 results"));
    assert_eq!(read_state(), ("sample".into(), "a 20, c 20, d 20".into()));
    assert_eq!(store.read_snapshot(|snapshot| snapshot.read_details::<PictureRow>()).unwrap().len(), 3);
    run_command(directory.path(), &["rollback", "results"], 0);
    assert_eq!(read_state(), ("second".into(), "b 20, c 24, d 20".into()));

    // A result for an earlier version of the map is not restored.
    store.amend_entries(|entry| entry.id == "a" && entry.map_version.replace("2".into()).is_none()).unwrap();
    assert!(run_command(directory.path(), &["rollback", "results"], 0)[1].contains("restored 2 results"));
    assert_eq!(read_state().1, "c 20, d 20");
}

#[test]
fn curation_follows_poses_through_rescreening() {
    let directory = tempfile::tempdir().unwrap();
    let (store, mut writer) = open_store(directory.path());
    let record = create_screened_record("=a", 3.0, &[(Fv, 0.9), (Vhh, 0.8)]);
    writer.commit_records(vec![record.clone()]).unwrap();
    let import = |text: &str, expected_status| {
        fs::write(directory.path().join("verdicts.csv"), text).unwrap();
        run_command(directory.path(), &["curate", ".", "verdicts.csv"], expected_status)[1].clone()
    };
    let list_verdicts = || -> Vec<_> {
        record_changes(&store).unwrap();
        let rows = store.read_snapshot(|snapshot| snapshot.read_curation()).unwrap().into_iter();
        rows.map(|row| (row.rank, row.verdict.unwrap().name(), row.note)).collect()
    };
    import(
        "\u{feff}ID,kind,x,y,z,rank,verdict,note\r\n'=a,fv,10,20,30,,Confirmed,\"clear, Å\"\r\n=a,,,,,2,rejected,\r\n",
        0,
    );
    let note = Some("clear, Å".to_owned());
    assert_eq!(list_verdicts(), [(Some(1), "confirmed", note.clone()), (Some(2), "rejected", None)]);
    for (text, message) in [
        ("=a,1,\n=a,3,confirmed", "line 3: =a has no detection of rank 3"),
        ("=a,1,maybe", "is maybe"),
        ("b,1,confirmed", "no entry with a detection has the id b"),
        ("=a,1,confirmed,clear", "more cells than the header"),
    ] {
        assert!(import(&format!("id,rank,verdict\n{text}"), 1).contains(message), "{message}");
    }

    // The Fv gets another rank and a slightly different pose, and the VHH is lost, and then found again.
    let mut rescreened = shift_detection(record.clone(), 0, 1.5);
    (rescreened.candidates[0].detection.rank, rescreened.candidates[1].accepted) = (3, false);
    writer.commit_records(vec![rescreened]).unwrap();
    assert_eq!(list_verdicts(), [(Some(3), "confirmed", note), (None, "rejected", None)]);
    writer.commit_records(vec![record]).unwrap();
    import("id,rank,verdict\n=a,1,\n", 0);
    assert_eq!(list_verdicts(), [(Some(2), "rejected", None)]);
}

#[test]
fn curate_reads_files_as_spreadsheets_save_them() {
    let directory = tempfile::tempdir().unwrap();
    let (store, mut writer) = open_store(directory.path());
    writer.commit_records(vec![create_screened_record("EMD-0057", 3.0, &[(Fv, 0.9)])]).unwrap();
    let import = |bytes: &[u8], expected_status| {
        fs::write(directory.path().join("verdicts.csv"), bytes).unwrap();
        let [_, stderr] = run_command(directory.path(), &["curate", ".", "verdicts.csv"], expected_status);
        (stderr, store.read_snapshot(|snapshot| snapshot.read_curation()).unwrap().remove(0).note.unwrap())
    };
    let semicolons = "id;kind;x;y;z;verdict;note\r\nemd-57;Fv;10,5;20;30;confirmed;\"a;\nb\"\r\n;;;;;;\r\n";
    assert_eq!(import(semicolons.as_bytes(), 0).1, "a;\nb");
    let utf_16 = "\u{feff}id\trank\tverdict\tnote\nEMD-0057\t1\t\t3 Å\n".encode_utf16().flat_map(u16::to_le_bytes);
    assert_eq!(import(&utf_16.collect::<Vec<_>>(), 0).1, "3 Å");
    let (stderr, note) = import(b"id,rank,verdict,note\nEMD-0057,1,,4 \xc5\n", 1);
    assert!(stderr.contains("not UTF-8") && note == "3 Å", "{stderr}");
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn report_exports_verdicts_that_curate_imports() {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path();
    open_store(root).1.commit_records(vec![create_screened_record("=a, b", 3.0, &[(Fv, 0.9), (Vhh, 0.8)])]).unwrap();
    run_command(root, &["report", "."], 0);
    let steps = r#"(click(".entry", "=a"), enterValue("figure select", "confirmed"), enterValue("figure input", '-"x"'),
        click("button", "Export 1 verdict"), downloads[0])"#;
    fs::write(root.join("verdicts.csv"), evaluate_in_browser(root, steps).as_str().unwrap()).unwrap();
    run_command(root, &["curate", ".", "verdicts.csv"], 0);
    run_command(root, &["report", "."], 0);
    let steps = r#"[getTexts(".entry .tag"), (click(".entry", "=a"), selectAll("figure select, figure input").map((node) => node.value))]"#;
    assert_eq!(evaluate_in_browser(root, steps), json!([["ok", "confirmed"], ["confirmed", "-\"x\"", "", ""]]));
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn comparison_page_shows_differences_and_both_metrics() {
    let directory = tempfile::tempdir().unwrap();
    write_upgraded_results(directory.path());
    run_command(directory.path(), &["compare", "results", "-o", "page.html"], 0);
    let steps = r##"[getTexts("#changes td:first-child"), getTexts("#benchmark .ours").map((row) => row.split(" ").slice(0, 7).join(" "))]"##;
    let metrics = ["Before 3 66.7 80.0 100.0 66.7 0.50", "After 3 66.7 80.0 100.0 66.7 2.00"];
    assert_eq!(evaluate_page(&directory.path().join("page.html"), "", steps), json!([["a", "b", "c"], metrics]));
}

/// Stores a finished sweep that started `age_hours` ago.
fn add_sweep(store: &ResultStore, age_hours: i64, shard: &str, error: Option<&str>) {
    store.add_run(&create_sweep_row(age_hours, shard, error)).unwrap();
}

fn create_sweep_row(age_hours: i64, shard: &str, error: Option<&str>) -> RunRow {
    let started_at = chrono::Utc::now() - chrono::TimeDelta::hours(age_hours);
    RunRow {
        run_id: format!("{age_hours}-{}", shard.replace('/', "-")),
        command: RunCommand::Sweep,
        shard: shard.into(),
        release: "1".into(),
        model: "sample".into(),
        setup: String::new(),
        started_at,
        finished_at: Some(started_at),
        exit_status: Some(error.map_or(0, |_| 1)),
        error: error.map(str::to_owned),
        counts: RunCounts { backlog: Some(2), ..RunCounts::default() },
    }
}

#[test]
fn unfinished_sweep_is_overdue_only_without_recent_results() {
    let directory = tempfile::tempdir().unwrap();
    let (store, mut writer) = open_store(directory.path());
    let run = RunRow { finished_at: None, exit_status: None, ..create_sweep_row(100, "1/1", None) };
    store.add_run(&run).unwrap();
    writer.set_run_id(&run.run_id);
    for (id, age_hours, expected_status, expected_backlog) in [("a", 90, 3, 1), ("b", 1, 0, 0)] {
        let mut record = create_screened_record(id, 3.0, &[]);
        record.entry.finished_at = chrono::Utc::now() - chrono::TimeDelta::hours(age_hours);
        writer.commit_records(vec![record]).unwrap();
        let [json, _] = run_command(directory.path(), &["status", ".", "--json"], expected_status);
        let status: Value = serde_json::from_str(&json).unwrap();
        assert!(status["backlog"] == expected_backlog && status["last_successful_sweep"].is_null(), "{status}");
    }
}

#[test]
fn status_fails_for_overdue_shard_and_for_stuck_entries() {
    let directory = tempfile::tempdir().unwrap();
    let store = write_upgraded_results(directory.path());
    let read_status = |options: &[&str], expected_status| -> Value {
        let arguments = [&["status", "results", "--json"], options].concat();
        serde_json::from_str(&run_command(directory.path(), &arguments, expected_status)[0]).unwrap()
    };
    assert_eq!(read_status(&[], 0)["outdated"], 1);
    assert_eq!(read_status(&["--max-age=24"], 3)["overdue"], true);
    add_sweep(&store, 100, "1/1", None);
    add_sweep(&store, 3, "1/2", None);
    add_sweep(&store, 2, "2/2", Some("host unavailable"));
    let status = read_status(&[], 3);
    assert_eq!((&status["backlog"], &status["last_error"]), (&json!(4), &json!("host unavailable")));
    add_sweep(&store, 1, "2/2", None);
    read_status(&[], 0);
    read_status(&["--max-age=2"], 3);

    let config = store.read_config().unwrap().unwrap();
    let mut writer = store.create_writer::<BTreeMap<String, f64>>(&config, &[], ConflictPolicy::Refuse).unwrap();
    let mut failure = create_unscreened_record("e", EntryStatus::Failed, "bad map file");
    failure.entry.attempts = 5;
    writer.commit_records(vec![failure]).unwrap();
    let status = read_status(&[], 3);
    assert_eq!((&status["stuck"], &status["failures"]), (&json!(["e"]), &json!({"bad map file": 1})));
    read_status(&["--max-stuck=1"], 0);
    assert!(run_command(directory.path(), &["status", "results"], 3)[0].contains("Stuck:                   e ("));
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn report_opens_with_changes_of_latest_run() {
    let directory = tempfile::tempdir().unwrap();
    let store = write_upgraded_results(directory.path());
    add_sweep(&store, 24, "1/1", None);
    add_sweep(&store, 0, "1/1", None);
    store
        .amend_entries(|entry| {
            entry.id == "d" && std::mem::replace(&mut entry.status, EntryStatus::Obsolete) == EntryStatus::Ok
        })
        .unwrap();
    run_command(directory.path(), &["report", "results"], 0);
    let steps = r##"[getTexts("h2")[0], getTexts("#changes tbody tr"), selectAll("#changes td a")[0].hash]"##;
    let expected = json!(["Changes since the previous run", ["d obsolete ok obsolete"], "#entry=d"]);
    assert_eq!(evaluate_in_browser(store.get_root(), steps), expected);
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn documented_history_queries_return_expected_rows() {
    let directory = tempfile::tempdir().unwrap();
    add_sweep(&write_upgraded_results(directory.path()), 1, "1/1", Some("host unavailable"));
    fs::write(directory.path().join("verdicts.csv"), "id,rank,verdict\nb,1,rejected\nc,1,confirmed\n").unwrap();
    run_command(directory.path(), &["curate", "results", "verdicts.csv"], 0);
    let page = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/queries-history.md");
    let results: Value = serde_json::from_str(&oracle("run_queries.py", &[&page, directory.path()])).unwrap();
    let expected = json!({
        "Antibodies that are new this week": ["a fv first result", "c fv first result", "d fv first result"],
        "Lost antibodies with their earlier detections": ["a setup fv 0.9 10 20 30"],
        "Runs that did not succeed": ["1-1-1 sweep 1 host unavailable"],
        "Detections that no curator has rejected": ["c 1 fv confirmed", "d 1 fv None"],
    });
    assert_eq!(results, expected);
}
