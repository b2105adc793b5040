//! The int8 target for AVX2. Products of 16-bit pairs give twice the multiplications per cycle of f32.

use std::arch::x86_64::*;

use super::{INT8_LIMITS, INT16_LIMITS};
use crate::nn::cpu::isa::x86::{Avx2, lanes_of_avx2};
use crate::nn::cpu::isa::{Lanes, Product, Simd, SimdKernel, features};

#[inline(always)]
unsafe fn cast_to_integers(vector: __m256) -> __m256i {
    _mm256_castps_si256(vector)
}

#[inline(always)]
unsafe fn broadcast<T>(input: *const T) -> __m256i {
    _mm256_set1_epi32(input.cast::<i32>().read_unaligned())
}

/// Returns `sum + a·b`, where each lane of `a` and `b` is a pair of 16-bit integers.
#[inline(always)]
unsafe fn accumulate_pairs(sum: __m256, a: __m256i, b: __m256i) -> __m256 {
    _mm256_castsi256_ps(_mm256_add_epi32(cast_to_integers(sum), _mm256_madd_epi16(a, b)))
}

/// Lanes of 16-bit integers.
pub struct Int16Lanes;

impl Lanes for Int16Lanes {
    const LANES: usize = 16;
    type Vector = __m256;

    #[inline(always)]
    unsafe fn add(a: __m256, b: __m256) -> __m256 {
        _mm256_castsi256_ps(_mm256_add_epi16(cast_to_integers(a), cast_to_integers(b)))
    }

    #[inline(always)]
    unsafe fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 {
        Int16Lanes::add(_mm256_castsi256_ps(_mm256_mullo_epi16(cast_to_integers(a), cast_to_integers(b))), c)
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> __m256 {
        _mm256_castsi256_ps(_mm256_set1_epi16(value as i16))
    }
}

impl Product for Int16Lanes {
    const LIMITS: Option<[f32; 2]> = Some(INT16_LIMITS);
    type Element = i16;
    type Weight = i16;

    #[inline(always)]
    unsafe fn accumulate(sum: __m256, weights: __m256, input: *const i16) -> __m256 {
        accumulate_pairs(sum, broadcast(input), cast_to_integers(weights))
    }

    #[inline(always)]
    unsafe fn convert_sums_to_f32(sums: __m256) -> __m256 {
        _mm256_cvtepi32_ps(cast_to_integers(sums))
    }
}

pub struct Avx2Int8;

lanes_of_avx2!(Avx2Int8);

impl Product for Avx2Int8 {
    const LIMITS: Option<[f32; 2]> = Some(INT8_LIMITS);
    type Element = u8;
    type Weight = i8;

    /// Widens the even and the odd bytes to 16 bits separately, because `vpmaddubsw` would saturate.
    #[inline(always)]
    unsafe fn accumulate(sum: __m256, weights: __m256, input: *const u8) -> __m256 {
        let (input, weights) = (broadcast(input), cast_to_integers(weights));
        let even_weights = _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(weights));
        let sum = accumulate_pairs(sum, _mm256_and_si256(input, _mm256_set1_epi16(0xff)), even_weights);
        accumulate_pairs(sum, _mm256_srli_epi16::<8>(input), _mm256_srai_epi16::<8>(weights))
    }

    #[inline(always)]
    unsafe fn convert_sums_to_f32(sums: __m256) -> __m256 {
        _mm256_cvtepi32_ps(cast_to_integers(sums))
    }
}

impl Simd for Avx2Int8 {
    const NAME: &str = "avx2-int8";
    /// Products need separate registers before they are accumulated.
    const TILE_VOXELS: usize = 4;
    type Wide = Avx2;
    type Transformed = Int16Lanes;
    type Input = Int16Lanes;

    features!("avx2", "fma");

    /// A quantized network has only ReLU activations, which `store` applies by saturation.
    #[inline(always)]
    unsafe fn activate(value: __m256, _: f32) -> __m256 {
        value
    }

    #[inline(always)]
    unsafe fn select(test: __m256, a: __m256, b: __m256) -> __m256 {
        Avx2::select(test, a, b)
    }

    #[inline(always)]
    unsafe fn load(source: *const u8) -> [__m256; 2] {
        let low = _mm256_cvtepu8_epi32(_mm_loadl_epi64(source.cast()));
        let high = _mm256_cvtepu8_epi32(_mm_loadl_epi64(source.add(8).cast()));
        [_mm256_cvtepi32_ps(low), _mm256_cvtepi32_ps(high)]
    }

    #[inline(always)]
    unsafe fn load_transformed(source: *const u8) -> __m256 {
        _mm256_castsi256_ps(_mm256_cvtepu8_epi16(_mm_loadu_si128(source.cast())))
    }

    #[inline(always)]
    unsafe fn store(destination: *mut u8, [low, high]: [__m256; 2]) {
        // Packing operates within 128-bit lanes, so a permutation restores the channel order.
        let words = _mm256_packs_epi32(_mm256_cvtps_epi32(low), _mm256_cvtps_epi32(high));
        let order = _mm256_setr_epi32(0, 4, 1, 5, 0, 0, 0, 0);
        let bytes = _mm256_permutevar8x32_epi32(_mm256_packus_epi16(words, words), order);
        _mm_storeu_si128(destination.cast(), _mm256_castsi256_si128(bytes));
    }
}
