//! How a sweep handles new, changed, obsolete and failing entries.

use std::io::Read;
use std::time::Duration;

use crai_batch::geometry::{Kind, Pose};
use crai_batch::store::{DetectionRow, ResultStore};
use crai_batch::structure::StructureFormat;
use crai_batch::template::write_placed_templates;
use md5::{Digest, Md5};
use serde_json::json;

use crate::fixture::*;
use crate::server::Fault;

const LATER: EmdbRecord = EmdbRecord { updated: "2021-06-02", ..RELEASED };

fn get_statuses(directory: &TestDirectory) -> Vec<String> {
    directory.read_entries().into_values().map(|row| row["status"].clone()).collect()
}

#[test]
fn second_sweep_downloads_only_changed_maps() {
    let (mut emdb, directory) = (MockEmdb::with_maps(1..=4), TestDirectory::new());
    run_and_assert_status(0, emdb.create_command(&directory, &["sweep"]).args(SINGLE_DETECTION_ARGS));
    assert_eq!(emdb.take_downloads(), [1, 2, 3, 4]);
    let before = directory.read_results();

    emdb.server.put_file(&get_map_path(2), create_small_map(20));
    emdb.set_record(2, LATER);
    emdb.set_record(3, EmdbRecord { title: "Renamed", ..LATER });
    emdb.server.put_file(&get_map_path(12345), create_small_map(5));
    emdb.set_record(12345, LATER);
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["sweep"]));
    assert_eq!(emdb.take_downloads(), [2, 12345]);
    assert_eq!(directory.read_entries()["EMD-0003"]["title"], "Renamed");
    let is_unchanged = |row: &&Row| before["detections"].contains(row);
    let unchanged_ids: Vec<_> =
        directory.read_results()["detections"].iter().filter(is_unchanged).map(|row| row["id"].clone()).collect();
    assert_eq!(unchanged_ids, ["EMD-0001", "EMD-0003", "EMD-0004"]);

    run_and_assert_status(0, &mut emdb.create_command(&directory, &["sweep"]));
    assert_eq!(emdb.server.take_requests().len(), 2, "nothing but the two listings");
}

/// Serves a holdings file with the dates of the records, and the checksums of the small maps with `seeds`.
fn publish_holdings(emdb: &MockEmdb, seeds: &[u64]) {
    publish_checksums(emdb, seeds.iter().copied().map(create_small_map));
}

fn publish_checksums(emdb: &MockEmdb, contents: impl IntoIterator<Item = Vec<u8>>) {
    let format_holding = |((number, record), content): ((&u32, &EmdbRecord), Vec<u8>)| {
        let md5 = format!("{:032X}", u128::from_be_bytes(Md5::digest(content).into()));
        let map = json!([{"file_name": "map", "last_update": record.updated, "md5_checksum": md5}]);
        (format!("EMD-{number:04}"), json!({"entry_last_update": record.updated, "headers": [], "map": map}))
    };
    let holdings: serde_json::Map<_, _> = emdb.records.iter().zip(contents).map(format_holding).collect();
    emdb.server.put_file(HOLDINGS_PATH, serde_json::to_vec(&holdings).unwrap());
}

fn run_sweep(emdb: &MockEmdb, directory: &TestDirectory, expected_status: i32, arguments: &[&str]) -> String {
    run_and_assert_status(expected_status, emdb.create_command(directory, &["sweep"]).args(arguments))
}

#[test]
fn holdings_file_provides_dates_while_search_api_is_down() {
    let (mut emdb, directory) = (MockEmdb::with_maps(1..=3), TestDirectory::new());
    emdb.set_record(2, LATER);
    publish_holdings(&emdb, &[1, 2, 3]);
    emdb.server.remove_file(SEARCH_PATH);
    assert_contains(&run_sweep(&emdb, &directory, 0, &["--since=2021-01-01"]), "warning: listing EMDB without");
    assert_eq!(emdb.take_downloads(), [2]);
}

