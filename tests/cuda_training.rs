//! Tests of GPU training without a GPU. The kernel sources run in `tests/emulator/`, under AddressSanitizer.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod common;
mod emulator;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use crai_batch::error::{ErrorKind, Result};
use crai_batch::geometry::{Kind, Pose, Volume, create_pose};
use crai_batch::model::Family;
use crai_batch::model::architecture::{self, COMPACT_OUTPUT_CHANNELS, PUBLISHED_OUTPUT_CHANNELS};
use crai_batch::nn::builder::{LayerListBuilder, create_normalized_convolution, create_relu_convolution};
use crai_batch::nn::cuda::backward::{TrainingDevice, check_gradients};
use crai_batch::nn::reference::compute_relative_error;
use crai_batch::nn::{ConvolutionType, Device, Parameters, TensorRole};
use crai_batch::structure::StructureFormat;
use crai_batch::template::write_placed_templates;
use crai_batch::train::backend::{BackendOptions, TrainingBackend, TrainingState, open_backend};
use crai_batch::train::recipe::Recipe;
use crai_batch::train::samples::{DataSplit, Label, LabeledMap, Sample, SampleExtent, SampleSource};
use emulator::{EmulatedRun, Environment, build_driver, run_in_emulator};
use rand::{Rng, SeedableRng, rngs::SmallRng};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
/// The relative error of a parameter update. In bf16 a few activations fall on the other side of a kink or a maximum.
const UPDATE_TOLERANCE: f64 = 0.15;
const CUDA: Device = Device::Cuda(None);

static DRIVER: LazyLock<PathBuf> =
    LazyLock::new(|| build_driver("training-driver", &Path::new(ROOT).join("kernels"), &["-DEMULATOR_TRAINING"]));

/// Noise with random labels. Each full map has its own size.
struct NoiseSource;

impl SampleSource for NoiseSource {
    fn draw_sample(&self, _: DataSplit, extent: SampleExtent, seed: u64) -> Result<Sample> {
        let mut rng = SmallRng::seed_from_u64(seed);
        let size = match extent {
            SampleExtent::Cube(side) => [side; 3],
            SampleExtent::Whole => [(); 3].map(|()| rng.random_range(16..19)),
        };
        let create_label =
            |kind| Label { kind, pose: create_pose([(); 3].map(|()| rng.random_range(0.0..30.0)), rng.random()) };
        let antibodies = Kind::ALL.map(create_label).to_vec();
        let mut create_volume = |size| Volume::from_fn(size, |_| rng.random());
        let contents =
            (extent != SampleExtent::Whole).then(|| [size.map(|length| length / 4); 3].map(&mut create_volume));
        Ok(Sample { input: create_volume(size), antibodies, contents })
    }

    fn get_map(&self, _: DataSplit, _: u64) -> Result<Option<LabeledMap>> {
        Ok(None)
    }
}

/// Returns the compact recipe on small cubes, with a shallow network of the same output shape.
fn create_compact_training() -> (Recipe, TrainingState) {
    let defaults = Recipe::for_family(Family::Compact);
    let recipe = Recipe {
        step_count: 6,
        batch_size: 3,
        first_crop_size: Some(16),
        crop_size: Some(24),
        final_crop_size: None,
        learning_rate: 0.05,
        ..defaults
    };
    let mut builder = LayerListBuilder::default();
    let stem = builder.add_convolution("stem", &[0], create_relu_convolution(ConvolutionType::Stem, 32));
    let strided = builder.add_convolution("strided", &[stem], create_relu_convolution(ConvolutionType::Strided, 32));
    let neck = builder.add_convolution("neck", &[strided], create_relu_convolution(ConvolutionType::Pointwise, 32));
    let layers = architecture::add_batch_normalization(builder.finish_with_head(neck, COMPACT_OUTPUT_CHANNELS));
    let state = TrainingState::new(Parameters::initialize(layers, 1).unwrap());
    (recipe, state)
}

