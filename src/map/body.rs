//! Decodes the sections that follow the header, in batches, and passes them to the resamplers.

use std::ops::Range;
use std::sync::Mutex;

use rayon::prelude::*;

use super::error::{MissingExtendedHeader, UnsupportedMap};
use super::grid::Grid;
use super::header::{HEADER_BYTES, MapHeader};
use super::resample::{Resampler, get_min_items_per_task};
use super::section;
use super::stack::{SectionSample, is_image_stack};
use crate::error::{Result, ensure};

/// Some programs pad a file to a multiple of their record size.
pub(super) const MAX_PADDING_BYTES: u64 = 4096;

/// Consecutive slices of decompressed data.
struct Slices<'a> {
    slices: &'a [&'a [u8]],
    /// The position in the body of the start of each slice, and of the end of the last.
    positions: Vec<u64>,
}

impl<'a> Slices<'a> {
    fn new(slices: &'a [&'a [u8]], start: u64) -> Slices<'a> {
        let mut positions = vec![start];
        slices.iter().enumerate().for_each(|(index, slice)| positions.push(positions[index] + slice.len() as u64));
        Slices { slices, positions }
    }

    fn get_range(&self) -> Range<u64> {
        self.positions[0]..self.positions[self.slices.len()]
    }

    /// Copies the available part of the bytes at `range` into `section`, which starts at `range.start`.
    fn copy_to_section(&self, range: Range<u64>, section: &mut [f32]) {
        let output: &mut [u8] = bytemuck::cast_slice_mut(section);
        let first = self.positions[1..].partition_point(|&end| end <= range.start);
        let slices = self.slices[first..].iter().zip(&self.positions[first..]);
        for (slice, &position) in slices.take_while(|&(_, &position)| position < range.end) {
            let (start, end) = (position.max(range.start), (position + slice.len() as u64).min(range.end));
            let bytes = &slice[(start - position) as usize..(end - position) as usize];
            output[(start - range.start) as usize..][..bytes.len()].copy_from_slice(bytes);
        }
    }
}

pub(super) struct BodyDecoder {
    pub header: MapHeader,
    /// The number of decompressed bytes after the main header.
    position: u64,
    /// The indices of the sections inside the crop that are not yet complete.
    remaining_sections: Range<usize>,
    /// The start of the first remaining section, if any of it has arrived.
    partial_section: Option<Vec<f32>>,
    /// A stack, so that a task usually reuses the buffer that is in its core's cache.
    free_buffers: Mutex<Vec<Vec<f32>>>,
    /// Replaces missing values. Zero would create a step edge in a map that has a constant offset.
    solvent_level: Option<f32>,
    /// The number of leading sections that had only missing values, and await `solvent_level`.
    deferred_section_count: usize,
    /// The number of sections that the resamplers have received since they last computed planes.
    pending_section_count: usize,
    value_range: [f32; 2],
    /// One for each section, if the header is ambiguous between a volume and an image stack.
    section_samples: Vec<SectionSample>,
    resamplers: Vec<Resampler>,
}

impl BodyDecoder {
    pub fn new(header: MapHeader) -> BodyDecoder {
        let [.., remaining_sections] = header.get_file_crop_ranges();
        BodyDecoder {
            resamplers: header.kernels.iter().map(|&kernel| Resampler::new(&header, kernel)).collect(),
            header,
            position: 0,
            remaining_sections,
            partial_section: None,
            free_buffers: Mutex::default(),
            solvent_level: None,
            deferred_section_count: 0,
            pending_section_count: 0,
            value_range: section::EMPTY_RANGE,
            section_samples: Vec::new(),
        }
    }

    /// Consumes the next `slices` of decompressed data. The grids depend on neither their sizes nor `thread_count`.
    pub fn push(&mut self, slices: &[&[u8]], thread_count: usize) -> Result<()> {
        let slices = Slices::new(slices, self.position);
        self.position = slices.get_range().end;
        let complete_count =
            self.position.saturating_sub(self.header.extended_header_bytes) / self.header.get_section_bytes();
        let end = (complete_count as usize).min(self.remaining_sections.end);
        while self.remaining_sections.start < end {
            let first = self.remaining_sections.start;
            let partial_section = Mutex::new(self.partial_section.take());
            let decode_section = |body: &BodyDecoder, offset: usize| {
                let partial_section = if offset == 0 { partial_section.lock().unwrap().take() } else { None };
                let mut values = body.gather_section(&slices, first + offset, partial_section);
                if !body.header.encoding.is_native() {
                    body.header.encoding.decode(&mut values);
                }
                values
            };
            self.remaining_sections.start += if self.solvent_level.is_some() {
                self.resample_batch(end - first, thread_count, decode_section)?
            } else {
                self.resample_leading_section(decode_section(self, 0), thread_count)?;
                1
            };
        }
        if let Some(index) = self.remaining_sections.clone().next()
            && self.get_section_range(index).start < self.position
        {
            let partial_section = self.partial_section.take();
            self.partial_section = Some(self.gather_section(&slices, index, partial_section));
        }
        self.check_trailing_data()
    }

    fn get_section_range(&self, index: usize) -> Range<u64> {
        let start = self.header.extended_header_bytes + index as u64 * self.header.get_section_bytes();
        start..start + self.header.get_section_bytes()
    }

    /// Adds the bytes of section `index` that are in `slices` to `partial_section`, or to a free buffer.
    fn gather_section(&self, slices: &Slices, index: usize, partial_section: Option<Vec<f32>>) -> Vec<f32> {
        let mut values = partial_section.unwrap_or_else(|| self.acquire_buffer());
        slices.copy_to_section(self.get_section_range(index), &mut values);
        values
    }

