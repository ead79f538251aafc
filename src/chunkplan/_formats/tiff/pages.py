"""Open a TIFF file without parsing every page of a long one, and read its pages as `Voxels`."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import json
import math
import struct
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import tifffile
from numpy.typing import NDArray

from chunkplan._errors import ChunkError, SourceError, describe
from chunkplan._formats import metadata
from chunkplan._formats.place import OnDisk
from chunkplan._formats.raw import BAND_BYTES, DataFile, RawVoxels
from chunkplan._formats.voxels import Converted, Flipped, Picked, Region, Stack, Voxels
from chunkplan._graph.source import Allocator
from chunkplan._grid import Index, Shape

# tifffile's codes, each with the letters that it may take. The rest tell images apart.
_LETTERS = {"X": "x", "Y": "y", "Z": "z", "T": "t", "C": "c", "S": "c"}
_LESSER_LETTERS = {"E": "ct", "H": "tc", "I": "zct", "Q": "zct"}
_JPEG = (7, 34892, 33007)
_END_OF_JPEG = b"\xff\xd9"
_UNCOMPRESSED = 1
_DIFFERENCES = 2
# Strips can be one row high, so several make a chunk.
_STRIPS_BYTES = BAND_BYTES // 4
# The stored axes that run backwards. From 5 on, rows and columns then change places.
_BACKWARDS = {2: "x", 3: "yx", 4: "y", 5: "", 6: "y", 7: "yx", 8: "x"}
_LUMA = (0.299, 0.587, 0.114)


class Layout:
    """A `Layout` says which of a series' axes are ours, and which tell its images apart."""

    def __init__(self, series: Any) -> None:
        self.codes = series.axes.upper()
        self.shape = series.shape
        if not _ends_in_its_page(self.codes, self.shape, series.keyframe):
            count = math.prod(self.shape) // series.keyframe.size
            self.codes = "I" * (count > 1) + series.keyframe.axes
            self.shape = (count,) * (count > 1) + series.keyframe.shape
        self.letters: dict[int, str] = {}
        for choices in (_LETTERS, _LESSER_LETTERS):
            for axis, code in reversed(list(enumerate(self.codes))):
                wanted = choices.get(code, "")
                if code == "Q" and "X" in self.codes[:axis]:
                    wanted = wanted and "czt"
                if free := [each for each in wanted if each not in self.letters.values()]:
                    self.letters[axis] = free[0]
        self.samples: int | None = None
        """The axis of colour samples, if there is one of channels too. The two become one."""
        if "C" in self.codes and "S" in self.codes:
            self.samples = self.codes.index("S")
            self.letters.pop(self.samples, None)
            self.letters[self.codes.index("C")] = "c"
        self.letters = dict(sorted(self.letters.items()))
        self._apart = sorted(set(range(len(self.shape))) - {*self.letters, self.samples})

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(self.letters.values())

    @property
    def guessed(self) -> list[str]:
        """The letters of the axes that the file does not name."""
        return [letter for axis, letter in self.letters.items() if self.codes[axis] in "IQ"]

    def images(self) -> Iterator[dict[int, int]]:
        """Yield each image, as its index along the axes that are not ours."""
        for index in itertools.product(*(range(self.shape[axis]) for axis in self._apart)):
            yield dict(zip(self._apart, index, strict=True))


def _ends_in_its_page(codes: str, shape: Shape, keyframe: Any) -> bool:
    """Say whether a series' last axes are its page's, rather than reshaped or misnamed."""
    page = [side for side in keyframe.shaped if side > 1]
    sides = [side for side in shape if side > 1]
    return sides[len(sides) - len(page) :] == page and "X" in codes


def voxels_of(series: Any, held: dict[int, int], left_out: Container[int] = ()) -> Voxels:
    """Return one of `Layout.images` as voxels. Call it while the file is open.

    The planes in `left_out` were never stored, and are the fill value.
    """
    layout = Layout(series)
    whole = _whole(series, layout, left_out)
    if (samples := layout.samples) is None:
        return Picked(whole, list(layout.letters), held)
    channels = layout.codes.index("C")
    count = layout.shape[samples]
    rest = [axis for axis in layout.letters if axis != channels]

    def colour_at(index: Index) -> Voxels:
        channel, sample = divmod(index[0], count)
        return Picked(whole, rest, held | {channels: channel, samples: sample})

    merged = Stack((layout.shape[channels] * count,), colour_at((0,)), colour_at)
    return Picked(merged, [[channels, *rest].index(axis) for axis in layout.letters])


