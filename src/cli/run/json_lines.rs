//! `--json`: one line of JSON on standard output for each finished entry.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::io;
use std::path::Path;

use serde_json::{Value, json};

use crate::cli::console::print_result;
use crate::error::{Context, Result};
use crate::pipeline::{RunEvent, RunObserver};
use crate::store::{DetectionRow, EntryRow, Keyed, ResultStore};

/// Prints each finished entry, and passes all events on.
pub struct JsonObserver<'a> {
    inner: &'a dyn RunObserver,
    unchanged_ids: RefCell<HashSet<String>>,
    first_error: RefCell<Option<io::Error>>,
}

impl<'a> JsonObserver<'a> {
    pub fn new(inner: &'a dyn RunObserver) -> JsonObserver<'a> {
        JsonObserver { inner, unchanged_ids: RefCell::default(), first_error: RefCell::default() }
    }

    /// Prints the stored results of the entries that were up to date. Fails if any line could not be written.
    pub fn finish(self, output_directory: &Path) -> Result<()> {
        let ids = self.unchanged_ids.take();
        if !ids.is_empty() {
            let (rows, details) = ResultStore::open_existing(output_directory)?.read_snapshot(|tables| {
                let rows = tables.map_entries(|row| ids.contains(&row.id).then(|| Box::new(row)))?;
                Ok((rows, tables.read_details::<DetectionRow>()?))
            })?;
            let mut detections: HashMap<String, Vec<DetectionRow>> = HashMap::new();
            details.into_iter().for_each(|Keyed { id, row }| detections.entry(id).or_default().push(row));
            for row in rows.into_iter().flatten() {
                self.print_entry(&row, detections.get(&row.id).into_iter().flatten());
            }
        }
        self.first_error.take().map_or(Ok(()), Err).context("cannot write to standard output")
    }

    fn print_entry<'row>(&self, row: &EntryRow, detections: impl Iterator<Item = &'row DetectionRow>) {
        let geometry = &row.geometry;
        let line = json!({
            "id": row.id, "status": row.status.name(), "error": row.error, "cause": row.cause, "warning": row.warning,
            "map": row.map, "verdict": row.verdict.map(|verdict| verdict.name()), "verdict_reason": row.verdict_reason,
            "n_fv": row.n_fv, "n_vhh": row.n_vhh, "n_custom": row.n_custom, "n_forced": row.n_forced,
            "n_near_miss": row.n_near_miss,
            "wrong_hand": row.wrong_hand, "inverted_contrast": row.inverted_contrast,
            "wrong_voxel_size": row.wrong_voxel_size, "artefact_removed": row.artefact_removed,
            "estimated_resolution": row.estimated_resolution, "estimated_voxel_size": row.estimated_voxel_size,
            "voxel_x": geometry.voxel_x, "voxel_y": geometry.voxel_y, "voxel_z": geometry.voxel_z,
            "origin_x": geometry.origin_x, "origin_y": geometry.origin_y, "origin_z": geometry.origin_z,
            "detections": detections.map(format_detection).collect::<Vec<_>>(),
        });
        if let Err(error) = print_result(&format!("{line}\n")) {
            self.first_error.borrow_mut().get_or_insert(error);
        }
    }
}

impl RunObserver for JsonObserver<'_> {
    fn handle_event(&self, event: RunEvent<'_>) {
        match event {
            RunEvent::EntryFinished { row, candidates, .. } => {
                let accepted = candidates.iter().filter(|candidate| candidate.accepted);
                self.print_entry(row, accepted.map(|candidate| &candidate.detection));
            }
            RunEvent::EntryUnchanged { id } => drop(self.unchanged_ids.borrow_mut().insert(id.to_owned())),
            _ => {}
        }
        self.inner.handle_event(event);
    }
}

fn format_detection(row: &DetectionRow) -> Value {
    let (centre, rotation) = (row.pose.translation, row.pose.rotation);
    json!({
        "rank": row.rank, "kind": row.kind.name(), "score": row.score, "occupancy": row.occupancy, "forced": row.forced,
        "x": centre.x, "y": centre.y, "z": centre.z,
        "qw": rotation.w, "qx": rotation.i, "qy": rotation.j, "qz": rotation.k,
    })
}
