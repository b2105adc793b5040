//! The forward pass of one batch on one stream: its device memory and its commands.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{CudaGraph, CudaSlice, CudaStream, DevicePtr, result, sys};

use super::gpu::{Kernel, KernelSet};
use super::launch::{CHANNEL_ALIGNMENT, Job, KernelOperation, Launch, STATISTICS_COPY_COUNT, Tensor};
use super::selection::{KernelChoice, LaunchShape};
use super::weights::DeviceNetwork;
use crate::error::{Classify, ErrorKind, LimitExceeded, Result, ensure};
use crate::geometry::GridShape;
use crate::nn::schedule::{Schedule, Step};

/// The kernels index a buffer with 32 bits, in units of 16 bytes.
const MAX_BUFFER_BYTES: u64 = 16 * u32::MAX as u64;

impl DeviceNetwork {
    /// Returns the schedule for an input of size `input`, in slabs of `slab_depth` output planes.
    pub fn create_schedule(&self, input: GridShape, slab_depth: usize) -> Result<Schedule> {
        Schedule::new(&self.network, input, slab_depth, |tensor, size| self.get_plane_bytes(tensor, size))
    }

    fn count_stored_channels(&self, tensor: usize) -> usize {
        let is_hidden = (1..self.network.output_index()).contains(&tensor);
        self.network.channels(tensor).next_multiple_of(if is_hidden { CHANNEL_ALIGNMENT } else { 1 })
    }

    fn get_plane_bytes(&self, tensor: usize, size: GridShape) -> usize {
        let element_bytes = match tensor {
            0 => size_of::<half::f16>(),
            _ if tensor == self.network.output_index() => size_of::<f32>(),
            _ => self.precision.get_element_bytes(),
        };
        size[0] * size[1] * self.count_stored_channels(tensor) * element_bytes
    }

    /// Describes the launch of `layer` that computes the given planes of a target of the given size for each job.
    fn get_launch_shape(&self, layer: usize, targets: impl Iterator<Item = (GridShape, Range<usize>)>) -> LaunchShape {
        let phase_count = self.layers[layer].launch.phase_count as usize;
        let inputs = &self.network.layers()[layer].inputs;
        let input_channel_count: usize = inputs.iter().map(|&tensor| self.count_stored_channels(tensor)).sum();
        let count_cells = |([x, y, _], planes): (GridShape, Range<usize>)| {
            [x / phase_count, y / phase_count, planes.end.div_ceil(phase_count) - planes.start / phase_count]
        };
        LaunchShape {
            operation: self.layers[layer].operation,
            precision: self.precision,
            input_chunk_count: (input_channel_count * self.precision.get_element_bytes()).div_ceil(32) as u32,
            output_channel_count: self.network.channels(layer + 1).next_multiple_of(CHANNEL_ALIGNMENT) as u32,
            phase_count: phase_count as u32,
            job_sizes: targets.map(count_cells).collect(),
        }
    }

    /// Returns the largest number of kernels that can compute one layer.
    pub fn count_kernel_candidates(&self) -> usize {
        let shapes = (0..self.layers.len()).map(|layer| self.get_launch_shape(layer, std::iter::empty()));
        shapes.map(|shape| shape.list_candidates(&self.gpu).len()).max().unwrap_or(1)
    }
}

/// One input as f16, and the space for its output as f32.
pub struct HostBuffers<'a> {
    pub input: &'a [u8],
    pub output: &'a mut [u8],
}

/// The schedule and the device memory of one input.
struct JobMemory {
    schedule: Schedule,
    buffers: Vec<CudaSlice<u8>>,
}

pub struct KernelLaunch {
    pub layer: usize,
    pub kernel: Arc<Kernel>,
    grid: [u32; 3],
    argument: Launch,
}

pub struct ForwardPass {
    device_network: Arc<DeviceNetwork>,
    stream: Arc<CudaStream>,
    jobs: Vec<JobMemory>,
    /// `statistics_bytes` for each job and layer, if any layer has instance normalisation.
    statistics: Option<CudaSlice<u8>>,
    statistics_bytes: usize,
    /// The launches of each step of the schedules.
    launches: Vec<Vec<KernelLaunch>>,
    run_count: usize,
    /// All launches of a single-slab pass, captured when it runs for the second time.
    graph: Option<CudaGraph>,
}

