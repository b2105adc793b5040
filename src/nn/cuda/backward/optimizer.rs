//! The optimizer's state on the device, and the launches of `kernels/backward/optimizer.cuh`.

use std::collections::BTreeMap;

use bytemuck::{Pod, Zeroable};
use half::bf16;

use super::device::{DeviceBuffer, TrainingDevice};
use super::parameters::DeviceParameters;
use crate::error::Result;
use crate::geometry::iter_indices;
use crate::nn::Tensors;

/// The number of cube rotations, and so the most parameters that are tied together.
const MAX_TIE_GROUP_SIZE: usize = 24;
const TILE_SIDE: usize = 32;
/// A Gram matrix is summed in parts of this many columns, so that its few tiles occupy the GPU.
const GRAM_PARTIAL_DEPTH: usize = 384;

/// The constants of Muon's orthogonalization.
pub(crate) struct MuonConstants {
    /// The coefficients of the identity, the Gram matrix and its square in a Newton-Schulz iteration.
    pub coefficients: [f32; 3],
    pub iteration_count: usize,
    /// Returns the factor on the direction of a weight matrix, given its row and column counts.
    pub get_aspect_factor: fn(usize, usize) -> f32,
}

/// The scalars of one update: the last fields of `UpdateParameters::Arguments`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct UpdateSettings {
    pub max_gradient_norm: f32,
    pub momentum: f32,
    pub second_decay: f32,
    pub epsilon: f32,
    /// Adam's learning rate divided by the first moment's bias correction.
    pub adam_rate: f32,
    /// The inverse root of the second moment's bias correction.
    pub second_correction: f32,
    pub statistics_weight: f32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct UpdateArguments {
    parameters: u64,
    gradients: u64,
    moments: [u64; 2],
    rounded_parameters: u64,
    squared_norm: u64,
    range_ends: [u32; 3],
    settings: UpdateSettings,
}

