"""Read a box under two unrelated chunkings, and report where they differ."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import Chunk, Session
from chunkplan._digest import digest
from chunkplan._errors import ChunkError, InputError
from chunkplan._graph import geometry
from chunkplan._graph.geometry import TILE_SHARE
from chunkplan._graph.limits import check_streamed
from chunkplan._graph.node import Builder, Node
from chunkplan._graph.op import Op, total_halo
from chunkplan._graph.op_node import BlocksNode, OpNode, bytes_to_compute
from chunkplan._graph.op_stage import OpSetup, OpWork, setup_of
from chunkplan._graph.source import checked_level
from chunkplan._graph.stage import Batch, Input, Resources, Stage, Work
from chunkplan._graph.warp import WarpedImage, WarpNode
from chunkplan._grid import Box, BoxLike, ChunkGrid, Kind, Shape, as_box
from chunkplan._grid.box import grow, hull, in_halves, intersect, slices_within, whole
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan.ops import Model

# --- Compare readings of a box, a piece at a time.

Reader: TypeAlias = Callable[[Box], NDArray[Any]]

# A voxel takes some tens of bytes while its error is worked out.
_MAX_VOXELS_AT_ONCE = 2**18
_MAX_PIECE_BYTES = 32 * 2**20
_MAX_PIECE_SHARE = 1 / 16
# Sums in another order differ by up to about this many steps of their largest value.
_ROUNDING_STEPS = 64
# Of the values' range. A network's floats depend on the size of its block and its batch.
_ALLOWED_SHARE = 1e-4
# Over a smaller range, a step of one is no rounding.
_MIN_ROUNDED_RANGE = 16


@dataclass
class Differences:
    tolerance: float
    max_error: float = 0.0
    count: int = 0
    """Of voxels beyond the tolerance, as is `where`."""
    where: Box | None = None
    worst: Box | None = None
    """The voxel with the largest error."""
    is_rounding: bool = True
    """Whether every error is as small as the dtype's own."""
    is_flat: bool = True
    """Whether the first reading has one value all over."""

    def add(self, box: Box, first: NDArray[Any], others: Sequence[NDArray[Any]]) -> None:
        errors = reduce(np.maximum, (errors_between(first, other) for other in others))
        largest = float(errors.max())
        self.is_rounding = self.is_rounding and largest <= _rounding(first)
        if largest > self.max_error:
            at = np.add(np.unravel_index(errors.argmax(), box.shape), box.start)
            self.max_error = largest
            self.worst = Box(at.tolist(), (at + 1).tolist())
        if largest > self.tolerance:
            found = np.argwhere(errors > self.tolerance) + box.start
            around = Box(found.min(0).tolist(), (found.max(0) + 1).tolist())
            self.count = self.count + len(found)
            self.where = hull(around, self.where or around)


def compare(
    readers: Sequence[Reader], box: Box, piece: Shape, tolerance: float = 0.0
) -> Differences:
    """The first reader against each of the others."""
    differences = Differences(tolerance)
    corner = None
    for read in _pieces(box, piece):
        arrays = [reader(read) for reader in readers]
        for part in _pieces(read, _halved(read.shape)):
            first, *others = (each[slices_within(part, read)] for each in arrays)
            corner = first.flat[:1] if corner is None else corner
            differences.is_flat = differences.is_flat and bool(_same(first, corner).all())
            if not all(np.array_equal(first, other) for other in others):
                differences.add(part, first, others)
    return differences


def piece_for(chunks: Shape, box: Box, dtype: np.dtype[Any], budget_bytes: int) -> Shape:
    """Whole chunks, and enough of them to keep the workers busy."""
    most = min(_MAX_PIECE_BYTES, budget_bytes * _MAX_PIECE_SHARE) / dtype.itemsize
    sides = list(chunks)
    extent = box.shape
    while 2 * math.prod(map(min, sides, extent)) <= most:
        if not (short := [axis for axis, side in enumerate(sides) if side < extent[axis]]):
            break
        sides[min(short, key=sides.__getitem__)] *= 2
    return tuple(sides)


