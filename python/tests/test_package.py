"""Tests of the installed wheel. A test that needs no whole antibody uses a small region of the demo map."""

import gzip
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import threading
from pathlib import Path

import crai_batch
import gemmi
import mrcfile
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from crai_batch import errors

ROOT = Path(__file__).parents[2]
COMPLEX = ROOT / "manifests/demo/6zcz.mrc.gz"


@pytest.fixture(scope="module")
def demo_result():
    return crai_batch.detect(COMPLEX)


@pytest.fixture(scope="module")
def region():
    """The 54 Å cube around the demo's nanobody, with values that every dtype represents exactly."""
    values = mrcfile.read(COMPLEX)[2:38, 29:65, 5:41]
    return np.round(values / np.abs(values).max() * 127)


@pytest.fixture
def region_path(tmp_path, region):
    with mrcfile.new(tmp_path / "region.mrc", region) as file:
        file.voxel_size, file.header.origin = (1.5, 1.5, 1.5), (3, -6, 9)
    return tmp_path / "region.mrc"


def test_detect_gives_verdict_kinds_and_chains(demo_result):
    assert demo_result.verdict == "positive"
    kinds = [detection.kind for detection in demo_result.detections]
    chain_types = ["".join(chain_id[0] for chain_id in chain_ids) for chain_ids in demo_result.antibody_chain_ids]
    assert sorted(zip(kinds, chain_types, strict=True)) == [("fv", "HL"), ("vhh", "N")]


def test_array_of_any_dtype_order_and_stride_gives_result_of_file(region_path):
    expected = crai_batch.detect(str(region_path), count=1).detections
    assert len(expected) == 1
    with mrcfile.open(region_path) as file:
        values, grid = file.data, {"voxel_size": file.voxel_size, "origin": file.header.origin}
    strided = np.repeat(values, 2, axis=2)[:, :, ::2]
    reversed_strides = values[::-1].copy()[::-1]
    dtypes = (values.astype(">f8"), values.astype(np.int8))
    for variant in (values, *dtypes, np.asfortranarray(values), strided, reversed_strides):
        assert crai_batch.detect(variant, count=1, **grid).detections == expected


def test_rotation_and_centre_place_the_written_model(tmp_path, region):
    """Inverting the pose must give the same template atoms in a map and in a rotated copy of it."""
    template_atoms = []
    for index, values in enumerate([region, np.rot90(region, axes=(0, 1))]):
        result = crai_batch.detect(values, voxel_size=1.5, count={"vhh": 1})
        result.write_models(tmp_path / f"{index}.cif")
        rank, detection = next((rank, d) for rank, d in enumerate(result.detections, 1) if d.kind == "vhh")
        chain = gemmi.read_structure(str(tmp_path / f"{index}.cif"))[0][f"N{rank}"]
        atoms = np.array([atom.pos.tolist() for residue in chain for atom in residue])
        template_atoms.append((atoms - [detection.x, detection.y, detection.z]) @ np.array(detection.rotation))
    np.testing.assert_allclose(*template_atoms, atol=0.01)


def test_write_models_does_not_replace_foreign_file(tmp_path, demo_result):
    path = tmp_path / "mine.pdb"
    path.write_text("mine")
    with pytest.raises(errors.ResultsError):
        demo_result.write_models(path)
    assert path.read_text() == "mine"


def test_errors_are_typed(tmp_path, region):
    truncated = tmp_path / "truncated.mrc"
    truncated.write_bytes(gzip.decompress(COMPLEX.read_bytes())[:50_000])
    ones = np.ones((20, 20, 20))
    for error_class, call in [
        (FileNotFoundError, lambda: crai_batch.detect(tmp_path / "absent.mrc")),
        (errors.InvalidMapError, lambda: crai_batch.detect(truncated)),
        (errors.UnsupportedMapError, lambda: crai_batch.detect(ones, voxel_size=2)),
        (errors.InvalidArgumentError, lambda: crai_batch.detect(ones)),
        (errors.InvalidArgumentError, lambda: crai_batch.detect(ones[0], voxel_size=2)),
        (errors.InvalidArgumentError, lambda: crai_batch.detect(ones, voxel_size=[1, 2])),
        (errors.InvalidArgumentError, lambda: crai_batch.detect(ones, voxel_size=-1)),
        (errors.InvalidArgumentError, lambda: crai_batch.detect(region, voxel_size=1.5, count={"cat": 1})),
        (errors.InvalidStructureError, lambda: crai_batch.detect(ones, voxel_size=2, antibody_models=truncated)),
        (errors.InvalidArgumentError, lambda: crai_batch.Detector(device="tpu")),
        (errors.InvalidModelError, lambda: crai_batch.Detector(truncated)),
        (errors.InvalidManifestError, lambda: crai_batch.run(pd.DataFrame({"name": ["a"]}), tmp_path / "results")),
    ]:
        with pytest.raises(error_class) as raised:
            call()
        assert isinstance(raised.value, crai_batch.CraiError)


