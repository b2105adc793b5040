//! A push decoder from the bytes of a map file to its resampled grids.

use super::body::{BodyDecoder, MAX_PADDING_BYTES};
use super::decompress::{self, Decompressor, MAGIC_BYTES};
use super::error::{MissingExtendedHeader, UnsupportedMap};
use super::format::MapFormat;
use super::grid::Grid;
use super::header::{HEADER_BYTES, MapHeader, describe_unknown_format, get_max_body_bytes};
use super::options::{ExtendedHeader, MapOptions};
use super::resample;
use crate::error::{Result, ensure};

/// The header and the resampled grids of a map.
#[derive(Clone, Debug)]
pub struct ResampledMap {
    /// The geometry of the file.
    pub header: MapHeader,
    /// The low-pass filtered grid.
    pub lanczos: Grid,
    /// The unfiltered grid, if [`MapOptions::grids`] requested it.
    pub trilinear: Option<Grid>,
}

/// Calls `read`, and calls it again with [`ExtendedHeader::Absent`] if the declared extended header is missing.
///
/// Some old EMDB entries have this defect. In a compressed file it is detectable only at the end.
pub fn read_with_extended_header_retry<T>(
    options: MapOptions,
    mut read: impl FnMut(MapOptions) -> Result<T>,
) -> Result<T> {
    match read(options) {
        Err(error) if error.is::<MissingExtendedHeader>() => {
            read(MapOptions { extended_header: ExtendedHeader::Absent, ..options })
        }
        result => result,
    }
}

impl MapHeader {
    /// Returns the size of the resampled grids, in bytes.
    pub fn get_grid_bytes(&self) -> u64 {
        let count_voxels = |&kernel| self.compute_taps(kernel).iter().map(|taps| taps.len() as u64).product::<u64>();
        4 * self.kernels.iter().map(count_voxels).sum::<u64>()
    }

    /// Returns an estimate of the working memory of a [`MapStream`] on one thread, in bytes, excluding its grids.
    pub fn estimate_stream_bytes(&self) -> u64 {
        decompress::WORKING_BYTES + self.estimate_section_bytes(1)
    }

    /// Returns an upper bound on the additional working memory on `thread_count` threads, in bytes.
    pub fn estimate_parallel_bytes(&self, thread_count: usize) -> u64 {
        thread_count as u64 * decompress::BYTES_PER_THREAD + self.estimate_section_bytes(thread_count)
            - self.estimate_section_bytes(1)
    }

    fn estimate_section_bytes(&self, thread_count: usize) -> u64 {
        let [columns, rows, _] = self.get_file_dimensions();
        let batch_size = self.get_batch_size(thread_count);
        let buffer_count = 1 + if thread_count == 1 { 1 } else { batch_size };
        let estimate_resampler_bytes = |&kernel| resample::estimate_working_bytes(self, kernel, batch_size);
        4 * (buffer_count * columns * rows) as u64 + self.kernels.iter().map(estimate_resampler_bytes).sum::<u64>()
    }
}

/// Decompresses, decodes and resamples a map incrementally.
///
/// Push chunks until [`MapStream::header`] returns a header, reserve the memory, call [`MapStream::begin_body`], push the
/// remaining chunks and call [`MapStream::finish`]. Parallel work runs on the caller's rayon pool. Errors do not name the
/// file, and the stream must be dropped after one.
pub struct MapStream {
    format: MapFormat,
    options: MapOptions,
    /// Input that was pushed before the body decoder existed.
    pending_input: Vec<u8>,
    decompressor: Option<Decompressor>,
    /// The output from before the body decoder existed, which starts with the header.
    pending_output: Vec<u8>,
    state: StreamState,
    /// `None` selects all threads of the current pool.
    thread_count: Option<usize>,
}

enum StreamState {
    ReadingHeader,
    /// The header is parsed, and nothing is allocated for the body yet.
    HeaderParsed(MapHeader),
    ReadingBody(Box<BodyDecoder>),
    /// The header of a compressed file gives a reason to skip it. Corruption can produce any such reason, so the rest
    /// of the file is decompressed and discarded to verify its checksum.
    VerifyingSkip {
        reason: UnsupportedMap,
        remaining_bytes: u64,
    },
}

impl StreamState {
    /// Consumes the next `slices` of the decompressed data after the header.
    fn push_body(&mut self, slices: &[&[u8]], thread_count: usize) -> Result<()> {
        match self {
            StreamState::ReadingBody(body) => body.push(slices, thread_count),
            StreamState::VerifyingSkip { remaining_bytes, .. } => {
                *remaining_bytes = remaining_bytes.saturating_sub(slices.iter().map(|slice| slice.len() as u64).sum());
                ensure!(*remaining_bytes > 0, InvalidMap, "corrupt header: the file is far larger than it declares");
                Ok(())
            }
            StreamState::ReadingHeader | StreamState::HeaderParsed(_) => unreachable!("the body has not begun"),
        }
    }
}

impl MapStream {
    /// Creates a stream for a file with the header convention `format`.
    pub fn new(format: MapFormat, options: MapOptions) -> MapStream {
        MapStream {
            format,
            options,
            pending_input: Vec::new(),
            decompressor: None,
            pending_output: Vec::new(),
            state: StreamState::ReadingHeader,
            thread_count: None,
        }
    }

