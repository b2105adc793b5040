//! The published method against vectors from its authors' program.

use crai_batch::detect::{Detector, DetectorSettings, FitMode, Suppression};
use crai_batch::geometry::{Kind, create_pose};
use crai_batch::map::{MapFormat, MapOptions, MapStream};
use crai_batch::model::Model;
use crai_batch::nn::{self, Device};
use serde_json::{Value, from_value};

use crate::common::{read_npy, shared};
use crate::file::{MapFile, relative_error, stream};
use crate::search::*;

const MAPS: [(&str, &str); 2] =
    [("emd_32143", "maps/antibody/emd_32143.map.gz"), ("emd_5185_box", "maps/no-antibody/emd_5185_box.mrc.gz")];

fn load_narrow_checkpoint() -> Model {
    Model::load(&shared("published-crai/narrow.pth")).unwrap()
}

fn create_unfitted_detector(suppression: Suppression) -> Detector {
    create_detector(load_narrow_checkpoint(), DetectorSettings { fit: FitMode::Off, suppression })
}

fn read_expected(name: &str) -> Value {
    serde_json::from_slice::<Value>(&std::fs::read(shared("published-crai/expected.json")).unwrap()).unwrap()[name]
        .take()
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn inputs_and_outputs_match_reference_vectors() {
    for (name, path) in MAPS {
        let (prepared, expected) =
            (prepare_shared(&create_unfitted_detector(Suppression::Persistence), path).unwrap(), read_expected(name));
        let input = prepared.iter_inputs().next().unwrap();
        let values = flatten_input(&input);
        assert_eq!(input.size, from_value::<[usize; 3]>(expected["prepared_shape_xyz"].clone()).unwrap());
        let origin = [0, 1, 2].map(|a| prepared.get_network_grid().origin[a] + 2.0 * input.start[a] as f64);
        assert_eq!(origin, from_value::<[f64; 3]>(expected["prepared_origin"].clone()).unwrap());
        let sum: f64 = values.iter().map(|&value| f64::from(value)).sum();
        assert!((sum / expected["prepared_sum"].as_f64().unwrap() - 1.0).abs() < 1e-4, "{name}: {sum}");
        if name == "emd_5185_box" {
            assert!(relative_error(&values, &read_npy(&shared("published-crai/emd_5185_box_prepared.npy")).1) < 1e-4);
        }

        let mut output =
            crai_batch::model::open_backend(&load_narrow_checkpoint(), Device::Cpu).unwrap().infer(&input).unwrap();
        for cell in output.data.chunks_mut(10) {
            [cell[0], cell[9]] = [cell[0], cell[9]].map(|logit| 1.0 / (1.0 + (-logit).exp()));
        }
        let reference = read_npy(&shared(&format!("published-crai/{name}_output.npy"))).1;
        assert!(relative_error(&flatten_output(&output), &reference) < 1e-3, "{name}");
    }
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn count_and_threshold_modes_match_reference_peaks() {
    let detector = create_unfitted_detector(Suppression::Persistence);
    for (name, path) in MAPS {
        let (prepared, expected) = (prepare_shared(&detector, path).unwrap(), read_expected(name));
        let found = find_candidates(&detector, &prepared, Some(5));
        assert_eq!(found.iter().filter(|candidate| candidate.accepted).count(), 5);
        for (rank, peak) in expected["top5"].as_array().unwrap().iter().enumerate() {
            let pose = create_pose(
                from_value(peak["centre"].clone()).unwrap(),
                from_value(peak["quaternion_wxyz"].clone()).unwrap(),
            );
            let kind: Kind = from_value(peak["kind"].clone()).unwrap();
            assert_matches_truth(&found[rank..=rank], &[(kind, pose)], (0.05, 0.5), name);
            assert!((f64::from(found[rank].score) - peak["lifetime"].as_f64().unwrap()).abs() < 1e-3);
        }
        assert_eq!(find_detections(&detector, &prepared).len(), expected["peaks_with_lifetime_over_0_2"]);
    }
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn plain_suppression_accepts_by_height() {
    let detector = create_unfitted_detector(Suppression::Plain);
    let found = find_candidates(&detector, &prepare_shared(&detector, MAPS[0].1).unwrap(), None);
    assert!(found.len() > 1 && found.is_sorted_by(|a, b| a.occupancy >= b.occupancy));
    assert!(found.iter().all(|candidate| candidate.accepted == (candidate.occupancy > 0.2)));
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn fit_rejects_correlation_under_minimum() {
    let detector = create_detector(load_narrow_checkpoint(), DetectorSettings::default());
    let found = find_candidates(&detector, &prepare_shared(&detector, MAPS[0].1).unwrap(), None);
    assert!(found.iter().any(|candidate| candidate.score > 0.2 && !candidate.accepted));
    assert!(found.iter().all(|c| c.accepted == (c.score > 0.2 && c.fit.unwrap()[1] >= 0.4)));
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn saved_occupancy_equals_network_output() {
    let detector = create_unfitted_detector(Suppression::Persistence);
    let mut bytes = Vec::new();
    detector
        .infer_proposals(&prepare_shared(&detector, MAPS[1].1).unwrap())
        .unwrap()
        .write_occupancy(&mut bytes)
        .unwrap();
    let options = MapOptions { voxel_size: Some(2.0), ..MapOptions::default() };
    let saved = stream(&bytes, MapStream::new(MapFormat::Mrc, options), 1 << 20).unwrap().lanczos;
    assert_eq!((saved.volume.size, saved.origin), ([8, 6, 5], [4.25, 13.0 / 3.0, 4.2].map(|x: f32| x.into()).into()));
    let reference = read_npy(&shared("published-crai/emd_5185_box_output.npy")).1;
    assert!(relative_error(&flatten_input(&nn::Input::from_volume(&saved.volume)), &reference[..240]) < 1e-3);
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn map_smaller_than_total_stride_is_padded() {
    let detector = create_detector(load_narrow_checkpoint(), DetectorSettings::default());
    assert!(
        !find_candidates(&detector, &prepare_file(&detector, &MapFile::random([3, 4, 30], 1.0, 0)), None).is_empty()
    );
}
