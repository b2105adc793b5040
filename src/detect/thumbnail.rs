//! Projections of the density around a detection.

use std::sync::LazyLock;

use super::window::Window;
use crate::geometry::{Point, Pose, iter_indices};
use crate::map::{GRID_SPACING_ANGSTROM, Grid};
use crate::numeric::interpolate::SamplePoints;

/// The edge length of each projection in pixels, and of the projected cube in voxels.
const EDGE_LENGTH: usize = 48;
/// The thickness of the projected slab, about that of a domain.
const SLAB_DEPTH_VOXELS: usize = 16;

/// Two projections side by side at 2 Å per pixel, centred on the antibody with its CDRs up. The horizontal axis is
/// the template's x on the left, and its y on the right.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Thumbnail {
    /// The number of pixels in a row.
    pub width: u32,
    /// The number of rows.
    pub height: u32,
    /// Grey levels, top row first. Density is bright.
    pub pixels: Vec<u8>,
}

/// The sample points of one ray per pixel, in the template's frame.
static RAY_POINTS: LazyLock<SamplePoints> = LazyLock::new(|| {
    let to_coordinate = |index: usize, count: usize| (index as f64 - (count - 1) as f64 / 2.0) * GRID_SPACING_ANGSTROM;
    let to_point = |[depth, column, row]: [usize; 3]| {
        let depth = to_coordinate(depth, SLAB_DEPTH_VOXELS);
        let (horizontal, vertical) =
            (to_coordinate(column % EDGE_LENGTH, EDGE_LENGTH), -to_coordinate(row, EDGE_LENGTH));
        if column < EDGE_LENGTH {
            Point::new(horizontal, depth, vertical)
        } else {
            Point::new(depth, horizontal, vertical)
        }
    };
    let points: Vec<_> = iter_indices([SLAB_DEPTH_VOXELS, 2 * EDGE_LENGTH, EDGE_LENGTH]).map(to_point).collect();
    SamplePoints::new(&points, GRID_SPACING_ANGSTROM)
});

/// Projects `grid`, multiplied by `scale`, in the frame of `pose`.
pub fn render_projections(grid: &Grid, scale: f32, pose: &Pose) -> Thumbnail {
    let window = Window::centered_on(grid, pose.translation.vector.into(), EDGE_LENGTH);
    let mut cube = window.extract_volume(&grid.volume, scale);
    // Sampling clamps to the cube's faces, so non-zero faces would draw streaks.
    for (value, index) in cube.data.iter_mut().zip(iter_indices(cube.size)) {
        if index.contains(&0) || index.contains(&(EDGE_LENGTH - 1)) {
            *value = 0.0;
        }
    }
    let mut samples = Vec::new();
    RAY_POINTS.sample_cube::<EDGE_LENGTH>(
        &cube.data,
        &Pose::from(window.get_origin(grid.origin)).inv_mul(pose),
        &mut samples,
    );
    // The L2 norm preserves the strands, which a plain sum of sharpened density blurs.
    let compute_brightness = |ray: &[f32]| ray.iter().map(|value| value.max(0.0).powi(2)).sum::<f32>().sqrt();
    let brightness: Vec<f32> = samples.as_flattened().chunks(SLAB_DEPTH_VOXELS).map(compute_brightness).collect();
    let maximum = brightness.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
    let pixels = brightness.iter().map(|value| (value / maximum * 255.0).round() as u8).collect();
    Thumbnail { width: 2 * EDGE_LENGTH as u32, height: EDGE_LENGTH as u32, pixels }
}