#[test]
fn checksum_decides_whether_map_has_changed() {
    let (mut emdb, directory) = (MockEmdb::with_maps(1..=3), TestDirectory::new());
    // The first results have no checksums, like those of release 0.2.0. The second sweep adds them without requests.
    run_sweep(&emdb, &directory, 0, &[]);
    publish_holdings(&emdb, &[1, 2, 3]);
    emdb.server.take_requests();
    run_sweep(&emdb, &directory, 0, &[]);
    assert_eq!(emdb.server.take_requests().len(), 2);

    // Map 1 gets a new date and loses its ETag. Map 2 is replaced without a new date.
    emdb.server.omit_etags();
    emdb.server.put_file(&get_map_path(1), create_small_map(1));
    emdb.server.put_file(&get_map_path(2), create_small_map(20));
    emdb.set_record(1, LATER);
    publish_holdings(&emdb, &[1, 20, 3]);
    for expected_downloads in [vec![2], vec![]] {
        run_sweep(&emdb, &directory, 0, &[]);
        assert_eq!(emdb.take_downloads(), expected_downloads);
    }
    emdb.set_record(2, LATER);
    publish_holdings(&emdb, &[1, 20, 3]);
    run_sweep(&emdb, &directory, 0, &[]);
    assert_eq!(emdb.take_downloads(), [0; 0], "a checksum identifies a map that has no validator");
}

#[test]
fn download_with_wrong_checksum_fails_and_streak_stops_sweep() {
    let (emdb, directory) = (MockEmdb::with_maps(1..=12), TestDirectory::new());
    let seeds: Vec<u64> = (1..=12).map(|number| if number == 12 { number } else { 99 }).collect();
    publish_holdings(&emdb, &seeds);
    assert_contains(&run_sweep(&emdb, &directory, 3, &["--limit=2"]), "the MD5 checksum is");
    assert_eq!(get_statuses(&directory), ["failed", "ok"]);
    assert_eq!(directory.read_entries()["EMD-0011"]["attempts"], "1");
    assert_contains(&run_sweep(&emdb, &directory, 1, &["--connections=1"]), "consecutive failures");
    assert_contains(&run_sweep(&emdb, &directory, 0, &["--no-checksums", "--limit=1"]), "1 ok");
}

#[test]
fn checksum_of_uncompressed_map_is_accepted() {
    let (emdb, directory) = (MockEmdb::with_maps(1..=4), TestDirectory::new());
    let decompress_map = |seed| {
        let mut bytes = Vec::new();
        flate2::read::GzDecoder::new(&create_small_map(seed)[..]).read_to_end(&mut bytes).unwrap();
        bytes
    };
    publish_checksums(&emdb, [1, 2, 3, 4].map(decompress_map));
    run_sweep(&emdb, &directory, 0, &["--no-fit", "--connections=1"]);
    assert_eq!(get_statuses(&directory), ["ok"; 4]);
    // Only the downloads that start before the first match are repeated, and two run at a time.
    assert!(emdb.take_downloads().len() <= 4 + 2);
    assert_contains(&run_sweep(&emdb, &directory, 0, &[]), "0 due");
}

#[test]
fn trial_takes_comparable_entries_and_survives_new_versions_of_unchanged_maps() {
    let (mut emdb, directory) = (MockEmdb::with_maps(1..=4), TestDirectory::new());
    emdb.set_record(3, EmdbRecord { method: "tomography", ..RELEASED });
    let fourth_record = emdb.records.remove(&4).unwrap();
    emdb.publish_records();
    publish_holdings(&emdb, &[1, 2, 3]);
    assert_contains(&run_sweep(&emdb, &directory, 0, &[]), "Changes: new entry (3).");
    let roll_back = || run_and_assert_status(0, &mut directory.create_command(&["rollback", "results"]));
    run_sweep(&emdb, &directory, 0, &["--rescreen", "--no-fit", "--limit=0"]);
    assert_contains(&roll_back(), "restored 0 results");

    // Map 1 is replaced. Map 2 retains its checksum and loses its ETag.
    emdb.set_record(4, fourth_record);
    emdb.server.omit_etags();
    emdb.server.put_file(&get_map_path(1), create_small_map(10));
    emdb.server.put_file(&get_map_path(2), create_small_map(2));
    publish_holdings(&emdb, &[10, 2, 3, 4]);
    emdb.take_downloads();
    run_sweep(&emdb, &directory, 0, &["--rescreen", "--no-fit", "--limit=2"]);
    assert_eq!(emdb.take_downloads(), [1, 2]);
    let comparison = run_and_assert_status(0, &mut directory.create_command(&["compare", "results"]));
    assert_contains(&comparison, "Compared 1 entry");
    assert_contains(&comparison, ", not off)");
    assert_contains(&roll_back(), "restored 1 result.");
}

