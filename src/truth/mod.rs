//! Ground truth: the antibodies that an entry's deposited structures put in its map.
//!
//! A [`Reference`] holds the structures. Compared with the map, it gives a [`Truth`], whose rows suffice for scoring.

mod overlay;
mod reference;
mod rmsd;
mod shape;

pub use reference::{Reference, Truth};
pub(crate) use rmsd::compute_rmsd;
