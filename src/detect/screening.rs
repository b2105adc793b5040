//! Searches a map and its plausible corrections, and selects the version with the most antibodies.

use rayon::prelude::*;

use super::candidate::Candidate;
use super::detector::{DetectOptions, Detector};
use super::family::Proposals;
use super::prepared::PreparedMap;
use super::resolution::{MAX_RELIABLE_RESOLUTION_ANGSTROM, MapQuality};
use super::result::{DetectionResult, ScreenedMap};
use super::verdict::{VerdictReason, decide_verdict};
use crate::error::Result;
use crate::numeric::statistics::select_rank;
use crate::schema::count::{CandidateCount, create_selector};

/// The largest number of versions with another contrast or fewer artefacts that are searched.
const MAX_VARIANT_COUNT: usize = 4;
/// The local resolution is estimated at candidates with a higher occupancy than this.
const MIN_BLURRED_CANDIDATE_OCCUPANCY: f32 = 0.2;
const MAX_BLURRED_CANDIDATE_COUNT: usize = 3;

/// One version of a map, with its candidates.
pub(super) struct Search {
    pub prepared: PreparedMap,
    pub proposals: Proposals,
    pub candidates: Vec<Candidate>,
    /// Whether the mirror image was examined.
    pub is_hand_checked: bool,
    /// Set if a version that was not selected, or a face of the box, may hide an antibody.
    pub limitation: Option<VerdictReason>,
}

impl Search {
    /// Iterates over the candidates that pass the acceptance rule.
    pub fn iter_passing(&self) -> impl Iterator<Item = &Candidate> {
        self.candidates.iter().filter(|candidate| candidate.rejection.is_none())
    }

    pub fn count_passing(&self) -> usize {
        self.iter_passing().count()
    }
}

impl Detector {
    /// Fits and judges the `proposals` of `prepared`, and searches each correction of the map that a cheap test
    /// suggests. Of `options`, only `count` and `threshold` apply here.
    pub fn screen_map(
        &self,
        mut prepared: PreparedMap,
        proposals: Proposals,
        options: &DetectOptions,
    ) -> Result<ScreenedMap> {
        options.count.map(|count| count.check_kinds(self.get_templates().iter_kinds())).transpose()?;
        let (uninverted, count) = (prepared.uninverted.take(), options.count.and_then(CandidateCount::get_total));
        let mut best = self.select_variant(self.localize_search(prepared, proposals, count)?, uninverted, count)?;
        if self.supports_probes() && best.count_passing() == 0 && self.has_truncated_candidate(&best)? {
            best.limitation.get_or_insert(VerdictReason::TruncatedCandidate);
        }
        if let Some(CandidateCount::ByKind(counts)) = &options.count {
            self.add_weak_candidates(&mut best, counts)?;
        }
        Ok(self.judge_search(best, options))
    }

    /// Runs the proposal network on `prepared`, and fits the candidates.
    pub(super) fn search_map(&self, prepared: PreparedMap, count: Option<usize>) -> Result<Search> {
        let proposals = self.infer_proposals(&prepared)?;
        self.localize_search(prepared, proposals, count)
    }

    fn localize_search(&self, prepared: PreparedMap, proposals: Proposals, count: Option<usize>) -> Result<Search> {
        let candidates = self.localize_candidates(&prepared, &proposals, count)?;
        Ok(Search { prepared, proposals, candidates, is_hand_checked: false, limitation: None })
    }

    pub(super) fn has_near_miss(&self, search: &Search) -> bool {
        search.candidates.iter().any(|candidate| self.has_near_miss_score(candidate.score))
    }

    /// Compares `first` with `uninverted`, and with each of them after the removal of successive artefacts.
    fn select_variant(
        &self,
        first: Search,
        uninverted: Option<Box<PreparedMap>>,
        count: Option<usize>,
    ) -> Result<Search> {
        let correct_search = |search| self.select_voxel_size(self.select_hand(search, count)?, count);
        let rank_search = |search: &Search| (search.count_passing(), self.has_near_miss(search));
        let without_artefact = self.family.supports_windows().then(|| first.prepared.remove_artefact()).flatten();
        let mut best = correct_search(first)?;
        // Each map comes with whether it wins a tie.
        let mut pending = Vec::from_iter(uninverted.filter(|_| best.count_passing() == 0).map(|map| (*map, false)));
        pending.extend(without_artefact);
        for _ in 0..MAX_VARIANT_COUNT {
            let Some((variant, wins_tie)) = pending.pop() else { break };
            pending.extend(variant.remove_artefact());
            let search = correct_search(self.search_map(variant, count)?)?;
            if (rank_search(&search), wins_tie) > (rank_search(&best), false) {
                best = search;
            }
        }
        Ok(best)
    }

