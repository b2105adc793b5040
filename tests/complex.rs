//! Whole Fabs, the user's own models, antigen docking and contacts, from the library and from `run`.

mod common;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use common::shared;
use crai_batch::antibody::{ConstantDomains, ConstantTemplate, find_antibodies};
use crai_batch::geometry::{Kind, Point, Pose, Vector};
use crai_batch::map::{Grid, MapOptions, read_map, write_mrc};
use crai_batch::modeling::{AntibodyModel, AntigenModel, AntigenSource, Complex, DensityMap, build_complex};
use crai_batch::schema::rows::{AntigenStatus, ComplexStatus, ContactRow, DetectionRow, EntryRow, Keyed};
use crai_batch::simulate::{ImagingOptions, Scatterer, simulate_map};
use crai_batch::store::ResultStore;
use crai_batch::structure::{Atom, Chain, Structure, StructureFormat, write_structure};
use crai_batch::template::place_templates;

/// An arbitrary pose, for the Fv and for models in a foreign frame.
fn get_test_pose() -> Pose {
    Pose::new(Vector::new(40.0, -25.0, 60.0), Vector::new(0.7, -1.9, 0.4))
}

fn create_structure(chains: impl IntoIterator<Item = Chain>) -> Structure {
    Structure { chains: chains.into_iter().collect(), operators: Vec::new() }
}

fn transform_chains<'a>(chains: impl IntoIterator<Item = &'a Chain>, pose: Pose) -> Structure {
    create_structure(chains.into_iter().map(|chain| chain.transform_residues(|_| Some(pose))))
}

/// Returns a Fab in the template frame, with the constant domains of `template` at `elbow_pose`.
fn create_fab(template: &ConstantTemplate, elbow_pose: Pose) -> Structure {
    let mut fab = place_templates(&[(Kind::Fv, Pose::identity())]);
    for (chain, constant) in fab.chains.iter_mut().zip(&template.chains) {
        chain.append_renumbered(&constant.transform_residues(|_| Some(elbow_pose)));
    }
    fab
}

/// Simulates a 5 Å map of structures, each with an occupancy.
fn simulate_grid(parts: &[(&Structure, f32)]) -> Grid {
    let to_scatterers = |&(structure, weight): &(&Structure, f32)| -> Vec<_> {
        structure.atoms().map(|atom| Scatterer { position: atom.position(), weight, b_factor: 0.0 }).collect()
    };
    let atoms: Vec<_> = parts.iter().flat_map(to_scatterers).collect();
    let imaging =
        ImagingOptions { resolution: 5.0, noise: 0.05, voxel_size: 2.0, box_size: None, level_count: None, seed: 1 };
    let (volume, origin) = simulate_map(&atoms, &imaging).unwrap();
    Grid { origin, volume }
}

/// Builds the complex for an Fv at the origin of `grid`, which is rotated to [`get_test_pose`] in the map frame.
fn build_at_test_pose(grid: &Grid, models: &[AntibodyModel], antigen: AntigenSource) -> Complex {
    let map = DensityMap { grid, grid_to_map: get_test_pose() };
    build_complex(
        &map,
        &[(Kind::Fv, get_test_pose() * Pose::translation(0.5, 0.3, 0.0))],
        models,
        antigen,
        crai_batch::TemplateSet::bundled(),
    )
    .unwrap()
}

fn compute_rmsd<'a>(a: impl IntoIterator<Item = &'a Atom>, b: impl IntoIterator<Item = &'a Atom>) -> f64 {
    let squares: Vec<f64> = a.into_iter().zip(b).map(|(a, b)| (a.position() - b.position()).norm_squared()).collect();
    (squares.iter().sum::<f64>() / squares.len() as f64).sqrt()
}

