"""Look for seams in an op that we cannot vouch for, by computing it from blocks cut elsewhere.

The quick check tries a few places with detail, and judges each op by its own result, since a later
threshold would enlarge mere rounding. `verify` uses the same cuts on a whole pipeline.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import Chunk, Session
from chunkplan._digest import digest
from chunkplan._errors import ChunkError, ExportError, InputError
from chunkplan._export.stream import ResultReader, shifted, wait_for, with_axis
from chunkplan._graph import geometry
from chunkplan._graph.geometry import TILE_SHARE
from chunkplan._graph.op import Op
from chunkplan._graph.op_node import BlendWork, bytes_to_compute
from chunkplan._graph.op_stage import OpSetup, OpWork, setup_of
from chunkplan._graph.stage import Batch, Input, Stage, Work
from chunkplan._graph.steps import total_halo
from chunkplan._graph.summary import pass_work
from chunkplan._graph.warp import WarpedImage
from chunkplan._grid import Box, ChunkGrid, Kind, Shape
from chunkplan._grid.box import at, grow, hull, intersect, slices_within, whole
from chunkplan._pipeline.backend import Backend, Tier
from chunkplan._pipeline.worker import passes_of
from chunkplan.ops import Model
from chunkplan.ops._nuclei import FindNuclei

_Read: TypeAlias = Callable[[Stage, Box], NDArray[Any]]

OVERRIDE = (
    'To export it as it is, set verify_chunks=0 (--verify-chunks 0), or untick "Check for seams" '
    "in the Export tab."
)
_PLACES = 2
# Each round tries the most varied of a few chunks. A flat input or result shows nothing.
_CHUNKS_A_ROUND = 6
_MAX_ROUNDS = 8
# The largest side of what is looked at in one chunk, by the number of its axes that are not thin.
_MAX_SIDE = {0: 1, 1: 4096, 2: 1024}
_MAX_CUBE_SIDE = 128
_COMPARED_RADIUS = 32
# Rounding may tip a few voxels of a mask or of labels.
_TIPPED_SHARE = 1e-4
# Sums in another order differ by up to about this many steps of their largest value.
_ROUNDING_STEPS = 64
# This share of the values' range may differ, as a network's floats depend on its block and batch.
_ALLOWED_SHARE = 1e-4
# Over a smaller range, a step of one is no rounding.
_MIN_ROUNDED_RANGE = 16
# Following a box through a warp reads its field, so only this much of it is followed.
_MAX_WARPED_SIDE = 64
# A network that pools gives another result unless it is shifted by whole pooled voxels. This
# allows for five poolings by two.
_MAX_POOLING = 32
# A block that was one voxel thick gains a neighbour on each side.
_WIDENED_SIDE = 3


class Finding(NamedTuple):
    """What the quick check has to say of an op. A fault stops an export."""

    op: str
    text: str
    is_fault: bool = False


def check_before_export(reader: ResultReader, count: int | None, passes_made: int) -> list[str]:
    """Raise if an op leaves seams, and return what else the user should know.

    It checks the ops that can first be computed once so many of the passes have been made.
    """
    check = QuickCheck(reader.backend, reader.tier, reader.check_cancelled, count or _PLACES)
    due = _computable_after(reader.stage, passes_made)
    others = {each.lineage for each in reader.stage.upstream} - {each.lineage for each in due}
    findings = list(check.findings(reader.stage, reader.box, others))
    if fault := next((each for each in findings if each.is_fault), None):
        raise ExportError(f"{fault.text} {OVERRIDE}")
    return [each.text for each in findings]


def has_doubtful_ops(output: Stage, passes_made: int | None = None) -> bool:
    """Return whether a stage is made by any op that we cannot vouch for, as of the check above."""
    stages = output.upstream if passes_made is None else _computable_after(output, passes_made)
    return any(map(_doubtful_parts, stages))


def _computable_after(output: Stage, passes_made: int) -> list[Stage]:
    numbers = {pass_work(each).survey.key: n for n, each in enumerate(passes_of(output), 1)}

    def last_needed(stage: Stage) -> int:
        return max((numbers[pass_work(each).survey.key] for each in stage.passes), default=0)

    return [each for each in output.upstream if last_needed(each) == passes_made]


class QuickCheck:
    """Looks for seams at a number of `places`. `check_cancelled` raises once that is not wanted."""

    def __init__(
        self,
        backend: Backend,
        tier: Tier,
        check_cancelled: Callable[[], None],
        places: int = _PLACES,
    ) -> None:
        self._read = stage_reader(
            lambda stage, box: wait_for(backend.read(stage, box, tier=tier), check_cancelled)
        )
        self._places = places

    def findings(self, output: Stage, box: Box, settled: set[str]) -> Iterator[Finding]:
        """Check the ops that `box` is made from. `settled` gains the lineages that need no more.

        It starts no pass, and so leaves out the ops that wait for one.
        """
        regions = {each.key: whole(each.info.shape) for each in output.upstream}
        has_no_field = any(each.guided and each.pending_passes for each in output.upstream)
        if box != whole(output.info.shape) and not has_no_field:
            try:
                regions = regions_behind(output, box, self._read, with_halo=False)
            except ChunkError:
                return
        # A seam anywhere may change what a pass finds.
        regions |= {each.key: each.volume for taken in output.passes for each in taken.upstream}
        for stage in output.upstream:
            blocks = stage.inputs[0] if isinstance(stage.work, BlendWork) else stage
            if stage.overlap is None and stage.lineage not in settled and not stage.pending_passes:
                for part in _doubtful_parts(blocks):
                    yield from self._of_op(stage, blocks, part, regions[stage.key], settled)

    def _of_op(
        self, stage: Stage, blocks: Stage, part: OpSetup, region: Box, settled: set[str]
    ) -> Iterator[Finding]:
        """Check the last op of `part`. `stage` is the stage of its `blocks`, or blends those."""
        if all(map(int.__ge__, stage.grid.chunks, stage.info.shape)):
            return
        own = recut_stage(part) if stage is blocks else stage
        tried = 0
        for cell, peak in self._samples(stage, blocks, region):
            try:
                first = self._read(own, cell)
            except ChunkError:
                # Whoever wants that chunk is told why it fails.
                continue
            try:
                if stage is blocks:
                    finding = self._seams(stage, part, first, cell, peak)
                else:
                    finding = self._blending(stage, blocks, first, cell)
            except (ChunkError, InputError) as error:
                name = part.steps[-1].op.name
                finding = Finding(name, f"{name} could not be checked for seams: {error}")
            tried += bool(_value_range(first))
            if finding is not None or tried == self._places:
                settled.add(stage.lineage)
                yield from filter(None, [finding])
                return

    def _samples(self, stage: Stage, blocks: Stage, region: Box) -> Iterator[tuple[Box, Box]]:
        """Yield parts of single chunks, most varied first, each with its most striking voxel."""
        operand = setup_of(blocks).sources[0]
        regrid = setup_of(blocks).steps[0].regrid
        span = stage.covering(region)
        draw = random.Random(0)
        rounds = max(_MAX_ROUNDS, self._places)
        drawn = [tuple(map(draw.randrange, span.start, span.stop)) for _ in range(64 * rounds)]
        chunks = list(dict.fromkeys([middle_of(span, (1,) * len(span.shape)).start, *drawn]))
        side = _MAX_SIDE.get(sum(each > 4 for each in stage.grid.chunks), _MAX_CUBE_SIDE)
        found: list[tuple[float, Box, Box]] = []
        for first in range(0, rounds * _CHUNKS_A_ROUND, _CHUNKS_A_ROUND):
            for index in chunks[first : first + _CHUNKS_A_ROUND]:
                cell = middle_of(stage.grid.box(index), (side,) * len(index))
                try:
                    box = nearest_inside(regrid.input_box(cell), operand.info.shape)
                    detail, peak = _detail(self._read(operand, box))
                except ChunkError:
                    return
                voxel = middle_of(cell, (1,) * len(index))
                if regrid.is_identity:
                    voxel = at(tuple(map(int.__add__, cell.start, peak)))
                found.append((detail, cell, voxel))
            found.sort(key=lambda each: each[0])
            if found and found[-1][0]:
                yield found.pop()[1:]
        # An op may make detail of its own, or from a further input.
        yield from (each[1:] for each in found[-1:])

    def _seams(
        self, stage: Stage, part: OpSetup, first: NDArray[Any], cell: Box, peak: Box
    ) -> Finding | None:
        """Compare `first`, the voxels of `cell`, with those of blocks that meet near `peak`."""
        box = cell
        around_seam = cell
        if not _has_fixed_block(stage):
            box = intersect(grow(peak, (_COMPARED_RADIUS,) * len(cell.shape)), cell)
            around_seam = intersect(grow(peak, (2,) * len(cell.shape)), whole(stage.info.shape))
        cut = cut_for(stage, around_seam, stage.info.shape, leans_back=True)
        # An axis that one chunk spans has no seam.
        for axis, side in enumerate(stage.grid.chunks):
            if side >= stage.info.shape[axis]:
                cut = Cut(with_axis(cut.sides, axis, side), with_axis(cut.lead, axis, 0))
        second = self._read(recut_stage(part, cut), box)
        errors = errors_between(first[slices_within(box, cell)], second)
        step = part.steps[-1]
        count = np.count_nonzero(errors > allowance(first, step.gives.kind))
        if count <= (step.gives.kind != "image") * _TIPPED_SHARE * np.count_nonzero(second):
            return None
        text = (
            f"{step.op.name} leaves seams: under a second chunking, {count:,} of {box.size:,} "
            f"voxels in {box} differ, by up to {errors.max():.4g}. {advice_for(step.op, stage)}"
        )
        return Finding(step.op.name, text, is_fault=True)

    def _blending(
        self, stage: Stage, blocks: Stage, first: NDArray[Any], cell: Box
    ) -> Finding | None:
        """Compare blended blocks with others of their size, whose middles lie where those meet."""
        assert blocks.overlap is not None
        setup = setup_of(blocks)
        sides = []
        lead = []
        start = list(cell.start)
        stop = list(cell.stop)
        for axis, (side, overlap) in enumerate(zip(setup.chunks, blocks.overlap, strict=True)):
            sides.append(side + 2 * overlap)
            origin = cell.start[axis] // side * side
            if overlap and side < stage.info.shape[axis]:
                seam = origin or side
                start[axis] = max(seam - overlap, origin)
                stop[axis] = min(seam + overlap, origin + side, stage.info.shape[axis])
                origin = seam - side // 2
            lead.append((overlap - origin) % sides[-1])
        box = Box(start, stop)
        other = recut_stage(replace(setup, chunks=tuple(sides)), Cut(tuple(sides), tuple(lead)))
        error = float(errors_between(self._read(stage, box), self._read(other, box)).max())
        if error <= allowance(first, "image"):
            return None
        name = setup.steps[-1].op.name
        return Finding(
            name,
            f"{name} blends its blocks. Where they meet, its result is off by up to {error:.3g}, "
            f"in a range of {_value_range(first):.3g}. A larger halo or overlap may lessen that.",
        )


def advice_for(op: Op, stage: Stage) -> str:
    """Say what to do about an op that leaves seams."""
    problem = f"The result of {op.name} depends on where its blocks meet."
    if isinstance(op, Model):
        return (
            f"{problem} If you set its halo, now {op.halo}, leave that to be found. No halo helps "
            "a network that uses all of its block, as instance normalisation and resizing with "
            "align_corners do. Blend its blocks with overlap, or set a block as large as the "
            "volume."
        )
    causes = [
        f"{problem} Raise its halo, now {op.halo}, to as far as it looks. No halo helps an op that "
        "labels its block, or uses its statistics, positions within it or random numbers. Find "
        "statistics beforehand and pass them as parameters, give the pipeline chunks as large as "
        "the volume, or blend an image's blocks with overlap."
    ]
    if "c" in stage.axes and setup_of(stage).steps[0].regrid.added is None:
        causes.append("If it looks at other channels, set mixes_channels.")
    if "t" in stage.axes:
        causes.append("A halo reaches along t only if it has a value for every axis.")
    return " ".join(causes)


def up_to_each_op(setup: OpSetup) -> Iterator[OpSetup]:
    """Yield a stage's setup as far as each of its opaque ops."""
    for count, step in enumerate(setup.steps, 1):
        if step.is_opaque:
            steps = setup.steps[:count]
            sources = setup.sources[: 1 + sum(len(each.others) for each in steps)]
            yield replace(setup, steps=steps, sources=sources)


