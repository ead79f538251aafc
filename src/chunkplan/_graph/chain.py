"""Consecutive compiled ops, as one program."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from chunkplan._devices import CPU, Array, Borders, Device, Gathering, Session, gpus_have
from chunkplan._errors import ChunkError
from chunkplan._graph.align import check_same_grid
from chunkplan._graph.detail import Detail
from chunkplan._graph.kernel_op import KernelOp, Site, stored_as
from chunkplan._graph.limits import check_halo
from chunkplan._graph.per_channel import CHANNEL, channel_blocks, given_per_channel
from chunkplan._graph.regrid import Regrid
from chunkplan._graph.step import Other, Step, check_real
from chunkplan._grid import ArrayInfo, Box, Shape
from chunkplan._grid.box import grow_all
from chunkplan._grid.info import channel_count
from chunkplan._kernels.algebra import cast
from chunkplan._kernels.image import Image, combined
from chunkplan._kernels.library.reductions import CountNonzero
from chunkplan._kernels.program import Program, images_behind
from chunkplan._kernels.template import is_view_with, widening

if TYPE_CHECKING:
    from chunkplan._graph.node import Node, Settings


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


class _Guard(NamedTuple):
    """Counts the voxels for which an op must fail."""

    program: Program
    others: int
    """How many of the chain's further inputs it reads."""
    message: str


class Chain(Step):
    def __init__(
        self,
        ops: Sequence[KernelOp],
        site: Site,
        finest_result: ArrayInfo | None,
        settings: Settings,
    ) -> None:
        """`finest_result` is the stage's result at level 0; None if this is level 0."""
        changing = next((op for op in ops if op._changes_grid), ops[0])
        self.regrid, self._padding = changing._regrid(site), site.padding
        self.op, self.fuses, takes = ops[-1], settings.fuses, site.info.dtype
        self.links: list[Link] = []
        self._peaks: dict[Shape, int] = {}
        self._region_bytes: dict[Shape, int] = {}
        source = image = Image(stored_as(site.info.dtype))
        self.is_unchanged = True
        """Whether the ops leave every value as it is."""
        others: dict[Image, tuple[Node, Site]] = {}
        self._guards: list[_Guard] = []
        channel: list[Image] = []
        self._placed: list[tuple[KernelOp, Site, list[Node]]] = []
        for op in ops:
            self._placed.append((op, site, [*settings.others_of(op).values()]))
            if op._inputs:
                own = {_other(op, name, settings, site): site for name in op._inputs}
                images = tuple(Image(stored_as(node.info(0).dtype)) for node in own)
                others.update(zip(images, own.items(), strict=True))
                site = replace(site, others=images)
            result, info = op._applied(image, site)
            if (misfits := op._misfits(image, site)) is not None:
                count = CountNonzero().image(misfits[0])
                program = Program(source, count, self.regrid.factors, (), [*others, *channel])
                self._guards.append(_Guard(program, len(others), misfits[1]))
            if given_per_channel(op) and channel_count(info) > 1:
                channel = [CHANNEL]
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
        dtypes = (takes, self.gives.dtype, *(node.info(0).dtype for node, _ in others.values()))
        self._converts = any(each != stored_as(each) for each in dtypes)
        self.can_use_gpu = all(map(gpus_have, dtypes))
        kept_apart = () if self.fuses else {link.gives for link in self.links}
        self.program = Program(source, image, self.regrid.factors, kept_apart, [*others, *channel])
        if self._guards and source not in images_behind(image):
            # A later op ignores its input, so the blocks have no halo for them.
            self._guards = []
        self.others = [
            Other(node, there, Regrid((1,) * len(margin), margins=(margin, margin)))
            for (node, there), margin in zip(
                others.values(), self.program.margins[1:], strict=False
            )
        ]
        self._programs = [self.program, *(guard.program for guard in self._guards)]
        self.halo = self.program.halo
        check_halo(self.halo, "+".join(op.name for op in ops))

    def detail(self, given: Detail, detail_of: Callable[[Node, Site], Detail]) -> Detail | None:
        for op, site, others in self._placed:
            details = (detail_of(node, site) for node in others)
            result = op._detail(functools.reduce(Detail.shared_with, details, given), site)
            if result is None:
                return None
            given = result
        return given

    def work_bytes(self, result: Shape) -> int:
        # Choosing a tiling asks about the same shape several times.
        if result not in self._peaks:
            self._peaks[result] = self.program.peak_bytes(result)
        return self._peaks[result]

    def region_bytes(self, result: Shape) -> int:
        """Like `work_bytes`, less the result, and given that the CPU goes through it in tiles."""
        program = self.program
        if self._converts:
            return 2 * self.work_bytes(result)
        if result not in self._region_bytes:
            inputs = enumerate(program.dtypes[: program.inputs])
            blocks = sum(math.prod(program.shape_of(i, result)) * t.itemsize for i, t in inputs)
            self._region_bytes[result] = blocks + CPU.work_bytes(program, result)
        return self._region_bytes[result]

    def prepare(self, device: Device) -> None:
        for program in self._programs:
            device.prepare(program)

    def is_ready(self, device: Device) -> bool:
        return all(map(device.is_ready, self._programs))

    def claim_compile_seconds(self, device: Device) -> float:
        return sum(map(device.claim_compile_seconds, self._programs))

    def run(
        self,
        blocks: Array | Gathering,
        boxes: Sequence[Box],
        session: Session,
        others: Sequence[Gathering],
    ) -> Array:
        if self.regrid.dropped is not None:
            axis = self.regrid.dropped[0] + 1
            blocks = blocks.reshape(blocks.shape[:axis] + blocks.shape[axis + 1 :])
        for program, count, message in self._guards:
            around = grow_all(boxes, tuple(map(int.__sub__, self.halo, program.halo)))
            if session.to_host(self._run(program, blocks, around, session, others[:count])).any():
                raise ChunkError(message)
        result = self._run(self.program, blocks, boxes, session, others)
        return result.astype(self.gives.dtype, copy=False)

    def _run(
        self,
        program: Program,
        blocks: Array | Gathering,
        boxes: Sequence[Box],
        session: Session,
        others: Sequence[Gathering],
    ) -> Array:
        if program.inputs > 1 + len(others):
            around = grow_all(boxes, program.margins[program.inputs - 1])
            others = [*others, channel_blocks(around, self.gives, session)]
        borders = Borders(boxes, self.gives.shape, self._padding)
        return session.run(program, blocks, borders, others)


def _other(op: KernelOp, name: str, settings: Settings, site: Site) -> Node:
    node, what = settings.others_of(op)[name], f"{op.name}'s {name}"
    check_same_grid(what, site.finest, node.info(0))
    check_real(node.info(0), what)
    return node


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
