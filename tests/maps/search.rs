//! Helpers that run the detection stages and compare their results.

use crai_batch::detect::{Candidate, Detector, DetectorSettings, PreparedMap};
use crai_batch::geometry::{GridShape, Kind, Pose, compute_pose_error, iter_indices};
use crai_batch::model::Model;
use crai_batch::nn::{Device, Input, Output};

use crate::file::MapFile;

pub fn create_detector(model: Model, settings: DetectorSettings) -> Detector {
    Detector::open(model, Device::Cpu, settings).unwrap()
}

pub fn create_default_detector() -> Detector {
    create_detector(Model::bundled(), DetectorSettings::default())
}

pub fn prepare_file(detector: &Detector, file: &MapFile) -> PreparedMap {
    detector.prepare_map(file.read_as("map.mrc", detector.get_map_options(None, None)).unwrap(), None).unwrap()
}

pub fn prepare_shared(detector: &Detector, relative_path: &str) -> crai_batch::error::Result<PreparedMap> {
    detector.prepare_map(
        crai_batch::map::read_map(&crate::common::shared(relative_path), detector.get_map_options(None, None))?,
        None,
    )
}

pub fn find_candidates(detector: &Detector, prepared: &PreparedMap, count: Option<usize>) -> Vec<Candidate> {
    detector.localize_candidates(prepared, &detector.infer_proposals(prepared).unwrap(), count).unwrap()
}

pub fn check_wrong_hand(detector: &Detector, prepared: &PreparedMap, candidates: &[Candidate]) -> Option<bool> {
    detector.check_wrong_hand(prepared, &detector.infer_proposals(prepared).unwrap(), candidates).unwrap()
}

pub fn find_detections(detector: &Detector, prepared: &PreparedMap) -> Vec<Candidate> {
    find_candidates(detector, prepared, None).into_iter().filter(|candidate| candidate.accepted).collect()
}

/// Asserts that `found` is exactly the antibodies of `truth`, each within `tolerance` in Å and degrees.
#[track_caller]
pub fn assert_matches_truth(found: &[Candidate], truth: &[(Kind, Pose)], tolerance: (f64, f64), case: &str) {
    assert_eq!(found.len(), truth.len(), "{case}: {found:?}");
    for (kind, pose) in truth {
        let errors: Vec<_> =
            found.iter().filter(|c| c.kind == *kind).map(|c| compute_pose_error(&c.pose, pose)).collect();
        assert!(
            errors.iter().any(|error| error.0 < tolerance.0 && error.1 < tolerance.1),
            "{case}: {errors:?} in {found:?}"
        );
    }
}

/// Iterates over every index in the order of the `.npy` test vectors, with z varying fastest.
fn iter_numpy_indices([nx, ny, nz]: GridShape) -> impl Iterator<Item = [usize; 3]> {
    iter_indices([nz, ny, nx]).map(|[z, y, x]| [x, y, z])
}

pub fn flatten_input(input: &Input) -> Vec<f32> {
    let volume = input.to_volume();
    iter_numpy_indices(input.size).map(|index| volume.get_value(index)).collect()
}

pub fn flatten_output(output: &Output) -> Vec<f32> {
    (0..output.channel_count)
        .flat_map(|channel| iter_numpy_indices(output.size).map(move |index| output.get_cell(index)[channel]))
        .collect()
}
