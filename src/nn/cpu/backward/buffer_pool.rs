//! Complete tensors, in pooled buffers that training steps reuse.

use std::ops::{Deref, DerefMut};
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::nn::cpu::tensor::{CacheLine, Layout, TensorView};

/// Maximum ratio of a reused buffer's size to the requested size. Map sizes differ between passes.
const MAX_OVERSIZE_FACTOR: usize = 4;
/// Number of passes after which an unused buffer is freed.
const MAX_IDLE_PASS_COUNT: usize = 4;

/// A pool of buffers. Page faults on new allocations would cost as much time as the convolutions.
#[derive(Default)]
pub struct BufferPool(Mutex<FreeList>);

#[derive(Default)]
struct FreeList {
    /// In order of release.
    buffers: Vec<Vec<CacheLine>>,
    /// Number of leading buffers that have not been acquired since the last trim.
    idle_count: usize,
    pass_count: usize,
}

impl BufferPool {
    /// Returns a buffer of at least `bytes` bytes with unspecified contents.
    pub fn acquire_buffer(&self, bytes: usize) -> PooledBuffer<'_> {
        // Rounding to few distinct sizes lets maps of different sizes share buffers.
        let rounded = bytes.next_multiple_of((bytes.next_power_of_two() / 4).max(size_of::<CacheLine>()));
        let reused = {
            let mut free = self.0.lock().expect("no thread panics while it holds the lock");
            // Among the smallest sufficient buffers, the most recently released is the most likely to be cached.
            let lengths = free.buffers.iter().map(|lines| size_of_val(&lines[..])).enumerate().rev();
            let best_fit = lengths.filter(|(_, length)| (bytes..=MAX_OVERSIZE_FACTOR * rounded).contains(length));
            let best_fit = best_fit.min_by_key(|&(_, length)| length).map(|(index, _)| index);
            free.idle_count -= usize::from(best_fit.is_some_and(|index| index < free.idle_count));
            best_fit.map(|index| free.buffers.remove(index))
        };
        PooledBuffer { lines: reused.unwrap_or_else(|| CacheLine::zeros(rounded)), pool: self }
    }

    /// Frees the buffers that were unused for `MAX_IDLE_PASS_COUNT` passes.
    pub fn end_pass(&self) {
        let FreeList { buffers, idle_count, pass_count } =
            &mut *self.0.lock().expect("no thread panics while it holds the lock");
        *pass_count += 1;
        if pass_count.is_multiple_of(MAX_IDLE_PASS_COUNT) {
            buffers.drain(..*idle_count);
            *idle_count = buffers.len();
        }
    }

    pub fn allocate_tensor(&self, layout: Layout) -> Tensor<'_> {
        let mut memory = self.acquire_buffer(layout.get_plane_bytes() * layout.size[2]);
        Tensor { layout, base: AtomicPtr::new(memory.as_mut_ptr()), _buffer: memory }
    }
}

pub struct PooledBuffer<'a> {
    lines: Vec<CacheLine>,
    pool: &'a BufferPool,
}

impl Deref for PooledBuffer<'_> {
    type Target = [CacheLine];

    fn deref(&self) -> &[CacheLine] {
        &self.lines
    }
}

impl DerefMut for PooledBuffer<'_> {
    fn deref_mut(&mut self) -> &mut [CacheLine] {
        &mut self.lines
    }
}

impl Drop for PooledBuffer<'_> {
    fn drop(&mut self) {
        if let Ok(mut free) = self.pool.0.lock() {
            free.buffers.push(std::mem::take(&mut self.lines));
        }
    }
}

/// A tensor that owns a pooled buffer.
pub struct Tensor<'a> {
    layout: Layout,
    /// The start of `_memory`, with write provenance. It never changes; the atomic type makes it `Send` and `Sync`.
    base: AtomicPtr<CacheLine>,
    _buffer: PooledBuffer<'a>,
}

impl Tensor<'_> {
    pub fn get_view(&self) -> TensorView<'_> {
        // SAFETY: `_memory` holds all planes of `layout`, and outlives the borrow of `self`.
        unsafe { TensorView::from_raw_parts(self.layout, self.base.load(Ordering::Relaxed)) }
    }
}
