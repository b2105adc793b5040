//! One round of parallel decoding, by the method of rapidgzip (Knespel and Brunst, 2023).
//!
//! The input is divided evenly. The first segment continues the stream, and each other one starts speculatively, at a
//! probable block and with an unknown window. A segment is accepted only if the previous one ends exactly at its
//! start, so the output is that of sequential decoding.

use rayon::prelude::*;

use super::buffers::{BitCursor, DecodeError};
use super::inflater::{Inflater, StopReason};
use super::segment::Segment;

/// The intended output size of a segment. Finding its block and marking cost about a tenth of decoding it.
pub const TARGET_SEGMENT_BYTES: usize = 1 << 20;
/// A segment that reaches this output size ends the round, and the segments after it are discarded.
pub const MAX_SEGMENT_BYTES: usize = 3 * TARGET_SEGMENT_BYTES;
/// The smallest input size of a segment: about two of zlib's blocks.
const MIN_SEGMENT_INPUT_BYTES: usize = 1 << 16;
/// Exceeds the largest blocks that common encoders write.
const MAX_SEARCH_BYTES: usize = 320 << 10;

/// The division of a round's input.
#[derive(Clone, Copy)]
pub struct RoundPlan {
    pub segment_count: usize,
    segment_input_bytes: usize,
    /// Whether the last segment continues to the end of the input.
    is_last: bool,
}

impl RoundPlan {
    /// One segment, which continues until it is full.
    pub const SEQUENTIAL: RoundPlan = RoundPlan { segment_count: 1, segment_input_bytes: 0, is_last: true };

    /// Plans the first of the equal rounds that decode `input_bytes`, which expand by `compression_ratio`.
    pub fn new(input_bytes: usize, compression_ratio: f32, thread_count: usize) -> RoundPlan {
        let target_input_bytes = (TARGET_SEGMENT_BYTES as f32 / compression_ratio.max(1.0)) as usize;
        let segment_count = thread_count.min(input_bytes / MIN_SEGMENT_INPUT_BYTES);
        if segment_count < 2 || target_input_bytes < MIN_SEGMENT_INPUT_BYTES {
            return RoundPlan::SEQUENTIAL;
        }
        let round_count = (input_bytes / (segment_count * target_input_bytes * 3 / 4)).max(1);
        RoundPlan {
            segment_count,
            segment_input_bytes: input_bytes / (round_count * segment_count),
            is_last: round_count == 1,
        }
    }
}

/// The bit positions that a segment decoded, and why it stopped.
struct DecodedSpan {
    start: usize,
    end: usize,
    result: Result<StopReason, DecodeError>,
}

/// Decodes from `cursor` with `inflaters[0]`, which appends to `segments[0]`, and speculatively with the others.
///
/// Returns the number of accepted segments, which are moved to the front, and why the last of them stopped. Afterwards
/// `cursor`, `inflaters[0]` and `window` are at the end of that segment.
pub fn decode_round(
    plan: RoundPlan,
    cursor: &mut BitCursor,
    inflaters: &mut [Inflater],
    segments: &mut [Segment],
    window: &mut Vec<u8>,
) -> (usize, Result<StopReason, DecodeError>) {
    let BitCursor { input, position } = *cursor;
    let decode_segment = |(index, (inflater, segment)): (usize, (&mut Inflater, &mut Segment))| {
        let [start_byte, end_byte] = [index, index + 1].map(|index| index * plan.segment_input_bytes);
        let mut start = position;
        if index > 0 {
            start = inflater.seek_block(input, start_byte..end_byte.min(start_byte + MAX_SEARCH_BYTES))?;
            segment.reset(None, MAX_SEGMENT_BYTES);
        }
        let stop_position = if plan.is_last && index + 1 == plan.segment_count { usize::MAX } else { 8 * end_byte };
        let mut cursor = BitCursor { input, position: start };
        let result = inflater.decode(&mut cursor, stop_position, segment);
        Some(DecodedSpan { start, end: cursor.position, result })
    };
    let tasks = inflaters.par_iter_mut().zip(&mut *segments).enumerate().with_max_len(1);
    let spans: Vec<Option<DecodedSpan>> = tasks.map(decode_segment).collect();

    let (mut accepted_count, mut result) = (0, Ok(StopReason::BlockBoundary));
    for (index, span) in spans.into_iter().enumerate() {
        let Some(span) = span.filter(|span| span.start == cursor.position) else { continue };
        if result != Ok(StopReason::BlockBoundary) || index > 0 && !segments[index].try_set_window(window) {
            break;
        }
        segments[index].resolve_next_window().clone_into(window);
        segments.swap(accepted_count, index);
        inflaters.swap(0, index);
        (accepted_count, cursor.position, result) = (accepted_count + 1, span.end, span.result);
    }
    (accepted_count, result)
}
