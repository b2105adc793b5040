//! One deflate block: its header, its Huffman codes and sequential decoding.

use std::sync::LazyLock;

use super::buffers::{BitCursor, DecodeError, OutputBuffer, PEEK_BITS};
use super::code::{HuffmanCode, HuffmanEntry, MAX_CODE_LENGTH, MAX_SYMBOL_COUNT};

const TABLE_SIZE: usize = 1 << 11;
/// This many literals from the lookup table fit in one [`BitCursor::peek`].
pub const LITERALS_PER_ROUND: usize = 5;
/// The length that [`BlockDecoder::peek_literal`] gives any other symbol. A wrapping shift by it changes nothing.
pub const STALL_LENGTH: u8 = 64;
const LENGTH_ORDER: [usize; 19] = [16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15];

/// The literal/length alphabet: literals, end of block, and match lengths.
static SYMBOLS: LazyLock<[HuffmanEntry; MAX_SYMBOL_COUNT]> = LazyLock::new(|| {
    std::array::from_fn(|symbol| match symbol {
        ..256 => HuffmanEntry::from_literal(symbol),
        256 => HuffmanEntry::END,
        257..285 => create_range_entry(3, symbol - 257, 4),
        285 => HuffmanEntry::from_base(258, 0),
        _ => HuffmanEntry::INVALID,
    })
});
static DISTANCES: LazyLock<[HuffmanEntry; 32]> = LazyLock::new(|| {
    std::array::from_fn(|symbol| if symbol < 30 { create_range_entry(1, symbol, 2) } else { HuffmanEntry::INVALID })
});

/// Length and distance symbols form groups of `group_size`, each with one more extra bit than the previous group.
fn create_range_entry(min_value: usize, index: usize, group_size: usize) -> HuffmanEntry {
    let extra = (index / group_size).saturating_sub(1);
    HuffmanEntry::from_base(min_value + ((index - extra * group_size) << extra), extra)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Paused,
    Ended,
}

#[derive(Clone, Copy)]
pub enum Symbol {
    Literal(u8),
    Match { length: usize, distance: usize },
    End,
    Invalid,
}

impl Symbol {
    #[inline(always)]
    pub fn write(self, output: &mut OutputBuffer) -> Result<Progress, DecodeError> {
        match self {
            Symbol::Literal(byte) => output.push(byte),
            Symbol::Match { length, distance } => output.copy_match(length, distance)?,
            Symbol::End => return Ok(Progress::Ended),
            Symbol::Invalid => return Err("an invalid symbol"),
        }
        Ok(Progress::Paused)
    }
}

pub struct BlockHeader {
    pub is_last: bool,
    /// The length of a stored block, or `None` for a Huffman-coded block.
    pub stored_bytes: Option<usize>,
}

pub struct BlockDecoder {
    symbols: HuffmanCode<TABLE_SIZE>,
    distances: HuffmanCode<512>,
    /// `literal << 8 | codeword length`, or [`STALL_LENGTH`] if the table entry is not a literal.
    literals: [u16; TABLE_SIZE],
    /// The expected fraction of symbols that are such literals, estimated from the codeword lengths.
    pub literal_fraction: f32,
}

impl BlockDecoder {
    pub fn new() -> BlockDecoder {
        BlockDecoder {
            symbols: HuffmanCode::new(),
            distances: HuffmanCode::new(),
            literals: [0; TABLE_SIZE],
            literal_fraction: 0.0,
        }
    }

    #[inline(always)]
    pub fn read_header(&mut self, cursor: &mut BitCursor) -> Result<BlockHeader, DecodeError> {
        let is_last = cursor.read_bits(1) == 1;
        let mut lengths = [5; MAX_SYMBOL_COUNT + 32];
        let (symbols, distances) = match cursor.read_bits(2) {
            0 => {
                cursor.position = cursor.position.next_multiple_of(8);
                let (length, complement) = (cursor.read_bits(16), cursor.read_bits(16));
                let header = BlockHeader { is_last, stored_bytes: Some(length) };
                return if length ^ complement == 0xffff {
                    Ok(header)
                } else {
                    Err("a stored block's length is invalid")
                };
            }
            1 => {
                for (range, length) in [(0..144, 8), (144..256, 9), (256..280, 7), (280..288, 8)] {
                    lengths[range].fill(length);
                }
                (MAX_SYMBOL_COUNT, 32)
            }
            2 => {
                let counts = (257 + cursor.read_bits(5), 1 + cursor.read_bits(5));
                read_code_lengths(cursor, &mut lengths[..counts.0 + counts.1])?;
                counts
            }
            _ => return Err("an unknown block type"),
        };
        self.symbols.rebuild(&*SYMBOLS, &lengths[..symbols])?;
        self.distances.rebuild(&*DISTANCES, &lengths[symbols..symbols + distances])?;
        let mut count = 0u16;
        for (literal, &entry) in self.literals.iter_mut().zip(&self.symbols.table) {
            *literal = entry
                .as_literal()
                .map_or(STALL_LENGTH.into(), |byte| u16::from(byte) << 8 | u16::from(entry.get_bit_count()));
            count += u16::from(*literal != u16::from(STALL_LENGTH));
        }
        self.literal_fraction = f32::from(count) / TABLE_SIZE as f32;
        Ok(BlockHeader { is_last, stored_bytes: None })
    }

