//! Line-by-line reading of a plain or gzipped text file, and parsing of its numbers.

use std::io::{self, BufRead, BufReader, Read, Take};

use flate2::bufread::MultiGzDecoder;

use crate::error::{Classify, Error, ErrorKind, Result, ensure};
use crate::structure::limits::COMPRESSION_RATIO;

pub(super) const BUFFER_BYTES: usize = 1 << 16;
/// Stops a large binary file, such as a map, from being read into memory as one line.
const MAX_LINE_BYTES: u64 = 1 << 22;
/// The compression ratio is checked only after this much output.
const UNCHECKED_OUTPUT_BYTES: u64 = 32 << 20;

pub(super) struct LineReader<'a> {
    source: Box<dyn BufRead + 'a>,
    line: Vec<u8>,
    /// The number of the current line, from 1.
    pub line_number: usize,
    /// Whether the next call returns the current line again.
    is_peeked: bool,
}

impl<'a> LineReader<'a> {
    pub fn new(mut source: impl BufRead + 'a) -> Result<LineReader<'a>> {
        let is_gzip = source.fill_buf().map_err(convert_read_error)?.starts_with(&[0x1f, 0x8b]);
        let source: Box<dyn BufRead> = if is_gzip {
            let decoder = BoundedGzipReader { decoder: MultiGzDecoder::new(source.take(u64::MAX)), output_bytes: 0 };
            Box::new(BufReader::with_capacity(BUFFER_BYTES, decoder))
        } else {
            Box::new(source)
        };
        Ok(LineReader { source, line: Vec::new(), line_number: 0, is_peeked: false })
    }

    /// Returns the next line, without a byte order mark or trailing whitespace.
    pub fn read_line(&mut self) -> Result<Option<&[u8]>> {
        if !std::mem::take(&mut self.is_peeked) {
            self.line.clear();
            let mut source = self.source.by_ref().take(MAX_LINE_BYTES);
            let length = source.read_until(b'\n', &mut self.line).map_err(convert_read_error)?;
            ensure!(
                (length as u64) < MAX_LINE_BYTES,
                InvalidStructure,
                "a line exceeds {MAX_LINE_BYTES} bytes, so the file is not text; expected PDB or mmCIF"
            );
            if length == 0 {
                return Ok(None);
            }
            self.line_number += 1;
        }
        let line = self.line.trim_ascii_end();
        Ok(Some(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line)))
    }

    /// Skips blank lines and comments, and returns whether the next line starts a CIF block or loop.
    pub fn is_cif(&mut self) -> Result<bool> {
        while let Some(line) = self.read_line()? {
            let line = line.trim_ascii();
            if !line.is_empty() && !line.starts_with(b"#") {
                let keyword = line[..line.len().min(5)].to_ascii_lowercase();
                self.is_peeked = true;
                return Ok(keyword == b"data_" || keyword == b"loop_");
            }
        }
        Ok(false)
    }

    /// Reads to the end of the file, which verifies the length and CRC of gzip data.
    pub fn verify_checksum(&mut self) -> Result<()> {
        io::copy(&mut self.source, &mut io::sink()).map(drop).map_err(convert_read_error)
    }
}

fn convert_read_error(error: io::Error) -> Error {
    let kind = if error.raw_os_error().is_some() { ErrorKind::Fetch } else { ErrorKind::InvalidStructure };
    error.downcast::<Error>().unwrap_or_else(|error| Error::new(kind, error))
}

/// Fails on a decompression bomb, so that the time to read a file is proportional to its size.
struct BoundedGzipReader<R> {
    /// The `Take` counts the compressed bytes.
    decoder: MultiGzDecoder<Take<R>>,
    output_bytes: u64,
}

impl<R: BufRead> Read for BoundedGzipReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.decoder.read(buffer)?;
        self.output_bytes += length as u64;
        if self.output_bytes > UNCHECKED_OUTPUT_BYTES {
            let input_bytes = u64::MAX - self.decoder.get_ref().limit();
            COMPRESSION_RATIO.check((self.output_bytes / input_bytes) as usize).map_err(io::Error::other)?;
        }
        Ok(length)
    }
}

pub(super) fn parse_number<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
    std::str::from_utf8(text).ok()?.parse().ok()
}

pub(super) fn parse_coordinate(text: &[u8]) -> Result<f32> {
    parse_number(text).or_kind(ErrorKind::InvalidStructure, || {
        let excerpt = String::from_utf8_lossy(&text[..text.len().min(40)]);
        format!("invalid coordinate {excerpt:?}: expected a floating-point number")
    })
}
