//! Selection of the kernel and grid for one launch.

use std::cmp::Reverse;
use std::sync::Arc;

use super::gpu::{Gpu, Kernel};
use super::launch::{KernelInfo, KernelOperation};
use super::weights::Precision;
use crate::geometry::GridShape;

/// How to select among the kernels that can compute a layer.
#[derive(Clone, Copy, Debug)]
pub enum KernelChoice {
    /// The kernel with the lowest estimated time.
    Fastest,
    /// The candidate with this index, modulo their number.
    Candidate(usize),
}

/// The work of one launch.
pub struct LaunchShape {
    pub operation: KernelOperation,
    pub precision: Precision,
    /// The number of 32-byte chunks in a voxel of the sources.
    pub input_chunk_count: u32,
    /// Including padding.
    pub output_channel_count: u32,
    /// The outputs of a cell along each axis.
    pub phase_count: u32,
    /// The cells that each job computes.
    pub job_sizes: Vec<GridShape>,
}

impl LaunchShape {
    /// Returns the kernels of `gpu` that can compute this launch, largest tile first. There is at least one.
    pub fn list_candidates<'a>(&self, gpu: &'a Gpu) -> Vec<&'a Arc<Kernel>> {
        let is_candidate = |kernel: &&Arc<Kernel>| {
            kernel.info.operation == self.operation as u32
                && (kernel.info.is_int8 != 0) == (self.precision == Precision::Int8)
                && self.output_channel_count.is_multiple_of(kernel.info.channel_count)
        };
        let mut candidates: Vec<_> = gpu.kernels.iter().filter(is_candidate).collect();
        candidates.sort_by_key(|kernel| Reverse(kernel.info.tile.iter().product::<u32>() * kernel.info.channel_count));
        candidates
    }

    pub fn select_kernel<'a>(&self, gpu: &'a Gpu, choice: KernelChoice) -> &'a Arc<Kernel> {
        let candidates = self.list_candidates(gpu);
        if let KernelChoice::Candidate(index) = choice {
            return candidates[index % candidates.len()];
        }
        let wgmma_kernels = candidates.iter().filter(|kernel| kernel.info.is_wgmma != 0);
        let fastest = wgmma_kernels.min_by_key(|kernel| self.estimate_wgmma_cycles(gpu, &kernel.info));
        // Among `mma.sync` kernels, the largest tile that gives every multiprocessor a block.
        let fills_gpu = |kernel: &&&Arc<Kernel>| {
            let tile_count: u32 = self.iter_tile_counts(&kernel.info).sum();
            tile_count * self.get_grid(gpu, &kernel.info)[1] >= gpu.multiprocessor_count
        };
        fastest.or_else(|| candidates.iter().find(fills_gpu)).unwrap_or(&candidates[candidates.len() - 1])
    }

    /// Returns the number of blocks along each axis of the grid.
    pub fn get_grid(&self, gpu: &Gpu, info: &KernelInfo) -> [u32; 3] {
        let (tile_counts, group_count) = (self.iter_tile_counts(info), self.output_channel_count / info.channel_count);
        if info.is_wgmma != 0 {
            [(gpu.multiprocessor_count / group_count).clamp(1, tile_counts.sum()), group_count, 1]
        } else {
            [tile_counts.max().unwrap_or(0), group_count * self.phase_count.pow(3), self.job_sizes.len() as u32]
        }
    }

    fn iter_tile_counts(&self, info: &KernelInfo) -> impl Iterator<Item = u32> {
        let is_flat = matches!(self.operation, KernelOperation::Pool | KernelOperation::Normalize);
        self.job_sizes.iter().map(move |&[x, y, z]| {
            let size = if is_flat { [x * y * z, 1, 1] } else { [x, y, z] };
            size.iter().zip(info.tile).map(|(&length, tile)| (length as u32).div_ceil(tile)).product()
        })
    }

    /// Estimates the duration of a `wgmma` kernel in clock cycles.
    fn estimate_wgmma_cycles(&self, gpu: &Gpu, info: &KernelInfo) -> u64 {
        let tiles_per_block = self.iter_tile_counts(info).sum::<u32>().div_ceil(self.get_grid(gpu, info)[0]);
        let (stage_bytes, weight_bytes) = (info.shared_bytes / info.stage_count, 27 * 32 * info.channel_count);
        let are_weights_resident = info.stage_count.is_multiple_of(self.input_chunk_count);
        let loaded_bytes = if are_weights_resident { stage_bytes - weight_bytes } else { stage_bytes };
        // Shared memory delivers 128 bytes per cycle, and a wgmma reads 32 bytes for each of its rows and columns.
        let multiply_cycles = 27 * info.tile[2] * (64 + info.channel_count) / 4 + loaded_bytes / 128;
        let stage_cycles = multiply_cycles.max(loaded_bytes / 28) + 200;
        u64::from(tiles_per_block) * u64::from(self.input_chunk_count * stage_cycles + 500)
            + u64::from(stage_bytes / 32)
    }
}
