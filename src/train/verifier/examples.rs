//! Generates the verifier's training examples from the candidates in a sample, with hard-negative mining.

use std::f64::consts::PI;

use rand::prelude::*;
use rand_distr::StandardNormal;

use super::loss::Truth;
use crate::detect::verifier::{CUBE_SIZE, Hypothesis, PoseSearch, Verifier, extract_cube};
use crate::detect::{Candidate, Detector, PreparedMap};
use crate::error::{ErrorKind, Result};
use crate::geometry::{GridShape, Kind, Point, Pose, Vector, Volume, compute_pose_error, rotate_about_z};
use crate::map::{GRID_SPACING_ANGSTROM, Grid};
use crate::numeric::statistics::sigmoid;
use crate::simulate::Label;
use crate::train::samples::Sample;

/// The fractions of samples that are mirrored, and whose contrast is inverted.
const MIRRORED_FRACTION: f64 = 0.12;
const INVERTED_FRACTION: f64 = 0.03;
/// The proposal network runs on every sample without an antibody, and on this fraction of the others. It costs more
/// than the simulation, and the antibodies' poses are known without it.
const PROPOSED_FRACTION: f64 = 0.35;
/// Peaks under the proposal network's floor are added up to this count, as further negatives.
const MIN_CANDIDATE_COUNT: usize = 2;
/// The limits on the background candidates and on the antibodies of one sample.
const MAX_BACKGROUND_COUNT: usize = 4;
const MAX_ANTIBODY_COUNT: usize = 3;
/// The fraction of Fvs and custom members that also give a negative: an inverted pose at the position of a Fab's constant domains.
const CONSTANT_DOMAIN_FRACTION: f64 = 0.25;
const CONSTANT_DOMAIN_Z_ANGSTROM: f64 = -37.0;
/// The fraction of simulated proposals for which both kinds are fitted.
const AMBIGUOUS_KIND_FRACTION: f64 = 0.15;
/// The limit on the evaluated poses of one background candidate that become examples.
const MAX_POSES_PER_CANDIDATE: usize = 3;
/// A pose farther than this from every antibody is background.
const BACKGROUND_DISTANCE_ANGSTROM: f64 = 14.0;
/// An antibody whose centre is within this distance of a face is truncated, and gives no example.
const BOUNDARY_MARGIN_ANGSTROM: f64 = 12.0;
/// Background is retained with probability `sigmoid(antibody_logit + MINING_LOGIT_OFFSET)`.
const MINING_LOGIT_OFFSET: f32 = 3.5;
const MIN_BACKGROUND_RETENTION: f32 = 0.1;
/// An antibody whose best fit has a higher quality is easy, and its poses are retained with a lower probability.
const EASY_FIT_QUALITY: f32 = 1.0;
const EASY_RETENTION: f64 = 0.5;
/// The step of the 8-bit values in which cubes are stored, in standard deviations.
const QUANTIZATION_SCALE: f32 = 6.0 / 127.0;

/// The memory of one example.
pub const BYTES_PER_EXAMPLE: usize = CUBE_SIZE[0] * CUBE_SIZE[1] * CUBE_SIZE[2];

/// The verifier's input at one pose, with its truth.
pub struct Example {
    cube: Vec<i8>,
    pub kind: Kind,
    pub truth: Truth,
}

impl Example {
    fn new(prepared: &PreparedMap, kind: Kind, pose: &Pose, truth: Truth) -> Example {
        let quantize = |value: &f32| (value / QUANTIZATION_SCALE).round() as i8;
        Example { cube: extract_cube(prepared, pose).data.iter().map(quantize).collect(), kind, truth }
    }

