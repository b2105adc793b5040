//! Compares the loss and optimizer kernels with their CPU versions, on a small network.

use rand::{Rng, SeedableRng, rngs::SmallRng};

use super::batch::{DeviceBatch, EncodedSample, RotatedSample, encode_descriptors};
use super::learner::DeviceLearner;
use super::rotation::CubeRotation;
use crate::detect::CELL_LENGTH_VOXELS;
use crate::error::{Result, ensure};
use crate::geometry::{Kind, Volume, create_pose};
use crate::model::Family;
use crate::model::architecture::{COMPACT_OUTPUT_CHANNELS, add_batch_normalization};
use crate::nn::builder::{LayerListBuilder, create_relu_convolution};
use crate::nn::cuda::backward::{DeviceBuffer, TrainingDevice};
use crate::nn::reference::compute_relative_error;
use crate::nn::{ConvolutionType, Parameters, TensorRole, Tensors};
use crate::train::backend::optimizer::update_parameters;
use crate::train::backend::state::TrainingState;
use crate::train::loss::LossTerms;
use crate::train::recipe::Recipe;
use crate::train::samples::{Label, Sample};
use crate::train::symmetry::WeightTies;

/// The largest relative error of the loss, whose gradient is rounded to bf16, and of an update.
const TOLERANCE: f64 = 0.01;
const SIDE: usize = 16;

/// Checks the loss and optimizer kernels. Returns the largest relative error.
pub fn check_loss_and_optimizer(device: &TrainingDevice) -> Result<f64> {
    let mut rng = SmallRng::seed_from_u64(1);
    let mut builder = LayerListBuilder::default();
    let stem = builder.add_convolution("stem", &[0], create_relu_convolution(ConvolutionType::Stem, 20));
    let strided = builder.add_convolution("strided", &[stem], create_relu_convolution(ConvolutionType::Strided, 40));
    let neck = builder.add_convolution("neck", &[strided], create_relu_convolution(ConvolutionType::Pointwise, 50));
    let parameters =
        Parameters::initialize(add_batch_normalization(builder.finish_with_head(neck, COMPACT_OUTPUT_CHANNELS)), 1)?;
    let recipe = Recipe { learning_rate: 0.5, ..Recipe::for_family(Family::Compact) };
    let mut state = TrainingState { step: 20, ..TrainingState::new(parameters) };
    state.first_moments = create_random_tensors(&state.parameters, -0.1..0.1, &mut rng);
    state.second_moments = create_random_tensors(&state.parameters, 0.01..0.02, &mut rng);
    let mut gradient = create_random_tensors(&state.parameters, -1.0..1.0, &mut rng);

    let mut max_error = 0f64;
    let mut compare = |subject: &str, actual: &[f32], expected: &[f32]| {
        let error = compute_relative_error(actual, expected);
        ensure!(
            error <= TOLERANCE,
            Device,
            "the self-check failed: the {subject} has a relative error of {error:.1e}, above {TOLERANCE}"
        );
        max_error = max_error.max(error);
        Ok(())
    };

    // The host's loss reads the same network output, so both backward passes must agree.
    let (batch, _buffers) = upload_random_batch(device, &mut rng)?;
    let compute_loss = |has_device_loss| -> Result<_> {
        let mut learner = DeviceLearner::new(device, &recipe, &state)?;
        learner.has_device_loss = has_device_loss;
        // SAFETY: `_buffers` outlives the learner.
        unsafe { learner.compute_gradient(device, &batch) }?;
        let head_gradient = learner.optimizer.parameters.download_gradients()?[(3, TensorRole::Weight)].to_vec();
        learner.optimizer.parameters.upload_gradients(&gradient)?;
        learner.update_parameters(device, state.step + 1)?;
        let (LossTerms { occupancy, offset, direction, twist, kind, contents, .. }, norm) = learner.wait_for_step()?;
        Ok((learner, head_gradient, [occupancy, offset, direction, twist, kind, contents], norm))
    };
    let (_, expected_gradient, expected_terms, _) = compute_loss(false)?;
    let (learner, actual_gradient, actual_terms, actual_norm) = compute_loss(true)?;
    for (index, (actual, expected)) in actual_terms.into_iter().zip(expected_terms).enumerate() {
        compare(&format!("loss term {index}"), &[actual as f32], &[expected as f32])?;
    }
    let row_length = actual_gradient.len() / COMPACT_OUTPUT_CHANNELS;
    for (channel, (actual, expected)) in
        actual_gradient.chunks(row_length).zip(expected_gradient.chunks(row_length)).enumerate()
    {
        compare(&format!("loss gradient of channel {channel}"), actual, expected)?;
    }

    let (actual, mut expected) = (learner.download_state(state.step + 1)?, state.clone());
    WeightTies::new(&state.parameters).average_orbits(&mut gradient);
    let expected_norm = update_parameters(&recipe, &mut expected, &gradient)?;
    compare("gradient norm", &[actual_norm as f32], &[expected_norm as f32])?;
    for key in gradient.keys() {
        let get_update = |updated: &TrainingState| -> Vec<f32> {
            updated.parameters.values[key]
                .iter()
                .zip(&state.parameters.values[key])
                .map(|(new, old)| new - old)
                .collect()
        };
        compare(&format!("update of {key:?}"), &get_update(&actual), &get_update(&expected))?;
        compare(&format!("first moment of {key:?}"), &actual.first_moments[key], &expected.first_moments[key])?;
        compare(&format!("second moment of {key:?}"), &actual.second_moments[key], &expected.second_moments[key])?;
    }
    Ok(max_error)
}

fn create_random_tensors(parameters: &Parameters, range: std::ops::Range<f32>, rng: &mut SmallRng) -> Tensors {
    let mut tensors = parameters.values.zeros_like();
    tensors.iter_mut().flatten().for_each(|value| *value = rng.random_range(range.clone()));
    tensors
}

/// Returns a batch with and without labels and contents, and the buffers that it addresses.
fn upload_random_batch(device: &TrainingDevice, rng: &mut SmallRng) -> Result<(DeviceBatch, Vec<DeviceBuffer>)> {
    let (mut samples, mut buffers) = (Vec::new(), Vec::new());
    for (label_count, has_contents, rotation_index) in [(3, true, 17), (0, true, 6), (2, false, 23)] {
        let mut create_volume = |side| Volume::from_fn([side; 3], |_| rng.random());
        let (input, contents) =
            (create_volume(SIDE), has_contents.then(|| [SIDE / CELL_LENGTH_VOXELS; 3].map(&mut create_volume)));
        let create_label = |index: usize| Label {
            kind: Kind::ALL[index % 2],
            pose: create_pose([(); 3].map(|()| rng.random_range(-6.0..36.0)), rng.random()),
        };
        let sample =
            EncodedSample::new(Sample { input, antibodies: (0..label_count).map(create_label).collect(), contents });
        let buffer = DeviceBuffer::from_slice(&device.stream, &sample.bytes)?;
        let rotation = CubeRotation::from_index(rotation_index);
        samples.push(RotatedSample { address: buffer.address, annotations: sample.annotations, rotation });
        buffers.push(buffer);
    }
    let descriptors = DeviceBuffer::from_slice(&device.stream, &encode_descriptors(&samples))?;
    let batch = DeviceBatch { samples, descriptor_address: descriptors.address };
    buffers.push(descriptors);
    Ok((batch, buffers))
}
