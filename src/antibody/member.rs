//! Recognition of the members of a custom class: each chain by its sequence profile, then the pose by superposition.

use super::domain::{Domain, find_domains, find_profile_domains};
use super::profile::Profile;
use super::recognize::{
    Antibody, FrameworkAnchors, MIN_ANTIBODY_SCORE, MIN_FRAMEWORK_RESIDUE_COUNT, compute_pairing_distance,
};
use crate::geometry::{Kind, Pose};
use crate::structure::Structure;
use crate::template::{AlignedSequences, BackboneResidue, ChainType, TemplateSet};

/// The fraction of each chain's profile columns that a member must align to.
const MIN_COVERAGE: f64 = 0.6;
/// The minimum alignment score of a member for each profile column, in BLOSUM62 units.
const MIN_SCORE_PER_COLUMN: f64 = 1.0;
/// The largest RMSD of a member's Cα atoms from the template, without outliers.
const MAX_RMSD_ANGSTROM: f64 = 2.5;

/// Finds the members of one custom class in structures.
pub struct ClassRecognizer {
    kind: Kind,
    /// One for each chain.
    profiles: Vec<Profile>,
    anchors: FrameworkAnchors,
}

impl ClassRecognizer {
    /// Returns the recogniser of the custom class in `templates`, or `None` if they are antibody templates.
    pub fn from_templates(templates: &TemplateSet) -> Option<ClassRecognizer> {
        let kind = templates.get_custom_kind()?;
        let template = templates.get_template(kind);
        Some(ClassRecognizer::new(kind, &template.backbone, &template.alignments))
    }

    pub(super) fn new(kind: Kind, backbone: &[BackboneResidue], alignments: &[AlignedSequences]) -> ClassRecognizer {
        let anchors = backbone.iter().filter_map(|residue| Some((residue.chain_type, residue.column?, residue.ca())));
        ClassRecognizer {
            kind,
            profiles: alignments.iter().map(|sequences| Profile::from_sequences(sequences)).collect(),
            anchors: FrameworkAnchors {
                by_kind: [anchors.collect(), Vec::new()],
                min_residue_count: MIN_FRAMEWORK_RESIDUE_COUNT,
            },
        }
    }

    /// Returns the members in the deposited coordinates, highest score first. An antibody domain is never part of one.
    pub fn find_members(&self, structure: &Structure) -> Vec<Antibody> {
        let domains = self.find_posed_domains(structure);
        let iter_domains = |chain_type| domains.iter().filter(move |(domain, _)| domain.chain_type == chain_type);
        let mut candidates: Vec<Antibody> = Vec::new();
        for (first, first_pose) in iter_domains(ChainType::Heavy) {
            if self.profiles.len() == 1 {
                candidates.extend(self.fit_member(structure, first, None));
            }
            let partners = iter_domains(ChainType::Light).filter(|(second, pose)| {
                !first.overlaps(second) && compute_pairing_distance(first_pose, pose).is_some()
            });
            candidates.extend(partners.filter_map(|(second, _)| self.fit_member(structure, first, Some(second))));
        }
        // Two similar chains also match with their roles exchanged, at a lower score.
        candidates.sort_by(|a, b| compute_total_score(b).total_cmp(&compute_total_score(a)));
        let mut members: Vec<Antibody> = Vec::new();
        for candidate in candidates {
            let is_assigned =
                |domain: &Domain| members.iter().flat_map(Antibody::domains).any(|other| other.overlaps(domain));
            if !candidate.domains().any(is_assigned) {
                members.push(candidate);
            }
        }
        members
    }

    /// Returns the domains that align to a chain's profile and are not antibody domains, with the pose that each implies.
    pub(super) fn find_posed_domains(&self, structure: &Structure) -> Vec<(Domain, Pose)> {
        let mut domains = Vec::new();
        for (chain_type, profile) in ChainType::ALL.into_iter().zip(&self.profiles) {
            for domain in find_profile_domains(structure, &[(chain_type, profile)]) {
                if domain.columns.iter().flatten().count() as f64 >= MIN_COVERAGE * profile.columns.len() as f64 {
                    let fit = self.anchors.fit_pose(structure, self.kind, [&domain]);
                    domains.extend(fit.map(|(pose, _)| (domain, pose)));
                }
            }
        }
        if !domains.is_empty() {
            let mut antibody_domains = find_domains(structure, &ChainType::ALL);
            antibody_domains.retain(|domain| domain.score >= MIN_ANTIBODY_SCORE);
            domains.retain(|(domain, _)| !antibody_domains.iter().any(|other| other.overlaps(domain)));
        }
        domains
    }

    fn fit_member(&self, structure: &Structure, first: &Domain, second: Option<&Domain>) -> Option<Antibody> {
        let (pose, core_rmsd) = self.anchors.fit_pose(structure, self.kind, std::iter::once(first).chain(second))?;
        let member = Antibody { kind: self.kind, heavy: first.clone(), light: second.cloned(), pose, core_rmsd };
        let column_count: usize = self.profiles.iter().map(|profile| profile.columns.len()).sum();
        (core_rmsd <= MAX_RMSD_ANGSTROM && compute_total_score(&member) >= MIN_SCORE_PER_COLUMN * column_count as f64)
            .then_some(member)
    }
}

pub(super) fn compute_total_score(member: &Antibody) -> f64 {
    member.domains().map(|domain| domain.score).sum()
}
