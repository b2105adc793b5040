//! The output of one contiguous part of a stream, which may be decoded before the output that precedes it.
//!
//! While the preceding window is unknown, each output byte has a marker, and matches copy markers along with bytes.
//! Marking ends as soon as a whole window of output has no marker, which in float noise takes a few windows.

use std::ops::Range;

use super::buffers::{OutputBuffer, WINDOW_BYTES};
use super::lanes::OUTPUT_SLACK_BYTES;

/// A marker is this flag plus an index into the unknown window, or zero for a byte whose value is known.
const MARKER_FLAG: u16 = WINDOW_BYTES as u16;
/// The number of markers that are tested together for being all equal.
const MARKER_GROUP_LENGTH: usize = 32;
/// The output between two tests of whether marking can end.
const MARKING_INTERVAL_BYTES: usize = WINDOW_BYTES;
/// Bounds the memory of a segment that consists of empty members.
const MAX_TRAILER_COUNT: usize = 4096;

/// The end of a member.
#[derive(Clone, Copy)]
pub struct Trailer {
    /// The offset in the segment's output.
    pub offset: usize,
    pub crc: u32,
    /// The decompressed size of the member, modulo 2³².
    pub length: u32,
}

#[derive(Default)]
pub struct Segment {
    /// The preceding window, then the output up to `length`.
    bytes: Vec<u8>,
    length: usize,
    /// The first index in `bytes` that a match may refer to.
    history_start: usize,
    /// The value of `length` at which the segment is full.
    max_length: usize,
    /// One for each of the leading `bytes`.
    markers: Vec<u16>,
    is_marking: bool,
    trailers: Vec<Trailer>,
}

impl Segment {
    /// Returns an upper bound on the heap size of a segment with `max_output_bytes`.
    pub const fn get_max_heap_bytes(max_output_bytes: usize) -> usize {
        (1 + size_of::<u16>()) * (WINDOW_BYTES + max_output_bytes + OUTPUT_SLACK_BYTES)
            + MAX_TRAILER_COUNT * size_of::<Trailer>()
    }

    /// Empties the segment. `window` is the member's most recent output, or `None` if that is unknown.
    pub fn reset(&mut self, window: Option<&[u8]>, max_output_bytes: usize) {
        (self.length, self.max_length) = (WINDOW_BYTES, WINDOW_BYTES + max_output_bytes);
        (self.history_start, self.is_marking) = (0, window.is_none());
        let capacity = self.max_length + OUTPUT_SLACK_BYTES;
        self.bytes.reserve_exact(capacity.saturating_sub(self.bytes.len()));
        self.bytes.resize(self.bytes.len().max(WINDOW_BYTES), 0);
        self.markers.clear();
        self.trailers.clear();
        match window {
            Some(window) => self.copy_window(window),
            None => {
                self.markers.reserve_exact(capacity);
                self.markers.extend(MARKER_FLAG..=u16::MAX);
            }
        }
    }

    fn copy_window(&mut self, window: &[u8]) {
        self.bytes[WINDOW_BYTES - window.len()..WINDOW_BYTES].copy_from_slice(window);
        self.history_start = self.history_start.max(WINDOW_BYTES - window.len());
    }

    /// Supplies the window that was unknown. Returns false if a match refers to a byte before its start.
    pub fn try_set_window(&mut self, window: &[u8]) -> bool {
        self.copy_window(window);
        let missing = usize::from(MARKER_FLAG)..usize::from(MARKER_FLAG) + WINDOW_BYTES - window.len();
        missing.is_empty() || !self.markers[WINDOW_BYTES..].iter().any(|&marker| missing.contains(&marker.into()))
    }

    /// Returns the window that follows this segment, whose own window must be known.
    pub fn resolve_next_window(&mut self) -> &[u8] {
        let range = self.history_start.max(self.length - WINDOW_BYTES)..self.length;
        self.resolve_markers(range.clone());
        &self.bytes[range]
    }

