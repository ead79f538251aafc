"""The source that every reader of files gives."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import SourceError
from chunkplan._formats import limits
from chunkplan._formats.metadata import shrink_factors, text_of
from chunkplan._formats.remote import Forbidden
from chunkplan._formats.voxels import REMOTE, Region, Voxels
from chunkplan._graph.keys import fresh_token
from chunkplan._graph.source import Allocator, Channel, Files, Source
from chunkplan._graph.versions import Version
from chunkplan._grid import ArrayInfo, Index
from chunkplan._grid.info import channel_count
from chunkplan._secrets import redacted


class Level(NamedTuple):
    voxels: Voxels
    info: ArrayInfo


class StoredSource(Source):
    def __init__(
        self,
        name: str,
        format_name: str,
        levels: Sequence[Level],
        channels: Sequence[Channel] = (),
        notes: Sequence[str] = (),
        *,
        files: Files,
    ) -> None:
        self._files, self._opened_ns = files, time.time_ns()
        self._name, self._format = text_of(name), format_name
        self._notes = tuple(map(redacted, notes))
        self._voxels, self._infos = zip(*self._usable(levels), strict=True)
        self._storage = tuple(each.chunks if each.is_chunked else None for each in self._voxels)
        self._channels = fitting(channels, self._infos[0])
        # Chunks can be rewritten with no trace in the metadata, so no two openings share any.
        self._token = fresh_token()
        self._version = Version()
        self._pace = self._voxels[0].pace
        self._is_remote = self._voxels[0].pace == REMOTE

    def _usable(self, levels: Sequence[Level]) -> Sequence[Level]:
        limits.check_levels(len(levels))
        finest = levels[0].info
        for number, (voxels, info) in enumerate(levels):
            shrink_factors(finest.shape, info.shape)
            decoded = math.prod(voxels.chunks) * info.dtype.itemsize
            if voxels.is_chunked and decoded > limits.MOST_DECODED_BYTES:
                raise SourceError(
                    f"one of its chunks, of shape {voxels.chunks}, is {decoded / 2**30:,.1f} GiB "
                    f"once decoded, and the limit is {limits.MOST_DECODED_BYTES >> 30} GiB"
                )
            if info.dtype != finest.dtype:
                self._notes += (f"Levels from {number} on are left out: they are {info.dtype}.",)
                return levels[:number]
        return levels

    def _read(
        self, level: int, regions: Sequence[Region], empty: Allocator = np.empty
    ) -> list[NDArray[Any]]:
        voxels: Voxels = self._voxels[level]

        def unless_forbidden(chunk: Index) -> NDArray[Any] | None:
            try:
                return voxels.read([voxels.region_of(chunk)])[0]
            except Forbidden:
                return None

        try:
            return voxels.read(regions, empty)
        except Forbidden as error:
            if not self._forbidden_is_empty:
                raise Forbidden(
                    f"{error}. A server that forbids listing says this of absent chunks too. If "
                    "you may read all of this store, open it with forbidden_is_empty=True "
                    "(--forbidden-is-empty, or the box under Source in the widget)"
                ) from error
        return voxels.gathered(regions, unless_forbidden, empty)


def fitting(channels: Sequence[Channel], info: ArrayInfo) -> tuple[Channel, ...]:
    """One for each of the array's channels, or none if they say nothing or are another's."""
    count = channel_count(info)
    says_anything = any(any(each) or getattr(each, "window", None) for each in channels)
    return tuple(channels) if len(channels) == count and says_anything else ()


def missing_levels(paths: Sequence[str]) -> list[str]:
    """A note, as after a download of only some."""
    return [f"Its levels {', '.join(paths)} are listed, but are not there."] * bool(paths)
