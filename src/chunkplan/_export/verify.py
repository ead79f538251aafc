"""`chunkplan.verify`: read a box under two unrelated chunkings, and report where they differ."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial, reduce
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ChunkError, ExportError, InputError
from chunkplan._export.layout import Layout, doubled_up_to
from chunkplan._export.seam_check import (
    Cut,
    advice_for,
    allowance,
    are_same,
    cut_for,
    dtype_rounding,
    errors_between,
    nearest_inside,
    recut_stage,
    regions_behind,
    stage_reader,
    up_to_each_op,
)
from chunkplan._export.stream import ResultReader, open_writer
from chunkplan._graph.geometry import check_streamed
from chunkplan._graph.node import Node, StageBuilder
from chunkplan._graph.objects.node import SurveyedNode
from chunkplan._graph.op import Op
from chunkplan._graph.op_node import BlocksNode, OpNode
from chunkplan._graph.op_stage import OpWork, setup_of
from chunkplan._graph.source import checked_level
from chunkplan._graph.stage import Resources, Stage
from chunkplan._graph.steps import total_halo
from chunkplan._graph.warp import WarpNode
from chunkplan._grid import Box, BoxLike, ChunkGrid, Shape, as_box
from chunkplan._grid.box import grow, hull, in_halves, intersect, slices_within, whole
from chunkplan._pipeline.backend import Backend
from chunkplan._pipeline.pipeline import Pipeline

_Reader: TypeAlias = Callable[[Box], NDArray[Any]]

# A voxel takes some tens of bytes while its error is worked out.
_MAX_VOXELS_AT_ONCE = 2**18
_MAX_PIECE_BYTES = 32 * 2**20
_MAX_PIECE_SHARE = 1 / 16
_SEARCHED_MARGIN = 64
# Chunks are drawn this many times over, since one of a single value shows no seam.
_DRAWS = 8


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

    Ops on objects have no seams, but one in their input may change any ID. So that input is
    compared in their place, at level 0. Only an op of your own after them takes their pass.
    """
    if not isinstance(pipeline, Pipeline):
        raise InputError(f"verify takes a Pipeline, not {type(pipeline).__name__}")
    if not isinstance(tolerance, Real) or not 0 <= float(tolerance) < math.inf:
        raise InputError(f"tolerance must be a finite number of at least 0, not {tolerance!r}")
    output = _Chunkings.of(pipeline, level, box, is_tiled_for_box=True)
    reports = []
    for chunkings in output.between_objects():
        reports.append(report := _verified(chunkings, float(tolerance)))
        if not report:
            return report
    return Verification(
        ok=True,
        max_error=max(each.max_error for each in reports),
        differing=0,
        where=None,
        _box=output.box,
        _level=output.level,
        unchecked=tuple(dict.fromkeys(note for each in reports for note in each.unchecked)),
    )


def _verified(chunkings: _Chunkings, tolerance: float) -> Verification:
    found = chunkings.compare(chunkings.own, chunkings.others, chunkings.box, tolerance)
    notes = []
    if found.is_flat and not found.count and chunkings.suspects and chunkings.box.size > 1:
        notes.append("seams in other data, since the result has one value all over this box")
    otherwise = "No op was found at fault; the source may give other voxels on each read."
    return chunkings.report(found, otherwise, notes)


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


def verify_written(reader: ResultReader, place: Path, layout: Layout, count: int) -> list[str]:
    """Compute some chunks of an export under another chunking, and raise if one differs.

    Return what could not be checked.
    """
    writer = open_writer(place, layout, reader.threads)
    grid = layout.levels[0].chunk_grid
    span = grid.covering(whole(grid.shape))
    drawn = random.Random(0).sample(range(span.size), min(_DRAWS * count, span.size))
    boxes = [grid.box(tuple(map(int, np.unravel_index(each, span.shape)))) for each in drawn]

    def written(box: Box) -> NDArray[Any]:
        reader.check_cancelled()
        return writer.read(0, box)

    unchecked: list[str] = []
    for box in sorted(boxes, key=lambda each: is_flat(written(each)))[:count]:
        found = recheck(reader.pipeline, reader.level, reader.placed(box), written(box))
        if not found.ok:
            raise ExportError(f"a written chunk failed its check. {found}")
        unchecked += found.unchecked
    return list(dict.fromkeys(unchecked))


