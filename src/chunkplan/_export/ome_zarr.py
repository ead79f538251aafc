"""Write an export as OME-Zarr 0.5 or 0.4. Its arrays get their metadata, and so open, last."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ExportError
from chunkplan._export.layout import Layout, Metadata, Writer
from chunkplan._files import has_locks, replace_file
from chunkplan._formats import recorded
from chunkplan._formats.metadata import RGB
from chunkplan._formats.server import cause, load_tensorstore
from chunkplan._graph.geometry import Regrid
from chunkplan._graph.source import StyledChannel
from chunkplan._grid import ArrayInfo, Box, Index
from chunkplan._grid.box import points
from chunkplan._grid.info import channel_count, spelt_unit
from chunkplan._secrets import redacted

_T = TypeVar("_T")
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}
# In zarr v2 the checksum is zstd's own. Readers check it unasked, and tensorstore refuses the word.
_ZSTD = {"id": "zstd", "level": 1}
_BLOSC = {"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 1}
_TYPES = {"t": "time", "c": "channel"} | dict.fromkeys("zyx", "space")
_SAMPLE_SIDES = {"t": 1, "z": 64, "y": 256, "x": 256}

# Units, with the spec's name for each and how many of those it is. Readers such as Neuroglancer
# refuse an image with any other. `spelt_unit` knows the usual lengths.
_PREFIXES = "yocto zepto atto femto pico nano micro milli centi deci hecto kilo"
_LARGE_PREFIXES = "mega giga tera peta exa zetta yotta"
_LENGTHS = {
    "foot feet ft": ("foot", 1),
    "inches": ("inch", 1),
    "yard yd": ("yard", 1),
    "mile mi": ("mile", 1),
    "parsec pc": ("parsec", 1),
    "decameter dam": ("meter", 10),
    "thou mil": ("micrometer", 25.4),
    "point pt": ("millimeter", 25.4 / 72),
    "line li": ("millimeter", 25.4 / 12),
}
_TIMES = {
    "second sec s": ("second", 1),
    "msec": ("millisecond", 1),
    "us µs \N{GREEK SMALL LETTER MU}s usec µsec": ("microsecond", 1),
    "nsec": ("nanosecond", 1),
    "minute min": ("minute", 1),
    "hour h hr": ("hour", 1),
    "day d": ("day", 1),
    "decasecond das": ("second", 10),
    "week wk": ("day", 7),
    "year yr": ("day", 365.25),
}


class OmeZarrWriter(Writer):
    """Writes through tensorstore. A shard is on the disk when `write` returns."""

    def __init__(self, place: Path | None, layout: Layout, threads: int, writes: bool) -> None:
        super().__init__(place, layout, threads, writes)
        self._is_v2 = layout.format == "0.4"
        tensorstore = load_tensorstore()
        locking = {"mode": "none" if writes and place and not has_locks(place) else "os"}
        context = tensorstore.Context(
            {"data_copy_concurrency": {"limit": threads}, "file_io_locking": locking}
        )
        self._arrays = []
        for number, level in enumerate(layout.levels):
            spec = {
                "driver": "zarr" if self._is_v2 else "zarr3",
                "kvstore": {
                    "driver": "memory" if place is None else "file",
                    "path": f"{self.place / str(number)}/",
                },
                "metadata": self._array_metadata(number),
            }
            with _explained("open"):
                array = tensorstore.open(spec, open=True, assume_metadata=True, context=context)
                self._arrays.append(_in_order(array.result(), level.info.axes))

    def write(self, number: int, box: Box, voxels: NDArray[Any]) -> None:
        with _explained("write"):
            if self._is_v2 and not self.layout.is_legacy:
                self._write_zstd(number, box, voxels)
                return
            part = self._arrays[number][box.slices]
            part.write(voxels, can_reference_source_data_indefinitely=True).result()

    def _write_zstd(self, number: int, box: Box, voxels: NDArray[Any]) -> None:
        """Encode whole chunks here, since in zarr v2 tensorstore would write no checksum."""
        from numcodecs import Zstd

        codec = Zstd(level=1, checksum=True)
        level = self.layout.levels[number]
        info = level.info
        order = [info.axes.index(each) for each in _stored_axes(info.axes) if each in info.axes]
        kvstore = self._arrays[number].kvstore
        writes = []
        for index, _, place in level.chunk_grid.pieces(box, box):
            part = voxels[place]
            if part.shape != info.chunks:
                part = np.pad(part, [(0, n) for n in np.subtract(info.chunks, part.shape)])
            chunk = np.ascontiguousarray(part.transpose(order), info.dtype.newbyteorder("<"))
            content = chunk.reshape(-1).view(np.uint8)
            encoded = codec.encode(content) if content.max() else None
            writes.append(kvstore.write(_key(index, info.axes), encoded))
        # All must have ended before one may raise.
        failures = [each.exception() for each in writes]
        if (failure := next(filter(None, failures), None)) is not None:
            raise failure

    def read(self, number: int, box: Box) -> NDArray[Any]:
        with _explained("read back"):
            voxels: NDArray[Any] = self._arrays[number][box.slices].read().result()
        return voxels

    def files_of(self, number: int, shard: Index) -> list[Path]:
        level = self.layout.levels[number]
        if not self._is_v2:
            return [self.place / f"{number}/c/{_key(shard, level.info.axes)}"]
        chunks = points(level.chunk_grid.covering(level.shard_grid.box(shard)))
        return [self.place / f"{number}/{_key(each, level.info.axes)}" for each in chunks]

    def measured_bytes(self) -> int:
        kvstore = self._arrays[0].kvstore
        return sum(len(kvstore[key]) for key in kvstore.list().result())

    def finish(self, metadata: Metadata, on_copied: Callable[[float], None]) -> Path:
        for number in range(len(self.layout.levels)):
            self._array_file(number).parent.mkdir(exist_ok=True)
            _write_json(self._array_file(number), self._array_metadata(number))
        version = {"version": self.layout.format}
        inner_version = version if self._is_v2 else {}
        ome: dict[str, Any] = {"multiscales": [_multiscale(self.layout, metadata) | inner_version]}
        info = self.layout.levels[0].info
        channels = metadata.channels
        # Outside an image, `image-label` makes napari-ome-zarr write a group's metadata two folders
        # up and hide the layer. Together with `omero`, it makes that reader fail.
        if metadata.image_levels:
            ome["image-label"] = inner_version | {"source": {"image": "../../"}}
        elif channels or info.kind != "image":
            channels = channels or [StyledChannel()] * channel_count(info)
            shown = zip(channels, self._windows(channels), strict=True)
            is_any_active = any(each.is_active for each in channels)
            ome["omero"] = {"channels": [_omero(*each, info, is_any_active) for each in shown]}
        keeps_windows = bool(channels) and all(each.window for each in channels)
        ours = {recorded.KEY: metadata.record | {"kind": info.kind, "keeps_windows": keeps_windows}}
        if self._is_v2:
            _write_json(self.place / ".zattrs", ome | ours)
            _write_json(self.place / ".zgroup", {"zarr_format": 2})
        else:
            attributes = {"ome": version | ome} | ours
            group = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
            _write_json(self.place / "zarr.json", group)
        return self.place

    def is_finished(self) -> bool:
        try:
            has_arrays = all(
                json.loads(self._array_file(number).read_bytes()) == self._array_metadata(number)
                for number in range(len(self.layout.levels))
            )
        except (OSError, ValueError):
            return False
        return has_arrays and (not self._is_v2 or (self.place / ".zgroup").is_file())

    def _array_file(self, number: int) -> Path:
        return self.place / str(number) / (".zarray" if self._is_v2 else "zarr.json")

    def _array_metadata(self, number: int) -> dict[str, Any]:
        level = self.layout.levels[number]
        info = level.info
        shape, chunks, shards = (
            _as_stored(each, info.axes, 1) for each in (info.shape, info.chunks, level.shards)
        )
        fill: Any = [0, 0] if info.dtype.kind == "c" else 0
        if self._is_v2:
            return {
                "zarr_format": 2,
                "shape": shape,
                "chunks": chunks,
                "dtype": info.dtype.newbyteorder("<").str,
                "fill_value": fill,
                "order": "C",
                "filters": None,
                "compressor": _BLOSC if self.layout.is_legacy else _ZSTD,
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
            "codecs": [_LITTLE_ENDIAN, compressor, *([] if self.layout.is_legacy else [_CRC])],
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
            "dimension_names": list(_stored_axes(info.axes)),
        }

    def _windows(self, channels: Sequence[StyledChannel]) -> list[tuple[float, float]]:
        """Return the range of values in which to show each channel."""
        if self.layout.levels[0].info.kind != "image":
            # Shown as an image, it would otherwise be 1 out of 255, which is black.
            return [(0.0, 1.0)] * len(channels)
        windows = [each.window or self._sampled_range(n) for n, each in enumerate(channels)]
        if tuple(channels[:3]) == RGB[:3] and channels[0].window is None:
            # A window for each would change the hues.
            windows[:3] = [(float(np.min(windows[:3])), float(np.max(windows[:3])))] * 3
        return windows

    def _sampled_range(self, channel: int) -> tuple[float, float]:
        """Return the range of a channel's values in the middle of the coarsest level."""
        info = self.layout.levels[-1].info
        sides = [
            min(_SAMPLE_SIDES.get(a, 1), n) for a, n in zip(info.axes, info.shape, strict=True)
        ]
        start = [
            channel if letter == "c" else (length - side) // 2
            for letter, length, side in zip(info.axes, info.shape, sides, strict=True)
        ]
        sample = self.read(-1, Box(start, np.add(start, sides).tolist())).real
        finite = sample[np.isfinite(sample)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
        return low, high if high > low else low + 1


def stored_sides(array: Path, axes: tuple[str, ...]) -> dict[str, Any]:
    """Return the chunks and shards of a finished array, or nothing if they cannot be read."""
    try:
        if (array / ".zarray").exists():
            chunks = shards = json.loads((array / ".zarray").read_bytes())["chunks"]
        else:
            stored = json.loads((array / "zarr.json").read_bytes())
            chunks = stored["codecs"][0]["configuration"]["chunk_shape"]
            shards = stored["chunk_grid"]["configuration"]["chunk_shape"]
        picks = list(map(_stored_axes(axes).index, axes))
        return {"chunks": [chunks[i] for i in picks], "shards": [shards[i] for i in picks]}
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def ome_unit(letter: str, unit: str | None) -> tuple[str | None, float]:
    """Return the spec's name for an axis's unit, if it has one, and the factor for its numbers."""
    if unit is None or letter == "c":
        return None, 1.0
    name = unit.strip().lower().replace("metre", "meter")
    singular = name.removesuffix("s") if len(name) > 2 else name
    if letter != "t" and (spelt := spelt_unit(singular)):
        return spelt, 1.0
    base, others = ("second", _TIMES) if letter == "t" else ("meter", _LENGTHS)
    known = {word: each for words, each in others.items() for word in words.split()}
    for prefix in f"{_PREFIXES} {_LARGE_PREFIXES}".split():
        known[prefix + base] = (prefix + base, 1)
    # Case is ignored, so only the small prefixes have a symbol: "Ms" is a millisecond.
    for prefix in _PREFIXES.replace("micro", "").split():
        known[prefix[0] + base[0]] = (prefix + base, 1)
    return known.get(name) or known.get(singular) or (None, 1.0)


def _multiscale(layout: Layout, metadata: Metadata) -> dict[str, Any]:
    infos = [level.info for level in layout.levels]
    # Each level of labels lies as its image's does, unless no whole factor gave it that shape.
    for number, model in enumerate(metadata.image_levels):
        shrink = Regrid(layout.levels[number].factors).result_info
        infos[number] = model if infos[number].shape == model.shape else shrink(infos[number - 1])
    finest = infos[0]
    units, factors = zip(*map(ome_unit, finest.axes, finest.units), strict=True)
    stored = zip(_stored_axes(finest.axes), _as_stored(units, finest.axes, None), strict=True)
    of_labels = "mode" if layout.levels[0].sampled_at is None else "nearest"
    return {
        "name": redacted(metadata.name, is_address=True),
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
        {"type": "scale", "scale": _as_stored(scale, info.axes, 1.0)},
        {"type": "translation", "translation": _as_stored(offset, info.axes, 0.0)},
    ]


def _omero(
    channel: StyledChannel, window: tuple[float, float], info: ArrayInfo, is_any_active: bool
) -> dict[str, Any]:
    """Describe a channel. Readers need a colour and a window for each."""
    start, end = window
    low, high = window
    if info.dtype.kind in "iu":
        low = min(float(np.iinfo(info.dtype).min), start)
        high = max(float(np.iinfo(info.dtype).max), end)
    colour = "#ffffff" if channel.color in (None, "#000000") else str(channel.color)
    return ({"label": channel.name} if channel.name else {}) | {
        "color": colour[1:].upper(),
        "active": channel.is_active or not is_any_active,
        "window": {"start": start, "end": end, "min": low, "max": high},
    }


@functools.cache
def _stored_axes(axes: tuple[str, ...]) -> tuple[str, ...]:
    """Return the axes as OME-Zarr has them: in its order, with at least two spatial ones."""
    letters = set(axes)
    for letter in "xy":
        if len(letters & set("zyx")) < 2:
            letters.add(letter)
    return tuple(letter for letter in "tczyx" if letter in letters)


def _as_stored(values: Sequence[_T], axes: tuple[str, ...], added: _T) -> list[_T]:
    """Return a value for each stored axis, which is `added` for one that the result lacks."""
    by_letter = dict(zip(axes, values, strict=True))
    return [by_letter.get(letter, added) for letter in _stored_axes(axes)]


def _key(index: Index, axes: tuple[str, ...]) -> str:
    return "/".join(map(str, _as_stored(index, axes, 0)))


def _in_order(array: Any, axes: tuple[str, ...]) -> Any:
    """Return a view of a stored array that has the pipeline's axes."""
    stored = _stored_axes(axes)
    kept = [letter for letter in stored if letter in axes]
    array = array[tuple(slice(None) if letter in axes else 0 for letter in stored)]
    return array.transpose([kept.index(letter) for letter in axes])


def _write_json(file: Path, content: dict[str, Any]) -> None:
    replace_file(file, json.dumps(content, indent=2, allow_nan=False).encode())


@contextmanager
def _explained(verb: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        # tensorstore names each file on the way to the system's own few words.
        known = re.search(r"([^:\[]+) \[os_error_code", text := cause(error))
        reason = known[1].strip() if known else text
        raise ExportError(f"cannot {verb} the export: {reason}") from None
