//! Training: the Sinkhorn term, learning, and the `train` command.

mod common;

use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, Int64Type};
use common::{crai_batch, oracle};
use crai_batch::geometry::{GridShape, Kind, Point, Pose, Vector, Volume, compute_offset, create_pose, iter_indices};
use crai_batch::model::{Calibration, Family, Model, TwistAxis};
use crai_batch::nn::Device;
use crai_batch::nn::reference::compute_relative_error;
use crai_batch::runtime::CancellationToken;
use crai_batch::store::ResultStore;
use crai_batch::structure::{Structure, StructureFormat, write_structure};
use crai_batch::template::{Template, TemplateSet, write_placed_templates};
use crai_batch::train::backend::{BackendOptions, TrainingState, open_backend};
use crai_batch::train::loss::transport;
use crai_batch::train::recipe::Recipe;
use crai_batch::train::samples::{DataOptions, DataSplit, Label, LabeledMap, Sample, SampleExtent, SampleSource};
use crai_batch::train::validation::ValidationSet;
use crai_batch::train::{RecipeOverrides, TrainingEvent, TrainingOptions, TrainingOutcome, run_training};
use crai_batch::truth::Reference;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use rand::prelude::*;

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn sinkhorn_divergence_and_gradient_match_geomloss() {
    let mut rng = SmallRng::seed_from_u64(1);
    // Masses from nearly even to a few peaks.
    let cases = [([4, 4, 4], 1.0, vec![21]), ([7, 5, 3], 4.0, vec![0, 40, 104]), ([11, 3, 3], 20.0, vec![12, 98])];
    let cases = cases.map(|(size, spread, targets): (GridShape, f64, Vec<usize>)| {
        (size, iter_indices(size).map(|_| rng.random_range(-spread..0.0).exp()).collect::<Vec<_>>(), targets)
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, serde_json::to_vec(&cases).unwrap()).unwrap();
    let oracle_results: [(f64, Vec<f32>); 3] = serde_json::from_str(&oracle("sinkhorn.py", &[file.path()])).unwrap();
    for ((size, masses, targets), (expected, expected_gradient)) in cases.iter().zip(oracle_results) {
        let (value, gradient) = transport::compute_divergence(*size, masses, targets);
        let error = compute_relative_error(&gradient.iter().map(|&g| g as f32).collect::<Vec<_>>(), &expected_gradient);
        assert!(
            (value / expected - 1.0).abs() < 1e-4 && error < 1e-2,
            "{size:?}: {value}, expected {expected}; {error}"
        );
    }
}

/// Fixed samples of templates in noise, for both training and validation.
struct FixedSource(Vec<Sample>);

impl FixedSource {
    fn new(count: usize) -> FixedSource {
        let mut rng = SmallRng::seed_from_u64(2);
        let create_sample = |number: usize| {
            let (kind, size) = (Kind::ALL[number % 2], [26 + number, 20, 21]);
            let centre = size.map(|n| rng.random_range(12.0..2.0 * n as f64 - 12.0));
            let pose = create_pose(centre, [(); 4].map(|()| rng.random_range(-1.0..1.0)));
            let (template, mut input) =
                (Template::for_kind(kind), Volume::from_fn(size, |_| rng.random_range(0.0..0.1)));
            for index in iter_indices(size) {
                let point = pose.inverse_transform_point(&Point::from(index.map(|i| 2.0 * i as f64)));
                let voxel: Vector = ((point - template.origin) / 2.0).map(f64::round);
                if (0..3).all(|a| (0.0..template.density.size[a] as f64).contains(&voxel[a])) {
                    input.data[compute_offset(size, index)] +=
                        template.density.get_value(voxel.map(|i| i as usize).into());
                }
            }
            Sample { input, antibodies: vec![Label { kind, pose }], contents: None }
        };
        FixedSource((0..count).map(create_sample).collect())
    }
}

impl SampleSource for FixedSource {
    fn draw_sample(&self, _: DataSplit, _: SampleExtent, seed: u64) -> crai_batch::error::Result<Sample> {
        Ok(self.0[seed as usize % self.0.len()].clone())
    }

    fn get_map(&self, _: DataSplit, _: u64) -> crai_batch::error::Result<Option<LabeledMap>> {
        Err(crai_batch::error::Error::new(crai_batch::error::ErrorKind::InvalidDataset, "it has only samples"))
    }
}

#[test]
fn narrow_published_network_fits_small_dataset() {
    let (source, family) = (FixedSource::new(4), Family::Published);
    let recipe = Recipe { width: 8, batch_size: 2, learning_rate: 1e-2, ..Recipe::for_family(family) };
    let validation = ValidationSet::draw(&source, &recipe, 4).unwrap();
    let (options, state) = (
        BackendOptions { device: Device::Cpu, sample_reuse: None },
        TrainingState::new(recipe.initialize_parameters().unwrap()),
    );
    let mut backend = open_backend(options, &recipe, state, Arc::new(source)).unwrap();
    // The step at which each peak converges to its target cell depends on the processor's rounding.
    loop {
        let state = backend.export_state().unwrap();
        let model = Model::from_parameters(
            String::new(),
            String::new(),
            family,
            Calibration::for_family(family),
            &state.parameters,
        );
        let point = validation.validate(&model.unwrap(), &recipe, state.step).unwrap();
        let metrics = &point.detection;
        if metrics.f1 == Some(1.0)
            && metrics.threshold > Some(0.5)
            && metrics.distance < Some(0.5)
            && metrics.angle < Some(5.0)
        {
            return assert!(state.step > 0);
        }
        assert!(state.step < 1500, "{point:?}");
        for _ in 0..25 {
            backend.run_step().unwrap();
        }
    }
}

fn create_structure_directory() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    std::fs::create_dir(directory.path().join("structures")).unwrap();
    for number in 0..4 {
        let placed = [(Kind::Fv, Pose::identity()), (Kind::Vhh, Pose::translation(45.0, 5.0 * f64::from(number), 0.0))];
        std::fs::write(
            directory.path().join(format!("structures/{number}.cif")),
            write_placed_templates(&placed, StructureFormat::Cif),
        )
        .unwrap();
    }
    directory
}

