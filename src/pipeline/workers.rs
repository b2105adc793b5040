//! The threads and channels that connect the stages.
//!
//! Each stage has a few threads between bounded channels. They only block, on a file, a socket, memory, a GPU or the
//! next stage. All computation runs on the compute pool, so a blocked entry never occupies a core.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Mutex;
use std::thread::Scope;

use crossbeam_channel::{Receiver, Sender, bounded};

use super::context::PipelineContext;
use super::plan::PlannedEntry;
use super::stage::{self, Attempt, Completion, LoadedMap, Outcome, Resolution};
use crate::error::{Classify, ErrorKind, Result};
use crate::runtime::catch_panic;

const OUTCOME_QUEUE_CAPACITY: usize = 256;

/// Runs `entries` through the stages while `sink` consumes the outcomes. Returns after all threads have ended.
pub fn run_stages<T>(
    context: &PipelineContext,
    entries: Vec<PlannedEntry>,
    sink: impl FnOnce(Receiver<Outcome>) -> Result<T>,
) -> Result<T> {
    let thread_count = context.pool.get_thread_count();
    let worker_count = (thread_count + 1).min(entries.len());
    // Local files have their own readers, so that they do not queue behind downloads. Downloaders outnumber the
    // connections to a host, because they also spend time on metadata, structures and preparation.
    let (local, remote): (Vec<_>, Vec<_>) =
        entries.into_iter().partition(|planned| is_local_or_cached(context, planned));
    // A reader has no job on the pool while it waits to be scheduled, so spare readers keep the pool's queue filled.
    let reader_count = (thread_count + thread_count.div_ceil(2)).min(local.len());
    let downloader_count = (2 * context.archive.config().policy.max_connections_per_host).min(remote.len());
    let (local, remote) = (EntryQueue::new(context, local), EntryQueue::new(context, remote));

    std::thread::scope(|scope| {
        let (outcome_sender, outcomes) = bounded(OUTCOME_QUEUE_CAPACITY);
        let start_threads = || {
            let spawner = Spawner { scope, context, outcome_sender };
            let (loaded_sender, loaded) = bounded(1);
            let (inferred_sender, inferred) = bounded(1);
            spawner.spawn_stage("read", reader_count, || local.pop(), read_entry, loaded_sender.clone())?;
            spawner.spawn_stage("download", downloader_count, || remote.pop(), read_entry, loaded_sender)?;
            let infer = |context: &_, attempt: &mut _, map| stage::infer_map(context, attempt, map).map(Continue);
            spawner.spawn_stage("infer", worker_count, move || loaded.recv().ok(), infer, inferred_sender)?;
            let finalize = |context: &_, attempt: &mut _, map| {
                Ok(Break(Completion::Screened(stage::finalize_entry(context, attempt, map)?.into())))
            };
            spawner.spawn_stage::<_, ()>("finalize", worker_count, move || inferred.recv().ok(), finalize, bounded(0).0)
        };
        start_threads().and_then(|()| sink(outcomes)).inspect_err(|_| context.cancellation.cancel())
    })
}

/// An invalid location counts as local, because it fails without blocking.
fn is_local_or_cached(context: &PipelineContext, planned: &PlannedEntry) -> bool {
    context.locate_map(&planned.entry.map).map_or(true, |map| context.archive.is_local_or_cached(&map))
}

/// Runs the resolve and load stages, which share a thread because both wait for the same host.
fn read_entry(context: &PipelineContext, attempt: &mut Attempt, (): ()) -> Result<ControlFlow<Completion, LoadedMap>> {
    let result = stage::resolve_entry(context, attempt).and_then(|resolution| match resolution {
        Resolution::Due(resolved) => stage::load_map(context, attempt, *resolved).map(Continue),
        Resolution::Refreshed(record) => Ok(Break(Completion::Screened(record))),
        Resolution::UpToDate(change) => Ok(Break(Completion::UpToDate(change))),
    });
    match result.map_err(|error| attempt.classify_fetch_error(context, error))? {
        Break(Completion::UpToDate(change)) => stage::rebuild_complex(context, attempt, change).map(Break),
        other => Ok(other),
    }
}

/// The entries that have not entered the stages yet.
struct EntryQueue<'a> {
    context: &'a PipelineContext,
    entries: Mutex<std::vec::IntoIter<PlannedEntry>>,
}

impl<'a> EntryQueue<'a> {
    fn new(context: &'a PipelineContext, entries: Vec<PlannedEntry>) -> EntryQueue<'a> {
        EntryQueue { context, entries: Mutex::new(entries.into_iter()) }
    }

    /// Returns the next entry that no outage blocks, or `None` at the end and after cancellation.
    fn pop(&self) -> Option<(Box<Attempt>, ())> {
        let context = self.context;
        context.cancellation.check().ok()?;
        let is_blocked = |planned: &PlannedEntry| {
            context.locate_map(&planned.entry.map).is_ok_and(|map| context.outages.is_blocked(&map))
        };
        let planned = self.entries.lock().unwrap().find(|planned| !is_blocked(planned))?;
        Some((Box::new(Attempt::new(context, planned)), ()))
    }
}

/// One stage's function. `Break` and errors end the attempt; `Continue` passes it to the next stage.
type StageFunction<In, Out> = fn(&PipelineContext, &mut Attempt, In) -> Result<ControlFlow<Completion, Out>>;

struct Spawner<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    context: &'env PipelineContext,
    outcome_sender: Sender<Outcome>,
}

impl<'scope> Spawner<'scope, '_> {
    /// Starts `thread_count` threads, which end when `receive` returns `None` or a receiver has disconnected.
    fn spawn_stage<In: 'scope, Out: Send + 'scope>(
        &self,
        name: &str,
        thread_count: usize,
        receive: impl Fn() -> Option<(Box<Attempt>, In)> + Clone + Send + 'scope,
        function: StageFunction<In, Out>,
        output: Sender<(Box<Attempt>, Out)>,
    ) -> Result<()> {
        for _ in 0..thread_count {
            let (context, outcome_sender) = (self.context, self.outcome_sender.clone());
            let (receive, output) = (receive.clone(), output.clone());
            let process = move |(mut attempt, input): (Box<Attempt>, In)| {
                let result = context.cancellation.check();
                let result = match result.and_then(|()| catch_panic(|| function(context, &mut attempt, input))) {
                    Ok(Continue(value)) => return output.send((attempt, value)).ok(),
                    Ok(Break(completion)) => Ok(completion),
                    Err(error) => Err(error),
                };
                attempt.finish(context, result).map_or(Some(()), |outcome| outcome_sender.send(outcome).ok())
            };
            let builder = std::thread::Builder::new().name(name.to_owned());
            let thread = builder.spawn_scoped(self.scope, move || std::iter::from_fn(receive).try_for_each(process));
            thread.or_kind(ErrorKind::Io, || format!("failed to start a thread of the {name} stage"))?;
        }
        Ok(())
    }
}
