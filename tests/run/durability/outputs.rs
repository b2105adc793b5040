//! Ownership of output files, lost parts, and ChimeraX scripts.

use std::fs;

use crate::common::oracle;
use crate::fixture::*;
use crate::local::create_demo_structure;

fn read_text(directory: &TestDirectory, path: &str) -> String {
    fs::read_to_string(directory.get_path(path)).unwrap()
}

#[test]
fn run_preserves_foreign_and_modified_files() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_small_map(0));
    directory.write_file("structures/spike.pdb", create_demo_structure());
    directory.write_file("occupancy/spike.mrc", "user's grid");
    directory.write_file("maps.csv", "id,map,structure\nspike,a.mrc,structures/spike.pdb\n");
    let run = |options: &[&str]| {
        run_and_assert_status(
            0,
            directory.create_command(&["run", "maps.csv", "-o", "."]).args(SINGLE_DETECTION_ARGS).args(options),
        )
    };
    run(&[]);
    directory.write_file("structures/spike.cif", "user's edit");
    assert_contains(&run(&["--rescreen", "--structures=pdb", "--save-occupancy"]), "wrote ./structures/spike~1.pdb");
    assert_contains(&read_text(&directory, "structures/spike~1.cxc"), "spike~1.pdb");
    assert_eq!(directory.list_file_names("occupancy"), ["spike.mrc", "spike~1.mrc"]);
    run(&["--rescreen", "--structures=none"]);

    assert_eq!(directory.list_file_names("structures"), ["spike.cif", "spike.pdb"]);
    assert!(fs::read(directory.get_path("structures/spike.pdb")).unwrap() == create_demo_structure());
    assert_eq!(read_text(&directory, "structures/spike.cif"), "user's edit");
    assert_eq!(read_text(&directory, "occupancy/spike.mrc"), "user's grid");
}

#[test]
fn foreign_table_and_foreign_report_target_are_refused() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_small_map(0));
    directory.write_file("results/metrics/all.parquet", "user's table");
    assert_contains(
        &run_and_assert_status(1, &mut directory.create_command(&["run", "a.mrc"])),
        "cannot replace results/metrics/all.parquet",
    );
    assert_eq!(read_text(&directory, "results/metrics/all.parquet"), "user's table");

    run_and_assert_status(0, &mut directory.create_command(&["run", "a.mrc", "-o", "other"]));
    assert_contains(
        &run_and_assert_status(1, &mut directory.create_command(&["report", "other", "-o", "a.mrc"])),
        "cannot replace a.mrc",
    );
    assert!(fs::read(directory.get_path("a.mrc")).unwrap() == create_small_map(0));
    for _ in 0..2 {
        run_and_assert_status(0, &mut directory.create_command(&["report", "other"]));
    }
}

#[test]
fn ids_that_differ_in_case_get_distinct_file_names() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_small_map(0));
    directory.write_file("maps.csv", "id,map\nFab,a.mrc\nfab,a.mrc\n");
    let list_names_after_run = || {
        run_and_assert_status(
            0,
            directory.create_command(&["run", "maps.csv", "--rescreen"]).args(SINGLE_DETECTION_ARGS),
        );
        directory.list_file_names("results/structures")
    };
    let names = list_names_after_run();
    let folded_names: std::collections::HashSet<_> = names.iter().map(|name| name.to_lowercase()).collect();
    assert_eq!(folded_names.len(), 6, "{names:?}");
    assert_eq!(list_names_after_run(), names);
}

#[test]
fn entries_of_deleted_part_are_reported_and_screened_again() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_small_map(0));
    let run = || run_and_assert_status(0, directory.create_command(&["run", "a.mrc"]).args(SINGLE_DETECTION_ARGS));
    run();
    let expected_results = directory.read_results();
    let part_path = format!("results/detections/{}", directory.list_file_names("results/detections")[0]);
    fs::remove_file(directory.get_path(&part_path)).unwrap();
    assert_contains(
        &run_and_assert_status(0, &mut directory.create_command(&["compact", "results"])),
        &format!("{part_path} is missing"),
    );
    assert_eq!(directory.read_entries()["a.mrc"]["cause"], "missing rows");
    run();
    assert_eq!(directory.read_results(), expected_results);
}

#[test]
fn script_sets_stored_origin_after_voxel_size() {
    let directory = TestDirectory::new();
    let mut bytes = encode_mrc(&create_sphere(16, 6.0, 0), 2.0);
    bytes[196..208].copy_from_slice([100f32, -50.0, 25.0].map(f32::to_le_bytes).as_flattened());
    directory.write_file("a.mrc", bytes);
    directory.write_file("maps.csv", "id,map,voxel_size\na,a.mrc,2.2\n");
    // The second run restores the script from the tables.
    for _ in 0..2 {
        run_and_assert_status(0, directory.create_command(&["run", "maps.csv"]).args(SINGLE_DETECTION_ARGS));
        let row = &directory.read_entries()["a"];
        let origin = ["origin_x", "origin_y", "origin_z"].map(|name| row[name].parse::<f64>().unwrap().to_string());
        assert_ne!(origin[0], "0");
        let expected = format!("voxelSize 2.2\nvolume ##name=\"a_map\" origin {}\n", origin.join(","));
        assert_contains(&read_text(&directory, "results/structures/a.cxc"), &expected);
        fs::remove_dir_all(directory.get_path("results/structures")).unwrap();
    }
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn script_opens_map_and_structure_after_results_are_moved() {
    let directory = TestDirectory::new();
    directory.write_file("project/a.mrc", encode_mrc(&create_sphere(16, 6.0, 0), 2.0));
    directory.write_file("project/a.cif", create_demo_structure());
    directory.write_file("project/maps.csv", "id,map,structure\na,a.mrc,a.cif\n");
    run_and_assert_status(
        0,
        directory.create_command(&["run", "project/maps.csv", "-o", "project/results"]).args(SINGLE_DETECTION_ARGS),
    );
    let move_path =
        |source: &str, target: &str| fs::rename(directory.get_path(source), directory.get_path(target)).unwrap();
    let list_opened_paths = |results: &str| {
        let script_path = directory.get_path(&format!("{results}/structures/a.cxc"));
        oracle("chimerax_stand_in.py", &[script_path, directory.get_path("opened")])
    };

    move_path("project/results", "results");
    let project_path = directory.get_path("project").canonicalize().unwrap();
    assert_eq!(list_opened_paths("results"), format!("{0}/a.mrc\n{0}/a.cif", project_path.display()));
    move_path("results", "project/results");
    move_path("project", "copy");
    assert_eq!(list_opened_paths("copy/results"), "../../a.mrc\n../../a.cif");
}
