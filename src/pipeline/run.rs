//! The entry points: a run from its request to its summary.

use std::collections::BTreeSet;

use xxhash_rust::xxh3::xxh3_64;

use super::ArtifactWriter;
use super::amendment::Amendment;
use super::context::PipelineContext;
use super::history::RunRecorder;
use super::observer::{RunEvent, RunObserver};
use super::outage::OutageMonitor;
use super::plan::{self, EntryIndex, PlannedEntry, RebuildPlanner, Shard, SweepAction, SweepOptions};
use super::request::{FittedModels, RunInputs, RunRequest};
use super::rescore::rescore;
use super::settings::{Count, Settings};
use super::sink::{DeferredWork, Sink};
use super::stage::ThresholdUpdate;
use super::summary::{RowSummary, RunSummary};
use super::workers::run_stages;
use crate::archive::{Archive, Listing, Location};
use crate::detect::Detector;
use crate::error::{Result, bail};
use crate::model::Model;
use crate::runtime::{CancellationToken, ComputePool, MemoryBudget, limits};
use crate::store::{ConflictPolicy, EntryRow, EntryStatus, ResultStore, ResultWriter, RunConfig};
use crate::{manifest, nn};

/// The job key that all rescreening sweeps share.
const SWEEP_JOB_KEY: &str = "sweep";

/// Screens the entries of `request` that are new, changed or failed, and commits their results.
///
/// A failure of one entry is a row, not an error. The run fails if the results cannot be written, or if a host, the
/// cache or the device fails for several entries in a row. After `cancellation` is cancelled, it commits the finished
/// entries and returns a summary; if no entry has started yet, it may fail with `ErrorKind::Cancelled` instead.
/// In every case, all of its threads have ended when it returns.
pub fn run_pipeline(
    request: RunRequest,
    observer: &dyn RunObserver,
    cancellation: &CancellationToken,
) -> Result<RunSummary> {
    let recorder = RunRecorder::new(&request, observer);
    let result = execute_run(request, &recorder, cancellation);
    recorder.record_result(result)
}

