//! The smooth envelope of a scene's molecules, for masks, micelles and negative stain.

use super::fragment::{Assembly, Fragment};
use super::frame::Frame;
use super::molecule::BEAD_STRIDE;
use crate::geometry::{Volume, compute_offset};
use crate::numeric::interpolate::splat_trilinear;

/// The number of heavy atoms in a voxel inside a protein.
pub const ATOMS_PER_VOXEL: f32 = 0.45;

/// The atom density on a coarse grid, which is about 1 inside a protein.
pub struct Envelope {
    /// Starts one cell before the frame, to include the atoms just outside it.
    coarse: Volume,
    /// For each voxel along x, its coarse index and its interpolation fraction.
    x_positions: Vec<(usize, f32)>,
    /// The number of voxels between coarse grid points.
    stride: usize,
}

impl Envelope {
    /// Computes the envelope of `scene` from its beads, regardless of occupancy.
    pub fn from_beads(scene: &Assembly, frame: &Frame, stride: usize) -> Envelope {
        Envelope::accumulate(scene, frame, stride, BEAD_STRIDE, |fragment| fragment.population)
    }

    /// Computes the volume from which `scene` excludes stain. It is flat wherever the atom density exceeds
    /// `saturation`, with the height of the local occupancy.
    pub fn from_stain_exclusion(scene: &Assembly, frame: &Frame, stride: usize, saturation: f32) -> Envelope {
        let mut envelope = Envelope::accumulate(scene, frame, stride, 2, |fragment| fragment.population);
        let weighted = Envelope::accumulate(scene, frame, stride, 2, |f| f.population * f.disorder.occupancy);
        for (value, weighted) in envelope.coarse.data.iter_mut().zip(weighted.coarse.data) {
            *value = weighted / value.max(saturation);
        }
        envelope
    }

    fn accumulate(
        scene: &Assembly,
        frame: &Frame,
        stride: usize,
        atom_stride: usize,
        get_weight: impl Fn(&Fragment) -> f32,
    ) -> Envelope {
        let mut coarse = Volume::zeros(frame.shape.map(|length| length / stride + 4));
        for fragment in scene.fragments.iter().filter(|fragment| fragment.population > 0.0) {
            let to_voxels = frame.compose(&fragment.pose);
            let weight = get_weight(fragment) * atom_stride as f32 / (ATOMS_PER_VOXEL * stride.pow(3) as f32);
            for atom in fragment.atoms.iter().step_by(atom_stride) {
                let position = to_voxels(&atom.position) * (stride as f32).recip();
                splat_trilinear(&mut coarse, position.add_scalar(1.0).cast().into(), weight);
            }
        }
        Envelope { coarse, x_positions: (0..frame.shape[0]).map(|x| locate(x, stride)).collect(), stride }
    }

    /// Interpolates the envelope along the voxel row at `y` and `z`. `buffer` is scratch space.
    pub fn interpolate_row(&self, y: usize, z: usize, buffer: &mut Vec<f32>) -> impl Iterator<Item = f32> {
        let [(y, y_fraction), (z, z_fraction)] = [y, z].map(|index| locate(index, self.stride));
        let lerp = |low: f32, high: f32, fraction: f32| low + (high - low) * fraction;
        let [a, b, c, d] = [[y, z], [y + 1, z], [y, z + 1], [y + 1, z + 1]]
            .map(|[y, z]| &self.coarse.data[compute_offset(self.coarse.size, [0, y, z])..][..self.coarse.size[0]]);
        buffer.clear();
        buffer
            .extend((0..a.len()).map(|x| lerp(lerp(a[x], b[x], y_fraction), lerp(c[x], d[x], y_fraction), z_fraction)));
        self.x_positions.iter().map(move |&(x, fraction)| lerp(buffer[x], buffer[x + 1], fraction))
    }
}

/// Returns the coarse index at or before voxel `index`, and the fraction of a cell beyond it.
fn locate(index: usize, stride: usize) -> (usize, f32) {
    (index / stride + 1, (index % stride) as f32 / stride as f32)
}
