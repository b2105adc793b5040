//! The default detector on experimental maps.

use crai_batch::detect::{Detector, DetectorSettings, FitMode};
use crai_batch::geometry::{Kind, Pose, Volume, compute_pose_error, create_pose, iter_indices};
use crai_batch::map::{self, Grid, UnsupportedMap};
use crai_batch::model::{Calibration, Family, Model, architecture};
use crai_batch::nn::cpu::CpuTarget;
use crai_batch::nn::{self, Device};
use rayon::prelude::*;
use rustfft::num_complex::Complex32;
use rustfft::{FftDirection, FftPlanner};

use crate::common::{read_npy, shared};
use crate::file::{AXIS_ORDERS, MapFile, relative_error};
use crate::search::*;

const NANOBODY_MAP: &str = "maps/antibody/emd_32143.map.gz";

fn read_truth() -> Vec<(String, (Kind, Pose))> {
    let parse_row = |line: &str| {
        let cells: Vec<&str> = line.split('\t').collect();
        let parse_number = |column: usize| cells[column].parse().unwrap();
        let pose = create_pose([2, 3, 4].map(parse_number), [5, 6, 7, 8].map(parse_number));
        (format!("maps/antibody/{}", cells[0]), (Kind::from_name(cells[1]).unwrap(), pose))
    };
    let table = std::fs::read_to_string(shared("maps/antibody/truth.tsv")).unwrap();
    let rows: Vec<_> = table.lines().skip(1).map(parse_row).collect();
    assert_eq!(rows.len(), 3);
    rows
}

/// Converts the prototype's weights, which have no metadata, to the model of release 0.1.
fn load_prototype() -> Model {
    let bytes = std::fs::read(shared("starter-model/starter.safetensors")).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let read_parameter = |layer: &str, role: nn::TensorRole, shape: &[usize]| {
        nn::tensor_file::read_tensor(&tensors, &format!("{layer}.{}", role.name()), shape)
    };
    let parameters =
        nn::Parameters::new(architecture::build_compact_with(nn::ConvolutionType::Doubling), read_parameter).unwrap();
    Model::from_parameters(
        "prototype".into(),
        String::new(),
        Family::Compact,
        Calibration::for_family(Family::Compact),
        &parameters,
    )
    .unwrap()
}

/// The low-pass cut-offs in Å. `None` is the unfiltered map.
const CUTOFFS: [Option<f32>; 4] = [None, Some(6.0), Some(8.0), Some(10.0)];

/// Removes the detail finer than `cutoff` Å from a 2 Å grid.
fn apply_low_pass(mut grid: Grid, cutoff: Option<f32>) -> Grid {
    let (Some(cutoff), size) = (cutoff, grid.volume.size) else { return grid };
    let mut spectrum: Vec<Complex32> = grid.volume.data.iter().map(Complex32::from).collect();
    let transform = |spectrum: &mut Vec<Complex32>, direction| {
        for length in size {
            FftPlanner::new().plan_fft(length, direction).process(spectrum);
            // Makes the next axis contiguous.
            *spectrum = (0..length).flat_map(|first| spectrum[first..].iter().step_by(length).copied()).collect();
        }
    };
    transform(&mut spectrum, FftDirection::Forward);
    for (coefficient, index) in spectrum.iter_mut().zip(iter_indices(size)) {
        let squares = [0, 1, 2].map(|a| (index[a].min(size[a] - index[a]) as f32 / (2 * size[a]) as f32).powi(2));
        *coefficient /= 1.0 + (20.0 * (cutoff * squares.iter().sum::<f32>().sqrt() - 1.0)).min(30.0).exp();
    }
    transform(&mut spectrum, FftDirection::Inverse);
    grid.volume.data = spectrum.iter().map(|coefficient| coefficient.re / spectrum.len() as f32).collect();
    grid
}

fn mirror_grid(grid: &Grid, axis: usize) -> Grid {
    let size = grid.volume.size;
    let volume = Volume::from_fn(size, |mut index| {
        index[axis] = size[axis] - 1 - index[axis];
        grid.volume.get_value(index)
    });
    Grid { origin: grid.origin, volume }
}

