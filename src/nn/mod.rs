//! Networks as data, and the backends that run them.
//!
//! A [`Network`] is a list of layers with their weights. [`open_backend`] prepares it for a [`Device`]. Every
//! [`Backend`] follows the same slab schedule, and [`self_check`] compares it with the f64 [`reference`](mod@reference).

mod auto;
mod backend;
pub mod builder;
pub mod cpu;
pub mod cuda;
mod device;
mod filter;
mod layer;
mod network;
mod parameters;
mod quantize;
pub mod reference;
mod schedule;
pub mod self_check;
pub mod tensor_file;

pub use auto::open_backend;
pub use backend::{Backend, Inference, Input, Output, Timing};
pub use device::Device;
pub use layer::{Activation, Convolution, ConvolutionType, Layer, Norm, Operation};
pub use network::{Network, Weights};
pub use parameters::{Parameters, TensorRole, Tensors};
