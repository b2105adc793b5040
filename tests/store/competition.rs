//! `compete`, on synthetic results.

use std::collections::BTreeMap;
use std::path::Path;

use crai_batch::geometry::{Kind, Pose};
use crai_batch::schema::codec::{Columns, decode_rows};
use crai_batch::schema::competition::{BinRow, CompetitionRow, PairMeasures};
use crai_batch::store::{EntryRecord, EntryStatus, ResultStore};
use rand::prelude::*;

use crate::antigen_sample::Protein;
use crate::common::crai_batch;
use crate::sample;

const OUTWARD: [f64; 3] = [1.0, 0.0, 0.0];
const DOWNWARD: [f64; 3] = [0.3, 0.0, -1.0];

/// Returns entries with four constructs of one antigen and two epitopes on it, and one entry with another antigen.
pub fn create_records() -> Vec<EntryRecord> {
    let rng = &mut StdRng::seed_from_u64(1);
    let [antigen, other] = [400, 250].map(|length| Protein::generate(length, rng));
    let fragment = antigen.create_model(|number| number > 100 && !(200..215).contains(&number), -100, 0.0, rng);
    let mutant = antigen.create_model(|number| number < 380, 1000, 0.08, rng);
    vec![
        antigen.create_record("complete", "ABC", &[(0, OUTWARD), (0, DOWNWARD)], rng),
        fragment.create_record("fragment", "R", &[(0, OUTWARD)], rng),
        mutant.create_record("mutant", "XYZ", &[(2, OUTWARD)], rng),
        antigen.create_record("tilted", "ABC", &[(1, [1.0, 0.0, 30f64.to_radians().tan()])], rng),
        other.create_record("unrelated", "A", &[(0, OUTWARD)], rng),
    ]
}