fn build_command(directory: &Path, arguments: &str) -> Command {
    let mut build_command = crai_batch();
    build_command.current_dir(directory).args(arguments.split_whitespace());
    build_command
}

const SMALL_TRAINING_ARGS: &str =
    "train --structures structures --name quick --side 16 --batch 2 --validation-samples 2 --calibration-maps 0";

/// Runs `train` and returns its standard error, as `Err` if it failed.
fn run_train(directory: &Path, options: &str) -> Result<String, String> {
    let output = build_command(directory, &format!("{SMALL_TRAINING_ARGS} {options}")).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    if output.status.success() { Ok(stderr) } else { Err(stderr) }
}

fn load_model(directory: &Path, output: &str) -> Model {
    Model::load(&directory.join(output).join("model.safetensors")).unwrap()
}

/// Returns the number and the loss of each training step.
fn read_losses(directory: &Path, output: &str) -> Vec<(i64, f64)> {
    let file = std::fs::File::open(directory.join(output).join("curves.parquet")).unwrap();
    let batch = ParquetRecordBatchReader::try_new(file, 1000).unwrap().next().unwrap().unwrap();
    let (steps, losses) = (batch["step"].as_primitive::<Int64Type>(), batch["loss"].as_primitive::<Float64Type>());
    let rows = (0..batch.num_rows()).filter(|&row| batch["part"].as_string::<i32>().value(row) == "training");
    rows.map(|row| (steps.value(row), losses.value(row))).collect()
}

#[test]
fn interrupted_and_killed_training_resumes_to_identical_model() {
    let temporary = create_structure_directory();
    let directory = temporary.path();
    // The step count does not affect the published network's schedule, and no run can finish before its signal.
    let network = "--network published --width 2";
    let mut last_step = 0;
    for signal in [rustix::process::Signal::INT, rustix::process::Signal::KILL] {
        let arguments = format!("{SMALL_TRAINING_ARGS} {network} --steps 1000000 -o resumed --validate-every 2");
        let mut child = build_command(directory, &arguments).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(lines.by_ref().filter(|line| line.contains("training loss")).take(2).count(), 2);
        rustix::process::kill_process(rustix::process::Pid::from_child(&child), signal).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(signal.as_raw()));
        assert_eq!(lines.any(|line| line.starts_with("stopped after step")), signal == rustix::process::Signal::INT);
        let previous_step = std::mem::replace(&mut last_step, read_losses(directory, "resumed").last().unwrap().0);
        assert!(last_step > previous_step);
    }
    let options = format!("{network} --steps {}", last_step + 2);
    assert!(!run_train(directory, &format!("{options} -o resumed --threads 3")).unwrap().contains("from step 0"));
    run_train(directory, &format!("{options} -o uninterrupted --threads 1")).unwrap();
    assert!(load_model(directory, "resumed").as_bytes() == load_model(directory, "uninterrupted").as_bytes());
    assert_eq!(read_losses(directory, "resumed"), read_losses(directory, "uninterrupted"));
    assert!(read_losses(directory, "resumed").iter().map(|point| point.0).eq(1..=last_step + 2));
}

