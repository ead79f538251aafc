"""Check the kernels on this machine: the CPU's against SciPy, and a GPU's against the CPU's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan import ops
from chunkplan._errors import describe
from chunkplan._graph.op import Op
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.open import open as open_source
from chunkplan._pipeline.pipeline import Pipeline

# Sides that no chunk divides, so that edges and borders are tested too.
_SHAPE, _STORED, _CHUNKS = (13, 30, 37), 9, 8
_TOLERANCE = 1e-5


def self_test(cpu: Engine, gpu: Engine | None) -> Iterator[tuple[str, str | None]]:
    """Each check's name, and what is wrong or None."""
    from scipy import ndimage

    data = np.random.default_rng(0).integers(0, 4096, _SHAPE).astype(np.uint16)
    source, floats = open_source(data, chunks=_STORED), data.astype(np.float64)

    def reading(*chain: Op) -> Callable[[Engine], Any]:
        return lambda engine: Pipeline(source, chain, _CHUNKS, engine=engine).read()

    checks = {
        "gaussian+gamma": (
            reading(ops.Gaussian(1), ops.Gamma(0.7)),
            ndimage.gaussian_filter(floats, 1, mode="nearest") ** 0.7,
        ),
        "open+threshold": (
            reading(ops.Open(3), ops.Threshold(300)),
            ndimage.grey_opening(data, 3, mode="nearest") >= 300,
        ),
        "median": (reading(ops.Median((1, 3, 3))), ndimage.median_filter(data, (1, 3, 3))),
        "sum": (lambda engine: Pipeline(source, engine=engine).reduce(), floats.sum()),
    }
    for name, (compute, expected) in checks.items():
        result, problem = _checked(compute, cpu, expected)
        yield f"{name}, CPU against SciPy", problem
        if gpu is not None:
            expected = expected if problem else result
            yield f"{name}, GPU against CPU", _checked(compute, gpu, expected)[1]


def _checked(
    compute: Callable[[Engine], Any], engine: Engine, expected: NDArray[Any]
) -> tuple[Any, str | None]:
    try:
        result = np.asarray(compute(engine))
    except Exception as error:
        return None, describe(error)
    if notices := engine.stats().notices:
        return None, notices[0]
    tolerance = _TOLERANCE * (result.dtype.kind == "f")
    wrong = np.count_nonzero(~np.isclose(result, expected, rtol=tolerance, atol=0))
    return result, f"{wrong:,} of {result.size:,} values differ" if wrong else None
