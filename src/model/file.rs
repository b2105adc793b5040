//! The model file: a safetensors file whose metadata holds the architecture, the calibration and the provenance.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::calibration::{Calibration, Family, VerifierCalibration};
use super::{architecture, import};
use crate::error::{Classify, Context, ErrorKind, LimitExceeded, Mismatch, Result, ensure};
use crate::geometry::{Kind, Volume};
use crate::nn::tensor_file::read_tensor;
use crate::nn::{Activation, Layer, Network, Parameters, cpu};
use crate::template::TemplateSet;

const METADATA_KEY: &str = "crai-batch";
/// The format of a model without a verifier, which every release reads.
const BASE_FORMAT: u32 = 1;
/// The format of a model with a verifier, another twist axis or its own templates. Earlier releases refuse it instead
/// of ignoring those.
const VERIFIER_FORMAT: u32 = 2;
/// The prefix of the verifier's tensor names.
const VERIFIER_PREFIX: &str = "verifier.";
/// The prefix of the templates' tensor names.
const TEMPLATE_PREFIX: &str = "template.";
const MAX_FILE_BYTES: u64 = 2 << 30;

type NamedTensor<'a> = (String, TensorView<'a>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Metadata {
    format: u32,
    name: String,
    #[serde(rename = "origin")]
    provenance: String,
    family: Family,
    calibration: Calibration,
    layers: Vec<Layer>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    verifier: Option<VerifierMetadata>,
    /// The classes whose templates the file holds. Without any, the model has the bundled antibody templates.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    classes: Vec<Kind>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct VerifierMetadata {
    calibration: VerifierCalibration,
    layers: Vec<Layer>,
}

impl Metadata {
    fn new(name: String, provenance: String, family: Family, calibration: Calibration, layers: &[Layer]) -> Metadata {
        let format = if calibration.twist_axis.is_default() { BASE_FORMAT } else { VERIFIER_FORMAT };
        Metadata {
            format,
            name,
            provenance,
            family,
            calibration,
            layers: layers.to_vec(),
            verifier: None,
            classes: Vec::new(),
        }
    }

    fn parse(file: &[u8]) -> Result<Metadata> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let (_, header) =
            SafeTensors::read_metadata(file).or_kind(ErrorKind::InvalidModel, || "corrupt safetensors file")?;
        let json = header.metadata().as_ref().and_then(|metadata| metadata.get(METADATA_KEY));
        let json =
            json.or_kind(ErrorKind::InvalidModel, || format!("the safetensors metadata has no `{METADATA_KEY}` key"))?;
        let Version { format } = serde_json::from_str(json).or_kind(ErrorKind::InvalidModel, || "corrupt metadata")?;
        ensure!(
            format <= VERIFIER_FORMAT,
            InvalidModel,
            "the model format is {format}, and this release reads up to {VERIFIER_FORMAT}: upgrade crai-batch"
        );
        serde_json::from_str(json).or_kind(ErrorKind::InvalidModel, || "corrupt metadata")
    }

    /// Returns the bytes of a model file. Of `tensors` with the same name, the last one is stored.
    fn serialize_file<'a>(&self, tensors: impl IntoIterator<Item = NamedTensor<'a>>) -> Result<Cow<'static, [u8]>> {
        let json = serde_json::to_string(self).expect("the metadata is plain data");
        let tensors: HashMap<_, _> = tensors.into_iter().collect();
        let bytes = safetensors::serialize(tensors, Some(HashMap::from([(METADATA_KEY.to_owned(), json)])));
        bytes.map(Cow::Owned).or_kind(ErrorKind::InvalidModel, || "cannot serialise the model")
    }

    fn append_provenance(&self, note: &str) -> String {
        format!("{}; {note}", self.provenance)
    }
}

/// A verifier network with its calibration.
#[derive(Clone)]
pub struct VerifierModel {
    /// The network, with its normalisations folded into the weights.
    pub network: Arc<Network>,
    /// The parameters that convert its outputs to a decision.
    pub calibration: VerifierCalibration,
}

/// A proposal network with its calibration, and optionally a verifier. Clones share the weights.
#[derive(Clone)]
pub struct Model {
    metadata: Metadata,
    network: Arc<Network>,
    verifier: Option<VerifierModel>,
    /// `None` for the bundled templates.
    templates: Option<TemplateSet>,
    file: Arc<Cow<'static, [u8]>>,
}

