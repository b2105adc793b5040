use std::io::{Read, Write};

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

use super::super::Decompressor;
use super::*;

/// Returns runs of typical map data: float noise, masked zeros, small integers, repeats and incompressible bytes.
fn generate_data(max_run_count: usize, rng: &mut SmallRng) -> Vec<u8> {
    let mut bytes = Vec::new();
    for _ in 0..rng.random_range(1..=max_run_count) {
        let (count, pattern) = (rng.random_range(0..40_000usize), rng.random_range(0..8));
        let period = rng.random_range(1..40usize);
        for index in 0..count {
            let value: f32 = rng.sample(StandardNormal);
            match pattern {
                0 => bytes.extend([0; 4]),
                1 => bytes.extend(((value * 300.0) as i16).to_le_bytes()),
                2 => bytes.push((value.powi(5) * 4.0) as i8 as u8),
                3 => bytes.push((index % period) as u8),
                4 => bytes.extend(rng.random::<[u8; 3]>()),
                5 => bytes.extend(if index % 300 < 5 * period { 0.0 } else { value }.to_le_bytes()),
                _ => bytes.extend(value.to_le_bytes()),
            }
        }
    }
    bytes
}

/// Compresses at a random level, with random optional fields, and with flushes that produce short and empty blocks.
fn compress(bytes: &[u8], rng: &mut SmallRng) -> Vec<u8> {
    let builder = match rng.random_range(0..3) {
        0 => flate2::GzBuilder::new(),
        1 => flate2::GzBuilder::new().filename("emd_0001.map"),
        _ => flate2::GzBuilder::new().extra(vec![0; 300]).filename("a").comment("b"),
    };
    let mut encoder = builder.write(Vec::new(), flate2::Compression::new(rng.random_range(0..10)));
    for chunk in bytes.chunks([700, 50_000, 1 << 20, 1 << 20][rng.random_range(0..4)]) {
        encoder.write_all(chunk).unwrap();
        encoder.flush().unwrap();
    }
    encoder.finish().unwrap()
}

fn generate_noise(value_count: usize, rng: &mut SmallRng) -> Vec<u8> {
    (0..value_count).flat_map(|_| rng.sample::<f32, _>(StandardNormal).to_le_bytes()).collect()
}

fn compress_at_level(bytes: &[u8], level: u32) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::new(level));
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn decompress(compressed: &[u8], chunk_size: usize, thread_count: usize) -> Result<Vec<u8>, String> {
    let (mut decompressor, mut bytes) = (Decompressor::from_magic(&[0x1f, 0x8b, 8]), Vec::new());
    let consume: OutputConsumer = &mut |slices| {
        slices.iter().for_each(|slice| bytes.extend_from_slice(slice));
        Ok(())
    };
    let result =
        compressed.chunks(chunk_size).try_for_each(|chunk| decompressor.decompress(chunk, thread_count, consume));
    result.and_then(|()| decompressor.flush(consume)).map_err(|error| error.to_string())?;
    if decompressor.is_complete() { Ok(bytes) } else { Err("truncated".into()) }
}

/// Returns the number of segments that one round on `thread_count` threads accepts.
fn count_accepted_segments(mut compressed: &[u8], thread_count: usize) -> usize {
    GzipDecoder::new().source.decode_segments(&mut compressed, thread_count).0.len()
}

#[test]
fn decoder_round_trips_flate2_output_at_any_chunk_size() {
    let mut rng = SmallRng::seed_from_u64(0);
    for case in 0..120 {
        let members = [generate_data(3, &mut rng), generate_data(3, &mut rng)];
        let compressed = members.each_ref().map(|member| compress(member, &mut rng)).concat();
        let chunk_size = [13, 1000, 16_384, 1 << 20, 1 << 20][case % 5];
        assert!(decompress(&compressed, chunk_size, 1) == Ok(members.concat()), "case {case}");
    }
}

#[test]
fn decoder_rejects_the_same_corruptions_as_flate2() {
    let mut rng = SmallRng::seed_from_u64(1);
    for case in 0..40 {
        let valid = compress(&generate_data(3, &mut rng), &mut rng);
        for _ in 0..12 {
            let mut compressed = valid.clone();
            let max_offset = [60, usize::MAX][rng.random_range(0..2)].min(compressed.len());
            match rng.random_range(0..4) {
                0 => compressed.truncate(rng.random_range(3..max_offset)),
                _ => compressed[rng.random_range(2..max_offset)] ^= 1 << rng.random_range(0..8),
            }
            let mut expected = Vec::new();
            let expected =
                flate2::read::GzDecoder::new(&compressed[..]).read_to_end(&mut expected).ok().map(|_| expected);
            assert!(decompress(&compressed, 50_000, 1).ok() == expected, "case {case}");
        }
    }
}