    /// Returns the cube with a random gain and offset, sometimes rotated by a half turn about z, and its truth.
    pub fn augment(&self, rng: &mut SmallRng) -> (Volume, Truth) {
        let (gain, offset) = (QUANTIZATION_SCALE * rng.random_range(0.85..1.18), rng.random_range(-0.1..0.1));
        let mut cube =
            Volume { size: CUBE_SIZE, data: self.cube.iter().map(|&value| f32::from(value) * gain + offset).collect() };
        // A rotated antibody is not a positive example, so it is rarer than rotated background.
        let is_rotated = rng.random_bool(match self.truth {
            Truth::Antibody { kind: Kind::Fv | Kind::Custom(_), .. } => 0.25,
            Truth::Antibody { kind: Kind::Vhh, .. } => 0.1,
            Truth::Background | Truth::Mirrored => 0.3,
        });
        let truth = if is_rotated { rotate_half_turn(&mut cube, self.truth) } else { self.truth };
        (cube, truth)
    }
}

/// Converts `cube` to that of its pose rotated by a half turn about z, and returns the truth of that pose.
fn rotate_half_turn(cube: &mut Volume, truth: Truth) -> Truth {
    cube.data.chunks_mut(cube.size[0] * cube.size[1]).for_each(<[f32]>::reverse);
    match truth {
        Truth::Antibody { kind, relative_pose } => {
            Truth::Antibody { kind, relative_pose: rotate_about_z(PI) * relative_pose }
        }
        other => other,
    }
}

/// The antibodies of a map that may have been mirrored.
pub struct Labels {
    pub antibodies: Vec<Label>,
    pub is_mirrored: bool,
    size: GridShape,
}

impl Labels {
    /// Mirrors `volume` and the poses of `antibodies` if `is_mirrored`.
    pub fn new(volume: &mut Volume, mut antibodies: Vec<Label>, is_mirrored: bool) -> Labels {
        if is_mirrored {
            volume.mirror_x();
            for label in &mut antibodies {
                label.pose.translation.x =
                    (volume.size[0] - 1) as f64 * GRID_SPACING_ANGSTROM - label.pose.translation.x;
                // The template is reflected along its own x axis too, which gives a proper rotation.
                let quaternion = label.pose.rotation.as_mut_unchecked();
                (quaternion.j, quaternion.k) = (-quaternion.j, -quaternion.k);
            }
        }
        Labels { antibodies, is_mirrored, size: volume.size }
    }

    pub fn find_nearest(&self, pose: &Pose) -> Option<&Label> {
        let get_distance = |label: &Label| (label.pose.translation.vector - pose.translation.vector).norm();
        self.antibodies.iter().min_by(|a, b| get_distance(a).total_cmp(&get_distance(b)))
    }

    pub fn is_truncated(&self, label: &Label) -> bool {
        let get_interior = |axis: usize| {
            BOUNDARY_MARGIN_ANGSTROM..self.size[axis] as f64 * GRID_SPACING_ANGSTROM - BOUNDARY_MARGIN_ANGSTROM
        };
        (0..3).any(|axis| !get_interior(axis).contains(&label.pose.translation.vector[axis]))
    }

    /// Returns what lies at `pose`, or `None` near a truncated antibody.
    fn get_truth(&self, pose: &Pose) -> Option<Truth> {
        match self
            .find_nearest(pose)
            .filter(|label| compute_pose_error(&label.pose, pose).0 < BACKGROUND_DISTANCE_ANGSTROM)
        {
            None => Some(Truth::Background),
            Some(label) if self.is_truncated(label) => None,
            Some(_) if self.is_mirrored => Some(Truth::Mirrored),
            Some(label) => Some(Truth::Antibody { kind: label.kind, relative_pose: pose.inv_mul(&label.pose) }),
        }
    }
}

/// Normalises `volume`. Returns `None` if it has no density.
pub fn prepare_volume(detector: &Detector, volume: Volume) -> Result<Option<PreparedMap>> {
    match detector.prepare_grid(Grid { origin: Point::origin(), volume }) {
        Err(error) if matches!(error.kind(), ErrorKind::Skipped(_)) => Ok(None),
        prepared => prepared.map(Some),
    }
}

