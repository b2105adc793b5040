//! Tests of the CUDA backend without a GPU. The kernel sources run in `tests/emulator/`, under AddressSanitizer.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod common;
mod emulator;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock};

use crai_batch::error::ErrorKind;
use crai_batch::geometry::GridShape;
use crai_batch::model::Model;
use crai_batch::model::architecture::{self, ChannelWidths};
use crai_batch::nn::cuda::{self, CudaBackend, Gpu, KernelSet, Precision};
use crai_batch::nn::self_check::{self, CheckCase};
use crai_batch::nn::{self, Backend, Device, Input, Network, cpu};
use emulator::{EmulatedRun, Environment, build_driver};
use rand::{Rng, SeedableRng, rngs::SmallRng};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const DEMO_MAP: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/manifests/demo/6zcz.mrc.gz");
const CHECK_ARGUMENTS: [&str; 5] = ["devices", "--device", "cuda", "--size", "0"];

const AMPERE: (&str, &str) = ("EMULATOR_MAJOR", "8");
const FASTEST_KERNELS: (&str, &str) = ("CRAI_CUDA_KERNELS", "hopper-int8");
const HOPPER: (&str, &str) = ("EMULATOR_MAJOR", "9");

static DRIVER: LazyLock<PathBuf> =
    LazyLock::new(|| build_driver("driver", &Path::new(ROOT).join("kernels/forward"), &["-O1"]));

fn run_in_emulator(environments: &[Environment], body: impl FnOnce()) -> Vec<EmulatedRun> {
    // Later entries override this one.
    let defaults = [("CRAI_CUDA_KERNELS", "ampere-f16")];
    let environments: Vec<_> = environments.iter().map(|environment| [&defaults[..], *environment].concat()).collect();
    emulator::run_in_emulator(&DRIVER, &environments.iter().map(Vec::as_slice).collect::<Vec<_>>(), body)
}

/// Makes GPU 0 fail from its next launch on. Call it only inside [`run_in_emulator`], while no kernel runs.
fn fail_first_gpu() {
    // SAFETY: the process runs one test, and the backend's threads are idle.
    unsafe { std::env::set_var("EMULATOR_LAUNCHES", "0") };
}

fn open_gpu(ordinal: usize) -> Arc<Gpu> {
    Gpu::open(ordinal, KernelSet::list_supported(ordinal).unwrap()[0]).unwrap()
}

fn open_unchecked_backend(network: &Arc<Network>) -> CudaBackend {
    let gpus: Vec<_> = (0..cuda::count_gpus().unwrap()).map(open_gpu).collect();
    CudaBackend::with_precision(network, &gpus, Precision::list_supported(network)[0]).unwrap()
}

/// Opens an automatic backend with so many announced maps that the first one starts the GPUs.
fn open_busy_auto_backend(network: &Arc<Network>) -> Box<dyn Backend> {
    let backend = nn::open_backend(network.clone(), cpu::CpuTarget::list_floating_point()[0], Device::Auto).unwrap();
    backend.set_expected_map_count(1 << 40);
    backend
}

/// Runs a cube of `edge_length` voxels, and returns the device that computed it.
fn infer_cube(backend: &dyn Backend, edge_length: usize) -> String {
    backend.infer_batch(&[Input::from_volume(&self_check::generate_noise([edge_length; 3]))]).unwrap().device
}

