//! Corrupt map files, and valid ones that are skipped.

use std::io::Write;

use crai_batch::error::ErrorKind;
use crai_batch::geometry::{Bounds, Point, Volume};
use crai_batch::map::{MapFormat, MapOptions, MapStream, UnsupportedMap};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::file::{MapFile, bzip2, gzip, read};

fn create_valid_map() -> MapFile {
    MapFile::random([12, 13, 14], 1.5, 0)
}

fn create_patched_map(offset: usize, words: &[i32]) -> MapFile {
    create_valid_map().patched(offset, &words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>())
}

#[track_caller]
fn assert_fails(bytes: &[u8], expected_message: &str) {
    for chunk_size in [1, 1 << 20] {
        let error = read(bytes, chunk_size).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidMap && error.to_string().contains(expected_message), "{error}");
    }
}

#[test]
fn error_names_the_format_of_a_non_map_file() {
    let page = "\n<!DOCTYPE html><html><body>404 Not Found</body></html>\n";
    assert_fails(b"", "empty");
    assert_fails(&gzip(b""), "empty");
    assert_fails(page.as_bytes(), "HTML");
    assert_fails(page.repeat(100).as_bytes(), "HTML");
    assert_fails(&gzip(page.as_bytes()), "HTML");
    assert_fails(b"version https://git-lfs.github.com/spec/v1\n", "text");
    assert_fails(&[0; 5000], "header is corrupt");
    assert_fails(&gzip(&gzip(&create_valid_map().bytes())), "compressed twice");
    assert_fails(&[b"PK\x03\x04", &[0; 2000][..]].concat(), "zip");
}

#[test]
fn truncation_is_detected_at_any_offset() {
    let plain = create_valid_map().bytes();
    for bytes in [gzip(&plain), bzip2(&plain), plain] {
        for length in [8, 600, 1024, bytes.len() / 2, bytes.len() - 8, bytes.len() - 1] {
            assert_fails(&bytes[..length], "truncated");
        }
    }
}

#[test]
fn checksum_is_verified_with_and_without_crop() {
    let mut bytes = gzip(&create_valid_map().bytes());
    let checksum = bytes.len() - 8;
    bytes[checksum] ^= 1;
    assert_fails(&bytes, "CRC");
    let crop = Some(Bounds { min: Point::origin(), max: Point::new(5.0, 5.0, 5.0) });
    let cropped =
        crate::file::stream(&bytes, MapStream::new(MapFormat::Mrc, MapOptions { crop, ..MapOptions::default() }), 100);
    assert!(cropped.unwrap_err().to_string().contains("CRC"));
}

#[test]
fn invalid_header_fails_without_voxel_data() {
    let get_header = |file: MapFile| file.bytes()[..1024].to_vec();
    assert_fails(&get_header(create_patched_map(0, &[60_000; 3])), "60000 × 60000 × 60000");
    assert_fails(&get_header(create_patched_map(0, &[5000, 10, 10])), "limit is 4096");
    assert_fails(&get_header(create_patched_map(0, &[4000; 3])), "limit is 2048³");
    assert_fails(&get_header(create_patched_map(4, &[-1])), "corrupt");
    assert_fails(&get_header(create_patched_map(12, &[77])), "mode 77");
    assert_fails(&get_header(create_patched_map(92, &[-4])), "extended header");
    assert_fails(&get_header(create_patched_map(28, &[0; 3])), "voxel size is zero");
    assert_fails(&get_header(create_patched_map(40, &[0; 3])), "voxel size is zero");
    assert_fails(&get_header(MapFile { step: [1.0, f64::NAN, 1.0], ..create_valid_map() }), "voxel size");
    assert_fails(&get_header(MapFile { step: [0.004; 3], ..create_valid_map() }), "voxel size");
}

#[test]
fn float_data_with_narrower_mode_is_rejected() {
    for mode in [0u8, 1, 6, 12] {
        let bytes = MapFile::random([16; 3], 1.0, 0).patched(12, &[mode]).bytes();
        assert_fails(&bytes, "check its mode and size");
        assert_fails(&gzip(&bytes), "check its mode and size");
    }
}

