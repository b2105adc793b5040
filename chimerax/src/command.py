"""The `antibodies` command."""

import tempfile
import threading
from pathlib import Path
from typing import Any

import crai_batch
from chimerax.atomic import AtomicStructureArg, AtomicStructuresArg
from chimerax.core.commands import BoolArg, CmdDesc, StringArg, register
from chimerax.core.errors import UserError
from chimerax.map import MapArg
from chimerax.mmcif.mmcif_write import write_mmcif

from .display import show_result


def register_command(logger: Any) -> None:
    description = CmdDesc(
        required=[("volume", MapArg)],
        keyword=[
            ("count", StringArg),
            ("split_models", BoolArg),
            ("antibody_model", AtomicStructuresArg),
            ("antigen_model", AtomicStructureArg),
            ("wait", BoolArg),
        ],
        synopsis="Find and place the antibodies in a map",
    )
    register("antibodies", description, find_antibodies, logger=logger)


def find_antibodies(
    session: Any,
    volume: Any,
    count: str | None = None,
    split_models: bool = False,
    antibody_model: Any = (),
    antigen_model: Any = None,
    wait: bool | None = None,
) -> None:
    """Search the displayed region of `volume`. Unless `wait` is set, an interactive session searches on a thread."""
    if tuple(volume.data.cell_angles) != (90, 90, 90):
        raise UserError(f"Cannot search {volume.name}: its cell angles are {volume.data.cell_angles}, expected 90°")
    values = volume.matrix(step=1)
    origin, voxel_size = volume.data_origin_and_step(step=1)
    directory = tempfile.TemporaryDirectory()
    antibody_paths = [_save_structure(session, structure, directory.name) for structure in antibody_model]
    antigen_path = antigen_model and _save_structure(session, antigen_model, directory.name)

    def detect() -> crai_batch.DetectionResult | crai_batch.CraiError:
        """Uses no ChimeraX object, so it may run on any thread."""
        try:
            with directory:
                return crai_batch.detect(
                    values,
                    voxel_size=voxel_size,
                    origin=origin,
                    count=count,
                    antibody_models=antibody_paths,
                    antigen_model=antigen_path,
                )
        except crai_batch.CraiError as error:
            return error

    def finish(result: crai_batch.DetectionResult | crai_batch.CraiError) -> None:
        session.logger.status("")
        if volume.deleted:
            return
        if isinstance(result, crai_batch.CraiError):
            raise UserError(f"Cannot search {volume.name}: {result}")
        show_result(session, volume, values, origin, result, split_models)

    if wait if wait is not None else session.in_script or not session.ui.is_gui:
        finish(detect())
    else:
        session.logger.status(f"Searching {volume.name} for antibodies", blank_after=0)
        threading.Thread(target=lambda: session.ui.thread_safe(finish, detect()), daemon=True).start()


def _save_structure(session: Any, structure: Any, directory: str) -> str:
    path = str(Path(directory) / f"model-{structure.id_string}.cif")
    write_mmcif(session, path, models=[structure])
    return path
