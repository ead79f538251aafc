"""Stages that show objects before their census has been taken. Only the screen reads them.

A *row* of consecutive ops on objects becomes two stages. The first runs the ops on a block around
each tile (`blocks.py`), and gives each voxel its object's ID, size and faces. The second applies
the filters at the row's end to those, voxel by voxel, so that an edit of a filter costs only that.
It also *marks* the IDs of objects that are not settled.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import Session
from chunkplan._digest import digest
from chunkplan._graph import geometry
from chunkplan._graph.kernel_op import Gives, KernelOp
from chunkplan._graph.keys import is_built_in
from chunkplan._graph.node import (
    OBJECTS_PREFIX,
    PROVISIONAL_PREFIX,
    Node,
    StageBuilder,
    objects_lineage,
    provisional_lineage,
)
from chunkplan._graph.objects.blocks import (
    ID_BITS,
    MAX_SPLIT_VOXELS,
    Block,
    Objects,
    connectivity_of,
)
from chunkplan._graph.objects.census import Finds, PieceSurvey
from chunkplan._graph.objects.node import (
    FilterNode,
    ObjectNode,
    RunwiseWork,
    SurveyedNode,
    numbers,
    thin_axis,
)
from chunkplan._graph.objects.runs import RUNS, Runs
from chunkplan._graph.objects.splitting import WATERSHED, WatershedNode
from chunkplan._graph.objects.tiling import Tiling, common_voxel_size
from chunkplan._graph.stage import Input, Resources, Stage, ancestry, device_key
from chunkplan._graph.summary import BlockWork
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import grow, whole
from chunkplan._grid.info import unchecked_replace

_MARK = 2**ID_BITS
_SIDE = 256
_SLAB_DEPTH = 16
# The margins of a block in voxels, by the number of axes that objects extend along.
_MARGINS = {0: 0, 1: 256, 2: 96, 3: 64}
# Across a slab each voxel of margin costs a whole plane. Half as many do if planes lie far apart.
_DEPTH_MARGIN = 32
# What splitting takes for each voxel of a block, and of a clump's box.
_PARTS_BYTES_PER_VOXEL = 4
_CLUMP_BYTES_PER_VOXEL = 36
_BYTES_PER_VOXEL = 8
_MAX_HALVINGS = 4
_PACKED = np.dtype(np.int64)


def has_marks(stage: Stage) -> bool:
    """Return whether `is_unknown` applies to a stage's voxels. Most other ops lose the marks."""
    return any(isinstance(each.work, _FilterWork) and each.work.marks for each in stage.upstream)


def is_unknown(ids: NDArray[Any]) -> NDArray[np.bool_]:
    """Return which provisional IDs are of objects that are cut, or whose fate is not known yet."""
    return ids >= (_MARK if ids.dtype.itemsize > 2 else np.iinfo(ids.dtype).max)


def awaiting_census(output: Node, resources: Resources) -> frozenset[str]:
    """Return the lineages of the nodes up to `output` whose own census has not been taken."""
    surveyed = (each for each in output.upstream if isinstance(each, SurveyedNode))
    return frozenset(each.lineage for each in surveyed if not each.summary(resources).is_ready)


def provisional_stage(
    node: Node, level: int, tile: Shape, resources: Resources, *, is_deep: bool, marks: bool = True
) -> Stage:
    """Return a stage that needs no census, or the exact one if all have been taken.

    Unless it `is_deep`, a plane is made from that plane alone, which cuts every object in it.
    """
    if not (awaiting := awaiting_census(node, resources)):
        return node.stage(level, tile, resources)
    builder = _Builder(resources, awaiting, _carrying_marks(node) if marks else (), is_deep)
    return node.stage(level, tile, resources, builder)


def slabs_under(stage: Stage, span: Box) -> tuple[Stage, Box] | None:
    """Return the last stage of slabs that a span is made from, and the span of it."""
    for each, own in ancestry(stage, span):
        if isinstance(each.work, _ObjectsWork) and each.work.is_slab:
            return each, own
    return None


def _carrying_marks(output: Node) -> tuple[str, ...]:
    """Return the lineages of the nodes whose marks would reach `output`, and change no value."""
    readers = Counter(each.lineage for node in output.upstream for each in node.inputs)
    nodes = [output]
    while _keeps_marks(nodes[-1]) and readers[nodes[-1].inputs[0].lineage] == 1:
        nodes.append(nodes[-1].inputs[0])
    return tuple(each.lineage for each in nodes)


def _keeps_marks(node: Node) -> bool:
    if isinstance(node, SurveyedNode):
        return True
    if not node.ops or not all(is_built_in(type(op)) for op in node.ops):
        return False
    takes = node.inputs[0].info(0)
    gives = node.info(0)
    if (takes.kind, takes.dtype) != (gives.kind, gives.dtype) or gives.dtype.kind not in "iu":
        return False
    return gives.kind != "image" and all(
        op.op_gives is Gives.VOXELS if isinstance(op, KernelOp) else op.name == "expand_labels"
        for op in node.ops
    )