/// The arguments of `average_ties` and `sum_squares`.
#[derive(Clone, Copy)]
#[repr(C)]
struct GradientArguments {
    gradients: u64,
    operand: u64,
    count: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct MultiplyArguments {
    tiles: u64,
    alpha_factor: f32,
    beta_offset: f32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct TileProduct {
    left: u64,
    right: u64,
    addend: u64,
    result: u64,
    rounded_result: u64,
    left_pitch: u32,
    right_pitch: u32,
    result_pitch: u32,
    depth: u32,
    alpha: f32,
    beta: f32,
    gamma: f32,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GramMatrix {
    partials: u64,
    gram: u64,
    product: u64,
    size: u32,
    partial_count: u32,
}

/// Returns the address `index` f32 values after `address`, or 0 for a null `address`.
fn offset_address(address: u64, index: usize) -> u64 {
    if address == 0 { 0 } else { address + (index * size_of::<f32>()) as u64 }
}

impl TileProduct {
    /// Splits a whole product with `row_count` rows and `result_pitch` columns into tiles.
    /// With `is_gram`, both operands have the depth along their rows.
    fn split_into_tiles(self, row_count: usize, is_gram: bool) -> impl Iterator<Item = TileProduct> {
        let column_count = self.result_pitch as usize;
        let operand_stride = if is_gram { self.left_pitch as usize } else { 1 };
        iter_indices([column_count / TILE_SIDE, row_count / TILE_SIDE, 1]).map(move |[column, row, _]| {
            let (row, column) = (row * TILE_SIDE, column * TILE_SIDE);
            let index = row * column_count + column;
            TileProduct {
                left: offset_address(self.left, row * operand_stride),
                right: offset_address(self.right, column * operand_stride),
                addend: offset_address(self.addend, index),
                result: offset_address(self.result, index),
                rounded_result: offset_address(self.rounded_result, index / 2),
                gamma: if row == column { self.gamma } else { 0.0 },
                ..self
            }
        })
    }
}

/// Muon's launches for all its matrices at once. Each table of tiles is one launch.
struct MuonPlan {
    /// The Gram matrices, then the Newton-Schulz products, then the weight update.
    tile_tables: Vec<(DeviceBuffer, usize)>,
    matrices: DeviceBuffer,
    matrix_count: usize,
    max_size: usize,
    _scratch: Vec<DeviceBuffer>,
}

impl MuonPlan {
    fn new(device: &TrainingDevice, parameters: &DeviceParameters, constants: &MuonConstants) -> Result<MuonPlan> {
        let (mut tables, mut matrices, mut scratch) = (Vec::<Vec<TileProduct>>::new(), Vec::new(), Vec::new());
        for &key in &parameters.muon_keys {
            let segment = &parameters.segments[&key];
            let (size, depth) = (segment.row_count, segment.column_count);
            let partial_count = depth.div_ceil(GRAM_PARTIAL_DEPTH);
            let mut buffer = DeviceBuffer::new(&device.stream);
            let address = buffer.reserve((5 + partial_count) * size * size * size_of::<f32>())?;
            scratch.push(buffer);
            let [gram, factor, half_product, mut product, mut next_product, partials] =
                std::array::from_fn(|index| offset_address(address, index * size * size));
            matrices.push(GramMatrix {
                partials,
                gram,
                product,
                size: size as u32,
                partial_count: partial_count as u32,
            });

            let (pitch, direction) = (size as u32, offset_address(parameters.gradients.address, segment.offset));
            let square = TileProduct {
                left_pitch: pitch,
                right_pitch: pitch,
                result_pitch: pitch,
                depth: pitch,
                alpha: 1.0,
                ..Default::default()
            };
            let create_partial = |partial: usize| TileProduct {
                left: offset_address(direction, partial * GRAM_PARTIAL_DEPTH),
                right: offset_address(direction, partial * GRAM_PARTIAL_DEPTH),
                result: offset_address(partials, partial * size * size),
                left_pitch: depth as u32,
                right_pitch: depth as u32,
                depth: (depth - partial * GRAM_PARTIAL_DEPTH).min(GRAM_PARTIAL_DEPTH) as u32,
                ..square
            };
            // The square matrices are symmetric, so the kernel's transposition of the left operand has no effect.
            let multiply = |left, right, result| TileProduct { left, right, result, ..square };
            let mut launches: Vec<Vec<_>> = vec![(0..partial_count).map(create_partial).collect()];
            for iteration in 1..=constants.iteration_count {
                let [gamma, beta, alpha] = constants.coefficients;
                launches.push(vec![TileProduct { addend: gram, alpha, beta, gamma, ..multiply(gram, gram, factor) }]);
                let product_update = multiply(product, factor, next_product);
                (product, next_product) = (next_product, product);
                if iteration == constants.iteration_count {
                    launches.push(vec![product_update]);
                } else {
                    launches.push(vec![product_update, multiply(gram, factor, half_product)]);
                    launches.push(vec![multiply(factor, half_product, gram)]);
                }
            }
            let (weights, output_count) =
                (offset_address(parameters.values.address, segment.offset), parameters.host.shape(key)[0]);
            launches.push(vec![TileProduct {
                addend: weights,
                rounded_result: parameters.rounded_values.address + (segment.offset * size_of::<bf16>()) as u64,
                right_pitch: depth as u32,
                result_pitch: depth as u32,
                alpha: (constants.get_aspect_factor)(output_count, segment.indices.len() / output_count),
                beta: 1.0,
                ..multiply(product, direction, weights)
            }]);
            tables.resize(launches.len(), Vec::new());
            for (index, (table, products)) in tables.iter_mut().zip(launches).enumerate() {
                table.extend(products.into_iter().flat_map(|product| product.split_into_tiles(size, index == 0)));
            }
        }
        let upload_table = |table: &Vec<_>| Ok((DeviceBuffer::from_slice(&device.stream, table)?, table.len()));
        Ok(MuonPlan {
            tile_tables: tables.iter().map(upload_table).collect::<Result<_>>()?,
            matrices: DeviceBuffer::from_slice(&device.stream, &matrices)?,
            matrix_count: matrices.len(),
            max_size: matrices.iter().map(|matrix| matrix.size as usize).max().unwrap_or(0),
            _scratch: scratch,
        })
    }

    /// Orthogonalizes the directions in the gradient array, and applies them to the weights.
    ///
    /// # Safety
    /// The parameters of [`MuonPlan::new`] must still exist.
    unsafe fn launch(&self, device: &TrainingDevice, rate: f32, weight_decay: f32) -> Result<()> {
        for (index, (tiles, tile_count)) in self.tile_tables.iter().enumerate() {
            let (alpha_factor, beta_offset) =
                if index + 1 == self.tile_tables.len() { (-rate, -rate * weight_decay) } else { (1.0, 0.0) };
            let arguments = MultiplyArguments { tiles: tiles.address, alpha_factor, beta_offset };
            let name = if index == 0 { "multiply_gram_tiles" } else { "multiply_tiles" };
            // SAFETY: the caller's contract. The tables address only those parameters and the plan's scratch space.
            unsafe { device.launch_on(&device.stream, name, [*tile_count, 1, 1], arguments) }?;
            if index == 0 {
                let block_count =
                    self.max_size.pow(2) / usize::from(device.get_kernel_info("normalize_gram").thread_count);
                let blocks = [block_count, self.matrix_count, 1];
                // SAFETY: as above.
                unsafe { device.launch_on(&device.stream, "normalize_gram", blocks, self.matrices.address) }?;
            }
        }
        Ok(())
    }
}

/// Parameters on the device, with the state of their optimizer.
pub(crate) struct DeviceOptimizer {
    pub parameters: DeviceParameters,
    moments: [DeviceBuffer; 2],
    /// The `members` of `average_ties`, and the number of groups.
    tie_groups: (DeviceBuffer, usize),
    muon_plan: MuonPlan,
}

impl DeviceOptimizer {
    /// `tie_representatives` has an entry for each tensor, or none. An entry is empty, or gives for each value the
    /// index of the first value that it is tied to.
    pub fn new(
        device: &TrainingDevice,
        parameters: DeviceParameters,
        moments: [&Tensors; 2],
        tie_representatives: &[Vec<u32>],
        muon_constants: &MuonConstants,
    ) -> Result<DeviceOptimizer> {
        let mut groups: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
        for (key, representatives) in parameters.host.values.keys().into_iter().zip(tie_representatives) {
            let indices = &parameters.segments[&key].indices;
            for (&representative, &index) in representatives.iter().zip(indices) {
                groups.entry(indices[representative as usize]).or_default().push(index);
            }
        }
        let get_members = |slot: usize| groups.values().map(move |group| group.get(slot).copied().unwrap_or(u32::MAX));
        let members: Vec<u32> = (0..MAX_TIE_GROUP_SIZE).flat_map(get_members).collect();
        let [first, second] =
            moments.map(|moment| DeviceBuffer::from_slice(&device.stream, &parameters.flatten_tensors(moment)));
        Ok(DeviceOptimizer {
            moments: [first?, second?],
            tie_groups: (DeviceBuffer::from_slice(&device.stream, &members)?, groups.len()),
            muon_plan: MuonPlan::new(device, &parameters, muon_constants)?,
            parameters,
        })
    }

    /// Enqueues one update from the accumulated gradients, which it overwrites. The squared gradient norm before
    /// clipping is added to the f64 at `squared_norm`.
    ///
    /// # Safety
    /// `squared_norm` must be the device address of an f64 that is zero.
    pub unsafe fn update_parameters(
        &self,
        device: &TrainingDevice,
        settings: UpdateSettings,
        [muon_rate, muon_weight_decay]: [f32; 2],
        squared_norm: u64,
    ) -> Result<()> {
        let (parameters, (members, group_count)) = (&self.parameters, &self.tie_groups);
        let (gradients, vector_count) = (parameters.gradients.address, parameters.range_ends[1] / 4);
        let arguments = UpdateArguments {
            parameters: parameters.values.address,
            gradients,
            moments: self.moments.each_ref().map(|moment| moment.address),
            rounded_parameters: parameters.rounded_values.address,
            squared_norm,
            range_ends: parameters.range_ends.map(|end| (end / 2) as u32),
            settings,
        };
        // SAFETY: the caller's contract. Every array has the layout of `parameters`, which this optimizer owns.
        unsafe {
            if *group_count > 0 {
                let arguments = GradientArguments { gradients, operand: members.address, count: *group_count as u32 };
                device.launch("average_ties", *group_count, arguments)?;
            }
            let sum_arguments = GradientArguments { gradients, operand: squared_norm, count: vector_count as u32 };
            device.launch("sum_squares", vector_count.min(1024 * device.multiprocessor_count), sum_arguments)?;
            device.launch("update_parameters", parameters.range_ends[2] / 2, arguments)?;
            self.muon_plan.launch(device, muon_rate, muon_weight_decay)
        }
    }

    /// Waits for the device and returns the first and second moments.
    pub fn download_moments(&self) -> Result<[Tensors; 2]> {
        let [first, second] = self.moments.each_ref().map(|moment| self.parameters.download_tensors(moment));
        Ok([first?, second?])
    }
}
