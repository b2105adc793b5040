//! The row types of the result tables. `docs/tables.md` describes the columns to users.
//!
//! A new column must be an `Option`. The store then rewrites older parts by itself, because SQL engines require the
//! same columns in all files of a table.

use std::borrow::Cow;
use std::collections::BTreeMap;

use chrono::{DateTime, NaiveDate, Utc};

use super::codec::{Columns, row, text_cells, text_enum};
pub(crate) use super::competition::{AntigenRow, BinRow, CompetitionRow};
pub(crate) use super::history::{ChangeRow, CurationRow, RunRow};
use crate::error::{Classify, ErrorKind, Result};
use crate::geometry::{Kind, Pose};

/// The `fingerprint` of an entry that a sweep skipped because of its metadata, without reading its map.
pub const EXCLUDED_FINGERPRINT: &str = "excluded";

text_cells!(Kind);

text_enum! {
    /// The outcome of an attempt to screen an entry.
    #[derive(Default)]
    EntryStatus {
        /// The map was screened.
        Ok = "ok",
        /// The map cannot be screened, and a retry would not change that.
        Skipped = "skipped",
        /// The attempt ended with an error.
        #[default]
        Failed = "failed",
        /// The archive has withdrawn the entry. Its rows are retained.
        Obsolete = "obsolete",
    }
}

text_enum! {
    /// The conclusion about a screened map.
    Verdict {
        /// A candidate passes the acceptance rule.
        Positive = "positive",
        /// No candidate passes or nearly passes, in a map in which an antibody would have been detected.
        Negative = "negative",
        /// No candidate passes, but an antibody cannot be ruled out.
        Uncertain = "uncertain",
    }
}

text_enum! {
    /// Whether an entry's structures provide ground truth.
    StructureStatus {
        /// At least one structure overlays the map.
        Ok = "ok",
        /// No structure overlays the map.
        Misplaced = "misplaced",
        /// A structure could not be fetched or read, so the ground truth is unknown.
        Failed = "failed",
    }
}

text_enum! {
    /// The result of matching a detection or a true antibody.
    MatchOutcome {
        /// A detection that matches a true antibody.
        Hit = "hit",
        /// A true antibody without a detection.
        Missed = "missed",
        /// A detection on modelled atoms that matches no true antibody.
        False = "false",
        /// A detection in a region without modelled atoms, which the structure can neither confirm nor refute.
        Unmodelled = "unmodelled",
    }
}

text_enum! {
    /// Which true antibodies are scored.
    Protocol {
        /// Every antibody in every structure that overlays its map.
        All = "all",
        /// Only the antibodies that the manifest lists, with the paper's exclusions.
        Paper = "paper",
    }
}

text_enum! {
    /// Which candidates count as predictions.
    PredictionSetting {
        /// The accepted candidates.
        Thresh = "thresh",
        /// The best candidates, as many as there are true antibodies.
        Num = "num",
        /// The best [`MetricRow::kept`] candidates.
        Top = "top",
    }
}

