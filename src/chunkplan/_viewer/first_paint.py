"""Start a frame from what is at hand, without waiting for anything."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from chunkplan._errors import InputError
from chunkplan._grid import Index
from chunkplan._grid.box import intersect, points
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.window import Window
from chunkplan._viewer.frame import Frame, rescaled, shifted

_MOST_PLANE_BYTES = 512 * 2**20
_MOST_VOLUME_BYTES = 256 * 2**20
_ALWAYS_SHOWN_BYTES = 32 * 2**20
MOST_TEXTURE_SIDE_3D = 2048
_MOST_BYTES_SCANNED_FOR_3D = 8 * 10**9
# Copying more than this is left to the workers.
_MOST_BYTES_PAINTED_AT_ONCE = 48 * 2**20
_MOST_CHUNKS_PAINTED_AT_ONCE = 512


def most_volume_bytes(pipeline: Pipeline) -> int:
    half_budget = pipeline.engine._resources.budget_bytes // 2
    return min(_MOST_VOLUME_BYTES, max(_ALWAYS_SHOWN_BYTES, half_budget))


def check_size(window: Window, is_3d: bool) -> None:
    """Refuse a view before anything is allocated for it."""
    pipeline, shape = window.pipeline, window.box.shape
    size, most = math.prod(shape) * window.dtype.itemsize, _MOST_PLANE_BYTES
    if is_3d:
        most = most_volume_bytes(pipeline)
    if size > most or (is_3d and max(shape) > MOST_TEXTURE_SIDE_3D):
        raise InputError(
            f"level {window.level} is too large to show at once "
            f"({' × '.join(map(str, window.shape))} voxels, {size / 1e6:,.0f} MB); "
            "choose a coarser resolution, or automatic resolution in 2D"
        )
    source = pipeline._root
    if is_3d and window.level >= source.num_levels and source._storage[-1]:
        stored, shown = source.info(source.num_levels - 1), pipeline.info(window.level)
        share = math.prod(shape) / math.prod(shown.shape)
        scanned = share * math.prod(stored.shape) * stored.dtype.itemsize
        if scanned > _MOST_BYTES_SCANNED_FOR_3D:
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
        frame.pixels.nbytes <= _MOST_BYTES_PAINTED_AT_ONCE
        and len(frame.pending) <= _MOST_CHUNKS_PAINTED_AT_ONCE
    )
    if not is_quick:
        return frame
    is_pan = previous is not None and _is_pan(previous, frame, axes)
    if previous is not None and is_pan:
        frame.continue_from(previous)
    for index in list(frame.pending):
        if (chunk := frame.driver.peek(frame.stage, index)) is not None:
            frame.paint(index, chunk, (0, 0))
    if not is_pan:
        # What a pan uncovers is mostly off screen still, and can wait for `Screen`'s errand.
        if previous is not None and frame.pending and _can_stand_in(previous, frame, axes):
            _carry_over(previous, frame)
        fill_from_coarser_levels(frame, frame.blank)
    return frame


def frame_afresh(previous: Frame) -> Frame:
    """A frame of the same window and picture, in which every chunk is pending."""
    frame = Frame(previous.window, previous.pixels)
    previous.retire()
    if frame.stage.grid == previous.stage.grid:
        frame.bare, frame.blank = set(previous.bare), set(previous.blank)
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
    ours, theirs = frame.stage.grid.shape, previous.stage.grid.shape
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
    pipeline, grid = frame.window.pipeline, frame.stage.grid
    node = pipeline._node
    unfilled = frame.blank & set(chunks)
    for level in range(frame.level + 1, pipeline.num_levels):
        # An edit must not wait for pyramids to be laid out that nothing has asked for.
        if not unfilled or (level > node.coarsest_asked and node.true_level(level) < level):
            return
        shape = pipeline.info(level).shape
        box = rescaled(frame.bounds(unfilled), grid.shape, shape)
        stage, _ = pipeline._stage_for(level, rescaled(frame.box, grid.shape, shape))
        held = {
            index: chunk
            for index in points(stage.covering(box))
            if (chunk := frame.driver.peek(stage, index)) is not None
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
