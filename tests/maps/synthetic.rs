//! The default detector on maps made from the templates' own backbones.

use crai_batch::detect::{DetectOptions, Detector, DetectorSettings, FitMode, PreparedMap};
use crai_batch::error::ErrorKind;
use crai_batch::geometry::{Kind, Pose, Rotation, Vector, Volume, iter_indices};
use crai_batch::map::{self, Placement, UnsupportedMap};
use crai_batch::model::Model;
use crai_batch::simulate::{ImagingOptions, Scatterer, simulate_map};
use crai_batch::template::Template;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::file::{MapFile, read};
use crate::search::*;

const TOLERANCE: (f64, f64) = (1.0, 5.0);

/// Returns an Fv and a VHH with rng rotations, `separation` Å apart along x.
fn create_pair(seed: u64, separation: f64) -> [(Kind, Pose); 2] {
    let mut rng = SmallRng::seed_from_u64(seed);
    let mut draw_vector = |bound: f64| Vector::from_fn(|_, _| rng.random_range(-bound..bound));
    [(Kind::Fv, 0.0), (Kind::Vhh, separation)]
        .map(|(kind, x)| (kind, Pose::new(draw_vector(4.0) + Vector::x() * x, draw_vector(3.0))))
}

/// Simulates `scene` at 4.5 Å, with the VHH's density multiplied by `vhh_weight`.
fn simulate_map_file(scene: &[(Kind, Pose)], vhh_weight: f32, edge_length: Option<usize>, noise: f64) -> MapFile {
    let mut atoms = Vec::new();
    for (kind, pose) in scene {
        let weight = if *kind == Kind::Vhh { vhh_weight } else { 1.0 };
        let backbone = Template::for_kind(*kind).backbone.iter().flat_map(|residue| residue.atoms);
        atoms.extend(backbone.map(|atom| Scatterer { position: pose * atom, weight, b_factor: 0.0 }));
    }
    let imaging =
        ImagingOptions { resolution: 4.5, noise, voxel_size: 2.0, box_size: edge_length, level_count: None, seed: 0 };
    let (volume, origin) = simulate_map(&atoms, &imaging).unwrap();
    MapFile { origin: origin.coords.cast().into(), ..MapFile::new(volume, 2.0) }
}

fn count_searched_voxels(prepared: &PreparedMap) -> usize {
    prepared.iter_inputs().map(|input| input.size.iter().product::<usize>()).sum()
}

#[test]
fn poses_are_recovered_for_random_rotations() {
    let detector = create_default_detector();
    for seed in 0..6 {
        let scene = create_pair(seed, 55.0);
        let found = find_detections(&detector, &prepare_file(&detector, &simulate_map_file(&scene, 1.0, None, 0.05)));
        assert_matches_truth(&found, &scene, TOLERANCE, &format!("seed {seed}"));
    }
}

#[test]
fn unfitted_candidates_use_network_poses_and_threshold() {
    let scene = create_pair(0, 55.0);
    let detector =
        create_detector(Model::bundled(), DetectorSettings { fit: FitMode::Off, ..DetectorSettings::default() });
    let found = find_candidates(&detector, &prepare_file(&detector, &simulate_map_file(&scene, 1.0, None, 0.02)), None);
    assert_matches_truth(&found[..2], &scene, (4.0, 181.0), "unfitted");
    let threshold = Model::bundled().calibration().network_threshold;
    assert!(found.iter().all(|c| c.fit.is_none() && c.score == c.occupancy && c.accepted == (c.score > threshold)));
}

#[test]
fn count_accepts_top_candidates_and_marks_forced_ones() {
    let (detector, scene) = (create_default_detector(), create_pair(1, 55.0));
    let prepared = prepare_file(&detector, &simulate_map_file(&scene, 1.0, None, 0.05));
    let without_count = find_candidates(&detector, &prepared, None);
    for count in [0, 1, 2, 7] {
        let found = find_candidates(&detector, &prepared, Some(count));
        assert!(found.len() >= count && found.iter().enumerate().all(|(rank, c)| c.accepted == (rank < count)));
        assert!(found.iter().enumerate().all(|(rank, c)| c.is_forced() == (2..count).contains(&rank)), "{found:?}");
        assert_eq!([0, 1].map(|rank| found[rank].pose), [0, 1].map(|rank| without_count[rank].pose));
    }
}

