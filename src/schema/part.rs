//! A part: one Parquet file of a table.

use std::fs::{self, File};
use std::path::Path;

use bytes::Bytes;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::basic::{Compression, ZstdLevel};
use parquet::errors::ParquetError;
use parquet::file::metadata::{KeyValue, ParquetMetaData};
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use super::codec::{Columns, decode_rows, encode_rows, list_column_names};
use crate::error::{Classify, Context, ErrorKind, Result, ensure};
use crate::fs::ignore_not_found;

/// The version of a results directory's layout and of its tables' columns.
pub const FORMAT: u32 = 2;
const FORMAT_KEY: &str = "crai_batch.format";
const VERSION_KEY: &str = "crai_batch.version";
const SETTINGS_KEY: &str = "crai_batch.settings";

/// The content of a part.
pub struct Part<T> {
    /// The rows, in stored order.
    pub rows: Vec<T>,
    /// The settings that produced the rows, as JSON.
    pub settings: String,
    /// The format in which the part was written.
    pub format: u32,
}

/// Encodes `rows` as a Parquet file, with `settings` in its metadata.
pub fn encode_part<T: Columns>(rows: &[T], settings: &str) -> Result<Vec<u8>> {
    let batch = encode_rows(rows)?;
    let metadata =
        [(FORMAT_KEY, &*FORMAT.to_string()), (VERSION_KEY, env!("CARGO_PKG_VERSION")), (SETTINGS_KEY, settings)]
            .map(|(key, value)| KeyValue::new(key.to_owned(), value.to_owned()));
    let properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_key_value_metadata(Some(metadata.into()))
        .build();
    let options = ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
    let write_batch = || -> Result<Vec<u8>, ParquetError> {
        let mut writer = ArrowWriter::try_new_with_options(Vec::new(), batch.schema(), options)?;
        writer.write(&batch)?;
        writer.into_inner()
    };
    write_batch().or_kind(ErrorKind::Internal, || "cannot encode a Parquet file")
}

/// Reads the columns of `T` from the part at `path`. A missing file has no rows.
pub fn read_part<T: Columns>(path: &Path) -> Result<Part<T>> {
    let bytes = ignore_not_found(fs::read(path)).with_context(|| format!("cannot read {}", path.display()))?;
    let Some(bytes) = bytes else { return Ok(Part { rows: Vec::new(), settings: String::new(), format: FORMAT }) };
    let describe_error = || format!("{} is corrupt; restore it, or delete it and run again", path.display());
    let kind = ErrorKind::InvalidStore;
    let builder = ParquetRecordBatchReaderBuilder::try_new(Bytes::from(bytes)).or_kind(kind, describe_error)?;
    let format = get_metadata_value(builder.metadata(), FORMAT_KEY).and_then(|text| text.parse().ok());
    let format = format.or_kind(kind, describe_error)?;
    check_format(format, path)?;
    let settings = get_metadata_value(builder.metadata(), SETTINGS_KEY).or_kind(kind, describe_error)?.to_owned();

    let indices = list_column_names::<T>().into_iter().filter_map(|name| builder.schema().index_of(name).ok());
    let projection = ProjectionMask::roots(builder.parquet_schema(), indices);
    let mut rows = Vec::new();
    for batch in builder.with_projection(projection).build().or_kind(kind, describe_error)? {
        rows.append(&mut decode_rows(&batch.or_kind(kind, describe_error)?).with_context(describe_error)?);
    }
    Ok(Part { rows, settings, format })
}

/// Returns the column names of the part at `path`, or `None` if the file is missing.
///
/// Fails with `ErrorKind::ForeignFile` if another program wrote or rewrote the file.
pub fn read_column_names(path: &Path) -> Result<Option<Vec<String>>> {
    let file = ignore_not_found(File::open(path)).with_context(|| format!("cannot read {}", path.display()))?;
    let Some(file) = file else { return Ok(None) };
    // pyarrow copies the key-value metadata of a file that it rewrites, but not the name of the writer.
    let is_owned = |metadata: &ParquetMetaData| {
        get_metadata_value(metadata, FORMAT_KEY).is_some()
            && metadata.file_metadata().created_by().is_some_and(|writer| writer.starts_with("parquet-rs"))
    };
    let builder = ParquetRecordBatchReaderBuilder::try_new(file).ok().filter(|builder| is_owned(builder.metadata()));
    let builder = builder.or_kind(ErrorKind::ForeignFile, || {
        format!("cannot replace {}: crai-batch did not write it, or it was modified since", path.display())
    })?;
    Ok(Some(builder.schema().fields().iter().map(|field| field.name().clone()).collect()))
}

/// Fails if `format`, which the file at `path` declares, is later than [`FORMAT`].
pub fn check_format(format: u32, path: &Path) -> Result<()> {
    ensure!(
        format <= FORMAT,
        InvalidStore,
        "{} was written by a later crai-batch (format {format}; this one reads up to {FORMAT}); upgrade to use it",
        path.display()
    );
    Ok(())
}

fn get_metadata_value<'a>(metadata: &'a ParquetMetaData, key: &str) -> Option<&'a str> {
    metadata.file_metadata().key_value_metadata()?.iter().find(|pair| pair.key == key)?.value.as_deref()
}
