//! Parses arbitrary text as a PDB file.
#![no_main]

mod structure;

libfuzzer_sys::fuzz_target!(|data: &[u8]| structure::check_structure(&[b"HEADER\n", data].concat()));