#[test]
fn unsupported_map_is_skipped_with_its_reason() {
    let cases = [
        (MapFile::random([20, 20, 1], 0.0, 0), UnsupportedMap::Image),
        (create_patched_map(88, &[401]).patched(36, &[7]), UnsupportedMap::VolumeStack),
        (create_patched_map(12, &[4]), UnsupportedMap::NotDensity(4)),
        (MapFile { step: [1.0, 1.0, 5.5], ..create_valid_map() }, UnsupportedMap::CoarseVoxels(5.5)),
        (
            MapFile { angles: [90.0, 90.0, 120.0], ..create_valid_map() },
            UnsupportedMap::SkewedCell([90.0, 90.0, 120.0]),
        ),
        (create_valid_map().mapped(|_, _| 3.7), UnsupportedMap::ConstantDensity),
        (create_valid_map().mapped(|_, _| f32::NAN), UnsupportedMap::ConstantDensity),
        (
            create_valid_map().mapped(|index, _| if index[0] < 3 { f32::NAN } else { 1.0 }),
            UnsupportedMap::ConstantDensity,
        ),
    ];
    for (file, expected) in cases {
        for bytes in [gzip(&file.bytes()), bzip2(&file.bytes()), file.bytes()] {
            let error = read(&bytes, 100).unwrap_err();
            assert!(matches!(error.kind(), ErrorKind::Skipped(_)), "{error}");
            assert_eq!(error.downcast_ref(), Some(&expected));
        }
        assert_fails(gzip(&file.bytes()).split_last().unwrap().1, "truncated");
    }
}

#[test]
fn crop_outside_the_map_fails() {
    for corner in [-100.0, 100.0] {
        let crop = Bounds::from_points([Point::new(corner, 5.0, 5.0)]).map(|bounds| bounds.expand_by(25.0));
        let error = create_valid_map().read_as("a.mrc", MapOptions { crop, ..MapOptions::default() }).unwrap_err();
        assert!(error.to_string().contains("outside the map"), "{error}");
    }
}

#[test]
fn corrupt_header_gives_error_or_finite_density() {
    let mut rng = SmallRng::seed_from_u64(1);
    let valid = create_valid_map().bytes();
    let mut accepted_count = 0;
    for _ in 0..400 {
        let mut bytes = valid.clone();
        (0..3).for_each(|_| bytes[rng.random_range(0..96)] = rng.random());
        match read(&bytes, 777) {
            Ok(map) => {
                assert!(map.lanczos.volume.data.iter().all(|value| value.is_finite()));
                accepted_count += 1;
            }
            Err(error) => assert!(matches!(error.kind(), ErrorKind::InvalidMap | ErrorKind::Skipped(_)), "{error}"),
        }
    }
    // About half of these header bytes do not affect validity.
    assert!((40..360).contains(&accepted_count), "{accepted_count}");
}

#[test]
fn corrupt_gzip_byte_fails_unless_it_is_metadata() {
    let mut rng = SmallRng::seed_from_u64(1);
    let compressed = gzip(&create_valid_map().bytes());
    let expected = create_valid_map().read().unwrap().lanczos;
    for offset in (4..100).chain((0..300).map(|_| rng.random_range(100..compressed.len() - 10))) {
        let mut bytes = compressed.clone();
        bytes[offset] ^= 0x10;
        match read(&bytes, 777) {
            Ok(map) => assert_eq!(map.lanczos, expected, "offset {offset}"),
            // Bytes 4 to 9 are the modification time and the operating system.
            Err(error) => assert!(error.kind() == ErrorKind::InvalidMap && offset >= 10, "offset {offset}: {error}"),
        }
    }
}

