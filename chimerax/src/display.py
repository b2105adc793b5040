"""Adds a detection result to the session and its log."""

import html
import tempfile
from pathlib import Path
from typing import Any

import crai_batch
import numpy as np
from chimerax.geometry import Place, translation
from chimerax.map import volume_from_grid_data
from chimerax.map_data import ArrayGridData
from chimerax.mmcif import open_mmcif

KIND_LABELS = {"fv": "Fv", "vhh": "Nanobody"}


def show_result(
    session: Any, volume: Any, values: Any, origin: Any, result: crai_batch.DetectionResult, split_models: bool
) -> None:
    """Open the models of `result`, which is from the region of `volume` that has `values` and starts at `origin`."""
    reason = f" ({result.verdict_reason})" if result.verdict_reason else ""
    session.logger.info(f"Antibodies in {volume.name}: {result.verdict}{reason}")
    if result.antigen_copy_count == 0:
        session.logger.warning("The antigen could not be docked with confidence.")
    if not result.detections:
        return
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "antibodies.cif"
        result.write_models(path)
        [structure], _ = open_mmcif(session, str(path), f"{volume.name} antibodies", log_info=False)
    chain_ids = result.antibody_chain_ids
    models = _split_structure(structure, chain_ids) if split_models else [structure]
    structures = models[: len(chain_ids)] if split_models else models * len(chain_ids)
    session.models.add(models)
    if result.wrong_hand or result.inverted_contrast or result.wrong_voxel_size:
        models.append(_open_corrected_map(session, volume, values, result))
    # The search treats the grid as axis-aligned, so the grid's own rotation about `origin` is applied here.
    grid_rotation = Place(np.column_stack([volume.data.rotation, origin])) * translation(np.negative(origin))
    for model in models:
        model.scene_position = volume.scene_position * grid_rotation
    specs = [f"#{model.id_string}/{','.join(ids)}" for model, ids in zip(structures, chain_ids, strict=True)]
    session.logger.info(_format_table(result.detections, specs), is_html=True)


def _split_structure(structure: Any, chain_ids: list[list[str]]) -> list[Any]:
    """Return one structure for each antibody, and then one for the antigen if it was docked."""
    antigen_ids = set(structure.residues.unique_chain_ids).difference(*chain_ids)
    groups = {str(rank): set(ids) for rank, ids in enumerate(chain_ids, 1)}
    if antigen_ids:
        groups["antigen"] = antigen_ids
    copies = [structure.copy(f"{structure.name} {label}") for label in groups]
    for copy, retained_ids in zip(copies, groups.values(), strict=True):
        for _, chain_id, residues in list(copy.residues.by_chain):
            if chain_id not in retained_ids:
                residues.delete()
    structure.delete()
    return copies


def _open_corrected_map(session: Any, volume: Any, values: Any, result: crai_batch.DetectionResult) -> Any:
    """Open the map to which the poses refer, and hide the original."""
    sign = -1 if result.inverted_contrast else 1
    values = np.multiply(values[::-1] if result.wrong_hand else values, sign, dtype=np.float32, order="C")
    grid = ArrayGridData(values, result.origin, result.voxel_size, name=f"{volume.name} corrected")
    corrected = volume_from_grid_data(grid, session, show_dialog=False)
    volume.display = False
    corrections = {
        "hand": result.wrong_hand,
        "contrast": result.inverted_contrast,
        "voxel size": result.wrong_voxel_size,
    }
    names = " and ".join(name for name, is_applied in corrections.items() if is_applied)
    session.logger.warning(f"{volume.name} has the wrong {names}. The models fit its copy #{corrected.id_string}.")
    return corrected


def _format_table(detections: list[crai_batch.Detection], specs: list[str]) -> str:
    rows = "".join(
        f'<tr><td><a href="cxcmd:view {spec}; select {spec}">{spec}</a></td>'
        f"<td>{html.escape(KIND_LABELS.get(detection.kind, detection.kind))}</td><td>{detection.score:.2f}</td>"
        f"<td>{'only by the count' if detection.is_forced else 'yes'}</td></tr>"
        for detection, spec in zip(detections, map(html.escape, specs), strict=True)
    )
    header = "<tr><th>Antibody</th><th>Kind</th><th>Score</th><th>Accepted</th></tr>"
    return f'<table border="1" cellpadding="4" cellspacing="0">{header}{rows}</table>'
