//! The page that compares two sets of results.

use std::io::Write;

use super::json::{encode_columns, encode_json, encode_metrics, encode_object};
use super::page::write_page;
use crate::error::Result;
use crate::geometry::Kind;
use crate::schema::history::ChangeType;
use crate::schema::rows::MetricRow;

/// The differences between two sets of results, over the entries that both have screened.
pub struct Comparison {
    /// The number of those entries.
    pub entry_count: usize,
    /// The earlier and the later set.
    pub sides: [ComparisonSide; 2],
    /// The detections that differ, by entry id.
    pub rows: Vec<ComparisonRow>,
}

/// One of two compared sets of results.
pub struct ComparisonSide {
    /// The directory, model and setup.
    pub label: String,
    /// The number of screened entries that the other side lacks.
    pub uncompared_count: usize,
    /// The number of detections in the compared entries, without forced ones.
    pub detection_count: usize,
    /// The metrics over the compared entries that have ground truth on both sides.
    pub metrics: Vec<MetricRow>,
}

/// A detection that was gained, was lost or has moved.
pub struct ComparisonRow {
    /// The id of the entry.
    pub id: String,
    /// The type of the difference.
    pub change: ChangeType,
    /// The class of the detection.
    pub kind: Kind,
    /// The score and position on the earlier side.
    pub before: Option<String>,
    /// The score and position on the later side.
    pub after: Option<String>,
}

/// Writes the page of `comparison` to `out`.
pub fn write_comparison_page(comparison: &Comparison, out: &mut impl Write) -> Result<()> {
    let [before, after] = comparison.sides.each_ref().map(|side| -> Result<String> {
        Ok(encode_object([
            ("label", encode_json(&side.label)?),
            ("uncomparedCount", side.uncompared_count.to_string()),
            ("detectionCount", side.detection_count.to_string()),
            ("metrics", encode_metrics(&side.metrics)?),
        ]))
    });
    let changes = encode_columns!(row in comparison.rows => {
        id: &row.id,
        change: row.change.name(),
        kind: row.kind,
        before: &row.before,
        after: &row.after,
    });
    let entry_count = comparison.entry_count.to_string();
    let json =
        encode_object([("entryCount", entry_count), ("before", before?), ("after", after?), ("changes", changes)]);
    let scripts =
        [include_str!("assets/changes.js"), include_str!("assets/metrics.js"), include_str!("assets/comparison.js")];
    write_page(&json, &scripts, out)
}
