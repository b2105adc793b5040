//! Converts a resampled map to the proposal network's input.

pub(super) mod extremes;
pub(super) mod fill;
pub mod normalize;
pub(super) mod sharpening;
pub(super) mod solvent_mask;
