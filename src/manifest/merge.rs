//! Merging input rows into entries with unique ids.

use std::collections::hash_map::Entry::{Occupied, Vacant};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};

use super::paths::format_relative_path;
use super::row::{IdSource, InputRow};
use crate::error::{Result, bail};
use crate::schema::input::{InputEntry, MapSource, Source, StructureSource};

/// Merges the rows that have the same map and structures, unless the user gave them different ids.
pub fn merge_rows(mut rows: Vec<InputRow>) -> Result<Vec<InputEntry>> {
    remove_redundant_rows(&mut rows);
    disambiguate_default_ids(&mut rows);
    let mut groups: Vec<Vec<InputRow>> = Vec::new();
    let mut group_indices = HashMap::with_capacity(rows.len());
    let mut default_id_counts: HashMap<MapSource, usize> = HashMap::new();
    for row in rows {
        let InputEntry { id, map, structures, .. } = &row.entry;
        let has_explicit_id = row.id_source == IdSource::IdColumn;
        let key = (has_explicit_id.then(|| id.clone()), map.clone(), structures.clone());
        let group_index = *group_indices.entry(key).or_insert_with(|| {
            if !has_explicit_id {
                *default_id_counts.entry(map.clone()).or_default() += 1;
            }
            groups.push(Vec::with_capacity(1));
            groups.len() - 1
        });
        groups[group_index].push(row);
    }
    drop(group_indices);

    let mut entries: Vec<InputEntry> = Vec::with_capacity(groups.len());
    let mut index_and_origin_by_id: HashMap<String, (usize, String)> = HashMap::with_capacity(groups.len());
    for group in groups {
        let InputRow { mut entry, id_source, origin } = merge_group(group)?;
        if id_source != IdSource::IdColumn && default_id_counts[&entry.map] > 1 {
            entry.structures.iter().for_each(|structure| entry.id += &format!("_{}", get_structure_name(structure)));
        }
        match index_and_origin_by_id.entry(entry.id.clone()) {
            Vacant(slot) => {
                slot.insert((entries.len(), origin));
                entries.push(entry);
            }
            Occupied(slot) => bail!(
                InvalidManifest,
                "two inputs have the id `{}`: {} ({}) and {} ({origin}); give each its own in a manifest's `id` \
                 column",
                entry.id,
                format_sources(&entries[slot.get().0]),
                slot.get().1,
                format_sources(&entry),
            ),
        }
    }
    Ok(entries)
}

/// Removes the rows that have only a map, if another row has more information about that map.
fn remove_redundant_rows(rows: &mut Vec<InputRow>) {
    let has_only_map = |InputRow { entry, id_source, .. }: &InputRow| {
        *id_source != IdSource::IdColumn && *entry == InputEntry::new(entry.id.clone(), entry.map.clone())
    };
    let described_maps: HashSet<MapSource> =
        rows.iter().filter(|row| !has_only_map(row)).map(|row| row.entry.map.clone()).collect();
    rows.retain(|row| !(has_only_map(row) && described_maps.contains(&row.entry.map)));
}

/// Renames files with the same default id, such as `run.mrc` in two directories, relative to their common ancestor.
fn disambiguate_default_ids(rows: &mut [InputRow]) {
    let mut common_ancestors: HashMap<String, PathBuf> = HashMap::new();
    let get_path = |row: &InputRow| match &row.entry.map {
        Source::File(path) if row.id_source != IdSource::IdColumn => Some(path.clone()),
        _ => None,
    };
    for (row, path) in rows.iter().filter_map(|row| Some((row, get_path(row)?))) {
        let ancestor = common_ancestors.entry(row.entry.id.clone()).or_insert_with(|| path.clone());
        while !path.starts_with(&ancestor) && ancestor.pop() {}
    }
    for row in rows {
        if let Some(path) = get_path(row).filter(|path| *path != common_ancestors[&row.entry.id]) {
            row.entry.id = format_relative_path(&common_ancestors[&row.entry.id], &path);
        }
    }
}

/// Merges the rows of one entry. The differing values of an extra column are joined with `;`, in row order.
fn merge_group(mut rows: Vec<InputRow>) -> Result<InputRow> {
    let other_rows = rows.split_off(1);
    let mut merged = rows.remove(0);
    if other_rows.is_empty() {
        return Ok(merged);
    }
    let iter_extras = || std::iter::once(&merged).chain(&other_rows).map(|row| &row.entry.extra);
    let columns: BTreeSet<&String> = iter_extras().flat_map(|extra| extra.keys()).collect();
    let join_values = |column: &String| {
        let values: Vec<&str> = iter_extras().map(|extra| extra.get(column).map_or("", String::as_str)).collect();
        let distinct: BTreeSet<&str> = values.iter().copied().filter(|value| !value.is_empty()).collect();
        (column.clone(), if distinct.len() == 1 { distinct.into_iter().collect() } else { values.join(";") })
    };
    merged.entry.extra = columns.into_iter().map(join_values).collect();
    for InputRow { mut entry, origin, .. } in other_rows {
        let (target, origins) = (&mut merged.entry, [&*merged.origin, &*origin]);
        merge_value("resolution", &mut target.resolution, entry.resolution, origins)?;
        merge_value("voxel_size", &mut target.voxel_size, entry.voxel_size, origins)?;
        merge_value("count", &mut target.count, entry.count, origins)?;
        merge_value("min_level", &mut target.min_level, entry.min_level, origins)?;
        let [mut antigen, other_antigen] = [&target.antigen_model, &entry.antigen_model]
            .map(|path| path.as_ref().map(|path| path.display().to_string()));
        merge_value("antigen_model", &mut antigen, other_antigen, origins)?;
        target.antigen_model = target.antigen_model.take().or(entry.antigen_model);
        entry.antibody_models.retain(|path| !target.antibody_models.contains(path));
        target.antibody_models.append(&mut entry.antibody_models);
        target.chain_pairs.append(&mut entry.chain_pairs);
    }
    Ok(merged)
}

/// Sets `target` to `value` if it is unset, and fails if both are set and differ.
fn merge_value<T: PartialEq + Display>(
    column: &str,
    target: &mut Option<T>,
    value: Option<T>,
    [first_origin, second_origin]: [&str; 2],
) -> Result<()> {
    match (&target, value) {
        (Some(first), Some(second)) if *first != second => bail!(
            InvalidManifest,
            "{first_origin} and {second_origin} name the same map with a `{column}` of {first} and of {second}; make \
             them equal, or give each its own `id`"
        ),
        (None, value) => *target = value,
        _ => {}
    }
    Ok(())
}

/// Returns the PDB id, or the file name without its suffixes.
fn get_structure_name(structure: &StructureSource) -> String {
    let text = structure.to_string();
    match structure {
        Source::Archive(_) => text,
        _ => Path::new(text.trim_end_matches(".gz")).file_stem().unwrap_or_default().to_string_lossy().into_owned(),
    }
}

fn format_sources(entry: &InputEntry) -> String {
    entry.structures.iter().fold(entry.map.to_string(), |text, structure| format!("{text} with {structure}"))
}