fn read_grid(relative_path: &str) -> crai_batch::error::Result<Grid> {
    Ok(map::read_map(&shared(relative_path), map::MapOptions::default())?.lanczos)
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn antibody_maps_give_exactly_their_antibody_at_each_cutoff() {
    let detector = create_default_detector();
    for (path, antibody) in read_truth() {
        for cutoff in CUTOFFS {
            let prepared = detector.prepare_grid(apply_low_pass(read_grid(&path).unwrap(), cutoff)).unwrap();
            let (found, case) = (find_detections(&detector, &prepared), format!("{path}, {cutoff:?}"));
            assert_matches_truth(&found, &[antibody], (1.0, 5.0), &case);
            println!(
                "{case}: score {:.3}, errors {:.2?}",
                found[0].score,
                compute_pose_error(&found[0].pose, &antibody.1)
            );
        }
    }
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn antibody_free_maps_have_a_third_of_the_threshold_odds_in_either_hand_at_each_cutoff() {
    let detector = create_default_detector();
    let index = std::fs::read_to_string(shared("maps/no-antibody/index.tsv")).unwrap();
    let list_highest_scores = |name| {
        let grid = match read_grid(&format!("maps/no-antibody/{name}")) {
            Err(error) if matches!(error.downcast_ref(), Some(UnsupportedMap::CoarseVoxels(_))) => return Vec::new(),
            grid => grid.unwrap(),
        };
        let versions =
            CUTOFFS.map(|cutoff| apply_low_pass(grid.clone(), cutoff)).into_iter().chain([mirror_grid(&grid, 0)]);
        let find_highest_score = |(version, grid)| {
            let prepared = detector.prepare_grid(grid).unwrap();
            let found = find_candidates(&detector, &prepared, None);
            assert!(check_wrong_hand(&detector, &prepared, &found) == Some(false), "{name}, version {version}");
            (found.iter().map(|candidate| candidate.score).fold(0.0, f32::max), name, version)
        };
        versions.enumerate().map(find_highest_score).collect()
    };
    let names: Vec<&str> = index.lines().skip(1).map(|line| line.split('\t').next().unwrap()).collect();
    let mut highest: Vec<(f32, &str, usize)> = names.into_par_iter().flat_map(list_highest_scores).collect();
    highest.sort_by(|a, b| b.0.total_cmp(&a.0));
    println!("the highest scores: {:.3?}", &highest[..3]);
    let [odds, threshold_odds] = [highest[0].0, detector.get_score_threshold()].map(|score| score / (1.0 - score));
    assert!(highest.len() == 31 * 5 && 3.0 * odds < threshold_odds, "{} maps: {:?}", highest.len(), &highest[..3]);
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn mirrored_antibody_maps_have_wrong_hand_at_each_cutoff() {
    let detector = create_default_detector();
    for (path, _) in read_truth() {
        for cutoff in CUTOFFS {
            let grid = apply_low_pass(read_grid(&path).unwrap(), cutoff);
            for axis in [0, 2] {
                let prepared = detector.prepare_grid(mirror_grid(&grid, axis)).unwrap();
                let (found, case) =
                    (find_candidates(&detector, &prepared, None), format!("{path}, {cutoff:?}, axis {axis}"));
                assert!(found.iter().all(|candidate| !candidate.accepted), "{case}: {:?}", found[0]);
                assert!(check_wrong_hand(&detector, &prepared, &found) == Some(true), "{case}: {found:?}");
            }
        }
    }
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn every_precision_gives_same_detection() {
    let model = Model::bundled();
    let open_detector = |path: CpuTarget| {
        Detector::new(model.clone(), path.create_backend(model.network().clone()), DetectorSettings::default())
    };
    let paths = CpuTarget::list_for_model(&model);
    let reference = *paths.iter().find(|path| path.is_f32()).unwrap();
    let quantized: Vec<CpuTarget> = paths.into_iter().filter(|path| !path.is_f32()).collect();
    #[cfg(target_arch = "x86_64")]
    assert_eq!(quantized.is_empty(), !is_x86_feature_detected!("avx2"), "every AVX2 processor has an 8-bit target");
    for (map, antibody) in read_truth() {
        let prepared = prepare_shared(&open_detector(reference), &map).unwrap();
        let infer = |path: CpuTarget| {
            path.create_backend(model.network().clone()).infer(&prepared.iter_inputs().next().unwrap()).unwrap()
        };
        let expected = find_detections(&open_detector(reference), &prepared);
        assert_matches_truth(&expected, &[antibody], (1.0, 5.0), &format!("{map}, {reference:?}"));
        let expected = &expected[0];
        for &path in &quantized {
            let (found, case) = (find_detections(&open_detector(path), &prepared), format!("{map}, {path:?}"));
            assert_matches_truth(&found, &[(expected.kind, expected.pose)], (0.05, 0.3), &case);
            // Only cells near a peak are decoded. Channel 0 is the occupancy's logit.
            let [actual, exact] = [path, reference].map(infer);
            let cells = actual.data.chunks(actual.channel_count).zip(exact.data.chunks(exact.channel_count));
            let (actual, exact): (Vec<_>, Vec<_>) = cells.filter(|(_, exact)| exact[0] > -3.0).unzip();
            let error = relative_error(&actual.concat(), &exact.concat());
            println!("{case}: {error:.1e}, occupancy {} for {}", found[0].occupancy, expected.occupancy);
            assert!(error < 3e-2 && (found[0].occupancy - expected.occupancy).abs() < 0.02, "{case}: {error}");
        }
    }
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn release_0_1_model_digest_is_stable() {
    assert_eq!(load_prototype().digest(), "59f8086fc913e149");
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn prototype_matches_test_vectors() {
    let unfitted =
        create_detector(load_prototype(), DetectorSettings { fit: FitMode::Off, ..DetectorSettings::default() });
    let prepared = prepare_shared(&unfitted, NANOBODY_MAP).unwrap().without_solvent_mask();
    let input = prepared.iter_inputs().next().unwrap();
    let (shape, expected) = read_npy(&shared("starter-model/emd_32143_prepared.npy"));
    assert_eq!(shape, input.size);
    assert!(relative_error(&flatten_input(&input), &expected) < 1e-3);

    let output = crai_batch::model::open_backend(&load_prototype(), Device::Cpu).unwrap().infer(&input).unwrap();
    let error = relative_error(&flatten_output(&output), &read_npy(&shared("starter-model/emd_32143_output.npy")).1);
    assert!(error < 2e-2, "{error}");

    let best = find_detections(&unfitted, &prepared);
    let pose = create_pose([125.0, 72.3, 106.4], [-0.155, 0.914, 0.276, -0.255]);
    assert_matches_truth(&best, &[(Kind::Vhh, pose)], (0.15, 1.0), "the network's pose");
    assert!((best[0].occupancy - 0.96).abs() < 0.01 && best[0].fit.is_none(), "{best:?}");

    let fit =
        find_detections(&create_detector(load_prototype(), DetectorSettings::default()), &prepared)[0].fit.unwrap();
    assert!(
        fit.iter().zip([0.83, 0.83, 0.74, 0.69]).all(|(actual, expected)| (actual - expected).abs() < 0.03),
        "{fit:?}"
    );
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn pose_is_invariant_to_encoding_offset_scale_and_hot_voxels() {
    let detector = create_default_detector();
    for (path, _) in read_truth() {
        let file = MapFile::shared(&path);
        let clean = &find_detections(&detector, &prepare_file(&detector, &file))[0];
        let (size, peak) = (file.volume.size, file.volume.data.iter().fold(0.0f32, |peak, v| peak.max(v.abs())));
        let origin = file.read().unwrap().header.origin;
        let centre_index = [0, 1, 2].map(|a| ((clean.pose.translation.vector[a] - origin[a]) / file.step[a]) as usize);
        let is_border = |index: [usize; 3]| (0..3).any(|a| index[a] < 2 || index[a] + 2 >= size[a]);
        let transform_values = |change: &dyn Fn([usize; 3], f32) -> f32| file.clone().mapped(change);
        let cases = [
            ("bytes", MapFile { mode: 0, axes: AXIS_ORDERS[3], ..transform_values(&|_, v| v / peak * 127.0) }),
            (
                "unsigned",
                MapFile { mode: 6, big_endian: true, ..transform_values(&|_, v| (v / peak + 1.0) * 30_000.0) },
            ),
            ("half floats", MapFile { mode: 12, axes: AXIS_ORDERS[4], extended: 800, ..file.clone() }),
            ("tiny scale", transform_values(&|_, v| v * 1e-20)),
            ("offset", transform_values(&|_, v| v - 1000.0 * peak)),
            (
                "offset in a NaN border",
                transform_values(&|index, v| if is_border(index) { f32::NAN } else { v + 20.0 * peak }),
            ),
            ("hot voxel in the solvent", transform_values(&|index, v| if index == [3; 3] { 100.0 * peak } else { v })),
            (
                "hot voxel in the antibody",
                transform_values(&|index, v| if index == centre_index { 100.0 * peak } else { v }),
            ),
        ];
        for (case, file) in cases {
            let found = find_detections(&detector, &prepare_file(&detector, &file));
            assert_matches_truth(&found, &[(clean.kind, clean.pose)], (0.15, 1.0), &format!("{path}, {case}"));
        }
    }
}
