//! The state machine of a gzip stream: members, blocks and trailers.

use super::block::{BlockDecoder, Progress};
use super::buffers::{BitCursor, DecodeError};
use super::finder;
use super::lanes::LaneDecoder;
use super::segment::Segment;
use crate::numeric::simd::dispatch_simd;

/// The extra field has at most 64 KiB.
const MAX_MEMBER_HEADER_BYTES: usize = 96 << 10;
const TRAILER_BYTES: usize = 8;

#[derive(Clone, Copy)]
enum State {
    /// Before a member. The file may end here.
    Member,
    BlockHeader,
    /// Inside a stored block, with this many bytes remaining.
    Stored(usize),
    Coded,
    Trailer,
    /// After the last member. The `gzip` program also ignores such data.
    Padding,
}

/// Why [`Inflater::decode`] returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    InputExhausted,
    OutputFull,
    BlockBoundary,
}

pub struct Inflater {
    state: State,
    in_last_block: bool,
    block: BlockDecoder,
    lanes: LaneDecoder,
}

impl Inflater {
    /// Creates an inflater that is at the start of a file.
    pub fn new() -> Inflater {
        Inflater {
            state: State::Member,
            in_last_block: false,
            block: BlockDecoder::new(),
            lanes: LaneDecoder::default(),
        }
    }

    /// Returns whether the file may end here.
    pub fn is_between_members(&self) -> bool {
        matches!(self.state, State::Member | State::Padding)
    }

    /// Prepares to decode from the first probable block in `byte_range` of `input`, and returns its bit position.
    pub fn seek_block(&mut self, input: &[u8], byte_range: std::ops::Range<usize>) -> Option<usize> {
        self.state = State::BlockHeader;
        self.lanes.abandon_block();
        finder::find_block_start(input, byte_range, &mut self.block)
    }

    /// Appends to `segment`. It stops before the first findable block at or after the bit position `stop_position`.
    pub fn decode(
        &mut self,
        cursor: &mut BitCursor,
        stop_position: usize,
        segment: &mut Segment,
    ) -> Result<StopReason, DecodeError> {
        while !segment.is_full() {
            let rest = &cursor.input[cursor.position.div_ceil(8)..];
            self.state = match self.state {
                State::Member if rest.iter().zip([0x1f, 0x8b]).any(|(&byte, magic)| byte != magic) => State::Padding,
                State::Member => {
                    let Some(length) = parse_member_header_length(rest)? else { return Ok(StopReason::InputExhausted) };
                    cursor.position += 8 * length;
                    State::BlockHeader
                }
                State::BlockHeader if cursor.position >= stop_position && finder::is_findable_block(*cursor) => {
                    return Ok(StopReason::BlockBoundary);
                }
                State::BlockHeader => {
                    let mut header_cursor = *cursor;
                    let header = dispatch_simd(
                        #[inline(always)]
                        || self.block.read_header(&mut header_cursor),
                    );
                    // An incomplete header is parsed again when more input is available.
                    if header_cursor.position > 8 * cursor.input.len() {
                        return Ok(StopReason::InputExhausted);
                    }
                    let header = header?;
                    (*cursor, self.in_last_block) = (header_cursor, header.is_last);
                    header.stored_bytes.map_or(State::Coded, State::Stored)
                }
                State::Stored(0) => self.get_state_after_block(),
                State::Stored(_) if rest.is_empty() => return Ok(StopReason::InputExhausted),
                State::Stored(remaining_bytes) => {
                    let length = remaining_bytes.min(rest.len());
                    segment.append(|output, _| output.extend(&rest[..length]));
                    cursor.position += 8 * length;
                    State::Stored(remaining_bytes - length)
                }
                State::Coded if cursor.position >= cursor.get_symbol_limit() => return Ok(StopReason::InputExhausted),
                State::Coded => {
                    match segment.append(|output, limit| self.lanes.decode(&self.block, cursor, output, limit))? {
                        Progress::Paused => State::Coded,
                        Progress::Ended => self.get_state_after_block(),
                    }
                }
                State::Trailer => {
                    let Some(trailer) = rest.first_chunk::<TRAILER_BYTES>() else {
                        return Ok(StopReason::InputExhausted);
                    };
                    let fields = u64::from_le_bytes(*trailer);
                    segment.end_member(fields as u32, (fields >> 32) as u32);
                    cursor.position = cursor.position.next_multiple_of(8) + 8 * TRAILER_BYTES;
                    State::Member
                }
                State::Padding => {
                    cursor.position = 8 * cursor.input.len();
                    return Ok(StopReason::InputExhausted);
                }
            };
        }
        Ok(StopReason::OutputFull)
    }

    fn get_state_after_block(&self) -> State {
        if self.in_last_block { State::Trailer } else { State::BlockHeader }
    }
}

/// Returns `None` if the header is incomplete.
fn parse_member_header_length(bytes: &[u8]) -> Result<Option<usize>, DecodeError> {
    let [header_crc, extra, name, comment] =
        [2, 4, 8, 16].map(|flag| bytes.get(3).is_some_and(|flags| flags & flag != 0));
    let length = || {
        let mut length = 10;
        if extra {
            length += 2 + usize::from(u16::from_le_bytes(*bytes.get(length..)?.first_chunk()?));
        }
        for _ in 0..usize::from(name) + usize::from(comment) {
            length += 1 + memchr::memchr(0, bytes.get(length..)?)?;
        }
        Some(length + 2 * usize::from(header_crc)).filter(|&length| length <= bytes.len())
    };
    match (bytes, length()) {
        ([_, _, method, flags, ..], _) if *method != 8 || *flags >= 32 => Err("an unknown method or flag"),
        (_, None) if bytes.len() >= MAX_MEMBER_HEADER_BYTES => Err("an unterminated member header"),
        (_, length) => Ok(length),
    }
}
