//! Resampling of a grid whose map had a wrong voxel size.

use rayon::prelude::*;

use super::grid::GRID_SPACING_ANGSTROM;
use super::taps::{ResamplingKernel, Taps};
use crate::geometry::Volume;
use crate::numeric::simd::{dispatch_simd, sum_weighted_rows};

/// Returns the 2 Å grid of `volume`, whose voxels measure `scale` × 2 Å. The first voxels of both coincide.
pub fn rescale_volume(volume: &Volume, scale: f64) -> Volume {
    let taps = volume.size.map(|length| Taps::new(ResamplingKernel::Lanczos, length, scale * GRID_SPACING_ANGSTROM));
    let size = taps.each_ref().map(Taps::len);
    let mut data = vec![0.0; size[0] * volume.size[1] * volume.size[2]];
    data.par_chunks_mut(size[0]).zip(volume.data.par_chunks(volume.size[0])).for_each(|(output, row)| {
        for (point, value) in output.iter_mut().enumerate() {
            let (first, weights) = taps[0].get_weights(point);
            *value = weights.iter().zip(&row[first..]).map(|(weight, value)| weight * value).sum();
        }
    });
    for (axis, stride) in [(1, size[0]), (2, size[0] * size[1])] {
        let input_length = volume.size[axis];
        let mut resampled = vec![0.0; data.len() / input_length * size[axis]];
        resampled.par_chunks_mut(stride).enumerate().for_each(|(index, output)| {
            let (first, weights) = taps[axis].get_weights(index % size[axis]);
            let rows = &data[(index / size[axis] * input_length + first) * stride..];
            dispatch_simd(
                #[inline(always)]
                || sum_weighted_rows(output, weights, |k| &rows[k * stride..]),
            );
        });
        data = resampled;
    }
    Volume { size, data }
}