row! {
    /// A row of `entries`.
    #[derive(Default)]
    pub struct EntryRow {
        /// The key of the entry in every table.
        id: String => "id",
        /// The outcome of the attempt that this row describes.
        status: EntryStatus => "status",
        /// The full reason for a failure or a skip.
        error: Option<String> => "error",
        /// The category of `error`, from a fixed set of values.
        cause: Option<String> => "cause",
        /// Problems that did not stop the screening.
        warning: Option<String> => "warning",
        /// The path, redacted URL or EMDB id of the map.
        map: String => "map",
        /// The EMDB id, if the map is from the archive.
        emdb_id: Option<String> => "emdb_id",
        /// The PDB ids of the structures, separated by commas.
        pdb_id: Option<String> => "pdb_id",
        /// The paths, redacted URLs or PDB ids of the structures, separated by commas.
        structure: Option<String> => "structure",
        /// The nominal resolution in Å.
        resolution: Option<f64> => "resolution",
        /// The number of Fv detections that are not forced; null unless the map was screened.
        n_fv: Option<u32> => "n_fv",
        /// The number of VHH detections that are not forced; null unless the map was screened.
        n_vhh: Option<u32> => "n_vhh",
        /// Whether the map was reversed along z to find its antibodies; null if the check did not run.
        wrong_hand: Option<bool> => "wrong_hand",
        /// Null for an entry without a structure.
        structure_status: Option<StructureStatus> => "structure_status",
        /// The reason why a structure could not be used.
        structure_error: Option<String> => "structure_error",
        /// How well the structure overlays the map.
        overlay: Option<f32> => "overlay",
        /// The archive's metadata.
        metadata: ArchiveMetadata => "",
        /// The map's grid.
        geometry: MapGeometry => "",
        /// The manifest's other columns, by name.
        extra: BTreeMap<String, String> => "extra",
        /// The name of the model.
        model: String => "model",
        /// The device that ran the network.
        device: String => "device",
        /// The duration of each stage.
        seconds: StageDurations => "",
        /// The time at which the attempt ended.
        finished_at: DateTime<Utc> => "finished_at",
        /// The map's size and modification time, or its ETag.
        map_version: Option<String> => "map_version",
        /// A digest of the entry's other inputs.
        fingerprint: String => "fingerprint",
        /// The number of consecutive failed attempts, up to the latest.
        attempts: u32 => "attempts",
        /// The id of the run configuration. The store sets it.
        setup: String => "setup",
        /// A number that increases with each commit, regardless of clock skew. The store sets it.
        revision: i64 => "revision",
        /// A later attempt that left this result in place. The store sets it.
        retry: RetryColumns => "",
        /// The number of detections that are accepted only because of a count.
        n_forced: Option<u32> => "n_forced",
        /// The version of this program that screened the entry.
        release: Option<String> => "release",
        /// The digest of the templates that the entry was screened with.
        template_digest: Option<String> => "template_digest",
        /// The detail tables in which the entry has rows, separated by commas. The store sets it, to detect lost parts.
        detail_tables: Option<String> => "detail_tables",
        /// The user's models, and the placement of the antigen.
        modeling: ModelingColumns => "",
        /// The MD5 checksum of the map file, from EMDB's holdings file.
        map_md5: Option<String> => "map_md5",
        /// The number of detections of a custom class that are not forced; null unless the map was screened.
        n_custom: Option<u32> => "n_custom",
        /// The conclusion; null unless the map was screened by a release that gives verdicts.
        verdict: Option<Verdict> => "verdict",
        /// Why the verdict is uncertain, from a fixed set of values.
        verdict_reason: Option<String> => "verdict_reason",
        /// The property of the map that can hide an antibody, regardless of the verdict.
        limitation: Option<String> => "limitation",
        /// The number of candidates that are near misses.
        n_near_miss: Option<u32> => "n_near_miss",
        /// The score that the entry's candidates had to exceed.
        threshold: Option<f32> => "threshold",
        /// The resolution in Å that the map's own spectrum indicates.
        estimated_resolution: Option<f32> => "estimated_resolution",
        /// The median of the detections' estimates of the true voxel size, in Å.
        estimated_voxel_size: Option<f32> => "estimated_voxel_size",
        /// Whether the density was negated.
        inverted_contrast: Option<bool> => "inverted_contrast",
        /// Whether a header's voxel size of 1 Å was replaced by the one in `geometry`.
        wrong_voxel_size: Option<bool> => "wrong_voxel_size",
        /// Whether an artefact or a fill value was removed.
        artefact_removed: Option<bool> => "artefact_removed",
        /// The number of bright artefacts that were removed.
        artefact_count: Option<u32> => "n_artefacts",
        /// The number of candidates that had to be accepted, in total or for each kind.
        count: Option<String> => "count",
        /// The density below which a voxel counted as solvent, if one was given.
        min_level: Option<f32> => "min_level",
        /// The run that screened the entry. The store sets it.
        run_id: Option<String> => "run_id",
        /// The structures and symmetry copies that do not overlay the map; null without a structure.
        excluded_copies: Option<Vec<String>> => "excluded_copies",
    }
}

