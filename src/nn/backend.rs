//! The interface of an inference backend, with its inputs and outputs.

use crate::error::Result;
use crate::geometry::{GridShape, Volume, compute_offset};

/// Runs one network. Any number of threads may call it concurrently, inside or outside a rayon pool.
pub trait Backend: Send + Sync {
    /// Returns the device on which the next input is expected to run, such as `cpu:avx2` or `cuda:0,1`.
    fn get_name(&self) -> String;

    /// Returns the peak host memory of [`Backend::infer`] for an input of size `input`, including the output.
    fn estimate_host_bytes(&self, input: GridShape) -> u64;

    /// Runs the network on `input`.
    fn infer(&self, input: &Input) -> Result<Output>;

    /// Runs the network on all `inputs` of one map, on one device. A GPU computes them in shared launches.
    fn infer_batch(&self, inputs: &[Input]) -> Result<Inference> {
        let outputs = inputs.iter().map(|input| self.infer(input)).collect::<Result<_>>()?;
        Ok(Inference { outputs, device: self.get_name() })
    }

    /// Announces that about `map_count` more maps will follow, so that [`super::Device::Auto`] can start GPUs early.
    fn set_expected_map_count(&self, _map_count: usize) {}

    /// Measures each layer and the whole network on `batch_size` copies of `input`.
    fn measure_timing(&self, input: &Input, batch_size: usize) -> Result<Timing>;
}

/// The result of [`Backend::infer_batch`].
#[derive(Clone, Debug)]
pub struct Inference {
    /// One output for each input, in order.
    pub outputs: Vec<Output>,
    /// The device that computed them, as stored in the `device` column.
    pub device: String,
}

/// Durations of one forward pass in seconds, excluding transfers to and from the device.
#[derive(Clone, Debug)]
pub struct Timing {
    /// The duration of each layer.
    pub layer_seconds: Vec<f64>,
    /// The duration of all layers in sequence.
    pub total_seconds: f64,
}

impl Timing {
    /// Returns the median of each duration over `samples`, which must not be empty.
    pub(super) fn compute_median(samples: &[Timing]) -> Timing {
        let compute_median = |get_seconds: &dyn Fn(&Timing) -> f64| {
            let mut seconds: Vec<f64> = samples.iter().map(get_seconds).collect();
            seconds.sort_by(f64::total_cmp);
            seconds[seconds.len() / 2]
        };
        let layers =
            (0..samples[0].layer_seconds.len()).map(|layer| compute_median(&|sample| sample.layer_seconds[layer]));
        Timing { layer_seconds: layers.collect(), total_seconds: compute_median(&|sample| sample.total_seconds) }
    }
}

/// A network input: a view that crops, zero-pads, scales and clamps a volume without copying it.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    /// The underlying values.
    pub volume: &'a Volume,
    /// The index in `volume` of the view's first voxel. Voxels outside `volume` are zero.
    pub start: [isize; 3],
    /// The size of the view in voxels.
    pub size: GridShape,
    /// The factor applied to each value.
    pub scale: f32,
    /// The lower and upper bound of the scaled values.
    pub clamp: [f32; 2],
}

impl<'a> Input<'a> {
    /// Returns a view of all of `volume`, with unchanged values.
    pub fn from_volume(volume: &'a Volume) -> Input<'a> {
        Input { volume, start: [0; 3], size: volume.size, scale: 1.0, clamp: [f32::MIN, f32::MAX] }
    }

    /// Copies the view to a new volume.
    pub fn to_volume(&self) -> Volume {
        let mut copy = Volume::zeros(self.size);
        for (index, row) in copy.data.chunks_mut(self.size[0]).enumerate() {
            self.read_row(index % self.size[1], index / self.size[1], row);
        }
        copy
    }

    /// Writes the row at `y` and `z` to `row`, whose length must be `size[0]`.
    #[inline(always)]
    pub fn read_row(&self, y: usize, z: usize, row: &mut [f32]) {
        row.fill(0.0);
        let size = self.volume.size;
        let to_volume_index =
            |index: usize, axis: usize| index.checked_add_signed(self.start[axis]).filter(|&i| i < size[axis]);
        let padding = self.start[0].min(0).unsigned_abs().min(row.len());
        let (Some(x), Some(y), Some(z)) = (to_volume_index(padding, 0), to_volume_index(y, 1), to_volume_index(z, 2))
        else {
            return;
        };
        let values = &self.volume.data[compute_offset(size, [x, y, z])..][..size[0] - x];
        let [low, high] = self.clamp;
        for (target, value) in row[padding..].iter_mut().zip(values) {
            *target = (value * self.scale).max(low).min(high);
        }
    }
}

/// A channels-last tensor. A network's output holds the values of its last layer, before any sigmoid.
#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    /// The number of cells along x, y and z.
    pub size: GridShape,
    /// The number of values in a cell.
    pub channel_count: usize,
    /// The values, indexed by z, y, x and channel.
    pub data: Vec<f32>,
}

impl Output {
    /// Returns a tensor of zeros.
    pub fn zeros(size: GridShape, channels: usize) -> Output {
        Output { size, channel_count: channels, data: vec![0.0; size.iter().product::<usize>() * channels] }
    }

    /// Returns the channels of the cell at `index`.
    #[inline]
    pub fn get_cell(&self, index: [usize; 3]) -> &[f32] {
        &self.data[compute_offset(self.size, index) * self.channel_count..][..self.channel_count]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn read_row_pads_crops_scales_and_clamps() {
        let volume = Volume::from_fn([3, 2, 2], |[x, y, z]| (1 + x + 10 * y + 100 * z) as f32);
        let read_row = |start, y, z| {
            let mut row = [f32::NAN; 5];
            Input { volume: &volume, start, size: [5; 3], scale: 2.0, clamp: [0.0, 225.0] }.read_row(y, z, &mut row);
            row
        };
        assert_eq!(read_row([-1, -1, 0], 2, 1), [0.0, 222.0, 224.0, 225.0, 0.0]);
        assert_eq!(read_row([2, 0, 0], 0, 0), [6.0, 0.0, 0.0, 0.0, 0.0]);
        for outside in [[-9, 0, 0], [3, 0, 0], [0, -1, 0], [0, 0, 2]] {
            assert_eq!(read_row(outside, 0, 0), [0.0; 5]);
        }
    }
}