impl ForwardPass {
    /// Allocates a pass for inputs of `sizes`. With more than one input, `slab_depth` must cover each of them.
    pub fn new(
        device_network: &Arc<DeviceNetwork>,
        stream: &Arc<CudaStream>,
        sizes: &[GridShape],
        slab_depth: usize,
        choice: KernelChoice,
    ) -> Result<ForwardPass> {
        let allocate = |bytes: usize| {
            let error =
                LimitExceeded { subject: "a tensor's size in bytes", limit: MAX_BUFFER_BYTES, actual: bytes as u64 };
            ensure!(error.actual <= error.limit, OutOfMemory, error);
            // SAFETY: the schedule writes each plane before it is read, and each run zeroes the statistics.
            Ok(unsafe { stream.alloc::<u8>(bytes) }?)
        };
        let allocate_job = |&size: &GridShape| {
            let schedule = device_network.create_schedule(size, slab_depth)?;
            let buffers = schedule.buffer_sizes.iter().map(|&bytes| allocate(bytes)).collect::<Result<_>>()?;
            Ok(JobMemory { schedule, buffers })
        };
        let layers = device_network.network.layers();
        let normalized_layers = (0..layers.len()).filter(|&layer| layers[layer].is_normalized_per_map());
        let channel_count = normalized_layers.map(|layer| device_network.count_stored_channels(layer + 1)).max();
        let statistics_bytes = STATISTICS_COPY_COUNT * channel_count.unwrap_or(0) * size_of::<[f64; 2]>();
        let mut pass = ForwardPass {
            device_network: device_network.clone(),
            stream: stream.clone(),
            jobs: sizes.iter().map(allocate_job).collect::<Result<_>>()?,
            statistics: channel_count.map(|_| allocate(sizes.len() * layers.len() * statistics_bytes)).transpose()?,
            statistics_bytes,
            launches: Vec::new(),
            run_count: 0,
            graph: None,
        };
        pass.launches = pass.plan_launches(choice);
        Ok(pass)
    }

    /// Returns whether the pass can run again for inputs of `sizes` in a single slab.
    pub fn is_reusable_for(&self, sizes: &[GridShape]) -> bool {
        self.is_single_slab() && self.jobs.iter().map(|job| &job.schedule.rings[0].size).eq(sizes)
    }

    pub fn get_device_bytes(&self) -> usize {
        self.jobs.iter().map(|job| job.schedule.get_total_bytes()).sum()
    }

    pub fn iter_launches(&self) -> impl Iterator<Item = &KernelLaunch> {
        self.launches.iter().flatten()
    }

    /// Runs the pass on one element of `hosts` for each input, and waits for the outputs.
    pub fn run(&mut self, hosts: &mut [HostBuffers]) -> Result<()> {
        self.stream.context().bind_to_thread()?;
        self.run_count += 1;
        if self.run_count == 2 && self.is_single_slab() {
            let graph = self.capture_graph(self.iter_launches());
            self.graph = graph.inspect_err(|error| log::debug!("Launching without a graph: {error}.")).ok();
        }
        let mut enqueue_steps = || {
            if let Some(graph) = &self.graph {
                self.enqueue_copies(0, hosts)?;
                graph.launch()?;
                return self.enqueue_copies(self.launches.len() - 1, hosts);
            }
            self.clear_statistics()?;
            let mut follows_kernel = false;
            for (step, launches) in self.launches.iter().enumerate() {
                if launches.is_empty() {
                    self.enqueue_copies(step, hosts)?;
                }
                self.enqueue_launches(launches.iter(), follows_kernel)?;
                follows_kernel = !launches.is_empty();
            }
            Ok(())
        };
        // Even after an error, no copy may outlive the borrow of `hosts`.
        enqueue_steps().and(self.stream.synchronize().map_err(Into::into))
    }

