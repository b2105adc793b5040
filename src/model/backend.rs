//! Selection of a model's inference backend.

use super::{Family, Model};
use crate::error::Result;
use crate::nn::cpu::CpuTarget;
use crate::nn::{self, Backend, Device};

/// Prepares the network of `model` for `device`. On the CPU it uses the fastest target that is precise enough.
pub fn open_backend(model: &Model, device: Device) -> Result<Box<dyn Backend>> {
    nn::open_backend(model.network().clone(), CpuTarget::list_for_model(model)[0], device)
}

impl CpuTarget {
    /// Returns the targets that are precise enough for `model`, fastest first. The published network has a relative
    /// error of 4% in bf16.
    pub fn list_for_model(model: &Model) -> Vec<CpuTarget> {
        let is_precise = |target: &CpuTarget| model.family() == Family::Compact || target.is_f32();
        CpuTarget::list_available()
            .filter(|target| target.supports_network(model.network()))
            .filter(is_precise)
            .collect()
    }
}
