//! Parsing and validation of the MRC header. Voxel positions follow ChimeraX.

use std::ops::Range;

use nalgebra::Unit;

use super::error::{MAX_VOXEL_SIZE_ANGSTROM, MIN_VOXEL_SIZE_ANGSTROM, UnsupportedMap, VoxelSizeTooSmall};
use super::format::MapFormat;
use super::grid::GRID_SPACING_ANGSTROM;
use super::options::{ExtendedHeader, MapOptions};
use super::section::{ByteOrder, Encoding, VoxelType};
use super::taps::{ResamplingKernel, Taps};
use crate::error::{Error, LimitExceeded, Mismatch, Result, bail, ensure, format_error};
use crate::geometry::{Bounds, GridShape, Point, Pose, Rotation, Vector, iter_indices};

pub(super) const HEADER_BYTES: usize = 1024;
pub(super) const ROTATION_LABEL: &str = "Chimera rotation:";
/// The largest number of voxels along one axis.
const MAX_EDGE_LENGTH: usize = 4096;
/// No detector or tomogram has this many voxels along an axis, so such a header is corrupt.
const CORRUPT_EDGE_LENGTH: i32 = 32_768;
/// The resampled grid has at most the cube of this number of voxels.
const MAX_GRID_EDGE_LENGTH: usize = 2048;
const MAX_EXTENDED_HEADER_BYTES: u64 = 256 << 20;
/// The largest displacement of a box corner that treating the cell as orthogonal may cause.
const SKEW_TOLERANCE_ANGSTROM: f64 = 0.25;
const IMOD_STAMP: i32 = 1_146_047_817;

/// The geometry of a map, in x, y, z order regardless of the file's axis order.
#[derive(Clone, Debug, PartialEq)]
pub struct MapHeader {
    /// The number of voxels along each axis, before cropping.
    pub size: GridShape,
    /// The voxel size along each axis, in Å.
    pub voxel_size: [f64; 3],
    /// The position of voxel 0, in Å.
    pub origin: Point,
    /// The rotation of the box about `origin`. It is the identity unless the file has a Chimera rotation label.
    pub rotation: Rotation,
    /// Whether the voxel size is the file's own and exactly 1 Å, which many programs write when they do not know it.
    pub has_default_voxel_size: bool,
    /// Whether `origin` is a multiple of the voxel size, because the start indices give it.
    has_origin_in_voxels: bool,
    /// The spatial axes of the file's columns, rows and sections.
    pub(super) axes: [usize; 3],
    /// The voxel indices inside the crop.
    pub(super) crop_ranges: [Range<usize>; 3],
    pub(super) encoding: Encoding,
    pub(super) extended_header_bytes: u64,
    pub(super) kernels: &'static [ResamplingKernel],
    /// Whether the header fits both a volume and an image stack, so that only the voxels can distinguish them.
    pub(super) is_possible_stack: bool,
}

