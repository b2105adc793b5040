//! Fits the score weights and the thresholds of a model to validation maps.

use nalgebra::SVector;
use rayon::prelude::*;

use super::evaluation::{find_candidates, is_inside, match_labels, open_detector};
use super::family::get_training_family;
use super::samples::{DataSplit, Label, LabeledMap, SampleSource};
use crate::detect::{Candidate, Detector, DetectorSettings, FitMode};
use crate::error::Result;
use crate::model::{Calibration, Model};
use crate::numeric::regression::{Observation, fit_logistic_regression};
use crate::numeric::statistics::logit;
use crate::score::MatchRule;

/// The cost of a false positive, relative to that of a false negative.
const FALSE_POSITIVE_COST: f64 = 3.0;
/// Antibodies are assumed to be this many times rarer in an archive than in validation maps.
const ARCHIVE_PRIOR_RATIO: f64 = 10.0;
/// One map in this many is mirrored. The network responds to both hands, so a regression without mirrored examples
/// would rely on the occupancy alone and accept antibodies of the wrong hand.
const MIRROR_INTERVAL: usize = 5;
/// The minimum number of positive examples, and of negative ones.
const MIN_EXAMPLE_COUNT: usize = 20;
/// An antibody this close to a face of the map is truncated, and gives no example.
const BOUNDARY_MARGIN_ANGSTROM: f64 = 12.0;
/// The range of the fit floor. It is bounded because experimental maps hold look-alikes that no scene has.
const FIT_FLOOR_RANGE: [f32; 2] = [0.36, 0.5];
/// The standard deviations of a Gaussian prior around the previous weights.
const PRIOR_SIGMAS: [f64; 6] = [4.0, 1.0, 3.0, 3.0, 3.0, 3.0];

type Weights = SVector<f64, 6>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum ExampleLabel {
    Positive,
    Negative,
    Mirrored,
}

struct Example {
    label: ExampleLabel,
    /// The value that is compared with the network threshold.
    network_score: f32,
    /// The constant 1, the logit of the occupancy, and the four correlations.
    features: Weights,
}

impl Example {
    /// Returns the cost of misclassifying the example in a validation map.
    fn get_cost(&self) -> f64 {
        if self.label == ExampleLabel::Negative { FALSE_POSITIVE_COST } else { 1.0 }
    }

    /// Returns the cost of misclassifying the example, weighted for the class frequencies of an archive.
    fn get_archive_cost(&self) -> f64 {
        self.get_cost() * if self.label == ExampleLabel::Negative { ARCHIVE_PRIOR_RATIO } else { 1.0 }
    }
}

/// Runs `model` on at most `max_map_count` validation maps of `source`, on the CPU. Returns the fitted calibration and
/// the number of maps, or `None` if they give too few examples.
pub fn calibrate_model(
    model: &Model,
    source: &dyn SampleSource,
    max_map_count: usize,
) -> Result<Option<(Calibration, usize)>> {
    let has_linear_score = get_training_family(model.family()).has_fitted_score() && model.get_verifier().is_none();
    let fit = if has_linear_score { FitMode::On } else { FitMode::Off };
    let detector = open_detector(model, DetectorSettings { fit, ..DetectorSettings::default() })?;
    let process_map = |index: usize| {
        let is_mirrored = fit == FitMode::On && index % MIRROR_INTERVAL == MIRROR_INTERVAL - 1;
        source
            .get_map(DataSplit::Validation, index as u64)?
            .map(|map| collect_examples(&detector, map, is_mirrored))
            .transpose()
    };
    let examples_by_map: Vec<Vec<Example>> =
        (0..max_map_count).into_par_iter().map(process_map).filter_map(Result::transpose).collect::<Result<_>>()?;
    let map_count = examples_by_map.len();
    let examples: Vec<_> = examples_by_map.into_iter().flatten().collect();
    Ok(fit_calibration(&examples, *model.calibration(), fit).map(|calibration| (calibration, map_count)))
}

/// Returns an example for each candidate in `map`, or in its mirror image if `is_mirrored`.
fn collect_examples(detector: &Detector, mut map: LabeledMap, is_mirrored: bool) -> Result<Vec<Example>> {
    let shape = map.volume.size;
    if is_mirrored {
        map.volume.mirror_x();
    }
    let candidates = find_candidates(detector, map.volume, None)?;
    let to_example = |(candidate, matched): (&Candidate, Option<&Label>)| {
        let label = match matched {
            _ if is_mirrored => ExampleLabel::Mirrored,
            Some(antibody) if is_inside(shape, antibody, BOUNDARY_MARGIN_ANGSTROM) => ExampleLabel::Positive,
            Some(_) => return None,
            None => ExampleLabel::Negative,
        };
        let [c0, c1, c2, c3] = candidate.fit.unwrap_or_default();
        let features = [1.0, logit(candidate.occupancy), c0, c1, c2, c3].map(f64::from).into();
        let network_score = if candidate.fit.is_some() { candidate.occupancy } else { candidate.score };
        Some(Example { label, network_score, features })
    };
    let matches = match_labels(&candidates, &map.antibodies, MatchRule::Independent);
    Ok(candidates.iter().zip(matches).filter_map(to_example).collect())
}

