//! Tensor shapes in the form that `kernels/backward/common.cuh` declares.

use crate::geometry::GridShape;

/// Channels are padded with zeros to a multiple of this.
pub const PANEL_CHANNELS: usize = 32;
/// The number of channels in the 16 bytes that a thread moves at once.
pub const VECTOR_CHANNELS: usize = 8;

/// Returns the number of channels that a tensor with `channel_count` channels stores.
pub fn pad_channels(channel_count: usize) -> usize {
    channel_count.next_multiple_of(PANEL_CHANNELS)
}

/// Division of a value below 2³¹ by `value`, as a multiplication and a shift.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Divisor {
    value: u32,
    multiplier: u32,
    shift: u32,
}

impl Divisor {
    pub fn new(value: usize) -> Divisor {
        let shift = 31 + value.next_power_of_two().ilog2();
        Divisor { value: value as u32, multiplier: (1u64 << shift).div_ceil(value as u64) as u32, shift }
    }
}

/// The voxels of a batch of equal-sized samples. A tensor has a row for each.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Grid {
    lengths: [Divisor; 3],
    row_count: u32,
}

impl Grid {
    pub fn new(size: GridShape, sample_count: usize) -> Grid {
        Grid { lengths: size.map(Divisor::new), row_count: (size.iter().product::<usize>() * sample_count) as u32 }
    }

    /// Returns the size of one sample.
    pub fn get_size(&self) -> GridShape {
        self.lengths.map(|length| length.value as usize)
    }

    pub fn get_row_count(&self) -> usize {
        self.row_count as usize
    }

    /// Returns the grid of the 2×2×2 blocks that cover this one.
    pub fn get_block_grid(&self) -> Grid {
        let size = self.get_size();
        Grid::new(size.map(|length| length.div_ceil(2)), self.get_row_count() / size.iter().product::<usize>())
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;

    #[test]
    fn divisor_matches_integer_division() {
        let mut rng = SmallRng::seed_from_u64(1);
        for value in 1..2000 {
            let Divisor { multiplier, shift, .. } = Divisor::new(value as usize);
            let multiple = rng.random_range(1..(1u64 << 31) / value) * value;
            for dividend in [0, multiple - 1, multiple, (1 << 31) - 1] {
                assert_eq!((dividend * u64::from(multiplier)) >> shift, dividend / value, "{dividend} / {value}");
            }
        }
    }
}
