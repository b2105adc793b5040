//! The verifier's targets and loss.

use std::f64::consts::PI;

use crate::detect::verifier::{ROTATION_UNIT_RADIANS, TRANSLATION_UNIT_ANGSTROM, channel};
use crate::geometry::{Kind, Pose, rotate_about_z};
use crate::numeric::statistics::{sigmoid, softplus};

/// A pose within this distance in Å and angle in degrees of an antibody of its kind is a positive example. Other poses
/// near that antibody are neither positive nor negative, so the network needs no rotation invariance.
const POSITIVE_TOLERANCE: (f64, f64) = (8.0, 35.0);
/// The errors in Å and degrees at which the target of the pose output falls to 1/e.
const POSE_TARGET_SCALES: (f64, f64) = (6.0, 22.0);
const POSE_LABEL_SMOOTHING: f32 = 0.01;
/// Larger rotations are not regressed.
const MAX_CORRECTION_DEGREES: f64 = 60.0;
/// The weight of a mirrored antibody as a negative example. It is low, because at low resolution it equals a positive one.
const MIRRORED_NEGATIVE_WEIGHT: f32 = 0.2;
const POSE_WEIGHT: f32 = 0.6;
const MIRROR_WEIGHT: f32 = 0.5;
const CORRECTION_WEIGHT: f32 = 0.15;
/// The error, in output units, above which the correction's loss is linear.
const HUBER_DELTA: f32 = 0.5;

/// What lies at a pose.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Truth {
    /// No antibody is near.
    Background,
    /// An antibody of `kind` is near, at `relative_pose` in the frame of the pose.
    Antibody { kind: Kind, relative_pose: Pose },
    /// The mirror image of an antibody is near.
    Mirrored,
}

/// The terms of the loss: antibody, pose, mirror and correction.
pub type LossTerms = [f32; 4];

/// Returns the loss of the network's `output` for a pose of `kind`, and adds its gradient to `gradient`.
pub fn compute_loss(output: &[f32], kind: Kind, truth: Truth, gradient: &mut [f32]) -> LossTerms {
    let (output, gradient) = (&output[channel::get_block(kind)], &mut gradient[channel::get_block(kind)]);
    let mut add_cross_entropy = |channel: usize, target: f32, weight: f32| {
        gradient[channel] += weight * (sigmoid(output[channel]) - target);
        weight * (softplus(output[channel]) - target * output[channel])
    };
    let mirror_loss = add_cross_entropy(channel::MIRROR, f32::from(truth == Truth::Mirrored), MIRROR_WEIGHT);
    let relative_pose = match truth {
        Truth::Background => return [add_cross_entropy(channel::ANTIBODY, 0.0, 1.0), 0.0, mirror_loss, 0.0],
        Truth::Mirrored => {
            return [add_cross_entropy(channel::ANTIBODY, 0.0, MIRRORED_NEGATIVE_WEIGHT), 0.0, mirror_loss, 0.0];
        }
        Truth::Antibody { kind: true_kind, .. } if true_kind != kind => {
            let pose_loss = add_cross_entropy(channel::POSE, POSE_LABEL_SMOOTHING, POSE_WEIGHT);
            return [add_cross_entropy(channel::ANTIBODY, 0.0, 1.0), pose_loss, mirror_loss, 0.0];
        }
        Truth::Antibody { relative_pose, .. } => relative_pose,
    };
    let (distance, angle) = (relative_pose.translation.vector.norm(), relative_pose.rotation.angle().to_degrees());
    let is_positive = distance < POSITIVE_TOLERANCE.0 && angle < POSITIVE_TOLERANCE.1;
    let antibody_loss = add_cross_entropy(channel::ANTIBODY, 1.0, f32::from(is_positive));
    let accuracy = (-(distance / POSE_TARGET_SCALES.0).powi(2) - (angle / POSE_TARGET_SCALES.1).powi(2)).exp() as f32;
    let pose_target = POSE_LABEL_SMOOTHING + (1.0 - 2.0 * POSE_LABEL_SMOOTHING) * accuracy;
    let pose_loss = add_cross_entropy(channel::POSE, pose_target, POSE_WEIGHT);

    let mut correction_loss = 0.0;
    if let Some(targets) = compute_correction_targets(kind, relative_pose) {
        for (channel, target) in (channel::TRANSLATION..).zip(targets) {
            let error = output[channel] - target;
            let slope = (error / HUBER_DELTA).clamp(-1.0, 1.0);
            gradient[channel] += CORRECTION_WEIGHT * slope;
            correction_loss += CORRECTION_WEIGHT * slope * (error - 0.5 * HUBER_DELTA * slope);
        }
    }
    [antibody_loss, pose_loss, mirror_loss, correction_loss]
}

