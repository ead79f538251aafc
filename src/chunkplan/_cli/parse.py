"""Boxes and shapes as people type them."""

from __future__ import annotations

import re
from types import EllipsisType

from chunkplan._errors import InputError
from chunkplan._grid import BoxLike


def parse_box(text: str | None) -> BoxLike:
    """NumPy's index syntax: ``96,512:1536,:``."""
    if text is None:
        return None
    try:
        return tuple(map(_item, text.strip().strip("[]()").split(",")))
    except (ValueError, TypeError):
        raise InputError(f"cannot read the box {text!r}; write it like 96,512:1536,:") from None


def _item(text: str) -> int | slice | EllipsisType:
    if text.strip() == "...":
        return ...
    if ":" not in text:
        return int(text)
    return slice(*(int(end) if end.strip() else None for end in text.split(":")))


def parse_sides(text: str | None, what: str) -> int | tuple[int, ...] | None:
    """``64``, or ``1,512,512``."""
    if text is None:
        return None
    try:
        sides = tuple(map(int, re.split("[,x×]", text.strip().strip("[]()"))))
    except ValueError:
        raise InputError(f"cannot read {what} {text!r}; write it like 64,128,128") from None
    return sides if len(sides) > 1 else sides[0]