fn execute_run(
    mut request: RunRequest,
    recorder: &RunRecorder,
    cancellation: &CancellationToken,
) -> Result<RunSummary> {
    let observer: &dyn RunObserver = recorder;
    let store = ResultStore::open(&request.output_directory)?;
    let (model, settings) = resolve_config(&mut request, &store, observer)?;
    let (pool, run_cancellation) = (ComputePool::new(request.thread_count)?, cancellation.create_child());
    let archive = Archive::new(request.archive.clone())?.with_cancellation(run_cancellation.clone());
    // The listing and the device come before the writer, so that their failure leaves no directory behind.
    let inputs = match request.inputs {
        RunInputs::Entries(inputs) => ListedInputs::Entries(inputs),
        RunInputs::Sweep(options) => ListedInputs::Sweep(fetch_listing(&archive)?, options),
    };
    let open_backend = || pool.install(|| crate::model::open_backend(&model, request.device));
    let open_writer = || open_writer(&store, &model, &settings, request.rescreen);
    let (backend, mut writer) = match request.device {
        nn::Device::Cuda(_) => (open_backend()?, open_writer()?),
        // This cannot lack a device, so the weights are packed while the writer waits for the disk.
        nn::Device::Auto | nn::Device::Cpu => {
            let mut backend = None;
            let writer = pool.overlap(|| backend = Some(open_backend()), open_writer);
            (backend.expect("the pool has run the closure")?, writer?)
        }
    };
    recorder.record_start(&store, &mut writer)?;
    let files = ArtifactWriter::new(&request.output_directory, request.structure_format)
        .with_templates(model.get_templates().clone());
    let files = if request.save_occupancy { files.with_occupancy() } else { files };

    let setup = writer.get_config().clone();
    let detector =
        Detector::new(model, backend, settings.get_detector_settings()).with_verifier_device(request.device)?;
    let mut rethresholded_count = 0;
    if request.settings.threshold.is_some() && !request.rescreen {
        let entries = if let ListedInputs::Entries(inputs) = &inputs { &inputs.entries[..] } else { &[] };
        let update = ThresholdUpdate { detector: &detector, settings: &settings, entries, shard: request.shard };
        rethresholded_count = update.apply_to_store(&store, &mut writer, &files, &archive)?;
    }
    let planner = Planner { store: &store, setup_id: &setup.id, rescreen: request.rescreen, shard: request.shard };
    let is_directory_wide = request.settings.threshold.is_some() || matches!(inputs, ListedInputs::Sweep(..));
    let mut plan = match inputs {
        ListedInputs::Entries(inputs) => planner.plan_entries(inputs, &files)?,
        ListedInputs::Sweep(listing, options) => {
            planner.plan_sweep(&archive, listing, &options, request.fitted_models, observer)?
        }
    };
    let context = PipelineContext {
        detector,
        model_name: setup.model_name,
        fitted_models: request.fitted_models,
        memory_budget: MemoryBudget::new(request.memory_bytes.unwrap_or_else(limits::get_default_memory_bytes)),
        outages: OutageMonitor::new(plan.probe_maps),
        cancellation: run_cancellation,
        archive,
        settings,
        files,
        pool,
    };

    let rebuild_planner =
        RebuildPlanner { context: &context, index: &plan.index, shard: request.shard, is_directory_wide };
    let unlisted_count = rebuild_planner.add_rebuilds(&store, &mut plan.entries)?;
    context.detector.set_expected_map_count(plan.entries.iter().filter(|planned| planned.is_likely_screened()).count());

    let (unchanged_count, obsolete_count) =
        (plan.up_to_date_count.saturating_sub(unlisted_count), plan.obsolete_ids.len());
    let mut summary = RunSummary { unchanged_count, obsolete_count, rethresholded_count, ..RunSummary::default() };
    observer.handle_event(RunEvent::Started { entry_count: plan.entries.len() });
    recorder.record_plan()?;
    let sink = Sink { writer: &mut writer, files: &context.files, observer, cancellation, summary: &mut summary };
    // Tables are compacted after a failure too, because committed rows may supersede earlier ones.
    let deferred = run_stages(&context, plan.entries, |outcomes| sink.drain(outcomes));
    let mut deferred = deferred.inspect_err(|_| drop(store.compact_tables()))?;
    deferred.amendments.extend(plan.new_checksums.into_iter().map(|(id, md5)| (id, vec![Amendment::SetMapMd5(md5)])));
    apply_deferred_work(&context, &store, deferred, plan.obsolete_ids)?;
    if store.has_stale_scores()? {
        summary.metrics = rescore(&store)?;
    }
    context.outages.check()?;
    summary.directory = if summary.get_attempted_count() + obsolete_count == 0 {
        plan.index.values().map(|stored| stored.summary).collect()
    } else {
        store.read_snapshot(|tables| tables.map_entries(|row| RowSummary::new(&row, &setup.id)))?.into_iter().collect()
    };
    Ok(RunSummary { is_cancelled: cancellation.is_cancelled(), ..summary })
}

/// Returns the id and action of each entry that the sweep in `request` would handle, and changes nothing.
pub fn preview_sweep(mut request: RunRequest, observer: &dyn RunObserver) -> Result<Vec<(String, SweepAction)>> {
    let RunInputs::Sweep(options) = request.inputs else { bail!(InvalidArgument, "the request is not a sweep") };
    let store = ResultStore::open(&request.output_directory)?;
    let (model, settings) = resolve_config(&mut request, &store, observer)?;
    let archive = Archive::new(request.archive)?;
    let listing = fetch_listing(&archive)?;
    let index = match store.read_config()? {
        None => EntryIndex::new(),
        Some(stored) if request.rescreen => {
            let requested = RunConfig::new(model.name(), &model.digest(), &settings)?;
            let setup = if stored.list_differences::<Settings>(&requested)?.is_empty() { stored } else { requested };
            let first_revision = store.find_unfinished_rescreen(SWEEP_JOB_KEY, |row| is_listed(&listing, row))?;
            plan::read_index(&store, &setup.id, first_revision.unwrap_or(i64::MAX))?
        }
        Some(stored) => plan::read_index(&store, &stored.id, i64::MIN)?,
    };
    let plan =
        plan::plan_sweep(&archive, listing, &index, &options, request.shard, request.fitted_models, request.rescreen);
    observer.handle_event(RunEvent::SweepPlanned(&plan.counts));
    Ok(plan.list_actions())
}

