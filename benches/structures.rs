//! Times a structure of a million atoms beside gemmi, and `score` on a results directory of 65,000 entries.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};
use crai_batch::antibody::find_antibodies;
use crai_batch::geometry::{Kind, Pose};
use crai_batch::schema::rows::StructureStatus;
use crai_batch::store::{
    CandidateRow, ConflictPolicy, DetectionRow, EntryRecord, EntryRow, EntryStatus, ResultStore, RunConfig,
};
use crai_batch::structure::{Structure, StructureFormat};
use crai_batch::template::write_placed_templates;
use crai_batch::truth::Reference;

const ENTRY_COUNT: usize = 65_000;
const CANDIDATE_COUNT: u32 = 20;
const GEMMI_SCRIPT: &str =
    "import gemmi, sys, time; t = time.time(); gemmi.read_structure(sys.argv[1]); print(time.time() - t)";

fn main() -> Result<()> {
    let directory = tempfile::tempdir()?;
    for format in [StructureFormat::Cif, StructureFormat::Pdb] {
        benchmark_reading(directory.path(), format)?;
    }
    benchmark_scoring(&directory.path().join("results"))
}

fn create_lattice(count: usize) -> Vec<(Kind, Pose)> {
    let create_pose = |i: usize| Pose::from([i % 12, i / 12 % 12, i / 144].map(|step| 70.0 * step as f64));
    (0..count).map(|i| (Kind::ALL[i % 2], create_pose(i))).collect()
}

fn measure_seconds<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let start = Instant::now();
    (work(), start.elapsed().as_secs_f64())
}

fn benchmark_reading(directory: &Path, format: StructureFormat) -> Result<()> {
    let path = directory.join("large").with_extension(format.extension());
    std::fs::write(&path, write_placed_templates(&create_lattice(1200), format))?;
    let (structure, read_seconds) = measure_seconds(|| Structure::read(&path));
    let structure = structure?;
    let (antibody_count, recognition_seconds) = measure_seconds(|| find_antibodies(&structure).len());
    let peer = Command::new("python3").args(["-c", GEMMI_SCRIPT]).arg(&path).output()?;
    ensure!(peer.status.success(), "gemmi did not run; install it with pip");
    let peer: f64 = String::from_utf8(peer.stdout)?.trim().parse()?;
    let atoms = structure.atoms().count();
    println!(
        "{format:?}, {atoms} atoms: read in {read_seconds:.2} s (gemmi {peer:.2} s); {antibody_count} antibodies in {recognition_seconds:.2} s"
    );
    Ok(())
}

/// Every entry has a structure, and one in five holds three antibodies.
fn benchmark_scoring(directory: &Path) -> Result<()> {
    let model = Structure::from_bytes(&write_placed_templates(&create_lattice(3), StructureFormat::Cif))?;
    let truth = Reference::new(vec![("model".into(), model)], &[])?.collect_antibodies();
    let create_candidate = |((kind, pose), rank): ((Kind, Pose), u32)| {
        let (fit_0, fit_1, fit_2, fit_3, model_distance) = (None, None, None, None, Some(3.0));
        let detection = DetectionRow {
            rank,
            kind,
            pose,
            score: 0.5,
            occupancy: 0.5,
            fit_0,
            fit_1,
            fit_2,
            fit_3,
            model_distance,
            model_overlap: None,
            forced: None,
            antibody: Default::default(),
            estimated_voxel_size: None,
        };
        CandidateRow { detection, accepted: rank <= 2, rejection: None, near_miss: None }
    };
    let candidates: Vec<_> =
        create_lattice(CANDIDATE_COUNT as usize).into_iter().zip(1..).map(create_candidate).collect();
    let create_record = |i: usize| EntryRecord {
        entry: EntryRow {
            id: format!("EMD-{i:05}"),
            status: EntryStatus::Ok,
            structure_status: Some(StructureStatus::Ok),
            resolution: Some(2.0 + (i % 90) as f64 / 10.0),
            ..EntryRow::default()
        },
        candidates: candidates.clone(),
        truth: if i.is_multiple_of(5) { truth.clone() } else { Vec::new() },
        ..EntryRecord::default()
    };
    let store = ResultStore::open(directory)?;
    let mut writer = store.create_writer::<()>(&RunConfig::new("none", "0", &())?, &[], ConflictPolicy::Refuse)?;
    for first in (0..ENTRY_COUNT).step_by(5000) {
        writer.commit_records((first..first + 5000).map(create_record).collect())?;
    }
    store.compact_tables()?;
    let mut score = Command::new(env!("CARGO_BIN_EXE_crai-batch"));
    let (status, seconds) =
        measure_seconds(|| score.arg("score").arg(directory).stdout(Stdio::null()).stderr(Stdio::null()).status());
    ensure!(status?.success(), "score failed");
    println!("score, {ENTRY_COUNT} entries of {CANDIDATE_COUNT} candidates: {seconds:.2} s");
    Ok(())
}
