//! Truth, matches and metrics, on cases with analytically known results.

mod common;

use std::path::Path;

use common::{crai_batch, oracle, shared};
use crai_batch::geometry::{Kind, Point, Pose, Rotation, Vector, compute_pose_error, create_pose};
use crai_batch::map::{self, Grid};
use crai_batch::schema::input::ChainPair;
use crai_batch::schema::rows::{MatchOutcome, MetricRow, PredictionSetting, Protocol, StructureStatus, TrueAntibody};
use crai_batch::score::{Prediction, ScoringCase, format_metrics_table, score_cases, solve_assignment};
use crai_batch::simulate::{ImagingOptions, collect_scatterers, simulate_map};
use crai_batch::store::ResultStore;
use crai_batch::structure::{Structure, StructureFormat, SymmetryOperator};
use crai_batch::template::{Template, write_placed_templates};
use crai_batch::truth::Reference;

use Kind::{Fv, Vhh};

fn create_test_pose(x: f64) -> Pose {
    Pose::translation(x, 0.0, 0.0)
}

fn create_structure(placed: &[(Kind, Pose)]) -> Structure {
    Structure::from_bytes(&write_placed_templates(placed, StructureFormat::Cif)).unwrap()
}

fn create_reference(structures: impl IntoIterator<Item = Structure>, listed: &[ChainPair]) -> Reference {
    Reference::new(structures.into_iter().zip(1..).map(|(item, n)| (format!("model {n}"), item)).collect(), listed)
        .unwrap()
}

fn simulate_grid(placed: &[(Kind, Pose)]) -> Grid {
    let imaging = ImagingOptions {
        resolution: 5.0,
        noise: 0.05,
        voxel_size: map::GRID_SPACING_ANGSTROM,
        box_size: None,
        level_count: None,
        seed: 1,
    };
    let (volume, origin) =
        simulate_map(&collect_scatterers(&create_reference([create_structure(placed)], &[])), &imaging).unwrap();
    Grid { origin, volume }
}

/// Creates listed antibodies along x. Each candidate is a kind, an x coordinate and an acceptance flag.
fn create_case(id: &str, truth: &[(Kind, f64)], candidates: &[(Kind, f64, bool)]) -> ScoringCase {
    let placed: Vec<_> = truth.iter().map(|&(kind, x)| (kind, create_test_pose(x))).collect();
    let truth = if placed.is_empty() {
        Vec::new()
    } else {
        create_reference([create_structure(&placed)], &[]).collect_antibodies()
    };
    let candidate = |(&(kind, x, accepted), rank)| Prediction {
        rank,
        kind,
        pose: create_test_pose(x),
        accepted,
        model_distance: Some(2.0),
        model_overlap: None,
    };
    ScoringCase {
        id: id.into(),
        pdb_id: Some(id.into()),
        resolution: None,
        status: StructureStatus::Ok,
        truth: truth.into_iter().map(|antibody| TrueAntibody { listed: true, ..antibody }).collect(),
        candidates: candidates.iter().zip(1..).map(candidate).collect(),
    }
}

fn get_metric(cases: &[ScoringCase], protocol: Protocol, setting: PredictionSetting, kind: Option<Kind>) -> MetricRow {
    let is_selected =
        |m: &MetricRow| (m.protocol, m.setting, m.kind, m.resolution_min) == (protocol, setting, kind, None);
    score_cases(cases).1.into_iter().find(is_selected).unwrap()
}

fn get_counts(metric: &MetricRow) -> [u32; 5] {
    [metric.systems, metric.hits, metric.missed, metric.false_alarms, metric.unmodelled]
}

#[track_caller]
fn assert_near(value: Option<f64>, expected: f64) {
    assert!(value.is_some_and(|value| (value - expected).abs() < 0.02), "{value:?} is not {expected}");
}

/// System `a` has one exact hit. System `b` has three Fvs, with a hit at 3 Å, a false positive and a rejected hit.
fn create_two_systems() -> [ScoringCase; 2] {
    let three_antibodies = create_case(
        "b",
        &[(Fv, 0.0), (Fv, 100.0), (Fv, 200.0)],
        &[(Fv, 3.0, true), (Fv, 110.1, true), (Fv, 200.0, false)],
    );
    [
        ScoringCase { resolution: Some(3.0), ..create_case("a", &[(Fv, 0.0)], &[(Fv, 0.0, true)]) },
        ScoringCase { resolution: Some(12.0), ..three_antibodies },
    ]
}

