"""Ops and arrays that record how they are called, and can be held up or made to fail."""

import threading
import time
from typing import Any

import numpy as np
from scipy import ndimage

import chunkplan as cp

# It only guards against a hang, so it must outlast any stall of a busy machine.
TIMEOUT = 120


class Gate:
    """Records calls. While it is shut, each call waits inside it."""

    def __init__(self, is_open=True):
        self.calls, self.threads = [], set()
        self.inside = self.most_inside = 0
        self._is_open, self._permits = is_open, 0
        self._changed = threading.Condition()

    def cache_token(self):
        """Opening it changes no op's result."""

    def enter(self, call):
        with self._changed:
            self.calls.append(call)
            self.threads.add(threading.current_thread())
            self.inside += 1
            self.most_inside = max(self.most_inside, self.inside)
            self._changed.notify_all()
            assert self._changed.wait_for(lambda: self._is_open or self._permits, TIMEOUT)
            self._permits -= not self._is_open
            self.inside -= 1

    def open(self):
        with self._changed:
            self._is_open = True
            self._changed.notify_all()

    def shut(self):
        with self._changed:
            self._is_open = False

    def let_one_through(self):
        with self._changed:
            self._permits += 1
            self._changed.notify_all()

    def wait_for_calls(self, count):
        with self._changed:
            assert self._changed.wait_for(lambda: len(self.calls) >= count, TIMEOUT)

    @property
    def sizes(self):
        return [len(call) for call in self.calls]

    @property
    def starts(self):
        return [box.start for call in self.calls for box in call]


def probe(gate, *, bad=(), **settings):
    """An op that adds one, and raises on the blocks that start at `bad`."""

    def apply_batch(self, blocks, boxes):
        gate.enter(list(boxes))
        if any(box.start in bad for box in boxes):
            raise RuntimeError("bad block")
        return blocks + 1

    members = {"name": "probe", "apply_batch": apply_batch, "__module__": __name__}
    return type("Probe", (cp.Op,), members | settings)()


def maximum(radius, gate=None, **settings):
    """A maximum filter, which shows any fault in halos or padding exactly."""

    def apply_batch(self, blocks, boxes):
        if gate is not None:
            gate.enter(list(boxes))
        return ndimage.maximum_filter(blocks, (1, *[2 * radius + 1] * (blocks.ndim - 1))) + 1

    members = {"name": "max", "halo": radius, "apply_batch": apply_batch, "__module__": __name__}
    return type("Maximum", (cp.Op,), members | settings)()


def maximum_reference(array, radius, padding="edge"):
    mode = "nearest" if padding == "edge" else "constant"
    return ndimage.maximum_filter(array, 2 * radius + 1, mode=mode) + 1


class Apply(cp.Op):
    function: Any

    def apply(self, block):
        return self.function(block)


class Smooth(cp.ops.Gaussian):
    cache = True


class WatchedArray:
    """An array-like whose reads go through a gate."""

    def __init__(self, array, chunks, gate=None):
        self.array, self.chunks, self.gate = array, chunks, gate or Gate()
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim

    def __getitem__(self, key):
        self.gate.enter(key)
        return self.array[key]


def watched(source, bad=None):
    """Notes the regions that are read, and fails on those with the voxel `bad`."""
    regions, read = [], source.read_regions

    def noted(level, wanted, *rest):
        regions.extend(wanted)
        for region in wanted if bad else ():
            if all(axis.start <= at < axis.stop for axis, at in zip(region, bad, strict=True)):
                raise OSError("bad sector")
        return read(level, wanted, *rest)

    source.read_regions = noted
    return regions


def virtual(shape, chunks, dtype=np.uint8):
    return WatchedArray(np.broadcast_to(np.array(7, dtype), shape), chunks)


def wait_until(condition):
    """For states that no event announces."""
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.001)


def assert_reads_as_planned(pipeline, level=0, box=None):
    """Returns what was read."""
    plan, before = pipeline.plan(level, box), pipeline.stats()
    assert plan.stops is None
    result = pipeline.read(level, box)
    computed = {name: s.blocks for name, s in pipeline.stats().items()}
    for name, s in before.items():
        computed[name] -= s.blocks
    planned = dict.fromkeys(computed, 0)
    for stage in plan.stages:
        planned[stage.name.partition(" at level")[0]] += len(stage.compute)
    assert computed == planned
    return result
