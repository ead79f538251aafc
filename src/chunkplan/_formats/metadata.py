"""Describe levels whose metadata says little."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from chunkplan._errors import SourceError
from chunkplan._grid import ArrayInfo, Shape, default_axes

_LETTERS = {"time": "t", "channel": "c", "channels": "c"} | {letter: letter for letter in "tczyx"}


def axes_named(names: Iterable[object] | None, ndim: int) -> tuple[str, ...]:
    """The letters that `names` stand for, or the default ones if they are not all known."""
    letters = tuple(_LETTERS.get(str(name).lower(), "") for name in names or ())
    return letters if all(letters) and len(set(letters)) == ndim else default_axes(ndim)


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
    ratio = full / side
    below = 1 << (int(ratio).bit_length() - 1)
    for factor in (*sorted((below, 2 * below), key=lambda f: abs(f - ratio)), round(ratio)):
        if side in (full // factor, -(-full // factor)):
            return float(factor)
    return ratio
