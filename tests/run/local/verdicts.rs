//! Corrections, verdicts, `--threshold` and `--json`.

use std::fs;
use std::path::Path;

use crai_batch::geometry::{Point, Vector, Volume, iter_indices};
use crai_batch::map::{MapOptions, Placement, read_map, write_mrc};
use crai_batch::numeric::fft::{Complex32, Spectrum};
use crai_batch::structure::Structure;
use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::common::shared;
use crate::fixture::*;

const CORRECTION_COLUMNS: [&str; 4] = ["wrong_hand", "inverted_contrast", "wrong_voxel_size", "artefact_removed"];

fn read_tsv(path: &Path) -> Vec<Row> {
    let mut reader = csv::ReaderBuilder::new().delimiter(b'\t').comment(Some(b'#')).from_path(path).unwrap();
    reader.deserialize().map(Result::unwrap).collect()
}

fn parse_vector(row: &Row, columns: [&str; 3]) -> Vector {
    columns.map(|column| row[column].parse::<f64>().unwrap()).into()
}

/// Returns a demo map with voxels of `voxel_size` Å, and the position of its first voxel.
fn read_demo_map(name: &str, voxel_size: f64) -> (Volume, Point) {
    let read = |voxel_size| read_map(&get_demo_path(name), MapOptions { voxel_size, ..MapOptions::default() }).unwrap();
    let header = read(None).header;
    (read(Some(header.voxel_size[0] * 2.0 / voxel_size)).lanczos.volume, header.origin)
}

fn transform_values(volume: &Volume, mut transform: impl FnMut([usize; 3], f32) -> f32) -> Volume {
    Volume::from_fn(volume.size, |index| transform(index, volume.get_value(index)))
}

/// `compute_gain` takes the frequency vector in cycles per voxel.
fn filter_volume(volume: &Volume, compute_gain: impl Fn(Vector) -> f64) -> Volume {
    let mut spectrum = Spectrum::compute(volume.data.iter().map(Complex32::from).collect(), volume.size, 0.5);
    let frequencies = [0, 1, 2].map(|axis| spectrum.list_frequencies(axis));
    for (coefficient, index) in spectrum.coefficients.iter_mut().zip(iter_indices(volume.size)) {
        *coefficient *= compute_gain(Vector::from_fn(|axis, _| frequencies[axis][index[axis]].into())) as f32;
    }
    Volume { size: volume.size, data: spectrum.invert().iter().map(|value| value.re).collect() }
}

fn encode_placed_map(volume: &Volume, voxel_size: f64) -> Vec<u8> {
    let mut bytes = Vec::new();
    write_mrc(&mut bytes, volume, &Placement::from_cubic_voxels(Point::new(5.0, -20.0, 33.0), voxel_size)).unwrap();
    bytes
}

/// Returns the kind of each detection of `entry`, and its voxel index in the entry's file.
fn list_detection_indices(entry: &Row, detections: &[Row]) -> Vec<(String, Vector)> {
    let compute_index = |detection: &Row| {
        let offset =
            parse_vector(detection, ["x", "y", "z"]) - parse_vector(entry, ["origin_x", "origin_y", "origin_z"]);
        let mut index = offset.component_div(&parse_vector(entry, ["voxel_x", "voxel_y", "voxel_z"]));
        if entry.get("wrong_hand").is_some_and(|flag| flag == "true") {
            index.z = entry["box_z"].parse::<f64>().unwrap() - 1.0 - index.z;
        }
        (detection["kind"].clone(), index)
    };
    detections.iter().filter(|detection| detection["id"] == entry["id"]).map(compute_index).collect()
}

