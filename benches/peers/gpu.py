"""Times each layer and each network on the GPU beside PyTorch with cuDNN in f16. Run it through benches/gpu.sh.

Both sides replay CUDA graphs, without transfers. A layer is repeated within its graph.

Usage: gpu.py PROGRAM PUBLISHED_CHECKPOINT
"""

import itertools
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import networks
import torch
from torch import Tensor

LAYER_REPEAT_COUNT = 10


def measure_seconds(run: Callable[[], object]) -> float:
    """Returns the median of 21 consecutive runs."""
    for _ in range(3):
        run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(22)]
    events[0].record()
    for event in events[1:]:
        run()
        event.record()
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))) / 1e3


def measure_compiled(function: Callable[..., Tensor], inputs: list[Tensor], repeat_count: int) -> float:
    """Returns the seconds of one call of `function` under torch.compile."""
    torch.compiler.reset()
    compiled = torch.compile(function, dynamic=False)
    for _ in range(3):
        compiled(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeat_count):
            compiled(*inputs)
    return measure_seconds(graph.replay) / repeat_count


def run_devices(program: str, options: list[str]) -> list[Any]:
    """Returns the reports of `devices`. With --all-kernels, the first is the newest kernel set in its lowest precision."""
    command = [program, "devices", "--device", "cuda:0", "--json", *options]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return [json.loads(line) for line in output.splitlines()]


def compare_network(network: networks.Network, reports: list[Any], edge_length: int, has_layer_rows: bool) -> None:
    volume = (torch.rand(1, 1, edge_length, edge_length, edge_length, device="cuda") * 2 - 1).half()
    volume = volume.contiguous(memory_format=torch.channels_last_3d)
    fastest_report = reports[0]
    if has_layer_rows:
        print(f"{'':10}{'ours µs':>9}{'TOP/s':>7}{'compiled':>9}{'ratio':>7}  selected kernel; fastest kernel")
        tensors = network.compute_tensors(volume)
        for layer, (name, seconds, flops) in zip(network.layers, fastest_report["layers"], strict=True):
            peer = measure_compiled(layer.run, [tensors[index] for index in layer.inputs], LAYER_REPEAT_COUNT)
            kernels = [kernel for kernel in fastest_report["kernels"] if kernel["layer"] == name]
            selected = next(kernel for kernel in kernels if kernel["is_selected"])
            fastest = min(kernels, key=lambda kernel: kernel["seconds"])
            print(
                f"{name:10}{seconds * 1e6:9.1f}{flops / seconds / 1e12:7.0f}{peer * 1e6:9.1f}{peer / seconds:7.2f}"
                f"  {selected['kernel']}; {fastest['kernel']} {fastest['seconds'] * 1e6:.1f}"
            )
    peer = measure_compiled(network, [volume], 1)
    print(f"torch.compile: {peer * 1e6:.0f} µs")
    for report in reports:
        seconds, error = report["seconds"], dict(report["checks"])["model"]
        print(f"{report['description']}: {seconds * 1e6:.0f} µs, {peer / seconds:.2f}x, error {error:.1e}", flush=True)


def main() -> None:
    program, checkpoint = sys.argv[1:3]
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    matrix = torch.randn(8192, 8192, device="cuda").half()
    matrix_rate = 2 * 8192**3 / measure_seconds(lambda: matrix @ matrix)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    print(f"matrix rate (8192³, f16): {matrix_rate / 1e12:.0f} TFLOP/s")
    for name, network, options, edge_lengths in [
        ("default", networks.compact(), [], [184, 96]),
        ("published", networks.published(), ["--model", checkpoint], [96, 160]),
    ]:
        network = network.to("cuda", torch.float16).to(memory_format=torch.channels_last_3d)
        for edge_length in edge_lengths:
            print(f"\n{name}, {edge_length}³")
            reports = run_devices(program, [*options, "--size", str(edge_length), "--all-kernels"])
            compare_network(network, reports, edge_length, has_layer_rows=edge_length == edge_lengths[0])
        [report] = run_devices(program, [*options, "--size", "96", "--batch", "8"])
        print(f"\n{name}, batch of 8 × 96³: {report['seconds'] / 8 * 1e6:.0f} µs per map")


if __name__ == "__main__":
    main()
