"""Measures a model on maps from a simulator that shares no code with ours, and plays no part in training.

gemmi computes the potential from electron scattering factors and the deposited B factors. A flat solvent is subtracted,
the noise is set so that the half-map FSC is 0.143 at the resolution, and the map is weighted by its FSC and sharpened.
The truth is the corpus's own table of antibodies.

usage: CRAI_SHARED=DIR CRAI_CORPUS=DIR [CRAI_EVERY=N] python3 benches/peers/other_simulator.py PROGRAM WORK [OPTION...]
Every Nth entry of the test split is used. The maps are cached in WORK, and the options are passed to `run`.
"""

import csv
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import gemmi
import mrcfile
import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray
from scipy import fft
from scipy.spatial.transform import Rotation

MARGIN_ANGSTROM = 20.0
SHELL_COUNT = 60
MATCH_DISTANCE_ANGSTROM = 10.0
ACCURATE_ANGLE_DEGREES = 20.0
CONFORMER_COUNT = 8
# The point about which an antibody swings, in the template's frame.
CDR_POSITION = (0.0, 0.0, 18.0)
# A chain with more residues has a constant domain.
MIN_FAB_CHAIN_LENGTH = 180


@dataclass(frozen=True)
class Condition:
    name: str
    resolution_range: tuple[float, float]
    occupancy_range: tuple[float, float] | None = None
    swing_range_degrees: tuple[float, float] | None = None
    requires_whole_fabs: bool = False

    def modifies_antibodies(self) -> bool:
        return bool(self.occupancy_range or self.swing_range_degrees)


CONDITIONS = [
    Condition("3-5 Å", (3.0, 5.0)),
    Condition("6.5-9.5 Å", (6.5, 9.5)),
    Condition("occupancy 0.18-0.4", (3.0, 6.0), occupancy_range=(0.18, 0.4)),
    Condition("swinging 5-11°", (3.0, 6.0), swing_range_degrees=(5.0, 11.0)),
    Condition("11-12.5 Å", (11.0, 12.5)),
    Condition("whole Fabs, 15-20 Å", (15.0, 20.0), requires_whole_fabs=True),
]


@dataclass(frozen=True)
class Antibody:
    chains: tuple[str, ...]
    centre: NDArray[np.float64]
    rotation: Rotation


def parse_antibody(row: dict) -> Antibody:
    """Reads a row of the corpus's table, or of `detections`."""
    chains = tuple(row[column] for column in ("heavy", "light") if row.get(column))
    rotation = Rotation.from_quat([float(row[column]) for column in ("qx", "qy", "qz", "qw")])
    return Antibody(chains, np.array([float(row[axis]) for axis in "xyz"]), rotation)


def is_selected(path: Path, antibodies: list[Antibody], condition: Condition) -> bool:
    if not antibodies:
        return not condition.modifies_antibodies()
    if not condition.requires_whole_fabs:
        return True
    lengths = {chain.name: len(chain) for chain in gemmi.read_structure(str(path))[0]}
    return all(sum(lengths[name] > MIN_FAB_CHAIN_LENGTH for name in set(each.chains)) == 2 for each in antibodies)


def modify_antibodies(
    model: gemmi.Model, antibodies: list[Antibody], condition: Condition, rng: np.random.Generator
) -> None:
    """Lowers the occupancy of the antibodies' chains, or replaces them by conformers that are rotated about the CDRs."""
    for antibody in antibodies:
        occupancy = rng.uniform(*condition.occupancy_range) if condition.occupancy_range else 1 / CONFORMER_COUNT
        chains = [chain for chain in model if chain.name in antibody.chains]
        for atom in (atom for chain in chains for residue in chain for atom in residue):
            atom.occ = occupancy
        if not condition.swing_range_degrees:
            continue
        # The range is that of the standard deviation about each axis.
        vectors = rng.standard_normal((CONFORMER_COUNT, 3))
        vectors = (vectors - vectors.mean(axis=0)) / vectors.std(axis=0) * rng.uniform(*condition.swing_range_degrees)
        pivot, copies = antibody.centre + antibody.rotation.apply(CDR_POSITION), [chain.clone() for chain in chains]
        for name in {chain.name for chain in copies}:
            model.remove_chain(name)
        for matrix in Rotation.from_rotvec(vectors, degrees=True).as_matrix():
            transform = gemmi.Transform(gemmi.Mat33(matrix.tolist()), gemmi.Vec3(*(pivot - matrix @ pivot)))
            for chain in copies:
                conformer = chain.clone()
                conformer.name = "conformer"
                conformer.whole().transform_pos_and_adp(transform)
                model.add_chain(conformer)


def compute_potential(
    structure: gemmi.Structure, resolution: float
) -> tuple[NDArray[np.float32], float, NDArray[np.float64]]:
    """Returns the potential indexed x, y, z, its voxel size and its origin. A blur of B = 4 d² prevents aliasing."""
    box, voxel_size = structure.calculate_box(MARGIN_ANGSTROM), min(resolution / 2.6, max(2.2, resolution / 5))
    origin = np.array(box.minimum.tolist())
    shape = [fft.next_fast_len(int(length / voxel_size) + 1, True) for length in box.get_size().tolist()]
    structure[0].transform_pos_and_adp(gemmi.Transform(gemmi.Mat33(), gemmi.Vec3(*-origin)))
    calculator = gemmi.DensityCalculatorE()
    calculator.blur = 4 * resolution**2
    # The cut-off is absolute, so it falls with the height of a blurred atom.
    calculator.cutoff = 2e-4 * min(1.0, (4 / resolution) ** 3)
    a, b, c = (length * voxel_size for length in shape)
    calculator.grid.set_unit_cell(gemmi.UnitCell(a, b, c, 90, 90, 90))
    calculator.grid.set_size(shape[0], shape[1], shape[2])
    calculator.add_model_density_to_grid(structure[0])
    return np.array(calculator.grid.array), voxel_size, origin


