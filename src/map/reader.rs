//! Feeds a [`MapStream`] from a file or a socket, on as many threads as are idle.

use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use rayon::prelude::*;

use super::decompress::INPUT_BYTES_PER_THREAD;
use super::format::MapFormat;
use super::header::MapHeader;
use super::options::MapOptions;
use super::parallel_file::ParallelFile;
use super::stream::{MapStream, ResampledMap, read_with_extended_header_retry};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::runtime::{CancellationToken, ComputePool, MemoryBudget, MemoryReservation, measure_seconds};

/// Bounds the buffers of one stream. With more threads, the serial steps of a map dominate.
const MAX_THREAD_COUNT: usize = 32;
/// The factor by which the thread limit grows after each chunk that was read fast enough.
const THREAD_LIMIT_GROWTH: usize = 4;
/// If reading a chunk takes this many times longer than decoding one, more threads would only cost memory.
const MAX_READ_TO_DECODE_RATIO: f32 = 2.0;

/// Reads and resamples the map file at `path`.
pub fn read_map(path: &Path, options: MapOptions) -> Result<ResampledMap> {
    let read_file = |options| {
        let file = std::fs::File::open(path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Error::new(ErrorKind::NotFound, error),
            _ => Error::new(ErrorKind::Fetch, error),
        })?;
        MapStream::new(MapFormat::from_file_name(&path.to_string_lossy()), options).read(&mut ParallelFile(file))
    };
    read_with_extended_header_retry(options, read_file).with_context(|| path.display().to_string())
}

impl MapStream {
    /// Decodes all of `file` on the current pool, for a caller that does not reserve memory.
    pub fn read(self, file: &mut dyn Read) -> Result<ResampledMap> {
        let mut reader = MapReader {
            pool: &ComputePool::new(None)?,
            memory_budget: &MemoryBudget::new(u64::MAX),
            cancellation: &CancellationToken::new(),
            read_seconds: &mut 0.0,
            decode_seconds: &mut 0.0,
        };
        let (map, _) = reader.read(self, file, |_| 0).map_err(|error| error.confine_to_entry(ErrorKind::Fetch))?;
        Ok(map)
    }
}

/// Reads each chunk on the calling thread while the pool decodes the previous one.
pub(crate) struct MapReader<'a> {
    pub pool: &'a ComputePool,
    pub memory_budget: &'a Arc<MemoryBudget>,
    pub cancellation: &'a CancellationToken,
    /// The durations are added to these.
    pub read_seconds: &'a mut f32,
    pub decode_seconds: &'a mut f32,
}

impl MapReader<'_> {
    /// Pushes all of `file` into `stream`. As soon as the header is known, it reserves the bytes that
    /// `estimate_peak_bytes` returns. The buffers for further threads are reserved separately, if the budget has room.
    pub fn read(
        &mut self,
        mut stream: MapStream,
        file: &mut dyn Read,
        mut estimate_peak_bytes: impl FnMut(&MapHeader) -> u64,
    ) -> Result<(ResampledMap, MemoryReservation)> {
        let mut read_chunk = |buffer: &mut Vec<u8>, thread_count: usize, seconds: &mut f32| {
            let capacity = thread_count * INPUT_BYTES_PER_THREAD;
            if buffer.len() < capacity {
                *buffer = vec![0; capacity];
                if thread_count > 1 {
                    // The page faults of a new buffer would otherwise all be on the reading thread.
                    self.pool.install(|| buffer.par_chunks_mut(INPUT_BYTES_PER_THREAD).for_each(|part| part.fill(0)));
                }
            }
            measure_seconds(seconds, || fill_buffer(file, &mut buffer[..capacity], self.cancellation))
        };
        let (mut reservation, mut threads) = (None, ThreadAllowance::new(self.memory_budget));
        let (mut chunk, mut next_chunk, mut thread_count) = (Vec::new(), Vec::new(), 1);
        let mut length = read_chunk(&mut chunk, thread_count, self.read_seconds)?;
        while length > 0 {
            stream.set_thread_count(thread_count);
            if let Some(header) = stream.header() {
                thread_count = threads.reserve_threads(header, self.pool.get_thread_share());
            }
            let (mut push_result, mut read_seconds, mut decode_seconds) = (Ok(()), 0.0, 0.0);
            let next_length = self.pool.overlap_timed(
                &mut decode_seconds,
                || {
                    push_result = match stream.header() {
                        Some(_) => stream.begin_body().and_then(|()| stream.push(&chunk[..length])),
                        None => stream.push(&chunk[..length]),
                    }
                },
                || read_chunk(&mut next_chunk, thread_count, &mut read_seconds),
            );
            *self.read_seconds += read_seconds;
            *self.decode_seconds += decode_seconds;
            push_result?;
            if let (None, Some(header)) = (&reservation, stream.header()) {
                reservation = Some(self.memory_budget.reserve(estimate_peak_bytes(header))?);
            }
            if read_seconds < MAX_READ_TO_DECODE_RATIO * decode_seconds {
                threads.raise_limit();
            }
            length = next_length?;
            std::mem::swap(&mut chunk, &mut next_chunk);
        }
        let map = self.pool.install_timed(self.decode_seconds, || stream.finish())?;
        Ok((map, reservation.expect("a complete map has a header")))
    }
}

