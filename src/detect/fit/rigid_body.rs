//! Maximises the correlation of a template with the density, by Gauss-Newton iterations from coarse bands to fine.

use std::sync::OnceLock;

use rayon::prelude::*;

use super::band_pass::{CUBE_SIZE, EDGE_LENGTH, split_bands};
use crate::detect::window::Window;
use crate::geometry::{Kind, Point, Pose, Vector, Volume, compute_offset, iter_indices, rotate_about_z};
use crate::map::{GRID_SPACING_ANGSTROM, Grid};
use crate::numeric::interpolate::SamplePoints;
use crate::numeric::rigid_fit::LinearizedDensity;
use crate::numeric::simd::sum_weighted_rows;
use crate::template::{Template, TemplateSet};

/// The memory of one fit: its cube, spectra and bands.
pub const WORKING_BYTES: u64 = 12 * 4 * EDGE_LENGTH.pow(3) as u64;
/// The iteration limits of the first three bands. The finest band is only scored.
const MAX_ITERATION_COUNTS: [usize; 3] = [5, 8, 8];
/// The iteration stops when a step moves the template's surface by less than this.
const CONVERGENCE_TOLERANCE_ANGSTROM: f64 = 0.02;
const TEMPLATE_RADIUS_ANGSTROM: f64 = 20.0;
/// The standard deviation of the Gaussian that smooths the template before its mask is thresholded.
const MASK_SIGMA_VOXELS: f32 = 1.2;
const MASK_MIN_ATOMS_PER_VOXEL: f32 = 0.13;
const AXIS_STRIDES: [usize; 3] = [1, EDGE_LENGTH, EDGE_LENGTH * EDGE_LENGTH];

/// A template's pose in the grid's frame, with its correlation in each band.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FittedPose {
    pub kind: Kind,
    pub pose: Pose,
    /// Coarsest band first.
    pub correlations: [f32; 4],
}

impl FittedPose {
    /// Returns the sum of the two middle correlations, by which competing poses are compared.
    pub fn get_quality(&self) -> f32 {
        self.correlations[1] + self.correlations[2]
    }
}

/// The band-pass filtered density around one proposal.
pub struct FitRegion<'a> {
    templates: &'a FitTemplates,
    bands: [Volume; 4],
    cube_to_grid: Pose,
}

impl<'a> FitRegion<'a> {
    /// Filters the cube of `grid` around `centre`. `scale` only keeps sums within the range of `f32`.
    pub fn new(templates: &'a FitTemplates, grid: &Grid, scale: f32, centre: Point) -> FitRegion<'a> {
        let window = Window::centered_on(grid, centre, EDGE_LENGTH);
        let bands = split_bands(&window.extract_volume(&grid.volume, scale));
        FitRegion { templates, bands, cube_to_grid: Pose::from(window.get_origin(grid.origin)) }
    }

    /// Fits the template from `proposal` and from its rotations about z, and returns the results best first.
    pub fn fit_all_twists(&self, kind: Kind, proposal: &Pose) -> Vec<FittedPose> {
        // The rotation about z is the least certain: an Fv is nearly two-fold symmetric, and a VHH nearly cylindrical.
        let twists_degrees: &[f64] = match kind {
            Kind::Fv => &[0.0, 180.0],
            Kind::Vhh | Kind::Custom(_) => &[0.0, 180.0, 50.0, -50.0],
        };
        let start = self.cube_to_grid.inv_mul(proposal);
        let fit_twist = |degrees: &f64| {
            self.optimize_pose(kind, start * rotate_about_z(degrees.to_radians()), MAX_ITERATION_COUNTS)
        };
        let mut fits: Vec<_> = twists_degrees.par_iter().map(fit_twist).collect();
        fits.sort_by(|a, b| b.get_quality().total_cmp(&a.get_quality()));
        fits
    }

    /// Fits the template from `start` alone.
    pub fn fit_pose(&self, kind: Kind, start: &Pose) -> FittedPose {
        self.optimize_pose(kind, self.cube_to_grid.inv_mul(start), MAX_ITERATION_COUNTS)
    }

    /// Computes the correlations at `pose` without moving it.
    pub fn correlate_pose(&self, kind: Kind, pose: &Pose) -> FittedPose {
        self.optimize_pose(kind, self.cube_to_grid.inv_mul(pose), [0; 3])
    }

    /// Returns the magnification of the template, from 0.84 to 1.16, at which it correlates best at `pose`.
    pub fn estimate_magnification(&self, kind: Kind, pose: &Pose) -> f64 {
        const STEP: f64 = 0.02;
        const STEP_COUNT: usize = 8;
        let (template, pose, mut samples) =
            (self.templates.get_template(kind), self.cube_to_grid.inv_mul(pose), Vec::new());
        let get_magnification = |index: f64| 1.0 + STEP * (index - STEP_COUNT as f64);
        let qualities: [f64; 2 * STEP_COUNT + 1] = std::array::from_fn(|index| {
            let points = template.points.magnify(get_magnification(index as f64) as f32);
            let correlate_band = |band: usize| {
                points.sample_cube::<EDGE_LENGTH>(&self.bands[band].data, &pose, &mut samples);
                template.bands[band].project_samples(&mut samples).correlation
            };
            // The coarsest band depends on the neighbours. Cubing favours the bands that have signal.
            (1..4).map(correlate_band).map(|correlation| correlation.powi(3)).sum()
        });
        let best = (1..2 * STEP_COUNT).max_by(|&a, &b| qualities[a].total_cmp(&qualities[b])).expect("there are steps");
        let [low, middle, high] = [best - 1, best, best + 1].map(|index| qualities[index]);
        let vertex = (high - low) / (2.0 * (2.0 * middle - low - high).max(1e-9));
        get_magnification(best as f64 + vertex.clamp(-1.0, 1.0))
    }

    /// `pose` maps the template to Å from the cube's first voxel.
    fn optimize_pose(&self, kind: Kind, mut pose: Pose, max_iteration_counts: [usize; 3]) -> FittedPose {
        let (template, mut samples) = (self.templates.get_template(kind), Vec::new());
        let mut project_band = |band: usize, pose: &Pose| {
            template.points.sample_cube::<EDGE_LENGTH>(&self.bands[band].data, pose, &mut samples);
            template.bands[band].project_samples(&mut samples)
        };
        for (band, max_iteration_count) in max_iteration_counts.into_iter().enumerate() {
            for _ in 0..max_iteration_count {
                let projection = project_band(band, &pose);
                let displacement = template.bands[band].apply_step(&mut pose, &projection, TEMPLATE_RADIUS_ANGSTROM);
                if displacement < CONVERGENCE_TOLERANCE_ANGSTROM {
                    break;
                }
            }
        }
        let correlations = [0, 1, 2, 3].map(|band| project_band(band, &pose).correlation as f32);
        FittedPose { kind, pose: self.cube_to_grid * pose, correlations }
    }
}

/// The templates of a model, each prepared for the fit on its first use.
pub struct FitTemplates {
    pub classes: TemplateSet,
    prepared: [OnceLock<FitTemplate>; 2],
}

impl FitTemplates {
    pub fn new(classes: TemplateSet) -> FitTemplates {
        FitTemplates { classes, prepared: Default::default() }
    }

