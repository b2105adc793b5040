//! The backend that distributes maps over GPUs, and excludes a GPU once it fails.

use std::sync::Arc;

use super::batch_queue::{BatchQueue, estimate_host_bytes};
use super::gpu::Gpu;
use super::preference::read_preference;
use super::timing::{KernelTiming, time_kernels, time_network};
use super::weights::{DeviceNetwork, Precision};
use crate::error::{Context, ErrorKind, Result, format_error};
use crate::geometry::GridShape;
use crate::nn::Network;
use crate::nn::backend::{Backend, Inference, Input, Output, Timing};

/// Runs one network on one or more GPUs.
pub struct CudaBackend {
    network: Arc<Network>,
    queues: Vec<BatchQueue>,
}

impl CudaBackend {
    /// Uploads `network` to each of `gpus`, which must not be empty, and starts their workers.
    pub fn new(network: &Arc<Network>, gpus: &[Arc<Gpu>]) -> Result<CudaBackend> {
        CudaBackend::with_precision(network, gpus, read_preference()?.1.limit_to_network(network))
    }

    /// Like [`CudaBackend::new`], in a `precision` that `network` supports.
    pub fn with_precision(network: &Arc<Network>, gpus: &[Arc<Gpu>], precision: Precision) -> Result<CudaBackend> {
        let open_queue = |gpu: &Arc<Gpu>| {
            DeviceNetwork::upload(gpu, network, precision).and_then(BatchQueue::new).with_context(|| gpu.get_name())
        };
        Ok(CudaBackend { network: network.clone(), queues: gpus.iter().map(open_queue).collect::<Result<_>>()? })
    }

    /// Returns whether any GPU has not failed.
    pub fn has_working_gpu(&self) -> bool {
        self.iter_working_queues().next().is_some()
    }

    /// Measures each layer on the first GPU with every kernel that can compute it.
    pub fn time_kernels(&self, input: &Input, batch_size: usize) -> Result<Vec<KernelTiming>> {
        time_kernels(&self.queues[0].device_network, input, batch_size)
    }

    fn iter_working_queues(&self) -> impl Iterator<Item = &BatchQueue> {
        self.queues.iter().filter(|queue| queue.get_gpu().failure.get().is_none())
    }
}

impl Backend for CudaBackend {
    fn get_name(&self) -> String {
        let ordinals: Vec<_> = self.queues.iter().map(|queue| queue.get_gpu().context.ordinal().to_string()).collect();
        format!("cuda:{}", ordinals.join(","))
    }

    fn estimate_host_bytes(&self, input: GridShape) -> u64 {
        estimate_host_bytes(&self.network, input)
    }

    fn infer(&self, input: &Input) -> Result<Output> {
        Ok(self.infer_batch(std::slice::from_ref(input))?.outputs.remove(0))
    }

    fn infer_batch(&self, inputs: &[Input]) -> Result<Inference> {
        while let Some(queue) = self.iter_working_queues().min_by_key(|queue| queue.get_pending_voxel_count()) {
            let gpu = queue.get_gpu();
            match queue.infer(inputs).with_context(|| gpu.get_name()) {
                // Driver errors persist for the lifetime of the context, so the GPU is not used again.
                Err(error) if error.kind() == ErrorKind::Device => {
                    if gpu.failure.set(error.to_string()).is_ok() && self.has_working_gpu() {
                        log::warn!("Continuing on the other GPUs: {error}.");
                    }
                }
                result => return result.map(|outputs| Inference { outputs, device: gpu.get_name() }),
            }
        }
        let failures: Vec<_> = self.queues.iter().filter_map(|queue| queue.get_gpu().failure.get().cloned()).collect();
        Err(format_error!(Device, failures.join("; ")))
    }

    fn measure_timing(&self, input: &Input, batch_size: usize) -> Result<Timing> {
        time_network(&self.queues[0].device_network, input, batch_size)
    }
}
