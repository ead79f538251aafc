"""The node of an op on objects: a pass takes a census, and each tile is then painted from that."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import Chunk, Session
from chunkplan._digest import digest
from chunkplan._graph import geometry
from chunkplan._graph.node import OBJECTS_PREFIX, Node, Settings, StageBuilder, objects_lineage
from chunkplan._graph.objects import census
from chunkplan._graph.objects.census import Census, CensusSurvey, Finds, PieceSurvey
from chunkplan._graph.objects.runs import RUNS, Integers, Runs
from chunkplan._graph.objects.tiling import Tiling
from chunkplan._graph.op import Op
from chunkplan._graph.op_stage import OpGroup
from chunkplan._graph.resample import ComputedNode
from chunkplan._graph.stage import Batch, DeviceWork, Input, Part, Resources, Stage, device_key
from chunkplan._graph.summaries import Summary
from chunkplan._graph.summary import BlockWork, pass_stage, pass_work
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Index, Kind, Shape
from chunkplan._grid.info import stored_range, unchecked_replace

_MAX_THIN_SIDE = 16
_REGION_VOXELS = 512 * 512


class Found(NamedTuple):
    """A tile's runs, with the object that each is in."""

    runs: Runs
    rows: Integers
    census: Census
    first_row: int
    """The first row of the tile's time point and channel."""


Rule: TypeAlias = Callable[[Found], NDArray[Any]]
"""A function that gives the value of each run in the result."""
Test: TypeAlias = Callable[[Census, Integers], NDArray[Any]]
"""A function that says for which of some rows something holds."""


def numbers(found: Found) -> Integers:
    """The rule that numbers the objects."""
    return found.rows - found.first_row + census.FIRST_ID


def id_dtype(max_objects: int) -> np.dtype[Any]:
    """Return the dtype that holds the IDs, which must be known before the objects are counted."""
    return np.dtype(np.uint32 if census.FIRST_ID + max_objects <= 2**32 else np.uint64)


def thin_axis(tiling: Tiling, tile: Shape) -> int | None:
    """Return the axis across which a tile is a plane or a thin slab of 3D objects, if it is."""
    shape = tiling.grid.shape
    thin = (axis for axis in tiling.axes if tile[axis] < min(shape[axis], _MAX_THIN_SIDE + 1))
    return min(thin, key=tile.__getitem__, default=None) if len(tiling.axes) == 3 else None


class SurveyedNode(ComputedNode):
    """A node that needs a census of its input. It runs at level 0, on the census's tiles."""

    def __init__(
        self,
        before: Node,
        name: str,
        lineage: str,
        survey: CensusSurvey[Any],
        dtype: np.dtype[Any],
        kind: Kind,
    ) -> None:
        super().__init__()
        self.name = name
        self.lineage = lineage
        self.inputs = (before,)
        self.num_levels = before.num_levels
        self.survey = survey
        self._changes = {"dtype": dtype, "kind": kind, "tracked_range": stored_range(dtype)}
        self._infos: dict[int, ArrayInfo] = {}
        self._summaries: dict[object, Summary] = {}

    @property
    def counted_by(self) -> SurveyedNode:
        """The node that takes the census which this one goes by."""
        return self

    def summary(self, resources: Resources) -> Summary:
        """Return what an engine has of that census. This builds no stage."""
        if (key := (resources.summaries, resources.epoch)) not in self._summaries:
            survey = self.counted_by.survey
            # It is kept here, so that it is still there for the stage that is then built.
            self._summaries[key] = resources.summaries.of(
                device_key(survey.key, resources), survey.chunks, resources.budget_bytes
            )
        return self._summaries[key]

    def info(self, level: int) -> ArrayInfo:
        if level not in self._infos:
            info = self.inputs[0].info(level)
            chunks = tuple(map(min, self.survey.grid.chunks, info.shape))
            self._infos[level] = unchecked_replace(info, chunks=chunks, **self._changes)
        return self._infos[level]

    def _detail(self, level: int) -> None:
        return None

    def input_stage(self, builder: StageBuilder) -> Stage:
        before = self.inputs[0]
        return builder.stage(before, 0, geometry.tile_for(before.info(0), self.survey.grid.chunks))

    def pass_stage(self, builder: StageBuilder) -> Stage:
        """Return the stage that takes the census."""
        reads = [Input(self.input_stage(builder), self.survey.mapping)]
        info = self.info(0)
        return pass_stage(self.survey, self.name, self.lineage, info, reads, builder.resources)

    def key_for(self, source: Stage, resources: Resources) -> str:
        return device_key(digest(source.key, self.lineage, self.survey.grid), resources)

    def _stage(self, work: BlockWork | RunwiseWork, taken: Stage) -> Stage:
        own = (self.name, work.key, self.lineage, 0, self.info(0), work.grid, work, work.reads)
        return Stage(*own, own_passes=(taken,))


