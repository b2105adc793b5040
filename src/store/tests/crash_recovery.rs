//! The commit protocol, with a crash or a concurrent process at every step.

use std::cell::Cell;
use std::io;
use std::rc::Rc;

use super::*;
use crate::store::disk::failpoint;

/// Runs `work` on a copy of `base` once for each of its steps, and `check` after each run. `interrupt` is called
/// before every step from a given one on, with the number of steps since that one.
pub(super) fn inject_at_every_step<T>(
    base: &Path,
    work: impl Fn(&Path) -> T,
    interrupt: fn(&Path, usize) -> io::Result<()>,
    mut check: impl FnMut(&Path, T),
) {
    for first_step in 0.. {
        let directory = create_temporary_directory();
        copy_directory(base, directory.path());
        let (root, steps) = (directory.path().to_owned(), Rc::new(Cell::new(0usize)));
        let counter = steps.clone();
        let hook =
            move || counter.replace(counter.get() + 1).checked_sub(first_step).map_or(Ok(()), |n| interrupt(&root, n));
        let result = failpoint::run_with_hook(hook, || work(directory.path()));
        if steps.get() <= first_step {
            return assert!(first_step > 5);
        }
        check(directory.path(), result);
    }
}

pub(super) fn simulate_crash(_: &Path, _: usize) -> io::Result<()> {
    Err(io::Error::other("killed"))
}

#[test]
fn commits_are_atomic_after_crash_at_any_step() {
    let mut seen = BTreeSet::new();
    inject_at_every_step(create_initial_results().path(), run_command, simulate_crash, |root, _| {
        ResultStore::open(root).unwrap().compact_tables().unwrap();
        let state = summarize_parts(root);
        assert!(state == BEFORE || state == COMMITTED || state == AFTER, "{state:?}");
        seen.insert(state);
        run_command(root).unwrap();
        assert_eq!(summarize_parts(root), AFTER);
        assert!(
            disk::list_directory(&root.join(JOURNAL_DIRECTORY))
                .unwrap()
                .iter()
                .all(|n| n == "head" || n.ends_with(".open"))
        );
    });
    assert_eq!(seen.len(), 3);
}

#[test]
fn read_only_snapshot_is_consistent_after_crash() {
    inject_at_every_step(create_initial_results().path(), run_command, simulate_crash, |root, _| {
        let snapshot = Snapshot::new(root, Batch::list_all(root).unwrap()).unwrap();
        let state = summarize_rows(snapshot.read_entries().unwrap(), snapshot.read_details().unwrap());
        assert!(state == BEFORE || state == COMMITTED || state == AFTER, "{state:?}");
    });
}

#[test]
fn directory_creation_resumes_after_crash() {
    inject_at_every_step(
        create_temporary_directory().path(),
        |root| open_default_writer(root).map(drop),
        simulate_crash,
        |root, _| {
            let (store, writer) = open_default_writer(root).unwrap();
            assert_eq!(fs::read(store.get_model_path(writer.get_config())).unwrap(), b"first");
            for table in ["entries", "detections", "candidates", "truth", "pictures", "matches", "metrics"] {
                assert_eq!(disk::list_directory(&root.join(table)).unwrap(), ["empty.parquet"]);
            }
        },
    );
}

#[test]
fn full_disk_is_reported_without_data_loss() {
    let fill_disk =
        |_: &Path, elapsed_steps| if elapsed_steps < 8 { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) };
    let base = create_initial_results();
    let work = |root: &Path| {
        // `open` only reads, and a full disk fails no read.
        let store = failpoint::run_without_hook(|| ResultStore::open(root))?;
        store.amend_entries(|entry| entry.id == "e" && std::mem::replace(&mut entry.attempts, 0) == 0)
    };
    inject_at_every_step(base.path(), work, fill_disk, |root, result| {
        assert!(result.err().is_none_or(|error| error.to_string().contains("is full")));
        assert_eq!(summarize_parts(root), BEFORE);
    });
}

