//! The request queue of one GPU, and its workers.
//!
//! A caller converts its inputs to f16 in pinned memory, queues them and waits. Each worker has a thread and a stream,
//! so that one worker's copies overlap another's kernels. A worker runs the queued inputs as one batch.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::JoinHandle;

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use cudarc::driver::CudaStream;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::forward::{ForwardPass, HostBuffers};
use super::gpu::Gpu;
use super::launch::MAX_BATCH_SIZE;
use super::pinned::{PinnedBuffer, PinnedPool};
use super::selection::KernelChoice;
use super::weights::DeviceNetwork;
use crate::error::{Classify, ErrorKind, Result, bail, ensure};
use crate::geometry::GridShape;
use crate::nn::Network;
use crate::nn::backend::{Input, Output};

const WORKER_COUNT: usize = 2;
/// A batch stops growing at this many input voxels, which occupy a large GPU fully.
const BATCH_VOXEL_COUNT: usize = 4 << 20;
/// An input that needs more device memory than this runs in slabs, which costs little at that size.
const MAX_PASS_BYTES: usize = 2 << 30;
/// A worker keeps a pass up to this size, and replays its graph if the next batch has the same shape.
const MAX_CACHED_PASS_BYTES: usize = 256 << 20;

fn count_voxels(size: GridShape) -> usize {
    size.iter().product()
}

/// Returns the bytes of an input as f16, padded to align the output that follows it.
fn get_input_bytes(size: GridShape) -> usize {
    (count_voxels(size) * size_of::<f16>()).next_multiple_of(size_of::<f32>())
}

fn get_output_bytes(network: &Network, input: GridShape) -> Result<usize> {
    Ok(count_voxels(network.infer_sizes(input)?[network.output_index()])
        * network.channels(network.output_index())
        * size_of::<f32>())
}

/// Returns the host memory that an input of size `input` takes on a GPU backend: its pinned buffer and its output.
pub fn estimate_host_bytes(network: &Network, input: GridShape) -> u64 {
    // An invalid size is refused before anything is allocated.
    let output_bytes = get_output_bytes(network, input).unwrap_or(0);
    (PinnedPool::get_buffer_size(get_input_bytes(input) + output_bytes) + output_bytes) as u64
}

/// Writes the values of `input` to the start of `destination`.
fn convert_input(input: &Input, destination: &mut [f16]) {
    let mut values = vec![0.0; input.size[0]];
    for (index, row) in destination[..count_voxels(input.size)].chunks_exact_mut(input.size[0]).enumerate() {
        input.read_row(index % input.size[1], index / input.size[1], &mut values);
        row.convert_from_f32_slice(&values);
    }
}

/// Runs `pass` on `batch_size` copies of `input` from the calling thread, and returns the last output.
pub fn run_unqueued(pass: &mut ForwardPass, network: &Network, input: &Input, batch_size: usize) -> Result<Vec<f32>> {
    let mut values = vec![f16::ZERO; count_voxels(input.size)];
    convert_input(input, &mut values);
    let mut outputs = vec![vec![f32::NAN; get_output_bytes(network, input.size)? / size_of::<f32>()]; batch_size];
    let input = bytemuck::cast_slice(&values);
    let hosts = outputs.iter_mut().map(|output| HostBuffers { input, output: bytemuck::cast_slice_mut(output) });
    pass.run(&mut hosts.collect::<Vec<_>>())?;
    Ok(outputs.pop().unwrap_or_default())
}

/// An input in pinned memory, followed by the space for its output.
struct StagedInput {
    size: GridShape,
    buffer: PinnedBuffer,
}

impl StagedInput {
    fn get_host_buffers(&mut self) -> Result<HostBuffers<'_>> {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(self.buffer.as_mut_slice()?);
        let (input, output) = bytes.split_at_mut(get_input_bytes(self.size));
        Ok(HostBuffers { input, output })
    }
}

type Request = (StagedInput, Sender<Result<StagedInput>>);

pub struct BatchQueue {
    pub device_network: Arc<DeviceNetwork>,
    pool: PinnedPool,
    /// The voxels of the inputs that callers are waiting for.
    pending_voxel_count: AtomicUsize,
    /// Dropped with the queue, which stops the workers.
    sender: Option<Sender<Request>>,
    workers: Vec<JoinHandle<()>>,
}

impl BatchQueue {
    /// Starts the workers of the GPU that holds `device_network`.
    pub fn new(device_network: Arc<DeviceNetwork>) -> Result<BatchQueue> {
        let (sender, receiver) = unbounded();
        let gpu = &device_network.gpu;
        let spawn_worker = |_| {
            let (device_network, stream, receiver) =
                (device_network.clone(), gpu.context.new_stream()?, receiver.clone());
            let serve = move || StreamWorker { device_network, stream, cached_pass: None }.serve(&receiver);
            let thread = std::thread::Builder::new().name(gpu.get_name()).spawn(serve);
            thread.or_kind(ErrorKind::Device, || "cannot start a worker thread")
        };
        Ok(BatchQueue {
            workers: (0..WORKER_COUNT).map(spawn_worker).collect::<Result<_>>()?,
            pool: PinnedPool::new(gpu.context.clone()),
            pending_voxel_count: AtomicUsize::new(0),
            sender: Some(sender),
            device_network,
        })
    }

    pub fn get_gpu(&self) -> &Gpu {
        &self.device_network.gpu
    }

    pub fn get_pending_voxel_count(&self) -> usize {
        self.pending_voxel_count.load(Ordering::Relaxed)
    }

