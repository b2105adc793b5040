//! The header line of a manifest, and the column names that have a meaning.

use std::collections::{HashMap, HashSet};

use csv::StringRecord;

use super::cells::{is_missing, looks_like_map};
use super::text::{check_limit, split_record};
use crate::error::{Result, ensure};

/// The names of the map column, in order of precedence.
pub const MAP_COLUMNS: [&str; 4] = ["map", "emdb", "emdb_id", "mrc"];
/// The names of the structure column, in order of precedence.
pub const STRUCTURE_COLUMNS: [&str; 4] = ["structure", "pdb", "pdb_id", "fitted_pdbs"];
/// The names of the voxel size column, in order of precedence.
pub const VOXEL_SIZE_COLUMNS: [&str; 4] = ["voxel_size", "pixel_size", "apix", "angpix"];
/// The columns that have one name.
pub const SINGLE_NAME_COLUMNS: [&str; 6] =
    ["id", "resolution", "count", "min_level", "antibody_model", "antigen_model"];

const SEPARATORS: [char; 4] = [',', ';', '\t', '|'];
const ANGSTROM_SPELLINGS: [&str; 7] = ["å", "a\u{30a}", "a", "ang", "angstrom", "angstroms", "ångström"];
/// Every entry stores the names of its extra columns, so long names would multiply memory use.
const MAX_COLUMN_NAME_BYTES: usize = 1000;

pub struct Header {
    pub separator: char,
    /// The column names as written.
    pub names: StringRecord,
    /// The column names after [`normalize_column_name`].
    pub keys: Vec<String>,
    /// The index of the first column with each key.
    index_by_key: HashMap<String, usize>,
}

impl Header {
    pub fn new(names: StringRecord, separator: char) -> Header {
        let keys: Vec<String> = names.iter().map(normalize_column_name).collect();
        let index_by_key = keys.iter().cloned().enumerate().rev().map(|(index, key)| (key, index)).collect();
        Header { separator, names, keys, index_by_key }
    }

    /// Parses `line`, which may be commented out, if it has one of `required_columns`. The separator is the one that
    /// gives the most columns.
    pub fn detect(line: &str, required_columns: &[&str]) -> Option<Header> {
        let line = line.trim_start_matches(['#', ' ']);
        let parse = |separator| Some(Header::new(split_record(&[line], separator).ok()?.0, separator));
        let headers = SEPARATORS.into_iter().rev().filter_map(parse);
        headers.filter(|header| header.has_any_column(required_columns)).max_by_key(|header| header.names.len())
    }

    pub fn find_column(&self, key: &str) -> Option<usize> {
        self.index_by_key.get(key).copied()
    }

    pub fn has_any_column(&self, keys: &[&str]) -> bool {
        keys.iter().any(|key| self.index_by_key.contains_key(*key))
    }

    pub fn count_known_columns(&self) -> usize {
        iter_known_columns().filter(|key| self.index_by_key.contains_key(*key)).count()
    }

    /// Returns whether the line is more likely a data row, such as `a.mrc,EMDB,PDB`.
    pub fn resembles_data_row(&self) -> bool {
        self.names.iter().any(looks_like_map)
    }

    /// Returns the cell of `record` in the column `key`, or an empty string if there is none.
    pub fn get_cell<'a>(&self, record: &'a StringRecord, key: &str) -> &'a str {
        self.find_column(key).and_then(|index| record.get(index)).unwrap_or_default()
    }

    /// Returns the index and text of the first of the columns `keys` that has a value in `record`.
    pub fn find_value<'a>(&self, record: &'a StringRecord, keys: &[&str]) -> Option<(usize, &'a str)> {
        let cells = keys.iter().filter_map(|key| self.find_column(key)).filter_map(|i| Some((i, record.get(i)?)));
        cells.into_iter().find(|(_, text)| !is_missing(text))
    }

    /// Rejects duplicate columns, overlong names, and a voxel size in a unit other than Å.
    pub fn validate(&self) -> Result<()> {
        let mut seen_columns = HashSet::new();
        for (name, key) in self.names.iter().zip(&self.keys).filter(|(name, _)| !name.is_empty()) {
            check_limit("the length of a column name in bytes", name.len(), MAX_COLUMN_NAME_BYTES)?;
            let is_known = iter_known_columns().any(|known| known == key);
            let is_unique = seen_columns.insert(if is_known { key } else { name });
            ensure!(is_unique, InvalidManifest, "the column `{name}` occurs twice; remove or rename one");
            let is_voxel_size = |(stem, _)| VOXEL_SIZE_COLUMNS.contains(&&*normalize_column_name(stem));
            ensure!(
                is_known || !name.split_once(['(', '[']).is_some_and(is_voxel_size),
                InvalidManifest,
                "the column `{name}` is not a voxel size in Å; convert it and name it `voxel_size`, or rename it"
            );
        }
        Ok(())
    }
}

/// Converts `Voxel Size (Å/px)`, `voxel-size` and `voxelSize` to `voxel_size`. An unknown name is returned in lower
/// case, without separators.
pub fn normalize_column_name(name: &str) -> String {
    let lowercase = name.to_lowercase();
    let is_angstrom = |unit: &str| ANGSTROM_SPELLINGS.contains(&unit.split('/').next().unwrap_or_default().trim());
    let stem_and_unit = lowercase.strip_suffix([')', ']']).and_then(|rest| rest.rsplit_once(['(', '[']));
    let stem = stem_and_unit.filter(|(_, unit)| is_angstrom(unit)).map_or(&*lowercase, |(stem, _)| stem);
    let letters = stem.replace(|character: char| character.is_whitespace() || "_-".contains(character), "");
    let is_match = |known: &&str| {
        let suffix = known.split('_').try_fold(&*letters, |rest, word| rest.strip_prefix(word));
        suffix.is_some_and(|suffix| suffix.is_empty() || known.ends_with("_size") && is_angstrom(suffix))
    };
    iter_known_columns().find(is_match).map_or(letters.clone(), str::to_owned)
}

fn iter_known_columns() -> impl Iterator<Item = &'static str> {
    [MAP_COLUMNS, STRUCTURE_COLUMNS, VOXEL_SIZE_COLUMNS].into_iter().flatten().chain(SINGLE_NAME_COLUMNS)
}
