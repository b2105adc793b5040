//! Synthetic results.

use std::collections::BTreeMap;
use std::path::Path;

use chrono::{DateTime, Duration, NaiveDate, Utc};
use crai_batch::geometry::{Kind, create_pose};
use crai_batch::schema::rows::{
    MatchOutcome, MatchRow, MetricRow, PredictionSetting, Protocol, StructureStatus, TrueAntibody,
};
use crai_batch::store::*;

/// Text that would be executed, or would end the page's data, if it were not escaped.
pub const HTML_INJECTION_TEXT: &str =
    "</script><script>document.title='hacked'</script><img src=x onerror=\"document.title='hacked'\"><!--";

pub fn open_store(root: &Path) -> (ResultStore, ResultWriter) {
    let store = ResultStore::open(root).unwrap();
    let setup = RunConfig::new("sample", "0123", &BTreeMap::from([("min_level".to_owned(), 0.25)])).unwrap();
    let writer = store.create_writer::<BTreeMap<String, f64>>(&setup, &[], ConflictPolicy::Refuse).unwrap();
    (store, writer)
}

/// Returns the record of a screened map, in which candidates with a score above 0.5 are accepted.
pub fn create_screened_record(id: &str, resolution: f64, candidates: &[(Kind, f32)]) -> EntryRecord {
    let create_candidate = |(rank, &(kind, score)): (u32, &(Kind, f32))| CandidateRow {
        detection: DetectionRow {
            rank,
            kind,
            pose: create_pose([10.0 * f64::from(rank), 20.0, 30.0], [0.1, 0.7, -0.5, 0.5]),
            score,
            occupancy: 0.75,
            fit_0: Some(0.5),
            fit_1: Some(0.625),
            fit_2: Some(0.375),
            fit_3: Some(0.25),
            model_distance: None,
            model_overlap: None,
            forced: None,
            antibody: Default::default(),
            estimated_voxel_size: None,
        },
        accepted: score > 0.5,
        rejection: None,
        near_miss: None,
    };
    let candidates: Vec<CandidateRow> = (1..).zip(candidates).map(create_candidate).collect();
    let iter_accepted = || candidates.iter().filter(|row| row.accepted).map(|row| &row.detection);
    let count_kind = |kind| Some(iter_accepted().filter(|detection| detection.kind == kind).count() as u32);
    let entry = EntryRow {
        id: id.into(),
        status: EntryStatus::Ok,
        map: id.into(),
        resolution: Some(resolution),
        n_fv: count_kind(Kind::Fv),
        n_vhh: count_kind(Kind::Vhh),
        seconds: StageDurations { fetch_seconds: 4.0, prepare_seconds: 2.0, infer_seconds: 1.0, fit_seconds: 0.5 },
        finished_at: DateTime::from_timestamp(1_700_000_000, 123_000).unwrap(),
        ..EntryRow::default()
    };
    let pixels: Vec<u8> = (0..96 * 48).map(|index| (index % 96 * 2) as u8).collect();
    let pictures = iter_accepted().map(|detection| PictureRow::new(detection.rank, 96, &pixels).unwrap()).collect();
    EntryRecord { entry, candidates, pictures, ..EntryRecord::default() }
}

pub fn create_unscreened_record(id: &str, status: EntryStatus, cause: &str) -> EntryRecord {
    let (error, cause) = (Some(format!("{id}: {cause}")), Some(cause.to_owned()));
    EntryRecord {
        entry: EntryRow { id: id.into(), status, error, cause, attempts: 1, ..EntryRow::default() },
        ..EntryRecord::default()
    }
}

/// Adds a structure whose antibodies are at the positions of the first candidates.
pub fn add_truth(mut record: EntryRecord, pdb_id: &str, kinds: &[Kind]) -> EntryRecord {
    let create_antibody = |(number, &kind): (u32, &Kind)| TrueAntibody {
        number,
        kind,
        structure: pdb_id.into(),
        heavy: "H".into(),
        light: (kind == Kind::Fv).then(|| "L".into()),
        operator: None,
        listed: false,
        pose: create_pose([10.0 * f64::from(number), 20.5, 30.0], [0.1, 0.7, -0.5, 0.5]),
        core_rmsd: 0.5,
        ca_moments: vec![1.0, 2.5],
    };
    record.truth = (1..).zip(kinds).map(create_antibody).collect();
    record.entry.pdb_id = Some(pdb_id.into());
    record.entry.structure_status = Some(StructureStatus::Ok);
    record
}

