"""Prints the wall and CPU seconds of PyTorch's median training step in bf16, for benches/train.rs.

usage: python3 benches/peers/train.py compact|published SIDE BATCH STEPS THREADS
PyTorch gets the cheapest loss and optimizer: a mean square, and fused Adam.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import networks
import torch
from torch import nn


def add_batch_normalization(net: networks.Network) -> nn.Module:
    """Converts the compact network to the form in which it is trained."""
    norms = nn.ModuleList()
    for convolution in net.parts[:-1]:
        norm = nn.BatchNorm3d(len(convolution.get_parameter("bias")))
        convolution.register_parameter("bias", None)
        convolution.register_forward_hook(lambda _module, _inputs, output, norm=norm: norm(output))
        norms.append(norm)
    net.add_module("norms", norms)
    return net


def create_step(network_name: str, side: int, batch_size: int, device: str) -> Callable[[], None]:
    """Returns a function that runs one eager training step on `batch_size` cubes of `side` voxels."""
    # The published network normalizes each map separately, so its batch is a sum of gradients.
    if network_name == "compact":
        net, samples_per_pass = add_batch_normalization(networks.compact()), batch_size
    else:
        net, samples_per_pass = networks.published(), 1
    net.requires_grad_(True).to(device, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    volumes = torch.rand(samples_per_pass, 1, side, side, side).to(device, memory_format=torch.channels_last_3d)
    optimizer = torch.optim.Adam(net.parameters(), 1e-4, fused=True)

    def run_step() -> None:
        optimizer.zero_grad()
        for _ in range(batch_size // samples_per_pass):
            with torch.autocast(device, torch.bfloat16):
                output = net(volumes)
            output.float().square().mean().backward()
        optimizer.step()

    return run_step


def main() -> None:
    side, batch_size, step_count, thread_count = map(int, sys.argv[2:])
    torch.set_num_threads(thread_count)
    run_step = create_step(sys.argv[1], side, batch_size, "cpu")

    def time_step() -> tuple[float, float]:
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        run_step()
        return time.perf_counter() - wall_start, time.process_time() - cpu_start

    run_step()
    print(json.dumps([statistics.median(clock) for clock in zip(*[time_step() for _ in range(step_count)])]))


if __name__ == "__main__":
    main()
