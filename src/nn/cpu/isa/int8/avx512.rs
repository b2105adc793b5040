//! The int8 target for AVX-512 VNNI, with twice the multiplications per cycle of bf16 and four times those of f32.

use std::arch::x86_64::*;

use super::{INT8_LIMITS, INT16_LIMITS};
use crate::nn::cpu::isa::x86::{Avx512, lanes_of_avx512};
use crate::nn::cpu::isa::{Lanes, Product, Simd, SimdKernel, features};

#[inline(always)]
unsafe fn cast_to_integers(vector: __m512) -> __m512i {
    _mm512_castps_si512(vector)
}

#[inline(always)]
unsafe fn broadcast<T>(input: *const T) -> __m512i {
    _mm512_set1_epi32(input.cast::<i32>().read_unaligned())
}

/// Lanes of 16-bit integers.
pub struct Int16Lanes;

impl Lanes for Int16Lanes {
    const LANES: usize = 32;
    type Vector = __m512;

    #[inline(always)]
    unsafe fn add(a: __m512, b: __m512) -> __m512 {
        _mm512_castsi512_ps(_mm512_add_epi16(cast_to_integers(a), cast_to_integers(b)))
    }

    #[inline(always)]
    unsafe fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 {
        Int16Lanes::add(_mm512_castsi512_ps(_mm512_mullo_epi16(cast_to_integers(a), cast_to_integers(b))), c)
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> __m512 {
        _mm512_castsi512_ps(_mm512_set1_epi16(value as i16))
    }
}

impl Product for Int16Lanes {
    const LIMITS: Option<[f32; 2]> = Some(INT16_LIMITS);
    type Element = i16;
    type Weight = i16;

    #[inline(always)]
    unsafe fn accumulate(sum: __m512, weights: __m512, input: *const i16) -> __m512 {
        _mm512_castsi512_ps(_mm512_dpwssds_epi32(cast_to_integers(sum), broadcast(input), cast_to_integers(weights)))
    }

    #[inline(always)]
    unsafe fn convert_sums_to_f32(sums: __m512) -> __m512 {
        _mm512_cvtepi32_ps(cast_to_integers(sums))
    }
}

pub struct Avx512Int8;

lanes_of_avx512!(Avx512Int8);

impl Product for Avx512Int8 {
    const LIMITS: Option<[f32; 2]> = Some(INT8_LIMITS);
    type Element = u8;
    type Weight = i8;

    #[inline(always)]
    unsafe fn accumulate(sum: __m512, weights: __m512, input: *const u8) -> __m512 {
        _mm512_castsi512_ps(_mm512_dpbusd_epi32(cast_to_integers(sum), broadcast(input), cast_to_integers(weights)))
    }

    #[inline(always)]
    unsafe fn convert_sums_to_f32(sums: __m512) -> __m512 {
        _mm512_cvtepi32_ps(cast_to_integers(sums))
    }
}

impl Simd for Avx512Int8 {
    const NAME: &str = "avx512-int8";
    const TILE_VOXELS: usize = 12;
    type Wide = Avx512;
    type Transformed = Int16Lanes;
    type Input = Int16Lanes;

    features!("avx512f", "avx512bw", "avx512vnni");

    /// A quantized network has only ReLU activations, which `store` applies by saturation.
    #[inline(always)]
    unsafe fn activate(value: __m512, _: f32) -> __m512 {
        value
    }

    #[inline(always)]
    unsafe fn select(test: __m512, a: __m512, b: __m512) -> __m512 {
        Avx512::select(test, a, b)
    }

    #[inline(always)]
    unsafe fn load(source: *const u8) -> [__m512; 2] {
        let low = _mm512_cvtepu8_epi32(_mm_loadu_si128(source.cast()));
        let high = _mm512_cvtepu8_epi32(_mm_loadu_si128(source.add(16).cast()));
        [_mm512_cvtepi32_ps(low), _mm512_cvtepi32_ps(high)]
    }

    #[inline(always)]
    unsafe fn load_transformed(source: *const u8) -> __m512 {
        _mm512_castsi512_ps(_mm512_cvtepu8_epi16(_mm256_loadu_si256(source.cast())))
    }

    #[inline(always)]
    unsafe fn store(destination: *mut u8, [low, high]: [__m512; 2]) {
        // Packing operates within 128-bit lanes, so a permutation restores the channel order.
        let words = _mm512_packs_epi32(_mm512_cvtps_epi32(low), _mm512_cvtps_epi32(high));
        let order = _mm512_castsi256_si512(_mm256_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13));
        let bytes = _mm512_permutexvar_epi32(order, _mm512_packus_epi16(words, words));
        _mm256_storeu_si256(destination.cast(), _mm512_castsi512_si256(bytes));
    }
}