#[test]
fn f1_is_pooled_over_antibodies_and_averaged_over_systems() {
    for protocol in [Protocol::All, Protocol::Paper] {
        let metric = get_metric(&create_two_systems(), protocol, PredictionSetting::Thresh, Some(Fv));
        assert_eq!(get_counts(&metric), [2, 2, 2, 1, 0]);
        assert_eq!([metric.precision, metric.recall, metric.f1_ab], [2.0 / 3.0, 0.5, 4.0 / 7.0].map(Some));
        assert_eq!(metric.f1_sys, Some((1.0 + 2.0 / 5.0) / 2.0));
        assert_near(metric.distance, 1.5);
        assert_near(metric.rmsd, 1.5);
    }
    let text = format_metrics_table(&score_cases(&create_two_systems()).1);
    let row = text.lines().nth(2).unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(row, "fv thresh 2 2 2 1 0 70.0 57.1 1.50 Å 1.50 Å 0.0° 0.0° -");
}

#[test]
fn matches_has_a_row_for_each_detection_and_each_miss() {
    let rows = score_cases(&create_two_systems()).0;
    let rows: Vec<_> = rows.iter().map(|row| (row.id.as_str(), row.outcome, row.rank, row.truth)).collect();
    let expected = [
        ("a", MatchOutcome::Hit, Some(1), Some(1)),
        ("b", MatchOutcome::Hit, Some(1), Some(1)),
        ("b", MatchOutcome::False, Some(2), None),
        ("b", MatchOutcome::Missed, None, Some(2)),
        ("b", MatchOutcome::Missed, None, Some(3)),
    ];
    assert_eq!(rows, expected);
}

#[test]
fn num_setting_uses_the_true_antibody_count() {
    assert_eq!(
        get_counts(&get_metric(&create_two_systems(), Protocol::All, PredictionSetting::Num, None)),
        [2, 3, 1, 1, 0]
    );
}

#[test]
fn metrics_have_top_k_recall_and_resolution_bins() {
    let metrics: Vec<_> =
        score_cases(&create_two_systems()).1.into_iter().filter(|metric| metric.kind.is_none()).collect();
    let recall: Vec<_> = metrics.iter().filter_map(|metric| metric.kept.zip(metric.recall)).take(4).collect();
    assert_eq!(recall, [(1, 0.5), (2, 0.5), (3, 0.75), (4, 0.75)]);
    let accepted = metrics.iter().filter(|metric| metric.setting == PredictionSetting::Thresh);
    let bins: Vec<_> = accepted.filter_map(|m| Some((m.resolution_min?, m.resolution_max, m.f1_ab?))).collect();
    assert_eq!(bins, [(0.0, Some(3.0), 1.0), (10.0, None, 0.4)]);
}

#[test]
fn hit_has_p_and_theta_errors_and_unsuperposed_rmsd() {
    let create_rotation = |axis: Vector, degrees: f64| Rotation::from_scaled_axis(axis * degrees.to_radians());
    let truth = Pose::from_parts(
        [40.0, -7.0, 300.0].into(),
        create_rotation(Vector::x(), 30.0) * create_rotation(Vector::z(), 175.0),
    );
    let pose = Pose::from_parts(
        [43.0, -3.0, 300.0].into(),
        create_rotation(Vector::x(), 42.0) * create_rotation(Vector::z(), -165.0),
    );
    let mut case = create_case("a", &[], &[(Fv, 0.0, true)]);
    (case.truth, case.candidates[0].pose) =
        (create_reference([create_structure(&[(Fv, truth)])], &[]).collect_antibodies(), pose);
    let hit = &score_cases(&[case]).0[0];
    assert_near(hit.distance, 5.0);
    assert_near(hit.p_error, 12.0);
    assert_near(hit.theta_error, 20.0);
    let aligned = Template::for_kind(Fv).backbone.iter().filter(|residue| residue.column.is_some());
    let squares: Vec<f64> =
        aligned.map(|residue| (pose * residue.ca() - truth * residue.ca()).norm_squared()).collect();
    assert_near(hit.rmsd, (squares.iter().sum::<f64>() / squares.len() as f64).sqrt());
}

