//! The metadata of an EMDB entry, parsed from its header XML or from the API's JSON.

use chrono::NaiveDate;
use serde_json::{Map, Value};

use crate::error::{Classify, ErrorKind, Result, ensure};
use crate::schema::ids::PdbId;

/// The key under which the API's JSON stores the text of an XML element.
const TEXT_KEY: &str = "valueOf_";

/// The fields of an EMDB record that results store. EMDB may omit any of them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EmdbMetadata {
    /// The title of the entry.
    pub title: Option<String>,
    /// The status code, such as `REL` or `OBS`.
    pub status: Option<String>,
    /// The structure determination method, such as `singleParticle`.
    pub method: Option<String>,
    /// The resolution in Å.
    pub resolution: Option<f64>,
    /// The authors' recommended contour level.
    pub contour_level: Option<f64>,
    /// The models that were fitted to the map, sorted.
    pub fitted_pdbs: Vec<PdbId>,
    /// The deposition date.
    pub deposited: Option<NaiveDate>,
    /// The release date of the map.
    pub released: Option<NaiveDate>,
    /// The date of the last change to the map or its metadata.
    pub updated: Option<NaiveDate>,
    /// The MD5 checksum of the map file in lower-case hexadecimal, from the holdings file.
    pub map_md5: Option<String>,
    /// The size and modification time of the header file, if the metadata is from a local mirror.
    pub header_version: Option<String>,
}

impl EmdbMetadata {
    /// Returns whether the status is obsolete or withdrawn.
    pub fn is_obsolete(&self) -> bool {
        self.status
            .as_deref()
            .is_some_and(|status| ["OBS", "WDRN"].iter().any(|code| status.eq_ignore_ascii_case(code)))
    }

    /// Parses a header XML document.
    pub fn from_xml(text: &str) -> Result<EmdbMetadata> {
        let document = roxmltree::Document::parse(text).or_kind(ErrorKind::Fetch, || "invalid EMDB header")?;
        EmdbMetadata::from_tree(&convert_to_json(document.root_element()))
    }

    /// Parses a reply of the entry API.
    pub fn from_json(text: &str) -> Result<EmdbMetadata> {
        EmdbMetadata::from_tree(&serde_json::from_str(text).or_kind(ErrorKind::Fetch, || "invalid EMDB entry JSON")?)
    }

    fn from_tree(entry: &Value) -> Result<EmdbMetadata> {
        const DETERMINATION: &str = "structure_determination_list/structure_determination";
        ensure!(entry.get("admin").is_some(), Fetch, "invalid EMDB entry: it has no \"admin\" element");
        let find_text = |path: &str| find_values(entry, path).into_iter().find_map(get_text);
        let find_date = |name: &str| parse_date(&find_text(&format!("admin/key_dates/{name}"))?);
        let mut contours = find_values(entry, "map/contour_list/contour");
        contours.sort_by_key(|contour| contour.get("primary").and_then(get_text).as_deref() != Some("true"));
        let get_level = |contour| parse_number(&get_text(find_values(contour, "level").first()?)?);
        let fitted_pdbs = find_values(entry, "crossreferences/pdb_list/pdb_reference/pdb_id");
        Ok(EmdbMetadata {
            title: find_text("admin/title"),
            status: find_text("admin/current_status/code"),
            method: find_text(&format!("{DETERMINATION}/method")),
            resolution: find_text(&format!("{DETERMINATION}/*_processing/final_reconstruction/resolution"))
                .and_then(|text| parse_number(&text)),
            contour_level: contours.into_iter().find_map(get_level),
            fitted_pdbs: parse_pdb_ids(fitted_pdbs.into_iter().filter_map(get_text)),
            deposited: find_date("deposition"),
            released: find_date("map_release"),
            updated: find_date("update"),
            ..EmdbMetadata::default()
        })
    }
}

/// Converts `element` to the JSON shape that the API uses, so that one set of paths serves both formats.
fn convert_to_json(element: roxmltree::Node) -> Value {
    let attributes = element.attributes().map(|attribute| (attribute.name().to_owned(), attribute.value().into()));
    let mut fields: Map<_, _> = attributes.collect();
    fields.insert(TEXT_KEY.into(), element.text().into());
    for child in element.children().filter(roxmltree::Node::is_element) {
        if let Value::Array(siblings) = fields.entry(child.tag_name().name()).or_insert(Value::Array(Vec::new())) {
            siblings.push(convert_to_json(child));
        }
    }
    fields.into()
}

/// Returns all values at `path`, each segment of which may select one value or an array. A leading `*` in a segment
/// matches any prefix.
fn find_values<'a>(root: &'a Value, path: &str) -> Vec<&'a Value> {
    path.split('/').fold(vec![root], |parents, segment| {
        let is_match = |key: &str| segment.strip_prefix('*').map_or(key == segment, |suffix| key.ends_with(suffix));
        let fields = parents.into_iter().filter_map(Value::as_object).flatten();
        let values = fields.filter(|(key, _)| is_match(key)).map(|(_, value)| value);
        values.flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)).collect()
    })
}

fn get_text(value: &Value) -> Option<String> {
    match value {
        Value::Object(fields) => get_text(fields.get(TEXT_KEY)?),
        Value::String(text) => Some(text.trim().to_owned()).filter(|text| !text.is_empty()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        Value::Array(_) | Value::Null => None,
    }
}

pub(super) fn parse_number(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite())
}

/// Parses an ISO date, or the date of an ISO timestamp.
pub(super) fn parse_date(text: &str) -> Option<NaiveDate> {
    text.get(.."YYYY-MM-DD".len())?.parse().ok()
}

/// Returns the valid ids among `texts`, sorted because the services order them differently.
pub(super) fn parse_pdb_ids(texts: impl Iterator<Item = impl AsRef<str>>) -> Vec<PdbId> {
    let mut ids: Vec<PdbId> = texts.filter_map(|text| text.as_ref().trim().parse().ok()).collect();
    ids.sort();
    ids.dedup();
    ids
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_accepts_object_for_array_and_number_for_string() {
        let metadata = EmdbMetadata::from_json(
            r#"{"admin": {"current_status": {"code": "OBS"}},
                "crossreferences": {"pdb_list": {"pdb_reference": {"pdb_id": "pdb_1000axyz"}}},
                "map": {"contour_list": {"contour": [{"level": 9}, {"level": "0.5", "primary": true}]}},
                "structure_determination_list": {"structure_determination":
                    {"image_processing": {"final_reconstruction": {"resolution": 3.5}}}}}"#,
        );
        let metadata = metadata.unwrap();
        assert!(metadata.is_obsolete());
        assert_eq!(metadata.fitted_pdbs, ["pdb_1000axyz".parse().unwrap()]);
        assert_eq!((metadata.resolution, metadata.contour_level), (Some(3.5), Some(0.5)));
    }

    #[test]
    fn error_document_is_rejected() {
        assert!(EmdbMetadata::from_json(r#"{"detail": "try later"}"#).is_err());
        assert!(EmdbMetadata::from_xml("<error>try later</error>").is_err());
    }
}