/// The latest attempt at an entry, which may be later than the one that its row describes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LastAttemptView<'a> {
    /// The outcome of the attempt.
    pub status: EntryStatus,
    /// The reason for a failure or a skip.
    pub error: Option<&'a str>,
    /// The version of the map.
    pub map_version: Option<&'a str>,
    /// The digest of the other inputs.
    pub fingerprint: &'a str,
    /// The id of the run configuration.
    pub setup: &'a str,
    /// The revision of the commit.
    pub revision: i64,
}

impl EntryRow {
    /// Returns the latest attempt: the one in the `retry_` columns if they are set, and otherwise the row's own.
    pub fn get_last_attempt(&self) -> LastAttemptView<'_> {
        let retry = &self.retry;
        let map_version = if retry.retry_status.is_some() { &retry.retry_map_version } else { &self.map_version };
        LastAttemptView {
            status: retry.retry_status.unwrap_or(self.status),
            error: retry.retry_error.as_deref().or(self.error.as_deref()),
            map_version: map_version.as_deref(),
            fingerprint: retry.retry_fingerprint.as_ref().unwrap_or(&self.fingerprint),
            setup: retry.retry_setup.as_ref().unwrap_or(&self.setup),
            revision: retry.retry_revision.unwrap_or(self.revision),
        }
    }
}

row! {
    /// The EMDB metadata of an entry.
    #[derive(Default)]
    pub struct ArchiveMetadata {
        /// The title of the deposition.
        title: Option<String> => "title",
        /// The reconstruction method.
        method: Option<String> => "method",
        /// The recommended contour level.
        contour_level: Option<f64> => "contour_level",
        /// The PDB ids of the structures that were fitted to the map.
        fitted_pdbs: Vec<String> => "fitted_pdbs",
        /// The date of deposition.
        deposited: Option<NaiveDate> => "deposited",
        /// The date of release.
        released: Option<NaiveDate> => "released",
        /// The date of the latest update.
        updated: Option<NaiveDate> => "updated",
        /// The size and modification time of the header file in a local mirror.
        header_version: Option<String> => "header_version",
    }
}

row! {
    /// The grid of a map, after any voxel size override.
    #[derive(Default)]
    pub struct MapGeometry {
        /// The number of voxels along x.
        box_x: Option<u32> => "box_x",
        /// The number of voxels along y.
        box_y: Option<u32> => "box_y",
        /// The number of voxels along z.
        box_z: Option<u32> => "box_z",
        /// The voxel size along x, in Å.
        voxel_x: Option<f64> => "voxel_x",
        /// The voxel size along y, in Å.
        voxel_y: Option<f64> => "voxel_y",
        /// The voxel size along z, in Å.
        voxel_z: Option<f64> => "voxel_z",
        /// The x coordinate of the first voxel, in Å.
        origin_x: Option<f64> => "origin_x",
        /// The y coordinate of the first voxel, in Å.
        origin_y: Option<f64> => "origin_y",
        /// The z coordinate of the first voxel, in Å.
        origin_z: Option<f64> => "origin_z",
    }
}

row! {
    /// The duration of each stage, in seconds.
    #[derive(Default)]
    pub struct StageDurations {
        /// Reading or downloading.
        fetch_seconds: f32 => "fetch_seconds",
        /// Resampling and preprocessing.
        prepare_seconds: f32 => "prepare_seconds",
        /// Inference.
        infer_seconds: f32 => "infer_seconds",
        /// Decoding and fitting.
        fit_seconds: f32 => "fit_seconds",
    }
}

