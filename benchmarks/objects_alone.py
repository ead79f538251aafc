"""Label and measure a mask of this many GB, in a process whose memory is then that job's."""

import itertools
import sys
import time

import numpy as np

import chunkplan as cp
from benchmarks import volumes
from benchmarks.harness.process import peak_bytes, report


class Repeated:
    """The mask of balls, over and over."""

    dtype = np.dtype(np.uint8)

    def __init__(self, shape):
        self.shape = shape
        self._mask = volumes.balls()

    def __getitem__(self, key):
        block = np.empty([axis.stop - axis.start for axis in key], self.dtype)
        cuts = map(self._cuts, key, self._mask.shape)
        for parts in itertools.product(*cuts):
            places, sources = zip(*parts, strict=True)
            block[places] = self._mask[sources]
        return block

    @staticmethod
    def _cuts(axis, side):
        for first in range(axis.start // side * side, axis.stop, side):
            start = max(first, axis.start)
            stop = min(first + side, axis.stop)
            yield slice(start - axis.start, stop - axis.start), slice(start - first, stop - first)


def measured(shape):
    with cp.Engine("cpu", memory="512MB") as engine:
        source = cp.open(Repeated(shape), chunks=128, kind="mask")
        start = time.perf_counter()
        table = cp.measure(cp.Pipeline(source, engine=engine))
        return time.perf_counter() - start, table


measured((8, 8, 8))
seconds, table = measured({1: (1024,) * 3, 10: (2560, 2048, 2048)}[int(sys.argv[1])])
report(seconds=seconds, peak_bytes=peak_bytes(), table_bytes=int(table.memory_usage().sum()))
