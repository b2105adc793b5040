//! Dense three-dimensional arrays and their indices.

/// The numbers of voxels along x, y and z.
pub type GridShape = [usize; 3];

/// A three-dimensional array with one value for each voxel.
#[derive(Clone, Debug, PartialEq)]
pub struct Volume {
    /// The numbers of voxels along x, y and z.
    pub size: GridShape,
    /// The values, with x varying fastest and z slowest.
    pub data: Vec<f32>,
}

impl Volume {
    /// Creates a volume of zeros.
    pub fn zeros(size: GridShape) -> Volume {
        Volume { size, data: vec![0.0; size.iter().product()] }
    }

    /// Creates a volume by calling `compute_value` with each index in memory order.
    pub fn from_fn(size: GridShape, compute_value: impl FnMut([usize; 3]) -> f32) -> Volume {
        Volume { size, data: iter_indices(size).map(compute_value).collect() }
    }

    /// Returns the value at `index`.
    #[inline]
    pub fn get_value(&self, index: [usize; 3]) -> f32 {
        self.data[compute_offset(self.size, index)]
    }

    /// Reverses the x axis, which changes the hand.
    pub fn mirror_x(&mut self) {
        self.data.chunks_mut(self.size[0]).for_each(<[f32]>::reverse);
    }
}

/// Returns the linear offset of a voxel index in an array of shape `size`.
#[inline]
pub fn compute_offset(size: GridShape, [x, y, z]: [usize; 3]) -> usize {
    x + size[0] * (y + size[1] * z)
}

/// Iterates over every index of an array in memory order.
pub fn iter_indices([nx, ny, nz]: GridShape) -> impl Iterator<Item = [usize; 3]> {
    (0..nz).flat_map(move |z| (0..ny).flat_map(move |y| (0..nx).map(move |x| [x, y, z])))
}

/// Iterates over the indices within `radius` of `centre` along every axis, in an array of shape `size`.
pub fn iter_neighborhood(size: GridShape, centre: [usize; 3], radius: usize) -> impl Iterator<Item = [usize; 3]> {
    let start = centre.map(|index| index.saturating_sub(radius));
    let extent = [0, 1, 2].map(|axis| (centre[axis] + radius + 1).min(size[axis]) - start[axis]);
    iter_indices(extent).map(move |index| [0, 1, 2].map(|axis| start[axis] + index[axis]))
}
