"""The levels that a node's ops do not resolve. Each is made from the one before.

An image is averaged. Masks and labels are sampled, so that thin things keep their share.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from chunkplan._digest import digest
from chunkplan._graph import tiling
from chunkplan._graph.align import Nearest, NearestWork
from chunkplan._graph.chain import Chain
from chunkplan._graph.group import OpGroup
from chunkplan._graph.kernel_op import KernelOp, Site
from chunkplan._graph.op_stage import OpSetup, OpWork
from chunkplan._graph.regrid import Regrid
from chunkplan._graph.stage import Input, Stage
from chunkplan._grid import ArrayInfo, ChunkGrid, Shape
from chunkplan._grid.info import unchecked_replace
from chunkplan._kernels.image import Image
from chunkplan._kernels.library.pooling import pooled_alike

if TYPE_CHECKING:
    from chunkplan._graph.node import Builder, Node, Settings

# Chunks shrink with the level down to this, so that a view fills in while it is being computed.
_MIN_SIDE = 64
# A level that is smaller than the screen has few chunks, each for much of the volume.
_SMALL_LEVEL_SIDE = 512


class _Pool(KernelOp):
    name = "pyramid"
    _changes_grid = _chooses_voxels = True

    factors: Shape

    def _image(self, source: Image, site: Site) -> Image:
        return pooled_alike(source, self.factors, by_mode=False)

    def _regrid(self, site: Site) -> Regrid:
        return Regrid(self.factors)


def pyramid_name(name: str) -> str:
    return f"pyramid:{name}"


def pyramid_lineage(lineage: str) -> str:
    return digest(lineage, "pyramid")


def pyramid_info(finer: ArrayInfo, info: ArrayInfo) -> ArrayInfo:
    """A mean lies in the middle of its box, even where the source's own level is subsampled."""
    if (factors := _averaged_by(finer, info)) is None:
        return info
    return unchecked_replace(info, offset=Regrid(factors).result_info(finer).offset)


def pyramid_stage(
    node: Node, level: int, tile: Shape, builder: Builder, settings: Settings
) -> Stage:
    info = node.result_info(level)
    before = node.result_info(level - 1)
    steps = _steps(before, info)
    factors = _averaged_by(before, info)
    # A sampled plane is made from one plane.
    covered = [
        1 if side == 1 and factors is None else math.ceil(side * step)
        for side, step in zip(tile, steps, strict=True)
    ]
    finer = builder.stage(node, level - 1, tiling.tile_for(before, tuple(covered)))

    true_level = node.true_level(level)
    spans = _steps(node.info(true_level), info)
    least = _MIN_SIDE if max(info.shape) > _SMALL_LEVEL_SIDE else _MIN_SIDE // 2
    chunks = tuple(
        min(side, max(int(2 * side / span), least)) for side, span in zip(tile, spans, strict=True)
    )

    def stage_in(chunks: Shape) -> Stage:
        if factors is None:
            return _sampled(finer, info, steps, chunks)
        return _averaged(finer, info, factors, chunks, builder, settings)

    def needs_bytes(chunks: Shape) -> int:
        block = tuple(math.ceil(side * step) for side, step in zip(chunks, steps, strict=True))
        inputs = finer.grid.most_touched(block) * finer.full_chunk_bytes
        return inputs + 2 * math.prod(block) * info.dtype.itemsize

    # While a chunk is made, every coarser level holds the inputs of one of its own.
    limit = builder.resources.budget_bytes * tiling.TILE_SHARE / (node.num_levels - 1 - true_level)
    stage = stage_in(tiling.shrunk(chunks, needs_bytes, int(limit)))
    stage.work.is_pooled = True
    lineage = pyramid_lineage(node.lineage)
    return replace(stage, name=pyramid_name(node.name), lineage=lineage, level=level)


def _steps(finer: ArrayInfo, info: ArrayInfo) -> tuple[float, ...]:
    """The voxels of `finer` that one of `info` spans."""
    return tuple(
        size / finer_size if length != finer_length else 1.0
        for size, finer_size, length, finer_length in zip(
            info.voxel_size, finer.voxel_size, info.shape, finer.shape, strict=True
        )
    )


def _averaged_by(finer: ArrayInfo, info: ArrayInfo) -> Shape | None:
    """None if it is sampled, as is a level that shrinks by no whole number."""
    factors = tuple(max(round(step), 1) for step in _steps(finer, info))
    fits = all(
        abs(length * factor - finer_length) < factor
        for length, factor, finer_length in zip(info.shape, factors, finer.shape, strict=True)
    )
    is_averaged = info.kind == "image" and info.dtype.kind not in "bc"
    return factors if is_averaged and fits and max(factors) > 1 else None


def _averaged(
    finer: Stage,
    info: ArrayInfo,
    factors: Shape,
    chunks: Shape,
    builder: Builder,
    settings: Settings,
) -> Stage:
    op = _Pool(factors=factors)
    chain = Chain([op], Site(finer.info, finer.info, "edge"), None, settings)
    # The source's levels may round their shapes down.
    chain.gives = info
    group = OpGroup([op], settings, finer.lineage)
    return OpWork(OpSetup(group, [chain], [finer], finer.level, chunks, builder.resources)).stage()


def _sampled(finer: Stage, info: ArrayInfo, steps: tuple[float, ...], chunks: Shape) -> Stage:
    """The stage's offset is where its samples lie, so that the next level does not drift."""
    own = finer.info
    firsts = tuple(
        min(max(math.ceil((wanted - at) / size - 0.5), 0), math.ceil(step) - 1)
        for wanted, at, size, step in zip(
            info.offset, own.offset, own.voxel_size, steps, strict=True
        )
    )
    offset = tuple(
        at + first * size
        for at, first, size in zip(own.offset, firsts, own.voxel_size, strict=True)
    )
    along = tuple(zip(range(len(steps)), steps, own.shape, strict=True))
    # Half a voxel more, since a step that comes from voxel sizes may fall just short.
    mapping = Nearest(info.shape, along, tuple(first + 0.5 for first in firsts))
    grid = ChunkGrid(info.shape, chunks)
    return Stage(
        finer.name,
        digest(finer.key, mapping, chunks),
        finer.lineage,
        finer.level,
        unchecked_replace(info, offset=offset),
        grid,
        NearestWork(finer, grid, mapping),
        [Input(finer, mapping)],
    )
