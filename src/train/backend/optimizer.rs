//! Adam (Kingma and Ba 2015), and Muon (Jordan et al. 2024) for the compact network's convolutions.
//!
//! This file holds the hyperparameters of every backend, and the CPU implementation.

use nalgebra::DMatrix;
use rayon::prelude::*;

use super::state::TrainingState;
use crate::error::{Result, ensure};
use crate::model::Family;
use crate::nn::{Parameters, TensorRole, Tensors};
use crate::train::recipe::Recipe;

/// Adam's β₁, and Muon's momentum.
pub(super) const MOMENTUM: f32 = 0.9;
pub(super) const ADAM_EPSILON: f32 = 1e-8;
/// Muon's learning rate divided by Adam's.
pub(super) const MUON_RATE_RATIO: f32 = 4.0;
pub(super) const MUON_WEIGHT_DECAY: f32 = 0.03;
/// The coefficients of the identity, the Gram matrix and its square in a Newton-Schulz iteration.
pub(super) const NEWTON_SCHULZ_COEFFICIENTS: [f32; 3] = [3.4445, -4.775, 2.0315];
pub(super) const NEWTON_SCHULZ_ITERATIONS: usize = 5;
/// The weight of one batch in the running statistics of a batch normalization.
const STATISTICS_MOMENTUM: f32 = 0.1;
/// The number of values in one parallel task.
const CHUNK_LENGTH: usize = 1 << 14;

/// The optimizer's settings in one step.
#[derive(Clone, Copy, Debug)]
pub(super) struct StepSettings {
    /// Adam's learning rate, before bias correction.
    pub learning_rate: f32,
    /// Adam's β₂.
    pub second_decay: f32,
    /// `1 − βᵗ` for Adam's two moments.
    pub bias_corrections: [f32; 2],
    /// The gradient is scaled down to this norm if it is longer.
    pub max_gradient_norm: f64,
    /// The weight of this step's batch in the running statistics.
    pub statistics_weight: f32,
}

impl StepSettings {
    /// Returns the settings of `step`, which counts from 1.
    pub fn new(recipe: &Recipe, step: u32) -> StepSettings {
        let (max_gradient_norm, second_decay) = match recipe.family {
            Family::Compact => (10.0, 0.98),
            Family::Published => (f64::INFINITY, 0.999),
        };
        StepSettings {
            learning_rate: recipe.get_learning_rate(step) as f32,
            second_decay,
            bias_corrections: [MOMENTUM, second_decay].map(|decay| 1.0 - decay.powf(step as f32)),
            max_gradient_norm,
            statistics_weight: STATISTICS_MOMENTUM.max(1.0 / step as f32),
        }
    }
}

/// Returns whether Muon, rather than Adam, updates a tensor.
pub(super) fn is_updated_by_muon(recipe: &Recipe, parameters: &Parameters, (layer, role): (usize, TensorRole)) -> bool {
    recipe.family == Family::Compact && role == TensorRole::Weight && layer + 1 != parameters.layers().len()
}

/// Fails if the gradient's `norm` in `step` is NaN or infinite.
pub(super) fn check_gradient_norm(recipe: &Recipe, step: u32, norm: f64) -> Result<()> {
    let rate = recipe.learning_rate;
    ensure!(
        norm.is_finite(),
        InvalidArgument,
        "the gradient overflowed at step {step}: its norm is {norm}; use a learning rate below {rate}"
    );
    Ok(())
}

/// Advances `state` by one step, and returns the norm of `gradient` before clipping.
pub(in crate::train) fn update_parameters(
    recipe: &Recipe,
    state: &mut TrainingState,
    gradient: &Tensors,
) -> Result<f64> {
    let (keys, step) = (gradient.keys(), state.step + 1);
    let sum_squares = |&key: &(usize, TensorRole)| match key.1.is_statistic() {
        true => 0.0,
        false => gradient[key].iter().map(|&value| f64::from(value).powi(2)).sum(),
    };
    let norm = keys.par_iter().map(sum_squares).collect::<Vec<f64>>().iter().sum::<f64>().sqrt();
    check_gradient_norm(recipe, step, norm)?;
    let settings = StepSettings::new(recipe, step);
    let clip_factor = (settings.max_gradient_norm / norm).min(1.0) as f32;
    let get_muon_row_count =
        |&key| is_updated_by_muon(recipe, &state.parameters, key).then(|| state.parameters.shape(key)[0]);
    let muon_row_counts: Vec<_> = keys.iter().map(get_muon_row_count).collect();
    let moments = state.first_moments.iter_mut().zip(state.second_moments.iter_mut());
    let tensors: Vec<_> =
        keys.into_iter().zip(muon_row_counts).zip(state.parameters.values.iter_mut().zip(moments)).collect();
    tensors.into_par_iter().with_max_len(1).for_each(|((key, muon_row_count), (values, (first, second)))| {
        let update = TensorUpdate { gradient: &gradient[key], clip_factor, settings };
        match muon_row_count {
            Some(row_count) => update.apply_muon(row_count, values, first),
            None if key.1.is_statistic() => update.apply_running_mean(values),
            None => update.apply_adam(values, first, second),
        }
    });
    state.step = step;
    Ok(norm)
}

