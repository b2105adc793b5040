//! Valid map files, in every variant of the format.

use std::collections::HashMap;
use std::f64::consts::PI;

use crai_batch::geometry::{Bounds, Point, Rotation, Vector, Volume, iter_indices};
use crai_batch::map::{self, GridSelection, MapFormat, MapOptions, MapStream, Placement, UnsupportedMap};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::common::shared;
use crate::file::{AXIS_ORDERS, MapFile, bzip2, gzip, read, relative_error, stream};

/// A reference implementation of separable resampling. `weight` takes a distance and a voxel size, in Å.
fn resample_reference(file: &MapFile, points: [usize; 3], weight: impl Fn(f64, f64) -> f64) -> Volume {
    (0..3).fold(file.volume.clone(), |volume, a| {
        let (count, step, mut size) = (volume.size[a], file.step[a], volume.size);
        size[a] = points[a];
        Volume::from_fn(size, |mut index| {
            let position = 2.0 * index[a] as f64;
            let (mut sum, mut total) = (0.0, 0.0);
            for voxel in 0..count {
                index[a] = voxel;
                let weight = weight(voxel as f64 * step - position, step);
                (sum, total) = (sum + weight * f64::from(volume.get_value(index)), total + weight);
            }
            if position > (count - 1) as f64 * step + 1e-6 { 0.0 } else { (sum / total) as f32 }
        })
    })
}

fn compute_lanczos_weight(distance: f64, step: f64) -> f64 {
    match PI * distance.abs() / step.max(2.0) {
        0.0 => 1.0,
        x if x < 4.0 * PI => 4.0 * x.sin() * (x / 4.0).sin() / (x * x),
        _ => 0.0,
    }
}

#[test]
fn resampling_matches_reference_for_every_encoding() {
    let mut rng = SmallRng::seed_from_u64(7);
    for case in 0..60 {
        let mut size = [0; 3].map(|_| rng.random_range(3..22));
        size[case % 3] = rng.random_range(2..90);
        let file = MapFile {
            step: [0; 3].map(|_| [0.5, 1.0, 1.0625, 2.0, 3.75, 5.0][rng.random_range(0..6)]),
            axes: AXIS_ORDERS[case / 10],
            mode: [0, 1, 2, 6, 12][case % 5],
            big_endian: case % 2 == 1,
            extended: [0, 80, 70_001][rng.random_range(0..3)],
            ..MapFile::random(size, 1.0, case as u64)
        };
        let compress = [<[u8]>::to_vec, gzip, bzip2][rng.random_range(0..3)];
        let options = MapOptions { grids: GridSelection::LanczosAndTrilinear, ..MapOptions::default() };
        let chunk_size = [1, 3, 1000, 1 << 20][rng.random_range(0..4)];
        let actual = stream(&compress(&file.bytes()), MapStream::new(MapFormat::Mrc, options), chunk_size).unwrap();
        assert_eq!((actual.header.size, actual.header.voxel_size), (size, file.step));

        let points = [0, 1, 2].map(|a| ((size[a] - 1) as f64 * file.step[a] / 2.0) as usize + 1);
        assert_eq!((actual.lanczos.volume.size, actual.header.get_grid_size()), (points, points), "case {case}");
        assert!(
            relative_error(
                &actual.lanczos.volume.data,
                &resample_reference(&file, points, compute_lanczos_weight).data
            ) < 1e-5,
            "{case}"
        );

        let points = [0, 1, 2].map(|a| (size[a] as f64 * file.step[a] / 2.0).ceil() as usize);
        let expected = resample_reference(&file, points, |distance, step| (1.0 - distance.abs() / step).max(0.0));
        let trilinear = actual.trilinear.unwrap().volume;
        assert_eq!(trilinear.size, points, "case {case}");
        assert!(relative_error(&trilinear.data, &expected.data) < 1e-5, "case {case}");
        assert_eq!(
            actual.header.get_grid_bytes(),
            4 * (trilinear.data.len() + actual.lanczos.volume.data.len()) as u64
        );
    }
}

