"""The zarr arrays of an export. Until it ends they have no metadata, and so do not open."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from numpy.typing import NDArray

from chunkplan._errors import ExportError
from chunkplan._export.layout import Layout
from chunkplan._files import has_locks
from chunkplan._formats.remote import cause
from chunkplan._grid import Box, ChunkGrid, Index
from chunkplan._grid.box import points

_T = TypeVar("_T")
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}


@functools.cache
def stored_axes(axes: tuple[str, ...]) -> tuple[str, ...]:
    """OME-Zarr has them in this order, with at least two spatial ones."""
    letters = set(axes)
    for letter in "xy":
        if len(letters & set("zyx")) < 2:
            letters.add(letter)
    return tuple(letter for letter in "tczyx" if letter in letters)


def as_stored(values: Sequence[_T], axes: tuple[str, ...], added: _T) -> list[_T]:
    by_letter = dict(zip(axes, values, strict=True))
    return [by_letter.get(letter, added) for letter in stored_axes(axes)]


def array_metadata(layout: Layout, number: int) -> dict[str, Any]:
    level = layout.levels[number]
    info = level.info
    shape, chunks, shards = (
        as_stored(each, info.axes, 1) for each in (info.shape, info.chunks, level.shards)
    )
    fill: Any = [0, 0] if info.dtype.kind == "c" else 0
    if layout.version == "0.4":
        return {
            "zarr_format": 2,
            "shape": shape,
            "chunks": chunks,
            "dtype": info.dtype.newbyteorder("<").str,
            "fill_value": fill,
            "order": "C",
            "filters": None,
            "compressor": {"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 1},
            "dimension_separator": "/",
        }
    # Shuffling helps intensities, and only slows labels down.
    blosc = {"cname": "zstd", "clevel": 1, "shuffle": "shuffle", "blocksize": 0}
    compressor = (
        {"name": "blosc", "configuration": blosc | {"typesize": info.dtype.itemsize}}
        if info.kind == "image"
        else {"name": "zstd", "configuration": {"level": 1, "checksum": False}}
    )
    sharding = {
        "chunk_shape": chunks,
        "codecs": [_LITTLE_ENDIAN, compressor],
        "index_codecs": [_LITTLE_ENDIAN, {"name": "crc32c"}],
        "index_location": "end",
    }
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": info.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shards}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": fill,
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        "dimension_names": list(stored_axes(info.axes)),
    }


def files_of(folder: Path, layout: Layout, levels: range, shard: Index) -> Iterator[Path]:
    """Those that a round may write for a shard. One that would hold only zeros is left out."""
    for number in levels:
        level = layout.levels[number]
        if layout.version == "0.4":
            chunks = ChunkGrid(level.info.shape, level.info.chunks)
            prefix, keys = f"{number}", points(chunks.covering(level.grid.box(shard)))
        else:
            prefix, keys = f"{number}/c", iter([shard])
        for key in keys:
            yield folder / "/".join([prefix, *map(str, as_stored(key, level.info.axes, 0))])


def bytes_on_disk(folder: Path, layout: Layout, levels: range, shard: Index) -> int:
    total = 0
    for file in files_of(folder, layout, levels, shard):
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


class Arrays:
    """Indexed in the pipeline's order of axes. With no folder they are in memory."""

    def __init__(self, folder: Path | None, layout: Layout, threads: int) -> None:
        import tensorstore

        locking = {"mode": "os" if folder is None or has_locks(folder) else "none"}
        context = tensorstore.Context(
            {"data_copy_concurrency": {"limit": threads}, "file_io_locking": locking}
        )
        self._arrays = []
        for number, level in enumerate(layout.levels):
            spec = {
                "driver": "zarr" if layout.version == "0.4" else "zarr3",
                "kvstore": {
                    "driver": "memory" if folder is None else "file",
                    "path": f"{Path(folder or '', str(number))}/",
                },
                "metadata": array_metadata(layout, number),
            }
            with _explained("open"):
                array = tensorstore.open(spec, open=True, assume_metadata=True, context=context)
                self._arrays.append(_in_order(array.result(), level.info.axes))

    def write(self, level: int, box: Box, voxels: NDArray[Any]) -> None:
        """Each file is replaced whole, and is on the disk when this returns."""
        part = self._arrays[level][box.slices]
        with _explained("write"):
            part.write(voxels, can_reference_source_data_indefinitely=True).result()

    def read(self, level: int, box: Box) -> NDArray[Any]:
        with _explained("read back"):
            voxels: NDArray[Any] = self._arrays[level][box.slices].read().result()
        return voxels

    def bytes_in_memory(self, level: int) -> int:
        store = self._arrays[level].kvstore
        return sum(len(store[key]) for key in store.list().result())


def _in_order(array: Any, axes: tuple[str, ...]) -> Any:
    stored = stored_axes(axes)
    kept = [letter for letter in stored if letter in axes]
    array = array[tuple(slice(None) if letter in axes else 0 for letter in stored)]
    return array.transpose([kept.index(letter) for letter in axes])


@contextlib.contextmanager
def _explained(verb: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        # tensorstore names each file on the way to the system's own few words.
        known = re.search(r"([^:\[]+) \[os_error_code", text := cause(error))
        reason = known[1].strip() if known else text
        raise ExportError(f"cannot {verb} the export: {reason}") from None