#[test]
fn api_requests_are_paced() {
    let (emdb, directory) = (MockEmdb::with_maps(1..=4), TestDirectory::new());
    (1..=4).for_each(|number| emdb.server.remove_file(&get_header_path(number)));
    run_sweep(&emdb, &directory, 0, &[]);
    let requests = emdb.server.take_requests();
    let api_requests: Vec<_> = requests.iter().filter(|request| request.path.starts_with("/api/entry/")).collect();
    assert_eq!(api_requests.len(), 4);
    assert!(api_requests[3].received_at - requests[0].received_at >= Duration::from_millis(3 * 400));
}

#[test]
fn dry_run_of_partial_rescreen_lists_entries_that_real_run_takes() {
    let (emdb, directory) = (MockEmdb::with_maps(1..=4), TestDirectory::new());
    run_sweep(&emdb, &directory, 0, &[]);
    let arguments = ["--rescreen", "--no-fit", "--limit=2"];
    for expected in [[3, 4], [1, 2]] {
        let output = run_sweep(&emdb, &directory, 0, &[&arguments[..], &["--dry-run"]].concat());
        assert!(
            output.ends_with(&format!("EMD-000{}\trescreen\nEMD-000{}\trescreen\n", expected[1], expected[0])),
            "{output}"
        );
        emdb.take_downloads();
        run_sweep(&emdb, &directory, 0, &arguments);
        assert_eq!(emdb.take_downloads(), expected);
    }
}

#[test]
fn sweep_skips_tomograms_and_low_resolution_without_download() {
    let (mut emdb, directory) = (MockEmdb::with_maps(1..=3), TestDirectory::new());
    emdb.set_record(1, EmdbRecord { method: "tomography", ..RELEASED });
    emdb.set_record(2, EmdbRecord { resolution: 20.5, ..RELEASED });
    emdb.set_record(3, EmdbRecord { resolution: 20.0, ..RELEASED });
    assert_contains(
        &run_and_assert_status(0, &mut emdb.create_command(&directory, &["sweep"])),
        "low resolution (1), tomogram (1)",
    );
    assert_eq!(get_statuses(&directory), ["skipped", "skipped", "ok"]);
    assert_eq!(emdb.take_downloads(), [3]);

    run_and_assert_status(0, &mut emdb.create_command(&directory, &["run", "EMD-2"]));
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["sweep"]));
    assert_eq!(
        (get_statuses(&directory)[1].as_str(), emdb.take_downloads()),
        ("ok", vec![2]),
        "an explicit id is screened"
    );
}

#[test]
fn entry_becomes_obsolete_only_if_emdb_confirms_it() {
    let (mut emdb, directory) = (MockEmdb::with_maps(1..=4), TestDirectory::new());
    run_and_assert_status(0, emdb.create_command(&directory, &["sweep"]).args(SINGLE_DETECTION_ARGS));
    emdb.records.remove(&2);
    emdb.records.remove(&3);
    [get_header_path(3), get_map_path(3)].iter().for_each(|path| emdb.server.remove_file(path));
    emdb.set_record(1, EmdbRecord { status: "OBS", ..LATER });
    let output = run_sweep(&emdb, &directory, 0, &[]);
    assert_contains(&output, "EMD-0002 is not in the listing");
    assert_contains(&output, "2 ok, 2 obsolete, and 2 forced detections");
    assert_eq!(get_statuses(&directory), ["obsolete", "ok", "obsolete", "ok"]);
    assert_eq!(directory.read_table("detections").len(), 4);

    emdb.set_record(1, RELEASED);
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["sweep"]));
    assert_eq!(get_statuses(&directory), ["ok", "ok", "obsolete", "ok"]);
}

