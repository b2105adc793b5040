//! `crai-batch devices`: checks every backend against the reference, and times it.

use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;

use super::arguments::load_model;
use super::console::{log_line, print_result};
use crate::error::{Classify, ErrorKind, Result, ensure};
use crate::model::Model;
use crate::nn::cuda::{self, CheckErrors, CudaBackend, Gpu, KernelSet, KernelTiming, Precision};
use crate::nn::self_check::{self, CheckCase};
use crate::nn::{Backend, Device, Input, cpu};

#[derive(clap::Args)]
pub struct Args {
    /// Only these backends: cpu, cuda or cuda:N
    #[arg(long, default_value_t)]
    device: Device,
    /// Check and time this model instead of the bundled one
    #[arg(long, value_name = "FILE")]
    model: Option<PathBuf>,
    /// Edge length of the timed cube in 2 Å voxels, a multiple of 8; 0 disables timing
    #[arg(long = "size", value_name = "SIZE", default_value_t = 64, value_parser = clap::value_parser!(u16).range(..=512))]
    edge_length: u16,
    /// Number of maps in the timed batch
    #[arg(long = "batch", value_name = "BATCH", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=8))]
    batch_size: u8,
    /// On a GPU, report every kernel set and precision, and time every tile size
    #[arg(long)]
    all_kernels: bool,
    /// Print a line of JSON for each backend, with every check and every layer's time
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct BackendReport {
    device: String,
    description: String,
    /// Why the backend cannot be used.
    #[serde(rename = "fault")]
    error: Option<String>,
    #[serde(rename = "checks")]
    relative_errors: CheckErrors,
    seconds: Option<f64>,
    flops: Option<f64>,
    /// The measured multiply-add rate of all threads, in operations per second.
    #[serde(rename = "peak")]
    peak_rate: Option<f64>,
    /// The name, seconds and operation count of each layer.
    layers: Vec<(String, f64, f64)>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    kernels: Vec<KernelTiming>,
}

pub fn run(args: Args) -> Result<()> {
    let edge_length = args.edge_length;
    ensure!(edge_length.is_multiple_of(8), InvalidArgument, "--size is {edge_length}, expected a multiple of 8");
    let model = args.model.as_deref().map_or_else(|| Ok(Model::bundled()), load_model)?;
    let model_case = CheckCase::new("model", model.network().clone(), [24, 16, 32])?;
    let mut failure_count = 0;
    let mut report_backend = |device: String, fill_report: &dyn Fn(&mut BackendReport) -> Result<()>| -> Result<()> {
        let mut report = BackendReport { device, ..BackendReport::default() };
        report.error = fill_report(&mut report).err().map(|error| error.to_string());
        failure_count += usize::from(report.error.is_some());
        let line = match args.json {
            true => serde_json::to_string(&report).or_kind(ErrorKind::Internal, || "cannot serialise the report")?,
            false => report.format_line(&args),
        };
        Ok(print_result(&(line + "\n"))?)
    };
    if !matches!(args.device, Device::Cuda(_)) {
        let cases = self_check::build_cases([15, 9, 5], 50)?;
        for target in cpu::CpuTarget::list_for_model(&model) {
            report_backend(target.name(), &|report| {
                report.description = format!("{} threads", rayon::current_num_threads());
                for case in cases.iter().filter(|case| target.supports_network(&case.network)) {
                    let error =
                        case.check_backend(&*target.create_backend(case.network.clone()), target.tolerance())?;
                    report.relative_errors.push((case.name, error));
                }
                report.peak_rate =
                    (edge_length > 0).then(|| rayon::broadcast(|_| target.measure_peak_rate()).iter().sum());
                report.measure_model(
                    &*target.create_backend(model.network().clone()),
                    &model_case,
                    target.tolerance(),
                    &args,
                )
            })?;
        }
    }
    for ordinal in list_gpu_ordinals(args.device)? {
        let device = Device::Cuda(Some(ordinal)).to_string();
        if !args.all_kernels {
            report_backend(device, &|report| {
                let precision = cuda::read_preference()?.1.limit_to_network(model.network());
                report.measure_gpu(cuda::open_checked_gpu(ordinal)?, precision, &model_case, &args)
            })?;
            continue;
        }
        for &kernel_set in KernelSet::list_supported(ordinal)? {
            for &precision in Precision::list_supported(model.network()) {
                report_backend(device.clone(), &|report| {
                    report.measure_gpu(
                        cuda::open_checked_kernel_set(ordinal, kernel_set, precision)?,
                        precision,
                        &model_case,
                        &args,
                    )
                })?;
            }
        }
    }
    ensure!(failure_count == 0, Device, "{failure_count} of the backends cannot be used");
    Ok(())
}

fn list_gpu_ordinals(device: Device) -> Result<std::ops::Range<usize>> {
    Ok(match device {
        Device::Cpu => 0..0,
        Device::Cuda(Some(ordinal)) => ordinal..ordinal.saturating_add(1),
        Device::Cuda(None) => 0..cuda::count_gpus()?,
        Device::Auto => {
            let count = cuda::count_auto_gpus().unwrap_or(0);
            if count == 0 {
                let reason = cuda::count_gpus().err().map(|error| error.to_string());
                log_line(format_args!(
                    "No GPU: {}.",
                    reason.as_deref().unwrap_or("none is allocated to this Slurm job")
                ));
            }
            0..count
        }
    })
}

impl BackendReport {
    fn measure_gpu(
        &mut self,
        checked: (Arc<Gpu>, CheckErrors),
        precision: Precision,
        case: &CheckCase,
        args: &Args,
    ) -> Result<()> {
        let gpu;
        (gpu, self.relative_errors) = checked;
        self.description = format!("{}, {}", gpu.format_description()?, format!("{precision:?}").to_lowercase());
        let backend = CudaBackend::with_precision(&case.network, std::slice::from_ref(&gpu), precision)?;
        self.measure_model(&backend, case, precision.get_tolerance(), args)?;
        if args.all_kernels {
            cuda::check_case(&gpu, case, precision, precision.get_tolerance())?;
            if args.edge_length > 0 {
                let volume = self_check::generate_noise([args.edge_length.into(); 3]);
                self.kernels = backend.time_kernels(&Input::from_volume(&volume), args.batch_size.into())?;
            }
        }
        Ok(())
    }

