//! Batch screening with a progress callback and cancellation by Ctrl-C.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use crai_batch::{
    CancellationToken, Count, Inputs, Model, Result, RunEvent, RunInputs, RunObserver, RunRequest, RunSummary,
    parse_rows,
};
use pyo3::prelude::*;

use crate::errors::convert_error;
use crate::paths::UserPath;

/// The inputs of a run: command-line arguments, or the column names and rows of a manifest.
#[derive(FromPyObject)]
pub enum InputArgument {
    Arguments(Vec<String>),
    Table(Vec<String>, Vec<Vec<String>>),
}

/// The keyword arguments of `crai_batch.run`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct RunOptions {
    model: Option<UserPath>,
    count: Option<String>,
    threshold: Option<f32>,
    rescreen: bool,
    device: String,
    thread_count: Option<usize>,
    memory_bytes: Option<u64>,
    cache_directory: Option<UserPath>,
    emdb_url: Option<String>,
}

/// The fields of `crai_batch.RunSummary`.
#[derive(IntoPyObject)]
pub struct SummaryFields {
    ok_count: usize,
    failed_count: usize,
    skipped_count: usize,
    unchanged_count: usize,
    positive_count: usize,
    fv_count: usize,
    vhh_count: usize,
    custom_count: usize,
}

/// Passes progress to Python, and cancels the run when the callback or a signal handler raises an exception.
struct PythonObserver {
    callback: Py<PyAny>,
    token: CancellationToken,
    exception: OnceCell<PyErr>,
}

impl RunObserver for PythonObserver {
    fn handle_event(&self, event: RunEvent<'_>) {
        let result = Python::attach(|py| match event {
            RunEvent::Started { entry_count } => self.callback.call1(py, (entry_count, 0)).map(drop),
            RunEvent::EntryFinished { .. } | RunEvent::EntryUnchanged { .. } => {
                self.callback.call1(py, (0, 1)).map(drop)
            }
            _ => py.check_signals(),
        });
        if let Err(exception) = result {
            self.token.cancel();
            self.exception.get_or_init(|| exception);
        }
    }
}

fn create_request(inputs: InputArgument, output_directory: PathBuf, options: RunOptions) -> Result<RunRequest> {
    let inputs = match inputs {
        InputArgument::Arguments(arguments) => RunInputs::from_arguments(&arguments)?,
        InputArgument::Table(columns, rows) => {
            RunInputs::Entries(Inputs { entries: parse_rows(&columns, rows, Path::new(""))?, ..Inputs::default() })
        }
    };
    let mut request = RunRequest::new(inputs, output_directory);
    request.model = options.model.map(|path| Model::load(&path.0)).transpose()?;
    request.settings.count = options.count.as_deref().map(str::parse::<Count>).transpose()?;
    request.settings.threshold = options.threshold;
    request.rescreen = options.rescreen;
    request.device = options.device.parse()?;
    request.thread_count = options.thread_count;
    request.memory_bytes = options.memory_bytes;
    request.archive.cache_directory = options.cache_directory.map(|path| path.0);
    if let Some(url) = options.emdb_url {
        request.archive.emdb_root = url.parse()?;
    }
    Ok(request)
}

/// Screens `inputs`. `callback(added_count, finished_count)` receives increments of the total and of the progress.
#[pyfunction]
pub fn run_pipeline(
    py: Python<'_>,
    inputs: InputArgument,
    output_directory: UserPath,
    options: RunOptions,
    callback: Py<PyAny>,
) -> PyResult<SummaryFields> {
    crate::logging::install_logger();
    let summary: RunSummary = py.detach(|| {
        let observer = PythonObserver { callback, token: CancellationToken::new(), exception: OnceCell::new() };
        let result = create_request(inputs, output_directory.0, options)
            .and_then(|request| crai_batch::run_pipeline(request, &observer, &observer.token));
        observer.exception.into_inner().map_or_else(|| result.map_err(convert_error), Err)
    })?;
    Ok(SummaryFields {
        ok_count: summary.ok_count,
        failed_count: summary.failed_count,
        skipped_count: summary.get_skipped_count(),
        unchanged_count: summary.unchanged_count,
        positive_count: summary.positive_entry_count,
        fv_count: summary.detections.fv,
        vhh_count: summary.detections.vhh,
        custom_count: summary.detections.custom,
    })
}
