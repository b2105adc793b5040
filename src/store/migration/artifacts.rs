//! Adoption of format 1's placed models, scripts and occupancy grids, which have no ownership records.
//!
//! A file is adopted only if its content is what format 1 wrote for a stored entry. Every other file stays foreign.

use std::collections::HashMap;
use std::path::Path;

use serde_json::Value;

use super::placed_model::{render_mmcif, render_pdb};
use crate::error::Result;
use crate::fs::{adopt_output, check_replaceable, remove_output, reserve_name, write_output};
use crate::geometry::{Kind, Pose};
use crate::schema::file_names::{OCCUPANCY_DIRECTORY, STRUCTURES_DIRECTORY, encode_file_stem};
use crate::schema::redaction::redact_url;
use crate::schema::rows::{DetectionRow, EntryRow, Keyed};

/// The CRC-32 of the part of a `.py` file that is the same for all entries.
const PYTHON_PREAMBLE_CRC: u32 = 0xf95a_492b;
const MRC_HEADER_BYTES: usize = 1024;

/// Adopts the unmodified files of `entries`, and removes secrets from their names and contents. It is idempotent.
pub fn adopt_artifacts(root: &Path, entries: &[EntryRow], detections: &[Keyed<DetectionRow>]) -> Result<()> {
    let mut poses_by_id: HashMap<&str, Vec<(Kind, Pose)>> = HashMap::new();
    for Keyed { id, row } in detections {
        poses_by_id.entry(id).or_default().push((row.kind, row.pose));
    }
    let (structures_directory, occupancy_directory) = (root.join(STRUCTURES_DIRECTORY), root.join(OCCUPANCY_DIRECTORY));
    let has_occupancy_grids = occupancy_directory.is_dir();
    for entry in entries {
        let stem = encode_file_stem(&entry.id);
        if has_occupancy_grids {
            adopt_file(&occupancy_directory, entry, "mrc", is_occupancy_grid)?;
        }
        let Some(poses) = poses_by_id.get(entry.id.as_str()) else { continue };
        let adopt_text = |extension, is_unmodified: &dyn Fn(&str) -> bool| {
            adopt_file(&structures_directory, entry, extension, |bytes| str::from_utf8(bytes).is_ok_and(is_unmodified))
        };
        adopt_text("cif", &|text| render_mmcif(poses).is_ok_and(|expected| text == expected))?;
        adopt_text("pdb", &|text| render_pdb(poses).is_ok_and(|expected| text == expected))?;
        adopt_text("cxc", &|text| is_command_script(text, entry, &stem))?;
        adopt_text("py", &|text| is_python_script(text, entry))?;
    }
    Ok(())
}

fn adopt_file(
    directory: &Path,
    entry: &EntryRow,
    extension: &str,
    is_unmodified: impl Fn(&[u8]) -> bool,
) -> Result<()> {
    let (old_stem, new_stem) = (encode_file_stem(&entry.id), encode_file_stem(&redact_url(&entry.id)));
    let [old_path, new_path] = [&old_stem, &new_stem].map(|stem| directory.join(format!("{stem}.{extension}")));
    // An unreadable file cannot be verified, so it stays foreign.
    let Some(Ok(mut bytes)) = old_path.is_file().then(|| std::fs::read(&old_path)) else { return Ok(()) };
    let redacted_map = redact_url(&entry.map);
    let has_secret_content = matches!(extension, "cxc" | "py") && (redacted_map != entry.map || new_stem != old_stem);
    if !is_unmodified(&bytes) {
        let text = String::from_utf8_lossy(&bytes);
        if new_stem != old_stem || (has_secret_content && text.contains(&entry.map)) {
            log::warn!(
                "the modified .{extension} file of {} in {} is left as it is, and may contain credentials",
                redact_url(&entry.id),
                directory.display()
            );
        }
        return Ok(());
    }
    adopt_output(&old_path)?;
    if has_secret_content {
        let [old_literal, new_literal] = [&entry.map, &redacted_map].map(|map| Value::from(&**map).to_string());
        let text = String::from_utf8_lossy(&bytes).replace(&old_literal, &new_literal);
        bytes = text.replace(&entry.map, &redacted_map).replace(&old_stem, &new_stem).into_bytes();
    }
    if (has_secret_content || new_path != old_path) && check_replaceable(&new_path).is_ok() {
        write_output(&new_path, |out| Ok(out.write_all(&bytes)?))?;
    }
    if new_path != old_path {
        remove_output(&old_path)?;
    }
    // The name of the command script stands for all files of an entry in its directory.
    if extension != "mrc" {
        reserve_name(&new_path.with_extension("cxc"))?;
    }
    Ok(())
}

