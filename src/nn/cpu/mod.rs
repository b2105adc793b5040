//! The CPU backend: convolution loop nests (`conv`) around one inner kernel, over a thin layer for each instruction
//! set (`isa`).

mod backward;
mod conv;
mod elementwise;
mod forward;
mod isa;
mod normalization;
mod operands;
mod tensor;

use std::sync::Arc;

pub use self::backward::{GradientBackend, LossGradient, MAX_VOXELS_PER_PASS};
use self::forward::CpuBackend;
use self::isa::{Portable, Product, Simd};
use super::{Backend, Network};
use crate::error::Result;
use crate::geometry::Volume;

/// An instruction set and a precision that this processor supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuTarget(InstructionSet);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512Int8,
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2Int8,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    NeonInt8,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

/// Evaluates `$body` with `$S` bound to the [`Simd`] type of a floating-point target.
macro_rules! with_floats {
    ($path:expr, $S:ident => $body:expr) => {
        match $path.0 {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512Int8 | InstructionSet::Avx2Int8 => unreachable!("integer targets support only inference"),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512Bf16 => with_simd!(@ $S = isa::x86::Avx512Bf16, $body),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => with_simd!(@ $S = isa::x86::Avx512, $body),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => with_simd!(@ $S = isa::x86::Avx2, $body),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::NeonInt8 => unreachable!("integer targets support only inference"),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon => with_simd!(@ $S = isa::neon::Neon, $body),
            InstructionSet::Portable => with_simd!(@ $S = Portable, $body),
        }
    };
}

/// Evaluates `$body` with `$S` bound to the [`Simd`] type of any target.
macro_rules! with_simd {
    (@ $S:ident = $type:ty, $body:expr) => {{
        type $S = $type;
        $body
    }};
    ($path:expr, $S:ident => $body:expr) => {
        match $path.0 {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512Int8 => with_simd!(@ $S = isa::int8::Avx512Int8, $body),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2Int8 => with_simd!(@ $S = isa::int8::Avx2Int8, $body),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::NeonInt8 => with_simd!(@ $S = isa::int8::NeonInt8, $body),
            _ => with_floats!($path, $S => $body),
        }
    };
}

impl CpuTarget {
    /// Returns the targets that this processor supports, fastest first. It is the only constructor, so every
    /// `CpuTarget` is safe to run.
    pub fn list_available() -> impl Iterator<Item = CpuTarget> {
        #[cfg(target_arch = "x86_64")]
        let instruction_sets = [
            InstructionSet::Avx512Int8,
            InstructionSet::Avx512Bf16,
            InstructionSet::Avx512,
            InstructionSet::Avx2Int8,
            InstructionSet::Avx2,
            InstructionSet::Portable,
        ];
        #[cfg(target_arch = "aarch64")]
        let instruction_sets = [InstructionSet::NeonInt8, InstructionSet::Neon, InstructionSet::Portable];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let instruction_sets = [InstructionSet::Portable];
        instruction_sets.map(CpuTarget).into_iter().filter(|target| with_simd!(target, S => S::is_available()))
    }

    /// Returns the floating-point targets, fastest first. They can run and train any network.
    pub fn list_floating_point() -> Vec<CpuTarget> {
        CpuTarget::list_available().filter(|target| !target.is_integer()).collect()
    }

    /// Returns whether this target can run `network`. Integer targets require activation ranges.
    pub fn supports_network(self, network: &Network) -> bool {
        network.has_activation_ranges() || !self.is_integer()
    }

    fn is_integer(self) -> bool {
        with_simd!(self, S => S::IS_INTEGER)
    }

    pub fn is_f32(self) -> bool {
        with_simd!(self, S => S::PACKING == 1)
    }

    pub fn name(self) -> String {
        format!("cpu:{}", with_simd!(self, S => S::NAME))
    }

    /// Returns the relative error that rounding can cause in a network of about 12 layers.
    pub fn tolerance(self) -> f64 {
        with_simd!(self, S => match S::PACKING {
            1 => 1e-4,
            2 => 2e-2,
            _ => 5e-2,
        })
    }

    /// Measures the peak operations per second of one core on independent multiply-adds.
    pub fn measure_peak_rate(self) -> f64 {
        with_simd!(self, S => isa::measure_peak_rate::<S>())
    }

    /// Creates an inference backend. The target must support `network`.
    pub fn create_backend(self, network: Arc<Network>) -> Box<dyn Backend> {
        self.create_backend_with_slab(network, None)
    }

