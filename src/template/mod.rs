//! The class templates that are fitted to maps and written as placed models.

mod class;
mod file;
mod place;
mod set;

pub use class::{AlignedSequences, BackboneResidue, ChainType, Template};
pub use place::{place_templates, write_placed_templates};
pub use set::TemplateSet;
