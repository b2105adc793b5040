//! Standard output, standard error and the logger. A closed pipe is not an error.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::sync::Mutex;

use indicatif::{HumanCount, ProgressBar};
use log::{Level, LevelFilter};

use crate::schema::redaction::redact_text;

/// The progress bar that is hidden while a line is written.
static PROGRESS_BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// Writes `line` to standard error, with its URLs redacted.
pub fn log_line(line: impl Display) {
    let text = redact_text(&format!("{line}\n"));
    let write_line = || io::stderr().write_all(text.as_bytes()).ok();
    let progress_bar = PROGRESS_BAR.lock().unwrap().clone();
    match progress_bar {
        Some(progress_bar) => progress_bar.suspend(write_line),
        None => write_line(),
    };
}

/// Writes a command's result to standard output.
pub fn print_result(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

/// Formats a count with its noun: "1 entry", "65,000 entries".
pub fn format_count(count: usize, singular: &str, plural: &str) -> String {
    format!("{} {}", HumanCount(count as u64), if count == 1 { singular } else { plural })
}

/// Registers the progress bar that shares standard error with log lines.
pub fn set_progress_bar(progress_bar: Option<ProgressBar>) {
    *PROGRESS_BAR.lock().unwrap() = progress_bar;
}

/// Sends this crate's log records of `max_level` and above to standard error.
pub fn install_logger(max_level: LevelFilter) {
    log::set_logger(&StderrLogger).ok();
    log::set_max_level(max_level);
}

struct StderrLogger;

impl log::Log for StderrLogger {
    /// Records of dependencies are dropped, because they may contain unredacted URLs.
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with(env!("CARGO_CRATE_NAME"))
    }

    fn log(&self, record: &log::Record) {
        let prefix = match record.level() {
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            Level::Info => "",
            Level::Debug | Level::Trace => "debug: ",
        };
        if self.enabled(record.metadata()) {
            log_line(format_args!("{prefix}{}", record.args()));
        }
    }

    fn flush(&self) {}
}
