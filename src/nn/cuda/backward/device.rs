//! The training kernels loaded on one GPU, with its streams and buffers.

use std::collections::HashMap;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute};
use cudarc::driver::{CudaEvent, CudaFunction, CudaSlice, CudaStream, DevicePtr, PinnedHostSlice, result};
use cudarc::nvrtc::Ptx;

use crate::error::{Context, Mismatch, Result, ensure};
use crate::nn::cuda::context::open_context;

const PTX: &str = include_str!("../../../../kernels/backward/kernels.ptx");

/// `KernelInfo` in `kernels/backward/kernels.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct KernelInfo {
    argument_bytes: u32,
    shared_bytes: u32,
    pub thread_count: u16,
    pub min_resident_blocks: u16,
    pub tile: [u16; 2],
}

/// One GPU with the training kernels loaded.
pub struct TrainingDevice {
    /// Runs everything but the weight gradients.
    pub(crate) stream: Arc<CudaStream>,
    /// Runs the weight gradients, at a lower priority, on the multiprocessors that `stream` leaves idle.
    pub(super) side_stream: Arc<CudaStream>,
    pub(super) multiprocessor_count: usize,
    kernels: HashMap<&'static str, (CudaFunction, KernelInfo)>,
}

impl TrainingDevice {
    /// Loads the kernels on the GPU with this `ordinal`, without checking their results.
    pub fn open(ordinal: usize) -> Result<TrainingDevice> {
        let context = open_context(ordinal)?;
        let module = context.load_module(Ptx::from_src(PTX)).context("failed to load the training kernels")?;
        let stream = context.new_stream_with_priority(-1)?;
        let load_kernel = |name: &'static str| {
            let info_bytes = stream.clone_dtoh(&module.get_global(&format!("{name}_info"), &stream)?)?;
            stream.synchronize()?;
            let (function, info) =
                (module.load_function(name)?, bytemuck::pod_read_unaligned::<KernelInfo>(&info_bytes));
            let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            function.set_attribute(attribute, info.shared_bytes as i32)?;
            Ok((name, (function, info)))
        };
        let names = PTX.lines().filter_map(|line| line.strip_prefix(".visible .entry ")?.strip_suffix('('));
        let attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        Ok(TrainingDevice {
            kernels: names.map(load_kernel).collect::<Result<_>>()?,
            multiprocessor_count: context.attribute(attribute)? as usize,
            side_stream: context.new_stream()?,
            stream,
        })
    }

    pub(crate) fn get_kernel_info(&self, name: &str) -> KernelInfo {
        self.kernels[name].1
    }

    pub(crate) fn create_event(&self) -> Result<CudaEvent> {
        Ok(self.stream.context().new_event(None)?)
    }

    /// Enqueues the kernel `name` on `stream`.
    ///
    /// # Safety
    /// `A` must be the kernel's argument structure, and its addresses must be valid for the accesses of `block_counts`.
    pub(crate) unsafe fn launch_on<A: Copy>(
        &self,
        stream: &CudaStream,
        name: &str,
        block_counts: [usize; 3],
        mut arguments: A,
    ) -> Result<()> {
        let (function, info) = &self.kernels[name];
        ensure!(
            info.argument_bytes as usize == size_of::<A>(),
            Internal,
            Mismatch::new(format!("the argument size of kernel {name}"), info.argument_bytes, size_of::<A>())
        );
        stream.context().bind_to_thread()?;
        let (grid, block) = (block_counts.map(|count| count as u32).into(), (info.thread_count.into(), 1, 1));
        let pointers = &mut [(&raw mut arguments).cast()];
        // SAFETY: the caller's contract. The driver copies the arguments before it returns.
        unsafe {
            result::launch_kernel(function.cu_function(), grid, block, info.shared_bytes, stream.cu_stream(), pointers)
        }
        .with_context(|| format!("failed to launch kernel {name}"))
    }

    /// Enqueues a one-dimensional kernel on the main stream, with at least `thread_count` threads.
    ///
    /// # Safety
    /// As for [`TrainingDevice::launch_on`].
    pub(crate) unsafe fn launch<A: Copy>(&self, name: &str, thread_count: usize, arguments: A) -> Result<()> {
        let block_count = thread_count.div_ceil(self.get_kernel_info(name).thread_count.into());
        // SAFETY: the caller's contract.
        unsafe { self.launch_on(&self.stream, name, [block_count, 1, 1], arguments) }
    }
}

/// Device memory that grows on demand. It is allocated, copied and freed in the order of one stream.
pub(crate) struct DeviceBuffer {
    stream: Arc<CudaStream>,
    allocation: Option<CudaSlice<u8>>,
    /// The device address of the first byte.
    pub address: u64,
}

