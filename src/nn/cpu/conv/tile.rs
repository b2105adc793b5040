//! The inner kernel: computes one row of output voxels for two vectors of output channels.
//!
//! A tile keeps its accumulators in registers. For each 32 bits of input it loads two weight vectors and multiplies
//! them by the broadcast input of each voxel.

use crate::nn::cpu::isa::{Product, Simd, SimdKernel, unrolled};

/// The destination of a tile's output.
#[derive(Clone, Copy)]
pub enum Destination<E> {
    Element(*mut E),
    F32(*mut f32),
}

/// Computes one output row. For each segment, voxel `x` accumulates `LENGTH` input elements (at least 32 bits) from
/// index `x × STEP`. A null segment represents zeros.
///
/// # Safety
/// Every pointer must be valid for `voxel_count` voxels, and `weights` must hold `2 × LANES` weights for each input
/// element.
pub struct RowKernel<'a, S: Simd, P: Product<Vector = S::Vector>, const STRIDE: usize, const LENGTH: usize> {
    pub segments: &'a [*const P::Element],
    pub weights: *const P::Weight,
    /// The quantization scale of each output channel's weights. Only integer targets use it.
    pub scales: *const f32,
    pub bias: *const f32,
    pub slope: f32,
    /// The residual row and its per-channel gains.
    pub residual: Option<(*const S::Element, *const f32)>,
    pub destination: Destination<S::Element>,
    /// The stride between voxels in `residual` and `target`, in elements.
    pub pitch: usize,
    pub voxel_count: usize,
}

impl<S: Simd, P: Product<Vector = S::Vector>, const STRIDE: usize, const LENGTH: usize> SimdKernel
    for RowKernel<'_, S, P, STRIDE, LENGTH>
{
    type Result = ();

    #[inline(always)]
    unsafe fn run(self) {
        let mut x = 0;
        while x < self.voxel_count {
            // Two medium tiles are faster than a full tile and a small one, which is bound by instruction latency.
            let remaining = self.voxel_count - x;
            let tile_length = if remaining > S::TILE_VOXELS && remaining < 2 * S::TILE_VOXELS {
                remaining.div_ceil(2).next_multiple_of(2)
            } else {
                remaining
            };
            // A last tile that would overrun the row starts earlier and recomputes one voxel.
            let get_tile_start = |length: usize| x.min(self.voxel_count - length);
            // SAFETY: `get_tile_start` keeps each tile within the row, for which the pointers are valid.
            x = unsafe {
                match tile_length.next_multiple_of(2).min(S::TILE_VOXELS).min(self.voxel_count) {
                    12.. => self.compute_tile::<12>(get_tile_start(12)),
                    10.. => self.compute_tile::<10>(get_tile_start(10)),
                    8.. => self.compute_tile::<8>(get_tile_start(8)),
                    6.. => self.compute_tile::<6>(get_tile_start(6)),
                    4.. => self.compute_tile::<4>(get_tile_start(4)),
                    _ => self.compute_tile::<1>(x),
                }
            };
        }
    }
}

impl<S: Simd, P: Product<Vector = S::Vector>, const STRIDE: usize, const LENGTH: usize>
    RowKernel<'_, S, P, STRIDE, LENGTH>
{
    /// Computes `N` voxels starting at `x`, and returns the index after the last.
    #[inline(always)]
    unsafe fn compute_tile<const N: usize>(&self, x: usize) -> usize {
        // SAFETY: voxels `x..x + N` are within the row, for which the caller guarantees valid pointers.
        unsafe {
            // `[start; N]` compiles to a loop, which keeps the accumulators in memory until it is unrolled.
            let mut sums: [[S::Vector; 2]; N] = std::mem::zeroed();
            if !P::IS_INTEGER {
                unrolled!(n in N => { sums[n] = S::Wide::load(self.bias) });
            }
            let mut offset_sums: [S::Vector; 2] = std::mem::zeroed();
            let mut weights = self.weights.cast::<[S::Vector; 2]>();
            for segment in self.segments {
                if segment.is_null() {
                    weights = weights.add(LENGTH.div_ceil(P::PACKING));
                    continue;
                }
                let segment = segment.add(x * STRIDE);
                for k in 0..LENGTH.div_ceil(P::PACKING) {
                    let [low, high] = weights.read();
                    weights = weights.add(1);
                    if P::HAS_INPUT_OFFSET {
                        let zeros = std::ptr::from_ref(&0u32).cast();
                        offset_sums =
                            [P::accumulate(offset_sums[0], low, zeros), P::accumulate(offset_sums[1], high, zeros)];
                    }
                    unrolled!(n in N => {
                        let input = segment.add(n * STRIDE + k * P::PACKING);
                        sums[n] = [P::accumulate(sums[n][0], low, input), P::accumulate(sums[n][1], high, input)];
                    });
                }
            }
            let (scales, bias) = (S::Wide::load(self.scales), S::Wide::load(self.bias));
            unrolled!(n in N => {
                if P::HAS_INPUT_OFFSET {
                    sums[n] = [P::remove_input_offset(sums[n][0], offset_sums[0]), P::remove_input_offset(sums[n][1], offset_sums[1])];
                }
                let (mut low, mut high, offset) = (P::convert_sums_to_f32(sums[n][0]), P::convert_sums_to_f32(sums[n][1]), (x + n) * self.pitch);
                if P::IS_INTEGER {
                    (low, high) = (S::mul_add(low, scales[0], bias[0]), S::mul_add(high, scales[1], bias[1]));
                }
                if let Some((residual, gains)) = self.residual {
                    [low, high] = S::add_residual([low, high], residual.add(offset), gains);
                }
                let values = [S::activate(low, self.slope), S::activate(high, self.slope)];
                match self.destination {
                    Destination::Element(destination) => S::store(destination.add(offset), values),
                    Destination::F32(destination) => destination.add(offset).cast::<[S::Vector; 2]>().write_unaligned(values),
                }
            });
        }
        x + N
    }
}
