//! Samples per second in CPU training, beside PyTorch's bf16 on the same networks, batches and cores.
//!
//! usage: cargo bench --bench train      (needs torch in python3)
//!
//! Our steps include the loss, the gradient and the optimizer. Both sides use samples that were generated beforehand.

use std::process::Command;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use crai_batch::geometry::{Kind, Pose, Volume};
use crai_batch::model::Family;
use crai_batch::nn::Device;
use crai_batch::nn::self_check::generate_noise;
use crai_batch::runtime::allocator::HugePageAllocator;
use crai_batch::train::backend::{BackendOptions, TrainingState, open_backend};
use crai_batch::train::recipe::Recipe;
use crai_batch::train::samples::{DataSplit, Label, LabeledMap, Sample, SampleExtent, SampleSource};
use rustix::time::{ClockId, clock_gettime};

#[global_allocator]
static ALLOCATOR: HugePageAllocator = HugePageAllocator;

/// The network, its name in the peer script, the cube side, and the number of timed steps.
const CASES: [(Family, &str, usize, usize); 4] = [
    (Family::Compact, "compact", 48, 9),
    (Family::Compact, "compact", 64, 5),
    (Family::Published, "published", 48, 3),
    (Family::Published, "published", 70, 3),
];

struct ConstantSource(Sample);

impl SampleSource for ConstantSource {
    fn draw_sample(&self, _: DataSplit, _: SampleExtent, _: u64) -> crai_batch::error::Result<Sample> {
        Ok(self.0.clone())
    }

    fn get_map(&self, _: DataSplit, _: u64) -> crai_batch::error::Result<Option<LabeledMap>> {
        Ok(None)
    }
}

fn get_cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

/// Returns the median wall and CPU seconds of `step_count` steps, after one warm-up step.
fn time_backend(recipe: &Recipe, side: usize, step_count: usize) -> Result<[f64; 2]> {
    let create_label = |kind, position| Label { kind, pose: Pose::translation(position, 40.0, position) };
    let source = ConstantSource(Sample {
        input: generate_noise([side; 3]),
        antibodies: vec![create_label(Kind::Fv, 25.0), create_label(Kind::Vhh, 66.0)],
        contents: Some([(); 3].map(|()| Volume::zeros([side / 4; 3]))),
    });
    let options = BackendOptions { device: Device::Cpu, sample_reuse: None };
    let state = TrainingState::new(recipe.initialize_parameters()?);
    let mut backend = open_backend(options, recipe, state, Arc::new(source))?;
    backend.run_step()?;
    let time_step = |_| {
        let (wall_start, cpu_start) = (Instant::now(), get_cpu_seconds());
        backend.run_step().map(|_| [wall_start.elapsed().as_secs_f64(), get_cpu_seconds() - cpu_start])
    };
    let mut times = (0..step_count).map(time_step).collect::<Result<Vec<_>, _>>()?;
    Ok([0, 1].map(|clock| times.select_nth_unstable_by(step_count / 2, |a, b| a[clock].total_cmp(&b[clock])).1[clock]))
}

/// Returns the same two times for PyTorch. `arguments` are the side, the batch size, the steps and the threads.
fn time_pytorch(network_name: &str, arguments: [usize; 4]) -> Result<[f64; 2]> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/train.py");
    let arguments = arguments.map(|argument| argument.to_string());
    let output = Command::new("python3").args([script, network_name]).args(arguments).output()?;
    ensure!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn main() -> Result<()> {
    let (thread_count, target) =
        (rayon::current_num_threads(), Recipe::for_family(Family::Compact).select_cpu_target());
    println!("samples per second (and per CPU second), {}, threads: {thread_count}", target.name());
    println!("{:24}{:>18}{:>18}{:>18}", "", "crai-batch", "PyTorch bf16", "ratio");
    for (family, name, side, step_count) in CASES {
        let recipe = Recipe::for_family(family);
        let batch_size = recipe.batch_size;
        let times = [
            time_backend(&recipe, side, step_count)?,
            time_pytorch(name, [side, batch_size, step_count, thread_count])?,
        ];
        let [rates, peer_rates] = times.map(|clocks| clocks.map(|seconds| batch_size as f64 / seconds));
        let cells = [rates, peer_rates, [rates[0] / peer_rates[0], rates[1] / peer_rates[1]]];
        let cells = cells.map(|[wall, cpu]| format!("{:>18}", format!("{wall:.2} ({cpu:.2})")));
        println!("{:24}{}", format!("{name}, {batch_size} × {side}³"), cells.concat());
    }
    Ok(())
}