    /// Runs `inputs` and returns their outputs in order.
    pub fn infer(&self, inputs: &[Input]) -> Result<Vec<Output>> {
        let voxel_count = inputs.iter().map(|input| count_voxels(input.size)).sum();
        self.pending_voxel_count.fetch_add(voxel_count, Ordering::Relaxed);
        // Large inputs are staged one at a time, which bounds the pinned memory.
        let largest = inputs.iter().map(|input| count_voxels(input.size)).max().unwrap_or(0).max(1);
        let chunks = inputs.chunks((BATCH_VOXEL_COUNT / largest).clamp(1, WORKER_COUNT * MAX_BATCH_SIZE));
        let outputs = chunks.map(|chunk| self.infer_concurrently(chunk)).collect::<Result<Vec<_>>>();
        self.pending_voxel_count.fetch_sub(voxel_count, Ordering::Relaxed);
        Ok(outputs?.into_iter().flatten().collect())
    }

    fn infer_concurrently(&self, inputs: &[Input]) -> Result<Vec<Output>> {
        let staged_inputs = inputs.iter().map(|input| self.stage_input(input)).collect::<Result<Vec<_>>>()?;
        let submit = |staged| {
            let (reply_sender, reply_receiver) = bounded(1);
            // If the workers have stopped, this drops `reply_sender`, and `recv` fails.
            drop(self.sender.as_ref().map(|sender| sender.send((staged, reply_sender))));
            reply_receiver
        };
        let replies: Vec<_> = staged_inputs.into_iter().map(submit).collect();
        let wait = |reply: Receiver<_>| reply.recv().or_kind(ErrorKind::Device, || "the worker thread has stopped")?;
        replies.into_iter().map(|reply| self.read_output(wait(reply)?)).collect()
    }

    fn stage_input(&self, input: &Input) -> Result<StagedInput> {
        let size = input.size;
        let bytes = get_input_bytes(size) + get_output_bytes(&self.device_network.network, size)?;
        let mut buffer = self.pool.acquire_buffer(bytes)?;
        convert_input(input, bytemuck::cast_slice_mut(buffer.as_mut_slice()?));
        Ok(StagedInput { size, buffer })
    }

    fn read_output(&self, mut staged: StagedInput) -> Result<Output> {
        let network = &self.device_network.network;
        let (size, channels) =
            (network.infer_sizes(staged.size)?[network.output_index()], network.channels(network.output_index()));
        let values: &[f32] = bytemuck::cast_slice(staged.get_host_buffers()?.output);
        let data = values[..count_voxels(size) * channels].to_vec();
        self.pool.release_buffer(staged.buffer);
        let is_finite = data.iter().fold(true, |all, value| all & value.is_finite());
        ensure!(is_finite, Detection, "the network's activations overflow f16 on this map");
        Ok(Output { size, channel_count: channels, data })
    }
}

impl Drop for BatchQueue {
    fn drop(&mut self) {
        self.sender = None;
        // A worker that panicked has already failed its requests.
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

struct StreamWorker {
    device_network: Arc<DeviceNetwork>,
    stream: Arc<CudaStream>,
    cached_pass: Option<ForwardPass>,
}

impl StreamWorker {
    fn serve(mut self, requests: &Receiver<Request>) {
        for (first_input, first_reply) in requests {
            let (mut inputs, mut replies) = (vec![first_input], vec![first_reply]);
            while inputs.len() < MAX_BATCH_SIZE
                && inputs.iter().map(|input| count_voxels(input.size)).sum::<usize>() < BATCH_VOXEL_COUNT
                && let Ok((input, reply)) = requests.try_recv()
            {
                inputs.push(input);
                replies.push(reply);
            }
            // If the batch fails, each input runs separately and gets its own result.
            let are_small = inputs.iter().all(|input| count_voxels(input.size) <= BATCH_VOXEL_COUNT);
            let is_done = inputs.len() > 1 && are_small && self.run_batch(&mut inputs, usize::MAX).is_ok();
            for (mut input, reply) in inputs.into_iter().zip(replies) {
                let result = if is_done { Ok(()) } else { self.run_in_slabs(&mut input) };
                // The caller has left if another of its inputs failed.
                drop(reply.send(result.map(|()| input)));
            }
        }
    }

    /// Runs `input` in the thickest slabs that fit in device memory.
    fn run_in_slabs(&mut self, input: &mut StagedInput) -> Result<()> {
        let network = self.device_network.network.clone();
        let mut slab_depth = network.infer_sizes(input.size)?[network.output_index()][2];
        loop {
            let can_shrink = slab_depth > 1 && !network.needs_full_input();
            let bytes = self.device_network.create_schedule(input.size, slab_depth)?.get_total_bytes();
            if bytes <= MAX_PASS_BYTES || !can_shrink {
                match self.run_batch(std::slice::from_mut(input), slab_depth) {
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                    result => return result,
                }
            }
            if !can_shrink {
                bail!(
                    OutOfMemory,
                    "this map needs {} on the GPU, which has less free",
                    bytesize::ByteSize(bytes as u64)
                );
            }
            slab_depth /= 2;
        }
    }

    fn run_batch(&mut self, inputs: &mut [StagedInput], slab_depth: usize) -> Result<()> {
        let sizes: Vec<_> = inputs.iter().map(|input| input.size).collect();
        let mut pass = match self.cached_pass.take().filter(|pass| pass.is_reusable_for(&sizes)) {
            Some(pass) => pass,
            None => ForwardPass::new(&self.device_network, &self.stream, &sizes, slab_depth, KernelChoice::Fastest)?,
        };
        pass.run(&mut inputs.iter_mut().map(StagedInput::get_host_buffers).collect::<Result<Vec<_>>>()?)?;
        self.cached_pass = (pass.get_device_bytes() <= MAX_CACHED_PASS_BYTES).then_some(pass);
        Ok(())
    }
}
