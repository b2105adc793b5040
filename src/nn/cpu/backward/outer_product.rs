//! The inner kernel of the weight gradients.

use super::voxelwise::Voxel;
use crate::nn::cpu::isa::{Simd, SimdKernel, unrolled};
use crate::nn::cpu::tensor::BLOCK;

/// Cells per chunk. Their 16 kB stay in the L1 cache for all taps.
pub const CELLS_PER_CHUNK: usize = 128;

/// Adds the sum over `i` of `window[offsets[i]][channel] × cells[i]` to `sums[channel]`, for one block of the cells'
/// channels.
///
/// # Safety
/// Every pointer must be valid for those indices, with `channels` rounded up to a multiple of 4.
pub struct OuterProductKernel<'a, S: Simd> {
    pub cells: *const S::Element,
    pub window: *const S::Element,
    pub offsets: &'a [usize],
    pub channels: usize,
    pub sums: *mut [f32; BLOCK],
}

impl<S: Simd> SimdKernel for OuterProductKernel<'_, S> {
    type Result = ();

    #[inline(always)]
    unsafe fn run(self) {
        for group in (0..BLOCK).step_by(2 * S::LANES) {
            let mut first = 0;
            while first < self.channels {
                let is_wide = S::TILE_VOXELS >= 8 && self.channels - first > 4;
                // SAFETY: the tile stays within `channels` rounded up to a multiple of 4, for which the pointers are
                // valid.
                first = unsafe {
                    if is_wide { self.compute_tile::<8>(group, first) } else { self.compute_tile::<4>(group, first) }
                };
            }
        }
    }
}

impl<S: Simd> OuterProductKernel<'_, S> {
    /// Accumulates `N` window channels starting at `first`, and returns the index after the last.
    #[inline(always)]
    unsafe fn compute_tile<const N: usize>(&self, group: usize, first: usize) -> usize {
        // SAFETY: the caller guarantees valid pointers for channels `first..first + N`.
        unsafe {
            let get_sum_index = |n: usize| self.sums.add(first + n).cast::<f32>().add(group).cast::<[S::Vector; 2]>();
            let mut sums = [[S::splat(0.0); 2]; N];
            unrolled!(n in N => { sums[n] = get_sum_index(n).read() });
            let (mut cell, window) = (self.cells.add(group * S::PACKING), self.window.add(first * S::PACKING));
            for &offset in self.offsets {
                let [low, high] = cell.cast::<[S::Vector; 2]>().read();
                cell = cell.add(BLOCK * S::PACKING);
                unrolled!(n in N => {
                    let input = window.add(offset + n * S::PACKING);
                    sums[n] = [S::accumulate(sums[n][0], low, input), S::accumulate(sums[n][1], high, input)];
                });
            }
            unrolled!(n in N => { get_sum_index(n).write(sums[n]) });
        }
        first + N
    }
}

/// Adds the taps of one input channel to the rows of a block of output channels.
pub fn add_to_kernel(rows: &mut [f32], inputs: usize, channel: usize, taps: &[Voxel]) {
    for (lane, row) in (0..BLOCK).zip(rows.chunks_mut(inputs * taps.len())) {
        row[channel * taps.len()..].iter_mut().zip(taps).for_each(|(destination, tap)| *destination += tap[lane]);
    }
}
