//! `dataset`, and training samples from what it makes.

use std::collections::BTreeMap;
use std::fs;

use crai_batch::geometry::{Kind, Pose, Vector, compute_pose_error, create_pose};
use crai_batch::map::{Placement, write_mrc};
use crai_batch::model::Family;
use crai_batch::simulate::{ImagingOptions, collect_scatterers, simulate_map};
use crai_batch::structure::{Structure, StructureFormat};
use crai_batch::template::{Template, write_placed_templates};
use crai_batch::train::samples::{DataOptions, DataSplit, Sample, SampleExtent};
use crai_batch::truth::Reference;

use crate::fixture::{
    EmdbRecord, MockEmdb, RELEASED, TestDirectory, assert_contains, compress_gzip, get_map_path, run_and_assert_status,
};

const MODELS: [&str; 10] = ["1aaa", "1bbb", "1ccc", "1ddd", "1eee", "1fff", "1ggg", "1hhh", "1iii", "1jjj"];
const LEGACY_HEADER: &str = "pdb\tHchain\tLchain\tmodel\tantigen_chain\tdate\tresolution\tmethod\n";

fn get_true_pose() -> Pose {
    create_pose([70.0, 66.0, 74.0], [0.3, 0.5, -0.7, 0.1])
}

/// Returns the structure file of an Fv and its gzipped map.
fn create_system_files() -> (Vec<u8>, Vec<u8>) {
    let structure = write_placed_templates(&[(Kind::Fv, get_true_pose())], StructureFormat::Cif);
    let reference = Reference::new(vec![(String::new(), Structure::from_bytes(&structure).unwrap())], &[]).unwrap();
    let imaging = ImagingOptions {
        resolution: 6.0,
        noise: 0.02,
        voxel_size: 2.5,
        box_size: Some(56),
        level_count: Some(32),
        seed: 0,
    };
    let (volume, origin) = simulate_map(&collect_scatterers(&reference), &imaging).unwrap();
    let mut map = Vec::new();
    write_mrc(&mut map, &volume, &Placement::from_cubic_voxels(origin, 2.5)).unwrap();
    // An EMDB map is placed by its start indices.
    let starts = origin.coords.map(|position| (position / 2.5).round() as i32);
    map[16..28].copy_from_slice(bytemuck::cast_slice(starts.as_slice()));
    (structure, compress_gzip(&map))
}

/// Starts an archive with `count` entries from EMD-0001, each with its model.
fn start_archive(count: usize) -> MockEmdb {
    let (mut emdb, (structure, map)) = (MockEmdb::with_maps([]), create_system_files());
    for (number, model) in (1..).zip(&MODELS[..count]) {
        emdb.server.put_file(&get_map_path(number), map.clone());
        emdb.server.put_file(&format!("/pdb/{model}.cif"), structure.clone());
        emdb.set_record(number, EmdbRecord { model, ..RELEASED });
    }
    emdb
}

/// Returns a summary in which each entry is a year older than the previous one.
fn create_legacy_summary(count: usize) -> String {
    let row = |(model, age)| format!("{model}\tH1\tL1\t0\tA | C\t07/12/{}\t3.5\tELECTRON MICROSCOPY\n", 23 - age);
    LEGACY_HEADER.to_owned() + &MODELS[..count].iter().zip(0..).map(row).collect::<String>()
}

/// Returns the rows of a dataset table, keyed by id and without it.
fn read_table(directory: &TestDirectory, name: &str) -> BTreeMap<String, String> {
    let text = fs::read_to_string(directory.get_path(&format!("dataset/{name}.csv"))).unwrap();
    text.lines().skip(1).map(|row| row.split_once(',').unwrap()).map(|(id, rest)| (id.into(), rest.into())).collect()
}