#[test]
fn altered_maps_are_corrected_and_give_their_antibodies() {
    const VOXEL_SIZE: f64 = 1.4;
    let (directory, (clean, origin)) = (TestDirectory::new(), read_demo_map("demo/6zcz.mrc.gz", VOXEL_SIZE));
    let (size, peak) = (clean.size, clean.data.iter().copied().fold(0.0, f32::max));
    let mirror = |volume: &Volume| Volume::from_fn(size, |[x, y, z]| volume.get_value([x, y, size[2] - 1 - z]));
    let inverted = transform_values(&clean, |_, value| 3.0 - value);
    let add_blob = |height: f32, width: f32| {
        let compute_square = |index: [usize; 3]| index.iter().map(|&i| (i as f32 - 6.0).powi(2)).sum::<f32>();
        transform_values(&clean, |index, value| value + height * peak * (-compute_square(index) / width.powi(2)).exp())
    };
    let hot_voxels = transform_values(&clean, |index, value| match index {
        [2, 2, 9] => 1e7 * peak,
        [12, 3, 9] => 3e6 * peak,
        _ => value,
    });
    let filled = transform_values(&clean, |[_, _, z], value| if z < 3 { -9999.0 * peak } else { value });
    let scattered =
        transform_values(&clean, |[x, y, z], value| if (x + 7 * y + 3 * z) % 97 == 0 { 1e6 } else { value });
    let mut unsigned = encode_placed_map(&clean, VOXEL_SIZE)[..1024].to_vec();
    unsigned[12..16].fill(0);
    unsigned[76..84].copy_from_slice([0f32, 255.0].map(f32::to_le_bytes).as_flattened());
    unsigned.extend(clean.data.iter().map(|value| (110.0 + 145.0 * value / peak) as u8));

    let encode = |volume: &Volume| encode_placed_map(volume, VOXEL_SIZE);
    let cases: [(&str, Vec<u8>, &[&str]); 12] = [
        ("clean", encode(&clean), &[]),
        ("mirrored", encode(&mirror(&clean)), &["wrong_hand"]),
        ("inverted", encode(&inverted), &["inverted_contrast"]),
        ("mirrored_inverted", encode(&mirror(&inverted)), &["wrong_hand", "inverted_contrast"]),
        ("default_size", encode_placed_map(&clean, 1.0), &["wrong_voxel_size"]),
        ("miscalibrated", encode_placed_map(&clean, VOXEL_SIZE * 1.04), &[]),
        ("unsigned", unsigned, &[]),
        ("bright_blob", encode(&add_blob(12.0, 8.0)), &["artefact_removed"]),
        ("dark_blob", encode(&add_blob(-12.0, 8.0)), &[]),
        ("hot_voxels", encode(&hot_voxels), &["artefact_removed"]),
        ("filled", encode(&filled), &["artefact_removed"]),
        ("scattered_fill", encode(&scattered), &[]),
    ];
    cases.iter().for_each(|(id, bytes, _)| directory.write_file(&format!("{id}.mrc"), bytes));
    let manifest: String = cases.iter().map(|(id, ..)| format!("{id},{id}.mrc\n")).collect();
    directory.write_file("maps.csv", format!("id,map\n{manifest}"));
    let output = run_and_assert_status(0, &mut directory.create_command(&["run", "maps.csv"]));
    assert_contains(&output, "mirrored_inverted: the map was corrected for: wrong hand (flipped along z), inverted");

    let (entries, detections) = (directory.read_entries(), directory.read_table("detections"));
    for (id, _, expected_corrections) in cases {
        let (entry, found) = (&entries[id], list_detection_indices(&entries[id], &detections));
        let is_set = |column: &&str| entry.get(*column).is_some_and(|flag| flag == "true");
        // The proposal network clamps negative density, so a dark artefact may be harmless.
        let columns = &CORRECTION_COLUMNS[..if id == "dark_blob" { 3 } else { 4 }];
        assert_eq!(columns.iter().copied().filter(is_set).collect::<Vec<_>>(), expected_corrections, "{entry:?}");
        assert_eq!((&*entry["verdict"], found.len()), ("positive", 2), "{entry:?}");
        for antibody in read_tsv(&get_demo_path("demo/truth.tsv")) {
            let mut expected = (parse_vector(&antibody, ["x", "y", "z"]) - origin.coords) / VOXEL_SIZE;
            if id.starts_with("mirrored") {
                expected.z = (size[2] - 1) as f64 - expected.z;
            }
            let is_match =
                |(kind, index): &(String, Vector)| *kind == antibody["kind"] && (index - expected).norm() < 1.0;
            assert!(found.iter().any(is_match), "{id}: {expected:?} is not among {found:?}");
        }
        let estimate: f64 = entry["estimated_voxel_size"].parse().unwrap();
        assert!((estimate / VOXEL_SIZE - 1.0).abs() < 0.02, "{id}: {estimate}");
    }

    let read_script =
        |name: &str| fs::read_to_string(directory.get_path(&format!("results/structures/{name}"))).unwrap();
    assert_contains(&read_script("mirrored_inverted.cxc"), "mirrored_inverted.py\" corrections\n");
    assert_contains(&read_script("mirrored_inverted.py"), r#"[["flip","axis z"],["scale","factor -1 "#);
    assert_contains(&read_script("default_size.cxc"), &format!(" voxelSize {}", entries["default_size"]["voxel_x"]));
    assert!(!read_script("clean.cxc").contains("corrections"));

    // A deleted complex is rebuilt in the same corrected map, up to rounding: negation and artefact removal commute.
    let read_atoms = || {
        let read_complex = |id| Structure::read(&directory.get_path(&format!("results/complexes/{id}.cif"))).unwrap();
        let chains = entries.keys().flat_map(|id| read_complex(id).chains);
        chains.flat_map(|chain| chain.atoms).map(|atom| atom.position()).collect::<Vec<Point>>()
    };
    let (screened_atoms, screened_tables) = (read_atoms(), directory.read_results());
    fs::remove_dir_all(directory.get_path("results/complexes")).unwrap();
    let output = run_and_assert_status(0, &mut directory.create_command(&["run", "maps.csv"]));
    assert_contains(&output, &format!("Kept the stored detections of {} entries", entries.len()));
    let (rebuilt_atoms, rebuilt_tables) = (read_atoms(), directory.read_results());
    assert_eq!(rebuilt_atoms.len(), screened_atoms.len());
    assert!(rebuilt_atoms.iter().zip(&screened_atoms).all(|(a, b)| (a - b).norm() < 0.01));
    assert!(["entries", "pictures"].iter().all(|table| rebuilt_tables[table] == screened_tables[table]));
}

#[test]
fn antibody_free_map_is_negative_only_if_an_antibody_would_be_visible() {
    let (directory, (clean, _)) = (TestDirectory::new(), read_demo_map("demo/1avx.mrc.gz", 2.0));
    let (mut rng, peak) = (StdRng::seed_from_u64(0), clean.data.iter().copied().fold(0.0, f32::max));
    let apply_low_pass =
        |cutoff: f64| filter_volume(&clean, |f| 1.0 / (1.0 + (12.0 * (f.norm() * cutoff / 2.0 - 1.0)).exp()));
    let cone = filter_volume(&clean, |f| f64::from(f.dot(&Vector::new(0.6, 0.0, 0.8)).abs() <= 0.7 * f.norm()));
    let noise =
        transform_values(&clean, |_, value| value + peak * 10.0 * rng.sample::<f32, _>(rand_distr::StandardNormal));
    let cases = [
        ("clean.mrc", clean.clone(), None, 4.0..7.0),
        ("8.mrc", apply_low_pass(8.0), None, 6.5..9.5),
        ("16.mrc", apply_low_pass(16.0), Some("low resolution"), 13.0..19.0),
        ("cone.mrc", cone, Some("missing views"), 4.0..10.0),
        ("noise.mrc", noise, Some("low signal"), 0.0..1.0),
    ];
    cases.iter().for_each(|(name, volume, ..)| directory.write_file(&format!("maps/{name}"), encode_mrc(volume, 2.0)));
    let output =
        run_and_assert_status(0, directory.create_command(&["run", "maps"]).current_dir(directory.get_path("")));
    assert_contains(&output, "Uncertain: an antibody cannot be ruled out in 3 entries:");
    assert_contains(&output, "16.mrc: low resolution (about ");
    let entries = directory.read_entries();
    for (name, _, reason, resolution_range) in cases {
        let entry = entries.values().find(|entry| entry["map"].ends_with(&format!("/{name}"))).unwrap();
        assert_eq!(entry["verdict"], if reason.is_some() { "uncertain" } else { "negative" }, "{entry:?}");
        assert_eq!(entry.get("limitation").map(String::as_str), reason, "{entry:?}");
        let resolution = entry.get("estimated_resolution").map_or(0.0, |text| text.parse().unwrap());
        assert!(resolution_range.contains(&resolution), "{entry:?}");
    }
}

#[test]
fn threshold_updates_stored_results_without_reading_maps() {
    let [directory, fresh_directory] = [(); 2].map(|()| TestDirectory::new());
    let (path, bytes) = (directory.get_path("a.mrc.gz"), fs::read(get_demo_path("demo/6zcz.mrc.gz")).unwrap());
    fs::write(&path, &bytes).unwrap();
    let run = |directory: &TestDirectory, options: &[&str]| {
        run_and_assert_status(0, directory.create_command(&["run"]).arg(&path).args(options))
    };
    run(&directory, &[]);
    run(&fresh_directory, &["--threshold", "1"]);
    let original = directory.read_results();
    // Reading the file would now fail, although its size and time are unchanged.
    let modified = path.metadata().unwrap().modified().unwrap();
    fs::write(&path, vec![0; bytes.len()]).unwrap();
    fs::File::options().write(true).open(&path).unwrap().set_modified(modified).unwrap();

    assert_contains(
        &run(&directory, &["--threshold", "1"]),
        "Applied the threshold to the stored candidates of 1 entry",
    );
    let read_candidates = |directory: &TestDirectory| {
        let mut rows = directory.read_results().remove("candidates").unwrap();
        // Only a candidate that has once been accepted has the columns of a modelled antibody.
        let columns = ["rank", "kind", "x", "score", "accepted", "rejection", "near_miss", "estimated_voxel_size"];
        rows.iter_mut().for_each(|row| row.retain(|column, _| columns.contains(&column.as_str())));
        rows.sort();
        rows
    };
    assert_eq!(read_candidates(&directory), read_candidates(&fresh_directory));
    assert_contains(&run(&directory, &[]), "--threshold 1");
    for directory in [&directory, &fresh_directory] {
        let entry = directory.read_entries().into_values().next().unwrap();
        let cells = ["verdict", "verdict_reason", "n_near_miss", "n_fv"].map(|column| &*entry[column]);
        assert_eq!(cells, ["uncertain", "near miss", "2", "0"]);
        assert_eq!((directory.read_table("detections").len(), directory.read_table("pictures").len()), (0, 2));
        assert_eq!(directory.read_table("candidates")[0]["rejection"], "low score");
        assert!(directory.list_file_names("results/structures").is_empty());
    }

    run(&directory, &["--threshold", &original["entries"][0]["threshold"]]);
    let restored = directory.read_results();
    assert!(["detections", "candidates", "pictures"].iter().all(|table| restored[table] == original[table]));
    assert_eq!(restored["entries"][0]["verdict"], "positive");
    assert_eq!(directory.list_file_names("results/structures").len(), 3);
}

#[test]
fn json_has_one_line_for_each_new_failed_or_unchanged_entry() {
    let directory = TestDirectory::new();
    let run = || {
        let mut command = directory.create_command(&["run", "--json", "missing.mrc"]);
        let output = command.arg(get_demo_path("demo/6zcz.mrc.gz")).output().unwrap();
        assert_eq!(output.status.code(), Some(3));
        let parse_line = |line: &str| serde_json::from_str(line).unwrap();
        let mut lines: Vec<serde_json::Value> =
            str::from_utf8(&output.stdout).unwrap().lines().map(parse_line).collect();
        lines.sort_by_key(|line| line["status"].to_string());
        lines
    };
    let lines = run();
    let [failed, screened] = &lines[..] else { panic!("{lines:?}") };
    assert!(failed["cause"] == "not found" && failed["verdict"].is_null() && screened["verdict"] == "positive");
    for (index, row) in directory.read_table("detections").iter().enumerate() {
        let detection = &screened["detections"][index];
        assert_eq!(detection["kind"], *row["kind"]);
        assert!((detection["x"].as_f64().unwrap() - row["x"].parse::<f64>().unwrap()).abs() < 1e-6);
    }
    assert_eq!(screened["detections"].as_array().unwrap().len(), 2);
    assert_eq!(run(), lines);
}

#[test]
#[cfg_attr(not(all(shared, oracles)), ignore = "needs CRAI_SHARED and CRAI_ORACLES")]
fn altered_experimental_maps_have_their_expected_outcomes() {
    let (directory, mut python) = (TestDirectory::new(), std::process::Command::new("python3"));
    run_and_assert_status(0, python.arg(shared("cases/make_cases.py")).arg(directory.get_path("cases")));
    run_and_assert_status(0, &mut directory.create_command(&["run", "cases/manifest.csv", "--structures=none"]));
    let (entries, detections) = (directory.read_entries(), directory.read_table("detections"));
    let mut cases = read_tsv(&directory.get_path("cases/expected.tsv"));
    assert_eq!(cases.len(), 42);
    let matches = directory.read_table("matches");
    for case in cases.iter().filter(|case| case["expected"] == "not_false") {
        let outcomes: Vec<_> =
            matches.iter().filter(|row| row["id"] == case["id"]).map(|row| &row["outcome"]).collect();
        assert_eq!(outcomes, [if case["id"].ends_with("without_antibody") { "unmodelled" } else { "hit" }], "{case:?}");
    }
    cases.retain(|case| {
        let entry = &entries[&case["id"]];
        match &list_detection_indices(entry, &detections)[..] {
            [] => case["expected"] != "not_negative" || entry["verdict"] != "uncertain",
            [(kind, index)] => *kind != case["kind"] || (index - parse_vector(case, ["i", "j", "k"])).norm() > 4.0,
            _ => true,
        }
    });
    assert_eq!(cases.iter().map(|case| &*case["id"]).collect::<Vec<_>>(), [""; 0]);
}
