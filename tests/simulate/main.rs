//! The `simulate` command, and training scenes.

#[path = "../common/mod.rs"]
mod common;
mod scenes;

use std::path::Path;
use std::process::Output;

use common::crai_batch;
use crai_batch::geometry::{Kind, Pose, Volume, create_pose};
use crai_batch::map;
use crai_batch::schema::rows::StructureStatus;
use crai_batch::simulate::{ImagingOptions, collect_scatterers, simulate_map};
use crai_batch::structure::{Structure, StructureFormat};
use crai_batch::template::write_placed_templates;
use crai_batch::truth::Reference;

fn create_structure_file() -> Vec<u8> {
    let fv = create_pose([100.0, -40.0, 7.0], [0.5, 0.5, -0.5, 0.5]);
    write_placed_templates(&[(Kind::Fv, fv), (Kind::Vhh, Pose::translation(150.0, -40.0, 7.0))], StructureFormat::Cif)
}

fn create_reference() -> Reference {
    Reference::new(vec![(String::new(), Structure::from_bytes(&create_structure_file()).unwrap())], &[]).unwrap()
}

fn create_structure_directory() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("pair, v2.cif"), create_structure_file()).unwrap();
    directory
}

fn run_simulate(directory: impl AsRef<Path>, options: &str) -> Output {
    crai_batch().current_dir(directory).args(["simulate", "."]).args(options.split_whitespace()).output().unwrap()
}

fn simulate_volume(resolution: f64, noise: f64) -> Volume {
    let imaging = ImagingOptions { resolution, noise, voxel_size: 2.0, box_size: None, level_count: None, seed: 1 };
    simulate_map(&collect_scatterers(&create_reference()), &imaging).unwrap().0
}

fn compute_rms(values: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = values.len() as f32;
    (values.map(|value| value * value).sum::<f32>() / count).sqrt()
}

#[test]
fn simulate_writes_truth_manifest_and_maps_that_overlay_the_structure() {
    let directory = create_structure_directory();
    assert!(run_simulate(&directory, "--resolution 5,8 --box 64 --voxel-size 1.8").status.success());
    let output_directory = directory.path().join("simulated");
    let truth = std::fs::read_to_string(output_directory.join("truth.tsv")).unwrap();
    assert_eq!(truth.lines().count(), 5);
    assert!(truth.contains("pair, v2_8A\tfv\tH1\tL1\t100.00\t-40.00\t7.00\t"), "{truth}");
    let rows: Vec<_> =
        csv::Reader::from_path(output_directory.join("manifest.csv")).unwrap().records().map(Result::unwrap).collect();
    assert_eq!(rows.iter().map(|row| &row[3]).collect::<Vec<_>>(), ["5", "8"]);
    for row in rows {
        let map = map::read_map(&output_directory.join(&row[1]), map::MapOptions::default()).unwrap();
        assert!(output_directory.join(&row[2]).is_file() && map.header.size == [64; 3]);
        let reference = create_reference();
        let compute_overlay = |x: f64| reference.align_to_map(&map.lanczos, &Pose::translation(x, x, x)).overlay;
        assert!(compute_overlay(0.0) > compute_overlay(1.0).max(compute_overlay(-1.0)));
        assert_eq!(reference.align_to_map(&map.lanczos, &Pose::identity()).status, StructureStatus::Ok);
    }
}

#[test]
fn noise_depends_only_on_seed() {
    let directory = create_structure_directory();
    let simulate_with_seed = |seed: u32| {
        assert!(run_simulate(&directory, &format!("--resolution 8 --seed {seed}")).status.success());
        std::fs::read(directory.path().join("simulated/pair, v2.mrc.gz")).unwrap()
    };
    assert!(simulate_with_seed(1) == simulate_with_seed(1) && simulate_with_seed(1) != simulate_with_seed(2));
}

#[test]
fn noise_is_requested_fraction_of_peak() {
    let (clean, noisy) = (simulate_volume(5.0, 0.0), simulate_volume(5.0, 0.2));
    assert_eq!(clean.data.iter().copied().fold(0.0, f32::max), 1.0);
    assert!((compute_rms(clean.data.iter().zip(noisy.data).map(|(a, b)| a - b)) - 0.2).abs() < 1e-3);
}

