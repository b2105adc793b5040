//! The detection stages, separately for a pipeline and combined for a single map.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use rayon::prelude::*;

use super::acceptance::AcceptanceRule;
use super::candidate::{Candidate, suppress_nearby_candidates};
use super::correction::{get_max_trial_scale, negate_volume};
use super::family::compact::CELL_LENGTH_VOXELS;
use super::family::{DecodeOptions, DetectorFamily, Proposals, get_family};
use super::prepared::{Corrections, PreparedMap};
use super::preprocess::extremes::Contrast;
use super::preprocess::fill::replace_fill_value;
use super::preprocess::sharpening::reduce_sharpening;
use super::preprocess::{normalize, solvent_mask};
use super::result::{DetectionResult, ScreenedMap};
use super::settings::{DetectorSettings, FitMode};
use super::verifier::Verifier;
use super::{fit, peaks};
use crate::error::{Classify, Error, ErrorKind, Mismatch, Result, ensure};
use crate::geometry::{Bounds, GridShape, Pose, Volume};
use crate::map::{self, Grid, GridSelection, MapFormat, MapHeader, MapStream, Placement, ResampledMap, UnsupportedMap};
use crate::model::{Model, open_backend};
use crate::nn::{Backend, Device, Inference};
use crate::schema::count::CandidateCount;
use crate::template::TemplateSet;

/// The number of corrected copies of a grid that can exist beside it.
const CORRECTED_COPY_COUNT: u64 = 3;

/// The options of [`Detector::detect_file`] and [`Detector::detect_volume`] that apply to one map.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DetectOptions {
    /// The voxel size in Å, which overrides that of the header or the placement.
    pub voxel_size: Option<f64>,
    /// Density under this level counts as solvent.
    pub min_level: Option<f32>,
    /// The number of candidates to accept, regardless of their scores.
    pub count: Option<CandidateCount>,
    /// The score that a candidate must exceed, which overrides the model's threshold.
    pub threshold: Option<f32>,
}

/// Detects antibodies with one model on one device. Any number of threads may use it at once.
pub struct Detector {
    pub(super) model: Model,
    pub(super) family: &'static dyn DetectorFamily,
    backend: Box<dyn Backend>,
    templates: Arc<fit::FitTemplates>,
    pub(super) acceptance_rule: AcceptanceRule,
    pub(super) settings: DetectorSettings,
}

impl Detector {
    /// Creates a detector whose networks run on `device`.
    pub fn open(model: Model, device: Device, settings: DetectorSettings) -> Result<Detector> {
        let backend = open_backend(&model, device)?;
        Detector::new(model, backend, settings).with_verifier_device(device)
    }

    /// Moves the model's verifier, if it has one, to the GPUs that `device` names. Under [`Device::Auto`] it stays on
    /// the CPU.
    pub fn with_verifier_device(mut self, device: Device) -> Result<Detector> {
        if let (Device::Cuda(_), Some(verifier)) = (device, self.model.get_verifier()) {
            self.acceptance_rule.verifier = Some(Verifier::open(verifier, device)?);
        }
        Ok(self)
    }

    /// Creates a detector from a `backend` that was opened for the proposal network of `model`.
    pub fn new(model: Model, backend: Box<dyn Backend>, settings: DetectorSettings) -> Detector {
        let (family, acceptance_rule) = (get_family(model.family()), AcceptanceRule::new(&model));
        let templates = Arc::new(fit::FitTemplates::new(model.get_templates().clone()));
        Detector { model, family, backend, templates, acceptance_rule, settings }
    }

    /// Reads the MRC or CCP4 file at `path`, which may be compressed, and detects the antibodies in it.
    pub fn detect_file(&self, path: impl AsRef<Path>, options: &DetectOptions) -> Result<DetectionResult> {
        Ok(self.screen_file(path.as_ref(), options)?.result)
    }

    /// Like [`Detector::detect_file`], and also returns the corrected map.
    pub fn screen_file(&self, path: &Path, options: &DetectOptions) -> Result<ScreenedMap> {
        self.screen_resampled(map::read_map(path, self.get_map_options(options.voxel_size, None))?, options)
    }

    /// Detects the antibodies in `volume`, with the same result as for an MRC file of its values and `placement`.
    pub fn detect_volume(
        &self,
        volume: &Volume,
        placement: &Placement,
        options: &DetectOptions,
    ) -> Result<DetectionResult> {
        Ok(self.screen_values(volume.size, &volume.data, placement, options)?.result)
    }

