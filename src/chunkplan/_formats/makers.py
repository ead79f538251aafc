"""Instrument makers' formats: MRC, NIfTI, ND2, LIF, CZI, and whatever bioio reads.

A maker's library parses the metadata, and is imported only when it is needed. Each adapter lists
the file's `Series`, lets `choose_image` find the one that was asked for, and gives its voxels.
Uncompressed voxels are read here: the libraries map them, which crashes if a file is cut short.
"""

from __future__ import annotations

import functools
import math
import struct
import threading
import zlib
from array import array as typed_array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, ParseError

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ChunkError, SourceError, describe
from chunkplan._formats import metadata
from chunkplan._formats.czi_directory import Directory, has_gap
from chunkplan._formats.metadata import Axis, channel, number
from chunkplan._formats.raw import DataFile, band_chunks, start_of
from chunkplan._formats.series import (
    ChosenImage,
    Planes,
    Position,
    RawPlane,
    Series,
    check_length,
    choose_image,
    contiguous_voxels,
)
from chunkplan._formats.stored import StoredSource
from chunkplan._formats.voxels import UNCOMPRESSED_PACE, Converted, Region, Voxels
from chunkplan._graph.source import Allocator, Channel

# MRC, as electron microscopes and IMOD write it

_MRC_RGB_MODE = 16
_IMOD_STAMP = 1146047817
_IMOD_STAMP_OFFSET = 152


def open_mrc(path: Path, inner: str) -> StoredSource:
    from mrcfile import utils
    from mrcfile.dtypes import HEADER_DTYPE

    file = DataFile(path)
    start, is_gzipped = start_of(path)
    if len(content := start[: HEADER_DTYPE.itemsize]) < HEADER_DTYPE.itemsize:
        raise SourceError("it is cut short in its header")
    # Old files have no machine stamp, and the library opens those only with a warning. A small
    # number is huge in the wrong byte order.
    records = (np.frombuffer(content, HEADER_DTYPE.newbyteorder(order))[0] for order in "<>")
    record = min(records, key=lambda each: [int(each[k]) % 2**32 for k in ("mode", "mapc", "nx")])
    header: Any = SimpleNamespace(**{name: record[name] for name in HEADER_DTYPE.names})
    maps = [int(header.maps), int(header.mapr), int(header.mapc)]
    letters = ["xyz"[axis - 1] for axis in maps] if sorted(maps) == [1, 2, 3] else "zyx"
    if header.nsymbt < 0 or (utils.spacegroup_is_volume_stack(header.ispg) and header.mz < 1):
        raise SourceError("its header is damaged")
    shape = tuple(map(int, utils.data_shape_from_header(header)))
    sizes = dict(zip(["t", *letters][-len(shape) :], shape, strict=True))
    dtype = _mrc_dtype(header, content, record.dtype["mode"].byteorder)
    colours = 3 if header.mode == _MRC_RGB_MODE else 1
    image = choose_image(path, inner, [Series("", sizes, dtype, colours)])
    voxels = contiguous_voxels(image, file, len(content) + int(header.nsymbt), is_gzipped)
    return image.as_source("MRC", [voxels], _mrc_calibration(header))


def _mrc_dtype(header: Any, content: bytes, order: str) -> np.dtype[Any]:
    from mrcfile import utils

    if header.mode == 0:
        # Bytes are signed by the standard, but were not in IMOD, which says which it wrote.
        stamp, flags = struct.unpack_from(f"{order}2i", content, _IMOD_STAMP_OFFSET)
        is_signed = flags & 1 if stamp == _IMOD_STAMP else not header.dmax > 127
        return np.dtype("i1" if is_signed else "u1")
    if header.mode == _MRC_RGB_MODE:
        return np.dtype("u1")
    try:
        dtype: np.dtype[Any] = utils.dtype_from_mode(header.mode).newbyteorder(order)
    except ValueError:
        raise SourceError(f"it is damaged, or its mode {header.mode} is not supported") from None
    return dtype


