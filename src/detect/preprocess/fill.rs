//! Replacement of a fill value, such as −9999, that marks a region of a map as having no data.

use crate::geometry::Volume;
use crate::numeric::statistics::{sample_indices, sample_values, select_rank};

/// The relative error with which resampling reproduces a constant.
const CONSTANT_TOLERANCE: f32 = 1e-5;
/// The number of samples that must lie in constant regions: 0.05% of the map.
const MIN_CONSTANT_SAMPLE_COUNT: usize = 8;
/// A fill value is further from the solvent level than this many widths of the densest quarter of the other values.
/// For Gaussian noise that is 32 σ.
const MIN_DISTANCE_WIDTHS: f32 = 50.0;

/// Replaces a region that has a fill value by the solvent level, and returns whether there was one.
///
/// Voxels within `ringing_radius` of it are also replaced, because resampling has spread the fill value to them.
pub fn replace_fill_value(volume: &mut Volume, ringing_radius: usize) -> bool {
    let Some((fill_value, solvent_level)) = find_fill_value(volume) else { return false };
    let is_fill = |value: &f32| (value - solvent_level) / (fill_value - solvent_level) > 0.25;
    let mut is_replaced: Vec<bool> = volume.data.iter().map(is_fill).collect();
    let mut stride = 1;
    for length in volume.size {
        let mut dilated = is_replaced.clone();
        for (dilated, line) in dilated.chunks_mut(stride * length).zip(is_replaced.chunks(stride * length)) {
            for shift in (1..=ringing_radius.min(length)).map(|distance| distance * stride) {
                dilated.iter_mut().zip(&line[shift..]).for_each(|(target, source)| *target |= source);
                dilated[shift..].iter_mut().zip(line).for_each(|(target, source)| *target |= source);
            }
        }
        (is_replaced, stride) = (dilated, stride * length);
    }
    for (value, is_replaced) in volume.data.iter_mut().zip(is_replaced) {
        *value = if is_replaced { solvent_level } else { *value };
    }
    true
}

/// Returns the fill value and the solvent level of the rest of the map.
fn find_fill_value(Volume { size, data }: &Volume) -> Option<(f32, f32)> {
    let is_close = |a: f32, b: f32| (a - b).abs() < CONSTANT_TOLERANCE * b.abs();
    let is_constant = |&index: &usize| {
        // Two axes suffice, because resampling leaves a thin layer constant only within its planes.
        let neighbors = [1, size[0], size[0] * size[1]].into_iter().filter_map(|stride| data.get(index + stride));
        neighbors.filter(|&&neighbor| is_close(neighbor, data[index])).count() >= 2
    };
    let mut constants: Vec<f32> = sample_indices(data.len()).filter(is_constant).map(|index| data[index]).collect();
    let constant_count = constants.len();
    if constant_count < MIN_CONSTANT_SAMPLE_COUNT {
        return None;
    }
    let fill_value = select_rank(&mut constants, constant_count / 2);
    let mut others: Vec<f32> = sample_values(data).filter(|&value| !is_close(value, fill_value)).collect();
    others.sort_unstable_by(f32::total_cmp);
    let get_width = |window: &[f32]| window[window.len() - 1] - window[0];
    let densest = others.windows(others.len() / 4 + 8).min_by(|a, b| get_width(a).total_cmp(&get_width(b)))?;
    let solvent_level = densest[densest.len() / 2];
    // Over a noise-free solvent, a higher constant is saturated density.
    if get_width(densest) == 0.0 && fill_value > solvent_level {
        return None;
    }
    // The second condition excludes a constant solvent around flat density.
    let distance = (fill_value - solvent_level).abs();
    (distance > MIN_DISTANCE_WIDTHS * get_width(densest) && fill_value.abs() > 2.0 * solvent_level.abs())
        .then_some((fill_value, solvent_level))
}
