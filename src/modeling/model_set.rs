//! The user's model files for one map, and the complex that is built from them.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64;

use super::antibody_model::AntibodyModel;
use super::antigen_model::AntigenModel;
use super::complex::{AntigenSource, Complex, build_complex};
use super::contacts::AntigenChain;
use super::density::DensityMap;
use super::docking::estimate_docking_bytes;
use crate::error::{Error, ErrorKind};
use crate::geometry::{Kind, Pose};
use crate::map::MapHeader;
use crate::structure::Structure;
use crate::template::TemplateSet;

/// A digest covers this many leading bytes of a file, which is about 1.5 million atoms of mmCIF.
const MAX_DIGESTED_BYTES: u64 = 128 << 20;

/// The antibody models and the antigen model for one map. A file that cannot be used is omitted.
#[derive(Default)]
pub struct ModelSet {
    antibodies: Vec<AntibodyModel>,
    /// The name of each usable antibody file, with the kinds in it.
    kinds_by_file: Vec<(String, Vec<Kind>)>,
    antigen: Option<AntigenModel>,
    /// Why each omitted file cannot be used.
    pub errors: Vec<Error>,
}

impl ModelSet {
    /// Reads PDB or mmCIF files, which may be in any frame.
    pub fn read(antibody_paths: &[PathBuf], antigen_path: Option<&Path>) -> ModelSet {
        let mut set = ModelSet::default();
        for path in antibody_paths {
            let name = path.display().to_string();
            match Structure::read(path).and_then(|structure| AntibodyModel::extract_all(&name, &structure)) {
                Ok(models) => {
                    set.kinds_by_file.push((name, models.iter().map(|model| model.kind).collect()));
                    set.antibodies.extend(models);
                }
                Err(error) => set.errors.push(error.context("antibody_model")),
            }
        }
        match antigen_path.map(|path| AntigenModel::new(&Structure::read(path)?)).transpose() {
            Ok(antigen) => set.antigen = antigen,
            Err(error) => set.errors.push(error.context("antigen_model")),
        }
        set
    }

    /// Returns a digest of the files' roles, names and contents, or `None` if there are no files.
    pub fn compute_digest(antibody_paths: &[PathBuf], antigen_path: Option<&Path>) -> Option<String> {
        let describe_file = |(role, path): (&str, &Path)| {
            let mut bytes = Vec::new();
            // A pipe can be read only once.
            let file = path.is_file().then(|| File::open(path).ok()).flatten();
            let byte_count = file.and_then(|file| file.take(MAX_DIGESTED_BYTES).read_to_end(&mut bytes).ok());
            format!(
                "{role} {} {} {}\n",
                path.file_name().unwrap_or_default().display(),
                byte_count.is_some(),
                xxh3_64(&bytes)
            )
        };
        let antibodies = antibody_paths.iter().map(|path| ("antibody", path.as_path()));
        let text: String = antibodies.chain(antigen_path.map(|path| ("antigen", path))).map(describe_file).collect();
        (!text.is_empty()).then(|| format!("{:016x}", xxh3_64(text.as_bytes())))
    }

    /// Returns an upper bound on the memory in bytes that docking needs in the map with `header`.
    pub fn estimate_peak_bytes(&self, header: &MapHeader, thread_count: usize) -> u64 {
        // A correction of the voxel size enlarges the grid by up to this factor.
        let scale = if header.has_default_voxel_size { 3 } else { 1 };
        let grid_size = header.get_grid_size().map(|length| length * scale);
        self.antigen.as_ref().map_or(0, |antigen| estimate_docking_bytes(antigen, grid_size, thread_count))
    }

    /// Calls [`build_complex`] with these models, and also returns why each unused file could not be used.
    ///
    /// The antigen model is docked only if there are `detections` and no `placed_antigen` chains.
    pub fn build_complex(
        self,
        map: &DensityMap,
        detections: &[(Kind, Pose)],
        placed_antigen: &[AntigenChain],
        templates: &TemplateSet,
    ) -> (Complex, Vec<Error>) {
        let ModelSet { antibodies, kinds_by_file, antigen, mut errors } = self;
        for (name, kinds) in kinds_by_file {
            if !detections.is_empty() && !detections.iter().any(|(kind, _)| kinds.contains(kind)) {
                let text = format!("{name} is of kind {}, but no detection is of that kind", kinds[0].name());
                errors.push(Error::new(ErrorKind::InvalidStructure, text).context("antibody_model"));
            }
        }
        let antigen = antigen.as_ref().filter(|_| placed_antigen.is_empty() && !detections.is_empty());
        let source = antigen.map_or(AntigenSource::Placed(placed_antigen), AntigenSource::Model);
        let complex = build_complex(map, detections, &antibodies, source, templates).unwrap_or_else(|error| {
            errors.push(error.context("antigen_model"));
            build_complex(map, detections, &antibodies, AntigenSource::None, templates).expect("only docking can fail")
        });
        (complex, errors)
    }
}
