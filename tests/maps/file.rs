//! An MRC writer for tests, independent of the library's, that covers every variant of the format.

use std::io::{Read, Write};

use crai_batch::geometry::{GridShape, Volume, iter_indices};
use crai_batch::map::{MapFormat, MapOptions, MapStream, ResampledMap};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

pub const AXIS_ORDERS: [[usize; 3]; 6] = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];

/// The content of a map file. All triples are in x, y, z order.
#[derive(Clone)]
pub struct MapFile {
    pub volume: Volume,
    pub step: [f64; 3],
    pub starts: [i32; 3],
    pub origin: [f32; 3],
    pub angles: [f32; 3],
    /// The spatial axis of columns, rows and sections.
    pub axes: [usize; 3],
    pub mode: i32,
    pub big_endian: bool,
    pub extended: usize,
    /// Offsets and bytes that overwrite the encoded header.
    pub patches: Vec<(usize, Vec<u8>)>,
}

impl MapFile {
    pub fn new(volume: Volume, step: f64) -> MapFile {
        MapFile {
            volume,
            step: [step; 3],
            starts: [0; 3],
            origin: [0.0; 3],
            angles: [90.0; 3],
            axes: [0, 1, 2],
            mode: 2,
            big_endian: false,
            extended: 0,
            patches: Vec::new(),
        }
    }

    /// Creates a map of random integers that every mode can represent.
    pub fn random(size: GridShape, step: f64, seed: u64) -> MapFile {
        let mut rng = SmallRng::seed_from_u64(seed);
        MapFile::new(Volume::from_fn(size, |_| rng.random_range(0..128) as f32), step)
    }

    /// Loads a gzipped little-endian float map from the reference data.
    pub fn shared(relative: &str) -> MapFile {
        let mut bytes = Vec::new();
        let file = std::fs::File::open(crate::common::shared(relative)).unwrap();
        flate2::read::GzDecoder::new(file).read_to_end(&mut bytes).unwrap();
        let words = bytes.as_chunks::<4>().0;
        let (read_int, read_float) = (|i: usize| i32::from_le_bytes(words[i]), |i: usize| f32::from_le_bytes(words[i]));
        assert_eq!(read_int(3), 2);
        let file_axes = [1, 2, 3].map(|axis| (0..3).find(|&i| read_int(16 + i) == axis).unwrap());
        let strides = file_axes.map(|i| (0..i).map(|j| read_int(j) as usize).product::<usize>());
        let first = 256 + read_int(23) as usize / 4;
        let value = |index: [usize; 3]| read_float(first + (0..3).map(|a| index[a] * strides[a]).sum::<usize>());
        MapFile {
            step: [0, 1, 2].map(|a| f64::from(read_float(10 + a)) / f64::from(read_int(7 + a))),
            starts: file_axes.map(|i| read_int(4 + i)),
            origin: [49, 50, 51].map(read_float),
            ..MapFile::new(Volume::from_fn(file_axes.map(|i| read_int(i) as usize), value), 1.0)
        }
    }

    pub fn patched(mut self, offset: usize, bytes: &[u8]) -> MapFile {
        self.patches.push((offset, bytes.to_vec()));
        self
    }

    pub fn mapped(mut self, transform: impl Fn([usize; 3], f32) -> f32) -> MapFile {
        self.volume = Volume::from_fn(self.volume.size, |index| transform(index, self.volume.get_value(index)));
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let size = self.volume.size;
        let mut bytes = Vec::new();
        let append_value = |bytes: &mut Vec<u8>, little_endian: &[u8]| match self.big_endian {
            true => bytes.extend(little_endian.iter().rev()),
            false => bytes.extend(little_endian),
        };
        let mut words = [0u32; 256];
        for (i, axis) in self.axes.into_iter().enumerate() {
            words[i] = size[axis] as u32;
            words[4 + i] = self.starts[axis] as u32;
            // The cell is twice the box, so that dividing by the box size instead of MX gives a wrong voxel size.
            words[7 + i] = 2 * size[i] as u32;
            words[10 + i] = ((2.0 * size[i] as f64 * self.step[i]) as f32).to_bits();
            words[13 + i] = self.angles[i].to_bits();
            words[16 + i] = axis as u32 + 1;
            words[49 + i] = self.origin[i].to_bits();
        }
        (words[3], words[22], words[23]) = (self.mode as u32, 1, self.extended as u32);
        words.iter().for_each(|word| append_value(&mut bytes, &word.to_le_bytes()));
        bytes[208..214].copy_from_slice(if self.big_endian { b"MAP \x11\x11" } else { b"MAP DD" });
        for (offset, patch) in &self.patches {
            bytes[*offset..offset + patch.len()].copy_from_slice(patch);
        }
        bytes.resize(1024 + self.extended, 0x7f);
        let file_axes = [0, 1, 2].map(|axis| self.axes.iter().position(|&a| a == axis).unwrap());
        for index in iter_indices(self.axes.map(|a| size[a])) {
            let value = self.volume.get_value(file_axes.map(|i| index[i]));
            match self.mode {
                0 => bytes.push(value.round() as i32 as u8),
                1 | 6 => append_value(&mut bytes, &(value.round() as i32 as u16).to_le_bytes()),
                12 => append_value(&mut bytes, &half::f16::from_f32(value).to_le_bytes()),
                _ => append_value(&mut bytes, &value.to_le_bytes()),
            }
        }
        bytes
    }

    pub fn read(&self) -> crai_batch::error::Result<ResampledMap> {
        self.read_as("map.mrc", MapOptions::default())
    }

    pub fn read_as(&self, name: &str, options: MapOptions) -> crai_batch::error::Result<ResampledMap> {
        stream(&self.bytes(), MapStream::new(MapFormat::from_file_name(name), options), 1 << 16)
    }
}

pub fn stream(bytes: &[u8], mut stream: MapStream, chunk_size: usize) -> crai_batch::error::Result<ResampledMap> {
    for chunk in bytes.chunks(chunk_size) {
        stream.push(chunk)?;
        if stream.header().is_some() {
            stream.begin_body()?;
        }
    }
    stream.finish()
}

pub fn read(bytes: &[u8], chunk_size: usize) -> crai_batch::error::Result<ResampledMap> {
    stream(bytes, MapStream::new(MapFormat::Mrc, MapOptions::default()), chunk_size)
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn bzip2(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn relative_error(actual: &[f32], reference: &[f32]) -> f64 {
    assert_eq!(actual.len(), reference.len());
    let difference: f64 = actual.iter().zip(reference).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    (difference / reference.iter().map(|&b| f64::from(b).powi(2)).sum::<f64>()).sqrt()
}
