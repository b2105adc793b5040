//! Finds the true voxel size of a map whose header has exactly 1 Å, the default of many programs.
//!
//! The proposal network tolerates twice the scale error that the fit and the verifier do. It therefore runs at a few
//! widely spaced sizes, and only its peaks are probed at finer steps.

use super::candidate::Candidate;
use super::detector::Detector;
use super::family::Proposals;
use super::prepared::PreparedMap;
use super::probe::ProbeCorrection;
use super::resolution::{MAX_RELIABLE_RESOLUTION_ANGSTROM, MapQuality};
use super::screening::{Search, combine_estimates, estimate_scale};
use super::verdict::VerdictReason;
use crate::error::Result;
use crate::geometry::Point;
use crate::numeric::statistics::logit;

/// The voxel sizes in Å at which the proposal network runs besides 1 Å, most common first. Each covers ±15%.
const TRIAL_VOXEL_SIZES: [f64; 5] = [0.76, 1.31, 0.58, 1.72, LARGEST_TRIAL_VOXEL_SIZE];
const LARGEST_TRIAL_VOXEL_SIZE: f64 = 2.26;
/// The magnifications at which a peak is probed. Each covers ±5%.
const PROBE_MAGNIFICATIONS: [f64; 3] = [1.0, 1.1, 0.91];
/// If a size up to this cannot be tried, the map cannot be negative. Larger ones are implausible for such a large map.
const MAX_COMMON_VOXEL_SIZE: f64 = 2.0;
/// A size is not tried if the map's resolution would then be worse than this.
const MAX_TRIAL_RESOLUTION_ANGSTROM: f64 = 22.0;
/// Each trial is another chance of a false detection, so its score must have this multiple of a threshold's odds.
const TRIAL_ODDS_FACTOR: f32 = 10.0;
/// No further size is tried after a convincing detection whose fit has a higher quality than this.
const CONCLUSIVE_FIT_QUALITY: f32 = 1.2;
/// A map with a detection at 1 Å is corrected only if the fits indicate a larger relative error than this.
const MIN_CORRECTED_ERROR: f64 = 0.05;

/// A voxel size in Å, with the candidate that indicates it.
struct SizeEstimate {
    voxel_size: f64,
    candidate: Candidate,
}

impl Detector {
    /// Returns `original`, or the search of its map at a voxel size at which antibodies fit better.
    pub(super) fn select_voxel_size(&self, mut original: Search, count: Option<usize>) -> Result<Search> {
        let has_default_size = original.prepared.header.as_ref().is_some_and(|header| header.has_default_voxel_size);
        if !self.supports_probes() || !has_default_size {
            return Ok(original);
        }
        let estimates = original.iter_passing().map(|candidate| estimate_scale(&original.prepared, candidate) as f32);
        if combine_estimates(estimates).is_some_and(|size| (f64::from(size) - 1.0).abs() <= MIN_CORRECTED_ERROR) {
            return Ok(original);
        }
        let Some(resolution) = MapQuality::measure(&original.prepared).resolution else { return Ok(original) };
        let (estimates, has_untried_size) = self.collect_size_estimates(&original, resolution.into())?;
        let convincing = estimates.iter().filter(|estimate| self.is_convincing(&estimate.candidate));
        let best = convincing.max_by(|a, b| get_fit_quality(&a.candidate).total_cmp(&get_fit_quality(&b.candidate)));
        let rescaled = best.and_then(|best| original.prepared.rescale((best.voxel_size * 1000.0).round() / 1000.0));
        if let Some(rescaled) = rescaled {
            let corrected = self.select_hand(self.search_map(rescaled, count)?, count)?;
            if get_best_fit_quality(&corrected) > get_best_fit_quality(&original) {
                return Ok(corrected);
            }
        }

        let near_miss_threshold = self.acceptance_rule.get_near_miss_threshold(self.settings.fit);
        let is_near_miss = |estimate: &SizeEstimate| {
            estimate.candidate.rejection.is_none() || exceeds_in_trial(estimate.candidate.score, near_miss_threshold)
        };
        let may_be_blurred = LARGEST_TRIAL_VOXEL_SIZE * f64::from(resolution) > MAX_RELIABLE_RESOLUTION_ANGSTROM.into();
        if original.count_passing() == 0 && (has_untried_size || may_be_blurred || estimates.iter().any(is_near_miss)) {
            original.limitation = Some(VerdictReason::UnknownVoxelSize);
        }
        Ok(original)
    }

