//! Parses arbitrary text as an mmCIF file.
#![no_main]

mod structure;

libfuzzer_sys::fuzz_target!(|data: &[u8]| structure::check_structure(&[b"data_x\n", data].concat()));