def _mrc_calibration(header: Any) -> dict[str, Axis]:
    if any(angle not in (0, 90) for angle in header.cellb.item()):
        return {}
    counts = (int(header.mx), int(header.my), int(header.mz))
    sizes = {
        letter: float(f"{length / count:.7g}")
        for letter, length, count in zip("xyz", header.cella.item(), counts, strict=True)
        # The sections of space group 0 are tilts, frames or particles, which have no depth.
        if count > 0 and (letter != "z" or header.ispg != 0)
    }
    # Writers that know no size put 1.
    is_known = set(sizes.values()) != {1}
    return {letter: Axis(size, 0, "angstrom") for letter, size in sizes.items() if is_known}


# NIfTI-1 and NIfTI-2

_NIFTI_DIMENSIONS = ("x", "y", "z", "t", "c", "dimension6", "dimension7")
# By the bits of xyzt_units. The others of time are frequencies and the like.
_NIFTI_LENGTHS = {1: "m", 2: "mm", 3: "um"}
_NIFTI_TIMES = {8: "s", 16: "ms", 24: "us"}


def open_nifti(path: Path, inner: str) -> StoredSource:
    import nibabel

    file = DataFile(path)
    start, is_gzipped = start_of(path)
    kind: Any = nibabel.Nifti2Header if start[4:7] == b"n+2" else nibabel.Nifti1Header
    if len(start) < kind.sizeof_hdr:
        raise SourceError("it is cut short in its header")
    # Its check would put 1 for an unknown voxel size.
    header = kind(start[: kind.sizeof_hdr], check=False)
    try:
        stored = header.get_data_dtype()
    except KeyError:
        stored = np.dtype("V")
    if not stored.itemsize:
        raise SourceError(f"it is damaged, or its datatype {header['datatype']} is not supported")
    sizes = dict(list(zip(_NIFTI_DIMENSIONS, (*header.get_data_shape(), 1), strict=False))[::-1])
    series = Series("", sizes, stored[0] if stored.names else stored, len(stored.names or "1"))
    image = choose_image(path, inner, [series])
    offset = max(header.get_data_offset(), kind.single_vox_offset)
    voxels = contiguous_voxels(image, file, offset, is_gzipped)
    slope, intercept = header.get_slope_inter()
    dtype = np.result_type(series.dtype, np.float32)

    def scale(array: NDArray[Any]) -> NDArray[Any]:
        scaled = np.empty(array.shape, dtype)
        # In double precision a whole region would take much memory.
        for plane in np.ndindex(array.shape[:-2]):
            scaled[plane] = array[plane] * np.float64(slope) + intercept
        return scaled

    if slope is not None and (slope, intercept) != (1, 0) and not stored.names:
        voxels = Converted(voxels, scale, dtype)
        voxels.chunks = band_chunks(voxels.shape, dtype.itemsize, interleaved=False)
    calibration, notes = _nifti_calibration(header)
    return image.as_source("NIfTI", [voxels], calibration, notes=notes)


def _nifti_calibration(header: Any) -> tuple[dict[str, Axis], list[str]]:
    from nibabel.spatialimages import HeaderDataError

    units = int(header["xyzt_units"])
    *sizes, step = (float(str(abs(each))) for each in header["pixdim"][1:5])
    time_unit = _NIFTI_TIMES.get(units & 56)
    calibration = {"t": Axis(step, 0, time_unit)} if time_unit else {}
    origin = np.zeros(3)
    notes = []
    if header["sform_code"] or header["qform_code"]:
        try:
            affine = header.get_best_affine()
        except (ValueError, HeaderDataError):
            affine = np.zeros((4, 4))
        count = min(header["dim"][0], 3)
        matrix = affine[:3, :count]
        lengths = np.linalg.norm(matrix, axis=0)
        if header["sform_code"] and not np.allclose(lengths, sizes[:count], 1e-3, 0):
            return calibration, ["Its voxel size and its affine disagree, so neither is used."]
        if np.allclose(matrix, np.diag(sizes)[:, :count], 1e-3, 1e-4 * min(sizes)):
            origin = affine[:3, 3]
        else:
            notes = ["Its affine rotates or mirrors it, which is not applied."]
    for letter, size, offset in zip("xyz", sizes, origin, strict=True):
        calibration[letter] = Axis(size, float(offset), _NIFTI_LENGTHS.get(units & 7))
    return calibration, notes