def recheck(pipeline: Pipeline, level: int, box: BoxLike, written: NDArray[Any]) -> Verification:
    """Verify what was stored of a box, from a read of the whole level."""
    chunkings = _Chunkings.of(pipeline, level, box, is_tiled_for_box=False)
    found = chunkings.compare(
        lambda piece: written[slices_within(piece, chunkings.box)],
        chunkings.others,
        chunkings.box,
        allowance(written, chunkings.own.info.kind),
    )
    otherwise = (
        "No op was found at fault. What is stored may be damaged, or come from another device or "
        "another version of the source."
    )
    return chunkings.report(found, otherwise, [])


def is_flat(voxels: NDArray[Any]) -> bool:
    """Return whether all voxels have one value."""
    return bool(are_same(voxels, voxels.flat[:1]).all())


@dataclass
class _Differences:
    """How readings of a box differ, summed over its pieces."""

    tolerance: float
    max_error: float = 0.0
    count: int = 0
    """The number of voxels that differ by more than the tolerance."""
    where: Box | None = None
    """The box around those."""
    worst: Box | None = None
    """The voxel with the largest error."""
    is_rounding: bool = True
    """Whether every error is as small as the dtype's own."""
    is_flat: bool = True
    """Whether the first reading has one value all over."""

    def add(self, box: Box, first: NDArray[Any], others: Sequence[NDArray[Any]]) -> None:
        errors = reduce(np.maximum, (errors_between(first, other) for other in others))
        largest = float(errors.max())
        self.is_rounding = self.is_rounding and largest <= dtype_rounding(first)
        if largest > self.max_error:
            at = np.add(np.unravel_index(errors.argmax(), box.shape), box.start)
            self.max_error = largest
            self.worst = Box(at.tolist(), (at + 1).tolist())
        if largest > self.tolerance:
            found = np.argwhere(errors > self.tolerance) + box.start
            around = Box(found.min(0).tolist(), (found.max(0) + 1).tolist())
            self.count = self.count + len(found)
            self.where = hull(around, self.where or around)


class _Fault(NamedTuple):
    op: Op
    stage: Stage
    is_rounding: bool


