"""Choose chunk shapes."""

from __future__ import annotations

from collections.abc import Callable

from chunkplan._grid import ArrayInfo, Shape
from chunkplan._grid.info import spatial_axes

# One chunk's block and inputs may take this share of the budget, so that several run at once.
TILE_SHARE = 1 / 3
_PLANE_SIDE = 256
_VOLUME_TILE = (64, 128, 128)
# A box up to this deep is a slab, and its tiles are about as thin as it is.
_SLAB_DEPTH = 16
_LEAST_SIDE = 8


def tile_for(info: ArrayInfo, box_shape: Shape) -> Shape:
    """The tile that suits a request. Few tilings exist, so that requests share chunks."""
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
    """One time point and one channel per chunk, but colours stored last stay together."""
    last = len(info.shape) - 1
    return tuple(
        min(length, sides.get(axis, length if axis == last and letter == "c" else 1))
        for axis, (letter, length) in enumerate(zip(info.axes, info.shape, strict=True))
    )


def like_storage(info: ArrayInfo, stored_axes: tuple[str, ...], storage: Shape) -> Shape:
    sides = dict(zip(stored_axes, storage, strict=True))
    return with_spatial_sides(info, {i: sides[info.axes[i]] for i in spatial_axes(info.axes)})


def coarsened(tile: Shape, factors: Shape) -> Shape:
    """The tile that is made from about one `tile` of input, if voxels grow by `factors`."""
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
    best, least = tile, coarsened((_LEAST_SIDE,) * len(tile), factors or (1,) * len(tile))
    while needs_bytes(best) > limit_bytes and any(map(int.__gt__, tile, least)):
        halves = [
            (*tile[:axis], -(-tile[axis] // 2), *tile[axis + 1 :])
            for axis in sorted(range(len(tile)), key=tile.__getitem__, reverse=True)
            if tile[axis] > least[axis]
        ]
        # The longest side, unless another saves clearly more, as z does over stored planes.
        least_bytes = min(map(needs_bytes, halves))
        tile = next(half for half in halves if needs_bytes(half) <= 1.15 * least_bytes)
        if needs_bytes(tile) < 0.75 * needs_bytes(best):
            best = tile
    return best


def _power_of_two_from(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
