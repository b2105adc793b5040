//! The result of detection in a single map.

use std::borrow::Cow;

use crai_batch::structure::write_structure;
use crai_batch::{Candidate, Complex, Contact, StructureFormat};
use pyo3::prelude::*;

use crate::errors::convert_error;
use crate::paths::UserPath;

/// A detection's rank, then the antigen's chain, residue number, insertion code and residue name, and the distance.
type ContactFields<'a> = (usize, &'a str, i32, Option<char>, Cow<'a, str>, f32);

/// An antibody or a rejected candidate, in the frame of the corrected map.
#[pyclass(frozen, get_all, eq, module = "crai_batch")]
#[derive(Clone, PartialEq)]
pub struct Detection {
    kind: String,
    x: f64,
    y: f64,
    z: f64,
    rotation: [[f64; 3]; 3],
    score: f32,
    is_forced: bool,
    rejection: Option<&'static str>,
}

impl From<&Candidate> for Detection {
    fn from(candidate: &Candidate) -> Detection {
        let [x, y, z] = candidate.get_centre().into();
        Detection {
            kind: candidate.kind.name().to_owned(),
            x,
            y,
            z,
            // The conversion to an array is by columns.
            rotation: candidate.pose.rotation.to_rotation_matrix().matrix().transpose().into(),
            score: candidate.score,
            is_forced: candidate.is_forced(),
            rejection: candidate.rejection.map(|rejection| rejection.get_name()),
        }
    }
}

#[pymethods]
impl Detection {
    fn __repr__(&self) -> String {
        let Detection { kind, x, y, z, score, .. } = self;
        format!("Detection(kind='{kind}', x={x:.2}, y={y:.2}, z={z:.2}, score={score:.3})")
    }
}

/// The detections in one map, the verdict, and the corrections that were applied to the map.
#[pyclass(frozen, module = "crai_batch")]
pub struct DetectionResult {
    pub result: crai_batch::DetectionResult,
    pub complex: Complex,
}

#[pymethods]
impl DetectionResult {
    #[getter]
    fn detections(&self) -> Vec<Detection> {
        self.result.iter_detections().map(Detection::from).collect()
    }

    #[getter]
    fn candidates(&self) -> Vec<Detection> {
        self.result.candidates.iter().map(Detection::from).collect()
    }

    #[getter]
    fn verdict(&self) -> &'static str {
        self.result.verdict.name()
    }

    #[getter]
    fn verdict_reason(&self) -> Option<&'static str> {
        self.result.verdict_reason.map(|reason| reason.get_name())
    }

    #[getter]
    fn wrong_hand(&self) -> Option<bool> {
        self.result.wrong_hand
    }

    #[getter]
    fn inverted_contrast(&self) -> bool {
        self.result.inverted_contrast
    }

    #[getter]
    fn wrong_voxel_size(&self) -> bool {
        self.result.wrong_voxel_size
    }

    #[getter]
    fn voxel_size(&self) -> (f64, f64, f64) {
        self.result.placement.voxel_size.into()
    }

    #[getter]
    fn origin(&self) -> (f64, f64, f64) {
        <[f64; 3]>::from(self.result.placement.origin).into()
    }

    #[getter]
    fn estimated_resolution(&self) -> Option<f32> {
        self.result.estimated_resolution
    }

    #[getter]
    fn contacts(&self) -> Vec<ContactFields<'_>> {
        let contacts = self.complex.contacts.iter().map(|Contact { rank, chain, residue, distance, .. }| {
            let (insertion_code, name) =
                (residue.insertion_code.map(char::from), String::from_utf8_lossy(residue.name()));
            (*rank, chain.as_str(), residue.number, insertion_code, name, *distance)
        });
        contacts.collect()
    }

    #[getter]
    fn antibody_chain_ids(&self) -> Vec<Vec<&str>> {
        let antibodies = self.complex.antibodies.iter();
        antibodies.map(|antibody| antibody.chains.iter().map(|chain| chain.name.as_str()).collect()).collect()
    }

    #[getter]
    fn antigen_copy_count(&self) -> Option<usize> {
        self.complex.docking.as_ref().map(|docking| docking.copies.len())
    }

    /// Writes the placed antibodies and the docked antigen, as PDB if `path` ends in `.pdb` and otherwise as mmCIF.
    fn write_models(&self, py: Python<'_>, path: UserPath) -> PyResult<()> {
        let UserPath(path) = path;
        let is_pdb = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("pdb"));
        let format = if is_pdb { StructureFormat::Pdb } else { StructureFormat::Cif };
        let write_models = || {
            let bytes = write_structure(&self.complex.to_structure(), format, None);
            crai_batch::fs::write_output(&path, |file| Ok(file.write_all(&bytes)?))
        };
        py.detach(write_models).map_err(convert_error)
    }

    fn __repr__(&self) -> String {
        format!("<DetectionResult: {}, {} detected>", self.verdict(), self.result.iter_detections().count())
    }
}
