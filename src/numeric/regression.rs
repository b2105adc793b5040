//! Regularised logistic regression.

use nalgebra::{SMatrix, SVector};

use super::statistics::sigmoid;

const NEWTON_ITERATION_COUNT: usize = 30;

/// One weighted example of a binary classification.
#[derive(Clone, Copy, Debug)]
pub struct Observation<const N: usize> {
    pub features: [f64; N],
    pub is_positive: bool,
    pub weight: f64,
}

/// Returns the coefficients with the maximum posterior under a Gaussian prior with `prior_means` and `prior_sigmas`.
///
/// Newton's method starts at zero, where its steps do not overshoot.
pub fn fit_logistic_regression<const N: usize>(
    observations: &[Observation<N>],
    prior_means: [f64; N],
    prior_sigmas: [f64; N],
) -> [f64; N] {
    let precision = SVector::from(prior_sigmas).map(|sigma| sigma.powi(-2));
    let mut coefficients = SVector::<f64, N>::zeros();
    for _ in 0..NEWTON_ITERATION_COUNT {
        let mut gradient = precision.component_mul(&(coefficients - SVector::from(prior_means)));
        let mut hessian = SMatrix::from_diagonal(&precision);
        for &Observation { features, is_positive, weight } in observations {
            let features = SVector::from(features);
            let probability = sigmoid(coefficients.dot(&features));
            gradient += features * (weight * (probability - f64::from(is_positive)));
            hessian += features * features.transpose() * (weight * probability * (1.0 - probability));
        }
        coefficients -= hessian.cholesky().expect("the prior makes the Hessian positive definite").solve(&gradient);
    }
    coefficients.into()
}
