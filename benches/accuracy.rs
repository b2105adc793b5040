//! Detection accuracy of a model on full simulated maps of held-out structures, without a count.
//!
//!     CRAI_CORPUS=DIR [CRAI_MODEL=FILE] [CRAI_EVERY=N] [CRAI_PATH=cpu:avx2] cargo bench --bench accuracy
//!
//! `DIR` is the unpacked corpus, of whose test split every `N`th entry is taken. Each is imaged at a random resolution
//! in each of two ranges, in two ways: "plain" as `simulate` does, and "varied" as training scenes are, with weak
//! antibodies, micelles, masks and more noise. Each map with an antibody is also mirrored.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use crai_batch::detect::{Detector, DetectorSettings};
use crai_batch::geometry::{Point, compute_pose_error};
use crai_batch::map::{self, Grid, MapFormat, MapStream, Placement};
use crai_batch::model::Model;
use crai_batch::nn::cpu;
use crai_batch::score::{MATCH_DISTANCE_ANGSTROM, solve_assignment};
use crai_batch::simulate::scene::render_single_structure;
use crai_batch::simulate::{ImagingOptions, collect_scatterers, simulate_map};
use crai_batch::structure::{Structure, find_structure_files};
use crai_batch::train::samples::Label;
use crai_batch::truth::Reference;
use rand::prelude::*;
use rayon::prelude::*;

const RESOLUTION_RANGES_ANGSTROM: [[f64; 2]; 2] = [[3.0, 5.0], [6.5, 9.5]];

type RenderFunction = fn(&Structure, f64, &mut StdRng) -> Result<(Grid, Vec<Label>)>;

struct Outcome {
    antibody_count: usize,
    accepted_count: usize,
    /// The distance in Å and the angle in degrees of each hit.
    errors: Vec<(f64, f64)>,
    top_score: f32,
    has_wrong_hand: bool,
}

fn main() -> Result<()> {
    let corpus = std::env::var_os("CRAI_CORPUS").context("set CRAI_CORPUS to the unpacked corpus")?;
    let entry_stride = std::env::var("CRAI_EVERY").map_or(Ok(1), |text| text.parse())?;
    let model = std::env::var_os("CRAI_MODEL").map_or(Ok(Model::bundled()), |path| Model::load(Path::new(&path)))?;
    let files: Vec<PathBuf> = find_structure_files(&[Path::new(&corpus).join("test")])?;
    let read_structure = |(index, path): (usize, &PathBuf)| Ok((index, Structure::read(path)?));
    let structures: Vec<_> =
        files.par_iter().enumerate().step_by(entry_stride).map(read_structure).collect::<Result<_>>()?;
    let is_selected = |path: &cpu::CpuTarget| std::env::var("CRAI_PATH").ok().is_none_or(|name| name == path.name());
    let path =
        cpu::CpuTarget::list_for_model(&model).into_iter().find(is_selected).context("no such CRAI_PATH here")?;
    println!("{} on {} entries, by {}", model.name(), structures.len(), path.name());
    let detector =
        Detector::new(model.clone(), path.create_backend(model.network().clone()), DetectorSettings::default());

    println!(
        "image   resolution  antibodies  missed  false     F1  centre   angle (median)  free maps clean  their top score  \
         flagged  mirrored: flagged  with a detection"
    );
    for (renderer_index, (name, render_map)) in
        [("plain", render_plain as RenderFunction), ("varied", render_varied)].into_iter().enumerate()
    {
        for (band, [low, high]) in RESOLUTION_RANGES_ANGSTROM.into_iter().enumerate() {
            let screen_entry = |(index, structure): &(usize, Structure)| {
                let mut rng = StdRng::seed_from_u64((4 * index + 2 * renderer_index + band) as u64);
                let (grid, truth) = render_map(structure, rng.random_range(low..high), &mut rng)?;
                let mirror =
                    (!truth.is_empty()).then(|| evaluate_map(&detector, mirror_grid(grid.clone()), &[])).transpose()?;
                Ok((evaluate_map(&detector, grid, &truth)?, mirror))
            };
            let (outcomes, mirrors): (Vec<_>, Vec<_>) =
                structures.par_iter().map(screen_entry).collect::<Result<_>>()?;
            let mirrors: Vec<Outcome> = mirrors.into_iter().flatten().collect();
            let count_flagged = |outcomes: &[Outcome]| outcomes.iter().filter(|outcome| outcome.has_wrong_hand).count();
            println!(
                "{name:7} {low:.1}-{high:.1} Å  {} {:8} {:11} of {} {:17}",
                format_row(&outcomes),
                count_flagged(&outcomes),
                count_flagged(&mirrors),
                mirrors.len(),
                mirrors.iter().filter(|outcome| outcome.accepted_count > 0).count()
            );
        }
    }
    Ok(())
}

