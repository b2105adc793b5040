//! Forwards the library's warnings to the Python logger `crai_batch`.

use crai_batch::schema::redaction::redact_text;
use pyo3::prelude::*;

struct PythonLogger;

/// Installs the logger. Later calls have no effect.
pub fn install_logger() {
    if log::set_logger(&PythonLogger).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}

impl log::Log for PythonLogger {
    /// Records of dependencies are dropped, because they may contain unredacted URLs.
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("crai_batch")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            let message = redact_text(&record.args().to_string());
            Python::try_attach(|py| {
                let logger = py.import("logging").and_then(|module| module.call_method1("getLogger", ("crai_batch",)));
                if let Err(error) = logger.and_then(|logger| logger.call_method1("warning", (message,))) {
                    error.write_unraisable(py, None);
                }
            });
        }
    }

    fn flush(&self) {}
}
