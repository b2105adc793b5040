//! Generates samples ahead of the steps, and keeps them in a ring on the device so that each is used several times.
//!
//! Which sample and rotation a step uses depends only on the seed, the step and the reuse count. A resumed training
//! therefore regenerates the ring, and continues as if it had not stopped.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};

use xxhash_rust::xxh3::xxh3_64;

use super::batch::{Annotations, DeviceBatch, EncodedSample, RotatedSample, encode_descriptors};
use super::rotation::CubeRotation;
use crate::error::{Classify, ErrorKind, Result};
use crate::nn::cuda::backward::{DeviceBuffer, HostBuffer, TrainingDevice};
use crate::train::backend::state::get_sample_seed;
use crate::train::recipe::Recipe;
use crate::train::samples::{DataSplit, SampleExtent, SampleSource};

/// The most new samples between two uses of one sample. It decorrelates consecutive steps.
const MAX_REUSE_DISTANCE: usize = 256;
/// Limits the ring to about this many voxels, unless the batches alone need more.
const MAX_RING_VOXELS: usize = 1 << 29;
/// The assumed size of a full map.
const TYPICAL_MAP_VOXELS: usize = 1 << 21;
/// The number of samples that each generator thread is ahead of the steps.
const PREFETCH_PER_THREAD: usize = 8;

/// Maps positions in the sequence of all batches to sample numbers.
#[derive(Clone, Copy)]
struct ReuseSchedule {
    reuse_count: usize,
    /// The number of new samples between two uses of one sample.
    distance: usize,
}

impl ReuseSchedule {
    fn new(recipe: &Recipe, reuse_count: usize) -> ReuseSchedule {
        let max_side = recipe.crop_size.max(recipe.first_crop_size).max(recipe.final_crop_size);
        let voxel_count = max_side.map_or(TYPICAL_MAP_VOXELS, |side| side.pow(3));
        let distance = (MAX_RING_VOXELS / voxel_count / reuse_count).min(MAX_REUSE_DISTANCE);
        ReuseSchedule { reuse_count, distance: distance.max(recipe.batch_size.div_ceil(reuse_count) + 1) }
    }

    fn get_sample_number(self, position: usize) -> usize {
        position / self.reuse_count + position % self.reuse_count * self.distance
    }

    /// Returns a bound on the difference between the sample numbers of one batch.
    fn get_slot_count(self, batch_size: usize) -> usize {
        (self.reuse_count - 1) * self.distance + batch_size + 1
    }
}

/// One sample of a future step.
struct PlannedSample {
    slot_index: usize,
    rotation: CubeRotation,
    /// Delivers the slot's new contents, unless the slot will hold the sample already.
    receiver: Option<Receiver<Result<EncodedSample>>>,
}

struct Slot {
    buffer: DeviceBuffer,
    annotations: Option<Arc<Annotations>>,
    /// The number and extent of the sample that the slot holds once every planned step is uploaded.
    planned_sample: Option<(usize, SampleExtent)>,
}

pub struct SampleRing {
    recipe: Recipe,
    source: Arc<dyn SampleSource>,
    schedule: ReuseSchedule,
    generator_pool: rayon::ThreadPool,
    slots: Vec<Slot>,
    planned_steps: VecDeque<Vec<PlannedSample>>,
    next_planned_step: u32,
    descriptors: DeviceBuffer,
    /// Consecutive steps alternate between the two, since one's uploads may be in flight.
    staging_buffers: [HostBuffer; 2],
}

