//! A gzip decoder (RFC 1951 and 1952) optimised for data that is nearly all literals, as float maps are.
//!
//! Decompression is most of the cost of screening a map. General-purpose decoders are latency-bound on such data,
//! because each symbol's table lookup depends on the previous one. The `lanes` module removes that dependency, and the
//! `round` module divides a stream among threads. Every member's CRC is verified.

mod block;
mod buffers;
mod code;
mod finder;
mod inflater;
mod lanes;
mod round;
mod segment;

use buffers::{BitCursor, DecodeError};
use inflater::{Inflater, StopReason};
use rayon::prelude::*;
pub use round::TARGET_SEGMENT_BYTES;
use round::{MAX_SEGMENT_BYTES, RoundPlan};
use segment::Segment;

use super::{OutputConsumer, create_corruption_error};
use crate::error::Result;

/// The output size of a step on one thread, chosen to stay in cache.
const SEQUENTIAL_STEP_BYTES: usize = 1 << 18;
/// Keeps the bit positions of a step within `u32`.
const MAX_STEP_INPUT_BYTES: usize = 1 << 28;
/// The least input that is appended to the carry. It completes any block header.
const MIN_CARRY_EXTENSION_BYTES: usize = 1024;
/// After a round in which all speculation failed, this many steps for each thread are sequential.
const BACKOFF_STEPS_PER_THREAD: usize = 2;
/// An upper bound on the tables and lanes of an [`Inflater`].
const INFLATER_BYTES: usize = 1 << 20;
/// An upper bound on the memory for each thread: one segment is decoded while another is delivered.
pub const BYTES_PER_THREAD: usize = 2 * Segment::get_max_heap_bytes(MAX_SEGMENT_BYTES) + INFLATER_BYTES;

pub struct GzipDecoder {
    source: SegmentSource,
    /// The segments of the previous step, which are not yet verified and delivered.
    pending_segments: Vec<Segment>,
    checksum: MemberChecksum,
}

impl GzipDecoder {
    pub fn new() -> GzipDecoder {
        let source = SegmentSource { inflaters: vec![Inflater::new()], ..SegmentSource::default() };
        GzipDecoder { source, pending_segments: Vec::new(), checksum: MemberChecksum::default() }
    }

    /// Returns whether the input so far is a complete file.
    pub fn is_complete(&self) -> bool {
        self.source.inflaters[0].is_between_members() && self.source.carry.is_empty()
    }

    /// See [`super::Decompressor::decompress_step`].
    pub fn decompress_step(&mut self, input: &mut &[u8], thread_count: usize, consume: OutputConsumer) -> Result<bool> {
        let (segments, result) = if thread_count == 1 {
            self.flush(consume)?;
            self.source.decode_segments(input, thread_count)
        } else {
            // Each side occupies the threads that wait at the other's barriers.
            let (decoded, delivery_result) = rayon::join(
                || self.source.decode_segments(input, thread_count),
                || self.checksum.verify_and_deliver(&mut self.pending_segments, consume),
            );
            delivery_result?;
            decoded
        };
        self.source.free_segments.extend(std::mem::replace(&mut self.pending_segments, segments));
        // The output before an error is delivered first, so that the error is the same for any `thread_count`.
        if thread_count == 1 || result.is_err() {
            self.flush(consume)?;
        }
        let stop_reason = result.map_err(|cause| create_corruption_error("gzip", cause))?;
        Ok(stop_reason != StopReason::InputExhausted || !input.is_empty())
    }

    /// Delivers the output that the previous step retained.
    pub fn flush(&mut self, consume: OutputConsumer) -> Result<()> {
        self.checksum.verify_and_deliver(&mut self.pending_segments, consume)?;
        self.source.free_segments.append(&mut self.pending_segments);
        Ok(())
    }
}

/// Decodes the stream into consecutive segments.
#[derive(Default)]
struct SegmentSource {
    /// The first is at the current position of the stream.
    inflaters: Vec<Inflater>,
    /// The end of the previous input, which was too short to decode. All other input is decoded without a copy.
    carry: Vec<u8>,
    /// The number of consumed bits in the first byte of `carry`, or of the input if `carry` is empty.
    bit_offset: usize,
    /// The most recent output of the member.
    window: Vec<u8>,
    free_segments: Vec<Segment>,
    /// The output size of the previous step, divided by its input size.
    compression_ratio: f32,
    remaining_backoff_steps: usize,
}

