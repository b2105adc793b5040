//! The three ablations of the CrAI paper's Fig. 3, trained and evaluated under equal conditions.

use super::checkpoint::MODEL_FILE;
use super::evaluation::{DetectionCounts, open_detector};
use super::event::TrainingEvent;
use super::options::{RecipeOverrides, TrainingOptions};
use super::run::{TrainingOutcome, run_training};
use super::validation::ValidationSet;
use crate::detect::{DetectorSettings, FitMode, Suppression};
use crate::error::{Result, ensure};
use crate::fs;
use crate::model::{Family, Model, TwistAxis};
use crate::runtime::{CancellationToken, ComputePool, limits};
use crate::schema::csv::write_csv;

/// The name of the table of results in the output directory.
pub const ABLATION_TABLE_FILE: &str = "ablations.csv";
const COLUMNS: [&str; 8] = ["variant", "setting", "hits", "missed", "false_alarms", "f1", "distance", "angle"];

/// The result of one variant under one acceptance setting.
pub struct AblationResult {
    pub variant: &'static str,
    /// `thresh` accepts the peaks over the model's threshold, and `num` as many peaks as there are antibodies.
    pub setting: &'static str,
    pub counts: DetectionCounts,
}

/// Trains the published network with and without each ablated part, in subdirectories of `base.output_directory`, and
/// evaluates each variant on the same validation samples, without the fit. An interrupted call resumes.
pub fn run_ablations(
    base: &TrainingOptions,
    observer: &(dyn Fn(&str, TrainingEvent) + Sync),
    cancellation: &CancellationToken,
) -> Result<Vec<AblationResult>> {
    let table_path = base.output_directory.join(ABLATION_TABLE_FILE);
    fs::check_replaceable(&table_path)?;
    // All variants keep the paper's threshold, so that they differ in one respect only.
    let base =
        TrainingOptions { family: Family::Published, initial_model: None, calibration_map_count: 0, ..base.clone() };
    let train_variant = |name: &str, overrides: RecipeOverrides| {
        let options = TrainingOptions { output_directory: base.output_directory.join(name), overrides, ..base.clone() };
        let outcome = run_training(&options, &|event| observer(name, event), cancellation)?;
        ensure!(
            !matches!(outcome, TrainingOutcome::Cancelled { .. }),
            Cancelled,
            "the training of `{name}` was cancelled"
        );
        Model::load(&options.output_directory.join(MODEL_FILE))
    };
    let full = train_variant("full", base.overrides)?;
    let without_transport =
        train_variant("no-transport", RecipeOverrides { transport_weight: Some(0.0), ..base.overrides })?;
    let y_axis = train_variant("y-axis", RecipeOverrides { twist_axis: Some(TwistAxis::Y), ..base.overrides })?;

    let variants = [
        ("full", &full, Suppression::Persistence),
        ("no-transport", &without_transport, Suppression::Persistence),
        ("plain-suppression", &full, Suppression::Plain),
        ("y-axis", &y_axis, Suppression::Persistence),
    ];
    let evaluate_variants = || -> Result<Vec<AblationResult>> {
        let source = base.data.open(Family::Published, base.get_templates())?.combined;
        let validation = ValidationSet::draw(&*source, &base.build_recipe()?, base.validation_sample_count)?;
        let mut results = Vec::new();
        for (setting, uses_true_count) in [("thresh", false), ("num", true)] {
            for (variant, model, suppression) in variants {
                let detector = open_detector(model, DetectorSettings { fit: FitMode::Off, suppression })?;
                results.push(AblationResult {
                    variant,
                    setting,
                    counts: validation.evaluate(&detector, uses_true_count)?,
                });
            }
        }
        Ok(results)
    };
    let pool = ComputePool::new(Some(base.thread_count.unwrap_or_else(limits::get_default_thread_count)))?;
    let results = pool.install(evaluate_variants)?;
    fs::write_output(&table_path, |output| Ok(write_csv(output, b',', &COLUMNS, results.iter().map(format_row))?))?;
    Ok(results)
}

fn format_row(AblationResult { variant, setting, counts }: &AblationResult) -> Vec<String> {
    let totals = [counts.match_count, counts.antibody_count - counts.match_count, counts.false_positive_count];
    let means = [counts.get_f1(), counts.get_mean_distance(), counts.get_mean_angle()];
    let means = means.map(|mean| mean.map_or(String::new(), |mean| format!("{mean:.4}")));
    [variant, setting]
        .map(|name| name.to_string())
        .into_iter()
        .chain(totals.map(|n| n.to_string()))
        .chain(means)
        .collect()
}
