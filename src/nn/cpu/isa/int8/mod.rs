//! Targets with 8-bit activations. All of them produce bit-identical results.
//!
//! They run a quantized network, whose activations are integers from 0 to 255. The Winograd transform of those is exact
//! in 16 bits, so Winograd layers multiply 16-bit values.
#![allow(unsafe_op_in_unsafe_fn, reason = "each body only calls intrinsics, under the requirements of `Lanes`")]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;

#[cfg(target_arch = "aarch64")]
pub use self::neon::NeonInt8;
#[cfg(target_arch = "x86_64")]
pub use self::{avx2::Avx2Int8, avx512::Avx512Int8};
use crate::nn::cpu::isa::Element;

const INT8_LIMITS: [f32; 2] = [u8::MAX as f32, i8::MAX as f32];
/// The 2D Winograd transform scales an activation by a factor between −50 and 68.
const INT16_LIMITS: [f32; 2] = [68.0 * 255.0, i16::MAX as f32];

macro_rules! integer_elements {
    ($($type:ty),+) => {$(
        impl Element for $type {
            /// Adding 1.5 × 2²³ rounds the value into the low mantissa bits. A cast would prevent vectorization.
            #[inline(always)]
            fn from_f32(value: f32) -> $type {
                (value.clamp(<$type>::MIN.into(), <$type>::MAX.into()) + (3 << 22) as f32).to_bits() as $type
            }

            #[inline(always)]
            fn to_f32(self) -> f32 {
                self.into()
            }
        }
    )+};
}
integer_elements!(u8, i8, i16);
