//! The loss of the CrAI paper, with the constants of its released program.

use std::collections::BTreeMap;

use super::gradient::{OutputGradient, build_focal_loss, dot, subtract};
use super::terms::LossTerms;
use super::transport;
use crate::geometry::{Kind, Vector, compute_offset, rotate_z_to};
use crate::map::GRID_SPACING_ANGSTROM;
use crate::model::TwistAxis;
use crate::numeric::statistics::sigmoid;
use crate::train::samples::Sample;

const OCCUPIED_WEIGHT: f64 = 30.0;
const POSE_WEIGHT: f64 = 0.2;
const OFFSET_WEIGHT: f64 = 0.3;
const VHH_WEIGHT: f64 = 4.0;

const OCCUPANCY_CHANNEL: usize = 0;
const OFFSET_CHANNEL: usize = 1;
const DIRECTION_CHANNEL: usize = 4;
const TWIST_CHANNEL: usize = 7;
const CLASS_CHANNEL: usize = 9;

/// Returns `1 − cosine + (norm − 1)²`, for a `target` of unit length.
fn build_alignment_loss<const N: usize>(target: [f64; N]) -> impl Fn([f64; N]) -> (f64, [f64; N]) {
    move |values| {
        let norm = dot(values, values).sqrt().max(1e-8);
        let cosine = dot(values, target) / norm;
        let differentiate = |i: usize| (values[i] * (cosine / norm + 2.0 * (norm - 1.0)) - target[i]) / norm;
        (1.0 - cosine + (norm - 1.0).powi(2), std::array::from_fn(differentiate))
    }
}

fn build_mean_squared_error(target: [f64; 3]) -> impl Fn([f64; 3]) -> (f64, [f64; 3]) {
    move |values| {
        let error = subtract(values, target);
        (dot(error, error) / 3.0, error.map(|component| 2.0 * component / 3.0))
    }
}

/// Adds the terms of `sample`, each multiplied by `weight`, to `gradient`.
pub(super) fn compute_sample_loss(
    weight: f64,
    transport_weight: f64,
    twist_axis: TwistAxis,
    sample: &Sample,
    gradient: &mut OutputGradient,
) -> LossTerms {
    let (shape, channel_count) = (gradient.output.size, gradient.output.channel_count);
    let cell_count = shape.iter().product::<usize>();
    let cell_size =
        Vector::from_fn(|axis, _| GRID_SPACING_ANGSTROM * sample.input.size[axis] as f64 / shape[axis] as f64);
    // Maps each occupied cell to its antibody and to the offset from the cell's corner, in Å.
    let mut occupied = BTreeMap::new();
    for label in &sample.antibodies {
        let centre = label.pose.translation.vector;
        let cell = centre.component_div(&cell_size).map(f64::floor);
        if (0..3).all(|axis| (0.0..shape[axis] as f64).contains(&cell[axis])) {
            let index = compute_offset(shape, cell.map(|i| i as usize).into());
            occupied.insert(index, (label, centre - cell.component_mul(&cell_size)));
        }
    }

    let mut terms = LossTerms::default();
    for cell in 0..cell_count {
        let target = f64::from(occupied.contains_key(&cell));
        let loss = build_focal_loss(4, OCCUPIED_WEIGHT * target, 1.0 - target);
        terms.occupancy += gradient.add_term(cell, OCCUPANCY_CHANNEL, weight / cell_count as f64, loss);
    }
    for (&cell, &(label, cell_offset)) in &occupied {
        let (weight, is_vhh) = (weight * POSE_WEIGHT / occupied.len() as f64, f64::from(label.kind == Kind::Vhh));
        let rotation = label.pose.rotation * twist_axis.get_rotation_from_z();
        let direction = rotation * Vector::z();
        let twist = rotate_z_to(direction).inverse() * (rotation * Vector::x());
        let offset_loss = build_mean_squared_error(cell_offset.into());
        terms.offset += gradient.add_term(cell, OFFSET_CHANNEL, weight * OFFSET_WEIGHT, offset_loss);
        terms.direction += gradient.add_term(cell, DIRECTION_CHANNEL, weight, build_alignment_loss(direction.into()));
        terms.twist += gradient.add_term(cell, TWIST_CHANNEL, weight, build_alignment_loss([twist.x, twist.y]));
        let class_loss = build_focal_loss(2, VHH_WEIGHT * is_vhh, 1.0 - is_vhh);
        terms.kind += gradient.add_term(cell, CLASS_CHANNEL, weight, class_loss);
    }
    // The divergence is undefined without a target distribution.
    if transport_weight > 0.0 && !occupied.is_empty() {
        let logits = gradient.output.data.iter().step_by(channel_count);
        let masses: Vec<f64> = logits.map(|&logit| sigmoid(f64::from(logit)).max(1e-30)).collect();
        let targets: Vec<usize> = occupied.into_keys().collect();
        let (value, derivatives) = transport::compute_divergence(shape, &masses, &targets);
        terms.transport = weight * transport_weight * value;
        for (cell, (mass, derivative)) in masses.iter().zip(derivatives).enumerate() {
            gradient.values[cell * channel_count] += weight * transport_weight * derivative * mass * (1.0 - mass);
        }
    }
    terms
}
