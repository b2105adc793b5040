//! The decoder's input and output positions, in structs small enough to stay in registers.

/// The largest match distance.
pub const WINDOW_BYTES: usize = 1 << 15;
/// Enough bits for any symbol. A member's trailer is longer, so the last symbol of a valid file is always decodable.
pub const PEEK_BITS: usize = 56;
/// Matches are copied in blocks of this size, so a copy may write past the end of the match.
const COPY_BLOCK_LENGTH: usize = 32;
/// The largest number of bytes that one symbol writes.
pub const MAX_SYMBOL_OUTPUT_BYTES: usize = 258 + COPY_BLOCK_LENGTH;

/// A description of invalid compressed data.
pub type DecodeError = &'static str;

#[derive(Clone, Copy)]
pub struct BitCursor<'a> {
    pub input: &'a [u8],
    /// The offset in `input`, in bits.
    pub position: usize,
}

impl BitCursor<'_> {
    /// Returns at least the next [`PEEK_BITS`] bits, padded with zeros past the end of the input.
    #[inline(always)]
    pub fn peek(&self) -> u64 {
        #[cold]
        fn read_zero_padded(input: &[u8], start: usize) -> u64 {
            input.iter().skip(start).rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
        }
        let start = self.position / 8;
        let word = match self.input.get(start..start + 8).and_then(<[u8]>::first_chunk) {
            Some(&bytes) => u64::from_le_bytes(bytes),
            None => read_zero_padded(self.input, start),
        };
        word >> (self.position % 8)
    }

    /// Returns the first bit position at which the remaining input may be too short for a symbol.
    pub fn get_symbol_limit(&self) -> usize {
        (8 * self.input.len()).saturating_sub(PEEK_BITS)
    }

    pub fn read_bits(&mut self, count: usize) -> usize {
        let value = (self.peek() & ((1 << count) - 1)) as usize;
        self.position += count;
        value
    }
}

pub struct OutputBuffer<'a> {
    pub bytes: &'a mut [u8],
    /// Empty, or one marker for each of `bytes`, which matches copy too. Those from `length` on are zero.
    pub markers: &'a mut [u16],
    pub length: usize,
}

impl OutputBuffer<'_> {
    #[inline(always)]
    pub fn push(&mut self, byte: u8) {
        self.bytes[self.length] = byte;
        self.length += 1;
    }

    #[inline(always)]
    pub fn extend(&mut self, bytes: &[u8]) {
        self.bytes[self.length..][..bytes.len()].copy_from_slice(bytes);
        self.length += bytes.len();
    }

    /// Copies a match, which may overlap its own output.
    #[inline(always)]
    pub fn copy_match(&mut self, length: usize, distance: usize) -> Result<(), DecodeError> {
        let start = self.length.checked_sub(distance).ok_or("a match distance exceeds the output length")?;
        copy_overlapping(self.bytes, start, length, distance);
        self.length += length;
        if !self.markers.is_empty() {
            copy_overlapping(self.markers, start, length, distance);
            self.markers[self.length..][..COPY_BLOCK_LENGTH].fill(0);
        }
        Ok(())
    }
}

/// Copies `length` values from `start` to `start + distance`, and overwrites up to [`COPY_BLOCK_LENGTH`] more.
#[inline(always)]
fn copy_overlapping<T: Copy>(values: &mut [T], start: usize, length: usize, distance: usize) {
    if length <= distance.min(COPY_BLOCK_LENGTH / 2) {
        return values.copy_within(start..start + COPY_BLOCK_LENGTH / 2, start + distance);
    }
    let values = &mut values[start..];
    if distance >= COPY_BLOCK_LENGTH {
        for offset in (0..length).step_by(COPY_BLOCK_LENGTH) {
            values.copy_within(offset..offset + COPY_BLOCK_LENGTH, distance + offset);
        }
    } else if matches!(distance, 1 | 2 | 4) {
        // A run of one voxel value, as in a masked map.
        let pattern: [T; 4] = std::array::from_fn(|i| values[i & (distance - 1)]);
        for block in
            values[distance..][..length.next_multiple_of(COPY_BLOCK_LENGTH)].as_chunks_mut::<COPY_BLOCK_LENGTH>().0
        {
            block.copy_from_slice([pattern; COPY_BLOCK_LENGTH / 4].as_flattened());
        }
    } else {
        // Each copy doubles the length of the valid pattern.
        let mut valid_length = distance;
        while valid_length < distance + length {
            values.copy_within(..valid_length.min(distance + length - valid_length), valid_length);
            valid_length *= 2;
        }
    }
}
