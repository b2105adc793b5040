//! Positions, poses and dense arrays.
//!
//! Lengths are floating-point values in Å, and voxel indices are integers. Triples are ordered x, y, z. Arrays are
//! stored with x varying fastest.

mod kind;
mod pose;
pub mod superpose;
mod volume;

pub use kind::{ClassName, Kind};
pub use pose::{Bounds, Point, Pose, Rotation, Vector, compute_pose_error, create_pose, rotate_about_z, rotate_z_to};
pub use volume::{GridShape, Volume, compute_offset, iter_indices, iter_neighborhood};
