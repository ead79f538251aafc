"""The steps of a stage: a chain of compiled ops, or one op that the compiler cannot see inside."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import CPU, Array, Borders, Chunk, Device, Gathering, Session, gpus_have
from chunkplan._digest import digest
from chunkplan._errors import Cancelled, ChunkError, ChunkplanError, InputError, describe
from chunkplan._graph.geometry import Regrid, declared_factors, declared_grid
from chunkplan._graph.kernel_op import (
    CHANNEL,
    KernelOp,
    Site,
    channel_blocks,
    given_per_channel,
    length_ratio,
    stored_as,
)
from chunkplan._graph.limits import check_halo
from chunkplan._graph.op import Detail, Op, Other, Step, check_real
from chunkplan._graph.stage import Batch, Input, Stage, Work
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Shape
from chunkplan._grid.box import grow, grow_all, whole
from chunkplan._grid.info import (
    channel_count,
    unchecked_replace,
    value_range,
    whole_per_axis,
    with_range,
)
from chunkplan._kernels.ir import cast
from chunkplan._kernels.program import (
    Image,
    Program,
    combined,
    images_behind,
    is_view_with,
    widening,
)
from chunkplan._kernels.reductions import CountNonzero

if TYPE_CHECKING:
    from chunkplan._graph.node import Builder, Node, Settings

# --- Put an op's further input on the grid of its first, at every level.

# Files round their metadata. Of a voxel's size, and of a voxel.
_SIZE_TOLERANCE = 1e-4
_OFFSET_TOLERANCE = 0.01
# A level's voxel size may come from its shape, which is rounded.
_SHRINK_TOLERANCE = 1.1


def check_same_grid(what: str, own: ArrayInfo, other: ArrayInfo) -> None:
    """The other may lack a time or channel axis, or have one voxel on it, and is then repeated."""
    shared = [a for a in own.axes if a in "zyx" or _length(other, a) > 1]
    if shared == [a for a in other.axes if a in "zyx" or _length(other, a) > 1] and all(
        _is_same_axis(own, other, letter) for letter in shared
    ):
        return
    raise InputError(
        f"the grids do not match: the input is {grid_text(own)}, but {what} is {grid_text(other)}"
    )


def grid_text(info: ArrayInfo) -> str:
    def numbers(values: Sequence[float]) -> str:
        return f"({', '.join(f'{value:.8g}' for value in values)})"

    units = "".join(f" {unit}" for unit in dict.fromkeys(info.units) if unit)
    return (
        f"{''.join(info.axes)} {info.shape} with voxel_size {numbers(info.voxel_size)}{units} "
        f"and offset {numbers(info.offset)}"
    )


def _length(info: ArrayInfo, letter: str) -> int:
    return info.shape[info.axes.index(letter)] if letter in info.axes else 1


def _is_same_axis(own: ArrayInfo, other: ArrayInfo, letter: str) -> bool:
    a = own.axes.index(letter)
    b = other.axes.index(letter)
    if letter in "tc" or own.shape[a] != other.shape[b]:
        return own.shape[a] == other.shape[b]
    unit = length_ratio(other.units[b], own.units[a])
    size = own.voxel_size[a]
    return (
        math.isclose(other.voxel_size[b] * unit, size, rel_tol=_SIZE_TOLERANCE)
        and abs(other.offset[b] * unit - own.offset[a]) <= _OFFSET_TOLERANCE * size
    )


def shrinks(info: ArrayInfo, finest: ArrayInfo) -> dict[str, float]:
    """How many voxels of level 0 one of this level spans, along each spatial axis."""
    sizes = zip(info.axes, info.voxel_size, finest.voxel_size, strict=True)
    return {letter: size / unit for letter, size, unit in sizes if letter in "zyx"}


def level_for(node: Node, wanted: dict[str, float]) -> int:
    """The coarsest level that has shrunk no more than `wanted`."""
    best = 0
    for level in range(node.num_levels):
        shrunk = shrinks(node.info(level), node.info(0)).items()
        ratios = [own / wanted.get(letter, 1) for letter, own in shrunk]
        if max(ratios, default=1) > _SHRINK_TOLERANCE:
            break
        best = level
        if min(ratios, default=1) * _SHRINK_TOLERANCE >= 1:
            break
    return best


def level_on_grid(node: Node, site: Site) -> tuple[int, dict[str, float] | None]:
    """The level to read for a site, and its voxels per wanted one unless it has that very grid."""
    shrunk = shrinks(site.info, site.finest)
    own = node.info(level := level_for(node, shrunk))
    steps = {a: shrunk[a] / each for a, each in shrinks(own, node.info(0)).items()}
    is_as_fine = max(steps.values(), default=1) <= _SHRINK_TOLERANCE
    is_same = is_as_fine and (own.axes, own.shape) == (site.info.axes, site.info.shape)
    return level, None if is_same else steps


def aligned(other: Other, tile: Shape, builder: Builder) -> Stage:
    """Its own stage if one of its levels has the wanted grid; else the nearest voxels of one."""
    node = other.node
    wanted = other.site.info
    level, steps = level_on_grid(node, other.site)
    if steps is None:
        return builder.stage(node, level, tile)
    own = node.info(level)
    sides = dict(zip(wanted.axes, tile, strict=True))
    own_tile = tuple(map(min, (sides.get(letter, 1) for letter in own.axes), own.shape))
    chunks = tuple(max(1, int(side / max(steps.get(a, 1), 1))) for a, side in sides.items())
    return nearest_stage(builder.stage(node, level, own_tile), wanted, steps, chunks)


def nearest_stage(
    source: Stage, wanted: ArrayInfo, steps: dict[str, float], chunks: Shape
) -> Stage:
    """`steps` are the source's voxels per wanted voxel."""
    own = source.info
    along = tuple(
        (wanted.axes.index(letter) if length > 1 else 0, steps.get(letter, 1.0), length)
        for letter, length in zip(own.axes, own.shape, strict=True)
    )
    grid = ChunkGrid(wanted.shape, chunks)
    mapping = Nearest(wanted.shape, along, tuple(step / 2 for _, step, _ in along))
    return Stage(
        "aligned",
        digest(source.key, wanted.axes, wanted.shape, along, chunks),
        digest(source.lineage, "aligned"),
        source.level,
        unchecked_replace(wanted, dtype=own.dtype, kind=own.kind),
        grid,
        NearestWork(source, grid, mapping),
        [Input(source, mapping)],
    )


