"""The steps of a stage: a chain of compiled ops, or one op that the compiler cannot see inside.

A step says what a block needs (its halo, further inputs and memory), and runs a batch of blocks.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from chunkplan._devices import CPU, Array, Borders, Device, Session, gpus_have
from chunkplan._errors import Cancelled, ChunkError, ChunkplanError, InputError, describe
from chunkplan._graph.geometry import Regrid, check_halo, declared_factors, declared_grid
from chunkplan._graph.kernel_op import (
    CHANNEL,
    KernelOp,
    channel_blocks,
    differs_by_channel,
    is_compiled,
    left_to_data,
    stored_as,
)
from chunkplan._graph.node import Node, Settings
from chunkplan._graph.op import Detail, Op, Site, check_real, detail_after
from chunkplan._graph.sample import Finding
from chunkplan._graph.stage import Part, Stage
from chunkplan._grid import ArrayInfo, Box, Shape
from chunkplan._grid.box import grow, grow_all, whole
from chunkplan._grid.info import (
    channel_count,
    length_ratio,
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

# Files round their metadata, so sizes and offsets may differ by these shares of a voxel.
_SIZE_TOLERANCE = 1e-4
_OFFSET_TOLERANCE = 0.01
# A level's voxel size may come from its shape, which is rounded.
_SHRINK_TOLERANCE = 1.1


class Other(NamedTuple):
    """A further input of a step."""

    node: Node
    site: Site
    """The site of the op that reads it, whose `info` is the grid that it is wanted on."""
    regrid: Regrid
    """The mapping from a box of the step's result."""


class Step(Part, ABC):
    """The part of a stage that is one opaque op, or a chain of compiled ones, at one level."""

    op: Op
    """The last op, with the settings that it has at this site."""
    halo: Shape
    """The context that a block needs on each side, in voxels of the result."""
    regrid: Regrid
    """The mapping to the first input. Only a stage's first step may change the grid."""
    gives: ArrayInfo
    others: Sequence[Other] = ()
    usual_chunks: Shape | None = None
    """The stage's chunk shape, unless the op's `block` or the pipeline says otherwise."""
    is_opaque = False
    """Whether it runs code that is not ours."""
    passes: Sequence[Stage] = ()
    """The passes that must finish before it runs."""

    def with_findings(self, findings: Iterator[Finding]) -> Step:
        """Return the step for one engine. It takes a finding for each op that needs one."""
        return self

    @abstractmethod
    def work_bytes(self, result: Shape) -> int:
        """Return the memory that one block with this result needs, its inputs included."""

    @abstractmethod
    def run(
        self, blocks: Array, boxes: Sequence[Box], session: Session, others: Sequence[Array]
    ) -> Array:
        """Return the result for each of `boxes`.

        `blocks` and `others` have the halo and are padded. Each is an array or a `Gathering`.
        """

    def detail(self, given: Detail) -> Detail | None:
        """Return the detail of the result, or None if the step needs a finer level."""
        others = (_detail_of(each.node, each.site) for each in self.others)
        # With no halo, an op that has no seams can look only at the voxel that it writes.
        margins = self.regrid.margins or ()
        looks_around = np.any(self.halo) or np.any(margins) or np.any(self.op.overlap)
        return detail_after(
            functools.reduce(Detail.shared_with, others, given),
            is_pointwise=not looks_around and max(self.regrid.factors) == 1,
            is_linear=False,
            any_level=self.op.any_level,
        )


class MakesStep:
    """A mixin for a built-in op that has a kind of `Step` of its own."""

    def op_step(self, site: Site, others: Mapping[str, Node]) -> Step | None:
        """Return the op's step, or None if it is compiled or opaque here like any other op.

        A `KernelOp` may have a step only for labels.
        """
        raise NotImplementedError


def steps_for(
    ops: Sequence[Op], site: Site, finest_result: ArrayInfo | None, settings: Settings
) -> list[Step]:
    """Turn a stage's ops into steps. `finest_result` is its result at level 0, or None there."""
    steps: list[Step] = []
    while ops:
        op = ops[0]
        others = settings.others_of(op)
        step = op.op_step(site, others) if isinstance(op, MakesStep) else None
        chained = [] if step else _chainable(ops, site)
        if chained:
            make = _SampledStep if any(map(left_to_data, chained)) else CompiledStep
            step = make(chained, site, finest_result, settings)
        step = step or _OpaqueStep(op, site, others)
        steps.append(step)
        site = Site(step.gives, finest_result or step.gives, site.padding)
        ops = ops[len(chained) or 1 :]
    return steps


