//! Parses arbitrary bytes as a manifest. The result must be an error or entries with distinct ids.
#![no_main]

use std::collections::HashSet;
use std::path::Path;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(entries) = crai_batch::manifest::parse_manifest(data, Path::new("/nonexistent")) {
        let ids: HashSet<&str> = entries.iter().map(|entry| entry.id.as_str()).collect();
        assert_eq!(ids.len(), entries.len());
    }
});