    fn measure_model(&mut self, backend: &dyn Backend, case: &CheckCase, tolerance: f64, args: &Args) -> Result<()> {
        self.relative_errors.push((case.name, case.check_backend(backend, tolerance)?));
        if args.edge_length > 0 {
            let (network, volume) = (&case.network, self_check::generate_noise([args.edge_length.into(); 3]));
            let timing = backend.measure_timing(&Input::from_volume(&volume), args.batch_size.into())?;
            let flops: Vec<f64> =
                network.count_flops(volume.size)?.iter().map(|n| n * f64::from(args.batch_size)).collect();
            (self.seconds, self.flops) = (Some(timing.total_seconds), Some(flops.iter().sum()));
            let layers = network.layers().iter().zip(timing.layer_seconds).zip(flops);
            self.layers = layers.map(|((layer, seconds), flops)| (layer.name.clone(), seconds, flops)).collect();
        }
        Ok(())
    }

    fn format_line(&self, args: &Args) -> String {
        let mut line = format!("{:16} ", self.device);
        if let Some(error) = &self.error {
            return line + "cannot be used: " + error;
        }
        let max_error = self.relative_errors.iter().map(|check| check.1).fold(0.0, f64::max);
        line += &format!("{}; matches the reference to {max_error:.0e}", self.description);
        if let (Some(seconds), Some(flops)) = (self.seconds, self.flops) {
            let (count, length, rate) = (args.batch_size, args.edge_length, flops / seconds);
            line += &format!("; {count} × {length}³ voxels in {:.2} ms, {:.0} GFLOP/s", seconds * 1e3, rate / 1e9);
            line += &self.peak_rate.map_or(String::new(), |peak| format!(" ({:.0}% of peak)", 100.0 * rate / peak));
        }
        for KernelTiming { layer, kernel, seconds, is_selected } in &self.kernels {
            let marker = if *is_selected { " (selected)" } else { "" };
            line += &format!("\n  {layer:12} {kernel:24} {:8.1} µs{marker}", seconds * 1e6);
        }
        line
    }
}
