//! Ties a network's weights under the 24 rotations of a cube (Cohen and Welling 2016).
//!
//! An antibody has any orientation, so an untied network must learn each filter once for each orientation. Here every
//! channel has a direction, and a rotation maps a weight to the one between the rotated channels at the rotated tap.
//! The weights of one orbit start equal and receive the same gradient, so one sample is equivalent to its 24 rotations.
//! The result is an ordinary network.

use std::collections::BTreeSet;

use rayon::prelude::*;

use crate::geometry::{compute_offset, iter_indices};
use crate::nn::reference::compute_relative_error;
use crate::nn::{Parameters, TensorRole, Tensors};

type Direction = [i8; 3];

/// The last two layers are not tied: their outputs are vectors, which no permutation of channels rotates.
const UNTIED_LAYER_COUNT: usize = 2;

/// A signed permutation: the source axis and the sign of each axis.
#[derive(Clone, Copy)]
struct CubeRotation([(usize, i8); 3]);

impl CubeRotation {
    fn list_all() -> Vec<CubeRotation> {
        let axis_orders =
            [([0, 1, 2], 1), ([1, 2, 0], 1), ([2, 0, 1], 1), ([1, 0, 2], -1), ([0, 2, 1], -1), ([2, 1, 0], -1)];
        let list_rotations = |([x, y, z], parity): ([usize; 3], i8)| {
            [(1, 1), (1, -1), (-1, 1), (-1, -1)].map(|(a, b)| CubeRotation([(x, a), (y, b), (z, a * b * parity)]))
        };
        axis_orders.into_iter().flat_map(list_rotations).collect()
    }

    fn rotate(self, direction: Direction) -> Direction {
        self.0.map(|(axis, sign)| sign * direction[axis])
    }

    /// Returns the index of the rotated image of each item. An item is an orbit id and a direction.
    fn get_permutation(self, items: &[(usize, Direction)]) -> Vec<usize> {
        let find_index = |&(orbit, direction): &(usize, Direction)| {
            items.iter().position(|&item| item == (orbit, self.rotate(direction)))
        };
        items.iter().map(|item| find_index(item).expect("an orbit is closed under rotation")).collect()
    }
}

/// Generators of the orbits of size 24, 12, 8, 6 and 1.
const GENERAL: Direction = [1, 2, 3];
const EDGE: Direction = [1, 1, 0];
const CORNER: Direction = [1, 1, 1];
const FACE: Direction = [1, 0, 0];
const NONE: Direction = [0; 3];

/// Returns an orbit id and a direction for each of `count` channels. The first 32 are in small orbits, because an orbit
/// learns only one filter. The rest are in the largest orbits that fit.
fn assign_channel_directions(count: usize) -> Vec<(usize, Direction)> {
    let mut assign_channel_directions = Vec::new();
    for (direction, max_orbit_count) in
        [(EDGE, 1), (CORNER, 1), (FACE, 1), (NONE, 6), (GENERAL, count), (CORNER, 2), (NONE, 7)]
    {
        let orbit: BTreeSet<Direction> =
            CubeRotation::list_all().into_iter().map(|rotation| rotation.rotate(direction)).collect();
        for _ in 0..max_orbit_count.min((count - assign_channel_directions.len()) / orbit.len()) {
            let orbit_id = assign_channel_directions.len();
            assign_channel_directions.extend(orbit.iter().map(|&direction| (orbit_id, direction)));
        }
    }
    assign_channel_directions
}

/// Returns the taps of a kernel, with z varying fastest.
fn list_taps(edge_length: usize) -> Vec<(usize, Direction)> {
    iter_indices([edge_length; 3])
        .map(|[z, y, x]| (0, [x, y, z].map(|coordinate| 2 * coordinate as i8 + 1 - edge_length as i8)))
        .collect()
}

/// For each non-empty tensor, the index of the representative of each value's orbit. An untied tensor has no indices.
pub struct WeightTies(Vec<Vec<u32>>);

impl WeightTies {
    pub fn new(parameters: &Parameters) -> WeightTies {
        let find_representatives = |(layer, role): (usize, TensorRole)| {
            if layer + UNTIED_LAYER_COUNT >= parameters.layers().len() || role.is_statistic() {
                return Vec::new();
            }
            let (outputs, inputs, edge_length) = match parameters.shape((layer, role))[..] {
                [outputs, inputs, edge_length, ..] => (outputs, inputs, edge_length),
                ref shape => (shape[0], 1, 1),
            };
            let axes = [list_taps(edge_length), assign_channel_directions(inputs), assign_channel_directions(outputs)];
            let size = axes.each_ref().map(Vec::len);
            let mut representatives = vec![u32::MAX; size.iter().product()];
            for rotation in CubeRotation::list_all() {
                let permutations = axes.each_ref().map(|items| rotation.get_permutation(items));
                for (representative, index) in representatives.iter_mut().zip(iter_indices(size)) {
                    let image = compute_offset(size, [0, 1, 2].map(|axis| permutations[axis][index[axis]]));
                    *representative = (*representative).min(image as u32);
                }
            }
            representatives
        };
        WeightTies(parameters.values.keys().into_par_iter().map(find_representatives).collect())
    }

