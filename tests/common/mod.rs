//! Helpers for every integration test.
#![allow(dead_code, reason = "each test binary uses its own subset")]

use std::path::{Path, PathBuf};
use std::process::Command;

/// Returns a path in the reference data. Mark the test `#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]`.
pub fn shared(relative_path: &str) -> PathBuf {
    let root = std::env::var_os("CRAI_SHARED").expect("CRAI_SHARED names the reference data");
    Path::new(&root).canonicalize().expect("CRAI_SHARED exists").join(relative_path)
}

/// Returns a command for the program under test.
pub fn crai_batch() -> Command {
    Command::new(env!("CARGO_BIN_EXE_crai-batch"))
}

/// Runs a script of `tests/oracles/` and returns its standard output. Mark the test
/// `#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]`.
pub fn oracle<S: AsRef<std::ffi::OsStr>>(script: &str, arguments: &[S]) -> String {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/oracles").join(script);
    let output = Command::new("python3").arg(&script).args(arguments).output().expect("python3 starts");
    assert!(output.status.success(), "{}: {}", script.display(), String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).expect("the oracle prints UTF-8")
}

/// Returns the shape and values of a C-ordered `.npy` array of f16 or f32.
pub fn read_npy(path: &Path) -> (Vec<usize>, Vec<f32>) {
    let bytes = std::fs::read(path).unwrap();
    let (header, data) = bytes[10..].split_at(u16::from_le_bytes([bytes[8], bytes[9]]).into());
    let header = std::str::from_utf8(header).unwrap();
    assert!(header.contains("'fortran_order': False"), "{header}");
    let shape = header.split(['(', ')']).nth(1).unwrap();
    let shape = shape.split(',').filter_map(|n| n.trim().parse().ok()).collect();
    let values = if header.contains("<f2") {
        data.as_chunks().0.iter().map(|&b| half::f16::from_le_bytes(b).to_f32()).collect()
    } else {
        assert!(header.contains("<f4"), "{header}");
        data.as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect()
    };
    (shape, values)
}