#[test]
fn cancelled_compact_training_resumes_to_identical_model() {
    let temporary = create_structure_directory();
    let directory = temporary.path();
    let run_until = |output: &str, thread_count, cancelled_step: Option<u32>| {
        let data =
            DataOptions { structures: vec![directory.join("structures")], dataset: None, simulated_fraction: 0.5 };
        let options = TrainingOptions {
            model_name: Some("quick".into()),
            overrides: RecipeOverrides {
                step_count: Some(5),
                batch_size: Some(2),
                crop_size: Some(16),
                ..Default::default()
            },
            validation_interval: Some(3),
            validation_sample_count: 2,
            calibration_map_count: 0,
            thread_count: Some(thread_count),
            ..TrainingOptions::new(data, directory.join(output))
        };
        let token = CancellationToken::new();
        let observer = |event: TrainingEvent| match event {
            TrainingEvent::Validated { curves, .. } if curves.last().map(|point| point.step) == cancelled_step => {
                token.cancel()
            }
            _ => {}
        };
        run_training(&options, &observer, &token).unwrap()
    };
    assert!(matches!(run_until("resumed", 2, Some(3)), TrainingOutcome::Cancelled { step: 3 }));
    run_until("resumed", 3, None);
    run_until("uninterrupted", 1, None);
    assert!(load_model(directory, "resumed").as_bytes() == load_model(directory, "uninterrupted").as_bytes());
}

#[test]
fn foreign_and_edited_files_are_preserved_and_unrecorded_training_resumes() {
    let temporary = create_structure_directory();
    let (directory, network) = (temporary.path(), "--network published --width 2");
    std::fs::write(directory.join("curves.html"), "user data").unwrap();
    assert!(run_train(directory, &format!("{network} --steps 1 -o .")).unwrap_err().contains("curves.html"));
    run_train(directory, &format!("{network} --steps 1")).unwrap();
    std::fs::remove_dir_all(directory.join("trained/.crai-batch")).unwrap();
    run_train(directory, &format!("{network} --steps 2")).unwrap();
    std::fs::write(directory.join("trained/model.safetensors"), "user data").unwrap();
    assert!(run_train(directory, &format!("{network} --steps 3")).unwrap_err().contains("model.safetensors"));
    for path in ["curves.html", "trained/model.safetensors"] {
        assert_eq!(std::fs::read_to_string(directory.join(path)).unwrap(), "user data");
    }
}

#[test]
fn zero_learning_rate_changes_nothing_and_is_not_recommended() {
    let temporary = create_structure_directory();
    let arguments = "train --structures structures --from bundled --steps 3 --side 16 --batch 2 --validation-samples 1";
    let output = build_command(temporary.path(), &format!("{arguments} --rate 0")).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(log.contains("keep using the initial model") && !log.contains("run --model"), "{log}");
    assert_eq!(load_model(temporary.path(), "trained").digest(), Model::bundled().digest());
}

#[test]
fn model_that_validates_worse_is_not_recommended_and_best_model_is_kept() {
    let temporary = create_structure_directory();
    let log = run_train(temporary.path(), "--from bundled --steps 3 --rate 1").unwrap();
    assert!(log.contains("keep using the initial model") && !log.contains("run --model"), "{log}");
    assert!(log.contains("2 validation maps, simulated") && log.contains("initial model   "), "{log}");
    let best = Model::load(&temporary.path().join("trained/best.safetensors")).unwrap();
    assert_eq!(best.digest(), Model::bundled().digest());
    assert_ne!(load_model(temporary.path(), "trained").digest(), best.digest());
}

