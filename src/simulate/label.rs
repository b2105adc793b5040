//! Maps with ground truth, whether simulated or experimental.

use crate::geometry::{Kind, Point, Pose, Volume};

/// Voxels along each edge of a cell of [`LabeledMap::contents`].
pub const CONTENTS_CELL_SIZE: usize = 4;

/// The class and the pose of one true antibody.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Label {
    pub kind: Kind,
    pub pose: Pose,
}

impl Label {
    /// Returns the position of the template origin, in Å.
    pub fn get_centre(&self) -> Point {
        self.pose.translation.vector.into()
    }

    /// Returns the label after the rigid `transform`.
    pub fn apply_transform(&self, transform: &Pose) -> Label {
        Label { kind: self.kind, pose: transform * self.pose }
    }
}

/// An unnormalised map with 2 Å voxels, and its ground truth.
#[derive(Clone, Debug, PartialEq)]
pub struct LabeledMap {
    pub volume: Volume,
    /// Poses are in Å from the first voxel. A centre may lie outside the volume.
    pub antibodies: Vec<Label>,
    /// The fraction of each cell that Fv, VHH and Fab constant domains fill. Only simulated maps have it.
    pub contents: Option<[Volume; 3]>,
    /// How the map was simulated. Only scenes have it.
    pub conditions: Option<SceneConditions>,
}

/// The conditions under which a scene was rendered.
#[derive(Clone, Debug, PartialEq)]
pub struct SceneConditions {
    /// In Å.
    pub resolution: f32,
    pub is_negative_stain: bool,
    pub layout: SceneLayout,
    /// One element for each label, in the same order.
    pub antibodies: Vec<AntibodyConditions>,
}

/// How the molecules of a scene are arranged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SceneLayout {
    /// A few molecules in contact, in solvent.
    Loose,
    /// A large particle whose gaps are filled with protein.
    Dense,
    /// A particle with cyclic symmetry.
    Symmetric,
    /// A crystal, which fills the map.
    Lattice,
}

/// How well one antibody of a scene is resolved.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AntibodyConditions {
    /// The occupancy, from 0 to 1.
    pub strength: f32,
    /// The additional B factor at the CDRs, in Å².
    pub b_factor: f32,
    /// The standard deviation of its rotation about each axis through the CDRs. It is 0 for a rigid antibody.
    pub swing_degrees: f32,
    pub has_constant_domains: bool,
}

/// A subset of the training data. No structure or map is in both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataSplit {
    Training,
    Validation,
}

/// The region of a map that a sample covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SampleExtent {
    /// A cube with this many voxels along each edge: a multiple of 8, and at least 16.
    Cube(usize),
    /// The full network input of the map, so each sample has its own size.
    Whole,
}