row! {
    /// The latest attempt, if it produced no result and left an earlier one in place. Otherwise all fields are null.
    #[derive(Default)]
    pub struct RetryColumns {
        /// The attempt's `status`.
        retry_status: Option<EntryStatus> => "retry_status",
        /// The attempt's `error`.
        retry_error: Option<String> => "retry_error",
        /// The attempt's `cause`.
        retry_cause: Option<String> => "retry_cause",
        /// The attempt's `map_version`.
        retry_map_version: Option<String> => "retry_map_version",
        /// The attempt's `fingerprint`.
        retry_fingerprint: Option<String> => "retry_fingerprint",
        /// The attempt's `setup`.
        retry_setup: Option<String> => "retry_setup",
        /// The attempt's `revision`.
        retry_revision: Option<i64> => "retry_revision",
    }
}

row! {
    /// A row of `detections`, without its entry's id.
    pub struct DetectionRow {
        /// The position within the entry, from 1 for the best.
        rank: u32 => "rank",
        /// The template class.
        kind: Kind => "kind",
        /// The transform from the template's frame to the map's.
        pose: Pose => "",
        /// The score that decides acceptance, from 0 to 1.
        score: f32 => "score",
        /// The network's score.
        occupancy: f32 => "occupancy",
        /// The fit's correlation in the coarsest band; null without a fit.
        fit_0: Option<f32> => "fit_0",
        /// The fit's correlation in the second band.
        fit_1: Option<f32> => "fit_1",
        /// The fit's correlation in the third band.
        fit_2: Option<f32> => "fit_2",
        /// The fit's correlation in the finest band.
        fit_3: Option<f32> => "fit_3",
        /// The distance to the nearest modelled atom in Å; null without a structure.
        model_distance: Option<f32> => "model_distance",
        /// The fraction of the template that modelled atoms occupy; null without a structure.
        model_overlap: Option<f32> => "model_overlap",
        /// Whether the candidate is accepted only because of a count; null in rows from format 1.
        forced: Option<bool> => "forced",
        /// The true voxel size along x in Å, estimated from the scale at which the template fits best.
        estimated_voxel_size: Option<f32> => "estimated_voxel_size",
        /// The whole antibody that was placed at the detection.
        antibody: AntibodyColumns => "",
    }
}

row! {
    /// The whole antibody at a detection. All fields are null for a rejected candidate.
    #[derive(Default)]
    pub struct AntibodyColumns {
        /// Whether the density supports the constant domains of a Fab.
        has_constant_domains: Option<bool> => "has_constant_domains",
        /// The Fab's elbow angle in degrees.
        elbow_angle: Option<f32> => "elbow_angle",
        /// The density of the variable domains as a fraction of the antigen's.
        relative_density: Option<f32> => "relative_density",
        /// The user's model that was placed; null for the consensus.
        model: Option<String> => "antibody_model",
        /// The correlation of that model's variable domains with the map.
        correlation: Option<f32> => "antibody_model_correlation",
        /// By how much the correlation exceeds the next best model's.
        margin: Option<f32> => "antibody_model_margin",
    }
}

text_enum! {
    /// How an entry's antigen was placed.
    AntigenStatus {
        /// A structure that overlays the map supplies it.
        Structure = "structure",
        /// At least one copy of the antigen model was docked with confidence.
        Docked = "docked",
        /// No pose of the antigen model is confident.
        Doubtful = "doubtful",
    }
}

text_enum! {
    /// The state of an entry's complex and contacts.
    ComplexStatus {
        /// The complex has constant domains, a user's model or a docked antigen, and so has a file.
        Built = "built",
        /// The complex has nothing but the placed templates.
        Consensus = "consensus",
        /// Another threshold has changed the detections, and the map has not been read since.
        Outdated = "outdated",
    }
}

