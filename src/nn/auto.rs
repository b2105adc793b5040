//! Backend selection, and the backend of [`Device::Auto`].
//!
//! Starting a GPU takes longer than screening a small map, so inference begins on the CPU. The driver is initialised
//! on a background thread once the projected CPU time exceeds that start-up time. A map that no GPU can process
//! runs on the CPU.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::JoinHandle;

use super::backend::{Backend, Inference, Input, Output, Timing};
use super::cuda::{self, CudaBackend};
use super::device::Device;
use super::{Network, cpu};
use crate::error::{Context, ErrorKind, Result};
use crate::geometry::GridShape;

/// The time to initialise the driver, create a context and run the self-check, as measured on an H100.
const GPU_STARTUP_SECONDS: f64 = 0.4;
/// Typical direct-convolution throughput of one core. Supported processors are within a factor of about two.
const CPU_FLOPS_PER_THREAD: f64 = 500e9;

/// Prepares `network` for `device`. Inference on the CPU uses `cpu_target`.
pub fn open_backend(network: Arc<Network>, cpu_target: cpu::CpuTarget, device: Device) -> Result<Box<dyn Backend>> {
    let Device::Cuda(ordinal) = device else {
        let cpu = cpu_target.create_backend(network.clone());
        // The kernels have run only in emulation, so they are used only on request.
        let can_use_gpus = device == Device::Auto && cuda::has_preference();
        return Ok(if can_use_gpus { Box::new(AutoBackend::new(network, cpu)) } else { cpu });
    };
    let open_cuda = || {
        let ordinals = match ordinal {
            Some(ordinal) => ordinal..ordinal.saturating_add(1),
            None => 0..cuda::count_gpus()?,
        };
        CudaBackend::new(&network, &cuda::get_checked_gpus(ordinals).into_iter().collect::<Result<Vec<_>>>()?)
    };
    Ok(Box::new(open_cuda().with_context(|| format!("cannot run on device {device}"))?))
}

/// Opens the GPUs that are allocated to this process and pass the self-check. Returns `None` if there are none.
fn open_working_gpus(network: &Arc<Network>) -> Result<Option<CudaBackend>> {
    let results = cuda::get_checked_gpus(0..cuda::count_auto_gpus()?).into_iter();
    let gpus: Vec<_> =
        results.filter_map(|gpu| gpu.inspect_err(|error| log::warn!("Not using {error}.")).ok()).collect();
    (!gpus.is_empty()).then(|| CudaBackend::new(network, &gpus)).transpose()
}

/// Estimated CPU time, from which the start of the GPUs is decided.
#[derive(Default)]
struct Workload {
    /// The total over all maps so far.
    submitted_seconds: f64,
    submitted_map_count: usize,
    /// The announced number of maps that have not been submitted yet.
    remaining_map_count: usize,
    /// The total over the maps that are running on the CPU.
    running_seconds: f64,
}

impl Workload {
    /// Records a map that takes `seconds`, and returns the projected total over past and announced maps.
    fn submit_map(&mut self, seconds: f64) -> f64 {
        self.submitted_seconds += seconds;
        self.submitted_map_count += 1;
        self.remaining_map_count = self.remaining_map_count.saturating_sub(1);
        self.submitted_seconds * (1.0 + self.remaining_map_count as f64 / self.submitted_map_count as f64)
    }
}

struct AutoBackend {
    network: Arc<Network>,
    cpu: Box<dyn Backend>,
    /// Set by `startup_thread`, to `None` if no GPU is usable.
    gpus: Arc<OnceLock<Option<CudaBackend>>>,
    startup_thread: OnceLock<Option<JoinHandle<()>>>,
    workload: Mutex<Workload>,
    has_reported_gpu_loss: AtomicBool,
}

impl AutoBackend {
    fn new(network: Arc<Network>, cpu: Box<dyn Backend>) -> AutoBackend {
        AutoBackend {
            network,
            cpu,
            gpus: Arc::default(),
            startup_thread: OnceLock::new(),
            workload: Mutex::default(),
            has_reported_gpu_loss: AtomicBool::new(false),
        }
    }

