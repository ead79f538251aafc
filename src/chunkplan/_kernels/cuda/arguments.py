"""Lay a group out for one shape of batch: its tile, its grid and its kernel's arguments.

Sizes, strides and parameter values go to a kernel as one struct, by value, so they cost no load.
A kernel sees three dimensions. Whatever axes are left over are its *outer* axes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._grid import Shape
from chunkplan._kernels.cuda import groups
from chunkplan._kernels.cuda.groups import COLUMNS, DEPTH, ROWS, WARP, Group, Needs, Variant
from chunkplan._kernels.ir import INT32, INT64, DType, walk
from chunkplan._kernels.program import TEMPLATES_KEPT, Program, Template
from chunkplan._kernels.render import rounded_up

MAX_THREADS = 256
# The batch's axis and five others, less a direct kernel's rows and columns.
MAX_OUTER_AXES = 4
# An index may be one stride of the grid past the end.
MAX_NARROW_VOXELS = 2**31 - 2**26
# Enough to fill any GPU several times. A direct kernel's threads stride over the rest.
MAX_THREAD_BLOCKS = 8192
# Enough to fill it once, for a reduction, whose thread blocks each end with atomics.
_MAX_REDUCING_BLOCKS = 1024
# Four for each multiprocessor of the largest GPUs.
_MIN_TILES = 512
_MIN_TILE_VOXELS = 1024
_MAX_TILE_VOXELS = 4096
# Two such thread blocks fit on a multiprocessor of the oldest GPUs.
_USUAL_SHARED_BYTES = 32 * 1024
_UINT32 = np.dtype("uint32")
_MAX_PACKED_NODES = 200


class Launch(NamedTuple):
    """All that a kernel is launched with, but for its arrays."""

    variant: Variant
    grid: Shape
    block: Shape
    shared_bytes: int
    arguments: NDArray[np.void]
    words: NDArray[np.int64]
    """The tables."""
    buffers: Shape
    """The program's buffers that it takes, the target first."""
    shape: Shape
    """The shape of the target."""


class _Axis(NamedTuple):
    extent: int
    strides: Shape
    """Its stride in each stored array, in voxels."""


@functools.lru_cache(TEMPLATES_KEPT)
def pack_length(template: Template) -> int:
    """Return how many adjacent voxels a thread of a direct kernel loads and stores at once."""
    nodes = list(walk([template.root]))
    is_plain = not any(node.op in ("loop", "call") for node in nodes)
    if not is_plain or len(nodes) > _MAX_PACKED_NODES:
        return 1
    if any(operand.directions or operand.is_strided for operand in template.operands):
        return 1
    sizes = [operand.dtype.itemsize for operand in template.operands]
    if not template.is_reduction:
        sizes.append(template.root.dtype.itemsize)
    return groups.PACK_BYTES // max(sizes, default=1)


@functools.lru_cache(TEMPLATES_KEPT)
def arguments_dtype(variant: Variant) -> DType:
    """Return the struct. A number that ends a name is an array's, and `slot1_2` is phase 1's."""
    index = INT64 if variant.is_wide else INT32
    fields: list[Any] = [("extent", index, 3), ("outer", index, MAX_OUTER_AXES)]
    fields += [("outer_axes", INT32), ("words", INT32), ("bins", INT32)]
    for array in variant.stored:
        fields += [(f"origin{array}", index), (f"stride{array}", index, 3)]
        fields.append((f"outer{array}", index, MAX_OUTER_AXES))
    if variant.is_tiled:
        fields += [("side", INT32, 3), ("tiles", _UINT32, (3, 3))]
        fields += [(f"runs{number}", _UINT32, (3, 3)) for number in range(len(variant.phases))]
        fields += [(f"packs{array}", _UINT32, (3, 3)) for array in variant.packed]
        for array in variant.dtypes:
            fields += [(f"start{array}", INT32), (f"halo{array}", INT32, 3)]
            fields += [(f"step{array}", INT32, 2), (f"centre{array}", INT32)]
    else:
        operands = enumerate(variant.last.template.operands, 1)
        fields += [(f"step{i}", index, (o.directions,)) for i, o in operands if o.directions]
    for number, phase in enumerate(variant.phases):
        for i, slot in enumerate(phase.template.slots):
            dtype = INT32 if groups.is_in_words(phase.template, i) else slot.dtype
            fields.append((f"slot{number}_{i}", dtype))
    return np.dtype(fields, align=True)