impl MapHeader {
    pub(super) fn parse(bytes: &[u8; HEADER_BYTES], format: MapFormat, options: &MapOptions) -> Result<MapHeader> {
        let (raw, byte_order) = decode_raw_header(bytes);
        let dimensions = [raw.nx, raw.ny, raw.nz];
        if dimensions.iter().any(|&n| n <= 0 || n >= 1 << 24) {
            return Err(describe_unknown_format(bytes));
        }
        // Space group 0 means an image stack, but Chimera, RELION and cryoSPARC also write it for volumes.
        let has_square_images = raw.ispg == 0 && raw.nx == raw.ny;
        let is_long_stack =
            has_square_images && raw.nx as usize <= MAX_EDGE_LENGTH && raw.nz as usize > MAX_EDGE_LENGTH;
        let [columns, rows, sections] = dimensions;
        let size_message = || {
            format!(
                "the header declares {columns} × {rows} × {sections} voxels; the limit is {MAX_EDGE_LENGTH} per axis"
            )
        };
        let is_plausible = is_long_stack || dimensions.iter().all(|&n| n < CORRUPT_EDGE_LENGTH);
        ensure!(is_plausible, InvalidMap, "{}; the file is probably corrupt", size_message());
        let extended_header_bytes = get_extended_header_bytes(&raw, options.extended_header)?;
        let encoding = Encoding { voxel_type: get_voxel_type(&raw, format, byte_order)?, byte_order };
        check_single_volume(&raw, is_long_stack)?;

        let raw_axes = [raw.mapc, raw.mapr, raw.maps];
        let is_permutation = (1..=3).all(|axis| raw_axes.contains(&axis));
        let axes = if is_permutation { raw_axes.map(|axis| axis as usize - 1) } else { [0, 1, 2] };
        let size = reorder_to_xyz(axes, dimensions).map(|n| n as usize);
        let voxel_size = get_voxel_size(&raw, options.voxel_size)?;
        ensure!(size.iter().all(|&n| n <= MAX_EDGE_LENGTH), InvalidMap, "{}; crop or bin the map", size_message());
        check_angles(&raw, (0..3).map(|axis| size[axis] as f64 * voxel_size[axis]).fold(0.0, f64::max))?;

        let has_cubic_voxels = voxel_size.iter().all(|edge| (edge / voxel_size[0] - 1.0).abs() < 0.01);
        let explicit_origin = get_explicit_origin(&raw, format, voxel_size);
        let mut header = MapHeader {
            size,
            voxel_size,
            origin: explicit_origin.unwrap_or_else(|| compute_origin_from_starts(&raw, axes, voxel_size)),
            has_default_voxel_size: options.voxel_size.is_none()
                && voxel_size.iter().all(|edge| (edge - 1.0).abs() < 1e-5),
            has_origin_in_voxels: explicit_origin.is_none(),
            rotation: parse_rotation_label(&raw),
            axes,
            crop_ranges: size.map(|n| 0..n),
            encoding,
            extended_header_bytes,
            kernels: ResamplingKernel::for_grids(options.grids),
            is_possible_stack: has_square_images && (has_cubic_voxels || raw.nz != raw.nx) && options.crop.is_none(),
        };
        if let Some(bounds) = options.crop {
            header.apply_crop(bounds)?;
        }
        let [x, y, z] = header.get_grid_size();
        ensure!(
            x * y * z <= MAX_GRID_EDGE_LENGTH.pow(3),
            InvalidMap,
            "the 2 Å grid has {x} × {y} × {z} voxels; the limit is {MAX_GRID_EDGE_LENGTH}³, so crop the map"
        );
        Ok(header)
    }

    fn apply_crop(&mut self, bounds: Bounds) -> Result<()> {
        let corners = iter_indices([2; 3]).map(|corner| Vector::from_fn(|a, _| [bounds.min, bounds.max][corner[a]][a]));
        let grid_corners =
            corners.map(|corner| self.get_grid_to_map_transform().inverse_transform_point(&corner.into()));
        let Bounds { min, max } = Bounds::from_points(grid_corners).expect("a box has corners");
        for axis in 0..3 {
            let to_index = |position: f64| (position - self.origin[axis]) / self.voxel_size[axis];
            let end = ((to_index(max[axis]).floor() + 1.0) as usize).min(self.size[axis]);
            self.crop_ranges[axis] = to_index(min[axis]).ceil() as usize..end;
        }
        ensure!(
            self.crop_ranges.iter().all(|range| range.len() > 1),
            InvalidMap,
            "the structure lies outside the map, so the crop is empty; check that the structure belongs to this map"
        );
        Ok(())
    }

    /// Returns the header that the file has if it is read with a voxel size of `voxel_size` Å.
    pub(crate) fn with_voxel_size(&self, voxel_size: f64) -> MapHeader {
        let scale = if self.has_origin_in_voxels { voxel_size / self.voxel_size[0] } else { 1.0 };
        MapHeader {
            voxel_size: [voxel_size; 3],
            origin: self.origin * scale,
            has_default_voxel_size: false,
            ..self.clone()
        }
    }

