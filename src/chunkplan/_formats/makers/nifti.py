"""NIfTI-1 and NIfTI-2, plain or gzipped, through nibabel."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from chunkplan._errors import SourceError
from chunkplan._formats.makers.planes import PackedPlanes, Series, chosen, start_of
from chunkplan._formats.metadata import Axis
from chunkplan._formats.raw import DataFile
from chunkplan._formats.stored import StoredSource

_NAMES = ("x", "y", "z", "t", "c", "dimension6", "dimension7")
# By the bits of xyzt_units. The others of time are frequencies and the like.
_LENGTHS = {1: "m", 2: "mm", 3: "um"}
_TIMES = {8: "s", 16: "ms", 24: "us"}


def open_file(path: Path, inner: str) -> StoredSource:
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
    sizes = dict(reversed(list(zip(_NAMES, (*header.get_data_shape(), 1), strict=False))))
    series = Series("", sizes, stored[0] if stored.names else stored, len(stored.names or "1"))
    image = chosen(path, inner, [series])
    offset = max(header.get_data_offset(), kind.single_vox_offset)
    slope, intercept = header.get_slope_inter()
    is_scaled = slope is not None and (slope, intercept) != (1, 0) and not stored.names
    planes = PackedPlanes(
        image, file, offset, is_gzipped, (slope, intercept) if is_scaled else None
    )
    calibration, notes = _calibration(header)
    return image.as_source("NIfTI", [planes], calibration, notes=notes)


def _calibration(header: Any) -> tuple[dict[str, Axis], list[str]]:
    units = int(header["xyzt_units"])
    *sizes, step = (float(str(abs(each))) for each in header["pixdim"][1:5])
    calibration = {"t": Axis(step, 0, _TIMES[units & 56])} if units & 56 in _TIMES else {}
    origin = np.zeros(3)
    notes = []
    if header["sform_code"] or header["qform_code"]:
        try:
            affine = header.get_best_affine()
        except (ValueError, nibabel.spatialimages.HeaderDataError):
            affine = np.zeros((4, 4))
        count = min(header["dim"][0], 3)
        matrix = affine[:3, :count]
        if header["sform_code"] and not np.allclose(
            np.linalg.norm(matrix, axis=0), sizes[:count], 1e-3, 0
        ):
            return calibration, ["Its voxel size and its affine disagree, so neither is used."]
        if np.allclose(matrix, np.diag(sizes)[:, :count], 1e-3, 1e-4 * min(sizes)):
            origin = affine[:3, 3]
        else:
            notes = ["Its affine rotates or mirrors it, which is not applied."]
    for letter, size, offset in zip("xyz", sizes, origin, strict=True):
        calibration[letter] = Axis(size, float(offset), _LENGTHS.get(units & 7))
    return calibration, notes
