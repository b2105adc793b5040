//! Filter taps that resample one axis from the map's voxel size to 2 Å.

use std::f64::consts::PI;

use super::grid::GRID_SPACING_ANGSTROM;
use super::options::GridSelection;

const LANCZOS_LOBE_COUNT: f64 = 4.0;
/// Retains an output point that coincides with the last voxel, however the header's f32 was rounded.
const ROUNDING_TOLERANCE_ANGSTROM: f64 = 1e-4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResamplingKernel {
    Lanczos,
    Linear,
}

impl ResamplingKernel {
    pub fn for_grids(grids: GridSelection) -> &'static [ResamplingKernel] {
        match grids {
            GridSelection::Lanczos => &[ResamplingKernel::Lanczos],
            GridSelection::LanczosAndTrilinear => &[ResamplingKernel::Lanczos, ResamplingKernel::Linear],
        }
    }

    /// Returns the number of output points for `voxel_count` voxels of `voxel_size` Å.
    pub fn count_output_points(self, voxel_count: usize, voxel_size: f64) -> usize {
        match self {
            ResamplingKernel::Lanczos => {
                (((voxel_count - 1) as f64 * voxel_size + ROUNDING_TOLERANCE_ANGSTROM) / GRID_SPACING_ANGSTROM) as usize
                    + 1
            }
            ResamplingKernel::Linear => ((voxel_count as f64 * voxel_size - ROUNDING_TOLERANCE_ANGSTROM)
                / GRID_SPACING_ANGSTROM)
                .ceil() as usize,
        }
    }

    /// Returns the radius of the kernel's support, in voxels.
    pub fn get_radius(self, voxel_size: f64) -> f64 {
        match self {
            ResamplingKernel::Lanczos => LANCZOS_LOBE_COUNT * (GRID_SPACING_ANGSTROM / voxel_size).max(1.0),
            ResamplingKernel::Linear => 1.0,
        }
    }

    /// Returns the unnormalised weight at `fraction` of the radius.
    fn compute_weight(self, fraction: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
        match self {
            ResamplingKernel::Lanczos => sinc(fraction * LANCZOS_LOBE_COUNT) * sinc(fraction),
            ResamplingKernel::Linear => 1.0 - fraction.abs(),
        }
    }
}

/// For each output point, the index of its first input voxel and the weights of consecutive voxels. The indices never
/// decrease.
pub struct Taps {
    runs: Vec<(usize, Vec<f32>)>,
}

impl Taps {
    pub fn new(kernel: ResamplingKernel, voxel_count: usize, voxel_size: f64) -> Taps {
        let radius = kernel.get_radius(voxel_size);
        let compute_run = |point: usize| {
            let centre = point as f64 * GRID_SPACING_ANGSTROM / voxel_size;
            if centre > (voxel_count - 1) as f64 + ROUNDING_TOLERANCE_ANGSTROM / voxel_size {
                return (voxel_count, Vec::new());
            }
            let first = ((centre - radius).floor() + 1.0) as usize;
            let end = ((centre + radius).ceil() as usize).min(voxel_count);
            let weights: Vec<f64> =
                (first..end).map(|voxel| kernel.compute_weight((voxel as f64 - centre) / radius)).collect();
            let sum: f64 = weights.iter().sum();
            // The rounding error of the sine at its zeros would cause denormal products, which are slow.
            (first, weights.iter().map(|w| if w.abs() < 1e-9 { 0.0 } else { (w / sum) as f32 }).collect())
        };
        Taps { runs: (0..kernel.count_output_points(voxel_count, voxel_size)).map(compute_run).collect() }
    }

    pub fn len(&self) -> usize {
        self.runs.len()
    }

    /// Returns the first input voxel of output `point`, and its weights.
    #[inline(always)]
    pub fn get_weights(&self, point: usize) -> (usize, &[f32]) {
        let (first, weights) = &self.runs[point];
        (*first, weights)
    }

    pub fn get_max_length(&self) -> usize {
        self.runs.iter().map(|(_, weights)| weights.len()).max().unwrap_or(0)
    }

    /// Returns the number of output points that depend only on the first `voxel_count` voxels.
    pub fn count_computable_points(&self, voxel_count: usize) -> usize {
        self.runs.partition_point(|(first, weights)| first + weights.len() <= voxel_count)
    }
}
