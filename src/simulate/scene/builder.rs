//! Converts molecules to assemblies with random occupancy, blur and flexibility.

use rand::prelude::*;

use super::fragment::{Assembly, Disorder, Fragment};
use super::library::MoleculeLibrary;
use super::molecule::{AntibodyAtoms, Atom, Molecule, compute_centroid};
use super::parameters::SceneParameters;
use super::random::{draw_direction, draw_log_uniform, draw_normal_vector};
use crate::geometry::{Kind, Point, Pose, Rotation, Vector};
use crate::simulate::label::AntibodyConditions;

/// The channel of the contents that follows those of the two antibody classes.
const CONSTANT_DOMAIN_CHANNEL: usize = 2;
/// The channel of the contents for antibodies, if the target is a custom class.
const NEGATIVE_CHANNEL: usize = 1;
/// The distance from an antibody's centre to its CDRs, along the template's z axis.
const CDR_DISTANCE_ANGSTROM: f64 = 18.0;
/// The number of conformers of a swinging antibody. They form opposite pairs, so their mean pose is the label.
const CONFORMER_COUNT: usize = 8;

/// In a scene with weak molecules, the probability that one is weak. A subject's antigen is mostly strong, because
/// normalisation would otherwise cancel the weakness.
const WEAK_BINDER_PROBABILITY: f64 = 0.85;
const WEAK_ANTIGEN_PROBABILITY: f64 = 0.2;
pub const WEAK_NEIGHBOUR_PROBABILITY: f64 = 0.45;

/// Builds the assemblies of one scene, each in the frame of its structure.
pub struct AssemblyBuilder<'a, 'r> {
    pub library: &'a MoleculeLibrary,
    pub parameters: SceneParameters,
    pub rng: &'r mut SmallRng,
}