    fn is_convincing(&self, candidate: &Candidate) -> bool {
        candidate.rejection.is_none() && exceeds_in_trial(candidate.score, self.get_score_threshold())
    }

    /// Returns the estimates of all trials, and whether a common size had too large a grid. `resolution` is at 1 Å.
    fn collect_size_estimates(&self, original: &Search, resolution: f64) -> Result<(Vec<SizeEstimate>, bool)> {
        let mut estimates = self.probe_sizes(&original.prepared, &original.proposals)?;
        let mut has_untried_size = false;
        for size in TRIAL_VOXEL_SIZES.into_iter().filter(|size| size * resolution < MAX_TRIAL_RESOLUTION_ANGSTROM) {
            if estimates.iter().any(|estimate| self.is_conclusive(estimate)) {
                break;
            }
            match original.prepared.rescale(size) {
                Some(trial) => estimates.extend(self.probe_sizes(&trial, &self.infer_proposals(&trial)?)?),
                None => has_untried_size |= size < MAX_COMMON_VOXEL_SIZE,
            }
        }
        Ok((estimates, has_untried_size))
    }

    fn is_conclusive(&self, SizeEstimate { candidate, .. }: &SizeEstimate) -> bool {
        self.is_convincing(candidate) && get_fit_quality(candidate) > CONCLUSIVE_FIT_QUALITY
    }

    /// Probes the highest peaks of one `trial` in both hands, until an estimate is conclusive.
    fn probe_sizes(&self, trial: &PreparedMap, proposals: &Proposals) -> Result<Vec<SizeEstimate>> {
        let mut estimates = Vec::new();
        for peak in self.select_probed_peaks(proposals) {
            for is_mirrored in [false, true] {
                estimates.extend(self.estimate_peak_size(trial, peak.get_centre(), is_mirrored)?);
                if estimates.last().is_some_and(|estimate| self.is_conclusive(estimate)) {
                    return Ok(estimates);
                }
            }
        }
        Ok(estimates)
    }

    /// Returns the voxel size that the peak at `centre` indicates, if it has a near miss or better at some size.
    fn estimate_peak_size(
        &self,
        trial: &PreparedMap,
        centre: Point,
        is_mirrored: bool,
    ) -> Result<Option<SizeEstimate>> {
        let probe_at = |magnification| self.probe_peak(trial, centre, ProbeCorrection { is_mirrored, magnification });
        let mut promising = Vec::new();
        for magnification in PROBE_MAGNIFICATIONS {
            match probe_at(magnification)? {
                Some(probe) if self.has_near_miss_score(probe.candidate.score) => {
                    promising.push((magnification, probe))
                }
                // The proposal network would respond at the trial's own size.
                None if magnification == 1.0 => break,
                _ => {}
            }
        }
        let best = promising
            .into_iter()
            .max_by(|(_, a), (_, b)| get_fit_quality(&a.candidate).total_cmp(&get_fit_quality(&b.candidate)));
        let Some((mut magnification, mut probe)) = best else { return Ok(None) };
        magnification *= estimate_scale(&probe.cube, &probe.candidate);
        if let Some(refined) =
            probe_at(magnification)?.filter(|refined| self.has_near_miss_score(refined.candidate.score))
        {
            magnification *= estimate_scale(&refined.cube, &refined.candidate);
            probe = refined;
        }
        let voxel_size = magnification * trial.get_placement().voxel_size[0];
        Ok(Some(SizeEstimate { voxel_size, candidate: probe.candidate }))
    }
}

fn exceeds_in_trial(score: f32, threshold: f32) -> bool {
    logit(score) > logit(threshold) + TRIAL_ODDS_FACTOR.ln()
}

/// Returns the sum of the two middle correlations.
fn get_fit_quality(candidate: &Candidate) -> f32 {
    candidate.fit.map_or(f32::MIN, |correlations| correlations[1] + correlations[2])
}

fn get_best_fit_quality(search: &Search) -> f32 {
    search.iter_passing().map(get_fit_quality).fold(f32::MIN, f32::max)
}
