"""Times `crai-batch run` from start to exit, by thread count and by device. benches/gpu.sh runs it."""

import argparse
import os
import resource
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SMALL_MAP = Path(__file__).parent.parent / "manifests/demo/6zcz.mrc.gz"
BATCH_MAPS_PER_THREAD = 16


class Measurement(NamedTuple):
    seconds: float
    user_seconds: float
    system_seconds: float
    page_fault_count: int
    context_switch_count: int


def simulate_map(program: str, structure: str, directory: Path, box_size: int) -> Path:
    """Returns a gzipped map of one particle in noise. A map from an earlier run is reused."""
    options = ["--box", str(box_size), "--voxel-size", "1.05", "--noise", "0.035", "-o", str(directory / str(box_size))]
    if not any((directory / str(box_size)).glob("*.mrc.gz")):
        subprocess.run([program, "simulate", structure, *options], check=True, capture_output=True)
    return next((directory / str(box_size)).glob("*.mrc.gz"))


def write_manifest(path: Path, map_path: Path, map_count: int) -> Path:
    path.write_text("id,map\n" + "".join(f"map{index},{map_path.resolve()}\n" for index in range(map_count)))
    return path


def measure_command(command: list[str]) -> Measurement:
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return Measurement(
        seconds,
        after.ru_utime - before.ru_utime,
        after.ru_stime - before.ru_stime,
        after.ru_minflt - before.ru_minflt,
        after.ru_nvcsw + after.ru_nivcsw - before.ru_nvcsw - before.ru_nivcsw,
    )


def measure_run(program: str, arguments: list[str], repeat_count: int) -> Measurement:
    """Returns the median of `repeat_count` runs, each into a new output directory."""
    measurements = []
    for _ in range(repeat_count):
        with tempfile.TemporaryDirectory() as directory:
            measurements.append(measure_command([program, "run", "-q", "-o", directory, *arguments]))
    return sorted(measurements)[repeat_count // 2]


def print_scaling(name: str, measurements: dict[int, Measurement], maps_per_thread: int = 0) -> None:
    """Prints a row for each thread count. All columns but the speedup and the busy cores are per map."""
    single_thread_seconds = measurements[1].seconds / max(1, maps_per_thread)
    for thread_count, measurement in measurements.items():
        map_count = max(1, maps_per_thread * thread_count)
        seconds, user_seconds, system_seconds, fault_count, switch_count = (value / map_count for value in measurement)
        print(
            f"{name:30}{thread_count:8}{seconds:9.3f}{single_thread_seconds / seconds:9.2f}"
            f"{(user_seconds + system_seconds) / seconds:7.1f}{user_seconds:8.3f}{system_seconds:8.3f}"
            f"{fault_count:8.0f}{switch_count:9.0f}",
            flush=True,
        )


def compare_thread_counts(program: str, directory: Path, medium_map: Path, large_map: Path) -> None:
    core_count = len(os.sched_getaffinity(0))
    thread_counts = sorted({min(count, core_count) for count in (1, 2, 4, core_count)})
    print(f"{'':30} threads  seconds  speedup  cores    user  system  faults switches")
    for name, map_path, maps_per_thread, repeat_count in [
        ("one 320³", medium_map, 0, 3),
        ("one 512³", large_map, 0, 3),
        ("batch of 320³", medium_map, BATCH_MAPS_PER_THREAD, 1),
    ]:
        measurements = {}
        for count in thread_counts:
            manifest = str(write_manifest(directory / "maps.csv", map_path, max(1, maps_per_thread * count)))
            arguments = [manifest, "--device", "cpu", "--threads", str(count)]
            measurements[count] = measure_run(program, arguments, repeat_count)
        print_scaling(name, measurements, maps_per_thread)
    if rapidgzip := shutil.which("rapidgzip"):
        command = [rapidgzip, "--test", str(large_map), "-P"]
        measurements = {count: measure_command([*command, str(count)]) for count in sorted({1, core_count})}
        print_scaling("rapidgzip, inflating one 512³", measurements)
    else:
        print("rapidgzip is not installed; see benches/requirements.txt")


def compare_devices(program: str, directory: Path, medium_map: Path, checkpoint: str) -> None:
    published = ["--model", checkpoint]
    print(f"{'seconds':44}{'cpu':>7}{'cuda':>7}{'auto':>7}  auto / faster")
    for name, map_path, map_count, options, repeat_count in [
        ("1 small map", SMALL_MAP, 1, [], 5),
        ("100 small maps", SMALL_MAP, 100, [], 3),
        ("1000 small maps", SMALL_MAP, 1000, [], 1),
        ("32 maps of 320³", medium_map, 32, [], 1),
        ("1 small map, published network", SMALL_MAP, 1, published, 3),
        ("8 maps of 320³, published network", medium_map, 8, published, 1),
    ]:
        manifest = str(write_manifest(directory / "maps.csv", map_path, map_count))
        cpu, cuda, auto = (
            measure_run(program, [manifest, "--device", device, *options], repeat_count).seconds
            for device in ("cpu", "cuda", "auto")
        )
        print(f"{name:44}{cpu:7.3f}{cuda:7.3f}{auto:7.3f}  {auto / min(cpu, cuda):.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("structure", help="the large maps are simulated from it")
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--devices", metavar="PUBLISHED_CHECKPOINT", help="also compare the devices; needs a GPU")
    arguments = parser.parse_args()
    program, directory = arguments.program, arguments.work_directory
    medium_map, large_map = ThreadPoolExecutor().map(
        lambda box_size: simulate_map(program, arguments.structure, directory, box_size), (320, 512)
    )
    compare_thread_counts(program, directory, medium_map, large_map)
    if arguments.devices:
        print()
        compare_devices(program, directory, medium_map, arguments.devices)


if __name__ == "__main__":
    main()