/// The update of one tensor in one step.
struct TensorUpdate<'a> {
    gradient: &'a [f32],
    clip_factor: f32,
    settings: StepSettings,
}

impl TensorUpdate<'_> {
    /// For a statistic, `gradient` holds the batch's value.
    fn apply_running_mean(&self, values: &mut [f32]) {
        for (value, batch_value) in values.iter_mut().zip(self.gradient) {
            *value += self.settings.statistics_weight * (batch_value - *value);
        }
    }

    fn apply_adam(&self, values: &mut [f32], first_moments: &mut [f32], second_moments: &mut [f32]) {
        let StepSettings { learning_rate, second_decay, bias_corrections, .. } = self.settings;
        let (rate, correction) = (learning_rate / bias_corrections[0], bias_corrections[1].sqrt().recip());
        let [values, first, second] =
            [values, first_moments, second_moments].map(|tensor| tensor.par_chunks_mut(CHUNK_LENGTH));
        let chunks = (values, first, second, self.gradient.par_chunks(CHUNK_LENGTH));
        chunks.into_par_iter().for_each(|(values, first, second, gradient)| {
            for (((value, first), second), gradient) in values.iter_mut().zip(first).zip(second).zip(gradient) {
                let clipped = gradient * self.clip_factor;
                *first += (1.0 - MOMENTUM) * (clipped - *first);
                *second += (1.0 - second_decay) * (clipped.powi(2) - *second);
                *value -= rate * *first / (second.sqrt() * correction + ADAM_EPSILON);
            }
        });
    }

    /// `values` is a row-major matrix with a row for each output channel.
    fn apply_muon(&self, row_count: usize, values: &mut [f32], momentum: &mut [f32]) {
        let nesterov = momentum.iter_mut().zip(self.gradient).map(|(momentum, gradient)| {
            let clipped = gradient * self.clip_factor;
            *momentum = MOMENTUM * *momentum + clipped;
            clipped + MOMENTUM * *momentum
        });
        let column_count = values.len() / row_count;
        let direction = orthogonalize_matrix(DMatrix::from_vec(column_count, row_count, nesterov.collect()));
        let rate = MUON_RATE_RATIO * self.settings.learning_rate;
        let aspect_factor = get_muon_aspect_factor(row_count, column_count);
        for (value, direction) in values.iter_mut().zip(direction.as_slice()) {
            *value -= rate * (aspect_factor * direction + MUON_WEIGHT_DECAY * *value);
        }
    }
}

/// Returns the factor on Muon's direction for a weight matrix with a row for each output channel.
pub(super) fn get_muon_aspect_factor(row_count: usize, column_count: usize) -> f32 {
    (row_count as f32 / column_count as f32).max(1.0).sqrt()
}

/// Brings the singular values to about 1. Each Newton-Schulz iteration multiplies `matrix` by a polynomial of its small
/// Gram matrix, so the polynomials are accumulated and `matrix` is multiplied once.
fn orthogonalize_matrix(matrix: DMatrix<f32>) -> DMatrix<f32> {
    let [constant, linear, quadratic] = NEWTON_SCHULZ_COEFFICIENTS;
    let matrix = &matrix / (matrix.norm() + 1e-12);
    let identity = DMatrix::identity(matrix.ncols(), matrix.ncols());
    let (mut gram, mut product) = (matrix.transpose() * &matrix, identity.clone());
    for _ in 0..NEWTON_SCHULZ_ITERATIONS {
        let factor = &identity * constant + &gram * linear + &gram * &gram * quadratic;
        gram = &factor * gram * &factor;
        product *= factor;
    }
    matrix * product
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;

    #[test]
    fn orthogonalization_brings_singular_values_near_one() {
        let mut rng = SmallRng::seed_from_u64(1);
        for (row_count, column_count) in [(200, 16), (12, 40)] {
            let ill_conditioned = DMatrix::from_fn(row_count, column_count, |_, column| {
                rng.random_range(-1.0..1.0) * 0.85f32.powi(column as i32)
            });
            let matrix = orthogonalize_matrix(ill_conditioned);
            let gram =
                if row_count > column_count { matrix.transpose() * matrix } else { &matrix * matrix.transpose() };
            let eigenvalues = gram.symmetric_eigenvalues();
            assert!(eigenvalues.iter().all(|eigenvalue| (0.4..1.5).contains(eigenvalue)), "{eigenvalues}");
        }
    }

    #[test]
    fn adam_moves_by_learning_rate_under_constant_gradient() {
        let (mut values, mut first_moments, mut second_moments) = ([0.0; 2], [0.0; 2], [0.0; 2]);
        let recipe = Recipe { learning_rate: 0.1, ..Recipe::for_family(Family::Published) };
        for step in 1..=3 {
            let settings = StepSettings::new(&recipe, step);
            let update = TensorUpdate { gradient: &[30.0, -0.01], clip_factor: 1.0, settings };
            update.apply_adam(&mut values, &mut first_moments, &mut second_moments);
        }
        assert!((values[0] + 0.3).abs() < 1e-4 && (values[1] - 0.3).abs() < 1e-4, "{values:?}");
    }
}
