import subprocess
import sys

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from chunkplan._pipeline.catalogue import format_value, parse_op, parse_value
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
        (lambda: cp.Pipeline(DATA * 1j, [ops.Gaussian(1)]), "real voxels"),
        (lambda: cp.Engine("tpu"), "device must be"),
        (lambda: cp.Engine(memory="lots"), "memory must be"),
        (lambda: cp.Engine(memory=0), "memory must be"),
        (lambda: cp.Engine(memory=True), "memory must be"),
        (lambda: cp.Engine(memory=10**400), "memory must be"),
        (lambda: cp.Engine("cuda:" + "9" * 5000), "device must be"),
        (lambda: cp.open("a\0.tif"), "a character that no file's name can have"),
        (lambda: cp.open("synthetic://[cells"), "not a valid name or address"),
        (lambda: parse_op("gausian"), "did you mean 'gaussian'"),
        (lambda: parse_op("gaussian(sigma=2)"), "write it like gaussian:sigma=2"),
        (lambda: cp.Engine(workers=0), "workers must be"),
        (lambda: parse_op("blur"), "no op 'blur'; the ops are gaussian, mean, "),
        (lambda: parse_op("gaussian:sigma=1,sigma=2"), "given twice"),
        (lambda: parse_op("gaussian:self=1"), "no parameter 'self'"),
        (lambda: parse_op("gaussian:sigma="), "sigma cannot be None"),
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


@pytest.mark.parametrize(
    ("text", "op"),
    [
        ("gaussian:sigma=2", ops.Gaussian(2)),
        ("Gaussian: 2", ops.Gaussian(2)),
        ("TopHat:3,Per-Plane=true", ops.TopHat(3, per_plane=True)),
        ("gaussian:sigma=1,2,2,truncate=3", ops.Gaussian((1, 2, 2), 3)),
        ("gaussian:truncate=3, sigma=(0, 0.5 um, 1e0)", ops.Gaussian((0, "0.5 um", 1), 3)),
        ("threshold:low=-3,high=none", ops.Threshold(-3)),
    ],
)
def test_ops_are_read_as_typed(text, op):
    assert parse_op(text) == op


@pytest.mark.parametrize("value", [None, 2.0, 1e-7, "0.5 um", (1.0,), (0.0, "2 nm", 0.1)])
def test_values_survive_a_trip_through_text(value):
    assert parse_value(format_value(value)) == value


def test_the_default_engine_is_shared_and_replaced_once_closed():
    first = cp.Pipeline(DATA).engine
    assert cp.Pipeline(DATA).engine is first
    first.close()
    np.testing.assert_array_equal(cp.Pipeline(DATA).read(), DATA)


def test_importing_loads_nothing_heavy_and_the_engine_needs_no_viewer_or_dask():
    script = """
import sys
import chunkplan as cp
heavy = {"napari", "qtpy", "PyQt6", "dask", "numba", "cupy", "tensorstore", "scipy"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
sys.modules.update(dict.fromkeys(["napari", "qtpy", "dask"]))
print(cp.Pipeline("synthetic://cells?shape=40,50", [cp.ops.Gaussian(1)]).read().shape)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "(40, 50)\n"
