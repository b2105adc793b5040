//! The loss of the compact network: the focal loss of CenterNet (Zhou et al. 2019) on the occupancy, Euclidean
//! distances on the pose near each antibody, and cross-entropies on the class and on the contents of cells.

use super::gradient::{OutputGradient, build_focal_loss, dot, subtract};
use super::terms::LossTerms;
use crate::detect::{CELL_CENTRE_OFFSET_ANGSTROM, CELL_LENGTH_ANGSTROM, CELL_LENGTH_VOXELS};
use crate::geometry::{GridShape, Kind, Vector, iter_indices};
use crate::train::samples::{Label, Sample};

/// The standard deviation of the Gaussian occupancy target.
const PEAK_SIGMA_ANGSTROM: f64 = 5.0;
/// Cells within this distance of an antibody have pose terms.
const POSE_RADIUS_ANGSTROM: f64 = 14.0;
/// The standard deviation of the Gaussian weight of the pose terms.
const POSE_SIGMA_ANGSTROM: f64 = 8.0;
/// The weight of each cell and channel. A mean over cells would make the weight depend on the crop size.
const CONTENTS_WEIGHT: f64 = 0.004;

/// The first channel of each quantity in the output of the compact network.
pub struct CompactChannels;

impl CompactChannels {
    pub const OCCUPANCY: usize = 0;
    pub const OFFSET: usize = 1;
    pub const Z_AXIS: usize = 4;
    pub const X_AXIS: usize = 7;
    /// The six components of the traceless tensor `x·xᵀ − I/3`, which does not depend on the sign of x.
    pub const X_TENSOR: usize = 10;
    pub const CLASS: usize = 16;
    pub const CONTENTS: usize = 17;
}

/// The divisors of the terms of a batch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Normalizers {
    peak_count: f64,
    pose_weight: f64,
    sample_count: f64,
}

impl Normalizers {
    pub fn from_batch(batch: &[Sample]) -> Normalizers {
        let (mut peak_count, mut pose_weight) = (0.0_f64, 0.0_f64);
        for target in
            batch.iter().flat_map(|sample| compute_targets(sample, sample.input.size.map(|n| n / CELL_LENGTH_VOXELS)))
        {
            peak_count += f64::from(target.occupancy == 1.0);
            pose_weight += target.pose.map_or(0.0, |pose| pose.weight);
        }
        Normalizers {
            peak_count: peak_count.max(1.0),
            pose_weight: pose_weight.max(1.0),
            sample_count: batch.len() as f64,
        }
    }
}

struct CellTarget<'a> {
    /// Exactly 1 in the cell nearest to an antibody.
    occupancy: f64,
    pose: Option<PoseTarget<'a>>,
}

/// The antibody nearest to a cell.
struct PoseTarget<'a> {
    label: &'a Label,
    /// From the cell's centre to the antibody, in cells.
    offset: Vector,
    weight: f64,
}

/// Returns the target of each cell, in memory order.
fn compute_targets(sample: &Sample, cell_shape: GridShape) -> impl Iterator<Item = CellTarget<'_>> {
    let to_cells = |label: &Label| {
        (label.pose.translation.vector - Vector::repeat(CELL_CENTRE_OFFSET_ANGSTROM)) / CELL_LENGTH_ANGSTROM
    };
    let centres: Vec<(Vector, Vector)> =
        sample.antibodies.iter().map(to_cells).map(|centre| (centre, centre.map(f64::round))).collect();
    let gaussian =
        |squared_distance: f64, sigma: f64| (-0.5 * squared_distance * (CELL_LENGTH_ANGSTROM / sigma).powi(2)).exp();
    iter_indices(cell_shape).map(move |cell| {
        let cell = Vector::from(cell.map(|i| i as f64));
        let compute_excess = |(centre, nearest_cell): &(Vector, Vector)| {
            (centre - cell).norm_squared() - (centre - nearest_cell).norm_squared()
        };
        let min_excess = centres.iter().map(compute_excess).fold(f64::INFINITY, f64::min);
        let offsets = sample.antibodies.iter().zip(&centres).map(|(label, (centre, _))| (label, centre - cell));
        let nearest = offsets.min_by(|a, b| a.1.norm_squared().total_cmp(&b.1.norm_squared()));
        let pose = nearest.filter(|(_, offset)| offset.norm() * CELL_LENGTH_ANGSTROM < POSE_RADIUS_ANGSTROM).map(
            |(label, offset)| PoseTarget {
                label,
                offset,
                weight: gaussian(offset.norm_squared(), POSE_SIGMA_ANGSTROM),
            },
        );
        CellTarget { occupancy: gaussian(min_excess.max(0.0), PEAK_SIGMA_ANGSTROM), pose }
    })
}

/// Returns the Euclidean distance to `target`, smoothed so that it is differentiable at zero.
fn build_distance_loss<const N: usize>(target: [f64; N]) -> impl Fn([f64; N]) -> (f64, [f64; N]) {
    move |values| {
        let error = subtract(values, target);
        let length = (dot(error, error) + 1e-6).sqrt();
        (length, error.map(|component| component / length))
    }
}

pub(super) fn compute_sample_loss(
    normalizers: &Normalizers,
    sample: &Sample,
    gradient: &mut OutputGradient,
) -> LossTerms {
    type Channels = CompactChannels;
    let mut terms = LossTerms::default();
    for (cell, CellTarget { occupancy, pose }) in compute_targets(sample, gradient.output.size).enumerate() {
        let loss = build_focal_loss(2, f64::from(occupancy == 1.0), (1.0 - occupancy).powi(4));
        terms.occupancy += gradient.add_term(cell, Channels::OCCUPANCY, 1.0 / normalizers.peak_count, loss);
        if let Some(PoseTarget { label, offset, weight }) = pose {
            let (weight, is_vhh) = (weight / normalizers.pose_weight, f64::from(label.kind == Kind::Vhh));
            let (z_axis, x_axis) = (label.pose * Vector::z(), label.pose * Vector::x());
            let x_tensor = [(0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2)]
                .map(|(i, j)| x_axis[i] * x_axis[j] - f64::from(i == j) / 3.0);
            terms.offset += gradient.add_term(cell, Channels::OFFSET, weight, build_distance_loss(offset.into()));
            terms.direction +=
                gradient.add_term(cell, Channels::Z_AXIS, 2.0 * weight, build_distance_loss(z_axis.into()));
            terms.twist += gradient.add_term(cell, Channels::X_AXIS, 1.5 * weight, build_distance_loss(x_axis.into()));
            terms.twist += gradient.add_term(cell, Channels::X_TENSOR, 2.0 * weight, build_distance_loss(x_tensor));
            terms.kind += gradient.add_term(cell, Channels::CLASS, weight, build_focal_loss(0, is_vhh, 1.0 - is_vhh));
        }
        for (channel, grid) in sample.contents.iter().flatten().enumerate() {
            let (fraction, weight) = (f64::from(grid.data[cell]), CONTENTS_WEIGHT / normalizers.sample_count);
            let loss = build_focal_loss(0, fraction, 1.0 - fraction);
            terms.contents += gradient.add_term(cell, Channels::CONTENTS + channel, weight, loss);
        }
    }
    terms
}
