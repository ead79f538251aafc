"""Values as JSON that is the same in every process, and its hash.

Unfinished exports keep these hashes, so no spelling here may change.
"""

from __future__ import annotations

import enum
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Form: TypeAlias = Any
"""Whatever JSON can hold."""
Check: TypeAlias = Callable[[], None]
"""Raises if the work is no longer wanted."""

_SLAB_BYTES = 4 * 2**20
# Up to this size, a broadcast array equals its copy.
_MOST_REPEATED_BYTES = 16 * 2**20


class NotPlain(Exception):
    """A value is more than data."""


def hashed(form: Form) -> str:
    return hashlib.sha256(_text(form).encode()).hexdigest()


def unordered(forms: Iterable[Form]) -> list[Form]:
    return sorted(forms, key=_text)


def _text(form: Form) -> str:
    return json.dumps(form, sort_keys=True, separators=(",", ":"))


def name_of(thing: Any) -> str:
    """Of a class or a function. Libraries move things between their private modules."""
    package = str(getattr(thing, "__module__", None) or "").partition(".")[0]
    name = getattr(thing, "__name__", type(thing).__name__)
    return f"{package}.{name}".lstrip(".")


def scalar(value: object) -> Form:
    if isinstance(value, enum.Enum):
        return {"enum": value.name}
    if isinstance(value, np.generic) and value.dtype.kind in "biufcSU":
        value = value.item()
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int):
        return int(value) if abs(value) < 2**64 else {"int": hex(value)}
    if isinstance(value, float):
        return {"float": value.hex()}
    if isinstance(value, complex):
        return {"complex": [value.real.hex(), value.imag.hex()]}
    if isinstance(value, bytes):
        return {"bytes": hashlib.sha256(value).hexdigest()}
    if isinstance(value, PurePath):
        return {"path": str(real_path(value))}
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if isinstance(value, range | slice):
        return {type(value).__name__: list(map(scalar, (value.start, value.stop, value.step)))}
    if value is ...:
        return {"ellipsis": True}
    raise NotPlain


def real_path(path: str | PurePath) -> Path:
    """Whether or not there is, or could be, such a file."""
    try:
        return Path(path).expanduser().resolve()
    except (OSError, RuntimeError, ValueError):
        return Path(path).absolute()


def array_form(array: NDArray[Any], check: Check = lambda: None) -> Form:
    """By its content, however that lies in memory."""
    if array.dtype.hasobject:
        raise NotPlain
    own, content = np.asarray(array), hashlib.sha256()
    if own.nbytes > _MOST_REPEATED_BYTES:
        own = own[tuple(slice(None if stride else 1) for stride in own.strides)]
    dtype = own.dtype.newbyteorder("<")
    for slab in _slabs(np.atleast_1d(own)):
        check()
        content.update(np.ascontiguousarray(slab, dtype).reshape(-1).view(np.uint8).data)
    return {"array": [dtype.str, array.shape, own.shape, content.hexdigest()]}


def _slabs(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    if not array.nbytes:
        return
    rows = _SLAB_BYTES // (array.nbytes // len(array))
    if rows or array.ndim == 1:
        for start in range(0, len(array), rows or 1):
            yield array[start : start + (rows or 1)]
    else:
        for row in array:
            yield from _slabs(row)