#[test]
fn empty_or_truncated_listing_makes_nothing_obsolete() {
    let (mut emdb, directory) = (MockEmdb::with_maps([]), TestDirectory::new());
    emdb.records.extend((1..=80).map(|number| (number, EmdbRecord { method: "tomography", ..RELEASED })));
    emdb.publish_records();
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["sweep"]));
    let before = directory.read_results();
    // The worst case: every request about a missing entry is answered with 404.
    (1..=80).for_each(|number| emdb.server.remove_file(&get_header_path(number)));

    [SEARCH_PATH, HOLDINGS_PATH]
        .iter()
        .for_each(|path| emdb.server.inject_faults(path, vec![Fault::TruncateWithoutLength; 2]));
    run_and_assert_status(1, &mut emdb.create_command(&directory, &["sweep", "--retries=1"]));
    emdb.records.retain(|&number, _| number < 10);
    emdb.publish_records();
    assert_contains(&run_and_assert_status(0, &mut emdb.create_command(&directory, &["sweep"])), "probably truncated");
    emdb.records.clear();
    emdb.publish_records();
    assert_contains(
        &run_and_assert_status(1, &mut emdb.create_command(&directory, &["sweep", "--retries=0"])),
        "names no entry",
    );
    assert_eq!(directory.read_results(), before);
}

#[test]
fn failed_entry_is_retried_up_to_limit_and_after_update() {
    let (mut emdb, directory) = (MockEmdb::with_maps(1..=3), TestDirectory::new());
    let sweep = |emdb: &MockEmdb, status| {
        run_and_assert_status(status, &mut emdb.create_command(&directory, &["sweep", "--max-attempts=2"]))
    };
    emdb.server.remove_file(&get_map_path(1));
    sweep(&emdb, 3);
    // The second entry starts to fail one sweep later, and has a stored result.
    emdb.server.remove_file(&get_map_path(2));
    emdb.set_record(2, LATER);
    sweep(&emdb, 3);
    sweep(&emdb, 3);
    emdb.server.take_requests();
    assert_contains(&sweep(&emdb, 0), "2 past --max-attempts");
    assert_eq!(emdb.server.take_requests().len(), 2);
    assert_eq!(get_statuses(&directory), ["failed", "ok", "ok"]);
    let status = run_and_assert_status(0, &mut directory.create_command(&["status", "results"]));
    assert_contains(&status, "not found (2)");

    emdb.server.put_file(&get_map_path(1), create_small_map(1));
    emdb.set_record(1, LATER);
    sweep(&emdb, 0);
    assert_eq!(get_statuses(&directory), ["ok", "ok", "ok"]);
}

#[test]
fn since_limit_and_dry_run_restrict_sweep() {
    let (mut emdb, directory) = (MockEmdb::with_maps(1..=5), TestDirectory::new());
    emdb.set_record(2, LATER);
    let output =
        run_and_assert_status(0, &mut emdb.create_command(&directory, &["sweep", "--dry-run", "--since=2021-06-02"]));
    assert!(output.ends_with("1 due, 4 deferred.\nEMD-0002\tnew\n"), "{output}");
    assert_eq!((directory.list_file_names(""), emdb.take_downloads()), (vec![], vec![]));
    for expected in [vec![3, 4, 5], vec![1, 2]] {
        run_and_assert_status(0, &mut emdb.create_command(&directory, &["sweep", "--limit=3"]));
        assert_eq!(emdb.take_downloads(), expected);
    }
}

