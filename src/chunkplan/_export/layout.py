"""The levels of an export, their chunks and shards, and the order in which they are written."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from chunkplan._errors import InputError
from chunkplan._export.options import TIFF, Options
from chunkplan._graph.geometry import Regrid
from chunkplan._graph.kernel_op import length_ratio
from chunkplan._graph.limits import ceiling_bytes, checked_sides
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import points, whole
from chunkplan._grid.info import spatial_axes
from chunkplan._wording import size_text

# --- The levels of an export, and their chunks and shards. Axes are in the pipeline's order.

_CHUNK_DEPTH = 64
# With no shards a chunk is a file, and so is larger.
_CHUNK_VOXELS = {"0.5": 64**3, "0.4": 4 * 64**3}
_SHARD_BYTES = 32 * 2**20
_SHARD_SHARE = 1 / 32
_TILE_SHARE = 1 / 10
# tensorstore keeps about a kilobyte for each chunk of a shard that it is writing.
_MAX_CHUNKS_PER_SHARD = 2**16
# The journal has a word for each.
_MAX_SHARDS = 2**32
_COARSEST_SIDE = 256
_ZARR_DTYPES = {"u": (1, 2, 4, 8), "i": (1, 2, 4, 8), "f": (2, 4, 8), "c": (8, 16)}


@dataclass(frozen=True)
class Level:
    info: ArrayInfo
    shards: Shape
    """What is written, and resumed, as one. Version 0.4 keeps each of its chunks in a file."""
    factors: Shape
    """The voxels of the level before, per voxel of this one."""
    taken: Shape | None = None
    """Which of those a mask or labels take, on each axis. None if all are pooled."""

    @property
    def grid(self) -> ChunkGrid:
        return ChunkGrid(self.info.shape, self.shards)

    @property
    def counts(self) -> Shape:
        """Of shards, on each axis."""
        return tuple(-(-n // side) for n, side in zip(self.info.shape, self.shards, strict=True))

    @property
    def nbytes(self) -> int:
        return math.prod(self.info.shape) * self.info.dtype.itemsize


@dataclass(frozen=True)
class Layout:
    version: str
    levels: tuple[Level, ...]
    has_checksums: bool = True
    """Those that 0.1.0 began have none, and are finished so."""

    @property
    def rounds(self) -> list[range]:
        """The levels that are written together, in order.

        Where their shards match, level 1 is pooled from level 0 in memory, which saves reading
        most of the export back.
        """
        count = len(self.levels)
        together = 1 + (count > 1 and _are_paired(*self.levels[:2]))
        return [range(together), *(range(i, i + 1) for i in range(together, count))]

    @property
    def nbytes(self) -> int:
        return sum(level.nbytes for level in self.levels)

    def choices(self) -> list[dict[str, Any]]:
        """What `restored` takes."""
        return [
            {
                "factors": each.factors,
                "shape": each.info.shape,
                "chunks": each.info.chunks,
                "shards": each.shards,
            }
            for each in self.levels
        ]


def cropped(info: ArrayInfo, box: Box) -> ArrayInfo:
    """A box of a pipeline's level, as it is stored."""
    if not box.size:
        raise InputError(f"the box {box} is empty, so there is nothing to export")
    dtype = np.dtype(np.uint8) if info.dtype.kind == "b" else info.dtype
    if dtype.itemsize not in _ZARR_DTYPES[dtype.kind]:
        raise InputError(f"zarr has no {dtype}; end the pipeline with a cast")
    places = zip(info.axes, info.offset, box.start, info.voxel_size, strict=True)
    offset = tuple(at + first * size * (letter != "c") for letter, at, first, size in places)
    return replace(info, shape=box.shape, dtype=dtype, offset=offset)


