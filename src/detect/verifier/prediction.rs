//! The verifier's output.

use crate::geometry::{Kind, Pose, Vector};
use crate::model::architecture::VERIFIER_OUTPUTS_PER_KIND;

/// The length of a translation output of 1.
pub const TRANSLATION_UNIT_ANGSTROM: f64 = 4.0;
/// The angle of a rotation output of 1.
pub const ROTATION_UNIT_RADIANS: f64 = 0.3;

/// The layout of the output channels. Each kind has its own block of channels.
pub mod channel {
    use super::{Kind, VERIFIER_OUTPUTS_PER_KIND};

    pub const ANTIBODY: usize = 0;
    pub const POSE: usize = 1;
    pub const MIRROR: usize = 2;
    /// The first of three.
    pub const TRANSLATION: usize = 3;
    /// The first of three, which form a rotation vector.
    pub const ROTATION: usize = 6;

    /// Returns the channels of `kind`, to which the constants are relative.
    pub fn get_block(kind: Kind) -> std::ops::Range<usize> {
        let start = kind.get_output_index() * VERIFIER_OUTPUTS_PER_KIND;
        start..start + VERIFIER_OUTPUTS_PER_KIND
    }
}

/// The verifier's output for one kind and pose.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prediction {
    /// The log-odds that an antibody of this kind lies at about this pose.
    pub antibody_logit: f32,
    /// The log-odds that the pose is accurate, given that an antibody is near.
    pub pose_logit: f32,
    /// The log-odds that the density is the mirror image of an antibody.
    pub mirror_logit: f32,
    /// The antibody's pose in the frame of this pose, up to an Fv's pseudo-symmetry.
    pub correction: Pose,
}

impl Prediction {
    /// Reads the block of `kind` from all output `channels`.
    pub fn from_channels(channels: &[f32], kind: Kind) -> Prediction {
        let block = &channels[channel::get_block(kind)];
        let get_vector = |first: usize| Vector::from_fn(|axis, _| f64::from(block[first + axis]));
        Prediction {
            antibody_logit: block[channel::ANTIBODY],
            pose_logit: block[channel::POSE],
            mirror_logit: block[channel::MIRROR],
            correction: Pose::new(
                get_vector(channel::TRANSLATION) * TRANSLATION_UNIT_ANGSTROM,
                get_vector(channel::ROTATION) * ROTATION_UNIT_RADIANS,
            ),
        }
    }
}
