//! A network's parameters and their gradients on the device, as flat arrays with padded channels.

use std::collections::HashMap;

use half::bf16;

use super::device::{DeviceBuffer, TrainingDevice};
use super::grid::pad_channels;
use crate::error::{Result, ensure};
use crate::geometry::iter_indices;
use crate::nn::{Parameters, TensorRole, Tensors};

/// The location of one tensor in the flat arrays.
pub(super) struct Segment {
    pub offset: usize,
    /// The padded number of output channels.
    pub row_count: usize,
    /// For weights, the kernel positions times the padded input channels; otherwise 1.
    pub column_count: usize,
    /// For each value of the host's tensor, its index in the flat arrays.
    pub indices: Vec<u32>,
}

impl Segment {
    fn new(parameters: &Parameters, (layer, role): (usize, TensorRole), offset: usize) -> Segment {
        let Some(filter) = parameters.get_filter(layer).filter(|_| role == TensorRole::Weight) else {
            let length = parameters.values[(layer, role)].len();
            let indices = (offset..offset + length).map(|index| index as u32).collect();
            return Segment { offset, row_count: pad_channels(length), column_count: 1, indices };
        };
        // Each input tensor is padded separately.
        let (mut channels, mut padded_count) = (Vec::new(), 0);
        for &count in &filter.input_channel_counts {
            channels.extend(padded_count..padded_count + count);
            padded_count += pad_channels(count);
        }
        // A layer that reads the map has its kernel positions as input channels.
        let (side, position_pitch) =
            (filter.convolution_type.kernel_size(), if filter.reads_network_input { 1 } else { padded_count });
        let column_count = pad_channels(side.pow(3) * position_pitch);
        let positions: Vec<_> = iter_indices([side; 3]).map(|[z, y, x]| (z * side + y) * side + x).collect();
        let get_index = |[position, input, output]: [usize; 3]| {
            (offset + output * column_count + positions[position] * position_pitch + channels[input]) as u32
        };
        let indices =
            iter_indices([positions.len(), channels.len(), filter.output_channel_count]).map(get_index).collect();
        Segment { offset, row_count: pad_channels(filter.output_channel_count), column_count, indices }
    }
}

/// The arrays hold Muon's tensors, then Adam's, then the running statistics.
pub(crate) struct DeviceParameters {
    /// Supplies the layers and the shapes. Its values are those of the upload.
    pub(super) host: Parameters,
    pub(super) segments: HashMap<(usize, TensorRole), Segment>,
    pub(super) muon_keys: Vec<(usize, TensorRole)>,
    /// The ends of the three ranges.
    pub(super) range_ends: [usize; 3],
    pub(super) values: DeviceBuffer,
    /// `values` in bf16, which the convolutions read.
    pub(super) rounded_values: DeviceBuffer,
    /// The statistics' range holds those of the last batch.
    pub(super) gradients: DeviceBuffer,
    /// Scratch space of the weight gradients.
    pub(super) partials: DeviceBuffer,
}

impl DeviceParameters {
    /// Copies `parameters` to `device`. `is_muon` selects the tensors that Muon updates.
    pub fn upload(
        device: &TrainingDevice,
        parameters: &Parameters,
        is_muon: impl Fn((usize, TensorRole)) -> bool,
    ) -> Result<DeviceParameters> {
        let layers = parameters.layers();
        for (index, layer) in layers[..layers.len() - 1].iter().enumerate() {
            let is_read =
                layers.iter().any(|other| other.inputs.contains(&(index + 1)) || other.residual() == Some(index + 1));
            ensure!(
                is_read,
                InvalidModel,
                "layer `{}` cannot be trained, because no layer reads its output",
                layer.name
            );
        }
        let keys = parameters.values.keys();
        let get_range = |key: (usize, TensorRole)| if key.1.is_statistic() { 2 } else { usize::from(!is_muon(key)) };
        let (mut segments, mut length) = (HashMap::new(), 0);
        let range_ends = [0, 1, 2].map(|range| {
            for &key in keys.iter().filter(|&&key| get_range(key) == range) {
                let segment = Segment::new(parameters, key, length);
                length += segment.row_count * segment.column_count;
                segments.insert(key, segment);
            }
            length
        });
        let mut uploaded = DeviceParameters {
            host: parameters.clone(),
            segments,
            muon_keys: keys.into_iter().filter(|&key| get_range(key) == 0).collect(),
            range_ends,
            values: DeviceBuffer::new(&device.stream),
            rounded_values: DeviceBuffer::new(&device.stream),
            gradients: DeviceBuffer::new(&device.stream),
            partials: DeviceBuffer::new(&device.side_stream),
        };
        let values = uploaded.flatten_tensors(&parameters.values);
        let rounded_values: Vec<_> = values.iter().map(|&value| bf16::from_f32(value)).collect();
        uploaded.values = DeviceBuffer::from_slice(&device.stream, &values)?;
        uploaded.rounded_values = DeviceBuffer::from_slice(&device.stream, &rounded_values)?;
        uploaded.clear_gradients()?;
        Ok(uploaded)
    }

    /// Enqueues setting the gradients to zero. Each backward pass adds to them.
    pub fn clear_gradients(&mut self) -> Result<()> {
        self.gradients.reset(self.range_ends[2] * size_of::<f32>()).map(drop)
    }

    /// Replaces the gradients, and waits for the copy. Their address stays the same.
    pub fn upload_gradients(&mut self, gradients: &Tensors) -> Result<()> {
        let flat = self.flatten_tensors(gradients);
        self.gradients.upload(&flat)
    }

    /// Waits for the device and returns the gradients.
    pub fn download_gradients(&self) -> Result<Tensors> {
        self.download_tensors(&self.gradients)
    }

    /// Waits for the device and returns the current parameters.
    pub fn download(&self) -> Result<Parameters> {
        let mut parameters = self.host.clone();
        parameters.values = self.download_tensors(&self.values)?;
        Ok(parameters)
    }

    pub(super) fn flatten_tensors(&self, tensors: &Tensors) -> Vec<f32> {
        let mut flat = vec![0.0; self.range_ends[2]];
        for (&key, segment) in &self.segments {
            segment.indices.iter().zip(&tensors[key]).for_each(|(&index, &value)| flat[index as usize] = value);
        }
        flat
    }

    /// Waits for the device and returns `buffer`, which must have the parameters' layout.
    pub(super) fn download_tensors(&self, buffer: &DeviceBuffer) -> Result<Tensors> {
        let (flat, mut tensors) = (buffer.download::<f32>(self.range_ends[2])?, self.host.values.zeros_like());
        for (&key, segment) in &self.segments {
            tensors[key].iter_mut().zip(&segment.indices).for_each(|(value, &index)| *value = flat[index as usize]);
        }
        Ok(tensors)
    }
}
