"""What the user says of a source over its metadata, and the choice of a channel or an order."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._digest import digest
from chunkplan._errors import InputError
from chunkplan._formats.metadata import plain_info
from chunkplan._formats.voxels import Picked, Region, Voxels
from chunkplan._graph.geometry import with_spatial_sides
from chunkplan._graph.source import Allocator, Channel, Origin, Selection, Source
from chunkplan._grid import ArrayInfo, Shape
from chunkplan._grid.info import Kind, channel_count, per_axis, spatial_axes, whole_per_axis

_SEPARATORS = re.compile(r"[,;x×\s]+")
_PLANE_CHUNKS = (512, 512)
_VOLUME_CHUNKS = (32, 128, 128)
# The fields that have a value per axis, each with its value where nothing is known.
_PER_AXIS = {"voxel_size": 1.0, "offset": 0.0, "units": None}


@dataclass(frozen=True)
class Overrides:
    """The options of `open` that correct a source's description. None leaves a field alone."""

    axes: str | Sequence[str] | None = None
    voxel_size: float | Sequence[float] | None = None
    units: str | Sequence[str | None] | None = None
    chunks: int | Sequence[int] | None = None
    kind: Kind | None = None
    offset: Sequence[float] | None = None
    forbidden_is_empty: bool | None = None

    def over(self, source: Source) -> Source:
        """Return a source with the same voxels under this description, opening nothing again."""
        infos = self.applied(source.infos, has_chunks=True)
        is_lenient = self.given.get("forbidden_is_empty", source.forbidden_is_empty)
        if (infos, is_lenient) == (source.infos, source.forbidden_is_empty):
            return source
        changed = copy.copy(source)
        changed.infos = infos
        changed.forbidden_is_empty = is_lenient
        changed.token = digest(source.token, infos, is_lenient)
        changed.channels = self.channels_left(source.channels, source.info(), infos[0])
        return changed

    @classmethod
    def between(cls, old: Sequence[ArrayInfo], new: Sequence[ArrayInfo]) -> Overrides:
        """Return the fewest overrides that turn one pyramid's description into the other's."""
        finest = new[0]
        axes = None if old[0].axes == finest.axes else "".join(finest.axes)
        renamed = cls(axes).applied(old[:1], has_chunks=True)[0]
        changes: dict[str, Any] = {
            name: getattr(finest, name)
            for name in ("voxel_size", "units", "kind", "offset")
            if getattr(renamed, name) != getattr(finest, name)
        }
        if [info.chunks for info in old] != [info.chunks for info in new]:
            changes["chunks"] = finest.chunks
        return cls(axes, **changes)

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @staticmethod
    def channels_left(
        channels: tuple[Channel, ...], old: ArrayInfo, new: ArrayInfo
    ) -> tuple[Channel, ...]:
        """Return the channels, or none if their axis has been given another letter."""
        return channels if "".join(old.axes).find("c") == "".join(new.axes).find("c") else ()

    def applied(self, infos: Sequence[ArrayInfo], *, has_chunks: bool) -> tuple[ArrayInfo, ...]:
        """Return the levels as corrected. Unless `has_chunks`, their own chunks mean nothing."""
        finest = infos[0] if self.axes is None else replace(infos[0], axes=_letters(self.axes))
        changes: dict[str, Any] = {"axes": finest.axes, "kind": self.kind or finest.kind}
        # Planes that turn out to be time points are not micrometres apart.
        changes["units"] = tuple(
            unit if (old in "zyx") == (new in "zyx") else None
            for unit, old, new in zip(finest.units, infos[0].axes, finest.axes, strict=True)
        )
        if self.units is not None:
            changes["units"] = _merged(self.units, changes["units"], finest.axes, "units")
        if self.chunks is not None:
            changes["chunks"] = whole_per_axis(self.chunks, finest.axes, 1, "chunks")
        elif not has_chunks:
            changes["chunks"] = _default_chunks(finest)
        if self.voxel_size is not None:
            sizes = _merged(self.voxel_size, finest.voxel_size, finest.axes, "voxel_size")
            finest = replace(finest, voxel_size=sizes)
        if self.offset is not None:
            offsets = _merged(tuple(self.offset), finest.offset, finest.axes, "offset")
            finest = replace(finest, offset=offsets)
        return tuple(replace(_rescaled(info, infos[0], finest), **changes) for info in infos)


