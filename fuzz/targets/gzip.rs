//! Compares the gzip decoder with flate2. The input is a raw deflate stream, so that no mutation must match a CRC.
#![no_main]

use crai_batch::map::Decompressor;

const MEMBER_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 255];
const MAX_OUTPUT_BYTES: usize = 1 << 19;
/// The content of the largest stored block.
static PREFIX: [u8; 0xffff] = [7; 0xffff];

/// Returns the content of `file`, or `None` if it is corrupt, incomplete or too large.
fn decompress(file: &[u8], chunk_size: usize, thread_count: usize) -> Option<Vec<u8>> {
    let (mut decompressor, mut output) = (Decompressor::from_magic(file), Vec::new());
    let mut consume = |slices: &[&[u8]]| {
        slices.iter().for_each(|slice| output.extend_from_slice(slice));
        match output.len() {
            ..=MAX_OUTPUT_BYTES => Ok(()),
            _ => Err(std::io::Error::other("the output exceeds MAX_OUTPUT_BYTES").into()),
        }
    };
    file.chunks(chunk_size).try_for_each(|chunk| decompressor.decompress(chunk, thread_count, &mut consume)).ok()?;
    decompressor.flush(&mut consume).ok()?;
    decompressor.is_complete().then_some(output)
}

fn create_trailer(content: &[u8]) -> Vec<u8> {
    let mut crc = flate2::Crc::new();
    crc.update(content);
    [crc.sum().to_le_bytes(), crc.amount().to_le_bytes()].concat()
}

/// Decompresses `PREFIX` as a stored block and then `rest`, with padding so that a second thread starts at `rest`.
fn decompress_speculatively(rest: &[u8]) -> Option<Vec<u8>> {
    let start = [&MEMBER_HEADER[..], &[0, 0xff, 0xff, 0, 0], &PREFIX].concat();
    let mut file = [&start, rest].concat();
    file.resize(file.len().max(2 * start.len()), 0);
    decompress(&file, usize::MAX, 2)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let chunk_size = [61, 4096, usize::MAX][data.len() % 3];
    let mut expected = Vec::with_capacity(MAX_OUTPUT_BYTES - PREFIX.len());
    let mut reference = flate2::Decompress::new(false);
    if let Ok(flate2::Status::StreamEnd) =
        reference.decompress_vec(data, &mut expected, flate2::FlushDecompress::Finish)
    {
        let body = &data[..reference.total_in() as usize];
        let prefixed = [&PREFIX[..], &expected].concat();
        assert!(decompress_speculatively(&[body, &create_trailer(&prefixed)].concat()) == Some(prefixed));
        let file = [&MEMBER_HEADER[..], body, &create_trailer(&expected)].concat();
        assert!(decompress(&file, chunk_size, 1) == Some(expected));
    } else {
        // Invalid data must not panic, in either the deflate stream or the member header.
        decompress(&[&MEMBER_HEADER, data].concat(), chunk_size, 1);
        decompress(&[&MEMBER_HEADER[..3], data].concat(), chunk_size, 1);
        decompress_speculatively(data);
    }
});
