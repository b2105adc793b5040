//! The search for a Fab's constant domains over the range of its elbow.

use std::sync::LazyLock;

use super::density::{DensityMap, FIT_BANDS, Region};
use super::rigid_body::{BodyFit, DEFAULT_SAMPLE_COUNTS, RigidBody, sort_fits};
use crate::antibody::ConstantTemplate;
use crate::geometry::{Bounds, Point, Pose, Vector};
use crate::structure::Atom;

/// The centre of the searched region in the Fv frame, and half its edge. It contains every elbow pose.
const REGION_CENTRE: Point = Point::new(0.0, 0.0, -34.0);
const REGION_RADIUS_VOXELS: f64 = 23.4;
/// The numbers of elbow poses that are refined in the coarse band, and then in the fine band.
const REFINED_COUNTS: [usize; 2] = [8, 2];
/// A fit farther than this RMSD from every observed elbow pose is not attached to the Fv.
const MAX_ELBOW_DEVIATION_ANGSTROM: f64 = 8.0;
/// The minimum correlations in the coarse band and in the fine band. In simulated maps of training entries, the first
/// was at least 0.62 with constant domains and at most 0.34 without.
const MIN_CORRELATIONS: [f32; 2] = [0.5, 0.2];

/// Constant domains that the density supports.
pub(super) struct ConstantFit {
    pub template: &'static ConstantTemplate,
    /// The transform from the template's chains to the map frame.
    pub pose: Pose,
    /// The region in the fine band, for the refinement of another model of these domains.
    pub region: Region,
}

static BODIES: LazyLock<Vec<[RigidBody; 2]>> = LazyLock::new(|| {
    let create_bodies = |template: &ConstantTemplate| {
        let atoms: Vec<Point> = template.chains.iter().flat_map(|chain| &chain.atoms).map(Atom::position).collect();
        RigidBody::from_atoms(&atoms, FIT_BANDS, DEFAULT_SAMPLE_COUNTS)
    };
    ConstantTemplate::get_bundled().iter().map(create_bodies).collect()
});

/// Returns the constant domains of the Fv at `fv_pose`, or `None` if the density does not support any.
pub(super) fn fit_constant_domains(map: &DensityMap, fv_pose: &Pose) -> Option<ConstantFit> {
    let (centre, radius) = (map.to_voxels(&(fv_pose * REGION_CENTRE)), Vector::repeat(REGION_RADIUS_VOXELS));
    let [coarse, fine] =
        map.extract_region(Bounds { min: centre - radius, max: centre + radius }).filter_bands(FIT_BANDS);
    let fit_template = |(template, [coarse_body, fine_body]): (&'static ConstantTemplate, &[RigidBody; 2])| {
        let starts: Vec<Pose> = template.elbow_poses.iter().map(|pose| fv_pose * pose).collect();
        let is_attached = |fit: &BodyFit| {
            starts.iter().any(|start| coarse_body.estimate_rmsd(start, &fit.pose) < MAX_ELBOW_DEVIATION_ANGSTROM)
        };
        let mut fits: Vec<BodyFit> = starts.iter().map(|start| coarse_body.refine_pose(&coarse, start, 2)).collect();
        sort_fits(&mut fits);
        fits = fits.iter().take(REFINED_COUNTS[0]).map(|fit| coarse_body.refine_pose(&coarse, &fit.pose, 12)).collect();
        fits.retain(|fit| fit.correlation >= MIN_CORRELATIONS[0] && is_attached(fit));
        sort_fits(&mut fits);
        fits.dedup_by(|a, b| coarse_body.estimate_rmsd(&a.pose, &b.pose) < 1.0);
        let refined = fits.iter().take(REFINED_COUNTS[1]).map(|fit| fine_body.refine_pose(&fine, &fit.pose, 12));
        refined.map(|fit| (template, fit)).collect::<Vec<_>>()
    };
    let fits = ConstantTemplate::get_bundled().iter().zip(BODIES.iter()).flat_map(fit_template);
    let (template, fit) = fits.max_by(|a, b| a.1.correlation.total_cmp(&b.1.correlation))?;
    (fit.correlation >= MIN_CORRELATIONS[1]).then_some(ConstantFit { template, pose: fit.pose, region: fine })
}
