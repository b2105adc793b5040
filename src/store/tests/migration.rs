//! Migration of format 1, and of parts that lack newer columns or tables.

use std::path::PathBuf;

use super::crash_recovery::{inject_at_every_step, simulate_crash};
use super::*;
use crate::schema::codec::row;
use crate::schema::rows::{MatchRow, MetricRow, TrueAntibody};

fn get_format_1_directory() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/store/format-1")
}

/// Asserts what SQL engines require: every part of a table has the columns of the first one in name order.
fn assert_tables_are_queryable(root: &Path) {
    for table_name in TABLE_NAMES.iter().filter(|name| root.join(name).exists()) {
        let file_names = disk::list_directory(&root.join(table_name)).unwrap();
        let read_columns = |name: &String| part::read_column_names(&root.join(table_name).join(name)).unwrap().unwrap();
        let columns: Vec<BTreeSet<String>> =
            file_names.iter().map(|name| read_columns(name).into_iter().collect()).collect();
        assert!(columns.iter().all(|other| other.is_superset(&columns[0])), "{table_name}");
    }
}

fn list_part_formats(root: &Path) -> BTreeSet<u32> {
    row! {
        struct UnknownColumn { value: Option<bool> => "unknown" }
    }
    let items = TABLE_NAMES.iter().flat_map(|name| fs::read_dir(root.join(name)).into_iter().flatten());
    items.map(|item| part::read_part::<UnknownColumn>(&item.unwrap().path()).unwrap().format).collect()
}

/// Returns the sorted rows of all tables, as `SELECT *` gives them, without the columns that the migration changes.
fn dump_tables(root: &Path) -> Vec<String> {
    fn dump_rows<T: Table + std::fmt::Debug>(root: &Path) -> impl Iterator<Item = String> {
        select_all::<T>(root, T::NAME).into_iter().map(|row| format!("{row:?}"))
    }
    let entries = select_all::<EntryRow>(root, EntryRow::NAME).into_iter();
    let mut rows: Vec<_> =
        entries.map(|entry| format!("{:?}", EntryRow { attempts: 0, detail_tables: None, ..entry })).collect();
    rows.extend(dump_rows::<Keyed<DetectionRow>>(root).chain(dump_rows::<Keyed<CandidateRow>>(root)));
    rows.extend(dump_rows::<Keyed<TrueAntibody>>(root).chain(dump_rows::<Keyed<PictureRow>>(root)));
    rows.extend(dump_rows::<MatchRow>(root).chain(dump_rows::<MetricRow>(root)));
    rows.sort();
    rows
}

#[test]
fn format_1_migration_preserves_rows_after_crash_at_any_step() {
    let expected_rows = dump_tables(&get_format_1_directory());
    assert_eq!(expected_rows.len(), 36);
    let compact = |root: &Path| ResultStore::open(root)?.compact_tables();
    let mut observed_formats = BTreeSet::new();
    inject_at_every_step(&get_format_1_directory(), compact, simulate_crash, |root, _| {
        observed_formats.insert(list_part_formats(root));
        assert_tables_are_queryable(root);
        assert_eq!(dump_tables(root), expected_rows);
        compact(root).unwrap();
        assert_eq!((list_part_formats(root), dump_tables(root)), ([FORMAT].into(), expected_rows.clone()));
    });
    assert_eq!(observed_formats, [[1].into(), [1, FORMAT].into(), [FORMAT].into()].into());
}

#[test]
fn format_1_is_migrated_once_and_resets_attempts_after_outages() {
    let directory = create_temporary_directory();
    copy_directory(&get_format_1_directory(), directory.path());
    let store = ResultStore::open(directory.path()).unwrap();
    let list_failed_ids = || -> BTreeSet<String> {
        let ids =
            store.read_snapshot(|snapshot| snapshot.map_entries(|entry| (entry.attempts > 0).then_some(entry.id)));
        ids.unwrap().into_iter().flatten().collect()
    };
    let expected_ids = ["cut 1", "cut 2", "tomogram"].map(String::from).into();
    assert_eq!(list_failed_ids(), expected_ids);
    store.compact_tables().unwrap();
    let head = store.journal.read_head().unwrap();
    store.compact_tables().unwrap();
    assert_eq!((list_failed_ids(), store.journal.read_head().unwrap()), (expected_ids, head));
}

#[test]
fn format_1_entries_with_lost_detections_become_failures() {
    let directory = create_temporary_directory();
    copy_directory(&get_format_1_directory(), directory.path());
    let batch = &Batch::list_all(directory.path()).unwrap()[0];
    fs::remove_file(directory.path().join(batch.get_part_path::<DetectionRow>())).unwrap();
    ResultStore::open(directory.path()).unwrap().compact_tables().unwrap();
    let entries = select_all::<EntryRow>(directory.path(), EntryRow::NAME).into_iter();
    let ids: Vec<_> =
        entries.filter(|entry| entry.cause.as_deref() == Some("missing rows")).map(|entry| entry.id).collect();
    assert_eq!(ids, ["EMD-10000", "EMD-9999", "coarse.mrc"]);
}

#[test]
fn new_optional_column_and_new_table_are_added_to_current_format() {
    row! {
        /// `Detection` before its optional columns were added.
        struct OldDetection {
            rank: u32 => "rank",
            kind: Kind => "kind",
            pose: Pose => "",
            score: f32 => "score",
            occupancy: f32 => "occupancy",
        }
    }
    let directory = create_initial_results();
    let root = directory.path();
    for item in fs::read_dir(root.join(DetectionRow::NAME)).unwrap() {
        let path = item.unwrap().path();
        let old_part = part::read_part::<Keyed<OldDetection>>(&path).unwrap();
        fs::write(&path, part::encode_part(&old_part.rows, &old_part.settings).unwrap()).unwrap();
    }
    fs::remove_dir_all(root.join(TrueAntibody::NAME)).unwrap();
    ResultStore::open(root).unwrap().compact_tables().unwrap();
    for item in fs::read_dir(root.join(DetectionRow::NAME)).unwrap() {
        assert!(part::read_column_names(&item.unwrap().path()).unwrap().unwrap().contains(&"forced".to_owned()));
    }
    assert_eq!(disk::list_directory(&root.join(TrueAntibody::NAME)).unwrap(), ["empty.parquet"]);
    assert_eq!(summarize_parts(root), BEFORE);
}
