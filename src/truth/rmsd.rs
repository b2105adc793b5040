//! The Cα RMSD between a placed template and a deposited antibody, computed from stored moments.
//!
//! Let `T` be a template Cα and `Y` the aligned deposited Cα, in the frame of the true pose. The mean of `|R·T + t −
//! Y|²` depends only on the means of `T`, `Y`, `Y·Tᵀ` and `|T|² + |Y|²`. These 16 values are stored for each template
//! of the model, in order.

use nalgebra::Matrix3;

use crate::geometry::{Kind, Point, Pose, Vector};
use crate::schema::rows::TrueAntibody;
use crate::template::{Template, TemplateSet};

const MOMENT_COUNT: usize = 16;

/// Returns the moments of an antibody at `pose` for each template. `pair_ca_atoms` returns the template's Cα atoms with
/// the deposited ones that they align to.
pub(super) fn compute_ca_moments(
    templates: &TemplateSet,
    pose: &Pose,
    pair_ca_atoms: impl Fn(&Template) -> Vec<(Point, Point)>,
) -> Vec<f32> {
    let compute_for_kind = |kind: Kind| {
        let pairs = pair_ca_atoms(templates.get_template(kind));
        let mut means = [0.0; MOMENT_COUNT];
        for (template, deposited) in &pairs {
            let (t, y) = (template.coords, pose.inverse_transform_point(deposited).coords);
            let (product, squares) = (y * t.transpose(), t.norm_squared() + y.norm_squared());
            let terms = t.iter().chain(&y).chain(&product).chain([&squares]);
            means.iter_mut().zip(terms).for_each(|(mean, term)| *mean += term / pairs.len() as f64);
        }
        means.map(|mean| mean as f32)
    };
    templates.iter_kinds().flat_map(compute_for_kind).collect()
}

/// Returns the Cα RMSD, in Å, between `truth` and the `kind` template at `pose`.
pub(crate) fn compute_rmsd(truth: &TrueAntibody, kind: Kind, pose: &Pose) -> Option<f64> {
    let means = truth.ca_moments.as_chunks::<MOMENT_COUNT>().0.get(kind.get_output_index())?.map(f64::from);
    let (template, deposited) = (Vector::from_column_slice(&means[..3]), Vector::from_column_slice(&means[3..6]));
    let Pose { rotation, translation } = truth.pose.inv_mul(pose);
    let cross_term = rotation.to_rotation_matrix().matrix().dot(&Matrix3::from_column_slice(&means[6..15]));
    let t = translation.vector;
    let mean_square = means[15] + t.norm_squared() + 2.0 * (t.dot(&(rotation * template - deposited)) - cross_term);
    Some(mean_square.max(0.0).sqrt())
}
