"""The picture on screen, painted as chunks arrive. Only here do placeholders exist."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._grid import Box, Index, Shape
from chunkplan._grid.box import intersect, points, slices_within
from chunkplan._pipeline.window import Window
from chunkplan._schedule.job import Outcome
from chunkplan._viewer import pixel_pool

_SAMPLES_PER_CHUNK = 2048
MOST_COLOURS = 4
_STRIPE_VOXELS = 8


class Frame:
    """One box of one level. It owns its pixels, so it can be larger than the cache."""

    def __init__(self, window: Window, pixels: NDArray[Any] | None = None) -> None:
        self.window, self.level, self.box = window, window.level, window.box
        self.driver = window.pipeline.engine._driver
        self.stage, _ = window.pipeline._stage_for(self.level, self.box)
        self.pixels = pixel_pool.zeros(self.box.shape, window.dtype) if pixels is None else pixels
        self.pending = set(points(self.stage.covering(self.box)))
        """The chunks that are neither exact nor marked as failed."""
        self.bare = set(self.pending)
        """The pending chunks with no better picture than a coarse preview would be."""
        self.blank = set(self.pending) if pixels is None else set()
        """The bare chunks with no picture at all."""
        self.version = 0
        """Counts changes to `pixels`."""
        self.failed: set[Index] = set()
        self.revision = 0
        """Counts the times that settled chunks have become pending again."""
        self.samples: dict[Index, NDArray[Any]] = {}
        """A few values of each exact chunk, for setting the contrast."""
        self.failure: BaseException | None = None
        self.lock = threading.Lock()
        self._is_retired = False

    def shows(self, window: Window) -> bool:
        is_in_place = (self.level, self.box) == (window.level, window.box)
        return is_in_place and self.window.pipeline is window.pipeline

    def retire(self) -> None:
        """Stop painting, so that another frame can take over the pixels."""
        with self.lock:
            self._is_retired = True

    def paint(self, index: Index, outcome: Outcome, stripes: tuple[float, float]) -> None:
        """Paint a chunk, or `stripes` of two values if it failed."""
        chunk = self.stage.grid.box(index)
        part = intersect(chunk, self.box)
        with self.lock:
            if self._is_retired or index not in self.pending:
                return
            target = self.pixels[slices_within(part, self.box)]
            if isinstance(outcome, BaseException):
                target[...] = _striped(part, stripes, target.dtype)
                self.failure = self.failure or outcome
                self.failed.add(index)
            else:
                target[...] = outcome[slices_within(part, chunk)]
                self.samples[index] = _sample(target)
            self._settle([index])

    def forget_failures(self) -> None:
        """Their stripes stay until the chunks come."""
        with self.lock:
            self.pending |= self.failed
            self.revision += bool(self.failed)
            self.failed, self.failure = set(), None

    def blank_pending(self) -> None:
        """With no work under way, a placeholder would pass for the result."""
        with self.lock:
            if self._is_retired:
                return
            for index in self.pending:
                part = intersect(self.stage.grid.box(index), self.box)
                self.pixels[slices_within(part, self.box)] = 0
            self.bare, self.blank = set(self.pending), set(self.pending)
            self.version += 1

    def continue_from(self, previous: Frame) -> None:
        """After a pan, take over what a retired frame of the same stage and plane shows."""
        both = intersect(self.box, previous.box)
        self.pixels[slices_within(both, self.box)] = previous.pixels[
            slices_within(both, previous.box)
        ]
        # A chunk that the old frame cut short, and this one does not, is not whole.
        start, stop = [], []
        for axis, side in enumerate(self.stage.grid.chunks):
            first, last = both.start[axis], both.stop[axis]
            start.append(first // side if first == self.box.start[axis] else -(-first // side))
            stop.append(-(-last // side) if last == self.box.stop[axis] else last // side)
        whole = set(points(Box(start, stop))) if both.size else set()
        self.samples = {index: previous.samples[index] for index in whole & previous.samples.keys()}
        self.bare -= whole - previous.bare
        self.blank -= whole - previous.blank
        self._settle(self.samples.keys())

    def _settle(self, chunks: Collection[Index]) -> None:
        for unsettled in (self.pending, self.bare, self.blank):
            unsettled.difference_update(chunks)
        self.version += 1

    def underlay(
        self, picture: NDArray[Any], box: Box, shape: Shape, among: set[Index] | None = None
    ) -> None:
        """Stand in for bare chunks with `picture`, which is `box` of a level of `shape`."""
        nearest = [
            _positions(np.arange(start, stop), ours, theirs) - origin
            for start, stop, ours, theirs, origin in zip(
                self.box.start, self.box.stop, self.stage.grid.shape, shape, box.start, strict=True
            )
        ]
        ends = [
            origin + np.searchsorted(positions, [0, length])
            for origin, positions, length in zip(self.box.start, nearest, box.shape, strict=True)
        ]
        covered = Box(*np.transpose(ends).tolist())
        with self.lock:
            if self._is_retired:
                return
            wanted = self.bare if among is None else self.bare & among
            for index, _, place in self.stage.grid.pieces(covered, self.box):
                if index in wanted:
                    picks = [
                        positions[part] for positions, part in zip(nearest, place, strict=True)
                    ]
                    self.pixels[place] = _resampled(picture, picks)
                    self.version += 1

    def bounds(self, chunks: Iterable[Index]) -> Box:
        """The part of the frame that holds all of `chunks`, of which there is at least one."""
        along = list(zip(*chunks, strict=True))
        span = Box([min(each) for each in along], [max(each) + 1 for each in along])
        return intersect(self.stage.grid.span_box(span), self.box)


def rescaled(box: Box, shape: Shape, to_shape: Shape) -> Box:
    """The voxels of a level of `to_shape` that stand in for a non-empty `box`."""
    sides = list(zip(box.start, box.stop, shape, to_shape, strict=True))
    return Box(
        [_positions(start, ours, theirs) for start, _, ours, theirs in sides],
        [_positions(stop - 1, ours, theirs) + 1 for _, stop, ours, theirs in sides],
    )


def shifted(box: Box, shift: list[int]) -> Box:
    return Box(list(map(int.__add__, box.start, shift)), list(map(int.__add__, box.stop, shift)))


def _positions(voxels: Any, length: int, to_length: int) -> Any:
    return (2 * voxels + 1) * to_length // (2 * length)


def _resampled(picture: NDArray[Any], picks: list[NDArray[Any]]) -> NDArray[Any]:
    picture = picture[tuple(slice(pick[0], pick[-1] + 1) for pick in picks)]
    # The last axis first: the others then move whole rows.
    for axis in reversed(range(len(picks))):
        if picture.shape[axis] != len(picks[axis]):
            picture = picture.take(picks[axis] - picks[axis][0], axis)
    return picture


def _sample(values: NDArray[Any]) -> NDArray[Any]:
    wide = [side > MOST_COLOURS for side in values.shape]
    step = max(1, int((values.size / _SAMPLES_PER_CHUNK) ** (1 / max(sum(wide), 1))))
    picks = tuple(slice(None, None, step if is_wide else 1) for is_wide in wide)
    return np.array(values[picks].flat)


def _striped(box: Box, values: tuple[float, float], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = (max(low, min(int(values[0]), high)), max(low, min(int(values[1]), high)))
    diagonal = sum(np.ogrid[box.slices], np.zeros(1, int))
    stripes: NDArray[Any] = np.array(values, dtype)[diagonal // _STRIPE_VOXELS % 2]
    return stripes