    /// Like [`Detector::detect_volume`] for the borrowed fields of a [`Volume`], and also returns the corrected map.
    pub fn screen_values(
        &self,
        size: GridShape,
        values: &[f32],
        placement: &Placement,
        options: &DetectOptions,
    ) -> Result<ScreenedMap> {
        let voxel_count = size.iter().fold(1usize, |product, &length| product.saturating_mul(length));
        ensure!(
            values.len() == voxel_count,
            InvalidArgument,
            Mismatch::new("the length of volume.data", voxel_count, values.len())
        );
        ensure!(
            placement.voxel_size.iter().all(|length| length.is_finite() && *length > 0.0),
            InvalidArgument,
            Mismatch::new("placement.voxel_size", "positive lengths in Å", format!("{:?}", placement.voxel_size))
        );
        let mut writer = StreamWriter(MapStream::new(MapFormat::Mrc, self.get_map_options(options.voxel_size, None)));
        map::write_mrc_without_statistics(&mut writer, size, values, placement)
            .map_err(|error| error.downcast().unwrap_or_else(Error::from))?;
        self.screen_resampled(writer.0.finish()?, options)
    }

    fn screen_resampled(&self, resampled: ResampledMap, options: &DetectOptions) -> Result<ScreenedMap> {
        let prepared = self.prepare_map(resampled, options.min_level)?;
        let proposals = self.infer_proposals(&prepared)?;
        self.screen_map(prepared, proposals, options)
    }

    /// Returns the classes that the model detects, with their templates.
    pub fn get_templates(&self) -> &TemplateSet {
        self.model.get_templates()
    }

    /// Announces that about `map_count` more maps follow, so that [`Device::Auto`] can start its GPUs early.
    pub fn set_expected_map_count(&self, map_count: usize) {
        self.backend.set_expected_map_count(map_count);
    }

    /// Returns the device on which the next map will probably run. [`Proposals::get_device_name`] is the actual one.
    pub fn get_device_name(&self) -> String {
        self.backend.get_name()
    }

    /// Returns the options with which a map must be read for this detector.
    pub fn get_map_options(&self, voxel_size: Option<f64>, crop: Option<Bounds>) -> map::MapOptions {
        map::MapOptions { voxel_size, crop, grids: self.family.get_required_grids(), ..map::MapOptions::default() }
    }

    /// Returns an upper bound on the memory in bytes that the map with `header` needs, from reading to fitting.
    pub fn estimate_peak_bytes(&self, header: &MapHeader) -> u64 {
        let grid_size = header.get_grid_size().map(|length| (length as f64 * get_max_trial_scale(header)) as usize);
        let input_size = self.family.get_max_input_size(grid_size);
        let cell_count = input_size.iter().map(|&length| length.div_ceil(CELL_LENGTH_VOXELS) as u64).product::<u64>();
        let copy_bytes = CORRECTED_COPY_COUNT * 4 * grid_size.iter().product::<usize>() as u64;
        let detection_bytes = self.backend.estimate_host_bytes(input_size)
            + cell_count * peaks::BYTES_PER_CELL
            + fit::WORKING_BYTES
            + if self.family.supports_windows() { copy_bytes } else { 0 };
        header.get_grid_bytes() + header.estimate_stream_bytes().max(detection_bytes)
    }

    /// Normalises a map, replaces a fill value, smooths it if it is over-sharpened, and negates it if its contrast is
    /// inverted. Density under `min_level` counts as solvent. Fails with an [`UnsupportedMap`] if no density remains.
    pub fn prepare_map(&self, resampled: ResampledMap, min_level: Option<f32>) -> Result<PreparedMap> {
        let ResampledMap { header, lanczos: mut grid, trilinear } = resampled;
        let mut corrections = Corrections::default();
        if self.family.supports_windows() {
            corrections.is_artefact_removed = replace_fill_value(&mut grid.volume, header.get_kernel_radius());
        }
        let prepare = |grid, trilinear, corrections| {
            self.prepare_grids(grid, trilinear, Some(header.clone()), corrections, min_level)
        };
        // A `min_level` states that density is above it, and refers to the file's own values.
        let is_correctable = self.family.supports_windows() && min_level.is_none();
        if !is_correctable || reduce_sharpening(&mut grid.volume).classify_contrast() != Contrast::Negative {
            return prepare(grid, trilinear, corrections);
        }
        let uninverted = prepare(grid.clone(), None, corrections).ok().map(Box::new);
        negate_volume(&mut grid.volume);
        Ok(PreparedMap { uninverted, ..prepare(grid, None, Corrections { is_inverted: true, ..corrections })? })
    }

    /// Normalises a map that is already sampled at the networks' voxel size, without correcting it.
    pub fn prepare_grid(&self, grid: Grid) -> Result<PreparedMap> {
        let trilinear_grid = self.reads_trilinear_grid().then(|| grid.clone());
        self.prepare_grids(grid, trilinear_grid, None, Corrections::default(), None)
    }