class Nearest(NamedTuple):
    shape: Shape
    """Of the result."""
    along: tuple[tuple[int, float, int], ...]
    """For each axis of the input: the result's, the voxels per voxel of that, and the length."""
    firsts: tuple[float, ...]
    """For each axis of the input, where the result's first voxel lies from its corner."""

    def input_box(self, box: Box) -> Box:
        last = [min(stop, n) - 1 for stop, n in zip(box.stop, self.shape, strict=True)]
        picks = self.picks(list(zip(box.start, last, strict=True)))
        return Box([int(each[0]) for each in picks], [int(each[1]) + 1 for each in picks])

    def picks(self, positions: Sequence[Any]) -> list[NDArray[Any]]:
        """The input's voxels along each of its axes, for positions on each of the result's."""
        return [
            np.minimum(np.asarray(positions[axis]) * step + first, n - 1).astype(int)
            for (axis, step, n), first in zip(self.along, self.firsts, strict=True)
        ]


class NearestWork(Work):
    def __init__(self, source: Stage, grid: ChunkGrid, mapping: Nearest) -> None:
        self._source = source
        self._grid = grid
        self._mapping = mapping
        extent = (min(math.ceil(grid.chunks[a] * step) + 1, n) for a, step, n in mapping.along)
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


# --- Consecutive compiled ops, as one program.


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
        changing = next((op for op in ops if op.op_changes_grid), ops[0])
        self.regrid = changing.op_regrid(site)
        self._padding = site.padding
        self.op = ops[-1]
        self.fuses = settings.fuses
        takes = site.info.dtype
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
            if op.op_inputs:
                own = {_other(op, name, settings, site): site for name in op.op_inputs}
                images = tuple(Image(stored_as(node.info(0).dtype)) for node in own)
                others.update(zip(images, own.items(), strict=True))
                site = replace(site, others=images)
            result, info = op.op_applied(image, site)
            if (misfits := op.op_misfits(image, site)) is not None:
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
                link = Link(op, image, op.op_applied(image, site)[0])
            self.is_unchanged = self.is_unchanged and _changes_nothing(link, source)
            self.links.append(link)
            finest = (finest_result or info) if op.op_changes_grid else site.finest
            image = link.gives
            site = Site(info, finest, site.padding)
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
            result = op.op_detail(functools.reduce(Detail.shared_with, details, given), site)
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
    node = settings.others_of(op)[name]
    what = f"{op.name}'s {name}"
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


# --- An op that the compiler cannot see inside: run it on a batch, and hold it to its contract.