impl Model {
    /// Returns the model that is embedded in the library.
    pub fn bundled() -> Model {
        Model::parse(Cow::Borrowed(include_bytes!("../../assets/default.safetensors")))
            .expect("the bundled model is valid")
    }

    /// Reads a model file or a CrAI checkpoint.
    pub fn load(path: &Path) -> Result<Model> {
        let read_model = || {
            let mut file = std::fs::File::open(path)?;
            let actual = file.metadata()?.len();
            ensure!(
                actual <= MAX_FILE_BYTES,
                InvalidModel,
                LimitExceeded { subject: "the file size in bytes", limit: MAX_FILE_BYTES, actual }
            );
            let mut bytes = Vec::new();
            file.by_ref().take(9).read_to_end(&mut bytes)?;
            // A safetensors file starts with the 8-byte length of its JSON header.
            if bytes.get(8) != Some(&b'{') {
                let name = path.file_stem().unwrap_or_default().to_string_lossy();
                return Model::from_checkpoint(name.into(), import::read_checkpoint(path)?);
            }
            file.read_to_end(&mut bytes)?;
            Model::parse(Cow::Owned(bytes))
        };
        read_model().or_kind(ErrorKind::InvalidModel, || format!("cannot use {} as a model", path.display()))
    }

    /// The published network has no batch normalisation to fold, so its weights are stored as they are.
    fn from_checkpoint(name: String, network: Network) -> Result<Model> {
        let (provenance, family) = ("imported from a CrAI checkpoint".into(), Family::Published);
        let metadata = Metadata::new(name, provenance, family, Calibration::for_family(family), network.layers());
        let mut tensors = Vec::new();
        for (index, layer) in network.layers().iter().enumerate() {
            let (Some(convolution), weights) = (layer.convolution(), network.weights(index)) else { continue };
            let k = convolution.convolution_type.kernel_size();
            let kernel_shape = vec![convolution.channel_count, network.count_input_channels(layer), k, k, k];
            tensors.push((format!("{}.weight", layer.name), view_floats(&weights.kernel, kernel_shape)));
            let slope =
                &std::slice::from_ref(&weights.slope)[..usize::from(convolution.activation == Activation::Prelu)];
            for (role, values) in
                [("bias", &weights.bias[..]), ("gain", &weights.gain), ("shift", &weights.shift), ("slope", slope)]
            {
                if !values.is_empty() {
                    tensors.push((format!("{}.{role}", layer.name), view_floats(values, vec![values.len()])));
                }
            }
        }
        let file = Arc::new(metadata.serialize_file(tensors)?);
        Ok(Model { metadata, network: Arc::new(network), verifier: None, templates: None, file })
    }

    /// Creates a model from `parameters`. Normalisations are stored unfolded, so that training can resume from it.
    pub fn from_parameters(
        name: String,
        provenance: String,
        family: Family,
        calibration: Calibration,
        parameters: &Parameters,
    ) -> Result<Model> {
        let metadata = Metadata::new(name, provenance, family, calibration, parameters.layers());
        Model::parse(metadata.serialize_file(parameters.to_tensor_views(&parameters.values, ""))?)
    }

    /// Replaces the proposal network's `parameters`, which must be for the same layers. The calibration, activation
    /// ranges and verifier are retained.
    pub fn with_parameters(&self, name: String, provenance: String, parameters: &Parameters) -> Result<Model> {
        ensure!(
            parameters.layers() == self.metadata.layers,
            InvalidArgument,
            "the parameters are for other layers than the model's"
        );
        self.rebuild(
            Metadata { name, provenance, ..self.metadata.clone() },
            parameters.to_tensor_views(&parameters.values, ""),
        )
    }

    /// Extends each channel's activation range to cover `inputs`, which enables 8-bit inference. A network that cannot
    /// be quantised is returned unchanged.
    pub fn with_activation_ranges(self, inputs: &[&Volume]) -> Result<Model> {
        if self.family() != Family::Compact || !self.network.is_quantizable() {
            return Ok(self);
        }
        let mut ranges = cpu::measure_activation_ranges(&self.network, inputs)?;
        for (layer, range) in ranges.iter_mut().enumerate() {
            range
                .iter_mut()
                .zip(&self.network.weights(layer).activation_ranges)
                .for_each(|(new, &old)| *new = new.max(old));
        }
        let views = ranges.iter().map(|range| view_floats(range, vec![range.len()]));
        self.rebuild(self.metadata.clone(), list_range_names(&self.metadata.layers).into_iter().zip(views))
    }

