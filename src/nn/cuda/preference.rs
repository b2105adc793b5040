//! The choice of kernel set and precision, which the environment variable `CRAI_CUDA_KERNELS` overrides.

use super::gpu::KernelSet;
use super::weights::Precision;
use crate::error::{Mismatch, Result, bail};

const VARIABLE: &str = "CRAI_CUDA_KERNELS";
const DEFAULT_VALUE: &str = "ampere-f16";

/// Returns whether the user has selected kernels, which [`crate::nn::Device::Auto`] requires before it uses a GPU.
pub fn has_preference() -> bool {
    std::env::var_os(VARIABLE).is_some_and(|value| !value.is_empty())
}

/// Returns the preferred kernel set and precision. A GPU or network that lacks one uses Ampere or f16 instead.
pub fn read_preference() -> Result<(KernelSet, Precision)> {
    let value = std::env::var_os(VARIABLE).filter(|value| !value.is_empty()).unwrap_or(DEFAULT_VALUE.into());
    Ok(match &*value.to_string_lossy() {
        "hopper-int8" => (KernelSet::Hopper, Precision::Int8),
        "hopper-f16" => (KernelSet::Hopper, Precision::Float16),
        "ampere-int8" => (KernelSet::Ampere, Precision::Int8),
        "ampere-f16" => (KernelSet::Ampere, Precision::Float16),
        actual => {
            let expected = "hopper-int8, hopper-f16, ampere-int8 or ampere-f16";
            bail!(InvalidArgument, Mismatch::new(VARIABLE, expected, actual))
        }
    })
}
