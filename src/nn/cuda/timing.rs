//! Timing of layers and networks by graph replay.

use std::sync::Arc;

use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaGraph, CudaStream};

use super::batch_queue::run_unqueued;
use super::forward::ForwardPass;
use super::launch::MAX_BATCH_SIZE;
use super::selection::KernelChoice;
use super::weights::DeviceNetwork;
use crate::error::{Mismatch, Result, ensure};
use crate::nn::backend::{Input, Timing};

/// A layer is launched this often in one graph, so that the cost of starting the graph is negligible.
const LAYER_REPEAT_COUNT: usize = 10;

/// The duration of one layer with one kernel.
#[derive(Clone, Debug, serde::Serialize)]
pub struct KernelTiming {
    /// The name of the layer.
    pub layer: String,
    /// The name of the kernel.
    pub kernel: &'static str,
    /// The median duration.
    pub seconds: f64,
    /// Whether inference selects this kernel for this size.
    pub is_selected: bool,
}

/// A pass that has run once, so that its inputs are on the device.
struct Benchmark {
    pass: ForwardPass,
    stream: Arc<CudaStream>,
}

impl Benchmark {
    fn new(network: &Arc<DeviceNetwork>, input: &Input, batch_size: usize, choice: KernelChoice) -> Result<Benchmark> {
        let error = Mismatch::new("batch_size", format!("1 to {MAX_BATCH_SIZE}"), batch_size);
        ensure!((1..=MAX_BATCH_SIZE).contains(&batch_size), InvalidArgument, error);
        let stream = network.gpu.context.new_stream()?;
        let mut pass = ForwardPass::new(network, &stream, &vec![input.size; batch_size], usize::MAX, choice)?;
        run_unqueued(&mut pass, &network.network, input, batch_size)?;
        Ok(Benchmark { pass, stream })
    }

    /// Returns the median seconds of `sample_count` consecutive replays of `graph`.
    fn time_graph(&self, graph: &CudaGraph, sample_count: usize) -> Result<f64> {
        let replay = |_| graph.launch().and_then(|()| self.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT)));
        let events = (0..=sample_count).map(replay).collect::<Result<Vec<_>, _>>()?;
        let durations = events.windows(2).map(|pair| pair[0].elapsed_ms(&pair[1]));
        let mut milliseconds = durations.collect::<Result<Vec<_>, _>>()?;
        milliseconds.sort_by(f32::total_cmp);
        Ok(f64::from(milliseconds[sample_count / 2]) / 1e3)
    }

    fn time_layer(&self, layer: usize) -> Result<f64> {
        // Tensors share buffers, so the earlier layers must run again. Their cost is then subtracted.
        let earlier_launches = || self.pass.iter_launches().filter(|launch| launch.layer <= layer);
        let own_launches = || earlier_launches().filter(|launch| launch.layer == layer);
        let repeats = (0..LAYER_REPEAT_COUNT).flat_map(|_| own_launches());
        let with_repeats = self.time_graph(&self.pass.capture_graph(earlier_launches().chain(repeats))?, 5)?;
        let without_repeats = self.time_graph(&self.pass.capture_graph(earlier_launches())?, 5)?;
        Ok((with_repeats - without_repeats) / LAYER_REPEAT_COUNT as f64)
    }

    fn get_kernel_name(&self, layer: usize) -> &'static str {
        self.pass.iter_launches().find(|launch| launch.layer == layer).map_or("", |launch| launch.kernel.name)
    }
}

/// Measures each layer and the whole network on `batch_size` copies of `input`.
pub fn time_network(network: &Arc<DeviceNetwork>, input: &Input, batch_size: usize) -> Result<Timing> {
    let benchmark = Benchmark::new(network, input, batch_size, KernelChoice::Fastest)?;
    let total_seconds = benchmark.time_graph(&benchmark.pass.capture_graph(benchmark.pass.iter_launches())?, 21)?;
    let layers = (0..network.layers.len()).map(|layer| benchmark.time_layer(layer));
    Ok(Timing { layer_seconds: layers.collect::<Result<_>>()?, total_seconds })
}

/// Measures each layer with every kernel that can compute it.
pub fn time_kernels(network: &Arc<DeviceNetwork>, input: &Input, batch_size: usize) -> Result<Vec<KernelTiming>> {
    let selected = Benchmark::new(network, input, batch_size, KernelChoice::Fastest)?;
    let mut timings = vec![Vec::<KernelTiming>::new(); network.layers.len()];
    for candidate in 0..network.count_kernel_candidates() {
        let benchmark = Benchmark::new(network, input, batch_size, KernelChoice::Candidate(candidate))?;
        for (layer, timings) in timings.iter_mut().enumerate() {
            let kernel = benchmark.get_kernel_name(layer);
            if timings.iter().all(|timing| timing.kernel != kernel) {
                timings.push(KernelTiming {
                    layer: network.network.layers()[layer].name.clone(),
                    kernel,
                    seconds: benchmark.time_layer(layer)?,
                    is_selected: kernel == selected.get_kernel_name(layer),
                });
            }
        }
    }
    Ok(timings.concat())
}
