"""The source under a frame, to show where the frame's own chunks take long. It knows no Qt."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._graph.align import level_for
from chunkplan._graph.node import Node
from chunkplan._graph.op_node import OpNode
from chunkplan._graph.tiling import tile_for
from chunkplan._grid import Box
from chunkplan._schedule.backlog import Backlog
from chunkplan._schedule.job import Claim, Outcome, Tier
from chunkplan._viewer.frame import Frame

# It is dimmed, so it need not be sharp. By the number of axes that are displayed.
_MAX_SIDE = {2: 768, 3: 96}


class Backdrop:
    def __init__(self, frame: Frame, axes: tuple[int, ...], on_change: Callable[[], None]) -> None:
        self.frame = frame
        self.axes = axes
        self._on_change = on_change
        self.places = [_centres(frame.box, axis, _MAX_SIDE[len(axes)]) for axis in axes]
        """For each displayed axis, the frame's voxel under each pixel."""
        self.pixels = np.full([len(each) for each in self.places], np.nan, np.float32)
        """NaN until it is read."""
        self.version = 0

        pipeline = frame.window.pipeline
        info = pipeline.info(frame.level)
        root = pipeline._node.root_at(0)[0]
        finest = root.info(0)
        sizes = dict(zip(info.axes, info.voxel_size, strict=True))
        own = zip(finest.axes, finest.voxel_size, strict=True)
        level = level_for(root, {letter: sizes.get(letter, size) / size for letter, size in own})
        self.is_stored = level < root.source.num_levels
        """Otherwise it takes as long to read as a finer level."""

        source = root.info(level)
        wanted = {
            letter: self.places[axes.index(axis)] if axis in axes else np.array([start])
            for axis, (letter, start) in enumerate(zip(info.axes, frame.box.start, strict=True))
        }
        lengths = dict(zip(info.axes, info.shape, strict=True))
        self._picks = [
            ((wanted[letter] + 0.5) * (length / lengths[letter])).astype(int)
            if letter in wanted
            else np.array([_selected_channel(pipeline._node)])
            for letter, length in zip(source.axes, source.shape, strict=True)
        ]
        self._shown = [
            source.axes.index(letter) if letter in source.axes else None
            for letter in (info.axes[axis] for axis in axes)
        ]
        ends = np.array([(each[0], each[-1] + 1) for each in self._picks])
        self._box = Box(*ends.T.tolist())
        tile = tile_for(source, self._box.shape)
        self._stage = root.stage(level, tile, pipeline.engine._resources)
        self._is_claimed = False

    @property
    def is_complete(self) -> bool:
        return not self._is_claimed or not np.isnan(self.pixels).any()

    def claim(self) -> Claim:
        self._is_claimed = True
        return Claim(self._stage, Backlog.of_box(self._stage, self._box), Tier.PREVIEW, self)

    def receive(self, span: Box, outcome: Outcome) -> None:
        box = self._stage.grid.span_box(span)
        inside = [
            slice(*np.searchsorted(picks, (start, stop)))
            for picks, start, stop in zip(self._picks, box.start, box.stop, strict=True)
        ]
        picks = [
            each[part] - start
            for each, part, start in zip(self._picks, inside, box.start, strict=True)
        ]
        place = tuple(slice(None) if axis is None else inside[axis] for axis in self._shown)
        if isinstance(outcome, BaseException):
            # The frame's own chunks report it.
            self.pixels[place] = 0
        elif all(map(len, picks)):
            shape = [1 if axis is None else len(picks[axis]) for axis in self._shown]
            values = outcome[np.ix_(*picks)].real.reshape(shape)
            self.pixels[place] = np.nan_to_num(values, posinf=0, neginf=0)
        self.version += 1
        self._on_change()

    def abort(self, error: BaseException) -> None:
        self._is_claimed = False


def _centres(box: Box, axis: int, most: int) -> NDArray[Any]:
    count = min(box.shape[axis], most)
    return (box.start[axis] + (np.arange(count) + 0.5) * (box.shape[axis] / count)).astype(int)


def _selected_channel(node: Node) -> int:
    """The first of the source's channels that the result is made from."""
    channel = 0
    while node.inputs:
        if isinstance(node, OpNode) and (dropped := node.steps_at(0)[0].regrid.dropped):
            channel = dropped[1].start
        node = node.inputs[0]
    return channel