    /// Captures a graph that zeroes the statistics and then runs `launches`.
    pub fn capture_graph<'a>(&self, launches: impl Iterator<Item = &'a KernelLaunch>) -> Result<CudaGraph> {
        self.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let result = self.clear_statistics().and_then(|()| self.enqueue_launches(launches, false));
        let graph = self.stream.end_capture(sys::CUgraphInstantiate_flags_enum(0));
        result?;
        graph?.or_kind(ErrorKind::Device, || "the driver captured no graph")
    }

    fn is_single_slab(&self) -> bool {
        // One step loads, one stores, and each layer has one.
        self.launches.len() == self.device_network.layers.len() + 2
    }

    fn get_address(&self, job: usize, tensor: usize) -> u64 {
        self.jobs[job].buffers[self.jobs[job].schedule.rings[tensor].buffer_index].device_ptr(&self.stream).0
    }

    fn get_step_shape(&self, layer: usize, step: usize) -> LaunchShape {
        let schedules = self.jobs.iter().map(|job| &job.schedule);
        let targets = schedules.map(|schedule| (schedule.rings[layer + 1].size, schedule.steps[step].planes()));
        self.device_network.get_launch_shape(layer, targets)
    }

    /// Returns whether `tensor` has instance normalisation that all its readers apply while they load it.
    fn is_normalized_by_readers(&self, tensor: usize, choice: KernelChoice) -> bool {
        let layers = self.device_network.network.layers();
        let normalizes_input = |layer: usize| {
            // A network with instance normalisation runs as a single slab.
            let shape = self.get_step_shape(layer, layer + 1);
            shape.operation == KernelOperation::Pool
                || shape.select_kernel(&self.device_network.gpu, choice).info.is_wgmma != 0
        };
        tensor > 0
            && layers[tensor - 1].is_normalized_per_map()
            && layers.iter().enumerate().all(|(index, layer)| {
                layer.residual() != Some(tensor) && (!layer.inputs.contains(&tensor) || normalizes_input(index))
            })
    }

    fn describe_tensor(&self, job: usize, tensor: usize, written_plane_count: usize, has_statistics: bool) -> Tensor {
        let ring = self.jobs[job].schedule.rings[tensor];
        let get_statistics_address = |statistics: &CudaSlice<u8>| {
            let index = job * self.device_network.layers.len() + tensor - 1;
            statistics.device_ptr(&self.stream).0 + (index * self.statistics_bytes) as u64
        };
        Tensor {
            data: self.get_address(job, tensor),
            statistics: self.statistics.as_ref().filter(|_| has_statistics).map_or(0, get_statistics_address),
            size: [ring.size[0], ring.size[1], written_plane_count].map(|length| length as i32),
            plane_count: ring.plane_count as i32,
            wrap_plane: (written_plane_count.saturating_sub(1) / ring.plane_count * ring.plane_count) as i32,
            channel_count: self.device_network.count_stored_channels(tensor) as i32,
        }
    }

    fn plan_launches(&self, choice: KernelChoice) -> Vec<Vec<KernelLaunch>> {
        let DeviceNetwork { gpu, network, layers: device_layers, .. } = &*self.device_network;
        let is_deferred: Vec<_> =
            (0..=network.output_index()).map(|tensor| self.is_normalized_by_readers(tensor, choice)).collect();
        let mut written_plane_counts = vec![vec![0; network.output_index() + 1]; self.jobs.len()];
        let plan_step = |(step_index, step): (usize, &Step)| {
            let target = match *step {
                Step::Load(_) => 0,
                Step::Layer(index, _) => index + 1,
                Step::Store(_) => return Vec::new(),
            };
            for (counts, job) in written_plane_counts.iter_mut().zip(&self.jobs) {
                counts[target] = job.schedule.steps[step_index].planes().end;
            }
            let Some(index) = target.checked_sub(1) else { return Vec::new() };
            let layer = &network.layers()[index];
            let mut argument = Launch { job_count: self.jobs.len() as i32, ..device_layers[index].launch };
            for (normalization, &tensor) in argument.normalizations.iter_mut().zip(&layer.inputs) {
                if is_deferred[tensor] {
                    *normalization = device_layers[tensor - 1].normalization;
                }
            }
            for (job, counts) in written_plane_counts.iter().enumerate() {
                let describe_source =
                    |tensor: usize| self.describe_tensor(job, tensor, counts[tensor], is_deferred[tensor]);
                argument.jobs[job] = Job {
                    sources: [0, 1]
                        .map(|input| layer.inputs.get(input).copied().map(describe_source).unwrap_or_default()),
                    residual: layer.residual().map(describe_source).unwrap_or_default(),
                    target: self.describe_tensor(job, target, counts[target], layer.is_normalized_per_map()),
                    first_plane: self.jobs[job].schedule.steps[step_index].planes().start as i32,
                    end_plane: counts[target] as i32,
                };
            }
            let plan_launch = |shape: &LaunchShape, argument| {
                let kernel = shape.select_kernel(gpu, choice);
                KernelLaunch { layer: index, kernel: kernel.clone(), grid: shape.get_grid(gpu, &kernel.info), argument }
            };
            let shape = self.get_step_shape(index, step_index);
            let mut launches = vec![plan_launch(&shape, argument)];
            if layer.is_normalized_per_map() && !is_deferred[target] {
                argument.normalizations[0] = device_layers[index].normalization;
                let job_sizes = self.jobs.iter().map(|job| job.schedule.rings[target].size).collect();
                let shape = LaunchShape { operation: KernelOperation::Normalize, phase_count: 1, job_sizes, ..shape };
                launches.push(plan_launch(&shape, argument));
            }
            launches
        };
        self.jobs[0].schedule.steps.iter().enumerate().map(plan_step).collect()
    }

    fn clear_statistics(&self) -> Result<()> {
        let Some(statistics) = &self.statistics else { return Ok(()) };
        let address = statistics.device_ptr(&self.stream).0;
        // SAFETY: the range is the whole buffer, which only this stream uses.
        Ok(unsafe { result::memset_d8_async(address, 0, statistics.len(), self.stream.cu_stream()) }?)
    }

    /// Enqueues the transfers of `step`, which must load or store planes.
    fn enqueue_copies(&self, step: usize, hosts: &mut [HostBuffers]) -> Result<()> {
        for (job, host) in hosts.iter_mut().enumerate() {
            let schedule = &self.jobs[job].schedule;
            let is_load = matches!(schedule.steps[step], Step::Load(_));
            let tensor = if is_load { 0 } else { self.device_network.network.output_index() };
            let (ring, mut planes) = (schedule.rings[tensor], schedule.steps[step].planes());
            let plane_bytes = self.device_network.get_plane_bytes(tensor, ring.size);
            while !planes.is_empty() {
                let slot = planes.start % ring.plane_count;
                let end = planes.end.min(planes.start + ring.plane_count - slot);
                let address = self.get_address(job, tensor) + (slot * plane_bytes) as u64;
                let range = planes.start * plane_bytes..end * plane_bytes;
                // SAFETY: the planes lie within the ring, and `run` waits for the stream before `hosts` is released.
                unsafe {
                    match is_load {
                        true => result::memcpy_htod_async(address, &host.input[range], self.stream.cu_stream())?,
                        false => result::memcpy_dtoh_async(&mut host.output[range], address, self.stream.cu_stream())?,
                    }
                }
                planes.start = end;
            }
        }
        Ok(())
    }

    /// Enqueues `launches`. `follows_kernel` is whether the stream's last command is a kernel.
    fn enqueue_launches<'a>(
        &self,
        launches: impl Iterator<Item = &'a KernelLaunch>,
        follows_kernel: bool,
    ) -> Result<()> {
        // SAFETY: all fields are integers or pointers.
        let mut attribute: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        attribute.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        attribute.value.programmaticStreamSerializationAllowed = 1;
        for (index, KernelLaunch { kernel, grid, argument, .. }) in launches.enumerate() {
            // A Hopper kernel starts during its predecessor, and waits for it before it accesses a tensor.
            let can_overlap = self.device_network.gpu.kernel_set == KernelSet::Hopper && (follows_kernel || index > 0);
            let config = sys::CUlaunchConfig {
                gridDimX: grid[0],
                gridDimY: grid[1],
                gridDimZ: grid[2],
                blockDimX: kernel.info.thread_count,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: kernel.info.shared_bytes,
                hStream: self.stream.cu_stream(),
                attrs: &raw mut attribute,
                numAttrs: can_overlap.into(),
            };
            let mut arguments = [std::ptr::from_ref(argument).cast_mut().cast()];
            // SAFETY: every kernel takes one `Launch`, which the driver copies, and stays within its tensors.
            unsafe {
                sys::cuLaunchKernelEx(
                    &config,
                    kernel.function.cu_function(),
                    arguments.as_mut_ptr(),
                    std::ptr::null_mut(),
                )
            }
            .result()?;
        }
        Ok(())
    }
}
