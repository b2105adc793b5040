//! In-place decoding of one section to floats, and replacement of missing values and hot voxels.

use std::ops::Range;

use crate::numeric::simd::dispatch_simd;

/// Values of this magnitude or more count as missing, like NaN, because their sums could overflow.
const MAX_MAGNITUDE: f32 = 1e30;
/// A voxel is hot if it deviates from the solvent level this many times more than every other voxel of its section.
/// Real density is never that sharp, and resampling would spread the outlier over hundreds of voxels.
const HOT_VOXEL_RATIO: f32 = 10.0;
/// A repeated value is a fill value if it deviates this many times more than every other value of its section.
const FILL_VALUE_RATIO: f32 = 100.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteOrder {
    Little,
    Big,
}

impl ByteOrder {
    #[inline(always)]
    pub fn to_little_endian<const N: usize>(self, mut bytes: [u8; N]) -> [u8; N] {
        if self == ByteOrder::Big {
            bytes.reverse();
        }
        bytes
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VoxelType {
    I8,
    U8,
    /// The convention of IMOD tomograms, in which high density has low values.
    InvertedU8,
    I16,
    U16,
    F16,
    F32,
}

impl VoxelType {
    pub fn get_byte_count(self) -> usize {
        match self {
            VoxelType::I8 | VoxelType::U8 | VoxelType::InvertedU8 => 1,
            VoxelType::I16 | VoxelType::U16 | VoxelType::F16 => 2,
            VoxelType::F32 => 4,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    pub voxel_type: VoxelType,
    pub byte_order: ByteOrder,
}

impl Encoding {
    /// Returns whether the file's bytes are native-endian `f32` values, which need no decoding.
    pub fn is_native(self) -> bool {
        self.voxel_type == VoxelType::F32 && (self.byte_order == ByteOrder::Little) == cfg!(target_endian = "little")
    }

    /// Replaces the raw bytes at the start of `section` with their values.
    pub fn decode(self, section: &mut [f32]) {
        let byte_order = self.byte_order;
        match self.voxel_type {
            VoxelType::F32 => convert_in_place(section, |bytes| f32::from_le_bytes(byte_order.to_little_endian(bytes))),
            VoxelType::I8 => convert_in_place(section, |bytes| i8::from_le_bytes(bytes).into()),
            VoxelType::U8 => convert_in_place(section, |[byte]| byte.into()),
            VoxelType::InvertedU8 => convert_in_place(section, |[byte]| (255 - byte).into()),
            VoxelType::I16 => {
                convert_in_place(section, |bytes| i16::from_le_bytes(byte_order.to_little_endian(bytes)).into())
            }
            VoxelType::U16 => {
                convert_in_place(section, |bytes| u16::from_le_bytes(byte_order.to_little_endian(bytes)).into())
            }
            VoxelType::F16 => convert_in_place(section, |bytes| {
                half::f16::from_le_bytes(byte_order.to_little_endian(bytes)).to_f32_const()
            }),
        }
    }
}

/// Converts from the last block to the first, so that no output overwrites unread input.
fn convert_in_place<const N: usize>(section: &mut [f32], convert: impl Fn([u8; N]) -> f32) {
    const BLOCK_LENGTH: usize = 1024;
    let mut raw_values = [[0; N]; BLOCK_LENGTH];
    for start in (0..section.len()).step_by(BLOCK_LENGTH).rev() {
        let end = (start + BLOCK_LENGTH).min(section.len());
        raw_values[..end - start].copy_from_slice(&bytemuck::cast_slice(section).as_chunks().0[start..end]);
        dispatch_simd(
            #[inline(always)]
            || {
                for (out, &bytes) in section[start..end].iter_mut().zip(&raw_values) {
                    *out = convert(bytes);
                }
            },
        );
    }
}

/// Returns the median of a sample of the non-missing values. For the first section that has any, this estimates the
/// solvent level.
pub fn estimate_solvent_level(section: &[f32]) -> Option<f32> {
    let present = section.iter().copied().filter(is_present);
    let mut sample: Vec<f32> = present.step_by((section.len() / 8192) | 1).collect();
    let middle = sample.len() / 2;
    (!sample.is_empty()).then(|| *sample.select_nth_unstable_by(middle, f32::total_cmp).1)
}

/// Within `columns` and `rows`, replaces missing values and fill values with `solvent_level`, and interpolates at most
/// one hot voxel.
/// Returns the minimum and maximum of the result.
pub fn replace_invalid_values(
    section: &mut [f32],
    width: usize,
    [columns, rows]: [Range<usize>; 2],
    solvent_level: f32,
) -> [f32; 2] {
    let get_row_range = |row: usize| row * width + columns.start..row * width + columns.end;
    let mut ranges: Vec<[f32; 2]> =
        rows.clone().map(|row| fill_missing(&mut section[get_row_range(row)], solvent_level)).collect();

    let get_deviation = |value: f32| (value - solvent_level).abs();
    let (peak_row, peak, other_rows_peak) =
        find_two_largest(ranges.iter().map(|&[low, high]| get_deviation(low).max(get_deviation(high))));
    if peak > HOT_VOXEL_RATIO * other_rows_peak {
        let row = &mut section[get_row_range(rows.start + peak_row)];
        let (column, _, other_columns_peak) = find_two_largest(row.iter().map(|&value| get_deviation(value)));
        if peak > HOT_VOXEL_RATIO * other_columns_peak {
            let get_neighbour = |position: usize| row.get(position).copied().unwrap_or(solvent_level);
            row[column] = (get_neighbour(column.wrapping_sub(1)) + get_neighbour(column + 1)) / 2.0;
            ranges[peak_row] = fill_missing(row, solvent_level);
        }
    }

    let range = ranges.iter().copied().fold(EMPTY_RANGE, merge_ranges);
    let extreme = range[usize::from(get_deviation(range[1]) > get_deviation(range[0]))];
    let is_ordinary = |value: f32| FILL_VALUE_RATIO * get_deviation(value) < get_deviation(extreme);
    let is_separated = |values: &[f32]| values.iter().all(|&value| value == extreme || is_ordinary(value));
    // A binary mask has no third value, and zero is the level of a mask.
    let is_noise = |&value: &f32| value != solvent_level && value != extreme;
    if extreme == 0.0
        || !is_separated(ranges.as_flattened())
        || !ranges.as_flattened().iter().any(is_noise)
        || !rows.clone().all(|row| is_separated(&section[get_row_range(row)]))
    {
        return range;
    }
    let replace_row = |row: usize| {
        let row = &mut section[get_row_range(row)];
        row.iter_mut().filter(|value| **value == extreme).for_each(|value| *value = solvent_level);
        find_min_max(row)
    };
    rows.map(replace_row).fold(EMPTY_RANGE, merge_ranges)
}

pub const EMPTY_RANGE: [f32; 2] = [f32::INFINITY, f32::NEG_INFINITY];

#[inline(always)]
pub fn merge_ranges(a: [f32; 2], b: [f32; 2]) -> [f32; 2] {
    [if b[0] < a[0] { b[0] } else { a[0] }, if b[1] > a[1] { b[1] } else { a[1] }]
}

/// Returns the index of the largest value, that value, and the second largest.
fn find_two_largest(values: impl Iterator<Item = f32>) -> (usize, f32, f32) {
    values.enumerate().fold((0, 0.0, 0.0), |(position, first, second), (index, value)| {
        if value > first { (index, value, first) } else { (position, first, second.max(value)) }
    })
}

/// Replaces missing values with `solvent_level`, and returns the minimum and maximum of `row`.
fn fill_missing(row: &mut [f32], solvent_level: f32) -> [f32; 2] {
    let range = find_min_max(row);
    if range.iter().all(is_present) {
        return range;
    }
    row.iter_mut().for_each(|value| *value = if is_present(value) { *value } else { solvent_level });
    find_min_max(row)
}

fn is_present(value: &f32) -> bool {
    value.abs() < MAX_MAGNITUDE
}

/// Returns the minimum and maximum in the total order of floats, which has NaN at both ends.
fn find_min_max(row: &[f32]) -> [f32; 2] {
    dispatch_simd(
        #[inline(always)]
        || {
            // Integer minima vectorise and float minima do not. Flipping the bits of negatives preserves the order.
            let flip_negative = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
            let (mut low, mut high) = (i32::MAX, i32::MIN);
            for value in row {
                let key = flip_negative(value.to_bits() as i32);
                (low, high) = (low.min(key), high.max(key));
            }
            [low, high].map(|key| f32::from_bits(flip_negative(key) as u32))
        },
    )
}