fn fit_calibration(examples: &[Example], prior: Calibration, fit: FitMode) -> Option<Calibration> {
    let positive_count = examples.iter().filter(|example| example.label == ExampleLabel::Positive).count();
    if positive_count.min(examples.len() - positive_count) < MIN_EXAMPLE_COUNT {
        return None;
    }
    let unmirrored: Vec<_> = examples.iter().filter(|example| example.label != ExampleLabel::Mirrored).collect();
    let network_threshold =
        find_min_cost_threshold(&unmirrored, [prior.peak_floor, 0.95], |example| example.network_score);
    if fit == FitMode::Off {
        return Some(Calibration { network_threshold, ..prior });
    }
    let [c0, c1, c2, c3] = prior.band_weights;
    let prior_weights = [prior.intercept, prior.occupancy_weight, c0, c1, c2, c3].map(f64::from).into();
    let weights = fit_score_weights(examples, prior_weights);
    let accepted: Vec<_> = examples.iter().filter(|example| weights.dot(&example.features) > 0.0).collect();
    let [intercept, occupancy_weight, band_weights @ ..] = <[f64; 6]>::from(weights).map(|weight| weight as f32);
    Some(Calibration {
        network_threshold,
        intercept,
        occupancy_weight,
        band_weights,
        // The regression is weighted by the costs, so they are equal at a probability of 0.5.
        score_threshold: 0.5,
        fit_floor: find_min_cost_threshold(&accepted, FIT_FLOOR_RANGE, |example| example.features[3] as f32),
        ..prior
    })
}

/// Returns the threshold on `get_value` with the lowest misclassification cost, or the median of several.
fn find_min_cost_threshold(examples: &[&Example], [low, high]: [f32; 2], get_value: impl Fn(&Example) -> f32) -> f32 {
    let compute_cost = |threshold: f32| -> f64 {
        let is_misclassified =
            |example: &&&Example| (get_value(example) > threshold) != (example.label == ExampleLabel::Positive);
        examples.iter().filter(is_misclassified).map(|example| example.get_cost()).sum()
    };
    let thresholds = (0..=100).map(|index| low + (high - low) * index as f32 / 100.0);
    let costs: Vec<_> = thresholds.map(|threshold| (threshold, compute_cost(threshold))).collect();
    let min_cost = costs.iter().map(|&(_, cost)| cost).fold(f64::INFINITY, f64::min);
    let best: Vec<_> = costs.into_iter().filter(|&(_, cost)| cost <= min_cost).collect();
    best[best.len() / 2].0
}

/// Returns the weights of the linear score, with each example weighted by its cost in an archive.
fn fit_score_weights(examples: &[Example], prior: Weights) -> Weights {
    let observe = |example: &Example| Observation {
        features: example.features.into(),
        is_positive: example.label == ExampleLabel::Positive,
        weight: example.get_archive_cost(),
    };
    fit_logistic_regression(&examples.iter().map(observe).collect::<Vec<_>>(), prior.into(), PRIOR_SIGMAS).into()
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use crate::numeric::statistics::sigmoid;

    /// Draws examples whose log odds of being positive are `weights · features`.
    fn draw_examples(weights: Weights, count: usize, other_label: ExampleLabel) -> Vec<Example> {
        let mut rng = SmallRng::seed_from_u64(1);
        let draw_example = |_| {
            let network_score: f32 = rng.random_range(0.08..0.99);
            let mut features = Weights::from_fn(|_, _| rng.random());
            (features[0], features[1]) = (1.0, logit(network_score).into());
            let is_positive = rng.random_bool(sigmoid(weights.dot(&features)));
            Example { label: if is_positive { ExampleLabel::Positive } else { other_label }, network_score, features }
        };
        (0..count).map(draw_example).collect()
    }

    #[test]
    fn regression_recovers_weights_with_intercept_shifted_by_costs() {
        let expected = Weights::from([-5.0, 1.5, 2.0, 6.0, 3.0, -1.0]);
        let negative_shift = -(FALSE_POSITIVE_COST * ARCHIVE_PRIOR_RATIO).ln();
        for (label, shift) in [(ExampleLabel::Mirrored, 0.0), (ExampleLabel::Negative, negative_shift)] {
            let actual = fit_score_weights(&draw_examples(expected, 100_000, label), Weights::zeros());
            assert!((actual - expected - Weights::ith(0, shift)).amax() < 0.3, "{actual}");
        }
    }

    #[test]
    fn network_threshold_balances_costs() {
        let examples = draw_examples(Weights::ith(1, 1.0), 20_000, ExampleLabel::Negative);
        let prior = *Model::bundled().calibration();
        let fitted = fit_calibration(&examples, prior, FitMode::Off).unwrap();
        assert!((fitted.network_threshold - 0.75).abs() < 0.05 && fitted.intercept == prior.intercept, "{fitted:?}");
        assert!(fit_calibration(&examples[..30], prior, FitMode::On).is_none());
    }
}