    /// Returns the transform from positions on the resampled grids to the map frame.
    pub fn get_grid_to_map_transform(&self) -> Pose {
        Pose::rotation_wrt_point(self.rotation, self.origin)
    }

    /// Returns the distance in voxels of the Lanczos grid over which resampling spreads a value.
    pub(crate) fn get_kernel_radius(&self) -> usize {
        let voxel_size = self.voxel_size.into_iter().fold(0.0, f64::max);
        (ResamplingKernel::Lanczos.get_radius(voxel_size) * voxel_size / GRID_SPACING_ANGSTROM).ceil() as usize + 1
    }

    /// Returns the size of the Lanczos grid. The trilinear grid is at most two voxels longer on each axis.
    pub fn get_grid_size(&self) -> GridShape {
        [0, 1, 2].map(|a| ResamplingKernel::Lanczos.count_output_points(self.crop_ranges[a].len(), self.voxel_size[a]))
    }

    pub(super) fn get_grid_origin(&self) -> Point {
        self.origin + Vector::from_fn(|axis, _| self.crop_ranges[axis].start as f64 * self.voxel_size[axis])
    }

    /// Returns the numbers of columns, rows and sections.
    pub(super) fn get_file_dimensions(&self) -> [usize; 3] {
        self.axes.map(|axis| self.size[axis])
    }

    /// Returns the crop ranges of columns, rows and sections.
    pub(super) fn get_file_crop_ranges(&self) -> [Range<usize>; 3] {
        self.axes.map(|axis| self.crop_ranges[axis].clone())
    }

    pub(super) fn get_section_bytes(&self) -> u64 {
        let [columns, rows, _] = self.get_file_dimensions();
        (columns * rows * self.encoding.voxel_type.get_byte_count()) as u64
    }

    /// Returns the largest number of sections that `thread_count` threads resample as one batch.
    pub(super) fn get_batch_size(&self, thread_count: usize) -> usize {
        let [columns, rows, sections] = self.get_file_dimensions();
        let area = columns * rows;
        ((thread_count << 18) / area).max(8).max(2 * thread_count).min((16 << 20) / area).clamp(1, sections)
    }

    /// Returns the filter taps for columns, rows and sections.
    pub(super) fn compute_taps(&self, kernel: ResamplingKernel) -> [Taps; 3] {
        self.axes.map(|axis| Taps::new(kernel, self.crop_ranges[axis].len(), self.voxel_size[axis]))
    }
}

/// Returns an upper bound on the bytes that follow a header for which [`MapHeader::parse`] gave a skip reason.
pub(super) fn get_max_body_bytes(bytes: &[u8; HEADER_BYTES]) -> u64 {
    /// A complex value of mode 4 is the largest.
    const MAX_BYTES_PER_VOXEL: u64 = 8;
    let (raw, _) = decode_raw_header(bytes);
    let voxel_count: u64 = [raw.nx, raw.ny, raw.nz].into_iter().map(|n| n as u64).product();
    raw.nsymbt as u64 + MAX_BYTES_PER_VOXEL * voxel_count
}

/// Machine stamps are often wrong, so the column count determines the byte order.
fn decode_raw_header(bytes: &[u8; HEADER_BYTES]) -> (mrc::Header, ByteOrder) {
    let columns = i32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
    let (byte_order, stamp) =
        if (1..65_536).contains(&columns) { (ByteOrder::Little, 0x44) } else { (ByteOrder::Big, 0x11) };
    let mut stamped = *bytes;
    stamped[212..216].copy_from_slice(&[stamp, stamp, 0, 0]);
    (mrc::Header::decode_from_bytes(&stamped), byte_order)
}

