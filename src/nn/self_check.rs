//! Small networks that together use every operation, and their comparison with the reference.

use std::sync::Arc;

use rand::{Rng, SeedableRng, rngs::SmallRng};

use super::backend::{Backend, Input};
use super::builder::{
    LayerListBuilder, create_linear_convolution, create_normalized_convolution, create_relu_convolution,
};
use super::{Convolution, ConvolutionType, Network, cpu, reference};
use crate::error::{Context, Mismatch, Result, ensure};
use crate::geometry::{GridShape, Volume};

/// A network and an input, with the output of the reference.
pub struct CheckCase {
    /// The name in reports and errors.
    pub name: &'static str,
    /// The network.
    pub network: Arc<Network>,
    /// The input.
    pub volume: Volume,
    expected: Vec<f32>,
}

impl CheckCase {
    /// Runs the reference on seeded noise of `size`.
    pub fn new(name: &'static str, network: Arc<Network>, size: GridShape) -> Result<CheckCase> {
        let volume = generate_noise(size);
        let expected = reference::infer(&network, &Input::from_volume(&volume))?.data;
        Ok(CheckCase { name, network, volume, expected })
    }

    /// Runs `backend`, which must hold this case's network, and calls [`CheckCase::compare_output`].
    pub fn check_backend(&self, backend: &dyn Backend, tolerance: f64) -> Result<f64> {
        let output =
            backend.infer(&Input::from_volume(&self.volume)).with_context(|| format!("check `{}`", self.name))?;
        self.compare_output(&output.data, tolerance)
    }

    /// Returns the relative error of `actual`. Fails if it is NaN or exceeds `tolerance`.
    pub fn compare_output(&self, actual: &[f32], tolerance: f64) -> Result<f64> {
        let (error, subject) = (
            reference::compute_relative_error(actual, &self.expected),
            format!("the relative error of check `{}`", self.name),
        );
        ensure!(
            error <= tolerance,
            Device,
            Mismatch::new(subject, format!("at most {tolerance:.0e}"), format!("{error:.1e}"))
        );
        Ok(error)
    }
}

/// Returns uniform noise between -1 and 1, seeded by the voxel count.
pub fn generate_noise(size: GridShape) -> Volume {
    let mut rng = SmallRng::seed_from_u64(size.iter().product::<usize>() as u64);
    Volume::from_fn(size, |_| rng.random_range(-1.0..1.0))
}

/// Returns a case for each operation, with random weights and up to `channel_count` channels.
///
/// Each length of `size` must be at least 2.
pub fn build_cases(size: GridShape, channel_count: usize) -> Result<Vec<CheckCase>> {
    type AddLayers = fn(&mut LayerListBuilder, usize) -> usize;
    fn add_first_layer(builder: &mut LayerListBuilder, channel_count: usize) -> usize {
        builder.add_convolution("first", &[0], create_relu_convolution(ConvolutionType::Plain, channel_count))
    }
    let definitions: [(&str, AddLayers); 7] = [
        ("stem", |builder, width| {
            builder.add_convolution("stem", &[0], create_relu_convolution(ConvolutionType::Stem, width))
        }),
        ("plain", |builder, width| {
            let x = add_first_layer(builder, width);
            let inner = builder.add_convolution("narrow", &[x], create_relu_convolution(ConvolutionType::Plain, 7));
            builder.add_convolution(
                "wide",
                &[inner],
                Convolution { residual: Some(x), ..create_relu_convolution(ConvolutionType::Plain, width) },
            )
        }),
        ("strided", |builder, width| {
            let x = add_first_layer(builder, 20);
            let x = builder.add_convolution("wide", &[x], create_relu_convolution(ConvolutionType::Strided, width));
            builder.add_convolution("narrow", &[x], create_relu_convolution(ConvolutionType::Strided, 9))
        }),
        ("doubling", |builder, width| {
            let x = builder.add_convolution("stem", &[0], create_relu_convolution(ConvolutionType::Stem, 20));
            let skip = builder.add_convolution("skip", &[x], create_relu_convolution(ConvolutionType::Doubling, width));
            let x = builder.add_convolution(
                "up",
                &[x],
                Convolution { residual: Some(skip), ..create_relu_convolution(ConvolutionType::Doubling, width) },
            );
            builder.add_convolution("neck", &[x], create_relu_convolution(ConvolutionType::Pointwise, width))
        }),
        ("transposed", |builder, width| {
            let x = builder.add_convolution("stem", &[0], create_relu_convolution(ConvolutionType::Stem, 20));
            let skip = builder.add_convolution("skip", &[x], create_relu_convolution(ConvolutionType::Doubling, width));
            builder.add_convolution(
                "up",
                &[x],
                Convolution { residual: Some(skip), ..create_relu_convolution(ConvolutionType::Transposed, width) },
            )
        }),
        ("normalised", |builder, width| {
            let x = builder.add_convolution("first", &[0], create_normalized_convolution(5));
            let y = builder.add_convolution("second", &[x], create_normalized_convolution(width));
            let pooled = builder.add_max_pool("pool", y);
            let up =
                builder.add_convolution("up", &[pooled], create_linear_convolution(ConvolutionType::Transposed, 3));
            builder.add_convolution("merge", &[y, up], create_normalized_convolution(6))
        }),
        ("pooled, transposed and joined", |builder, width| {
            let x = add_first_layer(builder, 12);
            let pooled = builder.add_max_pool("pool", x);
            let up =
                builder.add_convolution("up", &[pooled], create_linear_convolution(ConvolutionType::Transposed, width));
            builder.add_convolution("merge", &[x, up], create_relu_convolution(ConvolutionType::Plain, 6))
        }),
    ];
    let build_case = |(name, add_layers): (&'static str, AddLayers)| {
        let mut builder = LayerListBuilder::default();
        let last_tensor = add_layers(&mut builder, channel_count);
        let mut network = Network::random(builder.finish_with_head(last_tensor, 19), channel_count as u64)?;
        if network.is_quantizable() {
            let ranges = cpu::measure_activation_ranges(&Arc::new(network.clone()), &[&generate_noise(size)])?;
            network = network.with_activation_ranges(ranges)?;
        }
        CheckCase::new(name, Arc::new(network), size)
    };
    definitions.into_iter().map(build_case).collect()
}
