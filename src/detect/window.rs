//! A box of voxel indices, which may extend beyond its grid.

use crate::geometry::{GridShape, Point, Vector, Volume};
use crate::map::{GRID_SPACING_ANGSTROM, Grid};
use crate::nn::Input;

/// An axis-aligned box of voxels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The grid index of the first voxel.
    pub start: [isize; 3],
    pub size: GridShape,
}

impl Window {
    /// Returns the cube of `edge_length`³ voxels that is centred on the voxel of `grid` nearest to `centre`.
    pub fn centered_on(grid: &Grid, centre: Point, edge_length: usize) -> Window {
        let nearest_index =
            [0, 1, 2].map(|axis| ((centre[axis] - grid.origin[axis]) / GRID_SPACING_ANGSTROM).round() as isize);
        Window { start: nearest_index.map(|index| index - edge_length as isize / 2), size: [edge_length; 3] }
    }

    pub fn count_voxels(&self) -> usize {
        self.size.iter().product()
    }

    fn get_end(&self) -> [isize; 3] {
        [0, 1, 2].map(|axis| self.start[axis] + self.size[axis] as isize)
    }

    pub fn overlaps(&self, other: &Window) -> bool {
        (0..3).all(|axis| self.start[axis] < other.get_end()[axis] && other.start[axis] < self.get_end()[axis])
    }

    /// Returns the smallest window that contains both.
    pub fn union(&self, other: &Window) -> Window {
        let start = [0, 1, 2].map(|axis| self.start[axis].min(other.start[axis]));
        let size = [0, 1, 2].map(|axis| self.get_end()[axis].max(other.get_end()[axis]).abs_diff(start[axis]));
        Window { start, size }
    }

    /// Returns the voxels that lie in both, which must overlap.
    pub fn intersect(&self, other: &Window) -> Window {
        let start = [0, 1, 2].map(|axis| self.start[axis].max(other.start[axis]));
        let size = [0, 1, 2].map(|axis| self.get_end()[axis].min(other.get_end()[axis]).abs_diff(start[axis]));
        Window { start, size }
    }

    /// Returns the smallest window that contains this one, and starts and ends at multiples of `alignment`.
    pub fn align_outward(&self, alignment: usize) -> Window {
        let start = self.start.map(|index| index - index.rem_euclid(alignment as isize));
        let size = [0, 1, 2].map(|axis| self.get_end()[axis].abs_diff(start[axis]).next_multiple_of(alignment));
        Window { start, size }
    }

    /// Returns the position of the first voxel, on a grid whose first voxel is at `grid_origin`.
    pub fn get_origin(&self, grid_origin: Point) -> Point {
        grid_origin + Vector::from(self.start.map(|index| index as f64 * GRID_SPACING_ANGSTROM))
    }

    /// Copies the window's voxels, multiplied by `scale`. Voxels outside `volume` are zero.
    pub fn extract_volume(&self, volume: &Volume, scale: f32) -> Volume {
        Input { start: self.start, size: self.size, scale, ..Input::from_volume(volume) }.to_volume()
    }
}

/// The region of a grid that the proposal network reads, and the scaling of its values.
#[derive(Clone, Debug)]
pub struct NetworkView {
    /// The full input, including padding.
    pub full_window: Window,
    /// The disjoint parts of `full_window` on which the network runs.
    pub windows: Vec<Window>,
    /// The factor from the grid's values to the network's.
    pub scale: f32,
    /// The minimum and maximum of the scaled values.
    pub clamp: [f32; 2],
}

impl NetworkView {
    /// Returns the network's input for one `window` of `volume`.
    pub fn get_input<'a>(&self, volume: &'a Volume, window: &Window) -> Input<'a> {
        Input { volume, start: window.start, size: window.size, scale: self.scale, clamp: self.clamp }
    }
}
