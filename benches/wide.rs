//! Time, peak memory and serial share of the commands on unusual inputs, each at two sizes a factor of ten apart.
//!
//!     CRAI_SHARED=DIR cargo bench --bench wide
//!
//! Linux only; needs 4 GB of disk and of memory.

#![allow(dead_code, reason = "the tests' fixture has more than a benchmark needs")]

#[path = "../tests/common/mod.rs"]
mod common;
#[path = "../tests/run/fixture.rs"]
mod fixture;
#[path = "../tests/run/server.rs"]
mod server;
#[path = "common/watch.rs"]
mod watch;

use std::fs::{self, File};
use std::io::Write;

use common::shared;
use crai_batch::geometry::{Kind, Pose, Vector, Volume, rotate_z_to};
use crai_batch::map::{Placement, write_mrc};
use crai_batch::simulate::{ImagingOptions, Scatterer, collect_scatterers, simulate_map};
use crai_batch::structure::{Structure, StructureFormat};
use crai_batch::template::write_placed_templates;
use crai_batch::truth::Reference;
use fixture::{TestDirectory, compress_gzip, create_small_map, create_sphere, encode_mrc};
use rand::{Rng, SeedableRng, rngs::StdRng};

/// MFSD2A with a Fab.
const SUBUNIT: &str = "maps/antibody/emd_23883_model.pdb.gz";
/// 4 MB gzipped, with a nanobody.
const SMALL_MAP: &str = "maps/antibody/emd_32143.map.gz";

fn main() {
    let directory = TestDirectory::new();
    println!("{:58}{:>8}{:>8}{:>14}", "", "s", "MB", "main thread");
    fs::copy(shared(SMALL_MAP), directory.get_path("small.map.gz")).unwrap();
    (0..3).for_each(|_| measure_screening(&directory, "small.map.gz", "EMD-32143"));
    for entries in [20, 200] {
        let rows: String = (0..entries).map(|id| format!("entry{id},small.map.gz\n")).collect();
        directory.write_file("maps.csv", format!("id,map\n{rows}"));
        measure_screening(&directory, "maps.csv", &format!("{entries} of it"));
    }
    (0..16).for_each(|seed| directory.write_file(&format!("{seed}.mrc"), create_small_map(seed)));
    for entries in [1000, 10_000] {
        let rows: String = (0..entries).map(|id| format!("entry{id},{}.mrc\n", id % 16)).collect();
        directory.write_file("maps.csv", format!("id,map\n{rows}"));
        measure_screening(&directory, "maps.csv", &format!("{entries} maps of 16³"));
        measure_command(&directory, "run maps.csv", "  again, with nothing to do");
    }
    for (label, sides, voxel, axes) in [
        ("1 Å", [464, 1000], 1.0, [1, 2, 3]),
        ("1 Å, axes 3 1 2", [464, 1000], 1.0, [3, 1, 2]),
        ("4 Å", [116, 250], 4.0, [1, 2, 3]),
    ] {
        for side in sides {
            write_full_map(&mut File::create(directory.get_path("full.mrc")).unwrap(), side, voxel, axes);
            measure_screening(&directory, "full.mrc", &format!("a full {side}³ box at {label}"));
        }
    }
    for count in [18, 180] {
        write_capsid(&directory, count);
        measure_screening(&directory, "capsid.mrc", &format!("a capsid with {count} Fabs"));
        println!("  found {} Fvs", directory.read_entries()["capsid.mrc"]["n_fv"]);
        measure_command(&directory, "report results", "  report");
    }
    for count in [120, 1200] {
        let get_lattice_pose = |i: usize| Pose::from([i % 11, i / 11 % 11, i / 121].map(|step| 60.0 * step as f64));
        let poses: Vec<_> = (0..count).map(|i| (Kind::ALL[i % 2], get_lattice_pose(i))).collect();
        directory.write_file("lattice.cif", write_placed_templates(&poses, StructureFormat::Cif));
        measure_command(
            &directory,
            "simulate lattice.cif --resolution 6",
            &format!("simulate: a structure of {count} antibodies"),
        );
        measure_screening(&directory, "simulated/manifest.csv", "  its map, with that structure");
        println!(
            "  found {} of them",
            directory.read_table("matches").iter().filter(|row| row["outcome"] == "hit").count()
        );
        measure_command(&directory, "score results", "  score");
    }
    directory.write_file("capsid.mrc.gz", compress_gzip(&fs::read(directory.get_path("capsid.mrc")).unwrap()));
    ["capsid.mrc", "capsid.mrc.gz"].into_iter().for_each(|map| print_serial_fractions(&directory, map));
}