class ObjectNode(SurveyedNode):
    """The node of an op that gives each object a value, by a rule."""

    def __init__(
        self,
        before: Node,
        op: Op,
        settings: Settings,
        survey: CensusSurvey[Any],
        rule: Rule,
        result: tuple[np.dtype[Any], Kind],
    ) -> None:
        lineage = OpGroup([op], settings, before.lineage).lineage
        super().__init__(before, op.name, lineage, survey, *result)
        self.ops = (op,)
        self.rule = rule
        self.numbered_by: ObjectNode | None = self if rule is numbers else None
        """The node whose census has a row for each of this one's IDs, in order, if one has."""

    def look_up(self, census: Census, tile: Index, block: NDArray[Any]) -> Found:
        own = census.rows_in(self.survey.tiling.group_of(self.survey.grid.box(tile)))
        return Found(*self.survey.look_up(census, tile, block), census, own.start)

    def _build(self, level: int, tile: tuple[int, ...], builder: StageBuilder) -> Stage:
        source = self.input_stage(builder)
        taken = self.pass_stage(builder)
        work = _PaintWork(self, source, taken, builder.resources)
        return self._stage(work, taken)


class FilterNode(ObjectNode):
    """The node of an op that drops whole objects. Just after a numbering, it needs no pass."""

    def __init__(
        self,
        before: Node,
        op: Op,
        settings: Settings,
        survey: CensusSurvey[Any],
        keeps: Test,
        is_final: Test,
    ) -> None:
        """`keeps` says which objects stay. Where it `is_final`, more voxels would not change it."""
        info = before.info(0)

        def rule(found: Found) -> NDArray[Any]:
            return np.where(keeps(found.census, found.rows), found.runs.values, False)

        super().__init__(before, op, settings, survey, rule, (info.dtype, info.kind))
        self.keeps = keeps
        self.is_final = is_final
        numbered_by = before.numbered_by if isinstance(before, ObjectNode) else None
        # A census of whole objects does not know their parts in each plane.
        if numbered_by and set(numbered_by.survey.tiling.axes) <= set(survey.tiling.axes):
            self.numbered_by = numbered_by

    @property
    def counted_by(self) -> SurveyedNode:
        return self.numbered_by or self

    def pass_stage(self, builder: StageBuilder) -> Stage:
        if self.numbered_by is None:
            return super().pass_stage(builder)
        return self.numbered_by.pass_stage(builder)

    def look_up(self, counted: Census, tile: Index, block: NDArray[Any]) -> Found:
        if self.numbered_by is None:
            return super().look_up(counted, tile, block)
        runs = Runs.of(block)
        own = counted.rows_in(self.numbered_by.survey.tiling.group_of(self.survey.grid.box(tile)))
        rows = runs.values.astype(np.int64) - census.FIRST_ID + own.start
        return Found(runs, rows, counted, own.start)

    def _build(self, level: int, tile: Shape, builder: StageBuilder) -> Stage:
        tiling = self.survey.tiling
        if thin_axis(tiling, tile) is None:
            return super()._build(level, tile, builder)
        # A plane is filtered alone, so that an edit does not paint the census's deep tiles again.
        taken = self.pass_stage(builder)
        tile = tuple(side if axis in tiling.axes else 1 for axis, side in enumerate(tile))
        if self.info(0).kind == "label":
            source = builder.stage(self.inputs[0], 0, tile)
        else:
            source = self._numbering_stage(taken, builder)
        return self._stage(_PlaneWork(self, source, taken, tile, builder.resources), taken)

    def _numbering_stage(self, taken: Stage, builder: StageBuilder) -> Stage:
        """Return the stage that numbers the objects of a mask, whatever is then kept."""
        before = self.inputs[0]
        source = self.input_stage(builder)
        dtype = id_dtype(self.survey.tiling.group_voxels)
        key = device_key(digest(source.key, self.survey.key, "numbers"), builder.resources)
        numbering = _Painting(key, OBJECTS_PREFIX + before.name, numbers, dtype)
        work = _PaintWork(self, source, taken, builder.resources, numbering)
        info = unchecked_replace(self.info(0), dtype=dtype, kind="label")
        own = (work.name, key, objects_lineage(before.lineage), 0, info, work.grid, work)
        return Stage(*own, work.reads, own_passes=(taken,))


