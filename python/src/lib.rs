//! The native module of the `crai_batch` package. It only converts values and errors, and releases the GIL.

mod detection;
mod detector;
mod errors;
mod logging;
mod paths;
mod results;
mod run;

use std::ffi::OsString;
use std::process::ExitCode;

use crai_batch::runtime::allocator::HugePageAllocator;
use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: HugePageAllocator = HugePageAllocator;

/// Runs the command line, where `arguments` starts with the path of the program. Returns the exit status.
#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    let code = py.detach(|| crai_batch::cli::run_command(&arguments));
    // `ExitCode` has no accessor for its value.
    (0..=u8::MAX).find(|&status| ExitCode::from(status) == code).unwrap_or(1)
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::detection::{Detection, DetectionResult};
    #[pymodule_export]
    use super::detector::Detector;
    #[pymodule_export]
    use super::results::{Table, list_table_names, read_table};
    #[pymodule_export]
    use super::{run::run_pipeline, run_command};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
