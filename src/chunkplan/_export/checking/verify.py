"""Read a box under two unrelated chunkings, and report where they differ."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

from numpy.typing import NDArray

from chunkplan._errors import InputError
from chunkplan._export.checking.chunkings import Chunkings
from chunkplan._export.checking.differences import Differences, allowance
from chunkplan._export.checking.fault import fault_near
from chunkplan._export.checking.verification import Verification
from chunkplan._graph.limits import check_streamed
from chunkplan._graph.source import checked_level
from chunkplan._grid import Box, BoxLike, as_box
from chunkplan._grid.box import slices_within
from chunkplan._pipeline.pipeline import Pipeline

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
    chunkings = Chunkings(frozen, frozen._stage_for(level, region)[0], level, region)
    found = chunkings.compare(chunkings.own, chunkings.others, region, float(tolerance))
    notes = []
    if found.is_flat and not found.count and chunkings.suspects and region.size > 1:
        notes.append("seams in other data, since the result has one value all over this box")
    otherwise = "No op was found at fault; the source may give other voxels on each read."
    return _report(chunkings, found, level, region, otherwise, notes)


def recheck(pipeline: Pipeline, level: int, box: BoxLike, written: NDArray[Any]) -> Verification:
    """Like `verify`, for what was stored of `box` from a read of the whole level."""
    frozen, level, region = _checked(pipeline, level, box, 0)
    chunkings = Chunkings(frozen, frozen._stage_for(level, None)[0], level, region)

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
    frozen = pipeline._fresh()
    level = checked_level(level, frozen.num_levels)
    if not (region := as_box(box, frozen.info(level).shape)).size:
        raise InputError(f"the box {region} has no voxels to compare")
    check_streamed(region, "verify")
    return frozen, level, region


def _report(
    chunkings: Chunkings, found: Differences, level: int, box: Box, otherwise: str, notes: list[str]
) -> Verification:
    name, advice = None, ""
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
