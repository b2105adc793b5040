//! Speculative decoding of several segments of one block, interleaved on one core.
//!
//! Each lane starts at an arbitrary bit, usually inside a symbol. Huffman codes self-synchronise within a few dozen
//! symbols, and the lanes' table lookups have no data dependencies on each other. A lane's output is used only from a
//! bit position that sequential decoding also reaches, so a misprediction costs time but never changes the output.

use super::block::{BlockDecoder, LITERALS_PER_ROUND, Progress, STALL_LENGTH, Symbol};
use super::buffers::{BitCursor, DecodeError, MAX_SYMBOL_OUTPUT_BYTES, OutputBuffer, PEEK_BITS};
use crate::numeric::simd::dispatch_simd;

const LANE_COUNT: usize = 8;
/// The largest number of rounds in one speculative pass.
const MAX_ROUND_COUNT: usize = 1200;
/// The longest segment of a lane. With codewords of 5 bits or more, it takes at most [`MAX_ROUND_COUNT`] rounds.
const MAX_LANE_BITS: usize = MAX_ROUND_COUNT * LITERALS_PER_ROUND * 5;
/// The capacity of the copy of a pass's input. Indices are masked to it, which replaces the bounds checks.
const STAGING_BYTES: usize = 1 << 15;
/// On a shorter span, synchronisation costs more than the lanes gain.
const MIN_SPAN_BITS: usize = 4096;
/// A lane continues this far into the next lane's segment, where that lane has usually synchronised.
const OVERLAP_BITS: usize = 256;
/// With a smaller fraction of literals, lanes stall too often to be faster.
const MIN_LITERAL_FRACTION: f32 = 0.92;

/// The capacity that the output buffer needs past `output_limit`. A pass that would need more stops early.
pub const OUTPUT_SLACK_BYTES: usize = 1 << 18;

#[derive(Default)]
pub struct LaneDecoder {
    /// Allocated on first use.
    pass: Option<Box<Pass>>,
    /// The bits consumed in the current block, and the size of the previous one. Encoders emit blocks of similar size.
    block_bits: usize,
    expected_bits: usize,
}

/// The state of one speculative pass. Its bit positions are relative to the start of `input`.
struct Pass {
    /// A sequential copy is faster than the cache misses of eight short streams.
    input: [u8; STAGING_BYTES + size_of::<u64>()],
    lanes: [Lane; LANE_COUNT],
}

struct Lane {
    /// The bit position at the start of each round.
    starts: [u32; MAX_ROUND_COUNT + 1],
    runs: [[u8; LITERALS_PER_ROUND]; MAX_ROUND_COUNT],
    stalls: Vec<Stall>,
}

/// A round that reached a symbol other than a literal from the lookup table.
struct Stall {
    round: usize,
    /// The number of literals that precede `symbol` in the round.
    literals: usize,
    symbol: Symbol,
}

impl LaneDecoder {
    /// Prepares for a block that does not follow the current one.
    pub fn abandon_block(&mut self) {
        self.block_bits = 0;
    }

    /// Decodes until the block ends, the input is exhausted or `output` reaches `output_limit`.
    pub fn decode(
        &mut self,
        block: &BlockDecoder,
        cursor: &mut BitCursor,
        output: &mut OutputBuffer,
        output_limit: usize,
    ) -> Result<Progress, DecodeError> {
        while cursor.position < cursor.get_symbol_limit() && output.length < output_limit {
            let start = cursor.position;
            // Speculative work past the end of the block is wasted.
            let span_bits = self.expected_bits.abs_diff(self.block_bits).min(cursor.get_symbol_limit() - start);
            let progress = dispatch_simd(
                #[inline(always)]
                || {
                    let (mut local_cursor, mut local_output) =
                        (*cursor, OutputBuffer { bytes: output.bytes, markers: output.markers, length: output.length });
                    let progress = if span_bits >= MIN_SPAN_BITS && block.literal_fraction >= MIN_LITERAL_FRACTION {
                        self.pass.get_or_insert_with(Pass::allocate).decode(
                            block,
                            span_bits,
                            &mut local_cursor,
                            &mut local_output,
                        )
                    } else {
                        block.decode_sequentially(
                            &mut local_cursor,
                            start + MIN_SPAN_BITS,
                            &mut local_output,
                            output_limit,
                        )
                    };
                    (*cursor, output.length) = (local_cursor, local_output.length);
                    progress
                },
            )?;
            self.block_bits += cursor.position - start;
            if progress == Progress::Ended {
                self.expected_bits = std::mem::take(&mut self.block_bits);
                return Ok(progress);
            }
        }
        Ok(Progress::Paused)
    }
}

