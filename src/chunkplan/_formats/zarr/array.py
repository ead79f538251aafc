"""The voxels of a zarr array."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._formats.place import OnDisk, Place
from chunkplan._formats.remote import Absent, Forbidden
from chunkplan._formats.tensor import TensorVoxels, Unsupported
from chunkplan._formats.voxels import Region, Voxels
from chunkplan._graph.source import Allocator
from chunkplan._grid import Index

_V2_FIELDS = ("zarr_format", "shape", "chunks", "dtype", "order", "fill_value")
_V3_EXTRAS = ("attributes", "dimension_names", "consolidated_metadata")


def voxels_of(place: Place, version: int, metadata: dict[str, Any]) -> Voxels:
    separators = _separators(place, metadata) if version == 2 else ""
    # tensorstore takes a link whose file is not there for an absent chunk.
    if not (isinstance(place, OnDisk) and _holds_links(place.path)):
        with contextlib.suppress(Unsupported):
            return _by_tensorstore(place, metadata, separators)
    from chunkplan._formats.zarr.fallback import ZarrPythonVoxels

    return ZarrPythonVoxels(place, metadata, separators)


def _by_tensorstore(place: Place, metadata: dict[str, Any], separators: str) -> Voxels:
    """Only v2 has separators to choose from."""
    if not separators:
        fields = {key: value for key, value in metadata.items() if key not in _V3_EXTRAS}
        return TensorVoxels(place, {"driver": "zarr3", "metadata": fields})
    if len(separators) == 1:
        return TensorVoxels(place, _v2_spec(metadata, separators))
    return _EitherSeparator(place, metadata)


def _holds_links(folder: Path) -> bool:
    """As git-annex leaves them. The first chunk stands for all."""
    entry = _first_key(folder)
    if entry is None or entry.is_dir(follow_symlinks=False):
        return entry is not None and _holds_links(Path(entry.path))
    return entry.is_symlink() and not entry.is_dir()


def _first_key(folder: Path) -> os.DirEntry[str] | None:
    with os.scandir(folder) as entries:
        return next((each for each in entries if re.fullmatch(r"(c|\d+)(\.\d+)*", each.name)), None)


def _v2_spec(metadata: dict[str, Any], separator: str) -> dict[str, Any]:
    compressor = metadata.get("compressor")
    fields = {key: metadata[key] for key in _V2_FIELDS if key in metadata} | {
        # Decoding needs none of the settings, some of which tensorstore rejects.
        "compressor": compressor and {"id": compressor["id"]},
        "filters": metadata.get("filters") or None,
        "dimension_separator": separator,
    }
    return {"driver": "zarr", "metadata": fields}


def _separators(place: Place, metadata: dict[str, Any]) -> str:
    """Those that the keys may have. Old writers nested chunks without saying so."""
    declared = metadata.get("dimension_separator")
    if not isinstance(place, OnDisk):
        return "/" if declared == "/" else "./"
    if (entry := _first_key(place.path)) is None:
        return str(declared or ".")
    return "/" if entry.is_dir() else "."


class _EitherSeparator(Voxels):
    """For a server, which cannot be listed: both keys are tried until one has a chunk."""

    def __init__(self, place: Place, metadata: dict[str, Any]) -> None:
        specs = [_v2_spec(metadata, separator) for separator in "./"]
        self._candidates = [
            (
                TensorVoxels(place, spec | {"fill_missing_data_reads": False}),
                TensorVoxels(place, spec),
            )
            for spec in specs
        ]
        self._settled: Voxels | None = None
        self.resemble(self._candidates[0][0])

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        if self._settled is not None:
            return self._settled.read(regions, empty)
        return self.gathered(regions, self._fetch, empty)

    def _fetch(self, chunk: Index) -> NDArray[Any] | None:
        regions, refusal = [self.region_of(chunk)], None
        if self._settled is not None:
            return self._settled.read(regions)[0]
        for strict, filling in self._candidates:
            try:
                (array,) = strict.read(regions)
            except Absent:
                continue
            except Forbidden as error:
                refusal = refusal or error
                continue
            self._settled = filling
            return array
        if refusal is not None:
            raise refusal
        return None
