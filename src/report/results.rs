//! The page of a results directory.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io::Write;

use serde_json::json;

use super::competition::{encode_competition, encode_epitopes};
use super::json::{EntryIndices, encode_columns, encode_json, encode_metrics, encode_object, round_value};
use super::page::write_page;
use super::pictures::{Gallery, Outcomes, PICTURES_PER_BLOCK, ThumbnailRanks, render_outline, select_thumbnails};
use crate::competition::EpitopeSet;
use crate::error::Result;
use crate::geometry::{Kind, Pose, compute_pose_error};
use crate::model::load_templates_or_bundled;
use crate::schema::file_names::{STRUCTURES_DIRECTORY, encode_file_stem};
use crate::schema::history::{ChangeType, select_latest_job};
use crate::schema::rows::{
    CandidateRow, EntryRow, EntryStatus, Keyed, MatchOutcome, MatchRow, StructureStatus, TrueAntibody,
};
use crate::schema::settings::RunConfig;
use crate::store::{ResultStore, Snapshot};
use crate::template::TemplateSet;

const SCRIPTS: [&str; 11] = [
    include_str!("assets/changes.js"),
    include_str!("assets/metrics.js"),
    include_str!("assets/entries.js"),
    include_str!("assets/curation.js"),
    include_str!("assets/epitopes.js"),
    include_str!("assets/heatmap.js"),
    include_str!("assets/competition.js"),
    include_str!("assets/details.js"),
    include_str!("assets/browser.js"),
    include_str!("assets/benchmark.js"),
    include_str!("assets/page.js"),
];
/// The CRC-32 of the sorted, comma-separated PDB ids of the paper's sorted test sets: Fabs, VHHs, and both.
const PAPER_SET_CRCS: [u32; 3] = [0x3a62_d7cf, 0xaee3_eb15, 0x88c6_3425];
/// The number of stems of an entry, `STEM`, `STEM~1` and so on, among which its script is searched.
const MAX_STEM_COUNT: usize = 8;

/// What a written report contains.
pub struct ReportSummary {
    /// The number of entries.
    pub entry_count: usize,
    /// The number of pictures that exceeded the size limit.
    pub omitted_picture_count: usize,
}

/// Writes the report of `store` to `out`, with at most `max_picture_bytes` of pictures.
pub fn write_results_page(store: &ResultStore, max_picture_bytes: u64, out: &mut impl Write) -> Result<ReportSummary> {
    let config = store.read_config()?;
    let root = std::path::absolute(store.get_root())?;
    let items = std::fs::read_dir(root.join(STRUCTURES_DIRECTORY)).into_iter().flatten().flatten();
    let file_names: HashSet<String> = items.filter_map(|item| item.file_name().into_string().ok()).collect();
    let templates = config.as_ref().map(|config| load_templates_or_bundled(&store.get_model_path(config)));
    let outlines: BTreeMap<Kind, String> = std::iter::once(TemplateSet::bundled())
        .chain(&templates)
        .flat_map(|set| set.iter_kinds().map(|kind| (kind, render_outline(set.get_template(kind)))))
        .collect();
    let min_identity = store.read_competition_identity()?;
    let (members, epitopes, entries, gallery) = store.read_snapshot(|snapshot| {
        let mut entries = snapshot.read_entries()?;
        entries.sort_unstable_by(|a, b| a.id.cmp(&b.id));
        let (candidates, truth, matches) =
            (snapshot.read_details::<CandidateRow>()?, snapshot.read_details()?, snapshot.read_matches()?);
        let shown: Vec<_> =
            candidates.iter().filter(|Keyed { row, .. }| row.accepted || row.near_miss == Some(true)).collect();
        let outcomes: Outcomes = matches.iter().filter_map(|row| Some(((&*row.id, row.rank?), row.outcome))).collect();
        let thumbnails = select_thumbnails(&shown, &outcomes);
        let gallery = Gallery::new(snapshot.read_details()?, &thumbnails, max_picture_bytes);
        let is_outdated = |entry: &&EntryRow| {
            entry.status == EntryStatus::Ok && config.as_ref().is_some_and(|config| config.id != entry.setup)
        };
        let about = json!({
            "directoryName": root.file_name().unwrap_or_default().to_string_lossy(),
            "config": config,
            "outdatedCount": entries.iter().filter(is_outdated).count(),
            "isPaperBenchmark": config.as_ref().is_some_and(|config| is_paper_benchmark(config, &entries)),
            "version": env!("CARGO_PKG_VERSION"),
            "written": chrono::Utc::now().timestamp(),
            "picturesPerBlock": PICTURES_PER_BLOCK,
            "outlines": outlines,
            "omittedPictureCount": gallery.omitted_count,
        });
        let indices = index_entries(&entries);
        let members = vec![
            ("about", encode_json(&about)?),
            ("entries", encode_entries(&entries, &truth, &file_names)?),
            ("candidates", encode_candidates(&shown, &outcomes, &thumbnails, &indices, &gallery)?),
            ("misses", encode_misses(&matches, &truth, &candidates, &indices)?),
            ("hits", encode_hits(&matches)?),
            ("metrics", encode_metrics(&snapshot.read_metrics()?)?),
            ("curation", encode_curation(snapshot, &indices)?),
            ("latestJob", encode_latest_job(snapshot)?),
        ];
        Ok((members, EpitopeSet::read(snapshot, min_identity)?, entries, gallery))
    })?;
    // The antibodies are compared outside the snapshot, which a concurrent run could otherwise invalidate at each attempt.
    let indices = index_entries(&entries);
    let json = encode_object(members.into_iter().chain([
        ("epitopes", encode_epitopes(&epitopes, &indices)?),
        ("competition", encode_competition(&epitopes, &indices)?),
    ]));

    write_page(&json, &SCRIPTS, out)?;
    // The pictures come last, so that the rest of the page is shown while they load.
    gallery.write_blocks(out)?;
    Ok(ReportSummary { entry_count: entries.len(), omitted_picture_count: gallery.omitted_count })
}

