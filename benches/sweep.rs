//! The overhead of `sweep`: a sweep with no due entries, `status`, and loopback downloads compared with local files.
//!
//! The argument `idle` or `download` selects one part.

#![allow(dead_code, reason = "the benchmark uses only part of the test fixture")]

#[path = "../tests/run/fixture.rs"]
mod fixture;
#[path = "../tests/run/server.rs"]
mod server;

use std::fs;
use std::process::Command;
use std::time::Instant;

use chrono::{TimeDelta, Utc};
use crai_batch::pipeline::history::record_changes;
use crai_batch::schema::history::RunRow;
use crai_batch::schema::rows::StructureStatus;
use crai_batch::store::{ConflictPolicy, EntryRecord, ResultStore};
use fixture::{
    HOLDINGS_PATH, MockEmdb, SEARCH_PATH, TestDirectory, assert_contains, compress_gzip, create_sphere, encode_mrc,
    get_map_path, run_and_assert_status,
};
use xxhash_rust::xxh3::xxh3_128;

const STORED_ENTRY_COUNT: u32 = 65_000;
const PDB_ENTRY_COUNT: u32 = 250_000;
const WEEK_COUNT: u32 = 52;
/// The number of results that are replaced in a week.
const WEEKLY_ENTRY_COUNT: u32 = 210;
const MAP_COUNT: u32 = 16;
const REPETITION_COUNT: usize = 5;
const TITLE: &str = "Cryo-EM structure of a membrane protein in complex with its ligand and a Fab in a lipid nanodisc";

fn main() {
    let is_selected =
        |name: &str| std::env::args().nth(1).is_none_or(|argument| ["--bench", name].contains(&&*argument));
    if is_selected("idle") {
        measure_idle_sweep();
    }
    if is_selected("download") {
        measure_download_overhead();
    }
}

fn measure_seconds(command: &mut Command, expected: &str) -> f64 {
    let start = Instant::now();
    assert_contains(&run_and_assert_status(0, command), expected);
    start.elapsed().as_secs_f64()
}

fn format_pdb_id(number: u32) -> String {
    let digits = [2, 1, 0].map(|power| char::from_digit(number / 36u32.pow(power) % 36, 36).unwrap());
    format!("{}{}", 1 + number / 36u32.pow(3), String::from_iter(digits))
}

/// Returns the fitted model of an entry. Two of three entries have one.
fn find_pdb_id(number: u32) -> Option<String> {
    (!number.is_multiple_of(3)).then(|| format_pdb_id(number))
}

fn compute_checksum(number: u32) -> String {
    format!("{:032x}", xxh3_128(&number.to_le_bytes()))
}

