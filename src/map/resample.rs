//! Incremental separable resampling of sections.
//!
//! The row axis is resampled first and the section axis second, because both are weighted sums of contiguous vectors.
//! The column axis is last, when the data is smallest. Only sections that a later plane needs are buffered.

use std::collections::VecDeque;

use rayon::prelude::*;

use super::axes;
use super::grid::Grid;
use super::header::MapHeader;
use super::taps::{ResamplingKernel, Taps};
use crate::error::{Classify, ErrorKind, Result};
use crate::numeric::simd::{LANES, dispatch_simd, sum_weighted_rows};

/// The largest initial allocation, in voxels. Beyond it the grid grows as data arrives, so that a short file with a
/// large declared size allocates little.
const INITIAL_GRID_CAPACITY: usize = 8 << 20;
/// A task with fewer values costs more to schedule than it saves.
const MIN_VALUES_PER_TASK: usize = 1 << 16;

pub struct Resampler {
    /// The taps for columns, rows and sections.
    taps: [Taps; 3],
    /// The number of columns inside the crop.
    width: usize,
    /// The most recent sections, with their row axis resampled.
    buffered_sections: VecDeque<Vec<f32>>,
    free_buffers: Vec<Vec<f32>>,
    section_count: usize,
    /// The finished planes in the file's axis order, possibly followed by zeros.
    planes: Vec<f32>,
    finished_plane_count: usize,
}

/// Returns the size of the buffered sections, if up to `pending_section_count` await [`Resampler::compute_planes`].
pub fn estimate_working_bytes(header: &MapHeader, kernel: ResamplingKernel, pending_section_count: usize) -> u64 {
    let [_, rows, sections] = header.compute_taps(kernel);
    let section_count = sections.get_max_length() + pending_section_count;
    4 * (section_count * rows.len() * header.get_file_crop_ranges()[0].len()) as u64
}

/// Returns the minimum number of items for one parallel task.
///
/// With a `thread_count` of 1 there is a single task. A thread that waits for a stolen task starts other jobs, and the
/// waiting job cannot resume until they end, which leaves the pool short of runnable jobs.
pub fn get_min_items_per_task(values_per_item: usize, thread_count: usize) -> usize {
    if thread_count == 1 { usize::MAX } else { MIN_VALUES_PER_TASK.div_ceil(values_per_item) }
}

impl Resampler {
    pub fn new(header: &MapHeader, kernel: ResamplingKernel) -> Resampler {
        Resampler {
            taps: header.compute_taps(kernel),
            width: header.get_file_crop_ranges()[0].len(),
            buffered_sections: VecDeque::new(),
            free_buffers: Vec::new(),
            section_count: 0,
            planes: Vec::new(),
            finished_plane_count: 0,
        }
    }

    /// Returns an output buffer for [`Self::resample_rows`].
    pub fn acquire_buffer(&mut self) -> Vec<f32> {
        self.free_buffers.pop().unwrap_or_else(|| vec![0.0; self.width * self.taps[1].len()])
    }

    /// Resamples the row axis of `section`, which starts at the first cropped voxel and has rows `stride` apart.
    pub fn resample_rows(&self, section: &[f32], stride: usize, buffer: &mut [f32]) {
        dispatch_simd(
            #[inline(always)]
            || {
                for (point, out) in buffer.chunks_exact_mut(self.width).enumerate() {
                    let (first, weights) = self.taps[1].get_weights(point);
                    sum_weighted_rows(out, weights, |k| &section[(first + k) * stride..]);
                }
            },
        );
    }

    /// Appends an output of [`Self::resample_rows`].
    pub fn push_section(&mut self, section: Vec<f32>) {
        self.buffered_sections.push_back(section);
        self.section_count += 1;
    }

