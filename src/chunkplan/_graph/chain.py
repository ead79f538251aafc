"""Consecutive compiled ops, as one program."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from chunkplan._devices import Array, Borders, Gathering, Session, gpus_have
from chunkplan._graph.kernel_op import KernelOp, Site, stored_as
from chunkplan._graph.step import Step, check_halo
from chunkplan._grid import ArrayInfo, Box, Shape
from chunkplan._kernels.algebra import cast
from chunkplan._kernels.image import Image, combined
from chunkplan._kernels.program import Program, images_behind
from chunkplan._kernels.template import is_view_with, widening


@dataclass(frozen=True, eq=False)
class Link:
    op: KernelOp
    takes: Image
    gives: Image

    @functools.cached_property
    def images(self) -> list[Image]:
        """Those that the op adds."""
        return [each for each in images_behind(self.gives, self.takes) if each is not self.takes]

    @property
    def reads_neighbours(self) -> bool:
        return any(read.axes for image in self.images for read in image.reads)


class Chain(Step):
    def __init__(
        self, ops: Sequence[KernelOp], site: Site, finest_result: ArrayInfo | None, *, fuses: bool
    ) -> None:
        """`finest_result` is the stage's result at level 0; None if this is level 0."""
        changing = next((op for op in ops if op._changes_grid), ops[0])
        self.regrid, self._padding = changing._regrid(site), site.padding
        self.fuses, takes = fuses, site.info.dtype
        self.links: list[Link] = []
        self._peaks: dict[Shape, int] = {}
        source = image = Image(stored_as(site.info.dtype))
        self.is_unchanged = True
        """Whether the ops leave every value as it is."""
        for op in ops:
            result, info = op._applied(image, site)
            link = Link(op, image, result)
            if self.is_unchanged and image is not source and link.reads_neighbours:
                # So far the ops do nothing, with these values, and would cost a dispatch for it.
                # Elsewhere they cost none, and stay, so that their next values compile nothing.
                image = combined(cast, source, image.dtype)
                link = Link(op, image, op._applied(image, site)[0])
            self.is_unchanged = self.is_unchanged and _changes_nothing(link, source)
            self.links.append(link)
            finest = (finest_result or info) if op._changes_grid else site.finest
            image, site = link.gives, Site(info, finest, site.padding)
        self.gives = site.info
        self.can_use_gpu = gpus_have(takes) and gpus_have(self.gives.dtype)
        kept_apart = () if fuses else {link.gives for link in self.links}
        self.program = Program(source, image, self.regrid.factors, kept_apart)
        self.halo = self.program.halo
        check_halo(self.halo, "+".join(op.name for op in ops))

    def work_bytes(self, result: Shape) -> int:
        # Choosing a tiling asks about the same shape several times.
        if result not in self._peaks:
            self._peaks[result] = self.program.peak_bytes(result)
        return self._peaks[result]

    def run(self, blocks: Array | Gathering, boxes: Sequence[Box], session: Session) -> Array:
        if self.regrid.dropped is not None:
            axis = self.regrid.dropped[0] + 1
            blocks = blocks.reshape(blocks.shape[:axis] + blocks.shape[axis + 1 :])
        borders = Borders(boxes, self.gives.shape, self._padding)
        return session.run(self.program, blocks, borders).astype(self.gives.dtype, copy=False)


def _changes_nothing(link: Link, source: Image) -> bool:
    """Whether the op gives the values of `source`, given that it takes them."""
    if link.gives is link.takes:
        return True
    template = link.gives.template
    if (
        template is None
        or link.reads_neighbours
        or [r.image for r in link.gives.reads] != [link.takes]
    ):
        return False
    return is_view_with(widening(template, 0, source.dtype), link.gives.values)
