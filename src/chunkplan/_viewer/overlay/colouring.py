"""Where a stage's chunks lie on screen, their colours, and what is known of each."""

from __future__ import annotations

import enum
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._graph.node import Node
from chunkplan._graph.plan import StagePlan
from chunkplan._graph.stage import Stage
from chunkplan._grid import ArrayInfo, Box, ChunkSet, Index, Shape
from chunkplan._grid.box import at, intersect
from chunkplan._pipeline.backend import Backend
from chunkplan._wording import duration_text, shape_text, size_text

# --- The colours of the overlay.


@dataclass(frozen=True)
class Look:
    label: str
    colour: str
    fill_opacity: float
    """With none, what is under it stays."""
    line_opacity: float
    lines: int = 1
    """The width of its outline."""


# Okabe and Ito's palette, which stays distinct with colour blindness. Least urgent first.
STATES = (
    Look("held", "#009E73", 0.05, 0.75),
    Look("prefetched", "#CC79A7", 0.08, 0.8),
    Look("to compute", "#56B4E9", 0.22, 0.8),
    Look("running", "#F0E442", 0.35, 0.95),
    Look("failed", "#D55E00", 0.45, 1.0),
)
_MARKS = (
    Look("held in this plane", "#009E73", 0.45, 0.9),
    Look("in other planes", "#9999AA", 0.25, 0.6),
    Look("no call yet", "#999999", 0.02, 0.5),
    Look("read by the selection", "#E69F00", 0.25, 1.0, lines=2),
    Look("selected", "#FFFFFF", 0, 1.0, lines=2),
    Look("region", "#FFFFFF", 0, 1.0),
)
# Mostly Paul Tol's colours, ordered so that those of successive calls differ most.
_CALL_COLOURS = "4477AA EE6677 228833 CCBB44 AA3377 66CCEE EE7733 44AA99 7766DD BBCC33 FFAABB"
LOOKS = (*STATES, *_MARKS, *(Look("call", f"#{each}", 0.4, 0.9) for each in _CALL_COLOURS.split()))
HELD, PREFETCHED, TO_COMPUTE, RUNNING, FAILED = range(len(STATES))
COVERED, ELSEWHERE, NO_CALL, READ, SELECTED, REGION, *CALLS = range(len(STATES), len(LOOKS))
# In 3D one looks through many faces at once.
_FACE_SHARE = 1 / 8

FILL, LINE, FACE = range(3)
CLEAR = 1
SHADE_LIMITS = (0, 2 * (1 + 3 * len(LOOKS)))


def shade(look: int, part: int) -> int:
    """The value that `colour_table` colours. Each lies in the middle of its band."""
    return CLEAR + 2 * (1 + 3 * look + part)


def colour_table() -> NDArray[Any]:
    """RGBA for equal bands of `SHADE_LIMITS`."""
    table = [[0.0] * 4]
    for look in LOOKS:
        colour = [byte / 255 for byte in bytes.fromhex(look.colour[1:])]
        opacities = (look.fill_opacity, look.line_opacity, look.fill_opacity * _FACE_SHARE)
        table += [[*colour, opacity] for opacity in opacities]
    return np.array(table)


# --- Where the chunks of a stage lie on the displayed axes.

# Chunks that would be drawn narrower than this, or in greater number, are drawn merged.
# In 3D one looks through many at once. Both are by the number of axes shown.
_MIN_CELL_PIXELS = {2: 12, 3: 90}
_MAX_CELLS = {2: 1500, 3: 500}


@dataclass(frozen=True)
class Lattice:
    """A stage's chunks, in voxels of the finest level of the result. It is per axis of that."""

    stage_axes: tuple[int | None, ...]
    """None for an axis that the stage does not have."""
    sides: tuple[float, ...]

    @classmethod
    def of(cls, stage: ArrayInfo, chunks: Shape, level: ArrayInfo, finest: ArrayInfo) -> Lattice:
        """`level` is the result at the level that the stage serves."""
        axes = [stage.axes.index(each) if each in stage.axes else None for each in finest.axes]
        sides = [
            length if own is None else chunks[own] * length / _length(stage, own, level, axis)
            for axis, (own, length) in enumerate(zip(axes, finest.shape, strict=True))
        ]
        return cls(tuple(axes), tuple(sides))

    def flat(self, chunks: ChunkSet, axes: Sequence[int]) -> ChunkSet:
        """As seen along all but `axes`."""
        own = [self.stage_axes[axis] for axis in axes]
        return ChunkSet.of_spans(
            {
                Box(
                    [0 if a is None else span.start[a] for a in own],
                    [1 if a is None else span.stop[a] for a in own],
                )
                for span in chunks.spans()
            }
        )


class Patch(NamedTuple):
    """Cells of one look, as their low and high corners in the layer's voxels."""

    look: int
    low: NDArray[Any]
    high: NDArray[Any]


