//! Maps and structures past the documented limits, under caps on memory and processor time.

mod common;
#[path = "maps/file.rs"]
#[allow(dead_code, reason = "the map tests use the rest")]
mod file;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::process::Command;

use crai_batch::error::{ErrorKind, LimitExceeded};
use crai_batch::structure::{Structure, find_structure_files};
use file::{MapFile, bzip2, gzip, read};

const MEBIBYTE: usize = 1 << 20;

thread_local! {
    /// The current and the peak number of bytes that this thread has allocated.
    static HEAP_BYTES: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct CountingAllocator;

fn record_allocation(byte_change: isize) {
    let (current, peak) = HEAP_BYTES.get();
    HEAP_BYTES.set((current + byte_change, peak.max(current + byte_change)));
}

// SAFETY: every method forwards its arguments unchanged to the system allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record_allocation(layout.size() as isize);
        // SAFETY: the caller guarantees that `layout` has a non-zero size.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        record_allocation(-(layout.size() as isize));
        // SAFETY: `pointer` came from `System` with this `layout`.
        unsafe { System.dealloc(pointer, layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        record_allocation(new_size as isize - layout.size() as isize);
        // SAFETY: `pointer` came from `System` with this `layout`, and the caller guarantees a valid `new_size`.
        unsafe { System.realloc(pointer, layout, new_size) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Runs `work` and its parallel tasks on one new thread, and returns its result and its peak heap usage in bytes.
fn measure_peak_heap<T: Send>(work: impl FnOnce() -> T + Send) -> (T, usize) {
    rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap().install(|| {
        HEAP_BYTES.set((0, 0));
        (work(), HEAP_BYTES.get().1 as usize)
    })
}

/// Returns a gzip file of `prefix` followed by about `mebibyte_count` MiB of repeated `text`.
fn create_gzip_bomb(prefix: &str, text: &str, mebibyte_count: usize) -> Vec<u8> {
    let member = gzip(text.repeat(MEBIBYTE.div_ceil(text.len())).as_bytes());
    [gzip(prefix.as_bytes()), member.repeat(mebibyte_count)].concat()
}

/// Returns a bzip2 file of `map` followed by 100 GiB of zeros.
fn create_bzip2_bomb(map: &MapFile) -> Vec<u8> {
    [bzip2(&map.bytes()), bzip2(&vec![0; 4 * MEBIBYTE]).repeat(25_600)].concat()
}

#[test]
fn stream_peak_memory_matches_header_estimate() {
    for (size, voxel_size) in [([200, 200, 200], 1.0), ([400, 300, 40], 0.6), ([90, 100, 110], 3.0)] {
        let bytes = MapFile::random(size, voxel_size, 0).bytes();
        let (header, peak) = measure_peak_heap(|| read(&bytes, 1 << 18).unwrap().header);
        let estimate = (header.get_grid_bytes() + header.estimate_stream_bytes()) as usize;
        assert!(peak <= estimate && estimate <= 2 * peak, "{size:?}: peak {peak}, estimate {estimate}");
    }
}

#[test]
fn short_file_with_huge_declared_size_allocates_little() {
    // The declared grid is 13 GB. The file ends after 20 sections.
    let mut bytes = MapFile::random([12, 13, 14], 1.5, 0).patched(0, &2000_i32.to_le_bytes().repeat(3)).bytes();
    for (length, max_peak) in [(bytes.len(), 20 * MEBIBYTE), (20 * 4 * 2000 * 2000, 400 * MEBIBYTE)] {
        bytes.resize(length, 1);
        let (error, peak) = measure_peak_heap(|| read(&bytes, 1 << 18).unwrap_err());
        assert!(error.to_string().contains("truncated") && peak < max_peak, "{error}; peak {peak}");
    }
}

#[test]
fn structure_past_each_limit_is_rejected_in_bounded_memory() {
    let atom_loop =
        "data_x\nloop_\n_atom_site.auth_asym_id\n_atom_site.Cartn_x\n_atom_site.Cartn_y\n_atom_site.Cartn_z\n";
    let generator_loop =
        "data_x\nloop_\n_pdbx_struct_assembly_gen.oper_expression\n_pdbx_struct_assembly_gen.asym_id_list\n";
    let many_chains: String = (0..200_001).map(|index| format!("{index} 0 0 0\n")).collect();
    let ncs_record = "MTRIX1   1  1.000000  0.000000  0.000000        5.00000\n\
        MTRIX2   1  0.000000  1.000000  0.000000        5.00000\n\
        MTRIX3   1  0.000000  0.000000  1.000000        5.00000\n";
    let long_line = "x".repeat(1000) + "\n";
    for (prefix, repeated_text, subject) in [
        ("data_x\n_a.b\n;\n", &*long_line, "text field"),
        (&format!("data_x\nloop_\n{}", "_a.b\n".repeat(999)), &("x".repeat(MEBIBYTE) + "\n"), "mmCIF row"),
        ("data_x\nloop_\n", "_a.b\n", "column count"),
        ("data_x\nloop_\n", &format!("_a.{long_line}"), "name or id"),
        (&format!("{atom_loop}{many_chains}"), "\n", "chain count"),
        (generator_loop, "1-99999 A\n", "symmetry operators"),
        (generator_loop, "(5-1)(1-99999,1-99999) A\n", "symmetry operators"),
        (generator_loop, "(1)(1)(1)(1)(1) A\n", "factors"),
        (generator_loop, &format!("1 {}\n", "A,".repeat(1000)), "chain lists"),
        ("", ncs_record, "NCS operators"),
        ("", &format!("REMARK {long_line}"), "compression ratio"),
        ("", &format!("#{long_line}"), "compression ratio"),
        (&format!("ATOM      1  CA  GLY A   1{:4}{}\nEND\n", "", "   0.000".repeat(3)), "\n", "compression ratio"),
    ] {
        let bytes = create_gzip_bomb(prefix, repeated_text, 5000);
        let (error, peak) = measure_peak_heap(|| Structure::from_bytes(&bytes).unwrap_err());
        assert_eq!(error.kind(), ErrorKind::InvalidStructure, "{error}");
        assert!(error.downcast_ref::<LimitExceeded>().is_some_and(|cause| cause.subject.contains(subject)), "{error}");
        assert!(peak < 150 * MEBIBYTE, "{subject}: peak {peak}");
    }
}

#[test]
fn structure_directory_scan_ignores_fifos() {
    let directory = tempfile::tempdir().unwrap();
    assert!(Command::new("mkfifo").arg(directory.path().join("a.pdb")).status().unwrap().success());
    std::fs::write(directory.path().join("b.pdb1"), "").unwrap();
    assert_eq!(find_structure_files(&[directory.path().to_owned()]).unwrap(), [directory.path().join("b.pdb1")]);
}

#[test]
fn decompression_bombs_each_cost_one_row_under_resource_limits() {
    let directory = tempfile::tempdir().unwrap();
    let write_file = |name: &str, bytes: &[u8]| std::fs::write(directory.path().join(name), bytes).unwrap();
    let map = MapFile::random([24; 3], 1.5, 0);
    write_file("valid.mrc", &map.bytes());
    write_file("trailing.mrc.bz2", &create_bzip2_bomb(&map));
    write_file("coarse.mrc.bz2", &create_bzip2_bomb(&MapFile::random([24; 3], 9.0, 0)));
    write_file("extended.mrc.bz2", &create_bzip2_bomb(&map.patched(92, &i32::MAX.to_le_bytes())));
    write_file("bomb.cif.gz", &create_gzip_bomb("data_x\n_a.b\n;\n", &("x".repeat(1000) + "\n"), 5000));
    let rows = "a,trailing.mrc.bz2,\nb,coarse.mrc.bz2,\nc,extended.mrc.bz2,\nd,valid.mrc,bomb.cif.gz\n";
    write_file("manifest.csv", format!("id,map,structure\n{rows}").as_bytes());
    // 3 GB of address space and 20 s of processor time.
    let script = "ulimit -v 3000000; ulimit -t 20; exec \"$0\" run manifest.csv -o results --device cpu --threads 2";
    let mut command = Command::new("sh");
    command.current_dir(&directory).env("MALLOC_ARENA_MAX", "2").args(["-c", script, env!("CARGO_BIN_EXE_crai-batch")]);
    let output = command.output().unwrap();
    assert!(output.status.code().is_some(), "killed by a signal: {output:?}");

    let store = crai_batch::store::ResultStore::open_existing(&directory.path().join("results")).unwrap();
    let mut entries =
        store.read_snapshot(|tables| tables.map_entries(|row| (row.id, row.error, row.structure_error))).unwrap();
    entries.sort();
    let messages: Vec<_> =
        entries.iter().map(|(_, error, structure_error)| error.as_ref().or(structure_error.as_ref())).collect();
    assert_eq!((messages.len(), &entries[3].1), (4, &None));
    for (message, expected) in
        messages.into_iter().zip(["check its mode", "far larger", "extended header", "text field"])
    {
        assert!(message.is_some_and(|message| message.contains(expected)), "{message:?}");
    }
}
