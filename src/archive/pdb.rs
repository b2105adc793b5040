//! The locations and revision times of PDB entries.

use std::collections::HashMap;
use std::io::Read;

use chrono::{DateTime, NaiveTime, Utc};
use flate2::read::MultiGzDecoder;
use rayon::prelude::*;

use super::json::visit_members;
use super::location::Location;
use super::metadata::parse_date;
use super::reader::{Archive, ArchiveConfig};
use crate::error::{Classify, ErrorKind, Result, ensure};
use crate::schema::ids::PdbId;

const DEFAULT_PDB_ROOT: &str = "https://files.wwpdb.org/pub/pdb";
const MODIFICATION_DATES_PATH: &str = "holdings/released_structures_last_modified_dates.json.gz";
/// The uncompressed list has about 10 MB.
const MAX_MODIFICATION_DATES_BYTES: u64 = 256 << 20;

impl Archive {
    /// Returns the location of the structure `id`.
    pub fn locate_structure(&self, id: &PdbId) -> Result<Location> {
        expand_template(&self.config().pdb_template, id).parse()
    }

    /// Returns the time of the last revision of each of `ids` for which it is known. Earlier revisions than
    /// `since` may be omitted.
    ///
    /// In a local mirror that is when the file arrived. For a server it is from the PDB's list of modification dates,
    /// which can be located for the default template and for a template in the PDB's directory tree.
    pub fn fetch_revision_times(&self, ids: &[PdbId], since: DateTime<Utc>) -> Result<HashMap<PdbId, DateTime<Utc>>> {
        let Some(first_id) = ids.first() else { return Ok(HashMap::new()) };
        if let Location::File(_) = self.locate_structure(first_id)? {
            return Ok(ids.par_iter().filter_map(|id| Some((id.clone(), self.read_arrival_time(id)?))).collect());
        }
        let template = &self.config().pdb_template;
        let tree_root = ["/data/structures/", "/data/entries/"].iter().find_map(|tree| template.rsplit_once(tree));
        let default_root = (*template == ArchiveConfig::default().pdb_template).then_some(DEFAULT_PDB_ROOT);
        let Some(root) = tree_root.map(|(root, _)| root).or(default_root) else { return Ok(HashMap::new()) };
        self.parse_uncached(&root.parse::<Location>()?.join(MODIFICATION_DATES_PATH), |bytes| {
            parse_modification_dates(bytes, since)
        })
    }

    /// rsync restores a file's modification time, but not its creation time.
    fn read_arrival_time(&self, id: &PdbId) -> Option<DateTime<Utc>> {
        let Location::File(path) = self.locate_structure(id).ok()? else { return None };
        let metadata = path.metadata().ok()?;
        metadata.modified().ok().max(metadata.created().ok()).map(DateTime::from)
    }
}

/// Checks that `template` has a placeholder for the id, has no unknown one, and expands to a URL or a path.
pub fn check_pdb_template(template: &str) -> Result<()> {
    let has_id = template.contains("{id}") || template.contains("{extended_id}");
    let example = expand_template(template, &"1abc".parse()?);
    ensure!(
        has_id && !example.contains(['{', '}']),
        InvalidArgument,
        "the template must contain {{id}} or {{extended_id}}, and no other placeholder except {{h}}"
    );
    example.parse::<Location>().map(drop).map_err(|error| error.with_kind(ErrorKind::InvalidArgument))
}

fn parse_modification_dates(bytes: &[u8], since: DateTime<Utc>) -> Result<HashMap<PdbId, DateTime<Utc>>> {
    let error_context = || "invalid list of modification dates";
    let mut json = Vec::new();
    let result = MultiGzDecoder::new(bytes).take(MAX_MODIFICATION_DATES_BYTES).read_to_end(&mut json);
    result.or_kind(ErrorKind::Fetch, error_context)?;
    // The PDB releases at 00:00 UTC.
    let parse_member = |id: &str, date| Some((id.parse().ok()?, parse_date(date)?.and_time(NaiveTime::MIN).and_utc()));
    // ISO dates are ordered like their text, so most members need not be parsed.
    let (first_date, mut times) = (since.date_naive().to_string(), HashMap::new());
    let result = visit_members(&json, |id, date: &str| {
        if date >= first_date.as_str() {
            times.extend(parse_member(id, date));
        }
    });
    result.or_kind(ErrorKind::Fetch, error_context)?;
    Ok(times)
}

fn expand_template(template: &str, id: &PdbId) -> String {
    let extended_id = id.to_extended();
    // The PDB's directory trees are divided by the two characters before the last one of an id.
    let hash = &extended_id[extended_id.len() - 3..extended_id.len() - 1];
    template.replace("{id}", id.as_str()).replace("{extended_id}", &extended_id).replace("{h}", hash)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extended_id_template_reaches_short_and_extended_ids() {
        let template = "entries/{h}/{extended_id}/structures/{extended_id}.cif.gz";
        check_pdb_template(template).unwrap();
        for (id, expected) in [
            ("1ABC", "entries/ab/pdb_00001abc/structures/pdb_00001abc.cif.gz"),
            ("pdb_1abc5678", "entries/67/pdb_1abc5678/structures/pdb_1abc5678.cif.gz"),
        ] {
            assert_eq!(expand_template(template, &id.parse().unwrap()), expected);
        }
        assert_eq!(expand_template("{h}/{id}.cif", &"pdb_00001abc".parse().unwrap()), "ab/1abc.cif");
    }

    #[test]
    fn invalid_templates_are_rejected() {
        for template in ["{h}/a.cif", "{id}/{ext}.cif", "ftp://127.0.0.1/{id}.cif"] {
            assert_eq!(check_pdb_template(template).unwrap_err().kind(), ErrorKind::InvalidArgument, "{template}");
        }
    }
}
