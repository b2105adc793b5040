//! `run` on files.

mod verdicts;

use std::fs;

use crai_batch::geometry::{Kind, Pose, Volume, compute_pose_error, create_pose};
use crai_batch::structure::StructureFormat;
use crai_batch::template::write_placed_templates;

use crate::common::shared;
use crate::fixture::*;

fn parse_pose(row: &Row) -> Pose {
    let parse_number = |column: &str| row[column].parse().unwrap();
    create_pose(["x", "y", "z"].map(parse_number), ["qw", "qx", "qy", "qz"].map(parse_number))
}

fn read_truth(path: &std::path::Path) -> Vec<Row> {
    let mut reader = csv::ReaderBuilder::new().delimiter(b'\t').comment(Some(b'#')).from_path(path).unwrap();
    reader.deserialize().map(Result::unwrap).collect()
}

/// Returns an mmCIF file with the demo map's antibodies.
pub fn create_demo_structure() -> Vec<u8> {
    let truth = read_truth(&get_demo_path("demo/truth.tsv"));
    let poses: Vec<_> = truth.iter().map(|row| (Kind::from_name(&row["kind"]).unwrap(), parse_pose(row))).collect();
    write_placed_templates(&poses, StructureFormat::Cif)
}

#[track_caller]
fn assert_finds_exactly(directory: &TestDirectory, truth: &[Row]) {
    let detections = directory.read_table("detections");
    assert_eq!(detections.len(), truth.len(), "{detections:#?}");
    for expected in truth {
        let is_match = |row: &Row| {
            let (distance, angle) = compute_pose_error(&parse_pose(row), &parse_pose(expected));
            row["id"] == expected["id"] && row["kind"] == expected["kind"] && distance < 1.0 && angle < 5.0
        };
        assert!(detections.iter().any(is_match), "{expected:?} is not among {detections:#?}");
    }
}