/// Returns an error that names the probable format of a file that starts with `bytes` and is not a map.
pub(super) fn describe_unknown_format(bytes: &[u8]) -> Error {
    let text = String::from_utf8_lossy(bytes);
    let text = text.trim_start_matches('\u{feff}').trim_start();
    let description = match bytes {
        [0x1f, 0x8b, ..] => "the file is compressed twice; decompress it once",
        [b'P', b'K', 3, 4, ..] | [0xfd, b'7', b'z', ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            "it is a zip, xz or zstd file; decompress it, or use gzip or bzip2"
        }
        _ if text.starts_with('<') => "it is an HTML or XML page, probably a server's error message; fetch it again",
        _ if !bytes.contains(&0) => "it is a text file",
        _ if bytes.len() < HEADER_BYTES => "the file is truncated within the 1024-byte header; fetch it again",
        _ => "the header is corrupt, or in another format",
    };
    format_error!(InvalidMap, "not an MRC or CCP4 map: {description}")
}

fn get_extended_header_bytes(raw: &mrc::Header, presence: ExtendedHeader) -> Result<u64> {
    let subject = "the size of the extended header in bytes";
    ensure!(raw.nsymbt >= 0, InvalidMap, Mismatch::new(subject, "0 or more", raw.nsymbt));
    let (actual, limit) = (raw.nsymbt as u64, MAX_EXTENDED_HEADER_BYTES);
    ensure!(actual <= limit, InvalidMap, LimitExceeded { subject, limit, actual });
    Ok(if presence == ExtendedHeader::Absent { 0 } else { actual })
}

fn get_voxel_type(raw: &mrc::Header, format: MapFormat, byte_order: ByteOrder) -> Result<VoxelType> {
    // `extra` starts at byte 96 of the header.
    let read_word = |offset: usize| {
        i32::from_le_bytes(byte_order.to_little_endian(std::array::from_fn(|i| raw.extra[offset - 96 + i])))
    };
    let imod_signed = (read_word(152) == IMOD_STAMP).then(|| read_word(156) & 1 == 1);
    // Before MRC2014, only the statistics show that integers are unsigned.
    let has_unsigned_range = |signed_max: f32| {
        (0.0..raw.dmax).contains(&raw.dmin) && raw.dmax > signed_max && raw.dmax <= 2.0 * signed_max + 1.0
    };
    Ok(match raw.mode {
        0 if format != MapFormat::Rec && imod_signed != Some(true) && has_unsigned_range(i8::MAX.into()) => {
            VoxelType::U8
        }
        1 if has_unsigned_range(i16::MAX.into()) => VoxelType::U16,
        0 => match (format, imod_signed) {
            (MapFormat::Ccp4, _) | (MapFormat::Rec, Some(true)) => VoxelType::I8,
            (MapFormat::Rec, _) => VoxelType::InvertedU8,
            (MapFormat::Mrc, None | Some(true)) if raw.map == *b"MAP " => VoxelType::I8,
            (MapFormat::Mrc, _) => VoxelType::U8,
        },
        1 => VoxelType::I16,
        2 => VoxelType::F32,
        6 => VoxelType::U16,
        12 => VoxelType::F16,
        3 | 4 | 16 | 101 => return Err(UnsupportedMap::NotDensity(raw.mode).into()),
        mode => bail!(InvalidMap, "corrupt header: unknown mode {mode}, expected 0, 1, 2, 6 or 12"),
    })
}

fn check_single_volume(raw: &mrc::Header, is_long_stack: bool) -> Result<(), UnsupportedMap> {
    // MZ is the number of sections per image or volume. Some writers set MX, MY and MZ to 1 for a volume.
    if [raw.nx, raw.ny, raw.nz].contains(&1) || is_long_stack || (raw.ispg == 0 && raw.mz == 1 && raw.mx > 1) {
        Err(UnsupportedMap::Image)
    } else if (401..=630).contains(&raw.ispg) && (1..raw.nz).contains(&raw.mz) {
        Err(UnsupportedMap::VolumeStack)
    } else {
        Ok(())
    }
}

