//! The options that change results, and how a directory stores them.

use std::fs;

use crai_batch::map;
use crai_batch::model::{Calibration, Model};

use crate::common::shared;
use crate::fixture::*;
use crate::local::create_demo_structure;

#[test]
fn directory_retains_settings_and_refuses_others_without_rescreen() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_small_map(1));
    directory.write_file("b.mrc", create_small_map(2));
    run_and_assert_status(0, directory.create_command(&["run", "a.mrc"]).args(SINGLE_DETECTION_ARGS));
    assert_contains(&run_and_assert_status(0, &mut directory.create_command(&["run", "b.mrc"])), "--count 1 --no-fit");
    assert_eq!(directory.read_table("detections").len(), 2);

    let before = directory.read_results();
    assert_contains(
        &run_and_assert_status(1, &mut directory.create_command(&["run", "a.mrc", "--count", "2"])),
        "--rescreen",
    );
    assert_eq!(directory.read_results(), before);

    let output =
        run_and_assert_status(0, &mut directory.create_command(&["run", "a.mrc", "--rescreen", "--reset-settings"]));
    assert_contains(&output, "earlier settings gave the results of 1 entry");
    assert!(!run_and_assert_status(0, &mut directory.create_command(&["run", "a.mrc", "b.mrc"])).contains("warning"));
    assert_eq!(directory.read_table("detections"), []);
}

#[test]
fn structure_provides_truth_count_and_crop() {
    let directory = TestDirectory::new();
    directory.write_file("model.cif", create_demo_structure());
    directory.write_file("a.mrc", create_small_map(0));
    let map = get_demo_path("demo/6zcz.mrc.gz");
    directory.write_file("maps.csv", format!("id,map,structure\nwith,{},model.cif\nwithout,a.mrc,\n", map.display()));
    run_and_assert_status(
        3,
        &mut directory.create_command(&["run", "maps.csv", "--count", "truth", "--crop-to-structure"]),
    );
    let entries = directory.read_entries();
    assert_eq!(entries["with"]["structure_status"], "ok");
    assert_eq!(entries["without"]["cause"], "no structure");
    assert_eq!(directory.read_table("truth").len(), 2);
    assert_eq!(directory.read_table("matches").iter().map(|row| &row["outcome"]).collect::<Vec<_>>(), ["hit"; 2]);
    assert!(directory.read_table("metrics").iter().any(|row| row.get("f1_ab").is_some_and(|f1| f1.parse() == Ok(1.0))));
}

#[test]
fn unreadable_structure_is_warning_until_fixed() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_small_map(0));
    directory.write_file("maps.csv", "id,map,structure\na,a.mrc,model.cif\n");
    assert_contains(
        &run_and_assert_status(0, &mut directory.create_command(&["run", "maps.csv"])),
        "screened without its structure",
    );
    assert_eq!(directory.read_entries()["a"]["structure_status"], "failed");
    assert_contains(&directory.read_entries()["a"]["warning"], "screened without its structure");
    assert_contains(
        &run_and_assert_status(0, &mut directory.create_command(&["run", "maps.csv"])),
        "Already up to date",
    );
    directory.write_file("model.cif", create_demo_structure());
    assert_contains(&run_and_assert_status(0, &mut directory.create_command(&["run", "maps.csv"])), "does not overlay");
    assert_contains(&directory.read_entries()["a"]["warning"], "does not overlay");
    directory.write_file("maps.csv", "id,map,structure,note\na,a.mrc,model.cif,new\n");
    assert_contains(
        &run_and_assert_status(0, &mut directory.create_command(&["run", "maps.csv"])),
        "Already up to date",
    );
    assert_contains(&directory.read_entries()["a"]["warning"], "does not overlay");
    assert_eq!(directory.read_table("truth").len(), 2);
}

#[test]
fn min_level_above_density_skips_map_unless_manifest_overrides_it() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_small_map(0));
    directory.write_file("maps.csv", "id,map,min_level\nhigh,a.mrc,\nlow,a.mrc,0.1\n");
    run_and_assert_status(0, &mut directory.create_command(&["run", "maps.csv", "--min-level", "50"]));
    assert_eq!(directory.read_entries().values().map(|row| &row["status"]).collect::<Vec<_>>(), ["skipped", "ok"]);
}

#[test]
fn save_occupancy_applies_to_stored_entry() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_small_map(0));
    run_and_assert_status(0, &mut directory.create_command(&["run", "a.mrc"]));
    run_and_assert_status(0, &mut directory.create_command(&["run", "a.mrc", "--save-occupancy"]));
    let bytes = fs::read(directory.get_path("results/occupancy/a.mrc.mrc")).unwrap();
    let values: Vec<_> = bytes[1024..].as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect();
    assert!(!values.is_empty() && values.iter().all(|value| (0.0..=1.0).contains(value)));
    let options = map::MapOptions { voxel_size: Some(2.0), ..map::MapOptions::default() };
    map::read_map(&directory.get_path("results/occupancy/a.mrc.mrc"), options).unwrap();
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn directory_uses_its_own_copy_of_checkpoint() {
    let directory = TestDirectory::new();
    fs::copy(shared("published-crai/narrow.pth"), directory.get_path("mine.pth")).unwrap();
    directory.write_file("a.mrc", create_small_map(0));
    directory.write_file("b.mrc", create_small_map(0));
    run_and_assert_status(
        0,
        directory
            .create_command(&["run", "a.mrc", "--model", "mine.pth", "--suppression", "plain"])
            .args(SINGLE_DETECTION_ARGS),
    );
    fs::remove_file(directory.get_path("mine.pth")).unwrap();
    run_and_assert_status(0, &mut directory.create_command(&["run", "b.mrc"]));
    let mut detections = directory.read_table("detections");
    detections.iter_mut().for_each(|row| drop(row.remove("id")));
    assert_eq!(detections[0], detections[1]);
    assert_eq!(directory.read_entries()["a.mrc"]["model"], directory.read_entries()["b.mrc"]["model"]);
}