#[test]
fn every_header_bit_flip_inside_gzip_fails_and_is_not_skipped() {
    let valid = MapFile::random([3, 5, 9], 3.0, 0).bytes();
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    encoder.write_all(&valid).unwrap();
    let compressed = encoder.finish().unwrap();
    let header_offset = compressed.windows(96).position(|window| *window == valid[..96]).unwrap();
    for bit in 0..8 * 96 {
        let mut bytes = compressed.clone();
        bytes[header_offset + bit / 8] ^= 1 << (bit % 8);
        assert_eq!(read(&bytes, 500).unwrap_err().kind(), ErrorKind::InvalidMap, "bit {bit}");
    }
}

/// Returns `count` centred images with random lobes and noise, under a header like cryoSPARC's: ISPG 0 and MZ > 1.
fn create_stack(edge_length: usize, count: usize, noise_amplitude: f32) -> MapFile {
    let mut rng = SmallRng::seed_from_u64(count as u64);
    let mut draw_offset = || rng.random_range(0.3..0.7) * edge_length as f32;
    let lobes: Vec<[[f32; 2]; 6]> = (0..count).map(|_| [0; 6].map(|_| [draw_offset(), draw_offset()])).collect();
    let volume = Volume::from_fn([edge_length, edge_length, count], |[x, y, image]| {
        let sum_lobe = |&[u, v]: &[f32; 2]| (-((x as f32 - u).powi(2) + (y as f32 - v).powi(2)) / 40.0).exp();
        lobes[image].iter().map(sum_lobe).sum::<f32>() + noise_amplitude * rng.random_range(-1.0..1.0)
    });
    MapFile::new(volume, 1.5).patched(88, &[0])
}

#[test]
fn image_stacks_are_skipped_whichever_header_they_have() {
    let stacks = [
        ("MZ of 1", create_valid_map().patched(88, &[0]).patched(36, &[1])),
        ("long", create_patched_map(0, &[256, 256, 50_000]).patched(88, &[0])),
        ("particles", create_stack(48, 300, 10.0)),
        ("class averages", create_stack(64, 50, 0.05)),
        ("three class averages", create_stack(64, 3, 0.05)),
        ("cubic class averages", create_stack(64, 64, 0.05)),
        ("cubic particles with a signal-to-noise ratio of 0.02", create_stack(64, 64, 3.0)),
    ];
    for (name, stack) in stacks {
        assert_eq!(stack.read().unwrap_err().downcast_ref(), Some(&UnsupportedMap::Image), "{name}");
    }
}

#[test]
fn volumes_with_space_group_0_are_not_stacks() {
    let wave = |[x, y, z]: [usize; 3], noise: f32| (0.2 * (x + y + z) as f32).sin() + noise / 128.0;
    let unit_sampling = MapFile::random([12, 13, 14], 0.1, 0).patched(28, &1_i32.to_le_bytes().repeat(3));
    for volume in [MapFile::random([40, 40, 70], 1.5, 0).mapped(wave), MapFile::random([40; 3], 1.5, 0), unit_sampling]
    {
        volume.patched(88, &[0]).read().unwrap();
    }
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn experimental_maps_with_stack_like_headers_are_not_stacks() {
    let mut checked_count = 0;
    for directory in ["maps/antibody", "maps/no-antibody"] {
        for entry in std::fs::read_dir(crate::common::shared(directory)).unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            if !name.ends_with(".mrc.gz") && !name.ends_with(".map.gz") {
                continue;
            }
            // Square sections in a non-cubic box meet the least strict condition for a stack.
            let volume = MapFile::shared(&format!("{directory}/{name}")).volume;
            let edge_length = volume.size[0].min(volume.size[1]);
            let size = [edge_length, edge_length, volume.size[2] - usize::from(volume.size[2] == edge_length)];
            let result =
                MapFile::new(Volume::from_fn(size, |index| volume.get_value(index)), 1.0).patched(88, &[0]).read();
            assert!(result.is_ok(), "{name}: {:?}", result.err());
            checked_count += 1;
        }
    }
    assert!(checked_count >= 30, "{checked_count}");
}
