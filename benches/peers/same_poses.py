"""Compares the placed PDB models of two output directories. Exits with status 1 if they differ beyond the limits.

Usage: same_poses.py EXPECTED_DIRECTORY ACTUAL_DIRECTORY
"""

import math
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

MAX_SHIFT_ANGSTROM = 0.1
MAX_ROTATION_DEGREES = 0.5


def read_chains(path: Path) -> list[NDArray[np.float64]]:
    """Returns the atom coordinates of each chain."""
    chains: dict[str, list[list[float]]] = {}
    for line in path.read_text().splitlines():
        if line.startswith("ATOM"):
            chains.setdefault(line[20:22], []).append([float(line[i : i + 8]) for i in (30, 38, 46)])
    return [np.array(atoms) for atoms in chains.values()]


def main() -> None:
    directories = [Path(argument) for argument in sys.argv[1:3]]
    expected_names, actual_names = ({path.relative_to(root) for path in root.rglob("*.pdb")} for root in directories)
    if not expected_names or expected_names != actual_names:
        sys.exit(f"entries with detections: expected {expected_names}, found {actual_names}")
    max_shift = max_rotation = 0.0
    chain_count = 0
    for name in expected_names:
        expected_chains, actual_chains = (read_chains(root / name) for root in directories)
        if len(expected_chains) != len(actual_chains):
            sys.exit(f"{name}: expected {len(expected_chains)} chains, found {len(actual_chains)}")
        chain_count += len(expected_chains)
        for expected in expected_chains:
            # Detections with nearly equal scores may be in a different order.
            shifts = [float(np.linalg.norm(expected.mean(0) - chain.mean(0))) for chain in actual_chains]
            actual = actual_chains[int(np.argmin(shifts))]
            u, _, v = np.linalg.svd((expected - expected.mean(0)).T @ (actual - actual.mean(0)))
            max_shift = max(max_shift, min(shifts))
            max_rotation = max(max_rotation, math.degrees(math.acos(min(1.0, (float((u @ v).trace()) - 1) / 2))))
    print(
        f"{chain_count} chains in {len(expected_names)} entries differ by at most {max_shift:.3f} Å and {max_rotation:.3f}°"
    )
    sys.exit(max_shift > MAX_SHIFT_ANGSTROM or max_rotation > MAX_ROTATION_DEGREES)


if __name__ == "__main__":
    main()
