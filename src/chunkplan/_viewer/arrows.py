"""Samples of a displacement field under a view, gathered as its chunks arrive."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._graph.displacement import component_axis, lattice
from chunkplan._graph.match_step import MatchStep
from chunkplan._graph.node import Node
from chunkplan._graph.op_node import OpNode
from chunkplan._graph.stage import Stage
from chunkplan._graph.warp import WarpNode, WarpWork
from chunkplan._grid import ArrayInfo, Box, Index
from chunkplan._grid.box import intersect, points
from chunkplan._grid.info import channel_count, spatial_axes
from chunkplan._schedule.backlog import Backlog
from chunkplan._schedule.job import Claim, Outcome, Tier
from chunkplan._viewer.frame import Frame

# Along each axis, by the number of axes shown.
_MOST_ARROWS = {2: 40, 3: 12}
_BAND_ARROWS = 8


class Field(NamedTuple):
    node: Node
    moved: ArrayInfo
    """The image whose voxels it counts."""
    warp: WarpNode | None
    """The op that follows it, unless it is the result itself."""


def field_in(output: Node) -> Field | None:
    """The result if that is a field, or else the field of its last warp."""
    info, nodes, trunk = output.info(0), output.upstream[::-1], _trunk(output)
    if 1 < channel_count(info) == len(spatial_axes(info.axes)) and info.dtype.kind == "f":
        match = next(filter(_is_match, trunk), None)
        # A warped image may have as many channels as a field has components.
        if match is not None or not any(map(_follows_a_field, trunk)):
            return Field(output, info if match is None else match.inputs[0].info(0), None)
    warps = (node for node in nodes if isinstance(node, WarpNode) and _follows_a_field(node))
    return next((Field(warp.inputs[1], warp.info(0), warp) for warp in warps), None)


def is_matched(output: Node) -> bool:
    """Whether the result is a field from block matching, and does not just have its shape."""
    field = field_in(output)
    return field is not None and field.warp is None and any(map(_is_match, _trunk(output)))


def _trunk(output: Node) -> list[Node]:
    """Back through each first input."""
    nodes = [output]
    while nodes[-1].inputs:
        nodes.append(nodes[-1].inputs[0])
    return nodes


def _follows_a_field(node: Node) -> bool:
    return isinstance(node, WarpNode) and len(node.inputs) > 1


def _is_match(node: Node) -> bool:
    return isinstance(node, OpNode) and isinstance(node.steps_at(0)[0], MatchStep)


@dataclass(frozen=True, eq=False)
class Quiver:
    """Arrows in the layer's voxels."""

    axes: tuple[int, ...]
    vectors: NDArray[Any]
    """(arrow, start or step, displayed axis)."""
    gain: int
    """How many times as long as the displacements they are."""
    spacing: float

    def looks_like(self, other: Quiver) -> bool:
        is_alike = (self.axes, self.spacing) == (other.axes, other.spacing)
        return is_alike and np.array_equal(self.vectors, other.vectors)


