"""Runs the bundle's command and panel, and the scripts of `run`, in ChimeraX."""

import gzip
import queue
import re
import threading
from pathlib import Path

import crai_batch
import numpy as np
import pytest

DEMO_MAP = Path(__file__).parents[2] / "manifests/demo/6zcz.mrc.gz"
TIMEOUT_SECONDS = 120


def run_command(session, text):
    from chimerax.core.commands import run

    return run(session, text)


def list_structures(session):
    from chimerax.atomic import all_atomic_structures

    return list(all_atomic_structures(session))


def assert_structures_lie_in_density(session):
    """Half of a placed backbone is over 0.4 of the map's maximum. A shift of a few Å leaves far less."""
    from chimerax.map import Volume

    [volume] = [volume for volume in session.models.list(type=Volume) if volume.display]
    assert list_structures(session)
    for structure in list_structures(session):
        values = volume.interpolated_values(volume.scene_position.inverse() * structure.atoms.scene_coords)
        assert np.median(values) > 0.4 * volume.full_matrix().max()


def write_map(path, transform_values=np.positive, voxel_scale=1.0):
    data = bytearray(gzip.decompress(DEMO_MAP.read_bytes()))
    shape = np.frombuffer(data, np.int32, 3)[::-1]
    values = np.frombuffer(data, np.float32, offset=1024).reshape(shape)
    values[:] = transform_values(values.copy())
    np.frombuffer(data, np.float32, 3, 40)[:] *= voxel_scale
    path.write_bytes(data)
    return path


@pytest.fixture
def map_session(session, tmp_path):
    run_command(session, f"open {write_map(tmp_path / 'map.mrc')}")
    return session


def test_background_search_follows_moved_cropped_and_rotated_grid(map_session, monkeypatch):
    """The search starts only after the command has returned, so a command that blocked would time out."""
    has_returned, threads, detect = threading.Event(), queue.Queue(), crai_batch.detect

    def detect_after_return(*args, **kwargs):
        threads.put(threading.current_thread())
        assert has_returned.wait(TIMEOUT_SECONDS)
        return detect(*args, **kwargs)

    monkeypatch.setattr(crai_batch, "detect", detect_after_return)
    map_session.models[0].data.set_rotation(((0, -1, 0), (1, 0, 0), (0, 0, 1)))
    run_command(map_session, "volume #1 region 2,3,1,101,70,69; turn x 40 models #1; antibodies #1 wait false")
    has_returned.set()
    run_command(map_session, "move y 30 models #1")
    threads.get(timeout=TIMEOUT_SECONDS).join(TIMEOUT_SECONDS)
    assert not list_structures(map_session)
    map_session.ui.run_pending_calls()
    assert [structure.num_chains for structure in list_structures(map_session)] == [3]
    assert_structures_lie_in_density(map_session)


def test_corrected_map_and_split_models_survive_saved_session(session, tmp_path):
    from chimerax.core import session as session_file

    path = write_map(tmp_path / "map.mrc", lambda values: -values[::-1])
    run_command(session, f"open {path}; turn x 40 models #1; antibodies #1 splitModels true")
    assert "wrong hand and contrast" in "".join(session.messages)
    session_file.save(session, str(tmp_path / "saved.cxs"))
    session.models.close(session.models.list())
    session_file.open(session, str(tmp_path / "saved.cxs"))
    assert_structures_lie_in_density(session)
    structures = list_structures(session)
    assert sorted(structure.num_chains for structure in structures) == [1, 2]
    links = re.findall(r'href="cxcmd:(view [^"]*)"', "".join(session.messages))
    for structure, link in zip(structures, links, strict=True):
        run_command(session, link)
        assert [other.atoms.selected.all() for other in structures] == [other is structure for other in structures]


def test_panel_places_own_antibody_and_antigen_from_another_frame(session, panel, tmp_path):
    """The demo's Fab stands in for an antigen, since only the nanobody is requested."""
    from PyQt6.QtWidgets import QCheckBox, QComboBox, QLineEdit, QPushButton

    button = panel.findChild(QPushButton)
    button.click()
    assert "Open a map first" in session.messages[-1]
    run_command(session, f"open {write_map(tmp_path / 'map.mrc')}")
    panel.findChild(QCheckBox).click()
    button.click()
    antibody, antigen = sorted(list_structures(session), key=lambda structure: structure.num_chains)
    antibody.residues[4].name = "TRP"
    map_menu, *structure_menus = panel.findChildren(QComboBox)
    for menu, structure in zip(structure_menus, (antibody, antigen), strict=True):
        structure.atoms.coords = structure.atoms.coords[:, [1, 2, 0]] + 100
        menu.setCurrentText(f"#{structure.id_string} {structure.name}")
    session.models[0].name = "renamed"
    assert map_menu.currentText() == "#1 renamed"
    panel.findChild(QLineEdit).setText("0 Fabs and 1 nanobody")
    button.click()
    session.models.close([antibody, antigen])
    assert [menu.currentText() for menu in structure_menus] == ["None", "None"]
    placed_antibody, placed_antigen = list_structures(session)
    assert placed_antibody.residues[4].name == "TRP"
    assert placed_antigen.name.endswith("antigen")
    assert_structures_lie_in_density(session)


def test_invalid_count_and_skewed_cell_are_user_errors(map_session):
    from chimerax.core.errors import UserError

    with pytest.raises(UserError, match="expected a positive integer"):
        run_command(map_session, "antibodies #1 count 0")
    map_session.models[0].data.set_cell_angles((90, 90, 120))
    with pytest.raises(UserError, match="cell angles"):
        run_command(map_session, "antibodies #1")


@pytest.mark.parametrize(
    ("transform_values", "voxel_scale", "voxel_size"),
    [(lambda values: values[::-1], 1.1, "1.5"), (np.negative, 1 / 1.5, "")],
)
def test_script_shows_models_in_their_density(session, tmp_path, transform_values, voxel_scale, voxel_size):
    write_map(tmp_path / "my map.mrc", transform_values, voxel_scale)
    (tmp_path / "manifest.csv").write_text(f"id,map,voxel_size\nentry,my map.mrc,{voxel_size}\n")
    crai_batch.run(tmp_path / "manifest.csv", tmp_path / "results", progress=False)
    run_command(session, f"open {tmp_path}/results/structures/entry.cxc")
    assert_structures_lie_in_density(session)
