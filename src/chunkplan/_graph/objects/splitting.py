"""The stage that splits clumps: a watershed of each one's distance map, from its peaks.

A clump is always split whole, so no chunking changes the result. A pass finds the clumps' bounds,
and a tile then reads as far as the clumps that it has a piece of. A large one's parts are shared.
"""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import CPU, Session
from chunkplan._devices.cpu import address
from chunkplan._devices.routines import CpuRoutine
from chunkplan._digest import digest
from chunkplan._errors import ChunkError
from chunkplan._graph.node import Node, StageBuilder
from chunkplan._graph.objects.census import Census, Finds, PieceSurvey
from chunkplan._graph.objects.node import SurveyedNode
from chunkplan._graph.objects.runs import RUNS, Runs, totals
from chunkplan._graph.objects.tiling import Tiling, common_voxel_size
from chunkplan._graph.stage import Input, Resources, Stage
from chunkplan._graph.summaries import Summary
from chunkplan._graph.summary import BlockWork, pass_work
from chunkplan._grid import Box, Index, Shape
from chunkplan._grid.box import hull, points
from chunkplan._wording import shape_text

WATERSHED = CpuRoutine("watershed")
MAX_CLUMP_VOXELS = 2**26
"""The most voxels in the box around a clump."""
# For each voxel of a clump's box: two maps, the parts, an entry of the heap, and the result.
_BYTES_PER_VOXEL = 40
# A clump with a smaller box costs a tile little more than its own voxels do.
_MIN_SHARED_VOXELS = 2**20
_SHARED_SHARE = 1 / 16


@dataclass
class _SharedClump:
    lock: threading.Lock = field(default_factory=threading.Lock)
    parts: Runs | None = None
    nbytes: int = 0


class SharedParts:
    """The parts of the latest large clumps, so that not each of their tiles splits them again."""

    def __init__(self, max_bytes: float) -> None:
        self._max_bytes = max_bytes
        self._clumps: OrderedDict[int, _SharedClump] = OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()

    def of(self, key: int, split: Callable[[], Runs]) -> Runs:
        """Return the parts of the clump whose first voxel has this key."""
        with self._lock:
            clump = self._clumps.setdefault(key, _SharedClump())
            self._clumps.move_to_end(key)
        with clump.lock:
            if clump.parts is not None:
                return clump.parts
            parts = split()
            # Those are views of an array with room for many more.
            parts = parts._replace(starts=parts.starts.copy(), lengths=parts.lengths.copy())
            clump.parts = parts
        with self._lock:
            if self._clumps.get(key) is clump:
                clump.nbytes = parts.starts.nbytes + parts.lengths.nbytes + parts.values.nbytes
                self._nbytes += clump.nbytes
            while self._nbytes > self._max_bytes and len(self._clumps) > 1:
                self._nbytes -= self._clumps.popitem(last=False)[1].nbytes
        return parts


