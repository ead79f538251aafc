"""A stage's geometry: the box of each input that a box of it is made from, and its chunk shape.

The limits on what can be asked are here too. Each is checked before anything is read or allocated.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from chunkplan._errors import InputError
from chunkplan._grid import ArrayInfo, Box, ChunkSet, Shape
from chunkplan._grid.box import grow, intersect, whole
from chunkplan._grid.info import channel_count, known_channels, spatial_axes, whole_per_axis

_PER_AXIS = ("shape", "chunks", "axes", "voxel_size", "offset", "units")
# One chunk's block and inputs may take this share of the budget, so that several run at once.
TILE_SHARE = 1 / 3
_PLANE_SIDE = 256
_VOLUME_TILE = (64, 128, 128)
# A box up to this deep is a slab, and its tiles are about as thin as it is.
_SLAB_DEPTH = 16
_MIN_SIDE = 8
# Work that outgrows the budget runs alone, but past this size it is refused.
MAX_BYTES_OVER_BUDGET = 2**30
# They all become jobs in one event, and a job is about a kilobyte of Python's objects.
MAX_INPUT_CHUNKS = 2**18
MAX_BLOCKS_PER_CALL = 2**16
# Stages are built, and their jobs made, by recursion.
MAX_STAGES_IN_A_ROW = 100
# `len` gives no more than a machine word.
MAX_CHUNKS_PLANNED = 2**62
# A pass keeps about a kilobyte for each. In the usual tiles they are 7 * 10^13 voxels.
_MAX_CHUNKS_IN_A_PASS = 2**24
_MAX_HALO = 2**20
_MAX_CHUNK_SIDE = 2**31
# Positions and counts pass through floats, which are exact up to here.
_MAX_VOXELS = 2**53


class BoxMapping(Protocol):
    """The geometry of one input of a stage: which part of it a box of the result is made from."""

    def input_box(self, box: Box) -> Box:
        """Map a box of the result. Either box may overhang, and a larger one never reads less."""


class Halo(NamedTuple):
    """A mapping that reads a margin on every side."""

    margin: Shape

    def input_box(self, box: Box) -> Box:
        return grow(box, self.margin)


class Within(NamedTuple):
    """A mapping that computes only one part of the result."""

    part: Box

    def input_box(self, box: Box) -> Box:
        return intersect(box, self.part)


class Chained(NamedTuple):
    """Two mappings in a row. `outer` is the one that is nearer the result."""

    outer: BoxMapping
    inner: BoxMapping

    def input_box(self, box: Box) -> Box:
        return self.inner.input_box(self.outer.input_box(box))


@dataclass(frozen=True)
class Regrid:
    """The mapping of an op that may shrink the grid, and drop or add the channel axis."""

    factors: Shape
    """The input's voxels per voxel of the result, on each axis of the result."""
    dropped: tuple[int, range] | None = None
    """An axis of the input that the result lacks, and what every box reads of it."""
    added: int | None = None
    """An axis of the result that the input lacks. Each chunk has all of it."""
    margins: tuple[Shape, Shape] | None = None
    """The margins that are read too, before and after, on each axis of the input."""

    @property
    def changes_grid(self) -> bool:
        return self.dropped is not None or self.added is not None or max(self.factors) > 1

    @cached_property
    def is_identity(self) -> bool:
        return not self.changes_grid and self.margins is None

    @property
    def result_axes(self) -> list[int | None]:
        """The result's axis for each axis of the input; None for the dropped one."""
        axes: list[int | None] = [i for i in range(len(self.factors)) if i != self.added]
        if self.dropped is not None:
            axes.insert(self.dropped[0], None)
        return axes

    def with_margins(self, before: Shape, after: Shape) -> Regrid:
        return replace(self, margins=(before, after))

    def input_box(self, box: Box) -> Box:
        """Return the part of the input that `box` of the result is made from. It may overhang."""
        if self.is_identity:
            return box
        start, stop = (list(map(int.__mul__, end, self.factors)) for end in (box.start, box.stop))
        if self.added is not None:
            del start[self.added], stop[self.added]
        if self.dropped is not None:
            axis, positions = self.dropped
            start.insert(axis, positions.start)
            stop.insert(axis, positions.stop)
        if self.margins is None:
            return Box(start, stop)
        before, after = self.margins
        return Box(list(map(int.__sub__, start, before)), list(map(int.__add__, stop, after)))

    def source_shape(self, shape: Shape) -> Shape:
        return self.input_box(whole(shape)).shape

    def source_tile(self, tile: Shape, within: Shape | None = None) -> Shape:
        """Return the input's shape under a tile, with no margins and no larger than `within`."""
        sides = (self if self.margins is None else replace(self, margins=None)).source_shape(tile)
        return tuple(map(min, sides, within or sides))

    def spanning(self, chunks: Shape, shape: Shape) -> Shape:
        """Widen chunks of a result of this `shape`, so that they span the added axis."""
        return tuple(shape[i] if i == self.added else side for i, side in enumerate(chunks))

    def result_info(self, info: ArrayInfo, channels: int = 1) -> ArrayInfo:
        """Describe the result, given the input. `channels` is the length of the added axis."""
        fields = {name: list(getattr(info, name)) for name in _PER_AXIS}
        for values, new in zip(fields.values(), (channels, channels, "c", 1, 0, None), strict=True):
            if self.dropped is not None:
                del values[self.dropped[0]]
            if self.added is not None:
                values.insert(self.added, new)
        for axis, factor in enumerate(self.factors):
            fields["shape"][axis] = -(-fields["shape"][axis] // factor)
            fields["offset"][axis] += fields["voxel_size"][axis] * (factor - 1) / 2
            fields["voxel_size"][axis] *= factor
        kept = known_channels(info)
        if self.dropped is not None:
            kept = tuple(kept[i] for i in self.dropped[1] if kept and self.added is None)
        return replace(info, source_channels=kept, **fields)  # type: ignore[arg-type]


def channel_regrid(info: ArrayInfo, count: int | None, factors: Shape | None = None) -> Regrid:
    """Return the mapping of an op that turns all of its input's channels into `count` others.

    With None, the result has no channel axis. `factors` has a number for each axis of the input.
    """
    kept = list(factors or (1,) * len(info.axes))
    dropped = None
    # A new channel axis goes first, because napari lines layers up by their last axes.
    axis = 0
    if "c" in info.axes:
        axis = info.axes.index("c")
        dropped = (axis, range(info.shape[axis]))
        del kept[axis]
    if count is None:
        return Regrid(tuple(kept), dropped)
    return Regrid((*kept[:axis], 1, *kept[axis:]), dropped, axis)


def declared_factors(
    name: str, finest: tuple[ArrayInfo, ArrayInfo], level: tuple[ArrayInfo, ArrayInfo]
) -> dict[str, int]:
    """Work out from an op's `output_info` how much it shrinks each axis but c, by its letter.

    `finest` and `level` are what the op takes and gives at level 0 and at this level. Both are
    needed, because a coarse level's few voxels may fit several factors.
    """
    takes, gives = level
    letters = [letter for letter in takes.axes if letter != "c"]
    if letters != [letter for letter in gives.axes if letter != "c"]:
        raise InputError(
            f"{name}'s output_info turns the axes {''.join(takes.axes)} into "
            f"{''.join(gives.axes)}, but only c may come or go"
        )
    factors = {}
    for letter in letters:
        length, result = _lengths(letter, *level)
        factor = _factor(name, letter, *finest)
        # A projection spans each level's own length.
        is_projection = factor == _lengths(letter, *finest)[0]
        is_kept = _fits(length, factor, result) and not is_projection
        factors[letter] = factor if is_kept else _factor(name, letter, *level)
    return factors


def _lengths(letter: str, takes: ArrayInfo, gives: ArrayInfo) -> tuple[int, int]:
    return takes.shape[takes.axes.index(letter)], gives.shape[gives.axes.index(letter)]


def _factor(name: str, letter: str, takes: ArrayInfo, gives: ArrayInfo) -> int:
    old = takes.axes.index(letter)
    new = gives.axes.index(letter)
    length, result = _lengths(letter, takes, gives)
    ratio = gives.voxel_size[new] / takes.voxel_size[old]
    declared = round(ratio) if abs(ratio - round(ratio)) < 1e-6 * ratio else 0
    if declared and _fits(length, declared, result):
        return declared
    if result == length:
        return 1
    if ratio == 1 and length % result == 0:
        return length // result
    around = range(max(length // result - 1, 2), length // result + 3)
    if ratio == 1 and len(found := [each for each in around if _fits(length, each, result)]) == 1:
        return found[0]
    raise InputError(
        f"{name}'s output_info turns {length} voxels along {letter} into {result}; divide the "
        "shape by a whole number and multiply voxel_size by the same. A border that an op leaves "
        "out is its halo"
    )


def _fits(length: int, factor: int, result: int) -> bool:
    return result in (length // factor, -(-length // factor))


def declared_grid(
    takes: ArrayInfo, gives: ArrayInfo, factors: dict[str, int], *, mixes_channels: bool
) -> tuple[Regrid, ArrayInfo]:
    """Return the mapping of an op that has declared `gives`, and `gives` with its gaps filled.

    Unless the op says otherwise, a voxel of the result fills its box and is centred in it.
    """
    places = ["".join(info.axes).find("c") for info in (takes, gives)]
    dropped = added = None
    if mixes_channels or places[0] != places[1] or channel_count(takes) != channel_count(gives):
        dropped = (places[0], range(channel_count(takes))) if places[0] >= 0 else None
        added = places[1] if places[1] >= 0 else None
    regrid = Regrid(tuple(factors.get(letter, 1) for letter in gives.axes), dropped, added)
    sizes = list(gives.voxel_size)
    offsets = list(gives.offset)
    for axis, (letter, factor) in enumerate(zip(gives.axes, regrid.factors, strict=True)):
        if factor > 1:
            size, offset = (
                each[takes.axes.index(letter)] for each in (takes.voxel_size, takes.offset)
            )
            sizes[axis] *= factor if sizes[axis] == size else 1
            offsets[axis] += size * (factor - 1) / 2 if offsets[axis] == offset else 0
    chunks = dict(zip(takes.axes, takes.chunks, strict=True))
    return regrid, replace(
        gives,
        chunks=tuple(chunks.get(letter, 1) for letter in gives.axes),
        voxel_size=tuple(sizes),
        offset=tuple(offsets),
        source_channels=known_channels(takes),
    )


def tile_for(info: ArrayInfo, box_shape: Shape) -> Shape:
    """Return the chunk shape that suits a request. Few exist, so that requests share chunks."""
    spatial = spatial_axes(info.axes)
    sides = dict.fromkeys(spatial, _PLANE_SIDE)
    if len(spatial) == len(_VOLUME_TILE):
        # An axis that the box spans from end to end is not one that the user steps along.
        thin = [a for a in spatial if box_shape[a] <= _SLAB_DEPTH and box_shape[a] < info.shape[a]]
        if thin:
            axis = min(thin, key=box_shape.__getitem__)
            sides[axis] = _power_of_two_from(box_shape[axis])
        elif min(info.shape[axis] for axis in spatial) > _SLAB_DEPTH:
            sides = dict(zip(spatial, _VOLUME_TILE, strict=True))
    return with_spatial_sides(info, sides)


def with_spatial_sides(info: ArrayInfo, sides: dict[int, int]) -> Shape:
    """Return chunks with these sides, of one time point and channel unless colours come last."""
    last = len(info.shape) - 1
    return tuple(
        min(length, sides.get(axis, length if axis == last and letter == "c" else 1))
        for axis, (letter, length) in enumerate(zip(info.axes, info.shape, strict=True))
    )


def like_storage(info: ArrayInfo, stored_axes: tuple[str, ...], storage: Shape) -> Shape:
    """Return chunks with the spatial sides of the source's `storage` chunks."""
    sides = dict(zip(stored_axes, storage, strict=True))
    return with_spatial_sides(info, {i: sides[info.axes[i]] for i in spatial_axes(info.axes)})


def coarsened(tile: Shape, factors: Shape) -> Shape:
    """Return the tile that is made from about one `tile` of input, if voxels grow by `factors`."""
    return tuple(max(side // factor, 1) for side, factor in zip(tile, factors, strict=True))


def widened(tile: Shape, halo: Shape, shape: Shape) -> Shape:
    """Grow a tile's wide sides until the halo is no longer most of its block."""
    return tuple(
        min(length, max(side, _power_of_two_from(2 * margin))) if side > _SLAB_DEPTH else side
        for side, margin, length in zip(tile, halo, shape, strict=True)
    )


def shrunk(
    tile: Shape, needs_bytes: Callable[[Shape], int], limit_bytes: int, factors: Shape | None = None
) -> Shape:
    """Halve a tile's sides until what it needs fits, or until halving stops helping."""
    best = tile
    smallest = coarsened((_MIN_SIDE,) * len(tile), factors or (1,) * len(tile))
    while needs_bytes(best) > limit_bytes and any(map(int.__gt__, tile, smallest)):
        halves = [
            (*tile[:axis], -(-tile[axis] // 2), *tile[axis + 1 :])
            for axis in sorted(range(len(tile)), key=tile.__getitem__, reverse=True)
            if tile[axis] > smallest[axis]
        ]
        # The longest side, unless another saves clearly more, as z does over stored planes.
        min_bytes = min(map(needs_bytes, halves))
        tile = next(half for half in halves if needs_bytes(half) <= 1.15 * min_bytes)
        if needs_bytes(tile) < 0.75 * needs_bytes(best):
            best = tile
    return best


def _power_of_two_from(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def ceiling_bytes(budget_bytes: int) -> int:
    """Return the most memory that one indivisible piece of work may take."""
    return max(budget_bytes, MAX_BYTES_OVER_BUDGET)


def check_halo(halo: Shape, name: str, what: str = "halo") -> None:
    if max(halo) > _MAX_HALO:
        raise InputError(f"{name}'s {what} is over {_MAX_HALO:,} voxels")


def checked_sides(given: Any, axes: tuple[str, ...], what: str) -> Shape:
    """Check the shape of a block, a chunk or a shard, and spread it over all axes."""
    sides = whole_per_axis(given, axes, 1, what)
    if max(sides) > _MAX_CHUNK_SIDE:
        raise InputError(f"a side of {what} is over {_MAX_CHUNK_SIDE:,} voxels")
    return sides


def check_volume(shape: Shape) -> None:
    if max(shape) > _MAX_VOXELS:
        raise InputError("a side of the volume is over 2^53 voxels")


def check_streamed(box: Box, verb: str) -> None:
    """Refuse a box that is too large to go through even piece by piece."""
    if box.size > _MAX_VOXELS:
        raise InputError(
            f"the box {box} has over 2^53 voxels; {verb} a smaller box or a coarser level"
        )


def check_pass(chunks: ChunkSet, name: str) -> None:
    if sum(span.size for span in chunks.spans()) > _MAX_CHUNKS_IN_A_PASS:
        raise InputError(
            f"{name} would go over more than {_MAX_CHUNKS_IN_A_PASS:,} chunks; put Downsample "
            "before it, or export a box and work on that"
        )