#[test]
fn resampling_matches_reference_across_batches() {
    let file = MapFile { step: [1.5, 1.25, 0.75], ..MapFile::random([70, 66, 150], 1.0, 1) };
    let expected = resample_reference(&file, [52, 41, 56], compute_lanczos_weight);
    for axes in AXIS_ORDERS {
        let actual = MapFile { axes, ..file.clone() }.read().unwrap().lanczos.volume;
        assert!(relative_error(&actual.data, &expected.data) < 1e-5, "{axes:?}");
    }
}

#[test]
fn compressed_members_are_concatenated_and_padding_is_ignored() {
    let bytes = MapFile::random([9, 8, 7], 1.5, 2).bytes();
    let expected = read(&bytes, 1 << 20).unwrap().lanczos;
    for compress in [gzip, bzip2] {
        let members = [
            compress(&bytes[..500]),
            compress(&[]),
            compress(&bytes[500..2001]),
            compress(&bytes[2001..]),
            vec![0; 99],
        ];
        for chunk_size in [1, 1 << 20] {
            assert_eq!(read(&members.concat(), chunk_size).unwrap().lanczos, expected);
        }
    }
}

#[test]
fn machine_stamp_is_ignored() {
    for (mode, big_endian) in [(0, false), (0, true), (2, false), (2, true)] {
        let file = MapFile { mode, big_endian, ..MapFile::random([256, 3, 4], 2.0, 3) };
        for stamp in [b"DD\0\0", b"\x11\x11\0\0", b"\0\0\0\0", b"MAE "] {
            assert_eq!(file.clone().patched(212, stamp).read().unwrap().lanczos.volume, file.volume);
        }
    }
}

#[test]
fn origin_depends_on_suffix_as_in_chimerax() {
    let file =
        MapFile { starts: [-3, 4, 5], origin: [1.0, 2.0, 0.0], axes: [2, 0, 1], ..MapFile::random([6, 7, 8], 1.5, 4) };
    let origin = |file: &MapFile, name| file.read_as(name, MapOptions::default()).unwrap().lanczos.origin;
    let (header_origin, from_starts) = (Point::new(1.0, 2.0, 0.0), Point::new(-4.5, 6.0, 7.5));
    for name in ["a.mrc", "A.MRC.GZ", "a.rec", "a.dat", "a", "a.map.old", "map", "a.map/b.bz2"] {
        assert_eq!(origin(&file, name), header_origin, "{name}");
    }
    for name in ["a.map", "a.Map.gz", "a.mrc.ccp4.bz2"] {
        assert_eq!(origin(&file, name), from_starts, "{name}");
    }
    for unusable in [[0.0; 3], [f32::NAN, 1.0, 1.0], [1e30, 1.0, 1.0]] {
        assert_eq!(origin(&MapFile { origin: unusable, ..file.clone() }, "a.mrc"), from_starts);
    }
    assert_eq!(origin(&file.clone().patched(208, b"\0\0\0\0"), "a.mrc"), from_starts);
    assert_eq!(origin(&MapFile { starts: [161, 1, 1], ..file }, "a.map"), Point::origin());
}

#[test]
fn mode_0_signedness_matches_chimerax() {
    let file = MapFile {
        mode: 0,
        ..MapFile::random([4, 4, 4], 2.0, 5).mapped(|index, v| if index == [0; 3] { 200.0 } else { v })
    };
    let imod = |flags: u8| file.clone().patched(152, b"IMOD").patched(156, &[flags]);
    let old_style = file.clone().patched(208, b"\0\0\0\0");
    let cases = [
        (&file, "a.mrc", -56.0),
        (&old_style, "a.mrc", 200.0),
        (&old_style, "a.map", -56.0),
        (&imod(0), "a.mrc", 200.0),
        (&imod(1), "a.mrc", -56.0),
        (&imod(0), "a.map", -56.0),
        (&file, "a.rec", 55.0),
        (&imod(1), "a.rec", -56.0),
    ];
    for (index, (file, name, value)) in cases.into_iter().enumerate() {
        assert_eq!(file.read_as(name, MapOptions::default()).unwrap().lanczos.volume.data[0], value, "case {index}");
    }
}