impl<'a> AssemblyBuilder<'a, '_> {
    /// Builds the subject of a scene from all atoms of `molecule`.
    pub fn build_subject(&mut self, molecule: &'a Molecule) -> Assembly<'a> {
        let is_weak = self.rng.random_bool(WEAK_ANTIGEN_PROBABILITY);
        self.build_molecule(molecule, is_weak)
    }

    /// Builds all atoms of `molecule`. `is_weak` applies to those outside antibodies, if the scene has weak molecules.
    pub fn build_molecule(&mut self, molecule: &'a Molecule, is_weak: bool) -> Assembly<'a> {
        let fragments = vec![self.build_fragment(&molecule.other_atoms, is_weak)];
        let mut assembly = Assembly { fragments, antibodies: Vec::new() };
        for antibody in &molecule.antibodies {
            if antibody.label.kind == Kind::Fv || !self.parameters.is_fab_only() {
                assembly.append(self.build_antibody(antibody));
            }
        }
        assembly
    }

    /// Builds `atoms` that belong to no antibody.
    pub fn build_fragment(&mut self, atoms: &'a [Atom], is_weak: bool) -> Fragment<'a> {
        let rng = &mut *self.rng;
        let mut disorder = Disorder {
            occupancy: rng.random_range(0.6..2.0_f32).min(1.0),
            b_factor: 0.0,
            origin: atoms.choose(rng).map_or(Point::origin(), Atom::get_position),
            gradient: draw_direction(rng) * rng.random_range(-3.0..5.0_f64).max(0.0),
        };
        match self.parameters.weak_occupancy.filter(|_| is_weak) {
            Some(occupancy) => disorder.occupancy = occupancy * rng.random_range(1.0..1.3),
            None if self.parameters.draw_extreme(0.14, rng) => disorder.b_factor = draw_log_uniform(rng, 60.0, 900.0),
            None => {}
        }
        Fragment::new(atoms, Pose::identity(), disorder)
    }

    /// Builds a look-alike `domain` with the disorder of an antibody that binds along `direction`.
    pub fn build_look_alike(&mut self, domain: &'a [Atom], direction: Vector) -> Assembly<'a> {
        let (disorder, swing_degrees) = self.draw_binder_disorder(compute_centroid(domain), direction);
        let fragments =
            self.swing(vec![Fragment::new(domain, Pose::identity(), disorder)], disorder.origin, swing_degrees);
        Assembly { fragments, antibodies: Vec::new() }
    }

    /// Builds `antibody`. An Fv without constant domains gets those of a random Fab.
    pub fn build_antibody(&mut self, antibody: &'a AntibodyAtoms) -> Assembly<'a> {
        let label = antibody.label;
        let (disorder, swing_degrees) = self.draw_binder_disorder(label.get_centre(), label.pose * Vector::z());
        let variable = Fragment::new(&antibody.variable, Pose::identity(), disorder);
        let is_negative = self.library.has_custom_target && label.kind.is_antibody();
        let channel = if is_negative { NEGATIVE_CHANNEL } else { label.kind.get_output_index() };
        let mut fragments = vec![Fragment { contents_channel: Some(channel), ..variable }];

        let is_fab_only = self.parameters.is_fab_only();
        let fab = match label.kind {
            Kind::Fv if is_fab_only || self.rng.random_bool(0.8) => {
                Some(antibody).filter(|antibody| antibody.is_fab()).or_else(|| self.library.draw_fab(self.rng))
            }
            Kind::Custom(_) if !antibody.constant.is_empty() && self.rng.random_bool(0.8) => Some(antibody),
            _ => None,
        };
        if let Some(fab) = fab {
            let min_occupancy = if is_fab_only { 0.6 } else { 0.3_f32 };
            let constant_disorder = Disorder::uniform(
                disorder.occupancy * self.rng.random_range(min_occupancy..1.3).min(1.0),
                disorder.b_factor + draw_log_uniform(self.rng, 20.0, 500.0),
            );
            let constant = Fragment::new(&fab.constant, label.pose * fab.label.pose.inverse(), constant_disorder);
            fragments.push(Fragment { contents_channel: Some(CONSTANT_DOMAIN_CHANNEL), ..constant });
        }
        let conditions = AntibodyConditions {
            strength: disorder.occupancy,
            b_factor: disorder.b_factor,
            swing_degrees: swing_degrees as f32,
            has_constant_domains: fab.is_some(),
        };
        Assembly {
            fragments: self.swing(fragments, disorder.origin, swing_degrees),
            antibodies: if is_negative { Vec::new() } else { vec![(label, conditions)] },
        }
    }

    /// Draws the disorder and the swing angle of a domain at `centre` that binds along `direction`. Its blur increases
    /// with the distance from its binding site.
    fn draw_binder_disorder(&mut self, centre: Point, direction: Vector) -> (Disorder, f64) {
        let rng = &mut *self.rng;
        let mut disorder = Disorder {
            occupancy: rng.random_range(0.45..1.5_f32).min(1.0),
            b_factor: rng.random_range(-100.0..80.0_f32).max(0.0),
            origin: centre + direction * CDR_DISTANCE_ANGSTROM,
            gradient: -direction * rng.random_range(-2.0..5.0_f64).max(0.0),
        };
        match self.parameters.weak_occupancy.filter(|_| rng.random_bool(WEAK_BINDER_PROBABILITY)) {
            Some(occupancy) => disorder.occupancy = occupancy * rng.random_range(1.0..1.2),
            None if self.parameters.draw_extreme(0.25, rng) => {
                return (Disorder { b_factor: draw_log_uniform(rng, 60.0, 900.0), ..disorder }, 0.0);
            }
            None => {}
        }
        let swing_probability = if disorder.occupancy < 0.3 { 0.05 } else { 0.22 };
        if !self.parameters.draw_extreme(swing_probability, rng) {
            return (disorder, 0.0);
        }
        let swing_degrees = rng.random_range(2.0..11.0_f64);
        // This blur fills the gaps between the few conformers, which grow with the distance from the pivot.
        disorder.gradient -= direction * swing_degrees.to_radians().powi(2) * rng.random_range(0.0..600.0);
        (disorder, swing_degrees)
    }

    /// Replaces `fragments` by conformers rotated about `pivot`, with a standard deviation of `degrees` about each axis.
    fn swing(&mut self, fragments: Vec<Fragment<'a>>, pivot: Point, degrees: f64) -> Vec<Fragment<'a>> {
        if degrees == 0.0 {
            return fragments;
        }
        let (mut conformers, population) = (Vec::new(), 1.0 / CONFORMER_COUNT as f32);
        for _ in 0..CONFORMER_COUNT / 2 {
            let rotation_vector = draw_normal_vector(self.rng) * degrees.to_radians();
            for sign in [1.0, -1.0] {
                let swing = Pose::rotation_wrt_point(Rotation::from_scaled_axis(rotation_vector * sign), pivot);
                let to_conformer = |fragment: &Fragment<'a>| Fragment {
                    pose: swing * fragment.pose,
                    population,
                    amplitude: population,
                    ..fragment.clone()
                };
                conformers.extend(fragments.iter().map(to_conformer));
            }
        }
        conformers
    }
}
