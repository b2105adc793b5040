//! Tests of behaviour that the command line cannot trigger.

use std::path::Path;

use super::context::PipelineContext;
use super::outage::OutageMonitor;
use super::plan::PlannedEntry;
use super::stage::Outcome;
use super::*;
use crate::archive::{self, Archive, Location};
use crate::detect::Detector;
use crate::error::{ErrorKind, Result, bail};
use crate::geometry::{GridShape, Point, Volume};
use crate::map::{Placement, write_mrc};
use crate::model::Model;
use crate::nn::{self, Backend};
use crate::runtime::{CancellationToken, ComputePool, MemoryBudget};
use crate::schema::input::{InputEntry, Source};
use crate::store::{self, EntryStatus, ResultStore};

/// A CPU backend that calls `check_input` before each inference, and claims to need 1 GiB.
struct FaultyBackend {
    inner: Box<dyn Backend>,
    check_input: fn(&nn::Input) -> Result<()>,
}

impl Backend for FaultyBackend {
    fn get_name(&self) -> String {
        self.inner.get_name()
    }

    fn estimate_host_bytes(&self, _: GridShape) -> u64 {
        1 << 30
    }

    fn infer(&self, input: &nn::Input) -> Result<nn::Output> {
        (self.check_input)(input)?;
        self.inner.infer(input)
    }

    fn measure_timing(&self, input: &nn::Input, batch_size: usize) -> Result<nn::Timing> {
        self.inner.measure_timing(input, batch_size)
    }
}

/// Writes a map that is cubic if `number` is even, and returns its entry.
fn create_entry(directory: &Path, number: usize) -> InputEntry {
    let path = directory.join(format!("{number}.mrc"));
    let volume = Volume::from_fn([12, 12, 12 + number % 2], |[x, y, z]| ((x * y + z) % 7) as f32);
    write_mrc(std::fs::File::create(&path).unwrap(), &volume, &Placement::from_cubic_voxels(Point::origin(), 2.0))
        .unwrap();
    InputEntry::new(number.to_string(), Source::File(path))
}

fn create_offline_config(directory: &Path) -> archive::ArchiveConfig {
    let location = Location::File(directory.into());
    archive::ArchiveConfig {
        emdb_root: location.clone(),
        emdb_api_root: location,
        pdb_template: String::new(),
        ..archive::ArchiveConfig::default()
    }
}

/// Screens 40 maps with a budget for one at a time. Returns the rows and the result of the outage check.
fn run_with_faults(check_input: fn(&nn::Input) -> Result<()>) -> (Vec<store::EntryRow>, Result<()>) {
    let directory = tempfile::tempdir().unwrap();
    let backend =
        FaultyBackend { inner: crate::model::open_backend(&Model::bundled(), nn::Device::Cpu).unwrap(), check_input };
    let context = PipelineContext {
        archive: Archive::new(create_offline_config(directory.path())).unwrap(),
        detector: Detector::new(Model::bundled(), Box::new(backend), Settings::default().get_detector_settings()),
        model_name: String::new(),
        settings: Settings::default(),
        fitted_models: FittedModels::Ignore,
        files: ArtifactWriter::new(directory.path(), None),
        pool: ComputePool::new(Some(2)).unwrap(),
        memory_budget: MemoryBudget::new(3 << 29),
        outages: OutageMonitor::default(),
        cancellation: CancellationToken::new(),
    };
    let plan_entry = |number| PlannedEntry {
        entry: create_entry(directory.path(), number),
        stored: None,
        listed: None,
        rebuild: None,
    };
    let get_row = |outcome| match outcome {
        Outcome::Attempted { record, .. } => record.entry,
        _ => panic!("every entry must produce a row"),
    };
    let entries = (0..40).map(plan_entry).collect();
    let rows = workers::run_stages(&context, entries, |outcomes| Ok(outcomes.iter().map(get_row).collect()));
    (rows.unwrap(), context.outages.check())
}

#[test]
fn panic_fails_only_its_entry_and_releases_its_memory() {
    let (rows, outage_check) = run_with_faults(|input| {
        assert!(input.volume.size[2] == input.volume.size[0], "injected");
        Ok(())
    });
    outage_check.unwrap();
    assert_eq!(rows.len(), 40);
    for store::EntryRow { id, status, cause, error, attempts, .. } in rows {
        if id.parse::<usize>().unwrap() % 2 == 0 {
            assert_eq!(status, EntryStatus::Ok, "{error:?}");
        } else {
            assert_eq!((status, cause.as_deref(), attempts), (EntryStatus::Failed, Some("internal error"), 1));
            assert!(error.unwrap().contains("injected"));
        }
    }
}

#[test]
fn lost_device_counts_as_no_attempt_and_stops_run() {
    let (rows, outage_check) = run_with_faults(|_| bail!(Device, "injected"));
    assert_eq!(outage_check.unwrap_err().kind(), ErrorKind::Device);
    assert!((8..20).contains(&rows.len()), "{}", rows.len());
    assert!(rows.iter().all(|row| row.status == EntryStatus::Failed && row.attempts == 0));
}

#[test]
fn cancellation_commits_finished_entries_and_same_request_resumes() {
    struct CancellingObserver(CancellationToken);

    impl RunObserver for CancellingObserver {
        fn handle_event(&self, event: RunEvent<'_>) {
            if let RunEvent::EntryFinished { .. } = event {
                self.0.cancel();
            }
        }
    }

    let (maps, output) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    (0..100).for_each(|number| drop(create_entry(maps.path(), number)));
    let create_request = || {
        let inputs = RunInputs::from_arguments(&[maps.path().display().to_string()]).unwrap();
        let (device, archive) = (nn::Device::Cpu, create_offline_config(maps.path()));
        RunRequest { device, archive, thread_count: Some(1), ..RunRequest::new(inputs, output.path()) }
    };
    let token = CancellationToken::new();
    let first = run_pipeline(create_request(), &CancellingObserver(token.clone()), &token).unwrap();
    assert!(first.is_cancelled && (1..100).contains(&first.ok_count), "{first:?}");
    let store = ResultStore::open_existing(output.path()).unwrap();
    assert_eq!(store.read_snapshot(|tables| tables.read_entries()).unwrap().len(), first.ok_count);

    let second = run_pipeline(create_request(), &(), &CancellationToken::new()).unwrap();
    assert_eq!((second.unchanged_count, second.ok_count), (first.ok_count, 100 - first.ok_count));
}
