//! Aggregation of matches over entries, for each protocol and setting.

use std::collections::{BTreeMap, BTreeSet};

use super::outcomes::{Prediction, build_match_rows};
use crate::geometry::Kind;
use crate::schema::rows::{
    MatchOutcome, MatchRow, MetricRow, PredictionSetting, Protocol, StructureStatus, TrueAntibody,
};

/// The lower edges of the resolution bins, in Å. The last bin has no upper edge.
const RESOLUTION_BIN_EDGES: [f64; 8] = [0.0, 3.0, 3.5, 4.0, 5.0, 6.0, 8.0, 10.0];
/// The largest number of predictions per entry for which recall is reported.
const MAX_TOP_COUNT: u32 = 10;
/// The CrAI paper excludes systems with this many antibodies or more.
const PAPER_ANTIBODY_LIMIT: usize = 10;
/// The paper also excludes the first of these from its sorted test sets, and the others from its random ones. None is
/// in a test set of the other split, so one list serves both.
const PAPER_EXCLUDED_IDS: [&str; 7] = ["7yc5", "7pij", "7sk5", "7wpd", "7xod", "7zlj", "8hik"];

/// A screened entry that has a structure.
#[derive(Clone, Debug)]
pub struct ScoringCase {
    /// The entry's id.
    pub id: String,
    /// The PDB ids, separated by commas.
    pub pdb_id: Option<String>,
    /// The reported resolution, in Å.
    pub resolution: Option<f64>,
    /// Whether the structure overlays the map.
    pub status: StructureStatus,
    /// The true antibodies.
    pub truth: Vec<TrueAntibody>,
    /// The candidates, in rank order.
    pub candidates: Vec<Prediction>,
}

/// Returns the rows of the `matches` and `metrics` tables for `cases`.
pub fn score_cases(cases: &[ScoringCase]) -> (Vec<MatchRow>, Vec<MetricRow>) {
    let (mut rows, mut table) = (Vec::new(), MetricTable::default());
    let kinds: Vec<Option<Kind>> = std::iter::once(None).chain(list_kinds(cases).into_iter().map(Some)).collect();
    for case in cases {
        if case.status == StructureStatus::Ok {
            let truth: Vec<_> = case.truth.iter().collect();
            let case_rows = table.add_system(case, Protocol::All, &truth, &kinds);
            rows.extend(case_rows.into_iter().map(|row| MatchRow { id: case.id.clone(), ..row }));
        }
        // An entry in both of the paper's databases is two systems, each with only the antibodies of its kind.
        for kind in Kind::ALL {
            let listed: Vec<_> =
                case.truth.iter().filter(|antibody| antibody.listed && antibody.kind == kind).collect();
            if (1..PAPER_ANTIBODY_LIMIT).contains(&listed.len()) && !is_excluded(case) {
                table.add_system(case, Protocol::Paper, &listed, &[Some(kind)]);
            }
        }
    }
    (rows, table.0.into_iter().map(|(key, accumulator)| accumulator.into_metric(key)).collect())
}

/// Returns the kinds that occur in `cases`, or both antibody kinds if no custom class occurs.
fn list_kinds(cases: &[ScoringCase]) -> BTreeSet<Kind> {
    let true_kinds = cases.iter().flat_map(|case| &case.truth).map(|antibody| antibody.kind);
    let predicted_kinds = cases.iter().flat_map(|case| &case.candidates).map(|prediction| prediction.kind);
    let kinds: BTreeSet<Kind> = true_kinds.chain(predicted_kinds).collect();
    if kinds.iter().all(|kind| kind.is_antibody()) { Kind::ALL.into() } else { kinds }
}

