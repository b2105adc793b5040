//! Detects a map of the wrong hand, in which the proposal network responds weakly and no template fits.

use super::candidate::{Candidate, Rejection};
use super::detector::Detector;
use super::family::Proposals;
use super::prepared::PreparedMap;
use super::probe::ProbeCorrection;
use super::screening::Search;
use super::verdict::VerdictReason;
use crate::error::Result;

impl Detector {
    /// Returns `search`, or the search of its mirror image if that has more antibodies.
    pub(super) fn select_hand(&self, mut search: Search, count: Option<usize>) -> Result<Search> {
        let is_mirror_image = |candidate: &Candidate| candidate.rejection == Some(Rejection::WrongHand);
        if !self.supports_probes() || (search.count_passing() > 0 && !search.candidates.iter().any(is_mirror_image)) {
            return Ok(search);
        }
        search.is_hand_checked = true;
        let is_promising = |candidate: &Candidate| self.has_near_miss_score(candidate.score);
        let is_suspect = self.has_mirrored_candidate(&search.prepared, &search.proposals, is_promising)?;
        let Some(flipped) = is_suspect.then(|| search.prepared.flip_z()).flatten() else { return Ok(search) };
        let mirrored = self.search_map(flipped, count)?;
        if mirrored.count_passing() > search.count_passing() {
            return Ok(Search { is_hand_checked: true, ..mirrored });
        }
        if search.count_passing() == 0 && self.has_near_miss(&mirrored) {
            search.limitation = Some(VerdictReason::UnknownHand);
        }
        Ok(search)
    }

    /// Returns whether the mirror image of the map contains an antibody. `candidates` are those of the map itself.
    ///
    /// Returns `None` if the check does not run: a candidate passes the acceptance rule, the fit is off, or the
    /// network cannot run on a window.
    pub fn check_wrong_hand(
        &self,
        prepared: &PreparedMap,
        proposals: &Proposals,
        candidates: &[Candidate],
    ) -> Result<Option<bool>> {
        if !self.supports_probes() || candidates.iter().any(|candidate| candidate.rejection.is_none()) {
            return Ok(None);
        }
        self.has_mirrored_candidate(prepared, proposals, |candidate| candidate.accepted).map(Some)
    }

    /// Returns whether the mirror image of one of the highest peaks gives a candidate that satisfies `predicate`.
    fn has_mirrored_candidate(
        &self,
        prepared: &PreparedMap,
        proposals: &Proposals,
        predicate: impl Fn(&Candidate) -> bool,
    ) -> Result<bool> {
        let correction = ProbeCorrection { is_mirrored: true, magnification: 1.0 };
        for peak in self.select_probed_peaks(proposals) {
            if self
                .probe_peak(prepared, peak.get_centre(), correction)?
                .is_some_and(|probe| predicate(&probe.candidate))
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