/// Creates the output directory of `request`, or checks that the request can add to it, without screening.
pub fn initialize_output_directory(mut request: RunRequest) -> Result<()> {
    let store = ResultStore::open(&request.output_directory)?;
    let (model, settings) = resolve_config(&mut request, &store, &())?;
    open_writer(&store, &model, &settings, request.rescreen).map(drop)
}

/// Takes what `request` does not specify from the directory, so that neither an upgrade nor an omission changes it.
fn resolve_config(
    request: &mut RunRequest,
    store: &ResultStore,
    observer: &dyn RunObserver,
) -> Result<(Model, Settings)> {
    let stored_setup = store.read_config()?;
    let stored_model_path = stored_setup.as_ref().map(|setup| store.get_model_path(setup)).filter(|path| path.exists());
    let model = match (request.model.take(), stored_model_path) {
        (Some(model), _) => model,
        (None, Some(path)) => Model::load(&path)?,
        (None, None) => Model::bundled(),
    };
    let stored_settings = stored_setup.map(|setup| setup.parse_settings()).transpose()?.unwrap_or_default();
    let settings = request.settings.apply_to(stored_settings);
    let entries = if let RunInputs::Entries(inputs) = &request.inputs { &inputs.entries[..] } else { &[] };
    let default_count = if let Some(Count::Fixed(count)) = settings.count { Some(count) } else { None };
    for count in entries.iter().filter_map(|entry| entry.count).chain(default_count) {
        count.check_kinds(model.get_templates().iter_kinds())?;
    }
    if settings != request.settings.apply_to(Settings::default()) {
        observer.handle_event(RunEvent::SettingsInherited(&settings));
    }
    Ok((model, settings))
}

fn open_writer(store: &ResultStore, model: &Model, settings: &Settings, rescreen: bool) -> Result<ResultWriter> {
    let setup = RunConfig::new(model.name(), &model.digest(), settings)?;
    // Another threshold applies to the stored candidates, so it needs no rescreen.
    let stored_setup = store.read_config()?;
    let is_threshold_change = match stored_setup.as_ref().filter(|stored| stored.model_digest == setup.model_digest) {
        Some(stored) => Settings { threshold: settings.threshold, ..stored.parse_settings()? } == *settings,
        None => false,
    };
    let if_different = if rescreen || is_threshold_change { ConflictPolicy::Replace } else { ConflictPolicy::Refuse };
    if if_different == ConflictPolicy::Replace && stored_setup.is_some_and(|stored| stored.id != setup.id) {
        ArtifactWriter::new(store.get_root(), None).retain_result_files(store)?;
    }
    store.create_writer::<Settings>(&setup, model.as_bytes(), if_different)
}

fn fetch_listing(archive: &Archive) -> Result<Listing> {
    let listing = archive.list_entries()?;
    listing.warnings.iter().for_each(|warning| log::warn!("{warning}"));
    Ok(listing)
}

/// A mirror may still list an obsolete entry, which no rescreen reaches.
fn is_listed(listing: &Listing, row: &EntryRow) -> bool {
    row.status != EntryStatus::Obsolete && row.id.parse().is_ok_and(|id| listing.entries.contains_key(&id))
}

/// [`RunInputs`] after a sweep's listing has been fetched.
enum ListedInputs {
    Entries(manifest::Inputs),
    Sweep(Listing, SweepOptions),
}

#[derive(Default)]
struct RunPlan {
    entries: Vec<PlannedEntry>,
    index: EntryIndex,
    obsolete_ids: Vec<String>,
    new_checksums: Vec<(String, String)>,
    probe_maps: Vec<Location>,
    up_to_date_count: usize,
}

struct Planner<'a> {
    store: &'a ResultStore,
    setup_id: &'a str,
    rescreen: bool,
    shard: Shard,
}

