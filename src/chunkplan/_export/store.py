"""The zarr arrays of an export, their pooled levels and their OME-Zarr metadata."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import (
    Borders,
    Gathering,
    Piece,
    Report,
    Retry,
    Session,
    gpus_have,
    on_host,
)
from chunkplan._errors import ExportError
from chunkplan._export.layout import Layout, Level
from chunkplan._export.options import TIFF, spec_unit
from chunkplan._export.tiff import Tiles, shard_file
from chunkplan._files import has_locks, replace_file
from chunkplan._formats.metadata import RGB
from chunkplan._formats.server import cause, load_tensorstore
from chunkplan._graph.geometry import Regrid
from chunkplan._graph.kernel_op import stored_as
from chunkplan._graph.keys import fresh_token
from chunkplan._graph.source import Allocator, Pace, Source, StyledChannel
from chunkplan._graph.stage import Resources
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import intersect, points, slices_within, whole
from chunkplan._grid.info import channel_count
from chunkplan._kernels.filters import pooled_alike
from chunkplan._kernels.program import Image, Program
from chunkplan._pipeline.recipe import recorded
from chunkplan._secrets import redacted

# --- The zarr arrays of an export. Until it ends they have no metadata, and so do not open.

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
            prefix = f"{number}"
            keys = points(chunks.covering(level.grid.box(shard)))
        else:
            prefix = f"{number}/c"
            keys = iter([shard])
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


# --- Make a level from the one before: the mean for an image, a sample for labels and masks.

# Making a region of a level reads eight times as much of the one before.
_MAX_REGION_BYTES = 2 * 2**20
_REGION_SHARE = 256
# The kernels sum eight voxels in a float64.
_MAX_EXACT = 2**50


class Pooling:
    """On the engine's device."""

    def __init__(self, resources: Resources, dtype: np.dtype[Any]) -> None:
        self.budget_bytes = resources.budget_bytes
        self._placement = resources.placements.of(
            f"pyramid {dtype}", "the export's pyramid", can_use_gpu=gpus_have(dtype)
        )

    def pooled(self, voxels: NDArray[Any], level: Level) -> NDArray[Any]:
        """`voxels` are of the level before. At an odd end only those that exist count."""
        if level.taken is not None:
            return _sample(voxels, level.factors, level.taken)
        if voxels.dtype.kind == "c":
            parts = [self.pooled(part.copy(), level) for part in (voxels.real, voxels.imag)]
            return np.stack(parts, -1).view(voxels.dtype)[..., 0]
        is_wide = voxels.dtype.kind in "iu" and voxels.itemsize == 8 and level.info.kind == "image"
        if is_wide and max(int(voxels.max()), -int(voxels.min())) > _MAX_EXACT:
            return _wide_mean(voxels, level.factors)
        program = _program(stored_as(voxels.dtype), level.factors, level.info.kind != "image")
        shape = tuple(-(-side // f) for side, f in zip(voxels.shape, level.factors, strict=True))
        block = Regrid(level.factors).input_box(whole(shape))
        pieces = [Piece(whole(voxels.shape), np.ascontiguousarray(voxels))]
        gathering = Gathering(
            [block], voxels.shape, lambda _: pieces, "edge", (1, *block.shape), voxels.dtype
        )

        def work(session: Session) -> NDArray[Any]:
            session.device.prepare(program)
            blocks = session.run(program, gathering, Borders([whole(shape)], shape, "edge"))
            (chunk,) = session.split(blocks, [shape], is_ours=True, to_host=True, stays=False)
            return np.asarray(on_host(chunk), voxels.dtype)

        while True:
            # It is raised only once the pooling has moved to the CPU.
            with suppress(Retry):
                return self._placement.run(work, Report(), None, is_alone=True)


def _sample(voxels: NDArray[Any], factors: Shape, taken: Shape) -> NDArray[Any]:
    for axis, (factor, first) in enumerate(zip(factors, taken, strict=True)):
        if factor > 1:
            voxels = voxels.take(
                np.arange(0, voxels.shape[axis], factor) + first, axis, mode="clip"
            )
    return voxels


def _wide_mean(voxels: NDArray[Any], factors: Shape) -> NDArray[Any]:
    """In integers, rounded to even. Quotients and remainders are summed apart, to fit."""
    ends = [(0, -side % factor) for side, factor in zip(voxels.shape, factors, strict=True)]
    padded = np.pad(voxels, ends, "edge")
    boxes = padded.reshape(
        [n for s, f in zip(padded.shape, factors, strict=True) for n in (s // f, f)]
    )
    inner = tuple(range(1, boxes.ndim, 2))
    count = math.prod(factors)
    carry, rest = np.divmod((boxes % count).sum(inner), count)
    floor = (boxes // count).sum(inner) + carry
    return np.asarray(floor + (2 * rest + floor % 2 > count))


@functools.lru_cache(maxsize=32)
def _program(dtype: np.dtype[Any], factors: Shape, by_mode: bool) -> Program:
    source = Image(dtype)
    return Program(source, pooled_alike(source, factors, by_mode=by_mode), factors)


class PooledSource(Source):
    """A level that is still to be written. As a source it takes its turn in the scheduler."""

    format = "export"

    def __init__(self, arrays: Store, layout: Layout, number: int, pooling: Pooling) -> None:
        region_bytes = min(_MAX_REGION_BYTES, pooling.budget_bytes // _REGION_SHARE)
        self.pace = Pace(slots=None, region_bytes=region_bytes)
        self._pooling = pooling
        self.name = f"level {number - 1} of the export"
        self.token = fresh_token()
        self._arrays = arrays
        self._finer = number - 1
        self._level = layout.levels[number]
        self._finer_box = whole(layout.levels[number - 1].info.shape)
        self.infos = (self._level.info,)
        self.storage = (None,)

    def read_regions(
        self, level: int, regions: Sequence[tuple[slice, ...]], empty: Allocator = np.empty
    ) -> list[NDArray[Any]]:
        boxes = (Box([a.start for a in each], [a.stop for a in each]) for each in regions)
        return list(map(self.pooled, boxes))

    def pooled(self, box: Box) -> NDArray[Any]:
        finer = intersect(Regrid(self._level.factors).input_box(box), self._finer_box)
        return self._pooling.pooled(self._arrays.read(self._finer, finer), self._level)


# --- The metadata that turns an export's arrays into an OME-Zarr image.

_TYPES = {"t": "time", "c": "channel"} | dict.fromkeys("zyx", "space")
_SAMPLE_SIDES = {"t": 1, "z": 64, "y": 256, "x": 256}


def write_metadata(
    folder: Path,
    layout: Layout,
    name: str,
    channels: Sequence[StyledChannel],
    record: dict[str, Any],
    image_levels: Sequence[ArrayInfo],
) -> None:
    """`image_levels` are those of the image that it is labels of, if any."""
    is_old = layout.version == "0.4"
    for number in range(len(layout.levels)):
        (folder / str(number)).mkdir(exist_ok=True)
        file = folder / str(number) / (".zarray" if is_old else "zarr.json")
        _write(file, array_metadata(layout, number))
    versioned = {"version": layout.version}
    own_version = versioned if is_old else {}
    infos = (
        _placed_on(image_levels, layout) if image_levels else [each.info for each in layout.levels]
    )
    ome: dict[str, Any] = {"multiscales": [_multiscale(layout, infos, name) | own_version]}
    info = layout.levels[0].info
    # Outside an image, `image-label` makes napari-ome-zarr write a group's metadata two folders up
    # and hide the layer. Together with `omero`, it makes that reader fail.
    if image_levels:
        ome["image-label"] = own_version | {"source": {"image": "../../"}}
    elif channels or info.kind != "image":
        channels = channels or [StyledChannel()] * channel_count(info)
        ome["omero"] = _omero(folder, layout, channels)
    keeps_windows = bool(channels) and all(each.window for each in channels)
    record = record | {"kind": info.kind, "keeps_windows": keeps_windows}
    if is_old:
        _write(folder / ".zattrs", ome | {recorded.KEY: record})
        _write(folder / ".zgroup", {"zarr_format": 2})
        return
    attributes = {"ome": versioned | ome, recorded.KEY: record}
    _write(folder / "zarr.json", {"zarr_format": 3, "node_type": "group", "attributes": attributes})


def _write(file: Path, content: dict[str, Any]) -> None:
    replace_file(file, json.dumps(content, indent=2, allow_nan=False).encode())


def _placed_on(image_levels: Sequence[ArrayInfo], layout: Layout) -> list[ArrayInfo]:
    """Each level lies as the image's does, unless no whole factor gave it that shape."""
    infos: list[ArrayInfo] = []
    for level, model in zip(layout.levels, image_levels, strict=True):
        is_alike = level.info.shape == model.shape
        infos.append(model if is_alike else Regrid(level.factors).result_info(infos[-1]))
    return infos


def _multiscale(layout: Layout, infos: Sequence[ArrayInfo], name: str) -> dict[str, Any]:
    finest = infos[0]
    units, factors = zip(*map(spec_unit, finest.axes, finest.units), strict=True)
    stored = zip(stored_axes(finest.axes), as_stored(units, finest.axes, None), strict=True)
    of_labels = "mode" if layout.levels[0].taken is None else "nearest"
    return {
        "name": redacted(name, is_address=True),
        "axes": [
            {"name": letter, "type": _TYPES[letter]} | ({"unit": unit} if unit else {})
            for letter, unit in stored
        ],
        "datasets": [
            {"path": str(number), "coordinateTransformations": _transformations(info, factors)}
            for number, info in enumerate(infos)
        ],
        "type": "mean" if layout.levels[0].info.kind == "image" else of_labels,
        "metadata": {"description": "Each level is made from the one before."},
    }


def _transformations(info: ArrayInfo, factors: Sequence[float]) -> list[dict[str, Any]]:
    scale = np.multiply(info.voxel_size, factors).tolist()
    # Sums of decimals are off in their last bits.
    offset = [float(f"{each:.15g}") for each in np.multiply(info.offset, factors)]
    return [
        {"type": "scale", "scale": as_stored(scale, info.axes, 1.0)},
        {"type": "translation", "translation": as_stored(offset, info.axes, 0.0)},
    ]


def _omero(folder: Path, layout: Layout, channels: Sequence[StyledChannel]) -> dict[str, Any]:
    """Readers need a colour and a window for each channel."""
    info = layout.levels[0].info
    if info.kind != "image":
        # Shown as an image, it would otherwise be 1 out of 255, which is black.
        windows = [(0.0, 1.0)] * len(channels)
    else:
        arrays = Arrays(folder, layout, 1)
        windows = [each.window or _sampled(arrays, layout, n) for n, each in enumerate(channels)]
        if tuple(channels[:3]) == RGB[:3] and channels[0].window is None:
            # A window for each would change the hues.
            windows[:3] = [(float(np.min(windows[:3])), float(np.max(windows[:3])))] * 3
    limits = np.iinfo(info.dtype) if info.dtype.kind in "iu" else None
    is_any_active = any(each.is_active for each in channels)
    shown = []
    for channel, (start, end) in zip(channels, windows, strict=True):
        least, most = (start, end) if limits is None else (float(limits.min), float(limits.max))
        colour = "#ffffff" if channel.color in (None, "#000000") else str(channel.color)
        shown.append(
            ({"label": channel.name} if channel.name else {})
            | {
                "color": colour[1:].upper(),
                "active": channel.is_active or not is_any_active,
                "window": {
                    "start": start,
                    "end": end,
                    "min": min(least, start),
                    "max": max(most, end),
                },
            }
        )
    return {"channels": shown}


def _sampled(arrays: Arrays, layout: Layout, channel: int) -> tuple[float, float]:
    """The range of values in the middle of the coarsest level."""
    info = layout.levels[-1].info
    sides = [min(_SAMPLE_SIDES.get(a, 1), n) for a, n in zip(info.axes, info.shape, strict=True)]
    start = [
        channel if letter == "c" else (length - side) // 2
        for letter, length, side in zip(info.axes, info.shape, sides, strict=True)
    ]
    sample = arrays.read(len(layout.levels) - 1, Box(start, np.add(start, sides).tolist())).real
    finite = sample[np.isfinite(sample)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    return low, high if high > low else low + 1