class RunwiseWork(DeviceWork):
    """Work that gives each run of its input a value, on any grid and a region at a time."""

    def __init__(
        self,
        key: str,
        name: str,
        source: Stage,
        tile: Shape,
        dtype: np.dtype[Any],
        resources: Resources,
    ) -> None:
        super().__init__(key, name, resources, [Part(False, [RUNS])])
        self.key = key
        self.name = name
        self.dtype = dtype
        self.grid = ChunkGrid(source.grid.shape, tile)
        self.reads = [Input(source, geometry.Halo((0,) * len(tile)))]
        self.block_bytes = math.prod(tile) * 2 * source.dtype.itemsize

    @property
    def cost_key(self) -> tuple[object, ...]:
        return type(self), self.grid.chunks, self.reads[0].stage.dtype, self.dtype

    def max_region(self, *, is_view: bool) -> int:
        return max(_REGION_VOXELS // math.prod(self.grid.chunks), 1)

    def _chunks(self, batch: Batch, session: Session) -> Sequence[Chunk]:
        box = self.grid.span_box(batch.spans[0])
        gathering = self.reads[0].stage.gathering([box], batch.lookup, "edge")
        runs = Runs.of(session.read(gathering).reshape(1, -1, box.shape[-1]))
        return [runs.paint(self._values(runs, box), session.empty(box.shape, self.dtype))]

    @abstractmethod
    def _values(self, runs: Runs, box: Box) -> NDArray[Any]:
        """Return the value of each run of a box."""


class _PlaneWork(RunwiseWork):
    """The work of a filter on labels, or on the numbers of a mask's objects."""

    def __init__(
        self, node: FilterNode, source: Stage, taken: Stage, tile: Shape, resources: Resources
    ) -> None:
        key = digest(node.key_for(source, resources), tile)
        super().__init__(key, node.name, source, tile, node.info(0).dtype, resources)
        self._node = node
        self._is_mask = node.info(0).kind != "label"
        self._summary = pass_work(taken).summary

    def _values(self, runs: Runs, box: Box) -> NDArray[Any]:
        node = self._node
        counted: Census = self._summary.value
        # A region may span time points and channels, each with its own rows.
        corners = np.add(np.unravel_index(runs.starts, box.shape), np.array(box.start)[:, None])
        groups = node.survey.tiling.key_of(corners) // node.survey.tiling.group_voxels
        rows = np.empty(len(runs.starts), np.int64)
        for group in np.unique(groups):
            own = counted.rows_in(group)
            ids = runs.values[groups == group]
            if self._is_mask or node.numbered_by is not None:
                places = ids.astype(np.int64) - census.FIRST_ID
            else:
                places = np.searchsorted(counted.value[own.start : own.stop], ids)
            rows[groups == group] = own.start + places
        is_kept = node.keeps(counted, rows)
        return is_kept if self._is_mask else np.where(is_kept, runs.values, False)


class _Painting(NamedTuple):
    """What a stage paints on the objects of a node's census."""

    key: str
    name: str
    rule: Rule
    dtype: np.dtype[Any]


class _PaintWork(BlockWork):
    def __init__(
        self,
        node: ObjectNode,
        source: Stage,
        taken: Stage,
        resources: Resources,
        painting: _Painting | None = None,
    ) -> None:
        """By default it paints the node's own result."""
        own = (node.key_for(source, resources), node.name, node.rule, node.info(0).dtype)
        key, name, self._rule, self._dtype = painting or own
        reads = [Input(source, geometry.Halo((0,) * len(source.axes)))]
        super().__init__(key, name, node.survey.grid, reads, [RUNS], resources)
        self.is_cheap = source.dtype.itemsize < self._dtype.itemsize
        self._node = node
        self._summary = pass_work(taken).summary

    def _compute(
        self, chunk: Index, blocks: Sequence[NDArray[Any]], session: Session
    ) -> NDArray[Any]:
        (block,) = blocks
        node = self._node
        survey = node.survey
        found = node.look_up(self._summary.value, chunk, survey.tiling.as_3d(block))
        result = found.runs.paint(self._rule(found), session.empty(block.shape, self._dtype))
        if isinstance(survey, PieceSurvey) and survey.finds is Finds.BACKGROUND:
            result |= block != 0
        return result
