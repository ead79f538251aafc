"""Turn what files say about axes, sizes and channels into `ArrayInfo`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from chunkplan._errors import SourceError
from chunkplan._formats.voxels import Voxels
from chunkplan._graph.source import Channel
from chunkplan._grid import ArrayInfo, Shape, default_axes

_LETTERS = {
    name: letter
    for letter, names in {
        "t": "t time timepoint timepoints frame frames",
        "c": "c ch channel channels band bands rgb rgba s color colour wavelength",
        "z": "z depth plane planes slice slices",
        "y": "y row rows height",
        "x": "x col cols column columns width",
    }.items()
    for name in names.split()
}
_MOST_NAME_CHARACTERS = 200
_MIN_RGB_SIDE = 31
RGB = tuple(
    map(Channel, ("red", "green", "blue", "alpha"), ("#ff0000", "#00ff00", "#0000ff", None))
)


class Axis(NamedTuple):
    size: float = 1.0
    offset: float = 0.0
    unit: str | None = None


Calibration: TypeAlias = Mapping[str, Axis]
"""By the axis's letter."""


def letter_for(name: object) -> str:
    return _LETTERS.get(text_of(name).lower().strip("^ "), "")


def axes_named(names: Iterable[object] | None, ndim: int) -> tuple[str, ...]:
    """The letters that `names` stand for. Unknown ones get those that are left, as if unnamed."""
    default, letters = default_axes(ndim), [letter_for(name) for name in names or ()]
    if len(letters) != ndim:
        return default
    letters = ["" if letter in letters[:axis] else letter for axis, letter in enumerate(letters)]
    spare = [letter for letter in "tczyx" if letter not in letters]
    if not letters[-1] and "x" in letters and (others := [k for k in "ct" if k in spare]):
        # What follows x is most likely colours, and is best not taken for depth.
        letters[-1] = spare.pop(spare.index(others[0]))
    return tuple([letter or spare.pop() for letter in reversed(letters)][::-1])


def colour_axes(shape: Shape, dtype: np.dtype[Any]) -> tuple[str, ...] | None:
    """The axes of an array that names none, if napari would take it for RGB or RGBA."""
    is_colour = len(shape) > 2 and shape[-1] in (3, 4) and min(shape[-3:-1]) >= _MIN_RGB_SIDE
    return tuple("tzyxc"[-len(shape) :]) if is_colour and dtype.kind != "b" else None


def calibration_of(
    axes: Sequence[str], sizes: Any = None, offsets: Any = None, units: Any = None
) -> dict[str, Axis]:
    """Each may be one value, or one per axis, per spatial axis or for a plane."""
    by_letter = [_by_letter(values, axes) for values in (sizes, offsets, units)]
    size, offset, unit = by_letter
    return {
        letter: Axis(
            number(size.get(letter), 1.0),
            number(offset.get(letter), 0.0),
            text_of(unit.get(letter)) or None,
        )
        for letter in axes
        if any(letter in values for values in by_letter)
    }


def _by_letter(values: Any, axes: Sequence[str]) -> dict[str, Any]:
    spatial = [letter for letter in axes if letter in "zyx"]
    values = values.tolist() if isinstance(values, np.ndarray | np.generic) else values
    if isinstance(values, list | tuple):
        letters = axes if len(values) == len(axes) else spatial[-max(len(values), 2) :]
        return dict(zip(letters, values, strict=True)) if len(values) == len(letters) else {}
    return dict.fromkeys(spatial, values) if isinstance(values, int | float | str | bytes) else {}


def described(voxels: Voxels, axes: Sequence[str], calibration: Calibration) -> ArrayInfo:
    return calibrated(
        plain_info(voxels.shape, voxels.dtype, voxels.chunks, tuple(axes)), calibration
    )


def calibrated(info: ArrayInfo, calibration: Calibration) -> ArrayInfo:
    """A size of zero means that it is unknown."""
    sizes, offsets, units = list(info.voxel_size), list(info.offset), list(info.units)
    for axis, letter in enumerate(info.axes):
        if letter in calibration:
            size, offsets[axis], unit = calibration[letter]
            if 0 < abs(size) < math.inf:
                sizes[axis], units[axis] = abs(size), unit
    return replace(info, voxel_size=tuple(sizes), offset=tuple(offsets), units=tuple(units))


def downsampled(finest: ArrayInfo, voxels: Voxels, factors: Sequence[float] = ()) -> ArrayInfo:
    """A level whose voxels each cover `factors` of the finest's on the last axes."""
    factors = factors or shrink_factors(finest.shape, voxels.shape)
    factors = [*[1.0] * (len(finest.shape) - len(factors)), *factors]
    sizes = np.multiply(finest.voxel_size, factors)
    return replace(
        finest,
        shape=voxels.shape,
        dtype=voxels.dtype,
        chunks=voxels.chunks,
        voxel_size=tuple(sizes),
        offset=tuple(finest.offset + (sizes - finest.voxel_size) / 2),
    )


def plain_info(shape: Shape, dtype: Any, chunks: Shape, axes: tuple[str, ...]) -> ArrayInfo:
    ndim = len(shape)
    kind = "mask" if dtype == bool else "image"  # noqa: E721
    return ArrayInfo(shape, dtype, chunks, axes, (1.0,) * ndim, (0.0,) * ndim, (None,) * ndim, kind)  # type: ignore[arg-type]


def shrink_factors(finest: Shape, shape: Shape) -> tuple[float, ...]:
    """How much coarser a level is, judged by shapes that may have been rounded either way."""
    if len(shape) != len(finest) or any(map(int.__gt__, shape, finest)):
        raise SourceError(
            f"a pyramid goes from finest to coarsest with the same axes, "
            f"but it has shape {finest} and then {shape}"
        )
    return tuple(map(_shrink_factor, finest, shape))


def _shrink_factor(full: int, side: int) -> float:
    ratio = full / side if side else 1
    below = 1 << (int(ratio).bit_length() - 1)
    for factor in (*sorted((below, 2 * below), key=lambda f: abs(f - ratio)), round(ratio)):
        if side in (full // factor, -(-full // factor)):
            return float(factor)
    return ratio


def number(value: Any, default: float) -> float:
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        return default
    return result if math.isfinite(result) else default


def text_of(value: Any) -> str:
    """A name from a file, on one line and of a length that fits a window."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value or "")
    return " ".join(text[:_MOST_NAME_CHARACTERS].replace("\0", "").split())


def channel(name: Any = None, color: Any = None) -> Channel:
    """`color` is hexadecimal text, or red, green and blue from 0 to 1."""
    if isinstance(color, list | tuple) and len(color) >= 3:
        color = "".join(f"{round(255 * min(max(number(c, 0), 0), 1)):02x}" for c in color[:3])
    match = re.fullmatch(r"#?([0-9a-f]{6})(?:[0-9a-f]{2})?", text_of(color).lower())
    return Channel(text_of(name) or None, match and f"#{match[1]}")