#[test]
fn summary_is_filtered_fetched_and_split_by_date() {
    let (directory, mut emdb) = (TestDirectory::new(), start_archive(8));
    // A second map of one model, and a model that does not overlay its map.
    emdb.set_record(20, EmdbRecord { model: "1aaa", resolution: 7.0, ..RELEASED });
    emdb.server.put_file(
        "/pdb/1hhh.cif",
        write_placed_templates(&[(Kind::Fv, Pose::translation(20.0, 20.0, 20.0))], StructureFormat::Cif),
    );
    emdb.set_record(21, EmdbRecord { model: "2aaa", ..RELEASED });
    let unqualified_rows = "2aaa\tH\tL\t0\tA\t07/12/23\t11.0\tELECTRON MICROSCOPY\n\
                 2bbb\tH\tL\t0\tNA\t07/12/23\t3.0\tELECTRON MICROSCOPY\n\
                 2ccc\tH\tL\t0\tA\t07/12/23\t3.0\tELECTRON MICROSCOPY\n\
                 2ddd\tH\tL\t0\tA\t07/12/23\tNOT\tSOLUTION NMR\n";
    directory.write_file("summary.tsv", create_legacy_summary(8) + unqualified_rows);
    let output =
        run_and_assert_status(0, &mut emdb.create_command(&directory, &["dataset", "summary.tsv", "--split", "date"]));
    assert_contains(&output, "5 for training, 1 for validation, 1 for the test");
    assert_eq!(emdb.take_downloads(), [1, 2, 3, 4, 5, 6, 7, 8]);
    assert_eq!(read_table(&directory, "test")["EMD-0001_1aaa"], "EMD-0001,1aaa,3.5,,2023-07-12,H1,L1");
    assert!(read_table(&directory, "validation").contains_key("EMD-0002_1bbb"));
    let absent = read_table(&directory, "absent");
    assert_eq!(absent.len(), 4);
    for (id, reason) in
        [("2aaa", "worse than 10"), ("2bbb", "antigen"), ("2ccc", "no map"), ("EMD-0008_1hhh", "overlay")]
    {
        assert_contains(&absent[id], reason);
    }
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["run", "dataset/test.csv", "--crop-to-structure"]));
    assert_eq!(directory.read_table("matches")[0]["outcome"], "hit");
}

#[test]
fn both_summary_formats_give_identical_dataset() {
    let (directory, emdb) = (TestDirectory::new(), start_archive(3));
    let row = |(model, age)| {
        format!("x;pdb_0000{model};H1;L1;C|D;\"a; b\";{}/07/12;ELECTRON_MICROSCOPY;3,5\r\n\r\n", 2023 - age)
    };
    let header = "\u{feff}My copy\r\nINSTANCE;PDB;HCHAIN;Lchain;antigen_chain;authors;date;method;resolution\r\n";
    directory.write_file("new.csv", header.to_owned() + &MODELS[..3].iter().zip(0..).map(row).collect::<String>());
    directory.write_file("old.tsv", create_legacy_summary(3));
    let [old, new] = ["old.tsv", "new.csv"].map(|summary| {
        run_and_assert_status(0, &mut emdb.create_command(&directory, &["dataset", summary]));
        ["dataset.json", "train.csv"].map(|name| fs::read_to_string(directory.get_path("dataset").join(name)).unwrap())
    });
    assert_eq!(old, new);
    assert_eq!(emdb.take_downloads(), [1, 2, 3]);
}

#[test]
fn second_build_fetches_only_failed_and_deleted_systems() {
    let (directory, emdb) = (TestDirectory::new(), start_archive(4));
    directory.write_file("summary.tsv", create_legacy_summary(4));
    let (_, map) = create_system_files();
    emdb.server.put_file(&get_map_path(2), &map[..map.len() / 2]);
    run_and_assert_status(3, &mut emdb.create_command(&directory, &["dataset", "summary.tsv"]));
    assert_contains(&read_table(&directory, "absent")["EMD-0002_1bbb"], "truncated");
    emdb.take_downloads();

    emdb.server.put_file(&get_map_path(2), map);
    let deleted = directory.list_file_names("dataset/maps").into_iter().rfind(|name| name.ends_with(".mrc")).unwrap();
    fs::remove_file(directory.get_path("dataset/maps").join(deleted)).unwrap();
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["dataset", "summary.tsv"]));
    assert_eq!(emdb.take_downloads(), [2, 4]);
    assert!(read_table(&directory, "absent").is_empty());
}

