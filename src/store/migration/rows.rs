//! The changes that rows of format 1 undergo when they are read.

use std::path::Path;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, MapArray, RecordBatch, StringArray};

use crate::error::{Classify, ErrorKind, Result};
use crate::schema::codec::{Columns, decode_rows, encode_rows};
use crate::schema::part::{self, FORMAT, Part};
use crate::schema::redaction::{redact_text, redact_url};
use crate::schema::rows::{EntryRow, EntryStatus};
use crate::schema::settings::RunConfig;

/// The causes that format 1 also gave to outages of a host, the cache or a device.
const OUTAGE_CAUSES: [&str; 5] = ["not found", "cannot fetch", "bad map file", "no structure", "detection failed"];

/// Reads the part at `path`, and upgrades its rows in memory.
pub fn read_upgraded_part<T: Columns>(path: &Path) -> Result<Part<T>> {
    upgrade_part(part::read_part(path)?)
}

/// Reads the `entries` part at `path`, and upgrades its rows in memory.
pub fn read_upgraded_entries(path: &Path) -> Result<Vec<EntryRow>> {
    Ok(upgrade_entries(part::read_part(path)?)?.rows)
}

/// Updates the format number in the settings of `part`, and redacts the URLs in rows of format 1.
pub fn upgrade_part<T: Columns>(mut part: Part<T>) -> Result<Part<T>> {
    if part.format < FORMAT
        && let Ok(mut config) = serde_json::from_str::<RunConfig>(&part.settings)
    {
        config.format = FORMAT;
        part.settings = config.to_json();
    }
    if part.format == 1 {
        part.rows = decode_rows(&redact_batch(&encode_rows(&part.rows)?)?)?;
    }
    Ok(part)
}

/// Applies [`upgrade_part`], and resets `attempts` where format 1 may have counted an outage as an attempt.
pub fn upgrade_entries(part: Part<EntryRow>) -> Result<Part<EntryRow>> {
    let mut part = upgrade_part(part)?;
    if part.format == 1 {
        for entry in &mut part.rows {
            let has_outage_cause = entry.cause.as_deref().is_some_and(|cause| OUTAGE_CAUSES.contains(&cause));
            if has_outage_cause || entry.retry.retry_status == Some(EntryStatus::Failed) {
                entry.attempts = 0;
            }
        }
    }
    Ok(part)
}

fn redact_batch(batch: &RecordBatch) -> Result<RecordBatch> {
    let redact_strings = |strings: &StringArray, redact: fn(&str) -> String| -> ArrayRef {
        Arc::new(strings.iter().map(|text| text.map(redact)).collect::<StringArray>())
    };
    let redact_column = |name: &str, column: &ArrayRef| -> Result<ArrayRef, arrow_schema::ArrowError> {
        if let Some(strings) = column.as_string_opt() {
            let is_whole_url = matches!(name, "id" | "map" | "structure");
            return Ok(redact_strings(strings, if is_whole_url { redact_url } else { redact_text }));
        }
        let Some(map) = column.as_map_opt() else { return Ok(column.clone()) };
        let (field, offsets, pairs, nulls, is_ordered) = map.clone().into_parts();
        let (pair_fields, pair_columns, pair_nulls) = pairs.into_parts();
        let pair_columns = pair_columns.iter().map(|strings| redact_strings(strings.as_string(), redact_text));
        let pairs = arrow_array::StructArray::try_new(pair_fields, pair_columns.collect(), pair_nulls)?;
        Ok(Arc::new(MapArray::try_new(field, offsets, pairs, nulls, is_ordered)?))
    };
    let schema = batch.schema();
    let columns =
        schema.fields().iter().zip(batch.columns()).map(|(field, column)| redact_column(field.name(), column));
    let batch = columns.collect::<Result<_, _>>().and_then(|columns| RecordBatch::try_new(schema.clone(), columns));
    batch.or_kind(ErrorKind::Internal, || "cannot redact rows")
}