#[test]
fn decoder_skips_empty_members() {
    let mut rng = SmallRng::seed_from_u64(2);
    let compressed = [compress(&[], &mut rng).repeat(20_000), compress(b"map", &mut rng)].concat();
    assert_eq!(decompress(&compressed, 1 << 20, 4).unwrap(), b"map");
}

#[test]
fn parallel_decoder_round_trips_flate2_output_on_any_thread_count() {
    let mut rng = SmallRng::seed_from_u64(3);
    for case in 0..12 {
        let members: Vec<_> =
            (0..[1, 1, 4, 20][case % 4]).map(|_| generate_data([40, 40, 10, 1][case % 4], &mut rng)).collect();
        let compressed: Vec<u8> = members.iter().flat_map(|member| compress(member, &mut rng)).collect();
        let expected = Ok(members.concat());
        for thread_count in [2, 3, 16] {
            let chunk_size = rng.random_range(150_000..2_000_000);
            assert!(decompress(&compressed, chunk_size, thread_count) == expected, "case {case} on {thread_count}");
        }
    }
}

#[test]
fn parallel_decoder_accepts_every_segment_of_typical_maps() {
    let mut rng = SmallRng::seed_from_u64(4);
    let noise = generate_noise(200_000, &mut rng);
    let masked: Vec<u8> = noise.chunks(600).flat_map(|row| [row, &[0; 1400]].concat()).collect();
    // Each row repeats half of an earlier one, so the markers last to the end of each segment.
    let repeating: Vec<u8> = noise.chunks(600).flat_map(|row| [row, &noise[..600]].concat()).collect();
    let flushed = {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
        noise.chunks(10_000).for_each(|chunk| encoder.write_all(chunk).and_then(|()| encoder.flush()).unwrap());
        encoder.finish().unwrap()
    };
    for (name, expected, compressed) in [
        ("noise", &noise, compress_at_level(&noise, 6)),
        ("masked", &masked, compress_at_level(&masked, 6)),
        ("repeating", &repeating, compress_at_level(&repeating, 6)),
        ("flushed", &noise, flushed),
        ("members", &noise, noise.chunks(65_280).flat_map(|member| compress_at_level(member, 6)).collect()),
    ] {
        assert_eq!(count_accepted_segments(&compressed, 5), 5, "{name}");
        assert!(decompress(&compressed, usize::MAX, 5).as_ref() == Ok(expected), "{name}");
    }
}

#[test]
fn parallel_decoder_discards_false_blocks_and_segments_after_a_full_one() {
    let mut rng = SmallRng::seed_from_u64(5);
    let noise = generate_noise(100_000, &mut rng);
    // Valid deflate blocks, as the content of stored blocks.
    let nested = compress_at_level(&noise, 6);
    let padded = [&noise[..1000], &vec![0; 2 * MAX_SEGMENT_BYTES], &noise].concat();
    for (expected, level) in [(nested, 0), (padded, 6)] {
        let compressed = compress_at_level(&expected, level);
        assert_eq!(count_accepted_segments(&compressed, 4), 1, "level {level}");
        assert!(decompress(&compressed, usize::MAX, 4) == Ok(expected), "level {level}");
    }
}

#[test]
fn parallel_decoder_reports_the_same_error_as_one_thread() {
    let mut rng = SmallRng::seed_from_u64(6);
    let members = [70_000, 3000, 40_000].map(|count| generate_noise(count, &mut rng));
    let valid: Vec<u8> = members.iter().flat_map(|member| compress_at_level(member, 6)).collect();
    for case in 0..150 {
        let mut compressed = valid.clone();
        let offset = rng.random_range(10..valid.len() - 300);
        match case % 3 {
            0 => compressed.truncate(offset),
            1 => compressed[offset] ^= 1 << rng.random_range(0..8),
            _ => rng.fill(&mut compressed[offset..offset + 300]),
        }
        let error = decompress(&compressed, usize::MAX, 1).err();
        let is_rejected = flate2::read::MultiGzDecoder::new(&compressed[..]).read_to_end(&mut Vec::new()).is_err();
        assert_eq!(error.is_some(), is_rejected, "case {case}");
        assert_eq!(decompress(&compressed, usize::MAX, 2 + case % 5).err(), error, "case {case}");
    }
}

#[test]
fn speculative_segment_rejects_a_match_before_the_start_of_its_member() {
    for (window_length, is_valid) in [(99, false), (100, true)] {
        let mut segment = Segment::default();
        segment.reset(None, MAX_SEGMENT_BYTES);
        segment.append(|output, _| output.copy_match(3, 100)).unwrap();
        assert_eq!(segment.try_set_window(&vec![7; window_length]), is_valid);
    }
}
