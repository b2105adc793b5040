//! The `runs` and `changes` tables under kills, outages and concurrent shards.

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;

use crai_batch::structure::{Structure, StructureFormat, write_structure};

use super::spawn_command;
use crate::fixture::*;
use crate::local::create_demo_structure;
use crate::server::Fault;

#[test]
fn killed_and_concurrent_sweeps_record_each_change_once() {
    let (emdb, directory) = (MockEmdb::with_maps(1..=9), TestDirectory::new());
    emdb.server.inject_faults(&get_map_path(4), [Fault::Stall]);
    let mut child =
        spawn_command(&mut emdb.create_command(&directory, &["sweep", "--limit=6", "--stall-timeout=3600"]));
    wait_until("the other entries", || directory.count_stored_entries() == 5);
    let status = run_and_assert_status(0, &mut directory.create_command(&["status", "results"]));
    assert_contains(&status, "Backlog:                 4 entries\n");
    child.kill().unwrap();
    child.wait().unwrap();
    emdb.server.inject_faults(&get_map_path(4), []);
    let children = ["1/3", "2/3", "3/3"]
        .map(|shard| spawn_command(&mut emdb.create_command(&directory, &["sweep", "--shard", shard])));
    assert_eq!(children.map(|mut child| child.wait().unwrap().code()), [Some(0); 3]);

    let (runs, entries) = (directory.read_table("runs"), directory.read_entries());
    let exit_statuses: Vec<_> = runs.iter().map(|run| run.get("exit_status").map(String::as_str)).collect();
    assert_eq!(exit_statuses, [None, Some("0"), Some("0"), Some("0")]);
    let mut changes = directory.read_table("changes");
    changes.retain(|change| change["change"] == "new entry");
    assert_eq!((changes.len(), changes.iter().map(|change| &change["id"]).collect::<BTreeSet<_>>().len()), (9, 9));
    assert!(changes.iter().all(|change| change["run_id"] == entries[&change["id"]]["run_id"]));
    assert!(changes.iter().any(|change| change["run_id"] == runs[0]["run_id"]));
    run_and_assert_status(0, &mut directory.create_command(&["status", "results"]));
}

#[test]
fn runs_record_backlog_and_unreachable_archive() {
    let (emdb, directory) = (MockEmdb::with_maps(1..=3), TestDirectory::new());
    run_and_assert_status(0, emdb.create_command(&directory, &["sweep", "--limit=1"]).args(SINGLE_DETECTION_ARGS));
    emdb.server.fail_all_requests(403);
    run_and_assert_status(1, &mut emdb.create_command(&directory, &["sweep"]));
    let runs = directory.read_table("runs");
    assert_eq!(["n_ok", "n_backlog", "exit_status"].map(|column| runs[0][column].as_str()), ["1", "2", "0"]);
    assert_eq!((runs.len(), runs[1]["exit_status"].as_str()), (2, "1"));
    let status = run_and_assert_status(0, &mut directory.create_command(&["status", "results"]));
    assert_contains(&status, "Backlog:                 2 entries");
    assert_contains(&status, "Last run stopped:");
}

#[test]
fn rollback_after_trial_on_sample_needs_no_download() {
    let (emdb, directory) = (MockEmdb::with_maps(1..=3), TestDirectory::new());
    run_and_assert_status(0, emdb.create_command(&directory, &["sweep"]).args(SINGLE_DETECTION_ARGS));
    let read_state = || (directory.read_results(), directory.list_file_names("results/structures"));
    let expected_state = read_state();
    run_and_assert_status(
        0,
        &mut emdb.create_command(&directory, &["sweep", "--rescreen", "--limit=2", "--min-level=0.2"]),
    );
    assert_eq!(directory.read_table("superseded/detections").len(), 2);
    assert!(read_state() != expected_state);

    emdb.take_downloads();
    run_and_assert_status(0, &mut directory.create_command(&["rollback", "results"]));
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["sweep"]));
    assert_eq!((read_state(), emdb.take_downloads()), (expected_state, vec![]));
}

/// Returns the demo map with its sections in reverse order, which gives it the wrong hand.
fn create_mirrored_demo_map() -> Vec<u8> {
    let mut bytes = Vec::new();
    let file = fs::File::open(get_demo_path("demo/6zcz.mrc.gz")).unwrap();
    flate2::read::GzDecoder::new(file).read_to_end(&mut bytes).unwrap();
    let (header, body) = bytes.split_at(1024);
    let section_count = u32::from_le_bytes(header[8..12].try_into().unwrap()) as usize;
    header.iter().chain(body.chunks(body.len() / section_count).rev().flatten()).copied().collect()
}

/// Returns the demo's antibodies, with a fragment of one of them as an antigen that it touches.
fn create_demo_structure_with_antigen() -> Vec<u8> {
    let mut structure = Structure::from_bytes(&create_demo_structure()).unwrap();
    let bytes = write_structure(&structure, StructureFormat::Pdb, None);
    let lines = str::from_utf8(&bytes).unwrap().lines().filter(|line| line.starts_with("ATOM")).take(40);
    let fragment: String = lines.map(|line| format!("{} Z{}\n", &line[..20], &line[22..])).collect();
    structure.chains.extend(Structure::from_bytes(fragment.as_bytes()).unwrap().chains);
    write_structure(&structure, StructureFormat::Cif, None)
}

#[test]
fn rollback_restores_contacts_complexes_and_scripts_of_corrected_map() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_mirrored_demo_map());
    directory.write_file("a.cif", create_demo_structure_with_antigen());
    let run = |options: &[&str]| {
        let mut command = directory.create_command(&["run", "a.mrc", "--structure=a.cif", "--save-occupancy"]);
        run_and_assert_status(0, command.args(options))
    };
    let read_state = || {
        let list_paths = |name| {
            let file_names = directory.list_file_names(&format!("results/{name}")).into_iter();
            file_names.map(move |file_name| format!("results/{name}/{file_name}"))
        };
        let paths = ["structures", "complexes", "occupancy"].into_iter().flat_map(list_paths);
        let compute_checksum = |path: String| (crc32fast::hash(&fs::read(directory.get_path(&path)).unwrap()), path);
        (directory.read_results(), directory.read_table("contacts"), paths.map(compute_checksum).collect::<Vec<_>>())
    };
    let roll_back = || run_and_assert_status(0, &mut directory.create_command(&["rollback", "results"]));
    run(&[]);
    let original = read_state();
    assert_eq!(original.0["entries"][0]["wrong_hand"], "true");
    assert!(!original.1.is_empty() && original.2.len() == 5, "{:?}", (&original.1, &original.2));

    for options in [&["--threshold=1"][..], &["--rescreen", "--no-fit", "--structures=pdb"]] {
        run(options);
        let trial = read_state();
        assert_ne!(trial.2, original.2);
        for expected in [&original, &trial, &original] {
            roll_back();
            assert_eq!(&read_state(), expected, "{options:?}");
        }
    }
    assert_contains(&run(&[]), "Already up to date");
    assert_eq!(read_state(), original);
}
