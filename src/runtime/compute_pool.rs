//! The thread pool that does all computation, and the timing of work on it.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use crate::error::{Classify, ErrorKind, Result};

/// The number of jobs that are queued or running, on all pools because they share the cores.
static JOB_COUNT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The total time that this thread has spent in completed jobs.
    static JOB_DURATION: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// A private rayon pool, or the global one.
pub struct ComputePool(Option<rayon::ThreadPool>);

impl ComputePool {
    /// Creates a pool of `thread_count` threads. `None` selects rayon's global pool.
    pub fn new(thread_count: Option<usize>) -> Result<ComputePool> {
        let pool = thread_count.map(|count| rayon::ThreadPoolBuilder::new().num_threads(count).build());
        pool.transpose().map(ComputePool).or_kind(ErrorKind::InvalidArgument, || "failed to start the thread pool")
    }

    /// Returns the number of threads in the pool.
    pub fn get_thread_count(&self) -> usize {
        self.0.as_ref().map_or_else(rayon::current_num_threads, rayon::ThreadPool::current_num_threads)
    }

    /// Returns the number of threads that a new job would get if the pool were divided evenly among all jobs.
    pub fn get_thread_share(&self) -> usize {
        let job_count = JOB_COUNT.load(Ordering::Relaxed) + 1;
        ((self.get_thread_count() + job_count / 2) / job_count).max(1)
    }

    /// Runs `work` on the pool and blocks until it returns.
    pub fn install<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.install_timed(&mut 0.0, work)
    }

    /// Runs `work` on the pool, and adds its duration to `seconds`. Time spent waiting for other jobs is excluded.
    pub fn install_timed<T: Send>(&self, seconds: &mut f32, work: impl FnOnce() -> T + Send) -> T {
        let job = Job::new();
        match &self.0 {
            Some(pool) => pool.install(|| job.run(seconds, work)),
            None => rayon::scope(|_| job.run(seconds, work)),
        }
    }

    /// Runs `compute` on the pool and `wait` on the calling thread, concurrently. Returns the result of `wait`.
    pub fn overlap<T>(&self, compute: impl FnOnce() + Send, wait: impl FnOnce() -> T) -> T {
        self.overlap_timed(&mut 0.0, compute, wait)
    }

    /// Like [`ComputePool::overlap`], and times `compute` as [`ComputePool::install_timed`] does.
    pub fn overlap_timed<T>(&self, seconds: &mut f32, compute: impl FnOnce() + Send, wait: impl FnOnce() -> T) -> T {
        let job = Job::new();
        match &self.0 {
            Some(pool) => pool.in_place_scope(|scope| {
                scope.spawn(|_| job.run(seconds, compute));
                wait()
            }),
            None => rayon::in_place_scope(|scope| {
                scope.spawn(|_| job.run(seconds, compute));
                wait()
            }),
        }
    }
}

/// A guard that counts one job in [`JOB_COUNT`].
struct Job;

impl Job {
    fn new() -> Job {
        JOB_COUNT.fetch_add(1, Ordering::Relaxed);
        Job
    }

    /// Adds the duration of `work` to `seconds`, less the jobs that this thread ran while it waited for a subtask.
    fn run<T>(self, seconds: &mut f32, work: impl FnOnce() -> T) -> T {
        let (start, initial_duration) = (Instant::now(), JOB_DURATION.get());
        let value = work();
        let final_duration = initial_duration + start.elapsed();
        *seconds += final_duration.saturating_sub(JOB_DURATION.replace(final_duration)).as_secs_f32();
        value
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        JOB_COUNT.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Runs `work` and adds its duration to `seconds`.
pub fn measure_seconds<T>(seconds: &mut f32, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let value = work();
    *seconds += start.elapsed().as_secs_f32();
    value
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn job_duration_excludes_other_jobs_on_the_same_thread() {
        let pool = ComputePool::new(Some(1)).unwrap();
        let (mut outer_seconds, mut inner_seconds, mut total_seconds) = (0.0, 0.0, 0.0);
        let run_inner = || pool.install_timed(&mut inner_seconds, || std::thread::sleep(Duration::from_millis(50)));
        measure_seconds(&mut total_seconds, || pool.install_timed(&mut outer_seconds, run_inner));
        assert!(inner_seconds >= 0.05 && outer_seconds + inner_seconds <= total_seconds + 1e-3);
    }
}
