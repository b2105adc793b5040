//! Samples and batches in the form that the kernels read.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use half::bf16;
use half::vec::HalfFloatVecExt;

use super::rotation::CubeRotation;
use crate::detect::{CELL_CENTRE_OFFSET_ANGSTROM, CELL_LENGTH_ANGSTROM};
use crate::geometry::{GridShape, Kind, Vector, Volume};
use crate::nn::cuda::backward::VolumeView;
use crate::train::samples::{Label, Sample};

/// A sample without its voxels, which are on the device.
pub struct Annotations {
    size: GridShape,
    labels: Vec<Label>,
    contents: Option<[Volume; 3]>,
}

/// A sample that is ready for upload.
pub struct EncodedSample {
    /// The input in bf16, padded to 4 bytes, then the contents in f32.
    pub bytes: Vec<u8>,
    pub annotations: Arc<Annotations>,
}

fn get_contents_offset(size: GridShape) -> usize {
    (size.iter().product::<usize>() * size_of::<bf16>()).next_multiple_of(size_of::<f32>())
}

impl EncodedSample {
    pub fn new(Sample { input, antibodies, contents }: Sample) -> EncodedSample {
        let mut bytes = bytemuck::cast_slice(&Vec::<bf16>::from_f32_slice(&input.data)).to_vec();
        bytes.resize(get_contents_offset(input.size), 0);
        contents.iter().flatten().for_each(|grid| bytes.extend_from_slice(bytemuck::cast_slice(&grid.data)));
        EncodedSample { bytes, annotations: Arc::new(Annotations { size: input.size, labels: antibodies, contents }) }
    }
}

/// `SampleTruth` in `kernels/backward/loss.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct DeviceTruth {
    contents: u64,
    strides: [i32; 3],
    grid_length: u32,
    label_range: [u32; 2],
}

/// `Label` in `kernels/backward/loss.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct DeviceLabel {
    /// The position and the nearest cell, in cells, then the z axis and the x axis.
    vectors: [[f32; 3]; 4],
    class_target: f32,
}

impl DeviceLabel {
    fn new(label: Label) -> DeviceLabel {
        let position =
            (label.pose.translation.vector - Vector::repeat(CELL_CENTRE_OFFSET_ANGSTROM)) / CELL_LENGTH_ANGSTROM;
        let vectors = [position, position.map(f64::round), label.pose * Vector::z(), label.pose * Vector::x()];
        DeviceLabel {
            vectors: vectors.map(|vector| vector.cast().into()),
            class_target: f32::from(label.kind == Kind::Vhh),
        }
    }
}

/// One use of a sample that is on the device.
pub struct RotatedSample {
    /// The device address of the sample's [`EncodedSample::bytes`].
    pub address: u64,
    pub annotations: Arc<Annotations>,
    pub rotation: CubeRotation,
}

impl RotatedSample {
    pub fn get_size(&self) -> GridShape {
        self.rotation.rotate_size(self.annotations.size)
    }

    fn list_labels(&self) -> impl Iterator<Item = Label> {
        let transform = self.rotation.get_transform(self.annotations.size);
        self.annotations.labels.iter().map(move |label| label.apply_transform(&transform))
    }

    /// Returns the rotated sample for a loss on the host. Its input has the right size, but is zero.
    pub fn create_host_sample(&self) -> Sample {
        let rotate_grids = |grids: &[Volume; 3]| grids.each_ref().map(|grid| self.rotation.rotate_volume(grid));
        Sample {
            input: Volume::zeros(self.get_size()),
            antibodies: self.list_labels().collect(),
            contents: self.annotations.contents.as_ref().map(rotate_grids),
        }
    }
}

/// Returns the description of `samples` for the kernels: their views, then their truths, then all their labels.
pub fn encode_descriptors(samples: &[RotatedSample]) -> Vec<u8> {
    let (mut views, mut truths, mut labels) = (Vec::new(), Vec::new(), Vec::new());
    for sample in samples {
        let Annotations { size, contents, .. } = &*sample.annotations;
        let (origin, strides) = sample.rotation.get_origin_and_strides(*size);
        views.push(VolumeView { origin: sample.address + (origin * size_of::<bf16>()) as u64, strides, padding: 0 });
        let first_label = labels.len();
        labels.extend(sample.list_labels().map(DeviceLabel::new));
        let mut truth =
            DeviceTruth { label_range: [first_label as u32, labels.len() as u32], ..DeviceTruth::default() };
        if let Some([grid, ..]) = contents {
            let (origin, strides) = sample.rotation.get_origin_and_strides(grid.size);
            truth.contents = sample.address + (get_contents_offset(*size) + origin * size_of::<f32>()) as u64;
            (truth.strides, truth.grid_length) = (strides, grid.data.len() as u32);
        }
        truths.push(truth);
    }
    [bytemuck::cast_slice(&views), bytemuck::cast_slice(&truths), bytemuck::cast_slice::<_, u8>(&labels)].concat()
}

/// A batch whose samples and descriptors are on the device, or enqueued for upload.
pub struct DeviceBatch {
    pub samples: Vec<RotatedSample>,
    /// The device address of the result of [`encode_descriptors`].
    pub descriptor_address: u64,
}

impl DeviceBatch {
    pub fn get_view_address(&self, index: usize) -> u64 {
        self.descriptor_address + (index * size_of::<VolumeView>()) as u64
    }

    pub fn get_truth_address(&self) -> u64 {
        self.get_view_address(self.samples.len())
    }

    pub fn get_label_address(&self) -> u64 {
        self.get_truth_address() + (self.samples.len() * size_of::<DeviceTruth>()) as u64
    }
}
