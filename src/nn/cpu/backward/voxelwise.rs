//! Training operations other than convolution, on one channel block of one voxel at a time.
//!
//! # Safety
//! Each function requires an available instruction set, initialized sources that cover the voxels it reads, and
//! exclusive access to its target.
#![allow(clippy::needless_range_loop, reason = "indexed loops become vectors at every optimisation level")]

use rayon::prelude::*;

use crate::geometry::iter_indices;
use crate::nn::Output;
use crate::nn::cpu::elementwise::for_each_block;
use crate::nn::cpu::isa::{Element, Simd, prefetch, run_vectorized};
use crate::nn::cpu::tensor::{BLOCK, TensorView};

pub type Voxel = [f32; BLOCK];

#[inline(always)]
unsafe fn read_voxel<S: Simd>(source_pointer: *const S::Element) -> Voxel {
    let mut voxel = [0.0; BLOCK];
    for group in 0..BLOCK / (2 * S::LANES) {
        let first = group * 2 * S::LANES;
        // SAFETY: the instruction set is available, and `source` holds one block.
        unsafe { S::Wide::store(voxel.as_mut_ptr().add(first), S::load(source_pointer.add(first))) };
    }
    voxel
}

#[inline(always)]
unsafe fn write_voxel<S: Simd>(destination: *mut S::Element, voxel: Voxel) {
    for group in 0..BLOCK / (2 * S::LANES) {
        let first = group * 2 * S::LANES;
        // SAFETY: the instruction set is available, and `destination` holds one block.
        unsafe { S::store(destination.add(first), S::Wide::load(voxel.as_ptr().add(first))) };
    }
}

/// Prefetch distance in elements. A batch's tensors are in main memory, and rows are too short for the hardware
/// prefetcher.
const PREFETCH_DISTANCE: usize = 48 * BLOCK;

/// Sets each vector of `target` to `operation(source values, channel constants, channel sums)`, and returns the sums. A
/// `None` source is zero, and a source may alias the target. `operation` must be `#[inline(always)]`.
pub unsafe fn map_voxels<S: Simd, const N: usize, const K: usize, const M: usize>(
    target: &TensorView,
    sources: [Option<&TensorView>; N],
    constants: [&[Voxel]; K],
    operation: impl Fn([S::Vector; N], [S::Vector; K], &mut [S::Vector; M]) -> S::Vector + Sync,
) -> Vec<[f64; M]> {
    let ([nx, ny, nz], blocks) = (target.layout.size, target.layout.block_count);
    let plane = |task: usize| {
        let (z, block, mut totals) = (task / blocks, task % blocks, [[0.0; BLOCK]; M]);
        // SAFETY: the instruction set is available, the sources cover the target, and tasks write disjoint rows.
        unsafe {
            run_vectorized::<S, _>(
                #[inline(always)]
                || {
                    let zero = S::splat(0.0);
                    for first in (0..BLOCK).step_by(2 * S::LANES) {
                        let (mut constant_vectors, mut sums) = ([[zero; K]; 2], [[zero; M]; 2]);
                        for k in 0..K {
                            [constant_vectors[0][k], constant_vectors[1][k]] =
                                S::Wide::load(constants[k][block][first..].as_ptr());
                        }
                        for y in 0..ny {
                            let row = |planes: &TensorView| {
                                planes.get_row_pointer::<S::Element>(z, block, y as isize).add(first)
                            };
                            let (rows, destination) = (sources.map(|source| source.map(row)), row(target));
                            for offset in (0..nx).map(|x| x * BLOCK) {
                                let mut values = [[zero; N]; 2];
                                for i in 0..N {
                                    if let Some(row) = rows[i] {
                                        prefetch(row.wrapping_add(offset + PREFETCH_DISTANCE));
                                        [values[0][i], values[1][i]] = S::load(row.add(offset));
                                    }
                                }
                                prefetch(destination.wrapping_add(offset + PREFETCH_DISTANCE));
                                S::store(
                                    destination.add(offset),
                                    [
                                        operation(values[0], constant_vectors[0], &mut sums[0]),
                                        operation(values[1], constant_vectors[1], &mut sums[1]),
                                    ],
                                );
                            }
                        }
                        for m in 0..M {
                            S::Wide::store(totals[m][first..].as_mut_ptr(), [sums[0][m], sums[1][m]]);
                        }
                    }
                },
            );
            (0..ny).for_each(|y| target.clear_padding(z, block, y));
        }
        totals
    };
    let mut totals = vec![[0.0; M]; blocks * BLOCK];
    for (task, sums) in (0..nz * blocks).into_par_iter().map(plane).collect::<Vec<_>>().iter().enumerate() {
        for (m, sums) in sums.iter().enumerate() {
            totals[task % blocks * BLOCK..].iter_mut().zip(sums).for_each(|(total, &sum)| total[m] += f64::from(sum));
        }
    }
    totals
}

