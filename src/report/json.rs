//! The encoding of tables for a page's scripts: JSON with one array per column.

use std::collections::HashMap;

use serde::Serialize;

use crate::error::{Classify, ErrorKind, Result};
use crate::schema::rows::MetricRow;

/// The position of each entry in the page's table of entries, by id.
pub type EntryIndices<'a> = HashMap<&'a str, usize>;

/// Returns a JSON object with one array for each named expression, which is evaluated on each row.
macro_rules! encode_columns {
    ($row:ident in $rows:expr => { $($name:ident: $value:expr),+ $(,)? }) => {
        $crate::report::json::encode_object([$((stringify!($name), $crate::report::json::encode_json(&$rows.iter().map(|$row| $value).collect::<Vec<_>>())?)),+])
    };
}

pub(super) use encode_columns;

pub fn encode_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).or_kind(ErrorKind::Internal, || "cannot serialize the data of the report")
}

/// Returns a JSON object from keys and serialized values.
pub fn encode_object<'a>(members: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let members: Vec<String> = members.into_iter().map(|(key, value)| format!("\"{key}\":{value}")).collect();
    format!("{{{}}}", members.join(","))
}

/// Rounds to the three decimals that the page shows. Further digits would be a third of its data.
pub fn round_value(value: impl Into<f64>) -> f64 {
    (value.into() * 1e3).round() / 1e3
}

pub fn encode_metrics(metrics: &[MetricRow]) -> Result<String> {
    Ok(encode_columns!(row in metrics => {
        protocol: row.protocol.name(),
        setting: row.setting.name(),
        kind: row.kind,
        resolutionMin: row.resolution_min,
        resolutionMax: row.resolution_max,
        kept: row.kept,
        systems: row.systems,
        hits: row.hits,
        missed: row.missed,
        falseAlarms: row.false_alarms,
        unmodelled: row.unmodelled,
        precision: row.precision,
        recall: row.recall,
        f1Ab: row.f1_ab,
        f1Sys: row.f1_sys,
        distance: row.distance,
        rmsd: row.rmsd,
        pError: row.p_error,
        thetaError: row.theta_error,
        antibodyFree: row.antibody_free,
        clean: row.clean,
    }))
}
