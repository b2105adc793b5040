//! Builds the antibody-antigen complex around detections: constant domains, the user's own antibody models, the
//! docked antigen, and the contacts. [`ModelSet`] does all of it for one map, from model files.

mod antibody_model;
mod antigen_model;
mod antigen_trace;
mod complex;
mod constant_fit;
mod contact_field;
mod contacts;
mod density;
mod docking;
mod flexible_residues;
mod model_set;
mod neighbors;
mod placement;
mod relative_density;
mod rigid_body;

pub use antibody_model::AntibodyModel;
pub use antigen_model::AntigenModel;
pub use complex::{AntigenSource, Complex, build_complex, get_asset_digest};
pub use contacts::{AntigenChain, Contact};
pub use density::DensityMap;
pub use docking::{DockedCopy, Docking, dock_antigen};
pub use model_set::ModelSet;
pub use placement::{ModelChoice, PlacedAntibody};
