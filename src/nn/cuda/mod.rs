//! The CUDA backend: the kernels of `kernels/`, embedded as PTX and run through a driver that is loaded at run time.

mod backend;
pub mod backward;
mod batch_queue;
mod check;
mod context;
mod driver_library;
mod forward;
mod gpu;
mod launch;
mod pinned;
mod preference;
mod registry;
mod selection;
mod timing;
mod weights;

pub use self::backend::CudaBackend;
pub(super) use self::batch_queue::estimate_host_bytes;
pub use self::check::{CheckErrors, check_case, check_kernels, open_checked_gpu, open_checked_kernel_set};
pub use self::context::{count_auto_gpus, count_gpus};
pub(super) use self::driver_library::is_driver_installed;
pub use self::gpu::{Gpu, KernelSet};
pub use self::preference::{has_preference, read_preference};
pub(super) use self::registry::{get_checked_gpus, has_checked_gpu};
pub use self::timing::KernelTiming;
pub use self::weights::Precision;