#[test]
fn systems_that_share_a_map_or_a_structure_share_a_split() {
    let (directory, emdb) = (TestDirectory::new(), start_archive(10));
    let independent_rows: String = (4..=10).map(|number| format!("EMD-{number},,\n")).collect();
    directory.write_file(
        "list.csv",
        format!("map,pdb,Split\n1,1aaa,test\n1,1bbb,\n2,1bbb,\n3,1ccc,val\n{independent_rows}"),
    );
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["dataset", "list.csv"]));
    let [train, validation, test] = ["train", "validation", "test"].map(|name| read_table(&directory, name));
    assert!(["EMD-0001_1aaa", "EMD-0001_1bbb", "EMD-0002"].iter().all(|id| test.contains_key(*id)), "{test:?}");
    assert!(validation.contains_key("EMD-0003"));
    assert_eq!([train.len(), validation.len(), test.len()], [5, 2, 4]);
}

#[test]
fn smallest_dataset_has_validation_system() {
    let (directory, emdb) = (TestDirectory::new(), start_archive(3));
    directory.write_file("list.csv", "map,pdb\n1,1aaa\n2,1aaa\n3,1ccc\n");
    for seed in ["0", "1", "2", "3"] {
        run_and_assert_status(0, &mut emdb.create_command(&directory, &["dataset", "list.csv", "--seed", seed]));
        let [train, validation] = ["train", "validation"].map(|name| read_table(&directory, name).len());
        assert!(train > 0 && validation > 0 && train + validation == 3, "{train} {validation}");
    }
}

#[test]
fn foreign_directories_and_tables_are_rejected() {
    let (directory, emdb) = (TestDirectory::new(), start_archive(2));
    directory.write_file("summary.tsv", create_legacy_summary(2));
    directory.write_file("mine/train.csv", "original");
    assert_contains(
        &run_and_assert_status(1, &mut emdb.create_command(&directory, &["dataset", "summary.tsv", "-o", "mine"])),
        "not a dataset",
    );
    assert_eq!(directory.list_file_names("mine"), ["train.csv"]);
    directory.write_file("page.tsv", "<!doctype html><title>SAbDab</title>");
    assert_contains(
        &run_and_assert_status(1, &mut emdb.create_command(&directory, &["dataset", "page.tsv"])),
        "neither a SAbDab summary",
    );
}

/// Returns the mean density at the Cα atoms of an Fv at `pose`.
fn measure_density(sample: &Sample, pose: &Pose) -> f32 {
    let voxels =
        Template::for_kind(Kind::Fv).backbone.iter().map(|residue| (pose * residue.ca() / 2.0).map(f64::round));
    let inside = voxels.filter(|position| (0..3).all(|a| (0.0..sample.input.size[a] as f64).contains(&position[a])));
    let values: Vec<f32> =
        inside.map(|position| sample.input.get_value(position.map(|index| index as usize).into())).collect();
    values.iter().sum::<f32>() / values.len() as f32
}

/// Builds a dataset with one training and one validation system.
fn build_two_system_dataset() -> (TestDirectory, DataOptions) {
    let (directory, emdb) = (TestDirectory::new(), start_archive(2));
    directory.write_file("summary.tsv", create_legacy_summary(2));
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["dataset", "summary.tsv"]));
    let options =
        DataOptions { structures: Vec::new(), dataset: Some(directory.get_path("dataset")), simulated_fraction: 0.5 };
    (directory, options)
}

#[test]
fn labels_match_maps_under_every_augmentation() {
    let (_directory, options) = build_two_system_dataset();
    for (family, extent, rotation_count) in
        [(Family::Published, SampleExtent::Whole, 8), (Family::Compact, SampleExtent::Cube(64), 24)]
    {
        let (source, mut distinct_poses) =
            (options.open(family, crai_batch::TemplateSet::bundled()).unwrap().combined, Vec::<Pose>::new());
        for seed in 0..6 * rotation_count {
            let sample = source.draw_sample(DataSplit::Training, extent, seed).unwrap();
            let pose = sample.antibodies[0].pose;
            let shift_pose = |a: usize| [-2.0, 2.0].map(|shift| Pose::from(Vector::ith(a, shift)) * pose);
            let is_maximum = (0..3)
                .flat_map(shift_pose)
                .all(|other| measure_density(&sample, &other) < measure_density(&sample, &pose));
            assert!(is_maximum, "{family:?} {seed}");
            if distinct_poses.iter().all(|other| compute_pose_error(other, &pose).1 > 1.0) {
                distinct_poses.push(pose);
            }
        }
        assert_eq!(distinct_poses.len() as u64, rotation_count);
    }
}

