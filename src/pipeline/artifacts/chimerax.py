"""Opens an entry's files in ChimeraX. The .cxc file beside this one runs it."""

import atexit
import bz2
import gzip
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from chimerax.core.commands import run  # type: ignore[import-not-found]

DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open}
URL_PREFIXES = ("http://", "https://")
# The palette of Okabe and Ito, which colour-blind readers can distinguish.
PALETTE = [(230, 159, 0), (0, 114, 178), (0, 158, 115), (204, 121, 167), (86, 180, 233), (213, 94, 0), (240, 228, 66)]
ANTIGEN_COLOR = (190, 190, 190, 255)
# A chain with an atom this close to a detection's centre belongs to that antibody.
ANTIBODY_CORE_RADIUS = 8.0


def is_requested(name: str) -> bool:
    """Returns whether the script was run with the argument `name`."""
    return sys.argv[1:] == [name]


def open_first_source(session: Any, sources: list[str], suffix: str, model_name: str) -> None:
    """Opens the first of `sources` that exists, as a file of the format that `suffix` names."""
    for source in sources:
        if source.startswith("emdb:"):
            run(session, f'open {source} transferMethod https name "{model_name}"')
            return
        if source.lower().startswith(URL_PREFIXES) or Path(source).is_file():
            path = Path(source).as_posix() if is_readable_by_chimerax(source, suffix) else create_copy(source, suffix)
            run(session, f'open "{path}" name "{model_name}"')
            return
    raise FileNotFoundError(f"cannot find {' or '.join(sources)}")


def correct_map(session: Any, operations: list[list[str]], model_name: str) -> None:
    """Replaces the map `model_name` by the result of each `volume` operation in turn."""
    for operation, options in operations:
        corrected = run(session, f'volume {operation} ##name="{model_name}" {options}')
        run(session, f'close ##name="{model_name}"')
        corrected.name = model_name
        corrected.set_parameters(surface_levels=[corrected.matrix_value_statistics().rank_data_value(0.99)])


def color_epitopes(
    session: Any, model_names: list[str], centres: list[list[float]], contacts: list[list[Any]], is_docked: bool
) -> None:
    """Colours the antigen grey, each epitope in a colour of its own, and its antibody in a lighter shade of it.

    `model_names` names the placed antibodies and then the structures. `centres` has one position for each detection,
    and a contact is the index of its detection, its chain, residue number, insertion code, residue name and distance.
    """
    import numpy as np  # type: ignore[import-not-found, unused-ignore]
    from chimerax.atomic import all_atomic_structures  # type: ignore[import-not-found]

    # The script may have been opened before in this session, so the latest model of each name is used.
    models_by_name = {model.name: model for model in sorted(all_atomic_structures(session), key=lambda model: model.id)}
    models = [models_by_name[name] for name in model_names if name in models_by_name]
    residues_by_label: dict[tuple[int, str, str], list[Any]] = {}
    antibody_positions = []
    for model in models:
        set_color(model.residues, ANTIGEN_COLOR)
        model.residues.ribbon_displays = True
        model.residues[model.residues.polymer_types != 0].atoms.displays = False
        is_antigen = np.ones(model.num_residues, bool)
        for index, centre in enumerate(centres):
            core = model.atoms[np.linalg.norm(model.atoms.coords - centre, axis=1) < ANTIBODY_CORE_RADIUS]
            is_antibody = np.isin(model.residues.chain_ids, core.residues.unique_chain_ids)
            is_antigen &= ~is_antibody
            set_color(model.residues[is_antibody], (*((255 + x) // 2 for x in PALETTE[index % len(PALETTE)]), 255))
            antibody_positions.append(model.residues[is_antibody].atoms.coords)
        for residue in model.residues[is_antigen] if (model is models[0]) == is_docked else []:
            residues_by_label.setdefault((residue.number, residue.insertion_code, residue.name), []).append(residue)

    for index, chain, number, insertion_code, name, distance in contacts:
        residues = residues_by_label.get((number, insertion_code, name), [])
        if not is_docked:
            residues = [residue for residue in residues if residue.chain_id == chain]
        elif len(residues) > 1:
            # Docked chains are renamed in the file, so the copy is recognised by its distance from the antibody.
            offsets = [residue.atoms.coords[:, None] - antibody_positions[index] for residue in residues]
            residues = [residues[np.argmin([abs(np.linalg.norm(x, axis=2).min() - distance) for x in offsets])]]
        for residue in residues:
            set_color(residue.atoms.unique_residues, (*PALETTE[index % len(PALETTE)], 255))
            residue.atoms.displays = True
            residue.atoms.draw_modes = residue.atoms[0].SPHERE_STYLE


def set_color(residues: Any, rgba: tuple[int, ...]) -> None:
    """Colours the ribbons and the atoms of `residues`."""
    residues.ribbon_colors = residues.atoms.colors = rgba


def is_readable_by_chimerax(source: str, suffix: str) -> bool:
    """Returns whether `source` is an uncompressed file whose name has `suffix` and can be quoted in a command."""
    name = Path(source).as_posix()
    has_plain_name = name.endswith(suffix) and name.isprintable() and not set(name) & set('"$*?[\\')
    if not has_plain_name or source.lower().startswith(URL_PREFIXES):
        return False
    with open(source, "rb") as file:
        return file.read(2) not in DECOMPRESSORS


def create_copy(source: str, suffix: str) -> str:
    """Returns the path of a decompressed copy of `source`, which is deleted when ChimeraX exits."""
    path = Path(tempfile.mkdtemp(prefix="crai-batch-")) / f"copy{suffix}"
    atexit.register(shutil.rmtree, path.parent, ignore_errors=True)
    is_url = source.lower().startswith(URL_PREFIXES)
    with urlopen(source) if is_url else open(source, "rb") as file, path.open("wb") as copy:
        decompress = DECOMPRESSORS.get(file.peek(2)[:2])
        shutil.copyfileobj(decompress(file) if decompress else file, copy)
    return path.as_posix()