impl Planner<'_> {
    fn plan_entries(&self, mut inputs: manifest::Inputs, files: &ArtifactWriter) -> Result<RunPlan> {
        let mut index = plan::read_index(self.store, self.setup_id, i64::MIN)?;
        plan::match_stored_ids(&mut inputs, &index);
        if self.rescreen {
            let ids: BTreeSet<&str> = inputs.entries.iter().map(|entry| entry.id.as_str()).collect();
            let job_key = format!("{:016x}", xxh3_64(format!("{ids:?}").as_bytes()));
            index = self.read_index_for_rescreen(&job_key, |row| ids.contains(&*row.id))?;
        }
        let plan_entry = |entry: crate::schema::input::InputEntry| {
            let mut stored = index.get(&entry.id).cloned().map(Box::new);
            if let Some(stored) = &mut stored {
                if !self.rescreen {
                    plan::check_id_collision(&entry, stored)?;
                }
                if stored.summary.status == EntryStatus::Ok && files.lacks_occupancy(&entry.id) {
                    stored.last_attempt = None;
                }
            }
            Ok(PlannedEntry { entry, stored, listed: None, rebuild: None })
        };
        let entries = inputs.entries.into_iter().filter(|entry| self.shard.contains_id(&entry.id));
        let mut entries = entries.map(plan_entry).collect::<Result<Vec<_>>>()?;
        // Entries with a result pass quickly, so putting them first makes the estimate of the remaining time useful.
        // Failed entries come last, so that they cannot block new ones by triggering the same outage in every run.
        entries.sort_by_key(|planned| match planned.stored.as_deref() {
            Some(stored) if stored.last_attempt.as_ref().is_some_and(|last| last.status == EntryStatus::Failed) => 2,
            Some(stored) if stored.get_up_to_date_inputs().is_some() => 0,
            _ => 1,
        });
        Ok(RunPlan { entries, index, ..RunPlan::default() })
    }

    fn plan_sweep(
        &self,
        archive: &Archive,
        listing: Listing,
        options: &SweepOptions,
        fitted_models: FittedModels,
        observer: &dyn RunObserver,
    ) -> Result<RunPlan> {
        let index = if self.rescreen {
            self.read_index_for_rescreen(SWEEP_JOB_KEY, |row| is_listed(&listing, row))?
        } else {
            plan::read_index(self.store, self.setup_id, i64::MIN)?
        };
        archive.config().save_source(self.store.get_root())?;
        let plan = plan::plan_sweep(archive, listing, &index, options, self.shard, fitted_models, self.rescreen);
        observer.handle_event(RunEvent::SweepPlanned(&plan.counts));
        let mut entries: Vec<_> = plan.due_entries.into_iter().map(|(_, planned)| planned).collect();
        plan::load_revised_records(self.store, &mut entries)?;
        Ok(RunPlan {
            entries,
            obsolete_ids: plan.obsolete_ids,
            new_checksums: plan.new_checksums,
            probe_maps: plan.probe_maps,
            up_to_date_count: plan.counts.up_to_date_count,
            index,
        })
    }

    /// Starts a rescreen, or resumes an unfinished one with the same `job_key`. `is_selected` ignores sharding.
    fn read_index_for_rescreen(&self, job_key: &str, is_selected: impl Fn(&EntryRow) -> bool) -> Result<EntryIndex> {
        let min_revision = self.store.start_rescreen(job_key, is_selected)?;
        plan::read_index(self.store, self.setup_id, min_revision)
    }
}

/// Writes missing placed models, applies the amendments, and compacts the tables.
fn apply_deferred_work(
    context: &PipelineContext,
    store: &ResultStore,
    deferred: DeferredWork,
    obsolete_ids: Vec<String>,
) -> Result<()> {
    let DeferredWork { mut amendments, entries_without_models } = deferred;
    // The models come first: once a renamed row is amended, nothing shows that its script names the old path.
    context.files.restore_placed_models(store, &context.archive, &entries_without_models)?;
    amendments.extend(obsolete_ids.into_iter().map(|id| (id, vec![Amendment::MarkObsolete])));
    if amendments.is_empty() {
        return store.compact_tables();
    }
    store.amend_entries(|row| {
        let row_amendments = amendments.get(&row.id);
        row_amendments.into_iter().flatten().for_each(|amendment| amendment.apply_to(row));
        row_amendments.is_some()
    })
}
