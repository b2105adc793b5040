//! Winograd's F(4, 3) algorithm for the 3×3×3 convolution (Lavin and Gray 2016). Along each transformed axis, six
//! voxels become six *positions*, each position is multiplied by its own weight, and the six products give four
//! outputs.
//!
//! [`planar`] transforms x and y, and [`cubic`] also transforms z. Both compute in f32 or in exact integers, because
//! the transforms would amplify bf16 rounding errors tenfold.
#![allow(clippy::needless_range_loop, reason = "indexed loops unroll into registers at every optimisation level")]

mod cubic;
mod planar;
mod weights;

use std::ops::Range;

pub use cubic::Cubic;
pub use planar::{Planar, transform_input};

use crate::nn::cpu::isa::Lanes;

/// Number of positions of the 2D transform.
pub const POSITIONS: usize = 36;

/// Splits `range` into chunks of nearly equal length, none longer than `max_length`.
pub fn split_evenly(range: Range<usize>, max_length: usize) -> impl Iterator<Item = Range<usize>> {
    let count = range.len().div_ceil(max_length);
    let get_boundary = move |chunk_index: usize| range.start + chunk_index * range.len() / count;
    (0..count).map(move |chunk_index| get_boundary(chunk_index)..get_boundary(chunk_index + 1))
}

/// Builds `[$value; 6]` for `$index` from 0 to 5. Unlike a closure, it keeps the caller's target features.
macro_rules! six {
    ($index:ident => $value:expr) => {
        six!(@ $index, $value, 0 1 2 3 4 5)
    };
    (@ $index:ident, $value:expr, $($each:literal)*) => {
        [$({
            let $index: usize = $each;
            $value
        }),*]
    };
}
use six;

/// Returns `a + factor·b`.
#[inline(always)]
pub unsafe fn add_scaled<S: Lanes>(a: S::Vector, factor: f32, b: S::Vector) -> S::Vector {
    // SAFETY: the caller guarantees that the instruction set is available.
    unsafe { S::mul_add(b, S::splat(factor), a) }
}

/// Computes `Bᵀ·d`, which transforms six voxels to six positions.
#[inline(always)]
unsafe fn apply_input_transform<S: Lanes>(d: [S::Vector; 6]) -> [S::Vector; 6] {
    // SAFETY: the caller guarantees that the instruction set is available.
    unsafe {
        let (even4, odd4) = (add_scaled::<S>(d[4], -4.0, d[2]), add_scaled::<S>(d[3], -4.0, d[1]));
        let (even, odd) = (add_scaled::<S>(d[4], -1.0, d[2]), add_scaled::<S>(d[3], -1.0, d[1]));
        [
            add_scaled::<S>(add_scaled::<S>(d[4], -5.0, d[2]), 4.0, d[0]),
            S::add(even4, odd4),
            add_scaled::<S>(even4, -1.0, odd4),
            add_scaled::<S>(even, 2.0, odd),
            add_scaled::<S>(even, -2.0, odd),
            add_scaled::<S>(add_scaled::<S>(d[5], -5.0, d[3]), 4.0, d[1]),
        ]
    }
}

/// Computes `Aᵀ·m`, which transforms six positions to four voxels.
#[inline(always)]
unsafe fn apply_output_transform<S: Lanes>(m: [S::Vector; 6]) -> [S::Vector; 4] {
    // SAFETY: the caller guarantees that the instruction set is available.
    unsafe {
        let (near_sum, near_difference) = (S::add(m[1], m[2]), add_scaled::<S>(m[1], -1.0, m[2]));
        let (far_sum, far_difference) = (S::add(m[3], m[4]), add_scaled::<S>(m[3], -1.0, m[4]));
        [
            S::add(S::add(m[0], near_sum), far_sum),
            add_scaled::<S>(near_difference, 2.0, far_difference),
            add_scaled::<S>(near_sum, 4.0, far_sum),
            S::add(add_scaled::<S>(near_difference, 8.0, far_difference), m[5]),
        ]
    }
}
