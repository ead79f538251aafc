"""How far `Plan.seconds` is from the time that the read then takes, once warm."""

import itertools
import statistics
import time

import numpy as np

import chunkplan as cp
from benchmarks import volumes
from benchmarks.batching import Batched, Unbatched
from benchmarks.measure import Figure
from chunkplan import ops

WARM_UP, ROUNDS = 2, 10
GAUSSIAN = ops.Gaussian(2, truncate=3)


def errors(what, reads):
    """`reads` gives pipelines and boxes that share one engine."""
    ratios, times = [], []
    for p, box in itertools.islice(reads, WARM_UP + ROUNDS):
        foreseen, start = p.plan(0, box).seconds, time.perf_counter()
        p.read(0, box)
        times.append(time.perf_counter() - start)
        ratios.append(foreseen and foreseen / times[-1])
    off = [100 * abs(ratio - 1) for ratio in ratios[WARM_UP:]]
    what = f"{what} ({1000 * statistics.median(times):,.0f} ms)"
    yield Figure(f"{what}, median", statistics.median(off), "%", at_most=30)
    yield Figure("  worst", max(off), "%")


def planes(first):
    return (np.s_[z : z + 1, 512:1536, 512:1536] for z in itertools.count(first))


def run(folder):
    path = volumes.write_nuclei(folder / "forecast.zarr", (256, 2048, 3328))
    engine = cp.Engine("cpu")
    p = cp.Pipeline(path, [GAUSSIAN], engine=engine)
    corners = itertools.product((32, 96, 160, 224), (64,), (64, 1152, 2240))
    cold = ((p, np.s_[z : z + 1, y : y + 1024, x : x + 1024]) for z, y, x in corners)
    yield from errors("cold view", cold)
    p.read(0, next(planes(71)))
    yield from errors("next plane", ((p, box) for box in planes(72)))
    edits = (cp.Pipeline(p.source, [GAUSSIAN, ops.Threshold(i)], engine=engine) for i in range(99))
    yield from errors("an edit", ((each, next(planes(96))) for each in edits))
    for what, chain, side in [
        ("20 ms per call, batch = 1", [Unbatched()], 32),
        ("20 ms per call, batch = 32", [Batched()], 32),
        ("96 chunks of 32^3", [GAUSSIAN, ops.Scale(2, 1), ops.Threshold(200)], 32),
        ("96 chunks of 64^3", [GAUSSIAN, ops.Scale(2, 1), ops.Threshold(200)], 64),
    ]:
        p = cp.Pipeline(path, chain, side, engine=cp.Engine("cpu"))
        corners = itertools.product(range(0, 256, 64), (64, 704, 1344), [640])
        boxes = (np.s_[z : z + side, y : y + 8 * side, x : x + 12 * side] for z, y, x in corners)
        yield from errors(what, ((p, box) for box in boxes))
