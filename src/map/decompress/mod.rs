//! Compression detection and incremental decompression.

mod gzip;

use gzip::GzipDecoder;

use crate::error::{Error, Result, format_error};

/// The number of leading bytes that identify the compression format.
pub(super) const MAGIC_BYTES: usize = 4;
/// The size of bzip2's tables for its largest blocks, and of its output buffer. gzip needs less on one thread.
pub(super) const WORKING_BYTES: u64 = 4 << 20;
/// The additional memory for each thread, if there are several.
pub(super) const BYTES_PER_THREAD: u64 = gzip::BYTES_PER_THREAD as u64;
/// The input size that gives one thread a step's work.
pub(super) const INPUT_BYTES_PER_THREAD: usize = gzip::TARGET_SEGMENT_BYTES;
const BZIP2_OUTPUT_BYTES: usize = 1 << 17;

/// Receives consecutive slices of decompressed data.
type OutputConsumer<'a> = &'a mut (dyn FnMut(&[&[u8]]) -> Result<()> + Send);

/// An incremental decompressor for gzip, bzip2 or uncompressed data.
///
/// Its methods pass consecutive slices of the output to `consume`. The output and the errors do not depend on
/// `thread_count`, which must be at least 1, or on how the input is divided.
pub struct Decompressor(Codec);

enum Codec {
    Uncompressed,
    Gzip(Box<GzipDecoder>),
    /// The decoder and its output buffer.
    Bzip2(bzip2::Decompress, Vec<u8>),
    /// A bzip2 member ended with a valid checksum, and another may follow.
    Bzip2MemberEnd,
    /// Data after the last bzip2 member, which the `bzip2` program also ignores.
    Bzip2Padding,
}

impl Codec {
    fn create_bzip2() -> Codec {
        Codec::Bzip2(bzip2::Decompress::new(false), Vec::with_capacity(BZIP2_OUTPUT_BYTES))
    }
}

impl Decompressor {
    /// Creates the decompressor for a file that starts with `bytes`.
    pub fn from_magic(bytes: &[u8]) -> Decompressor {
        Decompressor(match bytes {
            [0x1f, 0x8b, 8, ..] => Codec::Gzip(Box::new(GzipDecoder::new())),
            [b'B', b'Z', b'h', b'1'..=b'9', ..] => Codec::create_bzip2(),
            _ => Codec::Uncompressed,
        })
    }

    pub(super) fn has_checksum(&self) -> bool {
        !matches!(self.0, Codec::Uncompressed)
    }

    /// Returns whether the input so far is a complete file.
    pub fn is_complete(&self) -> bool {
        match &self.0 {
            Codec::Gzip(decoder) => decoder.is_complete(),
            codec => !matches!(codec, Codec::Bzip2(..)),
        }
    }

    /// Decompresses all of `input` on up to `thread_count` threads of the current pool. On several threads, the last
    /// output is retained until the next call or [`Decompressor::flush`].
    pub fn decompress(&mut self, mut input: &[u8], thread_count: usize, consume: OutputConsumer) -> Result<()> {
        while self.decompress_step(&mut input, thread_count, consume)? {}
        Ok(())
    }

    /// Delivers the retained output, and verifies its checksums.
    pub fn flush(&mut self, consume: OutputConsumer) -> Result<()> {
        match &mut self.0 {
            Codec::Gzip(decoder) => decoder.flush(consume),
            _ => Ok(()),
        }
    }

    /// Advances `input` by a bounded amount of output. Returns false once more input is required.
    pub(super) fn decompress_step(
        &mut self,
        input: &mut &[u8],
        thread_count: usize,
        consume: OutputConsumer,
    ) -> Result<bool> {
        match &mut self.0 {
            Codec::Uncompressed => {
                let (output, rest) = input.split_at(input.len().min(thread_count * INPUT_BYTES_PER_THREAD));
                consume(&[output])?;
                *input = rest;
            }
            Codec::Gzip(decoder) => return decoder.decompress_step(input, thread_count, consume),
            Codec::Bzip2(decoder, output) => {
                let start = decoder.total_in();
                output.clear();
                let status = decoder.decompress_vec(input, output);
                *input = &input[(decoder.total_in() - start) as usize..];
                consume(&[output])?;
                match status.map_err(|_| create_corruption_error("bzip2", "invalid data or CRC"))? {
                    bzip2::Status::StreamEnd => self.0 = Codec::Bzip2MemberEnd,
                    _ if output.len() == output.capacity() => return Ok(true),
                    _ => {}
                }
            }
            Codec::Bzip2MemberEnd => match input.first() {
                Some(b'B') => self.0 = Codec::create_bzip2(),
                Some(_) => self.0 = Codec::Bzip2Padding,
                None => {}
            },
            Codec::Bzip2Padding => *input = &[],
        }
        Ok(!input.is_empty())
    }
}

fn create_corruption_error(format: &str, cause: &str) -> Error {
    format_error!(InvalidMap, "corrupt {format} data: {cause}; fetch or copy the file again")
}
