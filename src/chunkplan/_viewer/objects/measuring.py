"""Measure the objects in view, in a box or in the whole volume. All of this waits for the engine.

Only `measure_whole` makes a pass over a large volume. The rest use provisional IDs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._digest import digest
from chunkplan._errors import InputError
from chunkplan._export import passes
from chunkplan._export.options import progress_text
from chunkplan._export.table import MeasureJob
from chunkplan._graph.geometry import Chained, Halo, Within
from chunkplan._graph.objects.census import CensusSurvey
from chunkplan._graph.objects.measuring import MeasureSurvey, measuring_stage
from chunkplan._graph.objects.provisional import has_marks, is_unknown
from chunkplan._graph.objects.tiling import Tiling
from chunkplan._graph.stage import Input, Stage
from chunkplan._graph.summary import Survey, pass_stage, pass_work
from chunkplan._grid import ArrayInfo, Box, ChunkSet, Index
from chunkplan._grid.box import grow, intersect, whole
from chunkplan._grid.info import spatial_axes
from chunkplan._pipeline.backend import Tier
from chunkplan._pipeline.measure import Measurement
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.objects.jobs import Ticket
from chunkplan._viewer.objects.subject import Subject
from chunkplan._viewer.objects.table import STATUS, ObjectTable, Status
from chunkplan._viewer.passes import SMALL_VOXELS
from chunkplan._wording import duration_text, shape_text, size_text

MAX_UNASKED_VOXELS = 2**27
"""A box of more is measured only when the user says so."""
# Objects in view are followed this far beyond it: further only if some are still cut.
_MARGINS = (16, 32, 64, 128)
_NO_INTENSITIES = (
    "There are no intensities, because the source lies on another grid. Under Intensity, choose "
    "an image on the objects' grid, such as a result with the same Downsample."
)


def surroundings(info: ArrayInfo, view: Box, margin: int = _MARGINS[0]) -> Box:
    """Return the box in which the objects in view are measured."""
    margins = tuple(margin * (letter in "zyx") for letter in info.axes)
    return intersect(grow(view, margins), whole(info.shape))


def measure_view(subject: Subject, view: Box, ticket: Ticket) -> ObjectTable:
    """Measure the objects that have a voxel in view, with their parts above, below and beside."""
    labels, image, note = _inputs(subject, view)
    info = labels.info()
    stages = _Stages(labels, image, view)
    seen = stages.table(view, Tier.SCREEN, ticket, has_image=False)
    for margin in _MARGINS:
        box = surroundings(info, view, margin) if len(seen) else view
        if margin != _MARGINS[0] and box.size > MAX_UNASKED_VOXELS:
            break
        around = stages.table(box, Tier.SCREEN, ticket)
        rows = [np.empty(0, np.intp)]
        for t in np.unique(seen.columns.get("t", [0])).tolist():
            rows.append(around.rows_of(t, seen.columns["label"][seen.rows_at(t)]))
        kept = np.concatenate(rows)
        columns = {name: values[kept] for name, values in around.columns.items()}
        if not (columns[STATUS] == Status.CUT).any():
            break
    return replace(around, columns=columns, note=note)


def measure_box(subject: Subject, box: Box, ticket: Ticket) -> ObjectTable:
    labels, image, note = _inputs(subject, box)
    tier = Tier.SCREEN if box.size <= MAX_UNASKED_VOXELS else Tier.BACKGROUND
    return replace(_Stages(labels, image, box).table(box, tier, ticket), note=note)


def measure_whole(subject: Subject, ticket: Ticket) -> ObjectTable:
    labels, image, note = _inputs(subject, None)
    # The pipeline keeps this stage, and with it the census by which the table's IDs are read.
    labels.stage_for(0, None)
    job = MeasureJob(labels, image, is_background=True)
    ticket.on_cancel = job.cancel
    ticket.progress = lambda: (progress_text(job.progress), job.progress.share)
    ticket.check()
    frame = job.run()
    if labels.awaits_census or labels.node.ended is not None:
        # The job has opened it again, so its IDs are not those of the layer.
        raise InputError("The source has changed since it was opened. Open it again, and measure.")
    return ObjectTable({name: frame[name].to_numpy() for name in frame}, labels, note=note)


def plan_text(subject: Subject, box: Box | None, ticket: Ticket) -> str:
    """Say what it would take to measure a box, or with None the whole volume."""
    labels, image, _ = _inputs(subject, box)
    info = labels.info()
    if box is None:
        box = whole(info.shape)
        stage = Measurement(labels, image).stage
    else:
        stage = _Stages(labels, image, box).measuring(box)
    passes.check_sizes(pending := passes.pending_of(stage))
    if not pending:
        return f"{shape_text(box.shape)} voxels, which have been measured already."
    ticket.check()
    backend = labels.engine.backend
    names = (image.node.names if image else {}) | labels.node.names
    plan = backend.plan(stage, box, names, is_large=True)
    again = passes.bytes_read_again(plan, pending, 0, backend.settings.budget_bytes)
    reads = "up to " * bool(again) + size_text(plan.read_bytes + again)
    reads += " or more" * bool(plan.stops)
    reads = f"reads {reads}" if plan.read_bytes or again or plan.stops else "needs no new reads"
    takes = ""
    if plan.seconds:
        takes = f" That takes {'at least' if again else 'about'} {duration_text(plan.seconds)}."
    count = f"{len(pending)} pass{'es' * (len(pending) > 1)}"
    return f"It makes {count} over {shape_text(box.shape)} voxels, and {reads}.{takes}"


def _inputs(subject: Subject, box: Box | None) -> tuple[Pipeline, Pipeline | None, str]:
    """Return the labels, the image if it suits them, and a note if it does not."""
    labels = Measurement(subject.objects, None, 0, box).labels
    if subject.image is None:
        return labels, None, ""
    try:
        return labels, Measurement(labels, subject.image, 0, box).image, ""
    except InputError:
        if not subject.is_image_optional:
            raise
    return labels, None, _NO_INTENSITIES


class _Stages:
    """Labels and an image without the passes over the volume that are still to be made."""

    def __init__(self, labels: Pipeline, image: Pipeline | None, box: Box) -> None:
        """Their chunks suit `box`, so that those of a view are the screen's own."""
        self._labels = labels
        self._backend = labels.engine.backend
        self._skipped: list[Stage] = []
        sides = dict(zip(labels.info().axes, box.shape, strict=True))
        self._own = self._stage_of(labels, sides)
        self._image = None if image is None else self._stage_of(image, sides)

    def measuring(self, box: Box, *, has_image: bool = True) -> Stage:
        image = _keyed(self._image) if self._image is not None and has_image else None
        return measuring_stage(_keyed(self._own), image, box, self._backend.resources)

    def table(self, box: Box, tier: Tier, ticket: Ticket, *, has_image: bool = True) -> ObjectTable:
        stage = self.measuring(box, has_image=has_image)
        work = pass_work(stage)
        ticket.progress = lambda: ("Measuring", work.summary.share_done)
        self._backend.summarise([*stage.passes, stage], tier, ticket.check)
        assert isinstance(work.survey, MeasureSurvey)
        found = work.survey.columns(work.summary.value)
        status = _cut_by(box, self._own.info, found)
        columns = {"label": found["label"], STATUS: status} | found
        own = self._own if self._own.is_provisional else None
        table = ObjectTable(columns, self._labels, tuple(self._skipped), own)
        if own is None:
            return table
        is_open = is_unknown(found["label"]) if has_marks(own) else np.ones(len(status), bool)
        status[is_open] = Status.UNKNOWN
        if has_image and is_open.any() and not is_open.all():
            survey = _BesideUnknown(own, box)
            reads = [Input(own, survey.mapping)]
            beside = pass_stage(
                survey, "measure", survey.key, own.info, reads, self._backend.resources
            )
            self._backend.summarise([beside], tier, ticket.check)
            for t, ids in pass_work(beside).summary.value:
                rows = table.rows_of(t, ids)
                status[rows[rows >= 0]] = Status.UNKNOWN
        return table

    def _stage_of(self, pipeline: Pipeline, sides: dict[str, int]) -> Stage:
        info = pipeline.info()
        shape = [min(sides.get(a, 1), n) for a, n in zip(info.axes, info.shape, strict=True)]
        # The pending passes come first, so that one which ends meanwhile is among them.
        pending = pipeline.stage_for(0, whole(tuple(shape)))[0].pending_passes
        is_large = any(each.volume.size > SMALL_VOXELS for each in pending)
        stage, _ = pipeline.stage_for(0, whole(tuple(shape)), provisional=is_large)
        if stage.is_provisional:
            surveys = ((each, pass_work(each).survey) for each in pending)
            self._skipped += [each for each, survey in surveys if isinstance(survey, CensusSurvey)]
        return stage


