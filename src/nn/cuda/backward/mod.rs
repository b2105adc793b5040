//! Gradients and optimizers on a GPU: the host side of `kernels/backward/`.
//!
//! Activations are bf16. Parameters, their gradients and all sums are f32. Work is enqueued on a [`TrainingDevice`]
//! and nothing waits for it, unless a function says so.

mod convolution;
mod device;
mod grid;
mod optimizer;
mod parameters;
mod pass;
mod reference;
mod self_check;

pub use self::device::TrainingDevice;
pub(crate) use self::device::{DeviceBuffer, HostBuffer};
pub(crate) use self::grid::Grid;
pub(crate) use self::optimizer::{DeviceOptimizer, MuonConstants, UpdateSettings};
pub(crate) use self::parameters::DeviceParameters;
pub(crate) use self::pass::{Pass, VolumeView, decode_output, encode_output};
pub use self::self_check::check_gradients;
