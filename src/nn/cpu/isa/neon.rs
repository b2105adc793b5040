//! The f32 target for AArch64.
#![allow(unsafe_op_in_unsafe_fn, reason = "each body only calls intrinsics, under the requirements of `Lanes`")]

use std::arch::aarch64::*;

use super::{Lanes, Product, Simd, SimdKernel, features};

macro_rules! lanes_of_neon {
    ($type:ty) => {
        impl Lanes for $type {
            const LANES: usize = 4;
            type Vector = float32x4_t;

            #[inline(always)]
            unsafe fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t {
                vaddq_f32(a, b)
            }

            #[inline(always)]
            unsafe fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
                vfmaq_f32(c, a, b)
            }

            #[inline(always)]
            unsafe fn splat(value: f32) -> float32x4_t {
                vdupq_n_f32(value)
            }
        }
    };
}
pub(super) use lanes_of_neon;

pub struct Neon;

lanes_of_neon!(Neon);

impl Product for Neon {
    type Element = f32;
    type Weight = f32;
}

impl Simd for Neon {
    const NAME: &str = "neon";
    const TILE_VOXELS: usize = 12;
    type Wide = Neon;
    type Transformed = Neon;
    type Input = Neon;

    features!("neon");

    #[inline(always)]
    unsafe fn activate(value: float32x4_t, slope: f32) -> float32x4_t {
        vbslq_f32(vcltzq_f32(value), vmulq_n_f32(value, slope), value)
    }

    #[inline(always)]
    unsafe fn select(test: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
        vbslq_f32(vcgtzq_f32(test), a, b)
    }
}