class Splitter(NamedTuple):
    """Splits the clumps of a volume."""

    tiling: Tiling
    voxel_size: tuple[float, ...]
    distance: tuple[float, ...]
    """The least distance between peaks, in voxels on each axis."""

    def split(
        self, runs: Runs, read: Box, box: Box, out: NDArray[Any], shared: SharedParts | None = None
    ) -> None:
        """Label `box` in `out`, from the runs of a box `read` that has all of its clumps whole.

        A part's ID is the index of its peak among the voxels of its group, plus one.
        """
        tiling = self.tiling
        tile = np.array(tiling.in_3d(box.shape))
        origin = np.array(tiling.in_3d(box.start, 0))
        shift = (tiling.in_3d(read.start, 0) - origin)[:, None]
        pieces = runs.pieces(1)
        count = len(pieces.first_runs)
        corners = runs.corners() + shift
        is_inside = (corners < tile[:, None]).all(0) & (corners[:2] >= 0).all(0)
        is_inside &= corners[2] + runs.lengths > 0
        clumps = np.unique(pieces.of_runs[is_inside])
        out[...] = 0
        if not len(clumps):
            return
        starts, stops = ((each + shift).T for each in runs.bounds(pieces.of_runs, count))
        if shared is not None:
            is_shared = (stops - starts)[clumps].prod(axis=1) >= _MIN_SHARED_VOXELS
            is_shared &= ((starts < 0) | (stops > tile))[clumps].any(axis=1)
            for clump in clumps[is_shared]:
                alone = runs.chosen(pieces.of_runs == clump)
                around = _placed(tiling, box, starts[clump] + origin, stops[clump] + origin)
                key = int(tiling.keys(box, corners[:, pieces.first_runs[clump]]))
                parts = shared.of(key, partial(self._parts, alone, read, around, out.dtype))
                _, part = parts.cropped(-starts[clump], tiling.in_3d(box.shape))
                out |= part.paint(part.values, np.empty_like(out))
            clumps = clumps[~is_shared]
            if not len(clumps):
                return
        own = np.flatnonzero(np.isin(pieces.of_runs, clumps))
        own = own[np.argsort(pieces.of_runs[own], kind="stable")]
        first_runs = np.append(np.searchsorted(pieces.of_runs[own], clumps), len(own))
        rim = np.array(tiling.in_3d((1,) * len(box.shape), 0))
        shapes = (stops - starts)[clumps] + 2 * rim
        room = int(shapes.prod(axis=1).max())
        voxels = int(totals(runs.lengths, pieces.of_runs, count)[clumps].max())
        arrays = (
            np.column_stack([*corners[:, own], runs.lengths[own]]),
            first_runs,
            np.ascontiguousarray(np.hstack([starts[clumps] - rim, shapes])),
            np.array(tiling.in_3d(self.voxel_size), float),
            np.empty(room),
            np.empty(room),
            np.empty(room, np.int32),
            np.empty(voxels),
            np.empty(voxels, np.int64),
            out,
        )
        distance = tiling.in_3d(self.distance, 0)
        words = np.array(
            [
                *map(address, arrays),
                *tile,
                *-origin,
                *tiling.in_3d(tiling.grid.shape) - origin,
                *rim,
                *(max(math.floor(each), 1) for each in distance),
                *(max(math.ceil(each) - 1, 1) for each in distance),
                *tiling.key_strides,
                tiling.key_of(box.start) % tiling.group_voxels + 1,
            ],
            np.int64,
        )
        WATERSHED.kernels(CPU).run(address(words), len(clumps), out.itemsize, 0)

    def _parts(self, runs: Runs, read: Box, box: Box, dtype: np.dtype[Any]) -> Runs:
        out = np.empty(self.tiling.in_3d(box.shape), dtype)
        self.split(runs, read, box, out)
        return Runs.of(out)


def _placed(tiling: Tiling, box: Box, starts: NDArray[Any], stops: NDArray[Any]) -> Box:
    """Return `box` with these ends on the objects' axes."""
    start = list(box.start)
    stop = list(box.stop)
    for row, axis in enumerate(tiling.axes[::-1], 1):
        start[axis] = int(starts[-row])
        stop[axis] = int(stops[-row])
    return Box(start, stop)


class WatershedNode(SurveyedNode):
    """The parts of split clumps, with IDs that come from where their peaks are."""

    survey: PieceSurvey

    def __init__(self, before: Node, tiling: Tiling, distance: tuple[float, ...]) -> None:
        info = before.info(0)
        finds = Finds.LABEL_CLUMPS if info.kind == "label" else Finds.CLUMPS
        survey = PieceSurvey(before.lineage, tiling, finds)
        lineage = digest(before.lineage, "watershed", tiling.axes, distance)
        dtype = np.dtype(np.uint32 if tiling.group_voxels < 2**32 else np.uint64)
        super().__init__(before, "watershed", lineage, survey, dtype, "label")
        self.splitter = Splitter(tiling, common_voxel_size(info)[0], distance)

    def _build(self, level: int, tile: Shape, builder: StageBuilder) -> Stage:
        taken = self.pass_stage(builder)
        work = _WatershedWork(self, self.input_stage(builder), taken, builder.resources)
        return self._stage(work, taken)