def _keyed(stage: Stage) -> Stage:
    """Return a stage to measure. Tables are kept by lineage, but provisional IDs follow chunks."""
    return replace(stage, lineage=digest(stage.key)) if stage.is_provisional else stage


def _cut_by(box: Box, info: ArrayInfo, columns: dict[str, NDArray[Any]]) -> NDArray[np.uint8]:
    """Return the status of each object, by whether it reaches a face that is not the volume's."""
    status = np.zeros(len(columns["label"]), np.uint8)
    for axis in spatial_axes(info.axes):
        if (start := box.start[axis]) > 0:
            status[columns[f"start-{info.axes[axis]}"] == start] = Status.CUT
        if (stop := box.stop[axis]) < info.shape[axis]:
            status[columns[f"stop-{info.axes[axis]}"] == stop] = Status.CUT
    return status


_Ids: TypeAlias = tuple[int, NDArray[Any]]
"""A time point, and some of its IDs."""


class _BesideUnknown(Survey[_Ids, tuple[_Ids, ...]]):
    """Finds the IDs that touch an unknown one.

    One tile may see all of a large object, and the next not. The part in the first then has an
    ordinary ID, and its size would pass for that of the object.
    """

    def __init__(self, labels: Stage, box: Box) -> None:
        self.key = digest("beside unknown", labels.key, box)
        self._tiling = Tiling(labels.info)
        self.grid = self._tiling.grid
        self.chunks = ChunkSet.of_spans([self.grid.covering(box)])
        margin = tuple(int(axis in self._tiling.axes) for axis in range(len(box.shape)))
        self.mapping = Chained(Halo(margin), Within(box))

    def part(self, chunk: Index, blocks: Sequence[NDArray[Any]]) -> _Ids:
        (ids,) = blocks
        is_marked = is_unknown(ids)
        is_near = is_marked.copy()
        for axis in self._tiling.axes if is_marked.any() else ():
            along = np.moveaxis(is_near, axis, 0)
            along[1:] |= along[:-1]
            along[:-1] |= along[1:]
        return self._tiling.group_of(self.grid.box(chunk)), np.unique(ids[is_near & ~is_marked])

    def merge(self, parts: Mapping[Index, _Ids]) -> tuple[_Ids, ...]:
        return tuple(parts.values())
