"""Compares the processor time of a repeated `crai_batch.detect` on an array with that of the Rust library.

usage: python3 benches/python_overhead.py [PROGRAM...]

It needs the release wheel, mrcfile and SciPy. PROGRAM is a build of `detect_volume.rs`, by default through cargo.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import crai_batch
import mrcfile
import numpy as np
from scipy import ndimage

DEMO_MAP = Path(__file__).parents[1] / "manifests/demo/6zcz.mrc.gz"
DEMO_VOXEL_SIZE = 1.5
REPEAT_COUNT = 6
# The edge length of the cube in voxels, and the voxel size in Å.
CASES = [(104, 1.5), (256, 1.0), (400, 0.75)]


def create_map(edge_length: int, voxel_size: float) -> np.ndarray:
    """Return the demo map, resampled and padded to a cube."""
    values = ndimage.zoom(mrcfile.read(DEMO_MAP), DEMO_VOXEL_SIZE / voxel_size, order=1)
    return np.pad(values, [(0, edge_length - length) for length in values.shape])


def measure_detection_seconds(values: np.ndarray, voxel_size: float) -> float:
    start = time.process_time()
    crai_batch.detect(values, voxel_size=voxel_size)
    return time.process_time() - start


def main() -> None:
    program = sys.argv[1:] or ["cargo", "bench", "--quiet", "--locked", "--bench", "detect_volume", "--"]
    for edge_length, voxel_size in CASES:
        values = create_map(edge_length, voxel_size)
        with tempfile.NamedTemporaryFile() as file:
            values.tofile(file.name)
            arguments = [file.name, str(edge_length), str(voxel_size), str(REPEAT_COUNT)]
            detection_seconds, library_seconds = map(float, subprocess.check_output([*program, *arguments]).split())
        python_seconds = min(measure_detection_seconds(values, voxel_size) for _ in range(REPEAT_COUNT))
        print(
            f"{edge_length}³ voxels of {voxel_size} Å: library {library_seconds:.3f} s"
            f" ({detection_seconds:.3f} s before placing the models), Python {python_seconds:.3f} s,"
            f" ratio {python_seconds / library_seconds:.2f}"
        )


if __name__ == "__main__":
    main()
