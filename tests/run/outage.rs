//! Failures of the environment: a host, the output directory, and resource limits.

use std::fs;
use std::process::{Command, Stdio};

use crate::fixture::*;
use crate::server::Fault;

const ENTRY_COUNT: u32 = 14;

#[track_caller]
fn assert_no_attempt_is_counted(directory: &TestDirectory) {
    let entries = directory.read_entries();
    assert!(entries.len() >= 8 && entries.values().all(|row| row["attempts"] == "0"), "{entries:?}");
}

#[test]
fn host_outage_stops_sweep_and_counts_as_no_attempt() {
    let (emdb, directory) = (MockEmdb::with_maps(1..=ENTRY_COUNT), TestDirectory::new());
    let arguments = ["sweep", "--quiet", "--no-fit", "--max-attempts=1", "--retries=0", "--connections=1"];
    let set_fault = |fault: Option<Fault>| {
        (1..=ENTRY_COUNT).for_each(|number| emdb.server.set_persistent_fault(&get_map_path(number), fault.clone()))
    };
    for fault in [Fault::Status(403), Fault::Status(404), Fault::Status(503), Fault::HtmlPage] {
        set_fault(Some(fault.clone()));
        let output = run_and_assert_status(1, &mut emdb.create_command(&directory, &arguments));
        assert_contains(&output, "consecutive failures");
        assert!(emdb.take_downloads().len() < ENTRY_COUNT as usize, "{fault:?} did not stop the sweep early");
        assert_no_attempt_is_counted(&directory);
    }
    set_fault(None);
    run_and_assert_status(0, &mut emdb.create_command(&directory, &arguments));
    let ok_count = directory.read_entries().values().filter(|row| row["status"] == "ok").count();
    assert_eq!(ok_count, ENTRY_COUNT as usize);
}

#[test]
fn maps_that_a_working_host_refuses_reach_the_attempt_limit() {
    let (emdb, directory) = (MockEmdb::with_maps(1..=4), TestDirectory::new());
    for (number, fault) in (1..).zip([Fault::Status(403), Fault::Status(500), Fault::HtmlPage]) {
        emdb.server.set_persistent_fault(&get_map_path(number), Some(fault));
    }
    for (exit_status, expected_downloads) in [(3, vec![1, 2, 3, 4]), (3, vec![1, 2, 3]), (0, vec![])] {
        let arguments = ["sweep", "--no-fit", "--max-attempts=2", "--retries=0"];
        run_and_assert_status(exit_status, &mut emdb.create_command(&directory, &arguments));
        assert_eq!(emdb.take_downloads(), expected_downloads);
    }
    let status = run_and_assert_status(3, &mut directory.create_command(&["status", "results", "--max-attempts=2"]));
    assert_contains(&status, "EMD-0001, EMD-0002, EMD-0003 (");
}

#[test]
fn full_cache_stops_sweep_and_counts_as_no_attempt() {
    let (emdb, directory) = (MockEmdb::with_maps(1..=ENTRY_COUNT), TestDirectory::new());
    let map = encode_mrc(&create_sphere(48, 18.0, 0), 0.7);
    (1..=ENTRY_COUNT).for_each(|number| emdb.server.put_file(&get_map_path(number), map.clone()));
    let arguments = ["sweep", "--no-fit", "--cache=cache", "--connections=1"];
    run_and_assert_status(0, emdb.create_command(&directory, &arguments).arg("--limit=0"));
    // A file size limit truncates writes like a full disk. It admits the tables, but no map.
    let mut command = Command::new("sh");
    command.current_dir(directory.get_path("")).env("NO_PROXY", "127.0.0.1");
    command.args(["-c", "ulimit -f 400; exec \"$@\"", "sh", env!("CARGO_BIN_EXE_crai-batch")]);
    let output = run_and_assert_status(1, command.args(arguments).args(emdb.get_url_arguments()));
    assert_contains(&output, "consecutive failures");
    assert_contains(&output, "cannot write to the cache cache: File too large");
    assert!(emdb.take_downloads().len() < ENTRY_COUNT as usize);
    assert_no_attempt_is_counted(&directory);
    assert_eq!(directory.list_file_names("cache/partial"), [""; 0]);
    assert!(!directory.list_file_names("cache").iter().any(|name| name.contains(".map.gz")));
    assert_contains(&run_and_assert_status(0, emdb.create_command(&directory, &arguments).arg("--limit=1")), "1 ok");
}

#[test]
fn outage_of_one_host_does_not_stop_entries_of_another() {
    let (failing, working, directory) = (MockEmdb::with_maps([]), MockEmdb::with_maps([1]), TestDirectory::new());
    failing.server.fail_all_requests(503);
    let failing_urls = (1..=ENTRY_COUNT).map(|number| format!("{}{}", failing.server.url, get_map_path(number)));
    let mut command = working.create_command(&directory, &["run", "--retries=0", "--connections=1"]);
    run_and_assert_status(1, command.args(failing_urls).arg("EMD-1"));
    assert_eq!(directory.read_entries()["EMD-0001"]["status"], "ok");
}

#[test]
fn verbose_prints_retries_and_stage_times() {
    let (emdb, directory) = (MockEmdb::with_maps([1]), TestDirectory::new());
    emdb.server.inject_faults(&get_map_path(1), [Fault::Status(503)]);
    let output = run_and_assert_status(0, &mut emdb.create_command(&directory, &["run", "EMD-1", "--verbose"]));
    assert!(output.lines().any(|line| line.starts_with("debug: ") && line.contains("503")), "{output}");
    assert_contains(&output, "debug: EMD-0001: ok; fetch ");
}

#[test]
fn deleted_output_directory_is_reported_and_next_run_succeeds() {
    let (emdb, directory) = (MockEmdb::with_maps([1]), TestDirectory::new());
    // The map arrives only after the directory has been deleted.
    emdb.server.inject_faults(&get_map_path(1), vec![Fault::Status(503); 1000]);
    let mut command = emdb.create_command(&directory, &["run", "EMD-1", "--retries=1000"]);
    let child = command.args(SINGLE_DETECTION_ARGS).stderr(Stdio::piped()).spawn().unwrap();
    wait_until("the first request for the map", || !emdb.take_downloads().is_empty());
    fs::remove_dir_all(directory.get_path("results")).unwrap();
    emdb.server.inject_faults(&get_map_path(1), []);
    let output = child.wait_with_output().unwrap();
    assert_contains(&String::from_utf8_lossy(&output.stderr), "was deleted");
    assert_eq!(output.status.code(), Some(1));
    assert_contains(&run_and_assert_status(0, &mut command), "1 ok");
}

#[test]
fn file_size_limit_gives_error_message() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_small_map(0));
    let arguments = ["-c", "ulimit -f 2; exec \"$0\" run a.mrc", env!("CARGO_BIN_EXE_crai-batch")];
    assert_contains(
        &run_and_assert_status(1, Command::new("sh").current_dir(directory.get_path("")).args(arguments)),
        "File too large",
    );
}
