"""Prints geomloss's Sinkhorn divergence, and its gradient, for each [size, masses, targets] of a JSON file."""

import json
import sys
from pathlib import Path

import torch
from geomloss import SamplesLoss

torch.set_num_threads(1)
results = []
for size, masses, targets in json.loads(Path(sys.argv[1]).read_text()):
    edge_length = 1 << (max(size) - 1).bit_length()
    cells = torch.cartesian_prod(*[torch.arange(n, dtype=torch.float64) for n in reversed(size)]) / edge_length
    masses = torch.tensor(masses, dtype=torch.float64, requires_grad=True)
    target_masses = torch.full((len(targets),), 1 / len(targets), dtype=torch.float64)
    # geomloss takes one step at each temperature, so it converges only with this slow an annealing schedule.
    loss = SamplesLoss("sinkhorn", p=2, blur=1 / edge_length, scaling=0.9995, backend="tensorized")
    value = loss(masses / masses.sum(), cells, target_masses, cells[targets])
    value.backward()
    results.append([value.item(), masses.grad.tolist()])
print(json.dumps(results))