class _AroundClumps:
    """The mapping to a box with all of its clumps. Until those are known, it adds nothing."""

    def __init__(self, survey: PieceSurvey, summary: Summary) -> None:
        self._survey = survey
        self._summary = summary
        self._sizes: NDArray[Any] | None = None

    def input_box(self, box: Box) -> Box:
        if not self._summary.is_ready:
            return box
        survey = self._survey
        census: Census = self._summary.value
        span = survey.grid.covering(box)
        if span.size > 64:
            # Only a plan asks for so many at once, and it must not take time for each.
            return self._grown(box, census)
        for tile in points(span):
            rows = survey.rows_in_tile(census, tile)
            bounds = census.bounds[:, rows[self.sizes[rows] <= MAX_CLUMP_VOXELS]]
            if bounds.size:
                box = hull(box, _placed(survey.tiling, box, bounds[:3].min(1), bounds[3:].max(1)))
        return box

    @property
    def sizes(self) -> NDArray[Any]:
        """The voxels in each clump's box."""
        if self._sizes is None:
            bounds = self._summary.value.bounds
            self._sizes = (bounds[3:] - bounds[:3]).prod(axis=0, dtype=float)
        return self._sizes

    def _grown(self, box: Box, census: Census) -> Box:
        sides = (census.bounds[3:] - census.bounds[:3]).max(axis=1, initial=1) - 1
        tiling = self._survey.tiling
        starts = tiling.in_3d(box.start, 0) - sides
        return _placed(tiling, box, starts, tiling.in_3d(box.stop) + sides)


class _WatershedWork(BlockWork):
    def __init__(
        self, node: WatershedNode, source: Stage, taken: Stage, resources: Resources
    ) -> None:
        self._node = node
        self._summary = pass_work(taken).summary
        self._mapping = _AroundClumps(node.survey, self._summary)
        reads = [Input(source, self._mapping)]
        key = node.key_for(source, resources)
        super().__init__(key, node.name, node.survey.grid, reads, [RUNS, WATERSHED], resources)
        self._clump_bytes: int | None = None
        self._shared = SharedParts(resources.budget_bytes * _SHARED_SHARE)

    def call_bytes(self, blocks: int) -> int:
        if self._clump_bytes is None and self._summary.is_ready:
            sizes = self._mapping.sizes
            largest = sizes[sizes <= MAX_CLUMP_VOXELS].max(initial=0)
            self._clump_bytes = int(largest) * _BYTES_PER_VOXEL
        return self.block_bytes + (self._clump_bytes or 0)

    def _compute(
        self, chunk: Index, blocks: Sequence[NDArray[Any]], session: Session
    ) -> NDArray[Any]:
        survey = self._node.survey
        self._check_sizes(chunk)
        (read,) = self.input_boxes(chunk)
        box = self.grid.box(chunk)
        result = session.empty(box.shape, self._node.info(0).dtype)
        runs = survey.runs(survey.tiling.as_3d(blocks[0]))
        self._node.splitter.split(runs, read, box, result, self._shared)
        return result

    def _check_sizes(self, tile: Index) -> None:
        census: Census = self._summary.value
        survey = self._node.survey
        rows = survey.rows_in_tile(census, tile)
        for row in rows[self._mapping.sizes[rows] > MAX_CLUMP_VOXELS][:1]:
            bounds = census.bounds[:, row].reshape(2, 3)[:, -len(survey.tiling.axes) :]
            clump = Box(*bounds.tolist())
            raise ChunkError(
                f"the clump at {clump} spans {shape_text(clump.shape)} voxels, and one that is "
                f"split may span {MAX_CLUMP_VOXELS:,} in all; raise the threshold, or put Open or "
                "a SizeFilter with a max before SplitTouching"
            )