/// Reorders `values` from columns, rows and sections to x, y and z.
fn reorder_to_xyz(axes: [usize; 3], values: [i32; 3]) -> [i32; 3] {
    let mut reordered = [0; 3];
    for (axis, value) in axes.into_iter().zip(values) {
        reordered[axis] = value;
    }
    reordered
}

fn get_voxel_size(raw: &mrc::Header, size_override: Option<f64>) -> Result<[f64; 3]> {
    let (cell, sampling) = (raw.cell_lengths(), raw.sampling());
    let from_header = |a: usize| if sampling[a] > 0 { f64::from(cell[a]) / f64::from(sampling[a]) } else { 0.0 };
    let edges = [0, 1, 2].map(|axis| size_override.unwrap_or_else(|| from_header(axis)));
    if let Some(&actual) = edges.iter().find(|edge| !(edge.is_finite() && **edge >= MIN_VOXEL_SIZE_ANGSTROM)) {
        bail!(InvalidMap, VoxelSizeTooSmall { actual });
    }
    let max_edge = edges.into_iter().fold(0.0, f64::max);
    // The tolerance covers a cell length that was rounded to f32.
    if max_edge > MAX_VOXEL_SIZE_ANGSTROM + 1e-4 {
        return Err(UnsupportedMap::CoarseVoxels(max_edge).into());
    }
    Ok(edges)
}

/// Geometrically impossible angles are treated as right angles, as in ChimeraX. `max_box_edge` is in Å.
fn check_angles(raw: &mrc::Header, max_box_edge: f64) -> Result<(), UnsupportedMap> {
    let angles = raw.cell_angles().map(f64::from);
    let sum: f64 = angles.iter().sum();
    let is_possible = sum < 360.0 && angles.iter().all(|&angle| angle > 0.0 && angle < sum - angle);
    let is_skewed = angles.iter().any(|angle| angle.to_radians().cos().abs() * max_box_edge > SKEW_TOLERANCE_ANGSTROM);
    if is_possible && is_skewed { Err(UnsupportedMap::SkewedCell(angles)) } else { Ok(()) }
}

fn get_explicit_origin(raw: &mrc::Header, format: MapFormat, voxel_size: [f64; 3]) -> Option<Point> {
    let origin = raw.origin.map(f64::from);
    let is_valid = (0..3).all(|a| origin[a].is_finite() && origin[a] + voxel_size[a] != origin[a]);
    (format != MapFormat::Ccp4 && raw.map == *b"MAP " && is_valid && origin != [0.0; 3]).then(|| origin.into())
}

fn compute_origin_from_starts(raw: &mrc::Header, axes: [usize; 3], voxel_size: [f64; 3]) -> Point {
    let starts = reorder_to_xyz(axes, raw.nstart()).map(f64::from);
    let max_dimension = [raw.mx, raw.my, raw.mz, raw.nx, raw.ny, raw.nz].into_iter().fold(0, i32::max);
    if starts.iter().any(|start| start.abs() > 10.0 * f64::from(max_dimension)) {
        return Point::origin();
    }
    [0, 1, 2].map(|axis| starts[axis] * voxel_size[axis]).into()
}

fn parse_rotation_label(raw: &mrc::Header) -> Rotation {
    let parse_label = |label: &[u8]| {
        let label = String::from_utf8_lossy(label);
        let words = label.strip_prefix(ROTATION_LABEL)?.trim_end_matches('\0').split_whitespace();
        let numbers: Vec<f64> = words.map_while(|word| word.parse().ok().filter(|n: &f64| n.is_finite())).collect();
        let [x, y, z, degrees] = numbers[..] else { return None };
        Some(Rotation::from_axis_angle(&Unit::try_new(Vector::new(x, y, z), 1e-9)?, degrees.to_radians()))
    };
    raw.label.chunks(80).rev().find_map(parse_label).unwrap_or_default()
}