    fn lock_workload(&self) -> MutexGuard<'_, Workload> {
        self.workload.lock().expect("no code panics under this lock")
    }

    fn get_working_gpus(&self) -> Option<&CudaBackend> {
        self.gpus.get()?.as_ref().filter(|gpus| gpus.has_working_gpu())
    }

    fn estimate_cpu_seconds(&self, inputs: &[Input]) -> Result<f64> {
        let flops = inputs.iter().map(|input| Ok(self.network.count_flops(input.size)?.iter().sum::<f64>()));
        Ok(flops.sum::<Result<f64>>()? / (CPU_FLOPS_PER_THREAD * rayon::current_num_threads() as f64))
    }

    /// Starts the GPUs in the background, unless that was done before. Returns whether the thread could be spawned.
    fn start_gpus(&self) -> bool {
        let spawn_thread = || {
            let (network, gpus) = (self.network.clone(), self.gpus.clone());
            let start = move || {
                let open = || open_working_gpus(&network);
                let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(open)).unwrap_or(Ok(None));
                gpus.get_or_init(|| result.inspect_err(|error| log::warn!("Running on the CPU: {error}.")).ok()?);
            };
            std::thread::Builder::new().name("gpu-startup".into()).spawn(start).ok()
        };
        self.startup_thread.get_or_init(spawn_thread).is_some()
    }
}

impl Drop for AutoBackend {
    /// Joins the start-up thread, because exiting the process during a driver call can crash it.
    fn drop(&mut self) {
        if let Some(thread) = self.startup_thread.take().flatten() {
            drop(thread.join());
        }
    }
}

impl Backend for AutoBackend {
    fn get_name(&self) -> String {
        self.get_working_gpus().map_or_else(|| self.cpu.get_name(), Backend::get_name)
    }

    /// Covers both devices, because a map can change device after its memory was reserved.
    fn estimate_host_bytes(&self, input: GridShape) -> u64 {
        let (cpu_bytes, gpu_bytes) =
            (self.cpu.estimate_host_bytes(input), cuda::estimate_host_bytes(&self.network, input));
        if gpu_bytes > cpu_bytes && cuda::is_driver_installed() { gpu_bytes } else { cpu_bytes }
    }

    fn infer(&self, input: &Input) -> Result<Output> {
        Ok(self.infer_batch(std::slice::from_ref(input))?.outputs.remove(0))
    }

    fn infer_batch(&self, inputs: &[Input]) -> Result<Inference> {
        let seconds = self.estimate_cpu_seconds(inputs)?;
        let mut workload = self.lock_workload();
        let is_gpu_worthwhile = workload.submit_map(seconds) > GPU_STARTUP_SECONDS || cuda::has_checked_gpu();
        let is_starting = is_gpu_worthwhile && self.start_gpus() && self.gpus.get().is_none();
        // A map that the CPU would finish after the GPUs have started waits for them.
        let should_wait = is_starting && workload.running_seconds + seconds > GPU_STARTUP_SECONDS / 2.0;
        let running_seconds = if should_wait { 0.0 } else { seconds };
        workload.running_seconds += running_seconds;
        drop(workload);
        if should_wait {
            self.gpus.wait();
        }
        let gpu_result = self.get_working_gpus().map(|gpus| gpus.infer_batch(inputs)).transpose();
        let inference = gpu_result.unwrap_or_else(|error| {
            if error.kind() != ErrorKind::Device {
                log::debug!("Running one map on the CPU: {error}.");
            } else if !self.has_reported_gpu_loss.swap(true, Ordering::Relaxed) {
                log::warn!("Continuing on the CPU: {error}.");
            }
            None
        });
        let result = inference.map_or_else(|| self.cpu.infer_batch(inputs), Ok);
        self.lock_workload().running_seconds -= running_seconds;
        result
    }

    fn set_expected_map_count(&self, map_count: usize) {
        self.lock_workload().remaining_map_count = map_count;
    }

    fn measure_timing(&self, input: &Input, batch_size: usize) -> Result<Timing> {
        self.get_working_gpus().map_or(&*self.cpu, |gpus| gpus).measure_timing(input, batch_size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workload_projects_mean_cost_over_announced_maps() {
        let mut workload = Workload { remaining_map_count: 4, ..Workload::default() };
        let projections = [1.0, 3.0, 2.0, 2.0, 5.0].map(|seconds| workload.submit_map(seconds));
        assert_eq!(projections, [4.0, 8.0, 8.0, 8.0, 13.0]);
    }
}
