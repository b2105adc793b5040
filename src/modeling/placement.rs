//! Places a whole antibody at one detection: the best of the user's models, or else the consensus.

use super::antibody_model::{AntibodyModel, ModelChain};
use super::constant_fit::{ConstantFit, fit_constant_domains};
use super::density::{DensityMap, FIT_BANDS};
use super::flexible_residues::{remove_residues, trim_flexible_residues};
use super::rigid_body::BodyFit;
use crate::geometry::{Bounds, Kind, Point, Pose, Vector};
use crate::structure::{Atom, Chain};
use crate::template::TemplateSet;

/// Half the edge of the region in which a variable part is refined.
const REGION_RADIUS_VOXELS: f64 = 19.4;
/// A refinement that moves a model by a larger RMSD has left its detection, and is discarded.
const MAX_REFINEMENT_SHIFT_ANGSTROM: f64 = 5.0;

/// Which of the user's models was placed at a detection.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelChoice {
    /// The model's [`AntibodyModel::name`].
    pub name: String,
    /// The correlation of its variable domains with the map.
    pub correlation: f32,
    /// By how much `correlation` exceeds that of the next best model, if there is another of this kind.
    pub margin: Option<f32>,
}

/// The atoms of one detected antibody, in the map frame.
#[derive(Clone, Debug)]
pub struct PlacedAntibody {
    /// The template class.
    pub kind: Kind,
    /// The heavy chain, and the light chain if it is separate.
    pub chains: Vec<Chain>,
    /// The elbow angle in degrees, if the density supports constant domains.
    pub elbow_angle: Option<f32>,
    /// The user's model that `chains` are from, or `None` for the consensus backbone.
    pub model: Option<ModelChoice>,
    /// The density of the variable domains as a fraction of the antigen's, if there is density at the paratope.
    pub relative_density: Option<f32>,
}

impl PlacedAntibody {
    pub(super) fn list_atom_positions(&self) -> Vec<Point> {
        self.chains.iter().flat_map(|chain| &chain.atoms).map(Atom::position).collect()
    }
}

/// Places the antibody with `rank`, which is used in its chain names.
pub(super) fn place_antibody(
    map: &DensityMap,
    kind: Kind,
    pose: &Pose,
    rank: usize,
    models: &[AntibodyModel],
    templates: &TemplateSet,
) -> PlacedAntibody {
    let constant = if kind == Kind::Fv { fit_constant_domains(map, pose) } else { None };
    let elbow_angle =
        constant.as_ref().map(|fit| fit.template.domains.compute_elbow_angle(&pose.inv_mul(&fit.pose)) as f32);
    let (mut chains, model) = match select_model(map, kind, pose, models) {
        Some((model, variable_pose, choice)) => {
            (place_model(map, model, &variable_pose, constant.as_ref()), Some(choice))
        }
        None => (place_consensus(templates, kind, pose, constant.as_ref()), None),
    };
    let prefixes = match kind {
        Kind::Fv => "HL",
        Kind::Vhh => "N",
        Kind::Custom(_) => "AB",
    };
    for (chain, prefix) in chains.iter_mut().zip(prefixes.chars()) {
        chain.name = format!("{prefix}{rank}");
    }
    PlacedAntibody { kind, chains, elbow_angle, model, relative_density: None }
}

/// Refines each of `models` that has `kind`, and returns the best with the transform of its variable part.
fn select_model<'a>(
    map: &DensityMap,
    kind: Kind,
    pose: &Pose,
    models: &'a [AntibodyModel],
) -> Option<(&'a AntibodyModel, Pose, ModelChoice)> {
    let candidates: Vec<_> = models.iter().filter(|model| model.kind == kind).collect();
    if candidates.is_empty() {
        return None;
    }
    let (centre, radius) = (map.to_voxels(&(pose * Point::origin())), Vector::repeat(REGION_RADIUS_VOXELS));
    let [coarse, fine] =
        map.extract_region(Bounds { min: centre - radius, max: centre + radius }).filter_bands(FIT_BANDS);
    let refine_model = |model: &AntibodyModel| {
        let ([coarse_body, fine_body], start) = (&model.variable_bodies, pose * model.template_pose.inverse());
        let starts = [start, coarse_body.refine_pose(&coarse, &start, 10).pose];
        let fits = starts.iter().map(|pose| fine_body.refine_pose(&fine, pose, 15));
        let fits = fits.filter(|fit| fine_body.estimate_rmsd(&start, &fit.pose) < MAX_REFINEMENT_SHIFT_ANGSTROM);
        fits.fold(fine_body.refine_pose(&fine, &start, 0), |a, b| if b.correlation > a.correlation { b } else { a })
    };
    let mut fits: Vec<(&AntibodyModel, BodyFit)> =
        candidates.into_iter().map(|model| (model, refine_model(model))).collect();
    fits.sort_by(|a, b| b.1.correlation.total_cmp(&a.1.correlation));
    let (model, BodyFit { pose, correlation }) = fits[0];
    let margin = fits.get(1).map(|(_, next)| correlation - next.correlation);
    Some((model, pose, ModelChoice { name: model.name.clone(), correlation, margin }))
}

/// Omits the model's constant part and its flexible residues, unless the density supports them.
fn place_model(
    map: &DensityMap,
    model: &AntibodyModel,
    variable_pose: &Pose,
    constant: Option<&ConstantFit>,
) -> Vec<Chain> {
    let constant_pose = model.constant.as_ref().zip(constant).and_then(|((domains, body), fit)| {
        let start = fit.pose * domains.superpose_on(&fit.template.domains)?.0;
        let refined = body.refine_pose(&fit.region, &start, 15).pose;
        Some(if body.estimate_rmsd(&start, &refined) < MAX_REFINEMENT_SHIFT_ANGSTROM { refined } else { start })
    });
    let place_chain = |ModelChain { chain, constant_start, is_flexible }: &ModelChain| {
        let placed =
            chain.transform_residues(|atom| if atom < *constant_start { Some(*variable_pose) } else { constant_pose });
        let is_flexible = &is_flexible[..placed.residues.len()];
        let rigid_atoms = remove_residues(&placed, is_flexible).atoms;
        trim_flexible_residues(
            &placed,
            is_flexible,
            map,
            map.compute_mean_density(rigid_atoms.iter().map(Atom::position)),
            None,
        )
    };
    model.chains.iter().map(place_chain).collect()
}

fn place_consensus(templates: &TemplateSet, kind: Kind, pose: &Pose, constant: Option<&ConstantFit>) -> Vec<Chain> {
    let mut chains = templates.place_templates(&[(kind, *pose)]).chains;
    if let Some(fit) = constant {
        for (chain, constant_chain) in chains.iter_mut().zip(&fit.template.chains) {
            chain.append_renumbered(&constant_chain.transform_residues(|_| Some(fit.pose)));
            chain.description = Some("consensus Fab");
        }
    }
    chains
}
