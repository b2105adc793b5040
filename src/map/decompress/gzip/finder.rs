//! Finds a probable start of a deflate block without decoding the data before it.
//!
//! Only non-final blocks with dynamic Huffman codes are found. A false or a missed block costs time but never changes
//! the output, because a segment is used only if the previous one ends exactly at its start.

use std::ops::Range;

use super::block::BlockDecoder;
use super::buffers::BitCursor;

/// The bits of a dynamic block's header before its code length code: BFINAL, BTYPE, HLIT, HDIST and HCLEN.
const FIXED_FIELD_BITS: usize = 17;
/// The number of bit positions whose fixed fields lie within one 64-bit word.
const POSITIONS_PER_WORD: usize = 48;
/// The Kraft sum of a complete code length code, in units of its longest possible codeword.
const COMPLETE_KRAFT_SUM: u16 = 128;

/// The Kraft sum of each group of four 3-bit codeword lengths.
static KRAFT_SUMS: [u16; 1 << 12] = {
    let (mut table, mut lengths) = ([0; 1 << 12], 1);
    while lengths < table.len() {
        table[lengths] = table[lengths >> 3] + (COMPLETE_KRAFT_SUM >> (lengths & 7)) % COMPLETE_KRAFT_SUM;
        lengths += 1;
    }
    table
};

/// Returns the first bit position in `byte_range` of `input` that has a valid header. It overwrites `block`.
pub fn find_block_start(input: &[u8], byte_range: Range<usize>, block: &mut BlockDecoder) -> Option<usize> {
    for word_position in (8 * byte_range.start..8 * byte_range.end).step_by(POSITIONS_PER_WORD) {
        let word = BitCursor { input, position: word_position }.peek();
        let mut candidates = match_fixed_fields(word) & ((1 << POSITIONS_PER_WORD) - 1);
        while candidates != 0 {
            let position = word_position + candidates.trailing_zeros() as usize;
            let mut cursor = BitCursor { input, position };
            if has_complete_length_code(cursor) && block.read_header(&mut cursor).is_ok() && block.has_complete_codes()
            {
                return Some(position);
            }
            candidates &= candidates - 1;
        }
    }
    None
}

/// Returns whether [`find_block_start`] would find the valid block at `cursor`.
pub fn is_findable_block(cursor: BitCursor) -> bool {
    match_fixed_fields(cursor.peek()) & 1 == 1 && has_complete_length_code(cursor)
}

/// Returns a mask of the bit positions in `word` at which plausible fixed fields start.
#[inline(always)]
fn match_fixed_fields(word: u64) -> u64 {
    let is_non_final_dynamic = !word & !(word >> 1) & word >> 2;
    let has_four_ones = word & word >> 1 & word >> 2 & word >> 3;
    // HLIT and HDIST are under 30. HCLEN is at least 8, because 30 distance symbols need a codeword of at most 4 bits.
    is_non_final_dynamic & !(has_four_ones >> 4) & !(has_four_ones >> 9) & word >> (FIXED_FIELD_BITS - 1)
}

#[inline(always)]
fn has_complete_length_code(header: BitCursor) -> bool {
    let length_count = 4 + (header.peek() >> (FIXED_FIELD_BITS - 4) & 15);
    let lengths = BitCursor { position: header.position + FIXED_FIELD_BITS, ..header }.peek();
    let lengths = lengths & ((1 << (3 * length_count)) - 1);
    let sum: u16 = (0..5).map(|group| KRAFT_SUMS[(lengths >> (12 * group)) as usize % KRAFT_SUMS.len()]).sum();
    sum == COMPLETE_KRAFT_SUM
}
