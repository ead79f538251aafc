"""96 chunks of a zarr through an op that costs 20 ms per call, whatever the batch."""

import time

import numpy as np
import zarr

import chunkplan as cp
from benchmarks import volumes
from benchmarks.measure import Figure, median_seconds, times


class Unbatched(cp.Op):
    batch = 1

    def apply_batch(self, blocks, boxes):
        time.sleep(0.02)
        return blocks // 2


class Batched(Unbatched):
    batch = 32


def run(folder):
    path = volumes.write_nuclei(folder / "batching.zarr", (32, 256, 384))
    expected = zarr.open_array(path)[:] // 2

    def through(op):
        return lambda: cp.Pipeline(path, [op], chunks=32, engine=cp.Engine("cpu")).read

    seconds = median_seconds(
        {"batch = 1": through(Unbatched()), "batch = 32": through(Batched())},
        lambda name, result: np.testing.assert_array_equal(result, expected),
        rounds=5,
    )
    unbatched, batched = seconds.values()
    return [*times(seconds), Figure("faster when batched", unbatched / batched, "x", at_least=15)]
