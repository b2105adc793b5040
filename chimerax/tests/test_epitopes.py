"""Runs the scripts of entries with an antigen in ChimeraX, and compares the coloured residues with its geometry."""

import gzip
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.skipif("CRAI_SHARED" not in os.environ, reason="needs CRAI_SHARED")

EPITOPE_COLOR, ANTIBODY_COLOR, ANTIGEN_COLOR = (230, 159, 0), (242, 207, 127), (190, 190, 190)
CONTACT_DISTANCE = 4.5


def run_program(directory, arguments):
    subprocess.run(["crai-batch", *arguments.split()], cwd=directory, check=True)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Neuraminidase with an Fv, beside a free copy of it that has the same residue numbers."""
    directory = tmp_path_factory.mktemp("inputs")
    text = gzip.decompress((Path(os.environ["CRAI_SHARED"]) / "structures/1a14.pdb.gz").read_bytes()).decode()
    lines = [line for line in text.splitlines() if line.startswith("ATOM")]
    antigen = [line for line in lines if line[21] == "N"]
    copy = [f"{line[:21]}M{line[22:30]}{float(line[30:38]) + 70:8.3f}{line[38:]}" for line in antigen]
    (directory / "complex.pdb").write_text("\n".join(copy + lines))
    (directory / "antigen.pdb").write_text("\n".join(antigen))
    run_program(directory, "simulate complex.pdb --resolution 5 --voxel-size 2 -o .")
    return directory


@pytest.mark.parametrize(
    "options",
    ["--structure complex.pdb", "--antigen-model antigen.pdb", "--antigen-model antigen.pdb --structures pdb"],
)
def test_script_colors_epitope_on_bound_copy_only(session, inputs, tmp_path, options):
    from chimerax.atomic import all_atomic_structures
    from chimerax.core.commands import run

    run_program(inputs, f"run complex.mrc.gz --antibody-model complex.pdb --device cpu -o {tmp_path} {options}")
    [script] = tmp_path.glob("structures/*.cxc")
    run(session, f"open {script}")
    models = sorted(all_atomic_structures(session), key=lambda model: model.id)
    antibody = models[0].chains[0].existing_residues.merge(models[0].chains[1].existing_residues)
    assert {tuple(color[:3]) for color in antibody.ribbon_colors} == {ANTIBODY_COLOR}

    antigen = [
        residue
        for chain in models[-1].chains
        if chain.num_existing_residues > 300
        for residue in chain.existing_residues
    ]
    assert len(antigen) == 2 * 388
    antibody_positions = antibody.atoms.coords
    distances = [
        np.linalg.norm(residue.atoms.coords[:, None] - antibody_positions, axis=2).min() for residue in antigen
    ]
    is_contact = [bool(distance <= CONTACT_DISTANCE) for distance in distances]
    assert sum(is_contact) > 10
    expected_colors = [EPITOPE_COLOR if flag else ANTIGEN_COLOR for flag in is_contact]
    assert [tuple(residue.ribbon_color[:3]) for residue in antigen] == expected_colors
    assert [residue.atoms.displays.any() for residue in antigen] == is_contact