def simulate_map(path: Path, map_path: Path, antibodies: list[Antibody], condition: Condition, seed: int) -> None:
    rng = np.random.default_rng(seed)
    resolution, structure = rng.uniform(*condition.resolution_range), gemmi.read_structure(str(path))
    if condition.modifies_antibodies():
        modify_antibodies(structure[0], antibodies, condition, rng)
    density, voxel_size, origin = compute_potential(structure, resolution)
    x, y, z = density.shape
    axes = np.ix_(fft.fftfreq(x, voxel_size), fft.fftfreq(y, voxel_size), fft.rfftfreq(z, voxel_size))
    squares = axes[0] ** 2 + axes[1] ** 2 + axes[2] ** 2
    shells = (np.sqrt(squares) * resolution * SHELL_COUNT / 2).round().astype(int)
    shell_sizes, last_shell = np.bincount(shells.ravel()), SHELL_COUNT // 2

    signal = fft.rfftn(density) * (1 - rng.uniform(0.5, 0.85) * np.exp(-rng.uniform(400, 1200) * squares / 4))
    signal *= np.exp(-rng.uniform(0, 8) * resolution**2 * squares / 4)
    # At low resolution, some shells of a small box have no coefficient.
    filled = np.flatnonzero(shell_sizes)
    shell_powers = np.bincount(shells.ravel(), (np.abs(signal) ** 2).ravel())[filled] / shell_sizes[filled]
    powers = np.interp(np.arange(len(shell_sizes)), filled, shell_powers)
    # A half-map FSC of 0.143 corresponds to a signal-to-noise ratio of 1/3 in the full map.
    noise_power = 3 * powers[last_shell]
    noise = fft.rfftn(rng.standard_normal(density.shape, dtype=np.float32)) * np.sqrt(noise_power / density.size)
    # Sharpening reverses part of the decay from 15 Å, or twice the resolution, to the resolution.
    first_shell = round(last_shell * min(resolution / 15, 0.5))
    decay = np.log(powers[first_shell] / powers[last_shell]) / 2 * rng.uniform(0.3, 0.9)
    gain = np.sqrt(powers / (powers + noise_power))[shells] * np.exp(decay * np.minimum(squares * resolution**2, 1))
    sharpened = fft.irfftn((signal + noise) * gain * (shells <= last_shell + 1), density.shape)
    with mrcfile.new(map_path) as file:
        file.set_data(np.ascontiguousarray(sharpened.T, dtype=np.float32))
        file.voxel_size, file.header.origin = voxel_size, tuple(origin)


def count_outcomes(detections: list[Antibody], antibodies: list[Antibody]) -> Counter[str]:
    """Matches each detection, best first, to the nearest unmatched antibody."""
    counts, unmatched = Counter(maps=1, antibodies=len(antibodies)), list(antibodies)
    for detection in detections:
        distances = [float(np.linalg.norm(each.centre - detection.centre)) for each in unmatched]
        if min(distances, default=np.inf) >= MATCH_DISTANCE_ANGSTROM:
            counts["false"] += 1
            counts["false_without_antibody"] += not antibodies
            continue
        angle = (unmatched.pop(int(np.argmin(distances))).rotation.inv() * detection.rotation).magnitude()
        counts["found"] += 1
        counts["accurate"] += bool(np.degrees(angle) < ACCURATE_ANGLE_DEGREES)
    return counts


def detect_antibodies(program: str, map_paths: list[Path], options: list[str]) -> dict[str, list[Antibody]]:
    detections = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        command = [program, "run", *map(str, map_paths), "-q", "--structures=none", "-o", directory, *options]
        subprocess.run(command, check=True)
        for row in pq.read_table(f"{directory}/detections").sort_by("rank").to_pylist():
            detections[Path(row["id"]).stem].append(parse_antibody(row))
    return detections


def main() -> None:
    program, work_directory, *options = sys.argv[1:]
    paths = sorted(Path(os.environ["CRAI_CORPUS"], "test").resolve().iterdir())
    entries = [(index, path.name.split(".")[0], path) for index, path in enumerate(paths)]
    entries = entries[:: int(os.environ.get("CRAI_EVERY", "1"))]
    truth = defaultdict(list)
    with open(Path(os.environ["CRAI_SHARED"], "corpus/antibodies.tsv")) as file:
        for row in csv.DictReader(file, delimiter="\t"):
            truth[row["pdb"]].append(parse_antibody(row))
    print("condition             maps  antibodies  found  within 20°  false  in antibody-free maps     F1")
    for condition_index, condition in enumerate(CONDITIONS):
        directory = Path(work_directory, str(condition_index))
        directory.mkdir(parents=True, exist_ok=True)
        map_paths, jobs = {}, []
        with ProcessPoolExecutor() as pool:
            for index, name, path in entries:
                if not is_selected(path, truth[name], condition):
                    continue
                map_paths[name], seed = directory / f"{name}.mrc", len(CONDITIONS) * index + condition_index
                if not map_paths[name].exists():
                    jobs.append(pool.submit(simulate_map, path, map_paths[name], truth[name], condition, seed))
            for job in jobs:
                job.result()
        detections = detect_antibodies(program, list(map_paths.values()), options)
        total = sum((count_outcomes(detections[name], truth[name]) for name in map_paths), Counter())
        f1 = 2 * total["found"] / max(total["antibodies"] + total["found"] + total["false"], 1)
        print(
            f"{condition.name:20} {total['maps']:5} {total['antibodies']:11} {total['found']:6} {total['accurate']:11} "
            f"{total['false']:6} {total['false_without_antibody']:22}  {f1:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