    fn get_template(&self, kind: Kind) -> &FitTemplate {
        self.prepared[kind.get_output_index()].get_or_init(|| FitTemplate::new(self.classes.get_template(kind)))
    }
}

impl std::fmt::Debug for FitTemplates {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_list().entries(self.classes.iter_kinds()).finish()
    }
}

/// A template's values and Jacobians at the points of its mask.
struct FitTemplate {
    points: SamplePoints,
    bands: [LinearizedDensity; 4],
}

impl FitTemplate {
    fn new(template: &Template) -> FitTemplate {
        let start = template.density.size.map(|length| (length as isize - EDGE_LENGTH as isize) / 2);
        let window = Window { start, size: CUBE_SIZE };
        let (cube, origin) = (window.extract_volume(&template.density, 1.0), window.get_origin(template.origin));
        let (offsets, points): (Vec<usize>, Vec<Point>) = iter_indices(CUBE_SIZE)
            .zip(apply_gaussian_blur(&cube.data))
            .filter(|&(_, atoms_per_voxel)| atoms_per_voxel > MASK_MIN_ATOMS_PER_VOXEL)
            .map(|(index, _)| {
                (
                    compute_offset(CUBE_SIZE, index),
                    origin + Vector::from(index.map(|i| i as f64 * GRID_SPACING_ANGSTROM)),
                )
            })
            .unzip();
        let bands =
            split_bands(&cube).map(|band| LinearizedDensity::new(&band, GRID_SPACING_ANGSTROM, &offsets, &points));
        FitTemplate { points: SamplePoints::new(&points, GRID_SPACING_ANGSTROM), bands }
    }
}

/// Convolves `cube` with the mask's Gaussian. The cube must be zero near its faces, because rows wrap around.
fn apply_gaussian_blur(cube: &[f32]) -> Vec<f32> {
    const RADIUS: usize = 5;
    let gaussian: [f32; 2 * RADIUS + 1] =
        std::array::from_fn(|k| (-0.5 * (k.abs_diff(RADIUS) as f32 / MASK_SIGMA_VOXELS).powi(2)).exp());
    let weights = gaussian.map(|weight| weight / gaussian.iter().sum::<f32>());
    AXIS_STRIDES.into_iter().fold(cube.to_vec(), |values, stride| {
        let mut blurred = vec![0.0; values.len()];
        sum_weighted_rows(&mut blurred[RADIUS * stride..values.len() - RADIUS * stride], &weights, |k| {
            &values[k * stride..]
        });
        blurred
    })
}