fn is_command_script(text: &str, entry: &EntryRow, stem: &str) -> bool {
    let parse_script = || {
        let text = text.strip_prefix(&format!("open \"./{stem}."))?;
        let text = text.strip_prefix("cif").or_else(|| text.strip_prefix("pdb"))?;
        let text = text.strip_prefix("\"\ncolor last-opened bychain\ncartoon last-opened\nhide last-opened atoms\n")?;
        text.strip_suffix("volume last-opened style surface color lightgray transparency 0.6\nview\n")?.split_once('\n')
    };
    let Some((map_line, voxel_size_line)) = parse_script() else { return false };
    let map_name = map_line.strip_prefix("open \"").and_then(|name| name.strip_suffix('"'));
    let voxel_size =
        voxel_size_line.strip_prefix("volume last-opened voxelSize ").and_then(|size| size.trim().parse().ok());
    (map_line == format!("runscript \"./{stem}.py\"") || map_name.is_some_and(|name| is_map_name(name, entry)))
        && (voxel_size_line.is_empty() || (voxel_size.is_some() && voxel_size == entry.geometry.voxel_x))
}

fn is_python_script(text: &str, entry: &EntryRow) -> bool {
    let parse_source = || {
        let (preamble, call) = text.rsplit_once("\n\nopen_copy(session, ")?;
        let (source, _): (String, String) = serde_json::from_str(&format!("[{}]", call.strip_suffix(")\n")?)).ok()?;
        (crc32fast::hash(preamble.as_bytes()) == PYTHON_PREAMBLE_CRC).then_some(source)
    };
    parse_source().is_some_and(|source| is_map_name(&source, entry))
}

/// Returns whether `name` is the entry's map. The path of a mirror is not stored, so only its file name is compared.
fn is_map_name(name: &str, entry: &EntryRow) -> bool {
    let is_archive_name = |digits| name == format!("emdb:{digits}") || name.ends_with(&format!("/emd_{digits}.map.gz"));
    name == entry.map || entry.emdb_id.as_deref().and_then(|id| id.strip_prefix("EMD-")).is_some_and(is_archive_name)
}

/// Returns whether `bytes` is an MRC file as format 1 wrote it: with no label from another program, and with exactly
/// the mean and the standard deviation that its voxels give in sequential double-precision sums.
fn is_occupancy_grid(bytes: &[u8]) -> bool {
    let Some((header, data)) = bytes.split_at_checked(MRC_HEADER_BYTES) else { return false };
    let (words, voxels) = (header.as_chunks::<4>().0, data.as_chunks::<4>().0);
    let compute_mean = |get_term: &dyn Fn(f64) -> f64| {
        voxels.iter().map(|&voxel| get_term(f32::from_le_bytes(voxel).into())).sum::<f64>() / voxels.len() as f64
    };
    let mean = compute_mean(&|value| value);
    let standard_deviation = compute_mean(&|value| (value - mean).powi(2)).sqrt();
    let [mean_word, deviation_word, label_count_word] = [words[21], words[54], words[55]];
    let label_count = u32::from_le_bytes(label_count_word);
    (label_count == 0 || (label_count == 1 && header[224..].starts_with(b"Chimera rotation:")))
        && mean_word == (mean as f32).to_le_bytes()
        && deviation_word == (standard_deviation as f32).to_le_bytes()
}
