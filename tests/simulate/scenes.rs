//! Training scenes, and calibration on them.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crai_batch::detect::{Detector, DetectorSettings};
use crai_batch::error::Result;
use crai_batch::geometry::{Kind, Point, Pose, Vector, compute_pose_error, iter_indices};
use crai_batch::map::Grid;
use crai_batch::model::{Calibration, Family, Model};
use crai_batch::nn::Device;
use crai_batch::simulate::SceneGenerator;
use crai_batch::structure::StructureFormat;
use crai_batch::template::{Template, TemplateSet, write_placed_templates};
use crai_batch::train::calibration::calibrate_model;
use crai_batch::train::evaluation::evaluate_model;
use crai_batch::train::samples::{DataSplit, LabeledMap, Sample, SampleExtent, SampleSource, SimulatedSource};
use rand::prelude::*;

/// Creates a source from one structure file for each of `kinds`.
fn create_source(kinds: &[Kind], family: Family) -> Result<SimulatedSource> {
    let directory = tempfile::tempdir().unwrap();
    let write_file = |(index, &kind): (usize, &Kind)| {
        let path = directory.path().join(format!("{index}.cif"));
        std::fs::write(
            &path,
            write_placed_templates(&[(kind, Pose::translation(90.0, -20.0, 5.0))], StructureFormat::Cif),
        )
        .unwrap();
        path
    };
    SimulatedSource::read(
        &kinds.iter().enumerate().map(write_file).collect::<Vec<PathBuf>>(),
        family,
        TemplateSet::bundled(),
    )
}

fn create_two_class_source(family: Family) -> SimulatedSource {
    create_source(&[Kind::ALL; 3].concat(), family).unwrap()
}

#[test]
fn samples_are_deterministic_and_within_the_input_range_of_each_family() {
    for (family, range) in [(Family::Compact, -1.0..=3.0), (Family::Published, 0.0..=1.0)] {
        let source = create_two_class_source(family);
        for (seed, extent) in
            (0..).zip([SampleExtent::Cube(16), SampleExtent::Cube(32), SampleExtent::Cube(48), SampleExtent::Whole])
        {
            let draw_sample = |seed| source.draw_sample(DataSplit::Training, extent, seed).unwrap();
            let first = draw_sample(seed);
            assert!(first == draw_sample(seed) && first != draw_sample(seed + 100));
            assert!(first.input.data.iter().all(|value| range.contains(value)));
            assert!(first.input.data.iter().any(|&value| value > 0.2));
            assert!(extent == SampleExtent::Whole || extent == SampleExtent::Cube(first.input.size[2]));
            let cells = first.contents.map(|grids| grids[0].size.map(|n| 4 * n));
            assert_eq!(cells, (family == Family::Compact).then_some(first.input.size));
        }
    }
}

#[test]
fn splits_share_no_structure() {
    let source = create_source(&Kind::ALL, Family::Compact).unwrap();
    let kinds = [DataSplit::Training, DataSplit::Validation].map(|part| {
        let labels = (0..6).flat_map(|seed| source.draw_sample(part, SampleExtent::Cube(24), seed).unwrap().antibodies);
        labels.map(|label| label.kind).collect::<BTreeSet<_>>()
    });
    assert!(kinds[0].len() == 1 && kinds[1].len() == 1 && kinds[0] != kinds[1], "{kinds:?}");
    assert!(create_source(&[Kind::Fv], Family::Compact).is_err());
}

