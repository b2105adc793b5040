//! Recognition and the templates against the whole corpus, which takes minutes to unpack and read.
//! Run these with `cargo test --test structure_corpus -- --ignored`. `CRAI_CORPUS` may name an unpacked copy.

mod common;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use common::{crai_batch, shared};
use crai_batch::geometry::{Kind, compute_pose_error, create_pose};
use crai_batch::schema::input::ChainPair;
use crai_batch::schema::rows::TrueAntibody;
use crai_batch::structure::Structure;
use crai_batch::template::{Template, TemplateSet};
use crai_batch::truth::Reference;
use rayon::prelude::*;

static CORPUS: LazyLock<PathBuf> = LazyLock::new(|| {
    std::env::var_os("CRAI_CORPUS").map(PathBuf::from).unwrap_or_else(|| {
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("corpus");
        assert!(Command::new("python3").arg(shared("corpus/unpack.py")).arg(&directory).status().unwrap().success());
        directory
    })
});

/// The recognised antibodies of each PDB id.
static RECOGNIZED: LazyLock<BTreeMap<String, Vec<TrueAntibody>>> = LazyLock::new(|| {
    let recognize_entry = |row: HashMap<String, String>| {
        let structure = Structure::read(&CORPUS.join(&row["split"]).join(format!("{}.cif.gz", row["pdb"]))).unwrap();
        (row["pdb"].clone(), Reference::new(vec![(String::new(), structure)], &[]).unwrap().collect_antibodies())
    };
    read_table(&shared("corpus/index.tsv"), b'\t').into_par_iter().map(recognize_entry).collect()
});

fn read_table(path: &Path, delimiter: u8) -> Vec<HashMap<String, String>> {
    csv::ReaderBuilder::new().delimiter(delimiter).from_path(path).unwrap().deserialize().map(Result::unwrap).collect()
}

#[test]
#[ignore = "slow; needs CRAI_SHARED"]
fn truth_agrees_with_the_corpus() {
    let rows = read_table(&shared("corpus/antibodies.tsv"), b'\t');
    let is_recognized = |row: &&HashMap<String, String>| {
        let number = |name: &str| row[name].parse().unwrap();
        let pose = create_pose(["x", "y", "z"].map(number), ["qw", "qx", "qy", "qz"].map(number));
        RECOGNIZED[&row["pdb"]].iter().any(|found| {
            let (distance, angle) = compute_pose_error(&found.pose, &pose);
            found.kind.name() == row["kind"] && distance < 1.5 && angle < 8.0
        })
    };
    let (matched_count, found) =
        (rows.iter().filter(is_recognized).count(), RECOGNIZED.values().map(Vec::len).sum::<usize>());
    // The corpus's table is from sequences. It lacks two partly built nanobodies, chain D of 7AQZ and of 8ET0, and the
    // two Fabs of 6BQN, which are built as UNK.
    assert_eq!((matched_count, found), (2214, 2218));
    assert_eq!(rows.len(), matched_count);
    for row in read_table(&shared("corpus/index.tsv"), b'\t').iter().filter(|row| row["group"] == "no-antibody") {
        assert_eq!(RECOGNIZED[&row["pdb"]].len(), if row["pdb"] == "6bqn" { 2 } else { 0 }, "{}", row["pdb"]);
    }
}