    fn acquire_buffer(&self) -> Vec<f32> {
        let [columns, rows, _] = self.header.get_file_dimensions();
        let buffer = self.free_buffers.lock().unwrap().pop();
        buffer.unwrap_or_else(|| vec![0.0; columns * rows])
    }

    fn check_trailing_data(&self) -> Result<()> {
        // Padding is harmless, but twice the declared voxel data means that the mode or the dimensions are wrong.
        let declared_bytes = self.header.extended_header_bytes + self.get_voxel_bytes();
        let limit = declared_bytes + self.get_voxel_bytes().max(MAX_PADDING_BYTES);
        let [declared, actual] = [declared_bytes, limit].map(|bytes| bytes + HEADER_BYTES as u64);
        ensure!(
            self.position < limit,
            InvalidMap,
            "corrupt header: it declares {declared} bytes and the file has at least {actual}; check its mode and size"
        );
        Ok(())
    }

    fn get_voxel_bytes(&self) -> u64 {
        self.header.get_section_bytes() * self.header.get_file_dimensions()[2] as u64
    }

    /// Sets the solvent level from `values` and resamples them, or defers the section if all of them are missing.
    fn resample_leading_section(&mut self, values: Vec<f32>, thread_count: usize) -> Result<()> {
        self.solvent_level = section::estimate_solvent_level(&values);
        let Some(solvent_level) = self.solvent_level else {
            self.deferred_section_count += 1;
            self.free_buffers.lock().unwrap().push(values);
            return Ok(());
        };
        while self.deferred_section_count > 0 {
            self.deferred_section_count -=
                self.resample_batch(self.deferred_section_count, thread_count, |body, _| {
                    let mut values = body.acquire_buffer();
                    values.fill(solvent_level);
                    values
                })?;
        }
        let values = Mutex::new(values);
        self.resample_batch(1, thread_count, |_, _| std::mem::take(&mut values.lock().unwrap())).map(drop)
    }

    /// Resamples up to `max_count` sections, which `get_section` returns by their offset. Returns their number.
    fn resample_batch(
        &mut self,
        max_count: usize,
        thread_count: usize,
        get_section: impl Fn(&BodyDecoder, usize) -> Vec<f32> + Sync,
    ) -> Result<usize> {
        let solvent_level = self.solvent_level.expect("sections are deferred until the solvent level is known");
        let section_count = max_count.min(self.header.get_batch_size(thread_count) - self.pending_section_count);
        let [stride, row_count, _] = self.header.get_file_dimensions();
        let [columns, rows, _] = self.header.get_file_crop_ranges();
        let mut outputs: Vec<Vec<Vec<f32>>> =
            (0..section_count).map(|_| self.resamplers.iter_mut().map(Resampler::acquire_buffer).collect()).collect();
        let resample_section = |(offset, buffers): (usize, &mut Vec<Vec<f32>>)| {
            let mut values = get_section(self, offset);
            let range =
                section::replace_invalid_values(&mut values, stride, [columns.clone(), rows.clone()], solvent_level);
            for (resampler, buffer) in self.resamplers.iter().zip(buffers) {
                resampler.resample_rows(&values[rows.start * stride + columns.start..], stride, buffer);
            }
            let sample = self.header.is_possible_stack.then(|| SectionSample::new(&values, stride));
            self.free_buffers.lock().unwrap().push(values);
            (range, sample)
        };
        let tasks =
            outputs.par_iter_mut().enumerate().with_min_len(get_min_items_per_task(stride * row_count, thread_count));
        let summaries: Vec<_> = tasks.map(resample_section).collect();
        for ((range, sample), buffers) in summaries.into_iter().zip(outputs) {
            self.value_range = section::merge_ranges(self.value_range, range);
            self.section_samples.extend(sample);
            self.resamplers.iter_mut().zip(buffers).for_each(|(resampler, buffer)| resampler.push_section(buffer));
        }
        // Adjacent planes read mostly the same sections, so they are computed together.
        self.pending_section_count += section_count;
        if self.pending_section_count >= self.header.get_batch_size(1) {
            self.compute_planes(thread_count)?;
        }
        Ok(section_count)
    }

    fn compute_planes(&mut self, thread_count: usize) -> Result<()> {
        self.pending_section_count = 0;
        self.resamplers.iter_mut().try_for_each(|resampler| resampler.compute_planes(thread_count))
    }

    /// Fails unless all the declared bytes were pushed.
    pub fn check_complete(&self) -> Result<()> {
        let (declared_bytes, voxel_bytes) = (self.header.extended_header_bytes, self.get_voxel_bytes());
        ensure!(
            declared_bytes == 0 || self.position != voxel_bytes,
            InvalidMap,
            MissingExtendedHeader { declared_bytes }
        );
        let [actual, expected] = [self.position, declared_bytes + voxel_bytes].map(|bytes| bytes + HEADER_BYTES as u64);
        ensure!(
            actual >= expected,
            InvalidMap,
            "the file is truncated: it has {actual} bytes, expected {expected}; fetch or copy it again"
        );
        Ok(())
    }

    /// Returns one grid for each of the header's kernels.
    pub fn finish(mut self, thread_count: usize) -> Result<Vec<Grid>> {
        if self.value_range[0] >= self.value_range[1] {
            return Err(UnsupportedMap::ConstantDensity.into());
        }
        if is_image_stack(&self.section_samples, self.header.get_file_dimensions()[0]) {
            return Err(UnsupportedMap::Image.into());
        }
        self.compute_planes(thread_count)?;
        drop(self.free_buffers);
        Ok(self.resamplers.into_iter().map(|resampler| resampler.finish(&self.header)).collect())
    }
}
