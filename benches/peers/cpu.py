"""Times both networks on the CPU beside PyTorch, ONNX Runtime and OpenVINO, on the same cores.

usage: python3 benches/peers/cpu.py [PROGRAM]
It needs the packages of benches/requirements.txt; uninstall openvino-telemetry, which they bring.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace

import mrcfile
import networks
import nncf
import numpy as np
import onnxruntime
import onnxruntime.quantization
import openvino
import torch
from numpy.typing import NDArray

SIZE = 96
MAPS = 8


def measure_seconds(run: Callable[[], object]) -> float:
    """The median of five runs, after one to warm up."""

    def once() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    once()
    return statistics.median(once() for _ in range(5))


def time_integer_peers(onnx: Path, volume: NDArray[np.float32]) -> Iterator[tuple[str, float]]:
    """Every layer in int8. Whether that preserves the detections is not checked."""
    quantised = nncf.quantize(openvino.Core().read_model(onnx), nncf.Dataset([volume]), subset_size=1)
    model = openvino.Core().compile_model(quantised, "CPU")
    yield "OpenVINO int8", measure_seconds(lambda: model(volume))
    samples, path = iter([{"volume": volume}]), onnx.with_suffix(".int8.onnx")
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    onnxruntime.quantization.quantize_static(
        onnx, path, reader, activation_type=onnxruntime.quantization.QuantType.QUInt8
    )
    session = onnxruntime.InferenceSession(path)
    yield "ONNX Runtime int8", measure_seconds(lambda: session.run(None, {"volume": volume}))


def time_peers(net: networks.Network, onnx: Path, allows_reduced_precision: bool) -> Iterator[tuple[str, float]]:
    volume = torch.rand(1, 1, SIZE, SIZE, SIZE)
    torch.onnx.export(net, (volume,), onnx, input_names=["volume"], dynamo=False)
    capabilities = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    floats = ["f32", "bf16"] if allows_reduced_precision and "BF16" in capabilities else ["f32"]
    for precision in floats:
        model = openvino.Core().compile_model(onnx, "CPU", {"INFERENCE_PRECISION_HINT": precision})
        yield f"OpenVINO {precision}", measure_seconds(lambda model=model: model(volume.numpy()))  # type: ignore[misc]
    session = onnxruntime.InferenceSession(onnx)
    yield "ONNX Runtime f32", measure_seconds(lambda: session.run(None, {"volume": volume.numpy()}))
    if allows_reduced_precision:
        yield from time_integer_peers(onnx, volume.numpy())
    for precision in floats:
        kind = torch.float32 if precision == "f32" else torch.bfloat16
        net = net.to(kind).to(memory_format=torch.channels_last_3d)
        volume = volume.to(dtype=kind, memory_format=torch.channels_last_3d)
        yield f"PyTorch {precision}", measure_seconds(lambda net=net, volume=volume: net(volume))  # type: ignore[misc]


def time_command_line(program: str, checkpoint: Path, directory: Path, maps: int) -> float:
    """Seconds a map from start to exit, on maps that the paper's preparation crops to SIZE³."""
    inputs = Path(tempfile.mkdtemp(dir=directory))
    for number in range(maps):
        density = np.random.default_rng(number).random((SIZE + 1,) * 3, dtype=np.float32)
        mrcfile.write(inputs / f"{number}.mrc", density, voxel_size=2.0)
    command = [
        program,
        "run",
        str(inputs),
        "--model",
        str(checkpoint),
        "--no-fit",
        "--count",
        "1",
        "--device",
        "cpu",
        "-q",
    ]
    return measure_seconds(lambda: subprocess.run([*command, "-o", tempfile.mkdtemp(dir=directory)], check=True)) / maps


def main() -> None:
    program = sys.argv[1] if len(sys.argv) > 1 else "target/release/crai-batch"
    torch.set_grad_enabled(False)
    print(f"{SIZE}³ voxels on {len(os.sched_getaffinity(0))} cores")
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        checkpoint = directory / "published.pth"
        torch.save(networks.published().export_checkpoint(), checkpoint)
        # The published network is 4% off in bf16.
        for name, net, model, allows_reduced_precision in [
            ("default", networks.compact(), [], True),
            ("published", networks.published(), ["--model", str(checkpoint)], False),
        ]:
            command = [program, "devices", "--device", "cpu", "--json", "--size", str(SIZE), *model]
            ours = [json.loads(line) for line in subprocess.check_output(command).splitlines()]
            times = [
                (f"{row['device']} ({row['flops'] / row['seconds'] / row['peak']:.0%} of peak)", row["seconds"])
                for row in ours
            ]
            if model:
                times += [
                    (f"run, {n} at once", time_command_line(program, checkpoint, directory, n)) for n in (1, MAPS)
                ]
            print(f"\n{name:34}{'ms':>8}{'GFLOP/s':>9}{'÷ ours':>8}")
            for label, seconds in [*times, *time_peers(net, directory / f"{name}.onnx", allows_reduced_precision)]:
                print(
                    f"{label:34}{seconds * 1e3:8.1f}{ours[0]['flops'] / seconds / 1e9:9.0f}{seconds / times[0][1]:8.2f}"
                )


if __name__ == "__main__":
    main()