#[test]
fn rescreen_retains_model_settings_and_occupancy_grids() {
    let (directory, bundled) = (TestDirectory::new(), Model::bundled());
    let calibration = Calibration { fit_floor: 0.125, ..*bundled.calibration() };
    directory.write_file("custom.safetensors", bundled.with_calibration(calibration, "test").unwrap().as_bytes());
    directory.write_file("a.mrc", create_small_map(0));
    let run =
        |arguments: &[&str]| run_and_assert_status(0, directory.create_command(&["run", "a.mrc"]).args(arguments));
    let get_setup = || directory.read_entries()["a.mrc"]["setup"].clone();
    run(&["--model", "custom.safetensors", "--no-fit", "--save-occupancy"]);
    let custom_setup = get_setup();

    assert_contains(&run(&["--rescreen"]), "Screened 1 entry");
    assert_eq!(get_setup(), custom_setup);
    assert_eq!(directory.list_file_names("results/occupancy"), ["a.mrc.mrc"]);

    run(&["--rescreen", "--model", "bundled"]);
    assert_ne!(get_setup(), custom_setup);
    assert_contains(
        &fs::read_to_string(directory.get_path("results/settings.json")).unwrap(),
        &Model::bundled().digest(),
    );
}

#[test]
fn rescreen_of_larger_input_set_includes_entries_of_previous_rescreen() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_small_map(1));
    directory.write_file("b.mrc", create_small_map(2));
    run_and_assert_status(0, &mut directory.create_command(&["run", "a.mrc", "b.mrc"]));
    run_and_assert_status(0, &mut directory.create_command(&["run", "a.mrc", "--rescreen"]));
    assert_contains(
        &run_and_assert_status(0, &mut directory.create_command(&["run", "a.mrc", "b.mrc", "--rescreen"])),
        "Screened 2 entries",
    );
}

#[test]
fn forced_detections_are_marked_and_not_counted_as_found() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_small_map(1));
    directory.write_file("b.mrc", create_small_map(2));
    let output = run_and_assert_status(0, &mut directory.create_command(&["run", "a.mrc", "--count", "1"]));
    assert_contains(&output, "Found no antibody");
    assert_contains(&output, "1 forced detection");
    assert_contains(
        &run_and_assert_status(0, &mut directory.create_command(&["run", "b.mrc", "--quiet"])),
        "forced 1 detection",
    );
    let entry = &directory.read_entries()["b.mrc"];
    assert_eq!(["n_fv", "n_vhh", "n_forced"].map(|column| &entry[column]), ["0", "0", "1"]);
    assert_eq!(directory.read_table("detections").iter().map(|row| &row["forced"]).collect::<Vec<_>>(), ["true"; 2]);
}

#[test]
fn every_detection_has_picture() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", encode_mrc(&create_sphere(48, 22.0, 0), 2.0));
    run_and_assert_status(
        0,
        &mut directory.create_command(&["run", "a.mrc", "--count", "14", "--no-fit", "--suppression", "plain"]),
    );
    assert_eq!(["detections", "pictures"].map(|table| directory.read_table(table).len()), [14; 2]);
}

#[test]
fn single_map_accepts_structure_and_voxel_size() {
    let directory = TestDirectory::new();
    directory.write_file("model.cif", create_demo_structure());
    directory.write_file("a.mrc", encode_mrc(&create_sphere(16, 6.0, 0), 6.0));
    let arguments = ["run", "--structure", "model.cif", "--voxel-size", "2.5", "a.mrc"];
    run_and_assert_status(0, &mut directory.create_command(&arguments));
    assert_eq!(directory.read_entries()["a.mrc"]["voxel_x"], "2.5");
    assert_eq!(directory.read_table("truth").len(), 2);
    assert_contains(&run_and_assert_status(1, directory.create_command(&arguments).arg("b.mrc")), "a single map");
}

#[test]
fn score_without_results_points_to_failures() {
    let directory = TestDirectory::new();
    directory.write_file("maps.csv", "map,structure\nmissing.mrc,model.cif\n");
    run_and_assert_status(3, &mut directory.create_command(&["run", "maps.csv"]));
    let output = run_and_assert_status(1, &mut directory.create_command(&["score", "results"]));
    assert_contains(&output, "no entry is ok");
    assert!(!output.contains("structure column"), "{output}");
}
