"""The picture on screen, painted as chunks arrive. Only here do placeholders exist."""

from __future__ import annotations

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from chunkplan._errors import InputError
from chunkplan._grid import Box, Index, Shape
from chunkplan._grid.box import intersect, points, slices_within
from chunkplan._pipeline.backend import (
    Outcome,
)
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.window import Window

# --- Memory for frames that has been touched before.
#
# The first write to each page of a new array is a fault, and those of one frame can cost the GUI
# thread 20 ms: ten times the copy itself.

_MIN_BYTES = 2**20
_MAX_BYTES = 24 * 2**20
# The next frame of a zoom can have this many times the voxels.
_GROWTH = 4

# With no lock, since a finalizer may run anywhere.
_spares: deque[NDArray[np.uint8]] = deque(maxlen=2)


def zeros(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    count = math.prod(shape)
    spare = _take(count * dtype.itemsize) if count * dtype.itemsize >= _MIN_BYTES else None
    if spare is None:
        return np.zeros(shape, dtype)
    # Every view of the result keeps this array alive, because its own base is not an array.
    flat = np.frombuffer(spare.data, dtype, count)
    weakref.finalize(flat, _spares.append, spare).atexit = False
    flat.fill(0)
    return flat.reshape(shape)


def prepare_for_next(frame_bytes: int) -> None:
    """Off the GUI thread."""
    # In two sizes only, so that most spares suit most frames.
    wanted = _MAX_BYTES // (_GROWTH if _GROWTH**2 * frame_bytes <= _MAX_BYTES else 1)
    is_pooled = _GROWTH * frame_bytes >= _MIN_BYTES and frame_bytes <= _MAX_BYTES
    if is_pooled and not any(spare.nbytes >= wanted for spare in _spares.copy()):
        _spares.append(np.ones(wanted, np.uint8))


def _take(nbytes: int) -> NDArray[np.uint8] | None:
    with suppress(IndexError):
        for _ in range(len(_spares)):
            if (spare := _spares.popleft()).nbytes >= nbytes:
                return spare
            _spares.append(spare)
    return None


# --- The picture on screen, painted as chunks arrive. Only here do placeholders exist.

_SAMPLES_PER_CHUNK = 2048
MAX_COLOURS = 4
_STRIPE_VOXELS = 8


class Frame:
    """One box of one level. It owns its pixels, so it can be larger than the cache."""

    def __init__(self, window: Window, pixels: NDArray[Any] | None = None) -> None:
        self.window = window
        self.level = window.level
        self.box = window.box
        self.backend = window.pipeline.engine.backend
        self.stage, _ = window.pipeline.stage_for(self.level, self.box)
        self.pixels = zeros(self.box.shape, window.dtype) if pixels is None else pixels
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
            self.failed = set()
            self.failure = None

    def blank_pending(self) -> None:
        """With no work under way, a placeholder would pass for the result."""
        with self.lock:
            if self._is_retired:
                return
            for index in self.pending:
                part = intersect(self.stage.grid.box(index), self.box)
                self.pixels[slices_within(part, self.box)] = 0
            self.bare = set(self.pending)
            self.blank = set(self.pending)
            self.version += 1

    def continue_from(self, previous: Frame) -> None:
        """After a pan, take over what a retired frame of the same stage and plane shows."""
        both = intersect(self.box, previous.box)
        self.pixels[slices_within(both, self.box)] = previous.pixels[
            slices_within(both, previous.box)
        ]
        # A chunk that the old frame cut short, and this one does not, is not whole.
        start = []
        stop = []
        for axis, side in enumerate(self.stage.grid.chunks):
            first = both.start[axis]
            last = both.stop[axis]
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
    wide = [side > MAX_COLOURS for side in values.shape]
    step = max(1, int((values.size / _SAMPLES_PER_CHUNK) ** (1 / max(sum(wide), 1))))
    picks = tuple(slice(None, None, step if is_wide else 1) for is_wide in wide)
    return np.array(values[picks].flat)


def _striped(box: Box, values: tuple[float, float], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind in "iu":
        low = np.iinfo(dtype).min
        high = np.iinfo(dtype).max
        values = (max(low, min(int(values[0]), high)), max(low, min(int(values[1]), high)))
    diagonal = sum(np.ogrid[box.slices], np.zeros(1, int))
    stripes: NDArray[Any] = np.array(values, dtype)[diagonal // _STRIPE_VOXELS % 2]
    return stripes


# --- What napari is handed while it slices, in place of dask arrays.

_THUMBNAIL_SIDE = 64


@dataclass(frozen=True)
class StandIn:
    """Takes the place of a dask array while napari indexes it, to spare building a graph."""

    window: Window
    read: Callable[[Window], NDArray[Any]]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.window.shape

    def __getitem__(self, key: Any) -> Any:
        window = self.window.narrowed(key)
        return np.asarray(self)[key] if window is None else StandIn(window, self.read)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.read(self.window), dtype)


def blank(window: Window) -> NDArray[Any]:
    """napari takes a slice of any size, if it has the right axes and colours."""
    return np.zeros(
        [max(1, side) if side <= MAX_COLOURS else 1 for side in window.shape], window.dtype
    )


def thumbnail(image: NDArray[Any]) -> NDArray[Any]:
    """The view itself in miniature, so that a thumbnail starts no work."""
    step = max(1, max(image.shape) // _THUMBNAIL_SIDE)
    return image[
        tuple(slice(None, None, step if side > MAX_COLOURS else 1) for side in image.shape)
    ]


# --- Start a frame from what is at hand, without waiting for anything.

_MAX_PLANE_BYTES = 512 * 2**20
_MAX_VOLUME_BYTES = 256 * 2**20
_ALWAYS_SHOWN_BYTES = 32 * 2**20
MAX_TEXTURE_SIDE_3D = 2048
_MAX_BYTES_SCANNED_FOR_3D = 8 * 10**9
# Copying more than this is left to the workers.
_MAX_BYTES_PAINTED_AT_ONCE = 48 * 2**20
_MAX_CHUNKS_PAINTED_AT_ONCE = 512


def most_volume_bytes(pipeline: Pipeline) -> int:
    half_budget = pipeline.engine.backend.resources.budget_bytes // 2
    return min(_MAX_VOLUME_BYTES, max(_ALWAYS_SHOWN_BYTES, half_budget))


def check_size(window: Window, is_3d: bool) -> None:
    """Refuse a view before anything is allocated for it."""
    pipeline = window.pipeline
    shape = window.box.shape
    size = math.prod(shape) * window.dtype.itemsize
    most = _MAX_PLANE_BYTES
    if is_3d:
        most = most_volume_bytes(pipeline)
    if size > most or (is_3d and max(shape) > MAX_TEXTURE_SIDE_3D):
        raise InputError(
            f"level {window.level} is too large to show at once "
            f"({' × '.join(map(str, window.shape))} voxels, {size / 1e6:,.0f} MB); "
            "choose a coarser resolution, or automatic resolution in 2D"
        )
    source = pipeline.root
    if is_3d and window.level >= source.num_levels and source.storage[-1]:
        stored = source.info(source.num_levels - 1)
        shown = pipeline.info(window.level)
        share = math.prod(shape) / math.prod(shown.shape)
        scanned = share * math.prod(stored.shape) * stored.dtype.itemsize
        if scanned > _MAX_BYTES_SCANNED_FOR_3D:
            raise InputError(
                f"a 3D view would read {scanned / 1e9:,.0f} GB, because the source stores no "
                "coarse level; view it in 2D, or store it as a pyramid"
            )


def next_frame(window: Window, previous: Frame | None, axes: tuple[int, ...]) -> Frame:
    """A frame with the held chunks painted, over the previous picture or a coarser level.

    `previous` shows the same `axes` of a volume of the same shape.
    """
    keeps_pixels = previous is not None and _has_same_outline(previous, window, axes)
    frame = Frame(window, previous.pixels if previous is not None and keeps_pixels else None)
    if previous is not None:
        previous.retire()
    is_quick = (
        frame.pixels.nbytes <= _MAX_BYTES_PAINTED_AT_ONCE
        and len(frame.pending) <= _MAX_CHUNKS_PAINTED_AT_ONCE
    )
    if not is_quick:
        return frame
    is_pan = previous is not None and _is_pan(previous, frame, axes)
    if previous is not None and is_pan:
        frame.continue_from(previous)
    for index in list(frame.pending):
        if (chunk := frame.backend.peek(frame.stage, index)) is not None:
            frame.paint(index, chunk, (0, 0))
    if not is_pan:
        # What a pan uncovers is mostly off screen still, and can wait for `Screen`'s task.
        if previous is not None and frame.pending and _can_stand_in(previous, frame, axes):
            _carry_over(previous, frame)
        fill_from_coarser_levels(frame, frame.blank)
    return frame


def frame_afresh(previous: Frame) -> Frame:
    """A frame of the same window and picture, in which every chunk is pending."""
    frame = Frame(previous.window, previous.pixels)
    previous.retire()
    if frame.stage.grid == previous.stage.grid:
        frame.bare = set(previous.bare)
        frame.blank = set(previous.blank)
    else:
        frame.bare.clear()
    return frame


def _is_pan(previous: Frame, frame: Frame, axes: tuple[int, ...]) -> bool:
    picks = enumerate(zip(previous.window.picks, frame.window.picks, strict=True))
    return (
        previous.stage is frame.stage
        and intersect(previous.box, frame.box).size > 0
        and all(axis in axes or old == new for axis, (old, new) in picks)
    )


def _has_same_outline(frame: Frame, window: Window, axes: tuple[int, ...]) -> bool:
    return (
        (frame.level, frame.box.shape) == (window.level, window.box.shape)
        and frame.pixels.dtype == window.dtype
        and all(frame.window.picks[axis] == window.picks[axis] for axis in axes)
    )


def _can_stand_in(previous: Frame, frame: Frame, axes: tuple[int, ...]) -> bool:
    """Whether it shows the same plane, in values that the new frame can hold."""
    if not np.can_cast(previous.pixels.dtype, frame.pixels.dtype, "same_kind"):
        return False
    there = rescaled(frame.box, frame.stage.grid.shape, previous.stage.grid.shape)
    # Levels round a plane's position differently.
    slack = 2 ** abs(previous.level - frame.level) - 1
    return all(
        axis in axes or abs(ours - theirs) <= slack
        for axis, (ours, theirs) in enumerate(zip(there.start, previous.box.start, strict=True))
    )


def _carry_over(previous: Frame, frame: Frame) -> None:
    """Keep the old picture where it is better than a preview: after a zoom, a pan or an edit."""
    ours = frame.stage.grid.shape
    theirs = previous.stage.grid.shape
    here = rescaled(frame.box, ours, theirs)
    shift = [
        new - old if length == 1 else 0
        for new, old, length in zip(here.start, previous.box.start, previous.box.shape, strict=True)
    ]
    shown = shifted(previous.box, shift)
    if frame.pixels is not previous.pixels:
        frame.underlay(previous.pixels, shown, theirs)
    for index in list(frame.bare):
        under = rescaled(intersect(frame.stage.grid.box(index), frame.box), ours, theirs)
        old = previous.stage.covering(shifted(under, [-step for step in shift]))
        if intersect(under, shown) == under and previous.blank.isdisjoint(points(old)):
            frame.blank.discard(index)
            if previous.level <= frame.level + 1 and previous.bare.isdisjoint(points(old)):
                frame.bare.remove(index)


def fill_from_coarser_levels(frame: Frame, chunks: Iterable[Index]) -> None:
    """Give each of `chunks` that is blank the finest coarser level that holds all of it."""
    pipeline = frame.window.pipeline
    grid = frame.stage.grid
    node = pipeline.node
    unfilled = frame.blank & set(chunks)
    for level in range(frame.level + 1, pipeline.num_levels):
        # An edit must not wait for pyramids to be laid out that nothing has asked for.
        if not unfilled or (level > node.coarsest_asked and node.true_level(level) < level):
            return
        shape = pipeline.info(level).shape
        box = rescaled(frame.bounds(unfilled), grid.shape, shape)
        stage, _ = pipeline.stage_for(level, rescaled(frame.box, grid.shape, shape))
        held = {
            index: chunk
            for index in points(stage.covering(box))
            if (chunk := frame.backend.peek(stage, index)) is not None
        }
        if not held:
            continue
        filled = {
            index
            for index in unfilled
            if held.keys()
            >= set(points(stage.covering(rescaled(frame.bounds([index]), grid.shape, shape))))
        }
        for index, chunk in held.items():
            frame.underlay(chunk, stage.grid.box(index), shape, filled)
        unfilled -= filled
        frame.blank -= filled
