//! A normalised map.

use std::sync::Arc;

use super::candidate::Candidate;
use super::fit::{FitRegion, FitTemplates};
use super::thumbnail::{self, Thumbnail};
use super::window::NetworkView;
use crate::geometry::{Point, Pose};
use crate::map::{Grid, MapHeader, Placement};
use crate::model::Family;
use crate::nn::Input;
use crate::template::TemplateSet;

/// The corrections that have been applied to a map.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Corrections {
    pub is_mirrored: bool,
    pub is_inverted: bool,
    pub is_rescaled: bool,
    pub is_artefact_removed: bool,
    /// The number of bright artefacts that were removed, which excludes a fill value.
    pub artefact_count: u32,
}

/// A map that is ready for the proposal network and the fit.
#[derive(Clone, Debug)]
pub struct PreparedMap {
    /// The Lanczos-resampled grid, with the solvent at zero.
    pub(super) grid: Grid,
    /// The factor that brings strong density in `grid` to about 1.
    pub(super) scale: f32,
    /// The proposal network's input, for a family that does not read `grid`.
    pub(super) trilinear_grid: Option<Grid>,
    pub(super) view: NetworkView,
    /// The transform from the grids' frame to the map's.
    pub(super) grid_to_map: Pose,
    /// The corrected geometry of the map's file. `None` for a bare grid.
    pub(super) header: Option<MapHeader>,
    pub(super) family: Family,
    /// The templates of the detector that prepared the map.
    pub(super) templates: Arc<FitTemplates>,
    pub(super) corrections: Corrections,
    /// The map with the file's own contrast, if this one is negated.
    pub(super) uninverted: Option<Box<PreparedMap>>,
}

impl PreparedMap {
    /// Returns the grid that the proposal network reads.
    pub fn get_network_grid(&self) -> &Grid {
        self.trilinear_grid.as_ref().unwrap_or(&self.grid)
    }

    /// Returns the Lanczos grid, with the solvent at zero, and the transform from its frame to the map's.
    pub fn get_density(&self) -> (&Grid, Pose) {
        (&self.grid, self.grid_to_map)
    }

    /// Returns the templates of the detector that prepared the map.
    pub fn get_templates(&self) -> &TemplateSet {
        &self.templates.classes
    }

    /// Filters the density around `centre`, which is in the grid's frame, for fitting the templates.
    pub(super) fn create_fit_region(&self, centre: Point) -> FitRegion<'_> {
        FitRegion::new(&self.templates, &self.grid, self.scale, centre)
    }

    /// Returns the origin and voxel size of the corrected map.
    pub(super) fn get_placement(&self) -> Placement {
        match self.header {
            Some(MapHeader { origin, voxel_size, rotation, .. }) => Placement { origin, voxel_size, rotation },
            None => self.grid.get_placement(),
        }
    }

    /// Converts the pose of `candidate` from the map's frame to the grid's.
    pub(super) fn get_grid_pose(&self, candidate: &Candidate) -> Pose {
        self.grid_to_map.inv_mul(&candidate.pose)
    }

    /// Iterates over the windows on which the proposal network runs.
    pub fn iter_inputs(&self) -> impl Iterator<Item = Input<'_>> {
        self.view.windows.iter().map(|window| self.view.get_input(&self.get_network_grid().volume, window))
    }

    /// Makes the proposal network run on the full map, including the solvent.
    pub fn without_solvent_mask(mut self) -> PreparedMap {
        self.view.windows = vec![self.view.full_window];
        self
    }

    /// Renders the density around `candidate`, whose pose is in the map's frame.
    pub fn render_thumbnail(&self, candidate: &Candidate) -> Thumbnail {
        thumbnail::render_projections(&self.grid, self.scale, &self.get_grid_pose(candidate))
    }
}
