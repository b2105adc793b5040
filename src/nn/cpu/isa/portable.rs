//! The target that every processor supports.

use super::{Lanes, Product, Simd, SimdKernel};

/// A target without intrinsics, which the compiler vectorizes.
pub struct Portable;

impl Lanes for Portable {
    const LANES: usize = 4;
    type Vector = [f32; 4];

    #[inline(always)]
    unsafe fn add(a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        [a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]]
    }

    #[inline(always)]
    unsafe fn mul_add(a: [f32; 4], b: [f32; 4], c: [f32; 4]) -> [f32; 4] {
        // Without a hardware instruction, `f32::mul_add` is a slow library call.
        let lane = |i: usize| a[i] * b[i] + c[i];
        [lane(0), lane(1), lane(2), lane(3)]
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> [f32; 4] {
        [value; 4]
    }
}

impl Product for Portable {
    type Element = f32;
    type Weight = f32;
}

impl Simd for Portable {
    const NAME: &str = "portable";
    const TILE_VOXELS: usize = 6;
    type Wide = Portable;
    type Transformed = Portable;
    type Input = Portable;

    fn is_available() -> bool {
        true
    }

    unsafe fn run_kernel<K: SimdKernel>(kernel: K) -> K::Result {
        // SAFETY: the caller guarantees the kernel's requirements, and this target needs no CPU feature.
        unsafe { kernel.run() }
    }

    #[inline(always)]
    unsafe fn activate(value: [f32; 4], slope: f32) -> [f32; 4] {
        value.map(|v| if v < 0.0 { v * slope } else { v })
    }

    #[inline(always)]
    unsafe fn select(test: [f32; 4], a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        let lane = |i: usize| if test[i] > 0.0 { a[i] } else { b[i] };
        [lane(0), lane(1), lane(2), lane(3)]
    }
}