    /// Replaces the proposal network's `calibration`, and appends `note` to the provenance.
    pub fn with_calibration(&self, calibration: Calibration, note: &str) -> Result<Model> {
        self.rebuild(
            Metadata { calibration, provenance: self.metadata.append_provenance(note), ..self.metadata.clone() },
            [],
        )
    }

    /// Adds or replaces the verifier network, with the default calibration, and appends `note` to the provenance.
    pub fn with_verifier(&self, parameters: &Parameters, note: &str) -> Result<Model> {
        let verifier =
            VerifierMetadata { calibration: VerifierCalibration::default(), layers: parameters.layers().to_vec() };
        let provenance = self.metadata.append_provenance(note);
        let metadata =
            Metadata { format: VERIFIER_FORMAT, provenance, verifier: Some(verifier), ..self.metadata.clone() };
        let mut tensors = deserialize_tensors(&self.file)?.tensors();
        tensors.retain(|(name, _)| !name.starts_with(VERIFIER_PREFIX));
        let views = parameters.to_tensor_views(&parameters.values, "").into_iter();
        tensors.extend(views.map(|(name, view)| (format!("{VERIFIER_PREFIX}{name}"), view)));
        Model::parse(metadata.serialize_file(tensors)?)
    }

    /// Replaces the name that results record.
    pub fn with_name(&self, name: String) -> Result<Model> {
        self.rebuild(Metadata { name, ..self.metadata.clone() }, [])
    }

    /// Replaces the verifier's `calibration`, and appends `note` to the provenance.
    pub fn with_verifier_calibration(&self, calibration: VerifierCalibration, note: &str) -> Result<Model> {
        let mut metadata = Metadata { provenance: self.metadata.append_provenance(note), ..self.metadata.clone() };
        metadata.verifier.as_mut().or_kind(ErrorKind::InvalidModel, || "the model has no verifier")?.calibration =
            calibration;
        self.rebuild(metadata, [])
    }

    /// Sets the classes that the networks were trained for. The model must not have templates of its own yet.
    pub fn with_templates(self, templates: &TemplateSet) -> Result<Model> {
        if templates == self.get_templates() {
            return Ok(self);
        }
        let classes = templates.iter_kinds().collect();
        let bytes = templates.to_bytes();
        let tensors = deserialize_tensors(&bytes)?.tensors().into_iter();
        self.rebuild(
            Metadata { format: VERIFIER_FORMAT, classes, ..self.metadata.clone() },
            tensors.map(|(name, view)| (format!("{TEMPLATE_PREFIX}{name}"), view)),
        )
    }

