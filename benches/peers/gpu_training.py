"""Prints the training rate of `train --device cuda` beside that of eager PyTorch with cuDNN, on the same GPU.

usage: python3 benches/peers/gpu_training.py PROGRAM STRUCTURES WORK_DIRECTORY
Our steps are those of the command, with its loss, optimizer and simulated samples. PyTorch reuses one random batch.
"""

import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet
import torch

from train import create_step

# Network, cube side, batch size and step count. The second half of the steps is timed, once the sample ring is full.
CASES = [
    ("compact", 32, 16, 1600),
    ("compact", 48, 16, 1000),
    ("compact", 64, 16, 800),
    ("published", 48, 4, 120),
    ("published", 96, 4, 60),
]
# With the highest reuse the GPU limits the rate. The default needs more cores to simulate samples.
REUSE_OPTIONS = [["--sample-reuse", "24"], []]
PYTORCH_SECONDS = 0.5


def time_program(arguments: list[str], output_directory: Path) -> float:
    """Returns the mean seconds of a step in the second half of a training."""
    options = ["--device", "cuda", "--validation-samples", "1", "--calibration-maps", "0"]
    result = subprocess.run([*arguments, *options, "--output", output_directory], capture_output=True, check=False)
    if result.returncode != 0:
        sys.exit(result.stderr.decode())
    rows = pyarrow.parquet.read_table(output_directory / "curves.parquet").to_pylist()
    seconds = [float(row["seconds"]) for row in rows if row["part"] == "training"]
    return sum(seconds[len(seconds) // 2 :]) / (len(seconds) // 2)


def time_pytorch(network_name: str, side: int, batch_size: int) -> float:
    """Returns the mean seconds of a step, without synchronization between steps."""
    run_step = create_step(network_name, side, batch_size, "cuda")
    for _ in range(5):
        run_step()
    torch.cuda.synchronize()
    start_time, step_count = time.perf_counter(), 0
    while time.perf_counter() - start_time < PYTORCH_SECONDS:
        run_step()
        step_count += 1
    torch.cuda.synchronize()
    return (time.perf_counter() - start_time) / step_count


def main() -> None:
    program, structures, work_directory = sys.argv[1:]
    torch.backends.cudnn.benchmark = True
    print(f"Samples per second on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"{'':24}{'reuse 24':>12}{'default':>12}{'PyTorch':>12}{'ratio':>8}{'default':>8}")
    for network_name, side, batch_size, step_count in CASES:
        arguments = [program, "train", "--structures", structures, "--network", network_name]
        arguments += ["--side", str(side), "--batch", str(batch_size), "--steps", str(step_count)]
        seconds = [
            time_program([*arguments, *options], Path(work_directory, f"{network_name}-{side}-{index}"))
            for index, options in enumerate(REUSE_OPTIONS)
        ]
        peer_seconds = time_pytorch(network_name, side, batch_size)
        rates = "".join(f"{batch_size / value:12.0f}" for value in [*seconds, peer_seconds])
        ratios = "".join(f"{peer_seconds / value:8.2f}" for value in seconds)
        print(f"{f'{network_name}, {batch_size} × {side}³':24}{rates}{ratios}", flush=True)


if __name__ == "__main__":
    main()
