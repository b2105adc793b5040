//! Memory layout of tensors, and views of them.
//!
//! A plane is `[block][y][x][32 channels]`. It has zero padding of one voxel before and two voxels after each axis, so
//! kernels need no bounds checks. The input tensor has one channel instead of a block. The output tensor is always f32.

use std::marker::PhantomData;

use crate::error::{Classify, ErrorKind, Result};
use crate::geometry::GridShape;
use crate::nn::Network;
use crate::nn::cpu::isa::{Product, Simd};
use crate::nn::schedule::Schedule;

/// Number of channels in a block.
pub const BLOCK: usize = 32;
const PADDING: usize = 3;

/// The unit of allocation. Its alignment keeps each vector within one cache line.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct CacheLine([u8; 64]);

impl CacheLine {
    pub fn zeros(bytes: usize) -> Vec<CacheLine> {
        vec![CacheLine([0; 64]); bytes.div_ceil(size_of::<CacheLine>())]
    }
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub size: GridShape,
    pub block_count: usize,
    voxel_bytes: usize,
}

impl Layout {
    pub fn for_tensor<S: Simd>(network: &Network, tensor: usize, size: GridShape) -> Layout {
        let voxel_bytes = match tensor {
            0 => size_of::<<S::Input as Product>::Element>(),
            _ if tensor == network.output_index() => BLOCK * size_of::<f32>(),
            _ => BLOCK * size_of::<S::Element>(),
        };
        Layout::new(size, network.channels(tensor), voxel_bytes)
    }

    pub fn new(size: GridShape, channels: usize, voxel_bytes: usize) -> Layout {
        Layout { size, block_count: channels.div_ceil(BLOCK), voxel_bytes }
    }

    pub fn get_row_voxel_count(&self) -> usize {
        self.size[0] + PADDING
    }

    fn get_row_bytes(&self) -> usize {
        self.get_row_voxel_count() * self.voxel_bytes
    }

    /// Returns the size of one plane in bytes.
    pub fn get_plane_bytes(&self) -> usize {
        self.block_count * (self.size[1] + PADDING) * self.get_row_bytes()
    }
}

/// The ring buffers of one forward pass.
pub struct RingBuffers {
    /// Views of `_memory`. They are exposed only with the lifetime of a borrow of `self`.
    tensors: Vec<TensorView<'static>>,
    _memory: Vec<CacheLine>,
}

impl RingBuffers {
    pub fn new<S: Simd>(network: &Network, schedule: &Schedule) -> Result<RingBuffers> {
        let count_lines = |bytes: &usize| bytes.div_ceil(size_of::<CacheLine>());
        let mut memory = Vec::<CacheLine>::new();
        let reserved = memory.try_reserve_exact(schedule.buffer_sizes.iter().map(count_lines).sum());
        let required_megabytes = schedule.get_total_bytes() / 1_000_000;
        reserved
            .or_kind(ErrorKind::OutOfMemory, || format!("cannot allocate {required_megabytes} MB for the network"))?;
        let base = memory.as_mut_ptr();
        let tensors = schedule.rings.iter().enumerate().map(|(tensor, ring)| TensorView {
            memory: PhantomData,
            layout: Layout::for_tensor::<S>(network, tensor, ring.size),
            plane_count: ring.plane_count,
            base: base.wrapping_add(schedule.buffer_sizes[..ring.buffer_index].iter().map(count_lines).sum()).cast(),
        });
        Ok(RingBuffers { tensors: tensors.collect(), _memory: memory })
    }

    /// Returns a view of the ring buffer of `tensor`.
    pub fn get_view(&self, tensor: usize) -> TensorView<'_> {
        self.tensors[tensor]
    }
}

/// A view of a tensor's ring buffer of planes, which borrows the memory for `'a`.
///
/// Kernels write through shared views, because the threads of one layer write disjoint rows of the same tensor.
#[derive(Clone, Copy)]
pub struct TensorView<'a> {
    pub layout: Layout,
    plane_count: usize,
    base: *mut u8,
    memory: PhantomData<&'a [CacheLine]>,
}

// SAFETY: a view gives access to memory only through `unsafe` code, which assigns disjoint rows to each writing thread.
unsafe impl Send for TensorView<'_> {}
// SAFETY: a shared view is equivalent to a copy of it, and copies are `Send`.
unsafe impl Sync for TensorView<'_> {}

impl<'a> TensorView<'a> {
    /// Creates a view of all planes of a tensor that starts at `base`.
    ///
    /// # Safety
    /// `base` must be valid for reads and writes of `layout.get_plane_bytes() * layout.size[2]` bytes during `'a`.
    pub unsafe fn from_raw_parts(layout: Layout, base: *mut CacheLine) -> TensorView<'a> {
        TensorView { layout, plane_count: layout.size[2], base: base.cast(), memory: PhantomData }
    }

    /// Returns the voxels of one row.
    ///
    /// # Safety
    /// The row must be initialized and not written while the slice is in use. `Voxel` must have the layout's voxel size.
    pub unsafe fn read_row<Voxel>(&self, z: usize, block: usize, y: usize) -> &'a [Voxel] {
        // SAFETY: a row holds `size[0]` voxels, which the caller guarantees to be initialized.
        unsafe { std::slice::from_raw_parts(self.get_row_pointer(z, block, y as isize), self.layout.size[0]) }
    }

    /// Returns a pointer to the voxel at x = 0 of a row. `y` may index the padding.
    #[inline]
    pub fn get_row_pointer<T>(&self, z: usize, block: usize, y: isize) -> *mut T {
        let Layout { size, block_count, voxel_bytes } = self.layout;
        let row = ((z % self.plane_count) * block_count + block) * (size[1] + PADDING) + (y + 1) as usize;
        self.base.wrapping_add(row * self.layout.get_row_bytes() + voxel_bytes).cast()
    }

    /// Zeroes the padding adjacent to a row. Every kernel that writes a row must call it.
    ///
    /// # Safety
    /// The row must be within the tensor, and no other thread may access it.
    pub unsafe fn clear_padding(&self, z: usize, block: usize, y: usize) {
        let Layout { size: [nx, ny, _], voxel_bytes, .. } = self.layout;
        let before = voxel_bytes + if y == 0 { self.layout.get_row_bytes() } else { 0 };
        let after = (PADDING - 1) * (voxel_bytes + if y + 1 == ny { self.layout.get_row_bytes() } else { 0 });
        let row = self.get_row_pointer::<u8>(z, block, y as isize);
        // SAFETY: the layout reserves `before` and `after` bytes of padding around this row.
        unsafe {
            row.sub(before).write_bytes(0, before);
            row.add(nx * voxel_bytes).write_bytes(0, after);
        }
    }
}
