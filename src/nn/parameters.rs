//! The trainable tensors of a network, with batch normalization unfolded.

use std::collections::HashSet;
use std::ops::{Index, IndexMut};

use rand::{Rng, SeedableRng, rngs::SmallRng};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::filter::Filter;
use super::tensor_file::read_tensor;
use super::{Activation, Layer, Network, Norm};
use crate::error::{Result, ensure};

/// The function of a parameter tensor within its layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TensorRole {
    Weight,
    Bias,
    Gain,
    Shift,
    Slope,
    Mean,
    Variance,
}

impl TensorRole {
    const ALL: [TensorRole; 7] = [
        TensorRole::Weight,
        TensorRole::Bias,
        TensorRole::Gain,
        TensorRole::Shift,
        TensorRole::Slope,
        TensorRole::Mean,
        TensorRole::Variance,
    ];

    /// Returns the name that model files use.
    pub fn name(self) -> &'static str {
        ["weight", "bias", "gain", "shift", "slope", "mean", "variance"][self as usize]
    }

    /// Returns whether the tensor is a batch statistic, which the optimizer does not update.
    pub fn is_statistic(self) -> bool {
        matches!(self, TensorRole::Mean | TensorRole::Variance)
    }
}

/// One value per parameter, indexed by layer and role. The tensor of a role that a layer lacks is empty.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensors(Vec<[Vec<f32>; TensorRole::ALL.len()]>);

impl Tensors {
    /// Returns the keys of the non-empty tensors.
    pub fn keys(&self) -> Vec<(usize, TensorRole)> {
        let all = (0..self.0.len()).flat_map(|layer| TensorRole::ALL.map(|role| (layer, role)));
        all.filter(|&key| !self[key].is_empty()).collect()
    }

    /// Iterates over the non-empty tensors in the order of [`Tensors::keys`].
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.0.iter_mut().flatten().filter(|values| !values.is_empty()).map(Vec::as_mut_slice)
    }

    pub fn zeros_like(&self) -> Tensors {
        Tensors(self.0.iter().map(|layer| layer.each_ref().map(|values| vec![0.0; values.len()])).collect())
    }
}

impl Index<(usize, TensorRole)> for Tensors {
    type Output = [f32];

    fn index(&self, (layer, role): (usize, TensorRole)) -> &[f32] {
        &self.0[layer][role as usize]
    }
}

impl IndexMut<(usize, TensorRole)> for Tensors {
    fn index_mut(&mut self, (layer, role): (usize, TensorRole)) -> &mut [f32] {
        &mut self.0[layer][role as usize]
    }
}

#[derive(Clone, Debug)]
pub struct Parameters {
    pub values: Tensors,
    /// Whether training applies the stored statistics of batch normalizations, as inference does, and keeps them fixed.
    pub frozen_statistics: bool,
    /// Provides the validated layers and their shapes. Its weights keep their initial values.
    outline: Network,
}

impl Parameters {
    /// Validates `layers` and loads their tensors. `tensor(layer_name, role, shape)` returns one parameter tensor.
    pub fn new(
        layers: Vec<Layer>,
        mut tensor: impl FnMut(&str, TensorRole, &[usize]) -> Result<Vec<f32>>,
    ) -> Result<Parameters> {
        let names: Vec<String> = layers.iter().map(|layer| layer.name.clone()).collect();
        ensure!(names.iter().collect::<HashSet<_>>().len() == names.len(), InvalidModel, "layer names are not unique");
        let mut values = Tensors(vec![Default::default(); layers.len()]);
        let outline = Network::new(layers, |layer, part, shape| {
            let index = names.iter().position(|name| name == layer).expect("the name comes from `layers`");
            let role = TensorRole::ALL
                .into_iter()
                .find(|role| role.name() == part)
                .expect("`Network` requests only known roles");
            values.0[index][role as usize] = tensor(layer, role, shape)?;
            Ok(values[(index, role)].to_vec())
        })?;
        let head = outline.layers().last().and_then(Layer::convolution);
        let is_linear = head.is_some_and(|head| (head.norm, head.activation) == (Norm::None, Activation::None));
        ensure!(is_linear, InvalidModel, "cannot train a network whose last layer is not linear");
        Ok(Parameters { values, frozen_statistics: false, outline })
    }

    /// Creates untrained parameters. Weights are uniform within ±1/√fan-in, and normalizations are the identity.
    pub fn initialize(layers: Vec<Layer>, seed: u64) -> Result<Parameters> {
        let mut rng = SmallRng::seed_from_u64(seed);
        Parameters::new(layers, |_, role, shape| {
            let bound = (shape[1..].iter().product::<usize>() as f32).sqrt().recip();
            let value = |_: usize| match role {
                TensorRole::Weight => rng.random_range(-bound..bound),
                TensorRole::Gain | TensorRole::Variance => 1.0,
                TensorRole::Slope => 0.25,
                TensorRole::Bias | TensorRole::Shift | TensorRole::Mean => 0.0,
            };
            Ok((0..shape.iter().product()).map(value).collect())
        })
    }

    pub fn layers(&self) -> &[Layer] {
        self.outline.layers()
    }

    pub(super) fn outline(&self) -> &Network {
        &self.outline
    }

    pub(super) fn get_filter(&self, layer: usize) -> Option<Filter<'_>> {
        self.outline
            .get_filter(layer)
            .map(|filter| Filter { kernel: &self.values[(layer, TensorRole::Weight)], ..filter })
    }

    pub fn shape(&self, (layer, role): (usize, TensorRole)) -> Vec<usize> {
        match self.get_filter(layer).filter(|_| role == TensorRole::Weight) {
            Some(filter) => filter.shape(),
            None => vec![self.values[(layer, role)].len()],
        }
    }

    fn get_tensor_name(&self, (layer, role): (usize, TensorRole), suffix: &str) -> String {
        format!("{}.{}{suffix}", self.layers()[layer].name, role.name())
    }

    /// Returns named safetensors views of `tensors`, which have the shapes of these parameters. `suffix` is appended to
    /// each name.
    pub fn to_tensor_views<'a>(&self, tensors: &'a Tensors, suffix: &str) -> Vec<(String, TensorView<'a>)> {
        let view = |key| TensorView::new(Dtype::F32, self.shape(key), bytemuck::cast_slice(&tensors[key]));
        tensors
            .keys()
            .into_iter()
            .map(|key| (self.get_tensor_name(key, suffix), view(key).expect("its shape")))
            .collect()
    }

    /// Reads the tensors that [`Parameters::to_tensor_views`] wrote with `suffix`.
    pub fn read_tensors(&self, file: &SafeTensors, suffix: &str) -> Result<Tensors> {
        let mut tensors = self.values.zeros_like();
        for key in tensors.keys() {
            tensors[key].copy_from_slice(&read_tensor(file, &self.get_tensor_name(key, suffix), &self.shape(key))?);
        }
        Ok(tensors)
    }
}