row! {
    /// The use of an entry's antibody and antigen models.
    #[derive(Default)]
    pub struct ModelingColumns {
        /// Null without a detection, or without an antigen.
        antigen_status: Option<AntigenStatus> => "antigen_status",
        /// The number of docked copies.
        antigen_copy_count: Option<u32> => "antigen_copies",
        /// The correlation of the best docked pose with the map.
        antigen_correlation: Option<f32> => "antigen_correlation",
        /// Why an antibody or antigen model could not be used.
        model_error: Option<String> => "model_error",
        /// Null without a detection.
        complex_status: Option<ComplexStatus> => "complex_status",
        /// The paths of the antibody models.
        antibody_models: Option<Vec<String>> => "antibody_models",
        /// The path of the antigen model.
        antigen_model: Option<String> => "antigen_model",
        /// A digest of the names and contents of those files.
        model_files_digest: Option<String> => "model_files_digest",
        /// The digest of the bundled data that the complex was built with.
        modeling_digest: Option<String> => "modeling_digest",
    }
}

row! {
    /// A row of `contacts`, without its entry's id: an antigen residue that a detected antibody touches.
    pub struct ContactRow {
        /// The rank of the detection.
        rank: u32 => "rank",
        /// The name of the antigen chain.
        chain: String => "chain",
        /// The symmetry operator or the number of the docked copy; null for deposited coordinates.
        copy: Option<String> => "copy",
        /// The author's residue number.
        residue_number: i64 => "residue_number",
        /// The author's insertion code.
        insertion_code: Option<String> => "insertion_code",
        /// The component name.
        residue_name: String => "residue_name",
        /// The shortest distance to the placed antibody's atoms, in Å.
        distance: f32 => "distance",
    }
}

row! {
    /// A row of `candidates`, without its entry's id.
    pub struct CandidateRow {
        /// The columns that `detections` also has.
        detection: DetectionRow => "",
        /// Whether the candidate is a detection.
        accepted: bool => "accepted",
        /// Why the acceptance rule rejects it, regardless of any count; null if it passes.
        rejection: Option<String> => "rejection",
        /// Whether it is rejected with a score that is too high to rule out an antibody.
        near_miss: Option<bool> => "near_miss",
    }
}

row! {
    /// A row of `pictures`, without its entry's id.
    pub struct PictureRow {
        /// The rank of the detection.
        rank: u32 => "rank",
        /// Projections of the map around the detection, as a PNG file.
        png: Vec<u8> => "png",
    }
}

impl PictureRow {
    /// Encodes 8-bit grey `pixels`, top row first, with 4 bits per pixel, because a report embeds thousands of images.
    pub fn new(rank: u32, width: u32, pixels: &[u8]) -> Result<PictureRow> {
        let pack_pair = |pair: &[u8]| pair[0] & 0xf0 | pair.get(1).map_or(0, |second| second >> 4);
        let rows = pixels.chunks(width as usize);
        let mut png = Vec::new();
        let mut encoder = png::Encoder::new(&mut png, width, rows.len() as u32);
        encoder.set_color(png::ColorType::Grayscale);
        encoder.set_depth(png::BitDepth::Four);
        let result = encoder.write_header().and_then(|mut writer| {
            writer.write_image_data(&rows.flat_map(|row| row.chunks(2).map(pack_pair)).collect::<Vec<u8>>())?;
            writer.finish()
        });
        result.or_kind(ErrorKind::Internal, || "cannot encode a PNG file")?;
        Ok(PictureRow { rank, png })
    }
}

row! {
    /// A row of `truth`, without its entry's id.
    pub struct TrueAntibody {
        /// The position within the entry, from 1.
        number: u32 => "number",
        /// The template class.
        kind: Kind => "kind",
        /// The name of the structure, as the entry specifies it.
        structure: String => "structure",
        /// The name of the heavy chain.
        heavy: String => "heavy",
        /// The name of the light chain; null for a VHH.
        light: Option<String> => "light",
        /// The assembly operator that generated this copy; null for the deposited coordinates.
        operator: Option<String> => "operator",
        /// Whether the manifest lists the antibody's chains.
        listed: bool => "listed",
        /// The transform from the template's frame to the map's.
        pose: Pose => "",
        /// The RMSD between the template's framework and the deposited one, in Å.
        core_rmsd: f32 => "core_rmsd",
        /// Moments of the deposited Cα atoms, which give the RMSD of any placed template without the structure.
        ca_moments: Vec<f32> => "ca_moments",
    }
}