#[test]
fn unmodelled_detection_is_false_only_in_paper_protocol() {
    let mut cases = [create_case("a", &[(Fv, 0.0)], &[(Fv, 0.0, true), (Vhh, 100.0, true)])];
    cases[0].candidates[1].model_distance = Some(30.0);
    assert_eq!(get_counts(&get_metric(&cases, Protocol::All, PredictionSetting::Thresh, None)), [1, 1, 0, 0, 1]);
    assert_eq!(get_counts(&get_metric(&cases, Protocol::Paper, PredictionSetting::Thresh, Some(Fv))), [1, 1, 0, 1, 0]);
}

#[test]
fn distant_false_positive_displaces_hit_only_in_paper_protocol() {
    let cases = [create_case("a", &[(Vhh, 0.0), (Vhh, 60.0)], &[(Vhh, 58.0, true), (Vhh, 200.0, true)])];
    assert_eq!(get_metric(&cases, Protocol::All, PredictionSetting::Thresh, Some(Vhh)).hits, 1);
    assert_eq!(get_metric(&cases, Protocol::Paper, PredictionSetting::Thresh, Some(Vhh)).hits, 0);
}

#[test]
fn paper_protocol_ignores_predicted_kind_and_unlisted_antibodies() {
    let mut cases =
        [create_case("a", &[(Fv, 0.0), (Vhh, 100.0), (Fv, 200.0)], &[(Vhh, 0.0, true), (Vhh, 100.0, true)])];
    cases[0].truth[2].listed = false;
    for (kind, right_kind) in [(Fv, 0.0), (Vhh, 1.0)] {
        let metric = get_metric(&cases, Protocol::Paper, PredictionSetting::Thresh, Some(kind));
        assert_eq!((get_counts(&metric), metric.right_kind), ([1, 1, 0, 1, 0], Some(right_kind)));
    }
    assert_eq!(get_counts(&get_metric(&cases, Protocol::All, PredictionSetting::Thresh, Some(Fv))), [1, 1, 1, 0, 0]);
}

#[test]
fn each_protocol_applies_its_exclusions() {
    let create_vhh_row = |count: u32| (0..count).map(|i| (Vhh, 60.0 * f64::from(i))).collect::<Vec<_>>();
    let cases = [
        create_case("nine", &create_vhh_row(9), &[]),
        create_case("ten", &create_vhh_row(10), &[]),
        create_case("7YC5", &create_vhh_row(1), &[]),
        create_case("pdb_00007pij", &create_vhh_row(1), &[]),
        ScoringCase { status: StructureStatus::Misplaced, ..create_case("off", &create_vhh_row(3), &[]) },
    ];
    assert_eq!(
        get_counts(&get_metric(&cases, Protocol::Paper, PredictionSetting::Thresh, Some(Vhh))),
        [2, 0, 12, 0, 0]
    );
    assert_eq!(get_counts(&get_metric(&cases, Protocol::All, PredictionSetting::Thresh, Some(Vhh))), [4, 0, 21, 0, 0]);
}