#[test]
fn run_on_demo_writes_detections_models_pictures_and_summary() {
    let directory = TestDirectory::new();
    let output = run_and_assert_status(0, directory.create_command(&["run"]).arg(get_demo_path("demo.csv")));
    assert_finds_exactly(&directory, &read_truth(&get_demo_path("demo/truth.tsv")));
    assert_eq!(directory.list_file_names("results/structures"), ["6zcz.cif", "6zcz.cxc", "6zcz.py"]);
    assert_contains(
        &fs::read_to_string(directory.get_path("results/structures/6zcz.py")).unwrap(),
        "manifests/demo/6zcz.mrc.gz",
    );
    assert_eq!(directory.read_table("pictures").len(), 2);
    let entry = &directory.read_entries()["6zcz"];
    assert_eq!((&*entry["release"], &*entry["n_forced"]), (env!("CARGO_PKG_VERSION"), "0"));
    assert_eq!(entry["template_digest"], crai_batch::template::TemplateSet::get_bundled_digest());
    assert!(!entry.contains_key("wrong_hand"), "the hand check does not run on a map with an antibody");
    assert_contains(&output, "Found 1 Fv and 1 VHH in 1 entry");
    assert_contains(&output, "results/detections/*.parquet");
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn run_on_experimental_maps_finds_exactly_their_antibodies() {
    let directory = TestDirectory::new();
    run_and_assert_status(0, directory.create_command(&["run"]).arg(shared("maps/antibody/manifest.csv")));
    let mut truth = read_truth(&shared("maps/antibody/truth.tsv"));
    for row in &mut truth {
        let (id, _) =
            directory.read_entries().into_iter().find(|(_, entry)| entry["map"].ends_with(&row["file"])).unwrap();
        row.insert("id".into(), id);
    }
    assert_finds_exactly(&directory, &truth);
    let outcomes: Vec<_> = directory.read_table("matches").into_iter().map(|row| row["outcome"].clone()).collect();
    assert_eq!(outcomes, ["hit"; 3]);
}

#[test]
fn invalid_files_become_rows_with_causes_and_other_entries_finish() {
    let directory = TestDirectory::new();
    let (plain, compressed) = (encode_mrc(&create_sphere(16, 6.0, 0), 2.0), create_small_map(0));
    let with_header =
        |offset: usize, words: [[u8; 4]; 3]| [&plain[..offset], words.as_flattened(), &plain[offset + 12..]].concat();
    let mut bad_crc = compressed.clone();
    bad_crc[compressed.len() - 6] ^= 1;
    let cases = [
        ("empty", Vec::new(), "failed", "bad map file", "empty"),
        ("cut", plain[..5000].to_vec(), "failed", "bad map file", "truncated"),
        ("cut-gzip", compressed[..5000].to_vec(), "failed", "bad map file", "truncated"),
        ("crc", bad_crc, "failed", "bad map file", "corrupt"),
        ("page", b"<!DOCTYPE html><html>Not found</html>".to_vec(), "failed", "bad map file", "HTML"),
        ("absurd", with_header(0, [60_000i32.to_le_bytes(); 3]), "failed", "bad map file", "60000"),
        ("huge", with_header(0, [1500i32.to_le_bytes(); 3]), "failed", "not enough memory", "budget"),
        ("no-voxel", with_header(40, [[0; 4]; 3]), "failed", "bad map file", "voxel_size"),
        ("coarse", encode_mrc(&create_sphere(16, 6.0, 0), 6.0), "skipped", "coarse voxels", "6.00 Å"),
        ("flat", encode_mrc(&Volume::zeros([16; 3]), 2.0), "skipped", "empty map", "constant"),
        (
            "image",
            encode_mrc(&Volume::from_fn([16, 16, 1], |[x, ..]| x as f32), 2.0),
            "skipped",
            "not a 3D density map",
            "2D",
        ),
    ];
    let mut manifest = "id,map\nmissing,missing.mrc\ngood,good.mrc\n".to_owned();
    directory.write_file("good.mrc", &compressed);
    for (id, bytes, ..) in &cases {
        directory.write_file(&format!("{id}.mrc"), bytes);
        manifest += &format!("{id},{id}.mrc\n");
    }
    directory.write_file("maps.csv", manifest);

    let output = run_and_assert_status(3, &mut directory.create_command(&["run", "maps.csv", "--memory", "1G"]));
    assert_contains(&output, "1 ok, 3 skipped, 9 failed");
    assert_contains(&output, "raise --memory");
    let entries = directory.read_entries();
    assert_eq!((&*entries["good"]["status"], &*entries["good"]["n_fv"]), ("ok", "0"));
    assert_eq!(entries["missing"]["cause"], "not found");
    for (id, _, status, cause, message) in cases {
        let row = &entries[id];
        assert_eq!((&*row["status"], &*row["cause"]), (status, cause), "{row:?}");
        assert_contains(&row["error"], message);
        assert_contains(&row["error"], &format!("{id}.mrc"));
        assert!(!row.contains_key("n_fv"), "{id} must not appear antibody-free");
    }
}

#[test]
fn summary_does_not_report_failed_map_as_antibody_free() {
    let output = run_and_assert_status(3, &mut TestDirectory::new().create_command(&["run", "typo.mrc"]));
    assert_contains(&output, "holds 1 entry: 1 failed.");
    assert!(!output.contains("no antibody"), "{output}");
}

#[test]
fn second_run_screens_only_new_failed_and_changed_entries() {
    let directory = TestDirectory::new();
    for (seed, name) in (0..).zip(["same", "rewritten", "rescaled", "relabelled", "new"]) {
        directory.write_file(&format!("{name}.mrc"), create_small_map(seed));
    }
    let rows = "id,map,voxel_size,note\nsame,same.mrc,,\nrewritten,rewritten.mrc,,\nlate,late.mrc,,\n";
    directory.write_file("maps.csv", format!("{rows}rescaled,rescaled.mrc,,\nrelabelled,relabelled.mrc,,draft\n"));
    run_and_assert_status(3, directory.create_command(&["run", "maps.csv"]).args(SINGLE_DETECTION_ARGS));
    let before = directory.read_entries();

    directory.write_file("rewritten.mrc", create_small_map(10));
    directory.write_file("late.mrc", create_small_map(11));
    directory.write_file(
        "maps.csv",
        format!("{rows}rescaled,rescaled.mrc,2.5,\nrelabelled,relabelled.mrc,,final\nnew,new.mrc,,\n"),
    );
    assert_contains(
        &run_and_assert_status(0, &mut directory.create_command(&["run", "maps.csv"])),
        "Screened 4 entries",
    );
    let after = directory.read_entries();
    let is_retained = |id: &&String| before.get(*id).is_some_and(|row| row["finished_at"] == after[*id]["finished_at"]);
    assert_eq!(after.keys().filter(is_retained).collect::<Vec<_>>(), ["relabelled", "same"]);
    assert_contains(&after["relabelled"]["extra"], "final");
    assert_eq!(directory.read_table("detections").len(), 6);

    assert_contains(
        &run_and_assert_status(0, &mut directory.create_command(&["run", "maps.csv"])),
        "Already up to date: 6 entries",
    );
    assert_eq!(directory.read_entries(), after);
}

#[test]
fn failed_attempt_retains_earlier_result_and_is_retried() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_small_map(0));
    run_and_assert_status(0, directory.create_command(&["run", "a.mrc"]).args(SINGLE_DETECTION_ARGS));
    let detections = directory.read_table("detections");
    directory.write_file("a.mrc", &create_small_map(0)[..3000]);
    for _ in 0..2 {
        run_and_assert_status(3, &mut directory.create_command(&["run", "a.mrc"]));
    }
    assert_eq!(directory.read_entries()["a.mrc"]["status"], "ok");
    assert_contains(&directory.read_entries()["a.mrc"]["retry_error"], "truncated");
    assert_eq!(directory.read_table("detections"), detections);
    assert_eq!(directory.list_file_names("results/structures"), ["a.mrc.cif", "a.mrc.cxc", "a.mrc.py"]);
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn chimerax_script_opens_decompressed_copy_of_map_with_any_name() {
    let (directory, bytes) = (TestDirectory::new(), encode_mrc(&create_sphere(16, 6.0, 0), 2.0));
    directory.write_file("maps/Å \"$a\"\\\n.map.gz", compress_gzip(&bytes));
    run_and_assert_status(0, directory.create_command(&["run", "maps"]).args(SINGLE_DETECTION_ARGS));
    let script =
        directory.list_file_names("results/structures").into_iter().find(|name| name.ends_with(".cxc")).unwrap();
    let arguments = [directory.get_path(&format!("results/structures/{script}")), directory.get_path("opened")];
    let copy = crate::common::oracle("chimerax_stand_in.py", &arguments);
    assert!(copy.ends_with(".map") && !std::path::Path::new(&copy).exists(), "{copy}");
    assert_eq!(fs::read(directory.get_path("opened")).unwrap(), bytes);
}