#[test]
fn worse_resolution_gives_smoother_map() {
    let roughness = [4.5, 7.0, 12.0].map(|resolution| {
        let map = simulate_volume(resolution, 0.0).data;
        compute_rms(map.windows(2).map(|pair| pair[1] - pair[0])) / compute_rms(map.iter().copied())
    });
    assert!(roughness[0] > 1.2 * roughness[1] && roughness[1] > 1.2 * roughness[2], "{roughness:?}");
}

#[test]
fn invalid_options_fail_and_preserve_foreign_files() {
    let directory = create_structure_directory();
    std::fs::write(directory.path().join("manifest.csv"), "map\nprecious.mrc\n").unwrap();
    for (options, status, cause) in [
        ("--box 16", 1, "raise --box"),
        ("--noise NaN", 2, "from 0 to 10"),
        ("--resolution 4,4", 1, "would both have the id"),
        ("-o .", 1, "did not write it"),
    ] {
        let output = run_simulate(&directory, options);
        assert_eq!(output.status.code(), Some(status), "{options}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
    assert_eq!(std::fs::read_to_string(directory.path().join("manifest.csv")).unwrap(), "map\nprecious.mrc\n");
}

#[test]
fn edited_and_foreign_files_in_a_simulation_directory_are_preserved() {
    for file_name in ["pair, v2.mrc.gz", "truth.tsv", "other.mrc.gz"] {
        let directory = create_structure_directory();
        assert!(run_simulate(&directory, "--resolution 8").status.success());
        std::fs::write(directory.path().join("other.cif"), create_structure_file()).unwrap();
        let path = directory.path().join("simulated").join(file_name);
        std::fs::write(&path, "user data").unwrap();
        assert_eq!(run_simulate(&directory, "--resolution 8").status.code(), Some(1), "{file_name}");
        assert_eq!(std::fs::read_to_string(path).unwrap(), "user data");
    }
}

#[test]
fn simulation_without_ownership_records_is_replaced() {
    let directory = create_structure_directory();
    assert!(run_simulate(&directory, "--resolution 8").status.success());
    std::fs::remove_dir_all(directory.path().join("simulated/.crai-batch")).unwrap();
    assert!(run_simulate(&directory, "--resolution 9").status.success());
}

#[test]
fn manifest_preserves_ids_that_resemble_comments_or_formulas_or_differ_in_case() {
    let (directory, ids) = (tempfile::tempdir().unwrap(), ["#A1", "=1+1", "Fab", "fab"]);
    ids.iter()
        .for_each(|id| std::fs::write(directory.path().join(format!("{id}.cif")), create_structure_file()).unwrap());
    assert!(run_simulate(&directory, "--resolution 9").status.success());
    let manifest = directory.path().join("simulated/manifest.csv");
    let entries = crai_batch::manifest::read_inputs(&[manifest.display().to_string()]).unwrap().entries;
    assert_eq!(entries.iter().map(|entry| &entry.id).collect::<Vec<_>>(), ids);
    let paths: Vec<String> = entries.iter().map(|entry| entry.map.to_string()).collect();
    assert!(paths.iter().all(|path| Path::new(path).is_file()) && !paths[2].eq_ignore_ascii_case(&paths[3]));
    for table in [manifest.clone(), manifest.with_file_name("truth.tsv")] {
        assert!(!std::fs::read_to_string(table).unwrap().contains("\n="));
    }
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn recorded_sabdab_summaries_are_parsed() {
    use crai_batch::manifest::sabdab;

    for (name, pdb, date) in [
        ("sabdab2_summary_2026-08.csv", "1a2y", "1998-01-13"),
        ("sabdab_legacy_fabs_head.tsv", "8g4m", "2023-07-12"),
        ("sabdab_legacy_nano_head.tsv", "8g2y", "2023-05-10"),
    ] {
        let first = sabdab::read_summary(&common::shared("service-samples").join(name)).unwrap().unwrap().remove(0);
        assert_eq!((first.pdb.as_str(), first.date), (pdb, date.parse().ok()));
        assert_eq!(first.is_cryo_em, name.contains("legacy"));
        assert_eq!(first.antibody.unwrap().light.is_none(), name.contains("nano"));
        assert!(first.has_antigen && first.resolution.is_some());
    }
    let split = common::shared("published-crai/splits/fab_sorted_filtered_test.csv");
    assert_eq!(sabdab::read_summary(&split).unwrap(), None);
}