class _Chunkings:
    """A pipeline's `own` stage for a box, and the `others` that compute it from other blocks."""

    def __init__(self, backend: Backend, node: Node, level: int, box: Box, own: Stage) -> None:
        self.level = level
        self.box = box
        self.own = own
        self._backend = backend
        self._node = node
        self._resources = backend.resources
        self._read = stage_reader(lambda stage, part: backend.read(stage, part).wait())
        self.suspects = [stage for stage in own.upstream if _can_be_wrong(stage)]
        """The stages that may leave seams, from the first to the output."""
        regions = (
            regions_behind(own, self.box, self._read, with_halo=False) if self.suspects else {}
        )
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
            _Recutter(self._resources, cuts).stage(self._node, level, own.grid.chunks)
            for cuts in self._cuts
        ]

    @classmethod
    def of(cls, pipeline: Pipeline, level: int, box: BoxLike, *, is_tiled_for_box: bool) -> Self:
        frozen = pipeline.fresh()
        level = checked_level(level, frozen.num_levels)
        box = as_box(box, frozen.info(level).shape)
        if not box.size:
            raise InputError(f"the box {box} has no voxels to compare")
        check_streamed(box, "verify")
        own = frozen.stage_for(level, box if is_tiled_for_box else None)[0]
        return cls(frozen.engine.backend, frozen.node, level, box, own)

    def between_objects(self) -> Iterator[_Chunkings]:
        """Yield those of each input of an op on objects, and then these, if worth comparing."""
        nodes = {each.lineage: each for each in self._node.upstream}
        surveyed = {key for key, node in nodes.items() if isinstance(node, SurveyedNode)}

        @cache
        def is_doubtful(stage: Stage) -> bool:
            """Return whether an op since the last that is on objects may leave seams."""
            if stage.lineage in surveyed:
                return False
            return _can_be_wrong(stage) or any(map(is_doubtful, stage.inputs))

        def is_worth_it(stage: Stage) -> bool:
            return is_doubtful(stage) or surveyed.isdisjoint(s.lineage for s in stage.upstream)

        regions = (
            regions_behind(self.own, self.box, self._read, with_halo=False) if surveyed else {}
        )
        for stage in self.own.upstream:
            if isinstance(node := nodes.get(stage.lineage), SurveyedNode) and stage.own_passes:
                before = node.input_stage(StageBuilder(self._resources))
                if is_worth_it(before):
                    yield _Chunkings(self._backend, node.inputs[0], 0, regions[stage.key], before)
        if is_worth_it(self.own):
            yield self

    def compare(
        self, first: Stage | _Reader, others: Sequence[Stage], box: Box, tolerance: float = 0.0
    ) -> _Differences:
        """Compare the first reading of a box with each of the others, a piece at a time."""
        read_first = partial(self._read, first) if isinstance(first, Stage) else first
        differences = _Differences(tolerance)
        corner = None
        for piece in self._pieces(first if isinstance(first, Stage) else self.own, box):
            readings = [read_first(piece), *(self._read_again(stage, piece) for stage in others)]
            for part in in_halves(piece, (1,) * len(piece.shape), _MAX_VOXELS_AT_ONCE):
                voxels, *again = (each[slices_within(part, piece)] for each in readings)
                corner = voxels.flat[:1] if corner is None else corner
                differences.is_flat = differences.is_flat and bool(are_same(voxels, corner).all())
                if not all(np.array_equal(voxels, each) for each in again):
                    differences.add(part, voxels, again)
        return differences

    def report(self, found: _Differences, otherwise: str, notes: list[str]) -> Verification:
        """Find the op behind any differences. `otherwise` is the advice if there is none."""
        fault = None
        advice = ""
        if found.count and found.worst is not None:
            # An earlier op's seams may lie beside the voxel, and a warp is only partly followed.
            margins = tuple(_SEARCHED_MARGIN * (letter in "zyx") for letter in self.own.axes)
            around = intersect(grow(found.worst, margins), self.box)
            fault = self._first_fault(around) or self._first_fault(found.worst)
            if fault is None:
                advice = otherwise
            elif fault.is_rounding:
                advice = (
                    f"The result of {fault.op.name} depends on its blocks by no more than "
                    "rounding, which later ops may enlarge. To allow that, set a tolerance."
                )
            else:
                advice = advice_for(fault.op, fault.stage)
        return Verification(
            ok=not found.count,
            max_error=found.max_error,
            differing=found.count,
            where=found.where,
            _box=self.box,
            _level=self.level,
            fault=fault.op.name if fault else None,
            advice=advice,
            unchecked=(*dict.fromkeys(self._unchecked()), *notes),
        )

    def _pieces(self, stage: Stage, box: Box) -> Iterator[Box]:
        """Cut a box into pieces of whole chunks, and enough of them to keep the workers busy."""
        max_bytes = min(_MAX_PIECE_BYTES, self._resources.budget_bytes * _MAX_PIECE_SHARE)
        info = replace(stage.info, shape=box.shape)
        sides = doubled_up_to(max_bytes / stage.dtype.itemsize, stage.grid.chunks, info, ["tczyx"])
        grid = ChunkGrid(box.stop, sides)
        for span in in_halves(grid.covering(box), sides, 1):
            yield intersect(grid.span_box(span), box)

    def _read_again(self, stage: Stage, box: Box) -> NDArray[Any]:
        try:
            return self._read(stage, box)
        except ChunkError as error:
            hint = (
                ". An op that takes only one shape must set block, and one that needs all "
                "channels mixes_channels"
            )
            raise ChunkError(
                f"under a second chunking, {error}{hint * bool(self.suspects)}"
            ) from error

    def _first_fault(self, box: Box) -> _Fault | None:
        """Return the first op that changes what a box is made from, beyond rounding if any does."""
        regions = regions_behind(self.own, box, self._read, with_halo=True)
        rounding = None
        for stage in self.suspects:
            fault = self._fault_in(stage, regions[stage.key])
            if fault is not None and not fault.is_rounding:
                return fault
            rounding = rounding or fault
        return rounding

    def _fault_in(self, stage: Stage, region: Box) -> _Fault | None:
        """Make each op in turn the stage's last. The inputs stay, so that it alone can differ."""
        setup = setup_of(stage)
        cuts = [each[stage.lineage, stage.level] for each in self._cuts]
        parts = list(up_to_each_op(setup))
        for part in parts:
            later = map(int.__sub__, total_halo(setup.steps), total_halo(part.steps))
            found = self.compare(
                stage if len(part.steps) == len(setup.steps) else recut_stage(part),
                [recut_stage(part, cut) for cut in cuts],
                # Seams lie further out where later ops have a halo, and so may what they change.
                nearest_inside(grow(region, tuple(each + 1 for each in later)), stage.info.shape),
            )
            if found.count:
                return _Fault(part.steps[-1].op, stage, found.is_rounding)
        found = self.compare(stage, [recut_stage(setup, cut) for cut in cuts], region)
        return _Fault(parts[0].steps[-1].op, stage, found.is_rounding) if found.count else None

    def _unchecked(self) -> Iterator[str]:
        """Yield what the comparison cannot show, and why."""
        for stage in self.suspects:
            names = " and ".join(step.op.name for step in setup_of(stage).steps if step.is_opaque)
            yield from (
                f"{names} {each}" for each in self._cuts[0][stage.lineage, stage.level].unchecked
            )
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


