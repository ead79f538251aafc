"""Editing a parameter, and compiling chains of growing length with nothing on disk."""

import itertools
import os
import time
from unittest import mock

import numpy as np

import chunkplan as cp
from benchmarks.harness.figure import Figure
from chunkplan import ops

LENGTHS = (4, 64, 128)


def edit_milliseconds(engine):
    """New ops, a new pipeline and its stage keys, for values that have not been seen before."""
    source, seconds = cp.open("synthetic://cells"), []
    for i in range(300):
        start = time.perf_counter()
        chain = [ops.Gaussian(2 + i / 300), ops.Scale(2 + i), ops.Clip(0, 200), ops.Threshold(i)]
        stage, _ = cp.Pipeline(source, chain, engine=engine).stage_for(0, np.s_[9, :1024, :1024])
        seconds.append(time.perf_counter() - start)
        assert stage.key
    return [1000 * each for each in seconds]


def compile_seconds(engine, chain, dtype):
    before, start = engine.stats().compiles, time.perf_counter()
    cp.Pipeline(np.zeros((8, 8, 8), dtype), chain, engine=engine).read()
    assert engine.stats().compiles > before, "it was compiled already"
    return time.perf_counter() - start


def run(folder):
    # Dtypes that no other benchmark has compiled for.
    dtypes = ("int8", "int16", "int32")
    empty = str(folder / "no kernels")
    with mock.patch.dict(os.environ, CHUNKPLAN_CACHE_DIR=empty), cp.Engine("cpu") as engine:
        yield Figure(
            "Four ops and their keys, after an edit", edit_milliseconds(engine), " ms", under=1
        )
        compile_seconds(engine, [ops.Threshold(1)], "int64")

        def compiles(what, chain):
            return Figure(what, [compile_seconds(engine, chain, each) for each in dtypes], " s")

        yield compiles("Compiling a 3³ median", [ops.Median(3)])
        times = {}
        for length in LENGTHS:
            links = itertools.cycle([ops.Scale(1.5, 2), ops.Clip(0, 200)])
            chain = list(itertools.islice(links, length))
            yield (figure := compiles(f"Compiling {length} pointwise ops", chain))
            times[length] = np.array(figure.samples)
        first, middle, last = LENGTHS
        early = (times[middle] - times[first]) / (middle - first)
        late = (times[last] - times[middle]) / (last - middle)
        what = f"Time per op past {middle}, over that before: 1 is linear"
        yield Figure(what, late / early, "×", under=1.5)
