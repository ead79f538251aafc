import subprocess
import sys

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from tests.support.reference import noise

DATA = noise((2, 4, 8, 8))


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (lambda: cp.Pipeline(DATA).read(1), "no level 1; the only level is 0"),
        (lambda: cp.Pipeline(DATA).plan(-1), "no level -1"),
        (lambda: cp.Pipeline(DATA).to_dask(0.5), "whole number"),
        (lambda: cp.Pipeline(DATA).request(0, np.s_[:3]), "outside the shape"),
        (lambda: cp.Pipeline(DATA, [ops.Gaussian]), "call it with its parameters"),
        (lambda: cp.Pipeline(DATA, ops.Gaussian(1)), "list of ops"),
        (lambda: cp.Pipeline(DATA, [np.sqrt]), "not an op"),
        (lambda: cp.Pipeline(DATA, padding="wrap"), "padding must be"),
        (lambda: cp.Pipeline(DATA, chunks=(4, 4)), "chunks has 2 values"),
        (lambda: cp.Pipeline(DATA, engine="cpu"), "must be an Engine"),
        (lambda: cp.Pipeline(DATA, [ops.Gaussian("1 um")]), "z axis has no unit"),
        (lambda: cp.Pipeline(DATA, [ops.Gaussian((1, 1, 1, 1))]), "0 on the c axis"),
        (lambda: cp.Engine("tpu"), "device must be"),
        (lambda: cp.Engine(memory="lots"), "memory must be"),
        (lambda: cp.Engine(memory=0), "memory must be"),
        (lambda: cp.Engine(memory=True), "memory must be"),
        (lambda: cp.Engine(memory=10**400), "memory must be"),
        (lambda: cp.Engine("cuda:" + "9" * 5000), "device must be"),
        (lambda: cp.open("a\0.tif"), "a character that no file's name can have"),
        (lambda: cp.open("synthetic://[cells"), "not a valid name or address"),
        (lambda: cp.Engine(workers=0), "workers must be"),
    ],
)
def test_bad_input_names_its_cause(act, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        act()


@pytest.mark.parametrize(
    ("text", "size"), [("4GB", 4 * 10**9), ("1.5 mib", 3 * 2**19), ("64k", 64_000), (1e6, 10**6)]
)
def test_memory_takes_decimal_and_binary_units(make_engine, text, size):
    assert make_engine(memory=text).stats().budget_bytes == size


def test_the_default_engine_is_shared_and_replaced_once_closed():
    first = cp.Pipeline(DATA).engine
    assert cp.Pipeline(DATA).engine is first
    first.close()
    np.testing.assert_array_equal(cp.Pipeline(DATA).read(), DATA)


def test_importing_loads_nothing_heavy_and_the_engine_needs_no_viewer_or_dask():
    script = """
import sys
import chunkplan as cp
heavy = {"napari", "qtpy", "PyQt6", "dask", "numba", "cupy", "tensorstore", "scipy", "pandas"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
sys.modules.update(dict.fromkeys(["napari", "qtpy", "dask"]))
print(cp.Pipeline("synthetic://cells?shape=40,50", [cp.ops.Gaussian(1)]).read().shape)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "(40, 50)\n"
