"""The node of an op on objects: a pass takes a census, and each tile is then painted from that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import Session
from chunkplan._digest import digest
from chunkplan._graph import geometry
from chunkplan._graph.node import Node, Settings, StageBuilder
from chunkplan._graph.objects import census
from chunkplan._graph.objects.census import Census, CensusSurvey, Finds, PieceSurvey
from chunkplan._graph.objects.runs import RUNS, Integers, Runs
from chunkplan._graph.op import Op
from chunkplan._graph.op_stage import OpGroup
from chunkplan._graph.resample import ComputedNode
from chunkplan._graph.stage import Input, Resources, Stage, device_key
from chunkplan._graph.summary import BlockWork, pass_stage, pass_work
from chunkplan._grid import ArrayInfo, Index, Kind
from chunkplan._grid.info import stored_range, unchecked_replace


class Found(NamedTuple):
    """A tile's runs, with the object that each is in."""

    runs: Runs
    rows: Integers
    census: Census
    first_row: int
    """The first row of the tile's time point and channel."""


Rule: TypeAlias = Callable[[Found], NDArray[Any]]
"""A function that gives the value of each run in the result."""


def numbers(found: Found) -> Integers:
    """The rule that numbers the objects."""
    return found.rows - found.first_row + census.FIRST_ID


def id_dtype(max_objects: int) -> np.dtype[Any]:
    """Return the dtype that holds the IDs, which must be known before the objects are counted."""
    return np.dtype(np.uint32 if census.FIRST_ID + max_objects <= 2**32 else np.uint64)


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

    def info(self, level: int) -> ArrayInfo:
        info = self.inputs[0].info(level)
        chunks = tuple(map(min, self.survey.grid.chunks, info.shape))
        return unchecked_replace(info, chunks=chunks, **self._changes)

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

    def _stage(self, work: BlockWork, taken: Stage) -> Stage:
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
        keeps: Callable[[Census, Integers], NDArray[Any]],
    ) -> None:
        """`keeps` says which of some rows stay."""
        info = before.info(0)

        def rule(found: Found) -> NDArray[Any]:
            return np.where(keeps(found.census, found.rows), found.runs.values, False)

        super().__init__(before, op, settings, survey, rule, (info.dtype, info.kind))
        self.keeps = keeps
        self.numbered_by = before.numbered_by if isinstance(before, ObjectNode) else None

    def pass_stage(self, builder: StageBuilder) -> Stage:
        if self.numbered_by is None:
            return super().pass_stage(builder)
        return self.numbered_by.pass_stage(builder)

    def look_up(self, counted: Census, tile: Index, block: NDArray[Any]) -> Found:
        if self.numbered_by is None:
            return super().look_up(counted, tile, block)
        runs = Runs.of(block)
        own = counted.rows_in(self.survey.tiling.group_of(self.survey.grid.box(tile)))
        rows = runs.values.astype(np.int64) - census.FIRST_ID + own.start
        return Found(runs, rows, counted, own.start)


class _PaintWork(BlockWork):
    def __init__(self, node: ObjectNode, source: Stage, taken: Stage, resources: Resources) -> None:
        reads = [Input(source, geometry.Halo((0,) * len(source.axes)))]
        key = node.key_for(source, resources)
        super().__init__(key, node.name, node.survey.grid, reads, [RUNS], resources)
        self._node = node
        self._summary = pass_work(taken).summary
        self._dtype = node.info(0).dtype

    def _compute(
        self, chunk: Index, blocks: Sequence[NDArray[Any]], session: Session
    ) -> NDArray[Any]:
        (block,) = blocks
        node = self._node
        survey = node.survey
        found = node.look_up(self._summary.value, chunk, survey.tiling.as_3d(block))
        result = found.runs.paint(node.rule(found), session.empty(block.shape, self._dtype))
        if isinstance(survey, PieceSurvey) and survey.finds is Finds.BACKGROUND:
            result |= block != 0
        return result