#[test]
fn concurrent_command_neither_loses_nor_duplicates_rows() {
    let other = |root: &Path, elapsed_steps| {
        if elapsed_steps == 0 {
            let (store, mut writer) = open_default_writer(root).unwrap();
            writer.commit_records(vec![create_result("b", 4), create_result("f", 1), create_result("g", 1)]).unwrap();
            store.compact_tables().unwrap();
        }
        Ok(())
    };
    inject_at_every_step(create_initial_results().path(), run_command, other, |root, result| {
        result.unwrap();
        let expected = ["a ok 3 0", "b ok 4 0", "c ok 2 0", "d ok 1 1", "e obsolete 2 0", "f ok 1 0", "g ok 1 0"];
        assert_eq!(summarize_parts(root), expected);
    });
}

#[test]
fn read_is_isolated_from_concurrent_rewrite() {
    let other = |root: &Path, elapsed_steps| {
        if elapsed_steps == 0 { run_command(root).map_err(io::Error::other) } else { Ok(()) }
    };
    inject_at_every_step(create_initial_results().path(), summarize_snapshot, other, |_, state| {
        assert_eq!(state, AFTER)
    });

    let directory = create_initial_results();
    let mut has_interfered = false;
    let read = |tables: &Snapshot| {
        let entries = tables.read_entries()?;
        if !std::mem::replace(&mut has_interfered, true) {
            run_command(directory.path())?;
        }
        Ok((entries, tables.read_details()?))
    };
    let (entries, detections) = ResultStore::open(directory.path()).unwrap().read_snapshot(read).unwrap();
    assert_eq!(summarize_rows(entries, detections), AFTER);
}

#[test]
fn suspended_writer_stages_discarded_append_again() {
    let discard_open_appends = |root: &Path, elapsed_steps| {
        for name in disk::list_directory(&root.join(JOURNAL_DIRECTORY)).unwrap().iter().filter(|n| n.ends_with(".open"))
        {
            let stale_time = std::time::SystemTime::now() - std::time::Duration::from_secs(7200);
            if elapsed_steps == 0 {
                fs::File::open(root.join(JOURNAL_DIRECTORY).join(name))?.set_modified(stale_time)?;
                ResultStore::open(root).unwrap().compact_tables().unwrap();
                assert!(!root.join(JOURNAL_DIRECTORY).join(name).exists());
            }
        }
        Ok(())
    };
    let work = |root: &Path| open_default_writer(root)?.1.commit_records(vec![create_result("f", 1)]);
    inject_at_every_step(create_initial_results().path(), work, discard_open_appends, |root, result| {
        result.unwrap();
        assert_eq!(summarize_parts(root).last().unwrap(), "f ok 1 0");
    });
}

#[test]
fn concurrent_writers_store_each_entry_once() {
    let directory = create_temporary_directory();
    std::thread::scope(|scope| {
        for shard in 0..6 {
            let root = directory.path();
            scope.spawn(move || {
                let (store, mut writer) = open_default_writer(root).unwrap();
                for n in 0..12 {
                    writer
                        .commit_records(vec![
                            create_result(&format!("own {shard} {n}"), 1),
                            create_result(&format!("shared {n}"), 2),
                        ])
                        .unwrap();
                    if n % 4 == 3 {
                        store.compact_tables().unwrap();
                    }
                }
            });
        }
    });
    assert_eq!(summarize_parts(directory.path()).len(), 6 * 12 + 12);
}

#[test]
fn commit_cost_and_part_count_stay_bounded() {
    let directory = create_temporary_directory();
    let (store, mut writer) = open_default_writer(directory.path()).unwrap();
    let count_parts = || disk::list_directory(&directory.path().join("entries")).unwrap().len();
    let mut step_counts = Vec::new();
    for n in 0..140 {
        let steps = Rc::new(Cell::new(0));
        let counter = steps.clone();
        let hook = move || {
            counter.set(counter.get() + 1);
            Ok(())
        };
        failpoint::run_with_hook(hook, || writer.commit_records(vec![create_result(&n.to_string(), 1)])).unwrap();
        step_counts.push(steps.get());
        assert!(count_parts() < 70);
    }
    assert_eq!(step_counts.iter().filter(|&&cost| cost != step_counts[0]).count(), 2, "only the two merges cost more");
    store.compact_tables().unwrap();
    assert_eq!((count_parts(), summarize_parts(directory.path()).len()), (2, 140));
}
