//! The start-up check, which compares every kernel with the reference before a GPU is used.

use std::sync::Arc;

use super::batch_queue::run_unqueued;
use super::context::open_context;
use super::forward::ForwardPass;
use super::gpu::{Gpu, KernelSet};
use super::preference::read_preference;
use super::selection::KernelChoice;
use super::weights::{DeviceNetwork, Precision};
use crate::error::{Context, Result, ensure};
use crate::geometry::GridShape;
use crate::nn::backend::Input;
use crate::nn::self_check::{self, CheckCase};

/// The relative errors that f16 and int8 explain in a network of a few layers.
const F16_TOLERANCE: f64 = 3e-3;
const INT8_TOLERANCE: f64 = 5e-2;

/// The name of each case of a check, with its largest relative error.
pub type CheckErrors = Vec<(&'static str, f64)>;

/// Opens GPU `ordinal` with the preferred kernel set, or with the Ampere set if that is unsupported or fails the check.
pub fn open_checked_gpu(ordinal: usize) -> Result<(Arc<Gpu>, CheckErrors)> {
    let open_gpu = || {
        // This handle keeps the primary context alive between the attempts.
        let context = open_context(ordinal)?;
        let (kernel_set, precision) = read_preference()?;
        if kernel_set != KernelSet::Ampere && KernelSet::list_for_context(&context)?.contains(&kernel_set) {
            match open_checked_kernel_set(ordinal, kernel_set, precision) {
                Err(error) => log::warn!("Not using the {kernel_set:?} kernels on cuda:{ordinal}: {error}."),
                result => return result,
            }
        }
        open_checked_kernel_set(ordinal, KernelSet::Ampere, precision)
    };
    open_gpu().with_context(|| format!("cuda:{ordinal}"))
}

/// Opens GPU `ordinal` with `kernel_set`, and checks it on a small volume whose size is no multiple of a tile.
pub fn open_checked_kernel_set(
    ordinal: usize,
    kernel_set: KernelSet,
    precision: Precision,
) -> Result<(Arc<Gpu>, CheckErrors)> {
    let gpu = Gpu::open(ordinal, kernel_set)?;
    let errors = check_kernels(&gpu, precision, [11, 9, 5], 50)?;
    Ok((gpu, errors))
}

/// Runs every f16 kernel, and every kernel of `precision`, on a volume of `size` with up to `channel_count` channels.
/// Each case reports its f16 error.
pub fn check_kernels(
    gpu: &Arc<Gpu>,
    precision: Precision,
    size: GridShape,
    channel_count: usize,
) -> Result<CheckErrors> {
    let check_precisions = |case: CheckCase| {
        if precision.limit_to_network(&case.network) == Precision::Int8 {
            check_case(gpu, &case, Precision::Int8, INT8_TOLERANCE)?;
        }
        Ok((case.name, check_case(gpu, &case, Precision::Float16, F16_TOLERANCE)?))
    };
    self_check::build_cases(size, channel_count)?.into_iter().map(check_precisions).collect()
}

/// Runs `case` with every kernel that can compute its layers, and returns the largest relative error.
pub fn check_case(gpu: &Arc<Gpu>, case: &CheckCase, precision: Precision, tolerance: f64) -> Result<f64> {
    let (network, stream) = (DeviceNetwork::upload(gpu, &case.network, precision)?, gpu.context.new_stream()?);
    let (mut max_error, mut first_output) = (0f64, None);
    for candidate in 0..network.count_kernel_candidates() {
        let choice = KernelChoice::Candidate(candidate);
        let mut pass = ForwardPass::new(&network, &stream, &[case.volume.size], usize::MAX, choice)?;
        let mut check_pass = || {
            let output = run_unqueued(&mut pass, &case.network, &Input::from_volume(&case.volume), 1)?;
            max_error = max_error.max(case.compare_output(&output, tolerance)?);
            // Integer sums are exact, which is a far stricter test than the tolerance.
            let is_consistent =
                precision != Precision::Int8 || *first_output.get_or_insert_with(|| output.clone()) == output;
            ensure!(is_consistent, Device, "check `{}` gives different results with different tiles", case.name);
            Ok(())
        };
        let result = check_pass();
        result.with_context(|| pass.iter_launches().map(|launch| launch.kernel.name).collect::<Vec<_>>().join(", "))?;
    }
    Ok(max_error)
}