#[test]
fn local_mirror_needs_no_server() {
    let (api, directory) = (MockEmdb::with_maps([]), TestDirectory::new());
    for (number, record) in [(1, RELEASED), (2, LATER), (3, EmdbRecord { method: "tomography", ..RELEASED })] {
        directory.write_file(&get_map_path(number)[1..], create_small_map(number.into()));
        directory.write_file(&get_header_path(number)[1..], record.format_header());
    }
    let sweep = |arguments: &[&str]| {
        run_and_assert_status(
            0,
            directory.create_command(&["sweep", "--emdb-url=emdb"]).args(&api.get_url_arguments()[1..]).args(arguments),
        )
    };
    assert_contains(&sweep(&["--since=2021-01-01"]), "1 due");
    assert_contains(&sweep(&[]), "2 due");
    assert_eq!(get_statuses(&directory), ["ok", "ok", "skipped"]);
    directory.write_file(&get_map_path(1)[1..], create_small_map(10));
    assert_contains(&sweep(&[]), "Screened 1 entry");
    assert_contains(&sweep(&[]), "0 due");
    assert_eq!(api.server.take_requests().len(), 0);
}

#[test]
fn raising_resolution_cut_off_screens_skipped_entries() {
    let (mut emdb, directory) = (MockEmdb::with_maps(1..=2), TestDirectory::new());
    emdb.set_record(1, EmdbRecord { resolution: 15.0, ..RELEASED });
    emdb.set_record(2, EmdbRecord { resolution: 25.0, ..RELEASED });
    run_sweep(&emdb, &directory, 0, &["--max-resolution=10"]);
    assert_eq!(get_statuses(&directory), ["skipped", "skipped"]);
    assert_contains(&run_sweep(&emdb, &directory, 0, &[]), "1 due");
    assert_eq!(get_statuses(&directory), ["ok", "skipped"]);
}

/// Writes an entry to the mirror `emdb/`, with its header under only its `-v30` name.
fn write_mirror_entry(directory: &TestDirectory, number: u32, record: &EmdbRecord) {
    if !directory.get_path(&get_map_path(number)[1..]).exists() {
        directory.write_file(&get_map_path(number)[1..], create_small_map(number.into()));
    }
    directory.write_file(&get_header_path(number)[1..].replace(".xml", "-v30.xml"), record.format_header());
}

fn sweep_mirror(emdb: &MockEmdb, directory: &TestDirectory) -> String {
    let mut command = directory.create_command(&["sweep", "--emdb-url=emdb"]);
    run_and_assert_status(0, command.args(&emdb.get_url_arguments()[1..]))
}

#[test]
fn mirror_header_changes_are_detected_without_api_requests() {
    let (api, directory) = (MockEmdb::with_maps([]), TestDirectory::new());
    (1..=3).for_each(|number| write_mirror_entry(&directory, number, &RELEASED));
    sweep_mirror(&api, &directory);
    write_mirror_entry(&directory, 1, &EmdbRecord { title: "Renamed", ..RELEASED });
    write_mirror_entry(&directory, 2, &EmdbRecord { status: "OBS", ..LATER });
    for expected_summary in ["1 due", "0 due"] {
        assert_contains(&sweep_mirror(&api, &directory), expected_summary);
        assert_eq!(get_statuses(&directory), ["ok", "obsolete", "ok"]);
    }
    assert_eq!(directory.read_entries()["EMD-0001"]["title"], "Renamed");
    assert_eq!(api.server.take_requests().len(), 0);

    api.server.put_file("/pdb/1abc.cif", crate::local::create_demo_structure());
    write_mirror_entry(&directory, 3, &EmdbRecord { model: "1abc", ..RELEASED });
    sweep_mirror(&api, &directory);
    assert_eq!(directory.read_entries()["EMD-0003"]["pdb_id"], "1abc");
}

