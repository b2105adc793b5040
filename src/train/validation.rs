//! Measures the loss and the detection accuracy of a model on fixed held-out samples.

use std::time::Instant;

use rayon::prelude::*;

use super::curves::{CurvePoint, DetectionMetrics};
use super::evaluation::{DetectionCounts, Outcome, compute_outcomes, evaluate_volume, open_detector};
use super::loss::LossTerms;
use super::recipe::Recipe;
use super::samples::{DataSplit, Sample, SampleSource};
use crate::detect::{self, Detector, DetectorSettings};
use crate::error::Result;
use crate::geometry::Volume;
use crate::model::Model;
use crate::nn::{Device, Input};

/// The samples on which every validation of a training runs.
pub struct ValidationSet {
    samples: Vec<Sample>,
}

impl ValidationSet {
    /// Draws `sample_count` samples. They do not depend on the seed of `recipe`, so trainings are comparable.
    pub fn draw(source: &dyn SampleSource, recipe: &Recipe, sample_count: u32) -> Result<ValidationSet> {
        let draw_sample =
            |seed: u32| source.draw_sample(DataSplit::Validation, recipe.get_validation_extent(), seed.into());
        Ok(ValidationSet { samples: (0..sample_count).into_par_iter().map(draw_sample).collect::<Result<_>>()? })
    }

    pub fn get_inputs(&self) -> Vec<&Volume> {
        self.samples.iter().map(|sample| &sample.input).collect()
    }

    /// Counts the outcomes of the detections that `detector` accepts, by its thresholds or by the true counts.
    pub(super) fn evaluate(&self, detector: &Detector, uses_true_count: bool) -> Result<DetectionCounts> {
        let evaluate_sample =
            |sample: &Sample| evaluate_volume(detector, sample.input.clone(), &sample.antibodies, uses_true_count);
        Ok(self.samples.par_iter().map(evaluate_sample).collect::<Result<Vec<_>>>()?.into_iter().sum())
    }

    /// Validates `model` on the CPU, and returns the row of the curves for `step`.
    pub fn validate(&self, model: &Model, recipe: &Recipe, step: u32) -> Result<CurvePoint> {
        let start_time = Instant::now();
        let (backend, detector) =
            (crate::model::open_backend(model, Device::Cpu)?, open_detector(model, DetectorSettings::default())?);
        let loss = recipe.build_loss(&self.samples);
        let validate_sample = |sample: &Sample| {
            let output = backend.infer(&Input::from_volume(&sample.input))?;
            let (terms, _) = loss.compute_sample_loss(sample, &output);
            let proposals =
                detect::decode_network_output(model.family(), model.calibration(), sample.input.size, output);
            Ok((terms, compute_outcomes(sample.input.size, &sample.antibodies, &proposals)))
        };
        let (terms, outcomes): (Vec<LossTerms>, Vec<_>) =
            self.samples.par_iter().map(validate_sample).collect::<Result<_>>()?;
        let terms: LossTerms = terms.into_iter().sum();
        let accepted = self.evaluate(&detector, false)?;
        Ok(CurvePoint {
            step,
            split: DataSplit::Validation,
            learning_rate: None,
            gradient_norm: None,
            loss: terms.compute_total(),
            terms,
            detection: DetectionMetrics {
                accepted_f1: accepted.get_f1(),
                accepted_precision: accepted.get_precision(),
                accepted_recall: accepted.get_recall(),
                ..measure_at_best_threshold(outcomes.concat(), accepted.antibody_count)
            },
            seconds: start_time.elapsed().as_secs_f64(),
        })
    }
}

/// Returns the accuracy at the score threshold that maximises F1.
fn measure_at_best_threshold(mut outcomes: Vec<Outcome>, antibody_count: usize) -> DetectionMetrics {
    outcomes.sort_by(|a, b| b.score.total_cmp(&a.score));
    let mut counts = DetectionCounts::without_detections(0, antibody_count);
    let mut best = DetectionMetrics { f1: counts.get_f1(), ..DetectionMetrics::default() };
    for tied in outcomes.chunk_by(|a, b| a.score == b.score) {
        tied.iter().for_each(|outcome| counts.add_outcome(outcome));
        if best.f1.is_some() && counts.get_f1() > best.f1 {
            best = DetectionMetrics {
                f1: counts.get_f1(),
                threshold: Some(tied[0].score.into()),
                precision: counts.get_precision(),
                recall: counts.get_recall(),
                distance: counts.get_mean_distance(),
                angle: counts.get_mean_angle(),
                ..best
            };
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn best_threshold_does_not_separate_equal_scores() {
        let distinct = [(0.2, Some((9.0, 9.0))), (0.9, Some((1.0, 10.0))), (0.6, Some((3.0, 30.0))), (0.7, None)];
        let outcomes = distinct.into_iter().chain([(0.2, None); 4]);
        let best =
            measure_at_best_threshold(outcomes.map(|(score, pose_error)| Outcome { score, pose_error }).collect(), 3);
        assert_eq!((best.f1, best.distance, best.angle), (Some(2.0 / 3.0), Some(2.0), Some(20.0)));
    }
}