impl Pass {
    #[cold]
    fn allocate() -> Box<Pass> {
        let create_lane = |_| Lane { starts: [0; _], runs: [[0; _]; _], stalls: Vec::new() };
        Box::new(Pass { input: [0; _], lanes: std::array::from_fn(create_lane) })
    }

    /// Divides up to `span_bits` among the lanes, decodes them, and merges their output.
    #[inline(always)]
    fn decode(
        &mut self,
        block: &BlockDecoder,
        span_bits: usize,
        cursor: &mut BitCursor,
        output: &mut OutputBuffer,
    ) -> Result<Progress, DecodeError> {
        // Lanes start a multiple of 8 bits apart, so that a code of mostly 8-bit codewords starts synchronised.
        let lane_bits = ((span_bits - OVERLAP_BITS - 2 * PEEK_BITS) / LANE_COUNT).min(MAX_LANE_BITS) / 8 * 8;
        let (first_byte, bit_offset) = (cursor.position / 8, cursor.position % 8);
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            lane.starts[0] = (bit_offset + index * lane_bits) as u32;
            lane.stalls.clear();
        }
        let end_position = bit_offset + LANE_COUNT * lane_bits + OVERLAP_BITS;
        let input = &cursor.input[first_byte..cursor.input.len().min(first_byte + (end_position + OVERLAP_BITS) / 8)];
        self.input[..input.len()].copy_from_slice(input);
        let round_count = self.decode_speculatively(block, end_position);
        let mut pass_cursor = BitCursor { input, position: bit_offset };
        let progress = merge_lanes(&self.lanes, round_count, block, &mut pass_cursor, output);
        cursor.position = 8 * first_byte + pass_cursor.position;
        progress
    }

    /// Decodes the lanes in lockstep until the last one reaches `end_position`. Returns the number of rounds.
    #[inline(always)]
    fn decode_speculatively(&mut self, block: &BlockDecoder, end_position: usize) -> usize {
        let Pass { input, lanes } = self;
        // With a constant trip count, the compiler packs each lane's bytes in a vector register, which is slower.
        let last_index = std::hint::black_box(LITERALS_PER_ROUND - 1).min(LITERALS_PER_ROUND - 1);
        for round in 0..MAX_ROUND_COUNT {
            // The shift of the sentinel bit counts the consumed bits. A lane stalls without a branch.
            let mut bits = [0; LANE_COUNT];
            for i in 0..LANE_COUNT {
                let position = lanes[i].starts[round] as usize;
                bits[i] = BitCursor { input, position: position % (8 * STAGING_BYTES) }.peek() | 1 << 63;
            }
            for index in 0..last_index {
                for i in 0..LANE_COUNT {
                    let length;
                    (lanes[i].runs[round][index], length) = block.peek_literal(bits[i]);
                    bits[i] = bits[i].wrapping_shr(length.into());
                }
            }
            let mut length_union = 0;
            for i in 0..LANE_COUNT {
                let length;
                (lanes[i].runs[round][LITERALS_PER_ROUND - 1], length) = block.peek_literal(bits[i]);
                lanes[i].starts[round + 1] = lanes[i].starts[round] + bits[i].leading_zeros() + u32::from(length);
                length_union |= length;
            }
            if length_union >= STALL_LENGTH {
                decode_stalled_lanes(lanes, block, input, round);
            }
            if lanes[LANE_COUNT - 1].starts[round + 1] as usize >= end_position {
                return round + 1;
            }
        }
        MAX_ROUND_COUNT
    }
}

