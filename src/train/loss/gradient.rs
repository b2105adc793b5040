//! Accumulation of loss terms and of their gradient, and the elementary losses that both families use.

use crate::nn::Output;
use crate::numeric::statistics::sigmoid;

/// Smaller gradients are flushed to zero, because subnormal numbers slow the kernels.
const MIN_GRADIENT_MAGNITUDE: f64 = 1e-20;

/// A network output, and the gradient of the terms that were added so far. Cells are indexed in memory order.
pub(super) struct OutputGradient<'a> {
    pub output: &'a Output,
    pub values: Vec<f64>,
}

impl<'a> OutputGradient<'a> {
    pub fn new(output: &'a Output) -> OutputGradient<'a> {
        OutputGradient { output, values: vec![0.0; output.data.len()] }
    }

    /// Adds `weight × loss` of the `N` channels of `cell` that start at `first_channel`, and returns that value.
    /// `loss` returns its value and its gradient.
    pub fn add_term<const N: usize>(
        &mut self,
        cell: usize,
        first_channel: usize,
        weight: f64,
        loss: impl FnOnce([f64; N]) -> (f64, [f64; N]),
    ) -> f64 {
        let offset = cell * self.output.channel_count + first_channel;
        let (value, gradient) = loss(std::array::from_fn(|i| self.output.data[offset + i].into()));
        self.values[offset..].iter_mut().zip(gradient).for_each(|(sum, derivative)| *sum += weight * derivative);
        weight * value
    }

    pub fn into_output(self) -> Output {
        let narrow = |&value: &f64| if value.abs() < MIN_GRADIENT_MAGNITUDE { 0.0 } else { value as f32 };
        Output { data: self.values.iter().map(narrow).collect(), ..*self.output }
    }
}

/// Returns the focal loss of a logit: `−positive_weight·(1−p)^exponent·log p − negative_weight·p^exponent·log(1−p)`.
/// With an `exponent` of 0 it is the cross-entropy.
pub(super) fn build_focal_loss(
    exponent: i32,
    positive_weight: f64,
    negative_weight: f64,
) -> impl Fn([f64; 1]) -> (f64, [f64; 1]) {
    move |[logit]| {
        let (p, q, log_sum) = (sigmoid(logit), sigmoid(-logit), (-logit.abs()).exp().ln_1p());
        let (log_p, log_q, n) = (logit.min(0.0) - log_sum, -logit.max(0.0) - log_sum, f64::from(exponent));
        let (positive, negative) = (positive_weight * q.powi(exponent), negative_weight * p.powi(exponent));
        (-positive * log_p - negative * log_q, [positive * (n * p * log_p - q) - negative * (n * q * log_q - p)])
    }
}

pub(super) fn dot<const N: usize>(a: [f64; N], b: [f64; N]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub(super) fn subtract<const N: usize>(a: [f64; N], b: [f64; N]) -> [f64; N] {
    std::array::from_fn(|i| a[i] - b[i])
}