#[test]
fn unset_axes_and_angles_use_defaults() {
    let file = MapFile { angles: [0.0; 3], ..MapFile::random([5, 6, 7], 2.0, 6) }.patched(64, &[0; 12]);
    assert_eq!(file.read().unwrap().lanczos.volume, file.volume);
}

#[test]
fn missing_extended_header_triggers_second_read() {
    let file = MapFile::random([5, 6, 7], 2.0, 7).patched(92, &[160]);
    let read_with_retry = |bytes: &[u8]| {
        map::read_with_extended_header_retry(MapOptions::default(), |options| {
            stream(bytes, MapStream::new(MapFormat::Ccp4, options), 100)
        })
    };
    for bytes in [file.bytes(), gzip(&file.bytes()), bzip2(&file.bytes())] {
        assert_eq!(read_with_retry(&bytes).unwrap().lanczos.volume, file.volume);
        assert!(read_with_retry(&bytes[..bytes.len() - 1]).unwrap_err().to_string().contains("truncated"));
    }
}

#[test]
fn voxel_size_option_overrides_header() {
    let file = MapFile { starts: [1, 2, 3], ..MapFile::random([5, 6, 7], 0.0, 8) };
    let actual = file.read_as("a.map", MapOptions { voxel_size: Some(2.0), ..MapOptions::default() }).unwrap().lanczos;
    assert_eq!((actual.origin, actual.volume), (Point::new(2.0, 4.0, 6.0), file.volume));
}

#[test]
fn crop_option_matches_cropped_file() {
    let file = MapFile { origin: [10.0, 0.0, -5.0], ..MapFile::random([30, 31, 32], 1.5, 9) };
    let cropped = Volume::from_fn([12, 21, 19], |[x, y, z]| file.volume.get_value([x + 4, y, z + 13]));
    let expected = MapFile { origin: [16.0, 0.0, 14.5], ..MapFile::new(cropped, 1.5) }.read().unwrap().lanczos;
    let crop = Some(Bounds { min: Point::new(15.0, -50.0, 14.0), max: Point::new(33.0, 30.5, 500.0) });
    for axes in AXIS_ORDERS {
        let actual =
            MapFile { axes, ..file.clone() }.read_as("a.mrc", MapOptions { crop, ..MapOptions::default() }).unwrap();
        assert_eq!((actual.header.size, actual.lanczos.origin), (file.volume.size, expected.origin));
        assert!(relative_error(&actual.lanczos.volume.data, &expected.volume.data) < 1e-5);
    }
}

#[test]
fn missing_values_are_replaced_by_solvent_level() {
    let inside = |index: [usize; 3]| (0..3).all(|a| ([3, 3, 70][a]..[60, 60, 80][a]).contains(&index[a]));
    let bump = |index: [usize; 3]| if (0..3).all(|a| index[a].abs_diff([30, 30, 75][a]) < 3) { 1.0 } else { 0.0 };
    for offset in [0.0, 500.0] {
        let clean = MapFile::new(Volume::from_fn([64, 64, 90], |index| offset + bump(index)), 1.5);
        let with_missing =
            clean.clone().mapped(|index, v| if inside(index) { v } else { [f32::NAN, f32::INFINITY][index[0] % 2] });
        let [clean, with_missing] = [clean, with_missing].map(|file| file.read().unwrap().lanczos.volume.data);
        assert!(clean.iter().zip(with_missing).all(|(a, b)| (a - b).abs() < 1e-3));
    }
}

#[test]
fn hot_voxel_is_replaced_before_resampling() {
    let file = MapFile::random([12, 13, 14], 3.5, 10);
    let clean = file.read().unwrap().lanczos.volume.data;
    for (hot_index, value) in [([0, 0, 0], 12_700.0), ([5, 6, 7], -12_700.0), ([11, 12, 13], 1e29)] {
        let hot = file
            .clone()
            .mapped(|index, v| if index == hot_index { value } else { v })
            .read()
            .unwrap()
            .lanczos
            .volume
            .data;
        assert!(clean.iter().zip(hot).all(|(a, b)| (a - b).abs() < 128.0));
    }
}

