//! Operations other than convolution: loading, storing, pooling and per-map normalization.
//!
//! # Safety
//! Each `unsafe` function requires an available instruction set, initialized source planes, and exclusive access to the
//! planes that it writes.
#![allow(clippy::needless_range_loop, reason = "indexed loops unroll into registers at every optimisation level")]

use std::ops::Range;

use rayon::prelude::*;

use crate::geometry::iter_indices;
use crate::nn::cpu::isa::{Element, Product, Simd, run_vectorized};
use crate::nn::cpu::normalization::Affine;
use crate::nn::cpu::operands::Operands;
use crate::nn::cpu::tensor::{BLOCK, TensorView};
use crate::nn::{Input, Output};

/// Calls `operation(z, block)` in parallel for each plane in `range` and each block.
pub fn for_each_block(planes: &TensorView, range: Range<usize>, operation: impl Fn(usize, usize) + Sync) {
    let blocks = planes.layout.block_count;
    (range.start * blocks..range.end * blocks).into_par_iter().for_each(|i| operation(i / blocks, i % blocks));
}

pub unsafe fn load_input<S: Simd>(input: &Input, target: &TensorView, range: Range<usize>) {
    for_each_block(target, range, |z, _| {
        let mut values = vec![0.0; input.size[0]];
        for y in 0..input.size[1] {
            let destination = target.get_row_pointer::<<S::Input as Product>::Element>(z, 0, y as isize);
            // SAFETY: the instruction set is available, each task writes its own plane, and an input row has one
            // element per voxel.
            unsafe {
                run_vectorized::<S, _>(
                    #[inline(always)]
                    || {
                        input.read_row(y, z, &mut values);
                        for (x, &value) in values.iter().enumerate() {
                            destination.add(x).write(Element::from_f32(value));
                        }
                    },
                );
                target.clear_padding(z, 0, y);
            }
        }
    });
}

pub unsafe fn store_output(source: &TensorView, range: Range<usize>, output: &mut Output) {
    let ([nx, ny, _], channels) = (output.size, output.channel_count);
    let rows = output.data.chunks_mut(nx * channels).skip(range.start * ny);
    for (cells, [_, y, z]) in rows.zip(iter_indices([1, ny, range.len()])) {
        for block in 0..source.layout.block_count {
            // SAFETY: the source planes are initialized, and the output tensor is f32.
            let voxels = unsafe { source.read_row::<[f32; BLOCK]>(range.start + z, block, y) };
            let count = BLOCK.min(channels - block * BLOCK);
            for (cell, voxel) in cells.chunks_mut(channels).zip(voxels) {
                cell[block * BLOCK..][..count].copy_from_slice(&voxel[..count]);
            }
        }
    }
}

pub unsafe fn max_pool<S: Simd>(operands: &Operands, range: Range<usize>) {
    let (source, target) = (&operands.inputs[0], &operands.target);
    let [nx, ny, _] = target.layout.size;
    // SAFETY: the instruction set is available, the source planes are initialized, and tasks write disjoint rows.
    for_each_block(target, range, |z, block| unsafe {
        let affine = operands.get_input_transform(0, block);
        for y in 0..ny {
            let rows =
                [0, 1, 2, 3].map(|i| source.read_row::<[S::Element; BLOCK]>(2 * z + i / 2, block, 2 * y + i % 2));
            let destination = target.get_row_pointer::<[S::Element; BLOCK]>(z, block, y as isize);
            run_vectorized::<S, _>(
                #[inline(always)]
                || {
                    for x in 0..nx {
                        for first in (0..BLOCK).step_by(2 * S::LANES) {
                            let mut maxima = [S::splat(f32::MIN); 2];
                            for corner in 0..8 {
                                let values = S::load(rows[corner / 2][2 * x + corner % 2][first..].as_ptr());
                                for half in 0..2 {
                                    let value = affine.apply::<S>(values[half], first + half * S::LANES);
                                    let difference = S::mul_add(maxima[half], S::splat(-1.0), value);
                                    maxima[half] = S::select(difference, value, maxima[half]);
                                }
                            }
                            S::store(destination.add(x).cast::<S::Element>().add(first), maxima);
                        }
                    }
                },
            );
            target.clear_padding(z, block, y);
        }
    });
}

/// Updates `maxima` with the maximum of each channel over the planes in `range`.
pub unsafe fn update_channel_maxima<S: Simd>(maxima: &mut [f32], planes: &TensorView, range: Range<usize>) {
    for [y, block, z] in iter_indices([planes.layout.size[1], planes.layout.block_count, range.len()]) {
        // SAFETY: the planes in `range` are initialized and hold blocks of `S::Element`.
        for voxel in unsafe { planes.read_row::<[S::Element; BLOCK]>(range.start + z, block, y) } {
            let channels = maxima[block * BLOCK..].iter_mut().zip(voxel);
            channels.for_each(|(maxima, value)| *maxima = maxima.max(value.to_f32()));
        }
    }
}

/// Normalizes a complete tensor in place.
pub unsafe fn normalize_in_place<S: Simd>(tensor: &TensorView, affines: &[Affine]) {
    let [nx, ny, nz] = tensor.layout.size;
    // SAFETY: the instruction set is available, the tensor is initialized, and tasks access disjoint rows.
    for_each_block(tensor, 0..nz, |z, block| unsafe {
        run_vectorized::<S, _>(
            #[inline(always)]
            || {
                for y in 0..ny {
                    for offset in (0..nx * BLOCK).step_by(2 * S::LANES) {
                        let (pointer, affine) =
                            (tensor.get_row_pointer::<S::Element>(z, block, y as isize).add(offset), &affines[block]);
                        let [low, high] = S::load(pointer);
                        S::store(
                            pointer,
                            [
                                affine.apply::<S>(low, offset % BLOCK),
                                affine.apply::<S>(high, offset % BLOCK + S::LANES),
                            ],
                        );
                    }
                }
            },
        );
    });
}
