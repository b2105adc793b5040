//! Path arguments.

use std::path::PathBuf;

use pyo3::prelude::*;

/// A path in which `~` is expanded, as pandas does, because no shell has done so.
#[derive(FromPyObject)]
pub struct UserPath(#[pyo3(from_py_with = expand_home_directory)] pub PathBuf);

fn expand_home_directory(path: &Bound<'_, PyAny>) -> PyResult<PathBuf> {
    path.py().import("os.path")?.call_method1("expanduser", (path,))?.extract()
}
