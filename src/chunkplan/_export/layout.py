"""How an export is stored: its levels, chunks and shards, and the `Writer` that each format has.

Axes are in the pipeline's order throughout. A writer puts them in its format's.
"""

from __future__ import annotations

import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ExportError, InputError
from chunkplan._export.options import TIFF, Options
from chunkplan._graph.geometry import Regrid, ceiling_bytes, checked_sides
from chunkplan._graph.source import StyledChannel
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import whole
from chunkplan._grid.info import length_ratio, spatial_axes
from chunkplan._wording import size_text

_CHUNK_DEPTH = 64
# With no shards a chunk is a file, and so is larger.
_CHUNK_VOXELS = {"0.5": 64**3, "0.4": 4 * 64**3}
_SHARD_BYTES = 32 * 2**20
_SHARD_BUDGET_SHARE = 1 / 32
_TILE_BUDGET_SHARE = 1 / 10
# tensorstore keeps about a kilobyte for each chunk of a shard that it is writing.
_MAX_CHUNKS_PER_SHARD = 2**16
# The journal has a word for each.
_MAX_SHARDS = 2**32
_COARSEST_SIDE = 256
_ZARR_DTYPES = {"u": (1, 2, 4, 8), "i": (1, 2, 4, 8), "f": (2, 4, 8), "c": (8, 16)}


