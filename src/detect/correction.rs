//! The corrections of a prepared map: its hand, contrast and voxel size, and the removal of artefacts.

use rayon::prelude::*;

use super::family::get_family;
use super::prepared::{Corrections, PreparedMap};
use super::preprocess::extremes::{CellExtremes, Contrast};
use super::preprocess::{normalize, solvent_mask};
use super::window::Window;
use crate::geometry::Volume;
use crate::map::{GRID_SPACING_ANGSTROM, Grid, MapHeader, rescale_volume};

/// A rescaled grid has at most this many voxels, or as many as the map's own.
const MAX_TRIAL_VOXEL_COUNT: f64 = 16e6;

/// Returns an upper bound on the edge lengths of a rescaled grid, relative to those of the map's own grid.
pub(super) fn get_max_trial_scale(header: &MapHeader) -> f64 {
    let voxel_count = header.get_grid_size().iter().product::<usize>() as f64;
    let max_scale = (MAX_TRIAL_VOXEL_COUNT / voxel_count).cbrt().clamp(1.0, 3.0);
    if header.has_default_voxel_size { max_scale } else { 1.0 }
}

pub(super) fn negate_volume(volume: &mut Volume) {
    volume.data.par_chunks_mut(1 << 16).for_each(|chunk| chunk.iter_mut().for_each(|value| *value = -*value));
}

/// These require a family that supports windows. They return `None` if no positive density remains.
impl PreparedMap {
    /// Returns the map with the sections of its file in reverse order along z.
    pub(super) fn flip_z(&self) -> Option<PreparedMap> {
        let Grid { mut origin, volume: Volume { size, ref data } } = self.grid;
        if let Some(header) = &self.header {
            let box_length = (header.size[2] - 1) as f64 * header.voxel_size[2];
            let grid_end = origin.z + (size[2] - 1) as f64 * GRID_SPACING_ANGSTROM;
            origin.z = 2.0 * header.origin.z + box_length - grid_end;
        }
        let data = data.rchunks(size[0] * size[1]).collect::<Vec<_>>().concat();
        let corrections = Corrections { is_mirrored: !self.corrections.is_mirrored, ..self.corrections };
        self.derive_map(Grid { origin, volume: Volume { size, data } }, self.header.clone(), corrections)
    }

    /// Returns the map without its brightest artefact, and whether that is certainly not a particle.
    pub(super) fn remove_artefact(&self) -> Option<(PreparedMap, bool)> {
        let artefact = CellExtremes::new(&self.grid.volume, 0.0).find_artefact()?;
        let (mut grid, is_negative) = (self.grid.clone(), artefact.remaining_contrast == Contrast::Negative);
        artefact.remove_from(&mut grid.volume);
        if is_negative {
            negate_volume(&mut grid.volume);
        }
        let is_inverted = self.corrections.is_inverted != is_negative;
        let artefact_count = self.corrections.artefact_count + 1;
        let corrections = Corrections { is_artefact_removed: true, artefact_count, is_inverted, ..self.corrections };
        Some((self.derive_map(grid, self.header.clone(), corrections)?, artefact.is_small))
    }

    /// Returns the searched region of the map as it is with voxels of `voxel_size` Å in its header. Also returns `None`
    /// if that grid would be too large.
    pub(super) fn rescale(&self, voxel_size: f64) -> Option<PreparedMap> {
        let header = self.header.as_ref()?;
        let (scale, corrected_header) = (voxel_size / header.voxel_size[0], header.with_voxel_size(voxel_size));
        let searched = self.view.windows.iter().copied().reduce(|a, b| a.union(&b))?;
        let window = searched.intersect(&Window { start: [0; 3], size: self.grid.volume.size });
        if window.count_voxels() as f64 * scale.powi(3) > MAX_TRIAL_VOXEL_COUNT.max(self.grid.volume.data.len() as f64)
        {
            return None;
        }
        let grid = Grid {
            origin: corrected_header.origin + (window.get_origin(self.grid.origin) - header.origin) * scale,
            volume: rescale_volume(&window.extract_volume(&self.grid.volume, 1.0), scale),
        };
        self.derive_map(grid, Some(corrected_header), Corrections { is_rescaled: true, ..self.corrections })
    }

    /// `grid` must have its solvent at zero.
    fn derive_map(&self, mut grid: Grid, header: Option<MapHeader>, corrections: Corrections) -> Option<PreparedMap> {
        let scale = normalize::compute_intensity_scale(&grid.volume.data)?;
        let mut view = get_family(self.family).create_full_view(&mut grid.volume, None, Some(scale)).ok()?;
        view.windows = solvent_mask::find_windows(&grid.volume, view.scale);
        Some(PreparedMap {
            grid,
            scale,
            trilinear_grid: None,
            view,
            grid_to_map: header.as_ref().map_or(self.grid_to_map, MapHeader::get_grid_to_map_transform),
            header,
            family: self.family,
            templates: self.templates.clone(),
            corrections,
            uninverted: None,
        })
    }
}
