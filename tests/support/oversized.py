"""Pipelines over volumes of any size, for scripts that run `capped`."""

import numpy as np

import chunkplan as cp
from tests.support.capped import capped

VOXEL = np.s_[500:501, 500:501, 500:501]
reads = []


class Ones:
    dtype = np.dtype(np.uint8)

    def __init__(self, shape, chunks):
        self.shape, self.chunks = shape, chunks

    def __getitem__(self, key):
        reads.append(key)
        sides = [len(range(length)[at]) for length, at in zip(self.shape, key, strict=True)]
        return np.ones(sides, self.dtype)


def own(**settings):
    members = {"apply": lambda self, block: block + 1, "__module__": __name__}
    return type("Own", (cp.Op,), members | settings)()


def over(*ops, side=10**5, stored=(64, 64, 64), chunks=None):
    source = Ones((side,) * len(stored), stored)
    return cp.Pipeline(source, ops, chunks, engine=cp.Engine("cpu", "64MB", 1))


def refusals(calls, first=""):
    """The message that each is refused with, in a process that has little memory to spare."""
    lines = [f"print(refusal(lambda: {call})); assert not reads, {call!r}" for call in calls]
    start = "from tests.support.oversized import VOXEL, over, own, reads"
    return dict(zip(calls, capped("\n".join([start, first, *lines])), strict=True))