impl DeviceBuffer {
    pub fn new(stream: &Arc<CudaStream>) -> DeviceBuffer {
        DeviceBuffer { stream: stream.clone(), allocation: None, address: 0 }
    }

    /// Creates a buffer that holds `values`, and waits for the copy.
    pub fn from_slice<T: Pod>(stream: &Arc<CudaStream>, values: &[T]) -> Result<DeviceBuffer> {
        let mut buffer = DeviceBuffer::new(stream);
        buffer.upload(values)?;
        Ok(buffer)
    }

    /// Copies `values` to the buffer's start, and waits for the copy.
    pub fn upload<T: Pod>(&mut self, values: &[T]) -> Result<()> {
        // SAFETY: `values` outlives the synchronization.
        unsafe { self.start_upload(bytemuck::cast_slice(values)) }?;
        Ok(self.stream.synchronize()?)
    }

    fn get_capacity(&self) -> usize {
        self.allocation.as_ref().map_or(0, CudaSlice::len)
    }

    /// Makes the buffer at least `byte_count` long and returns its address. Growing discards the contents.
    pub fn reserve(&mut self, byte_count: usize) -> Result<u64> {
        if byte_count > self.get_capacity() {
            self.allocation = None;
            // SAFETY: every byte pattern is a valid `u8`.
            let allocation = unsafe { self.stream.alloc::<u8>(byte_count) }
                .with_context(|| format!("failed to allocate {byte_count} bytes of GPU memory"))?;
            self.address = allocation.device_ptr(&self.stream).0;
            self.allocation = Some(allocation);
        }
        Ok(self.address)
    }

    /// Reserves `byte_count` bytes and sets the buffer to zero.
    pub fn reset(&mut self, byte_count: usize) -> Result<u64> {
        self.reserve(byte_count)?;
        if let Some(allocation) = &mut self.allocation {
            self.stream.memset_zeros(allocation)?;
        }
        Ok(self.address)
    }

    /// Reserves space for `bytes` and enqueues their copy to the device.
    ///
    /// # Safety
    /// `bytes` must stay allocated and unchanged until the stream has executed the copy.
    pub unsafe fn start_upload(&mut self, bytes: &[u8]) -> Result<()> {
        if !bytes.is_empty() {
            self.reserve(bytes.len())?;
            self.stream.context().bind_to_thread()?;
            // SAFETY: the caller's contract, and the buffer is long enough.
            unsafe { result::memcpy_htod_async(self.address, bytes, self.stream.cu_stream()) }?;
        }
        Ok(())
    }

    /// Enqueues a copy of the buffer's start to `bytes`.
    ///
    /// # Safety
    /// `bytes` must stay allocated and unused until the stream has executed the copy.
    pub unsafe fn start_download(&self, bytes: &mut [u8]) -> Result<()> {
        assert!(bytes.len() <= self.get_capacity());
        self.stream.context().bind_to_thread()?;
        // SAFETY: the caller's contract, and the assertion.
        Ok(unsafe { result::memcpy_dtoh_async(bytes, self.address, self.stream.cu_stream()) }?)
    }

    /// Waits for the stream and returns the first `length` values.
    pub fn download<T: Pod>(&self, length: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); length];
        // SAFETY: `values` outlives the synchronization.
        unsafe { self.start_download(bytemuck::cast_slice_mut(&mut values)) }?;
        self.stream.synchronize()?;
        Ok(values)
    }
}

/// Page-locked host memory that grows on demand. The GPU copies from and to it while the host continues.
pub(crate) struct HostBuffer {
    stream: Arc<CudaStream>,
    allocation: Option<PinnedHostSlice<u8>>,
}

impl HostBuffer {
    /// Creates an empty buffer for copies on `stream`.
    pub fn new(stream: &Arc<CudaStream>) -> HostBuffer {
        HostBuffer { stream: stream.clone(), allocation: None }
    }

    /// Returns the first `byte_count` bytes. Growing discards the contents.
    pub fn get_bytes(&mut self, byte_count: usize) -> Result<&mut [u8]> {
        if self.allocation.as_ref().is_none_or(|allocation| allocation.len() < byte_count) {
            self.stream.synchronize()?;
            let (capacity, flags) = (byte_count.next_power_of_two(), sys::CU_MEMHOSTALLOC_PORTABLE);
            // SAFETY: callers write each byte, directly or by a copy, before they read it.
            self.allocation = Some(unsafe { self.stream.context().alloc_pinned_with_flags(capacity, flags) }?);
        }
        Ok(&mut self.allocation.as_mut().expect("allocated above").as_mut_slice()?[..byte_count])
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        // A copy may be in flight. A failure means that the context is lost, which also ends the copy.
        let _ = self.stream.synchronize();
    }
}