    fn judge_search(&self, search: Search, options: &DetectOptions) -> ScreenedMap {
        let Search { prepared, proposals, mut candidates, is_hand_checked, limitation } = search;
        let quality = MapQuality::measure(&prepared);
        let limitation = quality.limitation.or(limitation).or_else(|| {
            let is_blurred = |candidate: &Candidate| {
                quality
                    .estimate_local_resolution(&prepared, prepared.get_grid_pose(candidate).translation.vector.into())
                    > MAX_RELIABLE_RESOLUTION_ANGSTROM
            };
            let is_examined = |candidate: &&Candidate| {
                candidate.rejection.is_some() && candidate.occupancy > MIN_BLURRED_CANDIDATE_OCCUPANCY
            };
            let mut examined = candidates.iter().filter(is_examined).take(MAX_BLURRED_CANDIDATE_COUNT);
            examined.any(is_blurred).then_some(VerdictReason::BlurredCandidate)
        });

        // A threshold applies last, so that applying it to stored candidates gives the same result.
        if let Some(threshold) = options.threshold {
            for candidate in &mut candidates {
                candidate.rejection = self.apply_threshold(candidate.rejection, candidate.score, threshold);
            }
            candidates
                .sort_by(|a, b| a.rejection.is_some().cmp(&b.rejection.is_some()).then(b.score.total_cmp(&a.score)));
        }
        let mut select = create_selector(options.count);
        candidates.iter_mut().for_each(|found| found.accepted = select(found.kind, found.rejection.is_none()));
        candidates.sort_by_key(|candidate| !candidate.accepted);
        let placement = prepared.get_placement();
        candidates.par_iter_mut().for_each(|candidate| {
            let is_passing = candidate.rejection.is_none();
            candidate.is_near_miss = !is_passing && self.is_near_miss(candidate.score, candidate.occupancy);
            if candidate.fit.is_some() && (is_passing || candidate.is_near_miss) {
                let scale = estimate_scale(&prepared, candidate);
                candidate.estimated_voxel_size = Some((scale * placement.voxel_size[0]) as f32);
            }
        });

        let iter_passing = || candidates.iter().filter(|candidate| candidate.rejection.is_none());
        let near_miss = candidates.iter().any(|candidate| candidate.is_near_miss).then_some(VerdictReason::NearMiss);
        let (verdict, verdict_reason) = decide_verdict(iter_passing().next().is_some(), near_miss, limitation);
        let corrections = prepared.corrections;
        let result = DetectionResult {
            verdict,
            verdict_reason,
            limitation,
            threshold: options.threshold.unwrap_or_else(|| self.get_score_threshold()),
            wrong_hand: (is_hand_checked || corrections.is_mirrored).then_some(corrections.is_mirrored),
            inverted_contrast: corrections.is_inverted,
            wrong_voxel_size: corrections.is_rescaled,
            artefact_removed: corrections.is_artefact_removed,
            artefact_count: corrections.artefact_count,
            placement,
            estimated_resolution: quality.resolution,
            estimated_voxel_size: combine_estimates(
                iter_passing().filter_map(|candidate| candidate.estimated_voxel_size),
            ),
            candidates,
        };
        ScreenedMap { result, prepared, proposals }
    }
}

/// Returns the factor by which the voxel size of `prepared` must be multiplied for `candidate` to fit best.
pub(super) fn estimate_scale(prepared: &PreparedMap, candidate: &Candidate) -> f64 {
    let pose = prepared.get_grid_pose(candidate);
    let region = prepared.create_fit_region(pose.translation.vector.into());
    region.estimate_magnification(candidate.kind, &pose).recip()
}

/// Returns the median of the candidates' `estimates`, or `None` if there are none.
pub fn combine_estimates(estimates: impl Iterator<Item = f32>) -> Option<f32> {
    let mut estimates: Vec<f32> = estimates.collect();
    let last = estimates.len().checked_sub(1)?;
    Some((select_rank(&mut estimates, last / 2) + select_rank(&mut estimates, last.div_ceil(2))) / 2.0)
}
