"""Whole arrays through the whole engine: heavy ops against SciPy, trivial ones against dask."""

import os
from contextlib import contextmanager

import dask.array as da
import numpy as np
from scipy import ndimage

from benchmarks import volumes, workloads
from benchmarks.harness.paired import FEW_BLOCKS, close_to, compare, ready
from benchmarks.workloads import SIGMA, TRIVIAL_SIDE, TRUNCATE, Increment, contender

COUNT = 10_000


@contextmanager
def on_one_core():
    """New threads inherit it."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def against_scipy(folder):
    large = volumes.loaded_nuclei(folder, workloads.GAUSSIAN_VOLUME)
    small = volumes.loaded_nuclei(folder, workloads.MEDIAN_VOLUME)
    options = {"truncate": TRUNCATE, "output": np.float32, "mode": "nearest"}
    scipy = ready(lambda: ndimage.gaussian_filter(large, SIGMA, **options))
    ours = contender(workloads.gaussian(folder))
    yield compare(
        "Gaussian, one worker, faster than SciPy", scipy, ours, close_to(1e-3), at_least=10
    )
    with on_one_core():
        what = "Gaussian, all threads on one core, faster than SciPy"
        yield compare(what, scipy, ours, close_to(1e-3), 6)
    yield compare(
        "3³ median, one worker, faster than SciPy",
        ready(lambda: ndimage.median_filter(small, 3, mode="nearest")),
        contender(workloads.median(folder)),
        blocks=6,
        at_least=30,
    )


def against_dask(folder):
    chunks = da.from_array(workloads.trivial_voxels(COUNT), TRIVIAL_SIDE)
    added, mapped = chunks + 1, chunks.map_blocks(Increment().apply, meta=chunks)
    # dask is at its best with one thread, which takes many tasks at a time.
    best = {"num_workers": 1, "chunksize": 64}
    for what, lazy, options, op, least in [
        ("faster than dask", added, {}, None, 5),
        ("faster than dask, best settings", added, best, None, None),
        ("op in Python, faster than dask", mapped, {}, Increment(), 5),
    ]:
        yield compare(
            f"10,000 trivial chunks, {what}",
            ready(lambda lazy=lazy, options=options: lazy.compute(scheduler="threads", **options)),
            contender(workloads.trivial_chunks(folder, COUNT, op)),
            blocks=6 if least else FEW_BLOCKS,
            at_least=least,
        )


def growth(folder):
    """One short read alone would end before the full garbage collection that it brings nearer."""
    long = contender(workloads.trivial_chunks(folder, 10 * COUNT))
    shorts = [workloads.trivial_chunks(folder, COUNT) for _ in range(10)]

    def ten_short():
        reads = list(map(next, shorts))
        return lambda: [read() for read in reads]

    def check(many, few):
        np.testing.assert_array_equal(many, workloads.trivial_voxels(10 * COUNT) + 1)
        np.testing.assert_array_equal(few, [workloads.trivial_voxels(COUNT) + 1] * 10)

    what = "100,000 trivial chunks, over ten reads of 10,000"
    return compare(what, long, ten_short, check, FEW_BLOCKS, under=1.2)


def run(folder):
    yield from against_scipy(folder)
    yield from against_dask(folder)
    yield growth(folder)
