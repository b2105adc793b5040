//! Distributions that scenes draw from.

use rand::prelude::*;
use rand_distr::{StandardNormal, UnitSphere};

use crate::geometry::{Rotation, Vector, create_pose};

/// Draws a value whose logarithm is uniform between those of `low` and `high`.
pub(crate) fn draw_log_uniform(rng: &mut SmallRng, low: f32, high: f32) -> f32 {
    low * (high / low).powf(rng.random())
}

pub(super) fn draw_direction(rng: &mut SmallRng) -> Vector {
    Vector::from(rng.sample::<[f64; 3], _>(UnitSphere))
}

pub(super) fn draw_rotation(rng: &mut SmallRng) -> Rotation {
    create_pose([0.0; 3], [(); 4].map(|()| rng.sample(StandardNormal))).rotation
}

/// Draws a vector of three independent standard normal components.
pub(super) fn draw_normal_vector(rng: &mut SmallRng) -> Vector {
    Vector::from_fn(|_, _| rng.sample(StandardNormal))
}
