//! A pool of page-locked host buffers, which allow copies to overlap kernels but are slow to allocate.

use std::sync::{Arc, Mutex};

use cudarc::driver::sys::CU_MEMHOSTALLOC_PORTABLE;
use cudarc::driver::{CudaContext, PinnedHostSlice};

use crate::error::Result;

/// The limit on idle buffers, which no entry's memory reservation covers.
const MAX_IDLE_BYTES: usize = 128 << 20;
/// Larger buffers are freed after use.
const MAX_POOLED_BUFFER_BYTES: usize = MAX_IDLE_BYTES / 4;

/// Page-locked memory. The element type aligns it for f32.
pub type PinnedBuffer = PinnedHostSlice<u32>;

pub struct PinnedPool {
    context: Arc<CudaContext>,
    /// Least recently used first.
    idle_buffers: Mutex<Vec<PinnedBuffer>>,
}

impl PinnedPool {
    pub fn new(context: Arc<CudaContext>) -> PinnedPool {
        PinnedPool { context, idle_buffers: Mutex::default() }
    }

    /// Returns the size of the buffer that serves a request for `bytes`. Pooled sizes are powers of two.
    pub fn get_buffer_size(bytes: usize) -> usize {
        if bytes <= MAX_POOLED_BUFFER_BYTES { bytes.next_power_of_two() } else { bytes.next_multiple_of(4) }
    }

    /// Returns an uninitialised buffer of at least `bytes`.
    pub fn acquire_buffer(&self, bytes: usize) -> Result<PinnedBuffer> {
        let bytes = PinnedPool::get_buffer_size(bytes);
        let mut idle_buffers = self.idle_buffers.lock().expect("no code panics under this lock");
        if let Some(index) = idle_buffers.iter().rposition(|buffer| buffer.num_bytes() == bytes) {
            return Ok(idle_buffers.remove(index));
        }
        drop(idle_buffers);
        // SAFETY: each part of a buffer is written, by the host or by a copy, before it is read.
        Ok(unsafe { self.context.alloc_pinned_with_flags(bytes / 4, CU_MEMHOSTALLOC_PORTABLE) }?)
    }

    /// Returns `buffer` to the pool, or frees it.
    pub fn release_buffer(&self, buffer: PinnedBuffer) {
        if buffer.num_bytes() <= MAX_POOLED_BUFFER_BYTES {
            let mut idle_buffers = self.idle_buffers.lock().expect("no code panics under this lock");
            idle_buffers.push(buffer);
            while idle_buffers.iter().map(PinnedBuffer::num_bytes).sum::<usize>() > MAX_IDLE_BYTES {
                idle_buffers.remove(0);
            }
        }
    }
}
