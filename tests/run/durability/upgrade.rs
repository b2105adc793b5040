//! A results directory that release 0.2.0 wrote.
//!
//! The archive holds a sweep in which EMD-0001 succeeded and EMD-0002 got status 403 five times, a local map, and three
//! URLs with a secret. It has placed models, scripts, occupancy grids and a report, but no copy of the model.

use std::fs;
use std::process::Command;

use crai_batch::fs::{Ownership, get_ownership};
use crai_batch::model::Model;
use crai_batch::schema::redaction::redact_url;
use crai_batch::store::{ConflictPolicy, EntryRow, ResultStore, TABLE_NAMES};
use xxhash_rust::xxh3::xxh3_64;

use crate::fixture::*;

const SECRET: &str = "hunter2";

fn extract_release_directory() -> TestDirectory {
    let directory = TestDirectory::new();
    let archive_path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/store/release-0.2.0.tar.gz");
    run_and_assert_status(0, Command::new("tar").args(["-xzf", archive_path, "-C"]).arg(directory.get_path("")));
    // The bundled model stands in for the missing copy.
    let settings = fs::read(directory.get_path("results/settings.json")).unwrap();
    let mut settings: serde_json::Value = serde_json::from_slice(&settings).unwrap();
    settings["model_digest"] = Model::bundled().digest().into();
    directory.write_file("results/settings.json", settings.to_string());
    directory
}

fn list_output_paths(directory: &TestDirectory) -> Vec<String> {
    let list_paths =
        |name| directory.list_file_names(name).into_iter().map(move |file_name| format!("{name}/{file_name}"));
    let paths = ["results/structures", "results/occupancy"].into_iter().flat_map(list_paths);
    paths.chain(["results/report.html".to_owned()]).collect()
}

#[test]
fn sweep_downloads_only_the_entry_that_an_outage_exhausted() {
    let (emdb, directory) = (MockEmdb::with_maps([1, 2]), extract_release_directory());
    assert_eq!(directory.read_entries()["EMD-0002"]["attempts"], "5");
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["sweep"]));
    assert_eq!(emdb.take_downloads(), [2]);
    let entries = directory.read_entries();
    assert_eq!((entries.len(), entries["EMD-0001"].get("release")), (5, None));
    assert_eq!(entries["EMD-0002"]["release"], env!("CARGO_PKG_VERSION"));
}

/// Stores a copy of the result that the release has for a URL with a query, as if it had fetched that from `emdb`.
fn copy_url_result(directory: &TestDirectory, emdb: &MockEmdb) -> String {
    let store = ResultStore::open_existing(&directory.get_path("results")).unwrap();
    let config = store.read_config().unwrap().unwrap();
    let mut writer =
        store.create_writer::<serde_json::Value>(&config, Model::bundled().as_bytes(), ConflictPolicy::Refuse).unwrap();
    let records = store.read_snapshot(|tables| tables.read_records(|row| row.id.contains("b.map.gz"))).unwrap();
    let mut record = records.into_values().next().unwrap();
    let compute_fingerprint =
        |url: &str| format!("{:016x}", xxh3_64(format!(r#"["{url}",[],null,null,null,[]]"#).as_bytes()));
    let stored_url = format!("{}?key={SECRET}", record.entry.id.split('?').next().unwrap());
    assert_eq!(
        (redact_url(&stored_url), compute_fingerprint(&stored_url)),
        (record.entry.id.clone(), record.entry.fingerprint.clone())
    );

    let url = format!("{}{}?key={SECRET}", emdb.server.url, get_map_path(1));
    record.entry = EntryRow {
        id: redact_url(&url),
        map: redact_url(&url),
        fingerprint: compute_fingerprint(&url),
        map_version: Some(format!("\"{:08x}\"", crc32fast::hash(&create_small_map(1)))),
        ..record.entry
    };
    writer.commit_records(vec![record]).unwrap();
    url
}

#[test]
fn url_with_query_matches_its_stored_result() {
    // The release omitted a token from the id and from the fingerprint.
    for query_suffix in ["", "&token=first"] {
        let (emdb, directory) = (MockEmdb::with_maps([1]), extract_release_directory());
        let url = copy_url_result(&directory, &emdb);
        let run = |suffix: &str| {
            run_and_assert_status(0, &mut emdb.create_command(&directory, &["run", &format!("{url}{suffix}")]));
            (directory.read_entries().len(), emdb.take_downloads())
        };
        assert_eq!([run(query_suffix), run(query_suffix)], [(6, vec![]), (6, vec![])], "{query_suffix}");
        // The row now names the URL with its token, so it no longer matches another token.
        if !query_suffix.is_empty() {
            assert_eq!(run("&token=second"), (7, vec![1]));
        }
    }
}

#[test]
fn migration_redacts_secrets_and_adopts_unmodified_files() {
    let directory = extract_release_directory();
    let find_secrets = || -> Vec<String> {
        let tables = TABLE_NAMES.iter().map(|name| (name.to_string(), format!("{:?}", directory.read_table(name))));
        let read_text = |path: &str| String::from_utf8_lossy(&fs::read(directory.get_path(path)).unwrap()).into_owned();
        let files = list_output_paths(&directory).into_iter().map(|path| (path.clone(), read_text(&path) + &path));
        tables.chain(files).filter(|(_, text)| text.contains(SECRET)).map(|(name, _)| name).collect()
    };
    let file_count = list_output_paths(&directory).len();
    assert_eq!(find_secrets().len(), 9);
    run_and_assert_status(0, &mut directory.create_command(&["compact", "results"]));
    assert_eq!(find_secrets(), [""; 0]);

    let (paths, entries) = (list_output_paths(&directory), directory.read_entries());
    assert_eq!((paths.len(), entries.len()), (file_count, 5));
    assert!(directory.read_table("detections").iter().all(|row| entries.contains_key(&row["id"])));
    for path in paths {
        assert_eq!(get_ownership(&directory.get_path(&path)).unwrap(), Ownership::Owned, "{path}");
    }
    run_and_assert_status(0, &mut directory.create_command(&["report", "results"]));
}

#[test]
fn migration_leaves_modified_files_foreign() {
    let directory = extract_release_directory();
    let paths = list_output_paths(&directory);
    let modify_file = |path: &String| {
        let mut bytes = fs::read(directory.get_path(path)).unwrap();
        // This is a byte of text, or the exponent of the last voxel.
        *bytes.last_mut().unwrap() = b'A';
        directory.write_file(path, &bytes);
        bytes
    };
    let contents: Vec<_> = paths.iter().map(modify_file).collect();
    let output = run_and_assert_status(0, &mut directory.create_command(&["compact", "results"]));
    assert!(output.contains("may contain credentials") && !output.contains(SECRET), "{output}");
    for (path, content) in paths.iter().zip(contents) {
        assert_eq!(get_ownership(&directory.get_path(path)).unwrap(), Ownership::Foreign, "{path}");
        assert!(fs::read(directory.get_path(path)).unwrap() == content, "{path}");
    }
}