fn index_entries(entries: &[EntryRow]) -> EntryIndices<'_> {
    entries.iter().enumerate().map(|(index, entry)| (&*entry.id, index)).collect()
}

/// Returns whether `entries` are one of the paper's test sets, from EMDB's maps, and were screened by its protocol.
fn is_paper_benchmark(config: &RunConfig, entries: &[EntryRow]) -> bool {
    let settings: serde_json::Value = config.parse_settings().unwrap_or_default();
    let pdb_ids: BTreeSet<&str> =
        entries.iter().filter_map(|entry| entry.pdb_id.as_deref()).flat_map(|ids| ids.split(',')).collect();
    settings["crop_to_structure"] == true
        && settings["count"].is_null()
        && entries.iter().all(|entry| entry.emdb_id.is_some() && entry.setup == config.id)
        && PAPER_SET_CRCS.contains(&crc32fast::hash(Vec::from_iter(pdb_ids).join(",").as_bytes()))
}

fn round_centre(pose: &Pose) -> [f64; 3] {
    <[f64; 3]>::from(pose.translation).map(|x| (x * 10.0).round() / 10.0)
}

/// Encodes the detections and the near misses.
fn encode_candidates(
    shown: &[&Keyed<CandidateRow>],
    outcomes: &Outcomes,
    thumbnails: &ThumbnailRanks,
    indices: &EntryIndices,
    gallery: &Gallery,
) -> Result<String> {
    Ok(encode_columns!(candidate in shown => {
        entry: indices.get(&*candidate.id),
        rank: candidate.row.detection.rank,
        kind: candidate.row.detection.kind,
        isAccepted: candidate.row.accepted,
        isForced: candidate.row.detection.forced,
        rejection: &candidate.row.rejection,
        score: round_value(candidate.row.detection.score),
        centre: round_centre(&candidate.row.detection.pose),
        outcome: outcomes.get(&(&*candidate.id, candidate.row.detection.rank)).map(|outcome| outcome.name()),
        isThumbnail: thumbnails.get(&*candidate.id) == Some(&candidate.row.detection.rank),
        picture: gallery.get_index(&candidate.id, candidate.row.detection.rank),
    }))
}

/// Encodes each missed antibody with its nearest candidate.
fn encode_misses(
    matches: &[MatchRow],
    truth: &[Keyed<TrueAntibody>],
    candidates: &[Keyed<CandidateRow>],
    indices: &EntryIndices,
) -> Result<String> {
    let missed_rows = matches.iter().filter(|row| row.outcome == MatchOutcome::Missed);
    let missed_keys: HashSet<_> = missed_rows.map(|row| (&*row.id, row.truth)).collect();
    let candidates_by_id: HashMap<&str, _> =
        candidates.chunk_by(|a, b| a.id == b.id).map(|rows| (&*rows[0].id, rows)).collect();
    let mut misses = Vec::new();
    for antibody in truth.iter().filter(|antibody| missed_keys.contains(&(&*antibody.id, Some(antibody.row.number)))) {
        let rows = candidates_by_id.get(&*antibody.id).copied().unwrap_or_default().iter();
        let distances =
            rows.map(|Keyed { row, .. }| (compute_pose_error(&row.detection.pose, &antibody.row.pose).0, row));
        let nearest = distances.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(distance, row)| {
            let (distance, score) = (round_value(distance), round_value(row.detection.score));
            json!({"distance": distance, "kind": row.detection.kind, "score": score, "rejection": row.rejection})
        });
        misses.push((antibody, nearest));
    }
    Ok(encode_columns!(miss in misses => {
        entry: indices.get(&*miss.0.id),
        kind: miss.0.row.kind,
        structure: &miss.0.row.structure,
        chains: std::iter::once(&miss.0.row.heavy).chain(&miss.0.row.light).collect::<Vec<_>>(),
        centre: round_centre(&miss.0.row.pose),
        nearest: &miss.1,
    }))
}

