//! The output directory of a training: its models, its curves, and the checkpoint from which it resumes.
//!
//! Each file is replaced atomically and the checkpoint last, so after a crash the other files are never behind it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use safetensors::SafeTensors;
use serde::{Deserialize, Serialize};

use super::backend::TrainingState;
use super::curves::{self, CurvePoint};
use crate::error::{Classify, Context, ErrorKind, Result, ensure};
use crate::fs::{self, DirectoryLock};
use crate::model::Model;
use crate::schema::part;
use crate::template::TemplateSet;

/// The model at the last validation.
pub const MODEL_FILE: &str = "model.safetensors";
/// The model at the best validation of a fine-tuning.
pub const BEST_MODEL_FILE: &str = "best.safetensors";
const CURVES_FILE: &str = "curves.parquet";
const PAGE_FILE: &str = "curves.html";
const CHECKPOINT_FILE: &str = "checkpoint.safetensors";
const METADATA_KEY: &str = "crai-batch.checkpoint";
const FORMAT_VERSION: u32 = 1;
/// The suffixes of the tensor names of the parameters, the first moments and the second moments.
const TENSOR_SUFFIXES: [&str; 3] = ["", ".first", ".second"];

/// The settings that must be equal for a checkpoint to resume, by their serialised names.
pub type CheckpointSettings = serde_json::Map<String, serde_json::Value>;

#[derive(Serialize, Deserialize)]
struct CheckpointMetadata {
    #[serde(rename = "format")]
    format_version: u32,
    #[serde(rename = "step")]
    step: u32,
    /// The values are JSON text, which compares exactly. A parsed number may differ in its last bit.
    #[serde(rename = "settings")]
    settings: BTreeMap<String, String>,
}

/// A checkpoint was written with another value of a setting.
#[derive(Debug, thiserror::Error)]
#[error("the checkpoint has {name} {stored}, but {requested} was requested")]
pub struct SettingConflict {
    /// The serialised name of the setting.
    pub name: String,
    pub stored: String,
    pub requested: String,
}

/// A training directory that this process has locked.
pub struct TrainingDirectory {
    path: PathBuf,
    settings: CheckpointSettings,
    _lock: DirectoryLock,
}

impl TrainingDirectory {
    /// Creates the directory `path` if it is missing, and locks it.
    pub(super) fn open(path: &Path, settings: CheckpointSettings) -> Result<TrainingDirectory> {
        Ok(TrainingDirectory { path: path.into(), settings, _lock: DirectoryLock::acquire(path)? })
    }

    /// Renders the page of the curves in `path`, or returns `None` if it is not a training directory.
    pub fn render_page(path: &Path) -> Result<Option<Vec<u8>>> {
        if !path.join(CURVES_FILE).is_file() {
            return Ok(None);
        }
        let model = Model::load(&path.join(MODEL_FILE))?;
        curves::render_page(model.name(), &part::read_part(&path.join(CURVES_FILE))?.rows).map(Some)
    }

    pub(super) fn get_path(&self, file_name: &str) -> PathBuf {
        self.path.join(file_name)
    }

    /// Restores `state` from the checkpoint and returns the curves up to its step. Writes a checkpoint if there is none.
    pub(super) fn resume(&self, state: &mut TrainingState) -> Result<Vec<CurvePoint>> {
        let checkpoint_path = self.get_path(CHECKPOINT_FILE);
        if !checkpoint_path.exists() {
            for path in [MODEL_FILE, BEST_MODEL_FILE, CURVES_FILE].map(|file_name| self.get_path(file_name)) {
                ensure!(!path.exists(), ForeignFile, "{} has no checkpoint, and would be replaced", path.display());
            }
            fs::check_replaceable(&self.get_path(PAGE_FILE))?;
            // From here on the directory has a checkpoint, whenever the process is killed.
            return self.write_checkpoint(state).map(|()| Vec::new());
        }
        let restored =
            std::fs::read(&checkpoint_path).map_err(Into::into).and_then(|bytes| self.restore(&bytes, state));
        restored.with_context(|| format!("cannot resume from {}", checkpoint_path.display()))?;
        // Release 0.2.0 kept no ownership records. The checkpoint is adopted last, because it marks the others as done.
        if !fs::has_record(&checkpoint_path)? {
            let paths = [MODEL_FILE, CURVES_FILE, PAGE_FILE, CHECKPOINT_FILE].map(|file_name| self.get_path(file_name));
            paths.iter().filter(|path| path.is_file()).try_for_each(|path| fs::adopt_output(path))?;
        }
        let mut curves = part::read_part::<CurvePoint>(&self.get_path(CURVES_FILE))?.rows;
        curves.retain(|point| point.step <= state.step);
        Ok(curves)
    }

