//! The traits that an instruction set implements for the kernels.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub mod int8;
#[cfg(target_arch = "aarch64")]
pub mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
pub mod x86;

use std::hint::black_box;
use std::time::Instant;

use half::bf16;
pub use portable::Portable;

/// Expands `for $index in 0..$count` for a constant count of up to 12. An array that is indexed only by constants stays
/// in registers, which the compiler's own unrolling does not always achieve.
macro_rules! unrolled {
    ($index:ident in $count:expr => $body:block) => {
        unrolled!(@ $index, $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11)
    };
    (@ $index:ident, $count:expr, $body:block, $($value:literal)*) => {{
        $(if const { $value < $count } {
            let $index: usize = $value % $count;
            $body
        })*
    }};
}
pub(in crate::nn::cpu) use unrolled;

/// Implements [`Simd::is_available`] and [`Simd::run_kernel`] for a list of target features.
macro_rules! features {
    ($($feature:tt),+) => {
        fn is_available() -> bool {
            #[cfg(target_arch = "aarch64")]
            use std::arch::is_aarch64_feature_detected as is_feature_detected;
            #[cfg(target_arch = "x86_64")]
            use std::arch::is_x86_feature_detected as is_feature_detected;
            $(is_feature_detected!($feature))&&+
        }

        $(#[target_feature(enable = $feature)])+
        unsafe fn run_kernel<K: SimdKernel>(kernel: K) -> K::Result {
            kernel.run()
        }
    };
}
use features;

/// A storage type for activations and weights.
pub trait Element: bytemuck::Pod + Send + Sync {
    fn from_f32(value: f32) -> Self;
    fn to_f32(self) -> f32;
}

impl Element for f32 {
    #[inline(always)]
    fn from_f32(value: f32) -> f32 {
        value
    }

    #[inline(always)]
    fn to_f32(self) -> f32 {
        self
    }
}

impl Element for bf16 {
    /// Rounds to nearest even. It omits the NaN branch, which would prevent vectorization.
    #[inline(always)]
    fn from_f32(value: f32) -> bf16 {
        let bits = value.to_bits();
        bf16::from_bits((bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16)
    }

    #[inline(always)]
    fn to_f32(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

/// Code that is compiled for an instruction set. `run` and everything that it calls must be `#[inline(always)]`.
pub trait SimdKernel {
    type Result;

    /// # Safety
    /// The implementing type documents its requirements.
    unsafe fn run(self) -> Self::Result;
}

/// Lane-wise vector arithmetic.
///
/// # Safety
/// The `unsafe` methods of this trait and its subtraits require [`Simd::is_available`], and pointers that are valid for
/// the accessed elements. Alignment is not required.
#[allow(clippy::missing_safety_doc, reason = "stated once for the trait")]
pub trait Lanes: 'static {
    const LANES: usize;
    type Vector: Copy;

    unsafe fn add(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Returns `a·b + c`.
    unsafe fn mul_add(a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    unsafe fn splat(value: f32) -> Self::Vector;
}

/// The multiply-accumulate operation of a convolution, with 32-bit accumulators.
#[allow(clippy::missing_safety_doc, reason = "stated once for `Lanes`")]
pub trait Product: Lanes {
    /// Number of elements in 32 bits, which is the number of input channels per multiply-add.
    const PACKING: usize = 4 / size_of::<Self::Element>();
    /// The maximum element and the maximum weight of an integer type.
    const LIMITS: Option<[f32; 2]> = None;
    const IS_INTEGER: bool = Self::LIMITS.is_some();
    /// Whether `accumulate` adds a constant to each input element, which [`Product::remove_input_offset`] corrects.
    const HAS_INPUT_OFFSET: bool = false;
    type Element: Element;
    type Weight: Element;

    /// Returns `sum + weights·input`. Each lane of `weights`, and the 32 bits at `input`, hold `PACKING` elements.
    #[inline(always)]
    unsafe fn accumulate(sum: Self::Vector, weights: Self::Vector, input: *const Self::Element) -> Self::Vector {
        // SAFETY: the instruction set is available and `input` is readable. Types with elements other than f32 override
        // this method.
        unsafe { Self::mul_add(weights, Self::splat(input.read().to_f32()), sum) }
    }

    /// Corrects `sums`, given the sums that `accumulate` computed from the same weights and an input of zeros.
    #[inline(always)]
    unsafe fn remove_input_offset(sums: Self::Vector, _offset_sums: Self::Vector) -> Self::Vector {
        sums
    }

    /// Converts accumulators to f32.
    #[inline(always)]
    unsafe fn convert_sums_to_f32(sums: Self::Vector) -> Self::Vector {
        sums
    }

    /// Returns the smallest quantization scale at which neither a weight nor the accumulator can overflow, for any
    /// input. `max_value` and `sum` are over the absolute values of the `count` weights of one output channel.
    fn compute_weight_scale(max_value: f32, sum: f32, count: usize) -> f32 {
        let Some([element, weight]) = Self::LIMITS else { return 1.0 };
        (max_value / weight).max(sum / (i32::MAX as f32 / element - count as f32)).max(1e-30)
    }
}

/// An instruction set and a precision. Lanes are f32, and `Element` is the storage type of activations.
#[allow(clippy::missing_safety_doc, reason = "stated once for `Lanes`")]
pub trait Simd: Product {
    const NAME: &str;
    /// Voxels in a full tile. Each uses two vector registers.
    const TILE_VOXELS: usize;
    /// The same instruction set with f32 elements.
    type Wide: Simd<Element = f32, Vector = Self::Vector>;
    /// The product for Winograd-transformed values.
    type Transformed: Product<Vector = Self::Vector>;
    /// The product for the network input.
    type Input: Product<Vector = Self::Vector>;

    fn is_available() -> bool;
    /// Runs a kernel with this instruction set enabled.
    unsafe fn run_kernel<K: SimdKernel>(kernel: K) -> K::Result;

    /// Multiplies the negative lanes by `slope`.
    unsafe fn activate(value: Self::Vector, slope: f32) -> Self::Vector;
    /// Returns `a` in the lanes where `test` is positive, and `b` in the others.
    unsafe fn select(test: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// Reads `2 × LANES` elements.
    #[inline(always)]
    unsafe fn load(source: *const Self::Element) -> [Self::Vector; 2] {
        // SAFETY: `source` is valid for `2 × LANES` elements. Types with elements other than f32 override this method.
        unsafe { source.cast::<[Self::Vector; 2]>().read_unaligned() }
    }

    /// Reads one vector of [`Simd::Transformed`].
    #[inline(always)]
    unsafe fn load_transformed(source: *const Self::Element) -> Self::Vector {
        // SAFETY: `source` is valid for one vector. Types with elements other than f32 override this method.
        unsafe { source.cast::<Self::Vector>().read_unaligned() }
    }

    /// Adds `2 × LANES` residual elements. Integer elements are first multiplied by `gains`.
    #[inline(always)]
    unsafe fn add_residual(
        [low, high]: [Self::Vector; 2],
        source: *const Self::Element,
        gains: *const f32,
    ) -> [Self::Vector; 2] {
        // SAFETY: the instruction set is available, and both pointers are valid for `2 × LANES` elements.
        unsafe {
            let residual = Self::load(source);
            if !Self::IS_INTEGER {
                return [Self::add(low, residual[0]), Self::add(high, residual[1])];
            }
            let gains = Self::Wide::load(gains);
            [Self::mul_add(residual[0], gains[0], low), Self::mul_add(residual[1], gains[1], high)]
        }
    }

    /// Writes `2 × LANES` elements.
    #[inline(always)]
    unsafe fn store(destination: *mut Self::Element, values: [Self::Vector; 2]) {
        // SAFETY: `destination` is valid for `2 × LANES` elements. Types with elements other than f32 override this
        // method.
        unsafe { destination.cast::<[Self::Vector; 2]>().write_unaligned(values) }
    }
}

/// Runs a closure with an instruction set enabled. The closure must be `#[inline(always)]`.
///
/// # Safety
/// The instruction set must be available.
pub unsafe fn run_vectorized<S: Simd, R>(operation: impl FnOnce() -> R) -> R {
    struct Closure<F>(F);
    impl<R, F: FnOnce() -> R> SimdKernel for Closure<F> {
        type Result = R;

        #[inline(always)]
        unsafe fn run(self) -> R {
            self.0()
        }
    }
    // SAFETY: the caller guarantees that the instruction set is available.
    unsafe { S::run_kernel(Closure(operation)) }
}

/// Prefetches the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Measures operations per second on independent multiply-adds, as the best of 8 runs.
pub fn measure_peak_rate<S: Simd>() -> f64 {
    const ITERATION_COUNT: usize = 1_000_000;
    assert!(S::is_available());
    let values = [S::Element::from_f32(1.0); 128];
    let measure_rate = |_| {
        let start = Instant::now();
        // SAFETY: the instruction set is available, and `values` is longer than any load.
        unsafe {
            run_vectorized::<S, _>(
                #[inline(always)]
                || {
                    let [low, high] = black_box(values.as_ptr()).cast::<[S::Vector; 2]>().read_unaligned();
                    let mut sums = [[low, high]; 12];
                    unrolled!(n in S::TILE_VOXELS => { sums[n] = black_box(sums[n]) });
                    for _ in 0..ITERATION_COUNT {
                        // Prevents the compiler from hoisting a separate multiply instruction out of the loop.
                        let values = black_box(values.as_ptr());
                        unrolled!(n in S::TILE_VOXELS => {
                            let input = values.add(n * S::PACKING);
                            sums[n] = [S::accumulate(sums[n][0], low, input), S::accumulate(sums[n][1], high, input)];
                        });
                    }
                    unrolled!(n in S::TILE_VOXELS => {
                        black_box(S::add(sums[n][0], sums[n][1]));
                    });
                },
            );
        }
        (ITERATION_COUNT * 2 * S::TILE_VOXELS * S::LANES * S::PACKING * 2) as f64 / start.elapsed().as_secs_f64()
    };
    (0..8).map(measure_rate).fold(0.0, f64::max)
}
