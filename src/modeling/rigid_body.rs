//! Rigid-body refinement of any set of atoms, by the masked correlation of their band-pass filtered density with the map's.

use rand::SeedableRng;
use rand::rngs::SmallRng;

use super::density::{Band, Region, for_each_voxel_near};
use crate::geometry::{Point, Pose, Vector};
use crate::map::GRID_SPACING_ANGSTROM;
use crate::numeric::interpolate::SamplePoints;
use crate::numeric::rigid_fit::{LinearizedDensity, Projection};

/// The mask extends this far from the atoms, so that it includes a shell of solvent.
const MASK_RADIUS_ANGSTROM: f64 = 4.0;
/// Exceeds the mask radius plus the three voxels that differentiation reads.
pub(super) const MARGIN_ANGSTROM: f64 = 14.0;
/// The iteration stops when a step moves the body's surface by less than this.
const CONVERGENCE_TOLERANCE_ANGSTROM: f64 = 0.05;
/// Samples with a smaller norm are the rounding errors of the filter in an empty part of a region, whose peak is 1.
const MIN_SAMPLE_NORM: f64 = 1e-4;
/// The numbers of mask voxels that are sampled in the coarse band and in the fine band.
pub(super) const DEFAULT_SAMPLE_COUNTS: [usize; 2] = [500, 3000];

/// A pose of a body, with its correlation there.
#[derive(Clone, Copy, Debug)]
pub(super) struct BodyFit {
    pub pose: Pose,
    pub correlation: f32,
}

/// Sorts `fits` by descending correlation.
pub(super) fn sort_fits(fits: &mut [BodyFit]) {
    fits.sort_by(|a, b| b.correlation.total_cmp(&a.correlation));
}

/// The filtered density of some atoms in one band, sampled inside their mask.
pub(super) struct RigidBody {
    /// The centroid of the atoms.
    pub centre: Point,
    /// The root mean square distance of the atoms from `centre`, in Å.
    pub radius: f64,
    /// The sample positions relative to `centre`.
    points: SamplePoints,
    density: LinearizedDensity,
}

impl RigidBody {
    /// Creates one body for each of `bands`, with at most `sample_counts` samples. `atoms` must not be empty.
    pub fn from_atoms(atoms: &[Point], bands: [Band; 2], sample_counts: [usize; 2]) -> [RigidBody; 2] {
        let region = Region::from_atoms(atoms, MARGIN_ANGSTROM);
        let mut mask = vec![false; region.volume.data.len()];
        for atom in atoms {
            let radius = MASK_RADIUS_ANGSTROM / GRID_SPACING_ANGSTROM;
            for_each_voxel_near(region.volume.size, region.to_voxels(atom), radius, |offset| mask[offset] = true);
        }
        let offsets: Vec<usize> = (0..mask.len()).filter(|&offset| mask[offset]).collect();
        let centre = Point::from(atoms.iter().map(|atom| atom.coords).sum::<Vector>() / atoms.len() as f64);
        let radius = (atoms.iter().map(|atom| (atom - centre).norm_squared()).sum::<f64>() / atoms.len() as f64).sqrt();
        let filtered = region.filter_bands(bands);
        [0, 1].map(|band| {
            let count = sample_counts[band].min(offsets.len());
            let indices = rand::seq::index::sample(&mut SmallRng::seed_from_u64(0), offsets.len(), count);
            let mut selected: Vec<usize> = indices.iter().map(|index| offsets[index]).collect();
            selected.sort_unstable();
            RigidBody::from_samples(&filtered[band], &selected, centre, radius)
        })
    }

    fn from_samples(region: &Region, offsets: &[usize], centre: Point, radius: f64) -> RigidBody {
        let ([nx, ny, _], centre_voxel) = (region.volume.size, region.to_voxels(&centre).coords);
        let to_point = |&offset: &usize| {
            let index = Point::from([offset % nx, offset / nx % ny, offset / (nx * ny)].map(|i| i as f64));
            (index - centre_voxel) * GRID_SPACING_ANGSTROM
        };
        let points: Vec<Point> = offsets.iter().map(to_point).collect();
        let density = LinearizedDensity::new(&region.volume, GRID_SPACING_ANGSTROM, offsets, &points);
        RigidBody { centre, radius, points: SamplePoints::new(&points, GRID_SPACING_ANGSTROM), density }
    }

    /// Refines `pose` against `region`, which must be filtered with this body's band.
    pub fn refine_pose(&self, region: &Region, pose: &Pose, max_iteration_count: usize) -> BodyFit {
        let mut samples = Vec::new();
        let mut project_pose = |local_pose: &Pose| {
            self.points.sample_volume(&region.volume, local_pose, &mut samples);
            let projection = self.density.project_samples(&mut samples);
            if projection.norm > MIN_SAMPLE_NORM { projection } else { Projection::default() }
        };
        let mut local_pose = region.to_map.inv_mul(pose) * Pose::from(self.centre);
        let mut projection = project_pose(&local_pose);
        for _ in 0..max_iteration_count {
            let displacement = self.density.apply_step(&mut local_pose, &projection, self.radius);
            projection = project_pose(&local_pose);
            if displacement < CONVERGENCE_TOLERANCE_ANGSTROM {
                break;
            }
        }
        let pose = region.to_map * local_pose * Pose::from(-self.centre);
        BodyFit { pose, correlation: projection.correlation as f32 }
    }

    /// Returns the root mean square displacement of the body between poses `a` and `b`, approximately, in Å.
    pub fn estimate_rmsd(&self, a: &Pose, b: &Pose) -> f64 {
        let squared_sine = 1.0 - a.rotation.coords.dot(&b.rotation.coords).powi(2);
        ((a * self.centre - b * self.centre).norm_squared() + 8.0 / 3.0 * self.radius.powi(2) * squared_sine.max(0.0))
            .sqrt()
    }
}