#[test]
fn density_under_min_level_counts_as_solvent() {
    let (detector, scene) = (create_default_detector(), create_pair(2, 55.0));
    let file = simulate_map_file(&scene, 0.5, None, 0.0).mapped(|_, value| value + 7.0);
    let prepare_above = |level: f32| detector.prepare_map(file.read().unwrap(), Some(level));
    assert_matches_truth(
        &find_detections(&detector, &prepare_above(7.0).unwrap()),
        &scene,
        TOLERANCE,
        "at the solvent's level",
    );
    assert_matches_truth(
        &find_detections(&detector, &prepare_above(0.0).unwrap()),
        &scene,
        TOLERANCE,
        "far under the solvent's level",
    );
    let strongest = find_detections(&detector, &prepare_above(7.55).unwrap());
    assert_matches_truth(&strongest, &scene[..1], TOLERANCE, "over the VHH's density");
    assert_eq!(prepare_above(9.0).unwrap_err().downcast_ref(), Some(&UnsupportedMap::NoDensityAbove(9.0)));
}

#[test]
fn zero_mask_around_offset_solvent_preserves_detections() {
    let (detector, scene) = (create_default_detector(), create_pair(2, 55.0));
    let file = simulate_map_file(&scene, 1.0, Some(88), 0.03);
    for (offset, radius) in [(2.0, 34.0), (0.4, 34.0), (-0.3, 34.0), (2.0, 44.0)] {
        let masked = file.clone().mapped(|index, value| {
            let distance = Vector::from(index.map(|index| index as f64 - 44.0)).norm();
            (value + offset) * ((radius - distance) / 3.0).clamp(0.0, 1.0) as f32
        });
        let found = find_detections(&detector, &prepare_file(&detector, &masked));
        assert_matches_truth(&found, &scene, TOLERANCE, &format!("offset {offset}, radius {radius}"));
    }
}

#[test]
fn thresholded_map_is_not_offset() {
    let blurred_ball = MapFile::random([64; 3], 2.0, 0).mapped(|index, _| {
        let distance = Vector::from(index.map(|index| index as f64 - 32.0)).norm() as f32;
        (1.0 + 0.2 * (index[1] as f32).sin()) / (1.0 + (distance - 27.0).exp())
    });
    for file in [simulate_map_file(&create_pair(2, 40.0), 1.0, None, 0.0), blurred_ball] {
        for level in [0.05, 0.2, 0.4] {
            let file = file.clone().mapped(|_, value| if value > level { value } else { 0.0 });
            assert!(
                prepare_file(&create_default_detector(), &file).get_network_grid().volume == file.volume,
                "at {level}"
            );
        }
    }
}

#[test]
fn solvent_mask_retains_isolated_weak_antibody() {
    let (detector, scene) = (create_default_detector(), create_pair(3, 150.0));
    let prepared = prepare_file(&detector, &simulate_map_file(&scene, 0.4, Some(120), 0.035));
    let everywhere = prepared.clone().without_solvent_mask();
    assert!(5 * count_searched_voxels(&prepared) < count_searched_voxels(&everywhere));
    // A bare backbone with no antigen scores near the threshold, so the candidates are compared instead of the decisions.
    let [found, expected] = [&prepared, &everywhere].map(|prepared| find_candidates(&detector, prepared, None));
    assert_matches_truth(&expected[..2], &scene, TOLERANCE, "everywhere");
    for (found, expected) in found[..2].iter().zip(&expected) {
        assert_matches_truth(std::slice::from_ref(found), &[(expected.kind, expected.pose)], (0.1, 0.5), "skipping");
        assert!((found.occupancy - expected.occupancy).abs() < 0.1, "{found:?} for {expected:?}");
    }
}

#[test]
fn noise_is_searched_fully_and_has_no_detection() {
    let detector = create_default_detector();
    let prepared = prepare_file(&detector, &MapFile::random([50, 41, 47], 2.0, 0));
    let input = prepared.iter_inputs().next().unwrap();
    assert_eq!((input.start, input.size), ([0; 3], [56, 48, 48]));
    assert_eq!(find_detections(&detector, &prepared), []);
}

#[test]
fn header_rotation_is_applied_to_poses() {
    let (detector, scene) = (create_default_detector(), create_pair(4, 55.0));
    let grid = simulate_map_file(&scene, 1.0, None, 0.02).read().unwrap().lanczos;
    let rotation = Rotation::from_scaled_axis(Vector::new(0.4, 1.0, -0.2));
    let mut bytes = Vec::new();
    map::write_mrc(&mut bytes, &grid.volume, &Placement { rotation, ..Placement::from_cubic_voxels(grid.origin, 2.0) })
        .unwrap();
    let found = find_detections(&detector, &detector.prepare_map(read(&bytes, 1 << 20).unwrap(), None).unwrap());
    let grid_to_map = Pose::rotation_wrt_point(rotation, grid.origin);
    assert_matches_truth(&found, &scene.map(|(kind, pose)| (kind, grid_to_map * pose)), TOLERANCE, "rotated");
}

