//! GPU discovery and context creation.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, DriverError, result};

use super::driver_library::is_driver_installed;
use crate::error::{Context, Error, ErrorKind, Result, bail, ensure};

/// The CUDA version of the compiler that generated the PTX, as `1000 * major + 10 * minor`.
const MIN_DRIVER_VERSION: i32 = 12_010;

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Error {
        let is_out_of_memory = error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY;
        let kind = if is_out_of_memory { ErrorKind::OutOfMemory } else { ErrorKind::Device };
        Error::new(kind, format!("CUDA driver error {:?}", error.0))
    }
}

/// The machine has no GPU, as opposed to a GPU that does not work.
#[derive(Debug, thiserror::Error)]
enum GpuAbsent {
    #[error("no NVIDIA driver is installed")]
    NoDriver,
    #[error("no NVIDIA GPU is visible")]
    NoDevice,
}

/// Returns the newest CUDA version that the driver supports, as `1000 * major + 10 * minor`.
pub(super) fn get_driver_version() -> Result<i32> {
    ensure!(is_driver_installed(), Device, GpuAbsent::NoDriver);
    let mut version = 0;
    // SAFETY: the library is loaded, and the pointer is to a local.
    let status = unsafe { sys::cuDriverGetVersion(&mut version) };
    ensure!(status != CUresult::CUDA_ERROR_STUB_LIBRARY, Device, GpuAbsent::NoDriver);
    status.result()?;
    Ok(version)
}

/// Returns the number of visible GPUs, or an error that states why there is none.
pub fn count_gpus() -> Result<usize> {
    let version = get_driver_version()?;
    let [actual, required] = [version, MIN_DRIVER_VERSION].map(|n| format!("{}.{}", n / 1000, n % 1000 / 10));
    ensure!(
        version >= MIN_DRIVER_VERSION,
        Device,
        "the NVIDIA driver supports CUDA {actual}, and {required} or newer is required"
    );
    match CudaContext::device_count() {
        Ok(0) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => bail!(Device, GpuAbsent::NoDevice),
        Err(DriverError(CUresult::CUDA_ERROR_STUB_LIBRARY)) => bail!(Device, GpuAbsent::NoDriver),
        count => Ok(count.context("cannot initialise the NVIDIA driver")? as usize),
    }
}

/// Returns the number of GPUs that may be used without an explicit request. A missing driver or GPU gives 0.
///
/// Slurm unsets `CUDA_VISIBLE_DEVICES` in a job without GPUs, and by default does not hide those of other jobs.
pub fn count_auto_gpus() -> Result<usize> {
    if std::env::var_os("SLURM_JOB_ID").is_some() && std::env::var_os("CUDA_VISIBLE_DEVICES").is_none() {
        return Ok(0);
    }
    count_gpus().or_else(|error| if error.is::<GpuAbsent>() { Ok(0) } else { Err(error) })
}

/// Opens the primary context of GPU `ordinal`, which must have compute capability 8.0 or newer.
///
/// cudarc's event tracking is disabled: the caller must order accesses to a buffer from different streams.
pub(super) fn open_context(ordinal: usize) -> Result<Arc<CudaContext>> {
    let count = count_gpus()?;
    ensure!(ordinal < count, Device, "no such GPU: the visible GPUs are numbered 0 to {}", count - 1);
    let context = CudaContext::new(ordinal)?;
    let (name, (major, minor)) = (context.name()?, context.compute_capability()?);
    ensure!(major >= 8, Device, "{name} has compute capability {major}.{minor}, and 8.0 (Ampere) or newer is required");
    // SAFETY: weights are complete before any stream reads them, and every other buffer stays on one stream.
    unsafe { context.disable_event_tracking() };
    if context.has_async_alloc() {
        // By default the pool releases its free memory at every synchronisation.
        let (mut threshold, attribute) = (u64::MAX, sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
        // SAFETY: the device is the context's, and this attribute is a u64.
        unsafe {
            let pool = result::device::get_default_mem_pool(context.cu_device())?;
            result::mem_pool::set_attribute(pool, attribute, (&raw mut threshold).cast())?;
        }
    }
    Ok(context)
}
