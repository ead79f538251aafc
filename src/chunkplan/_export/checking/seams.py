"""Choose blocks for a stage that meet where its own do not."""

from __future__ import annotations

import math
from typing import NamedTuple

from chunkplan._graph import tiling
from chunkplan._graph.op_node import bytes_to_compute
from chunkplan._graph.op_stage import setup_of
from chunkplan._graph.stage import Stage
from chunkplan._graph.step import total_halo
from chunkplan._graph.tiling import TILE_SHARE
from chunkplan._grid import Box, Shape

# A network that pools gives another result unless it is shifted by whole pooled voxels. This
# allows for five poolings by two.
_MOST_POOLING = 32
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
    last, own = setup_of(stage).steps[-1], stage.grid.chunks
    is_fixed = last.op.block is not None or last.usual_chunks is not None
    sides = own if is_fixed else _other_sides(stage)
    lead, single, spanned, missed = [], "", "", ""
    for axis, (letter, side) in enumerate(zip(stage.axes, sides, strict=True)):
        start, stop, length = region.start[axis], region.stop[axis], stage.info.shape[axis]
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
            step = math.gcd(side, _MOST_POOLING) if is_fixed else 1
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
    setup, shape = setup_of(stage), stage.info.shape
    regrid, sides = setup.steps[0].regrid, []
    for side, halo, length in zip(setup.chunks, total_halo(setup.steps), shape, strict=True):
        # An op may count on a block that halves evenly a few times.
        is_halved = side % 32 == 0 and side >= 8 * halo
        sides.append(min(_WIDENED_SIDE, length) if side == 1 else side // 2 if is_halved else side)
    fitting = tiling.shrunk(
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