fn encode_hits(matches: &[MatchRow]) -> Result<String> {
    let hits: Vec<_> = matches.iter().filter(|row| row.outcome == MatchOutcome::Hit).collect();
    Ok(encode_columns!(row in hits => {
        kind: row.true_kind,
        distance: row.distance.map(round_value),
        pError: row.p_error.map(round_value),
        thetaError: row.theta_error.map(round_value),
    }))
}

fn encode_curation(snapshot: &Snapshot, indices: &EntryIndices) -> Result<String> {
    let rows = snapshot.read_curation()?;
    Ok(encode_columns!(row in rows => {
        entry: indices.get(&*row.id),
        rank: row.rank,
        kind: row.kind,
        centre: round_centre(&row.pose),
        verdict: row.verdict.map(|verdict| verdict.name()),
        note: &row.note,
    }))
}

/// Encodes the changes since the latest job started. New entries are only counted.
fn encode_latest_job(snapshot: &Snapshot) -> Result<String> {
    let runs = snapshot.read_runs()?;
    let job = select_latest_job(runs.iter());
    let Some(first_run) = job.last() else { return Ok("null".to_owned()) };
    let recent_changes = snapshot.read_changes()?.into_iter().filter(|row| row.changed_at >= first_run.started_at);
    let (new_entries, changes): (Vec<_>, Vec<_>) = recent_changes.partition(|row| row.change == ChangeType::NewEntry);
    let changes = encode_columns!(row in changes => {
        id: &row.id,
        change: row.change.name(),
        trigger: row.trigger.map(|trigger| trigger.name()),
        kind: row.kind,
        before: &row.before,
        after: &row.after,
    });
    let about = json!({
        "command": first_run.command.name(),
        "started": first_run.started_at.timestamp(),
        "isFirst": job.len() == runs.len(),
        "isFinished": job.iter().all(|run| run.finished_at.is_some()),
        "error": job.iter().find_map(|run| run.error.as_ref()),
        "newEntryCount": new_entries.len(),
    });
    Ok(encode_object([("about", encode_json(&about)?), ("changes", changes)]))
}

/// Returns the name of the entry's ChimeraX script among `file_names`.
fn find_script_name<'a>(entry: &EntryRow, file_names: &'a HashSet<String>) -> Option<&'a String> {
    if [entry.n_fv, entry.n_vhh, entry.n_custom, entry.n_forced].iter().all(|&count| count <= Some(0)) {
        return None;
    }
    let stem = encode_file_stem(&entry.id);
    let mut numbered_names = (1..MAX_STEM_COUNT).rev().map(|number| format!("{stem}~{number}.cxc"));
    numbered_names.find_map(|name| file_names.get(&name)).or_else(|| file_names.get(&format!("{stem}.cxc")))
}

fn encode_entries(entries: &[EntryRow], truth: &[Keyed<TrueAntibody>], file_names: &HashSet<String>) -> Result<String> {
    let mut truth_counts: HashMap<&str, usize> = HashMap::new();
    truth.iter().for_each(|antibody| *truth_counts.entry(&antibody.id).or_default() += 1);
    let has_truth = |entry: &EntryRow| entry.structure_status == Some(StructureStatus::Ok);
    let get_seconds = |entry: &EntryRow| {
        let seconds = &entry.seconds;
        [seconds.fetch_seconds, seconds.prepare_seconds, seconds.infer_seconds, seconds.fit_seconds].map(round_value)
    };
    Ok(encode_columns!(entry in entries => {
        id: &entry.id,
        status: entry.status.name(),
        error: &entry.error,
        cause: &entry.cause,
        warning: &entry.warning,
        retryError: &entry.retry.retry_error,
        map: Some(&entry.map).filter(|map| **map != entry.id),
        emdb: &entry.emdb_id,
        pdb: &entry.pdb_id,
        title: entry.metadata.title.as_ref().or_else(|| Some(entry.extra.iter().find(|(key, _)| is_title(key))?.1)),
        method: &entry.metadata.method,
        released: entry.metadata.released,
        resolution: entry.resolution,
        fv: entry.n_fv,
        vhh: entry.n_vhh,
        custom: entry.n_custom,
        wrongHand: entry.wrong_hand,
        verdict: entry.verdict.map(|verdict| verdict.name()),
        verdictReason: &entry.verdict_reason,
        estimatedResolution: entry.estimated_resolution.map(round_value),
        script: find_script_name(entry, file_names),
        modelled: has_truth(entry).then(|| truth_counts.get(&*entry.id).copied().unwrap_or(0)),
        structureStatus: entry.structure_status.filter(|_| !has_truth(entry)).map(StructureStatus::name),
        structureError: &entry.structure_error,
        box: entry.geometry.box_x.map(|x| (x, entry.geometry.box_y, entry.geometry.box_z)),
        voxel: entry.geometry.voxel_x.map(round_value),
        seconds: get_seconds(entry),
        finished: entry.finished_at.timestamp(),
        extra: entry.extra.iter().filter(|(key, _)| !is_title(key)).collect::<Vec<_>>(),
    }))
}

fn is_title(column: &str) -> bool {
    column.eq_ignore_ascii_case("title")
}
