"""Values as JSON that is the same in every process, and its hash.

Unfinished exports keep these hashes, so no spelling here may change.
"""

from __future__ import annotations

import enum
import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._digest import array_summary

Form: TypeAlias = Any
"""Whatever JSON can hold."""
Check: TypeAlias = Callable[[], None]
"""Raises if the work is no longer wanted."""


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
    return {"array": array_summary(array, check)}
