//! The load stage: streams a map from its file or socket, resamples it, and prepares it for the network.

use std::io::Read;

use super::attempt::Attempt;
use super::complex::EntryModels;
use super::resolve::ResolvedEntry;
use crate::detect::PreparedMap;
use crate::error::{ErrorKind, Result};
use crate::map::{MapHeader, MapReader, MapStream, ResampledMap};
use crate::pipeline::context::PipelineContext;
use crate::runtime::MemoryReservation;
use crate::store::{self, MapGeometry};
use crate::truth::{Reference, Truth};

/// A map that is ready for inference.
pub struct LoadedMap {
    pub prepared: PreparedMap,
    pub truth: Option<LoadedTruth>,
    pub models: EntryModels,
    /// Covers the entry's peak memory usage. It is declared last, so that it is released after the grids.
    pub reservation: MemoryReservation,
}

/// The structures, and their comparison with the uncorrected map.
pub struct LoadedTruth {
    reference: Reference,
    pub uncorrected: Truth,
}

impl LoadedTruth {
    /// Returns the comparison with `corrected`, which is the map after the corrections that `row` records.
    pub fn align_to_corrected_map(self, corrected: &PreparedMap, row: &store::EntryRow) -> Truth {
        let corrections = [row.wrong_hand, row.inverted_contrast, row.wrong_voxel_size, row.artefact_removed];
        let (grid, grid_to_map) = corrected.get_density();
        if corrections.contains(&Some(true)) {
            self.reference.align_to_map(grid, &grid_to_map)
        } else {
            self.uncorrected
        }
    }
}

pub fn load_map(context: &PipelineContext, attempt: &mut Attempt, resolved: ResolvedEntry) -> Result<LoadedMap> {
    let (ResolvedEntry { map, reference }, Attempt { entry, row, .. }) = (resolved, attempt);
    let crop =
        reference.as_ref().filter(|_| context.settings.crop_to_structure).map(|reference| reference.get_crop_bounds());
    let options = context.detector.get_map_options(entry.voxel_size, crop);
    let models = context.pool.install_timed(&mut row.seconds.prepare_seconds, || EntryModels::read(entry));
    let md5 = row.map_md5.clone();
    let (resampled, reservation) =
        context.archive.read_verified_map(&map, md5.as_deref(), options, |body, version, stream| {
            row.map_version = version.map(str::to_owned).or(md5.clone());
            stream_map_body(context, row, &models, body, stream)
        })?;
    let min_level = entry.min_level.or(context.settings.min_level);
    context.pool.install_timed(&mut row.seconds.prepare_seconds, || {
        let grid_to_map = resampled.header.get_grid_to_map_transform();
        let truth = reference.map(|reference| {
            let uncorrected = reference.align_to_map(&resampled.lanczos, &grid_to_map);
            LoadedTruth { reference, uncorrected }
        });
        let prepared = context.detector.prepare_map(resampled, min_level);
        let prepared = prepared.map_err(|error| error.confine_to_entry(ErrorKind::Detection))?;
        Ok(LoadedMap { prepared, truth, models, reservation })
    })
}

/// Pushes `body` into `stream`, and reserves the entry's memory as soon as the header is known.
fn stream_map_body(
    context: &PipelineContext,
    row: &mut store::EntryRow,
    models: &EntryModels,
    body: &mut dyn Read,
    stream: MapStream,
) -> Result<(ResampledMap, MemoryReservation)> {
    let store::StageDurations { fetch_seconds: read_seconds, prepare_seconds: decode_seconds, .. } = &mut row.seconds;
    let PipelineContext { pool, memory_budget, cancellation, detector, .. } = context;
    let mut reader = MapReader { pool, memory_budget, cancellation, read_seconds, decode_seconds };
    reader.read(stream, body, |header| {
        row.geometry = get_geometry(header);
        detector.estimate_peak_bytes(header) + models.set.estimate_peak_bytes(header, pool.get_thread_count())
    })
}

fn get_geometry(header: &MapHeader) -> MapGeometry {
    let [box_x, box_y, box_z] = header.size.map(|voxel_count| Some(voxel_count as u32));
    let [voxel_x, voxel_y, voxel_z] = header.voxel_size.map(Some);
    let [origin_x, origin_y, origin_z] = [0, 1, 2].map(|axis| Some(header.origin[axis]));
    MapGeometry { box_x, box_y, box_z, voxel_x, voxel_y, voxel_z, origin_x, origin_y, origin_z }
}
