//! What happens to a stored result when its inputs are replaced, removed or moved.

use std::fs;

use crate::fixture::*;
use crate::local::create_demo_structure;

#[test]
fn result_is_dropped_when_id_refers_to_other_skipped_or_missing_map() {
    let coarse_map = encode_mrc(&create_sphere(16, 6.0, 0), 6.0);
    for (map, exit_status, status) in
        [("coarse.mrc", 0, "skipped"), ("missing.mrc", 3, "failed"), ("a.mrc", 0, "skipped")]
    {
        let directory = TestDirectory::new();
        directory.write_file("a.mrc", create_small_map(0));
        directory.write_file("maps.csv", "id,map,note\nx,a.mrc,with nanobody\n");
        run_and_assert_status(0, directory.create_command(&["run", "maps.csv"]).args(SINGLE_DETECTION_ARGS));
        directory.write_file(if map == "a.mrc" { map } else { "coarse.mrc" }, &coarse_map);
        directory.write_file("maps.csv", format!("id,map,note\nx,{map},apo control\n"));
        run_and_assert_status(exit_status, &mut directory.create_command(&["run", "maps.csv"]));
        let row = &directory.read_entries()["x"];
        assert_eq!(row["status"], status, "{map}");
        assert_contains(&row["extra"], "apo control");
        assert_eq!(directory.read_table("detections"), []);
        assert_eq!(directory.list_file_names("results/structures"), [""; 0]);
    }
}

#[test]
fn result_retains_its_own_labels_when_new_file_content_fails() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_small_map(0));
    directory.write_file("maps.csv", "id,map,note\nx,a.mrc,with nanobody\n");
    run_and_assert_status(0, &mut directory.create_command(&["run", "maps.csv"]));
    directory.write_file("a.mrc", &create_small_map(1)[..3000]);
    directory.write_file("maps.csv", "id,map,note\nx,a.mrc,apo control\n");
    run_and_assert_status(3, &mut directory.create_command(&["run", "maps.csv"]));
    assert_contains(&directory.read_entries()["x"]["extra"], "with nanobody");
}

#[test]
fn run_refuses_other_file_with_same_relative_path_in_manifest() {
    let directory = TestDirectory::new();
    for (seed, job) in [(1, "job1"), (2, "job2")] {
        directory.write_file(&format!("{job}/run.mrc"), create_small_map(seed));
        directory.write_file(&format!("{job}/lists/maps.csv"), "map\n../run.mrc\n");
    }
    run_and_assert_status(0, &mut directory.create_command(&["run", "job1/lists/maps.csv"]));
    let before = directory.read_results();
    assert_contains(
        &run_and_assert_status(1, &mut directory.create_command(&["run", "job2/lists/maps.csv"])),
        "both have the id",
    );
    assert_eq!(directory.read_results(), before);
}

#[test]
fn truth_survives_transient_missing_structure() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_small_map(0));
    directory.write_file("model.cif", create_demo_structure());
    directory.write_file("maps.csv", "map,structure\na.mrc,model.cif\n");
    run_and_assert_status(0, &mut directory.create_command(&["run", "maps.csv"]));
    let before = directory.read_results();
    fs::rename(directory.get_path("model.cif"), directory.get_path("hidden")).unwrap();
    assert_contains(&run_and_assert_status(3, &mut directory.create_command(&["run", "maps.csv"])), "model.cif");
    assert_eq!(directory.read_table("truth").len(), 2);
    fs::rename(directory.get_path("hidden"), directory.get_path("model.cif")).unwrap();
    assert_contains(
        &run_and_assert_status(0, &mut directory.create_command(&["run", "maps.csv"])),
        "Already up to date",
    );
    assert_eq!(directory.read_results(), before);
}

#[test]
fn moved_project_is_up_to_date_and_gets_new_paths() {
    let directory = TestDirectory::new();
    directory.write_file("before/a.mrc", create_small_map(0));
    directory.write_file("before/model.cif", create_demo_structure());
    directory.write_file("before/maps.csv", "map,structure\na.mrc,model.cif\n");
    run_and_assert_status(0, directory.create_command(&["run", "before/maps.csv"]).args(SINGLE_DETECTION_ARGS));
    fs::rename(directory.get_path("before"), directory.get_path("after")).unwrap();
    for _ in 0..2 {
        assert_contains(
            &run_and_assert_status(0, &mut directory.create_command(&["run", "after/maps.csv"])),
            "Already up to date: 1 entry",
        );
    }
    let row = &directory.read_entries()["a.mrc"];
    assert_contains(&row["map"], "after/a.mrc");
    assert_contains(&row["structure"], "after/model.cif");
    assert_contains(&fs::read_to_string(directory.get_path("results/structures/a.mrc.py")).unwrap(), "after/a.mrc");
}

#[test]
fn urls_that_differ_only_in_query_have_separate_results() {
    let (emdb, directory) = (MockEmdb::with_maps([1]), TestDirectory::new());
    let urls = ["token=first", "token=second", "sigma_map=1"]
        .map(|query| format!("{}{}?{query}", emdb.server.url, get_map_path(1)));
    for url in urls.iter().chain(&urls[..2]) {
        run_and_assert_status(0, &mut emdb.create_command(&directory, &["run", url]));
    }
    assert_eq!((directory.read_entries().len(), emdb.take_downloads()), (3, vec![1, 1, 1]));
}

#[test]
fn result_survives_failed_download_after_token_rotation() {
    let (emdb, directory) = (MockEmdb::with_maps([1]), TestDirectory::new());
    for (token, exit_status) in [("first", 0), ("second", 3)] {
        directory.write_file("maps.csv", format!("id,map\nx,{}{}?token={token}\n", emdb.server.url, get_map_path(1)));
        let mut command = emdb.create_command(&directory, &["run", "maps.csv", "--retries=0"]);
        run_and_assert_status(exit_status, command.args(SINGLE_DETECTION_ARGS));
        emdb.server.remove_file(&get_map_path(1));
    }
    let row = &directory.read_entries()["x"];
    assert_eq!((&*row["status"], &*row["retry_status"]), ("ok", "failed"));
    assert_eq!(
        (directory.read_table("detections").len(), directory.list_file_names("results/structures").len()),
        (1, 3)
    );
}

#[test]
fn forced_detections_are_not_matched() {
    let directory = TestDirectory::new();
    directory.write_file("model.cif", create_demo_structure());
    let mut command = directory.create_command(&["run", "--structure=model.cif", "--count=4"]);
    run_and_assert_status(0, command.arg(get_demo_path("demo/6zcz.mrc.gz")));
    assert_eq!(directory.read_table("detections").len(), 4);
    assert_eq!(directory.read_table("matches").iter().map(|row| &row["outcome"]).collect::<Vec<_>>(), ["hit"; 2]);
}