impl SampleRing {
    /// Starts generating the samples of `first_step` and those after it. Each sample is used `reuse_count` times.
    pub fn new(
        device: &TrainingDevice,
        recipe: &Recipe,
        source: Arc<dyn SampleSource>,
        reuse_count: usize,
        first_step: u32,
    ) -> Result<SampleRing> {
        // The calling thread launches the kernels.
        let thread_count = (rayon::current_num_threads() - 1).max(1);
        let generator_pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count).build();
        let schedule = ReuseSchedule::new(recipe, reuse_count);
        let create_slot =
            |_| Slot { buffer: DeviceBuffer::new(&device.stream), annotations: None, planned_sample: None };
        let mut ring = SampleRing {
            recipe: recipe.clone(),
            source,
            schedule,
            generator_pool: generator_pool
                .or_kind(ErrorKind::Io, || format!("failed to start {thread_count} threads"))?,
            slots: (0..schedule.get_slot_count(recipe.batch_size)).map(create_slot).collect(),
            planned_steps: VecDeque::new(),
            next_planned_step: first_step,
            descriptors: DeviceBuffer::new(&device.stream),
            staging_buffers: [(); 2].map(|()| HostBuffer::new(&device.stream)),
        };
        for _ in 0..(thread_count * PREFETCH_PER_THREAD * reuse_count).div_ceil(recipe.batch_size).max(2) {
            ring.plan_step();
        }
        Ok(ring)
    }

    /// Appends the next step to the plan, if there is one, and starts generating its new samples.
    fn plan_step(&mut self) {
        let (step, recipe) = (self.next_planned_step, &self.recipe);
        if step > recipe.step_count {
            return;
        }
        let extent = recipe.get_extent(step);
        let rotation_count = match extent {
            _ if self.schedule.reuse_count == 1 => 1,
            SampleExtent::Cube(_) => CubeRotation::COUNT,
            SampleExtent::Whole => CubeRotation::UPRIGHT_COUNT,
        };
        let plan_sample = |index: usize| {
            let number = self.schedule.get_sample_number((step as usize - 1) * recipe.batch_size + index);
            let slot_index = number % self.slots.len();
            let is_new = self.slots[slot_index].planned_sample.replace((number, extent)) != Some((number, extent));
            let receiver = is_new.then(|| {
                // Without reuse, these are the seeds of the CPU backend.
                let seed = get_sample_seed(recipe, (number / recipe.batch_size + 1) as u32, number % recipe.batch_size);
                let (source, (sender, receiver)) = (self.source.clone(), sync_channel(1));
                self.generator_pool.spawn_fifo(move || {
                    // Sending fails only if the training has ended.
                    let _ = sender.send(source.draw_sample(DataSplit::Training, extent, seed).map(EncodedSample::new));
                });
                receiver
            });
            let hash = xxh3_64(&get_sample_seed(recipe, step, index).to_le_bytes());
            PlannedSample {
                slot_index,
                rotation: CubeRotation::from_index((hash % rotation_count as u64) as usize),
                receiver,
            }
        };
        let planned_samples = (0..recipe.batch_size).map(plan_sample).collect();
        self.planned_steps.push_back(planned_samples);
        self.next_planned_step += 1;
    }

    /// Waits for the next step's new samples and enqueues their upload. The batch is valid until the next call.
    ///
    /// # Safety
    /// The device must have completed the uploads of the last call but one.
    pub unsafe fn upload_next_batch(&mut self) -> Result<DeviceBatch> {
        let step_count = self.recipe.step_count;
        let planned_samples = (self.planned_steps.pop_front())
            .or_kind(ErrorKind::InvalidArgument, || format!("all {step_count} steps of the recipe are complete"))?;
        self.plan_step();
        let (mut uploads, mut samples) = (Vec::new(), Vec::new());
        for PlannedSample { slot_index, rotation, receiver } in planned_samples {
            let slot = &mut self.slots[slot_index];
            if let Some(receiver) = receiver {
                let sample = receiver.recv().or_kind(ErrorKind::Internal, || "a sample generator stopped")??;
                slot.buffer.reserve(sample.bytes.len())?;
                slot.annotations = Some(sample.annotations);
                uploads.push((Some(slot_index), sample.bytes));
            }
            let annotations = slot.annotations.clone().or_kind(ErrorKind::Internal, || "an earlier sample failed")?;
            samples.push(RotatedSample { address: slot.buffer.address, annotations, rotation });
        }
        uploads.push((None, encode_descriptors(&samples)));

        self.staging_buffers.swap(0, 1);
        let mut staging = self.staging_buffers[0].get_bytes(uploads.iter().map(|(_, bytes)| bytes.len()).sum())?;
        for (slot_index, bytes) in uploads {
            let staged_bytes = staging.split_off_mut(..bytes.len()).expect("the buffer holds every upload");
            staged_bytes.copy_from_slice(&bytes);
            let buffer = slot_index.map_or(&mut self.descriptors, |index| &mut self.slots[index].buffer);
            // SAFETY: by the caller's contract, the copy completes before this staging buffer is used again.
            unsafe { buffer.start_upload(staged_bytes) }?;
        }
        Ok(DeviceBatch { samples, descriptor_address: self.descriptors.address })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use super::*;
    use crate::model::Family;

    #[test]
    fn schedule_uses_each_sample_reuse_count_times_and_generates_it_once() {
        for (batch, reuse_count, side) in [(16, 4, 48), (5, 3, 256), (1, 24, 256), (7, 1, 32), (1024, 2, 256)] {
            let recipe = Recipe { batch_size: batch, crop_size: Some(side), ..Recipe::for_family(Family::Compact) };
            let schedule = ReuseSchedule::new(&recipe, reuse_count);
            let mut slots = vec![None; schedule.get_slot_count(batch)];
            let (slot_count, mut use_counts) = (slots.len(), HashMap::new());
            for step in 0..(4 * slot_count * reuse_count).div_ceil(batch) {
                let numbers: Vec<_> =
                    (0..batch).map(|index| schedule.get_sample_number(step * batch + index)).collect();
                assert_eq!(numbers.iter().map(|number| number % slot_count).collect::<HashSet<_>>().len(), batch);
                for number in numbers {
                    let use_count = use_counts.entry(number).or_insert(0);
                    assert_eq!(slots[number % slot_count].replace(number) == Some(number), *use_count > 0);
                    *use_count += 1;
                }
            }
            assert!((slot_count..2 * slot_count).all(|number| use_counts[&number] == reuse_count));
        }
    }
}
