"""The pixels that a layer shows, painted as chunks arrive, and the limits on what it may show.

A frame is made at once from what is at hand: held chunks, the previous picture and coarser levels.
The last two are placeholders, which exist nowhere else, so they reach only the screen. So are the
provisional objects that a frame shows until their census has been taken.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import InputError
from chunkplan._graph.geometry import tile_for
from chunkplan._graph.objects.provisional import has_marks, provisional_stage, slabs_under
from chunkplan._graph.plan import Plan, StagePlan
from chunkplan._graph.stage import POOLED_PREFIX, Stage
from chunkplan._grid import Box, Index, Shape
from chunkplan._grid.box import intersect, points, slices_within
from chunkplan._pipeline.backend import Outcome
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.window import Window
from chunkplan._wording import duration_text

MAX_COLOURS = 4
MAX_TEXTURE_SIDE_3D = 2048
ASK_AFTER_SECONDS = 5.0
"""How long a zoomed-out view fills in before it stops to ask, if as much again is left."""
# The same limit for a stage that has not been timed yet.
_MAX_UNTIMED_VOXELS = 2**24
_MAX_PLANE_BYTES = 512 * 2**20
_MAX_VOLUME_BYTES = 256 * 2**20
_ALWAYS_SHOWN_BYTES = 32 * 2**20
_MAX_BYTES_SCANNED_FOR_3D = 8 * 10**9
# Copying more than this is left to the workers.
_MAX_BYTES_PAINTED_AT_ONCE = 48 * 2**20
_MAX_CHUNKS_PAINTED_AT_ONCE = 512
_SAMPLES_PER_CHUNK = 2048
_STRIPE_VOXELS = 8
_MIN_POOLED_BYTES = 2**20
_MAX_POOLED_BYTES = 24 * 2**20
# The next frame of a zoom can have this many times the voxels.
_ZOOM_GROWTH = 4

# The first write to each page of a new array is a fault, and those of one frame can cost the GUI
# thread 20 ms: ten times the copy itself. So frames reuse buffers that have been written to.
# There is no lock, since a finalizer may run anywhere.
spare_buffers: deque[NDArray[np.uint8]] = deque(maxlen=2)


class Frame:
    """The pixels of one box of one level. It owns them, so it can be larger than the cache."""

    def __init__(self, window: Window[Pipeline], pixels: NDArray[Any] | None = None) -> None:
        self.window = window
        self.pipeline = window.pipeline
        self.level = window.level
        self.box = window.box
        self.backend = self.pipeline.engine.backend
        self.stage, _ = self.pipeline.stage_for(self.level, self.box, provisional=True)
        self.has_marks = has_marks(self.stage)
        """Whether the IDs of unknown objects are marked in its chunks."""
        self.had_marks = False
        """The same for the frame before, whose picture may still show."""
        self.level_shape = self.stage.grid.shape
        self.pixels = pooled_zeros(self.box.shape, window.dtype) if pixels is None else pixels
        self.version = 0
        """Counts the changes to `pixels`."""
        self.pending = set(points(self.stage.covering(self.box)))
        """The chunks that are neither exact nor marked as failed."""
        self.needs_preview = set(self.pending)
        """The pending chunks whose picture is no better than a coarser level would be."""
        self.blank = set(self.pending) if pixels is None else set()
        """The chunks of `needs_preview` that have no picture at all."""
        self.sketched: set[Index] = set()
        """The chunks that show their objects as found in this plane alone, or need not."""
        self.failed: set[Index] = set()
        self.failure: BaseException | None = None
        """The error of the first chunk that failed."""
        self.retries = 0
        self.samples: dict[Index, NDArray[Any]] = {}
        """A few values of each exact chunk, for setting the contrast."""
        self.lock = threading.Lock()
        self._is_retired = False

    def shows(self, window: Window[Pipeline]) -> bool:
        is_in_place = (self.level, self.box) == (window.level, window.box)
        return is_in_place and self.pipeline is window.pipeline

    def part(self, index: Index) -> Box:
        """Return the voxels of a chunk that lie in the frame."""
        return intersect(self.stage.grid.box(index), self.box)

    def bounds(self, chunks: Iterable[Index]) -> Box:
        """Return the part of the frame that holds all of `chunks`, which must not be empty."""
        along = list(zip(*chunks, strict=True))
        span = Box([min(each) for each in along], [max(each) + 1 for each in along])
        return intersect(self.stage.grid.span_box(span), self.box)

    def paint(self, index: Index, outcome: Outcome, stripes: tuple[float, float] = (0, 0)) -> None:
        """Paint a chunk, or stripes of two values if it failed."""
        chunk = self.stage.grid.box(index)
        part = intersect(chunk, self.box)
        with self.lock:
            if self._is_retired or index not in self.pending:
                return
            pixels = self.pixels[slices_within(part, self.box)]
            if isinstance(outcome, BaseException):
                pixels[...] = _striped(part, stripes, pixels.dtype)
                self.failure = self.failure or outcome
                self.failed.add(index)
            else:
                pixels[...] = outcome[slices_within(part, chunk)]
                self.samples[index] = _sample(pixels)
            self._settle([index])

    def sketch_stage(self) -> Stage | None:
        """Return the stage that finds objects in the plane alone, if the frame's takes slabs."""
        node = self.pipeline.node
        tile = tile_for(node.info(self.level), self.box.shape)
        sketch = provisional_stage(node, self.level, tile, self.backend.resources, is_deep=False)
        is_other = sketch.is_provisional and sketch.key != self.stage.key
        return sketch if is_other and sketch.grid == self.stage.grid else None

    def lacks_slabs(self, span: Box) -> bool:
        """Return whether some chunks are made from slabs of objects that are not held."""
        if not self.stage.is_provisional or (found := slabs_under(self.stage, span)) is None:
            return False
        return any(self.backend.peek(found[0], each) is None for each in points(found[1]))

    def paint_sketch(self, index: Index, voxels: NDArray[Any] | None) -> None:
        """Paint a chunk of `sketch_stage`, unless that has failed or the frame's own has come."""
        chunk = self.stage.grid.box(index)
        part = intersect(chunk, self.box)
        with self.lock:
            self.sketched.add(index)
            if self._is_retired or voxels is None or index not in self.pending:
                return
            self.pixels[slices_within(part, self.box)] = voxels[slices_within(part, chunk)]
            self.needs_preview.discard(index)
            self.blank.discard(index)
            self.version += 1

    def paint_preview(
        self, picture: NDArray[Any], box: Box, shape: Shape, among: set[Index] | None = None
    ) -> None:
        """Fill the chunks that need a preview from `picture`, the `box` of a level of `shape`."""
        nearest = [
            _positions(np.arange(start, stop), ours, theirs) - origin
            for start, stop, ours, theirs, origin in zip(
                self.box.start, self.box.stop, self.level_shape, shape, box.start, strict=True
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
            wanted = self.needs_preview if among is None else self.needs_preview & among
            for index, _, place in self.stage.grid.pieces(covered, self.box):
                if index in wanted:
                    picks = [each[part] for each, part in zip(nearest, place, strict=True)]
                    self.pixels[place] = _resampled(picture, picks)
                    self.version += 1

    def fill_from_coarser_levels(self, chunks: Iterable[Index]) -> None:
        """Give each of `chunks` that is blank the finest coarser level that holds all of it."""
        node = self.pipeline.node
        unfilled = self.blank & set(chunks)
        for level in range(self.level + 1, self.pipeline.num_levels):
            # An edit must not wait for pyramids to be laid out that nothing has asked for.
            if not unfilled or (level > node.coarsest_asked and node.true_level(level) < level):
                return
            shape = self.pipeline.info(level).shape
            box = rescaled(self.bounds(unfilled), self.level_shape, shape)
            there = rescaled(self.box, self.level_shape, shape)
            stage, _ = self.pipeline.stage_for(level, there, provisional=True)
            held = {
                index: chunk
                for index in points(stage.covering(box))
                if (chunk := self.backend.peek(stage, index)) is not None
            }
            if not held:
                continue
            filled = set()
            for index in unfilled:
                under = stage.covering(rescaled(self.part(index), self.level_shape, shape))
                if held.keys() >= set(points(under)):
                    filled.add(index)
            for index, chunk in held.items():
                self.paint_preview(chunk, stage.grid.box(index), shape, filled)
            unfilled -= filled
            self.blank -= filled

    def continue_from(self, previous: Frame) -> None:
        """After a pan, take over what a retired frame of the same stage and plane shows."""
        both = intersect(self.box, previous.box)
        shared = previous.pixels[slices_within(both, previous.box)]
        self.pixels[slices_within(both, self.box)] = shared
        # A chunk that the old frame cut short, and this one does not, is not whole.
        start = []
        stop = []
        for axis, side in enumerate(self.stage.grid.chunks):
            first = both.start[axis]
            last = both.stop[axis]
            start.append(first // side if first == self.box.start[axis] else -(-first // side))
            stop.append(-(-last // side) if last == self.box.stop[axis] else last // side)
        whole = set(points(Box(start, stop)))
        self.samples = {index: previous.samples[index] for index in whole & previous.samples.keys()}
        self.needs_preview -= whole - previous.needs_preview
        self.blank -= whole - previous.blank
        self.sketched = whole & previous.sketched
        self._settle(self.samples.keys())

    def restarted(self) -> Frame:
        """Retire this frame, and return one with its picture in which every chunk is pending."""
        frame = Frame(self.window, self.pixels)
        self.retire()
        frame.had_marks = self.has_marks
        if frame.stage.grid == self.stage.grid:
            frame.needs_preview = set(self.needs_preview)
            frame.blank = set(self.blank)
            frame.sketched = self.sketched | self.samples.keys()
        else:
            frame.needs_preview.clear()
        return frame

    def retry(self) -> None:
        """Make the failed chunks pending again. Their stripes stay until they are painted."""
        with self.lock:
            self.pending |= self.failed
            self.retries += bool(self.failed)
            self.failed = set()
            self.failure = None

    def erase_placeholders(self) -> None:
        """Blank the pending chunks: with no work under way, they would pass for the result."""
        with self.lock:
            if self._is_retired:
                return
            self.blank = self.pending - self.sketched
            self.needs_preview = set(self.blank)
            for index in self.blank:
                self.pixels[slices_within(self.part(index), self.box)] = 0
            self.version += 1

    def retire(self) -> None:
        """Stop painting, so that another frame can take over the pixels."""
        with self.lock:
            self._is_retired = True

    def _settle(self, chunks: Collection[Index]) -> None:
        for unsettled in (self.pending, self.needs_preview, self.blank):
            unsettled.difference_update(chunks)
        self.version += 1


@dataclass(frozen=True)
class Viewport:
    """A frame, and the box of it that the canvas shows."""

    frame: Frame
    box: Box

    @property
    def span(self) -> Box:
        """The indices of the chunks that the box touches."""
        return self.frame.stage.covering(self.box)

    @property
    def lineage(self) -> str:
        return self.frame.pipeline.node.lineage

    @property
    def is_computed(self) -> bool:
        """Whether each of its chunks is exact, or is marked as failed."""
        return self.frame.pending.isdisjoint(points(self.span))

    @property
    def waits_for_finer_level(self) -> bool:
        return self.frame.stage.is_pooled_upstream and not self.is_computed

    def plan(self) -> Plan:
        return self.frame.backend.plan(self.frame.stage, self.box, self.frame.pipeline.node.names)


# Starting a frame


def next_frame(window: Window[Pipeline], previous: Frame | None, axes: tuple[int, ...]) -> Frame:
    """Return a frame with the held chunks painted, over the previous picture or a coarser level.

    It waits for nothing. `previous` displays the same `axes` of a volume of the same shape.
    """
    pixels = previous.pixels if previous and _has_same_outline(previous, window, axes) else None
    frame = Frame(window, pixels)
    if previous is not None:
        previous.retire()
        frame.had_marks = previous.has_marks
    is_large = frame.pixels.nbytes > _MAX_BYTES_PAINTED_AT_ONCE
    if is_large or len(frame.pending) > _MAX_CHUNKS_PAINTED_AT_ONCE:
        return frame
    is_pan = previous is not None and _is_pan(previous, frame, axes)
    if previous is not None and is_pan:
        frame.continue_from(previous)
    for index in list(frame.pending):
        if (chunk := frame.backend.peek(frame.stage, index)) is not None:
            frame.paint(index, chunk)
    # What a pan uncovers is mostly off screen still, and can wait for the screen's own thread.
    if not is_pan:
        if previous is not None and frame.pending and _can_stand_in(previous, frame, axes):
            _carry_over(previous, frame)
        frame.fill_from_coarser_levels(frame.blank)
    return frame


def _has_same_outline(frame: Frame, window: Window[Pipeline], axes: tuple[int, ...]) -> bool:
    return (
        (frame.level, frame.box.shape) == (window.level, window.box.shape)
        and frame.pixels.dtype == window.dtype
        and all(frame.window.picks[axis] == window.picks[axis] for axis in axes)
    )


def _is_pan(previous: Frame, frame: Frame, axes: tuple[int, ...]) -> bool:
    picks = enumerate(zip(previous.window.picks, frame.window.picks, strict=True))
    return (
        previous.stage is frame.stage
        and intersect(previous.box, frame.box).size > 0
        and all(axis in axes or old == new for axis, (old, new) in picks)
    )


def _can_stand_in(previous: Frame, frame: Frame, axes: tuple[int, ...]) -> bool:
    """Return whether `previous` shows the same plane, in values that the new frame can hold."""
    if not np.can_cast(previous.pixels.dtype, frame.pixels.dtype, "same_kind"):
        return False
    there = rescaled(frame.box, frame.level_shape, previous.level_shape)
    # Levels round a plane's position differently.
    slack = 2 ** abs(previous.level - frame.level) - 1
    return all(
        axis in axes or abs(ours - theirs) <= slack
        for axis, (ours, theirs) in enumerate(zip(there.start, previous.box.start, strict=True))
    )


def _carry_over(previous: Frame, frame: Frame) -> None:
    """Keep the old picture where it is better than a preview, after a zoom or an edit."""
    ours = frame.level_shape
    theirs = previous.level_shape
    here = rescaled(frame.box, ours, theirs)
    shift = [
        new - old if length == 1 else 0
        for new, old, length in zip(here.start, previous.box.start, previous.box.shape, strict=True)
    ]
    shown = shifted(previous.box, shift)
    if frame.pixels is not previous.pixels:
        frame.paint_preview(previous.pixels, shown, theirs)
    for index in list(frame.needs_preview):
        under = rescaled(frame.part(index), ours, theirs)
        old = previous.stage.covering(shifted(under, [-step for step in shift]))
        if intersect(under, shown) == under and previous.blank.isdisjoint(points(old)):
            frame.blank.discard(index)
            if previous.level <= frame.level + 1 and previous.needs_preview.isdisjoint(points(old)):
                frame.needs_preview.remove(index)


# Limits


def check_size(window: Window[Pipeline], *, is_3d: bool) -> None:
    """Refuse a window that is too large to show, before anything is allocated for it."""
    pipeline = window.pipeline
    box = window.box
    size_bytes = box.size * window.dtype.itemsize
    max_bytes = max_volume_bytes(pipeline) if is_3d else _MAX_PLANE_BYTES
    if size_bytes > max_bytes or (is_3d and max(box.shape) > MAX_TEXTURE_SIDE_3D):
        raise InputError(
            f"level {window.level} is too large to show at once "
            f"({' × '.join(map(str, window.shape))} voxels, {size_bytes / 1e6:,.0f} MB); "
            "choose a coarser resolution, or automatic resolution in 2D"
        )
    source = pipeline.root
    if is_3d and window.level >= source.num_levels and source.storage[-1]:
        stored = source.info(source.num_levels - 1)
        share = box.size / math.prod(pipeline.info(window.level).shape)
        scanned_bytes = share * math.prod(stored.shape) * stored.dtype.itemsize
        if scanned_bytes > _MAX_BYTES_SCANNED_FOR_3D:
            raise InputError(
                f"a 3D view would read {scanned_bytes / 1e9:,.0f} GB, because the source stores no "
                "coarse level; view it in 2D, or store it as a pyramid"
            )


def max_volume_bytes(pipeline: Pipeline) -> int:
    """Return the most that a 3D view may take."""
    half_budget = pipeline.engine.backend.resources.budget_bytes // 2
    return min(_MAX_VOLUME_BYTES, max(_ALWAYS_SHOWN_BYTES, half_budget))


def question_for(plan: Plan) -> str | None:
    """Return what to ask the user, if a level that is made from a finer one costs too much."""
    costly = [stage for stage in plan.stages if _is_costly(stage)]
    if not costly:
        return None
    op_stages = [each for each in costly if not each.name.startswith(("source", POOLED_PREFIX))]
    stage = max(op_stages or costly, key=lambda each: (each.seconds or 0, _voxels(each)))
    seconds = max(plan.seconds or 0, *(each.seconds or 0 for each in costly))
    duration = duration_text(seconds) if seconds >= 120 else f"{seconds:.0f} seconds"
    takes = f", which takes about {duration}" if seconds > ASK_AFTER_SECONDS else ""
    return (
        "The dimmed part is not computed. Zoom in, or press Compute: it is made from "
        f"{len(stage.compute):,} chunks of {stage.name} at a finer level{takes}."
    )


def _is_costly(stage: StagePlan) -> bool:
    if stage.seconds is None:
        return _voxels(stage) > _MAX_UNTIMED_VOXELS
    return stage.seconds > ASK_AFTER_SECONDS


def _voxels(stage: StagePlan) -> int:
    return stage.compute_bytes // stage.info.dtype.itemsize


# Boxes and pixels


def rescaled(box: Box, shape: Shape, to_shape: Shape) -> Box:
    """Return the voxels of a level of `to_shape` that stand in for a non-empty `box`."""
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


def strided(pixels: NDArray[Any], step: int) -> NDArray[Any]:
    """Return every `step`-th pixel along each axis, with all of its colours."""
    steps = (step if side > MAX_COLOURS else 1 for side in pixels.shape)
    return pixels[tuple(slice(None, None, each) for each in steps)]


def _sample(pixels: NDArray[Any]) -> NDArray[Any]:
    wide_axes = max(sum(side > MAX_COLOURS for side in pixels.shape), 1)
    step = max(1, int((pixels.size / _SAMPLES_PER_CHUNK) ** (1 / wide_axes)))
    return strided(pixels, step).flatten()


def _striped(box: Box, values: tuple[float, float], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind in "iu":
        low = np.iinfo(dtype).min
        high = np.iinfo(dtype).max
        values = (max(low, min(int(values[0]), high)), max(low, min(int(values[1]), high)))
    diagonal = sum(np.ogrid[box.slices], np.zeros(1, int))
    stripes: NDArray[Any] = np.array(values, dtype)[diagonal // _STRIPE_VOXELS % 2]
    return stripes


def pooled_zeros(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return zeros in a spare buffer if one fits. The buffer goes back once no view is left."""
    count = math.prod(shape)
    size_bytes = count * dtype.itemsize
    with suppress(IndexError):
        for _ in range(len(spare_buffers) if size_bytes >= _MIN_POOLED_BYTES else 0):
            if (spare := spare_buffers.popleft()).nbytes >= size_bytes:
                # Every view of the result keeps this array alive, as its own base is not an array.
                flat = np.frombuffer(spare.data, dtype, count)
                weakref.finalize(flat, spare_buffers.append, spare).atexit = False
                flat.fill(0)
                return flat.reshape(shape)
            spare_buffers.append(spare)
    return np.zeros(shape, dtype)


def prepare_spare_buffer(frame_bytes: int) -> None:
    """Touch the memory for the frame after one of this size. Call it off the GUI thread."""
    # There are two sizes only, so that most buffers suit most frames.
    is_small = _ZOOM_GROWTH**2 * frame_bytes <= _MAX_POOLED_BYTES
    wanted_bytes = _MAX_POOLED_BYTES // _ZOOM_GROWTH if is_small else _MAX_POOLED_BYTES
    is_pooled = _MIN_POOLED_BYTES / _ZOOM_GROWTH <= frame_bytes <= _MAX_POOLED_BYTES
    if is_pooled and not any(spare.nbytes >= wanted_bytes for spare in spare_buffers.copy()):
        spare_buffers.append(np.ones(wanted_bytes, np.uint8))