/// Renders the map at a resolution-dependent voxel size, and reads it back through an MRC file.
fn render_plain(structure: &Structure, resolution: f64, rng: &mut StdRng) -> Result<(Grid, Vec<Label>)> {
    let reference = Reference::new(vec![(String::new(), structure.clone())], &[])?;
    let (voxel_size, noise) = ((resolution / 2.5).min(1.9), rng.random_range(0.03..0.12));
    let imaging =
        ImagingOptions { resolution, noise, voxel_size, box_size: None, level_count: None, seed: rng.random() };
    let (volume, origin) = simulate_map(&collect_scatterers(&reference), &imaging)?;
    let mut file = Vec::new();
    map::write_mrc(&mut file, &volume, &Placement::from_cubic_voxels(origin, voxel_size))?;
    let resampled =
        MapStream::new(MapFormat::from_file_name("map.mrc"), map::MapOptions::default()).read(&mut &file[..])?;
    let truth =
        reference.collect_antibodies().iter().map(|truth| Label { kind: truth.kind, pose: truth.pose }).collect();
    Ok((resampled.lanczos, truth))
}

fn render_varied(structure: &Structure, resolution: f64, rng: &mut StdRng) -> Result<(Grid, Vec<Label>)> {
    let map = render_single_structure(structure, resolution as f32, rng.random());
    Ok((Grid { origin: Point::origin(), volume: map.volume }, map.antibodies))
}

fn mirror_grid(mut grid: Grid) -> Grid {
    grid.volume.mirror_x();
    grid
}

fn evaluate_map(detector: &Detector, grid: Grid, truth: &[Label]) -> Result<Outcome> {
    let prepared = &detector.prepare_grid(grid)?;
    let proposals = detector.infer_proposals(prepared)?;
    let candidates = detector.localize_candidates(prepared, &proposals, None)?;
    let accepted = candidates.iter().filter(|candidate| candidate.accepted).count();
    let error = |(found, expected): (usize, usize)| compute_pose_error(&candidates[found].pose, &truth[expected].pose);
    let pairs = solve_assignment(accepted, truth.len(), |found, expected| {
        error((found, expected)).0.min(MATCH_DISTANCE_ANGSTROM)
    });
    Ok(Outcome {
        antibody_count: truth.len(),
        accepted_count: accepted,
        errors: pairs.into_iter().map(error).filter(|&(distance, _)| distance < MATCH_DISTANCE_ANGSTROM).collect(),
        top_score: candidates.iter().map(|candidate| candidate.score).fold(0.0, f32::max),
        has_wrong_hand: detector.check_wrong_hand(prepared, &proposals, &candidates)? == Some(true),
    })
}

fn format_row(outcomes: &[Outcome]) -> String {
    let sum = |of: fn(&Outcome) -> usize| outcomes.iter().map(of).sum::<usize>();
    let (antibodies, accepted, hits) = (sum(|o| o.antibody_count), sum(|o| o.accepted_count), sum(|o| o.errors.len()));
    let (distances, mut angles): (Vec<f64>, Vec<f64>) = outcomes.iter().flat_map(|o| o.errors.clone()).unzip();
    let [centre, angle] = [&distances, &angles].map(|errors| errors.iter().sum::<f64>() / hits as f64);
    angles.sort_by(f64::total_cmp);
    let median = angles.get(hits / 2).copied().unwrap_or(f64::NAN);
    let free: Vec<_> = outcomes.iter().filter(|outcome| outcome.antibody_count == 0).collect();
    let (clean, maps) = (free.iter().filter(|outcome| outcome.accepted_count == 0).count(), free.len());
    let top = free.iter().map(|outcome| outcome.top_score).fold(0.0, f32::max);
    let (missed, false_count, f1) =
        (antibodies - hits, accepted - hits, 2.0 * hits as f64 / (antibodies + accepted) as f64);
    format!(
        "{antibodies:11} {missed:7} {false_count:6}  {f1:.3}  {centre:.2} Å  {angle:5.2}° ({median:.2}°)   {clean:8} of {maps:3}  {top:15.3}"
    )
}