    /// Returns the representative indices of each tensor, in the order of `Tensors::keys`.
    pub fn get_representatives(&self) -> &[Vec<u32>] {
        &self.0
    }

    /// Returns whether `parameters` were trained with tied weights, allowing for the optimiser's rounding errors.
    pub fn are_weights_tied(parameters: &Parameters) -> bool {
        let mut tied = parameters.values.clone();
        WeightTies::new(parameters).copy_representatives(&mut tied);
        let mut weights = parameters.values.keys().into_iter().filter(|&(_, role)| role == TensorRole::Weight);
        weights.all(|key| compute_relative_error(&tied[key], &parameters.values[key]) < 0.01)
    }

    /// Sets each value to that of its orbit's representative.
    pub fn copy_representatives(&self, tensors: &mut Tensors) {
        self.for_each_tensor(tensors, broadcast_representatives);
    }

    /// Sets each value to the mean of its orbit.
    pub fn average_orbits(&self, tensors: &mut Tensors) {
        self.for_each_tensor(tensors, |values, representatives| {
            let mut counts = vec![1u8; representatives.len()];
            for (index, representative) in representatives
                .iter()
                .map(|&representative| representative as usize)
                .enumerate()
                .filter(|(a, b)| a != b)
            {
                values[representative] += values[index];
                counts[representative] += 1;
            }
            values.iter_mut().zip(counts).for_each(|(sum, count)| *sum /= f32::from(count));
            broadcast_representatives(values, representatives);
        });
    }

    fn for_each_tensor(&self, tensors: &mut Tensors, operation: impl Fn(&mut [f32], &[u32]) + Sync) {
        let pairs: Vec<_> = tensors.iter_mut().zip(&self.0).collect();
        pairs.into_par_iter().with_max_len(1).for_each(|(values, representatives)| operation(values, representatives));
    }
}

fn broadcast_representatives(values: &mut [f32], representatives: &[u32]) {
    representatives
        .iter()
        .enumerate()
        .for_each(|(index, &representative)| values[index] = values[representative as usize]);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::geometry::Volume;
    use crate::nn::builder::{LayerListBuilder, create_relu_convolution};
    use crate::nn::{ConvolutionType, Input, Network, reference, self_check as check};

    #[test]
    fn every_channel_count_consists_of_complete_orbits() {
        for count in 1..=130 {
            assert_eq!(CubeRotation::list_all()[7].get_permutation(&assign_channel_directions(count)).len(), count);
        }
    }

    #[test]
    fn tied_network_is_equivariant_under_cube_rotations() {
        let mut net = LayerListBuilder::default();
        let x = net.add_convolution("stem", &[0], create_relu_convolution(ConvolutionType::Stem, 32));
        let x = net.add_convolution("down", &[x], create_relu_convolution(ConvolutionType::Strided, 64));
        let x = net.add_convolution("neck", &[x], create_relu_convolution(ConvolutionType::Pointwise, 64));
        let mut parameters = Parameters::initialize(net.finish_with_head(x, 64), 1).unwrap();
        assert!(!WeightTies::are_weights_tied(&parameters));
        WeightTies::new(&parameters).average_orbits(&mut parameters.values);
        assert!(WeightTies::are_weights_tied(&parameters));
        // The untied layers are the identity.
        let network = Network::new(parameters.layers().to_vec(), |layer, part, _| {
            let role = if part == "weight" { TensorRole::Weight } else { TensorRole::Bias };
            Ok(match ["stem", "down"].iter().position(|&name| name == layer) {
                None if role == TensorRole::Weight => {
                    iter_indices([64, 64, 1]).map(|[i, o, _]| f32::from(i == o)).collect()
                }
                index => parameters.values[(index.unwrap_or(2), role)].to_vec(),
            })
        })
        .unwrap();

        let volume = check::generate_noise([10; 3]);
        let infer_central_cell = |volume: &Volume| {
            reference::infer(&network, &Input::from_volume(volume)).unwrap().get_cell([1; 3]).to_vec()
        };
        let expected = infer_central_cell(&volume);
        for rotation in CubeRotation::list_all() {
            let mut rotated = Volume::zeros(volume.size);
            for (index, &value) in iter_indices(volume.size).zip(&volume.data) {
                let rotated_index = rotation
                    .rotate(index.map(|coordinate| 2 * coordinate as i8 - 9))
                    .map(|coordinate| (coordinate + 9) as usize / 2);
                rotated.data[compute_offset(volume.size, rotated_index)] = value;
            }
            let response = infer_central_cell(&rotated);
            let unpermuted: Vec<f32> = rotation
                .get_permutation(&assign_channel_directions(64))
                .into_iter()
                .map(|channel| response[channel])
                .collect();
            assert!(compute_relative_error(&unpermuted, &expected) < 1e-5);
        }
    }
}