class _Row(NamedTuple):
    """Consecutive nodes on objects, which extend along the same axes."""

    head: Sequence[SurveyedNode]
    tail: Sequence[SurveyedNode]
    """The nodes at its end that only drop or number one and the same set of objects."""

    @classmethod
    def ending_in(cls, last: SurveyedNode) -> _Row:
        nodes = [last]
        while isinstance(before := nodes[0].inputs[0], SurveyedNode):
            if _tiling_of(before).axes != _tiling_of(last).axes:
                break
            nodes.insert(0, before)
        at = next(at for at in range(len(nodes) + 1) if _go_by_the_same_objects(nodes[at:]))
        return cls(nodes[:at], nodes[at:])

    @property
    def nodes(self) -> tuple[SurveyedNode, ...]:
        return (*self.head, *self.tail)

    @property
    def connectivity(self) -> int | None:
        """What joins the objects that the head leaves, or None if their IDs do."""
        if self.tail:
            return connectivity_of(self.tail[0])
        return None if self.head[-1].info(0).kind == "label" else connectivity_of(self.head[-1])

    @property
    def needs_whole_objects(self) -> bool:
        """Whether an object that is cut may get another ID or shape, even if it is sure to stay."""
        return any(
            not isinstance(node, FilterNode)
            and not (isinstance(node.survey, PieceSurvey) and node.survey.finds is Finds.STRONG)
            for node in self.nodes
        )


def _tiling_of(node: SurveyedNode) -> Tiling:
    return node.counted_by.survey.tiling


def _go_by_the_same_objects(nodes: Sequence[SurveyedNode]) -> bool:
    return all(
        (isinstance(node, FilterNode) or (isinstance(node, ObjectNode) and node.rule is numbers))
        and connectivity_of(node) in (None, connectivity_of(nodes[0]))
        for node in nodes
    )


