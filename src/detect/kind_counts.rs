//! Supplies enough candidates for a count of each kind.

use super::detector::Detector;
use super::screening::Search;
use crate::error::Result;
use crate::schema::count::KindCounts;

/// Each round at least doubles the number of decoded peaks.
const MAX_ROUND_COUNT: usize = 4;

impl Detector {
    /// Decodes and fits weaker peaks until `search` has `counts` candidates of each kind, or the map has no more.
    pub(super) fn add_weak_candidates(&self, search: &mut Search, counts: &KindCounts) -> Result<()> {
        let mut requested_count = 0;
        for _ in 0..MAX_ROUND_COUNT {
            let count_found = |kind| search.candidates.iter().filter(|candidate| candidate.kind == kind).count();
            let missing_count: usize = counts.iter().map(|(kind, count)| count.saturating_sub(count_found(kind))).sum();
            if missing_count == 0 {
                break;
            }
            requested_count = (search.candidates.len() + missing_count).max(2 * requested_count);
            search.candidates = self.localize_candidates(&search.prepared, &search.proposals, Some(requested_count))?;
        }
        Ok(())
    }
}
