//! Recognition of antibodies: domains by sequence, then pairing and poses by superposition.

use super::domain::{Domain, find_domains};
use super::profile::Profile;
use crate::geometry::superpose::{PointPair, superpose_inliers};
use crate::geometry::{Kind, Point, Pose, compute_pose_error};
use crate::structure::Structure;
use crate::template::{ChainType, Template, TemplateSet};

/// T-cell receptors score up to about 180, partly built antibody domains from 220, and complete ones from 290.
pub(super) const MIN_ANTIBODY_SCORE: f64 = 205.0;
/// A framework with a larger RMSD from the template is not folded as a variable domain.
const MAX_FRAMEWORK_RMSD_ANGSTROM: f64 = 3.5;
pub(super) const MIN_FRAMEWORK_RESIDUE_COUNT: usize = 30;
/// A VH and a VL pair up if the Fv poses that they imply differ by less than this distance and this angle.
const MAX_PAIRING_DISTANCE_ANGSTROM: f64 = 8.0;
const MAX_PAIRING_ANGLE_DEGREES: f64 = 40.0;

/// An Fv (of a Fab, an scFv or a whole antibody), a heavy domain with no partner, or a member of a custom class.
#[derive(Clone, Debug)]
pub struct Antibody {
    /// The template that describes the antibody.
    pub kind: Kind,
    /// The VH or VHH domain.
    pub heavy: Domain,
    /// The VL domain, if one is modelled.
    pub light: Option<Domain>,
    /// The transform from the template frame to the structure's frame.
    pub pose: Pose,
    /// The RMSD of the framework Cα atoms from the template, without outliers, in Å.
    pub core_rmsd: f64,
}

impl Antibody {
    /// Iterates over the heavy domain and the light domain, if any.
    pub fn domains(&self) -> impl Iterator<Item = &Domain> {
        std::iter::once(&self.heavy).chain(&self.light)
    }

    /// Returns each Cα of `template`, in the template frame, with the deposited Cα that it aligns to.
    pub fn pair_ca_atoms(&self, structure: &Structure, template: &Template) -> Vec<(Point, Point)> {
        let paired = template.backbone.iter().filter_map(|residue| {
            let domain = self.domains().find(|domain| domain.chain_type == residue.chain_type)?;
            Some((residue.ca(), domain.get_ca(structure, residue.column?)?))
        });
        paired.collect()
    }
}

/// Returns the antibodies of the deposited coordinates, in the order of their heavy domains.
pub fn find_antibodies(structure: &Structure) -> Vec<Antibody> {
    find_antibodies_in_domains(structure, &find_domains(structure, &ChainType::ALL))
}

/// Returns the antibodies that `domains` form. These must be all the variable domains of `structure`.
pub fn find_antibodies_in_domains(structure: &Structure, domains: &[Domain]) -> Vec<Antibody> {
    recognize_antibodies(structure, domains, &FrameworkAnchors::from_bundled_templates())
}

/// Returns the antibodies on the chains with indices `heavy` and `light`, highest score first. The chains are known to
/// hold an antibody, so the score and pairing thresholds do not apply.
pub fn find_antibodies_on_chains(structure: &Structure, heavy: usize, light: Option<usize>) -> Vec<Antibody> {
    let mut chains = vec![heavy];
    chains.extend(light.filter(|&light| light != heavy));
    let substructure =
        Structure { chains: chains.iter().map(|&i| structure.chains[i].clone()).collect(), operators: vec![] };
    // A single domain is fitted as a VHH even if it scores higher as a light domain, as a shark VNAR does.
    let mut found = find_domains(&substructure, if light.is_some() { &ChainType::ALL } else { &[ChainType::Heavy] });
    found.iter_mut().for_each(|domain| domain.chain = chains[domain.chain]);
    found.sort_by(|a, b| b.score.total_cmp(&a.score));
    let anchors = FrameworkAnchors::from_bundled_templates();
    let iter_domains =
        |chain: usize, role: ChainType| found.iter().filter(move |d| d.chain == chain && d.chain_type == role);
    let Some(light) = light else {
        return iter_domains(heavy, ChainType::Heavy)
            .filter_map(|heavy| anchors.fit_antibody(structure, heavy, None))
            .collect();
    };
    let fit_fv = |heavy: &Domain| {
        let pairs = iter_domains(light, ChainType::Light)
            .filter_map(|light| anchors.fit_antibody(structure, heavy, Some(light)));
        let (pose, core_rmsd) = anchors.fit_pose(structure, Kind::Fv, [heavy])?;
        let from_heavy = Antibody { kind: Kind::Fv, heavy: heavy.clone(), light: None, pose, core_rmsd };
        Some(pairs.min_by(|a, b| a.core_rmsd.total_cmp(&b.core_rmsd)).unwrap_or(from_heavy))
    };
    iter_domains(heavy, ChainType::Heavy).filter_map(fit_fv).collect()
}

