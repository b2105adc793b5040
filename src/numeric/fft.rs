//! The 3D discrete Fourier transform, which can skip the frequencies outside a band.

use std::cell::RefCell;

use rayon::prelude::*;
pub use rustfft::num_complex::Complex32;
use rustfft::{Fft, FftDirection, FftPlanner};

use crate::geometry::GridShape;

/// The number of rows that are transposed together, which fills two cache lines of each output row.
const BLOCK_ROW_COUNT: usize = 16;
/// A smaller volume is transformed on one thread, because other threads then work on other volumes.
const MIN_VALUES_PER_TASK: usize = 1 << 19;

thread_local! {
    /// Caches the twiddle factors of each length.
    static PLANNER: RefCell<FftPlanner<f32>> = RefCell::new(FftPlanner::new());
}

/// The lowest frequencies of a volume.
///
/// Along an axis with `n` coefficients, indices up to `n / 2` are the non-negative wave numbers, and the rest are the
/// negative ones in ascending order. The x axis varies fastest.
#[derive(Clone)]
pub struct Spectrum {
    pub coefficients: Vec<Complex32>,
    /// The number of coefficients along each axis.
    pub shape: GridShape,
    volume_shape: GridShape,
    scratch: Vec<Complex32>,
}

impl Spectrum {
    /// Transforms `values`, which have `volume_shape`, without normalisation. It keeps the frequencies whose components
    /// are at most `max_frequency` cycles per voxel; 0.5 keeps all.
    pub fn compute(mut values: Vec<Complex32>, volume_shape: GridShape, max_frequency: f32) -> Spectrum {
        let shape = volume_shape.map(|length| (2 * (max_frequency * length as f32) as usize + 1).min(length));
        let mut scratch = Vec::new();
        transform_axes(&mut values, &mut scratch, volume_shape, shape, FftDirection::Forward);
        Spectrum { coefficients: values, shape, volume_shape, scratch }
    }

    /// Returns the frequency of each index along `axis`, in cycles per voxel.
    pub fn list_frequencies(&self, axis: usize) -> Vec<f32> {
        let count = self.shape[axis];
        let get_wave_number = |index: usize| index as f32 - if 2 * index > count { count as f32 } else { 0.0 };
        (0..count).map(|index| get_wave_number(index) / self.volume_shape[axis] as f32).collect()
    }

    /// Returns the inverse transform, without normalisation. The omitted frequencies are zero.
    pub fn invert(mut self) -> Vec<Complex32> {
        transform_axes(&mut self.coefficients, &mut self.scratch, self.shape, self.volume_shape, FftDirection::Inverse);
        self.coefficients
    }
}

/// Transforms x, y and z in turn. Each pass moves its axis to the slowest position, so three restore the order.
fn transform_axes(
    values: &mut Vec<Complex32>,
    scratch: &mut Vec<Complex32>,
    input_shape: GridShape,
    output_shape: GridShape,
    direction: FftDirection,
) {
    for (input_length, output_length) in input_shape.into_iter().zip(output_shape) {
        let fft = PLANNER.with_borrow_mut(|planner| planner.plan_fft(input_length.max(output_length), direction));
        let row_count = values.len() / input_length;
        scratch.resize(row_count * output_length, Complex32::ZERO);
        let rows_per_task = MIN_VALUES_PER_TASK.div_ceil(fft.len());
        let mut task_columns: Vec<Vec<_>> = (0..row_count.div_ceil(rows_per_task)).map(|_| Vec::new()).collect();
        for column in scratch.chunks_mut(row_count) {
            task_columns.iter_mut().zip(column.chunks_mut(rows_per_task)).for_each(|(task, part)| task.push(part));
        }
        let tasks = values.par_chunks_mut(rows_per_task * input_length).zip(task_columns);
        tasks.for_each(|(rows, mut columns)| transform_rows(&*fft, rows, input_length, &mut columns));
        std::mem::swap(values, scratch);
    }
}

/// Transforms each row of `row_length` values, and writes value `k` of row `i` to `columns[k][i]`.
/// A row shorter than the transform is padded with high frequencies, and fewer columns omit them.
fn transform_rows(fft: &dyn Fft<f32>, rows: &mut [Complex32], row_length: usize, columns: &mut [&mut [Complex32]]) {
    let (length, column_count) = (fft.len(), columns.len());
    let mut padded = vec![Complex32::ZERO; BLOCK_ROW_COUNT * length];
    let mut scratch = vec![Complex32::ZERO; fft.get_inplace_scratch_len()];
    for (block_index, mut block) in rows.chunks_mut(BLOCK_ROW_COUNT * row_length).enumerate() {
        let row_count = block.len() / row_length;
        if row_length < length {
            padded.fill(Complex32::ZERO);
            for (row, padded_row) in block.chunks_exact(row_length).zip(padded.chunks_exact_mut(length)) {
                let (non_negative, negative) = row.split_at(row_length / 2 + 1);
                padded_row[..non_negative.len()].copy_from_slice(non_negative);
                padded_row[length - negative.len()..].copy_from_slice(negative);
            }
            block = &mut padded[..row_count * length];
        }
        fft.process_with_scratch(block, &mut scratch);
        for (index, column) in columns.iter_mut().enumerate() {
            let source_index = if 2 * index > column_count { index + length - column_count } else { index };
            let outputs = &mut column[block_index * BLOCK_ROW_COUNT..][..row_count];
            outputs.iter_mut().zip(block.chunks_exact(length)).for_each(|(output, row)| *output = row[source_index]);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::f32::consts::TAU;

    use super::*;
    use crate::geometry::iter_indices;

    #[test]
    fn round_trip_keeps_exactly_the_waves_within_the_band() {
        for shape in [[12, 10, 7], [96, 81, 72]] {
            let create_wave = |wave_vector: [f32; 3]| -> Vec<Complex32> {
                let get_phase =
                    |index: [usize; 3]| (0..3).map(|a| wave_vector[a] * index[a] as f32 / shape[a] as f32).sum::<f32>();
                iter_indices(shape).map(|index| Complex32::cis(TAU * get_phase(index).fract())).collect()
            };
            let (low, high) = (create_wave([-2.0, 1.0, -1.0]), create_wave([1.0, (shape[1] / 2 - 1) as f32, 0.0]));
            let sum: Vec<_> = low.iter().zip(&high).map(|(a, b)| a + b).collect();
            for (max_frequency, expected) in [(0.5, &sum), (0.2, &low)] {
                let actual = Spectrum::compute(sum.clone(), shape, max_frequency).invert();
                let is_close = |(a, e): (&Complex32, &Complex32)| (a / sum.len() as f32 - e).norm() < 1e-3;
                assert!(
                    actual.len() == sum.len() && actual.iter().zip(expected).all(is_close),
                    "{shape:?} {max_frequency}"
                );
            }
        }
    }
}