class Arrows:
    def __init__(
        self, frame: Frame, box: Box, axes: tuple[int, ...], on_change: Callable[[], None]
    ) -> None:
        """`box` is on screen, and `axes` are displayed. With none, it raises `LookupError`."""
        output = frame.window.pipeline._node
        layer, level = output.info(0), frame.stage.info
        if (field := field_in(output)) is None or any(layer.axes[a] in "tc" for a in axes):
            raise LookupError
        self._axes, self._on_change, self._stage = axes, on_change, _stage_of(field, frame.stage)
        own, moved = self._stage.info, field.moved
        chunks = frame.stage.grid.span_box(frame.stage.covering(box))
        letters = [letter for letter in moved.axes if letter in "zyx"]
        sizes = {letter: moved.voxel_size[moved.axes.index(letter)] for letter in letters}
        spacing, first = _places(field, own)
        self._component = component_axis(own, moved)
        self._picks = [
            np.arange(length if a == self._component else 1) for a, length in enumerate(own.shape)
        ]
        self._shown, self._starts, self._scales, gaps = [], [], [], []
        for axis, letter in enumerate(layer.axes):
            if letter == "t" and "t" in own.axes:
                at = own.axes.index("t")
                self._picks[at] += min(box.start[axis], own.shape[at] - 1)
            if letter not in letters:
                continue
            i, at = letters.index(letter), own.axes.index(letter)
            ends = np.array([[each.start[axis], each.stop[axis]] for each in (box, chunks)]) - 0.5
            ends = (ends * level.voxel_size[axis] + level.offset[axis] - first[i]) / spacing[i]
            ends, limits = np.clip(ends, 0, own.shape[at] - 1)
            if axis not in axes:
                self._picks[at] += round(ends.mean())
                continue
            # Whole powers of two, so that arrows stay where they are in a pan.
            step = 2 ** math.ceil(math.log2(max(np.ptp(ends) / _MOST_ARROWS[len(axes)], 1)))
            # Past the screen too, as far as its chunks go, so that most pans redraw nothing.
            band = step * _BAND_ARROWS
            low, high = np.clip((ends // band + [0, 1]) * band, *limits)
            self._picks[at] = np.arange(math.ceil(low / step) * step, int(high) + 1, step)
            places = first[i] + self._picks[at] * spacing[i] - layer.offset[axis]
            self._shown.append(i)
            self._starts.append(places / layer.voxel_size[axis])
            self._scales.append(sizes[letter] / layer.voxel_size[axis])
            gaps.append(step * spacing[i] / layer.voxel_size[axis])
        if not all(map(len, self._picks)):
            raise LookupError
        self._gaps = np.array(gaps)
        self._values = np.full(tuple(map(len, self._picks)), np.nan)
        self._box = Box([int(p[0]) for p in self._picks], [int(p[-1]) + 1 for p in self._picks])
        self._missing = self._stage.covering(self._box).size
        self._received: list[Index] = []
        self._quiver: tuple[int, Quiver] | None = None

    @property
    def is_complete(self) -> bool:
        return len(self._received) >= self._missing

    def claim(self) -> Claim:
        return Claim(self._stage, Backlog.of_box(self._stage, self._box), Tier.SCREEN, self)

    def receive(self, span: Box, outcome: Outcome) -> None:
        if not isinstance(outcome, BaseException):
            chunk = self._stage.grid.span_box(span)
            part = intersect(chunk, self._box)
            place = tuple(
                slice(*np.searchsorted(picks, [start, stop]))
                for picks, start, stop in zip(self._picks, part.start, part.stop, strict=True)
            )
            own = (
                p[at] - start for p, at, start in zip(self._picks, place, chunk.start, strict=True)
            )
            self._values[place] = outcome[np.ix_(*own)]
        self._received += points(span)
        self._on_change()

    def abort(self, error: BaseException) -> None:
        self._missing = 0

    def quiver(self) -> Quiver:
        """The same one until more has arrived."""
        if self._quiver is None or self._quiver[0] != len(self._received):
            self._quiver = len(self._received), self._new_quiver()
        return self._quiver[1]

    def _new_quiver(self) -> Quiver:
        steps = np.moveaxis(self._values, self._component, -1)[..., self._shown] * self._scales
        starts = np.stack(np.meshgrid(*self._starts, indexing="ij"), -1)
        vectors = np.stack([each.reshape(-1, len(self._axes)) for each in (starts, steps)], 1)
        # In gaps between arrows. A wild one would only cover the rest.
        lengths = np.linalg.norm(np.clip(vectors[:, 1] / self._gaps, -1e9, 1e9), axis=1)
        is_shown = (lengths > 0) & (lengths < 1000)
        vectors, lengths = vectors[is_shown], lengths[is_shown]
        one_voxel = np.min(self._scales / self._gaps)
        usual = max(np.percentile(lengths, 90) if len(lengths) else 1, one_voxel)
        gain = 2 ** max(math.floor(-math.log2(usual)), 0)
        vectors[:, 1] *= gain
        return Quiver(self._axes, vectors, gain, float(self._gaps.min()))


def _stage_of(field: Field, output: Stage) -> Stage:
    if field.warp is None:
        return output
    for stage in reversed(output.upstream):
        work = stage.work
        if isinstance(work, WarpWork) and stage.lineage == field.warp.lineage and work.field:
            return work.field
    raise LookupError


def _places(field: Field, level: ArrayInfo) -> tuple[NDArray[Any], NDArray[Any]]:
    """The spacing and the first node along each spatial axis, in the image's units."""
    if field.warp is None:
        axes = spatial_axes(level.axes)
        return np.take(level.voxel_size, axes), np.take(level.offset, axes)
    axes = spatial_axes(field.moved.axes)
    sizes = np.take(field.moved.voxel_size, axes)
    spacing, first = lattice(field.node, level, field.warp.inputs[0])
    return spacing * sizes, first * sizes + np.take(field.moved.offset, axes)
