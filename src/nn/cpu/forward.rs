//! Inference: executes a network's schedule with one instruction set.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use rayon::prelude::*;

use crate::error::Result;
use crate::geometry::{GridShape, Volume};
use crate::nn::cpu::conv::Algorithm;
use crate::nn::cpu::elementwise;
use crate::nn::cpu::isa::Simd;
use crate::nn::cpu::normalization::Affine;
use crate::nn::cpu::operands::Operands;
use crate::nn::cpu::tensor::{Layout, RingBuffers, TensorView};
use crate::nn::quantize::INPUT_QUANTIZATION_FACTOR;
use crate::nn::schedule::{Schedule, Step};
use crate::nn::{Backend, Input, Network, Output, Timing};

pub struct CpuBackend<S: Simd> {
    network: Arc<Network>,
    algorithms: Vec<Algorithm<S>>,
    /// Output planes per slab. Only tests override the computed value.
    slab: Option<usize>,
}

/// A completed step of a layer.
struct CompletedStep<'a> {
    layer: usize,
    seconds: f64,
    target: TensorView<'a>,
    planes: Range<usize>,
}

impl<S: Simd> CpuBackend<S> {
    /// Packs the weights. Panics unless the instruction set is available and, for an integer target, `network` has
    /// activation ranges.
    pub fn new(network: Arc<Network>, slab: Option<usize>) -> CpuBackend<S> {
        assert!(S::is_available() && (network.has_activation_ranges() || !S::IS_INTEGER));
        let network = if S::IS_INTEGER { Arc::new(network.rescale_for_int8()) } else { network };
        let layers = (0..network.layers().len()).into_par_iter().with_max_len(1);
        CpuBackend {
            algorithms: layers.map(|layer| Algorithm::for_inference(&network, layer)).collect(),
            network,
            slab,
        }
    }

    fn build_schedule(&self, input: GridShape) -> Result<Schedule> {
        // Thin slabs stay in the cache, but each step needs enough cells to amortize the cost of scheduling threads.
        let (min_cell_count, cells_per_plane) =
            (2048 * S::PACKING * rayon::current_num_threads().min(8), (input[0] * input[1] / 16).max(1));
        let slab = self.slab.unwrap_or(min_cell_count.div_ceil(cells_per_plane).next_multiple_of(2));
        Schedule::new(&self.network, input, slab, |tensor, size| {
            Layout::for_tensor::<S>(&self.network, tensor, size).get_plane_bytes()
        })
    }

    fn can_defer_normalization(&self, tensor: usize) -> bool {
        self.network.layers().iter().zip(&self.algorithms).all(|(layer, algorithm)| {
            layer.residual() != Some(tensor) && (algorithm.can_normalize_inputs() || !layer.inputs.contains(&tensor))
        })
    }

    fn run(&self, input: &Input, mut observe_step: impl FnMut(CompletedStep)) -> Result<Output> {
        let (network, schedule) = (&*self.network, self.build_schedule(input.size)?);
        let buffers = RingBuffers::new::<S>(network, &schedule)?;
        let output_index = network.output_index();
        let mut output = Output::zeros(schedule.rings[output_index].size, network.channels(output_index));
        let mut deferred_normalizations = vec![Vec::new(); output_index];
        let input_scale = if S::IS_INTEGER { INPUT_QUANTIZATION_FACTOR } else { 1.0 };
        let input =
            Input { scale: input.scale * input_scale, clamp: input.clamp.map(|limit| limit * input_scale), ..*input };
        for step in &schedule.steps {
            // SAFETY: `new` checked the instruction set, and `Network` checked that the tensor shapes of each layer
            // match. The schedule writes each plane before it is read, and no step reads and writes the same buffer.
            unsafe {
                match step.clone() {
                    Step::Load(planes) => elementwise::load_input::<S>(&input, &buffers.get_view(0), planes),
                    Step::Store(planes) => {
                        elementwise::store_output(&buffers.get_view(output_index), planes, &mut output)
                    }
                    Step::Layer(layer, planes) => {
                        let start = Instant::now();
                        let operands = Operands::for_layer(network, layer, &buffers, &deferred_normalizations);
                        let sums = self.algorithms[layer].run(&operands, planes.clone());
                        if operands.computes_sums {
                            let affines = Affine::for_blocks(&operands.target, &sums, network.weights(layer));
                            if self.can_defer_normalization(layer + 1) {
                                deferred_normalizations[layer + 1] = affines;
                            } else {
                                elementwise::normalize_in_place::<S>(&operands.target, &affines);
                            }
                        }
                        observe_step(CompletedStep {
                            layer,
                            seconds: start.elapsed().as_secs_f64(),
                            target: operands.target,
                            planes,
                        });
                    }
                }
            }
        }
        Ok(output)
    }

    /// Returns the maximum of each channel of each hidden layer over `inputs`.
    pub fn measure_activation_ranges(&self, inputs: &[&Volume]) -> Result<Vec<Vec<f32>>> {
        let hidden = 1..self.network.output_index();
        let zeros = || hidden.clone().map(|tensor| vec![0f32; self.network.channels(tensor)]).collect::<Vec<_>>();
        let measure = |volume: &&Volume| {
            let mut ranges = zeros();
            self.run(&Input::from_volume(volume), |completed| {
                if let Some(range) = ranges.get_mut(completed.layer) {
                    // SAFETY: the step has just written these planes, and nothing writes during the callback.
                    unsafe { elementwise::update_channel_maxima::<S>(range, &completed.target, completed.planes) };
                }
            })?;
            Ok(ranges)
        };
        inputs.par_iter().map(measure).try_reduce(zeros, |mut merged, other| {
            merged.iter_mut().flatten().zip(other.concat()).for_each(|(maximum, value)| *maximum = maximum.max(value));
            Ok(merged)
        })
    }
}

impl<S: Simd> Backend for CpuBackend<S> {
    fn get_name(&self) -> String {
        format!("cpu:{}", S::NAME)
    }

    fn estimate_host_bytes(&self, input: GridShape) -> u64 {
        // An unsupported input size fails before any allocation.
        let Ok(schedule) = self.build_schedule(input) else { return 0 };
        (schedule.get_total_bytes() + schedule.get_output_bytes(&self.network)) as u64
    }

    fn infer(&self, input: &Input) -> Result<Output> {
        // Entering the pool once avoids a thread handoff at every step.
        rayon::scope(|_| self.run(input, |_| ()))
    }

    fn measure_timing(&self, input: &Input, batch: usize) -> Result<Timing> {
        let time_pass = || {
            let (start, mut layers) = (Instant::now(), vec![0.0; self.algorithms.len()]);
            for _ in 0..batch {
                rayon::scope(|_| self.run(input, |completed| layers[completed.layer] += completed.seconds))?;
            }
            Ok(Timing { layer_seconds: layers, total_seconds: start.elapsed().as_secs_f64() })
        };
        Ok(Timing::compute_median(&(0..5).map(|_| time_pass()).collect::<Result<Vec<_>>>()?))
    }
}
