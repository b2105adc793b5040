//! MRC output.

use std::io::Write;

use super::grid::{GRID_SPACING_ANGSTROM, Grid};
use super::header::{HEADER_BYTES, ROTATION_LABEL};
use crate::geometry::{GridShape, Point, Rotation, Volume};

/// The position of a volume in the map frame.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Placement {
    /// The position of voxel 0, in Å.
    pub origin: Point,
    /// The voxel size along each axis, in Å.
    pub voxel_size: [f64; 3],
    /// The rotation of the box about `origin`.
    pub rotation: Rotation,
}

impl Placement {
    /// Creates an axis-aligned placement with cubic voxels of `voxel_size` Å.
    pub fn from_cubic_voxels(origin: Point, voxel_size: f64) -> Placement {
        Placement { origin, voxel_size: [voxel_size; 3], rotation: Rotation::identity() }
    }
}

impl Grid {
    /// Returns the origin and voxel size of the grid.
    pub fn get_placement(&self) -> Placement {
        Placement::from_cubic_voxels(self.origin, GRID_SPACING_ANGSTROM)
    }
}

/// Writes `volume` as little-endian floats. Use the suffix `.mrc`: with `.map`, readers ignore the origin.
pub fn write_mrc(output: impl Write, volume: &Volume, placement: &Placement) -> std::io::Result<()> {
    let mut header = create_header(volume.size, placement);
    let compute_mean = |term: &dyn Fn(f64) -> f64| {
        volume.data.iter().map(|&value| term(value.into())).sum::<f64>() / volume.data.len() as f64
    };
    let mean = compute_mean(&|value| value);
    header.dmin = volume.data.iter().copied().fold(f32::INFINITY, f32::min);
    header.dmax = volume.data.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    header.dmean = mean as f32;
    header.rms = compute_mean(&|value| (value - mean).powi(2)).sqrt() as f32;
    write_header_and_values(output, &header, &volume.data)
}

/// Like [`write_mrc`], but omits the header's statistics, which take four passes over `values`.
pub(crate) fn write_mrc_without_statistics(
    output: impl Write,
    size: GridShape,
    values: &[f32],
    placement: &Placement,
) -> std::io::Result<()> {
    write_header_and_values(output, &create_header(size, placement), values)
}

fn create_header(size: GridShape, placement: &Placement) -> mrc::Header {
    let mut header = mrc::Header::new();
    [header.nx, header.ny, header.nz] = size.map(|n| n as i32);
    [header.mx, header.my, header.mz] = size.map(|n| n as i32);
    [header.xlen, header.ylen, header.zlen] = [0, 1, 2].map(|a| (size[a] as f64 * placement.voxel_size[a]) as f32);
    (header.mode, header.ispg) = (2, 1);
    header.origin = placement.origin.coords.cast().into();
    if let Some((axis, angle)) = placement.rotation.axis_angle() {
        let degrees = angle.to_degrees();
        header.add_label(&format!("{ROTATION_LABEL} {:.8} {:.8} {:.8} {degrees:.8}", axis.x, axis.y, axis.z));
    }
    header
}

fn write_header_and_values(mut output: impl Write, header: &mrc::Header, values: &[f32]) -> std::io::Result<()> {
    let mut bytes = [0; HEADER_BYTES];
    header.encode_to_bytes(&mut bytes);
    output.write_all(&bytes)?;
    for chunk in values.chunks(1 << 20) {
        output.write_all(chunk.iter().map(|value| value.to_le_bytes()).collect::<Vec<_>>().as_flattened())?;
    }
    Ok(())
}
