//! Times `compete` and `report` on synthetic results of the size of an archive.
//!
//! Usage: `cargo bench --bench competition -- [SAVE_DIR]`. Of the 5,000 antibodies, 1,000 are on one trimeric antigen of
//! 1,100 residues. Each has an entry of its own, with different gaps and mutations, which is the most work.

#[path = "../tests/store/antigen_sample.rs"]
mod antigen_sample;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/store/sample.rs"]
mod sample;

use std::path::{Path, PathBuf};
use std::process::Command;

use antigen_sample::Protein;
use rand::prelude::*;
use rand_distr::{Distribution, UnitSphere};

/// The number of antigens, and the antibody count, length and chains of each.
const ANTIGENS: [(usize, usize, usize, &str); 5] =
    [(1, 1000, 1100, "ABC"), (2, 500, 550, "ABC"), (10, 100, 350, "AB"), (100, 10, 400, "A"), (500, 2, 300, "A")];

fn write_results(root: &Path) {
    let rng = &mut StdRng::seed_from_u64(1);
    let (store, mut writer) = sample::open_store(root);
    let antigens = ANTIGENS.iter().flat_map(|antigen| std::iter::repeat_n(antigen, antigen.0));
    let mut records = Vec::new();
    for (antigen_index, &(_, antibody_count, length, chain_names)) in antigens.enumerate() {
        let antigen = Protein::generate(length, rng);
        let hot_spots: Vec<[f64; 3]> = UnitSphere.sample_iter(&mut *rng).take(8).collect();
        for index in 0..antibody_count {
            let gap_starts = [(); 4].map(|()| rng.random_range(0..length as i32));
            let is_modelled = |number| !gap_starts.iter().any(|&start| (start..start + 10).contains(&number));
            let model = antigen.create_model(is_modelled, rng.random_range(0..50), 0.02, rng);
            let direction = hot_spots.choose(rng).unwrap().map(|x| x + rng.random_range(-0.3..0.3));
            let approach = (index % chain_names.len(), direction);
            records.push(model.create_record(&format!("{antigen_index}-{index}"), chain_names, &[approach], rng));
        }
    }
    records.chunks(2500).for_each(|chunk| writer.commit_records(chunk.to_vec()).unwrap());
    store.compact_tables().unwrap();
}

fn main() {
    let directory = tempfile::tempdir().unwrap();
    let save_directory = std::env::args().skip(1).find(|argument| argument != "--bench").map(PathBuf::from);
    let root = save_directory.unwrap_or_else(|| directory.path().join("results"));
    write_results(&root);
    for subcommand in ["compete", "report"] {
        let script = r#"TIMEFORMAT="$1: %1R s, CPU %1U + %1S s"; time "$0" "$@" > /dev/null"#;
        let arguments = ["-c", script, env!("CARGO_BIN_EXE_crai-batch"), subcommand];
        assert!(Command::new("bash").args(arguments).arg(&root).status().unwrap().success());
    }
}