    /// Creates a gradient backend. The target must be a floating-point one.
    pub fn create_gradient_backend(self) -> Box<dyn GradientBackend> {
        with_floats!(self, S => Box::new(backward::CpuGradientBackend::<S>::new()))
    }

    fn create_backend_with_slab(self, network: Arc<Network>, slab: Option<usize>) -> Box<dyn Backend> {
        with_simd!(self, S => Box::new(CpuBackend::<S>::new(network, slab)))
    }
}

/// Returns the maximum of each channel of each hidden layer over `inputs`.
pub fn measure_activation_ranges(network: &Arc<Network>, inputs: &[&Volume]) -> Result<Vec<Vec<f32>>> {
    with_floats!(CpuTarget::list_floating_point()[0], S => CpuBackend::<S>::new(network.clone(), None).measure_activation_ranges(inputs))
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::SmallRng};
    use xxhash_rust::xxh3::xxh3_64;

    use super::*;
    use crate::model::Model;
    use crate::nn::builder::{LayerListBuilder, create_relu_convolution};
    use crate::nn::{Convolution, ConvolutionType, Input, self_check as check};

    fn list_integer_targets() -> Vec<CpuTarget> {
        let targets: Vec<_> = CpuTarget::list_available().filter(|target| target.is_integer()).collect();
        assert!(!targets.is_empty(), "this processor has no integer target");
        targets
    }

    #[test]
    fn every_target_matches_reference_on_random_shapes() {
        let mut rng = SmallRng::seed_from_u64(1);
        for _ in 0..6 {
            let size = [rng.random_range(2..30), rng.random_range(2..12), rng.random_range(2..8)];
            let (width, slab) = (rng.random_range(1..70), rng.random_range(1..5));
            for case in check::build_cases(size, width).unwrap() {
                for target in CpuTarget::list_available().filter(|target| target.supports_network(&case.network)) {
                    let result = case.check_backend(
                        &*target.create_backend_with_slab(case.network.clone(), Some(slab)),
                        target.tolerance(),
                    );
                    result.unwrap_or_else(|error| panic!("{target:?} {size:?}, width {width}, slab {slab}: {error}"));
                }
            }
        }
    }

    #[test]
    fn integer_targets_match_reference_and_are_bit_identical() {
        let (model, volume) = (Model::bundled(), check::generate_noise([24, 16, 40]));
        let input = Input::from_volume(&volume);
        let expected = crate::nn::reference::infer(model.network(), &input).unwrap();
        let output = |target: CpuTarget| target.create_backend(model.network().clone()).infer(&input).unwrap();
        let outputs: Vec<_> = list_integer_targets().into_iter().map(output).collect();
        assert!(crate::nn::reference::compute_relative_error(&outputs[0].data, &expected.data) < 0.1);
        assert!(outputs.windows(2).all(|pair| pair[0] == pair[1]));
    }

    /// The digest is that of the x86-64 targets. The input is large enough to saturate some activations.
    #[test]
    fn integer_output_is_identical_on_every_architecture() {
        use ConvolutionType::*;
        let mut builder = LayerListBuilder::default();
        let mut tensor = builder.add_convolution("stem", &[0], create_relu_convolution(Stem, 40));
        for (index, form) in [Plain, Strided, Doubling, Strided, Transposed, Pointwise].into_iter().enumerate() {
            let residual = (form == Plain).then_some(tensor);
            let convolution = Convolution { residual, ..create_relu_convolution(form, 40) };
            tensor = builder.add_convolution(&index.to_string(), &[tensor], convolution);
        }
        let network = Network::random(builder.finish_with_head(tensor, 19), 1).unwrap();
        let network = Arc::new(network.with_activation_ranges(vec![vec![2.0; 40]; tensor]).unwrap());
        let volume = check::generate_noise([52, 8, 12]);
        for target in list_integer_targets() {
            let output = target.create_backend(network.clone()).infer(&Input::from_volume(&volume)).unwrap();
            assert_eq!(xxh3_64(bytemuck::cast_slice(&output.data)), 4293281543669197550, "{target:?}");
        }
    }

    #[test]
    fn slab_thickness_does_not_change_output() {
        let (model, volume) = (Model::bundled(), check::generate_noise([24, 16, 104]));
        for target in CpuTarget::list_for_model(&model).into_iter().take(2) {
            let output = |slab| {
                target.create_backend_with_slab(model.network().clone(), Some(slab)).infer(&Input::from_volume(&volume))
            };
            let whole = output(usize::MAX).unwrap();
            for slab in [1, 2, 5] {
                assert!(output(slab).unwrap() == whole, "{target:?}, slab {slab}");
            }
        }
    }
}
