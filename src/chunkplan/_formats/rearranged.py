"""One channel of a source, with its axes as a viewer expects them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._digest import digest
from chunkplan._errors import InputError
from chunkplan._formats.assembled import Picked
from chunkplan._formats.metadata import plain_info
from chunkplan._formats.voxels import Region, Voxels
from chunkplan._graph.source import Allocator, Origin, Selection, Source
from chunkplan._grid import ArrayInfo
from chunkplan._grid.info import channel_count

# With what an axis has when nothing is known of it.
_PER_AXIS = {"voxel_size": 1.0, "offset": 0.0, "units": None}


class _LevelOf(Voxels):
    def __init__(self, source: Source, level: int) -> None:
        info, self._source, self._level = source.info(level), source, level
        self.shape, self.dtype, self.chunks = info.shape, info.dtype, info.chunks

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        return self._source._read(self._level, regions, empty)


class Rearranged(Source):
    """A source with these `axes`. If c is not among them, it is held at `channel`.

    Along an axis that the source lacks it repeats, to be as long as `like` is.
    """

    def __init__(
        self, source: Source, axes: Sequence[str], channel: int = 0, like: ArrayInfo | None = None
    ) -> None:
        own = source.info().axes
        picks = [own.index(letter) if letter in own else None for letter in axes]
        held = {own.index("c"): channel} if "c" in own and "c" not in axes else {}
        model = like or source.info()

        def per_axis(values: Sequence[Any], borrowed: Sequence[Any]) -> Any:
            return tuple(
                borrowed[model.axes.index(letter)] if pick is None else values[pick]
                for letter, pick in zip(axes, picks, strict=True)
            )

        repeats = dict(enumerate(per_axis(source.info().shape, model.shape)))
        self._voxels = [
            Picked(_LevelOf(source, level), picks, held, repeats)
            for level in range(source.num_levels)
        ]
        self._infos = tuple(
            replace(
                info,
                shape=voxels.shape,
                chunks=voxels.chunks,
                axes=tuple(axes),
                **{name: per_axis(getattr(info, name), getattr(model, name)) for name in _PER_AXIS},
            )
            for info, voxels in zip(source._infos, self._voxels, strict=True)
        )
        self._storage = tuple(
            each and per_axis(each, (1,) * len(model.axes)) for each in source._storage
        )
        plain = tuple(
            replace(
                info,
                **{
                    name: per_axis(getattr(before, name), (value,) * len(model.axes))
                    for name, value in _PER_AXIS.items()
                },
            )
            for info, before in zip(self._infos, source._infos, strict=True)
        )
        self._origin = Origin(Selection(source, tuple(axes), channel if held else None), plain)
        self._token = digest(source._token, held, self._infos)
        self._channels = source._channels[channel : channel + 1] if held else source._channels
        for name in ("_name", "_format", "_notes", "_pace", "_version", "_is_in_memory", "_server"):
            setattr(self, name, getattr(source, name))

    def _read(
        self, level: int, regions: Sequence[Region], empty: Allocator = np.empty
    ) -> list[NDArray[Any]]:
        return self._voxels[level].read(regions, empty)


def selected(
    source: Source,
    channel: int | None = None,
    order: str | None = None,
    repeat: Mapping[str, int] | None = None,
) -> Source:
    """`repeat` gives the lengths of new axes. By default they come first."""
    info, repeat = source.info(), repeat or {}
    own = "".join(info.axes)
    if channel is not None and "c" not in own:
        raise InputError(f"there is no channel to choose: the axes are {own}")
    if channel is not None and not 0 <= channel < (count := channel_count(info)):
        raise InputError(f"there is no channel {channel}; they are 0 to {count - 1}")
    if present := [letter for letter in repeat if letter in own]:
        raise InputError(f"only a new axis can be repeated, but {present[0]} is among {own}")
    needed = "".join(repeat) + (own if channel is None else own.replace("c", ""))
    axes = tuple(needed if order is None else order)
    if sorted(axes) != sorted(needed):
        raise InputError(f"order must have each of the axes {needed} once, not {order!r}")
    if axes == info.axes:
        return source
    lengths = dict(zip(info.axes, info.shape, strict=True)) | dict(repeat)
    shape = tuple(lengths[letter] for letter in axes)
    return Rearranged(source, axes, channel or 0, plain_info(shape, info.dtype, shape, axes))