#[test]
fn constant_domains_are_found_at_every_elbow_and_never_on_a_bare_fv() {
    let mut angles = Vec::new();
    for template in ConstantTemplate::get_bundled() {
        for pose in &template.elbow_poses {
            let elbow_pose = pose * Pose::new(Vector::new(1.0, -1.0, 0.0), Vector::x() * 0.03);
            let fab = create_fab(template, elbow_pose);
            let complex = build_at_test_pose(&simulate_grid(&[(&fab, 1.0)]), &[], AntigenSource::None);
            let (placed, expected) = (complex.to_structure(), transform_chains(&fab.chains, get_test_pose()));
            assert_eq!(placed.atoms().count(), expected.atoms().count());
            assert!(compute_rmsd(placed.atoms(), expected.atoms()) < 0.8);
            angles.push(complex.antibodies[0].elbow_angle.unwrap());
            assert!(
                (f64::from(angles[angles.len() - 1]) - template.domains.compute_elbow_angle(&elbow_pose)).abs() < 3.0
            );
        }
    }
    assert!(angles.iter().any(|&angle| angle < 135.0) && angles.iter().any(|&angle| angle > 215.0), "{angles:?}");
    let fv = place_templates(&[(Kind::Fv, Pose::identity())]);
    assert_eq!(
        build_at_test_pose(&simulate_grid(&[(&fv, 1.0)]), &[], AntigenSource::None).antibodies[0].elbow_angle,
        None
    );
}

#[test]
fn own_model_is_bent_to_the_maps_elbow_and_loses_unsupported_constant_domains() {
    let template = &ConstantTemplate::get_bundled()[0];
    let fab = create_fab(template, template.elbow_poses[0]);
    let model = transform_chains(&create_fab(template, template.elbow_poses[3]).chains, get_test_pose().inverse());
    let models = AntibodyModel::extract_all("own", &model).unwrap();
    let placed = build_at_test_pose(&simulate_grid(&[(&fab, 1.0)]), &models, AntigenSource::None).to_structure();
    assert!(placed.chains.iter().zip(&model.chains).all(|(placed, original)| placed.labels == original.labels));
    assert!(compute_rmsd(placed.atoms(), transform_chains(&fab.chains, get_test_pose()).atoms()) < 0.3);

    let fv = place_templates(&[(Kind::Fv, Pose::identity())]);
    let placed = build_at_test_pose(&simulate_grid(&[(&fv, 1.0)]), &models, AntigenSource::None).to_structure();
    assert_eq!(placed.atoms().count(), fv.atoms().count());
}

#[test]
fn every_antigen_copy_is_docked_and_an_absent_antigen_is_doubtful() {
    let [kappa, lambda] = ConstantTemplate::get_bundled() else { panic!("there are two templates") };
    let fab = create_fab(lambda, lambda.elbow_poses[0]);
    // A CL domain serves as the antigen, so the Fab's own constant domains are decoys.
    let antigen = create_structure([kappa.chains[1].clone()]);
    let centre = antigen.atoms().map(|atom| atom.position().coords).sum::<Vector>() / antigen.atoms().count() as f64;
    let copies =
        [([0.0, 0.0, 36.0], [1.0, 0.0, 0.5]), ([55.0, 10.0, 30.0], [0.0, 2.0, -1.0])].map(|(position, rotation)| {
            transform_chains(&antigen.chains, Pose::new(position.into(), rotation.into()) * Pose::from(-centre))
        });
    let model = AntigenModel::new(&antigen).unwrap();
    let grid = simulate_grid(&[(&fab, 1.0), (&copies[0], 1.0), (&copies[1], 0.6)]);
    let complex = build_at_test_pose(&grid, &[], AntigenSource::Model(&model));
    assert_eq!(complex.antigen_chains.iter().map(|chain| &chain.name).collect::<Vec<_>>(), ["L", "L_2"]);
    for (docked, copy) in complex.antigen_chains.iter().zip(&copies) {
        assert!(compute_rmsd(&docked.atoms, transform_chains(&copy.chains, get_test_pose()).atoms()) < 0.5);
    }
    let fab_atoms: Vec<_> = complex.antibodies[0].chains.iter().flat_map(|chain| &chain.atoms).collect();
    let mut contacts = complex.contacts.iter().peekable();
    for (chain, copy) in complex.antigen_chains.iter().zip(["1", "2"]) {
        for (label, atoms) in chain.iter_labeled_residues() {
            let distances = atoms.iter().flat_map(|a| fab_atoms.iter().map(|b| (a.position() - b.position()).norm()));
            let distance = distances.fold(f64::INFINITY, f64::min);
            match contacts.next_if(|contact| contact.copy.as_deref() == Some(copy) && contact.residue == *label) {
                Some(contact) => assert!((f64::from(contact.distance) - distance).abs() < 1e-3 && distance < 13.0),
                None => assert!(distance > 4.5, "{label:?}"),
            }
        }
    }
    assert!(contacts.next().is_none() && complex.contacts.iter().any(|contact| contact.distance > 4.5));

    let complex = build_at_test_pose(&simulate_grid(&[(&fab, 1.0)]), &[], AntigenSource::Model(&model));
    assert!(complex.docking.unwrap().copies.is_empty() && complex.contacts.is_empty());
}