class OpaqueStep(Step):
    is_opaque = True

    def __init__(self, op: Op, site: Site, others: Mapping[str, Node]) -> None:
        info = site.info
        finest = site.finest
        self.op, halo, gives = _placed(op, info, site)
        check_halo(halo, op.name)
        factors = {}
        if (gives.shape, gives.axes) != (info.shape, info.axes):
            at_finest = gives if info is finest else _placed(op, finest, site)[2]
            factors = declared_factors(op.name, (finest, at_finest), (info, gives))
        gives = with_range(gives, value_range(info).after_any_code)
        regrid, self.gives = declared_grid(info, gives, factors, mixes_channels=op.mixes_channels)
        self._context = regrid.with_margins(halo, halo)
        """The block that a box of the result is made from."""
        if regrid.changes_grid:
            self.regrid = self._context
            self.halo = (0,) * len(gives.axes)
        else:
            self.regrid = regrid
            self.halo = halo
        self._names = [name for name in op.op_inputs if name in others]
        for name in self._names:
            check_same_grid(f"{op.name}'s {name}", finest, others[name].info(0))
        self.others = [Other(others[name], site, self._context) for name in self._names]
        self._takes = [info.dtype, *(each.node.info(0).dtype for each in self.others)]
        self.can_use_gpu = op.device == "any" and all(map(gpus_have, (*self._takes, gives.dtype)))
        self._spare = _spare(regrid, halo)
        self.usual_chunks = self.op.op_usual_block(self.gives)

    def work_bytes(self, result: Shape) -> int:
        """Room for the blocks, the result and one temporary."""
        taken = self._context.input_box(whole(result)).size
        given = grow(whole(result), self._spare or (0,) * len(result)).size
        return taken * sum(t.itemsize for t in self._takes) + 2 * given * self.gives.dtype.itemsize

    def run(
        self,
        blocks: Array | Gathering,
        boxes: Sequence[Box],
        session: Session,
        others: Sequence[Gathering],
    ) -> Array:
        if self.regrid is self._context:
            places = list(map(self._context.input_box, boxes))
        else:
            places = list(grow_all(boxes, self.halo))
        blocks = session.take(blocks)
        named = dict.fromkeys(self.op.op_inputs)
        named.update(zip(self._names, map(session.take, others), strict=True))
        try:
            result = self.op.apply_batch(blocks, places, **named)
            if isinstance(result, list | tuple):
                result = session.device.xp.stack([session.take(each) for each in result])
            result = session.take(result)
        except Cancelled:
            raise
        except InputError as error:
            raise ChunkError(f"{self.op.name}: {error}") from error
        except Exception as error:
            raise ChunkError(f"{self.op.name} raised {describe(error)}") from error
        return self._as_declared(self._without_halo(result, blocks.shape, boxes[0].shape))

    def _without_halo(self, result: Array, given: Shape, inner: Shape) -> Array:
        if result.shape == (count := given[0], *inner):
            return result
        spare = self._spare or (0,) * len(inner)
        shape = grow(whole(inner), spare).shape
        if result.shape == (count, *shape):
            crop = (slice(halo, halo + side) for halo, side in zip(spare, inner, strict=True))
            return result[(slice(None), *crop)]
        if result.shape[:1] != (count,):
            raise ChunkError(
                f"{self.op.name} returned shape {result.shape} for a batch of shape {given}"
            )
        allowed = f"{shape} or, less the halo, {inner}" if inner != shape else f"{shape}"
        raise ChunkError(
            f"{self.op.name} returned shape {result.shape[1:]} for a block; expected {allowed}"
        )

    def _as_declared(self, result: Array) -> Array:
        declared: np.dtype[Any] = self.gives.dtype
        if result.dtype == declared:
            return result
        if result.dtype.kind in "biuf" or result.dtype.kind == declared.kind:
            with np.errstate(invalid="ignore"):
                cast = result.astype(declared)
            # Rounding to a narrower float is expected; truncating or wrapping is not.
            if declared.kind in "fc" or bool((cast == result).all()):
                return cast
        raise ChunkError(
            f"{self.op.name} returned {result.dtype} values that {declared} cannot hold; "
            f"declare the result's dtype {self.op.op_declares_dtype}"
        )


def _placed(op: Op, info: ArrayInfo, site: Site) -> tuple[Op, Shape, ArrayInfo]:
    """The op at the level that `info` describes, its halo and its result."""
    try:
        op = op.op_at_level(info, site.finest, site.padding)
        halo = whole_per_axis(op.halo, info.axes, 0, f"{op.name}'s halo")
    except ChunkplanError:
        raise
    except Exception as error:
        raise InputError(f"{op.name} cannot take this input: {describe(error)}") from error
    try:
        gives = op.output_info(info)
    except Exception as error:
        which = "" if info.shape == site.finest.shape else f" at its level of {info.shape}"
        raise InputError(f"{op.name} cannot take this input{which}: {describe(error)}") from error
    if not isinstance(gives, ArrayInfo):
        raise InputError(f"{op.name}'s output_info returned {gives!r}, not an ArrayInfo")
    return op, halo, gives


def _spare(regrid: Regrid, halo: Shape) -> Shape | None:
    """The halo in voxels of the result, if it is a whole number of them."""
    halos = dict(zip(regrid.result_axes, halo, strict=True))
    parts = [divmod(halos.get(axis, 0), factor) for axis, factor in enumerate(regrid.factors)]
    return None if any(rest for _, rest in parts) else tuple(spare for spare, _ in parts)