    /// Fails if saving would replace a file that this program did not write.
    pub(super) fn check_replaceable(&self) -> Result<()> {
        let file_names = [MODEL_FILE, BEST_MODEL_FILE, CURVES_FILE, PAGE_FILE, CHECKPOINT_FILE];
        file_names.into_iter().try_for_each(|file_name| fs::check_replaceable(&self.get_path(file_name)))
    }

    fn restore(&self, bytes: &[u8], state: &mut TrainingState) -> Result<()> {
        const KIND: ErrorKind = ErrorKind::InvalidModel;
        let describe_corruption = || "the checkpoint is corrupt; fine-tune the model beside it in another directory";
        let (_, header) = SafeTensors::read_metadata(bytes).or_kind(KIND, describe_corruption)?;
        let json = header.metadata().as_ref().and_then(|metadata| metadata.get(METADATA_KEY));
        let CheckpointMetadata { format_version, step, settings } =
            serde_json::from_str(json.or_kind(KIND, describe_corruption)?).or_kind(KIND, describe_corruption)?;
        ensure!(
            format_version <= FORMAT_VERSION,
            InvalidModel,
            "the checkpoint has format {format_version}, and this release reads up to {FORMAT_VERSION}: upgrade crai-batch"
        );
        ensure!(
            settings.contains_key("tied") || self.settings["tied"] == false,
            InvalidModel,
            "release 0.1 wrote the checkpoint, for other layers; fine-tune the model beside it in another directory"
        );
        for (name, requested) in self.serialize_settings() {
            // Release 0.2.0 had only the z axis and the bundled templates, and did not store them.
            let implied = match name.as_str() {
                "twist_axis" => Some("z"),
                "templates" => Some(TemplateSet::get_bundled_digest()),
                _ => None,
            };
            let implied = implied.map(|value| format!("\"{value}\""));
            if let Some(stored) = settings.get(&name).cloned().or(implied) {
                ensure!(stored == requested, ConfigConflict, SettingConflict { name, stored, requested });
            }
        }
        let file = SafeTensors::deserialize(bytes).or_kind(KIND, describe_corruption)?;
        let [values, first_moments, second_moments] = TENSOR_SUFFIXES
            .map(|suffix| state.parameters.read_tensors(&file, suffix).or_kind(KIND, describe_corruption));
        (state.parameters.values, state.first_moments, state.second_moments) =
            (values?, first_moments?, second_moments?);
        state.step = step;
        Ok(())
    }

    /// Writes the curves, `model` and the checkpoint of `state`.
    pub(super) fn save(&self, state: &TrainingState, model: &Model, curves: &[CurvePoint]) -> Result<()> {
        let settings = serde_json::Value::from(self.settings.clone()).to_string();
        self.write_file(CURVES_FILE, &part::encode_part(curves, &settings)?)?;
        self.write_file(PAGE_FILE, &curves::render_page(model.name(), curves)?)?;
        self.write_file(MODEL_FILE, model.as_bytes())?;
        self.write_checkpoint(state)
    }

    pub(super) fn write_file(&self, file_name: &str, bytes: &[u8]) -> Result<()> {
        fs::write_output(&self.get_path(file_name), |output| Ok(output.write_all(bytes)?))
    }

    fn write_checkpoint(&self, state: &TrainingState) -> Result<()> {
        let settings = self.serialize_settings();
        let metadata = CheckpointMetadata { format_version: FORMAT_VERSION, step: state.step, settings };
        let metadata = serde_json::to_string(&metadata).expect("the metadata has only strings and integers");
        let tensor_sets = [&state.parameters.values, &state.first_moments, &state.second_moments];
        let views = tensor_sets
            .into_iter()
            .zip(TENSOR_SUFFIXES)
            .flat_map(|(set, suffix)| state.parameters.to_tensor_views(set, suffix));
        let bytes = safetensors::serialize(views, Some([(METADATA_KEY.into(), metadata)].into()));
        self.write_file(CHECKPOINT_FILE, &bytes.or_kind(ErrorKind::Internal, || "cannot serialise the checkpoint")?)
    }

    fn serialize_settings(&self) -> BTreeMap<String, String> {
        self.settings.iter().map(|(name, value)| (name.clone(), value.to_string())).collect()
    }
}