#[test]
fn bundled_model_detects_antibodies_at_labelled_poses() {
    let (source, model) = (create_two_class_source(Family::Compact), Model::bundled());
    let detector = Detector::new(
        model.clone(),
        crai_batch::model::open_backend(&model, Device::Cpu).unwrap(),
        DetectorSettings::default(),
    );
    let mut errors = Vec::new();
    for seed in 0..10 {
        let sample = source.draw_sample(DataSplit::Training, SampleExtent::Cube(40), seed).unwrap();
        let prepared = detector.prepare_grid(Grid { origin: Point::origin(), volume: sample.input }).unwrap();
        for candidate in detector
            .localize_candidates(&prepared, &detector.infer_proposals(&prepared).unwrap(), None)
            .unwrap()
            .iter()
            .filter(|c| c.accepted)
        {
            let pose_errors = sample.antibodies.iter().map(|label| compute_pose_error(&candidate.pose, &label.pose));
            errors.push(pose_errors.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap());
        }
    }
    let accurate_count = errors.iter().filter(|&&(distance, angle)| distance < 0.7 && angle < 5.0).count();
    assert!(accurate_count >= 5 && 2 * accurate_count > errors.len(), "{errors:?}");
}

#[test]
fn contents_are_centred_on_antibodies_of_their_class() {
    let (source, mut checked_count) = (create_two_class_source(Family::Compact), 0);
    for (seed, extent) in (0..40).zip([SampleExtent::Cube(48), SampleExtent::Whole].into_iter().cycle()) {
        let sample = source.draw_sample(DataSplit::Training, extent, seed).unwrap();
        for (kind, grid) in Kind::ALL.into_iter().zip(sample.contents.unwrap()) {
            let labels: Vec<_> = sample.antibodies.iter().filter(|label| label.kind == kind).collect();
            let mass = f64::from(grid.data.iter().sum::<f32>());
            let atoms: Vec<_> = Template::for_kind(kind).backbone.iter().flat_map(|residue| residue.atoms).collect();
            // One antibody, fully inside the sample. A full cell holds 28.8 atoms.
            if labels.len() == 1 && mass > 0.95 * atoms.len() as f64 / 28.8 {
                let expected =
                    atoms.iter().map(|atom| (labels[0].pose * atom).coords).sum::<Vector>() / atoms.len() as f64;
                let compute_moment = |cell: [usize; 3]| {
                    Vector::from(cell.map(|i| 8.0 * i as f64 + 3.0)) * f64::from(grid.get_value(cell))
                };
                let centre = iter_indices(grid.size).map(compute_moment).sum::<Vector>() / mass;
                assert!((expected - centre).norm() < 1.0, "{seed}: {centre} {:?}", labels[0]);
                checked_count += 1;
            }
        }
    }
    assert!(checked_count >= 5, "{checked_count}");
}

#[test]
fn calibration_needs_enough_examples() {
    assert_eq!(calibrate_model(&Model::bundled(), &create_two_class_source(Family::Compact), 1).unwrap(), None);
}

/// Serves cubes as maps, which are much cheaper than full scenes.
struct CubeSource {
    generator: SceneGenerator,
    first_seed: u64,
}

impl SampleSource for CubeSource {
    fn draw_sample(&self, _: DataSplit, _: SampleExtent, _: u64) -> Result<Sample> {
        unreachable!("calibration reads only maps")
    }

    fn get_map(&self, split: DataSplit, index: u64) -> Result<Option<LabeledMap>> {
        let rng = &mut SmallRng::seed_from_u64(self.first_seed + index);
        Ok(Some(self.generator.generate(split, SampleExtent::Cube(40), rng)))
    }
}

#[test]
fn calibration_repairs_a_model_that_accepts_nothing() {
    let create_source = |first_seed| CubeSource { generator: SceneGenerator::from_templates().unwrap(), first_seed };
    let prior = Calibration { intercept: -20.0, score_threshold: 1.0, ..Calibration::for_family(Family::Compact) };
    let parameters = Model::bundled().read_parameters().unwrap();
    let model = Model::from_parameters(String::new(), String::new(), Family::Compact, prior, &parameters).unwrap();
    let (calibration, map_count) = calibrate_model(&model, &create_source(0), 120).unwrap().expect("enough examples");
    assert_eq!(map_count, 120);
    let [before, after] = [model.clone(), model.with_calibration(calibration, "calibrated").unwrap()]
        .map(|model| evaluate_model(&model, DetectorSettings::default(), &create_source(1000), 16).unwrap());
    assert_eq!(before.match_count, 0);
    assert!(after.get_recall() > Some(0.4) && after.get_precision() > Some(0.9), "{after:?} {calibration:?}");
}

