"""What is known about an array without reading it: its grid, units, channels and range."""

from __future__ import annotations

import enum
import functools
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, get_args

import numpy as np

from chunkplan._errors import InputError
from chunkplan._grid.box import Shape
from chunkplan._public import Public

Kind: TypeAlias = Literal["image", "label", "mask"]
_T = TypeVar("_T")

_AXES = ("t", "c", "z", "y", "x")
_NANOMETRES = {
    name: length
    for length, names in {
        1e-3: "pm picometer",
        0.1: "å angstrom",
        1.0: "nm nanometer",
        1e3: "um µm μm micron micrometer",
        1e6: "mm millimeter",
        1e7: "cm centimeter",
        2.54e7: "in inch",
        1e9: "m meter",
    }.items()
    for name in names.split()
}
_PHYSICAL = re.compile(r"\s*((?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)\s*([^\W\d]+)\s*")


class Basis(enum.IntEnum):
    """How much a range says of the voxels, from least to most."""

    UNKNOWN = enum.auto()
    ASSUMED = enum.auto()
    """The range is a custom, as 0 to 1 is for stored floats. The voxels may lie anywhere."""
    WIDTH = enum.auto()
    """The voxels are differences: no larger than the range is wide, but of either sign."""
    LIMIT = enum.auto()
    """The voxels may use only a little of the range, as 12 bits do of uint16."""
    FILLED = enum.auto()
    """An op has spread the voxels over the range, or moved the background to its far end."""


class ValueRange(NamedTuple):
    """The values that stand for black and white in an image."""

    low: float
    high: float
    basis: Basis

    def moved(self, one_end: float, other_end: float) -> ValueRange:
        """Return the range with new ends, given in either order. An unknown range stays unknown."""
        if self.basis is Basis.UNKNOWN or not math.isfinite(other_end - one_end):
            return UNKNOWN
        return ValueRange(min(one_end, other_end), max(one_end, other_end), self.basis)

    def at_most(self, basis: Basis) -> ValueRange:
        """Return the range with a basis that says no more than `basis`."""
        return ValueRange(self.low, self.high, min(self.basis, basis))

    @property
    def after_any_code(self) -> ValueRange:
        """The range after arbitrary code: only the custom of 0 to 1 is taken to survive it."""
        return self if self == UNIT else UNKNOWN


UNKNOWN = ValueRange(-math.inf, math.inf, Basis.UNKNOWN)
UNIT = ValueRange(0, 1, Basis.ASSUMED)


@dataclass(frozen=True)
class ArrayInfo(Public):
    """One level of a volume. Make a changed copy with `dataclasses.replace`.

    Attributes
    ----------
    shape, chunks : tuple of int
        In voxels of this level.
    dtype : numpy.dtype
        Always in native byte order.
    axes : tuple of str
        Letters from ``t c z y x``.
    voxel_size, offset : tuple of float
        Per axis, in `units`. The offset is the position of the first voxel's centre.
    units : tuple of str or None
        Per axis, as the file spells them; None where it gives none.
    kind : {"image", "label", "mask"}
    """

    __all__ = ("axes", "chunks", "dtype", "kind", "offset", "shape", "units", "voxel_size")

    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape
    axes: tuple[str, ...]
    voxel_size: tuple[float, ...]
    offset: tuple[float, ...]
    units: tuple[str | None, ...]
    kind: Kind = "image"
    source_channels: tuple[tuple[str | None, str | None], ...] = field(
        default=(), compare=False, repr=False
    )
    """The name and colour of each of the source's channels. Read it through `known_channels`."""
    tracked_range: ValueRange | None = field(default=None, compare=False, repr=False)
    """The range that ops have handed on; None for stored voxels. Read it through `value_range`."""

    def __post_init__(self) -> None:
        converters: dict[str, Callable[[Any], object]] = {
            "shape": operator.index,
            "chunks": operator.index,
            "axes": str,
            "voxel_size": float,
            "offset": float,
            "units": lambda unit: str(unit) if unit else None,
        }
        for name, convert in converters.items():
            given = getattr(self, name)
            try:
                values = tuple(map(convert, given))
            except (TypeError, ValueError):
                raise InputError(f"{name} cannot be {given!r}") from None
            if len(values) != len(self.shape):
                raise InputError(f"{name} {given!r} does not fit the shape {self.shape}")
            object.__setattr__(self, name, values)
        object.__setattr__(self, "dtype", np.dtype(self.dtype).newbyteorder("="))
        self._check()

    def _check(self) -> None:
        if min(self.shape, default=0) < 1:
            raise InputError(f"an array of shape {self.shape} has no voxels")
        if self.dtype.kind not in "biufc":
            raise InputError(f"voxels must be numbers, not {self.dtype}")
        if min(self.chunks) < 1:
            raise InputError(f"chunks must be positive, not {self.chunks}")
        if len(set(self.axes) & set(_AXES)) != len(self.axes):
            raise InputError(f"axes must be distinct letters from t c z y x, not {self.axes}")
        if not all(0 < size < math.inf for size in self.voxel_size):
            raise InputError(f"voxel_size must be positive and finite, not {self.voxel_size}")
        if not all(map(math.isfinite, self.offset)):
            raise InputError(f"offset must be finite, not {self.offset}")
        if self.kind not in get_args(Kind):
            raise InputError(f"kind must be 'image', 'label' or 'mask', not {self.kind!r}")
        if self.kind != "image" and self.dtype.kind not in "biu":
            raise InputError(f"a {self.kind} must have an integer dtype, not {self.dtype}")