row! {
    /// A row of `matches`: a detection, a true antibody, or a hit that pairs the two.
    pub struct MatchRow {
        /// The id of the entry.
        id: String => "id",
        /// The result of matching.
        outcome: MatchOutcome => "outcome",
        /// The detection's `rank`.
        rank: Option<u32> => "rank",
        /// The detection's `kind`.
        kind: Option<Kind> => "kind",
        /// The true antibody's `number`.
        truth: Option<u32> => "truth",
        /// The true antibody's `kind`.
        true_kind: Option<Kind> => "true_kind",
        /// The distance between the centres of a hit, in Å.
        distance: Option<f64> => "distance",
        /// The Cα RMSD of a hit, in Å.
        rmsd: Option<f64> => "rmsd",
        /// The rotation error of a hit, in degrees.
        angle: Option<f64> => "angle",
        /// The error in the direction of the z axis, in degrees.
        p_error: Option<f64> => "p_error",
        /// The error in the rotation about the z axis, in degrees.
        theta_error: Option<f64> => "theta_error",
    }
}

row! {
    /// A row of `metrics`. Fractions range from 0 to 1, and are null if their denominator is zero.
    pub struct MetricRow {
        /// Which true antibodies are scored.
        protocol: Protocol => "protocol",
        /// Which candidates count as predictions.
        setting: PredictionSetting => "setting",
        /// The template class; null for all classes together.
        kind: Option<Kind> => "kind",
        /// The exclusive lower bound of the entries' resolution in Å; null for all entries.
        resolution_min: Option<f64> => "resolution_min",
        /// The inclusive upper bound of the entries' resolution in Å; null for all entries.
        resolution_max: Option<f64> => "resolution_max",
        /// The number of predictions per entry, with [`PredictionSetting::Top`].
        kept: Option<u32> => "kept",
        /// The number of entries with a true antibody of this class.
        systems: u32 => "systems",
        /// The number of true positives.
        hits: u32 => "hits",
        /// The number of false negatives.
        missed: u32 => "missed",
        /// The number of false positives.
        false_alarms: u32 => "false_alarms",
        /// The number of predictions in regions without modelled atoms.
        unmodelled: u32 => "unmodelled",
        /// The precision over all antibodies.
        precision: Option<f64> => "precision",
        /// The recall over all antibodies.
        recall: Option<f64> => "recall",
        /// The F1 score over all antibodies.
        f1_ab: Option<f64> => "f1_ab",
        /// The mean of the entries' F1 scores.
        f1_sys: Option<f64> => "f1_sys",
        /// The fraction of hits with the correct class.
        right_kind: Option<f64> => "right_kind",
        /// The mean of [`MatchRow::distance`].
        distance: Option<f64> => "distance",
        /// The mean of [`MatchRow::rmsd`].
        rmsd: Option<f64> => "rmsd",
        /// The mean of [`MatchRow::angle`].
        angle: Option<f64> => "angle",
        /// The mean of [`MatchRow::p_error`].
        p_error: Option<f64> => "p_error",
        /// The mean of [`MatchRow::theta_error`].
        theta_error: Option<f64> => "theta_error",
        /// The number of entries whose structures have no antibody.
        antibody_free: u32 => "antibody_free",
        /// The fraction of those entries without a prediction of this class.
        clean: Option<f64> => "clean",
    }
}

row! {
    /// A row of a detail table, with the id of its entry.
    pub struct Keyed<T> {
        /// The id of the entry.
        id: String => "id",
        /// The other columns.
        row: T => "",
    }
}

/// All rows that one attempt at an entry produced.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EntryRecord {
    /// The row of `entries`.
    pub entry: EntryRow,
    /// The rows of `candidates`. The accepted ones are also the rows of `detections`.
    pub candidates: Vec<CandidateRow>,
    /// The rows of `truth`.
    pub truth: Vec<TrueAntibody>,
    /// The rows of `pictures`.
    pub pictures: Vec<PictureRow>,
    /// The rows of `contacts`.
    pub contacts: Vec<ContactRow>,
    /// The rows of `antigens`.
    pub antigens: Vec<AntigenRow>,
}

