//! Kills, signals, full disks and overlapping runs.

mod history;
mod outputs;
mod upgrade;

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rand::{Rng, SeedableRng, rngs::StdRng};
use rustix::process::{Pid, Signal, kill_process};

use crate::fixture::*;
use crate::local::create_demo_structure;
use crate::server::Fault;

const POLL_INTERVAL: Duration = Duration::from_millis(3);

fn spawn_command(command: &mut Command) -> Child {
    command.args(SINGLE_DETECTION_ARGS).stderr(Stdio::null()).spawn().unwrap()
}

/// Returns a mock EMDB in which every tenth entry has a structure, so that all tables have rows.
pub fn create_archive(entry_count: u32) -> MockEmdb {
    let mut emdb = MockEmdb::with_maps(1..=entry_count);
    emdb.server.put_file("/pdb/1abc.cif", create_demo_structure());
    emdb.records.values_mut().step_by(10).for_each(|record| record.model = "1abc");
    emdb.publish_records();
    emdb
}

#[track_caller]
pub fn assert_equals_uninterrupted_sweep(emdb: &MockEmdb, directory: &TestDirectory) {
    let reference = TestDirectory::new();
    emdb.records.keys().for_each(|&number| emdb.server.inject_faults(&get_map_path(number), []));
    run_and_assert_status(0, emdb.create_command(&reference, &["sweep"]).args(SINGLE_DETECTION_ARGS));
    assert_eq!(directory.read_table("detections").len(), emdb.records.len());
    assert_eq!(directory.read_results(), reference.read_results());
    let read_files = |directory: &TestDirectory| -> Vec<_> {
        let names = directory.list_file_names("results/structures").into_iter();
        names.map(|name| (fs::read(directory.get_path("results/structures").join(&name)).unwrap(), name)).collect()
    };
    assert!(read_files(directory) == read_files(&reference), "{:?}", directory.list_file_names("results/structures"));
}

#[test]
fn sweep_killed_50_times_equals_uninterrupted_sweep() {
    const ENTRY_COUNT: u32 = 12;
    let (mut emdb, directory) = (create_archive(ENTRY_COUNT), TestDirectory::new());
    let mut rng = StdRng::seed_from_u64(50);
    let (mut kill_count, mut late_kill_count) = (0, 0);
    let mut day = chrono::NaiveDate::from_ymd_opt(2021, 1, 1).unwrap();
    let list_files = || [".journal", "entries"].map(|name| directory.list_file_names(&format!("results/{name}")));
    while kill_count < 50 || late_kill_count < 10 {
        let mut files = list_files();
        let initial_parts = files[1].clone();
        let mut child = spawn_command(&mut emdb.create_command(&directory, &["sweep", "--connections=1"]));
        // Each step of a transaction changes a listing, so that kills occur before, during and after commits.
        let mut remaining_change_count = rng.random_range(1..=8);
        while remaining_change_count > 0 && child.try_wait().unwrap().is_none() {
            std::thread::sleep(POLL_INTERVAL);
            let previous_files = std::mem::replace(&mut files, list_files());
            remaining_change_count -= u32::from(files != previous_files);
        }
        child.kill().unwrap();
        let status = child.wait().unwrap();
        assert!(status.success() || status.signal().is_some(), "{status}");
        kill_count += u32::from(!status.success());
        late_kill_count += u32::from(!status.success() && list_files()[1] != initial_parts);
        // Reading every part asserts that none is truncated.
        directory.read_results();
        // Maps are updated, so that kills also occur while stored rows are replaced.
        day = day.succ_opt().unwrap();
        for number in [(); 2].map(|()| rng.random_range(1..=ENTRY_COUNT)) {
            emdb.server.put_file(&get_map_path(number), create_small_map(rng.random()));
            emdb.records.get_mut(&number).unwrap().updated = day.to_string().leak();
        }
        emdb.publish_records();
    }
    run_and_assert_status(0, emdb.create_command(&directory, &["sweep"]).args(SINGLE_DETECTION_ARGS));
    assert_equals_uninterrupted_sweep(&emdb, &directory);
}

#[test]
fn stalled_download_blocks_neither_other_entries_nor_signals() {
    for signal in [Signal::INT, Signal::TERM] {
        let (emdb, directory) = (MockEmdb::with_maps([1]), TestDirectory::new());
        emdb.server.inject_faults(&get_map_path(1), [Fault::Stall]);
        (0..3).for_each(|seed| directory.write_file(&format!("maps/{seed}.mrc"), create_small_map(seed)));
        let run = || emdb.create_command(&directory, &["run", "EMD-1", "maps", "--threads=1", "--stall-timeout=3600"]);
        let mut child = spawn_command(&mut run());
        // The local maps are screened and committed while the download is stalled, even on one thread.
        wait_until("the files' entries", || directory.count_stored_entries() == 3 && emdb.take_downloads() == [1]);
        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(signal.as_raw()));
        assert_eq!(directory.read_entries().len(), 3);
        assert_contains(&run_and_assert_status(0, &mut run()), "Screened 1 entry");
    }
}

#[test]
fn failed_write_is_reported_without_data_loss() {
    let directory = TestDirectory::new();
    directory.write_file("maps/a.mrc", create_small_map(1));
    run_and_assert_status(0, directory.create_command(&["run", "maps"]).args(SINGLE_DETECTION_ARGS));
    let read_model = || fs::read(directory.get_path("results/structures/a.mrc.cif")).unwrap();
    let previous = (directory.read_results(), read_model());
    directory.write_file("maps/a.mrc", create_small_map(2));
    // A file size limit truncates writes like a full disk, and requires no privileges.
    // The limit admits the part of `runs`, but neither a placed model nor a part of `entries`.
    let run_with_file_size_limit = |arguments: &str| {
        let script = format!("trap '' XFSZ; ulimit -f 12; exec \"$0\" run {arguments}");
        run_and_assert_status(
            1,
            Command::new("sh").current_dir(directory.get_path("")).args([
                "-c",
                &script,
                env!("CARGO_BIN_EXE_crai-batch"),
            ]),
        )
    };
    assert_contains(&run_with_file_size_limit("maps"), "cannot write results/structures/a.mrc.cif");
    directory.write_file("b.mrc", create_small_map(3));
    assert_contains(&run_with_file_size_limit("b.mrc --structures none"), "cannot write results/");
    assert!((directory.read_results(), read_model()) == previous);
    assert_contains(
        &run_and_assert_status(0, &mut directory.create_command(&["run", "maps", "b.mrc"])),
        "Screened 2 entries",
    );
}

#[test]
fn overlapping_sweeps_and_shards_store_each_row_once() {
    let (emdb, directory) = (create_archive(24), TestDirectory::new());
    let shards = ["1/1", "1/1", "1/3", "2/3", "3/3"];
    let children =
        shards.map(|shard| spawn_command(&mut emdb.create_command(&directory, &["sweep", "--shard", shard])));
    assert_eq!(children.map(|mut child| child.wait().unwrap().code()), [Some(0); 5]);
    assert_equals_uninterrupted_sweep(&emdb, &directory);
}
