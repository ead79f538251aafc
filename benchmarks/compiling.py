"""Editing a parameter, and compiling chains of growing length with nothing on disk."""

import itertools
import os
import statistics
import time
from unittest import mock

import numpy as np

import chunkplan as cp
from benchmarks.measure import Figure
from chunkplan import ops

LENGTHS = (4, 16, 64, 128)
ROUNDS = 3


def edit_seconds(engine):
    """New ops, a new pipeline and its stage keys, for values that have not been seen before."""
    source, seconds = cp.open("synthetic://cells"), []
    for i in range(300):
        start = time.perf_counter()
        chain = [ops.Gaussian(2 + i / 300), ops.Scale(2 + i), ops.Clip(0, 200), ops.Threshold(i)]
        stage, _ = cp.Pipeline(source, chain, engine=engine)._stage_for(0, np.s_[9, :1024, :1024])
        seconds.append(time.perf_counter() - start)
        assert stage.key
    return statistics.median(seconds)


def compile_seconds(engine, chain, dtype):
    before, start = engine.stats().compiles, time.perf_counter()
    cp.Pipeline(np.zeros((8, 8, 8), dtype), chain, engine=engine).read()
    assert engine.stats().compiles > before, "it was compiled already"
    return time.perf_counter() - start


def run(folder):
    # Dtypes that no other benchmark has compiled for.
    dtypes = ("int8", "int16", "int32")
    with mock.patch.dict(os.environ, CHUNKPLAN_CACHE_DIR=str(folder)), cp.Engine("cpu") as engine:
        yield Figure("build and key after an edit", 1000 * edit_seconds(engine), " ms", at_most=1)
        compile_seconds(engine, [ops.Threshold(1)], "int64")

        def typical(chain):
            return 1000 * statistics.median(compile_seconds(engine, chain, d) for d in dtypes)

        yield Figure("compile a 3x3x3 median", typical([ops.Median(3)]), " ms")
        times = {}
        for length in LENGTHS:
            links = itertools.cycle([ops.Scale(1.5, 2), ops.Clip(0, 200)])
            times[length] = typical(list(itertools.islice(links, length)))
            yield Figure(f"compile a chain of {length} pointwise ops", times[length], " ms")
        first, middle, last = LENGTHS[0], *LENGTHS[-2:]
        early = (times[middle] - times[first]) / (middle - first)
        late = (times[last] - times[middle]) / (last - middle)
        yield Figure(f"each further op, up to {middle}", early, " ms")
        yield Figure(f"each further op, up to {last}", late, " ms")
        yield Figure("the later over the earlier: 1 is linear", late / early, "x", at_most=1.5)