#[test]
fn validation_f1_uses_thresholds_of_model() {
    let (source, recipe) = (FixedSource::new(2), Recipe::for_family(Family::Compact));
    let pad = |sample: &Sample| {
        let get_value = |index: [usize; 3]| {
            if (0..3).all(|axis| index[axis] < sample.input.size[axis]) { sample.input.get_value(index) } else { 0.0 }
        };
        Sample { input: Volume::from_fn([32; 3], get_value), ..sample.clone() }
    };
    let validation = ValidationSet::draw(&FixedSource(source.0.iter().map(pad).collect()), &recipe, 2).unwrap();
    let (parameters, bundled) = (Model::bundled().read_parameters().unwrap(), *Model::bundled().calibration());
    let [permissive, strict] = [0.0, 1.0].map(|score_threshold| {
        let calibration = Calibration { score_threshold, fit_floor: 0.0, ..bundled };
        let model =
            Model::from_parameters(String::new(), String::new(), Family::Compact, calibration, &parameters).unwrap();
        validation.validate(&model, &recipe, 0).unwrap().detection
    });
    assert!(strict.f1 > Some(0.0) && strict.f1 == permissive.f1, "{strict:?}");
    assert!(strict.accepted_f1 == Some(0.0) && permissive.accepted_f1 > Some(0.0), "{strict:?} {permissive:?}");
}

#[test]
fn resume_requires_equal_options_and_preserves_model() {
    let temporary = create_structure_directory();
    let (directory, network) = (temporary.path(), "--network published --width 2");
    run_train(directory, &format!("{network} --steps 2")).unwrap();
    let first = load_model(directory, "trained").digest();
    assert!(run_train(directory, &format!("{network} --steps 2")).unwrap().contains("raise --steps"));
    let error = run_train(directory, &format!("{network} --steps 3 --transport 0")).unwrap_err();
    assert!(error.contains("has transport 1.0, but 0.0 was requested"), "{error}");
    run_train(directory, &format!("{network} --steps 2 --seed 1 -o other")).unwrap();
    assert_ne!(load_model(directory, "other").digest(), first);

    let checkpoint = directory.join("trained/checkpoint.safetensors");
    std::fs::write(&checkpoint, "truncated").unwrap();
    assert!(run_train(directory, &format!("{network} --steps 3")).unwrap_err().contains("corrupt"));
    std::fs::remove_file(checkpoint).unwrap();
    assert!(run_train(directory, &format!("{network} --steps 3")).unwrap_err().contains("would be replaced"));
    assert_eq!(load_model(directory, "trained").digest(), first);
    assert!(run_train(directory, "--width 2 -o compact").unwrap_err().contains("only to the published network"));
    let huge = build_command(directory, "train --structures structures --side 256 --batch 1024").output().unwrap();
    assert!(String::from_utf8_lossy(&huge.stderr).contains("lower --batch or --side"));
}