/// Returns `chain` with a straight tail of `length` glycines that starts at `start`. Their pLDDT is 30, and that of the
/// other residues 90.
fn append_tail(chain: &Chain, start: Point, direction: Vector, length: usize) -> Chain {
    let mut tail = String::new();
    for (index, name) in (0..4 * length).zip(["N", "CA", "C", "O"].iter().cycle()) {
        let [x, y, z] = (start + direction.normalize() * 0.85 * index as f64).into();
        tail += &format!("ATOM  {index:5}  {name:3} GLY A{:4}    {x:8.3}{y:8.3}{z:8.3}  1.00 30.00\n", index / 4 + 1);
    }
    let mut extended = chain.clone();
    extended.atoms.iter_mut().for_each(|atom| atom.b_factor = 90.0);
    extended.append_renumbered(&Structure::from_bytes(tail.as_bytes()).unwrap().chains[0]);
    extended
}

#[test]
fn predicted_complex_serves_as_both_models_and_loses_its_tails() {
    let [kappa, lambda] = ConstantTemplate::get_bundled() else { panic!("there are two templates") };
    let fab = create_fab(lambda, lambda.elbow_poses[0]);
    let domain = &kappa.chains[1];
    let centre = domain.atoms.iter().map(|atom| atom.position().coords).sum::<Vector>() / domain.atoms.len() as f64;
    let mut antigen = transform_chains([domain], Pose::new(Vector::z() * 33.0, Vector::x()) * Pose::from(-centre));
    antigen.chains[0].name = "A".into();
    let grid = simulate_grid(&[(&fab, 1.0), (&antigen, 1.0)]);
    let build = |antibody: &Structure, antigen: &Structure| {
        let (models, model) =
            (AntibodyModel::extract_all("own", antibody).unwrap(), AntigenModel::new(antigen).unwrap());
        build_at_test_pose(&grid, &models, AntigenSource::Model(&model))
    };
    let expected = build(&fab, &antigen);

    // The antigen's tail passes the antibody, and the light chain has a tag.
    let tail = append_tail(&antigen.chains[0], Point::new(0.0, 22.0, 36.0), -Vector::z(), 90);
    let tagged = append_tail(&fab.chains[1], Point::new(40.0, 0.0, -50.0), Vector::x(), 20);
    let prediction = create_structure([fab.chains[0].clone(), tagged, tail]);
    let actual = build(&prediction, &prediction);
    let list_residues = |complex: &Complex| complex.contacts.iter().map(|contact| contact.residue).collect::<Vec<_>>();
    let [actual_residues, expected_residues] = [&actual, &expected].map(list_residues);
    assert!(!expected_residues.is_empty() && actual_residues == expected_residues, "{actual_residues:?}");
    assert_eq!(actual.antigen_chains.iter().map(|chain| chain.labels.len()).collect::<Vec<_>>(), [domain.labels.len()]);
    assert!(compute_rmsd(&actual.antigen_chains[0].atoms, &expected.antigen_chains[0].atoms) < 0.3);
    assert!(actual.antibodies[0].chains[1].labels.len() <= fab.chains[1].labels.len() + 3);
}