/// Creates a generator from Fabs, nanobodies and antibody-free molecules. Polyalanine copies of the templates stand in
/// for constant domains and for the antibody-free molecules.
fn create_varied_generator() -> SceneGenerator {
    let get_atom_lines = |kind, z| -> Vec<String> {
        let file = write_placed_templates(&[(kind, Pose::translation(0.0, 0.0, z))], StructureFormat::Pdb);
        String::from_utf8(file).unwrap().lines().filter(|line| line.starts_with("ATOM")).map(String::from).collect()
    };
    let to_alanine = |line: &String| {
        let residue_number = line[22..26].trim().parse::<u32>().unwrap() + 500;
        format!("{}ALA{}{residue_number:4}{}", &line[..17], &line[20..22], &line[26..])
    };
    let polyalanine: Vec<String> = get_atom_lines(Kind::Fv, -38.0).iter().map(to_alanine).collect();
    let mut fab = [get_atom_lines(Kind::Fv, 0.0), polyalanine.clone()].concat();
    fab.sort_by_key(|line| line.as_bytes()[21]);
    let directory = tempfile::tempdir().unwrap();
    let write_file = |(index, lines): (usize, &Vec<String>)| {
        let path = directory.path().join(format!("{index}.pdb"));
        std::fs::write(&path, lines.join("\n") + "\nEND\n").unwrap();
        path
    };
    let structures = [fab, get_atom_lines(Kind::Vhh, 0.0), polyalanine];
    SceneGenerator::read(
        &structures.iter().cycle().take(12).enumerate().map(write_file).collect::<Vec<_>>(),
        TemplateSet::bundled(),
    )
    .unwrap()
}

#[test]
fn scenes_cover_every_condition_and_label_only_complete_fabs_at_low_resolution() {
    let generator = create_varied_generator();
    let mut seen = BTreeSet::new();
    for seed in 0..250 {
        let map = generator.generate(DataSplit::Training, SampleExtent::Cube(40), &mut SmallRng::seed_from_u64(seed));
        assert!(map.volume.data.iter().all(|value| value.is_finite()), "{seed}");
        let conditions = map.conditions.unwrap();
        assert_eq!(conditions.antibodies.len(), map.antibodies.len());
        let is_low_resolution = conditions.resolution >= 13.0;
        assert!(is_low_resolution || !conditions.is_negative_stain);
        for (label, antibody) in map.antibodies.iter().zip(&conditions.antibodies) {
            assert!(!is_low_resolution || label.kind == Kind::Fv && antibody.has_constant_domains, "{seed}");
            seen.extend((antibody.strength < 0.2).then(|| "weak".to_owned()));
            seen.extend((antibody.b_factor > 400.0).then(|| "blurred".to_owned()));
            seen.extend((antibody.swing_degrees > 8.0).then(|| "swinging".to_owned()));
        }
        let contents = if map.antibodies.is_empty() { "antibody-free" } else { "antibody" };
        seen.insert(format!("{:?} {contents}", conditions.layout));
        seen.extend(conditions.is_negative_stain.then(|| format!("stain {contents}")));
    }
    for condition in ["weak", "blurred", "swinging", "Lattice antibody-free"] {
        assert!(seen.contains(condition), "{condition} is not in {seen:?}");
    }
    for condition in ["Loose", "Dense", "Symmetric", "stain"] {
        let has_both =
            ["antibody", "antibody-free"].iter().all(|contents| seen.contains(&format!("{condition} {contents}")));
        assert!(has_both, "{condition} is not in {seen:?} with and without antibodies");
    }
}
