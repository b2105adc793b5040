//! In-place reordering of a grid's axes. The largest grids leave no memory for a copy.

use rayon::prelude::*;

use crate::geometry::{GridShape, Volume};

/// Returns `data` in x, y, z order. `axes` gives the spatial axis of each dimension of `size`, fastest first.
pub fn reorder_axes(mut data: Vec<f32>, mut size: GridShape, mut axes: [usize; 3]) -> Volume {
    // A bubble sort of the axes: each swap of adjacent axes moves long contiguous runs of memory.
    for lower in [0, 1, 0] {
        if axes[lower] > axes[lower + 1] {
            if lower == 0 {
                transpose_planes(&mut data, size)
            } else {
                transpose_rows(&mut data, size)
            }
            axes.swap(lower, lower + 1);
            size.swap(lower, lower + 1);
        }
    }
    Volume { size, data }
}

fn transpose_planes(data: &mut [f32], [columns, rows, _]: GridShape) {
    data.par_chunks_mut(columns * rows).for_each_init(Vec::new, |copy, plane| {
        copy.clear();
        copy.extend_from_slice(plane);
        for (column, output) in plane.chunks_mut(rows).enumerate() {
            for (output, row) in output.iter_mut().zip(copy.chunks_exact(columns)) {
                *output = row[column];
            }
        }
    });
}

/// Swaps the row and plane axes by moving each row along its cycle of the permutation.
fn transpose_rows(data: &mut [f32], [width, rows, planes]: GridShape) {
    let mut is_visited = vec![false; rows * planes];
    let mut displaced_row = vec![0.0; width];
    for start in 0..rows * planes {
        if !is_visited[start] {
            displaced_row.copy_from_slice(&data[start * width..][..width]);
        }
        let mut index = start;
        while !is_visited[start] {
            index = index / rows + index % rows * planes;
            displaced_row.swap_with_slice(&mut data[index * width..][..width]);
            is_visited[index] = true;
        }
    }
}