def restored(
    info: ArrayInfo, version: str, choices: Sequence[dict[str, Any]], *, has_checksums: bool = True
) -> Layout:
    levels = []
    for each in choices:
        factors = tuple(each["factors"])
        info = Regrid(factors).result_info(info)
        info = replace(info, shape=each.get("shape", info.shape), chunks=each["chunks"])
        levels.append(Level(info, tuple(each["shards"]), factors))
    # 0.1.0 took the mode, and one pyramid must not mix the two.
    return Layout(version, _sampled(levels) if has_checksums else tuple(levels), has_checksums)


def chosen(info: ArrayInfo, options: Options, tile: Shape, budget_bytes: int) -> Layout:
    """`tile` is the shape in which the pipeline computes."""
    is_flat = options.version == TIFF
    if options.image_levels:
        pyramid = _pyramid_like(info, options.image_levels)
    else:
        pyramid = _pyramid(info, options.levels, is_flat=is_flat)
    first_factors = pyramid[min(1, len(pyramid) - 1)][1]
    chunks, shards = (
        None if given is None else checked_sides(given, info.axes, name)
        for name, given in (("chunks", options.chunks), ("shards", options.shards))
    )
    if chunks is None:
        chunks = _usual_chunks(info, _CHUNK_VOXELS[options.version])
        chunks = tuple(map(_divisor_near, shards, chunks)) if shards else chunks
    if shards is None:
        shards = _usual_shards(info, chunks, first_factors, tile, budget_bytes, is_flat=is_flat)
    elif any(map(operator.mod, shards, chunks)):
        raise InputError(f"shards {shards} must be a multiple of chunks {chunks} on every axis")
    levels = [_fitted(each, factors, chunks, shards) for each, factors in pyramid]
    if len(levels) > 1 and not options.shards:
        smaller = _fitted(*pyramid[1], chunks, tuple(map(operator.floordiv, shards, first_factors)))
        levels[1] = smaller if _are_paired(levels[0], smaller) else levels[1]
    _check_size(levels[0], budget_bytes)
    return Layout(options.version, _sampled(levels))


def _sampled(levels: Sequence[Level]) -> tuple[Level, ...]:
    """The mode would lose thin things. Halvings take the first and second voxel in turn, so that
    a sample stays near the middle of its box."""
    if levels[0].info.kind == "image":
        return tuple(levels)
    factors = np.array([level.factors for level in levels])
    is_even = factors % 2 == 0
    taken = (factors - 1) // 2 + (is_even & (is_even.cumsum(0) % 2 == 0))
    return tuple(replace(a, taken=tuple(map(int, b))) for a, b in zip(levels, taken, strict=True))


def _check_size(level: Level, budget_bytes: int) -> None:
    voxels = math.prod(level.shards)
    shard = f"a shard of {level.shards} voxels"
    if (size := voxels * level.info.dtype.itemsize) > ceiling_bytes(budget_bytes):
        raise InputError(
            f"{shard} is {size_text(size)}, more than the memory budget; give smaller chunks or "
            "shards"
        )
    if voxels // math.prod(level.info.chunks) > _MAX_CHUNKS_PER_SHARD:
        raise InputError(
            f"{shard} has over {_MAX_CHUNKS_PER_SHARD:,} chunks of {level.info.chunks}; give "
            "larger chunks or smaller shards"
        )
    if math.prod(level.counts) > _MAX_SHARDS:
        raise InputError(
            f"the export would have over {_MAX_SHARDS:,} shards of {level.shards} voxels; give "
            "larger shards, a smaller box or a coarser level"
        )


def _pyramid(info: ArrayInfo, count: int | None, *, is_flat: bool) -> list[tuple[ArrayInfo, Shape]]:
    """If it `is_flat`, as TIFF's is, each level halves both y and x and nothing else."""
    pyramid = [(info, (1,) * len(info.shape))]
    axes = [axis for axis in spatial_axes(info.axes) if not is_flat or info.axes[axis] != "z"]
    while len(pyramid) != count:
        longest = max((info.shape[axis] for axis in axes), default=1)
        if count is None and longest <= _COARSEST_SIDE:
            break
        if longest == 1:
            raise InputError(f"levels is {count}, but level {len(pyramid) - 1} is one voxel")
        flat = tuple(1 + (axis in axes and side > 1) for axis, side in enumerate(info.shape))
        factors = flat if is_flat else _halving(info)
        pyramid.append((info := Regrid(factors).result_info(info), factors))
    return pyramid


