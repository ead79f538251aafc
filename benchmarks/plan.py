"""The plan of 65,536 chunks of a Gaussian and a threshold, with nothing held."""

import chunkmirage
from chunkmirage_contrib import ops as mirage_ops

import chunkplan as cp
from benchmarks import volumes
from benchmarks.measure import Figure, median_seconds, times

SHAPE = (1024, 4096, 4096)


def run(folder):
    volumes.create(folder / "plan.zarr/0", SHAPE)
    image = volumes.as_image(folder / "plan.zarr")

    def ours(finish):
        chain = [cp.ops.Gaussian(2, truncate=3), cp.ops.Threshold(120)]
        p = cp.Pipeline(image, chain, chunks=64, engine=cp.Engine("cpu"))
        return lambda: [finish(stage.compute) for stage in p.plan(0, None).stages]

    def mirage():
        everything = chunkmirage.Box((0, 0, 0), SHAPE)
        chain = [mirage_ops.Gaussian(sigma=2, truncate=3), mirage_ops.Threshold(low=120)]
        p = chunkmirage.Pipeline(chunkmirage.open_source(image), chain)
        return lambda: [row["compute"] for row in p.plan(0, everything) if "stage" in row]

    def check(name, stages):
        assert stages == [65_536] * 2, name

    contenders = {
        "chunkplan": lambda: ours(len),
        "chunkplan, then listing every index": lambda: ours(lambda chunks: len(list(chunks))),
        "chunkmirage": mirage,
    }
    seconds = median_seconds(contenders, check, rounds=3)
    own, listed, peer = seconds.values()
    return [
        *times(seconds),
        Figure("faster than chunkmirage", peer / own, "x", at_least=100),
        Figure("faster than chunkmirage, listing included", peer / listed, "x"),
    ]