    /// Resolves all markers, and returns the CRC of each item of [`Segment::iter_member_parts`].
    pub fn resolve_and_hash(&mut self) -> Vec<crc32fast::Hasher> {
        self.resolve_markers(0..self.length);
        let hash_part = |(bytes, _)| {
            let mut crc = crc32fast::Hasher::new();
            crc.update(bytes);
            crc
        };
        self.iter_member_parts().map(hash_part).collect()
    }

    fn resolve_markers(&mut self, range: Range<usize>) {
        let range = range.start.max(WINDOW_BYTES)..range.end.min(self.markers.len());
        let Some(markers) = self.markers.get(range.clone()) else { return };
        let (window, output) = self.bytes.split_at_mut(WINDOW_BYTES);
        let output = &mut output[range.start - WINDOW_BYTES..range.end - WINDOW_BYTES];
        let look_up_byte = |marker: u16| window[usize::from(marker) % WINDOW_BYTES];
        for (bytes, markers) in output.chunks_mut(MARKER_GROUP_LENGTH).zip(markers.chunks(MARKER_GROUP_LENGTH)) {
            if markers.iter().fold(0, |difference, marker| difference | (marker ^ markers[0])) != 0 {
                for (byte, &marker) in bytes.iter_mut().zip(markers) {
                    *byte = std::hint::select_unpredictable(marker == 0, *byte, look_up_byte(marker));
                }
            } else if markers[0] != 0 {
                bytes.fill(look_up_byte(markers[0]));
            }
        }
    }

    /// Iterates over the output of each member, with its trailer. The last part has no trailer, and may be empty.
    pub fn iter_member_parts(&self) -> impl Iterator<Item = (&[u8], Option<Trailer>)> {
        let (output, mut start) = (&self.bytes[WINDOW_BYTES..self.length], 0);
        self.trailers.iter().copied().map(Some).chain([None]).map(move |trailer| {
            let end = trailer.map_or(output.len(), |trailer| trailer.offset);
            (&output[std::mem::replace(&mut start, end)..end], trailer)
        })
    }

    pub fn get_output_length(&self) -> usize {
        self.length - WINDOW_BYTES
    }

    pub fn is_full(&self) -> bool {
        self.length >= self.max_length || self.trailers.len() >= MAX_TRAILER_COUNT
    }

    /// Calls `write` with the output buffer and the length at which it must pause. The segment must not be full.
    pub fn append<T>(&mut self, write: impl FnOnce(&mut OutputBuffer, usize) -> T) -> T {
        let interval = if self.is_marking { MARKING_INTERVAL_BYTES } else { OUTPUT_SLACK_BYTES };
        let limit = self.max_length.min(self.length + interval);
        let range = self.history_start..limit + OUTPUT_SLACK_BYTES;
        self.bytes.resize(self.bytes.len().max(range.end), 0);
        if self.is_marking {
            self.markers.resize(range.end, 0);
        }
        let markers = if self.is_marking { &mut self.markers[..] } else { &mut [] };
        let mut output =
            OutputBuffer { bytes: &mut self.bytes[range], markers, length: self.length - self.history_start };
        let result = write(&mut output, limit - self.history_start);
        let previous_length = std::mem::replace(&mut self.length, self.history_start + output.length);
        // Testing once in each interval keeps the cost of short blocks low.
        if self.is_marking
            && previous_length / MARKING_INTERVAL_BYTES != self.length / MARKING_INTERVAL_BYTES
            && self.markers[self.length - WINDOW_BYTES..self.length].iter().fold(0, |union, marker| union | marker) == 0
        {
            self.end_marking();
        }
        result
    }

    pub fn end_member(&mut self, crc: u32, length: u32) {
        self.end_marking();
        self.trailers.push(Trailer { offset: self.get_output_length(), crc, length });
        self.history_start = self.length;
    }

    fn end_marking(&mut self) {
        self.markers.truncate(self.length);
        self.is_marking = false;
    }
}