def _whole(series: Any, layout: Layout, left_out: Container[int]) -> Voxels:
    keyframe = series.keyframe
    shape = layout.shape
    depth = next(n for n in range(len(shape) + 1) if math.prod(shape[n:]) == keyframe.size)
    own = iter(axis for axis, side in enumerate(keyframe.shaped) if side > 1)
    axes = [next(own) if side > 1 else None for side in shape[depth:]]
    page_at = _pages(series)

    def part_at(index: Index) -> Voxels | None:
        number = int(np.ravel_multi_index(index, shape[:depth])) if index else 0
        return None if number in left_out else Picked(page_at(number), axes)

    first = Picked(_page_voxels(_file_of(keyframe), keyframe, 0), axes)
    return Stack(shape[:depth], first, part_at)


def _pages(series: Any) -> Callable[[int], Voxels]:
    """Return a function from a plane's number to its voxels."""
    keyframe = series.keyframe
    _check_decodable(keyframe)
    if start := series.dataoffset:
        file = _file_of(keyframe)
        return lambda number: _page_voxels(file, keyframe, number, start + number * keyframe.nbytes)
    if isinstance(series, LazySeries):
        file = _file_of(keyframe)

        def parsed_at(number: int) -> Voxels:
            file.check()
            return _page_voxels(file, series.page_at(number), number)

        return parsed_at
    pages: list[Any] = []
    # The planes that a file cut short still has can be read.
    with contextlib.suppress(IndexError):
        pages.extend(series)
    present = [page for page in pages if page is not None]
    files = {each: _file_of(page) for each, page in {page.parent: page for page in present}.items()}
    for other in {id(page.keyframe): page.keyframe for page in present}.values():
        if (other.shaped, other.dtype) != (keyframe.shaped, keyframe.dtype):
            raise SourceError(f"{other.parent.filename} has pages of another shape or dtype")
        _check_decodable(other)

    def page_at(number: int) -> Voxels:
        if number >= len(pages) or (page := pages[number]) is None:
            raise ChunkError(
                f"plane {number} is missing from {keyframe.parent.filehandle.path}: "
                "its file is cut short, or is not there"
            )
        return _page_voxels(files[page.parent], page, number)

    return page_at


def _file_of(page: Any) -> DataFile:
    return DataFile(Path(page.parent.filehandle.path))


def _check_decodable(keyframe: Any) -> None:
    """Refuse pages that cannot be decoded, and load the tags needed while the file is open."""
    if not keyframe.dataoffsets:
        raise SourceError("it is cut short or corrupt: a page does not say where its pixels are")
    if keyframe.dtype is None:
        raise SourceError(f"its {keyframe.bitspersample}-bit samples are not supported")
    try:
        tifffile.TIFF.DECOMPRESSORS[keyframe.compression]
    except KeyError as error:
        raise SourceError(f"its compression is not supported: {error.args[0]}") from None
    if _needs_rgb(keyframe):
        if keyframe.is_subsampled or keyframe.dtype != np.uint8:
            raise SourceError("YCbCr that is subsampled or not 8-bit is supported only in JPEG")
        # tifffile loads a long tag's value when it is first asked for.
        keyframe.tags.valueof("YCbCrCoefficients")
        keyframe.tags.valueof("ReferenceBlackWhite")
    keyframe.init_decode()


def _page_voxels(file: DataFile, page: Any, number: int, offset: int | None = None) -> Voxels:
    """Return a page with tifffile's axes: separate samples, depth, y, x, interleaved samples.

    `offset` places a plane that is laid out like `page`, but has no page of its own.
    """
    keyframe = page.keyframe
    what = f"page {number} of {file.path}"
    starts = page.dataoffsets
    counts = page.databytecounts
    if offset is None and keyframe.is_final and starts and starts[0]:
        is_whole = len(starts) == 1 or starts[-1] + counts[-1] == starts[0] + keyframe.nbytes
        offset = starts[0] if is_whole else None
    if offset is None:
        return _coloured(_Segments(file, page, what), keyframe)
    stored = keyframe.dtype.newbyteorder(keyframe.parent.byteorder)
    raw = RawVoxels(file, offset, keyframe.shaped, stored, what, interleaved=True)
    return _coloured(raw, keyframe)