/// Serves the search reply and the holdings of EMDB and the PDB. Each entry has nine files, as in the holdings' schema.
fn publish_listings(emdb: &MockEmdb) {
    let format_search_row = |number| {
        let (pdb_id, date) = (find_pdb_id(number).unwrap_or_default(), "2020-01-01T00:00:00Z");
        format!("EMD-{number:04},{TITLE},REL,singleParticle,3.5,{pdb_id},{date},{date},{date}\n")
    };
    let header = "emdb_id,title,current_status,structure_determination_method,resolution,fitted_pdbs,deposition_date,\
                  map_release_date,update_date\n";
    emdb.server
        .put_file(SEARCH_PATH, header.to_owned() + &String::from_iter((1..=STORED_ENTRY_COUNT).map(format_search_row)));

    let format_object = |count, format_member: &dyn Fn(u32) -> String| {
        format!("{{{}}}", (1..=count).map(format_member).collect::<Vec<_>>().join(","))
    };
    let format_holding = |number| {
        let md5 = compute_checksum(number);
        let file =
            format!(r#"{{"file_name": "emd_{number}.map.gz", "last_update": "2020-01-01", "md5_checksum": "{md5}"}}"#);
        let groups = [("headers", 3), ("map", 1), ("half_maps", 2), ("figure", 1), ("validation_reports", 2)];
        let groups = groups.map(|(name, file_count)| format!(r#""{name}": [{}]"#, vec![&*file; file_count].join(", ")));
        format!(r#""EMD-{number:04}": {{"entry_last_update": "2020-01-01", {}}}"#, groups.join(", "))
    };
    emdb.server.put_file(HOLDINGS_PATH, format_object(STORED_ENTRY_COUNT, &format_holding));
    let dates =
        format_object(PDB_ENTRY_COUNT, &|number| format!(r#""{}": "2020-01-01T00:00:00+0000""#, format_pdb_id(number)));
    emdb.server
        .put_file("/pdb/holdings/released_structures_last_modified_dates.json.gz", compress_gzip(dates.as_bytes()));
}

/// Screens one entry, and stores copies of its rows for all others. Then adds a year of runs and replaced results.
fn measure_idle_sweep() {
    let (emdb, directory) = (MockEmdb::with_maps([1]), TestDirectory::new());
    let create_sweep_command = || {
        let pdb_template = format!("--pdb-url={}/pdb/data/structures/{{id}}.cif", emdb.server.url);
        let mut command = directory.create_command(&["sweep", &pdb_template]);
        command.args(&emdb.get_url_arguments()[..2]);
        command
    };
    run_and_assert_status(0, &mut create_sweep_command());
    let store = ResultStore::open(&directory.get_path("results")).unwrap();
    let record = store.read_snapshot(|tables| tables.read_records(|_| true)).unwrap().remove("EMD-0001").unwrap();
    let copy_record = |number: u32| {
        let mut record: EntryRecord = record.clone();
        let (entry, id, pdb_id) = (&mut record.entry, format!("EMD-{number:04}"), find_pdb_id(number));
        (entry.map, entry.emdb_id, entry.id) = (id.clone(), Some(id.clone()), id);
        let md5 = compute_checksum(number);
        (entry.fingerprint, entry.map_version, entry.map_md5) = (md5[..16].into(), Some(md5[16..].into()), Some(md5));
        (entry.metadata.title, entry.metadata.fitted_pdbs) =
            (Some(format!("{TITLE}, class {number}")), Vec::from_iter(pdb_id.clone()));
        entry.structure_status = pdb_id.as_ref().map(|_| StructureStatus::Ok);
        (entry.structure, entry.pdb_id) = (pdb_id.clone(), pdb_id);
        record
    };
    let setup = store.read_config().unwrap().unwrap();
    let mut writer = store.create_writer::<serde_json::Value>(&setup, &[], ConflictPolicy::Refuse).unwrap();
    for numbers in (1..=STORED_ENTRY_COUNT).collect::<Vec<_>>().chunks(4096) {
        writer.commit_records(numbers.iter().copied().map(copy_record).collect()).unwrap();
    }
    publish_listings(&emdb);
    let measure_commands = |history: &str| {
        // The first sweep compacts the tables, so it is not measured.
        run_and_assert_status(0, &mut create_sweep_command());
        let status_command = directory.create_command(&["status", "results"]);
        for (name, mut command, expected) in
            [("sweep", create_sweep_command(), "65,000 entries: 0 due"), ("status", status_command, "65000 ok")]
        {
            let (mut wall, mut cpu) = (f64::MAX, f64::MAX);
            for _ in 0..REPETITION_COUNT {
                let initial_cpu_seconds = get_child_cpu_seconds();
                wall = wall.min(measure_seconds(&mut command, expected));
                cpu = cpu.min(get_child_cpu_seconds() - initial_cpu_seconds);
            }
            println!(
                "{name}, {STORED_ENTRY_COUNT} entries, none due, {history}: wall {wall:.2} s, CPU {cpu:.2} s (target: wall under 1 s)"
            );
        }
    };
    measure_commands("no history");

    let run = store.read_snapshot(|tables| tables.read_runs()).unwrap().remove(0);
    for day in 1..=7 * WEEK_COUNT {
        let started_at = Utc::now() - TimeDelta::days(day.into());
        store
            .add_run(&RunRow { run_id: day.to_string(), started_at, finished_at: Some(started_at), ..run.clone() })
            .unwrap();
    }
    for week in 0..WEEK_COUNT {
        let numbers = (0..WEEKLY_ENTRY_COUNT).map(|index| 1 + (index * WEEK_COUNT + week) * 5);
        writer.commit_records(numbers.map(copy_record).collect()).unwrap();
    }
    record_changes(&store).unwrap();
    measure_commands("a year of history");
}

/// Returns the total CPU time of the child processes that have exited.
fn get_child_cpu_seconds() -> f64 {
    let stat = fs::read_to_string("/proc/self/stat").unwrap();
    let ticks = stat.rsplit_once(") ").unwrap().1.split(' ').skip(13).take(2).map(|n| n.parse::<f64>().unwrap());
    ticks.sum::<f64>() / 100.0
}

/// The server runs on the same cores, so its work adds to the sweep's wall time but not to its CPU time.
fn measure_download_overhead() {
    let (emdb, directory) = (MockEmdb::with_maps(1..=MAP_COUNT), TestDirectory::new());
    let map = compress_gzip(&encode_mrc(&create_sphere(256, 40.0, 0), 1.05));
    for number in 1..=MAP_COUNT {
        emdb.server.put_file(&get_map_path(number), map.clone());
        directory.write_file(&format!("maps/{number}.map.gz"), &map);
    }
    let (mut wall, mut cpu) = ([f64::MAX; 2], [f64::MAX; 2]);
    for _ in 0..REPETITION_COUNT {
        for (variant_index, arguments) in [&["run", "maps"][..], &["sweep"]].into_iter().enumerate() {
            fs::remove_dir_all(directory.get_path("results")).ok();
            let initial_cpu_seconds = get_child_cpu_seconds();
            wall[variant_index] = wall[variant_index]
                .min(measure_seconds(&mut emdb.create_command(&directory, arguments), &format!("{MAP_COUNT} ok")));
            cpu[variant_index] = cpu[variant_index].min(get_child_cpu_seconds() - initial_cpu_seconds);
        }
    }
    for (clock, [disk, loopback]) in [("wall", wall), ("CPU", cpu)] {
        let ratio = loopback / disk;
        println!(
            "{MAP_COUNT} gzipped 256³ maps, {clock}: disk {disk:.2} s, loopback {loopback:.2} s, {ratio:.2} times (target: 1.10)"
        );
    }
}
