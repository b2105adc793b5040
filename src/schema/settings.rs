//! The model and the settings that produced a directory's results.

use std::collections::BTreeSet;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::part::FORMAT;
use crate::error::{Classify, ErrorKind, Result};

/// The name of the file that stores a directory's configuration.
pub const CONFIG_FILE: &str = "settings.json";

/// A model, and the settings that change results.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunConfig {
    #[serde(rename = "format")]
    pub(crate) format: u32,
    /// A digest of the model and the settings, which is the value of `entries.setup`.
    #[serde(rename = "id")]
    pub id: String,
    /// The name of the model.
    #[serde(rename = "model_name")]
    pub model_name: String,
    /// The digest of the model.
    #[serde(rename = "model_digest")]
    pub model_digest: String,
    #[serde(rename = "settings")]
    settings: Value,
}

impl RunConfig {
    /// Creates a configuration. `settings` must serialize to a JSON object.
    pub fn new(model_name: &str, model_digest: &str, settings: &impl Serialize) -> Result<RunConfig> {
        // The round trip through text gives an f32 its shortest spelling, which compares equal to the stored value.
        let settings = serde_json::to_string(settings).and_then(|text| serde_json::from_str::<Value>(&text));
        let settings = settings.or_kind(ErrorKind::Internal, || "cannot serialize the settings")?;
        let id = format!("{:016x}", xxhash_rust::xxh3::xxh3_64(format!("{model_digest} {settings}").as_bytes()));
        Ok(RunConfig { format: FORMAT, id, model_name: model_name.into(), model_digest: model_digest.into(), settings })
    }

    /// Deserializes the settings as an `S`.
    pub fn parse_settings<S: DeserializeOwned>(&self) -> Result<S> {
        S::deserialize(&self.settings)
            .or_kind(ErrorKind::InvalidStore, || format!("the output directory's {CONFIG_FILE} is corrupt; restore it"))
    }

    /// Returns the compact JSON that each part stores in its metadata.
    pub(crate) fn to_json(&self) -> String {
        serde_json::to_string(self).expect("strings and JSON values serialize")
    }

    /// Returns the content of [`CONFIG_FILE`].
    pub(crate) fn to_pretty_json(&self) -> Vec<u8> {
        serde_json::to_vec_pretty(self).expect("strings and JSON values serialize")
    }

    /// Returns the file name of the directory's copy of the model.
    pub(crate) fn get_model_file_name(&self) -> String {
        let digest: String = self.model_digest.chars().filter(char::is_ascii_alphanumeric).take(16).collect();
        format!("model-{digest}.safetensors")
    }

    /// Returns one phrase for each difference from `requested`. The stored settings are first read as an `S`, so a
    /// setting that was added later has its default.
    pub(crate) fn list_differences<S: Serialize + DeserializeOwned>(
        &self,
        requested: &RunConfig,
    ) -> Result<Vec<String>> {
        let mut differences = Vec::new();
        if self.model_digest != requested.model_digest {
            let describe_model = |config: &RunConfig| format!("{} ({:.12})", config.model_name, config.model_digest);
            differences.push(format!("model {}, not {}", describe_model(self), describe_model(requested)));
        }
        let (stored, requested) =
            (&RunConfig::new("", "", &self.parse_settings::<S>()?)?.settings, &requested.settings);
        let names = [stored, requested].into_iter().filter_map(Value::as_object).flat_map(|object| object.keys());
        let format_value = |value: &Value| match value {
            Value::Null => "unset".to_owned(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        for name in names.collect::<BTreeSet<_>>().into_iter().filter(|&name| stored[name] != requested[name]) {
            let [stored, requested] = [&stored[name], &requested[name]].map(format_value);
            differences.push(format!("{} {stored}, not {requested}", name.replace('_', "-")));
        }
        Ok(differences)
    }
}