    /// Sets the number of threads among which later chunks are divided. The default is all those of the pool.
    pub(super) fn set_thread_count(&mut self, thread_count: usize) {
        self.thread_count = Some(thread_count);
    }

    fn get_thread_count(&self) -> usize {
        self.thread_count.unwrap_or_else(rayon::current_num_threads)
    }

    /// Returns the header, once it is parsed and describes a map that can be screened.
    pub fn header(&self) -> Option<&MapHeader> {
        match &self.state {
            StreamState::HeaderParsed(header) => Some(header),
            StreamState::ReadingBody(body) => Some(&body.header),
            StreamState::ReadingHeader | StreamState::VerifyingSkip { .. } => None,
        }
    }

    /// Consumes the next `chunk` of the file. Using all threads takes about 1 MiB for each of them.
    pub fn push(&mut self, chunk: &[u8]) -> Result<()> {
        let thread_count = self.get_thread_count();
        match (&mut self.state, &mut self.decompressor) {
            (StreamState::HeaderParsed(_), _) => {
                self.pending_input.extend_from_slice(chunk);
                Ok(())
            }
            (StreamState::ReadingHeader, _) | (_, None) => self.push_header_chunk(chunk),
            (state, Some(decompressor)) => {
                decompressor.decompress(chunk, thread_count, &mut |slices| state.push_body(slices, thread_count))
            }
        }
    }

    fn push_header_chunk(&mut self, chunk: &[u8]) -> Result<()> {
        self.pending_input.extend_from_slice(chunk);
        if self.decompressor.is_none() && self.pending_input.len() < MAGIC_BYTES {
            return Ok(());
        }
        let decompressor = self.decompressor.get_or_insert_with(|| Decompressor::from_magic(&self.pending_input));
        let (mut input, mut has_more_output) = (&self.pending_input[..], true);
        while has_more_output && self.pending_output.len() < HEADER_BYTES {
            has_more_output = decompressor.decompress_step(&mut input, 1, &mut |slices| {
                slices.iter().for_each(|slice| self.pending_output.extend_from_slice(slice));
                Ok(())
            })?;
        }
        self.pending_input.drain(..self.pending_input.len() - input.len());
        let Some(bytes) = self.pending_output.first_chunk() else { return Ok(()) };
        match MapHeader::parse(bytes, self.format, &self.options) {
            Ok(header) => {
                self.state = StreamState::HeaderParsed(header);
                Ok(())
            }
            Err(error) => {
                let reason = error.downcast_ref::<UnsupportedMap>().filter(|_| decompressor.has_checksum()).cloned();
                let reason = reason.ok_or(error)?;
                let remaining_bytes = get_max_body_bytes(bytes) + MAX_PADDING_BYTES;
                self.enter_body(StreamState::VerifyingSkip { reason, remaining_bytes })
            }
        }
    }

    /// Changes to `state`, and passes it the data that followed the header.
    fn enter_body(&mut self, state: StreamState) -> Result<()> {
        self.state = state;
        let (output, input) = (std::mem::take(&mut self.pending_output), std::mem::take(&mut self.pending_input));
        let thread_count = self.get_thread_count();
        self.state.push_body(&[&output[HEADER_BYTES..]], thread_count)?;
        self.push(&input)
    }

    /// Allows the stream to allocate, and decodes the input that followed the header. Further calls have no effect.
    pub fn begin_body(&mut self) -> Result<()> {
        ensure!(self.header().is_some(), Internal, "the body of a map was requested before its header was parsed");
        let StreamState::HeaderParsed(header) = &self.state else { return Ok(()) };
        self.enter_body(StreamState::ReadingBody(Box::new(BodyDecoder::new(header.clone()))))
    }

    /// Checks that the file is complete, and returns the grids.
    pub fn finish(mut self) -> Result<ResampledMap> {
        if self.header().is_some() {
            self.begin_body()?;
        }
        let thread_count = self.get_thread_count();
        if let Some(decompressor) = &mut self.decompressor {
            decompressor.flush(&mut |slices| self.state.push_body(slices, thread_count))?;
        }
        if let StreamState::ReadingBody(body) = &self.state {
            body.check_complete()?;
        }
        ensure!(
            self.decompressor.as_ref().is_none_or(Decompressor::is_complete),
            InvalidMap,
            "the file is truncated: its compressed data ends early; fetch or copy it again"
        );
        match self.state {
            StreamState::ReadingBody(body) => {
                let header = body.header.clone();
                let mut grids = body.finish(thread_count)?.into_iter();
                let lanczos = grids.next().expect("every stream produces the Lanczos grid");
                Ok(ResampledMap { header, lanczos, trilinear: grids.next() })
            }
            StreamState::VerifyingSkip { reason, .. } => Err(reason.into()),
            StreamState::ReadingHeader | StreamState::HeaderParsed(_) => {
                let prefix = if self.decompressor.is_some() { &self.pending_output } else { &self.pending_input };
                ensure!(!prefix.is_empty(), InvalidMap, "the file is empty");
                Err(describe_unknown_format(prefix))
            }
        }
    }
}