/// The number of threads that one stream may use, and the memory for their buffers.
struct ThreadAllowance<'a> {
    memory_budget: &'a Arc<MemoryBudget>,
    /// The number of threads that the rate of the input justifies.
    limit: usize,
    reserved_thread_count: usize,
    reserved_bytes: u64,
    reservations: Vec<MemoryReservation>,
}

impl<'a> ThreadAllowance<'a> {
    fn new(memory_budget: &'a Arc<MemoryBudget>) -> ThreadAllowance<'a> {
        ThreadAllowance {
            memory_budget,
            limit: 1,
            reserved_thread_count: 1,
            reserved_bytes: 0,
            reservations: Vec::new(),
        }
    }

    fn raise_limit(&mut self) {
        self.limit = (THREAD_LIMIT_GROWTH * self.limit).min(MAX_THREAD_COUNT);
    }

    /// Returns the largest number of threads, up to `thread_share`, whose buffers can be reserved without waiting.
    fn reserve_threads(&mut self, header: &MapHeader, thread_share: usize) -> usize {
        let requested_count = thread_share.min(self.limit);
        for thread_count in (self.reserved_thread_count + 1..=requested_count).rev() {
            let bytes =
                header.estimate_parallel_bytes(thread_count) + (2 * thread_count * INPUT_BYTES_PER_THREAD) as u64;
            if let Some(reservation) = self.memory_budget.try_reserve(bytes - self.reserved_bytes) {
                self.reservations.push(reservation);
                (self.reserved_thread_count, self.reserved_bytes) = (thread_count, bytes);
                break;
            }
        }
        requested_count.min(self.reserved_thread_count)
    }
}

/// Reads until `buffer` is full or `file` ends. Unlike `read_to_end`, it does not zero the buffer on each call.
fn fill_buffer(file: &mut dyn Read, buffer: &mut [u8], cancellation: &CancellationToken) -> Result<usize> {
    let mut length = 0;
    while length < buffer.len() {
        cancellation.check()?;
        match file.read(&mut buffer[length..]) {
            Ok(0) => break,
            Ok(byte_count) => length += byte_count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(length)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::geometry::{Point, Volume};
    use crate::map::{Placement, write_mrc};

    /// Returns a file of 6 MB, with leading sections of NaN and a masked slab, and the same file gzipped.
    fn create_files() -> [Vec<u8>; 2] {
        let mut rng = SmallRng::seed_from_u64(0);
        let get_value = |index| match index / 9000 {
            ..11 => f32::NAN,
            _ if index % 9000 < 1000 => 0.0,
            _ => rng.random(),
        };
        let volume = Volume { size: [100, 90, 170], data: (0..9000 * 170).map(get_value).collect() };
        let mut file = Vec::new();
        write_mrc(&mut file, &volume, &Placement::from_cubic_voxels(Point::origin(), 1.1)).unwrap();
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::new(2));
        encoder.write_all(&file).unwrap();
        [file, encoder.finish().unwrap()]
    }

    fn create_stream() -> MapStream {
        MapStream::new(MapFormat::Mrc, MapOptions::default())
    }

    /// Returns at most 10,000 bytes from each read, as a socket does.
    struct ShortReads<'a>(&'a [u8]);

    impl Read for ShortReads<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            (&mut self.0).take(10_000).read(buffer)
        }
    }

    #[test]
    fn grid_is_identical_for_any_thread_count_and_chunk_size() {
        let files = create_files();
        let expected = create_stream().read(&mut &files[0][..]).unwrap().lanczos;
        for (file, thread_count) in files.iter().flat_map(|file| [1, 2, 7].map(|count| (file, count))) {
            let pool = ComputePool::new(Some(thread_count)).unwrap();
            let read_grid = pool.install(|| create_stream().read(&mut ShortReads(file))).unwrap().lanczos;
            // The thread count of a stream changes with the load on the pool.
            let mut stream = create_stream();
            for (index, chunk) in file.chunks(thread_count * 300_007).enumerate() {
                stream.set_thread_count(if index == 2 { 1 } else { thread_count });
                pool.install(|| stream.push(chunk).and_then(|()| stream.begin_body())).unwrap();
            }
            assert!(read_grid == expected && stream.finish().unwrap().lanczos == expected, "{thread_count} threads");
        }
    }

    #[test]
    fn thread_count_is_limited_by_share_input_rate_and_memory_budget() {
        let mut stream = create_stream();
        stream.push(&create_files()[0][..2000]).unwrap();
        let header = stream.header().unwrap();
        let budget = MemoryBudget::new(header.estimate_parallel_bytes(7));
        let mut threads = ThreadAllowance::new(&budget);
        assert_eq!(threads.reserve_threads(header, 16), 1);
        threads.raise_limit();
        assert_eq!([1, 16].map(|share| threads.reserve_threads(header, share)), [1, THREAD_LIMIT_GROWTH]);
        threads.raise_limit();
        assert_eq!([16, 3].map(|share| threads.reserve_threads(header, share)), [6, 3]);
        assert!(budget.try_reserve(header.estimate_parallel_bytes(2)).is_none());
        drop(threads);
        assert!(budget.try_reserve(header.estimate_parallel_bytes(7)).is_some());
    }
}