#[test]
fn clean_is_fraction_of_antibody_free_maps_without_detections() {
    let unreadable = ScoringCase { status: StructureStatus::Failed, ..create_case("e", &[], &[]) };
    let cases = [
        create_case("a", &[], &[]),
        create_case("b", &[], &[(Fv, 0.0, false)]),
        create_case("c", &[], &[(Vhh, 0.0, true)]),
        unreadable,
    ];
    let metric = get_metric(&cases, Protocol::All, PredictionSetting::Thresh, None);
    assert_eq!((metric.antibody_free, metric.clean, metric.recall, metric.f1_sys), (3, Some(2.0 / 3.0), None, None));
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn assignment_matches_scipy() {
    type Cloud = Vec<[f64; 3]>;
    type Pairs = Vec<(usize, usize)>;
    let cases: Vec<(Cloud, Cloud, Pairs)> = serde_json::from_str(&oracle::<&str>("assignment.py", &[])).unwrap();
    assert_eq!(cases.len(), 203);
    for (predicted, truth, pairs) in cases {
        let distance = |p: usize, t: usize| (Point::from(predicted[p]) - Point::from(truth[t])).norm();
        assert_eq!(solve_assignment(predicted.len(), truth.len(), distance), pairs);
    }
}

#[test]
fn truth_includes_only_assembly_copies_that_overlay() {
    let transforms =
        [1.0, 2.0, 3.0].map(|quarters| Pose::rotation(Vector::z() * quarters * std::f64::consts::FRAC_PI_2));
    let mut structure = create_structure(&[(Fv, create_test_pose(50.0))]);
    let operator =
        |(motion, n): (Pose, u32)| SymmetryOperator { name: n.to_string(), transform: motion, chains: [0, 1].into() };
    structure.operators = transforms.into_iter().zip(2..).map(operator).collect();
    let present_poses =
        [create_test_pose(50.0), transforms[0] * create_test_pose(50.0), transforms[2] * create_test_pose(50.0)];
    // The remaining copy lies inside the box, where the map has no density.
    let grid = simulate_grid(&[
        (Fv, present_poses[0]),
        (Fv, present_poses[1]),
        (Fv, present_poses[2]),
        (Vhh, Pose::translation(-70.0, 60.0, 0.0)),
    ]);
    let reference = create_reference([structure], &[]);
    let truth = reference.align_to_map(&grid, &Pose::identity());
    assert_eq!(
        truth.antibodies.iter().map(|item| item.operator.as_deref()).collect::<Vec<_>>(),
        [None, Some("2"), Some("4")]
    );
    assert!(
        truth
            .antibodies
            .iter()
            .zip(present_poses)
            .all(|(item, pose)| (item.pose.to_matrix() - pose.to_matrix()).norm() < 0.05)
    );
    assert!(
        truth.compute_model_distance(present_poses[1] * Point::origin()) < 6.0
            && truth.compute_model_distance(Point::new(-70.0, 60.0, 0.0)) > 30.0
    );
}

#[test]
fn truth_is_union_of_structures_that_overlay() {
    let grid = simulate_grid(&[(Fv, create_test_pose(0.0)), (Vhh, create_test_pose(70.0))]);
    let models = [
        create_structure(&[(Fv, create_test_pose(0.0))]),
        create_structure(&[(Fv, create_test_pose(0.5)), (Vhh, create_test_pose(70.0))]),
        create_structure(&[(Vhh, create_test_pose(40.0))]),
    ];
    let reference = create_reference(models, &[]);
    let truth = reference.align_to_map(&grid, &Pose::identity());
    let rows: Vec<_> = truth.antibodies.iter().map(|item| (item.number, item.kind, item.structure.as_str())).collect();
    assert_eq!((truth.status, rows), (StructureStatus::Ok, vec![(1, Fv, "model 1"), (2, Vhh, "model 2")]));
}

#[test]
fn overlay_is_independent_of_chain_copy_count() {
    let grid = simulate_grid(&[(Vhh, create_test_pose(0.0))]);
    let compute_overlay = |copies| {
        create_reference([create_structure(&vec![(Vhh, create_test_pose(0.0)); copies])], &[])
            .align_to_map(&grid, &Pose::identity())
            .overlay
    };
    let (one, many) = (compute_overlay(1), compute_overlay(1500));
    assert!((one - many).abs() < 0.03, "{one} and {many}");
}

#[test]
fn misplaced_structure_is_flagged_and_keeps_its_antibodies() {
    let grid = simulate_grid(&[(Fv, create_test_pose(0.0))]);
    for pose in [create_test_pose(8.0), create_test_pose(500.0), Pose::rotation(Vector::x() * 2.0)] {
        let reference = create_reference([create_structure(&[(Fv, pose)])], &[]);
        let truth = reference.align_to_map(&grid, &Pose::identity());
        assert_eq!((truth.status, truth.antibodies.len()), (StructureStatus::Misplaced, 1), "{}", truth.overlay);
        assert_eq!(reference.align_to_map(&grid, &pose).status, StructureStatus::Ok);
    }
}

#[test]
fn listed_chains_are_marked_and_missing_chain_fails() {
    let placed = [(Fv, create_test_pose(0.0)), (Vhh, create_test_pose(60.0)), (Fv, create_test_pose(120.0))];
    let create_chain_pair =
        |heavy: &str, light: Option<&str>| ChainPair { heavy: heavy.into(), light: light.map(String::from) };
    let reference = create_reference(
        [create_structure(&placed)],
        &[create_chain_pair("H3", Some("L3")), create_chain_pair("N2", None), create_chain_pair("N2", None)],
    );
    let truth = reference.align_to_map(&simulate_grid(&placed), &Pose::identity());
    let rows: Vec<_> = truth.antibodies.iter().map(|item| (item.heavy.as_str(), item.listed)).collect();
    assert_eq!((truth.count_antibodies(), rows), (2, vec![("H3", true), ("N2", true), ("H1", false)]));
    let single_domain =
        Reference::new(vec![(String::new(), create_structure(&placed[..1]))], &[create_chain_pair("L1", None)])
            .unwrap()
            .collect_antibodies();
    assert_eq!((single_domain[0].kind, single_domain[0].heavy.as_str()), (Vhh, "L1"));
    let error = Reference::new(vec![(String::new(), create_structure(&placed))], &[create_chain_pair("X", None)])
        .err()
        .unwrap();
    assert!(error.to_string().contains("chain X"));
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn experimental_models_overlay_only_their_own_maps() {
    let directory = shared("maps/antibody");
    let table = std::fs::read_to_string(directory.join("truth.tsv")).unwrap();
    assert_eq!(table.lines().count(), 4);
    for cells in table.lines().skip(1).map(|line| line.split('\t').collect::<Vec<_>>()) {
        let grid = map::read_map(&directory.join(cells[0]), map::MapOptions::default()).unwrap().lanczos;
        for entry in ["emd_32143", "emd_23883"] {
            let reference =
                create_reference([Structure::read(&directory.join(format!("{entry}_model.pdb.gz"))).unwrap()], &[]);
            let truth = reference.align_to_map(&grid, &Pose::identity());
            assert_eq!(truth.status == StructureStatus::Ok, cells[0].starts_with(entry));
            let parse_column = |i: usize| cells[i].parse().unwrap();
            let pose = create_pose([2, 3, 4].map(parse_column), [5, 6, 7, 8].map(parse_column));
            let (distance, angle) = compute_pose_error(&truth.antibodies[0].pose, &pose);
            assert!(truth.status != StructureStatus::Ok || (distance < 0.5 && angle < 3.0), "{distance} Å, {angle}°");
        }
    }
}

#[test]
fn run_and_score_print_the_same_table_for_split_files() {
    let demo = Path::new(env!("CARGO_MANIFEST_DIR")).join("manifests/demo");
    let table = std::fs::read_to_string(demo.join("truth.tsv")).unwrap();
    let placed = table.lines().skip(1).map(|line| line.split('\t').collect::<Vec<_>>()).map(|cells| {
        let parse_column = |i: usize| cells[i].parse().unwrap();
        (Kind::from_name(cells[1]).unwrap(), create_pose([4, 5, 6].map(parse_column), [7, 8, 9, 10].map(parse_column)))
    });
    let directory = tempfile::tempdir().unwrap();
    let write_file = |name: &str, bytes: &[u8]| std::fs::write(directory.path().join(name), bytes).unwrap();
    write_file("model.cif", &write_placed_templates(&placed.collect::<Vec<_>>(), StructureFormat::Cif));
    write_file("map.mrc.gz", &std::fs::read(demo.join("6zcz.mrc.gz")).unwrap());
    write_file("fab.csv", b",pdb,Hchain,Lchain,resolution,mrc\n7,model.cif,H2,L2,4.5,map.mrc.gz\n");
    write_file("vhh.csv", b",pdb,Hchain,Lchain,resolution,mrc\n3,model.cif,N1,,4.5,map.mrc.gz\n");
    let run_command = |arguments: &str| {
        let output = crai_batch().current_dir(&directory).args(arguments.split(' ')).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        output
    };
    let run = run_command("run fab.csv vhh.csv --crop-to-structure -o table1");
    ["model.cif", "map.mrc.gz"].iter().for_each(|name| std::fs::remove_file(directory.path().join(name)).unwrap());
    let scored = String::from_utf8(run_command("score table1").stdout).unwrap();
    assert!(String::from_utf8([run.stdout, run.stderr].concat()).unwrap().contains(scored.trim_end()), "{scored}");

    let metrics = ResultStore::open_existing(&directory.path().join("table1"))
        .unwrap()
        .read_snapshot(|tables| tables.read_metrics())
        .unwrap();
    let accepted = metrics
        .iter()
        .filter(|m| m.setting == PredictionSetting::Thresh && m.resolution_min.is_none() && m.kind.is_some());
    let rows: Vec<_> =
        accepted.inspect(|m| assert!(m.distance.unwrap() < 1.0)).map(|m| (m.protocol, get_counts(m))).collect();
    // In the paper protocol, the other system's antibody is a false positive.
    let (all, paper) = ((Protocol::All, [1, 1, 0, 0, 0]), (Protocol::Paper, [1, 1, 0, 1, 0]));
    assert_eq!(rows, [all, all, paper, paper]);
}

#[test]
fn overlap_decides_whether_unmatched_detection_is_false() {
    for (overlap, expected_counts) in [(0.1, [1, 1, 0, 0, 1]), (0.8, [1, 1, 0, 1, 0])] {
        let mut cases = [create_case("a", &[(Fv, 0.0)], &[(Fv, 0.0, true), (Vhh, 100.0, true)])];
        cases[0].candidates[1].model_overlap = Some(overlap);
        assert_eq!(get_counts(&get_metric(&cases, Protocol::All, PredictionSetting::Thresh, None)), expected_counts);
    }
}

#[test]
fn unmodelled_copies_do_not_displace_modelled_one_in_num_setting() {
    let mut cases = [create_case("c3", &[(Fv, 0.0)], &[(Fv, 100.0, true), (Fv, 200.0, true), (Fv, 0.0, true)])];
    cases[0].candidates[..2].iter_mut().for_each(|candidate| candidate.model_overlap = Some(0.0));
    assert_eq!(get_metric(&cases, Protocol::All, PredictionSetting::Num, None).f1_ab, Some(1.0));
    assert_eq!(get_metric(&cases, Protocol::Paper, PredictionSetting::Num, Some(Fv)).f1_ab, Some(0.0));
}

#[test]
fn model_overlap_is_high_on_modelled_atoms_and_zero_beside_them() {
    let pose = create_test_pose(50.0);
    let reference = create_reference([create_structure(&[(Fv, pose)])], &[]);
    let truth = reference.align_to_map(&simulate_grid(&[(Fv, pose)]), &Pose::identity());
    assert_eq!(truth.compute_model_overlap(Fv, &pose), 1.0);
    assert_eq!(truth.compute_model_overlap(Vhh, &(pose * Pose::translation(0.0, 0.0, 55.0))), 0.0);
}

#[test]
fn antibody_without_sequence_or_in_fragments_is_recognised_by_shape() {
    for kind in [Fv, Vhh] {
        let pose = create_test_pose(50.0);
        let set_sequence = |get_letter: &dyn Fn(usize) -> u8| {
            let mut structure = create_structure(&[(kind, pose)]);
            let residues = structure.chains.iter_mut().flat_map(|chain| &mut chain.residues);
            residues.enumerate().for_each(|(index, residue)| residue.letter = get_letter(index));
            structure
        };
        let split_chains = |mut structure: Structure| {
            let split_chain = |chain: &crai_batch::structure::Chain| {
                let fragments = chain.residues.chunks(chain.residues.len().div_ceil(3));
                let create_chain =
                    |residues: &[_]| crai_batch::structure::Chain { residues: residues.to_vec(), ..chain.clone() };
                fragments.map(create_chain).collect::<Vec<_>>()
            };
            structure.chains = structure.chains.iter().flat_map(split_chain).collect();
            structure
        };
        for structure in
            [set_sequence(&|_| b'X'), set_sequence(&|_| b'A'), split_chains(create_structure(&[(kind, pose)]))]
        {
            let antibodies = create_reference([structure], &[]).collect_antibodies();
            assert_eq!(antibodies.iter().map(|antibody| antibody.kind).collect::<Vec<_>>(), [kind]);
            assert!((antibodies[0].pose.to_matrix() - pose.to_matrix()).norm() < 1.0, "{kind:?}");
        }
        let other_protein = split_chains(set_sequence(&|index| b"DEKRNQ"[index % 6]));
        assert_eq!(create_reference([other_protein], &[]).collect_antibodies(), []);
    }
}
