//! Regions of a map, and their band-pass filtering.

use crate::geometry::{Bounds, GridShape, Point, Pose, Vector, Volume};
use crate::map::{GRID_SPACING_ANGSTROM, Grid};
use crate::nn::Input;
use crate::numeric::fft::{Complex32, Spectrum};
use crate::numeric::interpolate::{sample_trilinear, splat_trilinear};

/// The coarse and the fine resolution limit of a band-pass filter, in Å.
pub(super) type Band = [f32; 2];

/// A band with a wide capture radius, and one that determines the final pose and the score.
pub(super) const FIT_BANDS: [Band; 2] = [[30.0, 10.0], [12.0, 4.5]];
const GAIN_TABLE_LENGTH: usize = 4096;

/// A map at 2 Å spacing, whose solvent level is zero.
#[derive(Clone, Copy)]
pub struct DensityMap<'a> {
    /// The density.
    pub grid: &'a Grid,
    /// The transform from positions on `grid` to the map frame, in which all poses are given.
    pub grid_to_map: Pose,
}

impl DensityMap<'_> {
    /// Returns the position of `point` in voxels of the grid.
    pub(super) fn to_voxels(self, point: &Point) -> Point {
        ((self.grid_to_map.inverse_transform_point(point) - self.grid.origin) / GRID_SPACING_ANGSTROM).into()
    }

    /// Returns the value of the voxel at `index`, which is zero outside the grid.
    pub(super) fn get_value(&self, index: [isize; 3]) -> f32 {
        let volume = &self.grid.volume;
        let is_inside = (0..3).all(|axis| (index[axis] as usize) < volume.size[axis]);
        if is_inside { volume.get_value(index.map(|i| i as usize)) } else { 0.0 }
    }

    /// Returns the mean of the density that is interpolated at `points`, which are in the map frame.
    pub(super) fn compute_mean_density(&self, points: impl ExactSizeIterator<Item = Point>) -> f32 {
        let count = points.len() as f32;
        let sample = |point| sample_trilinear(&self.grid.volume, self.to_voxels(&point).cast::<f32>().into()) / count;
        points.map(sample).sum()
    }

    /// Copies a box that contains `bounds`, which are in voxels. Values are scaled to a maximum magnitude of 1.
    pub(super) fn extract_region(&self, bounds: Bounds) -> Region {
        let start: [isize; 3] = bounds.min.map(|value| value.floor() as isize).into();
        let size = compute_fft_shape(bounds.max - bounds.min);
        let mut volume = Input { start, size, ..Input::from_volume(&self.grid.volume) }.to_volume();
        let peak = volume.data.iter().fold(f32::MIN_POSITIVE, |peak, value| peak.max(value.abs()));
        volume.data.iter_mut().for_each(|value| *value /= peak);
        let origin = self.grid.origin + Vector::from(start.map(|index| index as f64 * GRID_SPACING_ANGSTROM));
        Region { volume, to_map: self.grid_to_map * Pose::from(origin) }
    }
}

/// Returns the smallest shape that spans `extent` voxels and whose lengths have no prime factor above 5.
pub(super) fn compute_fft_shape(extent: Vector) -> GridShape {
    let is_smooth = |length: &usize| (1usize << 14).saturating_mul(729 * 625).is_multiple_of(*length);
    extent.map(|length| (length.ceil() as usize + 1..).find(is_smooth).expect("the range is unbounded")).into()
}

/// A box of density at 2 Å spacing.
pub(super) struct Region {
    pub volume: Volume,
    /// The transform from Å relative to the first voxel to the map frame.
    pub to_map: Pose,
}

impl Region {
    /// Returns the density of `atoms`, each of weight 1, with `margin` Å of solvent around them.
    pub fn from_atoms(atoms: &[Point], margin: f64) -> Region {
        let bounds = Bounds::from_points(atoms.iter().copied()).expect("a body has atoms").expand_by(margin);
        let mut volume = Volume::zeros(compute_fft_shape((bounds.max - bounds.min) / GRID_SPACING_ANGSTROM));
        for atom in atoms {
            splat_trilinear(&mut volume, ((atom - bounds.min) / GRID_SPACING_ANGSTROM).into(), 1.0);
        }
        Region { volume, to_map: Pose::from(bounds.min) }
    }

    /// Returns the position of `point`, which is in the map frame, in voxels of the region.
    pub fn to_voxels(&self, point: &Point) -> Point {
        self.to_map.inverse_transform_point(point) / GRID_SPACING_ANGSTROM
    }

    /// Interpolates the density at `position`, in voxels.
    pub fn sample(&self, position: Point) -> f32 {
        sample_trilinear(&self.volume, position.cast::<f32>().into())
    }

    /// Returns a filtered copy for each of `bands`.
    pub fn filter_bands(&self, bands: [Band; 2]) -> [Region; 2] {
        let compute_gain = |[coarse_limit, fine_limit]: Band, frequency: f32| {
            let frequency = frequency / GRID_SPACING_ANGSTROM as f32;
            let high_pass = 1.0 - (-(frequency * coarse_limit).powi(2)).exp();
            high_pass / (1.0 + (12.0 * (frequency * fine_limit - 1.0)).min(60.0).exp())
        };
        let volumes = apply_radial_filters(&self.volume, |frequency| bands.map(|band| compute_gain(band, frequency)));
        volumes.map(|volume| Region { volume, to_map: self.to_map })
    }
}

/// Applies two isotropic filters. `compute_gains` takes a frequency in cycles per voxel.
pub(super) fn apply_radial_filters(volume: &Volume, compute_gains: impl Fn(f32) -> [f32; 2]) -> [Volume; 2] {
    // Both results are real, so they share one inverse transform as its real and imaginary parts.
    let gains: Vec<Complex32> = (0..GAIN_TABLE_LENGTH)
        .map(|index| compute_gains(index as f32 / GAIN_TABLE_LENGTH as f32))
        .map(|[first, second]| Complex32::new(first, second) / volume.data.len() as f32)
        .collect();
    let mut spectrum = Spectrum::compute(volume.data.iter().map(Complex32::from).collect(), volume.size, 0.5);
    let [xs, ys, zs] = [0, 1, 2].map(|axis| spectrum.list_frequencies(axis));
    for (row_index, row) in spectrum.coefficients.chunks_exact_mut(xs.len()).enumerate() {
        let squared_offset = ys[row_index % ys.len()].powi(2) + zs[row_index / ys.len()].powi(2);
        for (coefficient, x) in row.iter_mut().zip(&xs) {
            *coefficient *= gains[((squared_offset + x * x).sqrt() * GAIN_TABLE_LENGTH as f32) as usize];
        }
    }
    let values = spectrum.invert();
    [values.iter().map(|value| value.re).collect(), values.iter().map(|value| value.im).collect()]
        .map(|data| Volume { size: volume.size, data })
}

/// Calls `visit` with the array offset of each voxel within `radius` voxels of `centre`.
pub(super) fn for_each_voxel_near(size: GridShape, centre: Point, radius: f64, mut visit: impl FnMut(usize)) {
    let [xs, ys, zs] = [0, 1, 2]
        .map(|axis| (centre[axis] - radius).ceil() as usize..((centre[axis] + radius + 1.0) as usize).min(size[axis]));
    for z in zs {
        for y in ys.clone() {
            let squared_offset = (z as f64 - centre.z).powi(2) + (y as f64 - centre.y).powi(2);
            let columns = xs.clone().filter(|&x| squared_offset + (x as f64 - centre.x).powi(2) <= radius * radius);
            columns.for_each(|x| visit(x + size[0] * (y + size[1] * z)));
        }
    }
}