def _pyramid_like(info: ArrayInfo, models: Sequence[ArrayInfo]) -> list[tuple[ArrayInfo, Shape]]:
    """With another pyramid's shapes, wherever a whole factor gives them, rounded up or down."""
    pyramid = [(info, (1,) * len(info.shape))]
    for finer, model in itertools.pairwise(models):
        ratios = map(operator.truediv, model.voxel_size, finer.voxel_size)
        factors, shape = zip(*map(_shrunk, info.shape, model.shape, ratios), strict=True)
        info = replace(Regrid(factors).result_info(info), shape=shape)
        pyramid.append((info, factors))
    return pyramid


def _shrunk(side: int, wanted: int, ratio: float) -> tuple[int, int]:
    """A factor, and the side that it gives. `ratio` is that of the voxels' sizes."""
    near = max(1, round(side / wanted))
    for factor in (max(1, round(ratio)), near):
        if wanted in (side // factor, -(-side // factor)):
            return factor, wanted
    return near, -(-side // near)


def _halving(info: ArrayInfo) -> Shape:
    """The finest axes go first, so that voxels become as near to cubes as they can."""
    axes = [axis for axis in spatial_axes(info.axes) if info.shape[axis] > 1]
    unit = info.units[axes[-1]]
    sizes = {axis: info.voxel_size[axis] * length_ratio(info.units[axis], unit) for axis in axes}
    # Metadata is decimal, so twice the size may be off in its last bits.
    limit = 1.999 * min(sizes.values())
    return tuple(2 if sizes.get(axis, math.inf) < limit else 1 for axis in range(len(info.axes)))


def _usual_chunks(info: ArrayInfo, voxels: int) -> Shape:
    sides = [1] * len(info.axes)
    if "z" in info.axes:
        z = info.axes.index("z")
        sides[z] = min(_CHUNK_DEPTH, info.shape[z])
    return _grown(info, sides, voxels, ("yx", "z"))


def _usual_shards(
    info: ArrayInfo, chunks: Shape, factors: Shape, tile: Shape, budget_bytes: int, *, is_flat: bool
) -> Shape:
    # With room for a shard that spans the volume to be rounded up to whole chunks.
    ever = _MAX_CHUNKS_PER_SHARD // 4 * math.prod(map(min, chunks, info.shape))
    voxels = min(int(min(_SHARD_BYTES, budget_bytes * _SHARD_SHARE)) // info.dtype.itemsize, ever)
    most_for_tile = min(max(voxels, budget_bytes * _TILE_SHARE // info.dtype.itemsize), ever)
    # A TIFF's tiles are wide, and costly to read back.
    flat_bytes = min(4 * _SHARD_BYTES, budget_bytes * _SHARD_SHARE)
    max_paired = min(flat_bytes // info.dtype.itemsize, ever) if is_flat else voxels
    sides = list(chunks)
    # A whole tile, or it would be computed for each shard. Then a whole chunk of level 1.
    for least, most in (
        (tile, most_for_tile),
        (tuple(map(operator.mul, chunks, factors)), max_paired),
    ):
        wider = list(map(_rounded_up, map(max, sides, least), chunks))
        if math.prod(map(min, wider, info.shape)) <= most:
            sides = wider
    return _grown(info, sides, voxels, ("yx", "z", "c", "t"))


def _grown(info: ArrayInfo, sides: list[int], voxels: int, turns: Sequence[str]) -> Shape:
    """Along each group of axes in turn. Flat comes first: a sweep then holds few layers."""
    for letters in turns:
        axes = [axis for axis, letter in enumerate(info.axes) if letter in letters]
        while 2 * math.prod(map(min, sides, info.shape)) <= voxels:
            if not (growing := [axis for axis in axes if sides[axis] < info.shape[axis]]):
                break
            sides[min(reversed(growing), key=sides.__getitem__)] *= 2
    return tuple(sides)


def _fitted(info: ArrayInfo, factors: Shape, chunks: Shape, shards: Shape) -> Level:
    """Neither reaches further past the array than it must."""
    chunks = tuple(map(min, chunks, info.shape))
    shards = tuple(
        _rounded_up(min(max(side, 1), length), chunk)
        for side, chunk, length in zip(shards, chunks, info.shape, strict=True)
    )
    return Level(replace(info, chunks=chunks), shards, factors)


def _are_paired(finer: Level, coarser: Level) -> bool:
    sides = zip(finer.shards, coarser.shards, coarser.factors, finer.counts, strict=True)
    return finer.counts == coarser.counts and all(a == b * f or n == 1 for a, b, f, n in sides)


def _rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step


def _divisor_near(number: int, wanted: int) -> int:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    divisors = (*small, *(number // each for each in small))
    return min(divisors, key=lambda each: max(each / wanted, wanted / each))


# --- The order of shards in which least of their input is read twice.

Footprint: TypeAlias = Callable[[Shape], int]
"""The bytes that so many shards on each axis are made from."""

_CUT = 0.8
_BEYOND_ONE_SHARD = 1.1


def swept(span: Box, footprint: Footprint, held_bytes: float) -> Iterator[Index]:
    """Column by column, and slab by slab along each.

    A slab is one shard deep, and as wide as fits in `held_bytes`. So only the halos between
    columns are read twice.
    """
    counts = span.shape
    # What one shard needs is read anyway, and whole planes then serve all the shards beside it.
    held_bytes = max(held_bytes, _BEYOND_ONE_SHARD * footprint((1,) * len(counts)))
    slabs = [_slab(counts, axis, footprint, held_bytes) for axis in range(len(counts))]

    def cost(axis: int) -> tuple[float, int]:
        return _per_shard(_with(slabs[axis], axis, counts[axis]), footprint), footprint(slabs[axis])

    axis = min(range(len(counts)), key=cost)
    columns = ChunkGrid(counts, _with(slabs[axis], axis, counts[axis]))
    for column in map(columns.box, points(columns.covering(whole(counts)))):
        for step in range(counts[axis]):
            slab = Box(_with(column.start, axis, step), _with(column.stop, axis, step + 1))
            for index in points(slab):
                yield tuple(map(operator.add, index, span.start))


def group_shape(counts: Shape, footprint: Footprint, most: int) -> Shape:
    """Up to `most` shards that share as much of their input as they can."""
    shape = (1,) * len(counts)
    while True:
        doubled = (_with(shape, axis, min(2 * shape[axis], n)) for axis, n in enumerate(counts))
        larger = [each for each in doubled if each != shape and math.prod(each) <= most]
        if not larger:
            return shape
        shape = min(larger, key=lambda each: _per_shard(each, footprint))


def _slab(counts: Shape, along: int, footprint: Footprint, held_bytes: float) -> Shape:
    def cost(slab: Shape) -> float:
        return _per_shard(_with(slab, along, counts[along]), footprint)

    def narrower(axis: int) -> Shape:
        columns = -(-counts[axis] // int(_CUT * slab[axis]))
        return _with(slab, axis, -(-counts[axis] // columns))

    def price(cut: Shape) -> float:
        """What more is read, for the memory that is saved."""
        return (cost(cut) - cost(slab)) / (math.log(footprint(slab) / footprint(cut)) + 1e-9)

    slab = _with(counts, along, 1)
    while footprint(slab) > held_bytes:
        slab = min((narrower(axis) for axis, side in enumerate(slab) if side > 1), key=price)
    return slab


def _per_shard(shape: Shape, footprint: Footprint) -> float:
    return footprint(shape) / math.prod(shape)


def _with(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])
