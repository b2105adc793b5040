//! The tables as this library, pyarrow and DuckDB read them.

use std::collections::BTreeSet;

use crai_batch::schema::rows::TrueAntibody;
use crai_batch::store::{CandidateRow, DetailTable, EntryRecord, EntryRow, Keyed, PictureRow, Snapshot};
use serde_json::{Value, json};

use crate::common::oracle;
use crate::sample;

#[test]
fn commit_and_compaction_preserve_every_value() {
    fn read_entry_rows<T: DetailTable>(tables: &Snapshot, id: &str) -> Vec<T> {
        tables
            .read_details()
            .unwrap()
            .into_iter()
            .filter(|row: &Keyed<T>| row.id == id)
            .map(|keyed| keyed.row)
            .collect()
    }
    let (directory, records) = (tempfile::tempdir().unwrap(), sample::create_records());
    let (store, mut writer) = sample::open_store(directory.path());
    records.iter().for_each(|record| writer.commit_records(vec![record.clone()]).unwrap());
    store.compact_tables().unwrap();
    let read = store.read_snapshot(|tables| {
        tables.map_entries(|entry| EntryRecord {
            candidates: read_entry_rows::<CandidateRow>(tables, &entry.id),
            truth: read_entry_rows::<TrueAntibody>(tables, &entry.id),
            pictures: read_entry_rows::<PictureRow>(tables, &entry.id),
            contacts: read_entry_rows(tables, &entry.id),
            antigens: read_entry_rows(tables, &entry.id),
            entry: EntryRow { setup: String::new(), revision: 0, detail_tables: None, ..entry },
        })
    });
    assert_eq!(read.unwrap(), records);
}

/// `format-1/` is the output of `sample::write` in that format. It must never be regenerated.
#[test]
fn format_1_directory_is_complete_and_accepts_commits() {
    let (old, fresh) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    copy_format_1_directory(old.path());
    sample::write_results(fresh.path());
    let [old, fresh] = [old, fresh].map(|directory| {
        let (store, mut writer) = sample::open_store(directory.path());
        writer.commit_records(vec![sample::create_screened_record("empty.mrc", 3.0, &[])]).unwrap();
        store.compact_tables().unwrap();
        let clear_volatile_columns = |mut entry: EntryRow| {
            (entry.revision, entry.finished_at, entry.retry.retry_revision) = Default::default();
            // Format 1 has no such column.
            entry.retry.retry_cause = None;
            // The migration resets the attempts of entries whose failure may have been an outage.
            entry.attempts *= u32::from(!["gone", "coarse.mrc"].contains(&&*entry.id));
            entry
        };
        let read = |tables: &Snapshot| {
            let details = (
                tables.read_details::<CandidateRow>()?,
                tables.read_details::<TrueAntibody>()?,
                tables.read_details::<PictureRow>()?.len(),
            );
            Ok((tables.map_entries(clear_volatile_columns)?, details, tables.read_matches()?, tables.read_metrics()?))
        };
        store.read_snapshot(read).unwrap()
    });
    assert_eq!((old.0.len(), old), (9, fresh));
}

#[test]
fn picture_is_quantized_to_16_grey_levels() {
    let picture = PictureRow::new(1, 3, &[0, 17, 255, 130, 140, 40]).unwrap();
    let mut decoder = png::Decoder::new(std::io::Cursor::new(picture.png));
    decoder.set_transformations(png::Transformations::EXPAND);
    let mut pixels = [0; 6];
    decoder.read_info().unwrap().next_frame(&mut pixels).unwrap();
    assert_eq!(pixels, [0, 17, 255, 136, 136, 34]);
}

