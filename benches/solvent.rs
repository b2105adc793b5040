//! Whether skipping the solvent loses detections, on simulated maps with weak antibodies in large boxes.
//!
//!     CRAI_CORPUS=DIR cargo bench --bench solvent
//!
//! `DIR` is the unpacked corpus. Each test entry that has an antibody is searched twice, with and
//! without skipping, at a random resolution and noise, with its antibodies' chains attenuated and blurred.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use crai_batch::antibody::{Antibody, find_antibodies};
use crai_batch::detect::{Candidate, Detector, DetectorSettings, PreparedMap};
use crai_batch::geometry::{Pose, compute_pose_error};
use crai_batch::map::{self, Placement};
use crai_batch::model::Model;
use crai_batch::nn::Device;
use crai_batch::simulate::{ImagingOptions, Scatterer, simulate_map};
use crai_batch::structure::Structure;
use rand::prelude::*;

/// The edge length of each map, in voxels of 2 Å.
const EDGE_LENGTH: usize = 144;
/// The antibodies' density, as a fraction of their antigens'.
const STRENGTHS: [f32; 5] = [1.0, 0.5, 0.3, 0.2, 0.12];

#[derive(Default)]
struct ComparisonStatistics {
    antibody_count: usize,
    /// The antibodies found by both searches, only by the full search, and only by the masked search.
    found: [usize; 3],
    /// The false detections of the full search and of the masked search.
    false_counts: [usize; 2],
    /// The largest distance in Å between the two searches' poses.
    max_displacement: f64,
    searched_fractions: Vec<f64>,
}

fn main() -> Result<()> {
    let corpus = std::env::var_os("CRAI_CORPUS").context("set CRAI_CORPUS to the unpacked corpus")?;
    let entries = std::fs::read_dir(Path::new(&corpus).join("test"))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<PathBuf>>>()?;
    paths.sort();
    let detector = Detector::new(
        Model::bundled(),
        crai_batch::model::open_backend(&Model::bundled(), Device::Cpu)?,
        DetectorSettings::default(),
    );
    let (mut rng, mut statistics_by_strength) =
        (StdRng::seed_from_u64(0), STRENGTHS.map(|_| ComparisonStatistics::default()));
    for (index, path) in paths.iter().enumerate() {
        let structure = Structure::read(path)?;
        let (truth, bounds) = (find_antibodies(&structure), structure.compute_bounds());
        if !truth.is_empty() && (bounds.max - bounds.min).max() < 1.9 * EDGE_LENGTH as f64 {
            let group = index % STRENGTHS.len();
            let prepared =
                detector.prepare_map(simulate_test_map(&structure, &truth, STRENGTHS[group], &mut rng)?, None)?;
            compare_searches(&detector, prepared, &truth, &mut statistics_by_strength[group])?;
        }
    }

    println!(
        "strength  maps  antibodies  found by both  lost  gained  false detections  largest move  median fraction searched"
    );
    for (strength, mut statistics) in STRENGTHS.into_iter().zip(statistics_by_strength) {
        statistics.searched_fractions.sort_by(f64::total_cmp);
        let (maps, [both, lost, gained], [full, skipping]) =
            (statistics.searched_fractions.len(), statistics.found, statistics.false_counts);
        let (antibodies, max_displacement, fraction) =
            (statistics.antibody_count, statistics.max_displacement, statistics.searched_fractions[maps / 2]);
        println!(
            "{strength:8.2} {maps:5} {antibodies:11} {both:14} {lost:5} {gained:7} {full:9} → {skipping} {max_displacement:11.2} Å {fraction:22.2}"
        );
    }
    Ok(())
}

fn simulate_test_map(
    structure: &Structure,
    truth: &[Antibody],
    strength: f32,
    rng: &mut StdRng,
) -> Result<map::ResampledMap> {
    let (mut atoms, blur) = (Vec::new(), rng.random_range(0.0..200.0));
    for (index, chain) in structure.chains.iter().enumerate() {
        let is_antibody = truth.iter().flat_map(Antibody::domains).any(|domain| domain.chain == index);
        let (weight, b_factor) = if is_antibody { (strength, blur) } else { (1.0, 0.0) };
        atoms.extend(chain.atoms.iter().map(|atom| Scatterer { position: atom.position(), weight, b_factor }));
    }
    let (resolution, noise) =
        (rng.random_range(4.0..8.0), *[0.0, 0.01, 0.02, 0.035, 0.05, 0.08].choose(rng).expect("levels"));
    let imaging = ImagingOptions {
        resolution,
        noise,
        voxel_size: 2.0,
        box_size: Some(EDGE_LENGTH),
        level_count: None,
        seed: rng.random(),
    };
    let (volume, origin) = simulate_map(&atoms, &imaging)?;
    let file = tempfile::NamedTempFile::with_suffix(".mrc")?;
    map::write_mrc(&file, &volume, &Placement::from_cubic_voxels(origin, imaging.voxel_size))?;
    Ok(map::read_map(file.path(), map::MapOptions::default())?)
}

fn compare_searches(
    detector: &Detector,
    skipping: PreparedMap,
    truth: &[Antibody],
    statistics: &mut ComparisonStatistics,
) -> Result<()> {
    let search = |prepared: &PreparedMap| -> Result<(Vec<Candidate>, usize)> {
        let mut found = detector.localize_candidates(prepared, &detector.infer_proposals(prepared)?, None)?;
        found.retain(|candidate| candidate.accepted);
        Ok((found, prepared.iter_inputs().map(|input| input.size.iter().product::<usize>()).sum()))
    };
    let (masked, masked_voxel_count) = search(&skipping)?;
    let (full, full_voxel_count) = search(&skipping.without_solvent_mask())?;
    statistics.searched_fractions.push(masked_voxel_count as f64 / full_voxel_count as f64);
    statistics.antibody_count += truth.len();
    let is_near = |a: &Pose, b: &Pose| compute_pose_error(a, b).0 < 10.0;
    for antibody in truth {
        match [&full, &masked].map(|found| found.iter().find(|candidate| is_near(&candidate.pose, &antibody.pose))) {
            [Some(a), Some(b)] => {
                statistics.found[0] += 1;
                statistics.max_displacement = statistics.max_displacement.max(compute_pose_error(&a.pose, &b.pose).0);
            }
            [Some(_), None] => statistics.found[1] += 1,
            [None, Some(_)] => statistics.found[2] += 1,
            [None, None] => {}
        }
    }
    for (count, found) in statistics.false_counts.iter_mut().zip([full, masked]) {
        *count += found.iter().filter(|c| !truth.iter().any(|antibody| is_near(&c.pose, &antibody.pose))).count();
    }
    Ok(())
}
