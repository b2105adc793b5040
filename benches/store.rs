//! Times the store and the report on synthetic results, at 10% and 100% of the size of EMDB.
//!
//! `cargo bench --bench store`. With `CRAI_KEEP=DIR`, the directories are retained in DIR.

#[path = "../tests/store/sample.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod sample;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use crai_batch::geometry::Kind;
use crai_batch::store::{ArchiveMetadata, EntryRecord, EntryStatus, PictureRow};
use rand::prelude::*;

const WORDS: &str = "cryo-EM structure of human SARS-CoV-2 spike receptor ribosome channel in complex with Fab nanobody \
                     bound to the open closed state local refinement GPCR transporter capsid at mutant";

/// Returns a random record. 20% of the records have antibodies, and 0.1% are capsids with 60.
fn generate_record(number: usize, rng: &mut StdRng) -> EntryRecord {
    let id = format!("EMD-{number:04}");
    let detection_count = match rng.random_range(0..1000) {
        0 => 60,
        1..200 => rng.random_range(1..4),
        200..210 => {
            return sample::create_unscreened_record(
                &id,
                EntryStatus::Failed,
                ["not found", "truncated"].choose(rng).unwrap(),
            );
        }
        210..300 => {
            return sample::create_unscreened_record(
                &id,
                EntryStatus::Skipped,
                ["tomogram", "too coarse"].choose(rng).unwrap(),
            );
        }
        _ => 0,
    };
    let generate_candidate =
        |rank| (*Kind::ALL.choose(rng).unwrap(), rng.random::<f32>() / 2.0 + f32::from(rank < detection_count) / 2.0);
    let mut candidates: Vec<_> = (0..detection_count + 6).map(generate_candidate).collect();
    candidates.sort_by(|a, b| b.1.total_cmp(&a.1));
    let mut record = sample::create_screened_record(&id, f64::from(rng.random_range(18..90)) / 10.0, &candidates);
    for picture in &mut record.pictures {
        let get_brightness = |index: i32| 220 - 6 * ((index % 48 - 24).pow(2) + (index / 96 - 24).pow(2)).isqrt();
        let pixels: Vec<u8> =
            (0..96 * 48).map(|index| (get_brightness(index) + rng.random_range(0..24)) as u8).collect();
        *picture = PictureRow::new(picture.rank, 96, &pixels).unwrap();
    }
    let words: Vec<&str> = WORDS.split_whitespace().collect();
    let title = (0..12).map(|_| *words.choose(rng).unwrap()).collect::<Vec<_>>().join(" ");
    let released = chrono::NaiveDate::from_yo_opt(rng.random_range(2010..2027), rng.random_range(1..365));
    record.entry.metadata = ArchiveMetadata { title: Some(title), released, ..ArchiveMetadata::default() };
    record.entry.emdb_id = Some(id);
    record.entry.fingerprint = format!("{:016x}", rng.random::<u64>());
    record.entry.map_version = Some(format!("{:032x}", rng.random::<u128>()));
    let modelled: Vec<Kind> =
        candidates.iter().take(detection_count - usize::from(detection_count > 1)).map(|c| c.0).collect();
    if rng.random_bool(0.6) { sample::add_truth(record, "1abc", &modelled) } else { record }
}

fn time_step<T>(label: &str, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let value = work();
    println!("  {label:<44} {:>8.3} s", start.elapsed().as_secs_f64());
    value
}

fn run_benchmark(root: &Path, entry_count: usize) {
    println!("{entry_count} entries");
    let mut rng = StdRng::seed_from_u64(1);
    let mut generate_records =
        |numbers: &mut dyn Iterator<Item = usize>| numbers.map(|n| generate_record(n, &mut rng)).collect::<Vec<_>>();
    let (store, mut writer) = time_step("create the directory", || sample::open_store(root));
    let first = generate_records(&mut (0..20));
    time_step("commit 20 entries to the empty directory", || writer.commit_records(first).unwrap());
    for start in (20..entry_count).step_by(500) {
        writer.commit_records(generate_records(&mut (start..entry_count.min(start + 500)))).unwrap();
    }
    store.compact_tables().unwrap();

    time_step("read every entry", || store.read_snapshot(|tables| tables.read_entries()).unwrap());
    time_step("compact, with nothing to do", || store.compact_tables().unwrap());
    let changed = generate_records(&mut (0..entry_count).step_by(entry_count / 20));
    time_step("commit 20 entries to the full directory", || writer.commit_records(changed).unwrap());
    time_step("compact, with those 20 spread over all parts", || store.compact_tables().unwrap());
    for command in ["score", "report"] {
        let output =
            time_step(command, || Command::new(env!("CARGO_BIN_EXE_crai-batch")).arg(command).arg(root).output());
        assert!(output.unwrap().status.success());
    }
    println!("  the page has {} MB", root.join("report.html").metadata().unwrap().len() / 1_000_000);
}

fn main() {
    let temporary_directory = tempfile::tempdir().unwrap();
    let parent = std::env::var_os("CRAI_KEEP").map_or(temporary_directory.path().to_owned(), PathBuf::from);
    for entry_count in [6_500, 65_000] {
        run_benchmark(&parent.join(entry_count.to_string()), entry_count);
    }
}
