"""What is on screen of a frame, and the claims that paint it, its arrows and its backdrop."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._graph.geometry import tile_for
from chunkplan._graph.match import MatchStep
from chunkplan._graph.node import Node
from chunkplan._graph.op_node import OpNode
from chunkplan._graph.plan import Plan, StagePlan
from chunkplan._graph.stage import Stage
from chunkplan._graph.steps import level_for
from chunkplan._graph.warp import WarpNode, WarpWork, component_axis, lattice
from chunkplan._grid import ArrayInfo, Box, Index
from chunkplan._grid.box import intersect, points
from chunkplan._grid.info import channel_count, spatial_axes
from chunkplan._pipeline.backend import (
    Claim,
    Outcome,
    Tier,
    claim_on_box,
    claim_on_chunks,
)
from chunkplan._viewer.frame import Frame, rescaled
from chunkplan._wording import duration_text

if TYPE_CHECKING:
    from chunkplan._viewer.screen import Screen

# --- What is on screen of a frame: its plan, and the claims that paint it.

# A preview is cheap if it is at most this share of the chunks that it stands in for.
_PREVIEW_SHARE = 1 / 4


@dataclass(frozen=True)
class Target:
    """A frame, and the part of it that is on screen."""

    frame: Frame
    box: Box

    @property
    def span(self) -> Box:
        return self.frame.stage.covering(self.box)

    @property
    def lineage(self) -> str:
        return self.frame.window.pipeline.node.lineage

    @property
    def is_waiting_for_finer_level(self) -> bool:
        frame = self.frame
        return frame.stage.is_pooled_upstream and not frame.pending.isdisjoint(points(self.span))

    def plan(self) -> Plan:
        return self.plan_of(self.frame.stage, self.box)

    def plan_of(self, stage: Stage, box: Box) -> Plan:
        """For another box of the same pipeline."""
        names = self.frame.window.pipeline.node.names
        return self.frame.backend.plan(stage, box, names)

    def claims(self, screen: Screen) -> list[Claim]:
        frame = self.frame
        with frame.lock:
            chunks = [i for i in points(self.span) if i in frame.pending]
            bare = [index for index in chunks if index in frame.bare]
        painter = _Painter(screen, frame, frame.stage)
        claims = [claim_on_chunks(frame.stage, chunks, self.box, Tier.SCREEN, painter, self.span)]
        pipeline = frame.window.pipeline
        shape = frame.stage.grid.shape
        stored = range(frame.level + 1, min(pipeline.root.num_levels, pipeline.num_levels))
        # A subsampled or a pooled level costs as much as the one that it is made from.
        for level in (stored[1:] or stored) if bare else ():
            if pipeline.node.true_level(level) < level:
                break
            coarse = pipeline.info(level).shape
            stage, _ = pipeline.stage_for(level, rescaled(frame.box, shape, coarse))
            box = rescaled(frame.bounds(bare), shape, coarse)
            is_small = stage.covering(box).size <= _PREVIEW_SHARE * len(bare)
            if is_small and not stage.is_pooled_upstream:
                painter = _Painter(screen, frame, stage)
                return [claim_on_box(stage, box, Tier.PREVIEW, painter), *claims]
        return claims


@dataclass(frozen=True)
class _Painter:
    """Receives a frame's own chunks, or those of its preview."""

    screen: Screen
    frame: Frame
    stage: Stage

    def receive(self, span: Box, outcome: Outcome) -> None:
        grid = self.stage.grid
        box = self.stage.grid.span_box(span)
        if self.stage is self.frame.stage:
            for index, _, place in grid.pieces(box, box):
                own = outcome if isinstance(outcome, BaseException) else outcome[place]
                self.frame.paint(index, own, self.screen.stripes)
        elif not isinstance(outcome, BaseException):
            self.frame.underlay(outcome, box, grid.shape)
        self.screen.on_change()

    def abort(self, error: BaseException) -> None:
        self.screen.fail(error)


# --- Whether a zoomed-out view costs so much that it should stop, and ask the user.

UNASKED_SECONDS = 5.0
"""How long such a view fills in first. It goes on if what is left would take no longer."""
# Of a stage that has not been measured yet.
_MAX_VOXELS = 2**24


