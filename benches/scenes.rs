//! Measures the CPU time of a training scene and the bundled model's accuracy on scenes, and draws some.
//!
//!     CRAI_CORPUS=DIR [CRAI_PICTURE=FILE.png] cargo bench --bench scenes
//!
//! `DIR` is the unpacked corpus. The picture has a section of each of 60 samples, through an antibody if there is one.

use std::path::Path;

use anyhow::{Context, Result};
use crai_batch::detect::{Detector, DetectorSettings};
use crai_batch::geometry::{Point, compute_pose_error};
use crai_batch::map::{GRID_SPACING_ANGSTROM, Grid};
use crai_batch::model::{Family, Model};
use crai_batch::nn::Device;
use crai_batch::score::MATCH_DISTANCE_ANGSTROM;
use crai_batch::structure::find_structure_files;
use crai_batch::train::samples::{DataSplit, Label, Sample, SampleExtent, SampleSource, SimulatedSource};
use rustix::time::{ClockId, clock_gettime};

const EDGE_LENGTH: usize = 48;
const SAMPLE_COUNT: u64 = 600;

fn get_cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

fn main() -> Result<()> {
    let corpus = std::env::var_os("CRAI_CORPUS").context("set CRAI_CORPUS to the unpacked corpus")?;
    let files = find_structure_files(&[Path::new(&corpus).join("train")])?;
    let scenes = SimulatedSource::read(&files, Family::Compact, crai_batch::TemplateSet::bundled())?;
    println!("{} entries read in {:.1} CPU seconds", files.len(), get_cpu_seconds());
    let draw_sample =
        |edge_length, seed| scenes.draw_sample(DataSplit::Training, SampleExtent::Cube(edge_length), seed);
    for edge_length in [EDGE_LENGTH, 64] {
        let start = get_cpu_seconds();
        rayon::scope(|_| (0..SAMPLE_COUNT).try_for_each(|seed| draw_sample(edge_length, seed).map(drop)))?;
        println!("{edge_length}³: {:.2} ms of CPU per sample", 1e3 * (get_cpu_seconds() - start) / SAMPLE_COUNT as f64);
    }
    let samples: Vec<Sample> = (0..200).map(|seed| draw_sample(EDGE_LENGTH, seed)).collect::<Result<_, _>>()?;
    if let Some(path) = std::env::var_os("CRAI_PICTURE") {
        write_contact_sheet(&samples, Path::new(&path))?;
    }

    let detector = Detector::new(
        Model::bundled(),
        crai_batch::model::open_backend(&Model::bundled(), Device::Cpu)?,
        DetectorSettings::default(),
    );
    let (mut antibody_count, mut errors, mut false_positive_count) = (0, Vec::new(), 0);
    for Sample { input, antibodies: labels, .. } in samples {
        let prepared = detector.prepare_grid(Grid { origin: Point::origin(), volume: input })?;
        let mut candidates = detector.localize_candidates(&prepared, &detector.infer_proposals(&prepared)?, None)?;
        candidates.retain(|candidate| candidate.accepted);
        for label in labels.iter().filter(|label| is_inside(label)) {
            antibody_count += 1;
            errors.extend(
                candidates
                    .iter()
                    .map(|candidate| compute_pose_error(&candidate.pose, &label.pose))
                    .find(|error| error.0 < MATCH_DISTANCE_ANGSTROM),
            );
        }
        let is_labelled =
            |pose| labels.iter().any(|label| compute_pose_error(pose, &label.pose).0 < MATCH_DISTANCE_ANGSTROM);
        false_positive_count += candidates.iter().filter(|candidate| !is_labelled(&candidate.pose)).count();
    }
    let (distances, angles): (Vec<f64>, Vec<f64>) = errors.iter().copied().unzip();
    let [distance, angle] = [distances, angles].map(|mut errors| {
        errors.sort_by(f64::total_cmp);
        errors[errors.len() / 2]
    });
    println!(
        "The bundled model finds {} of {antibody_count} antibodies, with {false_positive_count} false positives",
        errors.len()
    );
    println!("Median errors: {distance:.2} Å, {angle:.1}°");
    Ok(())
}

fn is_inside(label: &Label) -> bool {
    label
        .get_centre()
        .iter()
        .all(|position| (14.0..EDGE_LENGTH as f64 * GRID_SPACING_ANGSTROM - 14.0).contains(position))
}

fn write_contact_sheet(samples: &[Sample], path: &Path) -> Result<()> {
    const ZOOM: usize = 3;
    let (column_count, row_count, tile_size) = (10, 6, EDGE_LENGTH * ZOOM);
    let get_pixel = |index: usize| {
        let (x, y) = (index % (column_count * tile_size), index / (column_count * tile_size));
        let sample = &samples[y / tile_size * column_count + x / tile_size];
        let centre = sample
            .antibodies
            .iter()
            .find(|label| is_inside(label))
            .map(|label| label.get_centre() / GRID_SPACING_ANGSTROM);
        let position =
            [x % tile_size / ZOOM, y % tile_size / ZOOM, centre.map_or(EDGE_LENGTH / 2, |centre| centre.z as usize)];
        let grey = (80.0 + 130.0 * sample.input.get_value(position)) as u8;
        let is_centre = centre
            .is_some_and(|centre| [centre.x, centre.y].map(|position| position.round() as usize) == position[..2]);
        if is_centre { [255, 0, 0] } else { [grey; 3] }
    };
    let mut encoder = png::Encoder::new(
        std::fs::File::create(path)?,
        (column_count * tile_size) as u32,
        (row_count * tile_size) as u32,
    );
    encoder.set_color(png::ColorType::Rgb);
    Ok(encoder.write_header()?.write_image_data(
        &(0..column_count * row_count * tile_size * tile_size).flat_map(get_pixel).collect::<Vec<_>>(),
    )?)
}
