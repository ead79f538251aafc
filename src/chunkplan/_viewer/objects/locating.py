"""From a row to a voxel of its object, and from a click to an object. Both wait for the engine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._grid import Box
from chunkplan._grid.box import intersect, whole
from chunkplan._viewer.frame import rescaled
from chunkplan._viewer.objects.jobs import Ticket
from chunkplan._viewer.objects.table import Name, ObjectTable
from chunkplan._viewer.sight import Sight

# A click may miss its object by this many pixels of the canvas, and by at most this many voxels.
SLACK_PIXELS = 5
_MAX_SLACK_VOXELS = 128
# A step to another plane counts as this many within one.
_HIDDEN_WEIGHT = 2.0**20


def voxel_of(table: ObjectTable, row: int, sight: Sight, ticket: Ticket) -> dict[str, int]:
    """Return a voxel of an object, in the plane nearest its centroid, which may lie outside it."""
    info = table.labels.info()
    box = Sight(table.bounds_of(row), ()).box_in(info)
    centres = table.centres_of(row)
    centre = np.array([centres.get(a, at) for a, at in zip(info.axes, box.start, strict=True)])
    weights = np.array([1 if letter in sight.displayed else _HIDDEN_WEIGHT for letter in info.axes])
    stage = table.stage_for(0, box)
    span = stage.covering(box)
    chunks = np.indices(span.shape).reshape(len(span.shape), -1).T + span.start
    starts = chunks * stage.grid.chunks
    nearest = np.clip(centre, starts, starts + stage.grid.chunks - 1)
    for chunk in chunks[np.argsort(np.abs(nearest - centre) @ weights)]:
        part = intersect(stage.grid.box(tuple(chunk.tolist())), box)
        voxels = np.argwhere(table.read(0, part, ticket) == table.columns["label"][row])
        if len(voxels):
            centre = voxels[np.argmin(np.abs(voxels + part.start - centre) @ weights)] + part.start
            break
    found = zip(info.axes, centre.round().tolist(), strict=True)
    return {letter: int(at) for letter, at in found if letter != "c"}


def object_at(
    table: ObjectTable,
    point: Mapping[str, float],
    slack: Mapping[str, float],
    level: int,
    ticket: Ticket,
) -> Name | None:
    """Return the object that `level` shows at a point, or else the nearest within `slack`."""
    labels = table.labels
    info = labels.info()
    voxel = [0 if letter == "c" else round(point[letter]) for letter in info.axes]
    t = voxel[info.axes.index("t")] if "t" in info.axes else 0
    clicked = intersect(Box(voxel, [at + 1 for at in voxel]), whole(info.shape))
    if not clicked.size:
        return None
    if level:
        coarse = rescaled(clicked, info.shape, labels.info(level).shape)
        name = Name(t, table.read(level, coarse, ticket).item())
        if table.row_of(name) is not None:
            return name
    reach = [min(int(slack.get(a, 0)), _MAX_SLACK_VOXELS) * (a in "zyx") for a in info.axes]
    around = Box(np.subtract(voxel, reach).tolist(), (np.add(voxel, reach) + 1).tolist())
    box = intersect(around, whole(info.shape))
    ids = table.read(0, box, ticket)
    if not len(voxels := np.argwhere(ids)):
        return None
    nearest = voxels[np.argmin(np.square(voxels + box.start - voxel).sum(axis=1))]
    return Name(t, ids[tuple(nearest)].item())


def object_along(
    table: ObjectTable, sight: Sight, point: Mapping[str, float], ahead: Mapping[str, float]
) -> Name | None:
    """Return the object whose bounds a ray through two points meets first, for a click in 3D."""
    rows = table.rows_touching(sight.box_in(table.labels.info()))
    enters: NDArray[Any] = np.full(len(rows), -np.inf)
    leaves: NDArray[Any] = np.full(len(rows), np.inf)
    for letter in set(sight.displayed) & set(table.spatial_letters):
        step = (ahead[letter] - point[letter]) or 1e-30
        faces = [table.columns[f"{end}-{letter}"][rows] - 0.5 for end in ("start", "stop")]
        crossings = (np.array(faces) - point[letter]) / step
        enters = np.maximum(enters, crossings.min(axis=0))
        leaves = np.minimum(leaves, crossings.max(axis=0))
    hits = np.flatnonzero(enters <= leaves)
    return table.name_of(int(rows[hits[np.argmin(enters[hits])]])) if len(hits) else None