/// The reference points for pose fitting: for each kind, Cα positions with their chain type and profile column.
pub(super) struct FrameworkAnchors {
    pub by_kind: [Vec<(ChainType, usize, Point)>; 2],
    pub min_residue_count: usize,
}

impl FrameworkAnchors {
    fn from_bundled_templates() -> FrameworkAnchors {
        FrameworkAnchors::from_backbones(
            Kind::ALL.map(|kind| TemplateSet::bundled().get_template(kind).backbone.as_slice()),
        )
    }

    pub fn from_backbones(backbones: [&[crate::template::BackboneResidue]; 2]) -> FrameworkAnchors {
        let by_kind = backbones.map(|backbone| {
            let aligned =
                backbone.iter().filter_map(|residue| Some((residue.chain_type, residue.column?, residue.ca())));
            aligned.filter(|&(role, column, _)| Profile::for_role(role).columns[column].is_framework()).collect()
        });
        FrameworkAnchors { by_kind, min_residue_count: MIN_FRAMEWORK_RESIDUE_COUNT }
    }

    pub fn fit_pose<'a>(
        &self,
        structure: &Structure,
        kind: Kind,
        domains: impl IntoIterator<Item = &'a Domain>,
    ) -> Option<(Pose, f64)> {
        let mut pairs: Vec<PointPair> = Vec::new();
        for domain in domains {
            let matching = self.by_kind[kind.get_output_index()].iter().filter(|(role, ..)| *role == domain.chain_type);
            pairs.extend(matching.filter_map(|&(_, column, ca)| Some((ca, domain.get_ca(structure, column)?))));
        }
        (pairs.len() >= self.min_residue_count)
            .then(|| superpose_inliers(&pairs))
            .filter(|&(_, rmsd)| rmsd <= MAX_FRAMEWORK_RMSD_ANGSTROM)
    }

    pub fn fit_antibody(&self, structure: &Structure, heavy: &Domain, light: Option<&Domain>) -> Option<Antibody> {
        let kind = if light.is_some() { Kind::Fv } else { Kind::Vhh };
        let (pose, core_rmsd) = self.fit_pose(structure, kind, std::iter::once(heavy).chain(light))?;
        Some(Antibody { kind, heavy: heavy.clone(), light: light.cloned(), pose, core_rmsd })
    }
}

/// Returns the distance between the poses that two domains imply, or `None` if they differ too much to form a pair.
pub(super) fn compute_pairing_distance(a: &Pose, b: &Pose) -> Option<f64> {
    let distance = (a.translation.vector - b.translation.vector).norm();
    (distance < MAX_PAIRING_DISTANCE_ANGSTROM && compute_pose_error(a, b).1 < MAX_PAIRING_ANGLE_DEGREES)
        .then_some(distance)
}

pub(super) fn recognize_antibodies(
    structure: &Structure,
    domains: &[Domain],
    anchors: &FrameworkAnchors,
) -> Vec<Antibody> {
    let fit_implied_poses = |role: ChainType| -> Vec<(&Domain, Pose)> {
        let matching = domains.iter().filter(|domain| domain.chain_type == role);
        matching.filter_map(|domain| Some((domain, anchors.fit_pose(structure, Kind::Fv, [domain])?.0))).collect()
    };
    let (heavy, light) = (fit_implied_poses(ChainType::Heavy), fit_implied_poses(ChainType::Light));
    let mut candidate_pairs = Vec::new();
    for (heavy_index, (_, a)) in heavy.iter().enumerate() {
        for (light_index, (_, b)) in light.iter().enumerate() {
            candidate_pairs.extend(compute_pairing_distance(a, b).map(|distance| (distance, heavy_index, light_index)));
        }
    }
    candidate_pairs.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut partners, mut is_paired) = (vec![None; heavy.len()], vec![false; light.len()]);
    for (_, heavy_index, light_index) in candidate_pairs {
        if partners[heavy_index].is_none() && !is_paired[light_index] {
            (partners[heavy_index], is_paired[light_index]) = (Some(light[light_index].0), true);
        }
    }
    let fit_if_antibody = |(&(heavy, _), light): (&(&Domain, Pose), Option<&Domain>)| {
        let score = light.map_or(heavy.score, |light| heavy.score.max(light.score));
        (score >= MIN_ANTIBODY_SCORE).then(|| anchors.fit_antibody(structure, heavy, light))?
    };
    heavy.iter().zip(partners).filter_map(fit_if_antibody).collect()
}