def errors_between(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    dtype = np.result_type(a, b, np.uint8)
    a = a.astype(dtype, copy=False)
    b = b.astype(dtype, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        if dtype.kind == "c":
            errors = np.hypot(errors_between(a.real, b.real), errors_between(a.imag, b.imag))
        elif dtype.kind == "f":
            errors = np.abs(np.subtract(a, b, dtype=np.promote_types(dtype, np.float64)))
            errors[np.isnan(errors)] = np.inf
            errors[_same(a, b)] = 0
        else:
            # It may wrap, but is right when unsigned. Floats would lose the last bits.
            errors = (np.maximum(a, b) - np.minimum(a, b)).view(f"u{dtype.itemsize}").astype(float)
    return np.asarray(errors)


def value_range(values: NDArray[Any]) -> float:
    """Of the finite ones."""
    values = np.abs(values) if values.dtype.kind == "c" else values
    values = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    return float(values.max()) - float(values.min()) if values.size else 0.0


def allowance(values: NDArray[Any], kind: Kind) -> float:
    """The largest difference from these values that rounding explains."""
    if kind != "image":
        return 0.0
    spread = value_range(values)
    is_rounded = values.dtype.kind in "iu" and spread >= _MIN_ROUNDED_RANGE
    return max(_ALLOWED_SHARE * spread, _rounding(values), float(is_rounded))


def _same(a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.bool_]:
    same: NDArray[np.bool_] = a == b
    return same | (np.isnan(a) & np.isnan(b)) if a.dtype.kind in "fc" else same


def _rounding(values: NDArray[Any]) -> float:
    if values.dtype.kind not in "fc":
        return 0.0
    largest = float(np.abs(values[np.isfinite(values)]).max(initial=0))
    steps = _ROUNDING_STEPS if values.dtype.itemsize > 2 else 2
    return steps * float(np.finfo(values.dtype).eps) * largest


def _pieces(box: Box, sides: Shape) -> Iterator[Box]:
    grid = ChunkGrid(box.stop, sides)
    return (intersect(grid.span_box(span), box) for span in in_halves(grid.covering(box), sides, 1))


def _halved(shape: Shape) -> Shape:
    sides = list(shape)
    while math.prod(sides) > _MAX_VOXELS_AT_ONCE:
        axis = next(axis for axis, side in enumerate(sides) if side > 1)
        sides[axis] = -(-sides[axis] // 2)
    return tuple(sides)


# --- The voxels of each stage that a box of the result comes from, whatever chunks they lie in.

Read: TypeAlias = Callable[[Stage, Box], NDArray[Any]]

# Following a box through a warp reads its field, so only this much of it is followed.
_MAX_WARPED_SIDE = 64


def regions_behind(output: Stage, box: Box, read: Read, *, with_halo: bool) -> dict[str, Box]:
    """By each stage's key. None is empty."""
    regions = {output.key: box}
    for stage in reversed(output.upstream):
        for source, wanted in _made_from(stage, regions[stage.key], read, with_halo=with_halo):
            inside = nearest_inside(wanted, source.info.shape)
            regions[source.key] = hull(inside, regions.get(source.key, inside))
    return regions


def middle_of(box: Box, most: Shape) -> Box:
    sides = tuple(map(min, box.shape, most))
    start = [(a + b - side) // 2 for a, b, side in zip(box.start, box.stop, sides, strict=True)]
    return Box(start, list(map(int.__add__, start, sides)))


def nearest_inside(box: Box, shape: Shape) -> Box:
    """The voxels that a box reads, with those that its padding repeats."""
    start = [min(max(a, 0), length - 1) for a, length in zip(box.start, shape, strict=True)]
    return Box(start, list(map(max, map(min, box.stop, shape), (a + 1 for a in start))))


def _made_from(stage: Stage, box: Box, read: Read, *, with_halo: bool) -> list[tuple[Stage, Box]]:
    if not with_halo and isinstance(stage.work, OpWork):
        operands = stage.work.operands
        return [
            (each.stage, replace(each.regrid, margins=None).input_box(box)) for each in operands
        ]
    if stage.overlap is not None:
        # Each block that reaches the box may draw on all that it reads.
        box = stage.grid.span_box(stage.covering(box))
    if isinstance(image := stage.guided, WarpedImage):
        box = middle_of(box, (_MAX_WARPED_SIDE,) * len(box.shape))
        field = [(source, mapping.input_box(box)) for source, mapping in stage.reads]
        return [(image.stage, image.input_box(box, read)), *field]
    return [
        (source, mapping.input_box(box) if with_halo or source.overlap is None else box)
        for source, mapping in stage.reads
    ]


# --- Choose blocks for a stage that meet where its own do not.

# A network that pools gives another result unless it is shifted by whole pooled voxels. This
# allows for five poolings by two.
_MAX_POOLING = 32
# A block that was one voxel thick gains a neighbour on each side.
_WIDENED_SIDE = 3


class Cut(NamedTuple):
    """A grid of blocks that need not start where the volume does."""

    sides: Shape
    lead: Shape
    """How far before the volume the first block starts."""
    unchecked: tuple[str, ...] = ()
    """The axes on which it could not differ from the stage's grid, and why."""


def cut_for(stage: Stage, region: Box, finest: Shape, *, leans_back: bool) -> Cut:
    """With a new seam inside `region` on every axis. `finest` is the stage's shape at level 0.

    Where the region is too thin for that, the seam is at its start if it `leans_back`, and else
    at its stop. An op may look either way, so it then takes both.
    """
    last = setup_of(stage).steps[-1]
    own = stage.grid.chunks
    is_fixed = last.op.block is not None or last.usual_chunks is not None
    sides = own if is_fixed else _other_sides(stage)
    lead = []
    single = ""
    spanned = ""
    missed = ""
    for axis, (letter, side) in enumerate(zip(stage.axes, sides, strict=True)):
        start = region.start[axis]
        stop = region.stop[axis]
        length = stage.info.shape[axis]
        seam: int | None = 0
        if length == 1 or axis == setup_of(stage).steps[0].regrid.added:
            pass
        elif side == 1:
            # A model's network never sees the axes that it goes over plane by plane.
            single += letter * (last.usual_chunks is None)
        elif own[axis] == 1:
            seam = min(max((start + stop) // 2 - 1, 0), length - side)
        elif last.op.block is not None and side == finest[axis]:
            # That is how an op asks for whole lines or planes.
            spanned += letter
        else:
            step = math.gcd(side, _MAX_POOLING) if is_fixed else 1
            step //= 2 if step == side else 1
            seam = _seam_inside(start, stop, side, step)
            if seam is None and (start % step or stop % step):
                missed += letter
            elif seam is None:
                seam = start if leans_back else stop
        lead.append(-(seam or 0) % side)
    reasons = (
        (single, "its block is one voxel thick"),
        (spanned, "its block spans the volume"),
        (missed, "the box is too thin for a new seam that keeps a network's pooling aligned"),
    )
    unchecked = (f"along {', '.join(letters)}, where {why}" for letters, why in reasons if letters)
    return Cut(sides, tuple(lead), tuple(unchecked))


def _other_sides(stage: Stage) -> Shape:
    setup = setup_of(stage)
    shape = stage.info.shape
    regrid = setup.steps[0].regrid
    sides = []
    for side, halo, length in zip(setup.chunks, total_halo(setup.steps), shape, strict=True):
        # An op may count on a block that halves evenly a few times.
        is_halved = side % 32 == 0 and side >= 8 * halo
        sides.append(min(_WIDENED_SIDE, length) if side == 1 else side // 2 if is_halved else side)
    fitting = geometry.shrunk(
        regrid.spanning(tuple(sides), shape),
        lambda each: bytes_to_compute(setup.steps, regrid.spanning(each, shape), setup.sources[0]),
        int(setup.resources.budget_bytes * TILE_SHARE),
    )
    return regrid.spanning(fitting, shape)


def _seam_inside(start: int, stop: int, side: int, step: int) -> int | None:
    """A multiple of `step` that is far from those of `side`, and odd if it can be."""
    cell = (start + stop) // 2 // side * side
    middle = (max(cell, start) + min(cell + side, stop)) // 2
    near = range((middle // step - 2) * step, (middle // step + 3) * step, step)
    seams = [each for each in near if start < each < stop and each % side]
    return min(seams, key=lambda each: (each % 2 == 0, abs(each - middle)), default=None)


# --- A pipeline's stages again, computed from other blocks.


def can_be_wrong(stage: Stage) -> bool:
    """Whether it runs code that is not ours, and promises a result that no grid changes."""
    if not isinstance(stage.work, OpWork) or stage.overlap is not None:
        return False
    return any(step.is_opaque for step in stage.work.setup.steps)


class Recutter(Builder):
    def __init__(self, resources: Resources, cuts: Mapping[tuple[str, int], Cut]) -> None:
        """There is a cut for each stage that `can_be_wrong`, by its lineage and level."""
        super().__init__(resources)
        self._cuts = cuts

    def stage(self, node: Node, level: int, tile: Shape) -> Stage:
        if (node.lineage, level) not in self._built:
            tile = _smaller(tile) if isinstance(node, WarpNode) else tile
            stage = self.build(node, level, tile)
            self._built[node.lineage, level] = stage if stage.work.is_pooled else self._recut(stage)
        return self._built[node.lineage, level]

    def _recut(self, stage: Stage) -> Stage:
        if can_be_wrong(stage):
            return recut_stage(setup_of(stage), self._cuts[stage.lineage, stage.level])
        if type(stage.work) is not OpWork:
            return stage
        setup = stage.work.setup
        chunks = setup.steps[0].regrid.spanning(_smaller(stage.grid.chunks), stage.info.shape)
        return OpWork(replace(setup, chunks=chunks)).stage()


def _smaller(tile: Shape) -> Shape:
    return tuple(side - max(side // 4, side > 1) for side in tile)


def recut_stage(setup: OpSetup, cut: Cut) -> Stage:
    """The result of a cut's blocks, on a grid that other stages can read."""
    shifted = _ShiftedWork(setup, cut)
    # With a lineage of its own, its calls stay out of the pipeline's statistics.
    blocks = replace(shifted.stage(shifted), lineage=digest(setup.group.lineage, "shifted"))
    grid = ChunkGrid(blocks.info.shape, tuple(map(min, setup.chunks, cut.sides)))
    read = Input(blocks, _Shift(cut.lead, whole(grid.shape)))
    key = digest(blocks.key, grid.chunks)
    lineage = digest(blocks.lineage, "recut")
    work = RecutWork(read, grid)
    return Stage(blocks.name, key, lineage, blocks.level, blocks.info, grid, work, [read])


class _Shift(NamedTuple):
    lead: Shape
    volume: Box

    def input_box(self, box: Box) -> Box:
        return _moved(intersect(box, self.volume), self.lead)


class RecutWork(Work):
    def __init__(self, read: Input, grid: ChunkGrid) -> None:
        self.read = read
        self._grid = grid

    def run(self, batch: Batch) -> list[Chunk]:
        box = self.read.mapping.input_box(self._grid.span_box(batch.spans[0]))
        return [self.read.stage.gathering([box], batch.lookup, "edge").on_host()[0]]


class _ShiftedWork(OpWork):
    """The blocks of a cut. Its grid starts with the cut's lead, and what that holds is unused."""

    def __init__(self, setup: OpSetup, cut: Cut) -> None:
        self._is_widened = [own == 1 for own in setup.chunks]
        variant = cut.lead, len(setup.steps), self._is_widened
        super().__init__(replace(setup, chunks=cut.sides), variant)
        self._back = [-each for each in cut.lead]
        self._volume = whole(self.info.shape)
        self.grid = ChunkGrid(_moved(self._volume, cut.lead).stop, cut.sides)

    def max_region(self, *, is_view: bool) -> int:
        return 1

    def input_box(self, box: Box) -> Box:
        """What is computed for whole cells of its grid."""
        sides = self.grid.chunks
        first = Box(box.start, list(map(int.__add__, box.start, sides)))
        last = Box(list(map(int.__sub__, box.stop, sides)), box.stop)
        return hull(self._block(first), self._block(last))

    def _block(self, cell: Box) -> Box:
        cell = _moved(cell, self._back)
        # An op that took one time point or channel at a time has never met one that is padding.
        inward = [
            max(-start, 0) + min(length - stop, 0) if is_widened else 0
            for start, stop, length, is_widened in zip(
                cell.start, cell.stop, self.info.shape, self._is_widened, strict=True
            )
        ]
        cell = _moved(cell, inward)
        return cell if self.setup.group.needs_full_blocks else intersect(cell, self._volume)

    def _chunks(self, batch: Batch, session: Session) -> Sequence[Chunk]:
        boxes = [self._block(self.grid.cells(span)) for span in batch.spans]
        padded = boxes + boxes[-1:] * (batch.size - len(boxes))
        blocks, where = self._compute(padded, batch.lookup, session)
        chunks = []
        for span, box, block in zip(batch.spans, boxes, where.to_host(blocks), strict=False):
            place = _moved(self.grid.span_box(span), self._back)
            part = intersect(place, self._volume)
            chunk = np.zeros(place.shape, self.info.dtype)
            chunk[slices_within(part, place)] = block[slices_within(part, box)]
            chunks.append(chunk)
        return chunks


def _moved(box: Box, by: Sequence[int]) -> Box:
    return Box(*(list(map(int.__add__, end, by)) for end in (box.start, box.stop)))


# --- A pipeline's own chunking of a box, and those that it is compared with.


class Chunkings:
    def __init__(self, frozen: Pipeline, own: Stage, level: int, box: Box) -> None:
        self._node = frozen.node
        self._engine = frozen.engine
        self.own = own
        self.suspects = [stage for stage in own.upstream if can_be_wrong(stage)]
        """First to output."""
        regions = regions_behind(own, box, self.read, with_halo=False) if self.suspects else {}
        nodes = {node.lineage: node for node in self._node.upstream}
        back, forth = (
            {
                (stage.lineage, stage.level): cut_for(
                    stage, regions[stage.key], nodes[stage.lineage].info(0).shape, leans_back=leans
                )
                for stage in self.suspects
            }
            for leans in (True, False)
        )
        self._cuts = [back] if back == forth else [back, forth]
        self.others = [
            Recutter(self._engine.backend.resources, cuts).stage(self._node, level, own.grid.chunks)
            for cuts in self._cuts
        ]

    def cuts_of(self, stage: Stage) -> list[Cut]:
        return [cuts[stage.lineage, stage.level] for cuts in self._cuts]

    def read(self, stage: Stage, box: Box) -> NDArray[Any]:
        if isinstance(stage.work, RecutWork):
            # Its own chunks would take in blocks that the box does not touch.
            blocks, shift = stage.work.read
            return self.read(blocks, shift.input_box(box))
        return self._engine.backend.read(stage, box).wait()

    def compare(
        self, first: Stage | Reader, others: Sequence[Stage], box: Box, tolerance: float = 0.0
    ) -> Differences:
        like = first if isinstance(first, Stage) else self.own
        piece = piece_for(
            like.grid.chunks, box, like.dtype, self._engine.backend.resources.budget_bytes
        )
        reader = partial(self.read, first) if isinstance(first, Stage) else first
        again = [partial(self._read_again, stage) for stage in others]
        return compare([reader, *again], box, piece, tolerance)

    def unchecked(self) -> Iterator[str]:
        for stage in self.suspects:
            names = " and ".join(step.op.name for step in setup_of(stage).steps if step.is_opaque)
            yield from (f"{names} {each}" for each in self.cuts_of(stage)[0].unchecked)
        for node in self._node.upstream:
            if isinstance(node, BlocksNode):
                yield f"{node.group.name}, which has overlap and so keeps its block grid"
            if isinstance(node, OpNode):
                yield from (
                    f"the pipeline {field}, which {op.name} reads for itself"
                    for op in node.group.ops
                    for field in node.settings.others_of(op)
                    if field not in op.op_inputs
                )

    def _read_again(self, stage: Stage, box: Box) -> NDArray[Any]:
        try:
            return self.read(stage, box)
        except ChunkError as error:
            hint = (
                ". An op that takes only one shape must set block, and one that needs all "
                "channels mixes_channels"
            )
            raise ChunkError(
                f"under a second chunking, {error}{hint * bool(self.suspects)}"
            ) from error


# --- Find the op that makes two chunkings differ, and say what to do about it.

_SEARCHED_MARGIN = 64


class Fault(NamedTuple):
    op: Op
    stage: Stage
    is_rounding: bool

    @property
    def advice(self) -> str:
        name = self.op.name
        stage = self.stage
        if self.is_rounding:
            return (
                f"The result of {name} depends on its blocks by no more than rounding, which later "
                "ops may enlarge. To allow that, set a tolerance."
            )
        if isinstance(self.op, Model):
            return (
                f"The result of {name} depends on where its blocks meet. If you set its halo, now "
                f"{self.op.halo}, leave that to be found. No halo helps a network that uses all of "
                "its block, as instance normalisation and resizing with align_corners do. Blend "
                "its blocks with overlap, or set a block as large as the volume."
            )
        causes = [
            f"The result of {name} depends on where its blocks meet. Raise its halo, now "
            f"{self.op.halo}, to as far as it looks. No halo helps an op that labels its block, or "
            "uses its statistics, positions within it or random numbers. Find statistics "
            "beforehand and pass them as parameters, give the pipeline chunks as large as the "
            "volume, or blend an image's blocks with overlap."
        ]
        if "c" in stage.axes and setup_of(stage).steps[0].regrid.added is None:
            causes.append("If it looks at other channels, set mixes_channels.")
        if "t" in stage.axes:
            causes.append("A halo reaches along t only if it has a value for every axis.")
        return " ".join(causes)


def fault_near(chunkings: Chunkings, voxel: Box, box: Box) -> Fault | None:
    """An earlier op may have its seams beside the voxel, and a warp is followed only in part."""
    margins = tuple(_SEARCHED_MARGIN * (letter in "zyx") for letter in chunkings.own.axes)
    around = intersect(grow(voxel, margins), box)
    return _first_fault(chunkings, around) or _first_fault(chunkings, voxel)


def _first_fault(chunkings: Chunkings, box: Box) -> Fault | None:
    """The first op that changes what a box is made from, by more than rounding if any does."""
    regions = regions_behind(chunkings.own, box, chunkings.read, with_halo=True)
    rounding = None
    for stage in chunkings.suspects:
        fault = next(_faults(chunkings, stage, regions[stage.key]), None)
        if fault is not None and not fault.is_rounding:
            return fault
        rounding = rounding or fault
    return rounding


def up_to_each_op(setup: OpSetup) -> Iterator[OpSetup]:
    """The stage as far as each of its opaque ops."""
    for at, step in enumerate(setup.steps):
        if step.is_opaque:
            steps = setup.steps[: at + 1]
            sources = setup.sources[: 1 + sum(len(each.others) for each in steps)]
            yield replace(setup, steps=steps, sources=sources)


def _faults(chunkings: Chunkings, stage: Stage, region: Box) -> Iterator[Fault]:
    """Each op in turn is made the stage's last. The inputs stay, so that it alone can differ."""
    setup = setup_of(stage)
    parts = list(up_to_each_op(setup))
    for part in parts:
        steps = part.steps
        later = tuple(map(int.__sub__, total_halo(setup.steps), total_halo(steps)))
        own: Stage = recut_stage(part, Cut(setup.chunks, (0,) * len(later)))
        found = chunkings.compare(
            stage if len(steps) == len(setup.steps) else own,
            [recut_stage(part, cut) for cut in chunkings.cuts_of(stage)],
            # Seams lie further out where later ops have a halo, and so may what they change.
            nearest_inside(grow(region, tuple(each + 1 for each in later)), stage.info.shape),
        )
        if found.count:
            yield Fault(steps[-1].op, stage, found.is_rounding)
    whole_stage = [recut_stage(setup, cut) for cut in chunkings.cuts_of(stage)]
    if (found := chunkings.compare(stage, whole_stage, region)).count:
        yield Fault(parts[0].steps[-1].op, stage, found.is_rounding)


# --- What `verify` reports.


@dataclass(frozen=True)
class Verification:
    """How a box compares under two chunkings. It is true if it is `ok`, and prints as a report.

    Attributes
    ----------
    ok : bool
        Whether no voxel differs by more than the tolerance.
    max_error : float
        The largest absolute difference. NaN equals NaN, and is infinitely far from any number.
    differing : int
        How many voxels differ by more than the tolerance.
    where : Box or None
        The smallest box around those, in voxels of the level.
    fault : str or None
        The name of the first op whose result depends on its blocks.
    advice : str
        What to do about a difference.
    unchecked : tuple of str
        What the comparison could not show, and why. `ok` says nothing about these.
    """

    ok: bool
    max_error: float
    differing: int
    where: Box | None
    _box: Box = field(repr=False)
    _level: int = field(repr=False)
    fault: str | None = None
    advice: str = ""
    unchecked: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        subject = f"Box {self._box} of level {self._level}"
        if not self.ok:
            finding = (
                f"{subject} differs under two chunkings in {self.differing:,} of "
                f"{self._box.size:,} voxels, by up to {self.max_error:.4g}, within {self.where}."
            )
        else:
            within = f", to within {self.max_error:.4g}" * bool(self.max_error)
            finding = f"{subject} is the same under two chunkings{within}."
        notes = (f"Not checked: {each}." for each in self.unchecked)
        return "\n".join(filter(None, (finding, self.advice, *notes)))


# --- Read a box under two unrelated chunkings, and report where they differ.

__all__ = ["Verification", "recheck", "verify"]


def verify(
    pipeline: Pipeline, level: int = 0, box: BoxLike = None, *, tolerance: float = 0.0
) -> Verification:
    """Read a box under two unrelated chunkings, which exposes a missing halo in an op.

    Parameters
    ----------
    pipeline : Pipeline
    level : int, default 0
    box : slices or Box, optional
        In voxels of the level. By default all of it, which is compared a piece at a time.
    tolerance : float, default 0
        The largest absolute difference that counts as none.

    Returns
    -------
    Verification
        With `ok`, `max_error`, `where`, the op at `fault` and what stayed `unchecked`.

    Notes
    -----
    The second chunking has a new seam inside the box on every axis, and blocks that were one
    plane, time point or channel thick take three. An op with `overlap` keeps its grid.

    An op with a fixed `block`, or a model, keeps that shape and is shifted. To keep a network's
    pooling aligned, the shift is a multiple of the largest power of two, up to 32, that divides
    the side and is less than it. A network that pools by more, or by 3, may differ with any halo.

    Unchecked stay: ops with `overlap`, a pipeline that an op reads for itself, an axis on which a
    `block` is one voxel or the whole volume, one on which the box is too thin for such a shift,
    and a box whose result is flat.
    """
    frozen, level, region = _checked(pipeline, level, box, tolerance)
    chunkings = Chunkings(frozen, frozen.stage_for(level, region)[0], level, region)
    found = chunkings.compare(chunkings.own, chunkings.others, region, float(tolerance))
    notes = []
    if found.is_flat and not found.count and chunkings.suspects and region.size > 1:
        notes.append("seams in other data, since the result has one value all over this box")
    otherwise = "No op was found at fault; the source may give other voxels on each read."
    return _report(chunkings, found, level, region, otherwise, notes)


def recheck(pipeline: Pipeline, level: int, box: BoxLike, written: NDArray[Any]) -> Verification:
    """Like `verify`, for what was stored of `box` from a read of the whole level."""
    frozen, level, region = _checked(pipeline, level, box, 0)
    chunkings = Chunkings(frozen, frozen.stage_for(level, None)[0], level, region)

    def stored(piece: Box) -> NDArray[Any]:
        return written[slices_within(piece, region)]

    tolerance = allowance(written, frozen.info(level).kind)
    found = chunkings.compare(stored, chunkings.others, region, tolerance)
    otherwise = (
        "No op was found at fault. What is stored may be damaged, or come from another device or "
        "another version of the source."
    )
    return _report(chunkings, found, level, region, otherwise, [])


def _checked(
    pipeline: object, level: int, box: BoxLike, tolerance: object
) -> tuple[Pipeline, int, Box]:
    if not isinstance(pipeline, Pipeline):
        raise InputError(f"verify takes a Pipeline, not {type(pipeline).__name__}")
    if not isinstance(tolerance, Real) or not 0 <= float(tolerance) < math.inf:
        raise InputError(f"tolerance must be a finite number of at least 0, not {tolerance!r}")
    frozen = pipeline.fresh()
    level = checked_level(level, frozen.num_levels)
    if not (region := as_box(box, frozen.info(level).shape)).size:
        raise InputError(f"the box {region} has no voxels to compare")
    check_streamed(region, "verify")
    return frozen, level, region


def _report(
    chunkings: Chunkings, found: Differences, level: int, box: Box, otherwise: str, notes: list[str]
) -> Verification:
    name = None
    advice = ""
    if found.count and found.worst is not None:
        fault = fault_near(chunkings, found.worst, box)
        name, advice = (fault.op.name, fault.advice) if fault else (None, otherwise)
    return Verification(
        ok=not found.count,
        max_error=found.max_error,
        differing=found.count,
        where=found.where,
        _box=box,
        _level=level,
        fault=name,
        advice=advice,
        unchecked=(*dict.fromkeys(chunkings.unchecked()), *notes),
    )
