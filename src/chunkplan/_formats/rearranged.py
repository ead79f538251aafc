"""One channel of a source, with its axes as a viewer expects them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from chunkplan._digest import digest
from chunkplan._formats.voxels import Picked, Region, Voxels
from chunkplan._graph.source import Source
from chunkplan._grid import ArrayInfo

_PER_AXIS = ("voxel_size", "offset", "units")


class _LevelOf(Voxels):
    def __init__(self, source: Source, level: int) -> None:
        info, self._source, self._level = source.info(level), source, level
        self.shape, self.dtype, self.chunks = info.shape, info.dtype, info.chunks

    def read(self, regions: Sequence[Region]) -> list[NDArray[Any]]:
        return self._source._read(self._level, regions)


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
        self._token = digest(source._token, held, self._infos)
        self._channels = source._channels[channel : channel + 1] if held else source._channels
        for name in ("_name", "_format", "_notes", "_batch", "_call_bytes", "_slots"):
            setattr(self, name, getattr(source, name))

    def _read(self, level: int, regions: Sequence[Region]) -> list[NDArray[Any]]:
        return self._voxels[level].read(regions)
