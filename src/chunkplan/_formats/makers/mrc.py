"""MRC, as electron microscopes and IMOD write it, through mrcfile."""

from __future__ import annotations

import struct
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from mrcfile import utils
from mrcfile.dtypes import HEADER_DTYPE

from chunkplan._errors import SourceError
from chunkplan._formats.makers.planes import PackedPlanes, Series, chosen, start_of
from chunkplan._formats.metadata import Axis
from chunkplan._formats.raw import DataFile
from chunkplan._formats.stored import StoredSource

_RGB_MODE = 16
_IMOD_STAMP = 1146047817
_IMOD_STAMP_OFFSET = 152


def open_file(path: Path, inner: str) -> StoredSource:
    file = DataFile(path)
    start, is_gzipped = start_of(path)
    if len(content := start[: HEADER_DTYPE.itemsize]) < HEADER_DTYPE.itemsize:
        raise SourceError("it is cut short in its header")
    # Old files have no machine stamp, and the library opens those only with a warning.
    orders = (np.frombuffer(content, HEADER_DTYPE.newbyteorder(order)) for order in "<>")
    record = min(orders, key=_implausibility)[0]
    header: Any = SimpleNamespace(**{name: record[name] for name in HEADER_DTYPE.names})
    maps = [int(header.maps), int(header.mapr), int(header.mapc)]
    letters = ["xyz"[axis - 1] for axis in maps] if sorted(maps) == [1, 2, 3] else "zyx"
    if header.nsymbt < 0 or (utils.spacegroup_is_volume_stack(header.ispg) and header.mz < 1):
        raise SourceError("its header is damaged")
    shape = utils.data_shape_from_header(header)
    sizes = dict(zip(["t", *letters][-len(shape) :], shape, strict=True))
    dtype = _dtype(header, content, record.dtype["mode"].byteorder)
    series = Series("", sizes, dtype, 3 if header.mode == _RGB_MODE else 1)
    image = chosen(path, inner, [series])
    planes = PackedPlanes(image, file, len(content) + int(header.nsymbt), is_gzipped)
    return image.as_source("MRC", [planes], _calibration(header))


def _implausibility(header: Any) -> list[int]:
    """A small number is huge in the wrong byte order."""
    return [int(header[name][0]) % 2**32 for name in ("mode", "mapc", "nx")]


def _dtype(header: Any, content: bytes, order: str) -> np.dtype[Any]:
    if header.mode == 0:
        # Bytes are signed by the standard, but were not in IMOD, which says which it wrote.
        stamp, flags = struct.unpack_from(f"{order}2i", content, _IMOD_STAMP_OFFSET)
        is_signed = flags & 1 if stamp == _IMOD_STAMP else not header.dmax > 127
        return np.dtype("i1" if is_signed else "u1")
    if header.mode == _RGB_MODE:
        return np.dtype("u1")
    try:
        dtype: np.dtype[Any] = utils.dtype_from_mode(header.mode).newbyteorder(order)
    except ValueError:
        raise SourceError(f"it is damaged, or its mode {header.mode} is not supported") from None
    return dtype


def _calibration(header: Any) -> dict[str, Axis]:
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