    /// Creates a model with `metadata` and this model's tensors, replaced or extended by `new_tensors`.
    fn rebuild<'a>(
        &'a self,
        metadata: Metadata,
        new_tensors: impl IntoIterator<Item = NamedTensor<'a>>,
    ) -> Result<Model> {
        let old_tensors = deserialize_tensors(&self.file)?.tensors();
        Model::parse(metadata.serialize_file(old_tensors.into_iter().chain(new_tensors))?)
    }

    fn parse(file: Cow<'static, [u8]>) -> Result<Model> {
        let metadata = Metadata::parse(&file)?;
        let tensors = deserialize_tensors(&file)?;
        let mut network = read_network(&tensors, "", &metadata.layers)?;
        let range_names = list_range_names(&metadata.layers);
        if range_names.first().is_some_and(|name| tensors.tensor(name).is_ok()) {
            let read_range =
                |(name, tensor): (&String, usize)| read_tensor(&tensors, name, &[network.channels(tensor)]);
            let ranges = range_names.iter().zip(1..).map(read_range).collect::<Result<_>>()?;
            network = network.with_activation_ranges(ranges)?;
        }
        let channel_count = match metadata.family {
            Family::Compact => architecture::COMPACT_OUTPUT_CHANNELS,
            Family::Published => architecture::PUBLISHED_OUTPUT_CHANNELS,
        };
        check_output_shape(&network, 64, 16, channel_count)?;
        let read_verifier = |verifier: &VerifierMetadata| {
            let network = read_network(&tensors, VERIFIER_PREFIX, &verifier.layers)?;
            check_output_shape(
                &network,
                architecture::VERIFIER_EDGE_LENGTH,
                1,
                architecture::VERIFIER_OUTPUT_CHANNELS,
            )?;
            Result::<_>::Ok(VerifierModel { network: Arc::new(network), calibration: verifier.calibration })
        };
        let verifier = metadata.verifier.as_ref().map(read_verifier).transpose().context("verifier")?;
        let read_templates = || TemplateSet::from_tensors(&tensors, TEMPLATE_PREFIX, &metadata.classes);
        let templates = (!metadata.classes.is_empty()).then(read_templates).transpose()?;
        Ok(Model { metadata, network: Arc::new(network), verifier, templates, file: Arc::new(file) })
    }

    /// Returns the bytes of the model file, also for a model that was imported from a checkpoint.
    pub fn as_bytes(&self) -> &[u8] {
        &self.file
    }

    /// Returns the name that results record.
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    /// Returns the description of how the weights were produced.
    pub fn provenance(&self) -> &str {
        &self.metadata.provenance
    }

    /// Returns a hash of everything that affects results. It does not depend on the name or the file type.
    pub fn digest(&self) -> String {
        let Metadata { family, calibration, layers, verifier, .. } = &self.metadata;
        let mut hasher = Xxh3::new();
        hash_network(&mut hasher, &(family, calibration, layers), &self.network);
        if let Some(VerifierModel { network, .. }) = &self.verifier {
            hash_network(&mut hasher, verifier, network);
        }
        if let Some(templates) = &self.templates {
            hasher.update(templates.get_digest().as_bytes());
        }
        format!("{:016x}", hasher.digest())
    }

    /// Returns the family of the proposal network.
    pub fn family(&self) -> Family {
        self.metadata.family
    }

    /// Returns the proposal network's calibration.
    pub fn calibration(&self) -> &Calibration {
        &self.metadata.calibration
    }

    /// Returns the proposal network.
    pub fn network(&self) -> &Arc<Network> {
        &self.network
    }

    /// Returns the classes that the model detects, with their templates.
    pub fn get_templates(&self) -> &TemplateSet {
        self.templates.as_ref().unwrap_or_else(|| TemplateSet::bundled())
    }

    /// Returns the verifier, if the model has one.
    pub fn get_verifier(&self) -> Option<&VerifierModel> {
        self.verifier.as_ref()
    }

    /// Returns the proposal network's tensors as stored, with no normalisation folded.
    pub fn read_parameters(&self) -> Result<Parameters> {
        self.read_prefixed_parameters("", &self.metadata.layers)
    }

    /// Returns the verifier's tensors as stored, or `None` if the model has no verifier.
    pub fn read_verifier_parameters(&self) -> Result<Option<Parameters>> {
        let verifier = self.metadata.verifier.as_ref();
        verifier.map(|verifier| self.read_prefixed_parameters(VERIFIER_PREFIX, &verifier.layers)).transpose()
    }

    fn read_prefixed_parameters(&self, prefix: &str, layers: &[Layer]) -> Result<Parameters> {
        let tensors = deserialize_tensors(&self.file)?;
        Parameters::new(layers.to_vec(), |layer, role, shape| {
            read_tensor(&tensors, &format!("{prefix}{layer}.{}", role.name()), shape)
        })
    }
}

/// Returns the templates of the model file at `path`, for presenting stored results. Results remain readable without
/// their model, so the bundled templates are returned if the file is unusable.
pub fn load_templates_or_bundled(path: &Path) -> TemplateSet {
    Model::load(path).map_or_else(|_| TemplateSet::bundled().clone(), |model| model.get_templates().clone())
}

fn deserialize_tensors(file: &[u8]) -> Result<SafeTensors<'_>> {
    SafeTensors::deserialize(file).or_kind(ErrorKind::InvalidModel, || "corrupt safetensors file")
}

fn view_floats(values: &[f32], shape: Vec<usize>) -> TensorView<'_> {
    TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(values)).expect("the shape matches the length")
}

fn read_network(tensors: &SafeTensors, prefix: &str, layers: &[Layer]) -> Result<Network> {
    Network::new(layers.to_vec(), |layer, role, shape| read_tensor(tensors, &format!("{prefix}{layer}.{role}"), shape))
}

