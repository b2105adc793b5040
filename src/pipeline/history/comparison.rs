//! Comparison of two sets of results, over the entries that both have screened.

use std::collections::{BTreeMap, BTreeSet};

use super::difference::{group_detections, is_found, list_differences};
use crate::error::{Classify, ErrorKind, Result};
use crate::pipeline::rescore::read_cases;
use crate::pipeline::settings::Settings;
use crate::report::{Comparison, ComparisonRow, ComparisonSide};
use crate::schema::rows::{DetectionRow, EntryStatus};
use crate::score::{ScoringCase, score_cases};
use crate::store::{MapIdentity, ResultStore, RunConfig, Snapshot};

struct ResultSet {
    config: RunConfig,
    label: String,
    /// The maps of the entries that have a result, by id.
    maps: BTreeMap<String, MapIdentity>,
    detections: BTreeMap<String, Vec<DetectionRow>>,
    cases: Vec<ScoringCase>,
}

/// Compares the results of two directories.
pub fn compare_directories(stores: [&ResultStore; 2]) -> Result<Comparison> {
    let [before, after] = stores.map(|store| read_present_results(store, None));
    Ok(compare_result_sets(before?, after?, |_, _| true))
}

/// Compares the superseded results of an earlier configuration with the results of the present one, for the entries
/// whose map has not been replaced in between. `setup_id` is as in [`ResultStore::read_superseded`].
pub fn compare_with_superseded(store: &ResultStore, setup_id: Option<&str>) -> Result<Comparison> {
    let before = store.read_superseded(setup_id, |config, snapshot| read_result_set(snapshot, config, None))?;
    let present_id = store.read_config()?.map(|config| config.id);
    Ok(compare_result_sets(before, read_present_results(store, present_id.as_deref())?, MapIdentity::is_same_map))
}

fn read_present_results(store: &ResultStore, setup_id: Option<&str>) -> Result<ResultSet> {
    let config = store.read_config()?.or_kind(ErrorKind::InvalidArgument, || "the directory has no results")?;
    let results = store.read_snapshot(|snapshot| read_result_set(snapshot, &config, setup_id))?;
    Ok(ResultSet { label: format!("{}, {}", store.get_root().display(), results.label), ..results })
}

/// Reads the results in `snapshot`, or only those of the configuration `setup_id`.
fn read_result_set(snapshot: &Snapshot, config: &RunConfig, setup_id: Option<&str>) -> Result<ResultSet> {
    let maps = snapshot.map_entries(|row| {
        let is_included = row.status == EntryStatus::Ok && setup_id.is_none_or(|id| id == row.setup);
        is_included.then(|| (row.id.clone(), MapIdentity::from_row(&row)))
    })?;
    Ok(ResultSet {
        config: config.clone(),
        label: format!("model {}, setup {}", config.model_name, config.id),
        maps: maps.into_iter().flatten().collect(),
        detections: group_detections(snapshot.read_details()?.into_iter().filter(is_found)),
        cases: read_cases(snapshot)?,
    })
}

fn compare_result_sets(
    mut before: ResultSet,
    after: ResultSet,
    is_comparable: impl Fn(&MapIdentity, &MapIdentity) -> bool,
) -> Comparison {
    if let Ok(differences) = before.config.list_differences::<Settings>(&after.config)
        && !differences.is_empty()
    {
        before.label += &format!(" (with {})", differences.join(" and with "));
    }
    let common_maps =
        before.maps.iter().filter(|&(id, map)| after.maps.get(id).is_some_and(|later| is_comparable(map, later)));
    let common_ids: BTreeSet<String> = common_maps.map(|(id, _)| id.clone()).collect();
    let mut rows = Vec::new();
    for id in &common_ids {
        let [earlier, later] = [&before, &after].map(|set| set.detections.get(id).map_or(&[][..], Vec::as_slice));
        rows.extend(list_differences(earlier, later).into_iter().map(|difference| {
            let [before, after] = difference.format_sides();
            ComparisonRow { id: id.clone(), change: difference.change, kind: difference.kind, before, after }
        }));
    }
    // Both sides are scored on the same entries, so that their metrics are comparable.
    let [ids_before, ids_after] =
        [&before, &after].map(|set| set.cases.iter().map(|case| case.id.clone()).collect::<BTreeSet<_>>());
    let scored_ids = &(&ids_before & &ids_after) & &common_ids;
    let sides = [before, after].map(|mut set| {
        set.cases.retain(|case| scored_ids.contains(&case.id));
        ComparisonSide {
            label: set.label,
            uncompared_count: set.maps.len() - common_ids.len(),
            detection_count: common_ids.iter().filter_map(|id| set.detections.get(id)).map(Vec::len).sum(),
            metrics: score_cases(&set.cases).1,
        }
    });
    Comparison { entry_count: common_ids.len(), sides, rows }
}