/// The row type of a table.
pub trait Table: Columns {
    /// The name of the table and of its directory.
    const NAME: &'static str;
}

/// The row type of a detail table: one whose rows belong to entries, and are committed and replaced with them.
pub trait DetailTable: Table + Clone {
    /// Whether an entry must be screened again if its rows in this table are lost.
    const IS_REQUIRED: bool = true;

    /// Returns the rows that `record` has in this table.
    fn get_rows(record: &EntryRecord) -> Cow<'_, [Self]>;
}

macro_rules! tables {
    ($($type:ty = $name:literal),+) => {
        $(impl Table for $type {
            const NAME: &'static str = $name;
        })+

        /// The names of all tables.
        pub const TABLE_NAMES: &[&str] = &[$($name),+];
    };
}

tables!(
    EntryRow = "entries",
    DetectionRow = "detections",
    CandidateRow = "candidates",
    TrueAntibody = "truth",
    PictureRow = "pictures",
    ContactRow = "contacts",
    AntigenRow = "antigens",
    CompetitionRow = "competition",
    BinRow = "bins",
    MatchRow = "matches",
    MetricRow = "metrics",
    RunRow = "runs",
    ChangeRow = "changes",
    CurationRow = "curation"
);

impl<T: DetailTable> Table for Keyed<T> {
    const NAME: &'static str = T::NAME;
}

impl DetailTable for DetectionRow {
    fn get_rows(record: &EntryRecord) -> Cow<'_, [DetectionRow]> {
        let accepted = record.candidates.iter().filter(|candidate| candidate.accepted);
        accepted.map(|candidate| candidate.detection.clone()).collect()
    }
}

impl DetailTable for CandidateRow {
    fn get_rows(record: &EntryRecord) -> Cow<'_, [CandidateRow]> {
        Cow::Borrowed(&record.candidates)
    }
}

impl DetailTable for TrueAntibody {
    fn get_rows(record: &EntryRecord) -> Cow<'_, [TrueAntibody]> {
        Cow::Borrowed(&record.truth)
    }
}

impl DetailTable for ContactRow {
    fn get_rows(record: &EntryRecord) -> Cow<'_, [ContactRow]> {
        Cow::Borrowed(&record.contacts)
    }
}

impl DetailTable for AntigenRow {
    fn get_rows(record: &EntryRecord) -> Cow<'_, [AntigenRow]> {
        Cow::Borrowed(&record.antigens)
    }
}

impl DetailTable for PictureRow {
    const IS_REQUIRED: bool = false;

    fn get_rows(record: &EntryRecord) -> Cow<'_, [PictureRow]> {
        Cow::Borrowed(&record.pictures)
    }
}

/// Evaluates `$body` once for each of the listed row types, with `$T` as an alias of that type.
macro_rules! for_each_type {
    ($T:ident in [$($type:ident),+] => $body:expr) => {{
        $({
            type $T = $crate::schema::rows::$type;
            $body;
        })+
    }};
}

/// Evaluates `$body` once for each [`DetailTable`] table, with `$T` as its row type.
macro_rules! for_each_detail {
    ($T:ident => $body:expr) => {
        $crate::schema::rows::for_each_type!($T in [DetectionRow, CandidateRow, TrueAntibody, PictureRow, ContactRow, AntigenRow] => $body)
    };
}

/// Evaluates `$body` once for each table that is rewritten as a whole, with `$T` as its row type.
macro_rules! for_each_derived {
    ($T:ident => $body:expr) => {
        $crate::schema::rows::for_each_type!($T in [MatchRow, MetricRow, RunRow, ChangeRow, CurationRow, CompetitionRow, BinRow] => $body)
    };
}

pub(crate) use {for_each_derived, for_each_detail, for_each_type};