#[test]
fn successful_quiet_run_prints_nothing() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_small_map(0));
    assert_eq!(run_and_assert_status(0, &mut directory.create_command(&["run", "a.mrc", "--quiet"])), "");
}

#[test]
fn summary_lists_skipped_map_with_reason() {
    let directory = TestDirectory::new();
    directory.write_file("coarse.mrc", encode_mrc(&create_sphere(16, 6.0, 0), 6.0));
    let output = run_and_assert_status(0, &mut directory.create_command(&["run", "coarse.mrc"]));
    assert_contains(&output, "  coarse.mrc: ");
    assert_contains(&output, "give voxel_size");
}

#[test]
#[cfg(target_os = "linux")]
fn report_on_full_disk_names_file_and_cause() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_small_map(0));
    run_and_assert_status(0, &mut directory.create_command(&["run", "a.mrc"]));
    let output = run_and_assert_status(1, &mut directory.create_command(&["report", "results", "-o", "/dev/full"]));
    assert_contains(&output, "cannot write /dev/full: No space left");
}

#[test]
fn run_preserves_foreign_files_in_structures_directory() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_small_map(0));
    directory.write_file("maps.csv", "id,map\na,a.mrc\n");
    directory.write_file("structures/a.pdb", "a year's work");
    run_and_assert_status(
        0,
        directory.create_command(&["run", "maps.csv", "-o", ".", "--structures", "pdb"]).args(SINGLE_DETECTION_ARGS),
    );
    assert_eq!(fs::read_to_string(directory.get_path("structures/a.pdb")).unwrap(), "a year's work");
    assert!(directory.get_path("structures/a~1.pdb").exists());
}

#[test]
fn placed_models_follow_result_and_requested_format() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_small_map(0));
    directory.write_file("maps.csv", "id,map,count\n../x; y,a.mrc,1\n");
    run_and_assert_status(0, &mut directory.create_command(&["run", "maps.csv"]));
    assert_eq!(
        directory.list_file_names("results/structures"),
        ["%2E.+x%3B%20y.cif", "%2E.+x%3B%20y.cxc", "%2E.+x%3B%20y.py"]
    );

    let output = run_and_assert_status(0, &mut directory.create_command(&["run", "maps.csv", "--structures", "pdb"]));
    assert_contains(&output, "Already up to date");
    assert_eq!(
        directory.list_file_names("results/structures"),
        ["%2E.+x%3B%20y.cxc", "%2E.+x%3B%20y.pdb", "%2E.+x%3B%20y.py"]
    );

    directory.write_file("maps.csv", "id,map\n../x; y,a.mrc\n");
    run_and_assert_status(0, &mut directory.create_command(&["run", "maps.csv"]));
    assert_eq!(directory.read_table("detections"), []);
    assert_eq!(directory.list_file_names("results/structures"), [""; 0]);
}