fn measure_command(directory: &TestDirectory, arguments: &str, label: &str) {
    let measurement = watch::measure_process(directory.create_command(&arguments.split(' ').collect::<Vec<_>>()));
    let (megabytes, percent) = (measurement.peak_bytes as f64 / 1e6, 100.0 * measurement.main_thread_fraction);
    println!("{label:58}{:8.3}{megabytes:8.0}{percent:13.1}%", measurement.seconds);
}

fn measure_screening(directory: &TestDirectory, arguments: &str, label: &str) {
    fs::remove_dir_all(directory.get_path("results")).ok();
    measure_command(directory, &format!("run {arguments} --device=cpu"), label);
}

/// What part of each stage does not spread over the cores when there is only one map, by Amdahl's law.
fn print_serial_fractions(directory: &TestDirectory, map: &str) {
    let (cores, stages) = (rayon::current_num_threads(), ["prepare", "infer", "fit"]);
    let seconds = |threads| {
        measure_screening(directory, &format!("{map} --threads={threads}"), &format!("{map}, threads: {threads}"));
        stages.map(|stage| directory.read_entries()[map][&format!("{stage}_seconds")].parse::<f64>().unwrap())
    };
    let minimum = |a: [f64; 3], b: [f64; 3]| std::array::from_fn(|stage| a[stage].min(b[stage]));
    let [one, all] = [1, cores].map(|threads| [threads; 3].map(seconds).into_iter().reduce(minimum).unwrap());
    for ((stage, one), all) in stages.into_iter().zip(one).zip(all) {
        let serial = (cores as f64 * all / one - 1.0) / (cores as f64 - 1.0);
        println!("  {stage:8} {one:.2} s and {all:.2} s: {:.0}% serial", 100.0 * serial);
    }
}

/// Density all over the box, so that none of it can be passed over as solvent.
fn write_full_map(file: &mut File, side: usize, voxel: f64, axes: [i32; 3]) {
    let mut header = encode_mrc(&Volume::zeros([side, side, 1]), voxel)[..1024].to_vec();
    let (count, length) = ((side as i32).to_le_bytes(), (side as f32 * voxel as f32).to_le_bytes());
    for (offset, word) in [(8, count), (36, count), (48, length)]
        .into_iter()
        .chain([64, 68, 72].into_iter().zip(axes.map(i32::to_le_bytes)))
    {
        header[offset..offset + 4].copy_from_slice(&word);
    }
    file.write_all(&header).unwrap();
    let period = (125.0 / voxel) as usize;
    let (tile, mut rng) = (create_sphere(period, 40.0 / voxel as f32, 0), StdRng::seed_from_u64(0));
    let noise: Vec<f32> = (0..2 * side * side).map(|_| rng.random_range(-0.05..0.05)).collect();
    for z in 0..side {
        let noise = &noise[rng.random_range(0..side * side)..];
        let section = Volume::from_fn([side, side, 1], |[x, y, _]| {
            tile.get_value([x, y, z].map(|i| i % period)) + noise[x + side * y]
        });
        file.write_all(bytemuck::cast_slice(&section.data)).unwrap();
    }
    // Else writing it out would take its share of the cores during the run.
    file.sync_all().unwrap();
}

/// A hollow shell of subunits, spread evenly, with their Fabs outward.
fn write_capsid(directory: &TestDirectory, count: usize) {
    let structure = Structure::read(&shared(SUBUNIT)).unwrap();
    let reference = Reference::new(vec![(SUBUNIT.to_owned(), structure)], &[]).unwrap();
    let (subunit, upright) = (collect_scatterers(&reference), reference.collect_antibodies()[0].pose.inverse());
    let (radius, mut atoms) = (50.0 + 21.0 * (count as f64).sqrt(), Vec::new());
    for index in 0..count {
        let (height, azimuth) = ((2 * index + 1) as f64 / count as f64 - 1.0, 2.4 * index as f64);
        let outward =
            Vector::new(azimuth.cos(), azimuth.sin(), 0.0) * (1.0 - height * height).sqrt() + Vector::z() * height;
        let pose = Pose::from_parts((outward * radius).into(), rotate_z_to(-outward)) * upright;
        atoms.extend(subunit.iter().map(|atom| Scatterer { position: pose * atom.position, ..*atom }));
    }
    let imaging =
        ImagingOptions { resolution: 4.5, noise: 0.05, voxel_size: 1.5, box_size: None, level_count: None, seed: 0 };
    let (volume, origin) = simulate_map(&atoms, &imaging).unwrap();
    let file = File::create(directory.get_path("capsid.mrc")).unwrap();
    write_mrc(file, &volume, &Placement::from_cubic_voxels(origin, imaging.voxel_size)).unwrap();
}
