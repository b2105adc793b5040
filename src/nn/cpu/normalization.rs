//! The statistics of a per-map normalization, and the transform that follows from them.

use super::isa::{Element, Simd, run_vectorized};
use super::tensor::{BLOCK, TensorView};
use crate::nn::Weights;

/// The sum and the sum of squares of each channel of a block.
#[derive(Clone, Default)]
pub struct ChannelSums(pub [[f64; BLOCK]; 2]);

impl From<[[f32; BLOCK]; 2]> for ChannelSums {
    fn from(sums: [[f32; BLOCK]; 2]) -> ChannelSums {
        ChannelSums(sums.map(|sums| sums.map(f64::from)))
    }
}

impl ChannelSums {
    pub fn add(&mut self, other: &ChannelSums) {
        self.0.as_flattened_mut().iter_mut().zip(other.0.as_flattened()).for_each(|(sum, part)| *sum += part);
    }

    pub unsafe fn add_row<S: Simd>(&mut self, planes: &TensorView, z: usize, block: usize, y: usize) {
        // SAFETY: the instruction set is available, and the row is initialized and holds blocks of `S::Element`.
        let sums = unsafe {
            let voxels = planes.read_row::<[S::Element; BLOCK]>(z, block, y);
            run_vectorized::<S, _>(
                #[inline(always)]
                || {
                    let mut sums = [[0f32; BLOCK]; 2];
                    for voxel in voxels {
                        for (channel, value) in voxel.iter().enumerate() {
                            sums[0][channel] += value.to_f32();
                            sums[1][channel] += value.to_f32() * value.to_f32();
                        }
                    }
                    sums
                },
            )
        };
        self.add(&sums.into());
    }
}

/// A per-map normalization and the following activation, for one block.
#[derive(Clone)]
pub struct Affine {
    factor: [f32; BLOCK],
    shift: [f32; BLOCK],
    slope: f32,
}

impl Affine {
    pub const IDENTITY: Affine = Affine { factor: [1.0; BLOCK], shift: [0.0; BLOCK], slope: 1.0 };

    /// Computes the transform of each block of `tensor`. `parts` holds partial sums with their block indices, in an
    /// order that is independent of the thread count.
    pub fn for_blocks(tensor: &TensorView, parts: &[(usize, ChannelSums)], weights: &Weights) -> Vec<Affine> {
        let mut sums = vec![ChannelSums::default(); tensor.layout.block_count];
        parts.iter().for_each(|(block, part)| sums[*block].add(part));
        let count = tensor.layout.size.iter().product::<usize>() as f64;
        let affine = |(block, ChannelSums([values, squares])): (usize, ChannelSums)| {
            let pairs: [_; BLOCK] = std::array::from_fn(|c| {
                weights.get_affine_coefficients(block * BLOCK + c, values[c] / count, squares[c] / count)
            });
            Affine { factor: pairs.map(|pair| pair.0), shift: pairs.map(|pair| pair.1), slope: weights.slope }
        };
        sums.into_iter().enumerate().map(affine).collect()
    }

    /// Transforms a vector of the block's channels, starting at channel `first`.
    #[inline(always)]
    pub unsafe fn apply<S: Simd>(&self, value: S::Vector, first: usize) -> S::Vector {
        // SAFETY: the instruction set is available, and `first + LANES` is at most `BLOCK`.
        unsafe {
            let (factor, shift) = (
                S::Wide::load_transformed(self.factor.as_ptr().add(first)),
                S::Wide::load_transformed(self.shift.as_ptr().add(first)),
            );
            S::activate(S::mul_add(value, factor, shift), self.slope)
        }
    }
}