class _Recutter(StageBuilder):
    """Builds a pipeline's stages again. `cuts` has one for each suspect, by lineage and level."""

    def __init__(self, resources: Resources, cuts: Mapping[tuple[str, int], Cut]) -> None:
        super().__init__(resources)
        self._cuts = cuts

    def stage(self, node: Node, level: int, tile: Shape) -> Stage:
        if isinstance(node, SurveyedNode):
            # Its tiles are painted from a census of its own input, which no other may stand in for.
            return node.stage(level, tile, self.resources)
        if (node.lineage, level) not in self._built:
            tile = _smaller(tile) if isinstance(node, WarpNode) else tile
            stage = self.build(node, level, tile)
            self._built[node.lineage, level] = stage if stage.work.is_pooled else self._recut(stage)
        return self._built[node.lineage, level]

    def _recut(self, stage: Stage) -> Stage:
        if _can_be_wrong(stage):
            return recut_stage(setup_of(stage), self._cuts[stage.lineage, stage.level])
        if type(stage.work) is not OpWork:
            return stage
        setup = stage.work.setup
        chunks = setup.steps[0].regrid.spanning(_smaller(stage.grid.chunks), stage.info.shape)
        return OpWork(replace(setup, chunks=chunks)).stage()


def _can_be_wrong(stage: Stage) -> bool:
    """Return whether a stage runs others' code, and promises a result that no grid changes."""
    if not isinstance(stage.work, OpWork) or stage.overlap is not None:
        return False
    return any(step.is_opaque for step in stage.work.setup.steps)


def _smaller(tile: Shape) -> Shape:
    return tuple(side - max(side // 4, side > 1) for side in tile)
