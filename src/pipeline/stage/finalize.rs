//! The finalize stage: decodes and fits the candidates, converts them to rows, and writes the entry's files.

use rayon::prelude::*;

use super::attempt::Attempt;
use super::complex::save_structures;
use super::infer::InferredMap;
use super::load::LoadedMap;
use super::threshold::set_candidate_counts;
use crate::detect::{Candidate, DetectOptions, DetectionResult, PreparedMap, ScreenedMap};
use crate::error::{Error, ErrorKind, Result};
use crate::pipeline::context::PipelineContext;
use crate::pipeline::settings::Count;
use crate::schema::count::CandidateCount;
use crate::store::{self, EntryRecord, PictureRow};
use crate::truth::Truth;

/// Returns the entry's rows in all tables except `entries`. A failure to write a file ends the run.
pub fn finalize_entry(context: &PipelineContext, attempt: &mut Attempt, inferred: InferredMap) -> Result<EntryRecord> {
    let (PipelineContext { detector, files, .. }, Attempt { entry, row, .. }) = (context, attempt);
    let InferredMap { proposals, map } = inferred;
    let LoadedMap { prepared, truth, models, reservation } = map;
    let count = entry.count.or(context.settings.count.and_then(|count| match count {
        Count::Fixed(count) => Some(count),
        Count::Truth => truth.as_ref().map(|truth| CandidateCount::Total(truth.uncorrected.count_antibodies())),
    }));
    (row.count, row.min_level) = (count.map(|count| count.to_string()), entry.min_level.or(context.settings.min_level));
    let options = DetectOptions { count, threshold: context.settings.threshold, ..DetectOptions::default() };
    let mut fit_seconds = 0.0;
    let results = context.pool.install_timed(&mut fit_seconds, || {
        let ScreenedMap { result, prepared, proposals } = detector.screen_map(prepared, proposals, &options)?;
        record_result(row, &result);
        let truth = truth.map(|truth| truth.align_to_corrected_map(&prepared, row));
        let ranked = result.candidates.iter().zip(1..);
        let candidates: Vec<_> = ranked.map(|(candidate, rank)| create_row(candidate, rank, truth.as_ref())).collect();
        let pictures = render_pictures(&prepared, &result.candidates)?;
        let mut record = EntryRecord { candidates, pictures, ..EntryRecord::default() };
        let complex = models.add_complex(&prepared, truth.as_ref(), row, &mut record);
        Ok((record, complex, truth, proposals))
    });
    row.seconds.fit_seconds += fit_seconds;
    let (mut record, complex, truth, proposals) =
        results.map_err(|error: Error| error.confine_to_entry(ErrorKind::Detection))?;
    files.save_occupancy(&entry.id, &proposals)?;
    save_structures(files, &context.archive, entry, row, &record, complex.as_ref())?;

    set_candidate_counts(row, &record.candidates);
    if let Some(truth) = truth {
        row.excluded_copies = Some(truth.excluded_copies);
        (row.structure_status, row.overlay, record.truth) = (Some(truth.status), Some(truth.overlay), truth.antibodies);
    }
    drop((proposals, complex, reservation));
    Ok(record)
}

/// Sets the columns of the verdict, the corrections and the estimates.
fn record_result(row: &mut store::EntryRow, result: &DetectionResult) {
    (row.verdict, row.threshold) = (Some(result.verdict), Some(result.threshold));
    [row.verdict_reason, row.limitation] =
        [result.verdict_reason, result.limitation].map(|reason| Some(reason?.get_name().into()));
    (row.estimated_resolution, row.estimated_voxel_size) = (result.estimated_resolution, result.estimated_voxel_size);
    (row.wrong_hand, row.artefact_count) = (result.wrong_hand, Some(result.artefact_count));
    [row.inverted_contrast, row.wrong_voxel_size, row.artefact_removed] =
        [result.inverted_contrast, result.wrong_voxel_size, result.artefact_removed].map(Some);
    let (geometry, placement) = (&mut row.geometry, &result.placement);
    [geometry.voxel_x, geometry.voxel_y, geometry.voxel_z] = placement.voxel_size.map(Some);
    [geometry.origin_x, geometry.origin_y, geometry.origin_z] = [0, 1, 2].map(|axis| Some(placement.origin[axis]));
}

fn render_pictures(prepared: &PreparedMap, candidates: &[Candidate]) -> Result<Vec<PictureRow>> {
    let shown = candidates.par_iter().enumerate().filter(|(_, candidate)| candidate.accepted || candidate.is_near_miss);
    let pictures = shown.map(|(index, candidate)| (index as u32 + 1, prepared.render_thumbnail(candidate)));
    pictures.map(|(rank, picture)| PictureRow::new(rank, picture.width, &picture.pixels)).collect()
}

fn create_row(candidate: &Candidate, rank: u32, truth: Option<&Truth>) -> store::CandidateRow {
    let Candidate { kind, pose, score, occupancy, fit, accepted, .. } = *candidate;
    let [fit_0, fit_1, fit_2, fit_3] = fit.map_or([None; 4], |correlations| correlations.map(Some));
    let model_distance = truth.map(|truth| truth.compute_model_distance(pose.translation.vector.into()));
    let model_overlap = truth.map(|truth| truth.compute_model_overlap(kind, &pose));
    let forced = Some(candidate.is_forced());
    let detection = store::DetectionRow {
        rank,
        kind,
        pose,
        score,
        occupancy,
        fit_0,
        fit_1,
        fit_2,
        fit_3,
        model_distance,
        model_overlap,
        forced,
        antibody: Default::default(),
        estimated_voxel_size: candidate.estimated_voxel_size,
    };
    store::CandidateRow {
        detection,
        accepted,
        rejection: candidate.rejection.map(|rejection| rejection.get_name().into()),
        near_miss: Some(candidate.is_near_miss),
    }
}
