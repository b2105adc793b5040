//! The published network at full width, and its checkpoints, against PyTorch.

mod common;

use crai_batch::geometry::Volume;
use crai_batch::model::Model;
use crai_batch::nn::{Input, cpu, reference};

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn checkpoint_matches_pytorch_and_invalid_tensors_are_named() {
    let directory = tempfile::tempdir().unwrap();
    let get_path = |name: &str| directory.path().join(name);
    common::oracle("published.py", &[directory.path()]);
    let (shape, data) = common::read_npy(&get_path("input.npy"));
    let volume = Volume { size: [shape[2], shape[1], shape[0]], data };
    let (_, expected) = common::read_npy(&get_path("output.npy"));

    let model = Model::load(&get_path("full.pth")).unwrap();
    let reference_output = reference::infer(model.network(), &Input::from_volume(&volume)).unwrap();
    assert!(reference::compute_relative_error(&reference_output.data, &expected) < 1e-4);
    for path in cpu::CpuTarget::list_for_model(&model) {
        let output = path.create_backend(model.network().clone()).infer(&Input::from_volume(&volume)).unwrap();
        let error = reference::compute_relative_error(&output.data, &expected);
        assert!(error < 1e-3, "{path:?}: {error}");
        println!("{path:?}: {error:.1e}");
    }

    std::fs::write(get_path("copy.safetensors"), model.as_bytes()).unwrap();
    assert_eq!(Model::load(&get_path("copy.safetensors")).unwrap().digest(), model.digest());
    for (name, cause) in [
        ("missing.pth", "`encoder.module_dict.block_2.module_dict.prelu_1.weight` is missing"),
        ("misshapen.pth", "`final_conv.weight` is [10, 64, 1, 1, 1], expected [10, 128, 1, 1, 1]"),
        ("other.pth", "`encoder.module_dict.block_0.module_dict.conv_0.bias` is missing"),
    ] {
        let error = format!("{:#}", Model::load(&get_path(name)).err().expect("refused"));
        assert!(error.contains(name) && error.contains(cause), "{error}");
    }
}