/// Returns examples at the poses that detection would evaluate in `sample`, and at random poses near them.
///
/// With a `verifier`, the background includes its corrected poses, and those that it scores highly are preferred.
pub fn generate_examples(
    detector: &Detector,
    verifier: Option<&Verifier>,
    mut sample: Sample,
    rng: &mut SmallRng,
) -> Result<Vec<Example>> {
    if rng.random_bool(INVERTED_FRACTION) {
        sample.input.data.iter_mut().for_each(|value| *value = -*value);
        sample.antibodies.clear();
    }
    let labels = Labels::new(&mut sample.input, sample.antibodies, rng.random_bool(MIRRORED_FRACTION));
    let Some(prepared) = prepare_volume(detector, sample.input)? else { return Ok(Vec::new()) };
    let antibodies =
        labels.antibodies.iter().filter(|label| !labels.is_truncated(label)).choose_multiple(rng, MAX_ANTIBODY_COUNT);
    let mut proposals = Vec::new();
    if antibodies.is_empty() || rng.random_bool(PROPOSED_FRACTION) {
        proposals = detector.decode_proposals(&detector.infer_proposals(&prepared)?, MIN_CANDIDATE_COUNT);
    }
    let (mut background, near_antibodies): (Vec<_>, Vec<_>) =
        proposals.into_iter().partition(|proposal| labels.get_truth(&proposal.pose) == Some(Truth::Background));
    background.truncate(MAX_BACKGROUND_COUNT);

    let mut poses = Vec::new();
    for antibody in antibodies {
        let is_at_antibody = |proposal: &&Candidate| labels.find_nearest(&proposal.pose) == Some(antibody);
        let proposal = near_antibodies.iter().find(is_at_antibody).cloned();
        let proposal = proposal.unwrap_or_else(|| simulate_proposal(antibody.kind, &antibody.pose, rng));
        poses.extend(select_antibody_poses(&PoseSearch::new(&prepared, &proposal), antibody, rng));
        if antibody.kind != Kind::Vhh && rng.random_bool(CONSTANT_DOMAIN_FRACTION) {
            let inversion = Pose::new(Vector::z() * CONSTANT_DOMAIN_Z_ANGSTROM, Vector::x() * PI);
            background.push(simulate_proposal(
                antibody.kind,
                &(antibody.pose * inversion * draw_perturbation(rng)),
                rng,
            ));
        }
    }
    for proposal in &background {
        poses.extend(select_background_poses(&PoseSearch::new(&prepared, proposal), verifier, rng)?);
    }
    let create_example =
        |(kind, pose): (Kind, Pose)| Some(Example::new(&prepared, kind, &pose, labels.get_truth(&pose)?));
    Ok(poses.into_iter().filter_map(create_example).collect())
}

/// Returns a candidate near `pose`, with errors like those of the proposal network.
fn simulate_proposal(kind: Kind, pose: &Pose, rng: &mut SmallRng) -> Candidate {
    let certainty = if rng.random_bool(AMBIGUOUS_KIND_FRACTION) { f32::EPSILON } else { f32::MAX };
    let vhh_logit = if kind == Kind::Vhh { certainty } else { -certainty };
    Candidate { kind, ..Candidate::from_peak(pose * draw_perturbation(rng), vhh_logit, 1.0, 1.0, true) }
}

fn select_antibody_poses(search: &PoseSearch, antibody: &Label, rng: &mut SmallRng) -> Vec<(Kind, Pose)> {
    let retention = if search.initial_poses[0].get_quality() > EASY_FIT_QUALITY { EASY_RETENTION } else { 1.0 };
    let perturbed = [(); 2].map(|()| (antibody.kind, antibody.pose * draw_perturbation(rng), 0.7));
    let ranked = search.initial_poses.iter().enumerate();
    let fitted = ranked.map(|(rank, fit)| (fit.kind, fit.pose, if rank == 0 { 1.0 } else { 0.35 }));
    let retained = fitted.chain(perturbed).filter(|(.., probability)| rng.random_bool(retention * probability));
    retained.map(|(kind, pose, _)| (kind, pose)).collect()
}