def _doubtful_parts(stage: Stage) -> list[OpSetup]:
    parts = up_to_each_op(stage.work.setup) if isinstance(stage.work, OpWork) else ()
    return [each for each in parts if type(each.steps[-1].op) is not FindNuclei]


def _detail(voxels: NDArray[Any]) -> tuple[float, tuple[int, ...]]:
    """Return how much voxels vary, and where they are furthest from their mean."""
    with np.errstate(all="ignore"):
        values = np.nan_to_num(voxels.real.astype(np.float32), copy=False, posinf=0, neginf=0)
        values -= values.flat[0]
        values -= values.mean()
        peak = np.unravel_index(np.abs(values, out=values).argmax(), values.shape)
        return float(values[peak]), tuple(map(int, peak))


# Blocks that meet where a stage's own do not


class Cut(NamedTuple):
    """A grid of blocks that need not start where the volume does."""

    sides: Shape
    lead: Shape
    """How far before the volume the first block starts."""
    unchecked: tuple[str, ...] = ()
    """The axes on which it could not differ from the stage's grid, and why."""


def cut_for(stage: Stage, region: Box, finest: Shape, *, leans_back: bool) -> Cut:
    """Return a cut with a new seam inside `region` on every axis. `finest` is the shape at level 0.

    Where the region is too thin for that, the seam is at its start if it `leans_back`, and else
    at its stop. An op may look either way, so it then takes both.
    """
    steps = setup_of(stage).steps
    own = stage.grid.chunks
    is_fixed = _has_fixed_block(stage)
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
        if length == 1 or axis == steps[0].regrid.added:
            pass
        elif side == 1:
            # A model's network never sees the axes that it goes over plane by plane.
            single += letter * (steps[-1].usual_chunks is None)
        elif own[axis] == 1:
            seam = min(max((start + stop) // 2 - 1, 0), length - side)
        elif steps[-1].op.block is not None and side == finest[axis]:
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


def _has_fixed_block(stage: Stage) -> bool:
    last = setup_of(stage).steps[-1]
    return last.op.block is not None or last.usual_chunks is not None


def _other_sides(stage: Stage) -> Shape:
    """Return sides that differ from a stage's own where they can, and fit the budget."""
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
    """Return a multiple of `step` that is far from those of `side`, and odd if it can be."""
    cell = (start + stop) // 2 // side * side
    middle = (max(cell, start) + min(cell + side, stop)) // 2
    near = range((middle // step - 2) * step, (middle // step + 3) * step, step)
    seams = [each for each in near if start < each < stop and each % side]
    return min(seams, key=lambda each: (each % 2 == 0, abs(each - middle)), default=None)


def recut_stage(setup: OpSetup, cut: Cut | None = None) -> Stage:
    """Return a stage that is computed from a cut's blocks, by default the setup's own."""
    cut = cut or Cut(setup.chunks, (0,) * len(setup.chunks))
    work = _ShiftedWork(setup, cut)
    # With a lineage of its own, its calls stay out of the pipeline's statistics.
    blocks = replace(work.stage(work), lineage=digest(setup.group.lineage, "shifted"))
    grid = ChunkGrid(blocks.info.shape, tuple(map(min, setup.chunks, cut.sides)))
    read = Input(blocks, _Shift(cut.lead, whole(grid.shape)))
    key = digest(blocks.key, grid.chunks)
    lineage = digest(blocks.lineage, "recut")
    unshift = _RecutWork(read, grid)
    return Stage(blocks.name, key, lineage, blocks.level, blocks.info, grid, unshift, [read])


def stage_reader(read: _Read) -> _Read:
    """Wrap `read` so that, of a recut stage, it computes only the blocks that a box touches."""

    def read_blocks(stage: Stage, box: Box) -> NDArray[Any]:
        if isinstance(stage.work, _RecutWork):
            blocks, shift = stage.work.read
            return read(blocks, shift.input_box(box))
        return read(stage, box)

    return read_blocks


class _Shift(NamedTuple):
    lead: Shape
    volume: Box

    def input_box(self, box: Box) -> Box:
        return shifted(intersect(box, self.volume), self.lead)


class _RecutWork(Work):
    """Gathers shifted blocks onto a grid that starts with the volume, as other stages expect."""

    def __init__(self, read: Input, grid: ChunkGrid) -> None:
        self.read = read
        self._grid = grid

    def run(self, batch: Batch) -> list[Chunk]:
        box = self.read.mapping.input_box(self._grid.span_box(batch.spans[0]))
        return [self.read.stage.gathering([box], batch.lookup, "edge").on_host()[0]]


class _ShiftedWork(OpWork):
    """Computes the blocks of a cut. Its grid starts with the cut's lead, which holds zeros."""

    def __init__(self, setup: OpSetup, cut: Cut) -> None:
        self._is_widened = [own == 1 for own in setup.chunks]
        variant = cut.lead, len(setup.steps), self._is_widened
        super().__init__(replace(setup, chunks=cut.sides), variant)
        self._back = [-each for each in cut.lead]
        self._volume = whole(self.info.shape)
        self.grid = ChunkGrid(shifted(self._volume, cut.lead).stop, cut.sides)

    def max_region(self, *, is_view: bool) -> int:
        return 1

    def input_box(self, box: Box) -> Box:
        """Return the voxels that are computed for whole cells of its grid."""
        sides = self.grid.chunks
        first = Box(box.start, list(map(int.__add__, box.start, sides)))
        last = Box(list(map(int.__sub__, box.stop, sides)), box.stop)
        return hull(self._block(first), self._block(last))

    def _block(self, cell: Box) -> Box:
        cell = shifted(cell, self._back)
        # An op that took one time point or channel at a time has never met one that is padding.
        inward = [
            max(-start, 0) + min(length - stop, 0) if is_widened else 0
            for start, stop, length, is_widened in zip(
                cell.start, cell.stop, self.info.shape, self._is_widened, strict=True
            )
        ]
        cell = shifted(cell, inward)
        return cell if self.setup.group.needs_full_blocks else intersect(cell, self._volume)

    def _chunks(self, batch: Batch, session: Session) -> Sequence[Chunk]:
        boxes = [self._block(self.grid.cells(span)) for span in batch.spans]
        padded = boxes + boxes[-1:] * (batch.size - len(boxes))
        blocks, where = self._compute(padded, batch.lookup, session)
        chunks = []
        for span, box, block in zip(batch.spans, boxes, where.to_host(blocks), strict=False):
            place = shifted(self.grid.span_box(span), self._back)
            part = intersect(place, self._volume)
            chunk = np.zeros(place.shape, self.info.dtype)
            chunk[slices_within(part, place)] = block[slices_within(part, box)]
            chunks.append(chunk)
        return chunks


# The voxels that a box is made from


def regions_behind(output: Stage, box: Box, read: _Read, *, with_halo: bool) -> dict[str, Box]:
    """Return the box of each stage that a box of the output comes from, by the stage's key."""
    regions = {output.key: box}
    for stage in reversed(output.upstream):
        for source, wanted in _made_from(stage, regions[stage.key], read, with_halo=with_halo):
            inside = nearest_inside(wanted, source.info.shape)
            regions[source.key] = hull(inside, regions.get(source.key, inside))
    return regions


def _made_from(stage: Stage, box: Box, read: _Read, *, with_halo: bool) -> list[tuple[Stage, Box]]:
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


def middle_of(box: Box, max_sides: Shape) -> Box:
    """Return the middle of a box, with sides of at most `max_sides`."""
    sides = tuple(map(min, box.shape, max_sides))
    start = [(a + b - side) // 2 for a, b, side in zip(box.start, box.stop, sides, strict=True)]
    return Box(start, list(map(int.__add__, start, sides)))


def nearest_inside(box: Box, shape: Shape) -> Box:
    """Return the voxels that a box reads, with those that its padding repeats."""
    start = [min(max(a, 0), length - 1) for a, length in zip(box.start, shape, strict=True)]
    return Box(start, list(map(max, map(min, box.stop, shape), (a + 1 for a in start))))


# Differences


def errors_between(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """Return absolute differences. NaN equals NaN, and is infinitely far from any number."""
    dtype = np.result_type(a, b, np.uint8)
    a = a.astype(dtype, copy=False)
    b = b.astype(dtype, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        if dtype.kind == "c":
            errors = np.hypot(errors_between(a.real, b.real), errors_between(a.imag, b.imag))
        elif dtype.kind == "f":
            errors = np.abs(np.subtract(a, b, dtype=np.promote_types(dtype, np.float64)))
            errors[np.isnan(errors)] = np.inf
            errors[are_same(a, b)] = 0
        else:
            # It may wrap, but is right when unsigned. Floats would lose the last bits.
            errors = (np.maximum(a, b) - np.minimum(a, b)).view(f"u{dtype.itemsize}").astype(float)
    return np.asarray(errors)


def allowance(values: NDArray[Any], kind: Kind) -> float:
    """Return the largest difference from these values that rounding explains."""
    if kind != "image":
        return 0.0
    spread = _value_range(values)
    is_rounded = values.dtype.kind in "iu" and spread >= _MIN_ROUNDED_RANGE
    return max(_ALLOWED_SHARE * spread, dtype_rounding(values), float(is_rounded))


def dtype_rounding(values: NDArray[Any]) -> float:
    """Return the largest difference from these values that their dtype alone explains."""
    if values.dtype.kind not in "fc":
        return 0.0
    largest = float(np.abs(values[np.isfinite(values)]).max(initial=0))
    steps = _ROUNDING_STEPS if values.dtype.itemsize > 2 else 2
    return steps * float(np.finfo(values.dtype).eps) * largest


def are_same(a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.bool_]:
    same: NDArray[np.bool_] = a == b
    return same | (np.isnan(a) & np.isnan(b)) if a.dtype.kind in "fc" else same


def _value_range(values: NDArray[Any]) -> float:
    """Return the largest finite value less the smallest."""
    values = np.abs(values) if values.dtype.kind == "c" else values
    values = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    return float(values.max()) - float(values.min()) if values.size else 0.0