#[test]
fn withdrawn_entry_with_stale_mirror_directory_stays_obsolete() {
    let (api, directory) = (MockEmdb::with_maps([]), TestDirectory::new());
    (1..=2).for_each(|number| write_mirror_entry(&directory, number, &RELEASED));
    sweep_mirror(&api, &directory);
    directory.write_file(&HOLDINGS_PATH[1..], r#"{"EMD-0001": {}}"#);
    api.server.put_file("/api/entry/EMD-0002", r#"{"admin": {"current_status": {"code": "OBS"}}}"#);
    sweep_mirror(&api, &directory);
    std::fs::remove_file(directory.get_path(&HOLDINGS_PATH[1..])).unwrap();
    assert_contains(&sweep_mirror(&api, &directory), "0 due");
    assert_eq!(get_statuses(&directory), ["ok", "obsolete"]);
}

#[test]
fn switching_between_server_and_mirror_screens_only_updated_maps() {
    let (mut emdb, directory) = (MockEmdb::with_maps(1..=2), TestDirectory::new());
    let get_revisions =
        || directory.read_entries().into_values().map(|row| row["revision"].clone()).collect::<Vec<_>>();
    run_sweep(&emdb, &directory, 0, &[]);
    let initial_revisions = get_revisions();
    write_mirror_entry(&directory, 1, &RELEASED);
    write_mirror_entry(&directory, 2, &LATER);
    sweep_mirror(&emdb, &directory);
    let mirror_revisions = get_revisions();
    assert!(mirror_revisions[0] == initial_revisions[0] && mirror_revisions[1] != initial_revisions[1]);
    assert_contains(&sweep_mirror(&emdb, &directory), "0 due");

    emdb.set_record(2, LATER);
    emdb.take_downloads();
    run_sweep(&emdb, &directory, 0, &[]);
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["run", "EMD-1", "EMD-2"]));
    assert_eq!(emdb.take_downloads(), [0; 0]);
}

#[test]
fn sweep_records_its_source_unless_that_has_credentials() {
    let (emdb, directory) = (MockEmdb::with_maps([1]), TestDirectory::new());
    let read_config = || crai_batch::archive::ArchiveConfig::for_directory(&directory.get_path("results")).unwrap();
    run_sweep(&emdb, &directory, 0, &[]);
    let config = read_config();
    let locations = [config.emdb_root.to_string(), config.emdb_api_root.to_string(), config.pdb_template];
    assert!(locations.iter().all(|location| location.starts_with(&emdb.server.url)), "{locations:?}");
    // The proxy keeps any request to a default host on loopback.
    let mut command = directory.create_command(&["sweep", "--retries=0"]);
    assert_contains(&run_and_assert_status(0, command.env("HTTPS_PROXY", &emdb.server.url)), "lists 1 entry: 0 due");

    let url_with_password = emdb.get_url_arguments()[0].replace("//", "//me:hunter2@");
    run_and_assert_status(
        0,
        directory.create_command(&["sweep", &url_with_password]).env("HTTPS_PROXY", &emdb.server.url),
    );
    assert!(!std::fs::read_to_string(directory.get_path("results/sweep-source.json")).unwrap().contains("hunter2"));
}

/// Returns a mock whose entry 1 is the demo map, with the fitted model `1abc`.
fn create_emdb_with_demo_map() -> MockEmdb {
    let mut emdb = MockEmdb::with_maps([1]);
    emdb.server.put_file(&get_map_path(1), std::fs::read(get_demo_path("demo/6zcz.mrc.gz")).unwrap());
    emdb.set_record(1, EmdbRecord { model: "1abc", ..RELEASED });
    emdb
}

/// Returns a structure with the demo's antibodies of `kinds`, each displaced by `shift` Å along x.
fn place_antibodies(directory: &TestDirectory, kinds: &[Kind], shift: f64) -> Vec<u8> {
    let store = ResultStore::open_existing(&directory.get_path("results")).unwrap();
    let detections = store.read_snapshot(|tables| tables.read_details::<DetectionRow>()).unwrap();
    let poses = detections.iter().map(|keyed| (keyed.row.kind, Pose::translation(shift, 0.0, 0.0) * keyed.row.pose));
    write_placed_templates(&poses.filter(|(kind, _)| kinds.contains(kind)).collect::<Vec<_>>(), StructureFormat::Cif)
}