fn select_background_poses(
    search: &PoseSearch,
    verifier: Option<&Verifier>,
    rng: &mut SmallRng,
) -> Result<Vec<(Kind, Pose)>> {
    let mut scored: Vec<(Kind, Pose, f32)> = match verifier {
        Some(verifier) => {
            let hypotheses = verifier.evaluate_hypotheses(search)?.into_iter();
            hypotheses.map(|Hypothesis { fit, prediction }| (fit.kind, fit.pose, prediction.antibody_logit)).collect()
        }
        // Before any training, the best fit is taken as hard and the other poses as easy.
        None => {
            let ranked = search.initial_poses.iter().enumerate();
            ranked.map(|(rank, fit)| (fit.kind, fit.pose, if rank == 0 { -2.5 } else { -5.0 })).collect()
        }
    };
    // Background is perturbed like antibodies, so that a pose's being unfitted does not reveal its class.
    let (kind, pose, logit) = scored[0];
    scored.push((kind, pose * draw_perturbation(rng), logit - 1.0));
    scored
        .retain(|(.., logit)| rng.random::<f32>() < sigmoid(logit + MINING_LOGIT_OFFSET).max(MIN_BACKGROUND_RETENTION));
    Ok(scored.into_iter().map(|(kind, pose, _)| (kind, pose)).choose_multiple(rng, MAX_POSES_PER_CANDIDATE))
}

/// Returns a transform with a typical size from 1 Å and 4° to 5 Å and 28°.
fn draw_perturbation(rng: &mut SmallRng) -> Pose {
    let magnitude: f64 = rng.random_range(0.15..1.0);
    let mut draw_vector = |sigma: f64| Vector::from_fn(|_, _| magnitude * sigma * rng.sample::<f64, _>(StandardNormal));
    Pose::new(draw_vector(3.0), draw_vector(0.28))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::detect::DetectorSettings;
    use crate::model::Model;
    use crate::nn::Device;

    #[test]
    fn half_turn_of_example_equals_example_at_rotated_pose() {
        let mut rng = SmallRng::seed_from_u64(1);
        let mut volume = Volume::from_fn([40; 3], |_| rng.random());
        let pose = Pose::new(Vector::new(38.0, 41.0, 44.0), Vector::new(0.4, -1.0, 0.7));
        let labels =
            Labels::new(&mut volume, vec![Label { kind: Kind::Fv, pose: pose * draw_perturbation(&mut rng) }], false);
        let detector = Detector::open(Model::bundled(), Device::Cpu, DetectorSettings::default()).unwrap();
        let prepared = detector.prepare_grid(Grid { origin: Point::origin(), volume }).unwrap();

        let (mut cube, rotated_pose) = (extract_cube(&prepared, &pose), pose * rotate_about_z(PI));
        let truth = rotate_half_turn(&mut cube, labels.get_truth(&pose).unwrap());
        assert!(cube.data.iter().zip(extract_cube(&prepared, &rotated_pose).data).all(|(a, b)| (a - b).abs() < 1e-3));
        let Truth::Antibody { relative_pose, .. } = truth else { panic!("{truth:?}") };
        let (distance, angle) = compute_pose_error(&(rotated_pose * relative_pose), &labels.antibodies[0].pose);
        assert!(distance < 1e-6 && angle < 1e-3, "{distance} Å, {angle}°");
    }

    #[test]
    fn mirrored_label_stays_on_its_density() {
        let mut volume = Volume::from_fn([30, 20, 20], |index| f32::from(index == [8, 9, 10]));
        let label =
            Label { kind: Kind::Vhh, pose: Pose::new(Vector::new(16.0, 18.0, 20.0), Vector::new(0.3, 1.0, -0.6)) };
        let labels = Labels::new(&mut volume, vec![label], true);
        assert_eq!(volume.get_value([21, 9, 10]), 1.0);
        assert_eq!(labels.get_truth(&Pose::translation(42.0, 18.0, 33.0)), Some(Truth::Mirrored));
        let [before, after] = [&label, &labels.antibodies[0]].map(|label| label.pose * Vector::z());
        assert!((after - Vector::new(-before.x, before.y, before.z)).norm() < 1e-9);
        assert_eq!(labels.get_truth(&label.pose), Some(Truth::Background));
    }
}