/// Returns the translation and rotation outputs that lead to `relative_pose`, or except for a VHH to its half turn
/// about z if that is nearer.
fn compute_correction_targets(kind: Kind, relative_pose: Pose) -> Option<[f32; 6]> {
    let half_turn = (kind != Kind::Vhh).then(|| relative_pose * rotate_about_z(PI));
    let mut equivalents = [relative_pose].into_iter().chain(half_turn);
    let target = equivalents.find(|pose| pose.rotation.angle().to_degrees() < MAX_CORRECTION_DEGREES)?;
    let translation = target.translation.vector / TRANSLATION_UNIT_ANGSTROM;
    let rotation = target.rotation.scaled_axis() / ROTATION_UNIT_RADIANS;
    Some([translation.x, translation.y, translation.z, rotation.x, rotation.y, rotation.z].map(|value| value as f32))
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use crate::detect::verifier::Prediction;
    use crate::geometry::{Vector, compute_pose_error};
    use crate::model::architecture::VERIFIER_OUTPUT_CHANNELS;

    fn create_pose() -> Pose {
        Pose::new(Vector::new(2.0, -3.0, 1.0), Vector::new(0.2, -0.1, 0.3))
    }

    #[test]
    fn gradient_matches_finite_differences() {
        let mut rng = SmallRng::seed_from_u64(1);
        let antibodies = Kind::ALL.map(|kind| Truth::Antibody { kind, relative_pose: create_pose() });
        for truth in [Truth::Background, Truth::Mirrored].into_iter().chain(antibodies) {
            let output: [f32; VERIFIER_OUTPUT_CHANNELS] = std::array::from_fn(|_| rng.random_range(-2.0..2.0));
            let mut gradient = [0.0; VERIFIER_OUTPUT_CHANNELS];
            compute_loss(&output, Kind::Vhh, truth, &mut gradient);
            for channel in 0..VERIFIER_OUTPUT_CHANNELS {
                let evaluate_at = |step: f32| {
                    let mut shifted = output;
                    shifted[channel] += step;
                    compute_loss(&shifted, Kind::Vhh, truth, &mut [0.0; VERIFIER_OUTPUT_CHANNELS]).iter().sum::<f32>()
                };
                let expected = (evaluate_at(0.01) - evaluate_at(-0.01)) / 0.02;
                assert!((gradient[channel] - expected).abs() < 2e-3, "{truth:?}, channel {channel}");
            }
        }
    }

    #[test]
    fn correction_at_loss_minimum_recovers_pose_up_to_half_turn() {
        for relative_pose in [create_pose(), create_pose() * rotate_about_z(PI)] {
            let mut output = [0.0; VERIFIER_OUTPUT_CHANNELS];
            for _ in 0..200 {
                let mut gradient = [0.0; VERIFIER_OUTPUT_CHANNELS];
                compute_loss(&output, Kind::Fv, Truth::Antibody { kind: Kind::Fv, relative_pose }, &mut gradient);
                output.iter_mut().zip(gradient).for_each(|(value, gradient)| *value -= gradient);
            }
            let prediction = Prediction::from_channels(&output, Kind::Fv);
            let (distance, angle) = compute_pose_error(&prediction.correction, &create_pose());
            assert!(distance < 0.01 && angle < 0.1, "{distance} Å, {angle}°");
            assert_eq!(prediction.antibody_logit > 2.0, relative_pose == create_pose());
        }
    }
}
