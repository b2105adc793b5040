//! Adoption of report pages that were written before ownership records existed.

use std::path::Path;

use serde_json::Value;

use crate::error::Result;
use crate::fs::{adopt_output, has_record, write_output};
use crate::schema::file_names::REPORT_FILE;
use crate::schema::redaction::redact_text;

/// The CRC-32 of the results page and of the training page, without their data and picture lines.
const PAGE_CRCS: [u32; 2] = [0xaee9_88be, 0x3427_bf29];
const PAGE_START: &[u8] = b"<!doctype html>\n";
const DATA_START: &str = "<script id=\"data\" type=\"application/json\">";
const PICTURES_START: &str = "<script id=\"pictures-";
const LINE_END: &str = "</script>\n";

/// Records `path` as owned if it is a report or a page of training curves from format 1, with unmodified markup, style
/// and scripts.
pub fn adopt_format_1_report(path: &Path) -> Result<()> {
    if !has_record(path)? && read_format_1_page(path).is_some() { adopt_output(path) } else { Ok(()) }
}

/// Redacts the URLs in the report of the results directory `root`, if it is an unmodified page from format 1.
pub(super) fn redact_format_1_report(root: &Path) -> Result<()> {
    let path = root.join(REPORT_FILE);
    adopt_format_1_report(&path)?;
    let Some(page) = read_format_1_page(&path) else { return Ok(()) };
    let json = page.split_inclusive('\n').find_map(|line| line.strip_prefix(DATA_START)?.strip_suffix(LINE_END));
    if let Some(json) = json.filter(|json| json.contains("://"))
        && let Ok(mut data) = serde_json::from_str(json)
        && crate::fs::check_replaceable(&path).is_ok()
    {
        redact_strings(&mut data);
        let page = page.replacen(json, &data.to_string().replace('<', "\\u003c"), 1);
        write_output(&path, |out| Ok(out.write_all(page.as_bytes())?))?;
    }
    Ok(())
}

fn read_format_1_page(path: &Path) -> Option<String> {
    use std::io::Read;

    // The start is checked first, because the file may be a large map.
    let mut file = std::fs::File::open(path.is_file().then_some(path)?).ok()?;
    let mut start = [0; PAGE_START.len()];
    file.read_exact(&mut start).ok().filter(|()| start == PAGE_START)?;
    let page = std::io::read_to_string(PAGE_START.chain(file)).ok()?;
    let is_data = |line: &str| {
        (line.starts_with(DATA_START) || line.starts_with(PICTURES_START))
            && line.matches('<').count() == 2
            && line.ends_with(LINE_END)
    };
    let mut hasher = crc32fast::Hasher::new();
    page.split_inclusive('\n').filter(|line| !is_data(line)).for_each(|line| hasher.update(line.as_bytes()));
    PAGE_CRCS.contains(&hasher.finalize()).then_some(page)
}

fn redact_strings(value: &mut Value) {
    match value {
        Value::String(text) => *text = redact_text(text),
        Value::Array(items) => items.iter_mut().for_each(redact_strings),
        Value::Object(members) => members.values_mut().for_each(redact_strings),
        _ => {}
    }
}