class _Segments(Voxels):
    """A page in tiles or strips, each decoded on its own."""

    def __init__(self, file: DataFile, page: Any, what: str) -> None:
        keyframe = self._keyframe = page.keyframe
        self._file = file
        self._page = page
        self._what = what
        self.shape = keyframe.shaped
        self.dtype = keyframe.dtype
        self.fill = keyframe.nodata
        *_, rows, columns, samples = self.shape
        if keyframe.is_tiled:
            tile = keyframe.tiledepth, keyframe.tilelength, keyframe.tilewidth
            self._segment = (1, *tile, samples)
            self.chunks = self._segment
        else:
            height = min(keyframe.rowsperstrip, rows)
            count = max(_STRIPS_BYTES // (height * columns * samples * self.dtype.itemsize), 1)
            self._segment = (1, 1, height, columns, samples)
            self.chunks = (1, 1, min(count * height, rows), columns, samples)
        self._counts = [-(-n // side) for n, side in zip(self.shape, self._segment, strict=True)]

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        with self._file.open() as file:
            return self.gather(regions, partial(self._fetch, file), empty, self._segment)

    def _fetch(self, file: FileIO, index: Index) -> NDArray[Any] | None:
        page = self._page
        keyframe = self._keyframe
        number = 0
        for i, count in zip(index, self._counts, strict=True):
            number = number * count + i
        what = f"{'tile' if keyframe.is_tiled else 'strip'} {number} of {self._what}"
        if number >= min(len(page.dataoffsets), len(page.databytecounts)):
            raise ChunkError(f"{what} is not in the page's list")
        offset = page.dataoffsets[number]
        size = page.databytecounts[number]
        # Some writers give an absent tile the offset of the next.
        if not size and (keyframe.is_tiled or not offset):
            return None
        if not (offset and size):
            raise ChunkError(f"{what} is corrupt: it has no bytes")
        if offset + size > self._file.size:
            raise ChunkError(f"{what} is cut short: the file ends before it does")
        file.seek(offset)
        data = file.read(size)
        try:
            tables = {"jpegtables": page.jpegtables, "jpegheader": keyframe.jpegheader}
            segment: NDArray[Any] = keyframe.decode(data, number, **tables)[0][np.newaxis]
            is_whole = self._is_whole(data, segment, index)
        except Exception as error:  # Each codec has errors of its own.
            raise ChunkError(f"{what} is corrupt: {describe(error)}") from error
        if not is_whole:
            raise ChunkError(f"{what} is corrupt: it holds too few pixels")
        return segment

    def _is_whole(self, data: bytes, segment: NDArray[Any], index: Index) -> bool:
        """Say whether a segment has all its pixels. libjpeg and newer tifffile pad it."""
        keyframe = self._keyframe
        if keyframe.compression in _JPEG:
            return keyframe.jpegheader is not None or data.rfind(_END_OF_JPEG) >= 0
        is_bytes = keyframe.compression not in tifffile.TIFF.IMAGE_COMPRESSIONS
        is_packed = keyframe.bitspersample != 8 * self.dtype.itemsize or keyframe.fillorder != 1
        if not is_bytes or is_packed:
            return True
        # Padding shows as the fill value, or through a predictor as a repeated one.
        *before, last = segment[0, -1, -1, -2:, -1]
        padding = (self.fill, *before * (keyframe.predictor - 1))
        if keyframe.predictor <= _DIFFERENCES and last not in padding:
            return True
        if keyframe.compression != _UNCOMPRESSED:
            full = math.prod(self._segment) * self.dtype.itemsize
            data = tifffile.TIFF.DECOMPRESSORS[keyframe.compression](data, out=full)
        rows = min(segment.shape[2], self.shape[2] - index[2] * self._segment[2])
        return bool(memoryview(data).nbytes >= segment.nbytes // segment.shape[2] * rows)


# From stored pixels to the picture that their tags describe


def is_transposed(keyframe: Any) -> bool:
    return keyframe.tags.valueof("Orientation") in (5, 6, 7, 8)


def upright(voxels: Voxels, axes: Sequence[str], keyframe: Any) -> Voxels:
    """Apply a page's `Orientation`."""
    if backwards := _BACKWARDS.get(keyframe.tags.valueof("Orientation")):
        voxels = Flipped(voxels, [axes.index(letter) for letter in backwards if letter in axes])
    if is_transposed(keyframe) and {"y", "x"} <= set(axes):
        voxels = Picked(voxels, [axes.index({"y": "x", "x": "y"}.get(k, k)) for k in axes])
    return voxels


def _coloured(page: Voxels, keyframe: Any) -> Voxels:
    """Turn YCbCr into RGB, and invert a 1-bit page whose 0 is white."""
    if _needs_rgb(keyframe):
        return _Rgb(page, keyframe)
    # tifffile marks every boolean array so, and means it as it is stored.
    is_array = keyframe.parent.is_shaped or keyframe.parent.is_ome
    is_inverted = keyframe.photometric == tifffile.PHOTOMETRIC.MINISWHITE and not is_array
    return Converted(page, np.invert, page.dtype) if is_inverted and page.dtype == bool else page


def _needs_rgb(keyframe: Any) -> bool:
    if keyframe.photometric != tifffile.PHOTOMETRIC.YCBCR or keyframe.samplesperpixel != 3:
        return False
    # A codec for pictures gives RGB itself, if it has all three samples.
    is_picture = keyframe.compression in tifffile.TIFF.IMAGE_COMPRESSIONS
    return not (is_picture and keyframe.shaped[0] == 1)


class _Rgb(Voxels):
    """A YCbCr page as RGB, by section 21 of TIFF 6.0."""

    def __init__(self, inner: Voxels, keyframe: Any) -> None:
        self.copy_layout(inner)
        self._inner = inner
        self._axis = 0 if inner.shape[0] == 3 else 4
        self._luma = _fractions(keyframe, "YCbCrCoefficients", _LUMA)
        ends = _fractions(keyframe, "ReferenceBlackWhite", (0, 255, 128, 255, 128, 255))
        self._black = ends[::2]
        self._gain = np.divide((255, 127, 127), ends[1::2] - ends[::2])

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        axis = self._axis
        whole = [(*region[:axis], slice(0, 3), *region[axis + 1 :]) for region in regions]
        return [
            np.ascontiguousarray(np.moveaxis(self._converted(array)[..., region[axis]], -1, axis))
            for array, region in zip(self._inner.read(whole), regions, strict=True)
        ]

    def _converted(self, array: NDArray[Any]) -> NDArray[Any]:
        scaled = (np.moveaxis(array, self._axis, -1) - self._black) * self._gain
        luma, blueness, redness = np.moveaxis(scaled, -1, 0)
        of_red, of_green, of_blue = self._luma
        red = luma + redness * (2 - 2 * of_red)
        blue = luma + blueness * (2 - 2 * of_blue)
        green = (luma - of_red * red - of_blue * blue) / of_green
        return np.stack([red, green, blue], -1).round().clip(0, 255).astype(np.uint8)


def _fractions(keyframe: Any, tag: str, default: Sequence[float]) -> NDArray[Any]:
    pairs = keyframe.tags.valueof(tag)
    return np.array(default) if pairs is None else np.divide(pairs[::2], pairs[1::2])


# Past this, ScanImage's own offsets overflow.
_MAX_CLASSIC_BYTES = 2**31
_DESCRIPTION_TAG = 270
_MIN_PAGES = 16
_MIN_EVEN_STEPS = 12
_MAX_TAGS = 4096
_MAX_PAGES_CACHED = 256
# tifffile orders these makers' pages by rules of their own.
_OWN_ORDER = "lsm micromanager imagej fluoview stk sis svs scn qpi ndpi bif avs eer philips nih"


@contextmanager
def open_tiff(path: Path, *, alone: bool = False) -> Iterator[tuple[Any, Element | None]]:
    """Yield the `TiffFile` and its OME-XML, which may be in a companion file.

    If `alone`, other files that the OME-XML names are left out.
    """
    try:
        with _open_tiff(path, alone) as found:
            yield found
    except (struct.error, tifffile.TiffFileError) as error:
        raise SourceError(f"it is cut short or corrupt: {error}") from error


@contextmanager
def _open_tiff(path: Path, alone: bool) -> Iterator[tuple[Any, Element | None]]:
    # Gel scanners' series would have values other than their pages'.
    options: dict[str, Any] = {"is_mdgel": False, "is_scanimage": False}
    with tifffile.TiffFile(path, **options) as tif:
        if not tif.pages:
            raise SourceError("it has no pages, or is cut short")
        _check_description(tif)
        metadata.check_size(len(tif.pages.first.description), "its description")
        ome = _ome_xml(tif.ome_metadata) if tif.is_ome else None
        link = None if ome is None else ome.find("BinaryOnly")
        if link is not None and (text := _companion(path.parent / link.get("MetadataFile", ""))):
            ome = _ome_xml(text)
            options["omexml"] = text
        if tif.is_metaseries:
            # It has one of STK's tags, by which tifffile would find only its first page.
            tif.is_stk = False
        is_huge = not tif.is_bigtiff and tif.filehandle.size >= _MAX_CLASSIC_BYTES
        if ome is not None and ((alone and _spans_files(ome)) or _confuses_files(ome)):
            options = {"is_ome": False, "is_mmstack": False, "is_imagej": False}
        elif is_huge and tif.pages.first.is_scanimage:
            # tifffile reckons where the pages are.
            options["is_scanimage"] = True
        elif "omexml" not in options and (series := _lazy_series(tif, ome)) is not None:
            tif.series = [series]
            yield tif, ome
            return
        elif tif.is_shaped and _is_appended(tif.series):
            options["is_shaped"] = False
        elif "omexml" not in options:
            yield tif, ome
            return
    with tifffile.TiffFile(path, **options) as tif:
        yield tif, ome


def _check_description(tif: Any) -> None:
    """Refuse a file whose OME-XML is cut, as tifffile would go on without its axes and sizes."""
    handle = tif.filehandle
    tiff = tif.tiff
    handle.seek(tif.pages.first.offset)
    (count,) = struct.unpack(tiff.tagnoformat, handle.read(tiff.tagnosize))
    tags = struct.iter_unpack(tiff.tagheaderformat, handle.read(count * tiff.tagsize))
    for code, _, size, value in tags:
        (offset,) = struct.unpack(tiff.offsetformat, value)
        if code == _DESCRIPTION_TAG and size > len(value) and offset + size > handle.size:
            raise SourceError("it is cut short: the file ends before its description does")


def _ome_xml(text: str) -> Element | None:
    try:
        return metadata.parse_xml(text, "its OME-XML")
    except metadata.Malformed:
        # tifffile then goes by the pages.
        return None


def _companion(path: Path) -> str | None:
    if path.is_file() and path.suffix.lower().startswith((".tif", ".tf", ".btf")):
        with tifffile.TiffFile(path) as tif:
            text: str | None = tif.ome_metadata
            return text
    content = OnDisk(path).metadata()
    return None if content is None else content.decode("utf-8-sig")


def _spans_files(ome: Element) -> bool:
    return len({each.text for each in ome.iter("UUID")}) > 1


def _confuses_files(ome: Element) -> bool:
    """Say whether several files share a UUID, by which tifffile would take them for one."""
    names = {each.get("FileName") for each in ome.iter("UUID")} - {None}
    return len(names) > 1 and not _spans_files(ome)


def _is_appended(series: Sequence[Any]) -> bool:
    """Say whether the series are planes written one at a time, and so a stack."""
    kinds = {(each.shape, each.keyframe.shape, each.dtype, each.name) for each in series}
    return len(series) > len(kinds) == 1 and series[0].shape == series[0].keyframe.shape


def files_with(path: Path) -> set[Path]:
    """Return a file and any others that hold one image with it."""
    with open_tiff(path) as (tif, ome):
        paths = {path}
        if ome is not None and _spans_files(ome):
            paths |= {path.parent / each.get("FileName", path.name) for each in ome.iter("UUID")}
        elif tif.is_mmstack or tif.is_ndtiff:
            pages = (page for each in tif.series for page in each if page is not None)
            paths |= {Path(page.parent.filehandle.path) for page in pages}
        return {each.resolve() for each in paths if each.is_file()}


def files_named_by(path: Path) -> set[Path]:
    """Return the files that `files_with` does, and the one that holds their OME-XML."""
    with tifffile.TiffFile(path) as tif:
        ome = _ome_xml(tif.ome_metadata) if tif.is_ome else None
    links = () if ome is None else ome.iterfind("BinaryOnly")
    companions = (path.parent / link.get("MetadataFile", "") for link in links)
    return files_with(path) | set(filter(Path.is_file, companions))


def first_file_of(companion: Path) -> Path:
    """Return a TIFF file that an OME-XML companion file names."""
    root = metadata.parse_xml(OnDisk(companion).metadata() or b"", companion)
    for name in filter(None, (each.get("FileName") for each in root.iter("UUID"))):
        if (companion.parent / name).is_file():
            return companion.parent / name
    raise SourceError("none of the TIFF files that it names is there")


class LazySeries(tifffile.TiffPageSeries):  # type: ignore[misc]
    """A series whose pages are parsed when they are first read."""

    def __init__(
        self, keyframe: Any, offsets: list[int], shape: Shape, axes: str, kind: str, level: int = 0
    ) -> None:
        super().__init__([keyframe], shape, axes=axes, kind=kind, squeeze=kind != "shaped")
        self._offsets = offsets
        """The offsets of the pages that have been found so far."""
        self._level = level
        self.page_at = functools.lru_cache(_MAX_PAGES_CACHED)(self._page_at)
        self.dataoffset = None
        if keyframe.is_final and not level:
            start = keyframe.dataoffsets[0]
            last = self.page_at(len(offsets) - 1)
            if last.dataoffsets[0] == start + (len(offsets) - 1) * keyframe.nbytes:
                self.dataoffset = start

    def _page_at(self, number: int) -> Any:
        tif = self.keyframe.parent
        handle = tif.filehandle
        with handle.lock:
            was_closed = handle.closed
            handle.open()
            try:
                offset = self._offset_of(number)
                if self._level:
                    offset = tifffile.TiffFrame(tif, number, offset=offset).subifds[self._level - 1]
                return tifffile.TiffFrame(tif, number, offset=offset, keyframe=self.keyframe)
            except Exception as error:  # tifffile has errors of many types.
                what = f"page {number} of {handle.path}"
                raise ChunkError(f"{what} is corrupt: {describe(error)}") from error
            finally:
                if was_closed:
                    handle.close()

    def _offset_of(self, number: int) -> int:
        tif = self.keyframe.parent
        offsets = self._offsets
        if number + 1 < len(offsets) and _next_offset(tif, offsets[number]) != offsets[number + 1]:
            # It was skipped, and the pages are not evenly spaced after all.
            del offsets[1:]
        while len(offsets) <= number:
            following = _next_offset(tif, offsets[-1])
            if not following or _next_offset(tif, following) is None:
                raise ChunkError(f"the file is cut short after {len(offsets):,} pages")
            offsets.append(following)
        return offsets[number]


def _lazy_series(tif: Any, ome: Element | None) -> LazySeries | None:
    """Return a lazy series if the file is one image with many pages in order, or else None."""
    first = tif.pages.first
    if not first.size or any(getattr(tif, f"is_{maker}") for maker in _OWN_ORDER.split()):
        return None
    is_even = first.compression == tifffile.COMPRESSION.NONE
    if tif.is_ome and not tif.is_shaped:
        kind = "ome"
        if ome is None or (layout := _layout_by_ome(first, ome)) is None:
            return None
        count = math.prod(layout[0]) // first.size
        # It says how many pages it has, so those that take long to find can wait.
        offsets = _offsets(tif, may_skip=True) if is_even else [first.offset]
        if count < _MIN_PAGES or (is_even and len(offsets) != count):
            return None
    else:
        kind = "shaped"
        offsets = _offsets(tif, may_skip=is_even)
        if len(offsets) < _MIN_PAGES or first.subifds or tif.is_ome:
            return None
        if (layout := _layout_by_description(first, len(offsets))) is None:
            if not _are_alike(tif, offsets):
                return None
            kind = "uniform"
            layout = (len(offsets), *first.shape), f"I{first.axes}"
    # A lock that does nothing is the default.
    tif.filehandle.set_lock(True)
    shape, axes = layout
    series = LazySeries(first, offsets, shape, axes, kind)
    for level, offset in enumerate(first.subifds or (), 1):
        page = _page(tif, offset)
        smaller = (*shape[: -len(first.shape)], *page.shape)
        series.levels.append(LazySeries(page, offsets, smaller, axes, kind, level))
    return series


def _offsets(tif: Any, *, may_skip: bool) -> list[int]:
    """Return the offset of every page, or none if the list is broken.

    If it `may_skip`, bisection finds the last of pages that are evenly spaced.
    """
    offsets = [tif.pages.first.offset]
    step = 0
    even_steps = 0
    while following := _next_offset(tif, offsets[-1]):
        # A list that goes back may go in circles, which tifffile looks out for.
        if following <= offsets[-1] and len(offsets) > 1:
            return []
        even_steps = even_steps + 1 if following - offsets[-1] == step else 0
        step = following - offsets[-1]
        offsets.append(following)
        if may_skip and even_steps >= _MIN_EVEN_STEPS:
            offsets += _evenly_after(tif, following, step)
    return [] if following is None else offsets


def _evenly_after(tif: Any, offset: int, step: int) -> range:
    places = range(offset, tif.filehandle.size, step)
    end = bisect.bisect_left(places, True, key=lambda each: _next_offset(tif, each) != each + step)
    return places[1 : end + 1]


def _next_offset(tif: Any, offset: int) -> int | None:
    """Return the next page's offset: 0 after the last page, and None if no page is here."""
    handle = tif.filehandle
    tiff = tif.tiff
    try:
        handle.seek(offset)
        (count,) = struct.unpack(tiff.tagnoformat, handle.read(tiff.tagnosize))
        if not 0 < count <= _MAX_TAGS:
            return None
        handle.seek(offset + tiff.tagnosize + count * tiff.tagsize)
        return int(struct.unpack(tiff.offsetformat, handle.read(tiff.offsetsize))[0])
    except (struct.error, OSError, OverflowError, ValueError):
        return None


def _page(tif: Any, offset: int) -> Any:
    tif.filehandle.seek(offset)
    return tifffile.TiffPage(tif, 1)


def _are_alike(tif: Any, offsets: Sequence[int]) -> bool:
    """Say whether the pages are alike, by the ones that tifffile samples."""
    first = tif.pages.first
    pages = (_page(tif, offsets[number]) for number in (1, 7, -1))
    return all(
        (page.hash, page.shaped_description) == (first.hash, first.shaped_description)
        for page in pages
    )


def _layout_by_description(first: Any, count: int) -> tuple[Shape, str] | None:
    try:
        content = json.loads(first.shaped_description)
        shape = tuple(content["shape"])
    except (ValueError, KeyError, TypeError):
        return None
    depth = len(shape) - len(first.shape)
    axes = content.get("axes", "Q" * depth + first.axes)
    fits = shape[depth:] == first.shape and math.prod(shape[:depth]) == count
    return (shape, axes) if fits and len(axes) == len(shape) else None


def _layout_by_ome(first: Any, ome: Element) -> tuple[Shape, str] | None:
    images = ome.findall("Image/Pixels")
    files = {each.text for each in ome.iter("UUID")} | {ome.get("UUID")}
    if len(images) != 1 or len(files - {None}) > 1 or ome.find(".//Modulo") is not None:
        return None
    pixels = images[0]
    if [pixels.get(f"Size{k}") for k in "XY"] != [f"{first.imagewidth}", f"{first.imagelength}"]:
        return None
    sizes = metadata.ome_xml_plane_counts(pixels)
    reached = 0
    for page, planes in metadata.ome_xml_planes(pixels):
        if not page == planes.start == reached:
            return None
        reached = planes.stop
    if reached != math.prod(sizes.values()):
        return None
    return (*sizes.values(), *first.shape), "".join(sizes) + first.axes