fn open_noise_backend(
    device: Device,
    sample_reuse: u32,
    recipe: &Recipe,
    state: TrainingState,
) -> Box<dyn TrainingBackend> {
    open_backend(BackendOptions { device, sample_reuse: Some(sample_reuse) }, recipe, state, Arc::new(NoiseSource))
        .unwrap()
}

/// Runs a step on the CPU, and then `step_count` steps from its state on both devices, which must agree.
fn assert_gpu_follows_cpu(recipe: &Recipe, state: TrainingState, step_count: usize) {
    let mut cpu = open_noise_backend(Device::Cpu, 1, recipe, state);
    cpu.run_step().unwrap();
    let start = cpu.export_state().unwrap();
    let mut gpu = open_noise_backend(CUDA, 1, recipe, start.clone());
    let imported = gpu.export_state().unwrap();
    assert!(imported.parameters.values == start.parameters.values && imported.step == 1);
    assert!(imported.first_moments == start.first_moments && imported.second_moments == start.second_moments);
    for _ in 0..step_count {
        let (actual, expected) = (gpu.run_step().unwrap(), cpu.run_step().unwrap());
        assert!((actual.loss / expected.loss - 1.0).abs() < 0.02, "{actual:?}, expected {expected:?}");
        let norm_ratio = actual.gradient_norm.unwrap() / expected.gradient_norm.unwrap();
        assert!((norm_ratio - 1.0).abs() < 0.1, "{actual:?}, expected {expected:?}");
    }
    let [actual, expected] = [gpu, cpu].map(|backend| backend.export_state().unwrap());
    assert_eq!(actual.step, expected.step);
    for key in start
        .parameters
        .values
        .keys()
        .into_iter()
        .filter(|key| matches!(key.1, TensorRole::Weight | TensorRole::Variance))
    {
        let get_update = |state: &TrainingState| -> Vec<f32> {
            state.parameters.values[key].iter().zip(&start.parameters.values[key]).map(|(new, old)| new - old).collect()
        };
        let error = compute_relative_error(&get_update(&actual), &get_update(&expected));
        assert!(error < UPDATE_TOLERANCE, "the update of {key:?} has a relative error of {error}");
    }
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn layer_kernels_match_reference_on_random_shapes() {
    run_in_emulator(&DRIVER, &[&[]], || {
        let (device, mut rng) = (TrainingDevice::open(0).unwrap(), SmallRng::seed_from_u64(1));
        for seed in 1..3 {
            let size = [(); 3].map(|()| rng.random_range(4..8));
            check_gradients(&device, size, seed).unwrap_or_else(|error| panic!("{size:?}: {error}"));
        }
    });
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn compact_steps_follow_cpu_across_crop_sizes() {
    run_in_emulator(&DRIVER, &[&[]], || {
        let (recipe, state) = create_compact_training();
        assert_gpu_follows_cpu(&recipe, state, 3);
    });
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn published_steps_follow_cpu_on_maps_of_different_sizes() {
    run_in_emulator(&DRIVER, &[&[]], || {
        let recipe = Recipe { batch_size: 2, ..Recipe::for_family(Family::Published) };
        let mut builder = LayerListBuilder::default();
        let first = builder.add_convolution("first", &[0], create_normalized_convolution(6));
        let pooled = builder.add_max_pool("pool1", first);
        let second = builder.add_convolution("second", &[pooled], create_normalized_convolution(8));
        let pooled = builder.add_max_pool("pool2", second);
        let parameters =
            Parameters::initialize(builder.finish_with_head(pooled, PUBLISHED_OUTPUT_CHANNELS), 1).unwrap();
        assert_gpu_follows_cpu(&recipe, TrainingState::new(parameters), 2);
    });
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn resumed_training_with_sample_reuse_is_identical() {
    run_in_emulator(&DRIVER, &[&[]], || {
        let (recipe, state) = create_compact_training();
        let mut uninterrupted = open_noise_backend(CUDA, 2, &recipe, state);
        for _ in 0..2 {
            uninterrupted.run_step().unwrap();
        }
        let mut resumed = open_noise_backend(CUDA, 2, &recipe, uninterrupted.export_state().unwrap());
        for _ in 0..2 {
            assert_eq!(resumed.run_step().unwrap().loss, uninterrupted.run_step().unwrap().loss);
        }
        assert!(
            resumed.export_state().unwrap().parameters.values
                == uninterrupted.export_state().unwrap().parameters.values
        );
    });
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn self_check_refuses_faulty_kernel() {
    let environments: [Environment; 2] =
        [&[("EMULATOR_SKIPPED_KERNEL", "dense_adjoint_256x64")], &[("EMULATOR_SKIPPED_KERNEL", "average_ties")]];
    run_in_emulator(&DRIVER, &environments, || {
        let ((recipe, state), options) =
            (create_compact_training(), BackendOptions { device: CUDA, sample_reuse: None });
        let error = open_backend(options, &recipe, state, Arc::new(NoiseSource)).err().expect("the check fails");
        assert!(error.kind() == ErrorKind::Device && error.to_string().contains("self-check failed"), "{error}");
    });
}

/// Runs `train` with `options` on tiny cubes of template structures, which it writes to `directory`.
fn run_train_command(directory: &Path, options: &str, environment: Environment) -> EmulatedRun {
    for (index, kind) in Kind::ALL.into_iter().cycle().take(4).enumerate() {
        let text = write_placed_templates(&[(kind, Pose::identity())], StructureFormat::Cif);
        std::fs::write(directory.join(format!("{index}.cif")), text).unwrap();
    }
    let mut command = common::crai_batch();
    command.arg("train").arg("--structures").arg(directory).arg("--output").arg(directory.join("trained"));
    command
        .args("--side 16 --batch 2 --validation-samples 1 --calibration-maps 0".split(' ').chain(options.split(' ')));
    EmulatedRun::from_command(command, &DRIVER, environment)
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn checkpoint_moves_between_devices_and_startup_covers_every_kernel() {
    let directory = tempfile::tempdir().unwrap();
    run_train_command(directory.path(), "--steps 1", &[]).assert_exit(0, "step 1");
    let run = run_train_command(directory.path(), "--steps 2 --device cuda", &[])
        .assert_exit(0, "from step 1 of 2 on cuda:0");
    run_train_command(directory.path(), "--steps 3", &[]).assert_exit(0, "from step 2 of 3");

    let source = std::fs::read_to_string(format!("{ROOT}/kernels/backward/kernels.cu")).unwrap();
    let parse_name = |line| str::trim_start_matches(line, "TILED_").strip_prefix("KERNEL(")?.split(',').next();
    // The step is the last forward pass, and the self-check precedes it.
    let step_start = run.launches.iter().rposition(|launch| launch.kernel == "gather_samples").unwrap();
    let checked_kernels: BTreeSet<_> = run.launches[..step_start].iter().map(|launch| launch.kernel.as_str()).collect();
    assert_eq!(checked_kernels, source.lines().filter_map(parse_name).collect());
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn train_without_usable_gpu_fails_for_cuda_and_uses_cpu_for_auto() {
    let (directory, no_gpu): (_, Environment) = (tempfile::tempdir().unwrap(), &[("EMULATOR_GPUS", "0")]);
    run_train_command(directory.path(), "--steps 1 --device cuda", no_gpu).assert_exit(1, "no NVIDIA GPU is visible");
    run_train_command(directory.path(), "--steps 1 --device auto", no_gpu).assert_exit(0, "step 1");
    let directory = tempfile::tempdir().unwrap();
    run_train_command(directory.path(), "--steps 1 --device cuda --precision f32", &[]).assert_exit(1, "precision");
}
