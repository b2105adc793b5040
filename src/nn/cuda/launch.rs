//! The structures of `kernels/forward/launch.cuh`, which documents their fields.

use bytemuck::{Pod, Zeroable};

pub const MAX_BATCH_SIZE: usize = 8;
pub const STATISTICS_COPY_COUNT: usize = 4;
/// Channel counts are padded to a multiple of this.
pub const CHANNEL_ALIGNMENT: usize = 32;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Tensor {
    pub data: u64,
    pub statistics: u64,
    pub size: [i32; 3],
    pub plane_count: i32,
    pub wrap_plane: i32,
    pub channel_count: i32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Job {
    pub sources: [Tensor; 2],
    pub residual: Tensor,
    pub target: Tensor,
    pub first_plane: i32,
    pub end_plane: i32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Normalization {
    pub gain: u64,
    pub shift: u64,
    pub slope: f32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Launch {
    pub weights: u64,
    pub scale: u64,
    pub bias: u64,
    pub residual_gain: u64,
    pub normalizations: [Normalization; 2],
    pub slope: f32,
    pub phase_count: i32,
    pub is_output: i32,
    pub job_count: i32,
    pub jobs: [Job; MAX_BATCH_SIZE],
}

/// What a kernel computes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KernelOperation {
    Stem,
    First,
    Plain,
    Strided,
    Transposed,
    Pointwise,
    Pool,
    Normalize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct KernelInfo {
    pub operation: u32,
    pub is_int8: u32,
    pub is_wgmma: u32,
    pub tile: [u32; 3],
    pub channel_count: u32,
    pub thread_count: u32,
    pub shared_bytes: u32,
    pub stage_count: u32,
}