def _chainable(ops: Sequence[Op], site: Site) -> list[KernelOp]:
    """Return the first ops, as far as they compile into one program."""
    # No kernel makes labels of an image, so only labels can lead to an op's own step.
    has_labels = site.info.kind == "label"
    chained: list[KernelOp] = []
    for op in ops:
        if not is_compiled(op) or (chained and has_labels and isinstance(op, MakesStep)):
            break
        chained.append(op)
    return chained


def total_halo(steps: Sequence[Step]) -> Shape:
    """Return the halo that a stage's steps need together."""
    return tuple(map(sum, zip(*(step.halo for step in steps), strict=True)))


def block_work_bytes(steps: Sequence[Step], chunks: Shape) -> int:
    """Return the memory that one block needs on its way through the steps."""
    peak = 0
    for step in reversed(steps):
        peak = max(peak, step.work_bytes(chunks))
        chunks = grow(whole(chunks), step.halo).shape
    return peak


class CompiledStep(Step):
    """A step that runs a chain of consecutive compiled ops as one program."""

    def __init__(
        self,
        ops: Sequence[KernelOp],
        site: Site,
        finest_result: ArrayInfo | None,
        settings: Settings,
        numbers: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """`finest_result` is the stage's result at level 0; None if this is level 0.

        `numbers` has, for each op, what was found for the fields that it leaves to the data.
        """
        changing = next((op for op in ops if op.op_changes_grid), ops[0])
        self.regrid = changing.op_regrid(site)
        self.op = ops[-1]
        self.fuses = settings.fuses
        self.links: list[Link] = []
        self.is_unchanged = True
        """Whether the ops leave every value as it is."""
        self._padding = site.padding
        self._source = Image(stored_as(site.info.dtype))
        self._further: dict[Image, tuple[Node, Site]] = {}
        self._channel: list[Image] = []
        """It holds `CHANNEL` once an op has a number for each channel."""
        self._guards: list[_Guard] = []
        self._peaks: dict[Shape, int] = {}
        self._region_bytes: dict[Shape, int] = {}

        takes = site.info.dtype
        for op, found in itertools.zip_longest(ops, numbers):
            info = self._link(op, site, settings.others_of(op), found)
            finest = (finest_result or info) if op.op_changes_grid else site.finest
            site = Site(info, finest, site.padding)
        self.gives = site.info

        result = self.links[-1].gives
        self.program = self._program(result, () if self.fuses else {e.gives for e in self.links})
        self.halo = self.program.halo
        check_halo(self.halo, "+".join(op.name for op in ops))
        if self._guards and self._source not in images_behind(result):
            # A later op ignores its input, so the blocks have no halo for the guards.
            self._guards = []
        self.routines = [_Compiled(self.program), *(_Compiled(e.program) for e in self._guards)]
        further = self._further.values()
        self.others = [
            Other(node, there, Regrid((1,) * len(margin), margins=(margin, margin)))
            for (node, there), margin in zip(further, self.program.margins[1:], strict=False)
        ]
        dtypes = (takes, self.gives.dtype, *(node.info(0).dtype for node, _ in further))
        self._converts = any(each != stored_as(each) for each in dtypes)
        self.can_use_gpu = all(map(gpus_have, dtypes))

    def _link(
        self,
        op: KernelOp,
        site: Site,
        others: Mapping[str, Node],
        numbers: Mapping[str, Any] | None,
    ) -> ArrayInfo:
        """Trace one more op, and describe its result."""
        source = self._source
        takes = self.links[-1].gives if self.links else source
        if op.op_inputs:
            site = self._with_further_inputs(op, site, others)
        gives, info = op.op_applied(takes, site, numbers)
        if (misfits := op.op_misfits(takes, site)) is not None:
            mask, message = misfits
            program = self._program(CountNonzero().image(mask))
            self._guards.append(_Guard(program, len(self._further), message))
        if differs_by_channel(op) and channel_count(info) > 1:
            self._channel = [CHANNEL]
        link = Link(op, site, others, takes, gives)
        if self.is_unchanged and takes is not source and link.reads_neighbours:
            # So far the ops do nothing, with these values, and would cost a dispatch for it.
            # Elsewhere they cost none, and stay, so that their next values compile nothing.
            takes = combined(cast, source, takes.dtype)
            link = Link(op, site, others, takes, op.op_applied(takes, site, numbers)[0])
        self.is_unchanged = self.is_unchanged and _changes_nothing(link, source)
        self.links.append(link)
        return info

    def _with_further_inputs(self, op: KernelOp, site: Site, others: Mapping[str, Node]) -> Site:
        """Make the op's further inputs those of the program too, and return a site with them."""
        images = []
        infos = []
        for name in op.op_inputs:
            info = others[name].info(0)
            check_same_grid(f"{op.name}'s {name}", site.finest, info)
            check_real(info, f"{op.name}'s {name}")
            image = Image(stored_as(info.dtype))
            self._further[image] = others[name], site
            images.append(image)
            infos.append(info)
        return site._replace(others=tuple(images), other_infos=tuple(infos))

    def _program(self, result: Image, kept_apart: Collection[Image] = ()) -> Program:
        inputs = [*self._further, *self._channel]
        return Program(self._source, result, self.regrid.factors, kept_apart, inputs)

    def detail(self, given: Detail) -> Detail | None:
        for link in self.links:
            others = (_detail_of(node, link.site) for node in link.others.values())
            shared = functools.reduce(Detail.shared_with, others, given)
            if (result := link.op.op_detail(shared, link.site)) is None:
                return None
            given = result
        return given

    def work_bytes(self, result: Shape) -> int:
        # Choosing a tiling asks about the same shape several times.
        if result not in self._peaks:
            self._peaks[result] = self.program.peak_bytes(result)
        return self._peaks[result]

    def region_bytes(self, result: Shape) -> int:
        """Return the memory that a region needs besides its result. The CPU works in tiles."""
        program = self.program
        if self._converts:
            return 2 * self.work_bytes(result)
        if result not in self._region_bytes:
            inputs = enumerate(program.dtypes[: program.inputs])
            blocks = sum(math.prod(program.shape_of(i, result)) * t.itemsize for i, t in inputs)
            self._region_bytes[result] = blocks + CPU.work_bytes(program, result)
        return self._region_bytes[result]

    def run(
        self, blocks: Array, boxes: Sequence[Box], session: Session, others: Sequence[Array]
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
        blocks: Array,
        boxes: Sequence[Box],
        session: Session,
        others: Sequence[Array],
    ) -> Array:
        if program.inputs > 1 + len(others):
            around = grow_all(boxes, program.margins[program.inputs - 1])
            others = [*others, channel_blocks(around, self.gives, session)]
        borders = Borders(boxes, self.gives.shape, self._padding)
        return session.run(program, blocks, borders, others)


class _SampledStep(CompiledStep):
    """A chain with values that are left to the data. Its first run traces it with the numbers.

    They change only the values of pointwise passes, so all else that it says of itself holds.
    """

    def __init__(
        self,
        ops: Sequence[KernelOp],
        site: Site,
        finest_result: ArrayInfo | None,
        settings: Settings,
    ) -> None:
        super().__init__(ops, site, finest_result, settings)
        self._trace = functools.partial(CompiledStep, ops, site, finest_result, settings)
        self._findings: list[Finding | None] = []

    def with_findings(self, findings: Iterator[Finding]) -> Step:
        own = [next(findings) if left_to_data(link.op) else None for link in self.links]
        twin = copy.copy(self)
        vars(twin).update(_findings=own, passes=[each.stage for each in own if each])
        return twin

    def run(
        self, blocks: Array, boxes: Sequence[Box], session: Session, others: Sequence[Array]
    ) -> Array:
        return self._with_numbers.run(blocks, boxes, session, others)

    @functools.cached_property
    def _with_numbers(self) -> CompiledStep:
        assert self._findings
        try:
            return self._trace([each.numbers() if each else {} for each in self._findings])
        except InputError as error:
            raise ChunkError(str(error)) from None


@dataclass(eq=False)
class Link:
    """One op of a chain, with the images that it takes and gives."""

    op: KernelOp
    site: Site
    others: Mapping[str, Node]
    takes: Image
    gives: Image

    @functools.cached_property
    def images(self) -> list[Image]:
        """The images that the op adds to the chain."""
        return [each for each in images_behind(self.gives, self.takes) if each is not self.takes]

    @property
    def reads_neighbours(self) -> bool:
        return any(read.axes for image in self.images for read in image.reads)


class _Guard(NamedTuple):
    """A program that counts the voxels for which an op must fail."""

    program: Program
    others: int
    """How many of the chain's further inputs it reads."""
    message: str


class _Compiled(NamedTuple):
    """A program as a `Compilable`."""

    program: Program

    def kernels(self, device: Device) -> None:
        device.prepare(self.program)

    def is_ready(self, device: Device) -> bool:
        return device.is_ready(self.program)

    def claim_compile_seconds(self, device: Device) -> float:
        return device.claim_compile_seconds(self.program)


def _changes_nothing(link: Link, source: Image) -> bool:
    """Return whether the op gives the values of `source`, given that it takes them."""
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


class _OpaqueStep(Step):
    """An op that the compiler cannot see inside. The step holds it to its contract."""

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
        """The mapping from a box of the result to the block that the op gets."""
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
        self._result_halo = _result_halo(regrid, halo)
        self.usual_chunks = self.op.op_usual_block(self.gives)

    def work_bytes(self, result: Shape) -> int:
        """Leave room for the blocks, the result and one temporary."""
        taken = self._context.input_box(whole(result)).size
        given = grow(whole(result), self._result_halo or (0,) * len(result)).size
        return taken * sum(t.itemsize for t in self._takes) + 2 * given * self.gives.dtype.itemsize

    def run(
        self, blocks: Array, boxes: Sequence[Box], session: Session, others: Sequence[Array]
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
        count = given[0]
        if result.shape == (count, *inner):
            return result
        kept_halo = self._result_halo or (0,) * len(inner)
        shape = grow(whole(inner), kept_halo).shape
        if result.shape == (count, *shape):
            crop = (slice(halo, halo + side) for halo, side in zip(kept_halo, inner, strict=True))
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
                converted = result.astype(declared)
            # Rounding to a narrower float is expected; truncating or wrapping is not.
            if declared.kind in "fc" or bool((converted == result).all()):
                return converted
        raise ChunkError(
            f"{self.op.name} returned {result.dtype} values that {declared} cannot hold; "
            f"declare the result's dtype {self.op.op_declares_dtype}"
        )


def _placed(op: Op, info: ArrayInfo, site: Site) -> tuple[Op, Shape, ArrayInfo]:
    """Return the op at the level that `info` describes, its halo and its result."""
    try:
        op = op.op_at(Site(info, site.finest, site.padding))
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


def _result_halo(regrid: Regrid, halo: Shape) -> Shape | None:
    """Return the halo in voxels of the result, or None if it is no whole number of them."""
    halos = dict(zip(regrid.result_axes, halo, strict=True))
    parts = [divmod(halos.get(axis, 0), factor) for axis, factor in enumerate(regrid.factors)]
    return None if any(rest for _, rest in parts) else tuple(kept_halo for kept_halo, _ in parts)


def _detail_of(node: Node, site: Site) -> Detail:
    """Return the detail of a further input, which is pooled on its own if need be."""
    level, ratios = level_on_grid(node, site)
    if ratios is not None:
        return Detail.ROUGH
    pooled = Detail.AVERAGED if node.info(0).kind == "image" else Detail.ROUGH
    return node.detail(level) or pooled


def check_same_grid(what: str, own: ArrayInfo, other: ArrayInfo) -> None:
    """Refuse a further input that is not on the grid of the first, `own`.

    It may lack a time or channel axis, or have one voxel on it, and is then repeated.
    """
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
    """Return how many voxels of level 0 one of this level spans, along each spatial axis."""
    sizes = zip(info.axes, info.voxel_size, finest.voxel_size, strict=True)
    return {letter: size / unit for letter, size, unit in sizes if letter in "zyx"}


def level_for(node: Node, wanted: dict[str, float]) -> int:
    """Return the coarsest level that has shrunk no more than `wanted`."""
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
    """Return the level of a further input to read at a site, and its voxels per wanted voxel.

    The second is None if that level has the very grid of the site.
    """
    shrunk = shrinks(site.info, site.finest)
    own = node.info(level := level_for(node, shrunk))
    ratios = {a: shrunk[a] / each for a, each in shrinks(own, node.info(0)).items()}
    is_as_fine = max(ratios.values(), default=1) <= _SHRINK_TOLERANCE
    is_same = is_as_fine and (own.axes, own.shape) == (site.info.axes, site.info.shape)
    return level, None if is_same else ratios
