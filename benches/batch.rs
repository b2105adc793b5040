//! A batch of gzipped 320³ maps through the program, against only inflating them on the same cores.
//!
//! Each map has 1.05 Å voxels and one small particle in noise at 3.5% of its peak.
//!
//!     CRAI_SHARED=DIR cargo bench --bench batch
//!
//! Needs `gzip`, `taskset`, and `python3` with `zlib-ng` and `isal`.

#[path = "../tests/common/mod.rs"]
mod common;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use crai_batch::map::{self, Placement};
use crai_batch::simulate::{ImagingOptions, collect_scatterers, simulate_map};
use crai_batch::structure::Structure;
use crai_batch::truth::Reference;
use rayon::prelude::*;

const MAPS_PER_CORE: usize = 48;
/// Simulating and packing a map takes far longer than screening it, so the batch repeats a few.
const DISTINCT_MAP_COUNT: usize = 2;
const REPEAT_COUNT: usize = 3;
const PARTICLE: &str = "structures/6orv.cif.gz";

fn main() -> Result<()> {
    let cores = rayon::current_num_threads();
    let work = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let originals: Vec<PathBuf> =
        (0..DISTINCT_MAP_COUNT).into_par_iter().map(create_source_map).collect::<Result<_>>()?;
    let maps: Vec<PathBuf> = (0..MAPS_PER_CORE * cores).map(|n| work.path().join(format!("{n}.mrc.gz"))).collect();
    for (map, original) in maps.iter().zip(originals.iter().cycle()) {
        std::fs::hard_link(original, map)?;
    }

    let contenders: [(&str, &dyn Fn() -> Result<f64>); 6] = [
        ("zlib-ng, inflating only", &|| time_python_peer("zlib-ng", cores, &maps)),
        ("ISA-L, inflating only", &|| time_python_peer("isal", cores, &maps)),
        ("zlib-rs, inflating only", &|| measure_seconds(|| maps.par_iter().try_for_each(|map| inflate(map)))),
        ("our inflating and resampling", &|| {
            measure_seconds(|| {
                maps.par_iter()
                    .try_for_each(|map| map::read_map(map, map::MapOptions::default()).map(drop))
                    .map_err(Into::into)
            })
        }),
        ("crai-batch run", &|| measure_screening(cores, &maps)),
        ("crai-batch run, one core", &|| Ok(measure_screening(1, &maps[..MAPS_PER_CORE])? * cores as f64)),
    ];
    // Taking turns spreads any other load on the machine over all of them.
    let mut best = [f64::INFINITY; 6];
    for _ in 0..REPEAT_COUNT {
        for (best, (_, run)) in best.iter_mut().zip(&contenders) {
            *best = best.min(run()?);
        }
    }
    println!("{} maps on {cores} cores, best of {REPEAT_COUNT}", maps.len());
    for (seconds, (name, _)) in best.iter().zip(&contenders) {
        println!("{name:30} {:6.3} s a map {:6.2} × zlib-ng", seconds / maps.len() as f64, seconds / best[0]);
    }
    Ok(())
}

/// Kept between runs. Packed by `gzip` itself, as the archive's maps are.
fn create_source_map(seed: usize) -> Result<PathBuf> {
    let plain = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("batch-{seed}.mrc"));
    let compressed = plain.with_extension("mrc.gz");
    if plain.exists() || !compressed.exists() {
        let structure = Structure::read(&common::shared(PARTICLE))?;
        let atoms = collect_scatterers(&Reference::new(vec![(PARTICLE.to_owned(), structure)], &[])?);
        let imaging = ImagingOptions {
            resolution: 3.0,
            noise: 0.035,
            voxel_size: 1.05,
            box_size: Some(320),
            level_count: None,
            seed: 1000 * seed as u64,
        };
        let (volume, origin) = simulate_map(&atoms, &imaging)?;
        map::write_mrc(File::create(&plain)?, &volume, &Placement::from_cubic_voxels(origin, imaging.voxel_size))?;
        ensure!(Command::new("gzip").arg("-f").arg(&plain).status()?.success(), "gzip failed");
    }
    Ok(compressed)
}

fn measure_seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}

fn inflate(map: &Path) -> Result<()> {
    let input = std::io::BufReader::with_capacity(1 << 18, File::open(map)?);
    let (mut decoder, mut buffer) = (flate2::bufread::GzDecoder::new(input), vec![0; 1 << 18]);
    while std::io::Read::read(&mut decoder, &mut buffer)? > 0 {}
    Ok(())
}

/// The script times itself, which leaves out Python's start.
fn time_python_peer(library: &str, cores: usize, maps: &[PathBuf]) -> Result<f64> {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/batch_inflate.py");
    let mut python = Command::new("python3");
    let output = python.arg(script).arg(library).arg(cores.to_string()).args(maps).stderr(Stdio::inherit()).output()?;
    String::from_utf8(output.stdout)?.trim().parse().with_context(|| format!("{library} gave no time"))
}

/// From the program's start to its exit. Every map must give its one nanobody.
fn measure_screening(cores: usize, maps: &[PathBuf]) -> Result<f64> {
    let results = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    // `--threads` alone would leave the other cores to the threads that read the files.
    let mut command = Command::new("taskset");
    command.args(["--cpu-list", &format!("0-{}", cores - 1), env!("CARGO_BIN_EXE_crai-batch")]);
    command.arg("run").args(maps).arg("-o").arg(results.path()).arg("--device=cpu");
    let seconds = measure_seconds(|| {
        let output = command.output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    })?;
    let mut detections = 0;
    for part in std::fs::read_dir(results.path().join("detections"))? {
        let reader = parquet::file::metadata::ParquetMetaDataReader::new();
        detections += reader.parse_and_finish(&File::open(part?.path())?)?.file_metadata().num_rows() as usize;
    }
    ensure!(detections == maps.len(), "{detections} detections in {} maps", maps.len());
    Ok(seconds)
}