    /// Returns whether the codes are as an encoder writes them: complete, except for a single distance symbol.
    pub fn has_complete_codes(&self) -> bool {
        self.symbols.is_complete && (self.distances.is_complete || self.distances.get_codeword_count() <= 1)
    }

    /// Returns the literal at the start of `bits` and its codeword length, or [`STALL_LENGTH`].
    #[inline(always)]
    pub fn peek_literal(&self, bits: u64) -> (u8, u8) {
        let [length, literal] = self.literals[bits as usize % TABLE_SIZE].to_le_bytes();
        (literal, length)
    }

    /// Reads one symbol. The cursor advances by at least one bit.
    #[inline(always)]
    pub fn read_symbol(&self, cursor: &mut BitCursor) -> Symbol {
        let bits = cursor.peek();
        let (symbol, bit_count) = self.decode(self.symbols.decode(bits), bits);
        cursor.position += usize::from(bit_count);
        symbol
    }

    /// Returns the symbol whose first codeword has `entry`, and the total number of its bits.
    #[inline(always)]
    fn decode(&self, entry: HuffmanEntry, bits: u64) -> (Symbol, u8) {
        if let Some(byte) = entry.as_literal() {
            return (Symbol::Literal(byte), entry.get_bit_count());
        }
        let Some(length) = entry.decode_number(bits) else {
            return (if entry.is_end() { Symbol::End } else { Symbol::Invalid }, entry.get_bit_count());
        };
        let bits = bits >> entry.get_bit_count();
        let distance_entry = self.distances.decode(bits);
        let symbol =
            distance_entry.decode_number(bits).map_or(Symbol::Invalid, |distance| Symbol::Match { length, distance });
        (symbol, entry.get_bit_count() + distance_entry.get_bit_count())
    }

    /// Decodes until the block ends, `cursor` reaches `input_limit` or `output` reaches `output_limit`.
    #[inline(always)]
    pub fn decode_sequentially(
        &self,
        cursor: &mut BitCursor,
        input_limit: usize,
        output: &mut OutputBuffer,
        output_limit: usize,
    ) -> Result<Progress, DecodeError> {
        let input_limit = input_limit.min(cursor.get_symbol_limit());
        let mut bits = cursor.peek();
        let mut entry = self.symbols.decode(bits);
        while cursor.position < input_limit && output.length < output_limit {
            let (symbol, bit_count) = self.decode(entry, bits);
            cursor.position += usize::from(bit_count);
            // The remaining bits usually contain the next codeword, so its lookup does not depend on the refill.
            let remaining_bits = bits >> bit_count;
            bits = cursor.peek();
            entry = self.symbols.decode(if usize::from(bit_count) + MAX_CODE_LENGTH <= PEEK_BITS {
                remaining_bits
            } else {
                std::hint::cold_path();
                bits
            });
            if symbol.write(output)? == Progress::Ended {
                return Ok(Progress::Ended);
            }
        }
        Ok(Progress::Paused)
    }
}

/// Reads a block's codeword lengths, which are run-length encoded and Huffman-coded.
fn read_code_lengths(cursor: &mut BitCursor, lengths: &mut [u8]) -> Result<(), DecodeError> {
    const INVALID: DecodeError = "a block's code lengths are invalid";
    let mut length_code_lengths = [0; LENGTH_ORDER.len()];
    for &symbol in &LENGTH_ORDER[..4 + cursor.read_bits(4)] {
        length_code_lengths[symbol] = cursor.read_bits(3) as u8;
    }
    let mut code = HuffmanCode::<128>::new();
    code.rebuild(&*SYMBOLS, &length_code_lengths)?;
    let mut filled = 0;
    while filled < lengths.len() {
        let entry = code.decode(cursor.peek());
        cursor.position += usize::from(entry.get_bit_count());
        let (length, count) = match entry.as_literal().ok_or(INVALID)? {
            16 => (*lengths[..filled].last().ok_or(INVALID)?, 3 + cursor.read_bits(2)),
            17 => (0, 3 + cursor.read_bits(3)),
            18 => (0, 11 + cursor.read_bits(7)),
            length => {
                lengths[filled] = length;
                filled += 1;
                continue;
            }
        };
        lengths.get_mut(filled..filled + count).ok_or(INVALID)?.fill(length);
        filled += count;
    }
    Ok(())
}