#[test]
fn whole_igg_gives_one_fab_and_scfv_gives_one_chain() {
    let template = &ConstantTemplate::get_bundled()[0];
    let fab = create_fab(template, template.elbow_poses[0]);
    let grid = simulate_grid(&[(&fab, 1.0)]);
    let expected = transform_chains(&fab.chains, get_test_pose());
    let place_model = |model: &Structure| {
        let models = AntibodyModel::extract_all("own", model).unwrap();
        assert_eq!(models.len(), 1);
        build_at_test_pose(&grid, &models, AntigenSource::None).to_structure()
    };

    // Two more copies of CH1 serve as the Fc.
    let mut arm = create_fab(template, template.elbow_poses[2]);
    for offset in [60.0, 100.0] {
        arm.chains[0]
            .append_renumbered(&template.chains[0].transform_residues(|_| Some(Pose::translation(offset, 0.0, 0.0))));
    }
    let mut other_arm = transform_chains(&arm.chains, Pose::translation(0.0, 120.0, 0.0));
    other_arm.chains.iter_mut().for_each(|chain| chain.name += "B");
    let placed = place_model(&create_structure([arm.chains, other_arm.chains].concat()));
    for (placed, expected) in placed.chains.iter().zip(&expected.chains) {
        assert!((0..=3).contains(&(placed.labels.len() - expected.labels.len())));
        assert!(compute_rmsd(&placed.atoms, &expected.atoms) < 0.5);
    }

    let fv = place_templates(&[(Kind::Fv, Pose::identity())]);
    let mut scfv = append_tail(&fv.chains[1], Point::new(40.0, 0.0, 0.0), Vector::x(), 15);
    scfv.append_renumbered(&fv.chains[0]);
    let placed = place_model(&create_structure([scfv]));
    let [chain] = &placed.chains[..] else { panic!("an scFv has one chain") };
    let heavy_atoms = &chain.atoms[chain.atoms.len() - fv.chains[0].atoms.len()..];
    assert!(compute_rmsd(heavy_atoms, &expected.chains[0].atoms) < 0.5);
    assert!(chain.labels.len() <= fv.chains.iter().map(|chain| chain.labels.len()).sum::<usize>() + 6);
}

/// Stored results record this digest. A new value belongs in the changelog.
#[test]
fn bundled_constant_domains_have_not_changed() {
    assert_eq!(crai_batch::modeling::get_asset_digest(), "d5ca9be79b3c1495");
}

/// Returns a directory with the demo map of a Fab and a nanobody as `a.mrc.gz`.
fn create_demo_directory() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    let map = Path::new(env!("CARGO_MANIFEST_DIR")).join("manifests/demo/6zcz.mrc.gz");
    fs::copy(map, directory.path().join("a.mrc.gz")).unwrap();
    directory
}

