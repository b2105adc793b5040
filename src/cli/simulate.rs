//! `crai-batch simulate`.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use super::console::log_line;
use crate::error::Result;
use crate::simulate::{MANIFEST_FILE, SimulationOptions, WrittenMap, write_simulated_maps};

#[derive(clap::Args)]
pub struct Args {
    /// PDB or mmCIF files, plain or gzipped, or directories of them
    #[arg(required = true, value_name = "STRUCTURE")]
    structures: Vec<PathBuf>,
    /// The directory for the maps, manifest.csv and truth.tsv
    #[arg(short = 'o', long = "output", value_name = "DIR", default_value = "simulated")]
    output_directory: PathBuf,
    /// The resolution; a comma-separated list gives a map for each value
    #[arg(long = "resolution", value_name = "Å", default_value = "4", value_delimiter = ',', value_parser = parse_in_range(1.0..=50.0))]
    resolutions: Vec<f64>,
    /// The standard deviation of the noise, as a fraction of the peak density
    #[arg(long = "noise", value_name = "FRACTION", default_value = "0.05", value_parser = parse_in_range(0.0..=10.0))]
    noise: f64,
    /// The voxel size [default: a third of the resolution, and at most 2]
    #[arg(long = "voxel-size", value_name = "Å", value_parser = parse_in_range(0.2..=10.0))]
    voxel_size: Option<f64>,
    /// Voxels along each edge of a cube centred on the structure [default: the structure with a margin of 16 Å]
    #[arg(long = "box", value_name = "N", value_parser = clap::value_parser!(u16).range(8..=1024))]
    box_size: Option<u16>,
    /// Quantise to this many levels from zero to the peak density, so that the file compresses
    #[arg(long = "levels", value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    level_count: Option<u16>,
    /// The same seed gives the same noise
    #[arg(long = "seed", default_value = "0")]
    seed: u64,
}

/// Returns a value parser that accepts the numbers in `range`.
pub(super) fn parse_in_range(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let value = text.parse().ok().filter(|value| range.contains(value));
        value.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
    }
}

pub fn run(args: Args) -> Result<()> {
    let Args { structures, output_directory, resolutions, noise, voxel_size, box_size, level_count, seed } = args;
    let box_size = box_size.map(usize::from);
    let options =
        SimulationOptions { structures, output_directory, resolutions, noise, voxel_size, box_size, level_count, seed };
    let print_map = |WrittenMap { file_name, shape: [nx, ny, nz], antibody_count }: WrittenMap| {
        log_line(format_args!("{file_name}: {nx} × {ny} × {nz} voxels, antibodies: {antibody_count}"));
    };
    write_simulated_maps(&options, &print_map)?;
    log_line(format_args!(
        "Screen them with: crai-batch run {}",
        options.output_directory.join(MANIFEST_FILE).display()
    ));
    Ok(())
}
