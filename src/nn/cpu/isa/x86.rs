//! The x86-64 instruction sets.
#![allow(unsafe_op_in_unsafe_fn, reason = "each body only calls intrinsics, under the requirements of `Lanes`")]

use std::arch::x86_64::*;
use std::mem::transmute;

use half::bf16;

use crate::nn::cpu::isa::{Lanes, Product, Simd, SimdKernel, features};

macro_rules! lanes_of_avx512 {
    ($type:ty) => {
        impl Lanes for $type {
            const LANES: usize = 16;
            type Vector = __m512;

            #[inline(always)]
            unsafe fn add(a: __m512, b: __m512) -> __m512 {
                _mm512_add_ps(a, b)
            }

            #[inline(always)]
            unsafe fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 {
                _mm512_fmadd_ps(a, b, c)
            }

            #[inline(always)]
            unsafe fn splat(value: f32) -> __m512 {
                _mm512_set1_ps(value)
            }
        }
    };
}
pub(super) use lanes_of_avx512;

macro_rules! lanes_of_avx2 {
    ($type:ty) => {
        impl Lanes for $type {
            const LANES: usize = 8;
            type Vector = __m256;

            #[inline(always)]
            unsafe fn add(a: __m256, b: __m256) -> __m256 {
                _mm256_add_ps(a, b)
            }

            #[inline(always)]
            unsafe fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 {
                _mm256_fmadd_ps(a, b, c)
            }

            #[inline(always)]
            unsafe fn splat(value: f32) -> __m256 {
                _mm256_set1_ps(value)
            }
        }
    };
}
pub(super) use lanes_of_avx2;

pub struct Avx2;

lanes_of_avx2!(Avx2);

impl Product for Avx2 {
    type Element = f32;
    type Weight = f32;
}

impl Simd for Avx2 {
    const NAME: &str = "avx2";
    const TILE_VOXELS: usize = 6;
    type Wide = Avx2;
    type Transformed = Avx2;
    type Input = Avx2;

    features!("avx2", "fma");

    #[inline(always)]
    unsafe fn activate(value: __m256, slope: f32) -> __m256 {
        _mm256_blendv_ps(value, _mm256_mul_ps(value, _mm256_set1_ps(slope)), value)
    }

    #[inline(always)]
    unsafe fn select(test: __m256, a: __m256, b: __m256) -> __m256 {
        _mm256_blendv_ps(b, a, _mm256_cmp_ps::<_CMP_GT_OQ>(test, _mm256_setzero_ps()))
    }
}

pub struct Avx512;

lanes_of_avx512!(Avx512);

impl Product for Avx512 {
    type Element = f32;
    type Weight = f32;
}

impl Simd for Avx512 {
    const NAME: &str = "avx512";
    const TILE_VOXELS: usize = 12;
    type Wide = Avx512;
    type Transformed = Avx512;
    type Input = Avx512;

    features!("avx512f");

    #[inline(always)]
    unsafe fn activate(value: __m512, slope: f32) -> __m512 {
        _mm512_mask_mul_ps(value, _mm512_cmplt_ps_mask(value, _mm512_setzero_ps()), value, _mm512_set1_ps(slope))
    }

    #[inline(always)]
    unsafe fn select(test: __m512, a: __m512, b: __m512) -> __m512 {
        _mm512_mask_blend_ps(_mm512_cmplt_ps_mask(_mm512_setzero_ps(), test), b, a)
    }
}

/// Products of bf16 pairs, accumulated in f32.
pub struct Avx512Bf16;

lanes_of_avx512!(Avx512Bf16);

impl Product for Avx512Bf16 {
    type Element = bf16;
    type Weight = bf16;

    #[inline(always)]
    unsafe fn accumulate(sum: __m512, weights: __m512, input: *const bf16) -> __m512 {
        let input = _mm512_set1_epi32(input.cast::<i32>().read_unaligned());
        _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(weights), transmute::<__m512i, __m512bh>(input))
    }
}

impl Simd for Avx512Bf16 {
    const NAME: &str = "avx512-bf16";
    const TILE_VOXELS: usize = 12;
    type Wide = Avx512;
    type Transformed = Avx512;
    type Input = Avx512Bf16;

    features!("avx512f", "avx512bw", "avx512bf16");

    #[inline(always)]
    unsafe fn activate(value: __m512, slope: f32) -> __m512 {
        Avx512::activate(value, slope)
    }

    #[inline(always)]
    unsafe fn select(test: __m512, a: __m512, b: __m512) -> __m512 {
        Avx512::select(test, a, b)
    }

    #[inline(always)]
    unsafe fn load(source: *const bf16) -> [__m512; 2] {
        [Self::load_transformed(source), Self::load_transformed(source.add(16))]
    }

    #[inline(always)]
    unsafe fn load_transformed(source: *const bf16) -> __m512 {
        _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(source.cast()))))
    }

    #[inline(always)]
    unsafe fn store(destination: *mut bf16, [low, high]: [__m512; 2]) {
        _mm512_storeu_si512(destination.cast(), transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(high, low)));
    }
}
