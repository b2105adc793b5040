//! Process resources: core and memory limits, the memory budget, the compute pool, cancellation and allocation.

pub mod allocator;
mod cancellation;
mod compute_pool;
pub mod limits;
mod memory_budget;
mod panic;

pub use cancellation::CancellationToken;
pub use compute_pool::{ComputePool, measure_seconds};
pub use memory_budget::{InsufficientMemory, MemoryBudget, MemoryReservation};
pub use panic::catch_panic;