@dataclass(frozen=True)
class ExportLevel:
    """One level of an export's pyramid, as it is written."""

    info: ArrayInfo
    shards: Shape
    """The shape of a shard, the unit of writing and resuming. In 0.4 it is a file per chunk."""
    factors: Shape
    """The voxels of the level before, per voxel of this one."""
    sampled_at: Shape | None = None
    """Which of those a mask or labels take, on each axis. None if all are pooled."""

    @property
    def shard_grid(self) -> ChunkGrid:
        return ChunkGrid(self.info.shape, self.shards)

    @property
    def chunk_grid(self) -> ChunkGrid:
        return ChunkGrid(self.info.shape, self.info.chunks)

    @property
    def counts(self) -> Shape:
        """The number of shards on each axis."""
        return tuple(-(-n // side) for n, side in zip(self.info.shape, self.shards, strict=True))

    @property
    def nbytes(self) -> int:
        return math.prod(self.info.shape) * self.info.dtype.itemsize


@dataclass(frozen=True)
class Round:
    """One pass over the volume, which writes the same shard of each of its levels together."""

    numbers: range
    """The positions of `levels` in the pyramid, where 0 is the finest."""
    levels: tuple[ExportLevel, ...]

    @property
    def span(self) -> Box:
        """The indices of all its shards."""
        return whole(self.levels[0].counts)

    @property
    def bytes_per_voxel(self) -> float:
        """The bytes of all its levels, per voxel of the first."""
        return sum(level.nbytes for level in self.levels) / math.prod(self.levels[0].info.shape)

    def box(self, shard: Index) -> Box:
        """Return a shard's voxels in the first level."""
        return self.levels[0].shard_grid.box(shard)


@dataclass(frozen=True)
class Layout:
    """The format and the levels of an export."""

    format: str
    """A version of OME-Zarr, "0.5" or "0.4", or `TIFF`."""
    levels: tuple[ExportLevel, ...]
    is_legacy: bool = False
    """Whether 0.1.0 began it. Then chunks have no checksums, and labels are pooled by the mode."""

    @property
    def rounds(self) -> list[Round]:
        """Its passes, in order.

        Where their shards match, level 1 is pooled from level 0 in memory, which saves reading
        most of the export back.
        """
        count = len(self.levels)
        together = 1 + (count > 1 and _are_paired(*self.levels[:2]))
        cuts = itertools.pairwise([0, *range(together, count + 1)])
        return [Round(range(start, stop), self.levels[start:stop]) for start, stop in cuts]

    @property
    def nbytes(self) -> int:
        return sum(level.nbytes for level in self.levels)

    def choices(self) -> list[dict[str, Any]]:
        """Return what an export records of its levels, as `restored` takes it."""
        return [
            {
                "factors": each.factors,
                "shape": each.info.shape,
                "chunks": each.info.chunks,
                "shards": each.shards,
            }
            for each in self.levels
        ]

    def restored(self, choices: Sequence[dict[str, Any]], *, is_legacy: bool) -> Layout:
        """Return the layout that an earlier run chose for the same result."""
        info = self.levels[0].info
        levels = []
        for each in choices:
            factors = tuple(each["factors"])
            info = Regrid(factors).result_info(info)
            info = replace(info, shape=each.get("shape", info.shape), chunks=each["chunks"])
            levels.append(ExportLevel(info, tuple(each["shards"]), factors))
        return Layout(
            self.format, tuple(levels) if is_legacy else _with_sampling(levels), is_legacy
        )


class Metadata(NamedTuple):
    """What a finished export says beside its voxels."""

    name: str
    channels: Sequence[StyledChannel]
    record: dict[str, Any]
    """How it was made."""
    image_levels: Sequence[ArrayInfo]
    """The levels of the image that it is labels of, if any."""


class Writer(ABC):
    """Writes an export's levels in one format, and reads them back. Any thread may use it.

    `place` is the folder of an unfinished export, or a finished export. With None, what is written
    is only measured. At most `threads` compress at once. A `number` is that of a level, from 0.
    """

    def __init__(self, place: Path | None, layout: Layout, threads: int, writes: bool) -> None:
        self.place = place or Path()
        self.layout = layout

    @abstractmethod
    def write(self, number: int, box: Box, voxels: NDArray[Any]) -> None:
        """Store a whole shard of a level. Each file is replaced whole."""

    @abstractmethod
    def read(self, number: int, box: Box) -> NDArray[Any]:
        """Read a box of a level back. A chunk that fails its checksum raises `ExportError`."""

    @abstractmethod
    def files_of(self, number: int, shard: Index) -> list[Path]:
        """Return the files that a shard may have. One of only zeros may be absent."""

    @abstractmethod
    def measured_bytes(self) -> int:
        """Return the size of what a writer with no place was given, once compressed."""

    @abstractmethod
    def finish(self, metadata: Metadata, on_copied: Callable[[float], None]) -> Path:
        """Make the shards a whole image, and return what is to become the destination.

        A format that has to copy voxels for that tells `on_copied` their bytes. It may raise.
        """

    @abstractmethod
    def is_finished(self) -> bool:
        """Return whether all that `finish` adds is still there."""

    def bytes_on_disk(self, round_: Round, shard: Index) -> int:
        total = 0
        for number in round_.numbers:
            for file in self.files_of(number, shard):
                with suppress(FileNotFoundError):
                    total += file.stat().st_size
        return total

    def is_readable(self, round_: Round, shard: Index) -> bool:
        try:
            for number in round_.numbers:
                self.read(number, self.layout.levels[number].shard_grid.box(shard))
        except ExportError:
            return False
        return True


def stored_info(info: ArrayInfo, box: Box) -> ArrayInfo:
    """Describe a box of a pipeline's level as it is stored."""
    if not box.size:
        raise InputError(f"the box {box} is empty, so there is nothing to export")
    dtype = np.dtype(np.uint8) if info.dtype.kind == "b" else info.dtype
    if dtype.itemsize not in _ZARR_DTYPES[dtype.kind]:
        raise InputError(f"zarr has no {dtype}; end the pipeline with a cast")
    places = zip(info.axes, info.offset, box.start, info.voxel_size, strict=True)
    offset = tuple(at + first * size * (letter != "c") for letter, at, first, size in places)
    return replace(info, shape=box.shape, dtype=dtype, offset=offset)


def choose_layout(info: ArrayInfo, options: Options, tile: Shape, budget_bytes: int) -> Layout:
    """Choose what the options leave open. `tile` is the shape in which the pipeline computes."""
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
    levels = [_fitted_level(each, factors, chunks, shards) for each, factors in pyramid]
    if len(levels) > 1 and not options.shards:
        # With shards that are smaller by its factors, level 1 can share the first round.
        halved = tuple(map(operator.floordiv, shards, first_factors))
        smaller = _fitted_level(*pyramid[1], chunks, halved)
        levels[1] = smaller if _are_paired(levels[0], smaller) else levels[1]
    _check_size(levels[0], budget_bytes)
    return Layout(options.version, _with_sampling(levels))


def _pyramid(info: ArrayInfo, count: int | None, *, is_flat: bool) -> list[tuple[ArrayInfo, Shape]]:
    """Return each level with its factors. A flat pyramid, as TIFF's is, halves only y and x."""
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


def _halving(info: ArrayInfo) -> Shape:
    """Return factors that halve the finest axes, so that voxels become nearly cubes."""
    axes = [axis for axis in spatial_axes(info.axes) if info.shape[axis] > 1]
    unit = info.units[axes[-1]]
    sizes = {axis: info.voxel_size[axis] * length_ratio(info.units[axis], unit) for axis in axes}
    # Metadata is decimal, so twice the size may be off in its last bits.
    limit = 1.999 * min(sizes.values())
    return tuple(2 if sizes.get(axis, math.inf) < limit else 1 for axis in range(len(info.axes)))


def _pyramid_like(info: ArrayInfo, models: Sequence[ArrayInfo]) -> list[tuple[ArrayInfo, Shape]]:
    """Return levels of another pyramid's shapes, wherever a whole factor gives them."""
    pyramid = [(info, (1,) * len(info.shape))]
    for finer, model in itertools.pairwise(models):
        ratios = map(operator.truediv, model.voxel_size, finer.voxel_size)
        factors, shape = zip(*map(_shrunk, info.shape, model.shape, ratios), strict=True)
        info = replace(Regrid(factors).result_info(info), shape=shape)
        pyramid.append((info, factors))
    return pyramid


def _shrunk(side: int, wanted: int, ratio: float) -> tuple[int, int]:
    """Return a factor, and the side that it gives. `ratio` is that of the voxels' sizes."""
    near = max(1, round(side / wanted))
    for factor in (max(1, round(ratio)), near):
        if wanted in (side // factor, -(-side // factor)):
            return factor, wanted
    return near, -(-side // near)


def _with_sampling(levels: Sequence[ExportLevel]) -> tuple[ExportLevel, ...]:
    """Make the levels of labels and masks sample, since the mode would lose thin things.

    Halvings take the first and second voxel in turn, so a sample stays near the middle of its box.
    """
    if levels[0].info.kind == "image":
        return tuple(levels)
    factors = np.array([level.factors for level in levels])
    is_even = factors % 2 == 0
    positions = (factors - 1) // 2 + (is_even & (is_even.cumsum(0) % 2 == 0))
    return tuple(
        replace(level, sampled_at=tuple(position))
        for level, position in zip(levels, positions.tolist(), strict=True)
    )


def _usual_chunks(info: ArrayInfo, voxels: int) -> Shape:
    sides = [
        min(_CHUNK_DEPTH, n) if a == "z" else 1 for a, n in zip(info.axes, info.shape, strict=True)
    ]
    return doubled_up_to(voxels, sides, info, ("yx", "z"))


def _usual_shards(
    info: ArrayInfo, chunks: Shape, factors: Shape, tile: Shape, budget_bytes: int, *, is_flat: bool
) -> Shape:
    def voxels_in(size_bytes: float) -> int:
        # With room for a shard that spans the volume to be rounded up to whole chunks.
        max_voxels = _MAX_CHUNKS_PER_SHARD // 4 * math.prod(map(min, chunks, info.shape))
        return min(int(size_bytes) // info.dtype.itemsize, max_voxels)

    share_bytes = budget_bytes * _SHARD_BUDGET_SHARE
    voxels = voxels_in(min(_SHARD_BYTES, share_bytes))
    max_for_tile = max(voxels, voxels_in(budget_bytes * _TILE_BUDGET_SHARE))
    # A TIFF's tiles are wide, and costly to read back.
    max_paired = voxels_in(min(4 * _SHARD_BYTES, share_bytes)) if is_flat else voxels
    sides = list(chunks)
    # A whole tile, or it would be computed for each shard. Then a whole chunk of level 1.
    paired = tuple(map(operator.mul, chunks, factors))
    for min_sides, max_voxels in ((tile, max_for_tile), (paired, max_paired)):
        wider = list(map(rounded_up, map(max, sides, min_sides), chunks))
        if math.prod(map(min, wider, info.shape)) <= max_voxels:
            sides = wider
    # Flat comes first: a sweep then holds few layers.
    return doubled_up_to(voxels, sides, info, ("yx", "z", "c", "t"))


def doubled_up_to(
    max_voxels: float, sides: Sequence[int], info: ArrayInfo, groups: Sequence[str]
) -> Shape:
    """Double the shortest side while it fits, among each group of axes in turn."""
    grown = list(sides)
    for letters in groups:
        axes = [axis for axis, letter in enumerate(info.axes) if letter in letters]
        while 2 * math.prod(map(min, grown, info.shape)) <= max_voxels:
            if not (growing := [axis for axis in axes if grown[axis] < info.shape[axis]]):
                break
            grown[min(reversed(growing), key=grown.__getitem__)] *= 2
    return tuple(grown)


def _fitted_level(info: ArrayInfo, factors: Shape, chunks: Shape, shards: Shape) -> ExportLevel:
    """Return a level whose chunks and shards reach no further past the array than they must."""
    chunks = tuple(map(min, chunks, info.shape))
    shards = tuple(
        rounded_up(min(max(side, 1), length), chunk)
        for side, chunk, length in zip(shards, chunks, info.shape, strict=True)
    )
    return ExportLevel(replace(info, chunks=chunks), shards, factors)


def _are_paired(finer: ExportLevel, coarser: ExportLevel) -> bool:
    """Return whether each shard of one level is made from the same shard of the one before."""
    sides = zip(finer.shards, coarser.shards, coarser.factors, finer.counts, strict=True)
    return finer.counts == coarser.counts and all(a == b * f or n == 1 for a, b, f, n in sides)


def _check_size(level: ExportLevel, budget_bytes: int) -> None:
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


def rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step


def _divisor_near(number: int, wanted: int) -> int:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    divisors = (*small, *(number // each for each in small))
    return min(divisors, key=lambda each: max(each / wanted, wanted / each))
