//! Training a verifier, and models without one.

use std::path::Path;

use crai_batch::detect::{DetectorSettings, Rejection};
use crai_batch::geometry::{Kind, Pose};
use crai_batch::model::Model;
use crai_batch::structure::StructureFormat;
use crai_batch::template::write_placed_templates;
use serde_json::Value;

use crate::common::crai_batch;
use crate::search::*;

fn run_command(directory: &Path, arguments: &str) -> String {
    let output = crai_batch().current_dir(directory).args(arguments.split(' ')).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{arguments}: {stderr}");
    stderr
}

#[test]
fn verifier_training_is_deterministic_and_keeps_proposal_network() {
    let temporary = tempfile::tempdir().unwrap();
    let directory = temporary.path();
    std::fs::create_dir(directory.join("structures")).unwrap();
    let placed = [(Kind::Fv, Pose::identity()), (Kind::Vhh, Pose::translation(45.0, 0.0, 0.0))];
    for name in ["a", "b"] {
        std::fs::write(
            directory.join(format!("structures/{name}.cif")),
            write_placed_templates(&placed, StructureFormat::Cif),
        )
        .unwrap();
    }
    let load_model = |name: &str| Model::load(&directory.join(name).join("model.safetensors")).unwrap();
    let [first, second] = [1, 2].map(|thread_count| {
        let options =
            "--structures structures --from bundled --verifier-samples 4 --verifier-steps 4 --calibration-maps 1";
        let stderr = run_command(
            directory,
            &format!("train --verifier-only {options} --threads {thread_count} -o {thread_count}"),
        );
        assert!(stderr.contains("round 4 of 4") && stderr.contains("raise --calibration-maps"), "{stderr}");
        load_model(&thread_count.to_string())
    });
    assert_eq!(first.digest(), second.digest());
    assert!(first.network() == Model::bundled().network() && first.digest() != Model::bundled().digest());
}

/// Returns the bundled model without its verifier, in the format of release 0.2.0.
fn load_proposal_network() -> Model {
    let bundled = Model::bundled();
    let (_, header) = safetensors::SafeTensors::read_metadata(bundled.as_bytes()).unwrap();
    let mut metadata: Value = serde_json::from_str(&header.metadata().as_ref().unwrap()["crai-batch"]).unwrap();
    metadata.as_object_mut().unwrap().remove("verifier");
    metadata["format"] = 1.into();
    let tensors = safetensors::SafeTensors::deserialize(bundled.as_bytes()).unwrap().tensors();
    let bytes = safetensors::serialize(tensors, Some([("crai-batch".into(), metadata.to_string())].into())).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Model::load(file.path()).unwrap()
}

#[test]
fn format_1_model_keeps_its_digest_and_linear_rule() {
    let model = load_proposal_network();
    // Release 0.2.0 computes this digest for the same file.
    assert_eq!(model.digest(), "5cfffa8fca6b896a");
    let (calibration, detector) = (*model.calibration(), create_detector(model, DetectorSettings::default()));
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("manifests/demo/6zcz.mrc.gz");
    let resampled = crai_batch::map::read_map(&path, detector.get_map_options(None, None)).unwrap();
    let candidates = find_candidates(&detector, &detector.prepare_map(resampled, None).unwrap(), Some(4));
    assert_eq!(candidates.iter().filter(|candidate| candidate.rejection.is_none()).count(), 2);
    for candidate in &candidates {
        let (correlations, odds) = (candidate.fit.unwrap(), candidate.occupancy / (1.0 - candidate.occupancy));
        let fit_term: f32 = correlations.iter().zip(calibration.band_weights).map(|(c, weight)| c * weight).sum();
        let logit = calibration.intercept + calibration.occupancy_weight * odds.ln() + fit_term;
        assert!((candidate.score - 1.0 / (1.0 + (-logit).exp())).abs() < 1e-4, "{candidate:?}");
        assert_eq!(candidate.rejection == Some(Rejection::PoorFit), correlations[1] < calibration.fit_floor);
    }
}