# Nikon ND2

_ND2_LOOPS = {"TimeLoop": "t", "NETimeLoop": "t", "ZStackLoop": "z", "XYPosLoop": "position"}
_ND2_CHUNK_HEADER = struct.Struct("<4xIQ")
_ND2_MAGIC = b"\xda\xce\xbe\x0a"
_ND2_PAGE_BYTES = 4096
_ND2_TIME_STAMP_BYTES = 8
_MAX_JITTER = 0.1
"""If time steps differ by more than this share, there is no one step."""


def open_nd2(path: Path, inner: str) -> StoredSource:
    import nd2

    file = DataFile(path)
    with nd2.ND2File(path) as library:
        try:
            # Its own frames are a memory map, and zeros where they are missing. So we take the
            # offsets, for which it has no public name.
            chunks = library._rdr.chunkmap  # noqa: SLF001
        except (ValueError, OSError, struct.error) as error:
            raise SourceError("it is cut short or damaged: its list of frames is gone") from error
        attributes = library.attributes
        loops = library.experiment
        channels = library.metadata.channels or []
        dtype = library.dtype
        is_legacy = library.is_legacy
    if attributes.compressionType == "lossy" and not is_legacy:
        raise SourceError("its lossy compression is not supported; save it again as lossless")
    counts, notes = _nd2_counts(loops, attributes.sequenceCount)
    height = attributes.heightPx
    width = attributes.widthPx
    samples = attributes.componentCount
    colours = 3 if samples == 3 * (attributes.channelCount or 1) else 1
    sizes = counts | {"c": samples // colours, "y": height, "x": width}
    image = choose_image(path, inner, [Series("", sizes, dtype, colours)])
    raw = RawPlane(file, dtype, attributes.widthBytes, samples)
    is_raw = not is_legacy and attributes.compressionType is None

    def frame(number: int, rows: slice, columns: slice, empty: Allocator) -> NDArray[Any]:
        if is_legacy:
            with file.open(), nd2.ND2File(path) as legacy:
                whole: NDArray[Any] = legacy._rdr.read_frame(number)  # noqa: SLF001
            return whole.reshape(height, width, samples)[rows, columns]
        offset, size = _nd2_frame_span(file, chunks, number)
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
        number = 0
        for name, count in counts.items():
            number = number * count + position[name]
        pixels = frame(number, rows, columns, empty)
        if colours == 1:
            return pixels[..., position["c"]]
        # Blue is stored first, except in JPEG 2000.
        return pixels[..., 3 * position["c"] :][..., :3][..., :: 1 if is_legacy else -1]

    return image.as_source(
        "Nikon ND2",
        [Planes(image, read, None if is_raw else (height, width))],
        _nd2_calibration(channels, loops),
        [channel(each.channel.name, each.channel.color.as_hex()) for each in channels],
        notes,
    )


def _nd2_counts(loops: list[Any], frames: int) -> tuple[dict[str, int], list[str]]:
    """Return each loop's length, and notes. A recording that was stopped lists all it planned."""
    counts: dict[str, int] = {}
    for depth, loop in enumerate(loops):
        name = _ND2_LOOPS.get(loop.type)
        counts[name if name and name not in counts else f"loop{depth}"] = loop.count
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


def _nd2_frame_span(file: DataFile, chunks: dict[bytes, Any], number: int) -> tuple[int, int]:
    """Return the offset and the size in bytes of a frame's pixels."""
    name = b"ImageDataSeq|%d!" % number
    if name not in chunks:
        raise ChunkError(f"frame {number} is missing from the file")
    with file.open() as stream:
        stream.seek(start := min(chunks[name][0], file.size))
        header = stream.read(_ND2_CHUNK_HEADER.size + len(name))
        if header[_ND2_CHUNK_HEADER.size :] != name:
            raise ChunkError(f"frame {number} is damaged: it is not where the file says")
        name_bytes, size = _ND2_CHUNK_HEADER.unpack_from(header)
        offset = start + _ND2_CHUNK_HEADER.size + name_bytes + _ND2_TIME_STAMP_BYTES
        # The name is padded with zeros to a page, and a wrong length would make pixels of those.
        # Any other length must be borne out by the next chunk's start.
        if offset - start not in (_ND2_PAGE_BYTES, -start % _ND2_PAGE_BYTES):
            stream.seek(min(offset - _ND2_TIME_STAMP_BYTES + size, file.size))
            if name_bytes >= _ND2_PAGE_BYTES or stream.read(len(_ND2_MAGIC)) != _ND2_MAGIC:
                raise ChunkError(f"frame {number} is damaged: its header has a wrong length")
    return offset, min(size - _ND2_TIME_STAMP_BYTES, file.size)


def _nd2_calibration(channels: list[Any], loops: list[Any]) -> dict[str, Axis]:
    calibration = {}
    for volume in (each.volume for each in channels[:1]):
        for axis, letter in enumerate("xyz"):
            if volume.axesCalibrated[axis] and volume.axesInterpretation[axis] == "distance":
                calibration[letter] = Axis(volume.axesCalibration[axis], 0, "um")
    for loop in (each for each in loops if _ND2_LOOPS.get(each.type) == "t"):
        # The period that was asked for is often not kept. This one was measured.
        first, *others = getattr(loop.parameters, "periods", None) or [loop.parameters]
        step = first.periodDiff
        if not others and step.avg and (step.max or 0) - (step.min or 0) <= _MAX_JITTER * step.avg:
            calibration["t"] = Axis(step.avg / 1000, 0, "s")
    return calibration


# Leica LIF

_LIF_DESCRIPTION = "Data/Image/ImageDescription"
_LIF_DIMENSIONS = {"1": "x", "2": "y", "3": "z", "4": "t", "5": "wavelength", "10": "tile"}
_LIF_UNITS = {"m": (1e6, "um"), "s": (1, "s")}


class _LifLayout(NamedTuple):
    """A series, and where in its block its voxels lie. Strides and offsets are in bytes."""

    series: Series
    strides: dict[str, int]
    starts: list[int]
    """The offset of each channel, or of red, green and blue."""
    calibration: dict[str, Axis]
    channels: list[Channel]


def open_lif(path: Path, inner: str) -> StoredSource:
    import liffile

    file = DataFile(path)
    try:
        with liffile.LifFile(path) as library:
            # It cannot decode the photon counts of FLIM.
            images = [each for each in library.images if not each.is_flim]
    except (liffile.LifFileError, ParseError, ValueError) as error:
        raise SourceError(f"it is cut short or damaged: {error}") from error
    layouts = list(map(_lif_layout, images))
    image = choose_image(path, inner, [each.series for each in layouts])
    series, strides, starts, calibration, channels = layouts[image.series_number]
    try:
        block = images[image.series_number].memory_block
    except KeyError:
        raise SourceError("it is cut short or damaged: the image's voxels are not in it") from None
    if sum(_lif_block_name(each) == block.id for each in images) > 1:
        raise SourceError("it is damaged: two of its images name the same block of voxels")
    check_length(file, block.offset + block.size)
    last = max(starts) + sum((series.sizes[name] - 1) * step for name, step in strides.items())
    itemsize = series.dtype.itemsize
    if last + itemsize > block.size or min(*starts, *strides.values()) < 0:
        raise SourceError("it is damaged: the image is larger than its block of voxels")
    *outer, across, along = strides
    raw = RawPlane(file, series.dtype, strides[across], strides[along] // itemsize)

    def read(position: Position, rows: slice, columns: slice, empty: Allocator) -> NDArray[Any]:
        offset = block.offset + sum(position[name] * strides[name] for name in outer)
        if series.colours > 1:
            return raw.read(offset, rows, columns, empty)[..., [at // itemsize for at in starts]]
        start = starts[position["c"] if len(starts) > 1 else 0]
        sample = start % strides[along] if raw.samples > 1 else 0
        return raw.read(offset + start - sample, rows, columns, empty)[..., sample // itemsize]

    return image.as_source("Leica LIF", [Planes(image, read)], calibration, channels)


def _lif_layout(image: Any) -> _LifLayout:
    """Work from the strides, as the library's shape hides padding and the order of colours."""
    channels = image.xml_element.findall(f"{_LIF_DESCRIPTION}/Channels/ChannelDescription")
    channels.sort(key=_stride)
    dimensions = image.xml_element.findall(f"{_LIF_DESCRIPTION}/Dimensions/DimensionDescription")
    names = _LIF_DIMENSIONS | ({"5": "c"} if len(channels) == 1 else {})
    found: dict[str, tuple[int, int]] = {}
    calibration = {}
    for each in sorted(dimensions, key=_stride, reverse=True):
        name = names.get(each.attrib["DimID"], f"dimension{each.attrib['DimID']}")
        if (size := int(each.attrib["NumberOfElements"])) == 1 and name != "x":
            continue
        found[name + "'" * (name in found)] = size, _stride(each)
        if size > 1 and name != "c" and (known := _LIF_UNITS.get(each.get("Unit", ""))):
            # The length is from the first voxel to the last.
            step = number(each.get("Length"), 0) * known[0] / (size - 1)
            calibration[name] = Axis(step, 0, known[1])
    order = list(found)
    if len(order) < 2 or order[-2] not in ("t", "z", "y"):
        order.insert(-1, "y")
        found.setdefault("y", (1, max(size * step for size, step in found.values())))
    starts = list(map(_stride, channels))
    tags = [each.get("ChannelTag", "") for each in channels]
    is_rgb = sorted(tags) == ["1", "2", "3"] and starts[-1] < found[order[-1]][1]
    sizes = {name: found[name][0] for name in order}
    if is_rgb:
        starts = [starts[tags.index(tag)] for tag in "123"]
    elif len(starts) > 1:
        slower = [name for name in order[:-2] if found[name][1] > starts[1] - starts[0]]
        sizes = dict.fromkeys(slower, 0) | {"c": len(starts)} | sizes
    series = Series(image.path, sizes, image.dtype, 3 if is_rgb else 1)
    strides = {name: found[name][1] for name in order}
    return _LifLayout(series, strides, starts, calibration, list(map(_lif_channel, channels)))


def _lif_block_name(image: Any) -> str | None:
    memory = image.xml_element.find("Memory")
    return None if memory is None else str(memory.get("MemoryBlockID"))


def _stride(element: Element) -> int:
    return int(element.attrib["BytesInc"])


def _lif_channel(element: Element) -> Channel:
    dye = element.findtext("ChannelProperty[Key='DyeName']/Value", "")
    colour = metadata.COLOURS.get(element.get("LUTName", "").lower())
    return channel(dye.removeprefix("Leica/"), colour)


# Zeiss CZI, whose library composes the tiles of a mosaic

_CZI_PIXELS = {
    "Gray8": ("u1", 1),
    "Gray16": ("u2", 1),
    "Gray32Float": ("f4", 1),
    "Bgr24": ("u1", 3),
    "Bgr48": ("u2", 3),
}
_CZI_NAMES = {"V": "view", "I": "illumination", "R": "rotation", "H": "phase", "B": "block"}
_CZI_NAMES |= {"T": "t", "C": "c", "Z": "z"}
_CZI_DIMENSIONS = "Metadata/Information/Image/Dimensions"
# A pyramid's tile that is thinner than this is rounded too much to show its level.
_CZI_MIN_SIDE = 64
_CZI_MAX_CHECKED_SCENES = 8
_CziPlane: TypeAlias = tuple[tuple[str, int], ...]


def open_czi(path: Path, inner: str) -> StoredSource:
    reader = _CziReader(path)
    scenes: dict[tuple[int | None, str], _CziScene] = defaultdict(_CziScene)

    def note(number: int, tile: Any) -> bool:
        coordinates = tile.coordinate.to_dict()
        scenes[coordinates.pop("S", None), tile.pixelType.name].add(number, coordinates, tile)
        return True

    try:
        with reader.opened() as library:
            library.enumerate_subblocks(note)
            metadata.check_size(len(text := library.raw_metadata), "its metadata")
        root = ElementTree.fromstring(text)
    except (RuntimeError, ParseError) as error:
        raise SourceError(f"it is cut short or damaged: {error}") from error
    directory = Directory(reader.file)
    # A tile whose scene or type of pixel is damaged makes a scene of its own.
    smallest = sorted(scenes.values(), key=lambda each: each.count)[:_CZI_MAX_CHECKED_SCENES]
    directory.check_some(number for each in smallest for number in each.outermost())
    keys = sorted((key for key in scenes if scenes[key].boxes), key=lambda key: key[0] or 0)
    if scenes and not keys:
        raise SourceError("none of its tiles is stored at the image's scale, as in PALM")
    image = choose_image(path, inner, [_czi_series(root, *key, scenes[key]) for key in keys])
    index, _ = key = keys[image.series_number]
    if scenes[key] not in smallest:
        directory.check_some(scenes[key].outermost())
    factors = sorted(scenes[key].factors)
    blank = math.prod(map(len, scenes[key].indices().values())) - len(scenes[key].planes)
    return image.as_source(
        "Zeiss CZI",
        [_CziLevel(reader, directory, image, index, scenes[key], factor) for factor in factors],
        _czi_calibration(root),
        [_czi_channel(root, each) for each in scenes[key].indices().get("C", [0])],
        [f"{blank:,} of its planes were not recorded, and are 0."] * (blank > 0),
        factors,
    )


class _CziReader:
    """A file whose overlapping reads share one opening, as that goes through all its tiles."""

    def __init__(self, path: Path) -> None:
        self.file = DataFile(path)
        self._lock = threading.Lock()
        self._users = 0
        self._library: Any = None

    @contextmanager
    def opened(self) -> Iterator[Any]:
        from pylibCZIrw.czi import CziReader

        with self._lock:
            if not self._users:
                self._library = CziReader(str(self.file.path))
                # Its own copies every bitmap, only to look at its shape.
                self._library._get_array_from_bitmap = np.asarray  # noqa: SLF001
            self._users += 1
        try:
            yield self._library
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._library.close()
                    self._library = None


class _CziScene:
    """The tiles of one scene that have one type of pixel."""

    def __init__(self) -> None:
        self.count = 0
        self.planes: dict[_CziPlane, int] = {}
        """The number of a tile in each plane."""
        self.boxes: dict[tuple[int, int, int, int], int] = {}
        """The number of a tile at each top, left, bottom and right, at the image's scale."""
        self.factors = {1: 0}
        """The number of a tile at each factor. The file's first stands for factor 1."""
        self.edges: dict[tuple[int, _CziPlane], typed_array[int]] = {}
        """The four edges of every tile, by factor and plane."""
        self.is_compressed = False

    def add(self, number: int, coordinates: dict[str, int], tile: Any) -> None:
        self.count += 1
        self.is_compressed |= tile.compressionModeRaw != 0
        plane = tuple(sorted(coordinates.items()))
        box = tile.logicalRect
        top = box.y
        left = box.x
        height = box.h
        width = box.w
        edges = (top, left, top + height, left + width)
        stored = tile.physicalSize
        if width == stored.w and height == stored.h:
            factor = 1
            self.planes[plane] = number
            self.boxes[edges] = number
        elif (side := max(stored.w, stored.h)) >= _CZI_MIN_SIDE and (
            factor := _nearest_factor(max(width, height) / side)
        ) > 1:
            self.factors[factor] = number
        else:
            return
        self.edges.setdefault((factor, plane), typed_array("q")).extend(edges)

    def outermost(self) -> set[int]:
        """Return the numbers of a few tiles that give the scene its shape and its levels."""
        numbers = set(self.factors.values())
        along = defaultdict(list)
        for plane, tile in self.planes.items():
            for key, index in plane:
                along[key].append((index, tile))
        for box, tile in self.boxes.items():
            for key, index in zip("yxyx", box, strict=True):
                along[key].append((index, tile))
        return numbers | {end(each)[1] for each in along.values() for end in (min, max)}

    def indices(self) -> dict[str, list[int]]:
        """Return the indices along each of the library's dimensions. They may start past 0."""
        found = defaultdict(set)
        for key, index in {pair for plane in self.planes for pair in plane}:
            found[key].add(index)
        return {
            key: sorted(found[key]) if key not in "TZ" else _without_gaps(found[key])
            for key in _CZI_NAMES
            if key in found
        }

    def bounds(self) -> tuple[int, int, int, int]:
        """Return the top, left, height and width of the box around its tiles."""
        top = min(box[0] for box in self.boxes)
        left = min(box[1] for box in self.boxes)
        bottom = max(box[2] for box in self.boxes)
        right = max(box[3] for box in self.boxes)
        return top, left, bottom - top, right - left


class _CziLevel(Planes):
    """A scene at one `factor` of its pyramid."""

    def __init__(
        self,
        reader: _CziReader,
        directory: Directory,
        image: ChosenImage,
        index: int | None,
        scene: _CziScene,
        factor: int,
    ) -> None:
        self._reader = reader
        self._directory = directory
        self._edges = scene.edges
        self._scene = index
        self._indices = scene.indices()
        self._factor = factor
        self._top, self._left, height, width = scene.bounds()
        sizes = {"y": max(height // factor, 1), "x": max(width // factor, 1)}
        series = image.series._replace(sizes=image.series.sizes | sizes)
        tile = max((bottom - top, right - left) for top, left, bottom, right in scene.boxes)
        super().__init__(image._replace(series=series), self._plane, tile)
        if not scene.is_compressed:
            self.pace = UNCOMPRESSED_PACE

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        read = super().read
        try:
            with self._reader.file.open(), self._reader.opened():
                if self._factor == 1:
                    return read(regions, empty)
                # How the library rounds a tile's place depends on the box, so the boxes are fixed.
                return self.gather(regions, lambda i: read([self.region_of(i)])[0], empty)
        except RuntimeError as error:
            raise ChunkError(f"it is cut short, damaged or not supported: {error}") from error

    def _plane(self, position: Position, rows: slice, columns: slice, _: Allocator) -> NDArray[Any]:
        factor = self._factor
        top = self._top + factor * rows.start
        left = self._left + factor * columns.start
        height, width = (factor * (axis.stop - axis.start) for axis in (rows, columns))
        plane = {key: each[position[_CZI_NAMES[key]]] for key, each in self._indices.items()}
        if not self._directory.is_sound:
            edges = self._edges.get((factor, tuple(sorted(plane.items()))), ())
            if has_gap(edges, top, left, top + height, left + width):
                self._directory.check_all()
        with self._reader.opened() as library:
            pixels: NDArray[Any] = library.read(
                (left, top, width, height),
                plane,
                self._scene,
                # It rounds the size down, in single precision.
                min((1 + 1e-6) / factor, 1),
            )
        pixels = pixels[:: rows.step, :: columns.step]
        return pixels[..., 0] if pixels.shape[-1] == 1 else pixels[..., ::-1]


@functools.lru_cache
def _nearest_factor(ratio: float) -> int:
    """Round to a power of 2 or 3, as each level is a half or a third of the last."""
    factors: list[int] = [base**n for base in (2, 3) for n in range(16)]
    return min(factors, key=lambda factor: abs(factor - ratio))


def _without_gaps(indices: set[int]) -> list[int]:
    if max(indices) - min(indices) > 2**24:
        raise SourceError("it is damaged: its planes' numbers are out of range")
    return list(range(min(indices), max(indices) + 1))


def _czi_series(root: Element, index: int | None, pixel: str, scene: _CziScene) -> Series:
    if pixel not in _CZI_PIXELS:
        raise SourceError(f"its pixels are {pixel}, which is not supported")
    dtype, colours = _CZI_PIXELS[pixel]
    sizes = {_CZI_NAMES[key]: len(each) for key, each in scene.indices().items()}
    sizes["y"], sizes["x"] = scene.bounds()[2:]
    named = root.find(f"{_CZI_DIMENSIONS}/S/Scenes/Scene[@Index='{index}']")
    return Series("" if named is None else named.get("Name", ""), sizes, np.dtype(dtype), colours)


def _czi_calibration(root: Element) -> dict[str, Axis]:
    # Lengths are in metres, whatever unit they are shown in.
    calibration = {
        each.get("Id", "").lower(): Axis(number(each.findtext("Value"), 0) * 1e6, 0, "um")
        for each in root.iterfind("Metadata/Scaling/Items/Distance")
        if each.get("Id") in ("X", "Y", "Z")
    }
    seconds = number(root.findtext(f"{_CZI_DIMENSIONS}/T/Positions/Interval/Increment"), 0)
    return calibration | {"t": Axis(seconds, 0, "s")}


def _czi_channel(root: Element, index: int) -> Channel:
    places = ("Metadata/DisplaySetting", _CZI_DIMENSIONS)
    found = [e for at in places for e in root.findall(f"{at}/Channels/Channel")[index : index + 1]]
    name = next(filter(None, (each.get("Name") for each in reversed(found))), None)
    colour = next(filter(None, (each.findtext("Color") for each in found)), "")
    # It is #AARRGGBB.
    return channel(name, colour[-6:])


# bioio


def open_with_bioio(path: Path, inner: str) -> StoredSource | None:
    """Open a file with an installed bioio reader, or return None if none takes it."""
    from bioio import BioImage
    from bioio_base.exceptions import UnsupportedFileFormatError

    file = DataFile(path)
    try:
        library = BioImage(path)
    except UnsupportedFileFormatError:
        return None
    every = []
    for index, name in enumerate(library.scenes):
        library.set_scene(index)
        sizes = {letter.lower(): size for letter, size in library.dims.items()}
        colours = sizes.pop("s", 1)
        every.append(Series(name, sizes, library.dtype, colours))
    image = choose_image(path, inner, every)
    library.set_scene(image.series_number)
    lengths = zip("zyx", library.physical_pixel_sizes, strict=True)
    calibration = {letter: Axis(number(size, 0), 0, "um") for letter, size in lengths}
    if interval := library.time_interval:
        calibration["t"] = Axis(interval.total_seconds(), 0, "s")
    # It makes up a name for a channel that has none.
    names = [None if name.startswith("Channel:") else name for name in library.channel_names]
    levels = []
    for level in library.resolution_levels:
        library.set_resolution_level(level)
        levels.append(image.pick(_DaskVoxels(file, library.dask_data)))
    format_name = type(library.reader).__module__.partition(".")[0].replace("_", "-")
    return image.as_source(format_name, levels, calibration, list(map(channel, names)))


class _DaskVoxels(Voxels):
    """A dask array that reads a file."""

    def __init__(self, file: DataFile, array: Any) -> None:
        self._file = file
        self._array = array
        self.shape = array.shape
        self.chunks = array.chunksize
        self.dtype = array.dtype.newbyteorder("=")

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        from dask.base import compute

        self._file.check()
        parts = compute(*(self._array[each] for each in regions), scheduler="synchronous")
        return [np.array(part, self.dtype, order="C") for part in parts]
