"""Nikon ND2, through nd2."""

from __future__ import annotations

import math
import struct
import zlib
from pathlib import Path
from typing import Any

import nd2
import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ChunkError, SourceError, describe
from chunkplan._formats.makers.planes import Planes, Position, RawPlane, Series, chosen, flat_index
from chunkplan._formats.metadata import Axis, channel
from chunkplan._formats.raw import DataFile
from chunkplan._formats.stored import StoredSource
from chunkplan._graph.source import Allocator

_LOOPS = {"TimeLoop": "t", "NETimeLoop": "t", "ZStackLoop": "z", "XYPosLoop": "position"}
_CHUNK_HEADER = struct.Struct("<4xIQ")
_TIME_STAMP_BYTES = 8
_MAX_JITTER = 0.1
"""Of the time step. Past it there is no one step."""


def open_file(path: Path, inner: str) -> StoredSource:
    file = DataFile(path)
    with nd2.ND2File(path) as opened:
        library: Any = opened
        try:
            # Its own frames are a memory map, and zeros where they are missing. So we take the
            # offsets, for which it has no public name.
            chunks = library._rdr.chunkmap
        except (ValueError, OSError, struct.error) as error:
            raise SourceError("it is cut short or damaged: its list of frames is gone") from error
        attributes = library.attributes
        loops = library.experiment
        channels = library.metadata.channels or []
        dtype = library.dtype
        is_legacy = library.is_legacy
    if attributes.compressionType == "lossy" and not is_legacy:
        raise SourceError("its lossy compression is not supported; save it again as lossless")
    counts, notes = _counts(loops, attributes.sequenceCount)
    height = attributes.heightPx
    width = attributes.widthPx
    samples = attributes.componentCount
    colours = 3 if samples == 3 * (attributes.channelCount or 1) else 1
    series = Series("", counts | {"c": samples // colours, "y": height, "x": width}, dtype, colours)
    image = chosen(path, inner, [series])
    raw = RawPlane(file, dtype, attributes.widthBytes, samples)
    is_raw = not is_legacy and attributes.compressionType is None

    def frame(number: int, rows: slice, columns: slice, empty: Allocator) -> NDArray[Any]:
        if is_legacy:
            with file.open(), nd2.ND2File(path) as legacy:
                whole: NDArray[Any] = legacy._rdr.read_frame(number)
            return whole.reshape(height, width, samples)[rows, columns]
        offset, size = _located(file, chunks, number)
        if is_raw and size >= height * raw.row_bytes:
            return raw.read(offset, rows, columns, empty)
        with file.open() as stream:
            stream.seek(offset)
            strides = (raw.row_bytes, samples * dtype.itemsize, dtype.itemsize)
            try:
                content = zlib.decompress(stream.read(size), bufsize=height * raw.row_bytes)
                whole = np.ndarray((height, width, samples), dtype, content, strides=strides)
            except (zlib.error, TypeError, ValueError) as error:
                raise ChunkError(f"frame {number} is damaged: {describe(error)}") from error
        return whole[rows, columns]

    def read(position: Position, rows: slice, columns: slice, empty: Allocator) -> NDArray[Any]:
        pixels = frame(flat_index(position, counts, len(counts)), rows, columns, empty)
        if colours == 1:
            return pixels[..., position["c"]]
        # Blue is stored first, except in JPEG 2000.
        return pixels[..., 3 * position["c"] :][..., :3][..., :: 1 if is_legacy else -1]

    return image.as_source(
        "Nikon ND2",
        [Planes(image, read, None if is_raw else (height, width))],
        _calibration(channels, loops),
        [channel(each.channel.name, each.channel.color.as_hex()) for each in channels],
        notes,
    )


def _counts(loops: list[Any], frames: int) -> tuple[dict[str, int], list[str]]:
    """A recording that was stopped early still lists all that was planned."""
    counts: dict[str, int] = {}
    for number, loop in enumerate(loops):
        name = _LOOPS.get(loop.type)
        counts[name if name and name not in counts else f"loop{number}"] = loop.count
    planned = math.prod(counts.values())
    if frames > planned:
        if counts:
            return counts, [f"It has {frames:,} frames, of which its loops describe {planned:,}."]
        return {"t": frames}, ["It does not say what its frames are; they are taken as time."]
    if frames == planned or planned == 1:
        return counts, []
    outer = next(name for name, count in counts.items() if count > 1)
    counts[outer] = max(frames * counts[outer] // planned, 1)
    return counts, [f"It was stopped after {frames:,} of {planned:,} frames, and is cut to fit."]


def _located(file: DataFile, chunks: dict[bytes, Any], number: int) -> tuple[int, int]:
    """The offset and the size of a frame's pixels."""
    name = b"ImageDataSeq|%d!" % number
    if name not in chunks:
        raise ChunkError(f"frame {number} is missing from the file")
    with file.open() as stream:
        stream.seek(start := chunks[name][0])
        header = stream.read(_CHUNK_HEADER.size + len(name))
    if header[_CHUNK_HEADER.size :] != name:
        raise ChunkError(f"frame {number} is damaged: it is not where the file says")
    name_bytes, size = _CHUNK_HEADER.unpack_from(header)
    offset = start + _CHUNK_HEADER.size + name_bytes + _TIME_STAMP_BYTES
    return offset, min(size - _TIME_STAMP_BYTES, file.size)


def _calibration(channels: list[Any], loops: list[Any]) -> dict[str, Axis]:
    calibration = {}
    for volume in (each.volume for each in channels[:1]):
        for axis, letter in enumerate("xyz"):
            if volume.axesCalibrated[axis] and volume.axesInterpretation[axis] == "distance":
                calibration[letter] = Axis(volume.axesCalibration[axis], 0, "um")
    for loop in (each for each in loops if _LOOPS.get(each.type) == "t"):
        # The period that was asked for is often not kept. This one was measured.
        first, *others = getattr(loop.parameters, "periods", None) or [loop.parameters]
        step = first.periodDiff
        if not others and step.avg and (step.max or 0) - (step.min or 0) <= _MAX_JITTER * step.avg:
            calibration["t"] = Axis(step.avg / 1000, 0, "s")
    return calibration
