//! Detection in a single map.

use crai_batch::{DensityMap, DetectOptions, DetectorSettings, Model, ModelSet, Placement, Point, Result, ScreenedMap};
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;

use crate::detection::DetectionResult;
use crate::errors::convert_error;
use crate::paths::UserPath;

/// The count, the antibody models and the antigen model.
#[derive(FromPyObject)]
struct MapOptions(Option<String>, Vec<UserPath>, Option<UserPath>);

/// The native part of `crai_batch.Detector`.
#[pyclass(frozen, module = "crai_batch._native")]
pub struct Detector {
    detector: crai_batch::Detector,
    threshold: Option<f32>,
}

#[pymethods]
impl Detector {
    #[new]
    fn new(py: Python<'_>, model: Option<UserPath>, device: &str, threshold: Option<f32>) -> PyResult<Detector> {
        crate::logging::install_logger();
        let open_detector = || -> Result<Detector> {
            let model = model.map_or_else(|| Ok(Model::bundled()), |path| Model::load(&path.0))?;
            let detector = crai_batch::Detector::open(model, device.parse()?, DetectorSettings::default())?;
            Ok(Detector { detector, threshold })
        };
        py.detach(open_detector).map_err(convert_error)
    }

    fn detect_file(
        &self,
        py: Python<'_>,
        path: UserPath,
        voxel_size: Option<f64>,
        options: MapOptions,
    ) -> PyResult<DetectionResult> {
        let screen_map = |options| self.detector.screen_file(&path.0, &DetectOptions { voxel_size, ..options });
        py.detach(|| self.detect_complex(screen_map, &options)).map_err(convert_error)
    }

    /// Reads `values` in place, because copying a large map would hold the GIL.
    fn detect_array(
        &self,
        py: Python<'_>,
        values: PyBuffer<f32>,
        voxel_size: [f64; 3],
        origin: [f64; 3],
        options: MapOptions,
    ) -> PyResult<DetectionResult> {
        let [z_length, y_length, x_length] = values.shape().try_into()?;
        let pointer = values.as_slice_ptr().ok_or_else(|| PyBufferError::new_err("the array is not C-contiguous"))?;
        // SAFETY: the buffer keeps the values allocated. As for NumPy's own functions, the caller must not modify the
        // array from another thread during the call.
        let values = unsafe { pointer.as_ref() };
        let size = [x_length, y_length, z_length];
        let placement = Placement { voxel_size, ..Placement::from_cubic_voxels(Point::from(origin), 1.0) };
        let screen_map = |options| self.detector.screen_values(size, values, &placement, &options);
        py.detach(|| self.detect_complex(screen_map, &options)).map_err(convert_error)
    }
}

impl Detector {
    fn detect_complex(
        &self,
        screen_map: impl FnOnce(DetectOptions) -> Result<ScreenedMap>,
        MapOptions(count, antibody_paths, antigen_path): &MapOptions,
    ) -> Result<DetectionResult> {
        let antibody_paths: Vec<_> = antibody_paths.iter().map(|path| path.0.clone()).collect();
        let mut models = ModelSet::read(&antibody_paths, antigen_path.as_ref().map(|path| path.0.as_path()));
        if let Some(error) = models.errors.pop() {
            return Err(error);
        }
        let count = count.as_deref().map(str::parse).transpose()?;
        let options = DetectOptions { count, threshold: self.threshold, ..DetectOptions::default() };
        let ScreenedMap { result, prepared, .. } = screen_map(options)?;
        let (grid, grid_to_map) = prepared.get_density();
        let (complex, errors) = models.build_complex(
            &DensityMap { grid, grid_to_map },
            &result.list_poses(),
            &[],
            prepared.get_templates(),
        );
        errors.iter().for_each(|error| log::warn!("{error}"));
        Ok(DetectionResult { result, complex })
    }
}
