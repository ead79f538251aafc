"""A pipeline's keys and its script derive from its spec."""

import ast
import os
import subprocess
import sys

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from chunkplan._pipeline import recipe, worker

DATA = np.arange(24, dtype="u1").reshape(2, 3, 4)
PRINT_KEYS = """
import chunkplan as cp
from chunkplan import ops

class Mine(cp.Op):
    def apply(self, block):
        return block + 1

engine = cp.Engine("cpu", memory="100MB")
source = cp.open("a.zarr", "cyx", voxel_size=2, channel=1)
background = cp.Pipeline(source, [ops.Gaussian(2)], engine=engine)
steps = [ops.Subtract(background), Mine(), ops.wrap(lambda block: block * 2, 0)]
stage, _ = cp.Pipeline(source, steps, engine=engine).stage_for(0, None)
print(*(each.key for each in stage.upstream))
"""


def test_stage_keys_are_the_same_in_every_process(tmp_path):
    pytest.importorskip("zarr").create_array(tmp_path / "a.zarr", data=DATA)

    def keys(seed):
        environment = os.environ | {"PYTHONHASHSEED": seed}
        command = [sys.executable, "-c", PRINT_KEYS]
        return subprocess.check_output(command, cwd=tmp_path, env=environment).split()

    first = keys("1")
    assert len(set(first)) > 2
    assert first == keys("2")


def test_a_second_opening_shares_no_chunk_with_the_first(tmp_path, engine):
    stored = pytest.importorskip("zarr").create_array(path := tmp_path / "a.zarr", data=DATA)
    cp.Pipeline(path, engine=engine).read()
    stored[:] = 7
    again = cp.Pipeline(path, engine=engine)
    assert not again.plan().stages[0].held
    assert (again.read() == 7).all()


def test_a_worker_shares_no_chunk_between_clients(tmp_path, engine, monkeypatch):
    """The same key may mean a file before a change in one client, and after it in another."""
    stored = pytest.importorskip("zarr").create_array(path := tmp_path / "a.zarr", data=DATA)
    pipeline = cp.Pipeline(path, engine=engine)
    np.testing.assert_array_equal(worker.Payload(pipeline).opened().read(), DATA)
    stored[:] = 7
    monkeypatch.setattr(worker, "_CLIENT", "another")
    assert not worker.Payload(pipeline).opened().plan().stages[0].held


def test_open_sets_offsets_and_axes_and_a_script_needs_no_other_name(engine):
    source = cp.open(DATA, "cyx", offset=(0, 5, 7), channel=1, order="zxy", repeat={"z": 2})
    pipeline = cp.Pipeline(source, [ops.Scale(2)], engine=engine)
    code = recipe.as_python(pipeline)
    imports = [each for each in ast.walk(ast.parse(code)) if isinstance(each, ast.ImportFrom)]
    assert {each.module for each in imports} == {"chunkplan"}
    exec(code, script := {"data": DATA})
    for each in (pipeline, script["pipeline"]):
        assert each.info().offset == (0, 7, 5)
        np.testing.assert_array_equal(each.read(), [2 * DATA[1].T] * 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"offset": 3}, "offset must be a list with a number for each axis, not 3"),
        ({"channel": -1}, "channel must be a whole number, counted from 0"),
        ({"channel": 2}, "there is no channel 2"),
        ({"order": "yq"}, "order must be distinct letters"),
        ({"order": "yx"}, "each of the axes cyx once"),
        ({"repeat": {"t": 0}}, "repeat must be axes and their lengths"),
        ({"repeat": {"y": 2}}, "only a new axis can be repeated"),
    ],
)
def test_open_names_what_is_wrong_with_a_selection(options, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.open(DATA, "cyx", **options)


def test_a_forked_child_makes_an_engine_of_its_own(engine, monkeypatch):
    """It has none of the threads of its parent's engine, and would wait for them for ever."""
    payload = worker.Payload(cp.Pipeline(DATA, engine=engine))
    parents = payload.opened().engine
    child = os.getpid() + 1
    monkeypatch.setattr(os, "getpid", lambda: child)
    assert payload.opened().engine is not parents
