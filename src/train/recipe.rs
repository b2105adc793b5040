//! The hyperparameters of a training, and the schedule of crop sizes.

use serde::{Deserialize, Serialize};

use super::samples::SampleExtent;
use crate::model::{Family, TwistAxis};
use crate::nn::cpu::CpuTarget;

/// The fraction of the steps that use the first crop size.
const FIRST_PHASE_FRACTION: f64 = 0.6;
/// The final crop size is used for the step count divided by this.
const FINAL_PHASE_DIVISOR: u32 = 10;

/// The floating-point format of activations during training.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// Activations are bf16 where the device supports it. Weights and sums are f32.
    #[default]
    Mixed,
    /// All values are f32.
    F32,
}

/// Every hyperparameter that affects the trained weights. A checkpoint compares the serialised fields on resume.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Recipe {
    /// Selects the layers, the loss and the optimiser.
    #[serde(rename = "network")]
    pub family: Family,
    /// The channel count of the first level of a newly initialised published network.
    #[serde(rename = "width")]
    pub width: usize,
    #[serde(rename = "steps")]
    pub step_count: u32,
    #[serde(rename = "batch")]
    pub batch_size: usize,
    /// The peak learning rate of Adam.
    #[serde(rename = "rate")]
    pub learning_rate: f64,
    /// Voxels along each edge of a crop. `None` selects full maps.
    #[serde(rename = "side")]
    pub crop_size: Option<usize>,
    /// The crop size of the first phase. A small crop holds as many antibodies as a large one, at a lower cost.
    #[serde(rename = "first_side")]
    pub first_crop_size: Option<usize>,
    /// The crop size of the last phase and of validation.
    #[serde(rename = "final_side")]
    pub final_crop_size: Option<usize>,
    /// Whether weights are tied under [cube rotations](super::symmetry).
    #[serde(rename = "tied")]
    pub has_tied_weights: bool,
    /// The weight of the Sinkhorn term in the published loss.
    #[serde(rename = "transport")]
    pub transport_weight: f64,
    /// The template axis about which the published loss decomposes rotations.
    #[serde(rename = "twist_axis")]
    pub twist_axis: TwistAxis,
    #[serde(rename = "precision")]
    pub precision: Precision,
    #[serde(rename = "seed")]
    pub seed: u64,
}

impl Recipe {
    /// Returns the fastest available CPU target that has the requested precision.
    pub fn select_cpu_target(&self) -> CpuTarget {
        let is_allowed = |target: &CpuTarget| self.precision == Precision::Mixed || target.is_f32();
        CpuTarget::list_floating_point().into_iter().find(is_allowed).expect("the portable target is f32")
    }

    /// Returns the voxel count of the largest crop, or `None` if samples are full maps.
    pub(super) fn get_max_voxel_count(&self) -> Option<usize> {
        Some(self.crop_size.max(self.first_crop_size).max(self.final_crop_size)?.pow(3))
    }

    /// Returns the extent of the samples of `step`, counted from 1.
    pub fn get_extent(&self, step: u32) -> SampleExtent {
        let final_size =
            self.final_crop_size.filter(|_| step > self.step_count - self.step_count / FINAL_PHASE_DIVISOR);
        let first_size =
            self.first_crop_size.filter(|_| f64::from(step) <= FIRST_PHASE_FRACTION * f64::from(self.step_count));
        first_size.or(final_size).or(self.crop_size).map_or(SampleExtent::Whole, SampleExtent::Cube)
    }

    /// Estimates the time of the steps after `step`, as a multiple of the time of `step`.
    pub fn estimate_remaining_work(&self, step: u32) -> f64 {
        let estimate_cost = |step| match self.get_extent(step) {
            SampleExtent::Cube(edge_length) => (edge_length as f64).powf(2.4),
            SampleExtent::Whole => 1.0,
        };
        (step + 1..=self.step_count).map(estimate_cost).sum::<f64>() / estimate_cost(step)
    }

    pub fn get_validation_extent(&self) -> SampleExtent {
        self.final_crop_size.or(self.crop_size).map_or(SampleExtent::Whole, SampleExtent::Cube)
    }
}