#[test]
fn written_map_round_trips() {
    let volume = MapFile::random([5, 6, 7], 2.0, 11).volume;
    let rotation = Rotation::from_scaled_axis(Vector::new(0.3, -1.0, 0.5));
    let mut bytes = Vec::new();
    map::write_mrc(
        &mut bytes,
        &volume,
        &Placement { rotation, ..Placement::from_cubic_voxels(Point::new(1.5, -2.0, 0.0), 2.0) },
    )
    .unwrap();
    let actual = read(&bytes, 100).unwrap();
    assert_eq!((actual.lanczos.origin, actual.lanczos.volume), (Point::new(1.5, -2.0, 0.0), volume));
    assert!(actual.header.rotation.angle_to(&rotation) < 1e-6);
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn third_party_files_match_their_index() {
    let index = std::fs::read_to_string(shared("maps/formats/index.tsv")).unwrap();
    let mut lines = index.lines().map(|line| line.split('\t'));
    let columns: Vec<&str> = lines.next().unwrap().collect();
    let mut matched_count = 0;
    for line in lines {
        let row: HashMap<&str, &str> = columns.iter().copied().zip(line).collect();
        let numbers = |column| row[column].split(',').map(|n| n.parse().unwrap()).collect::<Vec<f64>>();
        let (name, voxel, counts) = (row["file"], numbers("voxel"), numbers("n_crs"));
        let path = shared("maps/formats").join(name);
        let result = map::read_map(&path, MapOptions::default());
        let skip_reason = result.as_ref().err().and_then(|error| error.downcast_ref::<UnsupportedMap>());
        let file_axes = [1.0, 2.0, 3.0].map(|axis| numbers("mapcrs").iter().position(|&a| a == axis).unwrap());
        let [min, max, mean] = ["data_min", "data_max", "data_mean"].map(|column| numbers(column)[0]);
        if counts.contains(&1.0) {
            assert_eq!(skip_reason, Some(&UnsupportedMap::Image), "{name}");
        } else if voxel.contains(&0.0) {
            assert!(
                skip_reason.is_none() && format!("{:#}", result.unwrap_err()).contains("voxel size is zero"),
                "{name}"
            );
        } else if voxel.iter().any(|&edge| edge > 5.0) {
            assert!(matches!(skip_reason, Some(UnsupportedMap::CoarseVoxels(_))), "{name}");
        } else if numbers("angles") != [90.0; 3] {
            assert!(matches!(skip_reason, Some(UnsupportedMap::SkewedCell(_))), "{name}");
        } else if min == max {
            assert_eq!(skip_reason, Some(&UnsupportedMap::ConstantDensity), "{name}");
        } else {
            let header = result.unwrap().header;
            let header_origin = name.ends_with(".mrc") && numbers("origin") != [0.0; 3];
            for a in 0..3 {
                let origin =
                    if header_origin { numbers("origin")[a] } else { numbers("nstart")[file_axes[a]] * voxel[a] };
                assert!((header.voxel_size[a] - voxel[a]).abs() + (header.origin[a] - origin).abs() < 2e-3, "{name}");
            }
        }

        // With a voxel size of 2 Å, resampling is the identity and returns the file's values.
        let Ok(actual) = map::read_map(&path, MapOptions { voxel_size: Some(2.0), ..MapOptions::default() }) else {
            continue;
        };
        let volume = actual.lanczos.volume;
        assert_eq!(volume.size, file_axes.map(|i| counts[i] as usize), "{name}");
        let values = || iter_indices(volume.size).map(|index| f64::from(volume.get_value(index)));
        let actual = [values().fold(f64::MAX, f64::min), values().fold(f64::MIN, f64::max)];
        let errors = [actual[0] - min, actual[1] - max, values().sum::<f64>() / volume.data.len() as f64 - mean];
        assert!(errors.iter().all(|error| error.abs() < 1e-4 * (max - min)), "{name}: {errors:?}");
        matched_count += 1;
    }
    assert_eq!(matched_count, 17);
}