#[test]
fn fine_tuning_freezes_statistics_by_default_and_records_provenance() {
    let temporary = create_structure_directory();
    let directory = temporary.path();
    run_train(directory, "--from bundled --steps 2 --seed 7 -o frozen").unwrap();
    run_train(directory, "--from frozen/model.safetensors --steps 2 --seed 7 --update-statistics").unwrap();
    let [bundled, frozen, updated] =
        [Model::bundled(), load_model(directory, "frozen"), load_model(directory, "trained")]
            .map(|model| model.read_parameters().unwrap().values);
    for key in bundled.keys().into_iter().filter(|key| key.1.is_statistic()) {
        assert!(frozen[key] == bundled[key] && updated[key] != bundled[key], "{key:?}");
    }
    let tuned = load_model(directory, "trained");
    assert_ne!(tuned.digest(), Model::bundled().digest());
    for fragment in ["2 of 2 steps", r#""seed":7"#, r#""structures":["structures"]"#, Model::bundled().provenance()] {
        assert!(tuned.provenance().contains(fragment), "{}", tuned.provenance());
    }
    for arguments in
        ["simulate structures/0.cif", "run simulated/0.mrc.gz --model trained/model.safetensors --device cpu"]
    {
        let output = build_command(directory, arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn curves_page_shows_each_validation() {
    let temporary = create_structure_directory();
    run_train(temporary.path(), "--steps 4 --validate-every 2").unwrap();
    assert!(build_command(temporary.path(), "report trained").output().unwrap().status.success());
    let (page, profile) = (temporary.path().join("trained/report.html"), temporary.path().join("profile"));
    assert!(std::fs::read(&page).unwrap() == std::fs::read(page.with_file_name("curves.html")).unwrap());
    let mut browser = Command::new("chromium");
    browser.args(["--headless", "--disable-background-networking", "--disable-component-update", "--dump-dom"]);
    browser.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    let output = browser.arg(format!("--user-data-dir={}", profile.display())).arg(page).output().unwrap();
    let document = String::from_utf8(output.stdout).unwrap();
    for text in ["<h1>Training of quick</h1>", "<title>Validation, 4: ", "<title>Training, 2: "] {
        assert!(document.contains(text), "{text}");
    }
}

#[test]
fn ablate_trains_each_variant_and_stores_the_twist_axis() {
    let temporary = create_structure_directory();
    let directory = temporary.path();
    let arguments = "ablate --structures structures --width 2 --side 16 --batch 2 --steps 2 --validation-samples 3";
    let [first, second] = [(); 2].map(|()| build_command(directory, arguments).output().unwrap());
    assert!(first.status.success() && first.stdout == second.stdout, "{first:?} {second:?}");
    assert!(!String::from_utf8(second.stderr).unwrap().contains("training from step"));

    let models = ["full", "no-transport", "y-axis"].map(|name| load_model(directory, &format!("ablations/{name}")));
    assert_eq!(
        models.each_ref().map(|model| model.calibration().twist_axis),
        [TwistAxis::Z, TwistAxis::Z, TwistAxis::Y]
    );
    let [full, no_transport, y_axis] = models.map(|model| model.read_parameters().unwrap().values);
    assert!(full != no_transport && full != y_axis);
    let table = std::fs::read_to_string(directory.join("ablations/ablations.csv")).unwrap();
    for variant in ["full", "no-transport", "plain-suppression", "y-axis"] {
        assert!(["thresh", "num"].iter().all(|setting| table.contains(&format!("\n{variant},{setting},"))), "{table}");
    }
    run_train(directory, "--from ablations/y-axis/model.safetensors --steps 1").unwrap();
    assert_eq!(load_model(directory, "trained").calibration().twist_axis, TwistAxis::Y);
}

/// The variable domains of a T-cell receptor (PDB 1OGA): β, then α.
const RECEPTOR_SEQUENCES: [&str; 2] = [
    "GITQSPKYLFRKEGQNVTLSCEQNLNHDAMYWYRQDPGQGLRLIYYSQIVNDFQKGDIAEGYSVSREKKESFPLTVTSAQKNPTAFYLCASSSRSSYEQYFGPGTRLTVT",
    "QLLEQSPQFLSIQEGENLTVYCNSSSVFSSLQWYRQEPGEGPVLLVTVVTGGEVKKLKRLTFQFGDARKDSSLHITAAQPGDTGLYLCAGAGSQGNLIFGKGTKLSVK",
];

/// Returns an Fv backbone at `pose` with the sequence of a T-cell receptor, on the chains `H1` and `L1`.
fn create_receptor(pose: Pose) -> Vec<u8> {
    let [mut fv, vhh] = Kind::ALL.map(|kind| Template::for_kind(kind).clone());
    for (domain, sequence) in fv.backbone.chunk_by_mut(|a, b| a.chain_type == b.chain_type).zip(RECEPTOR_SEQUENCES) {
        domain.iter_mut().zip(sequence.bytes().cycle()).for_each(|(residue, letter)| residue.letter = letter);
    }
    let templates = TemplateSet::new(vec![(Kind::Fv, fv), (Kind::Vhh, vhh)]).unwrap();
    write_structure(&templates.place_templates(&[(Kind::Fv, pose)]), StructureFormat::Cif, None)
}

/// Returns a directory with four antibody structures and four receptors, and their `tcr.safetensors`.
fn create_receptor_directory() -> tempfile::TempDir {
    let directory = create_structure_directory();
    for number in 0..4 {
        let pose = Pose::new(Vector::x() * f64::from(number), Vector::y() * f64::from(number));
        std::fs::write(directory.path().join(format!("structures/receptor{number}.cif")), create_receptor(pose))
            .unwrap();
    }
    let arguments =
        "templates structures --reference structures/receptor1.cif --chains H1,L1 --class tcr -o tcr.safetensors";
    let log = String::from_utf8(build_command(directory.path(), arguments).output().unwrap().stderr).unwrap();
    assert!(log.contains("Averaged 4 members of class tcr from 8 structures"), "{log}");
    directory
}

#[test]
fn receptors_and_antibodies_are_never_labelled_as_each_other() {
    let temporary = create_receptor_directory();
    let templates = TemplateSet::load(&temporary.path().join("tcr.safetensors")).unwrap();
    let list_kinds = |name: &str, templates: &TemplateSet| -> Vec<String> {
        let structure = Structure::read(&temporary.path().join("structures").join(name)).unwrap();
        let reference = Reference::with_templates(vec![(String::new(), structure)], &[], templates).unwrap();
        reference.collect_antibodies().iter().map(|antibody| antibody.kind.name().to_owned()).collect()
    };
    assert_eq!(list_kinds("receptor2.cif", &templates), ["tcr"]);
    assert_eq!(list_kinds("0.cif", TemplateSet::bundled()), ["fv", "vhh"]);
    assert!(
        list_kinds("receptor2.cif", TemplateSet::bundled()).is_empty() && list_kinds("0.cif", &templates).is_empty()
    );

    for (options, expected) in [
        ("0.cif --chains H1,L1 --class tcr", "it is an antibody"),
        ("receptor0.cif --chains H1,L1 --class fv", "reserved for antibodies"),
        ("receptor0.cif --chains H1,X --class tcr", "no chain X"),
        ("receptor0.cif --chains H1:1-20 --class tcr", "50 to 255"),
        ("receptor0.cif --chains H1,H1 --class tcr", "overlap"),
    ] {
        let arguments = format!("templates structures --reference structures/{options}");
        let output = build_command(temporary.path(), &arguments).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && log.contains(expected), "{options}: {log}");
    }
}

#[test]
fn custom_class_is_trained_detected_scored_and_placed() {
    let temporary = create_receptor_directory();
    let directory = temporary.path();
    // The bundled weights already detect this backbone, so the rate is 0. The validation samples must hold whole
    // domains, because they determine the 8-bit activation ranges.
    let arguments = SMALL_TRAINING_ARGS.replace("--validation-samples 2", "--validation-samples 8 --final-side 48")
        + " --templates tcr.safetensors --from bundled --steps 1 --rate 0 --verifier-steps 4 --verifier-samples 4";
    let output = build_command(directory, &arguments).output().unwrap();
    assert!(output.status.success() && String::from_utf8(output.stderr).unwrap().contains("verifier round 4 of 4"));
    let model = load_model(directory, "trained");
    assert_eq!(model.get_templates(), &TemplateSet::load(&directory.join("tcr.safetensors")).unwrap());
    assert!(model.get_verifier().is_some() && model.name() == "quick");
    assert!(
        run_train(directory, "--from bundled --steps 2 --rate 0 --final-side 48").unwrap_err().contains("templates")
    );

    let run_command = |arguments: &str| {
        let output = build_command(directory, arguments).output().unwrap();
        assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    run_command("simulate structures/receptor3.cif --resolution 5 -o maps");
    let line =
        run_command("run maps/manifest.csv --model trained/model.safetensors --threshold 0.01 --json -o results");
    let entry: serde_json::Value = serde_json::from_str(&line).unwrap();
    assert_eq!(
        (&entry["n_custom"], &entry["n_fv"], &entry["detections"][0]["kind"]),
        (&1.into(), &0.into(), &"tcr".into()),
        "{entry}"
    );
    let store = ResultStore::open(&directory.join("results")).unwrap();
    let (matches, metrics) =
        store.read_snapshot(|tables| Ok((tables.read_matches()?, tables.read_metrics()?))).unwrap();
    let kind = Kind::from_name("tcr");
    assert!(matches!(&matches[..], [row] if row.true_kind == kind && row.rmsd.unwrap() < 2.0), "{matches:?}");
    assert!(metrics.iter().all(|metric| metric.kind.is_none() || metric.kind == kind) && metrics[0].hits == 1);
    let placed = Structure::read(&directory.join("results/structures/receptor3.cif")).unwrap();
    assert_eq!(placed.chains.iter().map(|chain| &*chain.name).collect::<Vec<_>>(), ["A1", "B1"]);
}