#[test]
fn wrong_hand_is_none_unless_check_runs() {
    let (detector, mut file) = (create_default_detector(), simulate_map_file(&create_pair(5, 55.0), 1.0, None, 0.03));
    let check_file = |detector: &Detector, file: &MapFile| {
        let prepared = prepare_file(detector, file);
        check_wrong_hand(detector, &prepared, &find_candidates(detector, &prepared, Some(2)))
    };
    assert_eq!(check_file(&detector, &file), None);
    assert_eq!(check_file(&detector, &MapFile::random([30; 3], 2.0, 0)), Some(false));
    file.volume.data.reverse();
    assert_eq!(check_file(&detector, &file), Some(true));
    assert_eq!(
        check_file(
            &create_detector(Model::bundled(), DetectorSettings { fit: FitMode::Off, ..DetectorSettings::default() }),
            &file
        ),
        None
    );
}

#[test]
fn array_and_file_give_identical_results() {
    let (detector, scene) = (create_default_detector(), create_pair(4, 55.0));
    let grid = simulate_map_file(&scene, 1.0, None, 0.02).read().unwrap().lanczos;
    let (placement, options) = (Placement::from_cubic_voxels(grid.origin, 2.0), DetectOptions::default());
    let file = tempfile::NamedTempFile::with_suffix(".mrc").unwrap();
    map::write_mrc(&file, &grid.volume, &placement).unwrap();
    let result = detector.detect_volume(&grid.volume, &placement, &options).unwrap();
    assert_matches_truth(&result.iter_detections().cloned().collect::<Vec<_>>(), &scene, TOLERANCE, "array");
    assert_eq!(result, detector.detect_file(file.path(), &options).unwrap());

    let get_error = |volume: &Volume, voxel_size| {
        detector.detect_volume(volume, &Placement::from_cubic_voxels(grid.origin, voxel_size), &options).unwrap_err()
    };
    assert_eq!(get_error(&Volume { size: [9; 3], data: vec![0.0; 8] }, 2.0).kind(), ErrorKind::InvalidArgument);
    assert_eq!(get_error(&grid.volume, 0.0).kind(), ErrorKind::InvalidArgument);
    assert!(get_error(&Volume::zeros([9; 3]), 2.0).is::<UnsupportedMap>());
    assert!(get_error(&grid.volume, 20.0).is::<UnsupportedMap>());
}

#[test]
fn saved_occupancy_peaks_at_antibody() {
    let (detector, scene) = (create_default_detector(), create_pair(6, 0.0));
    let mut bytes = Vec::new();
    let prepared = prepare_file(&detector, &simulate_map_file(&scene[..1], 1.0, Some(72), 0.0));
    detector.infer_proposals(&prepared).unwrap().write_occupancy(&mut bytes).unwrap();
    let words: Vec<[u8; 4]> = bytes.as_chunks().0.to_vec();
    let size = [0, 1, 2].map(|i| u32::from_le_bytes(words[i]) as usize);
    let grid = Volume { size, data: words[256..].iter().map(|&word| f32::from_le_bytes(word)).collect() };
    let peak = iter_indices(size).max_by(|&a, &b| grid.get_value(a).total_cmp(&grid.get_value(b))).unwrap();
    let position = Vector::from_fn(|a, _| f64::from(f32::from_le_bytes(words[49 + a])) + 8.0 * peak[a] as f64);
    assert!(grid.get_value(peak) > 0.3 && (position - scene[0].1.translation.vector).amax() < 6.0, "{position}");
}

#[test]
fn thumbnail_is_independent_of_orientation() {
    let detector = create_default_detector();
    let [first, second] = [7, 8].map(|seed| {
        let prepared = prepare_file(&detector, &simulate_map_file(&create_pair(seed, 0.0)[..1], 1.0, None, 0.0));
        prepared.render_thumbnail(&find_detections(&detector, &prepared)[0])
    });
    assert_eq!((first.width, first.height, first.pixels.len()), (96, 48, 96 * 48));
    let bright = first.pixels.iter().filter(|&&pixel| pixel > 100).count();
    assert!((200..1000).contains(&bright) && first.pixels[..96].iter().all(|&pixel| pixel < 10), "{bright}");
    assert!(first.pixels.iter().zip(&second.pixels).all(|(a, b)| a.abs_diff(*b) < 60));
}