fn is_excluded(case: &ScoringCase) -> bool {
    let is_excluded_id = |id: &str| PAPER_EXCLUDED_IDS.contains(&id.to_lowercase().trim_start_matches("pdb_0000"));
    case.pdb_id.iter().flat_map(|ids| ids.split(',')).any(is_excluded_id)
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct MetricKey {
    protocol: Protocol,
    setting: PredictionSetting,
    /// An index into [`RESOLUTION_BIN_EDGES`].
    bin: Option<usize>,
    kind: Option<Kind>,
    kept: Option<u32>,
}

#[derive(Default)]
struct MetricTable(BTreeMap<MetricKey, MetricAccumulator>);

impl MetricTable {
    /// Adds one system under every setting, and returns the match rows of its accepted detections.
    fn add_system(
        &mut self,
        case: &ScoringCase,
        protocol: Protocol,
        truth: &[&TrueAntibody],
        kinds: &[Option<Kind>],
    ) -> Vec<MatchRow> {
        let bin = case.resolution.and_then(|value| RESOLUTION_BIN_EDGES.iter().rposition(|&edge| value > edge));
        let mut accumulate = |setting: PredictionSetting, kept: Option<u32>, predictions: &[&Prediction]| {
            let rows = build_match_rows(protocol, predictions, truth);
            for &kind in kinds {
                // The paper ignores the predicted kind, so every false positive counts against the system's kind.
                let is_relevant = |row: &&MatchRow| {
                    kind.is_none() || protocol == Protocol::Paper || row.true_kind.or(row.kind) == kind
                };
                for bin in std::iter::once(None).chain(bin.filter(|_| kept.is_none()).map(Some)) {
                    let accumulator = self.0.entry(MetricKey { protocol, setting, bin, kind, kept }).or_default();
                    accumulator.add_rows(rows.iter().filter(is_relevant), truth.is_empty());
                }
            }
            rows
        };
        let all: Vec<_> = case.candidates.iter().collect();
        // The true count covers only modelled antibodies, so an unmodelled copy must not displace a modelled one.
        let is_discovery = |prediction: &Prediction| prediction.accepted && prediction.is_outside_model();
        let ranked: Vec<_> =
            all.iter().copied().filter(|prediction| protocol == Protocol::Paper || !is_discovery(prediction)).collect();
        let take_best = |n: usize| &ranked[..n.min(ranked.len())];
        // These settings use the true count, so they are meaningless for an antibody-free map.
        if !truth.is_empty() {
            accumulate(PredictionSetting::Num, None, take_best(truth.len()));
            (1..=MAX_TOP_COUNT)
                .for_each(|kept| drop(accumulate(PredictionSetting::Top, Some(kept), take_best(kept as usize))));
        }
        accumulate(
            PredictionSetting::Thresh,
            None,
            &all.iter().copied().filter(|candidate| candidate.accepted).collect::<Vec<_>>(),
        )
    }
}

#[derive(Default)]
struct Mean {
    sum: f64,
    count: u32,
}

impl Mean {
    fn add(&mut self, value: Option<f64>) {
        self.sum += value.unwrap_or(0.0);
        self.count += u32::from(value.is_some());
    }

    fn get_value(&self) -> Option<f64> {
        (self.count > 0).then(|| self.sum / f64::from(self.count))
    }
}

/// Row counts, indexed by [`MatchOutcome`].
#[derive(Default)]
struct OutcomeCounts([u32; 4]);

impl OutcomeCounts {
    fn get_count(&self, outcome: MatchOutcome) -> u32 {
        self.0[outcome as usize]
    }

    /// Returns hits / (hits + `error_count`).
    fn compute_hit_fraction(&self, error_count: f64) -> Option<f64> {
        let hits = f64::from(self.get_count(MatchOutcome::Hit));
        (hits + error_count > 0.0).then(|| hits / (hits + error_count))
    }

    fn compute_f1(&self) -> Option<f64> {
        self.compute_hit_fraction(
            f64::from(self.get_count(MatchOutcome::Missed) + self.get_count(MatchOutcome::False)) / 2.0,
        )
    }
}

#[derive(Default)]
struct MetricAccumulator {
    counts: OutcomeCounts,
    f1_sys: Mean,
    right_kind: Mean,
    /// The mean distance, RMSD, angle, p error and θ error.
    errors: [Mean; 5],
    clean: Mean,
}

impl MetricAccumulator {
    fn add_rows<'a>(&mut self, rows: impl Iterator<Item = &'a MatchRow>, antibody_free: bool) {
        let mut system_counts = OutcomeCounts::default();
        for row in rows {
            system_counts.0[row.outcome as usize] += 1;
            self.counts.0[row.outcome as usize] += 1;
            self.right_kind.add(row.kind.zip(row.true_kind).map(|(predicted, truth)| f64::from(predicted == truth)));
            let errors = [row.distance, row.rmsd, row.angle, row.p_error, row.theta_error];
            self.errors.iter_mut().zip(errors).for_each(|(mean, error)| mean.add(error));
        }
        self.f1_sys.add(system_counts.compute_f1().filter(|_| {
            system_counts.get_count(MatchOutcome::Hit) + system_counts.get_count(MatchOutcome::Missed) > 0
        }));
        self.clean.add(antibody_free.then(|| f64::from(system_counts.0 == [0; 4])));
    }

    fn into_metric(self, key: MetricKey) -> MetricRow {
        let [distance, rmsd, angle, p_error, theta_error] = self.errors.map(|mean| mean.get_value());
        let counts = self.counts;
        MetricRow {
            protocol: key.protocol,
            setting: key.setting,
            kind: key.kind,
            resolution_min: key.bin.map(|bin| RESOLUTION_BIN_EDGES[bin]),
            resolution_max: key.bin.and_then(|bin| RESOLUTION_BIN_EDGES.get(bin + 1).copied()),
            kept: key.kept,
            systems: self.f1_sys.count,
            hits: counts.get_count(MatchOutcome::Hit),
            missed: counts.get_count(MatchOutcome::Missed),
            false_alarms: counts.get_count(MatchOutcome::False),
            unmodelled: counts.get_count(MatchOutcome::Unmodelled),
            precision: counts.compute_hit_fraction(counts.get_count(MatchOutcome::False).into()),
            recall: counts.compute_hit_fraction(counts.get_count(MatchOutcome::Missed).into()),
            f1_ab: counts.compute_f1(),
            f1_sys: self.f1_sys.get_value(),
            right_kind: self.right_kind.get_value(),
            distance,
            rmsd,
            angle,
            p_error,
            theta_error,
            antibody_free: self.clean.count,
            clean: self.clean.get_value(),
        }
    }
}