@functools.cache
def stored_range(dtype: np.dtype[Any]) -> ValueRange:
    """Return the range of voxels that come from a file: an integer's limits, or else 0 to 1."""
    if dtype.kind not in "iu":
        return UNIT
    limits = np.iinfo(dtype)
    return ValueRange(limits.min, limits.max, Basis.LIMIT)


def unchecked_replace(info: ArrayInfo, **changes: Any) -> ArrayInfo:
    """Copy `info` with changes that are known to be valid. Checks would slow every edit."""
    copy = object.__new__(ArrayInfo)
    vars(copy).update(vars(info), **changes)
    return copy


def default_axes(ndim: int) -> tuple[str, ...]:
    if not 1 <= ndim <= len(_AXES):
        raise InputError(f"an array must have 1 to {len(_AXES)} axes (t c z y x), not {ndim}")
    return _AXES[-ndim:]


def spatial_axes(axes: tuple[str, ...]) -> tuple[int, ...]:
    return tuple(i for i, letter in enumerate(axes) if letter in "zyx")


def channel_count(info: ArrayInfo) -> int:
    return info.shape[info.axes.index("c")] if "c" in info.axes else 1


def known_channels(info: ArrayInfo) -> tuple[tuple[str | None, str | None], ...]:
    """Return each channel's name and colour, or nothing if an op has changed their number."""
    return info.source_channels if len(info.source_channels) == channel_count(info) else ()


def channel_names(info: ArrayInfo) -> list[str | None]:
    return [name for name, _ in known_channels(info)] or [None] * channel_count(info)


def value_range(info: ArrayInfo) -> ValueRange:
    return UNIT if info.kind == "mask" else info.tracked_range or stored_range(info.dtype)


def with_range(info: ArrayInfo, floats: ValueRange) -> ArrayInfo:
    """Give an op's result the range `floats`, or its dtype's range if it holds integers."""
    own = floats if info.dtype.kind == "f" else stored_range(info.dtype)
    return unchecked_replace(info, tracked_range=own)


def per_axis(value: Any, axes: tuple[str, ...], others: _T, what: str) -> tuple[Any | _T, ...]:
    """Spread one value, or one per spatial axis, over all axes; the rest get `others`."""
    spatial = spatial_axes(axes)
    values = tuple(value) if isinstance(value, tuple | list | np.ndarray) else None
    if values is None:
        values = (value,) * len(spatial)
    if len(values) == len(axes):
        return values
    if len(values) != len(spatial):
        raise InputError(
            f"{what} has {len(values)} values, but the axes are {''.join(axes)}: "
            f"give one value, or one for each of {''.join(axes[i] for i in spatial)}"
        )
    given = dict(zip(spatial, values, strict=True))
    return tuple(given.get(axis, others) for axis in range(len(axes)))


def whole_per_axis(value: Any, axes: tuple[str, ...], least: int, what: str) -> Shape:
    """Spread whole numbers like `per_axis`. Time and channel axes get `least` unless given."""
    values = per_axis(value, axes, least, what)
    if not all(isinstance(v, int | np.integer) and v >= least for v in values):
        raise InputError(f"{what} must be whole numbers of at least {least}, not {value!r}")
    return tuple(map(int, values))


def unknown_unit(unit: str) -> str:
    """Say that a unit is not known, for an error message."""
    return f"the unit {unit!r} is not a known length: pm, angstrom, nm, um, mm, cm, m or inch"


def nanometres_per(unit: str | None) -> float | None:
    """Return the length of a unit in nanometres, or None if it is no length that is known."""
    name = (unit or "").lower().replace("metre", "meter")
    return _NANOMETRES.get(name.removesuffix("s") if len(name) > 3 else name)


def length_ratio(unit: str | None, to_unit: str | None) -> float:
    """Return how many of `to_unit` make one `unit`, or 1 unless both are known lengths."""
    given = nanometres_per(unit)
    wanted = nanometres_per(to_unit)
    return given / wanted if given and wanted else 1.0


def short_unit(unit: str | None) -> str | None:
    """Return a unit's short name, such as "um", or None unless it is a length."""
    length = nanometres_per(unit)
    return next((name for name, each in _NANOMETRES.items() if each == length), None)


def spelt_unit(unit: str | None) -> str | None:
    """Return a unit's name in OME-Zarr, such as "micrometer", or None unless it is a length."""
    length = nanometres_per(unit)
    return next((name for name, each in reversed(_NANOMETRES.items()) if each == length), None)


def split_length(text: str) -> tuple[float, str] | None:
    """Return the number and the unit of a length such as "0.5 um", or None if it is none."""
    match = _PHYSICAL.fullmatch(text)
    return (float(match[1]), match[2]) if match and nanometres_per(match[2]) else None
