//! Prints the processor seconds of the fastest of several detections in a map that is already in memory: without,
//! and then with, the placement of whole antibodies. It is the reference of `python_overhead.py`.
//!
//! Usage: `detect_volume FILE EDGE_LENGTH VOXEL_SIZE REPEAT_COUNT`, where the file holds a cube of raw `f32` values.

use anyhow::{Result, bail};
use crai_batch::runtime::allocator::HugePageAllocator;
use crai_batch::{
    DensityMap, DetectOptions, Detector, DetectorSettings, Device, Model, ModelSet, Placement, Point, ScreenedMap,
    Volume,
};
use rustix::time::{ClockId, clock_gettime};

#[global_allocator]
static ALLOCATOR: HugePageAllocator = HugePageAllocator;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let [path, edge_length, voxel_size, repeat_count] = &arguments[..] else { bail!("run benches/python_overhead.py") };
    let volume = Volume { size: [edge_length.parse()?; 3], data: bytemuck::pod_collect_to_vec(&std::fs::read(path)?) };
    let placement = Placement::from_cubic_voxels(Point::origin(), voxel_size.parse()?);
    let detector = Detector::open(Model::bundled(), Device::Cpu, DetectorSettings::default())?;
    let mut min_seconds = [f64::INFINITY; 2];
    for _ in 0..repeat_count.parse()? {
        let start = get_cpu_seconds();
        let ScreenedMap { result, prepared, .. } =
            detector.screen_values(volume.size, &volume.data, &placement, &DetectOptions::default())?;
        min_seconds[0] = min_seconds[0].min(get_cpu_seconds() - start);
        let (grid, grid_to_map) = prepared.get_density();
        let map = DensityMap { grid, grid_to_map };
        ModelSet::default().build_complex(&map, &result.list_poses(), &[], prepared.get_templates());
        min_seconds[1] = min_seconds[1].min(get_cpu_seconds() - start);
    }
    println!("{} {}", min_seconds[0], min_seconds[1]);
    Ok(())
}

fn get_cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}