#[test]
fn run_refuses_other_file_with_stored_default_id() {
    let directory = TestDirectory::new();
    directory.write_file("job1/run.mrc", create_small_map(1));
    directory.write_file("job2/run.mrc", create_small_map(2));
    run_and_assert_status(0, &mut directory.create_command(&["run", "job1"]));
    assert_contains(
        &run_and_assert_status(1, &mut directory.create_command(&["run", "job2"])),
        "both have the id run.mrc",
    );
    fs::rename(directory.get_path("job1"), directory.get_path("moved")).unwrap();
    run_and_assert_status(0, &mut directory.create_command(&["run", "moved"]));
    assert_contains(&directory.read_entries()["run.mrc"]["map"], "moved/run.mrc");
}

#[test]
fn run_finishes_with_memory_budget_for_one_map() {
    let directory = TestDirectory::new();
    (0..12).for_each(|seed| directory.write_file(&format!("maps/{seed}.mrc"), create_small_map(seed)));
    let output = run_and_assert_status(3, &mut directory.create_command(&["run", "maps", "--memory", "1M"]));
    let required: bytesize::ByteSize =
        output.split("needs ").nth(1).unwrap().split(" of").next().unwrap().parse().unwrap();
    let budget = (required.as_u64() * 5 / 4).to_string();
    assert_contains(
        &run_and_assert_status(
            0,
            &mut directory.create_command(&["run", "maps", "--memory", &budget, "--threads", "4"]),
        ),
        "12 ok",
    );
}

#[test]
fn usage_error_exits_2_and_startup_error_exits_1() {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_small_map(0));
    for option in ["--shard=0/4", "--count=none", "--memory=8", "--threads=0", "--pdb-url=x", "--min-level=nan"] {
        run_and_assert_status(2, &mut directory.create_command(&["run", "a.mrc", option]));
    }
    run_and_assert_status(2, &mut directory.create_command(&["run"]));
    let output = run_and_assert_status(
        2,
        &mut directory.create_command(&["run", "a.mrc", "--emdb-url=ftp://me:hunter2@127.0.0.1/emdb"]),
    );
    assert!(!output.contains("hunter2"), "{output}");
    assert_contains(&run_and_assert_status(1, &mut directory.create_command(&["run", "absent.csv"])), "absent.csv");
    assert_contains(
        &run_and_assert_status(1, &mut directory.create_command(&["run", "a.mrc", "--model", "absent.pth"])),
        "absent.pth",
    );
    assert_contains(
        &run_and_assert_status(1, &mut directory.create_command(&["run", "a.mrc", "-o", "a.mrc"])),
        "is a file",
    );
    run_and_assert_status(1, &mut directory.create_command(&["run", "a.mrc", "--device", "cuda:99"]));
    assert_eq!(directory.list_file_names(""), ["a.mrc"]);
}

#[test]
fn run_reuses_result_after_transient_missing_file() {
    let directory = TestDirectory::new();
    directory.write_file("disk/a.mrc", create_small_map(0));
    run_and_assert_status(0, &mut directory.create_command(&["run", "disk/a.mrc"]));
    let before = directory.read_entries();
    fs::rename(directory.get_path("disk"), directory.get_path("away")).unwrap();
    run_and_assert_status(3, &mut directory.create_command(&["run", "disk/a.mrc"]));
    fs::rename(directory.get_path("away"), directory.get_path("disk")).unwrap();
    assert_contains(
        &run_and_assert_status(0, &mut directory.create_command(&["run", "disk/a.mrc"])),
        "Already up to date",
    );
    assert_eq!(directory.read_entries(), before);
}

#[test]
fn commands_succeed_with_closed_output_pipe() {
    let directory = TestDirectory::new();
    let mut devices = directory.create_command(&["devices", "--device", "cpu", "--size", "0"]);
    assert_contains(&run_and_assert_status(0, &mut devices), "cpu:portable");
    directory.write_file("a.mrc", create_small_map(0));
    for mut command in
        [devices, directory.create_command(&["run", "a.mrc"]), directory.create_command(&["report", "results"])]
    {
        let (_, closed) = std::io::pipe().unwrap();
        assert!(command.stdout(closed.try_clone().unwrap()).stderr(closed).status().unwrap().success(), "{command:?}");
    }
}
