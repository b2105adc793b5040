//! A file whose large reads are divided among threads.
//!
//! One thread copies from the page cache at a few GB/s, which is less than a large pool decodes.

use std::fs::File;
use std::io::{self, Read};

/// The size of one thread's part of a read. Copying it takes far longer than starting the thread.
#[cfg(unix)]
const PART_BYTES: usize = 4 << 20;

pub(crate) struct ParallelFile(pub File);

impl Read for ParallelFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        #[cfg(unix)]
        if buffer.len() >= 2 * PART_BYTES && self.0.metadata()?.is_file() {
            return read_parts(&self.0, buffer);
        }
        self.0.read(buffer)
    }
}

/// Reads up to the end of the first incomplete part. After an error in a later part, the next read starts at that part.
#[cfg(unix)]
fn read_parts(mut file: &File, buffer: &mut [u8]) -> io::Result<usize> {
    use std::io::{Seek, SeekFrom};
    use std::os::unix::fs::FileExt;

    let start = file.stream_position()?;
    let (first_part, rest) = buffer.split_at_mut(PART_BYTES);
    let length = std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for (part, offset) in rest.chunks_mut(PART_BYTES).zip((start..).step_by(PART_BYTES).skip(1)) {
            threads.push(std::thread::Builder::new().spawn_scoped(scope, move || file.read_at(part, offset)));
        }
        let mut length = file.read_at(first_part, start)?;
        for (thread, part_index) in threads.into_iter().zip(1..) {
            if length == part_index * PART_BYTES {
                length += thread.and_then(|thread| thread.join().expect("a read does not panic")).unwrap_or(0);
            }
        }
        io::Result::Ok(length)
    })?;
    file.seek(SeekFrom::Start(start + length as u64))?;
    Ok(length)
}

#[cfg(all(test, unix))]
mod tests {
    use std::io::{Seek, Write};

    use super::*;

    #[test]
    fn reads_of_any_size_return_the_file_in_order() {
        let expected: Vec<u8> = (0..5 * PART_BYTES as u32 / 4 + 3).flat_map(u32::to_le_bytes).collect();
        let mut file = ParallelFile(tempfile::tempfile().unwrap());
        file.0.write_all(&expected).unwrap();
        for buffer_lengths in [[2 * PART_BYTES + 5, 1000], [8 * PART_BYTES; 2], [12, 5 * PART_BYTES]] {
            file.0.rewind().unwrap();
            let mut actual = Vec::new();
            for mut buffer in buffer_lengths.into_iter().cycle().map(|length| vec![0; length]) {
                match file.read(&mut buffer).unwrap() {
                    0 => break,
                    length => actual.extend_from_slice(&buffer[..length]),
                }
            }
            assert!(actual == expected, "{buffer_lengths:?}");
        }
    }
}