#[test]
#[ignore = "slow; needs CRAI_SHARED"]
fn truth_agrees_with_sabdab_where_the_corpus_keeps_its_chains() {
    let files = std::fs::read_dir(shared("published-crai/splits")).unwrap();
    let rows = files.flat_map(|file| read_table(&file.unwrap().path(), b','));
    let listed: BTreeSet<_> = rows.map(|row| ["pdb", "Hchain", "Lchain"].map(|name| row[name].clone())).collect();
    let (mut matched_count, mut absent_count) = (0, 0);
    for [pdb, heavy, light] in listed.iter().filter(|[pdb, ..]| RECOGNIZED.contains_key(pdb)) {
        let file = ["train", "test"].map(|split| CORPUS.join(split).join(format!("{pdb}.cif.gz")));
        let structure = Structure::read(file.iter().find(|file| file.exists()).unwrap()).unwrap();
        let has_chain = |name: &str| name.is_empty() || structure.chains.iter().any(|chain| chain.name == name);
        if !has_chain(heavy) || !has_chain(light) {
            absent_count += 1;
            continue;
        }
        let has_same_chains =
            |found: &TrueAntibody| found.heavy == *heavy && found.light.as_deref().unwrap_or("") == light;
        assert!(RECOGNIZED[pdb].iter().any(has_same_chains), "{pdb} {heavy} {light}");
        let chain_pair = ChainPair { heavy: heavy.clone(), light: Some(light.clone()).filter(|name| !name.is_empty()) };
        let with_listing =
            Reference::new(vec![(String::new(), structure)], &[chain_pair]).unwrap().collect_antibodies();
        assert!(
            with_listing.len() == RECOGNIZED[pdb].len() && has_same_chains(&with_listing[0]),
            "{pdb} {heavy} {light}, as listed"
        );
        matched_count += 1;
    }
    assert_eq!((matched_count, absent_count), (152, 57));
}

#[test]
#[ignore = "slow; needs CRAI_SHARED"]
fn the_command_reproduces_the_bundled_templates() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = crai_batch();
    command.current_dir(&directory).arg("templates").arg(CORPUS.join("train"));
    assert!(command.arg("--frame").arg(shared("published-crai/frame.tsv")).status().unwrap().success());
    let computed =
        TemplateSet::from_bytes(&std::fs::read(directory.path().join("templates.safetensors")).unwrap()).unwrap();
    for kind in Kind::ALL {
        let (computed, bundled) = (computed.get_template(kind), Template::for_kind(kind));
        assert_eq!((computed.density.size, computed.backbone.len()), (bundled.density.size, bundled.backbone.len()));
        assert!(computed.density.data.iter().zip(&bundled.density.data).all(|(a, b)| (a - b).abs() < 2e-3));
        for (a, b) in computed.backbone.iter().zip(&bundled.backbone) {
            assert!(a.letter == b.letter && a.atoms.iter().zip(b.atoms).all(|(a, b)| (a - b).norm() < 1e-3));
        }
    }
}

#[test]
#[ignore = "slow; needs CRAI_SHARED"]
fn shape_and_sequence_recognition_agree_on_test_split() {
    let compare_entry = |row: HashMap<String, String>| {
        let mut structure = Structure::read(&CORPUS.join("test").join(format!("{}.cif.gz", row["pdb"]))).unwrap();
        structure.operators.clear();
        let recognize = |structure| Reference::new(vec![(String::new(), structure)], &[]).unwrap().collect_antibodies();
        let expected = recognize(structure.clone());
        structure.chains.iter_mut().flat_map(|chain| &mut chain.residues).for_each(|residue| residue.letter = b'X');
        let actual = recognize(structure);
        let is_found = |antibody: &&TrueAntibody| {
            actual.iter().any(|other| {
                let (distance, angle) = compute_pose_error(&antibody.pose, &other.pose);
                other.kind == antibody.kind && distance < 3.0 && angle < 20.0
            })
        };
        let counts = [expected.len(), expected.iter().filter(is_found).count(), actual.len()];
        if counts != [expected.len(); 3] {
            println!("{}: by sequence, by both, by shape: {counts:?}", row["pdb"]);
        }
        counts
    };
    let is_selected = |row: &HashMap<String, String>| row["split"] == "test";
    let rows = read_table(&shared("corpus/index.tsv"), b'\t').into_iter().filter(is_selected);
    let counts: Vec<_> = rows.collect::<Vec<_>>().into_par_iter().map(compare_entry).collect();
    let [expected_count, found_count, actual_count] = [0, 1, 2].map(|i| counts.iter().map(|c| c[i]).sum::<usize>());
    println!(
        "{} structures: {expected_count} by sequence, {found_count} by both, {actual_count} by shape",
        counts.len()
    );
    assert!(found_count * 10 >= expected_count * 9 && found_count * 20 >= actual_count * 19);
}
