//! The tables of a results directory, exported through the Arrow C stream interface.

use std::path::PathBuf;

use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use arrow_array::{RecordBatch, RecordBatchIterator};
use crai_batch::{ResultStore, TABLE_NAMES};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::errors::convert_error;

/// A snapshot of one table. pandas, polars, pyarrow and DuckDB read it without a copy.
#[pyclass(frozen, module = "crai_batch")]
pub struct Table {
    /// There is at least one batch, which may be empty.
    batches: Vec<RecordBatch>,
}

#[pymethods]
impl Table {
    /// The protocol allows a producer to ignore `requested_schema`.
    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        drop(requested_schema);
        let reader = RecordBatchIterator::new(self.batches.clone().into_iter().map(Ok), self.batches[0].schema());
        PyCapsule::new_with_value(py, FFI_ArrowArrayStream::new(Box::new(reader)), c"arrow_array_stream")
    }

    fn __len__(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }

    fn __repr__(&self) -> String {
        format!("<Table of {} rows and {} columns>", self.__len__(), self.batches[0].num_columns())
    }
}

/// Returns the names of the tables, and fails unless `directory` holds results.
#[pyfunction]
pub fn list_table_names(py: Python<'_>, directory: PathBuf) -> PyResult<Vec<&'static str>> {
    py.detach(|| ResultStore::open_existing(&directory)).map_err(convert_error)?;
    Ok(TABLE_NAMES.to_vec())
}

/// Reads the table `name` of the results in `directory`.
#[pyfunction]
pub fn read_table(py: Python<'_>, directory: PathBuf, name: &str) -> PyResult<Table> {
    crate::logging::install_logger();
    let batches = py.detach(|| ResultStore::open_existing(&directory)?.read_record_batches(name));
    Ok(Table { batches: batches.map_err(convert_error)? })
}