#[inline(never)]
fn decode_stalled_lanes(lanes: &mut [Lane; LANE_COUNT], block: &BlockDecoder, input: &[u8], round: usize) {
    // A mask avoids one unpredictable branch for each lane.
    let is_stalled = |lane: &Lane| lane.starts[round + 1] - lane.starts[round] >= u32::from(STALL_LENGTH);
    let mut mask = lanes.iter().rev().fold(0u32, |mask, lane| mask << 1 | u32::from(is_stalled(lane)));
    while mask != 0 {
        lanes[mask.trailing_zeros() as usize].decode_stalled_symbol(block, input, round);
        mask &= mask - 1;
    }
}

impl Lane {
    /// Records the symbol that stalled `round`, and starts the next round after it.
    #[inline(always)]
    fn decode_stalled_symbol(&mut self, block: &BlockDecoder, input: &[u8], round: usize) {
        let mut cursor = BitCursor { input, position: self.starts[round] as usize };
        let (mut bits, mut literals) = (cursor.peek(), 0);
        for _ in 1..LITERALS_PER_ROUND {
            let length = block.peek_literal(bits).1 % STALL_LENGTH;
            bits >>= length;
            cursor.position += usize::from(length);
            literals += usize::from(length != 0);
        }
        self.stalls.push(Stall { round, literals, symbol: block.read_symbol(&mut cursor) });
        self.starts[round + 1] = cursor.position as u32;
    }

    /// Writes rounds `first..end` and advances `cursor` past them. Returns `Some` if the pass must stop.
    #[inline(always)]
    fn write(
        &self,
        mut first: usize,
        end: usize,
        cursor: &mut BitCursor,
        output: &mut OutputBuffer,
    ) -> Result<Option<Progress>, DecodeError> {
        let literals = self.runs.as_flattened();
        let stalls = &self.stalls[self.stalls.partition_point(|stall| stall.round < first)..];
        for stall in stalls.iter().take_while(|stall| stall.round < end) {
            output.extend(&literals[first * LITERALS_PER_ROUND..stall.round * LITERALS_PER_ROUND + stall.literals]);
            first = stall.round + 1;
            if let Some(progress) = write_symbol(stall.symbol, output)? {
                cursor.position = self.starts[first] as usize;
                return Ok(Some(progress));
            }
        }
        output.extend(&literals[first * LITERALS_PER_ROUND..end * LITERALS_PER_ROUND]);
        cursor.position = self.starts[end] as usize;
        Ok(None)
    }
}

/// Writes `symbol`. Returns `Some` if the pass must stop, because the block ended or the remaining literals may not
/// fit.
#[inline(always)]
fn write_symbol(symbol: Symbol, output: &mut OutputBuffer) -> Result<Option<Progress>, DecodeError> {
    let progress = symbol.write(output)?;
    let is_nearly_full = output.bytes.len() - output.length
        < LANE_COUNT * MAX_ROUND_COUNT * LITERALS_PER_ROUND + MAX_SYMBOL_OUTPUT_BYTES;
    Ok((progress == Progress::Ended || is_nearly_full).then_some(progress))
}

/// For each lane, decodes sequentially up to the start of one of its rounds, then copies the rest of its output.
#[inline(always)]
fn merge_lanes(
    lanes: &[Lane; LANE_COUNT],
    round_count: usize,
    block: &BlockDecoder,
    cursor: &mut BitCursor,
    output: &mut OutputBuffer,
) -> Result<Progress, DecodeError> {
    for lane in lanes {
        // Rounds that ended past the input may have decoded stale bytes.
        let end = lane.starts[1..=round_count].partition_point(|&next| next as usize <= cursor.get_symbol_limit());
        for round in 0..end {
            let start = lane.starts[round] as usize;
            while cursor.position < start {
                if let Some(progress) = write_symbol(block.read_symbol(cursor), output)? {
                    return Ok(progress);
                }
            }
            if cursor.position == start {
                if let Some(progress) = lane.write(round, end, cursor, output)? {
                    return Ok(progress);
                }
                break;
            }
        }
    }
    Ok(Progress::Paused)
}
