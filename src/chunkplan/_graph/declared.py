"""The change of grid that an op declares in its `output_info`."""

from __future__ import annotations

from dataclasses import replace

from chunkplan._errors import InputError
from chunkplan._graph.regrid import Regrid
from chunkplan._grid import ArrayInfo
from chunkplan._grid.info import channel_count, known_channels


def declared_factors(
    name: str, finest: tuple[ArrayInfo, ArrayInfo], level: tuple[ArrayInfo, ArrayInfo]
) -> dict[str, int]:
    """The input's voxels per voxel of the result, by the letter of each axis but c.

    Each pair is what the op takes and gives. A coarse level's few voxels may fit several factors.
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
    old, new = takes.axes.index(letter), gives.axes.index(letter)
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
    """With `gives`. Unless the op says otherwise, a voxel fills its box and is centred in it."""
    places = ["".join(info.axes).find("c") for info in (takes, gives)]
    dropped = added = None
    if mixes_channels or places[0] != places[1] or channel_count(takes) != channel_count(gives):
        dropped = (places[0], range(channel_count(takes))) if places[0] >= 0 else None
        added = places[1] if places[1] >= 0 else None
    regrid = Regrid(tuple(factors.get(letter, 1) for letter in gives.axes), dropped, added)
    sizes, offsets = list(gives.voxel_size), list(gives.offset)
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
        _channels=known_channels(takes),
    )
