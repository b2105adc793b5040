//! The observer of `run` and `sweep`: a progress bar on a terminal, and one line a minute in a log file.

use std::cell::{Cell, RefCell};
use std::path::Path;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressState, ProgressStyle};

use super::console::{format_count, set_progress_bar};
use super::summary::{SummaryPrinter, format_antibodies};
use crate::detect::{FitMode, Suppression};
use crate::pipeline::{RunEvent, RunObserver, Settings, SweepCounts};

const LOG_LINE_INTERVAL: Duration = Duration::from_secs(60);

pub struct TerminalObserver<'a> {
    output_directory: &'a Path,
    progress_bar: ProgressBar,
    last_log_line: Cell<Instant>,
    printer: RefCell<SummaryPrinter<'a>>,
}

impl<'a> TerminalObserver<'a> {
    pub fn new(output_directory: &'a Path) -> TerminalObserver<'a> {
        let progress_bar =
            if log::log_enabled!(log::Level::Info) { ProgressBar::new(0) } else { ProgressBar::hidden() };
        let write_rate = |state: &ProgressState, output: &mut dyn std::fmt::Write| {
            output.write_str(&format_rate_and_eta(state.pos(), state.len().unwrap_or(0), state.elapsed())).ok();
        };
        let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len}  {rate}  {msg}");
        progress_bar.set_style(style.expect("the template is valid").with_key("rate", write_rate));
        let printer = RefCell::new(SummaryPrinter::new(output_directory));
        TerminalObserver { output_directory, progress_bar, last_log_line: Cell::new(Instant::now()), printer }
    }

    /// Removes the progress bar, and returns the printer of the closing summary.
    pub fn finish(self) -> SummaryPrinter<'a> {
        set_progress_bar(None);
        self.progress_bar.finish_and_clear();
        self.printer.into_inner()
    }

    fn redraw(&self) {
        let bar = &self.progress_bar;
        bar.tick();
        if bar.is_hidden() && self.last_log_line.get().elapsed() >= LOG_LINE_INTERVAL {
            self.last_log_line.set(Instant::now());
            let (finished_count, total_count) = (bar.position(), bar.length().unwrap_or(0));
            let rate = format_rate_and_eta(finished_count, total_count, bar.elapsed());
            log::info!("{finished_count}/{total_count}  {rate}  {}", bar.message());
        }
    }
}

impl RunObserver for TerminalObserver<'_> {
    fn handle_event(&self, event: RunEvent<'_>) {
        let bar = &self.progress_bar;
        match event {
            RunEvent::SettingsInherited(settings) => {
                log::info!("Using the settings of {}: {}", self.output_directory.display(), format_as_flags(settings))
            }
            RunEvent::SweepPlanned(counts) => log::info!("{}", format_sweep_counts(counts)),
            RunEvent::Started { entry_count } => {
                bar.reset_elapsed();
                bar.set_length(entry_count as u64);
                set_progress_bar(Some(bar.clone()));
            }
            RunEvent::EntryFinished { row, script_path, summary, .. } => {
                self.printer.borrow_mut().add_row(row, script_path, summary);
                bar.set_message(format!("{}, {} failed", format_antibodies(summary.detections), summary.failed_count));
                bar.inc(1);
            }
            // Counting it as finished would distort the rate.
            RunEvent::EntryUnchanged { .. } => bar.dec_length(1),
            RunEvent::Tick => self.redraw(),
        }
    }
}

fn format_as_flags(settings: &Settings) -> String {
    let flags = [
        settings.count.map(|count| format!("--count {}", String::from(count))),
        settings.threshold.map(|threshold| format!("--threshold {threshold}")),
        (settings.fit == FitMode::Off).then(|| "--no-fit".into()),
        (settings.suppression == Suppression::Plain).then(|| "--suppression plain".into()),
        settings.min_level.map(|level| format!("--min-level {level}")),
        settings.crop_to_structure.then(|| "--crop-to-structure".into()),
    ];
    flags.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn format_sweep_counts(counts: &SweepCounts) -> String {
    let SweepCounts { listed_count, due_count, deferred_count, retry_exhausted_count, .. } = *counts;
    let mut parts = vec![format!("{due_count} due")];
    parts.extend((deferred_count > 0).then(|| format!("{deferred_count} deferred")));
    parts.extend((retry_exhausted_count > 0).then(|| format!("{retry_exhausted_count} past --max-attempts")));
    format!("EMDB lists {}: {}.", format_count(listed_count, "entry", "entries"), parts.join(", "))
}

/// Uses the mean rate since the start, because map sizes vary too much for a recent rate to be useful.
fn format_rate_and_eta(finished_count: u64, total_count: u64, elapsed: Duration) -> String {
    if finished_count == 0 {
        return format!("{} so far", HumanDuration(elapsed));
    }
    let seconds_per_map = elapsed.as_secs_f64() / finished_count as f64;
    let rate = match seconds_per_map {
        ..1.0 => format!("{:.1} maps/s", 1.0 / seconds_per_map),
        _ => format!("{seconds_per_map:.1} s/map"),
    };
    let remaining = Duration::from_secs_f64(seconds_per_map * total_count.saturating_sub(finished_count) as f64);
    format!("{rate}, {} left", HumanDuration(remaining))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rate_and_eta_follow_from_mean_time_per_map() {
        assert_eq!(format_rate_and_eta(100, 1300, Duration::from_secs(25)), "4.0 maps/s, 5 minutes left");
        assert_eq!(format_rate_and_eta(2, 4, Duration::from_secs(30)), "15.0 s/map, 30 seconds left");
    }
}