def parse_overrides(
    axes: str | None, voxel_size: str | None, units: str | None, forbidden_is_empty: bool
) -> Overrides:
    """Parse overrides as they are typed: "czyx", "2, 0.5, 0.5" and "um". A dash is no unit."""
    words = _SEPARATORS.split((voxel_size or "").strip("()[] "))
    try:
        sizes = [float(each) for each in words if each]
    except ValueError:
        raise InputError(
            f"cannot read the voxel size {voxel_size!r}; write numbers such as 2, 0.5, 0.5, "
            "and give their units apart"
        ) from None
    names = [each.strip("-") for each in re.split(r"[,;\s]+", (units or "").strip()) if each]
    return Overrides(
        axes=(axes or "").strip() or None,
        voxel_size=sizes[0] if len(sizes) == 1 else sizes or None,
        units=names[0] if len(names) == 1 else names or None,
        forbidden_is_empty=forbidden_is_empty,
    )


def _letters(axes: str | Sequence[str]) -> tuple[str, ...]:
    try:
        return tuple(letter.lower() for letter in axes if letter not in (" ", ","))
    except (TypeError, AttributeError):
        raise InputError(f"axes must be letters from t c z y x, not {axes!r}") from None


def _merged(given: Any, known: Sequence[Any], axes: tuple[str, ...], what: str) -> tuple[Any, ...]:
    values = per_axis(given, axes, ..., what)
    return tuple(old if new is ... else new for new, old in zip(values, known, strict=True))


def _rescaled(info: ArrayInfo, old: ArrayInfo, new: ArrayInfo) -> ArrayInfo:
    """Keep a level in its place in the pyramid when level 0 goes from `old` to `new`."""
    if (old.voxel_size, old.offset) == (new.voxel_size, new.offset):
        return info
    sizes = []
    offsets = []
    for axis, size in enumerate(new.voxel_size):
        unit = old.voxel_size[axis]
        sizes.append(info.voxel_size[axis] / unit * size)
        offsets.append(new.offset[axis] + (info.offset[axis] - old.offset[axis]) / unit * size)
    return replace(info, voxel_size=tuple(sizes), offset=tuple(offsets))


def _default_chunks(info: ArrayInfo) -> Shape:
    spatial = spatial_axes(info.axes)
    sides = _VOLUME_CHUNKS if len(spatial) == len(_VOLUME_CHUNKS) else _PLANE_CHUNKS
    return with_spatial_sides(info, dict(zip(spatial, sides, strict=False)))


def selected(
    source: Source,
    channel: int | None = None,
    order: str | None = None,
    repeat: Mapping[str, int] | None = None,
) -> Source:
    """Return one channel of a source, or its axes in another order.

    `repeat` gives the lengths of new axes, which come first by default.
    """
    info = source.info()
    repeat = repeat or {}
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
        infos = []
        uncalibrated = []
        for info, voxels in zip(source.infos, self._voxels, strict=True):
            arranged = {"shape": voxels.shape, "chunks": voxels.chunks, "axes": tuple(axes)}
            fields: dict[str, Any] = dict(arranged)
            plain: dict[str, Any] = dict(arranged)
            for name, unknown in _PER_AXIS.items():
                fields[name] = per_axis(getattr(info, name), getattr(model, name))
                plain[name] = per_axis(getattr(info, name), (unknown,) * len(model.axes))
            infos.append(replace(info, **fields))
            uncalibrated.append(replace(info, **plain))
        self.infos = tuple(infos)
        ones = (1,) * len(model.axes)
        self.storage = tuple(each and per_axis(each, ones) for each in source.storage)
        selection = Selection(source, tuple(axes), channel if held else None)
        self.origin = Origin(selection, tuple(uncalibrated))
        self.token = digest(source.token, held, self.infos)
        self.channels = source.channels[channel : channel + 1] if held else source.channels
        for name in ("name", "format", "notes", "pace", "version", "is_in_memory", "server"):
            setattr(self, name, getattr(source, name))

    def read_regions(
        self, level: int, regions: Sequence[Region], empty: Allocator = np.empty
    ) -> list[NDArray[Any]]:
        return self._voxels[level].read(regions, empty)


class _LevelOf(Voxels):
    """One level of any source, as `Voxels`."""

    def __init__(self, source: Source, level: int) -> None:
        info = source.info(level)
        self._source = source
        self._level = level
        self.shape = info.shape
        self.dtype = info.dtype
        self.chunks = info.chunks

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        return self._source.read_regions(self._level, regions, empty)