/// Fails unless `network` maps `input_length`³ voxels to `output_length`³ cells of `channel_count` channels.
fn check_output_shape(
    network: &Network,
    input_length: usize,
    output_length: usize,
    channel_count: usize,
) -> Result<()> {
    let actual =
        (network.infer_sizes([input_length; 3])?[network.output_index()], network.channels(network.output_index()));
    let expected = ([output_length; 3], channel_count);
    let subject = format!("the output's shape and channel count for {input_length}³ voxels");
    ensure!(actual == expected, InvalidModel, Mismatch::new(subject, format!("{expected:?}"), format!("{actual:?}")));
    Ok(())
}

fn hash_network(hasher: &mut Xxh3, metadata: &impl Serialize, network: &Network) {
    hasher.update(&serde_json::to_vec(metadata).expect("the metadata is plain data"));
    for weights in (0..network.layers().len()).map(|layer| network.weights(layer)) {
        for values in [
            &weights.kernel[..],
            &weights.bias,
            &weights.gain,
            &weights.shift,
            &[weights.slope],
            &weights.activation_ranges,
        ] {
            hasher.update(bytemuck::cast_slice(values));
        }
    }
}

fn list_range_names(layers: &[Layer]) -> Vec<String> {
    layers[..layers.len() - 1].iter().map(|layer| format!("{}.range", layer.name)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load_bytes(bytes: &[u8]) -> Result<Model> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes)?;
        Model::load(file.path())
    }

    #[test]
    fn saved_model_has_same_name_and_digest() {
        let model = Model::bundled();
        let copy = load_bytes(model.as_bytes()).unwrap();
        assert_eq!((copy.name(), copy.digest()), (model.name(), model.digest()));
    }

    #[test]
    fn verifier_changes_format_and_digest_and_survives_new_parameters() {
        let parameters = Parameters::initialize(architecture::build_compact(), 1).unwrap();
        let base = Model::from_parameters(
            "".into(),
            "".into(),
            Family::Compact,
            Calibration::for_family(Family::Compact),
            &parameters,
        )
        .unwrap();
        let add_verifier = |seed| {
            base.with_verifier(&Parameters::initialize(architecture::build_verifier(), seed).unwrap(), "").unwrap()
        };
        let model = add_verifier(2);
        let calibration = VerifierCalibration { score_threshold: 0.7, ..VerifierCalibration::default() };
        let calibrated = model.with_verifier_calibration(calibration, "").unwrap();
        let digests = [&base, &model, &add_verifier(3), &calibrated].map(Model::digest);
        assert_eq!(digests.iter().collect::<std::collections::HashSet<_>>().len(), digests.len());
        assert_eq!((base.metadata.format, model.metadata.format), (1, 2));
        let copy =
            load_bytes(calibrated.with_parameters("".into(), "".into(), &parameters).unwrap().as_bytes()).unwrap();
        assert_eq!((copy.digest(), copy.get_verifier().unwrap().calibration), (calibrated.digest(), calibration));
        assert!(base.with_verifier(&parameters, "").err().unwrap().to_string().contains("expected ([1, 1, 1], 18)"));
    }

    #[test]
    fn invalid_files_are_refused_with_cause() {
        let assert_refused = |bytes: &[u8], expected: &str| {
            let error = load_bytes(bytes).err().expect("the file is refused");
            assert!(error.kind() == ErrorKind::InvalidModel && error.to_string().contains(expected), "{error}");
        };
        let model = Model::bundled();
        let (bytes, tensors) = (model.as_bytes(), deserialize_tensors(model.as_bytes()).unwrap().tensors());
        assert_refused(&bytes[..bytes.len() / 2], "corrupt safetensors file");
        assert_refused(b"<html>Not found</html>", "neither a safetensors file nor a PyTorch checkpoint");
        assert_refused(&safetensors::serialize(tensors.clone(), None).unwrap(), "no `crai-batch` key");
        for missing in ["mid2.bias", "mid1.range"] {
            let remaining = tensors.iter().filter(|(name, _)| name != missing).cloned();
            assert_refused(&model.metadata.serialize_file(remaining).unwrap(), &format!("`{missing}` is missing"));
        }
        let later = Metadata { format: VERIFIER_FORMAT + 1, ..model.metadata.clone() };
        assert_refused(&later.serialize_file(tensors).unwrap(), "upgrade crai-batch");
    }
}