pub unsafe fn add_tensors<S: Simd>(target: &TensorView, a: &TensorView, b: &TensorView) {
    // SAFETY: the callee has the same requirements as this function.
    unsafe {
        map_voxels::<S, 2, 0, 0>(
            target,
            [Some(a), Some(b)],
            [],
            #[inline(always)]
            |[a, b], [], _| S::add(a, b),
        )
    };
}

/// Copies a channels-last gradient into `target`.
pub unsafe fn load_gradient<S: Simd>(source: &Output, target: &TensorView) {
    let [nx, ny, nz] = source.size;
    for_each_block(target, 0..nz, |z, block| {
        for y in 0..ny {
            for x in 0..nx {
                let mut voxel = [S::Element::from_f32(0.0); BLOCK];
                let values = &source.get_cell([x, y, z])[block * BLOCK..];
                voxel.iter_mut().zip(values).for_each(|(destination, &value)| *destination = Element::from_f32(value));
                // SAFETY: the voxel is within the target, and tasks write disjoint rows.
                unsafe { target.get_row_pointer::<[S::Element; BLOCK]>(z, block, y as isize).add(x).write(voxel) };
            }
            // SAFETY: the row is within the target, and this task owns it.
            unsafe { target.clear_padding(z, block, y) };
        }
    });
}

/// Returns the four rows of `fine` that correspond to one row of a tensor of half its size.
fn get_fine_rows<S: Simd>(fine: &TensorView, z: usize, block: usize, y: usize) -> [*mut S::Element; 4] {
    [0, 1, 2, 3].map(|i| fine.get_row_pointer(2 * z + i / 2, block, (2 * y + i % 2) as isize))
}

/// Computes the gradient of nearest-neighbor upsampling: the sum over each 2×2×2 voxels.
pub unsafe fn sum_pool<S: Simd>(fine: &TensorView, target: &TensorView) {
    let [nx, ny, nz] = target.layout.size;
    // SAFETY: the instruction set is available, `fine` is twice the size of the target, and tasks write disjoint rows.
    for_each_block(target, 0..nz, |z, block| unsafe {
        run_vectorized::<S, _>(
            #[inline(always)]
            || {
                for y in 0..ny {
                    let (rows, destination) = (
                        get_fine_rows::<S>(fine, z, block, y),
                        target.get_row_pointer::<S::Element>(z, block, y as isize),
                    );
                    for x in 0..nx {
                        let mut sum = [0.0; BLOCK];
                        for corner in 0..8 {
                            let voxel = read_voxel::<S>(rows[corner / 2].add((2 * x + corner % 2) * BLOCK));
                            for c in 0..BLOCK {
                                sum[c] += voxel[c];
                            }
                        }
                        write_voxel::<S>(destination.add(x * BLOCK), sum);
                    }
                    target.clear_padding(z, block, y);
                }
            },
        );
    });
}

/// Computes the gradient of the max-pool from `fine` to `pooled`. Among equal maxima, the first receives it.
pub unsafe fn backward_max_pool<S: Simd>(
    fine: &TensorView,
    pooled: &TensorView,
    gradient: &TensorView,
    target: &TensorView,
) {
    let ([nx, ny, nz], [fine_x, fine_y, fine_z]) = (pooled.layout.size, target.layout.size);
    // SAFETY: the instruction set is available, the sources are initialized, and each task writes its own two planes.
    for_each_block(target, 0..fine_z.div_ceil(2), |z, block| unsafe {
        for [y, plane, _] in iter_indices([fine_y, 2.min(fine_z - 2 * z), 1]) {
            target.get_row_pointer::<S::Element>(2 * z + plane, block, y as isize).write_bytes(0, fine_x * BLOCK);
            target.clear_padding(2 * z + plane, block, y);
        }
        run_vectorized::<S, _>(
            #[inline(always)]
            || {
                for y in 0..if z < nz { ny } else { 0 } {
                    let (source_pointer, destination) =
                        (get_fine_rows::<S>(fine, z, block, y), get_fine_rows::<S>(target, z, block, y));
                    let [maxima, gradients] =
                        [pooled, gradient].map(|t| t.get_row_pointer::<S::Element>(z, block, y as isize));
                    for x in 0..nx {
                        let (maximum, mut remaining) =
                            (read_voxel::<S>(maxima.add(x * BLOCK)), read_voxel::<S>(gradients.add(x * BLOCK)));
                        for corner in 0..8 {
                            let offset = (2 * x + corner % 2) * BLOCK;
                            let mut voxel = read_voxel::<S>(source_pointer[corner / 2].add(offset));
                            for c in 0..BLOCK {
                                voxel[c] = if voxel[c] == maximum[c] { remaining[c] } else { 0.0 };
                                remaining[c] -= voxel[c];
                            }
                            write_voxel::<S>(destination[corner / 2].add(offset), voxel);
                        }
                    }
                }
            },
        );
    });
}
