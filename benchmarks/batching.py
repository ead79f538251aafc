"""96 chunks of a zarr through an op that costs 20 ms per call, whatever the batch."""

import time

import chunkplan as cp
from benchmarks import volumes
from benchmarks.harness.paired import compare
from benchmarks.workloads import cold_reads, contender


class Unbatched(cp.Op):
    batch = 1

    def apply_batch(self, blocks, boxes):
        time.sleep(0.02)
        return blocks // 2


class Batched(Unbatched):
    batch = 32


def run(folder):
    image = volumes.stored_nuclei(folder, (32, 256, 384))
    one, many = (contender(cold_reads(image, [op], chunks=32)) for op in (Unbatched(), Batched()))
    yield compare("`batch = 32`, faster than `batch = 1`", one, many, blocks=6, at_least=15)