    fn reads_trilinear_grid(&self) -> bool {
        self.family.get_required_grids() == GridSelection::LanczosAndTrilinear
    }

    fn prepare_grids(
        &self,
        mut grid: Grid,
        trilinear_grid: Option<Grid>,
        header: Option<MapHeader>,
        corrections: Corrections,
        min_level: Option<f32>,
    ) -> Result<PreparedMap> {
        let level = normalize::remove_solvent(&mut grid.volume.data, min_level);
        let scale =
            normalize::compute_intensity_scale(&grid.volume.data).ok_or(UnsupportedMap::NoDensityAbove(level))?;
        let require_grid = || {
            trilinear_grid
                .or_kind(ErrorKind::InvalidArgument, || "the map has no trilinear grid, which this model requires")
        };
        let mut trilinear_grid = self.reads_trilinear_grid().then(require_grid).transpose()?;
        let volume = &mut trilinear_grid.as_mut().unwrap_or(&mut grid).volume;
        let mut view = self.family.create_full_view(volume, min_level, Some(scale))?;
        if self.family.supports_windows() {
            view.windows = solvent_mask::find_windows(volume, view.scale);
        }
        let grid_to_map = header.as_ref().map_or(Pose::identity(), MapHeader::get_grid_to_map_transform);
        let family = self.model.family();
        Ok(PreparedMap {
            grid,
            scale,
            trilinear_grid,
            view,
            grid_to_map,
            header,
            family,
            templates: self.templates.clone(),
            corrections,
            uninverted: None,
        })
    }

    /// Runs the proposal network on each window of `prepared`.
    pub fn infer_proposals(&self, prepared: &PreparedMap) -> Result<Proposals> {
        let Inference { outputs, device } = self.backend.infer_batch(&prepared.iter_inputs().collect::<Vec<_>>())?;
        let is_finite = outputs.iter().flat_map(|output| &output.data).all(|value| value.is_finite());
        ensure!(is_finite, Detection, "the network's output overflowed; check the model");
        Ok(Proposals {
            family: self.family,
            full_window: prepared.view.full_window,
            outputs: prepared.view.windows.iter().copied().zip(outputs).collect(),
            device_name: device,
            grid_origin: prepared.get_network_grid().origin,
            grid_to_map: prepared.grid_to_map,
        })
    }

    /// Returns the unfitted candidates in the grid's frame, including weak peaks up to `min_count` candidates.
    pub fn decode_proposals(&self, proposals: &Proposals, min_count: usize) -> Vec<Candidate> {
        let (suppression, calibration) = (self.settings.suppression, self.model.calibration());
        let mut candidates = proposals.decode_candidates(&DecodeOptions { suppression, calibration, min_count });
        if let Some(kind) = self.get_templates().get_custom_kind() {
            candidates.iter_mut().for_each(|candidate| candidate.kind = kind);
        }
        candidates
    }

    /// Decodes, fits and ranks the candidates. Those that pass the acceptance rule come first, and each group is in
    /// descending order of score. With a `count`, the first `count` are accepted regardless of the rule.
    pub fn localize_candidates(
        &self,
        prepared: &PreparedMap,
        proposals: &Proposals,
        count: Option<usize>,
    ) -> Result<Vec<Candidate>> {
        // Two proposals can converge on one antibody in the fit, so twice the count is decoded.
        let min_count = count.unwrap_or(0).saturating_mul(if self.settings.fit == FitMode::On { 2 } else { 1 });
        let mut candidates = self.decode_proposals(proposals, min_count);
        if self.settings.fit == FitMode::On {
            candidates
                .par_iter_mut()
                .try_for_each(|candidate| self.acceptance_rule.evaluate_candidate(prepared, candidate))?;
            candidates.sort_by(|a, b| b.accepted.cmp(&a.accepted).then(b.score.total_cmp(&a.score)));
            candidates = suppress_nearby_candidates(candidates).collect();
        }
        for (rank, candidate) in candidates.iter_mut().enumerate() {
            candidate.accepted = count.map_or(candidate.accepted, |count| rank < count);
            candidate.pose = prepared.grid_to_map * candidate.pose;
        }
        Ok(candidates)
    }

    /// Returns the score that a candidate must exceed to pass the acceptance rule.
    pub fn get_score_threshold(&self) -> f32 {
        self.acceptance_rule.get_score_threshold(self.settings.fit)
    }
}

/// Passes the bytes of an MRC file to a map decoder as they are written.
struct StreamWriter(MapStream);

impl Write for StreamWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.header().is_some() {
            self.0.begin_body().map_err(io::Error::other)?;
        }
        self.0.push(bytes).map_err(io::Error::other)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
