//! The main metrics as a text table, in the layout of the CrAI paper's Table 1.

use crate::schema::rows::{MetricRow, PredictionSetting, Protocol};

const HEADINGS: [&str; 14] = [
    "kind",
    "setting",
    "systems",
    "hits",
    "missed",
    "false",
    "unmodelled",
    "F1 sys",
    "F1 ab",
    "distance",
    "RMSD",
    "p",
    "θ",
    "clean",
];

/// Returns one table for each protocol, or an empty string if there is no truth.
pub fn format_metrics_table(metrics: &[MetricRow]) -> String {
    let mut text = String::new();
    for (protocol, title) in [
        (Protocol::All, "Against every antibody in the structures"),
        (Protocol::Paper, "By the paper's protocol, against the listed antibodies"),
    ] {
        let is_headline = |m: &&MetricRow| {
            m.protocol == protocol && m.setting != PredictionSetting::Top && m.resolution_min.is_none()
        };
        // The row for both kinds adds only the antibody-free maps, so it is omitted if there are none.
        let is_informative = |m: &&MetricRow| match m.kind {
            Some(_) => m.systems + m.false_alarms + m.unmodelled > 0,
            None => m.antibody_free > 0,
        };
        let mut rows: Vec<_> = metrics.iter().filter(is_headline).filter(is_informative).map(format_cells).collect();
        if rows.is_empty() {
            continue;
        }
        rows.insert(0, HEADINGS.map(String::from));
        let get_width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        text += &format!("{title}:\n");
        for row in &rows {
            text.extend(row.iter().enumerate().map(|(column, cell)| format!("  {cell:>0$}", get_width(column))));
            text.push('\n');
        }
    }
    text
}

fn format_cells(metric: &MetricRow) -> [String; HEADINGS.len()] {
    let format_value =
        |value: Option<f64>, decimals: usize, unit: &str| value.map_or("-".into(), |v| format!("{v:.decimals$}{unit}"));
    let format_percent = |fraction: Option<f64>| format_value(fraction.map(|fraction| 100.0 * fraction), 1, "");
    [
        metric.kind.as_ref().map_or("both", |kind| kind.name()).into(),
        metric.setting.name().into(),
        metric.systems.to_string(),
        metric.hits.to_string(),
        metric.missed.to_string(),
        metric.false_alarms.to_string(),
        metric.unmodelled.to_string(),
        format_percent(metric.f1_sys),
        format_percent(metric.f1_ab),
        format_value(metric.distance, 2, " Å"),
        format_value(metric.rmsd, 2, " Å"),
        format_value(metric.p_error, 1, "°"),
        format_value(metric.theta_error, 1, "°"),
        format_value(
            metric.clean.map(|fraction| fraction * f64::from(metric.antibody_free)),
            0,
            &format!(" of {}", metric.antibody_free),
        ),
    ]
}
