"""Both networks in PyTorch, with random weights, written from their descriptions in docs/models.md."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Layer:
    name: str
    run: Callable[..., Tensor]
    inputs: list[int]  # 0 is the network's input, and i + 1 the output of layer i


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers: list[Layer] = []
        self.parts = nn.ModuleList()
        self.keys: list[str] = []

    def register_module_as(self, key: str, module: nn.Module) -> Any:
        self.parts.append(module)
        self.keys.append(key)
        return module

    def add_layer(self, name: str, run: Callable[..., Tensor], *inputs: int) -> int:
        self.layers.append(Layer(name, run, list(inputs)))
        return len(self.layers)

    def compute_tensors(self, volume: Tensor) -> list[Tensor]:
        tensors = [volume]
        for layer in self.layers:
            tensors.append(layer.run(*[tensors[i] for i in layer.inputs]))
        return tensors

    def forward(self, volume: Tensor) -> Tensor:
        return self.compute_tensors(volume)[-1]

    def export_checkpoint(self) -> dict[str, Tensor]:
        return {f"{key}.{k}": v for key, part in zip(self.keys, self.parts) for k, v in part.state_dict().items()}


def compact() -> Network:
    net = Network()

    def add_convolution(name: str, x: int, inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> int:
        part = net.register_module_as(name, nn.Conv3d(inputs, outputs, kernel, stride, min(kernel - 1, 1)))
        return net.add_layer(name, lambda x: part(x).relu_(), x)

    def add_block(name: str, x: int, width: int) -> int:
        inner = add_convolution(f"{name}1", x, width, width)
        part = net.register_module_as(f"{name}2", nn.Conv3d(width, width, 3, padding=1))
        return net.add_layer(f"{name}2", lambda inner, x: part(inner).add_(x).relu_(), inner, x)

    x = add_convolution("fine", add_convolution("stem", 0, 1, 32, 4, 2), 32, 32)
    x = add_block("mid", add_convolution("down1", x, 32, 64, stride=2), 64)
    y = add_block("deep", add_convolution("down2", x, 64, 128, stride=2), 128)
    up = net.register_module_as("up", nn.ConvTranspose3d(128, 64, 3, 2, 1, 1))
    x = net.add_layer("up", lambda y, x: up(y).add_(x).relu_(), y, x)
    x = add_convolution("neck", add_block("out", x, 64), 64, 128, 1)
    net.add_layer("head", net.register_module_as("head", nn.Conv3d(128, 20, 1)), x)
    return initialize_weights(net)


def published() -> Network:
    """Returns the U-Net for a batch of one, where batch normalisation is cuDNN's fastest instance normalisation."""
    net = Network()

    def add_unit(name: str, key: str, i: int, sources: list[int], inputs: int, outputs: int) -> int:
        conv = net.register_module_as(f"{key}.module_dict.conv_{i}", nn.Conv3d(inputs, outputs, 3, padding=1))
        norm = net.register_module_as(f"{key}.module_dict.bn_{i}", nn.BatchNorm3d(outputs, track_running_stats=False))
        prelu = net.register_module_as(f"{key}.module_dict.prelu_{i}", nn.PReLU())
        return net.add_layer(f"{name}.{i}", lambda *parts: prelu(norm(conv(concatenate(*parts)))), *sources)

    def add_block(name: str, key: str, sources: list[int], inputs: int, outputs: int, depth: int = 3) -> int:
        x = add_unit(name, key, 0, sources, inputs, outputs)
        for i in range(1, depth):
            x = add_unit(name, key, i, [x], outputs, outputs)
        return x

    levels = [add_block("level0", "encoder.module_dict.block_0", [0], 1, 32)]
    for level in (1, 2, 3):
        x = net.add_layer(f"pool{level}", lambda x: F.max_pool3d(x, 2), levels[-1])
        levels.append(add_block(f"level{level}", f"encoder.module_dict.block_{level}", [x], 16 << level, 32 << level))
    up = net.register_module_as(
        "decoder.module_dict.deconv_2.conv3d_transpose", nn.ConvTranspose3d(256, 256, 3, 2, 1, 1)
    )
    x = add_block("merge", "decoder.module_dict.block_2", [levels[2], net.add_layer("up", up, levels[3])], 384, 128)
    x = add_block("last", "decoder.module_dict.final_conv", [x], 128, 128, depth=2)
    net.add_layer("head", net.register_module_as("final_conv", nn.Conv3d(128, 10, 1)), x)
    return initialize_weights(net)


def concatenate(first: Tensor, second: Tensor | None = None) -> Tensor:
    if second is None:
        return first
    padding = [n for axis in (4, 3, 2) for n in (0, first.shape[axis] - second.shape[axis])]
    return torch.cat([first, F.pad(second, padding) if any(padding) else second], 1)


def initialize_weights(net: Network) -> Network:
    """Keeps activations near unit magnitude, because a GPU runs faster on zeros."""
    torch.manual_seed(0)
    for part in net.parts:
        if isinstance(part, nn.Conv3d | nn.ConvTranspose3d):
            nn.init.kaiming_uniform_(part.weight)
        elif isinstance(part, nn.BatchNorm3d):
            nn.init.uniform_(part.weight, 0.5, 1.5)
            nn.init.uniform_(part.bias, -0.3, 0.3)
    return net.requires_grad_(False)