pub fn create_records() -> Vec<EntryRecord> {
    use Kind::{Fv, Vhh};
    let mut records = vec![
        add_truth(create_screened_record("EMD-9999", 3.0, &[(Fv, 0.99), (Vhh, 0.8), (Vhh, 0.3)]), "1abc", &[Fv]),
        add_truth(create_screened_record("EMD-10000", 2.5, &[(Vhh, 0.9)]), "2abc", &[Vhh, Fv]),
        create_screened_record("coarse.mrc", 4.0, &[(Vhh, 0.7)]),
        add_truth(create_screened_record("empty.mrc", 3.5, &[(Fv, 0.1)]), "3abc", &[]),
        create_screened_record("withdrawn", 2.0, &[(Vhh, 0.6)]),
        create_unscreened_record("cut 1", EntryStatus::Failed, "truncated"),
        create_unscreened_record("cut 2", EntryStatus::Failed, "truncated"),
        create_unscreened_record("gone", EntryStatus::Failed, "not found"),
        create_unscreened_record("tomogram", EntryStatus::Skipped, "tomogram"),
    ];
    records[0].entry.metadata = ArchiveMetadata {
        title: Some("Spike at 3 Å".into()),
        fitted_pdbs: vec!["1abc".into(), "4abc".into()],
        released: NaiveDate::from_ymd_opt(2024, 6, 12),
        ..ArchiveMetadata::default()
    };
    records[1].entry.finished_at = DateTime::from_timestamp((Utc::now() - Duration::days(6)).timestamp(), 0).unwrap();
    records[2].entry.metadata.title = Some(HTML_INJECTION_TEXT.into());
    records[2].entry.extra =
        BTreeMap::from([("grid".into(), "gold".into()), (HTML_INJECTION_TEXT.into(), HTML_INJECTION_TEXT.into())]);
    records[3].entry.extra = BTreeMap::from([("grid".into(), "gold".into())]);
    records
}

fn create_scores() -> (Vec<MatchRow>, Vec<MetricRow>) {
    let create_match = |id: &str, outcome, rank: Option<u32>, truth: Option<u32>, kind| {
        let error = (outcome == MatchOutcome::Hit).then_some(0.5);
        let (kind, true_kind) = (rank.and(Some(kind)), truth.and(Some(kind)));
        let (distance, rmsd, angle, p_error, theta_error) = (error, error, error, error, error);
        MatchRow { id: id.into(), outcome, rank, kind, truth, true_kind, distance, rmsd, angle, p_error, theta_error }
    };
    let matches = vec![
        create_match("EMD-9999", MatchOutcome::Hit, Some(1), Some(1), Kind::Fv),
        create_match("EMD-9999", MatchOutcome::Unmodelled, Some(2), None, Kind::Vhh),
        create_match("EMD-10000", MatchOutcome::Hit, Some(1), Some(1), Kind::Vhh),
        create_match("EMD-10000", MatchOutcome::Missed, None, Some(2), Kind::Fv),
    ];
    let overall = MetricRow {
        protocol: Protocol::All,
        setting: PredictionSetting::Thresh,
        kind: Some(Kind::Fv),
        resolution_min: None,
        resolution_max: None,
        kept: None,
        systems: 2,
        hits: 1,
        missed: 1,
        false_alarms: 0,
        unmodelled: 0,
        precision: Some(1.0),
        recall: Some(0.5),
        f1_ab: Some(2.0 / 3.0),
        f1_sys: Some(0.5),
        right_kind: Some(1.0),
        distance: Some(0.5),
        rmsd: Some(1.25),
        angle: Some(3.0),
        p_error: Some(1.0),
        theta_error: Some(2.0),
        antibody_free: 1,
        clean: Some(1.0),
    };
    let band = MetricRow { resolution_min: Some(0.0), resolution_max: Some(3.0), ..overall.clone() };
    let top = MetricRow { setting: PredictionSetting::Top, kept: Some(1), ..overall.clone() };
    (matches, vec![overall, band, top])
}

/// Commits the sample records and a failed retry of `coarse.mrc`, marks `withdrawn` obsolete, and stores scores.
pub fn write_results(root: &Path) -> ResultStore {
    let (store, mut writer) = open_store(root);
    for records in create_records().chunks(4) {
        writer.commit_records(records.to_vec()).unwrap();
    }
    let mut failure = create_unscreened_record("coarse.mrc", EntryStatus::Failed, "not found");
    failure.entry.map = "coarse.mrc".into();
    writer.commit_records(vec![failure]).unwrap();
    let mark_obsolete = |entry: &mut EntryRow| {
        let is_listed = entry.id != "withdrawn";
        entry.status = if is_listed { entry.status } else { EntryStatus::Obsolete };
        !is_listed
    };
    store.amend_entries(mark_obsolete).unwrap();
    store.replace_scores(|_| Ok(create_scores())).unwrap();
    store
}
