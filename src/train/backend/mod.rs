//! Training backends, which own the parameters and the optimizer state and run one step at a time.

mod cpu;
mod cuda;
mod optimizer;
mod state;

use std::sync::Arc;

pub(super) use self::optimizer::update_parameters;
pub use self::state::{TrainingBackend, TrainingState};
use super::recipe::{Precision, Recipe};
use super::samples::SampleSource;
use crate::error::{Result, ensure};
use crate::nn::Device;
use crate::nn::cuda::count_auto_gpus;

/// Selects and configures a backend. A checkpoint resumes under any options.
#[derive(Clone, Copy, Debug)]
pub struct BackendOptions {
    /// The device that runs the steps.
    pub device: Device,
    /// How many times a GPU trains on each sample, under different cube rotations. `None` selects the default.
    pub sample_reuse: Option<u32>,
}

/// Opens a backend that continues training from `state` on samples from `source`.
pub fn open_backend(
    options: BackendOptions,
    recipe: &Recipe,
    state: TrainingState,
    source: Arc<dyn SampleSource>,
) -> Result<Box<dyn TrainingBackend>> {
    let is_mixed_precision = recipe.precision == Precision::Mixed;
    let gpu = match options.device {
        Device::Cuda(ordinal) => {
            ensure!(
                is_mixed_precision,
                InvalidArgument,
                "a GPU trains only in `mixed` precision, and `f32` was requested"
            );
            Some(cuda::open_checked_device(ordinal.unwrap_or(0))?)
        }
        Device::Auto if is_mixed_precision => {
            let gpu = count_auto_gpus().and_then(|count| (count > 0).then(|| cuda::open_checked_device(0)).transpose());
            gpu.inspect_err(|error| log::warn!("training on the CPU: {error}")).unwrap_or_default()
        }
        Device::Auto | Device::Cpu => None,
    };
    Ok(match gpu {
        Some(gpu) => Box::new(cuda::CudaBackend::new(gpu, options.sample_reuse, recipe, &state, source)?),
        None => Box::new(cpu::CpuBackend::new(recipe, state, source)),
    })
}