@dataclass(frozen=True)
class Marks:
    """Chunks of one stage, by look. Where they lie behind one another, a later look shows."""

    lattice: Lattice
    chunks: tuple[tuple[int, ChunkSet], ...]


def cells(
    marks: Marks, axes: Sequence[int], voxels_per_pixel: Sequence[float], within: NDArray[Any]
) -> Iterator[Patch]:
    """`within` is the low and the high corner of what can be seen."""
    chunk = np.take(marks.lattice.sides, axes)
    window = Box(
        (within[0] // chunk).astype(int).tolist(), (within[1] // chunk + 1).astype(int).tolist()
    )
    shown: list[tuple[int, ChunkSet]] = []
    for look, chunks in reversed(marks.chunks):
        flat = marks.lattice.flat(chunks, axes)
        flat = ChunkSet.of_spans(intersect(span, window) for span in flat.spans())
        for _, in_front in shown:
            flat = flat.without(in_front)
        if flat:
            shown.append((look, flat))
    chunk_pixels = chunk / voxels_per_pixel
    merged = np.ceil(_MIN_CELL_PIXELS[len(axes)] / chunk_pixels).astype(int)
    while sum(len(flat) for _, flat in shown) / merged.prod(dtype=float) > _MAX_CELLS[len(axes)]:
        merged[np.argmin(merged * chunk_pixels)] *= 2
    for look, flat in reversed(shown):
        corners = np.concatenate([_cut(span, merged) for span in flat.spans()])
        yield Patch(look, *(corners * chunk - 0.5).transpose(1, 0, 2))


def _length(stage: ArrayInfo, axis: int, level: ArrayInfo, level_axis: int) -> float:
    """How many of a stage's voxels span the level, of which a coarser grid's last may overhang."""
    ratio = level.voxel_size[level_axis] / stage.voxel_size[axis]
    length = level.shape[level_axis] * ratio
    # A field may have other units, or no calibration.
    return length if abs(length - stage.shape[axis]) <= max(ratio, 1) else stage.shape[axis]


def _cut(span: Box, merged: NDArray[Any]) -> NDArray[Any]:
    """(cell, start or stop, axis), in chunks."""
    along = [
        itertools.pairwise([start, *range((start // step + 1) * step, stop, step), stop])
        for start, stop, step in zip(span.start, span.stop, merged.tolist(), strict=True)
    ]
    return np.array(list(itertools.product(*along))).transpose(0, 2, 1)


# --- The three ways to colour a stage's chunks: by state, by call, and by what is held in full.

Coloured = tuple[tuple[int, ChunkSet], ...]
_CALLS_REMEMBERED = 4096


class Colouring(enum.Enum):
    STATE = "by state"
    CALL = "by call"
    COVERAGE = "coverage"


def by_state(stage: Stage, plan: StagePlan, backend: Backend) -> Coloured:
    """A set for each of `looks.STATES`. No two overlap."""
    regions = backend.held(stage, plan.held.spans())
    prefetched = (span for span, made in regions.items() if made.is_prefetch)
    ahead = plan.held.within(ChunkSet.of_spans(prefetched))
    waiting = plan.compute.without(plan.running).without(plan.failed)
    return tuple(enumerate([plan.held.without(ahead), ahead, waiting, plan.running, plan.failed]))


class CallColours:
    """A call keeps its colour, and calls that are first seen together get different ones."""

    def __init__(self) -> None:
        self._looks: dict[int, int] = {}
        self._next = itertools.cycle(CALLS)

    def of(self, stage: Stage, plan: StagePlan, backend: Backend) -> Coloured:
        calls: dict[int, list[Box]] = defaultdict(list)
        for call in backend.running(stage):
            if chunks := call.chunks.within(plan.running):
                calls[call.number] += chunks.spans()
        for span, made in backend.held(stage, plan.held.spans()).items():
            calls[made.call].append(span)
        if len(self._looks) > _CALLS_REMEMBERED:
            self._looks = {n: self._looks[n] for n in self._looks.keys() & calls.keys()}
        for number in sorted(calls.keys() - self._looks.keys()):
            self._looks[number] = next(self._next)
        spans: dict[int, list[Box]] = defaultdict(list)
        for number, own in calls.items():
            spans[self._looks[number]] += own
        shown = ChunkSet.of_spans([*plan.held.spans(), *plan.running.spans()])
        coloured = [(look, shown.within(ChunkSet.of_spans(spans[look]))) for look in sorted(spans)]
        return ((NO_CALL, plan.compute), *coloured)


def coverage(
    node: Node, finest: ArrayInfo, view: Box, axes: Sequence[int], backend: Backend
) -> list[Marks]:
    """Where `node` holds full-resolution chunks of any tiling. `view` is in voxels of `finest`."""
    elsewhere = []
    here = []
    for chunks, spans in backend.coverage(node.lineage):
        lattice = Lattice.of(node.info(0), chunks, finest, finest)
        ends = np.array([(span.start, span.stop) for span in spans])
        is_here = np.ones(len(ends), bool)
        for axis, (own, side) in enumerate(zip(lattice.stage_axes, lattice.sides, strict=True)):
            if own is not None and axis not in axes:
                starts, stops = ends[:, :, own].T * side
                is_here &= (starts < view.stop[axis]) & (stops > view.start[axis])
                ends[:, :, own] = 0, 1
        near, every = (
            ChunkSet.of_spans(itertools.starmap(Box, np.unique(each, axis=0).tolist()))
            for each in (ends[is_here], ends)
        )
        elsewhere.append(Marks(lattice, ((ELSEWHERE, every.without(near)),)))
        here.append(Marks(lattice, ((COVERED, near),)))
    return [*elsewhere, *here]


# --- Find the chunk under the pointer, and say what is known of it.

_RAY_POINTS = 200


@dataclass(frozen=True)
class Pick:
    name: str
    stage: Stage
    index: Index
    lattice: Lattice


@dataclass(frozen=True)
class Painted:
    """The stage that the overlay shows."""

    stage: Stage
    plan: StagePlan
    lattice: Lattice
    view: Box
    """In voxels of the finest level."""

    def pick_along(self, start: Mapping[int, float], ahead: Mapping[int, float]) -> Pick | None:
        """In 3D, on the line through two points."""
        axes = list(start)
        origin = np.array([*start.values()])
        step = np.array([ahead[axis] for axis in axes]) - origin
        sides = np.take([self.view.start, self.view.stop], axes, axis=1) - 0.5
        crossings = np.sort((sides - origin) / np.where(step == 0, 1e-30, step), axis=0)
        near = crossings[0].max()
        far = crossings[1].min()
        along = np.linspace(near, far, _RAY_POINTS)[1:-1] if near < far else ()
        return self.pick([dict(zip(axes, origin + each * step, strict=True)) for each in along])

    def pick(self, ray: Sequence[Mapping[int, float]]) -> Pick | None:
        """The chunk whose state shows. `ray` is points on the displayed axes, nearest first."""
        plan = self.plan
        columns = dict.fromkeys(map(self._column, ray))
        centre = (np.add(self.view.start, self.view.stop) - 1) / 2
        middle = self._column(dict(enumerate(centre))).start
        for chunks in (plan.failed, plan.running, plan.compute, plan.held):
            for column in columns:
                if (index := self._nearest(chunks, column, middle)) is not None:
                    return Pick(plan.name, self.stage, index, self.lattice)
        return None

    def _column(self, point: Mapping[int, float]) -> Box:
        start = [0] * len(self.plan.chunks)
        stop = list(self.stage.grid.shape)
        for axis, position in point.items():
            if (own := self.lattice.stage_axes[axis]) is not None:
                start[own] = int((position + 0.5) // self.lattice.sides[axis])
                stop[own] = start[own] + 1
        return Box(start, stop)

    def _nearest(self, chunks: ChunkSet, column: Box, middle: Index) -> Index | None:
        found = [
            tuple(min(max(i, a), b - 1) for i, a, b in zip(middle, s.start, s.stop, strict=True))
            for span in chunks.spans()
            if (s := intersect(span, column)).size
        ]
        return min(found, key=lambda index: _distance(index, middle), default=None)


def facts_about(pick: Pick, backend: Backend) -> list[str]:
    """Lines of text. It takes the scheduler's lock."""
    stage = pick.stage
    index = pick.index
    made, call, error, is_queued, forecast = backend.chunk_status(stage, index)
    box = stage.grid.box(index)
    lines = [
        f"Chunk {index} of {pick.name}, level {stage.level}",
        f"{shape_text(box.shape)} voxels, {size_text(stage.span_bytes(at(index)))}",
    ]
    if made is not None:
        whole = f"{duration_text(made.seconds)} on {made.device}"
        return [
            *lines,
            "State: held" + ", prefetched" * made.is_prefetch,
            f"Cost: {duration_text(made.seconds / made.batch_size)}",
            f"Batch: {made.batch_size} in call {made.call:,} ({whole})",
        ]
    cost = "not measured yet" if forecast is None else f"about {duration_text(forecast.seconds)}"
    if call is not None:
        batch = f"Batch: {call.batch_size} in call {call.number:,}"
        return [*lines, "State: running", f"Cost: {cost}", batch]
    if error is not None:
        return [*lines, "State: failed", f"Error: {error}"]
    return [*lines, "State: to compute" + ", queued" * is_queued, f"Cost: {cost}"]


def _distance(a: Index, b: Index) -> int:
    return sum(abs(i - j) for i, j in zip(a, b, strict=True))
