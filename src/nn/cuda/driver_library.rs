//! Loading of the NVIDIA driver library.
//!
//! The driver installs `libcuda.so.1`. cudarc first tries `libcuda.so`, which on clusters is often the toolkit's
//! link-time stub, and the name cannot be configured. The dynamic loader prefers an already loaded library with a
//! matching SONAME to its search path. So an empty library with SONAME `libcuda.so` that depends on `libcuda.so.1` is
//! loaded first, and cudarc resolves every symbol through it.

use std::sync::LazyLock;

/// Loads the driver library on the first call, and returns whether it exists. Every other driver call needs it.
pub fn is_driver_installed() -> bool {
    static IS_INSTALLED: LazyLock<bool> = LazyLock::new(|| {
        #[cfg(all(target_os = "linux", target_pointer_width = "64", target_endian = "little"))]
        if let Err(error) = alias::load_alias_library() {
            log::debug!("Cannot create the alias of libcuda.so.1: {error}.");
        }
        // SAFETY: loading the driver library has no precondition.
        unsafe { cudarc::driver::sys::is_culib_present() }
    });
    *IS_INSTALLED
}

#[cfg(all(target_os = "linux", target_pointer_width = "64", target_endian = "little"))]
mod alias {
    use std::ffi::CString;
    use std::fs::File;
    use std::io::Write;
    use std::os::fd::AsRawFd;

    use rustix::fs::{MemfdFlags, memfd_create};

    /// Loads the alias for the lifetime of the process. It has no effect if `libcuda.so.1` does not exist.
    pub fn load_alias_library() -> std::io::Result<()> {
        let mut file = File::from(memfd_create("libcuda-alias", MemfdFlags::CLOEXEC)?);
        file.write_all(&build_alias_library())?;
        let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        // SAFETY: `path` is NUL-terminated, and the library contains no code.
        if !unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY) }.is_null() {
            // The loader also identifies libraries by path, so the descriptor number must not be reused.
            std::mem::forget(file);
        }
        Ok(())
    }

    /// Returns an ELF64 shared object that consists of a dynamic section.
    fn build_alias_library() -> Vec<u8> {
        const STRINGS: &[u8] = b"\0libcuda.so\0libcuda.so.1\0";
        const DYNAMIC_OFFSET: u64 = 64 + 3 * 56;
        const DYNAMIC_BYTES: u64 = 8 * 16;
        const HASH_OFFSET: u64 = DYNAMIC_OFFSET + DYNAMIC_BYTES;
        const SYMBOLS_OFFSET: u64 = HASH_OFFSET + 16;
        const STRINGS_OFFSET: u64 = SYMBOLS_OFFSET + 24;
        const FILE_BYTES: u64 = STRINGS_OFFSET + STRINGS.len() as u64;
        let machine = u64::from(if cfg!(target_arch = "aarch64") { libc::EM_AARCH64 } else { libc::EM_X86_64 });
        let magic = u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0");
        let build_segment = |kind: u32, offset: u64, bytes: u64, alignment: u64| {
            let flags = u64::from(libc::PF_R | libc::PF_W);
            [u64::from(kind) | flags << 32, offset, offset, offset, bytes, bytes, alignment]
        };
        let words: [&[u64]; 6] = [
            // ET_DYN of version 1; a 64-byte header, followed by three 56-byte program headers; no sections.
            &[magic, 0, 3 | machine << 16 | 1 << 32, 0, 64, 0, 64 << 32 | 56 << 48, 3],
            &build_segment(libc::PT_LOAD, 0, FILE_BYTES, 1 << 16),
            &build_segment(libc::PT_DYNAMIC, DYNAMIC_OFFSET, DYNAMIC_BYTES, 8),
            &build_segment(libc::PT_GNU_STACK, 0, 0, 16),
            // DT_SONAME, DT_NEEDED, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT and DT_NULL, with their values.
            &[
                14,
                1,
                1,
                12,
                4,
                HASH_OFFSET,
                5,
                STRINGS_OFFSET,
                6,
                SYMBOLS_OFFSET,
                10,
                STRINGS.len() as u64,
                11,
                24,
                0,
                0,
            ],
            // A hash table with one empty bucket, and the null symbol.
            &[1 | 1 << 32, 0, 0, 0, 0],
        ];
        [bytemuck::cast_slice(&words.concat()), STRINGS].concat()
    }
}
