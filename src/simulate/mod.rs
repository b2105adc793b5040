//! Simulates cryo-EM maps from atomic structures: one structure under fixed conditions, or random training scenes.

mod fourier;
mod label;
mod output;
mod render;
pub mod scene;

pub use label::{
    AntibodyConditions, CONTENTS_CELL_SIZE, DataSplit, Label, LabeledMap, SampleExtent, SceneConditions, SceneLayout,
};
pub use output::{MANIFEST_FILE, SimulationOptions, WrittenMap, write_simulated_maps};
pub use render::{BoxSizeError, ImagingOptions, Scatterer, collect_scatterers, simulate_map};
pub use scene::SceneGenerator;
pub(crate) use scene::draw_log_uniform;
