"""Stages that put a node's result on another grid.

A level that a node's ops do not resolve is pooled from the level before: an image is averaged, and
masks and labels are sampled, so that thin things keep their share. A further input whose pyramid
has no level with the wanted grid is aligned, by taking the nearest voxels of a finer one.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import Chunk
from chunkplan._digest import digest
from chunkplan._graph import geometry
from chunkplan._graph.geometry import Regrid
from chunkplan._graph.kernel_op import Gives, KernelOp
from chunkplan._graph.node import Node, Settings, StageBuilder, pooled_lineage
from chunkplan._graph.op import Site
from chunkplan._graph.op_stage import OpGroup, OpSetup, OpWork
from chunkplan._graph.stage import POOLED_PREFIX, Batch, Input, Resources, Stage, Work
from chunkplan._graph.steps import CompiledStep, Other, level_on_grid
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Shape
from chunkplan._grid.info import unchecked_replace
from chunkplan._kernels.filters import pooled_alike
from chunkplan._kernels.program import Image

# Chunks shrink with the level down to this, so that a view fills in while it is being computed.
_MIN_SIDE = 64
# A level that is smaller than the screen has few chunks, each for much of the volume.
_SMALL_LEVEL_SIDE = 512
_POOL_SETTINGS = Settings(None, "edge", fuses=True)


class ComputedNode(Node):
    """A node of ops. It runs them on the levels that they resolve, and pools the others."""

    def result_info(self, level: int) -> ArrayInfo:
        info = self.info(level)
        if self.detail(level) is not None:
            return info
        finer = self.result_info(level - 1)
        if (factors := _averaged_by(finer, info)) is None:
            return info
        # A mean lies in the middle of its box, even where the source's own level is subsampled.
        return unchecked_replace(info, offset=Regrid(factors).result_info(finer).offset)

    def build(self, level: int, tile: Shape, builder: StageBuilder) -> Stage:
        if self.detail(level) is None:
            return _pooled_stage(self, level, tile, builder)
        return self._build(level, tile, builder)

    @abstractmethod
    def _build(self, level: int, tile: Shape, builder: StageBuilder) -> Stage:
        """Make the stage that runs the ops, at a level that they resolve."""


def _pooled_stage(node: Node, level: int, tile: Shape, builder: StageBuilder) -> Stage:
    info = node.result_info(level)
    before = node.result_info(level - 1)
    ratios = _ratios(before, info)
    factors = _averaged_by(before, info)
    # A sampled plane is made from one plane.
    covered = [
        1 if side == 1 and factors is None else math.ceil(side * ratio)
        for side, ratio in zip(tile, ratios, strict=True)
    ]
    finer = builder.stage(node, level - 1, geometry.tile_for(before, tuple(covered)))

    true_level = node.true_level(level)
    spans = _ratios(node.info(true_level), info)
    min_side = _MIN_SIDE if max(info.shape) > _SMALL_LEVEL_SIDE else _MIN_SIDE // 2
    chunks = tuple(
        min(side, max(int(2 * side / span), min_side))
        for side, span in zip(tile, spans, strict=True)
    )

    def needs_bytes(chunks: Shape) -> int:
        block = tuple(math.ceil(side * ratio) for side, ratio in zip(chunks, ratios, strict=True))
        inputs = finer.grid.max_touched(block) * finer.full_chunk_bytes
        return inputs + 2 * math.prod(block) * info.dtype.itemsize

    # While a chunk is made, every coarser level holds the inputs of one of its own.
    pooled_levels = node.num_levels - 1 - true_level
    limit = builder.resources.budget_bytes * geometry.TILE_SHARE / pooled_levels
    chunks = geometry.shrunk(chunks, needs_bytes, int(limit))
    if factors is None:
        stage = _sampled(finer, info, ratios, chunks)
    else:
        stage = _averaged(finer, info, factors, chunks, builder.resources)
    stage.work.is_pooled = True
    lineage = pooled_lineage(node.lineage)
    return replace(stage, name=POOLED_PREFIX + node.name, lineage=lineage, level=level)


def _ratios(finer: ArrayInfo, info: ArrayInfo) -> tuple[float, ...]:
    """Return how many voxels of `finer` one of `info` spans, on each axis."""
    return tuple(
        size / finer_size if length != finer_length else 1.0
        for size, finer_size, length, finer_length in zip(
            info.voxel_size, finer.voxel_size, info.shape, finer.shape, strict=True
        )
    )


def _averaged_by(finer: ArrayInfo, info: ArrayInfo) -> Shape | None:
    """Return the sides of the boxes that are averaged, or None if the level is sampled."""
    factors = tuple(max(round(ratio), 1) for ratio in _ratios(finer, info))
    fits = all(
        abs(length * factor - finer_length) < factor
        for length, factor, finer_length in zip(info.shape, factors, finer.shape, strict=True)
    )
    is_averaged = info.kind == "image" and info.dtype.kind not in "bc"
    return factors if is_averaged and fits and max(factors) > 1 else None


def _averaged(
    finer: Stage, info: ArrayInfo, factors: Shape, chunks: Shape, resources: Resources
) -> Stage:
    op = _Pool(factors=factors)
    chain = CompiledStep([op], Site(finer.info, finer.info, "edge"), None, _POOL_SETTINGS)
    # The source's levels may round their shapes down.
    chain.gives = info
    group = OpGroup([op], _POOL_SETTINGS, finer.lineage)
    return OpWork(OpSetup(group, [chain], [finer], finer.level, chunks, resources)).stage()


class _Pool(KernelOp):
    """The op that averages boxes, and keeps the dtype."""

    name = "pyramid"
    op_changes_grid = True
    op_gives = Gives.VOXELS

    factors: Shape

    def op_image(self, source: Image, site: Site) -> Image:
        return pooled_alike(source, self.factors, by_mode=False)

    def op_regrid(self, site: Site) -> Regrid:
        return Regrid(self.factors)


def _sampled(finer: Stage, info: ArrayInfo, ratios: tuple[float, ...], chunks: Shape) -> Stage:
    own = finer.info
    firsts = tuple(
        min(max(math.ceil((wanted - at) / size - 0.5), 0), math.ceil(ratio) - 1)
        for wanted, at, size, ratio in zip(
            info.offset, own.offset, own.voxel_size, ratios, strict=True
        )
    )
    # The stage's offset is where its samples lie, so that the next level does not drift.
    offset = tuple(
        at + first * size
        for at, first, size in zip(own.offset, firsts, own.voxel_size, strict=True)
    )
    along = tuple(zip(range(len(ratios)), ratios, own.shape, strict=True))
    # Half a voxel more, since a ratio that comes from voxel sizes may fall just short.
    mapping = _Nearest(info.shape, along, tuple(first + 0.5 for first in firsts))
    info = unchecked_replace(info, offset=offset, dtype=own.dtype)
    return _nearest_stage(finer, info, mapping, chunks)


def aligned(other: Other, tile: Shape, builder: StageBuilder) -> Stage:
    """Return a further input's stage on the grid of the op's first input."""
    node = other.node
    wanted = other.site.info
    level, ratios = level_on_grid(node, other.site)
    if ratios is None:
        return builder.stage(node, level, tile)
    own = node.info(level)
    sides = dict(zip(wanted.axes, tile, strict=True))
    own_tile = tuple(map(min, (sides.get(letter, 1) for letter in own.axes), own.shape))
    chunks = tuple(max(1, int(side / max(ratios.get(a, 1), 1))) for a, side in sides.items())
    return aligned_stage(builder.stage(node, level, own_tile), wanted, ratios, chunks)


def aligned_stage(
    source: Stage, wanted: ArrayInfo, ratios: dict[str, float], chunks: Shape
) -> Stage:
    """Resample a stage on the `wanted` grid. `ratios` are its voxels per wanted voxel."""
    own = source.info
    along = tuple(
        (wanted.axes.index(letter) if length > 1 else 0, ratios.get(letter, 1.0), length)
        for letter, length in zip(own.axes, own.shape, strict=True)
    )
    mapping = _Nearest(wanted.shape, along, tuple(ratio / 2 for _, ratio, _ in along))
    info = unchecked_replace(wanted, dtype=own.dtype, kind=own.kind)
    return _nearest_stage(source, info, mapping, chunks)


def _nearest_stage(source: Stage, info: ArrayInfo, mapping: _Nearest, chunks: Shape) -> Stage:
    grid = ChunkGrid(info.shape, chunks)
    key = digest(source.key, info.axes, mapping, chunks)
    lineage = digest(source.lineage, "aligned")
    work = _NearestWork(source, grid, mapping)
    return Stage("aligned", key, lineage, source.level, info, grid, work, [Input(source, mapping)])


class _Nearest(NamedTuple):
    """The mapping that takes the nearest voxel of the input for each voxel of the result."""

    shape: Shape
    """The result's shape."""
    along: tuple[tuple[int, float, int], ...]
    """For each axis of the input: the result's, the voxels per voxel of that, and the length."""
    firsts: tuple[float, ...]
    """For each axis of the input, where the result's first voxel lies from its corner."""

    def input_box(self, box: Box) -> Box:
        last = [min(stop, n) - 1 for stop, n in zip(box.stop, self.shape, strict=True)]
        picks = self.picks(list(zip(box.start, last, strict=True)))
        return Box([int(each[0]) for each in picks], [int(each[1]) + 1 for each in picks])

    def picks(self, positions: Sequence[Any]) -> list[NDArray[Any]]:
        """Return the input's voxels along each of its axes, for positions on the result's axes."""
        return [
            np.minimum(np.asarray(positions[axis]) * ratio + first, n - 1).astype(int)
            for (axis, ratio, n), first in zip(self.along, self.firsts, strict=True)
        ]


class _NearestWork(Work):
    def __init__(self, source: Stage, grid: ChunkGrid, mapping: _Nearest) -> None:
        self._source = source
        self._grid = grid
        self._mapping = mapping
        extent = (min(math.ceil(grid.chunks[a] * ratio) + 1, n) for a, ratio, n in mapping.along)
        self.block_bytes = 2 * math.prod(extent) * source.dtype.itemsize

    def run(self, batch: Batch) -> list[Chunk]:
        box = self._grid.span_box(batch.spans[0])
        along = self._mapping.along
        read = self._mapping.input_box(box)
        block = self._source.gathering([read], batch.lookup, "edge").on_host()[0]
        picks = self._mapping.picks(list(map(np.arange, box.start, box.stop)))
        picks = [each if n > 1 else each[:1] for each, (_, _, n) in zip(picks, along, strict=True)]
        for axis, each in enumerate(picks):
            block = block.take(each - each[0], axis)
        sides = {axis: len(each) for (axis, _, n), each in zip(along, picks, strict=True) if n > 1}
        block = block.reshape([sides.get(axis, 1) for axis in range(len(box.shape))])
        return [np.broadcast_to(block, box.shape).copy()]
