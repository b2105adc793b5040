//! The rigid-body fit of a template to the density around a proposal.

mod band_pass;
mod rigid_body;

pub use rigid_body::{FitRegion, FitTemplates, FittedPose, WORKING_BYTES};
