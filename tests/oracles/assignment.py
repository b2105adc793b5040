"""Prints pairs of random point sets, each with SciPy's optimal assignment, as JSON."""

import json

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

rng = np.random.default_rng(1)
cases = []
for max_count in [4] * 100 + [12] * 100 + [200] * 3:
    predicted, true = (rng.uniform(0, 100, (rng.integers(1, max_count), 3)) for _ in range(2))
    pairs = np.transpose(linear_sum_assignment(cdist(predicted, true)))
    cases.append([predicted.tolist(), true.tolist(), pairs.tolist()])
print(json.dumps(cases))
