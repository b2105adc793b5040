//! The GPUs that this process has opened and checked. All backends share them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use super::check::open_checked_gpu;
use super::gpu::Gpu;
use crate::error::{Result, bail};

static CHECKED_GPUS: Mutex<BTreeMap<usize, Arc<Gpu>>> = Mutex::new(BTreeMap::new());
/// Whether `CHECKED_GPUS` has an entry. It can be read while a start-up holds the lock.
static HAS_CHECKED_GPU: AtomicBool = AtomicBool::new(false);

/// Returns whether a GPU has been opened, so that another network can use it without the start-up time.
pub fn has_checked_gpu() -> bool {
    HAS_CHECKED_GPU.load(Ordering::Relaxed)
}

/// Returns each GPU in `ordinals`, or why it cannot be used. New GPUs are opened and checked concurrently.
pub fn get_checked_gpus(ordinals: Range<usize>) -> Vec<Result<Arc<Gpu>>> {
    let mut gpus = CHECKED_GPUS.lock().unwrap_or_else(PoisonError::into_inner);
    let results: Vec<_> = std::thread::scope(|scope| {
        let spawn_thread = |ordinal| {
            let known = gpus.get(&ordinal).cloned();
            // The reference of the self-check needs its own pool: the caller's may be waiting for this function.
            let open = move || match rayon::ThreadPoolBuilder::new().num_threads(2).build() {
                Ok(pool) => pool.install(|| open_checked_gpu(ordinal)).map(|(gpu, _)| gpu),
                Err(error) => bail!(Device, error),
            };
            scope.spawn(move || known.map_or_else(open, Ok))
        };
        let threads: Vec<_> = ordinals.map(spawn_thread).collect();
        let join = |thread: std::thread::ScopedJoinHandle<_>| {
            thread.join().unwrap_or_else(|_| bail!(Device, "a call to the NVIDIA driver panicked"))
        };
        threads.into_iter().map(join).collect()
    });
    gpus.extend(results.iter().flatten().map(|gpu| (gpu.context.ordinal(), gpu.clone())));
    HAS_CHECKED_GPU.store(!gpus.is_empty(), Ordering::Relaxed);
    results
}
