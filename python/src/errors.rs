//! Conversion of library errors to the exception classes of `crai_batch.errors`.

use crai_batch::schema::redaction::redact_text;
use crai_batch::{Error, ErrorKind};
use pyo3::prelude::*;

/// Returns the exception for `error`, with URLs redacted.
pub fn convert_error(error: Error) -> PyErr {
    let class_name = match error.kind() {
        ErrorKind::Skipped(_) => "UnsupportedMapError",
        ErrorKind::NotFound => "NotFoundError",
        ErrorKind::Fetch | ErrorKind::HostUnavailable | ErrorKind::Cache => "FetchError",
        ErrorKind::InvalidMap => "InvalidMapError",
        ErrorKind::InvalidStructure | ErrorKind::MissingStructure => "InvalidStructureError",
        ErrorKind::InvalidManifest => "InvalidManifestError",
        ErrorKind::InvalidModel => "InvalidModelError",
        ErrorKind::InvalidArgument => "InvalidArgumentError",
        ErrorKind::InvalidStore | ErrorKind::ConfigConflict | ErrorKind::ForeignFile => "ResultsError",
        ErrorKind::Device => "DeviceError",
        _ => "CraiError",
    };
    Python::attach(|py| {
        let message = redact_text(&error.to_string());
        let exception = py.import("crai_batch.errors").and_then(|module| module.call_method1(class_name, (message,)));
        exception.map_or_else(|import_error| import_error, PyErr::from_value)
    })
}
