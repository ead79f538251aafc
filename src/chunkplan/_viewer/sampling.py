"""Sample a stage under a viewport: a field for arrows, the source as a backdrop, or its values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from chunkplan._graph.geometry import tile_for
from chunkplan._graph.node import Node
from chunkplan._graph.objects.provisional import provisional_stage
from chunkplan._graph.op_node import OpNode
from chunkplan._graph.sample import spread
from chunkplan._graph.stage import Stage
from chunkplan._graph.steps import level_for
from chunkplan._graph.warp import WarpNode, WarpWork, component_axis, lattice
from chunkplan._grid import ArrayInfo, Box, Index
from chunkplan._grid.box import intersect, points
from chunkplan._grid.info import channel_count, spatial_axes
from chunkplan._pipeline.backend import Claim, Outcome, Request, Tier, claim_on_box
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.frame import Frame, Viewport, rescaled
from chunkplan.ops._geometry import MatchStep

# Both limits hold along each displayed axis, and go by the number of those.
_MAX_ARROWS = {2: 40, 3: 12}
_MAX_BACKDROP_SIDE = {2: 768, 3: 96}
_BAND_ARROWS = 8
_MAX_VALUES = 2**22


def provisional_values(
    pipeline: Pipeline, level: int, box: Box, wait: Callable[[Request], NDArray[Any]]
) -> NDArray[Any]:
    """Return the voxels of some chunks under a box, in a row, and take no census for them."""
    backend = pipeline.engine.backend
    info = pipeline.info()
    under = rescaled(box, pipeline.info(level).shape, info.shape)
    tile = tile_for(info, under.shape)
    stage = provisional_stage(pipeline.node, 0, tile, backend.resources, is_deep=False, marks=False)
    parts = [intersect(stage.grid.box(index), under) for index in spread(stage.covering(under))]
    step = sum(part.size for part in parts) // _MAX_VALUES | 1
    return np.concatenate([wait(backend.read(stage, part)).flat[::step] for part in parts])


class _Samples:
    """The values of a stage at a lattice of voxels, gathered as its chunks arrive."""

    def __init__(
        self,
        stage: Stage,
        picks: Sequence[NDArray[Any]],
        dtype: DTypeLike,
        tier: Tier,
        on_change: Callable[[], None],
    ) -> None:
        """`picks` holds the sorted positions of the lattice along each axis."""
        self.version = 0
        self._values = np.full([len(each) for each in picks], np.nan, dtype)
        """NaN where a chunk has not come or has failed. The frame's own chunks report failures."""
        self._stage = stage
        self._picks = picks
        self._box = Box([int(each[0]) for each in picks], [int(each[-1]) + 1 for each in picks])
        self._tier = tier
        self._on_change = on_change
        self._expected = 0
        self._received: set[Index] = set()

    @property
    def is_complete(self) -> bool:
        """Whether all that has been claimed has come."""
        return len(self._received) >= self._expected

    def claim(self) -> Claim:
        self._expected = self._stage.covering(self._box).size
        return claim_on_box(self._stage, self._box, self._tier, self)

    def receive(self, span: Box, outcome: Outcome) -> None:
        if not isinstance(outcome, BaseException):
            box = self._stage.grid.span_box(span)
            place = []
            own = []
            for picks, start, stop in zip(self._picks, box.start, box.stop, strict=True):
                place.append(slice(*np.searchsorted(picks, (start, stop))))
                own.append(picks[place[-1]] - start)
            self._values[tuple(place)] = outcome[np.ix_(*own)].real
        self.version += 1
        self._received.update(points(span))
        self._on_change()

    def abort(self, error: BaseException) -> None:
        self._expected = 0