def launch_of(program: Program, group: Group, given: Shape) -> Launch:
    """Lay a group out for a first input of shape `given`. Every shape here has a batch axis."""
    result = program.result_shape(given[1:])
    variant = group.variant
    buffers = tuple(group.buffers[array] for array in variant.stored)
    shapes = [(given[0], *program.shape_of(buffer, result)) for buffer in buffers]
    extent = shapes[0]
    if variant.is_reduction:
        shapes[0] = (given[0], program.bins)
    if max(map(math.prod, (extent, *shapes))) > MAX_NARROW_VOXELS:
        variant = replace(variant, is_wide=True)

    values: dict[str, Any] = {}
    strides = []
    for array, buffer, shape in zip(variant.stored, buffers, shapes, strict=True):
        own = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        if array == 0 and variant.is_reduction:
            own = [program.bins, *[0] * len(result)]
        elif array and not variant.is_tiled:
            values[f"step{array}"] = [own[a + 1] for a in group.passes[0].reads[array - 1].axes]
        if buffer == 0:
            own[1:] = map(int.__mul__, own[1:], program.factors)
        spare = map(int.__sub__, program.margins[buffer], program.margins[buffers[0]])
        values[f"origin{array}"] = sum(map(int.__mul__, spare, own[1:]))
        strides.append(own)
    inner, outer = _dimensions(group, list(map(_Axis, extent, zip(*strides, strict=True))))
    sides = tuple(axis.extent for axis in inner)
    planes = math.prod(a.extent for a in outer)
    unused = [0] * (MAX_OUTER_AXES - len(outer))
    values |= {"extent": sides, "outer": [axis.extent for axis in outer] + unused}
    values |= {"outer_axes": len(outer), "words": group.needs.words, "bins": group.needs.bins}
    for i, array in enumerate(variant.stored):
        values[f"stride{array}"] = [axis.strides[i] for axis in inner]
        values[f"outer{array}"] = [axis.strides[i] for axis in outer] + unused

    if variant.is_tiled:
        grid, block, shared_bytes, tiling = _tiling(group.needs, sides, planes)
        values |= tiling
        for array in variant.stored:
            halo = zip(values[f"halo{array}"], values[f"stride{array}"], strict=True)
            values[f"origin{array}"] -= sum(both // 2 * stride for both, stride in halo)
    else:
        grid, block = _direct_geometry(variant, planes, sides)
        shared_bytes = 8 * group.needs.bins
    words = [np.zeros(0, np.int64)]
    for number, each in enumerate(group.passes):
        values |= {f"slot{number}_{i}": value for i, value in enumerate(each.values)}
        for i, table in groups.tables_of(each).items():
            values[f"slot{number}_{i}"] = sum(map(len, words))
            words.append(table)
    dtype = arguments_dtype(variant)
    with np.errstate(over="ignore"):
        struct = np.array([tuple(values[name] for name in dtype.names or ())], dtype)
    tables = np.concatenate(words)
    return Launch(variant, grid, block, shared_bytes, struct, tables, buffers, shapes[0])


def _dimensions(group: Group, axes: Sequence[_Axis]) -> tuple[list[_Axis], list[_Axis]]:
    """Return the three dimensions, and the outer axes from the innermost outwards."""
    inner = {dimension: axes[axis + 1] for dimension, axis in group.axes.items()}
    # A thread block has one set of bins, so it keeps to one block of the batch.
    first = int(group.variant.is_reduction)
    free: list[_Axis] = []
    for number in reversed(range(first, len(axes))):
        extent, strides = axis = axes[number]
        if number - 1 in group.axes.values() or (extent == 1 and number + 1 < len(axes)):
            continue
        if free and strides == tuple(free[-1].extent * each for each in free[-1].strides):
            free[-1] = _Axis(extent * free[-1].extent, free[-1].strides)
        else:
            free.append(axis)
    for dimension in (COLUMNS, ROWS, DEPTH) if group.variant.is_tiled else (COLUMNS, ROWS):
        if dimension not in inner and free:
            inner[dimension] = free.pop(0)
    single = _Axis(1, (0,) * len(axes[0].strides))
    return [inner.get(dimension, single) for dimension in range(3)], [*free, *axes[:first]]


def launch_geometry(
    planes: int, rows: int, columns: int, max_blocks: int | None = None
) -> tuple[Shape, Shape]:
    """Return the grid and the thread block of a kernel whose threads stride over what is left."""
    max_blocks = min(max_blocks or MAX_THREAD_BLOCKS, MAX_THREAD_BLOCKS)
    wide = min(MAX_THREADS, rounded_up(columns, WARP))
    tall = min(MAX_THREADS // wide, rows)
    across = min(-(-columns // wide), max_blocks)
    down = min(-(-rows // tall), max_blocks // across)
    return (across, down, min(planes, MAX_THREAD_BLOCKS // (across * down))), (wide, tall, 1)


def _direct_geometry(variant: Variant, planes: int, extent: Shape) -> tuple[Shape, Shape]:
    packs = -(-extent[COLUMNS] // pack_length(variant.last.template))
    per_plane = -(-_MAX_REDUCING_BLOCKS // planes) if variant.is_reduction else None
    return launch_geometry(planes, extent[ROWS], packs, per_plane)


@functools.lru_cache(256)
def _tiling(needs: Needs, extent: Shape, planes: int) -> tuple[Shape, Shape, int, dict[str, Any]]:
    """Return the grid, the thread block, the bytes of shared memory, and the tiles' arguments."""
    sides = _sides(needs, extent, planes)
    tiles, shared_bytes = groups.tiles_of(needs, sides)
    counts = _counts(extent, sides)
    values: dict[str, Any] = {"side": sides, "tiles": list(map(_divisor, counts))}
    for array, tile in tiles.items():
        values |= {f"start{array}": tile.start, f"step{array}": tile.steps}
        values[f"halo{array}"] = [2 * each for each in tile.halo]
        values[f"centre{array}"] = sum(map(int.__mul__, needs.reaches[array], (*tile.steps, 1)))
    for array in needs.variant.packed:
        packs = list(map(int.__add__, sides, values[f"halo{array}"]))
        row_bytes = packs[COLUMNS] * needs.variant.dtypes[array].itemsize
        packs[COLUMNS] = max(row_bytes // groups.PACK_BYTES, 1)
        values[f"packs{array}"] = list(map(_divisor, packs))
    for number, phase in enumerate(needs.variant.phases):
        runs = list(map(int.__add__, sides, values[f"halo{phase.target}"]))
        runs[phase.along] = -(-runs[phase.along] // groups.run_length(phase.template))
        values[f"runs{number}"] = list(map(_divisor, runs))
    # The thread block has the shape that copies the largest tile best.
    staged = [side + 2 * max(t.halo[d] for t in tiles.values()) for d, side in enumerate(sides)]
    threads = min(max(_power_of_two(math.prod(staged)) // groups.MAX_RUN, WARP), MAX_THREADS)
    wide = min(_power_of_two(staged[COLUMNS]), WARP)
    tall = min(_power_of_two(staged[ROWS]), threads // wide)
    deep = min(_power_of_two(staged[DEPTH]), threads // (wide * tall), 64)
    block = (threads // (tall * deep), tall, deep)
    return (planes * math.prod(counts), 1, 1), block, shared_bytes, values


def _sides(needs: Needs, extent: Shape, planes: int) -> Shape:
    """Double the tile where that saves the most halo, while there are enough to fill a GPU."""
    sides = tuple(map(min, groups.least_sides(needs), extent))
    tiles, least_bytes = groups.tiles_of(needs, sides)
    is_large = 2 * least_bytes > _USUAL_SHARED_BYTES
    max_bytes = groups.MAX_SHARED_BYTES if is_large else _USUAL_SHARED_BYTES
    halo = [max(tile.halo[dimension] for tile in tiles.values()) for dimension in range(3)]
    growing = {DEPTH, ROWS, COLUMNS}
    while growing:
        chosen = max(growing, key=lambda d: (halo[d] / sides[d], d))
        grown = tuple(min(side << (d == chosen), extent[d]) for d, side in enumerate(sides))
        is_enough = planes * math.prod(_counts(extent, grown)) >= _MIN_TILES
        max_voxels = _MAX_TILE_VOXELS if is_enough else _MIN_TILE_VOXELS
        is_over = math.prod(grown) > max_voxels or groups.tiles_of(needs, grown)[1] > max_bytes
        if grown == sides or is_over:
            growing.remove(chosen)
        else:
            sides = grown
    # As many tiles, but as even as whole runs and warps allow.
    steps = (groups.MAX_RUN, groups.MAX_RUN, WARP)
    even = zip(sides, extent, _counts(extent, sides), steps, strict=True)
    return tuple(min(side, rounded_up(-(-whole // n), step)) for side, whole, n, step in even)


def _divisor(count: int) -> Shape:
    """Return `count` with a reciprocal and a shift that divide anything below 2^31 exactly."""
    shift = 31 + (count - 1).bit_length()
    return count, -(-(1 << shift) // count), shift


def _counts(extent: Shape, sides: Shape) -> Shape:
    return tuple(-(-whole // side) for whole, side in zip(extent, sides, strict=True))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