def test_detection_releases_gil(tmp_path, region_path):
    """The map is a pipe that another Python thread fills, which it could not do while the GIL is held."""
    path = tmp_path / "pipe.mrc"
    os.mkfifo(path)
    writer = threading.Thread(target=path.write_bytes, args=[region_path.read_bytes()], daemon=True)
    writer.start()
    assert len(crai_batch.detect(path, count=1).detections) == 1


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame])
def test_run_takes_data_frame_with_missing_values(tmp_path, region_path, create_frame):
    frame = create_frame({"id": ["a", "b"], "map": [str(region_path)] * 2, "count": [1, None]})
    output_directory = tmp_path / "results"
    # No score exceeds the threshold, so only the count gives a detection.
    assert crai_batch.run(frame, output_directory, threshold=1, progress=False).ok_count == 2
    assert pa.table(crai_batch.open_results(output_directory)["detections"])["id"].to_pylist() == ["a"]
    assert crai_batch.run(frame, output_directory, progress=False).unchanged_count == 2


def test_paths_expand_home_directory_and_every_table_is_readable(tmp_path, region_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    crai_batch.detect("~/region.mrc", count=1).write_models("~/models.cif")
    crai_batch.run("~/region.mrc", "~/results", progress=False)
    assert (tmp_path / "models.cif").is_file() and (tmp_path / "results").is_dir()
    results = crai_batch.open_results("~/results")
    assert {"entries", "detections", "candidates"} <= set(results) <= set(dir(results))
    for name, table in results.items():
        assert pl.DataFrame(table).height == pa.table(table).num_rows == len(table), name


def test_interrupt_stores_finished_entries_and_resumes(tmp_path, region, monkeypatch):
    from tqdm.auto import tqdm

    # A background job of a shell starts with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    mrcfile.write(tmp_path / "map.mrc", region[6:30, 6:30, 6:30], voxel_size=1.5)
    frame, output_directory = pd.DataFrame({"id": range(24), "map": str(tmp_path / "map.mrc")}), tmp_path / "results"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tqdm, "update", lambda _, count: count and signal.raise_signal(signal.SIGINT))
        crai_batch.run(frame, output_directory, thread_count=1)
    stored_count = len(crai_batch.open_results(output_directory).entries)
    assert 0 < stored_count < 24
    summary = crai_batch.run(frame, output_directory, progress=False)
    assert (summary.unchanged_count, summary.ok_count) == (stored_count, 24 - stored_count)


def test_command_is_installed_and_names_itself_in_slurm_scripts(tmp_path, region_path):
    program = str(Path(sys.executable).with_name("crai-batch"))
    arguments = ["run", str(region_path), "-o", str(tmp_path / "results")]
    assert json.loads(subprocess.check_output([program, *arguments, "--json"]))["status"] == "ok"
    assert subprocess.run([program, "run"], check=False, capture_output=True).returncode == 2
    assert program in subprocess.check_output([program, "slurm", "--shards", "2", "--print", *arguments], text=True)


def test_manual_examples_run(tmp_path, monkeypatch):
    (tmp_path / "manifests").symlink_to(ROOT / "manifests")
    monkeypatch.chdir(tmp_path)
    Path("examples.py").write_text(
        "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL))
    )
    variables = runpy.run_path("examples.py")
    assert (len(variables["result"].detections), len(variables["detections"]), len(variables["entries"])) == (2, 2, 2)
    assert dict(variables["entries"][["id", "verdict"]].to_numpy()) == {"complex": "positive", "control": "negative"}
    assert (variables["summary"].fv_count, variables["summary"].vhh_count) == (1, 1)