class Backdrop(_Samples):
    """The source under a frame, shown dimmed where the frame's own chunks take long."""

    def __init__(self, frame: Frame, axes: tuple[int, ...], on_change: Callable[[], None]) -> None:
        self.frame = frame
        self.axes = axes
        self._places = [_centres(frame.box, axis, _MAX_BACKDROP_SIDE[len(axes)]) for axis in axes]
        """For each displayed axis, the frame's voxel under each pixel."""
        pipeline = frame.pipeline
        info = pipeline.info(frame.level)
        root = pipeline.node.root_at(0)[0]
        sizes = dict(zip(info.axes, info.voxel_size, strict=True))
        finest = zip(root.info(0).axes, root.info(0).voxel_size, strict=True)
        level = level_for(root, {letter: sizes.get(letter, size) / size for letter, size in finest})
        self.is_stored = level < root.source.num_levels
        """Whether the source stores this level. If not, it takes as long to read as a finer one."""

        source = root.info(level)
        picks = []
        for letter, length in zip(source.axes, source.shape, strict=True):
            if letter not in info.axes:
                picks.append(np.array([_selected_channel(pipeline.node)]))
                continue
            axis = info.axes.index(letter)
            voxels = self._places[axes.index(axis)] if axis in axes else [frame.box.start[axis]]
            picks.append((np.add(voxels, 0.5) * (length / info.shape[axis])).astype(int))
        extent = tuple(int(each[-1] - each[0]) + 1 for each in picks)
        stage = root.stage(level, tile_for(source, extent), frame.backend.resources)
        super().__init__(stage, picks, np.float32, Tier.PREVIEW, on_change)

        shape = [len(each) for each in self._places]
        is_sampled = [info.axes[axis] in source.axes for axis in axes]
        self.pixels = np.broadcast_to(self._values.reshape(np.where(is_sampled, shape, 1)), shape)
        """A view of the samples, with the displayed axes only."""

    def covered_by(self, chunks: set[Index]) -> NDArray[np.bool_]:
        """Return which pixels lie in some of the frame's chunks."""
        stage = self.frame.stage
        shown = list(self.axes)
        span = stage.covering(self.frame.box)
        first = np.take(span.start, shown)
        shape = np.take(span.shape, shown)
        cells = np.array(list(chunks), int).reshape(-1, len(span.shape))[:, shown] - first
        mask = np.zeros(shape, bool)
        mask[tuple(cells[((cells >= 0) & (cells < shape)).all(1)].T)] = True
        for number, (axis, places) in enumerate(zip(shown, self._places, strict=True)):
            mask = mask.take(places // stage.grid.chunks[axis] - first[number], number)
        return mask


def _centres(box: Box, axis: int, max_count: int) -> NDArray[Any]:
    count = min(box.shape[axis], max_count)
    return (box.start[axis] + (np.arange(count) + 0.5) * (box.shape[axis] / count)).astype(int)


def _selected_channel(output: Node) -> int:
    """Return the first of the source's channels that the result is made from."""
    for node in reversed(_trunk(output)):
        if isinstance(node, OpNode) and (dropped := node.steps_at(0)[0].regrid.dropped):
            return int(dropped[1].start)
    return 0


class Arrows(_Samples):
    """The displacement field of a result, on a lattice that suits a viewport."""

    def __init__(
        self, viewport: Viewport, axes: tuple[int, ...], on_change: Callable[[], None]
    ) -> None:
        """`axes` are displayed. It raises `LookupError` if there are no arrows to show."""
        frame = viewport.frame
        layer = frame.pipeline.node.info(0)
        level = frame.stage.info
        field = field_in(frame.pipeline.node)
        if field is None or any(layer.axes[axis] in "tc" for axis in axes):
            raise LookupError
        stage = _stage_of(field, frame.stage)
        own = stage.info
        boxes = (viewport.box, frame.stage.grid.span_box(viewport.span))
        letters = [letter for letter in field.moved.axes if letter in "zyx"]
        spacing, first = _lattice_of(field, own)
        self._axes = axes
        self._component_axis = component_axis(own, field.moved)
        self._quiver: tuple[int, Quiver] | None = None
        # These have an entry for each displayed axis. Lengths are in the layer's voxels.
        self._components: list[int] = []
        self._starts: list[NDArray[Any]] = []
        self._scales: list[float] = []
        self._gaps: list[float] = []
        picks = [np.zeros(1, int) for _ in own.shape]
        picks[self._component_axis] = np.arange(own.shape[self._component_axis])
        for axis, letter in enumerate(layer.axes):
            if letter == "t" and "t" in own.axes:
                at = own.axes.index("t")
                picks[at] += min(viewport.box.start[axis], own.shape[at] - 1)
            if letter not in letters:
                continue
            i = letters.index(letter)
            at = own.axes.index(letter)
            ends = np.array([[box.start[axis], box.stop[axis]] for box in boxes]) - 0.5
            ends = (ends * level.voxel_size[axis] + level.offset[axis] - first[i]) / spacing[i]
            ends, limits = np.clip(ends, 0, own.shape[at] - 1)
            if axis not in axes:
                picks[at] += round(ends.mean())
                continue
            # Steps are whole powers of two, so that arrows stay where they are in a pan.
            step = 2 ** math.ceil(math.log2(max(np.ptp(ends) / _MAX_ARROWS[len(axes)], 1)))
            # They go past the screen, as far as its chunks do, so that most pans redraw nothing.
            band = step * _BAND_ARROWS
            low, high = np.clip((ends // band + [0, 1]) * band, *limits)
            picks[at] = np.arange(math.ceil(low / step) * step, int(high) + 1, step)
            size = layer.voxel_size[axis]
            self._components.append(i)
            self._starts.append((first[i] + picks[at] * spacing[i] - layer.offset[axis]) / size)
            self._scales.append(field.moved.voxel_size[field.moved.axes.index(letter)] / size)
            self._gaps.append(step * spacing[i] / size)
        if not all(map(len, picks)):
            raise LookupError
        super().__init__(stage, picks, float, Tier.SCREEN, on_change)

    def quiver(self) -> Quiver:
        """Return the arrows so far. It is the same object until more have come."""
        if self._quiver is None or self._quiver[0] != self.version:
            self._quiver = (self.version, self._new_quiver())
        return self._quiver[1]

    def _new_quiver(self) -> Quiver:
        steps = np.moveaxis(self._values, self._component_axis, -1)[..., self._components]
        starts = np.stack(np.meshgrid(*self._starts, indexing="ij"), -1)
        parts = (starts, steps * self._scales)
        vectors = np.stack([each.reshape(-1, len(self._axes)) for each in parts], 1)
        # Lengths are in gaps between arrows. A wild one would only cover the rest.
        lengths = np.linalg.norm(np.clip(vectors[:, 1] / self._gaps, -1e9, 1e9), axis=1)
        is_shown = (lengths > 0) & (lengths < 1000)
        vectors = vectors[is_shown]
        one_voxel = np.divide(self._scales, self._gaps).min()
        usual = max(np.percentile(lengths[is_shown], 90) if len(vectors) else 1, one_voxel)
        gain = 2 ** max(math.floor(-math.log2(usual)), 0)
        vectors[:, 1] *= gain
        return Quiver(self._axes, vectors, gain, float(min(self._gaps)))


@dataclass(frozen=True, eq=False)
class Quiver:
    """Arrows to draw, in the layer's voxels."""

    axes: tuple[int, ...]
    vectors: NDArray[Any]
    """Its axes are the arrow, its start or its step, and the displayed axis."""
    gain: int
    """How many times as long as the displacements the arrows are."""
    spacing: float

    def looks_like(self, other: Quiver) -> bool:
        is_alike = (self.axes, self.spacing) == (other.axes, other.spacing)
        return is_alike and np.array_equal(self.vectors, other.vectors)


class Field(NamedTuple):
    """A displacement field in a pipeline."""

    node: Node
    moved: ArrayInfo
    """The image in whose voxels the displacements are."""
    warp: WarpNode | None
    """The op that applies the field, unless the field is the result itself."""


def field_in(output: Node) -> Field | None:
    """Return the result if that is a field, or else the field of its last warp."""
    info = output.info(0)
    trunk = _trunk(output)
    if 1 < channel_count(info) == len(spatial_axes(info.axes)) and info.dtype.kind == "f":
        match = next(filter(_is_match, trunk), None)
        # A warped image may have as many channels as a field has components.
        if match is not None or not any(map(_applies_a_field, trunk)):
            return Field(output, info if match is None else match.inputs[0].info(0), None)
    for node in reversed(output.upstream):
        if isinstance(node, WarpNode) and _applies_a_field(node):
            return Field(node.inputs[1], node.info(0), node)
    return None


def is_matched(output: Node) -> bool:
    """Return whether the result is a field from block matching, and not just shaped like one."""
    field = field_in(output)
    return field is not None and field.warp is None and any(map(_is_match, _trunk(output)))


def _trunk(output: Node) -> list[Node]:
    """Return the nodes from `output` back through each first input."""
    nodes = [output]
    while nodes[-1].inputs:
        nodes.append(nodes[-1].inputs[0])
    return nodes


def _applies_a_field(node: Node) -> bool:
    return isinstance(node, WarpNode) and len(node.inputs) > 1


def _is_match(node: Node) -> bool:
    return isinstance(node, OpNode) and isinstance(node.steps_at(0)[0], MatchStep)


def _stage_of(field: Field, output: Stage) -> Stage:
    if field.warp is None:
        return output
    for stage in reversed(output.upstream):
        work = stage.work
        if isinstance(work, WarpWork) and stage.lineage == field.warp.lineage and work.field:
            return work.field
    raise LookupError


def _lattice_of(field: Field, level: ArrayInfo) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the spacing and the first node along each spatial axis, in the image's units."""
    if field.warp is None:
        axes = spatial_axes(level.axes)
        return np.take(level.voxel_size, axes), np.take(level.offset, axes)
    axes = spatial_axes(field.moved.axes)
    sizes = np.take(field.moved.voxel_size, axes)
    spacing, first = lattice(field.node, level, field.warp.inputs[0])
    return spacing * sizes, first * sizes + np.take(field.moved.offset, axes)
