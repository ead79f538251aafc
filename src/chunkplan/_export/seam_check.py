"""A quick look for seams in the ops that we cannot vouch for, at a few places with detail.

Each op is judged by its own result, since a later threshold would enlarge mere rounding.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ChunkError, ExportError, InputError
from chunkplan._export.verify import (
    Cut,
    Fault,
    RecutWork,
    allowance,
    cut_for,
    errors_between,
    middle_of,
    nearest_inside,
    recut_stage,
    regions_behind,
    up_to_each_op,
    value_range,
)
from chunkplan._graph.op_node import BlendWork
from chunkplan._graph.op_stage import OpSetup, OpWork, setup_of
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box
from chunkplan._grid.box import at, grow, intersect, slices_within, whole
from chunkplan._pipeline.backend import (
    Backend,
    Tier,
)
from chunkplan.ops._nuclei import FindNuclei

if TYPE_CHECKING:
    from chunkplan._export.stream import Feed

_PLACES = 2
# Each round tries the most varied of a few chunks. A flat input or result shows nothing.
_CHUNKS_A_ROUND = 6
_MAX_ROUNDS = 8
# Of what is looked at in one chunk, by the number of its axes that are not thin.
_MAX_SIDE = {0: 1, 1: 4096, 2: 1024}
_MAX_CUBE_SIDE = 128
_COMPARED_RADIUS = 32
# Rounding may tip a few voxels of a mask or of labels.
_TIPPED_SHARE = 1e-4
_POLL_SECONDS = 0.1
OVERRIDE = (
    'To export it as it is, set verify_chunks=0 (--verify-chunks 0), or untick "Check for seams" '
    "in the Export tab."
)


class Finding(NamedTuple):
    op: str
    text: str
    is_fault: bool = False


def check_before_export(feed: Feed, count: int | None) -> list[str]:
    """It raises if an op leaves seams, and returns what else the user should know."""
    check = QuickCheck(feed.backend, feed.tier, feed.check_stopped, count or _PLACES)
    findings = list(check.findings(feed.stage, feed.box, set()))
    if fault := next((each for each in findings if each.is_fault), None):
        raise ExportError(f"{fault.text} {OVERRIDE}")
    return [each.text for each in findings]


def has_doubtful_ops(output: Stage) -> bool:
    return any(map(_doubtful_parts, output.upstream))


def _doubtful_parts(stage: Stage) -> list[OpSetup]:
    parts = up_to_each_op(stage.work.setup) if isinstance(stage.work, OpWork) else ()
    return [each for each in parts if type(each.steps[-1].op) is not FindNuclei]


class QuickCheck:
    def __init__(
        self, backend: Backend, tier: Tier, check_stopped: Callable[[], None], places: int = _PLACES
    ) -> None:
        """`check_stopped` raises once the work is no longer wanted."""
        self._backend = backend
        self._tier = tier
        self._check_stopped = check_stopped
        self._places = places

    def findings(self, output: Stage, box: Box, settled: set[str]) -> Iterator[Finding]:
        """For what `box` is made from. `settled` gains the lineages that need no more looks."""
        regions = {each.key: whole(each.info.shape) for each in output.upstream}
        if box != whole(output.info.shape):
            try:
                regions = regions_behind(output, box, self._read, with_halo=False)
            except ChunkError:
                return
        for stage in output.upstream:
            blocks = stage.inputs[0] if isinstance(stage.work, BlendWork) else stage
            if stage.overlap is None and stage.lineage not in settled:
                for part in _doubtful_parts(blocks):
                    yield from self._of_op(stage, blocks, part, regions[stage.key], settled)

    def _of_op(
        self, stage: Stage, blocks: Stage, part: OpSetup, region: Box, settled: set[str]
    ) -> Iterator[Finding]:
        """`stage` is `blocks`, or blends them."""
        if all(map(int.__ge__, stage.grid.chunks, stage.info.shape)):
            return
        own = stage
        if stage is blocks:
            own = recut_stage(part, Cut(part.chunks, (0,) * len(part.chunks)))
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
            tried += bool(value_range(first))
            if finding is not None or tried == self._places:
                settled.add(stage.lineage)
                yield from filter(None, [finding])
                return

    def _samples(self, stage: Stage, blocks: Stage, region: Box) -> Iterator[tuple[Box, Box]]:
        """Parts of single chunks, each with its voxel that stands out most."""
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
        last = setup_of(stage).steps[-1]
        box = cell
        if last.op.block is None and last.usual_chunks is None:
            box = intersect(grow(peak, (_COMPARED_RADIUS,) * len(cell.shape)), cell)
            cell_or_peak = intersect(grow(peak, (2,) * len(cell.shape)), whole(stage.info.shape))
        else:
            cell_or_peak = cell
        cut = cut_for(stage, cell_or_peak, stage.info.shape, leans_back=True)
        # An axis that one chunk spans has no seam.
        sides = list(cut.sides)
        lead = list(cut.lead)
        for axis, side in enumerate(stage.grid.chunks):
            if side >= stage.info.shape[axis]:
                sides[axis] = side
                lead[axis] = 0
        second = self._read(recut_stage(part, Cut(tuple(sides), tuple(lead))), box)
        errors = errors_between(first[slices_within(box, cell)], second)
        step = part.steps[-1]
        count = np.count_nonzero(errors > allowance(first, step.gives.kind))
        if count <= (step.gives.kind != "image") * _TIPPED_SHARE * np.count_nonzero(second):
            return None
        text = (
            f"{step.op.name} leaves seams: under a second chunking, {count:,} of {box.size:,} "
            f"voxels in {box} differ, by up to {errors.max():.4g}. "
            f"{Fault(step.op, stage, is_rounding=False).advice}"
        )
        return Finding(step.op.name, text, is_fault=True)

    def _blending(
        self, stage: Stage, blocks: Stage, first: NDArray[Any], cell: Box
    ) -> Finding | None:
        """Against blocks of the same size, whose middles lie where the blended ones meet."""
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
            f"in a range of {value_range(first):.3g}. A larger halo or overlap may lessen that.",
        )

    def _read(self, stage: Stage, box: Box) -> NDArray[Any]:
        if isinstance(stage.work, RecutWork):
            # Its own chunks would take in blocks that the box does not touch.
            blocks, shift = stage.work.read
            return self._read(blocks, shift.input_box(box))
        request = self._backend.read(stage, box, tier=self._tier)
        try:
            while True:
                self._check_stopped()
                try:
                    return request.result(_POLL_SECONDS)
                except TimeoutError:
                    continue
        finally:
            request.cancel()


def _detail(voxels: NDArray[Any]) -> tuple[float, tuple[int, ...]]:
    """How much they vary, and where they are furthest from their mean."""
    with np.errstate(all="ignore"):
        values = np.nan_to_num(voxels.real.astype(np.float32), copy=False, posinf=0, neginf=0)
        values -= values.flat[0]
        values -= values.mean()
        peak = np.unravel_index(np.abs(values, out=values).argmax(), values.shape)
        return float(values[peak]), tuple(map(int, peak))
