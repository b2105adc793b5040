//! The names of the files that an entry has beside the tables.

use xxhash_rust::xxh3::xxh3_64;

/// The subdirectory for placed models and ChimeraX scripts.
pub const STRUCTURES_DIRECTORY: &str = "structures";
/// The subdirectory for whole antibodies with their docked antigens.
pub const COMPLEXES_DIRECTORY: &str = "complexes";
/// The subdirectory for occupancy grids.
pub const OCCUPANCY_DIRECTORY: &str = "occupancy";
/// The default file name of the report.
pub const REPORT_FILE: &str = "report.html";
/// File systems allow 255 bytes, including the digest and the extension that follow the stem.
const MAX_STEM_BYTES: usize = 200;

/// Returns the file stem for `id`, in which every character that is special to a path, a shell or a script is
/// percent-encoded. Distinct ids have distinct stems.
pub fn encode_file_stem(id: &str) -> String {
    let (mut stem, is_reserved) = (String::new(), cfg!(windows) && is_windows_device_name(id));
    for (offset, character) in id.char_indices() {
        let is_plain = character.is_alphanumeric() || character == '_' || (offset > 0 && "-.".contains(character));
        if is_plain && !(is_reserved && offset == 0) {
            stem.push(character);
        } else if character == '/' {
            // Ids are often paths, which should stay readable.
            stem.push('+');
        } else {
            stem.extend(character.encode_utf8(&mut [0; 4]).bytes().map(percent_encoding::percent_encode_byte));
        }
    }
    if stem.len() > MAX_STEM_BYTES {
        stem.truncate(stem.floor_char_boundary(MAX_STEM_BYTES));
        stem += &format!("~{:016x}", xxh3_64(id.as_bytes()));
    }
    stem
}

/// Returns whether Windows opens a device instead of a file that is named `name`, with any extension.
fn is_windows_device_name(name: &str) -> bool {
    let name = name.split('.').next().unwrap_or_default().to_ascii_uppercase();
    let port_name = name.strip_suffix(char::is_numeric);
    matches!(&*name, "CON" | "PRN" | "AUX" | "NUL") || matches!(port_name, Some("COM" | "LPT"))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn windows_device_names_are_recognized() {
        assert!(["con", "Aux.mrc.gz", "NUL", "com1", "LPT²"].into_iter().all(is_windows_device_name));
        assert!(!["control", "a.con", "com", "com10", "con1", ""].into_iter().any(is_windows_device_name));
    }

    #[test]
    fn stems_are_distinct_safe_and_short() {
        assert_eq!(encode_file_stem("EMD-1234"), "EMD-1234");
        assert_eq!(encode_file_stem("../Å b;$(c)"), "%2E.+Å%20b%3B%24%28c%29");
        let long_id = "é".repeat(300);
        let ids = ["a/b", "a+b", "a%2Bb", "a_b", "-rf", ".", &long_id, &format!("{long_id}x")];
        let stems: HashSet<_> = ids.iter().map(|id| encode_file_stem(id)).collect();
        assert_eq!(stems.len(), ids.len());
        assert!(stems.iter().all(|stem| stem.len() < 230 && !stem.contains('/') && !stem.starts_with(['-', '.'])));
    }
}