    /// Computes every plane whose sections are available.
    pub fn compute_planes(&mut self, thread_count: usize) -> Result<()> {
        let first_buffered = self.section_count - self.buffered_sections.len();
        let [columns, rows, plane_count] = self.taps.each_ref().map(Taps::len);
        let area = columns * rows;
        let computable_count = self.taps[2].count_computable_points(self.section_count);
        let finished_count = std::mem::replace(&mut self.finished_plane_count, computable_count);
        if self.planes.capacity() < computable_count * area {
            let capacity = (2 * computable_count * area).max(INITIAL_GRID_CAPACITY).min(plane_count * area);
            self.planes
                .try_reserve_exact(capacity - self.planes.len())
                .or_kind(ErrorKind::OutOfMemory, || "failed to allocate the 2 Å grid")?;
            if thread_count > 1 {
                // Otherwise the other threads would wait for the page faults of each batch.
                let zeros = rayon::iter::repeat_n(0.0, capacity - self.planes.len());
                self.planes.par_extend(zeros.with_min_len(MIN_VALUES_PER_TASK));
            }
        }
        self.planes.resize(self.planes.len().max(computable_count * area), 0.0);

        let mut strips = Vec::new();
        for (plane, values) in
            (finished_count..).zip(self.planes[finished_count * area..computable_count * area].chunks_mut(area))
        {
            strips.extend(values.chunks_mut(LANES * columns).enumerate().map(|(strip, out)| (strip, plane, out)));
        }
        // The same strip of successive planes reads mostly the same input, which then stays in cache.
        strips.sort_by_key(|&(strip, ..)| strip);
        let buffered_sections: Vec<&[f32]> = self.buffered_sections.iter().map(Vec::as_slice).collect();
        strips.par_iter_mut().with_min_len(get_min_items_per_task(LANES * self.width, thread_count)).for_each_init(
            || StripBuffers::new(self.width, columns),
            |scratch, (strip, plane, out)| {
                let (first, weights) = self.taps[2].get_weights(*plane);
                let start = *strip * LANES * self.width;
                scratch.resample_strip(
                    out,
                    weights,
                    |k| &buffered_sections[first - first_buffered + k][start..],
                    &self.taps[0],
                );
            },
        );

        let first_required = if computable_count < plane_count {
            self.taps[2].get_weights(computable_count).0
        } else {
            self.section_count
        };
        self.free_buffers
            .extend(self.buffered_sections.drain(..first_required.min(self.section_count) - first_buffered));
        Ok(())
    }

    pub fn finish(self, header: &MapHeader) -> Grid {
        drop((self.buffered_sections, self.free_buffers));
        let volume = axes::reorder_axes(self.planes, self.taps.each_ref().map(Taps::len), header.axes);
        Grid { origin: header.get_grid_origin(), volume }
    }
}

/// Scratch buffers for [`LANES`] rows of a plane. After transposition, columns also combine as contiguous vectors.
struct StripBuffers {
    rows: Vec<f32>,
    columns: Vec<[f32; LANES]>,
    points: Vec<[f32; LANES]>,
}

impl StripBuffers {
    fn new(width: usize, points: usize) -> StripBuffers {
        StripBuffers {
            rows: vec![0.0; width * LANES],
            columns: vec![[0.0; LANES]; width],
            points: vec![[0.0; LANES]; points],
        }
    }

    fn resample_strip<'a>(
        &mut self,
        out: &mut [f32],
        weights: &[f32],
        section: impl Fn(usize) -> &'a [f32],
        taps: &Taps,
    ) {
        let (width, points) = (self.columns.len(), taps.len());
        let rows = &mut self.rows;
        dispatch_simd(
            #[inline(always)]
            || sum_weighted_rows(&mut rows[..out.len() / points * width], weights, section),
        );
        // The transposes stay outside the SIMD dispatch, where they would compile to slow gathers and scatters.
        for (first_lane, rows) in (0..LANES).step_by(4).zip(rows.chunks_exact(4 * width)) {
            let rows: [&[f32]; 4] = std::array::from_fn(|i| &rows[i * width..][..width]);
            for (x, column) in self.columns[..width].iter_mut().enumerate() {
                column[first_lane..first_lane + 4].copy_from_slice(&rows.map(|row| row[x]));
            }
        }
        dispatch_simd(
            #[inline(always)]
            || {
                for (point, sums) in self.points.iter_mut().enumerate() {
                    let (first, weights) = taps.get_weights(point);
                    sum_weighted_rows(sums, weights, |k| &self.columns[first + k]);
                }
            },
        );
        for (lane, row) in (0..LANES).zip(out.chunks_exact_mut(points)) {
            row.iter_mut().zip(&self.points).for_each(|(value, sums)| *value = sums[lane]);
        }
    }
}
