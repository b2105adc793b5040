"""Writes a full-width checkpoint with random weights, an input, and PyTorch's output for it, into a directory."""

import sys
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "benches" / "peers"))
import networks

directory = Path(sys.argv[1])
net = networks.published()
volume = torch.rand(1, 1, 37, 30, 21) ** 4
torch.save(net.export_checkpoint(), directory / "full.pth")
np.save(directory / "input.npy", volume[0, 0].permute(2, 1, 0).contiguous().numpy())
np.save(directory / "output.npy", net(volume)[0].permute(3, 2, 1, 0).contiguous().numpy())

tensors = net.export_checkpoint()
del tensors["encoder.module_dict.block_2.module_dict.prelu_1.weight"]
torch.save(tensors, directory / "missing.pth")
torch.save(net.export_checkpoint() | {"final_conv.weight": torch.zeros(10, 64, 1, 1, 1)}, directory / "misshapen.pth")
torch.save(torch.nn.Linear(3, 3).state_dict(), directory / "other.pth")