class _Builder(StageBuilder):
    """Builds provisional stages for the rows that await a census, or come after one that does."""

    def __init__(
        self, resources: Resources, awaiting: frozenset[str], marked: Sequence[str], is_deep: bool
    ) -> None:
        super().__init__(resources)
        self.variant = (awaiting, marked, is_deep)
        self._awaiting = awaiting
        self._marked = marked
        self._is_deep = is_deep

    def build(self, node: Node, level: int, tile: Shape) -> Stage:
        awaits = any(each.lineage in self._awaiting for each in node.upstream)
        if level or not awaits or not isinstance(node, SurveyedNode):
            return super().build(node, level, tile)
        row = _Row.ending_in(node)
        objects = self._objects_stage(row, tile)
        work = _FilterWork(row, objects, tile, node.lineage in self._marked, self.resources)
        info = unchecked_replace(node.info(0), dtype=work.dtype)
        lineage = provisional_lineage(node.lineage)
        return Stage(work.name, work.key, lineage, 0, info, work.grid, work, work.reads)

    def for_sample(self) -> StageBuilder:
        return _Builder(self.resources, self._awaiting, (), is_deep=False)

    def _objects_stage(self, row: _Row, tile: Shape) -> Stage:
        first = row.nodes[0]
        before = first.inputs[0]
        info = before.info(0)
        thin = thin_axis(_tiling_of(first), tile)
        chunks, margin = _layout(info, _tiling_of(first), tile, thin, is_deep=self._is_deep)
        limit = self.resources.budget_bytes * geometry.TILE_SHARE
        for _ in range(_MAX_HALVINGS):
            if _work_bytes(row, chunks, margin) > limit:
                chunks = tuple(-(-side // 2) for side in chunks)
                margin = tuple(each // 2 for each in margin)
        is_slab = thin is not None and self._is_deep
        # A slab's margin takes a ring of its input's chunks, so those are narrower.
        narrow = tuple(min(side, _SIDE // 2) for side in chunks)
        source = self.stage(before, 0, narrow if is_slab else chunks)
        work = _ObjectsWork(row, source, chunks, margin, self.resources)
        work.is_slab = is_slab
        lineage = objects_lineage((row.head[-1] if row.head else before).lineage)
        info = unchecked_replace(info, dtype=_PACKED, kind="label")
        return Stage(work.name, work.key, lineage, 0, info, work.grid, work, work.reads)


def _layout(
    info: ArrayInfo, tiling: Tiling, tile: Shape, thin: int | None, *, is_deep: bool
) -> tuple[Shape, Shape]:
    """Return the chunk shape and the margin in which to find the objects for a view's tiles."""
    axes = tiling.axes
    sides = dict.fromkeys(axes, _SIDE)
    margins = dict.fromkeys(axes, _MARGINS[len(axes)])
    if thin is not None and not is_deep:
        # A margin would cost a ring of the mask's chunks, and still settle no object.
        sides[thin] = tile[thin]
        margins = {}
    elif len(axes) == 3:
        across = axes[0] if thin is None else thin
        sizes = common_voxel_size(info)[0]
        is_sparse = sizes[across] >= 2 * min(sizes[axis] for axis in axes)
        margins[across] = _DEPTH_MARGIN // (1 + is_sparse)
        sides[across] = 2 * _DEPTH_MARGIN if thin is None else _SLAB_DEPTH
    chunks = tuple(min(sides.get(axis, 1), length) for axis, length in enumerate(info.shape))
    return chunks, tuple(
        min(margins.get(axis, 0), length - chunks[axis]) for axis, length in enumerate(info.shape)
    )


def _work_bytes(row: _Row, chunks: Shape, margin: Shape) -> int:
    voxels = math.prod(map(min, grow(whole(chunks), margin).shape, row.nodes[0].info(0).shape))
    size = voxels * _BYTES_PER_VOXEL
    if any(isinstance(node, WatershedNode) for node in row.head):
        size += voxels * _PARTS_BYTES_PER_VOXEL
        size += min(voxels, MAX_SPLIT_VOXELS) * _CLUMP_BYTES_PER_VOXEL
    return size


class _ObjectsWork(BlockWork):
    """The work that runs a row's head on a block, and gives each voxel its packed object."""

    is_provisional = True
    is_slab = False

    def __init__(
        self, row: _Row, source: Stage, chunks: Shape, margin: Shape, resources: Resources
    ) -> None:
        # It keeps nothing of the tail, since pipelines that differ only there share its jobs.
        self._head = row.head
        self._first = row.nodes[0]
        self._connectivity = row.connectivity
        self._tiling = _tiling_of(self._first)
        self._has_marks = has_marks(source)
        last = row.head[-1] if row.head else self._first.inputs[0]
        variant = (self._tiling.axes, self._connectivity, chunks, margin)
        key = device_key(digest(source.key, last.lineage, "objects", variant), resources)
        splits = any(isinstance(node, WatershedNode) for node in row.head)
        super().__init__(
            key,
            OBJECTS_PREFIX + last.name,
            ChunkGrid(source.grid.shape, chunks),
            [Input(source, geometry.Halo(margin))],
            [RUNS, WATERSHED] if splits and any(margin) else [RUNS],
            resources,
        )
        self.block_bytes = _work_bytes(row, chunks, margin)
        self._cost_key = (tuple(node.name for node in row.head), variant)

    @property
    def cost_key(self) -> tuple[object, ...]:
        return self._cost_key

    def _compute(
        self, chunk: Index, blocks: Sequence[NDArray[Any]], session: Session
    ) -> NDArray[Any]:
        (voxels,) = blocks
        (box,) = self.input_boxes(chunk)
        tile = self.grid.box(chunk)
        block = Block(self.reads[0].stage.info, self._tiling, box, tile)
        block.load(voxels, self._first, is_unknown(voxels) if self._has_marks else None)
        block.apply(self._head)
        return block.paint(self._connectivity, session.empty(tile.shape, _PACKED))


class _FilterWork(RunwiseWork):
    """The work that gives packed objects their values in a row's result."""

    is_provisional = True

    def __init__(
        self, row: _Row, objects: Stage, tile: Shape, marks: bool, resources: Resources
    ) -> None:
        last = row.nodes[-1]
        info = last.info(0)
        self.marks = marks
        self._filters = [node for node in row.tail if isinstance(node, FilterNode)]
        self._marks_cut = row.needs_whole_objects
        self._is_mask = info.kind != "label"
        # A bool has no room for a mark, and a layer shows it as a byte in any case.
        dtype = np.dtype(np.uint8) if marks and info.dtype.kind == "b" else info.dtype
        key = device_key(digest(objects.key, last.lineage, tile, marks), resources)
        super().__init__(key, PROVISIONAL_PREFIX + last.name, objects, tile, dtype, resources)

    def _values(self, runs: Runs, box: Box) -> NDArray[Any]:
        objects = Objects.unpacked(runs.values)
        values = np.ones_like(objects.ids) if self._is_mask else objects.ids
        is_kept = np.ones(len(values), bool)
        is_open = objects.is_doubtful | (objects.is_cut & self._marks_cut)
        for node in self._filters:
            is_left, is_undecided = objects.filtered(node)
            is_kept &= is_left
            is_open |= is_undecided
        if self.marks:
            marked = values | _MARK if self.dtype.itemsize > 2 else np.iinfo(self.dtype).max
            values = np.where(is_open, marked, values)
        return np.where(is_kept, values, 0)
