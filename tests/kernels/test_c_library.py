"""No kernel calls a function that the C library lacks."""

import itertools
import math
from collections import OrderedDict

import numpy as np
import pytest

import chunkplan as cp
from chunkplan._kernels import cache
from chunkplan._kernels.cpu import machine
from tests.support.kernels import interpreted, kernels_in


@pytest.fixture
def built(tmp_path, monkeypatch):
    """The object files of the kernels that the test runs."""
    objects, assembled = [], machine.assembled
    monkeypatch.setenv("CHUNKPLAN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_ready", OrderedDict(cache._ready))
    monkeypatch.setattr(machine, "assembled", lambda s: objects.append(assembled(s)) or objects[-1])
    return objects


def read(text, data, engine):
    return cp.Pipeline(data, [kernels_in(text)["f"]()], engine=engine).read()


def test_hypot_of_float32_needs_no_library(built, engine):
    values = [0, -3, 4, 0.1, 1e-30, 1e-44, 2e38, math.inf, -math.inf, math.nan]
    data = np.float32(list(itertools.product(values, values)))
    result = read("@kernel\ndef f(x):\n    return math.hypot(x[0, 1], x)", data, engine)
    np.testing.assert_array_equal(result[:, 0], np.float32([math.hypot(*row) for row in data]))
    assert built
    assert not any(b"hypot" in each for each in built)


def test_a_missing_float32_function_is_taken_in_float64(built, engine, monkeypatch):
    monkeypatch.setattr(machine, "missing_functions", lambda: {"cbrtf", "atan2f"})
    text = "@kernel\ndef f(x):\n    return math.cbrt(x) + math.atan2(x, 7)"
    data = np.arange(1, 40, dtype=np.float32)
    np.testing.assert_allclose(read(text, data, engine), interpreted(text, "f", data), rtol=1e-6)
    assert any(b"cbrt\0" in each for each in built)
    assert not any(name in each for each in built for name in (b"cbrtf", b"atan2f"))


def test_a_function_that_is_missing_altogether_is_an_error(built, engine, monkeypatch):
    monkeypatch.setattr(machine, "missing_functions", lambda: {"erfc"})
    with pytest.raises(cp.ChunkplanError, match="needs erfc, which this system's C library lacks"):
        read("@kernel\ndef f(x):\n    return math.erfc(x) + 321", np.arange(4.0), engine)


def test_only_what_the_process_lacks_is_missing(monkeypatch):
    monkeypatch.setattr(machine, "C_FUNCTIONS", ["sin", "no_such_function"])
    assert machine.missing_functions.__wrapped__() == {"no_such_function", "no_such_functionf"}