#[test]
fn changed_model_rebuilds_the_complex_without_the_network() {
    let directory = create_demo_directory();
    let (model_path, complex_path) =
        (directory.path().join("own.pdb"), directory.path().join("results/complexes/a.mrc.gz.cif"));
    let (screened, screened_detections, _) = run_and_read(directory.path(), &["a.mrc.gz"]);
    let mut revisions = vec![screened[0].revision];
    let mut run_with_model = || {
        let (mut entries, detections, _) = run_and_read(directory.path(), &["a.mrc.gz", "--antibody-model", "own.pdb"]);
        let entry = entries.remove(0);
        assert_eq!(entry.seconds, screened[0].seconds, "only screening sets the durations");
        assert!(detections.iter().map(|row| row.row.pose).eq(screened_detections.iter().map(|row| row.row.pose)));
        revisions.push(entry.revision);
        let modelled = detections.into_iter().filter(|detection| detection.row.antibody.model.is_some());
        modelled.map(|detection| detection.row.kind).collect::<Vec<_>>()
    };
    // The two files have the same size and modification time.
    for kind in Kind::ALL {
        let mut bytes = write_structure(&place_templates(&[(kind, Pose::identity())]), StructureFormat::Pdb, None);
        bytes.resize(200_000, b'\n');
        fs::write(&model_path, bytes).unwrap();
        fs::File::options().write(true).open(&model_path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        assert_eq!(run_with_model(), [kind]);
    }
    let complex = fs::read(&complex_path).unwrap();
    run_with_model();
    fs::remove_file(&complex_path).unwrap();
    run_with_model();
    assert!(fs::read(&complex_path).unwrap() == complex);
    assert_eq!(revisions.windows(2).map(|pair| pair[1] > pair[0]).collect::<Vec<_>>(), [true, true, false, true]);
}

#[test]
fn threshold_rebuilds_the_complexes_whose_maps_exist() {
    let directory = create_demo_directory();
    let get_path = |name: &str| directory.path().join(name);
    for name in ["b.mrc.gz", "c.mrc.gz"] {
        fs::copy(get_path("a.mrc.gz"), get_path(name)).unwrap();
    }
    let names = ["a.mrc.gz", "b.mrc.gz", "c.mrc.gz"];
    let (entries, ..) = run_and_read(directory.path(), &[&names[..], &["--threshold", "1"]].concat());
    assert!(entries.iter().all(|entry| entry.modeling.complex_status.is_none()));

    // The command names only the first map, and the third is absent.
    fs::rename(get_path(names[2]), get_path("absent")).unwrap();
    let (entries, detections, _) = run_and_read(directory.path(), &[names[0], "--threshold", "0.9"]);
    let statuses: Vec<_> =
        entries.iter().map(|entry| (entry.modeling.complex_status.unwrap(), entry.warning.is_some())).collect();
    assert_eq!(
        statuses,
        [(ComplexStatus::Built, false), (ComplexStatus::Built, false), (ComplexStatus::Outdated, true)]
    );
    assert_eq!(detections.len(), 6);
    assert!(detections.iter().all(|row| row.row.antibody.has_constant_domains.is_some() == (row.id != names[2])));

    fs::rename(get_path("absent"), get_path(names[2])).unwrap();
    let (rebuilt, ..) = run_and_read(directory.path(), &[names[2]]);
    assert_eq!((&rebuilt[2].seconds, &rebuilt[2].warning), (&entries[2].seconds, &None));
    let complexes = names.map(|name| fs::read(get_path(&format!("results/complexes/{name}.cif"))).unwrap());
    assert!(complexes[0] == complexes[1] && complexes[0] == complexes[2]);
}

#[test]
fn count_applies_to_each_kind_and_survives_another_threshold() {
    let directory = create_demo_directory();
    let manifest = "id,map,count\na,a.mrc.gz,2 Fabs\nb,a.mrc.gz,\nc,a.mrc.gz,fv=0;vhh=1\n";
    fs::write(directory.path().join("manifest.csv"), manifest).unwrap();
    let list_detections = |arguments: &[&str]| {
        let (_, detections, _) = run_and_read(directory.path(), &[&["manifest.csv"], arguments].concat());
        let format_row =
            |Keyed { id, row }: Keyed<DetectionRow>| format!("{id} {} {}", row.kind.name(), row.forced.unwrap());
        let mut lines: Vec<String> = detections.into_iter().map(format_row).collect();
        lines.sort();
        lines
    };
    assert_eq!(
        list_detections(&["--count", "vhh=0"]),
        ["a fv false", "a fv true", "a vhh false", "b fv false", "c vhh false"]
    );
    assert_eq!(list_detections(&["--threshold", "1"]), ["a fv true", "a fv true", "c vhh true"]);
}

#[test]
fn docking_is_reserved_from_the_memory_budget() {
    let directory = create_demo_directory();
    let antigen = create_structure(ConstantTemplate::get_bundled()[0].chains.clone());
    fs::write(directory.path().join("antigen.cif"), write_structure(&antigen, StructureFormat::Cif, None)).unwrap();
    let read_required_bytes = |options: &[&str]| {
        let mut command = create_run_command(directory.path(), &[&["a.mrc.gz", "--memory", "1MiB"], options].concat());
        let text = String::from_utf8(command.output().unwrap().stderr).unwrap();
        let size =
            text.split_once("the map needs ").and_then(|(_, tail)| tail.split_once(" of memory")).expect(&text).0;
        size.parse::<bytesize::ByteSize>().unwrap().as_u64()
    };
    let map = read_map(&directory.path().join("a.mrc.gz"), MapOptions::default()).unwrap();
    let docking_bytes = read_required_bytes(&["--antigen-model", "antigen.cif"]) - read_required_bytes(&[]);
    assert!(docking_bytes > 32 * map.lanczos.volume.data.len() as u64, "{docking_bytes}");
}

fn create_run_command(directory: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_crai-batch"));
    command.current_dir(directory).arg("run").args(arguments).args(["-o", "results", "--device", "cpu"]);
    command
}

/// Runs `run` with `arguments` in `directory`, and returns the tables, with the entries in the order of their ids.
fn run_and_read(
    directory: &Path,
    arguments: &[&str],
) -> (Vec<EntryRow>, Vec<Keyed<DetectionRow>>, Vec<Keyed<ContactRow>>) {
    let output = create_run_command(directory, arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let store = ResultStore::open_existing(&directory.join("results")).unwrap();
    let mut tables = store
        .read_snapshot(|tables| Ok((tables.map_entries(|row| row)?, tables.read_details()?, tables.read_details()?)))
        .unwrap();
    tables.0.sort_by(|a, b| a.id.cmp(&b.id));
    tables
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn run_gives_the_deposited_epitope_and_reports_unusable_models() {
    let directory = tempfile::tempdir().unwrap();
    let save = |name: &str, structure: &Structure| {
        fs::write(directory.path().join(name), write_structure(structure, StructureFormat::Cif, None)).unwrap();
    };
    let deposited = Structure::read(&shared("structures/8the.cif.gz")).unwrap();
    let antibody = find_antibodies(&deposited).remove(0);
    let is_antibody = |index: &usize| antibody.domains().any(|domain| domain.chain == *index);
    let (fab_indices, antigen_indices): (Vec<usize>, Vec<usize>) = (0..deposited.chains.len()).partition(is_antibody);
    let [fab, antigen] = [fab_indices, antigen_indices]
        .map(|indices| create_structure(indices.iter().map(|&index| deposited.chains[index].clone())));
    let grid = simulate_grid(&[(&fab, 0.7), (&antigen, 1.0)]);
    write_mrc(fs::File::create(directory.path().join("map.mrc")).unwrap(), &grid.volume, &grid.get_placement())
        .unwrap();
    save("deposited.cif", &deposited);
    save("own.cif", &transform_chains(&fab.chains, get_test_pose()));
    save("antigen.cif", &transform_chains(&antigen.chains, get_test_pose()));
    save("nanobody.cif", &place_templates(&[(Kind::Vhh, Pose::identity())]));
    fs::copy(shared("structures/1a14.pdb.gz"), directory.path().join("other.pdb.gz")).unwrap();
    let manifest = "id,map,structure,antibody_model,antigen_model\n\
        a,map.mrc,,other.pdb.gz;own.cif,antigen.cif\n\
        b,map.mrc,deposited.cif,own.cif,\n\
        c,map.mrc,,absent.cif;antigen.cif;nanobody.cif,absent.cif\n\
        d,map.mrc,deposited.cif,,\n";
    fs::write(directory.path().join("manifest.csv"), manifest).unwrap();
    let (entries, detections, contacts) = run_and_read(directory.path(), &["manifest.csv"]);

    let statuses: Vec<_> = entries.iter().map(|entry| (entry.n_fv, entry.modeling.antigen_status)).collect();
    assert_eq!(
        statuses,
        [Some(AntigenStatus::Docked), Some(AntigenStatus::Structure), None, Some(AntigenStatus::Structure)]
            .map(|status| (Some(1), status))
    );
    let error = entries[2].modeling.model_error.as_ref().unwrap();
    for expected in ["antibody_model: cannot read", "holds no antibody", "is of kind vhh", "antigen_model: cannot read"]
    {
        assert!(error.contains(expected) && entries[2].warning.as_ref().unwrap().contains(expected), "{error}");
    }
    let columns = &detections.iter().find(|detection| detection.id == "a").unwrap().row.antibody;
    assert!(columns.model.as_ref().unwrap().ends_with("own.cif") && columns.margin.unwrap() > 0.05, "{columns:?}");
    assert!((0.55..0.85).contains(&columns.relative_density.unwrap()), "{columns:?}");
    assert_eq!(columns.has_constant_domains, Some(ConstantDomains::find_in_fab(&deposited, &antibody).is_some()));

    let fab_atoms: Vec<Point> = fab.atoms().map(Atom::position).collect();
    let is_close = |atom: &Atom| fab_atoms.iter().any(|other| (other - atom.position()).norm() <= 4.5);
    let mut expected = BTreeSet::new();
    for chain in &antigen.chains {
        let residues = chain.iter_labeled_residues().filter(|(_, atoms)| atoms.iter().any(is_close));
        expected.extend(residues.map(|(label, _)| (chain.name.clone(), i64::from(label.number))));
    }
    // The last entry has the consensus, whose backbone alone is far from most of this epitope.
    for (id, max_error_count) in [("a", 2), ("b", 2), ("d", expected.len() * 2 / 3)] {
        let rows = contacts.iter().filter(|contact| contact.id == id);
        let actual: BTreeSet<_> = rows.map(|contact| (contact.row.chain.clone(), contact.row.residue_number)).collect();
        assert!(
            expected.len() > 10 && actual.symmetric_difference(&expected).count() <= max_error_count,
            "{id}: {actual:?}, {expected:?}"
        );
    }
    let written = Structure::read(&directory.path().join("results/complexes/a.cif")).unwrap();
    assert!(compute_rmsd(&written.chains[0].atoms, &deposited.chains[antibody.heavy.chain].atoms) < 0.5);
    assert_eq!(written.chains.len(), deposited.chains.len());

    // A flag fills in the rows that name no model, and only those entries are processed again.
    let (updated, ..) = run_and_read(directory.path(), &["manifest.csv", "--antigen-model", "antigen.cif"]);
    assert_eq!([0, 1, 2].map(|index| updated[index].revision == entries[index].revision), [true, false, true]);

    // A threshold that accepts the detections again restores their contacts, in entries that the command does not name.
    for threshold in ["1", "0.9"] {
        run_and_read(directory.path(), &["map.mrc", "--threshold", threshold]);
    }
    let (.., restored) = run_and_read(directory.path(), &["map.mrc"]);
    let select_rows =
        |rows: &[Keyed<ContactRow>], id| rows.iter().filter(|row| row.id == id).cloned().collect::<Vec<_>>();
    assert!(["a", "b", "d"].iter().all(|&id| select_rows(&restored, id) == select_rows(&contacts, id)));
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn experimental_maps_give_no_constant_domains_and_dock_their_antigens() {
    let directory = tempfile::tempdir().unwrap();
    let cases = [("emd_23883", "emd_23883_zone.mrc.gz", "C"), ("emd_32143", "emd_32143.map.gz", "B")];
    let mut manifest = String::from("id,map,antigen_model\n");
    let antigens = cases.map(|(id, map, chain_name)| {
        let model = Structure::read(&shared(&format!("maps/antibody/{id}_model.pdb.gz"))).unwrap();
        let chain = model.chains.into_iter().find(|chain| chain.name == chain_name).unwrap();
        let moved = write_structure(&transform_chains([&chain], get_test_pose()), StructureFormat::Cif, None);
        fs::write(directory.path().join(format!("{id}.cif")), moved).unwrap();
        manifest += &format!("{id},{},{id}.cif\n", shared("maps/antibody").join(map).display());
        (id, chain)
    });
    fs::write(directory.path().join("manifest.csv"), manifest).unwrap();
    let (entries, detections, _) = run_and_read(directory.path(), &["manifest.csv"]);
    assert_eq!(
        detections.iter().map(|detection| detection.row.antibody.has_constant_domains).collect::<Vec<_>>(),
        [Some(false); 2]
    );
    for (entry, (id, expected)) in entries.iter().zip(antigens) {
        assert_eq!(entry.modeling.antigen_copy_count, Some(1), "{:?}", entry.modeling);
        let written = Structure::read(&directory.path().join(format!("results/complexes/{id}.cif"))).unwrap();
        // The first helical turns of Gβ have weak density, and are omitted.
        let docked = written.chains.last().unwrap();
        assert!(expected.labels.len() - docked.labels.len() <= 10, "{id}");
        assert!(compute_rmsd(docked.atoms.iter().rev(), expected.atoms.iter().rev()) < 1.0, "{id}");
    }
}