def question_for(plan: Plan) -> str | None:
    """For the plan of a level that is pooled from a finer one."""
    costly = [stage for stage in plan.stages if _is_costly(stage)]
    if not costly:
        return None
    stage = max(
        costly,
        key=lambda each: (
            not each.name.startswith(("source", "pyramid:")),
            each.seconds or 0,
            _voxels(each),
        ),
    )
    seconds = max(plan.seconds or 0, *(each.seconds or 0 for each in costly))
    takes = f", which takes about {_duration(seconds)}" if seconds > UNASKED_SECONDS else ""
    return (
        "The dimmed part is not computed. Zoom in, or press Compute: it is made from "
        f"{len(stage.compute):,} chunks of {stage.name} at a finer level{takes}."
    )


def _is_costly(stage: StagePlan) -> bool:
    if stage.seconds is None:
        return _voxels(stage) > _MAX_VOXELS
    return stage.seconds > UNASKED_SECONDS


def _voxels(stage: StagePlan) -> int:
    return stage.compute_bytes // stage.info.dtype.itemsize


def _duration(seconds: float) -> str:
    return duration_text(seconds) if seconds >= 120 else f"{seconds:.0f} seconds"


# --- Samples of a displacement field under a view, gathered as its chunks arrive.

# Along each axis, by the number of axes shown.
_MAX_ARROWS = {2: 40, 3: 12}
_BAND_ARROWS = 8


class Field(NamedTuple):
    node: Node
    moved: ArrayInfo
    """The image whose voxels it counts."""
    warp: WarpNode | None
    """The op that follows it, unless it is the result itself."""


def field_in(output: Node) -> Field | None:
    """The result if that is a field, or else the field of its last warp."""
    info = output.info(0)
    nodes = output.upstream[::-1]
    trunk = _trunk(output)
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
        output = frame.window.pipeline.node
        layer = output.info(0)
        level = frame.stage.info
        if (field := field_in(output)) is None or any(layer.axes[a] in "tc" for a in axes):
            raise LookupError
        self._axes = axes
        self._on_change = on_change
        self._stage = _stage_of(field, frame.stage)
        own = self._stage.info
        moved = field.moved
        chunks = frame.stage.grid.span_box(frame.stage.covering(box))
        letters = [letter for letter in moved.axes if letter in "zyx"]
        sizes = {letter: moved.voxel_size[moved.axes.index(letter)] for letter in letters}
        spacing, first = _places(field, own)
        self._component = component_axis(own, moved)
        self._picks = [
            np.arange(length if a == self._component else 1) for a, length in enumerate(own.shape)
        ]
        self._shown = []
        self._starts = []
        self._scales = []
        gaps = []
        for axis, letter in enumerate(layer.axes):
            if letter == "t" and "t" in own.axes:
                at = own.axes.index("t")
                self._picks[at] += min(box.start[axis], own.shape[at] - 1)
            if letter not in letters:
                continue
            i = letters.index(letter)
            at = own.axes.index(letter)
            ends = np.array([[each.start[axis], each.stop[axis]] for each in (box, chunks)]) - 0.5
            ends = (ends * level.voxel_size[axis] + level.offset[axis] - first[i]) / spacing[i]
            ends, limits = np.clip(ends, 0, own.shape[at] - 1)
            if axis not in axes:
                self._picks[at] += round(ends.mean())
                continue
            # Whole powers of two, so that arrows stay where they are in a pan.
            step = 2 ** math.ceil(math.log2(max(np.ptp(ends) / _MAX_ARROWS[len(axes)], 1)))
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
        return claim_on_box(self._stage, self._box, Tier.SCREEN, self)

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
        vectors = vectors[is_shown]
        lengths = lengths[is_shown]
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


# --- The source under a frame, to show where the frame's own chunks take long. It knows no Qt.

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
        root = pipeline.node.root_at(0)[0]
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
            else np.array([_selected_channel(pipeline.node)])
            for letter, length in zip(source.axes, source.shape, strict=True)
        ]
        self._shown = [
            source.axes.index(letter) if letter in source.axes else None
            for letter in (info.axes[axis] for axis in axes)
        ]
        ends = np.array([(each[0], each[-1] + 1) for each in self._picks])
        self._box = Box(*ends.T.tolist())
        tile = tile_for(source, self._box.shape)
        self._stage = root.stage(level, tile, pipeline.engine.backend.resources)
        self._is_claimed = False

    @property
    def is_complete(self) -> bool:
        return not self._is_claimed or not np.isnan(self.pixels).any()

    def claim(self) -> Claim:
        self._is_claimed = True
        return claim_on_box(self._stage, self._box, Tier.PREVIEW, self)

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
