"""Pipelines whose sources and ops fail on demand, and their results by NumPy and SciPy.

Every voxel is a small whole number in float32, so results are compared for equality.
"""

import functools
import threading
from collections import Counter, deque
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from tests.support.reference import noise

LEVELS = (noise((60, 70), np.float32), noise((30, 35), np.float32, seed=1))
FIELD = noise((2, 60, 70), np.float32, seed=2) % 7 - 3
PLACES = ("source", "field", "plain", "batched", "bucketed", "overlap", "pair")
FAULTS = ("raise", "exit", "short", "cancelled")
# The side of the cells of `Rotten`, and a voxel of the one that always fails.
CELL = 16
ROTTEN_VOXEL = (20, 20)
GARBAGE = -1000


class Weather:
    """Each fault that is armed strikes the next call at its place."""

    def __init__(self):
        self._armed = {place: deque() for place in PLACES}
        self._lock = threading.Lock()
        self.struck = Counter()

    def arm(self, place, faults):
        self._armed[place].extend(faults)

    def calm(self):
        for faults in self._armed.values():
            faults.clear()

    def spoil(self, place, result):
        try:
            fault = self._armed[place].popleft()
        except IndexError:
            if not cp.cancelled():
                return result
            fault = "half done"
        with self._lock:
            self.struck[place, fault] += 1
        result[...] = GARBAGE
        if fault == "short":
            return result[..., :0]
        if fault == "half done":
            return result
        raise {"raise": OSError, "exit": SystemExit, "cancelled": cp.Cancelled}[fault]("injected")


def is_injected(error):
    return isinstance(error, cp.ChunkplanError) and any(
        words in str(error) for words in ("injected", " 0) for ")
    )


class Unreliable:
    def __init__(self, array, chunks, place, weather):
        self.shape = array.shape
        self.dtype = array.dtype
        self.chunks = chunks
        self._array = array
        self._spoil = functools.partial(weather.spoil, place)

    def __getitem__(self, key):
        return self._spoil(self._array[key].copy())


class Plain(cp.Op):
    halo = 1
    any_level = True

    weather: Any
    shift: int

    def apply_batch(self, blocks, boxes):
        result = ndimage.maximum_filter(blocks, (1, 3, 3)) - self.shift
        # An op may write to its blocks, which must not reach the chunks that they came from.
        blocks[...] = GARBAGE
        return self.weather.spoil(self.name, result)


class Batched(Plain):
    name = "batched"
    batch = 4
    slots = 2


class Bucketed(Plain):
    name = "bucketed"
    buckets = (2, 4)


class Overlap(Plain):
    name = "overlap"
    overlap = 2
    batch = 2
    block = 16


class Erode(ops.Erode):
    any_level = True


class Pair(cp.Op):
    any_level = True

    weather: Any
    other: Any

    def apply(self, block, other):
        return self.weather.spoil(self.name, block - other)


class Nested(cp.Op):
    """Its calls wait for a read of the same engine."""

    any_level = True

    read: Any
    row: int

    def apply(self, block):
        return block + self.read(0, np.s_[self.row : self.row + 1, :1])


class Rotten(cp.Op):
    batch = 4
    block = CELL
    any_level = True

    def apply_at(self, block, box):
        if all(a <= at < b for a, at, b in zip(box.start, ROTTEN_VOXEL, box.stop, strict=True)):
            raise ValueError("rotten")
        return block


class Recipe(NamedTuple):
    steps: tuple[tuple[str, int], ...]
    """Each a kind of op, and its one parameter."""
    chunks: int | tuple[int, int] | None
    is_rotten: bool = False

    @property
    def num_levels(self):
        return 1 if any(kind == "warp" for kind, _ in self.steps) else len(LEVELS)


_MAXIMA = {each.name: each for each in (Plain, Batched, Bucketed, Overlap)}
# A built-in op is followed by another kind, so that few kernels are compiled.
BUILT_IN = ("erode", "scale", "add")
KINDS = (*BUILT_IN, *_MAXIMA, "pair", "warp")


class World:
    def __init__(self, engine):
        self.engine = engine
        self.weather = Weather()
        self.kinds = KINDS
        levels = [Unreliable(each, (16, 20), "source", self.weather) for each in LEVELS]
        self._source = cp.open(levels)
        self._field = cp.open(Unreliable(FIELD, (2, 16, 16), "field", self.weather))
        self.latest = Recipe((("batched", 1),), 16)
        """Every edit starts from it, so that threads want the same chunks."""
        self._side = self.pipeline(self.latest)

    def pipeline(self, recipe, name=None):
        chain = [self._op(*step) for step in recipe.steps] + [Rotten()] * recipe.is_rotten
        return cp.Pipeline(self._source, chain, recipe.chunks, name=name, engine=self.engine)

    def _op(self, kind, value):
        if kind in _MAXIMA:
            return _MAXIMA[kind](self.weather, value)
        return {
            "erode": lambda: Erode(5),
            "scale": lambda: ops.Scale(-1, 100 + value),
            "add": lambda: ops.Add(self._side),
            "pair": lambda: Pair(self.weather, self._side),
            "warp": lambda: ops.Warp(self._field),
            "nested": lambda: Nested(self._side.read, 20 * value),
        }[kind]()


@functools.lru_cache(1024)
def expected(steps, level):
    if not steps:
        return LEVELS[level]
    x = expected(steps[:-1], level)
    kind, value = steps[-1]
    if kind in _MAXIMA:
        return ndimage.maximum_filter(x, 3, mode="nearest") - value
    side = functools.partial(expected, (("batched", 1),))
    return {
        "erode": lambda: ndimage.minimum_filter(x, (5, 3)[level], mode="nearest"),
        "scale": lambda: 100 + value - x,
        "add": lambda: x + side(level),
        "pair": lambda: x - side(level),
        "warp": lambda: ndimage.map_coordinates(
            x, np.indices(x.shape) + FIELD, order=0, mode="nearest"
        ),
        "nested": lambda: x + side(0)[20 * value, 0],
    }[kind]()