#[test]
fn calibration_gets_each_validation_map_once() {
    let (directory, emdb) = (TestDirectory::new(), start_archive(7));
    let rows: String =
        (1..=7).map(|number| format!("{number},{}\n", if number == 1 { "train" } else { "val" })).collect();
    directory.write_file("list.csv", format!("map,split\n{rows}"));
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["dataset", "list.csv"]));
    let structure_paths = ["a.cif", "b.cif"].map(|name| directory.get_path(name));
    structure_paths.iter().for_each(|path| fs::write(path, create_system_files().0).unwrap());
    for (structures, expected_simulated_count) in [(Vec::new(), 0), (structure_paths.to_vec(), 2)] {
        let options = DataOptions { structures, dataset: Some(directory.get_path("dataset")), simulated_fraction: 0.5 };
        let source = options.open(Family::Compact, crai_batch::TemplateSet::bundled()).unwrap().combined;
        let maps = (0..8).filter_map(|index| source.get_map(DataSplit::Validation, index).unwrap());
        let (simulated, experimental): (Vec<_>, Vec<_>) = maps.partition(|map| map.contents.is_some());
        assert_eq!((experimental.len(), simulated.len()), (6, expected_simulated_count));
    }
}

#[test]
fn system_with_unrecognised_listed_chains_is_excluded() {
    let (directory, emdb) = (TestDirectory::new(), start_archive(4));
    // Polyserine overlays the map and is not recognised. Polyalanine would be, by its shape.
    let pdb = String::from_utf8(write_placed_templates(&[(Kind::Fv, get_true_pose())], StructureFormat::Pdb)).unwrap();
    let atoms = pdb.lines().filter(|line| line.starts_with("ATOM"));
    directory
        .write_file("serine.pdb", atoms.map(|line| format!("{}SER{}\n", &line[..17], &line[20..])).collect::<String>());
    let rows = "named,1,serine.pdb,H,L\nrenamed,2,serine.pdb,X,Y\nunlisted,3,serine.pdb,,\nrecognised,4,1ddd,X,Y\n";
    directory.write_file("list.csv", format!("id,map,structure,Hchain,Lchain\n{rows}"));
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["dataset", "list.csv"]));
    let absent = read_table(&directory, "absent");
    assert_eq!(absent.keys().collect::<Vec<_>>(), ["named", "renamed"]);
    absent.values().for_each(|row| assert_contains(row, "left out,a listed antibody is not recognised"));
}

#[test]
fn edited_table_is_preserved_and_unrecorded_dataset_is_updated() {
    let (directory, emdb) = (TestDirectory::new(), start_archive(3));
    directory.write_file("summary.tsv", create_legacy_summary(2));
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["dataset", "summary.tsv"]));
    fs::remove_dir_all(directory.get_path("dataset/.crai-batch")).unwrap();
    directory.write_file("summary.tsv", create_legacy_summary(3));
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["dataset", "summary.tsv"]));
    directory.write_file("dataset/test.csv", "user data");
    assert_contains(
        &run_and_assert_status(1, &mut emdb.create_command(&directory, &["dataset", "summary.tsv"])),
        "test.csv",
    );
    assert_eq!(fs::read_to_string(directory.get_path("dataset/test.csv")).unwrap(), "user data");
}

#[test]
fn tables_preserve_unusual_ids_and_contain_no_secrets() {
    let (directory, emdb) = (TestDirectory::new(), start_archive(2));
    let base = emdb.server.url.replace("://", "://user:SECRET@");
    let get_url = |number| format!("{base}{}?jwt=SECRET#SECRET", get_map_path(number));
    let rows = [("#A1", 1), ("=1+1", 2), ("missing", 3)]
        .map(|(id, number)| format!("\"{id}\",{},1aaa,test\n", get_url(number)));
    directory.write_file("list.csv", format!("id,map,structure,split\n{}", rows.concat()));
    assert!(
        !run_and_assert_status(3, &mut emdb.create_command(&directory, &["dataset", "list.csv"])).contains("SECRET")
    );
    for name in ["test.csv", "absent.csv", "dataset.json"] {
        let text = fs::read_to_string(directory.get_path("dataset").join(name)).unwrap();
        assert!(!text.contains("SECRET") && !text.contains("\n="), "{text}");
    }
    let entries = crai_batch::manifest::read_inputs(&[directory.get_path("dataset/test.csv").display().to_string()])
        .unwrap()
        .entries;
    assert_eq!(entries.iter().map(|entry| &entry.id).collect::<Vec<_>>(), ["#A1", "=1+1"]);
}

