"""The coarser levels of an op that is pinned to one level. Each is pooled from the one before."""

from __future__ import annotations

from dataclasses import replace

from chunkplan._graph import tiling
from chunkplan._graph.chain import Chain
from chunkplan._graph.group import OpGroup
from chunkplan._graph.kernel_op import KernelOp, Site
from chunkplan._graph.node import Builder, Node, Settings, SourceNode
from chunkplan._graph.op import Op
from chunkplan._graph.op_node import TILE_SHARE, bytes_to_compute
from chunkplan._graph.op_stage import OpSetup, OpWork
from chunkplan._graph.regrid import Regrid
from chunkplan._graph.stage import Stage
from chunkplan._grid import ArrayInfo, Shape
from chunkplan._grid.info import Kind, unchecked_replace
from chunkplan._kernels.image import Image
from chunkplan._kernels.library.pooling import pooled_alike


class _Pool(KernelOp):
    name = "pyramid"
    _changes_grid = _chooses_voxels = True

    factors: Shape

    def _image(self, source: Image, site: Site) -> Image:
        return pooled_alike(source, self.factors, by_mode=site.info.kind != "image")

    def _kind(self, site: Site) -> Kind:
        return site.info.kind

    def _regrid(self, site: Site) -> Regrid:
        return Regrid(self.factors)


class PyramidNode(Node):
    def __init__(self, base: Node, name: str, factors: list[Shape], settings: Settings) -> None:
        super().__init__()
        self._factors, self._settings = factors, replace(settings, padding="edge")
        # The factors of all levels stand for the op, so that they share their statistics.
        self._group = OpGroup([_Pool(factors=sum(factors, ()))], self._settings, base.lineage)
        self.name = self._group.name = f"pyramid:{name}"
        self.lineage, self.inputs, self.num_levels = self._group.lineage, (base,), 1 + len(factors)
        self._infos = [base.info(0)]
        for each in factors:
            finer = self._infos[-1]
            # A plane of a coarse level should ask for no more planes than it is made from.
            sides = zip(finer.axes, finer.chunks, each, strict=True)
            chunks = tuple(-(-side // f) if letter == "z" else side for letter, side, f in sides)
            info = Regrid(each).result_info(finer)
            self._infos.append(unchecked_replace(info, chunks=tuple(map(min, chunks, info.shape))))

    def info(self, level: int) -> ArrayInfo:
        return self._infos[level]

    def root_at(self, level: int) -> tuple[SourceNode, int]:
        return self.inputs[0].root_at(0)

    def build(self, level: int, tile: Shape, builder: Builder) -> Stage:
        if not level:
            return builder.stage(self.inputs[0], 0, tile)
        finer = builder.stage(self, level - 1, self.info(0).chunks)
        site = Site(self.info(level - 1), self.info(0), "edge")
        chain = Chain([_Pool(factors=self._factors[level - 1])], site, None, self._settings)
        chunks = tiling.shrunk(
            self.info(level).chunks,
            lambda each: bytes_to_compute([chain], each, finer),
            # While a chunk is made, every coarser level holds the inputs of one of its own.
            int(builder.resources.budget_bytes * TILE_SHARE / len(self._factors)),
        )
        work = OpWork(OpSetup(self._group, [chain], [finer], level, chunks, builder.resources))
        work.is_pooled = True
        return work.stage()


def with_pyramid(pinned: Node, before: Node, op: Op, settings: Settings) -> Node:
    """Its levels shrink as those of its input do."""
    axes, factors = pinned.info(0).axes, []
    for level in range((op.pinned_level or 0) + 1, before.num_levels):
        finer, coarser = before.info(level - 1), before.info(level)
        sizes = zip(finer.axes, finer.voxel_size, coarser.voxel_size, strict=True)
        ratios = {letter: max(round(b / a), 1) for letter, a, b in sizes if letter in "zyx"}
        if max(ratios.values(), default=1) > 1:
            factors.append(tuple(ratios.get(letter, 1) for letter in axes))
    return PyramidNode(pinned, op.name, factors, settings) if factors else pinned
