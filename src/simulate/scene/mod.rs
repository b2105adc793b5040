//! Random training scenes. A scene is composed from the molecules of a library, and rendered with 2 Å voxels under
//! random imaging conditions.

mod builder;
mod collision;
mod compose;
mod envelope;
mod filter;
mod fragment;
mod frame;
mod generator;
mod library;
mod molecule;
mod parameters;
mod random;
mod render;

pub use generator::{SceneGenerator, render_single_structure};
pub(crate) use random::draw_log_uniform;
