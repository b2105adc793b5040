//! Scans of RELION and cryoSPARC project directories.

use std::os::unix::fs::symlink;

use crai_batch::manifest::{ScanFilter, read_filtered_inputs};

use crate::fixture::*;

const RELION_FILES: &str = "default_pipeline.star MotionCorr/job002/Movies/a_frameImage.mrc Import/job001/reference.mrc \
    Class3D/job010/run_it000_class001.mrc Class3D/job010/run_it025_class001.mrc Class3D/job010/run_it025_class002.mrc \
    Class3D/job010/run_ct25_it030_class001.mrc Class3D/job010/run_ct25_it030_class002.mrc \
    Refine3D/job016/run_class001.mrc Refine3D/job016/run_it000_class001.mrc Refine3D/job016/run_half1_class001_unfil.mrc \
    PostProcess/job018/postprocess.mrc PostProcess/job018/postprocess_masked.mrc LocalRes/job019/relion_locres.mrc \
    LocalRes/job019/relion_locres_filtered.mrc Refine3D/job030/run_class001.mrc Trash/Refine3D/job020/job.star \
    Trash/Refine3D/job020/run_class001.mrc";
const CRYOSPARC_FILES: &str = "J3/job.json J3/motioncorrected/a_patch_aligned.mrc J5/job.json \
    J5/J5_class_00_00100_volume.mrc J5/J5_class_00_final_volume.mrc J5/J5_class_01_final_volume.mrc J7/job.json \
    J7/J7_004_volume_map_sharp.mrc J7/J7_005_volume_map.mrc J7/J7_005_volume_map_sharp.mrc \
    J7/J7_005_volume_map_half_A.mrc J7/J7_005_volume_mask_fsc.mrc J7/J7_005_volume_precision.mrc J9/job.json \
    J9/J9_map_locres.mrc";

fn create_project(files: &str) -> TestDirectory {
    let directory = TestDirectory::new();
    let map = encode_mrc(&create_sphere(16, 6.0, 0), 2.0);
    files.split_whitespace().for_each(|name| directory.write_file(name, &map));
    directory
}

fn create_relion_project() -> TestDirectory {
    let directory = create_project(RELION_FILES);
    symlink("job016", directory.get_path("Refine3D/best")).unwrap();
    directory
}

fn scan_ids(directory: &TestDirectory, relative_path: &str, filter: &ScanFilter) -> Vec<String> {
    let inputs =
        read_filtered_inputs(&[directory.get_path(relative_path).display().to_string()], filter, &Default::default())
            .unwrap();
    inputs.entries.into_iter().map(|entry| entry.id).collect()
}

#[test]
fn relion_project_gives_final_maps_of_each_job() {
    let directory = create_relion_project();
    let expected = [
        "Class3D/job010/run_ct25_it030_class001.mrc",
        "Class3D/job010/run_ct25_it030_class002.mrc",
        "LocalRes/job019/relion_locres_filtered.mrc",
        "PostProcess/job018/postprocess.mrc",
        "Refine3D/job016/run_class001.mrc",
        "Refine3D/job030/run_class001.mrc",
    ];
    assert_eq!(scan_ids(&directory, "", &ScanFilter::default()), expected);
    assert_eq!(scan_ids(&directory, "Refine3D/best", &ScanFilter::default()), [expected[4]]);
    assert_eq!(scan_ids(&directory, "Import/job001", &ScanFilter::default()), ["Import/job001/reference.mrc"]);
}

#[test]
fn cryosparc_project_gives_final_maps_of_each_job() {
    let expected =
        ["J5/J5_class_00_final_volume.mrc", "J5/J5_class_01_final_volume.mrc", "J7/J7_005_volume_map_sharp.mrc"];
    assert_eq!(scan_ids(&create_project(CRYOSPARC_FILES), "", &ScanFilter::default()), expected);
}

#[test]
fn similar_names_outside_a_project_are_all_screened() {
    let names = ["J1/a_it001.mrc", "J1/a_it002.mrc", "runs/job1/a_locres.mrc"];
    assert_eq!(scan_ids(&create_project(&names.join(" ")), "", &ScanFilter::default()), names);
}

#[test]
fn include_patterns_replace_automatic_selection() {
    let filter = ScanFilter::new(&["run_it025_*".into(), "Refine3D/job030/".into()], &["*class002*".into()]).unwrap();
    let expected = ["Class3D/job010/run_it025_class001.mrc", "Refine3D/job030/run_class001.mrc"];
    assert_eq!(scan_ids(&create_relion_project(), "", &filter), expected);
}

#[test]
fn jobs_screened_in_separate_runs_do_not_collide_and_exclusions_are_reported() {
    let directory = create_relion_project();
    let output = run_and_assert_status(0, &mut directory.create_command(&["run", "Refine3D/job016"]));
    assert_contains(&output, "1 earlier iteration or unsharpened map, such as Refine3D/job016/run_it000_class001.mrc");
    run_and_assert_status(0, &mut directory.create_command(&["run", "Refine3D/job030"]));
    let output = run_and_assert_status(0, &mut directory.create_command(&["run", "Refine3D", "--exclude=job030"]));
    assert_contains(&output, "1 link to another map");
    let ids: Vec<_> = directory.read_entries().into_keys().collect();
    assert_eq!(ids, ["Refine3D/job016/run_class001.mrc", "Refine3D/job030/run_class001.mrc"]);
}