fn run_compete(root: &Path, options: &[&str]) -> (Option<i32>, String) {
    let output = crai_batch().arg("compete").arg(root).args(options).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn read_table<T: Columns>(root: &Path, name: &str) -> Vec<T> {
    let batches = ResultStore::open_existing(root).unwrap().read_record_batches(name).unwrap();
    batches.iter().flat_map(|batch| decode_rows(batch).unwrap()).collect()
}

/// Commits `records` to `root`, runs `compete`, and returns the pairs by "ID RANK ID RANK".
fn compute_pairs(root: &Path, records: Vec<EntryRecord>, options: &[&str]) -> BTreeMap<String, PairMeasures> {
    sample::open_store(root).1.commit_records(records).unwrap();
    let (status, output) = run_compete(root, options);
    assert_eq!(status, Some(0), "{output}");
    let rows = read_table::<CompetitionRow>(root, "competition").into_iter();
    rows.map(|row| (format!("{} {} {} {}", row.id_a, row.rank_a, row.id_b, row.rank_b), row.measures)).collect()
}

fn list_bins(root: &Path) -> Vec<String> {
    let rows = read_table::<BinRow>(root, "bins");
    rows.iter().map(|row| format!("{} {} {}: {} {}", row.id, row.rank, row.chain, row.antigen, row.bin)).collect()
}

#[test]
fn one_epitope_has_one_bin_across_constructs_numberings_mutants_and_protomers() {
    let directory = tempfile::tempdir().unwrap();
    let pairs = compute_pairs(directory.path(), create_records(), &[]);
    let expected = [
        "complete 1 A: complete:A 1",
        "complete 2 A: complete:A 2",
        "fragment 1 R: complete:A 1",
        "mutant 1 Z: complete:A 1",
        "tilted 1 B: complete:A 1",
        "unrelated 1 A: unrelated:A 3",
    ];
    assert_eq!((list_bins(directory.path()), pairs.len()), (expected.map(String::from).to_vec(), 10));
    for key in ["complete 1 fragment 1", "complete 1 mutant 1", "fragment 1 mutant 1"] {
        let PairMeasures { steric_overlap, shared_epitope, approach_angle, site_rmsd, .. } = pairs[key];
        let is_identical = steric_overlap.unwrap() > 0.95 && approach_angle.unwrap() < 1.5 && site_rmsd.unwrap() < 0.5;
        assert!(is_identical && shared_epitope > 0.6, "{key}: {:?}", pairs[key]);
    }
    let tilted = pairs["complete 1 tilted 1"];
    assert!((0.1..0.5).contains(&tilted.steric_overlap.unwrap()), "{tilted:?}");
    assert!((tilted.approach_angle.unwrap() - 30.0).abs() < 0.5, "{tilted:?}");
    let distant = pairs["complete 2 tilted 1"];
    assert_eq!((distant.competes, distant.steric_overlap, distant.shared_epitope), (Some(false), Some(0.0), 0.0));
    assert!((distant.approach_angle.unwrap() - 103.3).abs() < 0.5, "{distant:?}");

    let strict = compute_pairs(directory.path(), Vec::new(), &["--min-identity", "0.97"]);
    assert!(strict.len() == 6 && !strict.keys().any(|key| key.contains("mutant")));
    assert_eq!(compute_pairs(directory.path(), Vec::new(), &[]), strict);
}

#[test]
fn antibodies_on_adjacent_protomers_compete_only_in_the_oligomer() {
    let (directory, rng) = (tempfile::tempdir().unwrap(), &mut StdRng::seed_from_u64(2));
    let antigen = Protein::generate(400, rng);
    // These directions point to either side of one interface of a trimer.
    let [left, right] = [[0.3, 1.0, 0.0], [0.3, -1.0, 0.0]];
    let records = vec![
        antigen.create_record("left", "ABC", &[(0, left)], rng),
        antigen.create_record("monomer", "A", &[(0, right)], rng),
        antigen.create_record("right", "ABC", &[(0, right)], rng),
    ];
    let pairs = compute_pairs(directory.path(), records, &[]);
    let actual = ["left 1 right 1", "left 1 monomer 1"].map(|key| (pairs[key].competes, pairs[key].shared_epitope));
    assert_eq!(actual, [(Some(true), 0.0), (Some(false), 0.0)]);
}

#[test]
fn hinge_has_no_effect_and_refolded_site_is_not_superposed() {
    let (directory, rng) = (tempfile::tempdir().unwrap(), &mut StdRng::seed_from_u64(3));
    let antigen = Protein::generate(600, rng);
    let (mut hinged, mut refolded) = (antigen.clone(), antigen.clone());
    for (.., position) in hinged.residues.iter_mut().filter(|residue| residue.2.x < 5.0) {
        *position = Pose::new([-20.0, 0.0, 0.0].into(), [1.0, 0.0, 0.0].into()) * *position;
    }
    refolded.residues.iter_mut().zip(Protein::generate(600, rng).residues).for_each(|(a, b)| a.2 = b.2);
    let records = [("closed", antigen), ("hinged", hinged), ("refolded", refolded)]
        .map(|(id, protein)| protein.create_record(id, "A", &[(0, OUTWARD)], rng));
    let pairs = compute_pairs(directory.path(), records.into(), &[]);
    assert!(pairs["closed 1 hinged 1"].steric_overlap.unwrap() > 0.98);
    let PairMeasures { competes, steric_overlap, approach_angle, .. } = pairs["closed 1 refolded 1"];
    assert_eq!((competes, steric_overlap, approach_angle), (None, None, None));
}

#[test]
fn tables_are_emptied_by_every_change_of_the_results_and_by_nothing_else() {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path();
    let (store, mut writer) = sample::open_store(root);
    let count_rows = || (read_table::<CompetitionRow>(root, "competition").len(), list_bins(root).len());
    let recompute_tables = || {
        assert_eq!(count_rows(), (0, 0));
        assert_eq!(run_compete(root, &[]).0, Some(0));
        count_rows()
    };
    create_records().into_iter().for_each(|record| writer.commit_records(vec![record]).unwrap());
    assert_eq!(recompute_tables(), (10, 6));
    store.amend_entries(|entry| entry.metadata.title.replace("A new title".into()).is_none()).unwrap();
    assert!(crai_batch().arg("report").arg(root).output().unwrap().status.success());
    assert_eq!(count_rows(), (10, 6));

    let outdated_digest = store.read_snapshot(|snapshot| snapshot.compute_results_digest()).unwrap();
    let outdated_bins = read_table::<BinRow>(root, "bins");
    writer.commit_records(vec![sample::create_screened_record("tilted", 3.0, &[(Kind::Fv, 0.9)])]).unwrap();
    let error = store.replace_competition(&[], &outdated_bins, outdated_digest, 0.8).unwrap_err();
    assert!(error.to_string().contains("changed while they were being compared"), "{error}");
    assert_eq!(recompute_tables(), (6, 5));

    let set_obsolete = |entry: &mut crai_batch::store::EntryRow| {
        entry.status = if entry.id == "mutant" { EntryStatus::Obsolete } else { entry.status };
        true
    };
    store.amend_entries(set_obsolete).unwrap();
    assert_eq!(recompute_tables(), (3, 4));

    let centre = create_records()[1].candidates[0].detection.pose.translation;
    let verdicts = format!("id,kind,x,y,z,verdict\nfragment,fv,{},{},{},rejected\n", centre.x, centre.y, centre.z);
    std::fs::write(root.join("verdicts.csv"), verdicts).unwrap();
    crai_batch::pipeline::history::import_curation(&store, &root.join("verdicts.csv")).unwrap();
    assert_eq!(recompute_tables(), (1, 3));
}

#[test]
fn directory_without_epitopes_and_invalid_identity_are_refused() {
    let directory = tempfile::tempdir().unwrap();
    let mut forced = create_records().remove(1);
    forced.candidates[0].detection.forced = Some(true);
    sample::open_store(directory.path()).1.commit_records([sample::create_records(), vec![forced]].concat()).unwrap();
    let (status, output) = run_compete(directory.path(), &[]);
    assert!(status == Some(1) && output.contains("no detection with an epitope"), "{output}");
    let (status, output) = run_compete(directory.path(), &["--min-identity", "80"]);
    assert!(status == Some(2) && output.contains("expected a fraction from 0.6 to 1"), "{output}");
}