#[test]
fn pose_table_labels_maps_without_structures() {
    let (directory, emdb) = (TestDirectory::new(), start_archive(4));
    directory.write_file("list.csv", "id,map,split\nfab,1,train\napo,2,val\nshifted,3,train\nmodelled,4,test\n");
    let build = |status, poses: &str| {
        directory.write_file("poses.csv", format!("id,kind,x,y,z,qw,qx,qy,qz,note\n{poses}"));
        run_and_assert_status(
            status,
            &mut emdb.create_command(&directory, &["dataset", "list.csv", "--poses", "poses.csv"]),
        )
    };
    let quaternion = "0.3273,0.5455,-0.7638,0.1091";
    let load_labels = |split| {
        let options = DataOptions {
            structures: Vec::new(),
            dataset: Some(directory.get_path("dataset")),
            simulated_fraction: 0.0,
        };
        let sample = options
            .open(Family::Compact, crai_batch::TemplateSet::bundled())
            .unwrap()
            .combined
            .draw_sample(split, SampleExtent::Whole, 0)
            .unwrap();
        sample.antibodies.iter().map(|label| (label.kind, measure_density(&sample, &label.pose))).collect::<Vec<_>>()
    };
    build(0, &format!("fab,Fv,70,66,74,{quaternion},x\napo,none,,,,,,,,\nshifted,fv,170,66,74,{quaternion},\n"));
    assert!(matches!(load_labels(DataSplit::Training)[..], [(Kind::Fv, density)] if density > 0.4));
    assert!(load_labels(DataSplit::Validation).is_empty());
    assert_contains(&read_table(&directory, "absent")["shifted"], "do not overlay");
    assert_contains(&read_table(&directory, "test")["modelled"], "1ddd");

    // A changed label replaces the stored one.
    build(0, &format!("fab,fv,70,66,74,{quaternion},\napo,fv,70,66,74,{quaternion},\n"));
    assert_eq!(load_labels(DataSplit::Validation).len(), 1);
    for (row, message) in [
        ("typo,none,,,,,,,,", "`typo`"),
        ("fab,fab,1,2,3,1,0,0,0,", "expected fv, vhh or none"),
        ("fab,fv,1,2,3,90,0,0,0,", "norm"),
        ("fab,fv,1,,3,1,0,0,0,", "column `y`"),
    ] {
        assert_contains(&build(1, row), message);
    }
}

#[test]
fn manifests_at_urls_are_merged_and_may_not_name_local_files() {
    let (directory, emdb) = (TestDirectory::new(), start_archive(2));
    let [first_url, second_url] = [("fab", "1aaa,H1,L1,1"), ("vhh", "1bbb,H1,L1,2")].map(|(name, row)| {
        emdb.server.put_file(&format!("/{name}/test.csv"), format!(",pdb,Hchain,Lchain,mrc\n0,{row}\n"));
        format!("{}/{name}/test.csv?token=SECRET", emdb.server.url)
    });
    let run =
        |status, arguments: &[&str]| run_and_assert_status(status, &mut emdb.create_command(&directory, arguments));
    assert!(!run(0, &["run", &first_url, &second_url, "--crop-to-structure"]).contains("SECRET"));
    assert_eq!(directory.read_table("truth").len(), 2);
    assert_contains(&run(0, &["dataset", &first_url, &second_url]), "1 for training, 1 for validation");

    for (column, path) in [
        ("structure", "local.cif"),
        ("structure", "file:///data/local.cif"),
        ("antibody_model", "/data/local.cif"),
        ("antigen_model", "local.cif"),
    ] {
        emdb.server.put_file("/fab/test.csv", format!("map,{column}\n1,{path}\n"));
        let output = run(1, &["run", &first_url]);
        assert!(output.contains("may name only archive ids") && !output.contains("SECRET"), "{output}");
    }
    assert_contains(&run(1, &["run", &format!("{}/missing.csv", emdb.server.url)]), "missing.csv");
}
