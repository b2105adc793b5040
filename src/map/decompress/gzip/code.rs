//! Canonical Huffman codes in deflate's bit order, least significant bit first.

use super::buffers::DecodeError;

pub const MAX_CODE_LENGTH: usize = 15;
pub const MAX_SYMBOL_COUNT: usize = 288;

/// A decoding table entry: `value << 16 | flags | codeword length << 8 | codeword length + extra bit count`.
#[derive(Clone, Copy)]
pub struct HuffmanEntry(u32);

impl HuffmanEntry {
    /// Marks a codeword that is longer than the table index.
    const LONG: HuffmanEntry = HuffmanEntry(0);
    pub const INVALID: HuffmanEntry = HuffmanEntry(1);
    pub const END: HuffmanEntry = HuffmanEntry(1 << 13);
    const LITERAL: u32 = 1 << 14;
    const NUMBER: u32 = 1 << 15;

    pub const fn from_literal(byte: usize) -> HuffmanEntry {
        HuffmanEntry((byte as u32) << 16 | HuffmanEntry::LITERAL)
    }

    /// Creates the entry of a length or distance, which is `base` plus the `extra` bits after the codeword.
    pub const fn from_base(base: usize, extra: usize) -> HuffmanEntry {
        HuffmanEntry((base as u32) << 16 | HuffmanEntry::NUMBER | extra as u32)
    }

    fn with_code_length(self, bits: usize) -> HuffmanEntry {
        HuffmanEntry(self.0 + 0x101 * bits as u32)
    }

    #[inline(always)]
    pub fn get_bit_count(self) -> u8 {
        self.0 as u8
    }

    #[inline(always)]
    pub fn is_end(self) -> bool {
        self.0 & HuffmanEntry::END.0 != 0
    }

    #[inline(always)]
    pub fn as_literal(self) -> Option<u8> {
        (self.0 & HuffmanEntry::LITERAL != 0).then_some((self.0 >> 16) as u8)
    }

    /// Returns the length or distance. `bits` must start with this entry's codeword.
    #[inline(always)]
    pub fn decode_number(self, bits: u64) -> Option<usize> {
        let extra = (bits & ((1 << self.get_bit_count()) - 1)) >> (self.0 >> 8 & 15);
        (self.0 & HuffmanEntry::NUMBER != 0).then_some((self.0 >> 16) as usize + extra as usize)
    }
}

/// Codewords of up to log₂ `TABLE_SIZE` bits take one table lookup. Longer ones are rare, and take a linear search.
pub struct HuffmanCode<const TABLE_SIZE: usize> {
    pub table: [HuffmanEntry; TABLE_SIZE],
    /// The entries, in codeword order.
    sorted: [HuffmanEntry; MAX_SYMBOL_COUNT],
    /// For each length, the number of codewords of at most that length.
    ranks: [u16; MAX_CODE_LENGTH + 1],
    /// Whether every codeword is assigned.
    pub is_complete: bool,
}

impl<const TABLE_SIZE: usize> HuffmanCode<TABLE_SIZE> {
    const BITS: usize = TABLE_SIZE.ilog2() as usize;

    pub fn new() -> Self {
        HuffmanCode {
            table: [HuffmanEntry::LONG; TABLE_SIZE],
            sorted: [HuffmanEntry::LONG; MAX_SYMBOL_COUNT],
            ranks: [0; MAX_CODE_LENGTH + 1],
            is_complete: false,
        }
    }

    /// Builds the code from each symbol's codeword length, which is zero for an unused symbol. An incomplete code is
    /// accepted; decoding one of its unassigned codewords is an error.
    pub fn rebuild(&mut self, alphabet: &[HuffmanEntry], lengths: &[u8]) -> Result<(), DecodeError> {
        let mut counts = [0; MAX_CODE_LENGTH + 1];
        lengths.iter().for_each(|&length| counts[usize::from(length) & MAX_CODE_LENGTH] += 1);
        let (mut next_ranks, mut unused_count) = ([0; MAX_CODE_LENGTH + 1], 1u32);
        for length in 1..=MAX_CODE_LENGTH {
            unused_count =
                (2 * unused_count).checked_sub(counts[length].into()).ok_or("an oversubscribed Huffman code")?;
            next_ranks[length] = self.ranks[length - 1];
            self.ranks[length] = next_ranks[length] + counts[length];
        }
        self.is_complete = unused_count == 0;
        next_ranks[0] = self.ranks[MAX_CODE_LENGTH];
        for (entry, &length) in alphabet.iter().zip(lengths) {
            let rank = &mut next_ranks[usize::from(length) & MAX_CODE_LENGTH];
            self.sorted[usize::from(*rank)] = entry.with_code_length(length.into());
            *rank += 1;
        }

        // The table for the next length is two copies of the current table, plus the codewords of that length.
        let mut codeword = 0;
        self.table[0] = HuffmanEntry::LONG;
        for length in 1..=Self::BITS {
            self.table.copy_within(..1 << (length - 1), 1 << (length - 1));
            codeword *= 2;
            for &entry in &self.sorted[self.ranks[length - 1].into()..self.ranks[length].into()] {
                self.table[usize::from(REVERSED[codeword << (REVERSED_BITS - length)])] = entry;
                codeword += 1;
            }
        }
        Ok(())
    }

    pub fn get_codeword_count(&self) -> usize {
        self.ranks[MAX_CODE_LENGTH].into()
    }

    /// Returns the entry of the codeword at the start of `bits`. Its bit count is at least 1.
    #[inline(always)]
    pub fn decode(&self, bits: u64) -> HuffmanEntry {
        let entry = self.table[bits as usize % TABLE_SIZE];
        if entry.0 == HuffmanEntry::LONG.0 { self.decode_long_codeword(bits) } else { entry }
    }

    #[cold]
    fn decode_long_codeword(&self, bits: u64) -> HuffmanEntry {
        // The bits read so far, minus the first codeword of the same length.
        let mut offset = 0;
        for length in 1..=MAX_CODE_LENGTH {
            offset = 2 * offset + (bits >> (length - 1) & 1) as usize;
            let [first, end] = [self.ranks[length - 1], self.ranks[length]].map(usize::from);
            match offset.checked_sub(end - first) {
                Some(remainder) => offset = remainder,
                None => return self.sorted[first + offset],
            }
        }
        HuffmanEntry::INVALID
    }
}

const REVERSED_BITS: usize = 11;
/// A bit-reversal table, because x86 has no such instruction.
static REVERSED: [u16; 1 << REVERSED_BITS] = {
    let (mut table, mut codeword) = ([0; 1 << REVERSED_BITS], 0);
    while codeword < table.len() {
        table[codeword] = (codeword as u16).reverse_bits() >> (16 - REVERSED_BITS);
        codeword += 1;
    }
    table
};
