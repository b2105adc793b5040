//! The int8 target for AArch64 with the dot product extension.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{INT8_LIMITS, INT16_LIMITS};
use crate::nn::cpu::isa::neon::{Neon, lanes_of_neon};
use crate::nn::cpu::isa::{Lanes, Product, Simd, SimdKernel, features};

/// Loads four activations, and subtracts 128 from each by inverting its top bit. With intrinsics, the compiler would
/// move them through a general register.
#[inline(always)]
unsafe fn load_signed_bytes(input: *const u8) -> uint8x8_t {
    let bytes;
    asm!(
        "eor {bytes:v}.8b, {input:v}.8b, {mask:v}.8b",
        bytes = lateout(vreg) bytes,
        input = in(vreg) input.cast::<f32>().read_unaligned(),
        mask = in(vreg) vdup_n_u8(0x80),
        options(pure, nomem, nostack, preserves_flags),
    );
    bytes
}

/// Adds to each lane of `sum` the dot product of four bytes of `weights` with the first four bytes of `input`. The
/// intrinsic for this instruction is unstable.
#[inline]
#[target_feature(enable = "dotprod")]
unsafe fn accumulate_dot_product(mut sum: float32x4_t, weights: float32x4_t, input: uint8x8_t) -> float32x4_t {
    asm!(
        "sdot {sum:v}.4s, {weights:v}.16b, {input:v}.4b[0]",
        sum = inout(vreg) sum,
        weights = in(vreg) weights,
        input = in(vreg) input,
        options(pure, nomem, nostack, preserves_flags),
    );
    sum
}

/// Lanes of 16-bit integers.
pub struct Int16Lanes;

impl Lanes for Int16Lanes {
    const LANES: usize = 8;
    type Vector = float32x4_t;

    #[inline(always)]
    unsafe fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t {
        vreinterpretq_f32_s16(vaddq_s16(vreinterpretq_s16_f32(a), vreinterpretq_s16_f32(b)))
    }

    #[inline(always)]
    unsafe fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
        vreinterpretq_f32_s16(vmlaq_s16(vreinterpretq_s16_f32(c), vreinterpretq_s16_f32(a), vreinterpretq_s16_f32(b)))
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> float32x4_t {
        vreinterpretq_f32_s16(vdupq_n_s16(value as i16))
    }
}

impl Product for Int16Lanes {
    const LIMITS: Option<[f32; 2]> = Some(INT16_LIMITS);
    type Element = i16;
    type Weight = i16;

    /// NEON has no product of pairs, so the even and the odd weights are separated, once for all voxels of a tile.
    #[inline(always)]
    unsafe fn accumulate(sum: float32x4_t, weights: float32x4_t, input: *const i16) -> float32x4_t {
        let weights = vreinterpretq_s32_f32(weights);
        let input = vreinterpret_s16_u32(vset_lane_u32::<0>(input.cast::<u32>().read_unaligned(), vdup_n_u32(0)));
        let sum = vmlal_lane_s16::<0>(vreinterpretq_s32_f32(sum), vmovn_s32(weights), input);
        vreinterpretq_f32_s32(vmlal_lane_s16::<1>(sum, vshrn_n_s32::<16>(weights), input))
    }

    #[inline(always)]
    unsafe fn convert_sums_to_f32(sums: float32x4_t) -> float32x4_t {
        vcvtq_f32_s32(vreinterpretq_s32_f32(sums))
    }
}

pub struct NeonInt8;

lanes_of_neon!(NeonInt8);

impl Product for NeonInt8 {
    const LIMITS: Option<[f32; 2]> = Some(INT8_LIMITS);
    /// The dot product of unsigned with signed bytes needs a later extension, which Apple's M1 lacks.
    const HAS_INPUT_OFFSET: bool = true;
    type Element = u8;
    type Weight = i8;

    #[inline(always)]
    unsafe fn accumulate(sum: float32x4_t, weights: float32x4_t, input: *const u8) -> float32x4_t {
        accumulate_dot_product(sum, weights, load_signed_bytes(input))
    }

    #[inline(always)]
    unsafe fn remove_input_offset(sums: float32x4_t, offset_sums: float32x4_t) -> float32x4_t {
        vreinterpretq_f32_s32(vsubq_s32(vreinterpretq_s32_f32(sums), vreinterpretq_s32_f32(offset_sums)))
    }

    #[inline(always)]
    unsafe fn convert_sums_to_f32(sums: float32x4_t) -> float32x4_t {
        Int16Lanes::convert_sums_to_f32(sums)
    }
}

impl Simd for NeonInt8 {
    const NAME: &str = "neon-int8";
    /// The offset sums and the separated weights need registers too.
    const TILE_VOXELS: usize = 10;
    type Wide = Neon;
    type Transformed = Int16Lanes;
    type Input = Int16Lanes;

    features!("dotprod");

    /// A quantized network has only ReLU activations, which `store` applies by saturation.
    #[inline(always)]
    unsafe fn activate(value: float32x4_t, _: f32) -> float32x4_t {
        value
    }

    #[inline(always)]
    unsafe fn select(test: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
        Neon::select(test, a, b)
    }

    #[inline(always)]
    unsafe fn load(source: *const u8) -> [float32x4_t; 2] {
        let words = vmovl_u8(vld1_u8(source));
        [vcvtq_f32_u32(vmovl_u16(vget_low_u16(words))), vcvtq_f32_u32(vmovl_high_u16(words))]
    }

    #[inline(always)]
    unsafe fn load_transformed(source: *const u8) -> float32x4_t {
        vreinterpretq_f32_u16(vmovl_u8(vld1_u8(source)))
    }

    #[inline(always)]
    unsafe fn store(destination: *mut u8, [low, high]: [float32x4_t; 2]) {
        vst1_u8(destination, vqmovun_s16(vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(low)), vcvtnq_s32_f32(high))));
    }
}