#[test]
fn revised_model_updates_truth_and_downloads_map_only_if_antibodies_moved() {
    let (emdb, directory) = (create_emdb_with_demo_map(), TestDirectory::new());
    let sweep_and_get_outcomes = |pdb_template: &str| {
        let mut command = directory.create_command(&["sweep", "--pdb-url", pdb_template]);
        run_and_assert_status(0, command.args(&emdb.get_url_arguments()[..2]));
        let mut outcomes: Vec<_> = directory.read_table("matches").iter().map(|row| row["outcome"].clone()).collect();
        outcomes.sort();
        (outcomes.join(" "), emdb.take_downloads().len())
    };
    let mirror_template = "pdb/{id}.cif";
    sweep_and_get_outcomes(mirror_template);
    directory.write_file("pdb/1abc.cif", place_antibodies(&directory, &[Kind::Fv], 0.0));
    assert_eq!(sweep_and_get_outcomes(mirror_template), ("hit unmodelled".into(), 1));
    let pictures = directory.read_table("pictures");

    directory.write_file("pdb/1abc.cif", place_antibodies(&directory, &Kind::ALL, 0.0));
    assert_eq!(sweep_and_get_outcomes(mirror_template), ("hit hit".into(), 0));
    assert_eq!(directory.read_table("pictures"), pictures);
    let mut command = directory.create_command(&["sweep", "--dry-run", "--pdb-url", mirror_template]);
    assert_contains(&run_and_assert_status(0, command.args(&emdb.get_url_arguments()[..2])), "0 due");

    let tomorrow = chrono::Utc::now().date_naive() + chrono::Days::new(1);
    let dates = json!({"1ABC": format!("{tomorrow}T00:00:00+0000"), "2ABC": "2020-01-01T00:00:00+0000"}).to_string();
    emdb.server
        .put_file("/pdb/holdings/released_structures_last_modified_dates.json.gz", compress_gzip(dates.as_bytes()));
    emdb.server.put_file("/pdb/data/structures/1abc.cif", place_antibodies(&directory, &Kind::ALL, 500.0));
    let server_template = format!("{}/pdb/data/structures/{{id}}.cif", emdb.server.url);
    assert_eq!(sweep_and_get_outcomes(&server_template), (String::new(), 1));
    assert_eq!(directory.read_entries()["EMD-0001"]["structure_status"], "misplaced");
}

#[test]
fn revision_of_one_of_several_models_needs_no_download() {
    let (mut emdb, directory) = (create_emdb_with_demo_map(), TestDirectory::new());
    emdb.set_record(1, EmdbRecord { model: "1abc,2abc", ..RELEASED });
    let sweep = || {
        let mut command = directory.create_command(&["sweep", "--pdb-url=pdb/{id}.cif"]);
        run_and_assert_status(0, command.args(&emdb.get_url_arguments()[..2]));
        (directory.read_table("truth").len(), emdb.take_downloads().len())
    };
    sweep();
    // The second model belongs to another map.
    directory.write_file("pdb/1abc.cif", place_antibodies(&directory, &[Kind::Fv], 0.0));
    directory.write_file("pdb/2abc.cif", place_antibodies(&directory, &Kind::ALL, 500.0));
    assert_eq!(sweep(), (1, 1));
    assert_eq!(directory.read_entries()["EMD-0001"]["excluded_copies"], r#"["2abc"]"#);
    directory.write_file("pdb/1abc.cif", place_antibodies(&directory, &Kind::ALL, 0.0));
    assert_eq!(sweep(), (2, 0));
    assert_eq!(directory.read_table("changes").last().unwrap()["after"], "1abc,2abc: 2 antibodies");
}
