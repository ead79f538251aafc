"""How far `Plan.seconds` is from the time that the read then takes, once warm."""

import itertools
import statistics
import time

import numpy as np

import chunkplan as cp
from benchmarks import volumes
from benchmarks.batching import Batched, Unbatched
from benchmarks.harness.figure import Figure, number
from benchmarks.harness.table import duration
from chunkplan import ops

GAUSSIAN = ops.Gaussian(2, truncate=3)


def forecast_error(what, reads, warm_up=2, rounds=10):
    """`reads` gives pipelines of one engine, and boxes."""
    foreseen, seconds = [], []
    for p, box in itertools.islice(reads, warm_up + rounds):
        foreseen.append(p.plan(0, box).seconds)
        start = time.perf_counter()
        p.read(0, box)
        seconds.append(time.perf_counter() - start)
    pairs = list(zip(foreseen, seconds, strict=True))[warm_up:]
    off = [100 * abs(number(what, each, above=0) / taken - 1) for each, taken in pairs]
    return Figure(f"{what} ({duration(statistics.median(seconds))})", off, "%", under=30)


def planes(first):
    return (np.s_[z : z + 1, 512:1536, 512:1536] for z in itertools.count(first))


def run(folder):
    path = volumes.stored_nuclei(folder, (256, 2048, 3328))
    engine = cp.Engine("cpu")
    p = cp.Pipeline(path, [GAUSSIAN], engine=engine)
    corners = itertools.product((32, 96, 160, 224), (64,), (64, 1152, 2240))
    cold = ((p, np.s_[z : z + 1, y : y + 1024, x : x + 1024]) for z, y, x in corners)
    yield forecast_error("Cold view", cold)
    p.read(0, next(planes(71)))
    yield forecast_error("Next plane", ((p, box) for box in planes(72)))
    edits = (cp.Pipeline(p.source, [GAUSSIAN, ops.Threshold(i)], engine=engine) for i in range(99))
    yield forecast_error("Parameter edit", ((each, next(planes(96))) for each in edits))
    for what, chain, side in [
        ("20 ms per call, `batch = 1`", [Unbatched()], 32),
        ("20 ms per call, `batch = 32`", [Batched()], 32),
        ("96 chunks of 32³", [GAUSSIAN, ops.Scale(2, 1), ops.Threshold(200)], 32),
        ("96 chunks of 64³", [GAUSSIAN, ops.Scale(2, 1), ops.Threshold(200)], 64),
    ]:
        p = cp.Pipeline(path, chain, side, engine=cp.Engine("cpu"))
        corners = itertools.product(range(0, 256, 64), (64, 704, 1344), [640])
        boxes = (np.s_[z : z + side, y : y + 8 * side, x : x + 12 * side] for z, y, x in corners)
        yield forecast_error(what, ((p, box) for box in boxes))