fn read_with_pyarrow_and_duckdb(root: &std::path::Path) -> Value {
    serde_json::from_str(&oracle("read_tables.py", &[root])).unwrap()
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn pyarrow_and_duckdb_read_values_types_and_metadata() {
    let directory = tempfile::tempdir().unwrap();
    sample::write_results(directory.path());
    let tables = read_with_pyarrow_and_duckdb(directory.path());
    let assert_row_contains = |table: &str, id: &str, expected: Value| {
        let row = tables[table]["rows"].as_array().unwrap().iter().find(|row| row["id"] == id).unwrap();
        expected.as_object().unwrap().iter().for_each(|(name, value)| assert_eq!(row.get(name), Some(value), "{name}"));
    };
    let spike = json!({"status": "ok", "n_fv": 1, "title": "Spike at 3 Å", "fitted_pdbs": ["1abc", "4abc"],
        "released": "2024-06-12", "finished_at": "2023-11-14 22:13:20.000123+00:00", "error": null});
    assert_row_contains("entries", "EMD-9999", spike);
    assert_row_contains("entries", "empty.mrc", json!({"extra": [["grid", "gold"]], "n_vhh": 0}));
    assert_row_contains("entries", "gone", json!({"status": "failed", "n_vhh": null}));
    assert_row_contains(
        "detections",
        "EMD-9999",
        json!({"rank": 1, "kind": "fv", "x": 10.0, "z": 30.0, "qw": 0.1, "qy": -0.5}),
    );
    assert_row_contains("truth", "EMD-10000", json!({"kind": "vhh", "light": null, "ca_moments": [1.0, 2.5]}));
    assert_eq!(tables["entries"]["types"]["extra"], "MAP(VARCHAR, VARCHAR)");
    assert_eq!(tables["entries"]["types"]["n_fv"], "BIGINT");

    let row_counts = [
        ("entries", 9),
        ("detections", 5),
        ("candidates", 7),
        ("pictures", 5),
        ("truth", 3),
        ("matches", 4),
        ("metrics", 3),
    ];
    for (name, rows) in row_counts {
        assert_eq!(
            (tables[name]["rows"].as_array().unwrap().len(), &tables[name]["compression"]),
            (rows, &json!(["ZSTD"]))
        );
        for metadata in tables[name]["metadata"].as_array().unwrap() {
            let setup: Value = serde_json::from_str(metadata["crai_batch.settings"].as_str().unwrap()).unwrap();
            assert_eq!(
                (&metadata["crai_batch.format"], &setup["settings"]),
                (&json!("2"), &json!({"min_level": 0.25}))
            );
        }
    }
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn new_directory_has_exactly_the_documented_columns() {
    let directory = tempfile::tempdir().unwrap();
    sample::open_store(directory.path());
    let page = include_str!("../../docs/tables.md");
    let list_documented_columns = |table: &str| -> BTreeSet<&str> {
        let section = page.split("\n## ").find(|section| section.starts_with(&format!("{table}\n"))).unwrap();
        let first_cells = section.lines().filter_map(|line| line.split('|').nth(1));
        first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect()
    };
    let tables = read_with_pyarrow_and_duckdb(directory.path());
    assert_eq!(tables.as_object().unwrap().len(), crai_batch::TABLE_NAMES.len());
    for (name, table) in tables.as_object().unwrap() {
        let expected = if name == "candidates" {
            &list_documented_columns("detections") | &list_documented_columns("candidates")
        } else {
            list_documented_columns(name)
        };
        assert_eq!(table["types"].as_object().unwrap().keys().map(String::as_str).collect::<BTreeSet<_>>(), expected);
        assert_eq!(table["rows"], json!([]));
    }
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn pyarrow_and_duckdb_read_equal_rows_before_and_after_migration() {
    let directory = tempfile::tempdir().unwrap();
    copy_format_1_directory(directory.path());
    let old_tables = read_with_pyarrow_and_duckdb(directory.path());
    sample::open_store(directory.path());
    let new_tables = read_with_pyarrow_and_duckdb(directory.path());
    assert_eq!(new_tables["entries"]["types"]["release"], "VARCHAR");
    for (name, old_table) in old_tables.as_object().unwrap() {
        let [old_rows, new_rows] = [old_table, &new_tables[name]].map(|table| table["rows"].as_array().unwrap());
        assert!(!old_rows.is_empty() && old_rows.len() == new_rows.len(), "{name}");
        for (old_row, new_row) in old_rows.iter().zip(new_rows) {
            let mut cells = old_row.as_object().unwrap().iter();
            assert!(cells.all(|(column, value)| column == "attempts" || new_row[column] == *value), "{new_row}");
        }
    }
}

fn copy_format_1_directory(target: &std::path::Path) {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/store/format-1/.");
    assert!(std::process::Command::new("cp").args(["-R", source]).arg(target).status().unwrap().success());
}