fn wait_until_gpus_start(backend: &dyn Backend) {
    assert!(infer_cube(backend, 16).starts_with("cpu:"), "a small map must not wait for the GPUs");
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(600);
    while !backend.get_name().starts_with("cuda:") {
        assert!(std::time::Instant::now() < deadline, "the GPUs did not start");
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
}

fn build_narrow_unet() -> Arc<Network> {
    let widths = ChannelWidths { levels: [8, 16, 24, 40], up: 40, merge: 16, last: 16 };
    Arc::new(Network::random(architecture::build_published(widths), 5).unwrap())
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn startup_check_covers_every_kernel() {
    let runs = run_in_emulator(&[&[HOPPER, FASTEST_KERNELS], &[AMPERE, FASTEST_KERNELS]], || {
        drop(cuda::open_checked_gpu(0).unwrap())
    });
    for (run, kernel_set) in runs.iter().zip([KernelSet::Hopper, KernelSet::Ampere]) {
        let launched: BTreeSet<_> = run.launches.iter().map(|launch| launch.kernel.as_str()).collect();
        assert_eq!(launched, kernel_set.list_kernel_names());
    }
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn int8_output_is_identical_across_kernel_sets_and_graph_replays() {
    let runs = run_in_emulator(&[&[HOPPER, FASTEST_KERNELS]], || {
        let case = CheckCase::new("whole", Model::bundled().network().clone(), [24, 16, 32]).unwrap();
        let [hopper, ampere] = [KernelSet::Hopper, KernelSet::Ampere]
            .map(|kernel_set| CudaBackend::new(&case.network, &[Gpu::open(0, kernel_set).unwrap()]).unwrap());
        let inputs = [1.0, 0.5].map(|scale| Input { scale, ..Input::from_volume(&case.volume) });
        let expected = inputs.map(|input| ampere.infer(&input).unwrap());
        case.compare_output(&expected[0].data, Precision::Int8.get_tolerance()).unwrap();
        // With two workers, at least one runs the same shape twice.
        for index in [0, 1, 0] {
            assert!(hopper.infer(&inputs[index]).unwrap() == expected[index]);
        }
    });
    for run in runs {
        assert!(run.launches.iter().any(|launch| launch.kernel == "graph"), "no graph was replayed");
    }
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn kernels_match_reference_on_random_shapes() {
    run_in_emulator(&[&[AMPERE], &[HOPPER]], || {
        let (gpu, mut rng) = (open_gpu(0), SmallRng::seed_from_u64(3));
        for _ in 0..2 {
            let size = [rng.random_range(2..36), rng.random_range(2..22), rng.random_range(2..11)];
            let result = cuda::check_kernels(&gpu, Precision::Int8, size, rng.random_range(1..130));
            result.unwrap_or_else(|error| panic!("{size:?}: {error}"));
        }
    });
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn batches_of_unequal_maps_match_reference_on_two_gpus() {
    let runs = run_in_emulator(&[&[AMPERE, ("EMULATOR_GPUS", "2")], &[HOPPER, ("EMULATOR_GPUS", "2")]], || {
        let get_compact_size: fn(usize) -> GridShape = |i| [8 + 8 * (i % 3), 16, 24 - 8 * (i % 2)];
        for (network, get_size) in [
            (Model::bundled().network().clone(), get_compact_size),
            (build_narrow_unet(), |i| [17 + i, 23 - i / 2, 21]),
        ] {
            let cases: Vec<_> =
                (0..6).map(|i| CheckCase::new("whole", network.clone(), get_size(i)).unwrap()).collect();
            let backend = open_unchecked_backend(&network);
            assert_eq!(backend.get_name(), "cuda:0,1");
            std::thread::scope(|scope| {
                for case in &cases {
                    scope.spawn(|| {
                        case.check_backend(&backend, Precision::list_supported(&network)[0].get_tolerance()).unwrap()
                    });
                }
            });
            // Whether the threads' inputs share a launch depends on timing. Those of one call are queued together.
            let volume = crai_batch::nn::self_check::generate_noise(get_size(0));
            let outputs = backend.infer_batch(&[crai_batch::nn::Input::from_volume(&volume); 8]).unwrap().outputs;
            assert_eq!(outputs.len(), 8);
        }
    });
    for run in runs {
        assert!(run.launches.iter().any(|launch| launch.batch_size > 1), "no launch had more than one input");
        assert_eq!(run.launches.iter().map(|launch| launch.gpu).collect::<BTreeSet<_>>(), BTreeSet::from([0, 1]));
    }
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn low_device_memory_shrinks_slabs_or_reports_required_bytes() {
    let limit = ("EMULATOR_BYTES", "120000");
    let runs = run_in_emulator(&[&[AMPERE, limit], &[HOPPER, limit]], || {
        let case = CheckCase::new("deep", Model::bundled().network().clone(), [24, 16, 136]).unwrap();
        let (compact, unet) = (open_unchecked_backend(&case.network), open_unchecked_backend(&build_narrow_unet()));
        infer_cube(&compact, 8);
        case.check_backend(&compact, Precision::Int8.get_tolerance()).unwrap();
        let error = unet.infer(&Input::from_volume(&self_check::generate_noise([32; 3]))).unwrap_err();
        assert!(error.to_string().contains("MiB on the GPU") && error.kind() == ErrorKind::OutOfMemory, "{error}");
    });
    for run in runs {
        assert!(run.launches.iter().any(|launch| launch.first_plane > 0), "the map ran as one slab");
    }
}

/// Builds an emulator in which each bug is active if the environment variable `EMULATOR_BUG` has its index.
fn build_driver_with_bugs(bugs: &[(&str, &str, &str)]) -> PathBuf {
    let directory = tempfile::tempdir().unwrap();
    let sources = std::fs::read_dir(format!("{ROOT}/kernels/forward")).unwrap().map(Result::unwrap);
    for source in sources.filter(|source| source.file_name() != "sm_90a.cubin") {
        let mut text = std::fs::read_to_string(source.path()).unwrap();
        for (index, (file, original, replacement)) in
            bugs.iter().enumerate().filter(|bug| source.file_name() == bug.1.0)
        {
            assert!(text.contains(original), "{file} does not contain `{original}`");
            text = text.replace(original, &format!("(injected_bug == {index} ? {replacement} : {original})"));
        }
        std::fs::write(directory.path().join(source.file_name()), text).unwrap();
    }
    build_driver("driver-with-bugs", directory.path(), &["-O1"])
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn startup_check_detects_injected_bugs() {
    let bugs = [
        ("mma_convolution.cuh", "tile.warp_y * STRIDE", "tile.warp_y"),
        ("mma_convolution.cuh", "wait_for_copies<STAGES - 2>()", "wait_for_copies<STAGES - 1>()"),
        ("stem.cuh", "__syncthreads()", "void()"),
        ("epilogue.cuh", "(voxel.y < job.target.ny)", "(voxel.y <= job.target.ny)"),
        ("wgmma_convolution.cuh", "wait_for_phase(get_full_barrier(slot), iteration / STAGES % 2)", "void()"),
    ];
    let driver_directory = build_driver_with_bugs(&bugs);
    let run_check = |bug: &str, machine| {
        let environment = [("EMULATOR_BUG", bug), machine, FASTEST_KERNELS];
        EmulatedRun::from_arguments(&CHECK_ARGUMENTS, &driver_directory, &environment)
    };
    run_check("0", AMPERE).assert_exit(1, "check `strided` is");
    run_check("1", AMPERE).assert_exit(1, "check `stem` is");
    run_check("2", AMPERE).assert_exit(1, "check `stem` is");
    run_check("3", AMPERE).assert_exit(1, "heap-buffer-overflow");
    // A bug in the Hopper kernels leaves the GPU usable.
    let run = run_check("4", HOPPER).assert_exit(0, "Not using the Hopper kernels");
    run.assert_exit(0, "Ampere kernels, int8; matches the reference");
}

/// Screens the demo map, and returns the run and the coordinates of the placed atoms.
fn screen_demo_map(device: &str, environment: Environment) -> (EmulatedRun, Vec<f64>) {
    let directory = tempfile::tempdir().unwrap();
    let output_path = directory.path().to_str().unwrap();
    let arguments = ["run", DEMO_MAP, "--structures", "pdb", "--device", device, "-o", output_path];
    let run = EmulatedRun::from_arguments(&arguments, &DRIVER, environment);
    let paths = walkdir::WalkDir::new(&directory).into_iter().map(|entry| entry.unwrap().into_path());
    let models: String = paths
        .filter(|path| path.extension() == Some("pdb".as_ref()))
        .map(|path| std::fs::read_to_string(path).unwrap())
        .collect();
    let atoms = models.lines().filter(|line| line.starts_with("ATOM"));
    let parse_atom = |line: &str| [30, 38, 46].map(|column| line[column..column + 8].trim().parse().unwrap());
    (run, atoms.flat_map(parse_atom).collect())
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn gpu_and_cpu_place_the_same_models() {
    let (cpu_run, expected) = screen_demo_map("cpu", &[]);
    assert!(cpu_run.launches.is_empty() && !expected.is_empty());
    for environment in [&[AMPERE][..], &[HOPPER, FASTEST_KERNELS]] {
        let (gpu_run, actual) = screen_demo_map("cuda", environment);
        assert!(!gpu_run.launches.is_empty() && actual.len() == expected.len(), "{}", gpu_run.get_text());
        assert!(actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 0.1));
    }
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn auto_does_not_start_gpus_for_one_small_map() {
    let (run, coordinates) = screen_demo_map("auto", &[FASTEST_KERNELS]);
    assert!(run.launches.is_empty() && !coordinates.is_empty(), "{}", run.get_text());
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn auto_uses_only_requested_and_allocated_gpus() {
    let job = ("SLURM_JOB_ID", "7");
    let runs = run_in_emulator(&[&[("CRAI_CUDA_KERNELS", "")], &[job], &[job, ("CUDA_VISIBLE_DEVICES", "0")]], || {
        // Dropping the backend waits for the start-up check.
        infer_cube(&*open_busy_auto_backend(&build_narrow_unet()), 16);
    });
    if let [unrequested, without_gpus, with_gpu] = &runs[..] {
        assert!(unrequested.launches.is_empty() && without_gpus.launches.is_empty() && !with_gpu.launches.is_empty());
    }
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn auto_runs_oversized_map_and_maps_after_gpu_failure_on_cpu() {
    run_in_emulator(&[&[("EMULATOR_BYTES", "2000000")]], || {
        let network = build_narrow_unet();
        let backend = open_busy_auto_backend(&network);
        wait_until_gpus_start(&*backend);
        let cpu_backend = cpu::CpuTarget::list_floating_point()[0].create_backend(network.clone());
        for size in [[16; 3], [200; 3]] {
            let required_bytes =
                cpu_backend.estimate_host_bytes(size).max(open_unchecked_backend(&network).estimate_host_bytes(size));
            assert_eq!(backend.estimate_host_bytes(size), required_bytes);
        }
        assert_eq!(infer_cube(&*backend, 32), cpu_backend.get_name());
        assert_eq!(infer_cube(&*backend, 16), "cuda:0");
        fail_first_gpu();
        assert_eq!(infer_cube(&*backend, 16), cpu_backend.get_name());
        assert_eq!(backend.get_name(), cpu_backend.get_name());
    });
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn failed_gpu_leaves_work_to_other_gpus() {
    run_in_emulator(&[&[("EMULATOR_GPUS", "2")]], || {
        let network = build_narrow_unet();
        let (both, first) = (open_unchecked_backend(&network), CudaBackend::new(&network, &[open_gpu(0)]));
        assert_eq!(infer_cube(&both, 16), "cuda:0");
        fail_first_gpu();
        assert_eq!([infer_cube(&both, 16), infer_cube(&both, 16)], ["cuda:1"; 2]);
        let error = first.unwrap().infer(&Input::from_volume(&self_check::generate_noise([16; 3]))).unwrap_err();
        assert!(error.kind() == ErrorKind::Device && error.to_string().contains("LAUNCH_FAILED"), "{error}");
    });
}

const UNUSABLE_MACHINES: [((&str, &str), &str); 4] = [
    (("EMULATOR_GPUS", "0"), "no NVIDIA GPU is visible"),
    (("EMULATOR_VERSION", "11080"), "supports CUDA 11.8, and 12.1 or newer is required"),
    (("EMULATOR_MAJOR", "7"), "8.0 (Ampere) or newer"),
    (("EMULATOR_LAUNCHES", "3"), "CUDA_ERROR_LAUNCH_FAILED"),
];

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn auto_uses_cpu_if_gpu_is_absent_old_or_failing() {
    let environments = UNUSABLE_MACHINES.map(|(variable, _)| [variable]);
    run_in_emulator(&environments.each_ref().map(|environment| &environment[..]), || {
        // This input is large enough to wait for the outcome of the start-up.
        let network = Arc::new(Network::random(architecture::build_published(architecture::FULL_WIDTH), 1).unwrap());
        let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
        let device = pool.install(|| infer_cube(&*open_busy_auto_backend(&network), 72));
        assert!(device.starts_with("cpu:"), "{device}");
    });
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn explicit_cuda_fails_if_gpu_is_absent_old_or_failing() {
    for (variable, cause) in UNUSABLE_MACHINES {
        screen_demo_map("cuda", &[variable]).0.assert_exit(1, cause);
    }
    screen_demo_map("cuda:1", &[]).0.assert_exit(1, "cuda:1: no such GPU");
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn driver_is_preferred_to_toolkit_stub() {
    let directory = tempfile::tempdir().unwrap();
    let source = directory.path().join("stub.c");
    // Every function of the toolkit's stub returns CUDA_ERROR_STUB_LIBRARY.
    std::fs::write(&source, "int cuInit() { return 34; } int cuDriverGetVersion() { return 34; }").unwrap();
    let mut compiler = Command::new("gcc");
    compiler.args(["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o"]).arg(directory.path().join("libcuda.so"));
    assert!(compiler.arg(source).status().unwrap().success());

    // The emulator reports an old version, which shows that it was loaded.
    let search_path = std::env::join_paths([directory.path(), &DRIVER]).unwrap();
    let run = EmulatedRun::from_arguments(&CHECK_ARGUMENTS, search_path.as_ref(), &[("EMULATOR_VERSION", "11080")]);
    run.assert_exit(1, "supports CUDA 11.8");
}