impl SegmentSource {
    /// Returns at most `thread_count` segments, and why the last one stopped.
    fn decode_segments(
        &mut self,
        input: &mut &[u8],
        thread_count: usize,
    ) -> (Vec<Segment>, Result<StopReason, DecodeError>) {
        let mut segments = vec![self.free_segments.pop().unwrap_or_default()];
        segments[0]
            .reset(Some(&self.window), if thread_count == 1 { SEQUENTIAL_STEP_BYTES } else { MAX_SEGMENT_BYTES });
        if !self.carry.is_empty() {
            let result = self.decode_carry(input, &mut segments[0]);
            if result.is_err() || !self.carry.is_empty() {
                segments[0].resolve_next_window().clone_into(&mut self.window);
                return (segments, result);
            }
        }

        let mut cursor =
            BitCursor { input: &input[..input.len().min(MAX_STEP_INPUT_BYTES)], position: self.bit_offset };
        let plan = match self.remaining_backoff_steps {
            0 => RoundPlan::new(cursor.input.len(), self.compression_ratio, thread_count),
            _ => RoundPlan::SEQUENTIAL,
        };
        segments.resize_with(plan.segment_count, || self.free_segments.pop().unwrap_or_default());
        self.inflaters.resize_with(self.inflaters.len().max(plan.segment_count), Inflater::new);
        let (accepted_count, result) =
            round::decode_round(plan, &mut cursor, &mut self.inflaters, &mut segments, &mut self.window);
        self.free_segments.extend(segments.drain(accepted_count..));

        self.remaining_backoff_steps = if accepted_count == 1 && plan.segment_count > 1 {
            BACKOFF_STEPS_PER_THREAD * thread_count
        } else {
            self.remaining_backoff_steps.saturating_sub(1)
        };
        let mut consumed_bytes = cursor.position / 8;
        let output_bytes: usize = segments.iter().map(Segment::get_output_length).sum();
        self.compression_ratio = output_bytes as f32 / consumed_bytes.max(1) as f32;
        if result == Ok(StopReason::InputExhausted) {
            self.carry.extend_from_slice(&cursor.input[consumed_bytes..]);
            consumed_bytes = cursor.input.len();
        }
        (*input, self.bit_offset) = (&input[consumed_bytes..], cursor.position % 8);
        (segments, result)
    }

    /// Decodes the carry followed by the start of `input`. The carry is empty afterwards if decoding reached `input`.
    fn decode_carry(&mut self, input: &mut &[u8], segment: &mut Segment) -> Result<StopReason, DecodeError> {
        let carry_length = self.carry.len();
        let extension_length = input.len().min(carry_length.max(MIN_CARRY_EXTENSION_BYTES));
        self.carry.extend_from_slice(&input[..extension_length]);
        let mut cursor = BitCursor { input: &self.carry, position: self.bit_offset };
        let stop_reason = self.inflaters[0].decode(&mut cursor, usize::MAX, segment)?;
        let consumed_bytes = cursor.position / 8;
        self.bit_offset = cursor.position % 8;
        if consumed_bytes >= carry_length {
            *input = &input[consumed_bytes - carry_length..];
            self.carry.clear();
        } else {
            *input = &input[extension_length..];
            self.carry.drain(..consumed_bytes);
        }
        Ok(stop_reason)
    }
}

/// The CRC and the length of the current member's output so far.
#[derive(Default)]
struct MemberChecksum {
    crc: crc32fast::Hasher,
    /// Modulo 2³².
    length: u32,
}

impl MemberChecksum {
    /// Passes the output of `segments` to `consume`, up to the first trailer that does not match.
    fn verify_and_deliver(&mut self, segments: &mut [Segment], consume: OutputConsumer) -> Result<()> {
        let crcs: Vec<_> = segments.par_iter_mut().map(Segment::resolve_and_hash).collect();
        let mut slices = Vec::new();
        for ((bytes, trailer), crc) in segments.iter().flat_map(Segment::iter_member_parts).zip(crcs.iter().flatten()) {
            slices.push(bytes);
            self.crc.combine(crc);
            self.length = self.length.wrapping_add(bytes.len() as u32);
            if let Some(trailer) = trailer
                && let MemberChecksum { crc, length } = std::mem::take(self)
                && (crc.finalize(), length) != (trailer.crc, trailer.length)
            {
                consume(&slices)?;
                return Err(create_corruption_error("gzip", "the CRC or the length does not match"));
            }
        }
        if slices.is_empty() { Ok(()) } else { consume(&slices) }
    }
}

#[cfg(test)]
mod tests;
