"""The plan of 65,536 chunks of a Gaussian and a threshold, with nothing held."""

import chunkmirage
from chunkmirage_contrib import ops as mirage_ops

import chunkplan as cp
from benchmarks import volumes
from benchmarks.harness.paired import FEW_BLOCKS, compare

SHAPE = (1024, 4096, 4096)


def run(folder):
    volumes.create(folder / "plan.zarr/0", SHAPE)
    image = volumes.as_image(folder / "plan.zarr")

    def ours():
        chain = [cp.ops.Gaussian(2, truncate=3), cp.ops.Threshold(120)]
        p = cp.Pipeline(image, chain, chunks=64, engine=cp.Engine("cpu"))
        return lambda: [len(stage.compute) for stage in p.plan(0, None).stages]

    def mirage():
        everything = chunkmirage.Box((0, 0, 0), SHAPE)
        chain = [mirage_ops.Gaussian(sigma=2, truncate=3), mirage_ops.Threshold(low=120)]
        p = chunkmirage.Pipeline(chunkmirage.open_source(image), chain)
        return lambda: [row["compute"] for row in p.plan(0, everything) if "stage" in row]

    def check(theirs, own):
        assert theirs == own == [65_536] * 2

    what = "Plan of 65,536 chunks, faster than chunkmirage"
    yield compare(what, mirage, ours, check, FEW_BLOCKS, at_least=100)
