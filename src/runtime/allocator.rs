//! An allocator that requests transparent huge pages on Linux. Maps, weights and activations are tens of megabytes
//! each, and 4 kB page faults on them can take a quarter of a short run.

use std::alloc::{GlobalAlloc, Layout, System};

/// The system allocator, with `MADV_HUGEPAGE` on allocations of 2 MiB or more.
pub struct HugePageAllocator;

/// Returns `memory` after advising the kernel. A failure of `madvise` is harmless and is ignored.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn advise_huge_pages(memory: *mut u8, bytes: usize) -> *mut u8 {
    #[cfg(target_os = "linux")]
    if bytes >= 2 << 20 && !memory.is_null() {
        /// On systems with larger pages, `madvise` rejects the unaligned address and has no effect.
        const PAGE_SIZE: usize = 4096;
        // Covers malloc's entire mapping: partial advice splits the mapping, and `realloc` then has to copy it.
        let page_offset = memory.addr() % PAGE_SIZE;
        // SAFETY: `memory` is a live allocation from malloc, and `MADV_HUGEPAGE` does not change page contents.
        unsafe {
            let length = page_offset + libc::malloc_usable_size(memory.cast());
            libc::madvise(memory.wrapping_sub(page_offset).cast(), length, libc::MADV_HUGEPAGE);
        }
    }
    memory
}

// SAFETY: each method forwards its arguments unchanged to `System`, whose contract is the same, and returns its result.
#[allow(clippy::undocumented_unsafe_blocks, reason = "stated once for the methods")]
unsafe impl GlobalAlloc for HugePageAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        advise_huge_pages(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        advise_huge_pages(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        advise_huge_pages(unsafe { System.realloc(memory, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        unsafe { System.dealloc(memory, layout) }
    }
}
