"""The zarr arrays of an export. Until it ends they have no metadata, and so do not open."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ExportError
from chunkplan._export.layout import Layout
from chunkplan._export.tiles import Tiles, shard_file
from chunkplan._export.values import TIFF
from chunkplan._files import has_locks
from chunkplan._formats.remote import cause, load_tensorstore
from chunkplan._grid import Box, ChunkGrid, Index
from chunkplan._grid.box import intersect, points, slices_within

_T = TypeVar("_T")
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}
# In zarr v2 the checksum is zstd's own. Readers check it unasked, and tensorstore refuses the word.
_ZSTD = {"id": "zstd", "level": 1}
_BLOSC = {"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 1}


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
            "compressor": _ZSTD if layout.has_checksums else _BLOSC,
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
        "codecs": [_LITTLE_ENDIAN, compressor, *[_CRC] * layout.has_checksums],
        "index_codecs": [_LITTLE_ENDIAN, _CRC],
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
        if layout.version == TIFF:
            yield shard_file(folder, number, shard)
            continue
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
        tensorstore = load_tensorstore()
        locking = {"mode": "os" if folder is None or has_locks(folder) else "none"}
        context = tensorstore.Context(
            {"data_copy_concurrency": {"limit": threads}, "file_io_locking": locking}
        )
        self._layout = layout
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
        with _explained("write"):
            if self._layout.version == "0.4" and self._layout.has_checksums:
                self._write_zstd(level, box, voxels)
                return
            part = self._arrays[level][box.slices]
            part.write(voxels, can_reference_source_data_indefinitely=True).result()

    def _write_zstd(self, level: int, box: Box, voxels: NDArray[Any]) -> None:
        """Of whole chunks. tensorstore would write no checksum."""
        from numcodecs import Zstd

        codec = Zstd(level=1, checksum=True)
        info = self._layout.levels[level].info
        grid = ChunkGrid(info.shape, info.chunks)
        order = [info.axes.index(each) for each in stored_axes(info.axes) if each in info.axes]
        kvstore = self._arrays[level].kvstore
        writes = []
        for index in points(grid.covering(box)):
            part = voxels[slices_within(intersect(grid.box(index), box), box)]
            if part.shape != info.chunks:
                part = np.pad(part, [(0, n) for n in np.subtract(info.chunks, part.shape)])
            chunk = np.ascontiguousarray(part.transpose(order), info.dtype.newbyteorder("<"))
            content = chunk.reshape(-1).view(np.uint8)
            key = "/".join(map(str, as_stored(index, info.axes, 0)))
            writes.append(kvstore.write(key, codec.encode(content) if content.max() else None))
        failures = [each.exception() for each in writes]
        if (failure := next(filter(None, failures), None)) is not None:
            raise failure

    def is_readable(self, levels: range, shard: Index) -> bool:
        try:
            for number in levels:
                self.read(number, self._layout.levels[number].grid.box(shard))
        except ExportError:
            return False
        return True

    def read(self, level: int, box: Box) -> NDArray[Any]:
        with _explained("read back"):
            voxels: NDArray[Any] = self._arrays[level][box.slices].read().result()
        return voxels

    def bytes_in_memory(self, level: int) -> int:
        store = self._arrays[level].kvstore
        return sum(len(store[key]) for key in store.list().result())


Store: TypeAlias = Arrays | Tiles


def store_at(place: Path | None, layout: Layout, threads: int) -> Store:
    return (Tiles if layout.version == TIFF else Arrays)(place, layout, threads)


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
