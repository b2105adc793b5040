"""Runs PowerFit with its defaults on the docking cases that `benches/complex.rs` saved.

Usage: powerfit_docking.py SAVE_DIR [CASE_COUNT]. Prints the CPU time, and the lowest C-alpha RMSD of the ten best solutions.
"""

import math
import resource
import subprocess
import sys
import tempfile
from pathlib import Path


def read_ca_positions(path: Path) -> list[list[float]]:
    lines = [line for line in path.read_text().splitlines() if line.startswith("ATOM") and line[12:16] == " CA "]
    return [[float(line[start : start + 8]) for start in (30, 38, 46)] for line in lines]


def compute_rmsd(path: Path, truth_path: Path) -> float:
    pairs = zip(read_ca_positions(path), read_ca_positions(truth_path), strict=True)
    squares = [math.dist(a, b) ** 2 for a, b in pairs]
    return math.sqrt(sum(squares) / len(squares))


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    case_count = int(sys.argv[2]) if len(sys.argv) > 2 else None
    for map_path in sorted(Path(sys.argv[1]).resolve().glob("*.mrc"))[:case_count]:
        resolution = map_path.stem.split("_")[1]
        with tempfile.TemporaryDirectory() as directory:
            start = get_child_cpu_seconds()
            command = ["powerfit", str(map_path), resolution, str(map_path.with_suffix(".model.pdb")), "-d", directory]
            subprocess.run(command, check=True, capture_output=True)
            seconds = get_child_cpu_seconds() - start
            truth_path = map_path.with_suffix(".truth.pdb")
            rmsd = min(compute_rmsd(path, truth_path) for path in Path(directory).glob("fit_*.pdb"))
        print(f"{map_path.stem}: RMSD {rmsd:.2f} Å, {seconds:.1f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
