//! Builds a dataset: selects the systems, fetches them concurrently, and assigns them to splits.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::directory::DatasetDirectory;
use super::fetch::{SystemOutcome, fetch_system};
use super::format::Split;
use super::select::select_systems;
use super::split::assign_splits;
use super::system::{DatasetOptions, ExclusionReason, System};
use crate::archive::Archive;
use crate::error::Result;
use crate::runtime::catch_panic;

/// The outcome of one system of a build.
pub struct BuildProgress<'a> {
    pub completed_count: usize,
    pub total_count: usize,
    pub id: &'a str,
    /// The number of antibodies of an included system.
    pub outcome: Result<usize, &'a ExclusionReason>,
}

/// The result of [`build_dataset`].
pub struct DatasetSummary {
    /// The number of systems in each [`Split`].
    pub split_counts: [usize; 3],
    /// The ids of the excluded systems, with the reasons.
    pub excluded: Vec<(String, ExclusionReason)>,
}

type Observer<'a> = dyn Fn(BuildProgress) + Sync + 'a;

/// Fetches the systems that the output directory lacks, and assigns all systems to splits again.
pub fn build_dataset(options: &DatasetOptions, archive: &Archive, observer: &Observer) -> Result<DatasetSummary> {
    let (systems, mut excluded) = select_systems(options, archive)?;
    let directory = DatasetDirectory::open(&options.output_directory)?;
    let fetch = |system: &System| fetch_system(system.clone(), archive, &directory, options);
    let mut included = Vec::new();
    for (id, outcome) in
        process_concurrently(&systems, archive.config().policy.max_connections_per_host, &fetch, observer)?
    {
        match outcome {
            Ok(system) => included.push(system),
            Err(reason) => excluded.push((id, reason)),
        }
    }
    included.sort_by(|a, b| a.system.entry.id.cmp(&b.system.entry.id));
    excluded.sort_by(|a, b| a.0.cmp(&b.0));
    let splits = assign_splits(&included, options.split_method, options.seed);
    directory.write_tables(&included, &splits, &excluded)?;
    let split_counts = Split::ALL.map(|split| splits.iter().filter(|&&assigned| assigned == split).count());
    Ok(DatasetSummary { split_counts, excluded })
}

/// Runs `process` on each system, on `thread_count` threads. A panic fails one system, and an error stops all threads.
fn process_concurrently(
    systems: &[System],
    thread_count: usize,
    process: &(dyn Fn(&System) -> Result<SystemOutcome> + Sync),
    observer: &Observer,
) -> Result<Vec<(String, SystemOutcome)>> {
    let (next_index, completed_count) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let run_worker = || -> Result<Vec<_>> {
        let mut outcomes = Vec::new();
        while let Some(system) = systems.get(next_index.fetch_add(1, Ordering::Relaxed)) {
            let result = catch_panic(|| Ok(process(system))).unwrap_or_else(|panic| Ok(Err(panic.into())));
            let outcome = result.inspect_err(|_| next_index.store(systems.len(), Ordering::Relaxed))?;
            observer(BuildProgress {
                completed_count: completed_count.fetch_add(1, Ordering::Relaxed) + 1,
                total_count: systems.len(),
                id: &system.entry.id,
                outcome: outcome.as_ref().map(|included| included.record.antibodies.len()),
            });
            outcomes.push((system.entry.id.clone(), outcome));
        }
        Ok(outcomes)
    };
    let outcomes_by_thread = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..thread_count).map(|_| scope.spawn(run_worker)).collect();
        workers
            .into_iter()
            .map(|worker| worker.join().expect("the observer does not panic"))
            .collect::<Result<Vec<_>>>()
    })?;
    Ok(outcomes_by_thread.into_iter().flatten().collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schema::input::{InputEntry, Source};

    #[test]
    fn panic_fails_only_its_system() {
        let create_system = |id: &str| System {
            entry: InputEntry::new(id.into(), Source::File(id.into())),
            date: None,
            split: None,
            poses: None,
        };
        let process = |system: &System| {
            assert!(system.entry.id != "b", "injected panic");
            Ok(Err(ExclusionReason::unusable("processed")))
        };
        let outcomes = process_concurrently(&["a", "b", "c"].map(create_system), 1, &process, &|_| ()).unwrap();
        let reasons: Vec<_> = outcomes.into_iter().filter_map(|(_, outcome)| outcome.err()).collect();
        assert_eq!(
            reasons.iter().map(ExclusionReason::get_status).collect::<Vec<_>>(),
            ["left out", "failed", "left out"]
        );
        assert!(reasons[1].get_message().contains("injected panic"));
    }
}
