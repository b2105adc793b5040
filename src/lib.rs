//! Finds antibodies (Fabs and nanobodies) in cryo-EM maps, a whole archive at a time.
//!
//! A [`Detector`] handles one map, from a file or from memory:
//!
//! ```
//! use crai_batch::{DetectOptions, Detector, DetectorSettings, Device, Model, Placement, Point, Volume};
//!
//! let detector = Detector::open(Model::bundled(), Device::Cpu, DetectorSettings::default())?;
//! let result = detector.detect_file("manifests/demo/6zcz.mrc.gz", &DetectOptions::default())?;
//! for detection in result.iter_detections() {
//!     println!("{:?} at {} with score {}", detection.kind, detection.get_centre(), detection.score);
//! }
//! assert_eq!(result.iter_detections().count(), 2);
//!
//! let cube = Volume::from_fn([48; 3], |index| f32::from(index.iter().all(|i| (16..32).contains(i))));
//! let placement = Placement::from_cubic_voxels(Point::origin(), 2.0);
//! let result = detector.detect_volume(&cube, &placement, &DetectOptions::default())?;
//! assert_eq!(result.iter_detections().count(), 0);
//! # Ok::<(), crai_batch::Error>(())
//! ```
//!
//! [`run_pipeline`] screens many maps into a directory of Parquet tables, and a [`ResultStore`] reads them:
//!
//! ```
//! use crai_batch::{CancellationToken, ResultStore, RunInputs, RunRequest, run_pipeline};
//!
//! let directory = tempfile::tempdir()?;
//! let inputs = RunInputs::from_arguments(&["manifests/demo.csv".into()])?;
//! let summary = run_pipeline(RunRequest::new(inputs, directory.path()), &(), &CancellationToken::new())?;
//! assert_eq!((summary.ok_count, summary.positive_entry_count), (2, 1));
//!
//! let batches = ResultStore::open_existing(directory.path())?.read_record_batches("detections")?;
//! assert_eq!(batches.iter().map(|batch| batch.num_rows()).sum::<usize>(), 2);
//! # Ok::<(), crai_batch::Error>(())
//! ```
//!
//! Every function fails with an [`Error`], whose [`ErrorKind`] is for matching. The library prints nothing: warnings,
//! retries and stage times go to the [`log`] crate. Lengths are in Å, triples are x, y, z, and arrays have x fastest.
//!
//! The items on this page are the public API. The modules are reachable for the tests, benchmarks and bindings of this
//! repository, and may change in any release.
#![deny(missing_docs)]
#![cfg_attr(not(test), warn(clippy::print_stdout, clippy::print_stderr, reason = "they panic on a closed pipe"))]

#[doc(hidden)]
pub mod antibody;
#[doc(hidden)]
pub mod archive;
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod competition;
#[doc(hidden)]
pub mod dataset;
#[doc(hidden)]
pub mod detect;
#[doc(hidden)]
pub mod error;
#[doc(hidden)]
pub mod fs;
#[doc(hidden)]
pub mod geometry;
#[doc(hidden)]
pub mod manifest;
#[doc(hidden)]
pub mod map;
#[doc(hidden)]
pub mod model;
#[doc(hidden)]
pub mod modeling;
#[doc(hidden)]
pub mod nn;
#[doc(hidden)]
pub mod numeric;
#[doc(hidden)]
pub mod pipeline;
#[doc(hidden)]
pub mod report;
#[doc(hidden)]
pub mod runtime;
#[doc(hidden)]
pub mod schema;
#[doc(hidden)]
pub mod score;
#[doc(hidden)]
pub mod simulate;
#[doc(hidden)]
pub mod store;
#[doc(hidden)]
pub mod structure;
#[doc(hidden)]
pub mod template;
#[doc(hidden)]
pub mod train;
#[doc(hidden)]
pub mod truth;

#[doc(inline)]
pub use crate::{
    archive::{ArchiveConfig, Location, RequestPolicy},
    detect::{
        Candidate, DetectOptions, DetectionResult, Detector, DetectorSettings, FitMode, Rejection, ScreenedMap,
        Suppression, Verdict, VerdictReason,
    },
    error::{Error, ErrorKind, ErrorScope, LimitExceeded, Mismatch, Result, SkipReason},
    geometry::{Kind, Point, Pose, Volume},
    manifest::{Inputs, parse_rows},
    map::{MapOptions, Placement, read_map, write_mrc},
    model::Model,
    modeling::{Complex, Contact, DensityMap, ModelSet},
    nn::Device,
    pipeline::{
        Count, DetectionCounts, RunEvent, RunInputs, RunObserver, RunRequest, RunSummary, SettingsOverrides, Shard,
        SweepOptions, run_pipeline,
    },
    runtime::CancellationToken,
    schema::count::CandidateCount,
    simulate::simulate_map,
    store::{ResultStore, TABLE_NAMES},
    structure::{Structure, StructureFormat},
    template::{TemplateSet, write_placed_templates},
    train::{TrainingEvent, TrainingOptions, run_training},
};
