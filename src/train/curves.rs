//! The rows of `curves.parquet`: one for each step and one for each validation. `docs/training.md` lists the columns.

use serde_json::json;

pub use super::loss::LossTerms;
use super::samples::DataSplit;
use crate::error::Result;
use crate::schema::codec::{row, text_cells};

row! {
    /// Detection accuracy on the validation samples.
    #[derive(Default)]
    pub struct DetectionMetrics {
        /// The highest F1 of the network alone, at any threshold.
        f1: Option<f64> => "f1",
        /// The threshold that gives `f1`, and at which the next four values are measured.
        threshold: Option<f64> => "threshold",
        precision: Option<f64> => "precision",
        recall: Option<f64> => "recall",
        /// The mean position error of the matches, in Å.
        distance: Option<f64> => "distance",
        /// The mean rotation error of the matches, in degrees.
        angle: Option<f64> => "angle",
        /// The F1 of the detections that the model accepts, with the fit and its own thresholds.
        accepted_f1: Option<f64> => "accepted_f1",
        accepted_precision: Option<f64> => "accepted_precision",
        accepted_recall: Option<f64> => "accepted_recall",
    }
}

row! {
    /// One step or one validation.
    pub struct CurvePoint {
        step: u32 => "step",
        split: DataSplit => "part",
        /// The duration of the step or the validation.
        seconds: f64 => "seconds",
        /// The learning rate of Adam.
        learning_rate: Option<f64> => "rate",
        /// The norm of the gradient before clipping.
        gradient_norm: Option<f64> => "gradient_norm",
        loss: f64 => "loss",
        terms: LossTerms => "",
        detection: DetectionMetrics => "",
    }
}

impl DataSplit {
    fn name(self) -> &'static str {
        match self {
            DataSplit::Training => "training",
            DataSplit::Validation => "validation",
        }
    }

    fn from_name(name: &str) -> Option<DataSplit> {
        [DataSplit::Training, DataSplit::Validation].into_iter().find(|split| split.name() == name)
    }
}

text_cells!(DataSplit);

/// Returns each validation, with the steps since the previous one.
pub fn group_by_validation(curves: &[CurvePoint]) -> impl Iterator<Item = (&CurvePoint, &[CurvePoint])> {
    let groups =
        curves.split_inclusive(|point| point.split == DataSplit::Validation).filter_map(<[CurvePoint]>::split_last);
    groups.filter(|(last, _)| last.split == DataSplit::Validation)
}

/// Returns the mean of `get_value` over `points`, or `None` if there are none.
pub fn compute_mean(points: &[CurvePoint], get_value: fn(&CurvePoint) -> f64) -> Option<f64> {
    (!points.is_empty()).then(|| points.iter().map(get_value).sum::<f64>() / points.len() as f64)
}

/// Returns the step of the validation with the lowest loss, among those whose accepted F1 is at least that of the first.
pub(super) fn find_best_step(curves: &[CurvePoint]) -> Option<u32> {
    let validations = curves.iter().filter(|point| point.split == DataSplit::Validation);
    let initial_f1 = validations.clone().next()?.detection.accepted_f1;
    let eligible = validations.filter(|point| point.detection.accepted_f1 >= initial_f1);
    eligible.min_by(|a, b| a.loss.total_cmp(&b.loss)).map(|point| point.step)
}

/// Renders the curves of the model `name` as an HTML page.
pub(super) fn render_page(name: &str, curves: &[CurvePoint]) -> Result<Vec<u8>> {
    let collect_column = |get_value: fn(&CurvePoint) -> Option<f64>| -> Vec<_> {
        group_by_validation(curves).map(|(validation, _)| get_value(validation)).collect()
    };
    let training_loss: Vec<_> =
        group_by_validation(curves).map(|(_, steps)| compute_mean(steps, |point| point.loss)).collect();
    let points = json!({
        "step": collect_column(|point| Some(point.step.into())),
        "loss": collect_column(|point| Some(point.loss)),
        "training_loss": training_loss,
        "f1": collect_column(|point| point.detection.f1.map(|f1| 100.0 * f1)),
        "accepted_f1": collect_column(|point| point.detection.accepted_f1.map(|f1| 100.0 * f1)),
        "distance": collect_column(|point| point.detection.distance),
        "angle": collect_column(|point| point.detection.angle),
    });
    let mut page = Vec::new();
    crate::report::write_training_page(&json!({ "name": name, "points": points }).to_string(), &mut page)?;
    Ok(page)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn best_step_has_lowest_loss_without_losing_f1() {
        let create_point = |(step, loss, f1): (u32, f64, f64)| CurvePoint {
            step,
            split: DataSplit::Validation,
            seconds: 0.0,
            learning_rate: None,
            gradient_norm: None,
            loss,
            terms: LossTerms::default(),
            detection: DetectionMetrics { accepted_f1: Some(f1), ..DetectionMetrics::default() },
        };
        let curves = [(0, 2.0, 0.9), (1, 2.0, 0.9), (2, 1.0, 0.8), (3, 1.5, 0.9), (4, 1.7, 1.0)].map(create_point);
        assert_eq!([2, 3, 5].map(|count| find_best_step(&curves[..count])), [Some(0), Some(0), Some(3)]);
    }
}
